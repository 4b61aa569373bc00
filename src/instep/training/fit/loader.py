"""Micro-batches from a map-style dataset. A rank reads only the rows that it runs, ahead of time if it has workers."""

import copy
import multiprocessing
import os
import random
import signal
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from instep.distributed.launch.supervisor import STOP_SIGNALS
from instep.seeds import derive_seed

Rows = tuple[int, ...]
Collate = Callable[[list[Any]], Any]


@dataclass(frozen=True)
class PrefetchRequest:
    """The micro-batches that one rank expects to run of one global batch."""

    number: int
    epoch: int | None
    """None for held-out rows, which look the same in every evaluation."""
    micro_batches: Sequence[Rows]


@dataclass(frozen=True)
class _Reader:
    """Reads and collates rows, with random augmentation seeded by (seed, epoch, row). The workers' dataset."""

    dataset: Any
    collate: Collate
    seed: int

    def read(self, epoch: int | None, rows: Rows) -> Any:
        samples = []
        for row in rows:
            seed = derive_seed(self.seed, "row", epoch, row)
            torch.default_generator.manual_seed(seed)
            random.seed(seed)
            np.random.seed(seed % 2**32)
            samples.append(self.dataset[row])
        return self.collate(samples)

    def __getitem__(self, request: PrefetchRequest) -> tuple[int, dict[Rows, Any]]:
        return request.number, {rows: self.read(request.epoch, rows) for rows in request.micro_batches}


class MicroBatchLoader:
    """A loader of micro-batches, whose workers prefetch the ones that were requested.

    Any other, as after running out of memory, is read on the spot.
    """

    def __init__(self, dataset: Any, collate: Collate, seed: int, workers: int) -> None:
        self._reader = _Reader(dataset, collate, seed)
        self._sampler = _RequestSampler()
        self._loader: Any = None
        self._arriving: Any = None
        self._number = -1
        """The global batch whose micro-batches are in `_ready`."""
        self._ready: dict[Rows, Any] = {}
        if workers:
            self._loader = DataLoader(
                self._reader,  # type: ignore[arg-type]
                batch_size=None,
                sampler=self._sampler,
                collate_fn=_unchanged,
                num_workers=workers,
                persistent_workers=True,
                worker_init_fn=_init_worker,
                generator=torch.Generator(),  # or starting the workers would draw from the stream that dropout uses
            )

    def prefetch(self, requests: Iterable[PrefetchRequest]) -> None:
        """Start the workers on these requests, whose numbers must rise. They are drawn a few ahead of their use."""
        if self._loader is not None:
            self._sampler.requests = requests
            self._number, self._ready = -1, {}
            self._arriving = iter(self._loader)

    def read(self, number: int, epoch: int | None, rows: Rows) -> Any:
        while self._arriving is not None and self._number < number:
            self._ready = {}
            self._number, self._ready = next(self._arriving, (number, {}))
        if self._number == number and rows in self._ready:
            return self._ready.pop(rows)  # given once, since a loss may change its batch and then be retried
        with _random_state_kept():
            return self._reader.read(epoch, rows)

    def close(self) -> None:
        """End the workers now.

        torch does so once the iterator is collected, which a traceback can put off until Python waits for the workers
        at exit. Its last resort is SIGTERM, which they ignore.
        """
        arriving = self._arriving
        self._arriving = self._loader = None
        if arriving is not None:
            arriving._shutdown_workers()
            for worker in arriving._workers:
                worker.kill()


class _RequestSampler:
    """A sampler whose requests can be replaced. A DataLoader keeps its workers only while it keeps its sampler."""

    requests: Iterable[PrefetchRequest] = ()

    def __iter__(self) -> Iterator[PrefetchRequest]:
        return iter(self.requests)


def _unchanged(prepared: Any) -> Any:
    return prepared


def _init_worker(worker: int) -> None:
    """Make a worker ignore stop signals, and exit when its rank does.

    Job schedulers signal every process of a job, and a worker's death would end its rank before that has saved.
    """
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)

    def exit_with_rank() -> None:  # torch takes seconds to notice, in which a fork would still hold the run's lock
        if (rank := multiprocessing.parent_process()) is not None:
            rank.join()
            os._exit(0)

    threading.Thread(target=exit_with_rank, daemon=True).start()


@contextmanager
def _random_state_kept() -> Iterator[None]:
    """Restore the global generators afterwards, so that dropout draws the same numbers with workers and without."""
    torch_state, python_state, numpy_state = torch.get_rng_state(), random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        torch.set_rng_state(torch_state)
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def with_tensors(batch: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """The same nest of tuples, lists, dicts and dataclasses, with each tensor in it changed."""
    if isinstance(batch, Tensor):
        return change(batch)
    if isinstance(batch, Mapping):
        changed = {key: with_tensors(value, change) for key, value in batch.items()}
        if not isinstance(batch, MutableMapping):
            return changed
        same_kind = copy.copy(batch)
        same_kind.update(changed)
        return same_kind
    if isinstance(batch, list | tuple):
        items = [with_tensors(item, change) for item in batch]
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
    if is_dataclass(batch) and not isinstance(batch, type):
        return replace(batch, **{f.name: with_tensors(getattr(batch, f.name), change) for f in fields(batch) if f.init})
    return batch
