"""A rank that a Python call started. Its argument is the caller's private folder, which holds the job."""

import pickle
from pathlib import Path
from typing import TYPE_CHECKING

from instep.cli.main import main
from instep.cli.ranks import run_on_ranks

if TYPE_CHECKING:
    from instep.distributed.world import World


def _run(argv: list[str]) -> int:
    from instep.library.processes import RESULT, read_job

    job, config = read_job(Path(argv[0]))

    def work(world: "World") -> None:
        result = job(world)
        if world.rank == 0:
            Path(argv[0], RESULT).write_bytes(pickle.dumps(result))

    return run_on_ranks(work, device=config.device, timeout=config.timeout, max_memory=config.max_memory)


if __name__ == "__main__":
    main(_run)
