"""`instep doctor`: what this machine has, and the result of each check."""

import json
import os
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from instep.config import parser
from instep.console.messages import console
from instep.errors import InputError, InstepError
from instep.jobs.command import run_on_ranks
from instep.text import counted, printable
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
    from instep.workflows.doctor.run import describe_machine, describe_world, run_checks, wait_for_report

    try:
        accelerator = find_accelerator(config.device)
    except InputError:  # What was found matters most when the device was not.
        if os.environ.get("RANK", "0") == "0":
            _show(config, describe_machine(None), [])
        raise

    def job(world: "World") -> None:
        facts = describe_machine(accelerator) | {"chosen": describe_world(world)}
        checks = run_checks(world, config.scratch)
        results = _show(config, facts, checks) if world.rank == 0 else list(checks)
        if failed := [result.name for result in results if result.status == "failed"]:
            wait_for_report(world)
            raise InstepError(f"{counted(len(failed), 'check')} of {len(results)} failed: {', '.join(failed)}.")

    return run_on_ranks(job, device=config.device, processes=config.processes, timeout=config.timeout)


def _show(config: DoctorConfig, facts: dict[str, Any], checks: Iterable["CheckResult"]) -> list["CheckResult"]:
    """Print the facts and the checks, and return the checks' results.

    Each check is printed as it ends, so that a crash inside a vendor's library shows where it happened.
    """
    if config.json:
        results = list(checks)
        passed = bool(results) and all(result.status == "passed" for result in results)
        print(json.dumps({"ok": passed, **facts, "checks": list(map(asdict, results))}, indent=2), flush=True)
        return results
    console().print("Devices", style="bold")
    for device in facts["devices"]:
        _row(device["name"], f"{device['state']:8}{device['reason']}")
    console().print("Versions", style="bold")
    for name, version in facts["versions"].items():
        _row(name, version)
    if "chosen" in facts:
        console().print("Chosen", style="bold")
        for name, value in facts["chosen"].items():
            words = (", ".join(value) or "none") if isinstance(value, list) else value
            _row(name.removesuffix("_bytes").replace("_", " "), format_bytes(value) if "_bytes" in name else words)
        console().print("Checks", style="bold")
    results = []
    for result in checks:
        results.append(result)
        status = "FAILED" if result.status == "failed" else result.status
        _row(result.name, f"{status:8}{result.detail}")
    return results


def _row(name: str, value: object) -> None:
    print(printable(f"  {name:22}{value}".rstrip()), flush=True)
