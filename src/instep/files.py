"""Atomic writes of files and folders, which a kill at any moment leaves whole or absent."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def sync(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def aside(path: Path, purpose: str = "partial") -> Path:
    """The hidden name beside a path, which it has while it is written, replaced or removed."""
    return path.with_name(f".{path.name}.{purpose}")


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode())


def write_bytes(path: Path, contents: bytes) -> None:
    """Write a file atomically."""
    partial = aside(path)
    partial.write_bytes(contents)
    sync(partial)
    partial.replace(path)
    sync(path.parent)


def remove_folder(folder: Path) -> None:
    """Delete a folder. It is renamed first, so that nobody finds half of it."""
    doomed = aside(folder, "removed")
    shutil.rmtree(doomed, ignore_errors=True)
    if folder.exists():
        folder.rename(doomed)
        shutil.rmtree(doomed, ignore_errors=True)


def restore_replaced(parent: Path) -> None:
    """Give a folder its name back, where a kill came after it gave that up and before its successor took it."""
    for path in parent.glob(".*.replaced"):
        folder = path.with_name(path.stem[1:])
        if not folder.exists():
            path.rename(folder)


def remove_leftovers(parent: Path) -> None:
    """Delete the folders that a kill caught being written, replaced or removed."""
    restore_replaced(parent)
    for purpose in ("partial", "replaced", "removed"):
        for path in parent.glob(f".*.{purpose}"):
            shutil.rmtree(path, ignore_errors=True)


@contextmanager
def replacing_folder(folder: Path) -> Iterator[Path]:
    """An empty folder to fill, which takes the name only once all of it is on the disk."""
    partial = aside(folder)
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    try:
        yield partial
        for path in (*partial.rglob("*"), partial):
            sync(path)
        replaced = aside(folder, "replaced")
        if folder.exists():
            remove_folder(replaced)
            folder.rename(replaced)
        partial.rename(folder)
        sync(folder.parent)
        remove_folder(replaced)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
