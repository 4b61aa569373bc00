"""The facts that a bug report needs: devices, versions, each rank's place and settings, and the links between cards."""

import os
import platform
import re
import socket
import subprocess
from collections import defaultdict
from contextlib import suppress
from dataclasses import asdict
from importlib import metadata
from typing import Any

import torch

from instep.devices import host_memory
from instep.devices.contract import Accelerator
from instep.devices.registry import survey
from instep.devices.trial import OUTCOMES
from instep.distributed.errors import LostRankError, name_ranks
from instep.distributed.transport.connect import SHARED_MEMORY_OBSTACLE
from instep.distributed.world import World
from instep.engine.precision import choose_precision

_PACKAGES = ("instep", "transformers", "peft", "bitsandbytes", "triton", "ray")
_VARIABLES = (
    *("INSTEP_SIM_", "INSTEP_TRANSPORT", "INSTEP_LAUNCHER", "INSTEP_FAULTS", "MASTER_", "GLOO_", "OMP_", "MKL_"),
    *("TORCH_", "PYTORCH_", "TRITON_", "UCX_", "FI_", "LD_LIBRARY_PATH", "LD_PRELOAD"),
    *("SLURM_GPU", "SLURM_TRES_", "SLURM_STEP_GPUS", "SLURM_NTASKS", "SLURM_CPUS_"),
)
"""The beginnings of the names that are shown on every device. All other variables stay private."""
_SECRET = re.compile("TOKEN|SECRET|KEY|PASS|AUTH|CREDENTIAL")
_LOGIN_IN_URL = re.compile(r"(?<=://)[^/\s]*@")
_COLOURS = re.compile(r"\x1b\[[0-9;]*m")
_TOOL_SECONDS = 20


def describe_machine(chosen: Accelerator | None) -> dict[str, Any]:
    """What one process can tell: the kinds of device with their states, versions, settings and the vendor's tools."""
    devices = []
    packages = list(_PACKAGES)
    present = [chosen] if chosen else []
    for candidate in survey():
        finding = chosen.detect() if chosen and chosen.name == candidate.name else candidate.finding
        devices.append({"name": candidate.name, **asdict(finding)})
        if finding.state != "absent" and candidate.accelerator:
            present += [] if chosen else [candidate.accelerator]
            for plugin in candidate.accelerator.plugins[:1]:
                packages += metadata.packages_distributions().get(plugin.partition(".")[0], [])
    versions = {"system": platform.platform(), "python": platform.python_version(), "torch": str(torch.__version__)}
    for package in [*packages, *(package for each in present for package in each.kernel_packages)]:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    for accelerator in present:
        versions |= accelerator.library_versions()
    commands = [command for each in present for command in each.status_commands]
    return {
        "devices": devices,
        "versions": versions,
        "environment": _environment(*present),
        "tools": {command: _output_of(command) for command in commands},
    }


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


def describe_ranks(world: World) -> list[dict[str, Any]]:
    """Each rank's host and device, and the versions and variables in which it differs from rank 0. All call it."""
    accelerator = world.accelerator
    own = {
        "host": socket.gethostname(),
        "device": str(world.device),
        "chip": accelerator.chip(),
        "available_memory_bytes": accelerator.memory().available,
        "host_memory_bytes": host_memory.free_bytes(),
        "threads": torch.get_num_threads(),
        "hazards": accelerator.link_hazards(world.local_size),
    }
    settings = {"torch": str(torch.__version__), **accelerator.library_versions(), **_environment(accelerator)}
    gathered = world.all_gather_object((own, settings))
    first = gathered[0][1]
    return [
        facts | {"differs": {name: its.get(name) for name in first | its if its.get(name) != first.get(name)}}
        for facts, its in gathered
    ]


def describe_kernels(world: World) -> dict[str, str]:
    """The outcome of each fast kernel's trials so far, with the ranks that dropped it. All ranks call it."""
    try:
        by_rank = dict(enumerate(world.all_gather_object(OUTCOMES)))
    except LostRankError:
        by_rank = {world.rank: OUTCOMES}
    dropped: dict[str, dict[int, str]] = defaultdict(dict)
    for rank, outcomes in by_rank.items():
        for kernel, reason in outcomes.items():
            dropped[kernel] |= {rank: reason} if reason else {}
    return {
        kernel: f"dropped on {name_ranks(reasons)}: {reasons[min(reasons)]}" if reasons else "passed its trial"
        for kernel, reasons in dropped.items()
    }


def _environment(*accelerators: Accelerator) -> dict[str, str]:
    theirs = (name for each in accelerators for name in (*each.visibility_variables, *each.variable_prefixes))
    shown = (*_VARIABLES, *theirs)
    return {
        name: "(hidden)" if _SECRET.search(name.upper()) else _LOGIN_IN_URL.sub("(hidden)@", value)
        for name, value in sorted(os.environ.items())
        if name.startswith(shown)
    }


def _output_of(command: str) -> str:
    try:
        done = subprocess.run(
            command.split(), capture_output=True, text=True, errors="replace", timeout=_TOOL_SECONDS, check=False
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return f"did not run: {error}"
    return _COLOURS.sub("", done.stdout + done.stderr).expandtabs().rstrip()
