"""Writing, copying and deleting a checkpoint's folder without the loss of a file of the user's.

A checkpoint's manifest is its ledger. A file that it does not list, or that no longer matches it, is the user's.
"""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from instep import files
from instep.hashing import checksum
from instep.training.checkpoint import format as stored

_SMALL_FILE = 1 << 24
"""A larger file that is no newer than its manifest is taken as unchanged, so that pruning reads no weights."""


@contextmanager
def writing(folder: Path) -> Iterator[Path]:
    """An empty folder to write a checkpoint in, which takes the name on leaving, with any files of the user's."""
    files.remove_leftovers(folder.parent, dispose=_dispose)
    if folder.is_symlink() or folder.is_file():
        files.set_aside(folder)
    with files.replacing_folder(folder, _dispose) as partial:
        yield partial


def copy(source: Path, folder: Path) -> None:
    """Copy a checkpoint, by hard links where possible: it never changes, so two runs can hold the same files."""
    with writing(folder) as partial:
        for name in (*stored.read_manifest(source), stored.MANIFEST):
            try:
                os.link(source / name, partial / name)
            except OSError:
                shutil.copyfile(source / name, partial / name)


def remove(folder: Path) -> None:
    """Delete a checkpoint's own files, and its folder unless the user has something there."""
    own = _own_files(folder)
    if own and len(own) == len(os.listdir(folder)):
        files.remove_folder(folder)
    else:
        for path in own:
            path.unlink()


def clear(checkpoints: Path) -> None:
    """Delete all checkpoints. One that is not instep's to delete is renamed, so that no resume takes it up."""
    files.remove_leftovers(checkpoints, dispose=_dispose)
    for folder in sorted(checkpoints.glob("step-*")):
        if re.fullmatch(r"step-\d+((-\d+)?\.damaged)?", folder.name):
            remove(folder)
    for step in stored.saved_steps(checkpoints):
        files.set_aside(stored.folder_of(checkpoints, step))


def _dispose(replaced: Path, successor: Path) -> None:
    """Delete a checkpoint that was saved again, and hand the user's files on to its successor."""
    remove(replaced)
    if replaced.exists():
        for path in replaced.iterdir():
            name = f"{path.name}.kept" if os.path.lexists(successor / path.name) else path.name
            path.rename(files.free_name(successor / name))
        replaced.rmdir()


def _own_files(folder: Path) -> list[Path]:
    """The files that are as they were saved, with the manifest last. Nothing behind a link counts."""
    if folder.is_symlink():
        return []
    with suppress(OSError, ValueError):
        manifest, saved_at = stored.read_manifest(folder), (folder / stored.MANIFEST).stat().st_mtime_ns
        listed = [path for path in folder.iterdir() if path.name in manifest]
        return [*(path for path in listed if _matches(path, manifest[path.name], saved_at)), folder / stored.MANIFEST]
    return []


def _matches(path: Path, stamp: list[int], saved_at: int) -> bool:
    size, crc = stamp
    if path.is_symlink() or not path.is_file() or path.stat().st_size != size:
        return False
    return (size > _SMALL_FILE and path.stat().st_mtime_ns <= saved_at) or checksum(path, size) == crc
