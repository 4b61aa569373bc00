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
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from instep import files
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
from instep.training.fit.loader import Collate, Feed
from instep.training.fit.objective import DatasetPasses, Objective
from instep.training.fit.recipe import Extras, Fitting, hyperparameters, numeric_settings
from instep.training.fit.resume import COMMAND, agreed, plan_fit
from instep.training.loop import Loop, Observer
from instep.training.order import Order
from instep.training.run import host_checks, metrics, resume
from instep.training.run.folder import RunFolder
from instep.training.run.trackers import require_trackers

_LOWER_IS_BETTER = {"loss": True, "perplexity": True, "error": True, "accuracy": False}
_SCHEDULERS_CONSTANTS = ("T_max", "T_0", "total_steps", "total_iters", "step_size", "gamma", "factor", "patience")
_SCHEDULERS_PROGRESS = ("last_epoch", "best", "num_bad_epochs", "cooldown_counter", "mode_worse")


@dataclass(frozen=True, kw_only=True)
class Fit:
    """The arguments of `instep.fit` that are no settings of the loop."""

    model: nn.Module
    data: Any
    eval_data: Any
    collate: Collate
    workers: int
    objective: Objective
    optimizer: Optimizer | Callable[[list[nn.Parameter]], Optimizer]
    extras: Extras
    lower_is_better: bool | None
    settings: Mapping[str, Any]
    blocks: Sequence[nn.Module]
    micro_cost: float | None


@dataclass(frozen=True)
class Fitted:
    step: int
    exported_step: int
    """The step whose weights the model has: the last, or the best."""
    model: Path
    """Those weights, as a safetensors file."""
    history: list[metrics.Line] = field(repr=False)
    """The lines of metrics.jsonl."""


def run_fit(fit: Fit, config: LoopConfig, world: World, observer: Observer | None) -> Fitted:
    held_out_rows = 0 if fit.eval_data is None else len(fit.eval_data)
    agreed(world, {"rows": len(fit.data)}, held_out_rows)  # first, since settings that follow from it would mislead
    host_checks.require_same_settings(world, COMMAND, config)
    require_trackers(config.log_to)
    run, order = RunFolder(config.out), Order(len(fit.data), config.batch_size, config.seed)
    steps = config.steps or order.steps_until(config.epochs or 1, 0)
    engine, extras = _engine_and_extras(fit, config, world)
    with _giving_the_model_back(engine), ExitStack() as stack:
        best = _watched(config, extras, fit)
        defining = agreed(world, _defining(fit, config, engine, extras), held_out_rows)
        _give_notices(fit, world)
        on_rank_zero(world, partial(stack.enter_context, run.claimed()))
        host_checks.require_shared_folder(world, run.path)

        def passes(data: Any) -> DatasetPasses:
            feed = stack.enter_context(closing(Feed(data, fit.collate, config.seed, fit.workers)))
            return DatasetPasses(engine, fit.objective, data, feed)

        held_out = None if fit.eval_data is None else passes(fit.eval_data)
        recipe = Fitting(engine, config, order, steps, passes(fit.data), held_out, extras)
        recipe.state_dict()  # what can't be saved is refused now, and not at the first checkpoint
        start = on_rank_zero(world, partial(plan_fit, run, config, steps, defining))
        on_rank_zero(world, partial(_begin, run, start))
        loop = Loop(recipe, config, run, start, world, order.rows, sets_rates=False, saves_frozen=True, best=best)
        if observer and world.rank == 0:
            observer.started(_summary(fit, config, engine, steps), loop.step, steps)
        try:
            loop.run(observer)
        except UpdateFailedError:
            loop.shrink_micro_batches()
            raise
        exported = (loop.best and loop.best.step) or loop.step
        if exported != loop.step:
            _load(engine, run, exported)
        history = on_rank_zero(world, partial(_finish, run, loop.step, exported))
    return Fitted(loop.step, exported, run.model / "model.safetensors", history)


@contextmanager
def _giving_the_model_back(engine: Engine) -> Iterator[None]:
    """Making a sharded model whole takes all ranks, and after most errors some of them may be gone."""
    try:
        yield
    except Exception as error:
        if engine.world.size == 1 or isinstance(error, StoppedError):
            engine.release()
        raise
    engine.release()


def take_over(fit: Fit, config: LoopConfig, fitted: Fitted, world: World) -> None:
    """Put what other processes have fitted into the caller's own model, optimizer, scheduler and state."""
    run = RunFolder(config.out)
    engine, extras = _engine_and_extras(fit, config, world)
    _load(engine, run, fitted.exported_step)
    extras.restore(stored.read_state(stored.folder_of(run.checkpoints, fitted.step))["state"]["recipe"])


def _load(engine: Engine, run: RunFolder, step: int) -> None:
    engine.load_state_dict(stored.read_engine(stored.folder_of(run.checkpoints, step), "model"))


def _engine_and_extras(fit: Fit, config: LoopConfig, world: World) -> tuple[Engine, Extras]:
    scheduler = fit.extras.scheduler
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
    )
    if callable(scheduler):
        scheduler = scheduler(engine.optimizer)
    return engine, replace(fit.extras, scheduler=scheduler)


def _optimizer(fit: Fit, names: Mapping[nn.Parameter, str], parameters: list[nn.Parameter]) -> Optimizer:
    """`names` are the parameters' from before the model moved, which on some devices replaces them."""
    optimizer = fit.optimizer if isinstance(fit.optimizer, Optimizer) else fit.optimizer(parameters)
    if isinstance(optimizer, torch.optim.LBFGS | torch.optim.SparseAdam):
        raise InputError(f"{type(optimizer).__name__} can't be used: each step has one gradient, and that is dense.")
    if optimizer is fit.optimizer:
        state = optimizer.state_dict()
        for group in optimizer.param_groups:
            group["params"] = [fit.model.get_parameter(names[old]) if old in names else old for old in group["params"]]
        optimizer.load_state_dict(state)  # which puts it where the parameters now are
    return optimizer


def _watched(config: LoopConfig, extras: Extras, fit: Fit) -> Best | None:
    metric, lower = config.keep_best or "eval_loss", fit.lower_is_better
    if lower is None:
        lower = next((lower for ending, lower in _LOWER_IS_BETTER.items() if metric.endswith(ending)), None)
    if lower is None:
        raise InputError(f"Is a lower {metric} better? Say so with lower_is_better=True or False.")
    if isinstance(extras.scheduler, ReduceLROnPlateau):
        if fit.eval_data is None or not config.eval_every:
            raise InputError("ReduceLROnPlateau steps after each evaluation. Pass eval_data, and eval_every above 0.")
        if extras.scheduler.mode != (mode := "min" if lower else "max"):
            raise InputError(f"ReduceLROnPlateau watches {metric} (see keep_best), so it needs mode={mode!r}.")
    return Best(metric, lower_is_better=lower) if config.keep_best else None


def _give_notices(fit: Fit, world: World) -> None:
    if fit.objective.split == "never":
        if world.size > 1:
            notice("With split='never' one process runs each batch, and the others wait. See split='ranks'.")
        return
    norms = [module for module in fit.model.modules() if isinstance(module, internals.BatchNorm) and module.training]
    if world.size > 1 and not all(isinstance(norm, SyncBatchNorm) for norm in norms):
        notice(
            "The model's BatchNorm sees only its own process's rows, so the result depends on the number of processes. "
            "Use model = instep.SyncBatchNorm.convert(model)."
        )


def _defining(fit: Fit, config: LoopConfig, engine: Engine, extras: Extras) -> dict[str, Any]:
    """An optimizer or scheduler that the user holds may have run already, so only what can't have moved counts."""
    assert engine.optimizer is not None
    found = {
        "model": type(fit.model).__name__,
        "parameters": engine.trained_count,
        "rows": len(fit.data),
        **{name: getattr(config, name) for name in ("batch_size", "seed", "max_grad_norm")},
        "split": fit.objective.split,
        "optimizer": type(engine.optimizer).__name__,
        **_prefixed("optimizer", numeric_settings(engine.optimizer.defaults)),
        "scheduler": extras.scheduler and type(extras.scheduler).__name__,
        "schedule_every": extras.schedule_every,
        "state": sorted(extras.state),
    }
    if not isinstance(fit.optimizer, Optimizer) and len(groups := hyperparameters(engine.optimizer)) > 1:
        found["optimizer.groups"] = groups
    if extras.scheduler is not None:
        settings = numeric_settings(extras.scheduler.state_dict())
        names = [name for name in settings if not name.startswith("_") and name not in _SCHEDULERS_PROGRESS]
        kept = [name for name in names if callable(fit.extras.scheduler) or name in _SCHEDULERS_CONSTANTS]
        found |= _prefixed("scheduler", {name: settings[name] for name in kept})
    if isinstance(extras.scheduler, ReduceLROnPlateau):
        found |= {"scheduler.every": config.eval_every, "scheduler.watches": config.keep_best or "eval_loss"}
    return found | _prefixed("settings", fit.settings)


def _prefixed(prefix: str, values: Mapping[str, Any]) -> dict[str, Any]:
    return {f"{prefix}.{name}": value for name, value in values.items()}


def _begin(run: RunFolder, start: resume.Start) -> None:
    try:
        resume.begin(run, start)
    except OSError as error:
        raise InputError(f"Can't start the fit in {run.path}: {error.strerror}.") from error


def _finish(run: RunFolder, step: int, exported: int) -> list[metrics.Line]:
    saved = stored.read_weights(stored.folder_of(run.checkpoints, exported), "model")
    try:
        with files.replacing_folder(run.model) as folder:
            save_file(saved["weights"] | saved["buffers"], folder / "model.safetensors", metadata={"format": "pt"})
        run.update_status(finished=step)
    except (OSError, SafetensorError) as error:
        raise InstepError(f"Could not write the weights to {run.model} ({error}). The checkpoint is whole.") from error
    return metrics.read(run.metrics)


def _summary(fit: Fit, config: LoopConfig, engine: Engine, steps: int) -> dict[str, str]:
    world, held_out = engine.world, 0 if fit.eval_data is None else len(fit.eval_data)
    return {
        "model": f"{type(fit.model).__name__}, {engine.trained_count:,} trained parameters",
        "device": f"{world.accelerator.name} ({world.accelerator.chip()})",
        "processes": str(world.size),
        "precision": engine.precision,
        "rows": f"{len(fit.data):,}, and {held_out:,} held out",
        "steps": f"{steps:,} of {counted(config.batch_size, 'row')}",
    }
