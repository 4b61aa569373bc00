"""A recipe's held-out metrics for a saved model."""

from collections.abc import Mapping
from dataclasses import fields, replace
from functools import partial
from importlib import import_module
from typing import Any

from instep.data.chat.tokenizer import load_tokenizer
from instep.data.prepare import prepare
from instep.distributed.rank_zero import on_rank_zero
from instep.distributed.world import World
from instep.errors import InputError
from instep.lm.building import ModelSpec, is_reward_model
from instep.lm.hf.loading import fingerprint
from instep.lm.memory.planner import Layout
from instep.model_source import find_model
from instep.notices import notice
from instep.recipes.harness.algorithm import Setup
from instep.recipes.harness.run import made_recipe
from instep.recipes.lora_config import LoraConfig
from instep.recipes.registry import MODULES
from instep.rl.rewards.model import require_trained_head
from instep.text import flag, printable
from instep.training.config import FREE_SETTINGS
from instep.training.run.folder import record_behind

# A saved model has taken these in.
_APPLIED = {"chat_template", "add_tokens", "eos_token", *(setting.name for setting in fields(LoraConfig))}
_WITH_REFERENCE = ("dpo", "ppo", "grpo")


def evaluate(
    model: str, world: World, *, recipe: str | None = None, reference: str | None = None, **changes: Any
) -> dict[str, Any]:
    """A run's model is measured as in that run, on its held-out rows. `changes` override the recipe's settings.

    With `data` among them, all of its rows are measured.
    """
    source = on_rank_zero(world, partial(find_model, model))
    record = on_rank_zero(world, partial(record_behind, source))
    name = recipe or (record and record["resolved"]["command"]) or ("reward" if is_reward_model(source) else "sft")
    record = record if record and record["resolved"]["command"] == name else None
    module = import_module(MODULES[name])
    algorithm, config = (
        module.ALGORITHM,
        _config(getattr(module, f"{name.title()}Config"), name, model, record, changes),
    )
    if algorithm.head == "score":
        require_trained_head(source)
    compared = _reference(name, reference, record, world)

    tokenizer = load_tokenizer(source, config, date=record["resolved"]["date"] if record else None)
    data = prepare(config, tokenizer, seed=config.seed, kind=algorithm.kind)
    if "data" in changes:
        data = replace(data, held_out=data.train)
    elif record and any(record["resolved"]["contents"][key] != digest for key, digest in data.digests.items()):
        notice("The run's data has changed since it was trained, so these may be other rows than it held out.")
    if not len(data.held_out):
        raise InputError(f"The run in {model} held no rows out. Name rows to measure with --data.")
    for text in data.notices:
        notice(text)

    config = replace(config, max_length=tokenizer.max_length)
    setup = Setup(config, world, tokenizer, data, ModelSpec(source, head=algorithm.head), Layout())
    rows = setup.add_model(setup.spec).model.get_input_embeddings().num_embeddings
    if compared:
        setup.reference = setup.add_model(replace(compared, vocabulary=rows))
    with made_recipe(algorithm, setup) as made:
        return {"recipe": name, "rows": len(data.held_out), **made.evaluate()}


def _config(
    config_class: type, name: str, model: str, record: Mapping[str, Any] | None, changes: Mapping[str, Any]
) -> Any:
    known = {setting.name for setting in fields(config_class)}
    if strangers := changes.keys() - known:
        raise InputError(
            f"{flag(min(strangers))} plays no part in the metrics of {name}. Leave it out, or pass --recipe."
        )
    if record is None and "data" not in changes:
        raise InputError(
            f"{model} is not a run of {name}, so it has no held-out rows. Name rows to measure with --data."
        )
    inherited = known - FREE_SETTINGS - _APPLIED
    settings = {key: tuple(v) if isinstance(v, list) else v for key, v in (record or {}).items() if key in inherited}
    if "data" in changes:
        settings |= {"mix": (), "eval_data": (), "eval_share": 0, "columns": {}}
    if "reward" in changes and changes["reward"] != settings.get("reward"):
        settings.pop("reward_weights", None)
    config = config_class(**{**settings, **changes, "model": model, "out": "unused"})
    terms = config.reward_terms() if "reward" in known and "reward" not in changes else ()
    if any(term.kind in ("file", "python") for term in terms):
        raise InputError(
            f"The reward of {model} is a function ({printable(' '.join(config.reward))}), and instep runs no code that "
            "a run's folder names. If you trust it, pass it with --reward."
        )
    return config


def _reference(name: str, given: str | None, record: Mapping[str, Any] | None, world: World) -> ModelSpec | None:
    if name not in _WITH_REFERENCE:
        if given:
            raise InputError(f"The metrics of {name} compare with no other model. Leave --reference out.")
        return None
    if given:
        return ModelSpec(on_rank_zero(world, partial(find_model, given)))
    if record:
        resolved = record["resolved"]
        source = on_rank_zero(world, partial(find_model, resolved["model"], resolved["revision"]))
        if on_rank_zero(world, partial(fingerprint, source)) != resolved["contents"]["model"]:
            raise InputError(f"{source.name} has changed since the run began as it. Name a copy with --reference.")
        return ModelSpec(source, seed=record["seed"])
    if name == "dpo":
        raise InputError("DPO's metrics compare a model with the one that it began as. Name that with --reference.")
    return None
