"""A recipe's held-out metrics for a saved model."""

from collections.abc import Mapping
from dataclasses import fields, replace
from functools import partial
from typing import Any

from instep.data.chat.tokenizer import load_tokenizer
from instep.data.prepare import prepare
from instep.distributed.rank_zero import on_rank_zero
from instep.distributed.world import World
from instep.errors import InputError
from instep.lm.building import ModelSpec, is_reward_model
from instep.lm.fingerprint import fingerprint
from instep.lm.memory.planner import choose_layout
from instep.lm.memory.sizes import ModelSizes
from instep.lm.record import Prompting
from instep.model_source import find_model
from instep.notices import notice
from instep.recipes.config import EvalRewardConfig
from instep.recipes.harness.algorithm import Algorithm, Setup, with_eval_reward
from instep.recipes.harness.eval_reward import open_eval_reward
from instep.recipes.harness.model_spec import unchanged_source, with_lora
from instep.recipes.harness.run import open_recipe
from instep.recipes.lora_config import LoraConfig
from instep.recipes.registry import RECIPES, find_recipe
from instep.rl.rewards.config import names_code
from instep.rl.rewards.model import require_trained_head
from instep.text import flag, printable
from instep.training.config import TrainingConfig, free_settings
from instep.training.run.folder import record_behind
from instep.training.run.record import RunRecord

_APPLIED = {"chat_template", "add_tokens", "eos_token", *(setting.name for setting in fields(LoraConfig))}
"""The settings that are already part of a saved model, and must not be applied to it again."""


def evaluate(
    model: str, world: World, *, recipe: str | None = None, reference: str | None = None, **changes: Any
) -> dict[str, Any]:
    """The recipe's metrics for a model. A run's model is measured as in that run, on its held-out rows.

    `changes` override the recipe's settings. With `data` among them, all of its rows are measured.
    """
    source = on_rank_zero(world, partial(find_model, model))
    record = on_rank_zero(world, partial(record_behind, source))
    if record and record.command in RECIPES and (not recipe or recipe == record.command):
        name = record.command
    else:
        record = None
        name = recipe or ("reward" if is_reward_model(source) else "sft")
    prompting = on_rank_zero(world, partial(Prompting.of, source))
    prompting = prompting.changed(changes.get("system_prompt"), changes.get("template_args"))
    changes |= {"system_prompt": prompting.system_prompt, "template_args": prompting.template_args}
    config = _config(name, model, record, changes)
    algorithm = find_recipe(name).algorithm().under(config)
    if algorithm.head == "score":
        require_trained_head(source)
    reference_spec = _reference(algorithm, reference, record, world)

    tokenizer = load_tokenizer(source, config, date=prompting.date)
    data = prepare(config, tokenizer, seed=config.seed, kind=algorithm.row_format)
    if "data" in changes:
        data = replace(data, held_out=data.train)
    elif record and any(record.contents[key] != digest for key, digest in data.digests.items()):
        notice("The run's data has changed since it was trained, so these may be other rows than it held out.")
    if record and "teacher" in record.contents and "teacher" not in changes:
        on_rank_zero(world, partial(_note_changed_teacher, record, config.teacher))
    if not len(data.held_out):
        raise InputError(f"The run in {model} held no rows out. Name rows to measure with --data.")
    for text in data.notices:
        notice(text)

    config = replace(config, max_length=tokenizer.max_length)
    spec = ModelSpec.of_saved(source, algorithm.head)
    needs = [
        ModelSizes.of(each, trains=False).with_images(data.image_tokens) for each in (spec, reference_spec) if each
    ]
    needs += algorithm.frozen(config)
    layout, _ = choose_layout(with_eval_reward(config, needs), world, config, int(data.held_out.lengths.max()))
    setup = Setup(config, world, tokenizer, data, spec, layout)
    with algorithm.before_models(setup):
        vocabulary = setup.add_model(setup.spec).model.get_input_embeddings().num_embeddings
        if reference_spec:
            setup.reference = setup.add_model(replace(reference_spec, vocabulary=vocabulary))
        with open_eval_reward(setup) as evaluator, open_recipe(algorithm, setup) as made:
            metrics = {**made.evaluate(), **(evaluator(0) if evaluator else {})}
    return {"recipe": name, "rows": len(data.held_out), **metrics}


def _config(name: str, model: str, record: RunRecord | None, changes: Mapping[str, Any]) -> Any:
    """The recipe's config: the run's settings, as far as they apply to a saved model, with the changes on top."""
    config_class: Any = find_recipe(name).config_class()
    known = {setting.name for setting in fields(config_class)}
    if unknown := changes.keys() - known:
        raise InputError(
            f"{flag(min(unknown))} plays no part in the metrics of {name}. Leave it out, or pass --recipe."
        )
    if record is None and "data" not in changes:
        raise InputError(
            f"{model} is not a run of {name}, so it has no held-out rows. Name rows to measure with --data."
        )
    inherited = known - free_settings(config_class) - _APPLIED
    recorded = record.settings if record else {}
    settings = {key: tuple(v) if isinstance(v, list) else v for key, v in recorded.items() if key in inherited}
    if "data" in changes:
        settings |= {"mix": (), "eval_data": (), "eval_share": 0, "columns": {}, "encoding": None}
    if "reward" in changes and changes["reward"] != settings.get("reward"):
        settings.pop("reward_weights", None)
    if "eval_reward" in changes and changes["eval_reward"] != settings.get("eval_reward"):
        settings.pop("eval_reward_weights", None)
    elif "eval_reward" not in changes and any(map(names_code, settings.get("eval_reward", ()))):
        notice(f"The --eval-reward of {model} is a function or a judge, which is used only if you pass it again.")
        settings = {
            key: v for key, v in settings.items() if key not in {each.name for each in fields(EvalRewardConfig)}
        }
    if "teacher" in known and "teacher" not in settings | dict(changes):
        raise InputError(f"The metrics of {name} compare a model with a teacher. Name one with --teacher.")
    for code in ("tools", "environment"):
        if settings.get(code) and code not in changes:
            raise InputError(
                f"{model} was trained with {flag(code)} {printable(' '.join(settings[code]))}, which is code, and is "
                f"not run because a run's folder names it. If you trust it, pass it with {flag(code)}."
            )
    config = config_class(**{**settings, **changes, "model": model, "out": "unused"})
    terms = config.reward_terms() if "reward" in known and "reward" not in changes else ()
    if judge := next((term.given for term in terms if term.kind == "judge"), None):
        raise InputError(
            f"The reward of {model} is {printable(judge)}, and instep sends no rows or key to an address that a run's "
            "folder names. If you trust it, pass it with --reward."
        )
    if any(term.kind in ("file", "python") for term in terms):
        raise InputError(
            f"The reward of {model} is a function ({printable(' '.join(config.reward))}), and instep runs no code that "
            "a run's folder names. If you trust it, pass it with --reward."
        )
    return config


def _note_changed_teacher(record: RunRecord, teacher: str) -> None:
    if fingerprint(find_model(teacher)) != record.contents["teacher"]:
        notice(f"The teacher, {teacher}, has changed since the run learnt from it.")


def _reference(
    algorithm: Algorithm[Any], given: str | None, record: RunRecord | None, world: World
) -> ModelSpec | None:
    """The reference model that the metrics need, if any: the one given, or the one that the run began as."""
    name = algorithm.command
    if algorithm.reference == "none":
        if given:
            raise InputError(f"The metrics of {name} compare with no other model. Leave --reference out.")
        return None
    if given:
        return ModelSpec.of_saved(on_rank_zero(world, partial(find_model, given)))
    if record:
        source = on_rank_zero(world, partial(unchanged_source, record, flag="--reference"))
        spec = ModelSpec(source, seed=record.settings_as(TrainingConfig).seed)
        return replace(with_lora(spec, record.settings_as(LoraConfig)), lora=None)
    if algorithm.reference == "required":
        raise InputError(
            f"The metrics of {name} compare a model with the one that it began as. Name that with --reference."
        )
    return None
