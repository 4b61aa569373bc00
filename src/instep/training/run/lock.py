"""The lock that keeps a second job out of a run's or a pipeline's folder."""

import fcntl
import os
import re
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from instep.errors import InputError
from instep.notices import notice

_PATIENCE_SECONDS = 2.0
"""How long to wait for the lock, since a killed job's processes take a moment to go."""
_HOLDER = re.compile(rb"process \d+ on \S*\n")


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Make the folder if need be, and lock it. The kernel releases the lock when this process ends, however it ends.

    On leaving, the lock's file is as it was found, and folders that were made for nothing are gone.
    """
    made = [each for each in (folder, *folder.parents) if not os.path.lexists(each)]
    path = folder / ".lock"
    try:
        lock, is_new = _acquire(path)
    except OSError as error:
        raise InputError(f"Can't write to --out {folder}: {error.strerror}.") from error
    with lock:
        lock.seek(0)
        before = lock.read()
        is_ours = not before or _HOLDER.fullmatch(before)  # a file of the user's is locked, but not written
        if is_ours:
            _rewrite(lock, f"process {os.getpid()} on {socket.gethostname()}\n".encode())
        try:
            yield
        finally:
            if is_ours:
                _rewrite(lock, before)
            if is_new:
                with suppress(OSError):
                    path.unlink()
                    lock.close()  # NFS keeps a name for a deleted file while it is open
                    for each in made:
                        each.rmdir()


def _acquire(path: Path) -> tuple[BinaryIO, bool]:
    """The locked file, and whether it had to be made."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while True:
        path.parent.mkdir(parents=True, exist_ok=True)
        is_new = not os.path.lexists(path)
        lock = path.open("a+b", buffering=0)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            pass
        except OSError as error:
            notice(f"{path.parent} can't be locked ({error.strerror}), so nothing keeps a second job out of it.")
            return lock, is_new
        else:
            with suppress(FileNotFoundError):  # the last holder may have deleted the file since it was opened
                if os.path.samestat(os.fstat(lock.fileno()), path.stat()):
                    return lock, is_new
        with lock:
            if time.monotonic() > deadline:
                lock.seek(0)
                holder = lock.read(200).decode(errors="replace").strip()
                raise InputError(f"Another job is using {path.parent} ({holder}). Stop it, or name another --out.")
        time.sleep(0.05)


def _rewrite(lock: BinaryIO, contents: bytes) -> None:
    with suppress(OSError):  # only a courtesy, which a full disk may refuse
        lock.truncate(0)
        lock.write(contents)
