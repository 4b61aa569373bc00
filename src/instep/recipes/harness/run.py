"""What every recipe does around its steps: hold the folder, load the models, run the loop and export."""

import gc
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

from instep import files
from instep.distributed.rank_zero import on_rank_zero
from instep.distributed.world import World
from instep.engine.report import UpdateFailedError
from instep.errors import InputError
from instep.lm.memory.planner import choose_layout
from instep.lm.model import size_micro_batches
from instep.notices import notice
from instep.recipes.config import RecipeConfig
from instep.recipes.harness.algorithm import Algorithm, Setup
from instep.recipes.harness.export import export_run
from instep.recipes.harness.inputs import Inputs, read_inputs
from instep.recipes.harness.model_spec import spec_of
from instep.recipes.registry import RECIPES
from instep.text import counted
from instep.training.loop import Loop, Observer, Recipe
from instep.training.order import Order
from instep.training.run import host_checks, resume
from instep.training.run.folder import RunFolder

_UPDATE_RESTARTS = 3
_UNITS = {"sft": ("row", "rows"), "pairs": ("pair", "pairs"), "prompts": ("reply", "replies")}


@dataclass(frozen=True)
class Finished:
    step: int
    model: Path
    """Or the adapter, if none was merged."""
    exported_step: int | None
    """None if the run had finished before."""


def run_recipe(name: str, config: RecipeConfig, world: World, observer: Observer | None = None) -> Finished:
    """Train with the registry's recipe of that name: begin, resume or extend the run in `config.out`, and export."""
    return run_algorithm(RECIPES[name].algorithm(), config, world, observer)


def run_algorithm(algorithm: Algorithm[Any], config: RecipeConfig, world: World, observer: Observer | None) -> Finished:
    host_checks.require_same_settings(world, algorithm.command, config, ("torch", "transformers", "tokenizers"))
    run = RunFolder(config.out)
    with _holding(run, world):
        inputs = read_inputs(algorithm, config, run, world)
        if inputs.start.finished_at is not None:
            return Finished(inputs.start.finished_at, run.exported() or run.model, None)
        for text in filter(None, [*inputs.data.notices, inputs.start.news]):
            notice(text)

        restarts, ending = 0, None
        while ending is None:
            ending = _train(algorithm, inputs, run, world, observer, restarts)
            inputs, restarts = replace(inputs, start=replace(inputs.start, afresh=False)), restarts + 1
            gc.collect()  # the next attempt, or the export, needs this one's memory
            world.accelerator.release_memory()
        step, exported_step = ending
        return Finished(step, on_rank_zero(world, partial(_finish, run, step, exported_step)), exported_step)


@contextmanager
def made_recipe(algorithm: Algorithm[Any], setup: Setup[Any]) -> Iterator[Recipe]:
    """A recipe that holds more than memory, such as processes, has a `close`."""
    recipe = algorithm.make(setup)
    with ExitStack() as stack:
        if hasattr(recipe, "close"):
            stack.callback(recipe.close)
        size_micro_batches(setup.models, setup.config.micro_tokens)
        yield recipe


@contextmanager
def _holding(run: RunFolder, world: World) -> Iterator[None]:
    claim = run.claimed() if world.rank == 0 else nullcontext()
    on_rank_zero(world, claim.__enter__)
    try:
        host_checks.require_shared_folder(world, run.path)
        yield
    finally:
        claim.__exit__(None, None, None)


def _train(
    algorithm: Algorithm[Any], inputs: Inputs, run: RunFolder, world: World, observer: Observer | None, restarts: int
) -> tuple[int, int] | None:
    """The last step and the one to export, or None if the run must start again from its checkpoint."""
    config, start, rows = inputs.config, inputs.start, len(inputs.data.train)
    spec, order = spec_of(start.record, inputs.source), inputs.order
    layout, reason = choose_layout(algorithm.needs(config, spec), world, config, _longest_row(inputs))
    identity, planned = resume.identity(start.record, config), partial(_planned_rows, order, start)
    open_folder = cache(partial(on_rank_zero, world, partial(_begin, run, inputs)))
    setup = Setup(config, world, inputs.tokenizer, inputs.data, spec, layout, run, identity, planned, open_folder)
    setup.add_model(spec, lr=config.lr or 0.0)
    with made_recipe(algorithm, setup) as recipe:
        open_folder()
        loop = Loop(recipe, config, run, start, world, rows, rows_per_step=order.size)
        if observer and world.rank == 0:
            observer.started(_summary(algorithm, setup, start.record.steps, reason), loop.step, start.record.steps)
        try:
            loop.run(observer)
        except UpdateFailedError as error:
            if restarts == _UPDATE_RESTARTS:
                raise
            loop.shrink_micro_batches()
            notice(f"{error} Doing so now, with smaller passes.")
            return None
    return loop.step, (loop.best and loop.best.step) or loop.step


def _longest_row(inputs: Inputs) -> int:
    """With the reply that a prompt will get."""
    return int(inputs.data.train.lengths.max()) + inputs.config.reply_room(inputs.tokenizer.max_length)


def _planned_rows(order: Order, start: resume.Start) -> np.ndarray:
    batches = islice(order.batches(start.record.origin.rows_seen), start.record.steps - start.record.origin.step)
    # Two epochs' worth holds every row, wherever in an epoch the run begins.
    return np.unique(np.fromiter(islice(chain.from_iterable(batches), 2 * order.rows), np.int64))


def _begin(run: RunFolder, inputs: Inputs) -> None:
    try:
        resume.begin(run, inputs.start)
        if not run.tokenizer.exists():
            with files.replacing_folder(run.tokenizer) as folder:
                inputs.tokenizer.tokenizer.save_pretrained(folder)
    except OSError as error:
        raise InputError(f"Can't start the run in {run.path}: {error.strerror}.") from error


def _finish(run: RunFolder, step: int, exported_step: int) -> Path:
    export_run(run, exported_step)
    run.update_status(finished=step)
    return run.exported() or run.model


def _summary(algorithm: Algorithm[Any], setup: Setup[Any], steps: int, reason: str) -> dict[str, str]:
    config, world, rows, engine = setup.config, setup.world, setup.data.train, setup.policy.engine
    threads = f", {counted(torch.get_num_threads(), 'thread')} a process" if world.device.type == "cpu" else ""
    batch = counted(config.batch_size, *_UNITS[algorithm.row_format])
    summary = {
        "model": f"{config.model}, {engine.trained_count:,} trained parameters",
        "device": f"{world.accelerator.name} ({world.accelerator.chip()}{threads})",
        "processes": str(world.size),
        "backend": world.backend,
        "precision": engine.precision + ("" if engine.precision == "fp32" else ", with fp32 master weights"),
        "strategy": f"{setup.layout.describe()}: {reason}",
        "passes": f"up to {engine.memory_plan.step_cost:,.0f} tokens; {setup.policy.forward.fast_paths.describe()}",
        "rows": f"{len(rows):,}, and {len(setup.data.held_out):,} held out",
        "tokens": f"{rows.lengths.sum():,}",
        "trained tokens": f"{rows.trained_counts.sum():,}",
        "steps": f"{steps:,} of {batch}, at a rate of up to {config.lr:g}",
    }
    if algorithm.row_format == "prompts":
        del summary["trained tokens"]
    return summary
