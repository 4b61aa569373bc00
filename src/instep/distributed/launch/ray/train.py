"""The Ray launcher, which starts a job's ranks as the workers of Ray Train.

Each worker runs the command as a child process, which therefore gets signals, reports its cause and dies with its
worker just as it does with the supervisor. Output and causes reach the driver through a mailbox.
"""

import logging
import os
import signal
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import ray
import ray.train
from ray.train.collective import barrier, broadcast_from_rank_zero
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from instep.devices.ray_names import CARD_VARIABLES, shared_cards
from instep.distributed.launch.environment import LAUNCHER
from instep.distributed.launch.ray.mailbox import Mailbox, WorkerUpdate
from instep.distributed.launch.ray.workers import check_address_and_out, plan_workers
from instep.distributed.launch.supervisor import ExitCause, LocalRank, Rank, Supervisor
from instep.errors import EXIT_BAD_INPUT, EXIT_FAULT, EXIT_STOPPED, InputError
from instep.notices import notice

_POLL_SECONDS = 0.2
_POSTS_A_SECOND = 500
"""The most that all workers together post, which one actor can take."""
_SHUTDOWN_SECONDS = 120


def run_on_ray(
    arguments: Sequence[str],
    device: str,
    processes: int | None,
    *,
    out: str | None,
    max_restarts: int,
    say: Callable[[str], None],
) -> int:
    """Run `python ARGUMENTS` on every worker of the cluster that RAY_ADDRESS names, or that this host is part of."""
    check_address_and_out(out)
    os.environ.setdefault("RAY_TRAIN_ENABLE_PREEMPTION_WATCHER", "0")  # a further process, whose reports no rank reads
    try:
        ray.init("auto", log_to_driver=False, logging_level=logging.ERROR)
    except ConnectionError as error:
        raise InputError(
            "No Ray cluster was found. Run this on one of its nodes or through `ray job submit`, or start one with "
            "`ray start --head`."
        ) from error
    try:
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        size, resources = plan_workers(nodes, device, processes)
        supervisor = _RaySupervisor(arguments, size, resources, out, max_restarts=max_restarts, say=say)
        status = supervisor.run()
    finally:
        ray.shutdown()
    if out and supervisor.rank_zero_host and status == 0 and not os.path.isdir(os.path.expanduser(out)):
        notice(
            f"This host does not see {out}, which was written on {supervisor.rank_zero_host}. "
            "If that is the node's own disk, copy the run before the node is given up."
        )
    return status


def _work(arguments: Sequence[str], shared: Mapping[str, str], folder: str, out: str | None, mailbox: Any) -> None:
    """A worker's job: run the rank as a child process, and relay its output, its end and the driver's signals."""
    context = ray.train.get_context()
    rank, size = context.get_world_rank(), context.get_world_size()
    address, port = broadcast_from_rank_zero(_free_address() if rank == 0 else None)
    host, cards = socket.gethostname(), _cards_of_node(mailbox)
    if out and not os.path.isabs(os.path.expanduser(out)) and not os.path.isdir(folder):
        text = f"error: --out {out} is relative to {folder}, which {host} lacks. Name a folder that all nodes mount."
        ray.get(mailbox.post.remote(WorkerUpdate(rank, host, cause=ExitCause(EXIT_BAD_INPUT, text), has_ended=True)))
        return
    environment = {**os.environ, **shared, "WORLD_SIZE": str(size), "MASTER_ADDR": address, "MASTER_PORT": str(port)}
    environment |= cards
    environment["LOCAL_RANK"] = str(context.get_local_rank())
    environment["LOCAL_WORLD_SIZE"] = str(context.get_local_world_size())
    with tempfile.TemporaryFile("a+b", 0) as stdout, tempfile.TemporaryFile("a+b", 0) as stderr:
        options = {"stdout": stdout, "stderr": stderr, "cwd": folder if os.path.isdir(folder) else None}
        process = LocalRank([sys.executable, *arguments], rank, environment, **options)
        try:
            offsets = {stdout.fileno(): 0, stderr.fileno(): 0}
            has_ended = False
            while not has_ended:
                time.sleep(max(_POLL_SECONDS, size / _POSTS_A_SECOND))
                has_ended, cause = process.has_ended(), process.cause()
                output = []
                for descriptor, offset in offsets.items():
                    output.append(os.pread(descriptor, os.fstat(descriptor).st_size - offset, offset))
                    offsets[descriptor] += len(output[-1])
                update = WorkerUpdate(rank, host, output[0], output[1], cause, has_ended)
                for number in ray.get(mailbox.post.remote(update)):
                    process.send_signal(number)
        finally:
            process.end()


def _cards_of_node(mailbox: Any) -> dict[str, str]:
    """The variables that show this worker all of the job's cards on its node. Ray Train does so for one vendor only."""
    node = ray.get_runtime_context().get_node_id()
    own = {name: os.environ[name] for name in CARD_VARIABLES if name in os.environ}
    ray.get(mailbox.add_cards.remote(node, own))
    barrier()
    return shared_cards(ray.get(mailbox.cards_on.remote(node)))


def _free_address() -> tuple[str, int]:
    address = ray.util.get_node_ip_address()
    with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET) as holder:
        holder.bind((address, 0))
        return address, holder.getsockname()[1]


@dataclass
class _RemoteRank:
    """A rank as the driver knows it."""

    rank: int
    mailbox: Any = field(repr=False)
    latest: WorkerUpdate | None = None

    def cause(self) -> ExitCause | None:
        return self.latest.cause if self.latest else None

    def has_ended(self) -> bool:
        return self.latest is not None and self.latest.has_ended

    def send_signal(self, number: int) -> None:
        self.mailbox.request_signal.remote(self.rank, int(number))
        if self.latest is None:  # Ray may still be waiting for room in the cluster
            self.mark_ended(ExitCause(EXIT_STOPPED, "Stopped."))

    def mark_ended(self, cause: ExitCause) -> None:
        if not self.has_ended():
            host = self.latest.host if self.latest else ""
            self.latest = WorkerUpdate(self.rank, host, cause=self.cause() or cause, has_ended=True)


class _RaySupervisor(Supervisor):
    def __init__(
        self, arguments: Sequence[str], size: int, resources: Mapping[str, int], out: str | None, **settings: Any
    ) -> None:
        super().__init__(arguments, size, **settings)
        self._resources, self._out = dict(resources), out
        self.rank_zero_host = ""

    @contextmanager
    def _started(self, shared: Mapping[str, str]) -> Iterator[Sequence[Rank]]:
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        mailbox = ray.remote(Mailbox).options(num_cpus=0, scheduling_strategy=here).remote()
        own = {name: value for name, value in os.environ.items() if name.startswith("INSTEP_")}
        work = partial(_work, self._command, {**own, **shared, LAUNCHER: "ray"}, os.getcwd(), self._out, mailbox)
        workers = [_RemoteRank(rank, mailbox) for rank in range(self._size)]
        attempt = _Attempt(work, workers, self._resources, mailbox)
        try:
            yield workers
        finally:
            attempt.end()
            self.rank_zero_host = workers[0].latest.host if workers[0].latest else ""


class _Attempt:
    """One run of a trainer, which Ray does not retry: the supervisor knows which causes are worth a restart."""

    def __init__(
        self, work: Callable[[], None], workers: Sequence[_RemoteRank], resources: dict[str, int], mailbox: Any
    ) -> None:
        self._workers, self._mailbox = workers, mailbox
        self._failure: BaseException | None = None
        self._has_begun = False
        self._is_over = threading.Event()
        # Ray wants a place for its own records. The run's state is all in --out.
        self._records = tempfile.TemporaryDirectory(prefix="instep-ray-", ignore_cleanup_errors=True)
        never = ray.train.FailureConfig(max_failures=0, max_preemption_failures=0)
        trainer = DataParallelTrainer(
            lambda: work(),
            scaling_config=ray.train.ScalingConfig(
                num_workers=len(workers), use_gpu="GPU" in resources, resources_per_worker=resources
            ),
            run_config=ray.train.RunConfig(name="instep", storage_path=self._records.name, failure_config=never),
        )
        self._training = threading.Thread(target=self._train, args=[trainer], name="instep-ray-train", daemon=True)
        self._relaying = threading.Thread(target=self._relay, name="instep-ray-relay", daemon=True)
        self._training.start()
        self._relaying.start()

    def _train(self, trainer: DataParallelTrainer) -> None:
        try:
            trainer.fit()
        except Exception as error:
            self._failure = error

    def _relay(self) -> None:
        is_last = False
        try:
            while not is_last:
                is_last = self._is_over.wait(_POLL_SECONDS) or not self._training.is_alive()
                for update in ray.get(self._mailbox.collect.remote()):
                    for stream, written in ((sys.stdout, update.stdout), (sys.stderr, update.stderr)):
                        stream.buffer.write(written)
                        stream.buffer.flush()
                    self._has_begun = True
                    if not self._workers[update.rank].has_ended():
                        self._workers[update.rank].latest = update
        except Exception as error:  # the cluster has gone, or whoever read the output
            self._failure = self._failure or error
        for worker in self._workers:
            worker.mark_ended(_cause_of(self._failure, worker.rank))

    def end(self) -> None:
        """Kill the ranks and wait for the trainer, since the next attempt needs this one's resources."""
        for worker in self._workers:
            self._mailbox.request_signal.remote(worker.rank, int(signal.SIGKILL))
        if self._has_begun:
            self._training.join(_SHUTDOWN_SECONDS)
        self._is_over.set()
        self._relaying.join(_SHUTDOWN_SECONDS)
        self._records.cleanup()


def _cause_of(failure: BaseException | None, rank: int) -> ExitCause:
    """The cause for a rank that did not report its own end."""
    by_rank = getattr(failure, "worker_failures", None)
    own = by_rank.get(rank) if by_rank else failure
    if own is None:
        return ExitCause(EXIT_FAULT, secondary=True)
    if hasattr(own, "health_check_failure"):
        text = f"error: Ray lost the worker of rank {rank}: its process or its node died or hung."
        return ExitCause(EXIT_FAULT, text)
    where = f" on rank {rank}" if by_rank else ""
    return ExitCause(EXIT_FAULT, f"error: Ray Train failed{where}: {str(own).strip()}")
