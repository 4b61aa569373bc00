"""The main module of a rank that a Python call started. Its argument is the private folder that holds the job."""

import pickle
from pathlib import Path
from typing import TYPE_CHECKING

from instep.console.streams import outliving_output
from instep.jobs.command import run_on_ranks
from instep.jobs.entry import run_as_process

if TYPE_CHECKING:
    from instep.distributed.world import World


def _run(argv: list[str]) -> int:
    from instep.jobs.call import RESULT, read_job

    job, config = read_job(Path(argv[0]))

    def work(world: "World") -> None:
        result = job(world)
        if world.rank == 0:
            Path(argv[0], RESULT).write_bytes(pickle.dumps(result))

    with outliving_output():
        return run_on_ranks(work, device=config.device, timeout=config.timeout, max_memory=config.max_memory)


if __name__ == "__main__":
    run_as_process(_run)
