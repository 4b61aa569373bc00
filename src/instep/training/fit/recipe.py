"""The recipe that `fit` gives the loop: the user's loss, scheduler, metrics and state."""

from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import dataclass
from typing import Any, Literal

from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from instep.engine.engine import Engine
from instep.errors import InputError
from instep.text import suggestion
from instep.training.config import LoopConfig
from instep.training.fit import json_state
from instep.training.fit.objective import DatasetRunner
from instep.training.loop import Stateful
from instep.training.order import Order, batches

_RESERVED_METRICS = ("step", "grad_norm", "lr", "rows", "retries", "skipped", "seconds", "epoch", "peak_memory")


@dataclass(frozen=True)
class UserComponents:
    """The scheduler, callbacks and state that a user may pass to `fit` beside the loss."""

    scheduler: Any
    schedule_every: Literal["step", "epoch"]
    metrics: Callable[..., Mapping[str, Any]] | None
    after_step: Callable[[dict[str, Any]], Mapping[str, Any] | None] | None
    state: Mapping[str, Any]

    def saved(self) -> dict[str, Any]:
        own = {name: _state_of(name, holder) for name, holder in self.state.items()}
        scheduler = json_state.encode(self.scheduler.state_dict(), "The scheduler's state") if self.scheduler else None
        return {"scheduler": scheduler, "state": json_state.encode(own, "state")}

    def restore(self, saved: Mapping[str, Any]) -> None:
        if self.scheduler is not None:
            self.scheduler.load_state_dict(json_state.decode(saved["scheduler"]))
        for name, own in json_state.decode(saved["state"]).items():
            if isinstance(holder := self.state[name], Stateful):
                holder.load_state_dict(own)
            elif isinstance(holder, list):
                holder[:] = own
            else:
                holder.clear()
                holder.update(own)


@dataclass
class FitRecipe:
    """The loop's `Recipe` for a call of `fit`. It sets the learning rate itself, through the user's scheduler."""

    engine: Engine
    config: LoopConfig
    order: Order
    steps: int
    train: DatasetRunner
    held_out: DatasetRunner | None
    components: UserComponents
    _is_prefetching: bool = False

    def __post_init__(self) -> None:
        assert self.engine.optimizer is not None
        self._optimizer = self.engine.optimizer
        self.engines: Mapping[str, Engine] = {"model": self.engine}
        self._on_plateau = isinstance(self.components.scheduler, ReduceLROnPlateau)

    def step(self, items: list[int]) -> dict[str, Any]:
        done = self.engine.steps
        if not self._is_prefetching:
            self._is_prefetching = True
            self._prefetch_from(done)
        lr = float(self._optimizer.param_groups[0]["lr"])
        report = self.train.step(done, done // self.order.steps_per_epoch, items)
        is_due = self.components.schedule_every == "step" or (done + 1) % self.order.steps_per_epoch == 0
        if self.components.scheduler is not None and is_due and not self._on_plateau:
            self.components.scheduler.step()
        line = {"loss": report.loss, **_checked_metrics(report.metrics, "the loss"), "grad_norm": report.grad_norm}
        line |= {"lr": lr, "rows": len(items), "retries": report.retries, "skipped": int(report.skipped)}
        added = self.components.after_step({"step": done + 1, **line}) if self.components.after_step else None
        return line | (_checked_metrics(added, "after_step") if isinstance(added, Mapping) else {})

    def evaluate(self) -> dict[str, float]:
        """The held-out metrics. A `ReduceLROnPlateau` steps here.

        It skips a last step that is no multiple of `eval_every`, so that an extended run equals one that was long from
        the start.
        """
        if self.held_out is None:
            return {}
        metrics = self.components.metrics
        means, outputs = self.held_out.evaluate(self.config.batch_size, with_outputs=metrics is not None)
        if metrics is not None:  # every rank must take the same decisions, whatever its rounding
            means |= self.engine.world.broadcast_object(_checked_metrics(metrics(*outputs), "metrics"))
        measured = {f"eval_{name}": value for name, value in means.items()}
        watched = self.config.keep_best or "eval_loss"
        if watched not in measured:
            hint = suggestion(watched, measured) or f" It has {', '.join(measured)}."
            raise InputError(f"keep_best is {watched!r}, which the evaluation does not measure.{hint}")
        if self._on_plateau and self.engine.steps and self.engine.steps % self.config.eval_every == 0:
            self.components.scheduler.step(measured[watched])
        return measured

    def state_dict(self) -> dict[str, Any]:
        groups = json_state.encode(hyperparameters(self._optimizer), "The optimizer's groups")
        return {"groups": groups, **self.components.saved()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.components.restore(state)
        for group, saved in zip(self._optimizer.param_groups, json_state.decode(state["groups"]), strict=True):
            group.update(saved)  # schedulers also move momentum

    def _prefetch_from(self, done: int) -> None:
        coming = batches(range(self.order.rows), self.order.size, self.order.seed, epochs=None, start=done)
        numbered = zip(range(done, self.steps), coming, strict=False)
        self.train.prefetch("step", ((step, step // self.order.steps_per_epoch, rows) for step, rows in numbered))


def hyperparameters(optimizer: Optimizer) -> list[dict[str, Any]]:
    return [numeric_settings(group) for group in optimizer.param_groups]


def numeric_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that are numbers. Switches such as `fused` are left out, because they follow the hardware."""

    def is_number(value: Any) -> bool:
        return isinstance(value, int | float) and not isinstance(value, bool)

    def is_numbers(value: Any) -> bool:
        return isinstance(value, tuple | list) and len(value) > 0 and all(map(is_number, value))

    return {name: value for name, value in settings.items() if is_number(value) or is_numbers(value)}


def _state_of(name: str, holder: Any) -> Any:
    if isinstance(holder, Stateful):
        return holder.state_dict()
    if isinstance(holder, MutableMapping | list):
        return dict(holder) if isinstance(holder, Mapping) else holder
    raise InputError(
        f"state[{name!r}] is a {type(holder).__name__}, which a resume could not put back in place. "
        "Give a dict, a list, or an object with state_dict and load_state_dict."
    )


def _checked_metrics(values: Any, source: str) -> dict[str, float]:
    try:
        numbers = {str(name): float(value) for name, value in values.items()}
    except (AttributeError, TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"What {source} returns must be a dict of single numbers ({error}).") from error
    if taken := [name for name in numbers if name in _RESERVED_METRICS or name.startswith(("eval_", "start_"))]:
        raise InputError(f"The metric {taken[0]!r} from {source} has a name that the loop uses. Rename it.")
    return numbers
