"""What this machine has, and whether a device and its backend do all that instep asks of them."""

import platform
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any, Literal

import torch

from instep.devices.contract import Accelerator
from instep.devices.registry import survey
from instep.distributed.errors import LostRankError, WorkFailedError, name_ranks
from instep.distributed.transport.connect import SHARED_MEMORY_OBSTACLE
from instep.distributed.world import World
from instep.engine.precision import choose_precision
from instep.workflows.doctor import collectives, sampling, training

Check = Callable[[World], str]
"""A check. It raises if the device is at fault, and otherwise says what it saw."""


@dataclass(frozen=True)
class CheckResult:
    """The outcome of one check, with what it saw or why it failed."""

    name: str
    status: Literal["passed", "failed", "not run"]
    detail: str


def describe_machine(chosen: Accelerator | None) -> dict[str, Any]:
    """The kinds of device with their states, and the versions of the packages that matter."""
    devices = []
    packages = ["instep", "transformers"]
    for candidate in survey():
        finding = chosen.detect() if chosen and chosen.name == candidate.name else candidate.finding
        devices.append({"name": candidate.name, **asdict(finding)})
        if finding.state != "absent" and candidate.accelerator and candidate.accelerator.plugins:
            packages += metadata.packages_distributions().get(candidate.accelerator.plugins[0].partition(".")[0], [])
    versions = {"system": platform.platform(), "python": platform.python_version(), "torch": str(torch.__version__)}
    for package in packages:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return {"devices": devices, "versions": versions}


def describe_world(world: World) -> dict[str, Any]:
    """What was chosen for this job: device, backend, transport and precision."""
    accelerator = world.accelerator
    if world.size == 1:
        shared_memory = f"not available: {SHARED_MEMORY_OBSTACLE}" if SHARED_MEMORY_OBSTACLE else "available"
    else:
        shared_memory = "in use" if world.transport.name == "shared memory" else f"not in use: {world.transport.reason}"
    return {
        "device": accelerator.name,
        "chip": accelerator.chip(),
        "processes": world.size,
        "backend": world.backend,
        "shared_memory": shared_memory,
        "precision": choose_precision(world, "auto"),
        "precisions": list(accelerator.precisions()),
        "available_memory_bytes": accelerator.memory().available,
        "limits": [name for name, holds in asdict(accelerator.limits).items() if holds],
    }


def run_checks(world: World, scratch: Path | None) -> Iterator[CheckResult]:
    """Run each check, with the same result on every rank. The collectives come first, on an unused device."""
    checks: dict[str, Check] = {
        **{name: partial(collectives.check, name) for name in collectives.CALLS},
        "memory figures": training.check_memory,
        **{f"step in {each}": partial(training.check_step, each) for each in world.accelerator.precisions()},
        "out of memory": training.check_recovery,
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
        reasons = world.mark_failed(kind + str(error).strip().partition("\n")[0])
    first = reasons[min(reasons)]
    return CheckResult(name, "failed", f"{name_ranks(rank for rank in reasons if reasons[rank] == first)}: {first}")
