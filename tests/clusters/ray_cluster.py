"""A Ray cluster in a network namespace that has only loopback."""

import os
import sys
from contextlib import contextmanager

import psutil

from tests.clusters import network
from tests.clusters.bench import PATIENCE, line_with, main, saved_step, say, steps_since, wait_for

# `ray start` tells Ray's makers of a cluster even if statistics are off, and `ray.init` does not.
HEAD = """
import signal, sys, ray
cluster = ray.init(
    "local", num_cpus=2, num_gpus=0, resources={"TPU": 0}, include_dashboard=False, object_store_memory=200_000_000
)
print(ray.__version__, cluster.address_info["gcs_address"], flush=True)
signal.pause()
"""
OWN_TRAINER = """
import sys, ray.train.torch

def train(config):
    import torch, instep
    with instep.start("cpu") as world:
        return world.size, world.local_size, world.backend, world.all_reduce(torch.tensor(world.rank + 1)).item()

ray.init("auto")
trainer = ray.train.torch.TorchTrainer(train, scaling_config=ray.train.ScalingConfig(num_workers=2))
print("returned", trainer.fit().return_value)
"""


@contextmanager
def cluster(bench):
    home = bench.folder / "home"
    home.mkdir()
    (home / "ray_bootstrap_config.yaml").write_text("{}")  # without this file, Ray asks the clouds which one it is on
    os.environ.update(HOME=str(home), RAY_TMPDIR=str(bench.folder), RAY_USAGE_STATS_ENABLED="0")
    os.environ.update(RAY_worker_niceness="0")  # or a busy machine starves the workers
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # on any system: use loopback, and look for no other address
    with network.hosts(bench.folder, 1) as (host,), host.start(sys.executable, "-c", HEAD) as head:
        assert head.wait_until(lambda: head.stdout.endswith("\n"), pause=0.25), head.stderr
        version, os.environ["RAY_ADDRESS"] = head.stdout.split()
        print(f"Ray {version}", flush=True)
        yield host


def worker_of(host, rank):
    """Ray's process, whose child the rank is."""
    for process in map(psutil.Process, map(int, network.ip("netns", "pids", host.namespace).split())):
        if process.cmdline()[1:4] == ["-P", "-m", "instep"] and process.environ().get("RANK") == str(rank):
            return process.parent()
    raise AssertionError(f"There is no rank {rank}.")


def training(bench, host):
    """two workers; one is killed, later the driver is told to stop, and the same command finishes the run"""
    command = ["instep", "ray", *bench.sft("run", processes=2, max_restarts=1)]
    bench.brake.touch()
    with host.start(*command, "--start-over") as job:

        def trains(marker):
            wait_for(
                "training",
                lambda: steps_since(job.stdout, marker) >= 8 or job.process.poll() is not None,
                lambda: job.stdout + job.stderr,
            )
            assert job.process.poll() is None, job.stdout + job.stderr

        trains("processes       2")
        worker_of(host, 1).kill()
        say(f"Rank 1's worker was killed at step {bench.step('run')}.")
        trains("resuming")
        job.process.terminate()
        assert job.process.wait(PATIENCE) == 75, job.stderr
        assert "Traceback" not in job.stderr and "rank 1" in job.stderr, job.stderr
        for line in [*job.stderr.splitlines(), line_with("resuming", job.stdout)]:
            say(line)
        step = saved_step(job.stderr)
    bench.brake.unlink()
    with host.start(*command) as job:
        assert job.process.wait(PATIENCE) == 0, job.stderr
        assert line_with("resuming", job.stdout).endswith(f"after step {step}") and "Finished at step" in job.stdout
    bench.assert_agrees("run")


def simulated(bench, host):
    """two workers on the simulated device"""
    with host.start("instep", "ray", *bench.sft("simulated", processes=2, steps=3, device="sim")) as job:
        assert job.process.wait(PATIENCE) == 0 and "simulated accelerator" in job.stdout, job.stderr
    bench.assert_agrees("simulated", steps=3)


def bad_input(bench, host):
    """a mistake is one message and status 2, and is not retried"""
    command = bench.sft("refused", processes=2, max_restarts=1, data=bench.folder / "absent.jsonl")
    with host.start("instep", "ray", *command) as job:
        assert job.process.wait(PATIENCE) == 2 and len(job.stderr.splitlines()) == 1, job.stderr
        say(job.stderr.strip())


def own_disks(bench, host):
    """the driver has a folder that the workers lack, and lacks one that they have"""
    ours, theirs, empty = (bench.folder / name for name in ("driver", "workers", "empty"))
    for folder in (ours, theirs, empty / "project"):
        folder.mkdir(parents=True)
    mounts, inside = {ours: empty, theirs: empty}, ["env", "--chdir", ours / "project", "instep", "ray"]
    with host.start(*inside, *bench.sft("", out="relative", processes=2), mounts=mounts) as job:
        assert job.process.wait(PATIENCE) == 2, job.stderr
        say(line_with("is relative to", job.stderr))
    with host.start(*inside, *bench.sft("workers/run", steps=1, processes=1), mounts=mounts) as job:
        assert job.process.wait(PATIENCE) == 0, job.stderr
        say(line_with("does not see", job.stderr))


def library(bench, host):
    """instep.start() inside a TorchTrainer of the user's own"""
    with host.start(sys.executable, "-c", OWN_TRAINER) as job:
        assert job.process.wait(PATIENCE) == 0, job.stderr
        assert "returned (2, 2, 'gloo', 3)" in job.stdout, job.stdout


if __name__ == "__main__":
    network.require("ip", "unshare", packages="iproute2")
    main(__doc__, [training, simulated, bad_input, own_disks, library], cluster)
