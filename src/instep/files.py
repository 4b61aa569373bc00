"""Atomic writes of files and folders, which a kill at any moment leaves whole or absent."""

import itertools
import os
import re
import secrets
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from instep.errors import InputError
from instep.notices import notice
from instep.text import printable

_ASIDE = re.compile(r"\.(?P<name>.+)\.instep-[0-9a-f]{12}\.(?P<purpose>partial|replaced|removed)", re.DOTALL)

Dispose = Callable[[Path, Path], None]
"""Gets rid of a replaced folder, given its hidden path and the folder that has taken its name."""


def user_cache() -> Path:
    if chosen := os.environ.get("INSTEP_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "instep"


def require_utf8(out: str | Path) -> None:
    """Refuse an --out under which the libraries that write weights and tokenizers would fail."""
    try:
        str(out).encode()
    except UnicodeEncodeError:
        raise InputError(f"--out {printable(str(out))} is not UTF-8, which model files need. Rename it.") from None


def sync(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def aside(path: Path, purpose: str = "partial") -> Path:
    """A new hidden name for a path while it is written, replaced or removed. Its form marks it as instep's own."""
    return path.with_name(f".{path.name}.instep-{secrets.token_hex(6)}.{purpose}")


def free_name(path: Path) -> Path:
    """The path, with a number if that is taken."""
    numbered = (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(2))
    return next(each for each in itertools.chain([path], numbered) if not os.path.lexists(each))


def set_aside(path: Path) -> None:
    """Rename what is not instep's to delete, but can't keep its name."""
    kept = path.rename(free_name(path.with_name(f"{path.name}.kept")))
    notice(f"{path} is not as instep wrote it, so it is kept as {kept.name}.")


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode())


def write_bytes(path: Path, contents: bytes) -> None:
    """Write a file atomically."""
    partial = aside(path)
    try:
        partial.write_bytes(contents)
        sync(partial)
        partial.replace(path)
    finally:
        _delete(partial)
    sync(path.parent)


def remove_folder(folder: Path) -> None:
    """Delete a folder that is wholly instep's. It is renamed first, so that nobody finds half of it."""
    if folder.exists():
        _delete(folder.rename(aside(folder, "removed")))


def _delete(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        path.unlink()


def _discard(replaced: Path, successor: Path) -> None:
    remove_folder(replaced)


def _leftovers(parent: Path, name: str | None) -> list[tuple[Path, Path, str]]:
    """Each hidden path that `aside` has named, with the path that it stands for and its purpose."""
    matches = filter(None, (_ASIDE.fullmatch(path.name) for path in parent.glob(".*")))
    return [(parent / m[0], parent / m["name"], m["purpose"]) for m in matches if name in (None, m["name"])]


def restore_replaced(parent: Path, name: str | None = None) -> None:
    """Give a folder its name back, where a kill came after it gave that up and before its successor took it."""
    for path, folder, purpose in _leftovers(parent, name):
        if purpose == "replaced" and not folder.exists():
            path.rename(folder)


def remove_leftovers(parent: Path, name: str | None = None, dispose: Dispose = _discard) -> None:
    """Delete what a kill caught being written, replaced or removed: all of it, or what stands for one name."""
    restore_replaced(parent, name)
    for path, folder, purpose in _leftovers(parent, name):
        if purpose == "replaced":
            dispose(path, folder)
        else:
            _delete(path)


@contextmanager
def staging(folder: Path, dispose: Dispose = _discard) -> Iterator[Path]:
    """An empty hidden folder beside this one. What is left of it is deleted on leaving."""
    remove_leftovers(folder.parent, folder.name, dispose)
    partial = aside(folder)
    partial.mkdir(parents=True)
    try:
        yield partial
    finally:
        _delete(partial)


@contextmanager
def replacing_folder(folder: Path, dispose: Dispose = _discard) -> Iterator[Path]:
    """An empty folder to fill, which takes the name only once all of it is on the disk.

    Without `dispose`, a folder of that name is deleted whole, so it must be one in which nobody else writes.
    """
    with staging(folder, dispose) as partial:
        yield partial
        for path in (*partial.rglob("*"), partial):
            sync(path)
        replaced = folder.rename(aside(folder, "replaced")) if folder.exists() else None
        partial.rename(folder)
        sync(folder.parent)
        if replaced:
            dispose(replaced, folder)
