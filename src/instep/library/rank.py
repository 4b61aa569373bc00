"""A rank that a Python call started. Its argument is the caller's private folder, which holds the job."""

import linecache
import pickle
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from instep.cli.main import main
from instep.cli.ranks import run_on_ranks

if TYPE_CHECKING:
    from instep.distributed.world import World


def _run(argv: list[str]) -> int:
    from instep.library.processes import JOB, RESULT

    with Path(argv[0], JOB).open("rb") as file:
        sys.path[:], sources = pickle.load(file)
        linecache.cache.update(sources)
        job, config = pickle.load(file)

    def work(world: "World") -> None:
        result = job(world)
        if world.rank == 0:
            Path(argv[0], RESULT).write_bytes(pickle.dumps(result))

    return run_on_ranks(work, device=config.device, timeout=config.timeout, max_memory=config.max_memory)


if __name__ == "__main__":
    main(_run)
