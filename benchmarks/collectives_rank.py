"""One rank of the collectives benchmark. Every contender gets the same buffers and the same clock."""

import atexit
import json
import statistics
import sys
import time

import numpy as np

KIB, MIB = 2**10, 2**20
SIZES = [4, 4 * KIB, 64 * KIB, 256 * KIB, 4 * MIB, 16 * MIB, 64 * MIB]
BATCHES, BATCH_SECONDS = 5, 0.02


def with_mpich():
    from mpi4py import MPI

    ranks = MPI.COMM_WORLD

    def calls(data, out):
        yield "mpich", "all_reduce", lambda: ranks.Allreduce(MPI.IN_PLACE, data), data
        total = out[: len(data)]
        yield "mpich", "all_reduce", lambda: ranks.Allreduce(data, total), total  # The faster form counts.
        yield "mpich", "all_gather", lambda: ranks.Allgather(data, out), out

    return ranks.rank, ranks.allgather, calls


def with_torch():
    import torch
    import torch.distributed as dist

    import instep

    torch.set_num_threads(1)
    world = instep.start("cpu")
    if world.transport.name != "shared memory":
        sys.exit(f"There is nothing to compare with gloo: {world.transport.reason}.")
    groups = {"backend": dist.group.WORLD, "gloo": dist.new_group(backend="gloo")}
    atexit.register(dist.destroy_process_group, groups["gloo"])  # Its threads can abort a Python that is exiting.
    all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)

    def calls(data, out):
        tensor, gathered = torch.from_numpy(data), torch.from_numpy(out)
        yield "instep", "all_reduce", lambda: world.all_reduce(tensor), data
        yield "instep", "all_gather", lambda: world.all_gather(tensor, gathered), out
        for name, group in groups.items():
            yield name, "all_reduce", lambda group=group: dist.all_reduce(tensor, group=group), data
            yield name, "all_gather", lambda group=group: all_gather(gathered, tensor, group=group), out

    return world.rank, world.all_gather_object, calls


def seconds_per_call(call, gather):
    def batch(count):
        gather(None)
        began = time.perf_counter()
        for _ in range(count):
            call()
        return max(gather(time.perf_counter() - began)) / count

    count = max(1, int(BATCH_SECONDS / batch(2)))
    return statistics.median(batch(count) for _ in range(BATCHES))


def main(family):
    rank, gather, calls = {"mpich": with_mpich, "torch": with_torch}[family]()
    timings = []
    for size in SIZES:
        data, out = np.empty(size // 4, np.float32), np.empty(size // 2, np.float32)
        for contender, operation, call, result in calls(data, out):
            data.fill(rank + 1)
            out.fill(0)
            call()
            expected = 3 if operation == "all_reduce" else np.repeat(np.float32([1, 2]), len(data))
            if not (result == expected).all():
                sys.exit(f"{contender} got {operation} of {size} bytes wrong.")
            timings.append((contender, operation, size, seconds_per_call(call, gather)))
    if rank == 0:
        print(json.dumps(timings))


if __name__ == "__main__":
    main(sys.argv[1])
