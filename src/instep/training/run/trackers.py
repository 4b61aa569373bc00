"""Copies of the metrics for TensorBoard and Weights & Biases. Losing a dashboard never ends a run."""

import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from typing import Any

from instep.errors import InputError
from instep.notices import notice
from instep.training.run import metrics
from instep.training.run.folder import RunFolder

Write = Callable[[int, Mapping[str, float]], None]


@contextmanager
def _tensorboard(run: RunFolder, after_step: int) -> Iterator[Write]:
    """A TensorBoard writer. It purges what a killed or discarded attempt logged past `after_step`."""
    from torch.utils.tensorboard import SummaryWriter

    def write(step: int, numbers: Mapping[str, float]) -> None:
        for name, value in numbers.items():
            writer.add_scalar(_tag(name), value, step)

    first = after_step + 1 if after_step else 0
    folder, suffix = run.path / "tensorboard", f".{uuid.uuid4().hex[:12]}"
    with SummaryWriter(str(folder), purge_step=first, flush_secs=10, filename_suffix=suffix) as writer:
        for path in folder.glob(f"*{suffix}"):
            run.ledger.adopt(f"{folder.name}/{path.name}", [path], growing=True)
        yield write


@contextmanager
def _wandb(run: RunFolder, after_step: int) -> Iterator[Write]:
    """A W&B writer, with `step` as a metric: W&B's own counter can't go back, as a resume from a checkpoint does."""
    import wandb

    if (identity := run.read_status().get("wandb")) is None:
        identity = uuid.uuid4().hex[:12]
        run.update_status(wandb=identity)
    name = run.path.resolve().name
    record = run.require_record().to_stored()
    with wandb.init(id=identity, resume="allow", reinit="create_new", name=name, dir=run.path, config=record) as board:
        board.define_metric("*", step_metric="step")
        yield lambda step, numbers: board.log({"step": step, **{_tag(name): v for name, v in numbers.items()}})


_TRACKERS = {"tensorboard": _tensorboard, "wandb": _wandb}


def _tag(name: str) -> str:
    """A metric's name on a dashboard. Both kinds group their charts by what comes before a slash."""
    return f"eval/{name.removeprefix('eval_')}" if name.startswith("eval_") else f"train/{name}"


def require_trackers(names: Sequence[str]) -> None:
    for name in names:
        if name not in _TRACKERS:
            raise InputError(f"Metrics can be logged to {' and '.join(_TRACKERS)}, but not to {name!r}.")
        if find_spec(name) is None:
            raise InputError(f"Logging to {name} needs its package. Run: pip install {name}")


class Trackers:
    """The dashboards that a run logs to, on rank 0 only. One that fails is dropped with a notice."""

    def __init__(self, names: Sequence[str], run: RunFolder, after_step: int) -> None:
        self._stack = ExitStack()
        self._writers: dict[str, Write] = {}
        for name in dict.fromkeys(names):
            with self._dropping_on_failure(name):
                self._writers[name] = self._stack.enter_context(_TRACKERS[name](run, after_step))

    def log(self, line: Mapping[str, Any]) -> None:
        for name, write in list(self._writers.items()):
            with self._dropping_on_failure(name):
                for step, numbers in metrics.numbers_by_step(line).items():
                    write(step, numbers)

    def close(self) -> None:
        with self._dropping_on_failure("a dashboard"):
            self._stack.close()

    @contextmanager
    def _dropping_on_failure(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._writers.pop(name, None)
            notice(f"Logging to {name} failed and is now off ({error}). metrics.jsonl still gets every line.")
