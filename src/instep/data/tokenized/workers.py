"""A map over forked processes, for work that one Python process would take minutes over."""

import multiprocessing
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from itertools import chain, islice
from typing import Any, TypeVar

from instep.errors import InstepError

_MOST_WORKERS = 16  # One reader feeds no more than about this many.

Item = TypeVar("Item")
Result = TypeVar("Result")

_function: Any = None


def worker_count() -> int:
    # Forking is unsafe on macOS, and a spawned process would run the user's script again.
    if sys.platform != "linux" or not hasattr(os, "sched_getaffinity") or multiprocessing.current_process().daemon:
        return 1
    return min(len(os.sched_getaffinity(0)), _MOST_WORKERS)


def map_in_order(function: Callable[[Item], Result], items: Iterator[Item]) -> Generator[Result, None, None]:
    """As `map`, with only a few items in flight. The workers inherit `function` and all that it has loaded."""
    head = list(islice(items, 2))
    count = worker_count()
    if count == 1 or len(head) < 2:
        yield from map(function, chain(head, items))
        return
    pool = ProcessPoolExecutor(count, multiprocessing.get_context("fork"), _become_worker, (function,))
    running: deque[Future[Result]] = deque()
    try:
        for item in chain(head, items):
            running.append(pool.submit(_call, item))
            if len(running) > 2 * count:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    except BrokenProcessPool as error:
        raise InstepError("A process that was tokenising the data was killed, perhaps for want of memory.") from error
    finally:
        pool.shutdown(cancel_futures=True)


def _become_worker(function: Any) -> None:
    global _function
    _function = function
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # Its threads did not survive the fork.
    signal.set_wakeup_fd(-1)
    for number in (signal.SIGINT, signal.SIGHUP):  # A terminal sends these to the parent too.
        signal.signal(number, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    """Exit when the parent does. An orphan would hold the cache's lock for ever."""
    multiprocessing.parent_process().join()  # type: ignore[union-attr]
    os._exit(1)


def _call(item: Any) -> Any:
    return _function(item)
