"""The simulated device's link to the other ranks: how long its messages take, and what it has counted."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field


@dataclass
class Interconnect:
    """One device's link, which carries the collectives of all its groups one after another, beside its kernels."""

    seconds_per_message: float = 0.0
    seconds_per_byte: float = 0.0
    """For each byte of a collective's input or output, whichever is larger."""
    stalled: bool = False
    """While it is set, a collective that starts sends nothing and never finishes, until its group is aborted."""
    clock: Callable[[], float] | None = None
    """The time spent computing. With one, a wait only adds to `exposed_seconds`. Without, it really sleeps."""
    messages: Counter[str] = field(default_factory=Counter)
    """By torch's operator, as in "allreduce"."""
    message_bytes: Counter[str] = field(default_factory=Counter)
    busy_seconds: float = 0.0
    """The time that all messages took."""
    exposed_seconds: float = 0.0
    """The part of it that computation waited for. The rest was hidden."""
    _free_at: float = 0.0

    def send(self, operator: str, size: int) -> float:
        """Queue a message, and give the time at which it will have arrived."""
        seconds = self.seconds_per_message + self.seconds_per_byte * size
        self.messages[operator] += 1
        self.message_bytes[operator] += size
        self.busy_seconds += seconds
        self._free_at = max(self._free_at, self.now()) + seconds
        return self._free_at

    def wait_until(self, arrival: float) -> None:
        seconds = max(0.0, arrival - self.now())
        self.exposed_seconds += seconds
        if seconds and self.clock is None:
            time.sleep(seconds)

    def now(self) -> float:
        return time.monotonic() if self.clock is None else self.clock() + self.exposed_seconds


_links = [Interconnect()]


def interconnect() -> Interconnect:
    return _links[-1]


@contextmanager
def simulate_interconnect(
    *,
    seconds_per_message: float = 0.0,
    seconds_per_byte: float = 0.0,
    stalled: bool = False,
    clock: Callable[[], float] | None = None,
) -> Iterator[Interconnect]:
    """Inside, this rank's collectives go over such a link, which counts from zero."""
    _links.append(Interconnect(seconds_per_message, seconds_per_byte, stalled, clock))
    try:
        yield _links[-1]
    finally:
        _links.pop()
