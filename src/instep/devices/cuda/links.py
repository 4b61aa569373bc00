"""What on a host is known to make NCCL and RCCL fail, with errors that don't say why."""

import os
import shutil
from pathlib import Path

from instep.units import format_bytes

SHARED_MEMORY = Path("/dev/shm")
_SHARED_BYTES_PER_RANK = 64 << 20
"""Between cards without a direct link, each channel of each communicator takes about 10 MB of it."""


def nccl_hazards(local_size: int, visible: int) -> list[str]:
    """The hazards, each with its remedy, on a host of `local_size` ranks where this one sees `visible` cards."""
    if local_size < 2:
        return []
    hazards = []
    free = shutil.disk_usage(SHARED_MEMORY).free if SHARED_MEMORY.is_dir() else 0
    if free < (wanted := local_size * _SHARED_BYTES_PER_RANK):
        hazards.append(
            f"{SHARED_MEMORY} has less than the {format_bytes(wanted)} free that NCCL may need for {local_size} ranks, "
            "which can end in a system error or a bus error. Start the container with --shm-size=1g or more."
        )
    if visible < local_size:
        remedy = "Show every rank all of the host's cards."
        if "SLURM_JOB_ID" in os.environ:
            remedy = "Ask Slurm for --gpus-per-node instead of --gpus-per-task, or add --gpu-bind=none."
        hazards.append(
            "The ranks of a host don't see each other's cards. NCCL may then be slow, or fail with "
            f'"invalid device ordinal". {remedy}'
        )
    return hazards
