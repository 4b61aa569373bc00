"""The cache of token stores, under keys that cover all that a store depends on."""

import fcntl
import hashlib
import json
import os
import tempfile
from collections.abc import Callable
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from instep.data.tokenized.store import Store
from instep.files import replacing_folder
from instep.notices import notice


def cache_folder() -> Path:
    if chosen := os.environ.get("INSTEP_CACHE"):
        return Path(chosen).expanduser() / "data"
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "instep" / "data"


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
    """Open the store under `key`. If there is none, one process builds it while the others wait."""
    folder = cache_folder() / key
    if (store := _open_if_whole(folder, file_names)) is not None:
        return store
    if announcement:
        notice(announcement)
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with folder.with_suffix(".lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # The kernel releases it however this process ends.
            if (store := _open_if_whole(folder, file_names)) is not None:
                return store
            with replacing_folder(folder) as partial:
                build(partial)
            return Store(folder, file_names)
    except OSError as error:
        notice(
            f"Can't write the data cache in {folder.parent} ({error.strerror}), so every start tokenises again. "
            "Set INSTEP_CACHE to a folder that can be written."
        )
    with tempfile.TemporaryDirectory(prefix="instep-") as scratch:
        build(Path(scratch))
        return Store(Path(scratch), file_names)  # Mapped files outlive their names.


def _open_if_whole(folder: Path, file_names: list[str]) -> Store | None:
    try:
        return Store(folder, file_names)
    except (OSError, ValueError):
        return None
