"""What `fit` does around its steps: make the engine, claim the folder, run the loop and write the result."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from instep.distributed import internals
from instep.distributed.batchnorm import SyncBatchNorm
from instep.distributed.rank_zero import on_rank_zero
from instep.distributed.world import World
from instep.engine.engine import Engine
from instep.engine.report import UpdateFailedError
from instep.errors import InputError, InstepError, StoppedError
from instep.notices import notice
from instep.text import counted
from instep.training.best import Best
from instep.training.checkpoint import format as stored
from instep.training.config import LoopConfig
from instep.training.fit.loader import Collate, MicroBatchLoader
from instep.training.fit.objective import DatasetRunner, Objective
from instep.training.fit.recipe import FitRecipe, UserComponents, hyperparameters, numeric_settings
from instep.training.fit.resume import COMMAND, agreed_settings, plan_fit
from instep.training.loop import Loop, Observer
from instep.training.order import Order
from instep.training.run import host_checks, metrics, resume
from instep.training.run.folder import RunFolder
from instep.training.run.trackers import require_trackers

_LOWER_IS_BETTER = {"loss": True, "perplexity": True, "error": True, "accuracy": False}
_SCHEDULER_CONSTANTS = ("T_max", "T_0", "total_steps", "total_iters", "step_size", "gamma", "factor", "patience")
_SCHEDULER_PROGRESS = ("last_epoch", "best", "num_bad_epochs", "cooldown_counter", "mode_worse")


@dataclass(frozen=True, kw_only=True)
class FitArguments:
    """The arguments of `instep.fit` that are no settings of the loop."""

    model: nn.Module
    data: Any
    eval_data: Any
    collate: Collate
    workers: int
    objective: Objective
    optimizer: Optimizer | Callable[[list[nn.Parameter]], Optimizer]
    components: UserComponents
    lower_is_better: bool | None
    settings: Mapping[str, Any]
    blocks: Sequence[nn.Module]
    micro_cost: float | None
    save_adapter: Callable[[nn.Module, Mapping[str, Tensor], Path], None] | None = None
    """Writes the adapter of a model that has one into a folder, given all its weights."""

    @property
    def held_out_rows(self) -> int:
        return 0 if self.eval_data is None else len(self.eval_data)


@dataclass(frozen=True)
class Fitted:
    """The result of `instep.fit`."""

    step: int
    exported_step: int
    """The step whose weights the model has: the last, or the best."""
    model: Path
    """Those weights, as a safetensors file."""
    history: list[metrics.Line] = field(repr=False)
    """The lines of metrics.jsonl."""
    adapter: Path | None = None
    """Of a peft model, the folder with its adapter."""
    stopped: bool = False
    """Whether a callback ended it early. The same call then continues it."""


def run_fit(fit: FitArguments, config: LoopConfig, world: World, observer: Observer | None) -> Fitted:
    """One rank's part of a fit. The row counts are compared first, since settings derived from them would mislead."""
    agreed_settings(world, {"rows": len(fit.data)}, fit.held_out_rows)
    host_checks.require_same_settings(world, COMMAND, config)
    require_trackers(config.log_to)
    run = RunFolder(config.out)
    order = Order(len(fit.data), config.batch_size, config.seed)
    steps = config.steps or order.steps_until(config.epochs or 1, 0)
    engine, components = _make_engine(fit, config, world)
    with _releasing_model(engine), ExitStack() as stack:
        best = _best_to_keep(config, components, fit)
        defining = agreed_settings(world, _definition(fit, config, engine, components), fit.held_out_rows)
        if world.size > 1:
            _warn_about_several_ranks(fit)
        on_rank_zero(world, partial(stack.enter_context, run.claimed()))
        host_checks.require_shared_folder(world, run.path)

        def runner(data: Any) -> DatasetRunner:
            loader = stack.enter_context(closing(MicroBatchLoader(data, fit.collate, config.seed, fit.workers)))
            return DatasetRunner(engine, fit.objective, data, loader)

        held_out = None if fit.eval_data is None else runner(fit.eval_data)
        recipe = FitRecipe(engine, config, order, steps, runner(fit.data), held_out, components)
        recipe.state_dict()  # what can't be saved is refused now, and not at the first checkpoint
        start = on_rank_zero(world, partial(plan_fit, run, config, steps, defining))
        on_rank_zero(world, partial(_begin, run, start))
        loop = Loop(recipe, config, run, start, world, order.rows, sets_lr=False, saves_frozen=True, best=best)
        if observer and world.rank == 0:
            observer.started(_summary(fit, config, engine, steps), loop.step, steps)
        try:
            loop.run(observer)
        except UpdateFailedError:
            loop.shrink_micro_batches()
            raise
        exported = loop.best.step if loop.best and loop.best.step else loop.step
        if exported != loop.step:
            _load(engine, run, exported)
        history = on_rank_zero(world, partial(_finish, fit, run, None if loop.stopped else loop.step, exported))
    adapter = run.adapter if fit.save_adapter else None
    return Fitted(loop.step, exported, run.model / "model.safetensors", history, adapter, loop.stopped)


@contextmanager
def _releasing_model(engine: Engine) -> Iterator[None]:
    """Give the user's model back unsharded. That takes all ranks, so not after an error that may have ended some."""
    try:
        yield
    except Exception as error:
        if engine.world.size == 1 or isinstance(error, StoppedError):
            engine.release()
        raise
    engine.release()


def load_result(fit: FitArguments, config: LoopConfig, fitted: Fitted, world: World) -> None:
    """Put what other processes have fitted into the caller's own model, optimizer, scheduler and state."""
    run = RunFolder(config.out)
    engine, components = _make_engine(fit, config, world)
    _load(engine, run, fitted.exported_step)
    components.restore(stored.read_state(stored.folder_of(run.checkpoints, fitted.step))["state"]["recipe"])


def _load(engine: Engine, run: RunFolder, step: int) -> None:
    engine.load_state_dict(stored.read_engine(stored.folder_of(run.checkpoints, step), "model"))


def _make_engine(fit: FitArguments, config: LoopConfig, world: World) -> tuple[Engine, UserComponents]:
    scheduler = fit.components.scheduler
    if isinstance(scheduler, LRScheduler) and scheduler.optimizer is not fit.optimizer:
        raise InputError("The scheduler belongs to another optimizer. Pass that one too, or a function of it.")
    if not fit.model.training:  # Parts that the user holds in evaluation mode stay so.
        fit.model.train()
    engine = Engine(
        fit.model,
        partial(_optimizer, fit, {parameter: name for name, parameter in fit.model.named_parameters()}),
        world=world,
        precision=config.precision,
        micro_cost=fit.micro_cost,
        max_grad_norm=config.max_grad_norm,
        lockstep=fit.objective.split == "ranks",
        blocks=fit.blocks,
        strategy="replicate" if config.strategy == "auto" else config.strategy,
        shard_size=config.shard_size,
    )
    if callable(scheduler):
        scheduler = scheduler(engine.optimizer)
    return engine, replace(fit.components, scheduler=scheduler)


def _optimizer(fit: FitArguments, names: Mapping[nn.Parameter, str], parameters: list[nn.Parameter]) -> Optimizer:
    """Make the user's optimizer, or point an existing one at the model's parameters on the device.

    `names` has the parameters from before the model moved, which on some devices replaces them.
    """
    optimizer = fit.optimizer if isinstance(fit.optimizer, Optimizer) else fit.optimizer(parameters)
    if isinstance(optimizer, torch.optim.LBFGS | torch.optim.SparseAdam):
        raise InputError(f"{type(optimizer).__name__} can't be used: each step has one gradient, and that is dense.")
    if optimizer is fit.optimizer:
        state = optimizer.state_dict()
        for group in optimizer.param_groups:
            group["params"] = [fit.model.get_parameter(names[old]) if old in names else old for old in group["params"]]
        optimizer.load_state_dict(state)  # which puts it where the parameters now are
    return optimizer


def _best_to_keep(config: LoopConfig, components: UserComponents, fit: FitArguments) -> Best | None:
    """The `Best` for `keep_best`, if that is set. Also checks a `ReduceLROnPlateau`, which watches the same metric."""
    metric = config.keep_best or "eval_loss"
    lower = fit.lower_is_better
    if lower is None:
        lower = next((lower for ending, lower in _LOWER_IS_BETTER.items() if metric.endswith(ending)), None)
    if lower is None:
        raise InputError(f"Is a lower {metric} better? Say so with lower_is_better=True or False.")
    if isinstance(components.scheduler, ReduceLROnPlateau):
        if fit.eval_data is None or not config.eval_every:
            raise InputError("ReduceLROnPlateau steps after each evaluation. Pass eval_data, and eval_every above 0.")
        mode = "min" if lower else "max"
        if components.scheduler.mode != mode:
            raise InputError(f"ReduceLROnPlateau watches {metric} (see keep_best), so it needs mode={mode!r}.")
    return Best(metric, lower_is_better=lower) if config.keep_best else None


def _warn_about_several_ranks(fit: FitArguments) -> None:
    norms = [module for module in fit.model.modules() if isinstance(module, internals.BatchNorm) and module.training]
    if fit.objective.split == "never":
        notice("With split='never' one process runs each batch, and the others wait. See split='ranks'.")
    elif not all(isinstance(norm, SyncBatchNorm) for norm in norms):
        notice(
            "The model's BatchNorm sees only its own process's rows, so the result depends on the number of processes. "
            "Use model = instep.SyncBatchNorm.convert(model)."
        )


def _definition(fit: FitArguments, config: LoopConfig, engine: Engine, components: UserComponents) -> dict[str, Any]:
    """The settings that define a fit, which a resume must repeat.

    An optimizer or scheduler that the user holds may have run already, so only what can't have changed counts.
    """
    assert engine.optimizer is not None
    found = {
        "model": type(fit.model).__name__,
        "parameters": engine.trained_count,
        "rows": len(fit.data),
        **{name: getattr(config, name) for name in ("batch_size", "seed", "max_grad_norm")},
        "split": fit.objective.split,
        "optimizer": type(engine.optimizer).__name__,
        **_prefixed("optimizer", numeric_settings(engine.optimizer.defaults)),
        "scheduler": None if components.scheduler is None else type(components.scheduler).__name__,
        "schedule_every": components.schedule_every,
        "state": sorted(components.state),
    }
    if not isinstance(fit.optimizer, Optimizer) and len(engine.optimizer.param_groups) > 1:
        found["optimizer.groups"] = hyperparameters(engine.optimizer)
    if components.scheduler is not None:
        settings = numeric_settings(components.scheduler.state_dict())
        names = [name for name in settings if not name.startswith("_") and name not in _SCHEDULER_PROGRESS]
        kept = [name for name in names if callable(fit.components.scheduler) or name in _SCHEDULER_CONSTANTS]
        found |= _prefixed("scheduler", {name: settings[name] for name in kept})
    if isinstance(components.scheduler, ReduceLROnPlateau):
        found |= {"scheduler.every": config.eval_every, "scheduler.watches": config.keep_best or "eval_loss"}
    return found | _prefixed("settings", fit.settings)


def _prefixed(prefix: str, values: Mapping[str, Any]) -> dict[str, Any]:
    return {f"{prefix}.{name}": value for name, value in values.items()}


def _begin(run: RunFolder, start: resume.Start) -> None:
    try:
        resume.begin(run, start)
    except OSError as error:
        raise InputError(f"Can't start the fit in {run.path}: {error.strerror}.") from error


def _finish(fit: FitArguments, run: RunFolder, last: int | None, exported: int) -> list[metrics.Line]:
    """Export the weights of step `exported`, mark the run as finished at its `last` step, and return its metrics."""
    with stored.open_weights(stored.folder_of(run.checkpoints, exported), "model") as saved:
        tensors = {name: tensor.read() for name, tensor in (saved["weights"] | saved["buffers"]).items()}
    try:
        with run.ledger.writing_folder(run.model.name) as folder:
            save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
        if fit.save_adapter:
            with run.ledger.writing_folder(run.adapter.name) as folder:
                fit.save_adapter(fit.model, tensors, folder)
        run.mark_finished(last)
    except (OSError, SafetensorError) as error:
        raise InstepError(f"Could not write the weights to {run.model} ({error}). The checkpoint is whole.") from error
    return metrics.read(run.metrics)


def _summary(fit: FitArguments, config: LoopConfig, engine: Engine, steps: int) -> dict[str, str]:
    world = engine.world
    return {
        "model": f"{type(fit.model).__name__}, {engine.trained_count:,} trained parameters",
        "device": f"{world.accelerator.name} ({world.accelerator.chip()})",
        "processes": str(world.size),
        "precision": engine.precision,
        "rows": f"{len(fit.data):,}, and {fit.held_out_rows:,} held out",
        "steps": f"{steps:,} of {counted(min(config.batch_size, len(fit.data)), 'row')}",
    }
