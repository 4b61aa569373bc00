"""A training command's inputs, read and checked. Every error, short of the weights', is found before any write."""

import datetime
import hashlib
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from instep.data.chat.tokenizer import ChatTokenizer, load_tokenizer
from instep.data.images.families import NO_IMAGES
from instep.data.prepare import Prepared, prepare
from instep.distributed.divided import hashing_for_rank_zero
from instep.distributed.rank_zero import on_rank_zero
from instep.distributed.world import World
from instep.engine.precision import choose_precision
from instep.errors import InputError
from instep.lm.building import ModelSpec, build_skeleton
from instep.lm.fingerprint import Fingerprints, fingerprint
from instep.lm.hf.loading import load_config
from instep.lm.hf.score_head import choose_pad_token
from instep.lm.record import ModelFindings
from instep.model_source import ModelSource, find_model, require_bitsandbytes
from instep.recipes.config import EvalRewardConfig, RecipeConfig, naming_eval_reward
from instep.recipes.harness.algorithm import Algorithm
from instep.recipes.harness.by_source import source_metrics
from instep.recipes.harness.model_spec import added_token_ids, tokens_to_train, with_lora
from instep.recipes.harness.restated import restated_settings, with_recorded_texts
from instep.recipes.lora_config import resolve_lora
from instep.rl.rewards.sources import require_extras, reward_models, rewards_digest
from instep.text import printable
from instep.training.order import Order
from instep.training.run import host_checks, resume
from instep.training.run.folder import RunFolder
from instep.training.run.record import RunRecord, installed_versions
from instep.training.run.trackers import require_trackers

_LORA_LR_FACTOR = 10
"""Adapters start at zero and are few, and do best at about ten times the learning rate of full fine-tuning."""
_HIGHEST_DEFAULT_LR = 1e-3


@dataclass(frozen=True)
class Inputs:
    """Everything that a run needs but the weights, and where it starts."""

    config: RecipeConfig
    """The run's settings, with their defaults resolved."""
    source: ModelSource
    tokenizer: ChatTokenizer
    data: Prepared
    order: Order
    start: resume.Start


def read_inputs(algorithm: Algorithm[Any], config: RecipeConfig, run: RunFolder, world: World) -> Inputs:
    require_trackers(config.log_to)
    precision = choose_precision(world, config.precision)
    earlier = on_rank_zero(world, partial(resume.earlier_record, run, config))
    restated: tuple[str, ...] = ()
    if own := on_rank_zero(world, partial(resume.own_record, run, config)):
        config, restated = with_recorded_texts(config, own), restated_settings(config, own)
    # A run keeps the revision and the date that it began with, whatever the Hub and the calendar say now.
    revision = None
    date = datetime.date.today().isoformat()
    if earlier and earlier.findings:
        found = earlier.findings_as(ModelFindings)
        revision = found.revision if earlier.settings["model"] == config.model else None
        date = found.date
    source = on_rank_zero(world, partial(find_model, config.model, revision))
    if source.lies_in(run.path):
        raise InputError(f"--model {config.model} lies in --out, where the run would replace it. Name another --out.")
    config = resolve_lora(config, source, earlier.settings if earlier else None)
    if config.quantize:
        require_bitsandbytes("QLoRA")
    shape = load_config(source).get_text_config()
    tokenizer = load_tokenizer(source, config, date=world.broadcast_object(date))
    data = prepare(config, tokenizer, seed=config.seed, kind=algorithm.row_format)
    _check_images(algorithm, config, data)

    config = replace(
        config,
        lr=_default_lr(algorithm, config, shape.hidden_size, earlier) if config.lr is None else config.lr,
        epochs=config.epochs or (None if config.steps else 1),
        max_length=tokenizer.max_length,
        keep_best=_watched_metric(algorithm, config, data),
    )
    # Only the user's tokens grow the embeddings. Some tokenizers list unused ones beyond them.
    vocabulary = max(added_token_ids(config, tokenizer), default=-1) + 1
    findings = ModelFindings(
        model=source.location if source.revision else str(Path(source.location).resolve()),
        revision=source.revision,
        head=algorithm.head,
        date=tokenizer.date,
        stop_ids=tuple(tokenizer.stop_ids),
        vocabulary=vocabulary,
        trained_tokens=tuple(on_rank_zero(world, partial(tokens_to_train, config, source, tokenizer))),
        pad_token_id=_set_pad_token(tokenizer, max(vocabulary, shape.vocab_size))
        if algorithm.head == "score"
        else None,
    )

    def digests() -> dict[str, str]:
        template = hashlib.sha256(str(tokenizer.tokenizer.chat_template).encode()).hexdigest()
        own = {**algorithm.contents(config), **_eval_reward_contents(config, data)}
        return {"model": fingerprint(source), **data.digests, "chat_template": template, **own}

    fingerprints = Fingerprints(earlier)
    contents = host_checks.agreed_contents(world, partial(fingerprints.contents, digests))
    record = RunRecord(
        settings=resume.recorded_settings(config),
        command=algorithm.command,
        steps=0,  # they depend on where the run begins, which `plan_start` finds out
        contents=contents,
        rows=hashlib.sha256(data.train.lengths.tobytes() + data.train.trained_counts.tobytes()).hexdigest(),
        precision=precision,
        versions=installed_versions("transformers"),
        findings=asdict(replace(findings, model_files=fingerprints.model_files)),
    )
    order = Order(len(data.train), algorithm.rows_per_step(config), config.seed)
    plan = partial(resume.plan_start, run, config, record, order, restated)
    start = hashing_for_rank_zero(world, run.path, fingerprints.naming_changes(plan))
    return Inputs(config, source, tokenizer, data, order, start)


def check_settings(algorithm: Algorithm[Any], config: RecipeConfig, source: ModelSource, data: Prepared) -> None:
    """Refuse what is wrong with the settings of a run that can't start yet. `source` has the shapes of its model."""
    require_trackers(config.log_to)
    _check_images(algorithm, config, data)
    _watched_metric(algorithm, config, data)
    _eval_reward_contents(config, data)
    build_skeleton(with_lora(ModelSpec(source, head=algorithm.head), resolve_lora(config, source)))


def _check_images(algorithm: Algorithm[Any], config: RecipeConfig, data: Prepared) -> None:
    if config.train_vision and data.train.first_with_image() is None:
        raise InputError("--train-vision would train nothing: no training row has an image. Leave it out.")
    for rows in () if algorithm.takes_images else (data.train, data.held_out):
        if (row := rows.first_with_image()) is not None:
            raise InputError(
                printable(f"{rows.origin(row)} has an image, and `instep {algorithm.command}` takes none. {NO_IMAGES} ")
                + "To train on the text alone, pass --columns media=."
            )


def _default_lr(algorithm: Algorithm[Any], config: RecipeConfig, hidden_size: int, earlier: RunRecord | None) -> float:
    """Today's default, unless the run that this one continues began on an earlier release's."""

    def rate(times_hidden_size: float) -> float:
        lr = times_hidden_size / max(hidden_size, 64) * (_LORA_LR_FACTOR if config.lora_rank else 1)
        return float(f"{min(lr, _HIGHEST_DEFAULT_LR):.1e}")

    if earlier and earlier.settings["lr"] in map(rate, algorithm.former_lr_times_hidden_size):
        return earlier.settings["lr"]
    return rate(algorithm.lr_times_hidden_size)


def _eval_reward_contents(config: RecipeConfig, data: Prepared) -> dict[str, str]:
    """The digest of --eval-reward, which is part of what defines the run, since --keep-best may watch it."""
    if (rewards := config.eval_rewards()) is None:
        return {}
    if not len(data.held_out):
        raise InputError("--eval-reward needs held-out prompts to answer. Pass --eval-data or --eval-share.")
    with naming_eval_reward():
        require_extras(rewards)
        if inside := [one.name for one in reward_models(rewards) if one.lies_in(Path(config.out).expanduser())]:
            raise InputError(f"--reward {inside[0]} lies in --out, where the run would replace it. Name another --out.")
        return {"eval_reward": rewards_digest(rewards)}


def _watched_metric(algorithm: Algorithm[Any], config: RecipeConfig, data: Prepared) -> str | None:
    if (name := config.keep_best) is None:
        return None
    metric = name if name.startswith("eval_") else f"eval_{name}"
    known = [*algorithm.evaluation_metrics, *(["eval_reward"] if config.eval_rewards() else [])]
    known += source_metrics(config, data.held_out) if algorithm.measures_sources else []
    if metric == "eval_reward" and metric not in known and isinstance(config, EvalRewardConfig):
        raise InputError("--keep-best eval_reward needs a reward to watch. Name one with --eval-reward.")
    if metric not in known:
        raise InputError(f"--keep-best takes {' or '.join(known)}, not {name!r}.")
    if not len(data.held_out):
        raise InputError("--keep-best needs something to evaluate on. Pass --eval-data or --eval-share.")
    return metric


def _set_pad_token(tokenizer: ChatTokenizer, size: int) -> int | None:
    """Give a reward model a pad token that no conversation ends in, since transformers scores the last other one."""
    endings = {*tokenizer.stop_ids, *tokenizer.encode([tokenizer.traits.after_reply])[0].ids[-1:]}
    pad = choose_pad_token(tokenizer.tokenizer, endings, size)
    tokenizer.tokenizer.pad_token = None if pad is None else tokenizer.tokenizer.convert_ids_to_tokens(pad)
    return pad
