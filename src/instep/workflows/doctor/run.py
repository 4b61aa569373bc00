"""The checks of whether a device and its backend do all that instep asks of them."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

from instep.distributed.errors import LostRankError, WorkFailedError, name_ranks
from instep.distributed.world import World
from instep.workflows.doctor import collectives, layouts, sampling, training

Check = Callable[[World], str]
"""A check. It raises if the device is at fault, and otherwise says what it saw."""


@dataclass(frozen=True)
class CheckResult:
    """The outcome of one check, with what it saw or why it failed."""

    name: str
    status: Literal["passed", "failed", "not run"]
    detail: str


def run_checks(world: World, scratch: Path | None) -> Iterator[CheckResult]:
    """Run each check, with the same result on every rank. The collectives come first, on an unused device."""
    checks: dict[str, Check] = {
        **{name: partial(collectives.check, name) for name in collectives.CALLS},
        "bus bandwidth": collectives.check_bandwidth,
        "memory figures": training.check_memory,
        **{f"step in {each}": partial(training.check_step, each) for each in world.accelerator.precisions()},
        "AdamW": training.check_adamw,
        "out of memory": training.check_recovery,
        **{name: partial(layouts.check_layout, layout) for name, layout in layouts.layouts_of(world).items()},
        "sampling": sampling.check_sampling,
        "checkpoint": partial(training.check_checkpoint, scratch),
    }
    lost = False
    for name, check in checks.items():
        if lost:
            yield CheckResult(name, "not run", "the ranks lost each other")
            continue
        try:
            result = _run(name, check, world)
        except LostRankError as error:
            result = CheckResult(name, "failed", str(error))
            lost = True
        yield result


def wait_for_report(world: World) -> None:
    """Wait until rank 0 has printed, since a launcher ends all ranks as soon as one fails."""
    with suppress(LostRankError):
        world.barrier()


def _run(name: str, check: Check, world: World) -> CheckResult:
    try:
        return CheckResult(name, "passed", world.all_gather_object(check(world))[0])
    except WorkFailedError as error:
        reasons = error.reasons
    except LostRankError:
        raise
    except Exception as error:
        kind = "" if isinstance(error, AssertionError) else f"{type(error).__name__}: "
        reasons = world.mark_failed(kind + _first_lines(error))
    first = reasons[min(reasons)]
    return CheckResult(name, "failed", f"{name_ranks(rank for rank in reasons if reasons[rank] == first)}: {first}")


def _first_lines(error: Exception) -> str:
    """The message in one line, without torch's stack. A backend gives the cause only after a general first line."""
    return " ".join(str(error).partition("Exception raised from")[0].strip().splitlines()[:4])
