"""`instep doctor`: what this machine has, and the result of each check."""

import json
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from instep.config import parser
from instep.console.messages import console, show
from instep.errors import InputError, InstepError
from instep.jobs.command import run_on_ranks
from instep.text import counted
from instep.units import format_bytes

if TYPE_CHECKING:
    from instep.distributed.world import World
    from instep.workflows.doctor.run import CheckResult


@dataclass(frozen=True, kw_only=True)
class DoctorConfig:
    """Show what this machine has, and check that collectives, training, recovery and saving work on it."""

    device: str = "auto"
    """The kind of device to check."""
    processes: int | None = None
    """Processes on this machine. By default one for each accelerator, or one on CPU. The backend needs two."""
    scratch: Path | None = None
    """A folder to try a checkpoint in, which every rank can see. By default the temporary folder."""
    timeout: float = 120
    """Seconds to wait for a rank that is alive but silent."""
    json: bool = False
    """Print one JSON object instead of tables."""

    def __post_init__(self) -> None:
        if self.scratch is not None and not self.scratch.is_dir():
            raise InputError(f"--scratch names {self.scratch}, which is no folder.")
        if not self.timeout > 0:
            raise InputError(f"--timeout is {self.timeout:g}, which leaves a check no time.")


def main(argv: list[str]) -> int:
    config = parser.parse(DoctorConfig, argv, command="doctor")
    from instep.devices.registry import find_accelerator
    from instep.workflows.doctor import report
    from instep.workflows.doctor.run import run_checks, wait_for_report

    try:
        accelerator = find_accelerator(config.device)
    except InputError:  # What was found matters most when the device was not.
        if os.environ.get("RANK", "0") == "0":
            _show(config, report.describe_machine(None), [], dict)
        raise

    def job(world: "World") -> None:
        facts = {"chosen": report.describe_world(world), "ranks": report.describe_ranks(world)}
        checks, kernels = run_checks(world, config.scratch), partial(report.describe_kernels, world)
        if world.rank == 0:
            results = _show(config, report.describe_machine(accelerator) | facts, checks, kernels)
        else:
            results, _ = list(checks), kernels()
        if failed := [result.name for result in results if result.status == "failed"]:
            wait_for_report(world)
            raise InstepError(f"{counted(len(failed), 'check')} of {len(results)} failed: {', '.join(failed)}.")

    return run_on_ranks(job, device=config.device, processes=config.processes, timeout=config.timeout)


def _show(
    config: DoctorConfig, facts: dict[str, Any], checks: Iterable["CheckResult"], kernels: Callable[[], dict[str, str]]
) -> list["CheckResult"]:
    """Print the facts, the checks and the kernels that those have tried, and return the checks' results.

    Each check is printed as it ends, so that a crash inside a vendor's library shows where it happened.
    """
    if config.json:
        results = list(checks)
        passed = bool(results) and all(result.status == "passed" for result in results)
        outcomes = {"checks": list(map(asdict, results)), "kernels": kernels()}
        print(json.dumps({"ok": passed, **facts, **outcomes}, indent=2), flush=True)
        return results
    _section("Devices", {device["name"]: f"{device['state']:8}{device['reason']}" for device in facts["devices"]})
    _section("Versions", facts["versions"])
    _section("Environment", facts["environment"])
    for command, output in facts["tools"].items():
        console().print(command, style="bold")
        for line in output.splitlines():
            _row(line, "")
    if "chosen" not in facts:
        return []
    _section("Chosen", dict(map(_in_words, facts["chosen"].items())))
    _section("Ranks", {str(rank): _rank_in_words(its) for rank, its in enumerate(facts["ranks"])})
    for hazard in dict.fromkeys(hazard for its in facts["ranks"] for hazard in its["hazards"]):
        _row("hazard", hazard)
    console().print("Checks", style="bold")
    results = []
    for result in checks:
        results.append(result)
        status = "FAILED" if result.status == "failed" else result.status
        _row(result.name, f"{status:8}{result.detail}")
    _section("Fast kernels", kernels())
    return results


def _in_words(fact: tuple[str, Any]) -> tuple[str, object]:
    name, value = fact
    words = (", ".join(value) or "none") if isinstance(value, list) else value
    return name.removesuffix("_bytes").replace("_", " "), format_bytes(value) if "_bytes" in name else words


def _rank_in_words(rank: dict[str, Any]) -> str:
    free = f"{format_bytes(rank['available_memory_bytes'])} free, and {format_bytes(rank['host_memory_bytes'])} on"
    words = f"{rank['device']}, {rank['chip']}, {counted(rank['threads'], 'thread')}; {free} {rank['host']}"
    return "; ".join([words, *(f"{name}={value}" for name, value in rank["differs"].items())])


def _section(title: str, rows: Mapping[str, object]) -> None:
    if rows:
        console().print(title, style="bold")
    for name, value in rows.items():
        _row(name, value)


def _row(name: str, value: object) -> None:
    show(f"  {name:25} {value}".rstrip())
