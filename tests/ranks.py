"""Real rank processes for tests. They are forked from a server that has done the imports, and kept between tests."""

import faulthandler
import gc
import io
import marshal
import multiprocessing
import os
import pickle
import signal
import tempfile
import time
import traceback
import types
from multiprocessing.connection import wait

import cloudpickle

MOST_POOLS = 10
GRACE_SECONDS = 5  # for the other ranks to report, once one has failed

context = multiprocessing.get_context("forkserver")
context.set_forkserver_preload(
    [
        "torch._inductor.compile_fx",  # most of what importing bitsandbytes takes
        "pytest",
        "transformers.models.llama.modeling_llama",
        "peft",
        "instep.recipes.harness.run",
    ]
)


def settle():
    """Make a process that has done its imports quick at tiny runs."""
    gc.freeze()  # a run collects garbage several times, and visiting the imports' objects would be most of its time
    os.fsync = lambda descriptor: None  # no test cuts the power, and a killed process loses nothing that it wrote


class RankFailure(AssertionError):
    """A rank raised, died or never answered. `outcomes` has what each rank returned or raised, or None."""

    def __init__(self, message, outcomes):
        super().__init__(message)
        self.outcomes = outcomes


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value):
        if isinstance(value, types.CodeType):  # cloudpickle would drop its file name, which tracebacks need
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


def _serve(pipe, environment, device):
    os.environ.clear()
    os.environ.update(environment)
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR2)
    import torch

    import instep

    settle()
    world = None
    while True:
        try:
            request = pipe.recv_bytes()
        except EOFError:
            os._exit(0)
        try:
            if world is None and device is not None:
                world = instep.start(device, timeout=200)
            torch.set_num_threads(1)
            function, args = pickle.loads(request)
            answer = cloudpickle.dumps((function(*args) if device is None else function(world, *args), None))
        except BaseException as error:
            try:
                answer = cloudpickle.dumps((pickle.loads(cloudpickle.dumps(error)), traceback.format_exc()))
            except Exception:
                answer = cloudpickle.dumps((RuntimeError(repr(error)), traceback.format_exc()))
        pipe.send_bytes(answer)


class Pool:
    """`size` processes with a launcher's variables set. With a device, each holds a started world."""

    def __init__(self, size, device="cpu", env=()):
        self.folder = tempfile.TemporaryDirectory(prefix="instep-ranks-")
        self.processes, self.pipes = [], []
        self.closed = False
        for rank in range(size):
            environment = {
                **os.environ,
                **dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)),
                **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(size)),
                "INSTEP_STORE_FILE": os.path.join(self.folder.name, "store"),
                "OMP_NUM_THREADS": "1",
                **{name: value.replace("{rank}", str(rank)) for name, value in dict(env).items()},
            }
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(theirs, environment, device))
            process.start()
            theirs.close()
            self.processes.append(process)
            self.pipes.append(ours)

    def run(self, function, *args, timeout=180):
        """Each rank's `function(world, *args)`, or `function(*args)` with no device. Closures work too."""
        try:
            request = io.BytesIO()
            _Pickler(request).dump((function, args))
            for pipe in self.pipes:
                pipe.send_bytes(request.getvalue())
            return self._collect(timeout)
        except BaseException:
            self.close()
            raise

    def _collect(self, timeout):
        outcomes, problems = [None] * len(self.pipes), []
        waiting = {pipe: rank for rank, pipe in enumerate(self.pipes)}
        deadline = time.monotonic() + timeout
        while waiting and (ready := wait(list(waiting), max(0, deadline - time.monotonic()))):
            for pipe in ready:
                rank = waiting.pop(pipe)
                try:
                    outcomes[rank], problem = pickle.loads(pipe.recv_bytes())
                except (EOFError, ConnectionError):
                    problem = "its process ended"
                if problem:
                    problems.append(f"rank {rank}: {problem}")
                    deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
        for rank in waiting.values():
            os.kill(self.processes[rank].pid, signal.SIGUSR2)
            problems.append(f"rank {rank}: no answer; its stack is on standard error")
            time.sleep(0.1)
        if problems:
            raise RankFailure("\n".join(problems), outcomes)
        return outcomes

    def close(self):
        self.closed = True
        for process, pipe in zip(self.processes, self.pipes, strict=True):
            process.kill()
            process.join()
            pipe.close()
        self.folder.cleanup()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


class Pools:
    """The most recently used pools. One that failed is replaced."""

    def __init__(self):
        self.alive = {}

    def __call__(self, size, device="cpu", env=()):
        key = (size, device, tuple(sorted(dict(env).items())))
        pool = self.alive.pop(key, None)
        if pool is None or pool.closed:
            pool = Pool(size, device, env)
        self.alive[key] = pool
        if len(self.alive) > MOST_POOLS:
            self.alive.pop(next(iter(self.alive))).close()
        return pool

    def close(self):
        while self.alive:
            self.alive.popitem()[1].close()
