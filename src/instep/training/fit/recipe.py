"""The recipe that `fit` gives the loop: the user's loss, scheduler, metrics and state."""

import math
from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import dataclass
from itertools import islice
from typing import Any, Literal

from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from instep.engine.engine import Engine
from instep.errors import InputError
from instep.text import suggestion
from instep.training.config import LoopConfig
from instep.training.fit import json_state
from instep.training.fit.objective import DatasetPasses
from instep.training.loop import Stateful
from instep.training.order import Order

_LOOPS_OWN = ("step", "grad_norm", "lr", "rows", "retries", "skipped", "seconds", "epoch", "peak_memory")


@dataclass(frozen=True)
class Extras:
    """What a user may add to the loss."""

    scheduler: Any
    schedule_every: Literal["step", "epoch"]
    metrics: Callable[..., Mapping[str, Any]] | None
    after_step: Callable[[dict[str, Any]], Mapping[str, Any] | None] | None
    state: Mapping[str, Any]

    def saved(self) -> dict[str, Any]:
        own = {name: _state_of(name, holder) for name, holder in self.state.items()}
        return {
            "scheduler": json_state.encode(self.scheduler and self.scheduler.state_dict(), "The scheduler's state"),
            "state": json_state.encode(own, "state"),
        }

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


class Fitting:
    def __init__(
        self,
        engine: Engine,
        config: LoopConfig,
        order: Order,
        steps: int,
        train: DatasetPasses,
        held_out: DatasetPasses | None,
        extras: Extras,
    ) -> None:
        assert engine.optimizer is not None
        self.engines: Mapping[str, Engine] = {"model": engine}
        self._engine, self._optimizer, self._config, self._extras = engine, engine.optimizer, config, extras
        self._order, self._steps, self._train, self._held_out = order, steps, train, held_out
        self._steps_an_epoch = math.ceil(order.rows / order.size)
        self._on_plateau = isinstance(extras.scheduler, ReduceLROnPlateau)
        self._is_feeding = False

    def step(self, items: list[int]) -> dict[str, Any]:
        done, extras = self._engine.steps, self._extras
        if not self._is_feeding:
            self._is_feeding = True
            self._feed_from(done)
        rate = float(self._optimizer.param_groups[0]["lr"])
        report = self._train.step(done, done // self._steps_an_epoch, items)
        is_due = extras.schedule_every == "step" or (done + 1) % self._steps_an_epoch == 0
        if extras.scheduler is not None and is_due and not self._on_plateau:
            extras.scheduler.step()
        line = {"loss": report.loss, **_users_numbers(report.metrics, "the loss"), "grad_norm": report.grad_norm}
        line |= {"lr": rate, "rows": len(items), "retries": report.retries, "skipped": int(report.skipped)}
        added = extras.after_step({"step": done + 1, **line}) if extras.after_step else None
        return line | (_users_numbers(added, "after_step") if isinstance(added, Mapping) else {})

    def evaluate(self) -> dict[str, float]:
        if self._held_out is None:
            return {}
        config, metrics, step = self._config, self._extras.metrics, self._engine.steps
        means, outputs = self._held_out.evaluate(config.batch_size, with_outputs=metrics is not None)
        if metrics is not None:  # every rank must take the same decisions, whatever its rounding
            means |= self._engine.world.broadcast_object(_users_numbers(metrics(*outputs), "metrics"))
        measured = {f"eval_{name}": value for name, value in means.items()}
        watched = config.keep_best or "eval_loss"
        if watched not in measured:
            hint = suggestion(watched, measured) or f" It has {', '.join(measured)}."
            raise InputError(f"keep_best is {watched!r}, which the evaluation does not measure.{hint}")
        # Not after a last step that is off the beat, so that an extended run equals one that was long from the start.
        if self._on_plateau and step and step % config.eval_every == 0:
            self._extras.scheduler.step(measured[watched])
        return measured

    def state_dict(self) -> dict[str, Any]:
        groups = json_state.encode(hyperparameters(self._optimizer), "The optimizer's groups")
        return {"groups": groups, **self._extras.saved()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._extras.restore(state)
        for group, saved in zip(self._optimizer.param_groups, json_state.decode(state["groups"]), strict=True):
            group.update(saved)  # schedulers also move momentum

    def _feed_from(self, done: int) -> None:
        epochs, within = divmod(done, self._steps_an_epoch)
        coming = islice(self._order.batches(epochs * self._order.rows + within * self._order.size), self._steps - done)
        self._train.expect("step", ((at, at // self._steps_an_epoch, rows) for at, rows in enumerate(coming, done)))


def hyperparameters(optimizer: Optimizer) -> list[dict[str, Any]]:
    return [numeric_settings(group) for group in optimizer.param_groups]


def numeric_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Switches such as `fused` are left out, because they follow the hardware."""

    def is_number(value: Any) -> bool:
        return isinstance(value, int | float) and not isinstance(value, bool)

    return {
        name: value
        for name, value in settings.items()
        if is_number(value) or (isinstance(value, tuple | list) and value and all(map(is_number, value)))
    }


def _state_of(name: str, holder: Any) -> Any:
    if isinstance(holder, Stateful):
        return holder.state_dict()
    if isinstance(holder, MutableMapping | list):
        return dict(holder) if isinstance(holder, Mapping) else holder
    raise InputError(
        f"state[{name!r}] is a {type(holder).__name__}, which a resume could not put back in place. "
        "Give a dict, a list, or an object with state_dict and load_state_dict."
    )


def _users_numbers(values: Any, source: str) -> dict[str, float]:
    try:
        numbers = {str(name): float(value) for name, value in values.items()}
    except (AttributeError, TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"What {source} returns must be a dict of single numbers ({error}).") from error
    if taken := [name for name in numbers if name in _LOOPS_OWN or name.startswith(("eval_", "start_"))]:
        raise InputError(f"The metric {taken[0]!r} from {source} has a name that the loop uses. Rename it.")
    return numbers
