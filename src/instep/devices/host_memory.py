"""Host memory: how much a process may take, and a limit that holds it to that."""

import ctypes
import resource
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import psutil

CGROUP_ROOT = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")
# The files for the limit and the use, and the statistics that count the cache which the kernel would drop first.
_CGROUP_V2 = ("memory.max", "memory.current", ("inactive_file", "active_file"))
_CGROUP_V1 = ("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_inactive_file", "total_active_file"))
_SLACK_BYTES = 128 << 20


def free_bytes() -> int:
    """What can be taken before the kernel starts killing: the host's free memory, within every cgroup's limit."""
    return min([psutil.virtual_memory().available, *_cgroup_headrooms()])


def resident_bytes() -> int:
    return psutil.Process().memory_info().rss


def peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _cgroup_headrooms() -> Iterator[int]:
    try:
        memberships = [line.split(":", 2) for line in OWN_CGROUPS.read_text().splitlines()]
    except OSError:
        return
    for _, controllers, path in memberships:
        if controllers and "memory" not in controllers.split(","):
            continue
        root, files = (CGROUP_ROOT / "memory", _CGROUP_V1) if controllers else (CGROUP_ROOT, _CGROUP_V2)
        own = Path(path.lstrip("/"))
        for group in (own, *own.parents):
            with suppress(OSError, ValueError):  # a container sees only some levels, and no limit is spelt "max"
                yield _headroom(root / group, *files)


def _headroom(group: Path, limit_file: str, use_file: str, cache_keys: tuple[str, ...]) -> int:
    limit, use = (int((group / name).read_text()) for name in (limit_file, use_file))
    statistics = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
    return max(0, limit - use + sum(int(statistics.get(key, 0)) for key in cache_keys))


def _private_bytes() -> int:
    memory = psutil.Process().memory_info()
    return memory.rss - getattr(memory, "shared", 0)


def _mapped_but_absent() -> int:
    memory = psutil.Process().memory_info()
    return getattr(memory, "data", 0) - (memory.rss - getattr(memory, "shared", 0))


class _Gaps:
    """Pages inside the heap that were handed back. They stay mapped, so using them again escapes the limit."""

    def __init__(self) -> None:
        self._absent_before = self._absent_after = 0
        self.resident_after = 0
        """The process's private bytes when pages were last handed back."""

    @contextmanager
    def forming(self) -> Iterator[None]:
        before = _mapped_but_absent() - self.bytes()
        yield
        self._absent_before, self._absent_after = before, _mapped_but_absent()

    def bytes(self) -> int:
        if self._absent_after <= self._absent_before:
            return 0
        return max(0, min(_mapped_but_absent(), self._absent_after) - self._absent_before)


_gaps = _Gaps()


@contextmanager
def growth_limited(headroom: int) -> Iterator[None]:
    """Inside, an allocation that would grow the process by more than `headroom` bytes fails. Only Linux enforces it."""
    before = resource.getrlimit(resource.RLIMIT_DATA)
    mapped = getattr(psutil.Process().memory_info(), "data", None)
    limit = None if mapped is None else mapped + max(0, headroom - _gaps.bytes())
    if limit is None or (before[0] != resource.RLIM_INFINITY and before[0] <= limit):
        yield
        return
    resource.setrlimit(resource.RLIMIT_DATA, (limit, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)


@cache
def _glibc() -> ctypes.CDLL | None:
    library = ctypes.CDLL(None)
    return library if hasattr(library, "gnu_get_libc_version") else None


def keep_freed_pages() -> None:
    """Let the allocator reuse freed tensors' pages. By default each large one goes back and is faulted in again."""
    trim_threshold, mmap_max = -1, -4
    if library := _glibc():
        library.mallopt(mmap_max, 0)
        library.mallopt(trim_threshold, -1)


def return_freed_pages() -> None:
    if library := _glibc():
        with _gaps.forming():
            library.malloc_trim(0)
        _gaps.resident_after = _private_bytes()


def limit_freed_pages() -> None:
    """For a loop over layers: return freed pages once the heap has grown, and until then let the next layer use them.

    glibc before 2.38 can't always reuse a freed block for an aligned one of its size, so the heap may go on growing.
    """
    if _private_bytes() > _gaps.resident_after + _SLACK_BYTES:
        return_freed_pages()
