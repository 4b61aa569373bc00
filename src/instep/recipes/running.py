"""What every recipe does around its steps: check the input, load the model, run the loop and export."""

import datetime
import gc
import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import version
from pathlib import Path

import torch
from torch import nn

from instep import files
from instep.data.prepare import Prepared, prepare
from instep.data.rows import Rows
from instep.data.tokenizer import ChatTokenizer, load_tokenizer
from instep.distributed.world import World
from instep.engine.engine import choose_precision
from instep.engine.report import ItemTooLargeError, UpdateFailedError
from instep.errors import InputError
from instep.lm.loading import fingerprint, grow_vocabulary, load_config, load_model
from instep.lm.policy import Policy, make_policy
from instep.model_source import ModelSource, find_model
from instep.notices import notice
from instep.recipes.config import RecipeConfig
from instep.recipes.exporting import export_checkpoint
from instep.text import counted
from instep.training import run_start
from instep.training.first_rank import on_first_rank
from instep.training.loop import Loop, Observer, Recipe
from instep.training.run_folder import RunFolder

# The best learning rate falls roughly in proportion to a model's width.
_RATE_TIMES_WIDTH = 0.06
_UPDATE_RESTARTS = 3

MakeRecipe = Callable[[Policy, Prepared], Recipe]


@dataclass(frozen=True)
class Finished:
    step: int
    model: Path
    exported_step: int | None
    """None if the run had finished before."""


@dataclass(frozen=True)
class _Inputs:
    config: RecipeConfig
    """With its defaults resolved."""
    source: ModelSource
    tokenizer: ChatTokenizer
    data: Prepared
    start: run_start.Start


def run_recipe(
    command: str,
    make_recipe: MakeRecipe,
    config: RecipeConfig,
    world: World,
    observer: Observer | None,
    *,
    evaluation_metrics: Sequence[str],
) -> Finished:
    run = RunFolder(config.out)
    choose_precision(world, config.precision)
    with _holding(run, world):
        inputs = _read_inputs(command, config, run, world, evaluation_metrics)
        if inputs.start.finished_at is not None:
            return Finished(inputs.start.finished_at, run.model, None)
        for text in filter(None, [*inputs.data.notices, inputs.start.news]):
            notice(text)

        restarts, ending = 0, None
        while ending is None:
            ending = _train(make_recipe, inputs, run, world, observer, restarts)
            inputs, restarts = replace(inputs, start=replace(inputs.start, afresh=False)), restarts + 1
            gc.collect()  # the next attempt, or the export, needs this one's memory
            world.accelerator.release_memory()
        step, exported_step = ending
        on_first_rank(world, partial(_finish, run, step, exported_step))
        return Finished(step, run.model, exported_step)


@contextmanager
def _holding(run: RunFolder, world: World) -> Iterator[None]:
    claim = run.claimed() if world.rank == 0 else nullcontext()
    on_first_rank(world, claim.__enter__)
    try:
        yield
    finally:
        claim.__exit__(None, None, None)


def _read_inputs(
    command: str, config: RecipeConfig, run: RunFolder, world: World, evaluation_metrics: Sequence[str]
) -> _Inputs:
    """All that can be wrong with a command, short of its weights, is found here. Nothing is written."""
    earlier = on_first_rank(world, partial(run_start.earlier_findings, run, config)) or {"resolved": {}}
    # A run keeps the revision and the date that it began with, whatever the Hub and the calendar say now.
    revision = earlier["resolved"].get("revision") if earlier.get("model") == config.model else None
    source = on_first_rank(world, partial(find_model, config.model, revision))
    if source.revision is None and Path(source.location).resolve().is_relative_to(run.path.resolve()):
        raise InputError(f"--model {config.model} lies in --out, where the run would replace it. Name another --out.")
    width = load_config(source).get_text_config().hidden_size
    date = world.broadcast_object(earlier["resolved"].get("date") or datetime.date.today().isoformat())
    tokenizer = load_tokenizer(source, config, date=date)
    data = prepare(config, tokenizer, seed=config.seed)

    config = replace(
        config,
        lr=float(f"{_RATE_TIMES_WIDTH / max(width, 64):.1e}") if config.lr is None else config.lr,
        epochs=config.epochs or (None if config.steps else 1),
        max_length=tokenizer.max_length,
        keep_best=_watched_metric(config.keep_best, evaluation_metrics, data),
    )
    findings = {
        "model": source.location if source.revision else str(Path(source.location).resolve()),
        "revision": source.revision,
        "rows": hashlib.sha256(data.train.lengths.tobytes() + data.train.trained_counts.tobytes()).hexdigest(),
        "date": tokenizer.date,
        "stop_ids": list(tokenizer.stop_ids),
        "vocabulary": _vocabulary_needed(config, tokenizer),
        "versions": {"transformers": version("transformers")},
    }

    def plan() -> run_start.Start:
        template = hashlib.sha256(str(tokenizer.tokenizer.chat_template).encode()).hexdigest()
        contents = {"model": fingerprint(source), **data.digests, "chat_template": template}
        rows = len(data.train)
        return run_start.plan_start(run, config, command=command, rows=rows, contents=contents, findings=findings)

    return _Inputs(config, source, tokenizer, data, on_first_rank(world, plan))


def _watched_metric(name: str | None, known: Sequence[str], data: Prepared) -> str | None:
    if name is None:
        return None
    metric = name if name.startswith("eval_") else f"eval_{name}"
    if metric not in known:
        raise InputError(f"--keep-best takes {' or '.join(known)}, not {name!r}.")
    if not len(data.held_out):
        raise InputError("--keep-best needs something to evaluate on. Pass --eval-data or --eval-share.")
    return metric


def _vocabulary_needed(config: RecipeConfig, tokenizer: ChatTokenizer) -> int:
    """Only the user's tokens grow the embeddings. Some tokenizers list unused ones beyond them."""
    tokens = [*config.add_tokens, *filter(None, [config.eos_token])]
    return max(tokenizer.tokenizer.convert_tokens_to_ids(tokens), default=-1) + 1


def _train(
    make_recipe: MakeRecipe, inputs: _Inputs, run: RunFolder, world: World, observer: Observer | None, restarts: int
) -> tuple[int, int] | None:
    """The last step and the one to export, or None if the run must start again from its checkpoint."""
    config, start = inputs.config, inputs.start
    model = load_model(inputs.source)
    grow_vocabulary(model, start.record["resolved"]["vocabulary"], config.seed)
    policy = make_policy(
        model,
        partial(_adamw, config, world),
        world,
        precision=config.precision,
        micro_tokens=config.micro_tokens,
        max_grad_norm=config.max_grad_norm,
    )
    start.record["resolved"]["precision"] = policy.engine.precision
    on_first_rank(world, partial(_begin, run, inputs))
    loop = Loop(make_recipe(policy, inputs.data), config, run, start, world, len(inputs.data.train))
    if observer and world.rank == 0:
        observer.started(_summary(inputs, policy, world), loop.step, start.steps)
    try:
        loop.run(observer)
    except UpdateFailedError as error:
        if restarts == _UPDATE_RESTARTS:
            raise
        loop.shrink_passes()
        notice(f"{error} Doing so now, with smaller passes.")
        return None
    return loop.step, (loop.best and loop.best.step) or loop.step


def _adamw(config: RecipeConfig, world: World, parameters: list[nn.Parameter]) -> torch.optim.AdamW:
    groups = [
        {"params": [p for p in parameters if p.dim() > 1], "weight_decay": config.weight_decay},
        {"params": [p for p in parameters if p.dim() <= 1], "weight_decay": 0.0},
    ]
    fused = world.accelerator.has_fused_optimizer() or None
    return torch.optim.AdamW(groups, lr=config.lr or 0.0, betas=(config.betas[0], config.betas[1]), fused=fused)


def _begin(run: RunFolder, inputs: _Inputs) -> None:
    try:
        run_start.begin(run, inputs.start)
        if not run.tokenizer.exists():
            with files.replacing_folder(run.tokenizer) as folder:
                inputs.tokenizer.tokenizer.save_pretrained(folder)
    except OSError as error:
        raise InputError(f"Can't start the run in {run.path}: {error.strerror}.") from error


def _finish(run: RunFolder, step: int, exported_step: int) -> None:
    export_checkpoint(run, exported_step, run.model)
    run.update_status(finished=step)


def _summary(inputs: _Inputs, policy: Policy, world: World) -> dict[str, str]:
    config, rows, engine = inputs.config, inputs.data.train, policy.engine
    trained = sum(parameter.numel() for parameter in engine.parameters().values())
    threads = f", {counted(torch.get_num_threads(), 'thread')} a process" if world.device.type == "cpu" else ""
    return {
        "model": f"{config.model}, {trained:,} trained parameters",
        "device": f"{world.accelerator.name} ({world.accelerator.chip()}{threads})",
        "processes": str(world.size),
        "backend": world.backend,
        "precision": engine.precision + ("" if engine.precision == "fp32" else ", with fp32 master weights"),
        "passes": f"up to {engine.memory_plan.step_cost:,.0f} tokens; {policy.forward.route.describe()}",
        "rows": f"{len(rows):,}, and {len(inputs.data.held_out):,} held out",
        "tokens": f"{rows.lengths.sum():,}",
        "trained tokens": f"{rows.trained_counts.sum():,}",
        "steps": f"{inputs.start.steps:,} of {counted(config.batch_size, 'row')}, at a rate of up to {config.lr:g}",
    }


@contextmanager
def naming_the_row(rows: Rows, items: Sequence[int]) -> Iterator[None]:
    """The engine knows an item by its place in the batch, but the user by its file and line."""
    try:
        yield
    except ItemTooLargeError as error:
        row = items[error.index]
        raise InputError(
            f"{rows.origin(row)}: this row of {rows.lengths[row]:,} tokens does not fit in memory, even alone and with "
            "activation checkpointing. Give each process more memory (--max-memory, fewer --processes on CPU), or "
            "lower --max-length, in a new run or in a branch of this one (--from)."
        ) from None
