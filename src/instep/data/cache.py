"""The cache of token stores, under keys that cover all that a store depends on."""

import fcntl
import hashlib
import json
import os
import socket
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from instep.data.tokenized.store import STORE_FILES, Store, seal_store
from instep.data.tokenized.table import DamagedStoreError
from instep.errors import InstepError
from instep.files import user_cache
from instep.notices import notice
from instep.text import printable

_QUIET_WAIT_SECONDS = 2.0  # The ranks of one job wait for each other at every first start.


def cache_folder() -> Path:
    return user_cache() / "data"


def cache_key(*parts: Any) -> str:
    return hashlib.sha256(json.dumps([_code(), *parts], sort_keys=True, default=str).encode()).hexdigest()[:32]


@cache
def _code() -> list[str]:
    """A digest of the code that makes a store, and its libraries' versions, so that no upgrade meets a stale store."""
    package = Path(__file__).parents[1]
    paths = [*sorted(package.glob("data/**/*.py")), package / "charset.py", package / "text.py"]
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()
    return [digest, *map(version, ("transformers", "tokenizers", "jinja2", "chardet"))]


def cached_store(key: str, file_names: list[str], build: Callable[[Path], None], announcement: str = "") -> Store:
    """Open the store under `key`. If it is missing or damaged, one process builds it while the others wait."""
    folder = cache_folder() / key
    with suppress(OSError, DamagedStoreError):
        return Store(folder, key, file_names)
    if announcement:
        notice(announcement)
    try:
        try:
            return _built_in_cache(folder, file_names, build)
        except (FileNotFoundError, DamagedStoreError):
            notice(f"Files in {folder.parent} were deleted or changed during tokenising, which starts again.")
            return _built_in_cache(folder, file_names, build)
    except (OSError, DamagedStoreError) as error:
        problem = f"the data cache in {folder.parent} ({_reason(error)})"
    try:
        with tempfile.TemporaryDirectory(prefix="instep-") as scratch:
            build(Path(scratch))
            seal_store(Path(scratch), key)
            store = Store(Path(scratch), key, file_names)  # Open files outlive their names.
    except (OSError, DamagedStoreError) as error:
        raise InstepError(
            f"The tokenised data can be written neither to {problem} nor to a temporary folder ({_reason(error)}). "
            "Free some space, or set INSTEP_CACHE to a folder on another disk."
        ) from error
    notice(f"Can't write {problem}, so every start tokenises again. Set INSTEP_CACHE to a folder that can be written.")
    return store


def _built_in_cache(folder: Path, file_names: list[str], build: Callable[[Path], None]) -> Store:
    """Files are moved into place one by one and not synced: a mixture that a kill leaves fails its checksums."""
    key = folder.name
    folder.parent.mkdir(parents=True, exist_ok=True)
    with _locked(folder.with_suffix(".lock")):
        try:
            return Store(folder, key, file_names)
        except (OSError, DamagedStoreError) as error:
            if folder.exists():
                notice(f"The token cache in {folder} is damaged ({_reason(error)}), so the data is tokenised again.")
        for leftover in folder.parent.glob(f".{key}.*.partial"):
            _remove_store(leftover)
        # A name of its own, since deleting the lock's file lets a second process in.
        partial = Path(tempfile.mkdtemp(".partial", f".{key}.", folder.parent))
        try:
            build(partial)
            seal_store(partial, key)
            folder.mkdir(exist_ok=True)
            for name in STORE_FILES:
                (partial / name).replace(folder / name)
        finally:
            _remove_store(partial)
        return Store(folder, key, file_names)


def _remove_store(folder: Path) -> None:
    """Delete a store's own files, and its folder unless that holds anything else."""
    with suppress(OSError):
        for name in STORE_FILES:
            (folder / name).unlink(missing_ok=True)
        folder.rmdir()


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    """Hold a lock whose file names its holder. The kernel releases it however this process ends."""
    with open(os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666), "r+b", buffering=0) as lock:
        if not _lock_within(lock.fileno(), _QUIET_WAIT_SECONDS):
            holder = printable(os.pread(lock.fileno(), 300, 0).decode(errors="replace")) or "another process"
            notice(
                f"Waiting for {holder}, which is tokenising the same data and holds {path}. "
                "If it is suspended, resume it or end it."
            )
            fcntl.flock(lock, fcntl.LOCK_EX)
        lock.truncate(0)
        lock.write(f"process {os.getpid()} on {socket.gethostname()}".encode())
        yield


def _lock_within(descriptor: int, seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with suppress(BlockingIOError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        time.sleep(0.02)
    return False


def _reason(error: OSError | DamagedStoreError) -> str:
    return str(error.strerror) if isinstance(error, OSError) else f"its file {error} is not as it was written"
