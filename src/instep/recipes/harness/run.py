"""A recipe's run from start to end: lock the folder, load the models, run the loop and export."""

import gc
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

from instep.distributed.divided import hashing_for_rank_zero
from instep.distributed.rank_zero import on_rank_zero
from instep.distributed.world import World
from instep.engine.report import UpdateFailedError
from instep.errors import InputError
from instep.lm.hf.mapped_files import watching_mapped_files
from instep.lm.memory.planner import choose_layout
from instep.lm.model import size_micro_batches
from instep.notices import notice
from instep.recipes.config import RecipeConfig
from instep.recipes.export.gap import Gap
from instep.recipes.export.rehearsal import rehearse_export
from instep.recipes.export.sample import Sample
from instep.recipes.harness.algorithm import Algorithm, Setup
from instep.recipes.harness.eval_reward import open_eval_reward
from instep.recipes.harness.export import export_run
from instep.recipes.harness.inputs import Inputs, read_inputs
from instep.recipes.harness.model_spec import spec_of
from instep.recipes.harness.step_metrics import Throughput
from instep.recipes.registry import find_recipe
from instep.text import counted
from instep.training.loop import Loop, Observer, Recipe
from instep.training.order import Order
from instep.training.run import host_checks, metrics, resume
from instep.training.run.folder import RunFolder

_UPDATE_RESTARTS = 3
_REPLIES = ("reply", "replies")
_BATCH_UNITS = {"sft": ("row", "rows"), "pairs": ("pair", "pairs"), "feedback": _REPLIES, "prompts": _REPLIES}
"""What --batch-size counts in each row format. Nothing else in the harness tells the formats apart."""


@dataclass(frozen=True)
class Finished:
    """The result of a run that reached its last step, or that a callback stopped."""

    step: int
    model: Path
    """The exported model's folder, or the adapter's if none was merged."""
    exported_step: int | None
    """The step that was exported. None if the run had finished before."""
    gaps: Mapping[str, Gap] = field(default_factory=dict, repr=False)
    """How far each export is from the trained model, by the name of its folder."""
    history: list[metrics.Line] = field(default_factory=list, repr=False)
    """The lines of metrics.jsonl."""
    stopped: bool = False
    """Whether a callback ended it early. The same call then continues it."""

    @classmethod
    def earlier(cls, run: RunFolder, step: int, world: World) -> "Finished":
        """The result of a run that had finished before."""
        return cls(step, run.exported() or run.model, None, history=_history(run, world))


def run_recipe(name: str, config: RecipeConfig, world: World, observer: Observer | None = None) -> Finished:
    """Train with the registry's recipe of that name: begin, resume or extend the run in `config.out`, and export."""
    return run_algorithm(find_recipe(name).algorithm(), config, world, observer)


def run_algorithm(algorithm: Algorithm[Any], config: RecipeConfig, world: World, observer: Observer | None) -> Finished:
    """As `run_recipe`, for an algorithm that need not be the registry's."""
    algorithm = algorithm.under(config)
    host_checks.require_same_settings(world, algorithm.command, config, ("torch", "transformers", "tokenizers"))
    run = RunFolder(config.out)
    with _locking(run, world), watching_mapped_files(world.hooks):
        inputs = read_inputs(algorithm, config, run, world)
        if inputs.start.finished_at is not None:
            return Finished.earlier(run, inputs.start.finished_at, world)
        for text in inputs.data.notices:
            notice(text)
        if inputs.start.notice:
            notice(inputs.start.notice)

        restarts, ending = 0, None
        while ending is None:
            ending = _train(algorithm, inputs, run, world, observer, restarts)
            gc.collect()  # the next attempt, or the export, needs this one's memory
            world.accelerator.release_memory()
            inputs = replace(inputs, start=replace(inputs.start, afresh=False))
            restarts += 1
        return _finish(run, inputs, *ending, world)


@contextmanager
def open_recipe(algorithm: Algorithm[Any], setup: Setup[Any]) -> Iterator[Recipe]:
    """Make the recipe and size its micro-batches. One that holds more than memory has a `close`, called on leaving."""
    recipe = algorithm.make(setup)
    with ExitStack() as stack:
        if hasattr(recipe, "close"):
            stack.callback(recipe.close)
        size_micro_batches(setup.models, setup.config.micro_tokens)
        yield recipe


@contextmanager
def _locking(run: RunFolder, world: World) -> Iterator[None]:
    """Hold the run folder's lock on rank 0, and check that every rank sees that folder."""
    claim = run.claimed() if world.rank == 0 else nullcontext()
    on_rank_zero(world, claim.__enter__)
    try:
        host_checks.require_shared_folder(world, run.path)
        yield
    finally:
        claim.__exit__(None, None, None)


def _train(
    algorithm: Algorithm[Any], inputs: Inputs, run: RunFolder, world: World, observer: Observer | None, restarts: int
) -> tuple[int, int, bool] | None:
    """The last step, the one to export and whether it was stopped; or None if it must start again from a checkpoint."""
    config, start, order = inputs.config, inputs.start, inputs.order
    spec = spec_of(start.record, inputs.source)
    lengths, reply = inputs.data.train.lengths, config.reply_budget(inputs.tokenizer.max_length)
    longest_row, step_tokens = int(lengths.max()) + reply, config.batch_size * (float(lengths.mean()) + reply)
    needs = [need.with_images(inputs.data.image_tokens) for need in algorithm.sizes(config, spec)]
    layout, reason = choose_layout(needs, world, config, longest_row, step_tokens)
    identity = resume.identity(start.record, config)
    planned = partial(_planned_rows, order, start)
    open_folder = cache(partial(hashing_for_rank_zero, world, run.path, partial(_begin, run, inputs)))
    setup = Setup(config, world, inputs.tokenizer, inputs.data, spec, layout, run, identity, planned, open_folder)
    setup.steps = range(start.record.origin.step + 1, start.record.steps + 1)
    with algorithm.before_models(setup), ExitStack() as stack:
        setup.add_model(spec, lr=config.lr or 0.0)
        on_rank_zero(world, partial(_rehearse, run, inputs))
        evaluator = stack.enter_context(open_eval_reward(setup, getattr(observer, "sampled", None)))
        recipe = stack.enter_context(open_recipe(algorithm, setup))
        open_folder()
        rows, meter = len(inputs.data.train), Throughput(setup.models)
        loop = Loop(recipe, config, run, start, world, rows, rows_per_step=order.size, meter=meter, evaluator=evaluator)
        if observer and world.rank == 0:
            observer.started(_summary(algorithm, setup, start.record.steps, reason), loop.step, start.record.steps)
        try:
            loop.run(observer)
        except UpdateFailedError as error:
            if restarts == _UPDATE_RESTARTS:
                raise
            loop.shrink_micro_batches()
            notice(f"{error} Doing so now, with smaller micro-batches.")
            return None
        if hasattr(recipe, "conclude"):  # it may refuse the export of a run that learned nothing
            recipe.conclude()
    best_step = loop.best.step if loop.best else None
    return loop.step, best_step or loop.step, loop.stopped


def _planned_rows(order: Order, start: resume.Start) -> np.ndarray:
    batches = islice(order.batches(start.record.origin.rows_seen), start.record.steps - start.record.origin.step)
    # Two epochs' worth holds every row, wherever in an epoch the run begins.
    return np.unique(np.fromiter(islice(chain.from_iterable(batches), 2 * order.rows), np.int64))


def _rehearse(run: RunFolder, inputs: Inputs) -> None:
    spec, sample = spec_of(inputs.start.record, inputs.source), Sample.of(inputs.data, inputs.tokenizer)
    rehearse_export(run, inputs.start, spec, inputs.tokenizer, sample)


def _begin(run: RunFolder, inputs: Inputs) -> None:
    try:
        is_verifiable = run.ledger.knows(run.tokenizer.name) and not inputs.start.afresh
        resume.begin(run, inputs.start)
        (_mend_tokenizer if is_verifiable else _save_tokenizer)(run, inputs)
        run.ledger.write(run.export_sample.name, Sample.of(inputs.data, inputs.tokenizer).to_json().encode())
    except OSError as error:
        raise InputError(f"Can't start the run in {run.path}: {error.strerror}.") from error


def _save_tokenizer(run: RunFolder, inputs: Inputs) -> None:
    with run.ledger.writing_folder(run.tokenizer.name) as folder:
        inputs.tokenizer.tokenizer.save_pretrained(folder)
        if inputs.tokenizer.images:
            inputs.tokenizer.images.save(folder)


def _mend_tokenizer(run: RunFolder, inputs: Inputs) -> None:
    if problem := run.tokenizer_damage():
        notice(f"{problem}, so the run's tokenizer is written again.")
        _save_tokenizer(run, inputs)


def _finish(run: RunFolder, inputs: Inputs, step: int, exported_step: int, stopped: bool, world: World) -> Finished:
    on_rank_zero(world, partial(_mend_tokenizer, run, inputs))
    gaps = export_run(run, exported_step, world)
    hashing_for_rank_zero(world, run.path, partial(run.mark_finished, None if stopped else step))
    model = on_rank_zero(world, run.exported) or run.model
    return Finished(step, model, exported_step, gaps, _history(run, world), stopped)


def _history(run: RunFolder, world: World) -> list[metrics.Line]:
    return on_rank_zero(world, partial(metrics.read, run.metrics))


def _summary(algorithm: Algorithm[Any], setup: Setup[Any], steps: int, reason: str) -> dict[str, str]:
    """The lines that are shown as a run starts. `reason` says why its strategy was chosen."""
    config, world = setup.config, setup.world
    rows = setup.data.train
    engine, fast_paths = setup.policy.engine, setup.policy.forward.fast_paths
    threads = f", {counted(torch.get_num_threads(), 'thread')} a process" if world.device.type == "cpu" else ""
    drawn = algorithm.rows_per_step(config)  # a batch ends with its epoch
    batch = counted(config.batch_size * min(drawn, len(rows)) // drawn, *_BATCH_UNITS[algorithm.row_format])
    summary = {
        "model": f"{config.model}, {engine.trained_count:,} trained parameters",
        "device": f"{world.accelerator.name} ({world.accelerator.chip()}{threads})",
        "processes": str(world.size),
        "backend": world.backend,
        "precision": engine.precision + ("" if engine.precision == "fp32" else ", with fp32 master weights"),
        "strategy": f"{setup.layout.describe()}: {reason}",
        "micro-batches": f"up to {engine.memory_plan.step_cost:,.0f} tokens; {fast_paths.describe()}",
        "rows": f"{len(rows):,}, and {len(setup.data.held_out):,} held out",
        "tokens": f"{rows.lengths.sum():,}",
        "trained tokens": f"{rows.trained_counts.sum():,}",
        "steps": f"{steps:,} of {batch}, at a learning rate of up to {config.lr:g}",
    }
    if not rows.trained_counts.any():  # prompts have no loss mask
        del summary["trained tokens"]
    return summary
