"""The checks before a job goes to Ray, and the workers and resources that it asks for."""

import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from instep.devices.ray_names import RAY_RESOURCES
from instep.errors import InputError
from instep.notices import notice
from instep.text import counted


def check_address_and_out(out: str | None) -> None:
    """Refuse a Ray Client address, and an `out` in a folder that Ray deletes."""
    if "://" in (address := os.environ.get("RAY_ADDRESS", "")):
        raise InputError(
            f"RAY_ADDRESS is {address}, but instep ray runs inside the cluster. "
            "Send it there with `ray job submit -- instep ray ...`."
        )
    if out and "runtime_resources" in Path(out).expanduser().resolve().parts:
        raise InputError(
            f"--out {out} lies in Ray's copy of the job's working directory, which Ray deletes. "
            "Give the full path of a folder that all nodes mount."
        )


def plan_workers(
    nodes: Sequence[Mapping[str, float]], device: str, processes: int | None
) -> tuple[int, dict[str, int]]:
    """The number of workers, and what each asks for: one accelerator if there are any, and its part of the cores."""
    if device == "auto":
        kind = next((name for name in RAY_RESOURCES.values() if any(node.get(name) for node in nodes)), None)
    else:
        kind = RAY_RESOURCES.get(device)
    usable = [node for node in nodes if node.get(kind or "CPU")]
    room = int(sum(node[kind or "CPU"] for node in usable))
    size = processes or (room if kind else len(usable))
    if not size:
        raise InputError(f"The Ray cluster has no {kind or 'CPU'} now. Pass --processes to wait for its autoscaler.")
    if size > room:
        notice(f"The job needs {counted(size, kind or 'CPU')} and the Ray cluster has {room}, so it waits for more.")
    sharing = [node[kind] if kind else math.ceil(size / len(usable)) for node in usable]
    cores = min((node.get("CPU", 0) // workers for node, workers in zip(usable, sharing, strict=True)), default=1)
    return size, {"CPU": int(cores), kind: 1} if kind else {"CPU": max(1, int(cores))}
