"""The launcher's environment variables, and what they say about this process. Imports no torch.

torchrun's variables are the common language: Slurm's are translated into them, and the Ray launcher sets them.
"""

import hashlib
import os
import re
import secrets
import socket
from collections.abc import Iterable, Mapping
from pathlib import PurePath
from typing import Any

from instep.distributed.launch.supervisor import LAUNCH_ID, RESTART_COUNT, restart_count
from instep.errors import InputError

LAUNCHER = "INSTEP_LAUNCHER"
"""Set to "srun" or "ray". Both put all hosts' output in one place."""

# Below the ports that the kernel hands out by itself, and those that Kubernetes reserves.
_PORTS = range(20000, 29000)
_THIS_PROCESS = f"process {secrets.token_hex(4)}"
_other_agents: set[str] = set()


def is_launched() -> bool:
    """Whether this process is a rank that a launcher started: torchrun, srun, Ray or instep's own supervisor."""
    adopt_slurm()
    return "RANK" in os.environ


def adopt_slurm() -> None:
    """Under srun, set torchrun's variables. What the user has set stays, and so does a launcher that srun started."""
    # `srun --pty bash` gives its shell the variables of a task, but no other task runs what is typed there.
    is_typed = "SLURM_PTY_PORT" in os.environ and (os.isatty(0) or os.isatty(2))
    if "RANK" not in os.environ and not is_typed:
        for name, value in slurm_variables(os.environ).items():
            os.environ.setdefault(name, value)


def slurm_variables(given: Mapping[str, str]) -> dict[str, str]:
    """torchrun's variables for a task of srun.

    There are none for a batch script itself, which has no step, or for a single task, which may start its own ranks.
    """
    if given.get("SLURM_STEP_NUM_TASKS", "1") == "1":
        return {}
    try:
        tasks = _tasks_by_node(given["SLURM_STEP_TASKS_PER_NODE"])
        here = tasks[int(given["SLURM_NODEID"])]
        job, step = int(given["SLURM_JOB_ID"]), int(given["SLURM_STEP_ID"])
        restarts = int(given.get("SLURM_RESTART_COUNT", "0"))
        variables = {
            LAUNCHER: "srun",
            "RANK": given["SLURM_PROCID"],
            "WORLD_SIZE": given["SLURM_STEP_NUM_TASKS"],
            "LOCAL_RANK": given["SLURM_LOCALID"],
            "LOCAL_WORLD_SIZE": str(here),
            "MASTER_ADDR": _first_node(given["SLURM_STEP_NODELIST"]) if len(tasks) > 1 else "127.0.0.1",
            # Neighbouring jobs, and steps of one job, may share a node.
            "MASTER_PORT": str(_PORTS[(job * 37 + step) % len(_PORTS)]),
            RESTART_COUNT: str(restarts),
        }
        if "SLURM_CPUS_ON_NODE" in given:
            cores = int(given.get("SLURM_CPUS_PER_TASK") or int(given["SLURM_CPUS_ON_NODE"]) // here)
            variables["OMP_NUM_THREADS"] = str(max(1, cores))
    except (KeyError, IndexError, ValueError) as error:
        fault = f"{error.args[0]} is not set" if isinstance(error, KeyError) else error
        raise InputError(
            f"srun's variables don't describe this task ({fault}). Set RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT "
            "yourself, or let srun start torchrun."
        ) from None
    return variables


def _tasks_by_node(text: str) -> list[int]:
    """The number of tasks on each node. Slurm writes 8, 8, 8, 4 as "8(x3),4"."""
    counts = []
    for part in text.split(","):
        count, _, repeats = part.removesuffix(")").partition("(x")
        counts += [int(count)] * int(repeats or 1)
    return counts


def _first_node(nodes: str) -> str:
    """The first name in a node list. Of "rack[1-2]-node[07-09,12],login" that is rack1-node07."""
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", nodes).split(",")[0]


def agent() -> str | None:
    """An id of the torchrun agent that started this rank, from the random name of its log folder.

    It stays the same through all restarts.
    """
    parts = PurePath(os.environ.get("TORCHELASTIC_ERROR_FILE", "")).parts  # .../FOLDER/attempt_0/0/error.json
    if len(parts) < 4:
        return None
    return "agent " + hashlib.sha256(f"{socket.gethostname()} {parts[-4]}".encode()).hexdigest()[:12]


def record_agents(agents: Iterable[str | None]) -> None:
    """Remember all hosts' agents for `launch_ids`, since after a change of hosts any of them may have rank 0."""
    _other_agents.update(filter(None, agents))


def launch_ids() -> list[str]:
    """The ids of this launch. A run records them, so that `is_restart_of` can recognise it later."""
    return sorted({_THIS_PROCESS, *_agents(), *filter(None, [os.environ.get(LAUNCH_ID), _slurm_job()])})


def is_restart_of(marks: Any) -> bool:
    """Whether a launcher, and not the user, has started again the command that recorded these marks."""
    recorded = set(marks if isinstance(marks, list) else filter(None, [marks]))
    if _THIS_PROCESS in recorded:
        return False
    # torchrun does not count it as a restart when a host joins, so its agents are what tells.
    ours = _agents()
    if restart_count() and not ours:  # a launch that torchrun was given no name for is always called "none"
        ours.add(os.environ.get(LAUNCH_ID, ""))
    if os.environ.get("SLURM_RESTART_COUNT", "0") != "0":
        ours.add(_slurm_job() or "")
    return bool(ours & recorded)


def _agents() -> set[str]:
    return _other_agents | set(filter(None, [agent()]))


def _slurm_job() -> str | None:
    return f"slurm job {os.environ['SLURM_JOB_ID']}" if "SLURM_JOB_ID" in os.environ else None
