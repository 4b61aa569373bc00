"""The ledger of a folder: what instep has written there, so that it deletes or replaces nothing else.

An output is a file or a folder of files. Each has an entry in `.instep/`, with every file's size and CRC-32. A file
is instep's own only while it matches. An entry is written before its files and deleted after them, so a kill at any
moment leaves no file of instep's unaccounted for. Processes that write different outputs need no lock.
"""

import hashlib
import json
import os
import shutil
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

from instep import files
from instep.errors import InputError
from instep.hashing import checksum
from instep.notices import notice

WEIGHTS = ".safetensors"
"""Files with this suffix are deleted first and placed last, so that half of a folder never loads as a model."""
_NOTES = ".md"
"""No program loads these, so one that the user has edited keeps its name, and instep's takes another."""

Stamp = list[int]
"""A file's size and CRC-32."""


@dataclass(frozen=True)
class _Entry:
    name: str
    stamps: dict[str, Stamp]
    """By path within the output, which for a single file is "."."""
    replaced: dict[str, Stamp] = field(default_factory=dict)
    """The version that is still there if a kill came between this entry and its file."""
    growing: bool = False
    """Whether a job is appending, so that the stamps cover only the start of each file."""


class Ledger:
    """The outputs in one folder, each named by its relative path."""

    def __init__(self, root: Path, folder: Path | None = None) -> None:
        self.root = root
        self.folder = folder or root / ".instep"

    def names(self) -> list[str]:
        return sorted(entry.name for entry in map(self._read, self.folder.glob("*.json")) if entry)

    def knows(self, name: str) -> bool:
        return self._entry(name) is not None

    def paths(self, name: str) -> list[Path]:
        """The files that were written for an output, whatever has become of them."""
        entry = self._entry(name)
        return [self.root / name / part for part in entry.stamps] if entry else []

    def changed(self, name: str) -> list[Path]:
        """Those of an output's files that are gone, or no longer as they were written."""
        own = self._own(name)
        return [path for path in self.paths(name) if path not in own]

    def adopt(self, name: str, paths: Iterable[Path], *, growing: bool = False) -> None:
        """Record files as they are now, which a library or an earlier release wrote."""
        stamps = {str(path.relative_to(self.root / name)): _stamp(path) for path in paths}
        self._record(_Entry(name, stamps, growing=growing))

    def write(self, name: str, contents: bytes, *, growing: bool = False) -> None:
        """Write a file atomically. If it is `growing`, the caller may append to it until `settle`."""
        path = self.root / name
        self.make_room(name)
        replaced = {".": _stamp(path)} if path.exists() else {}
        self._record(_Entry(name, {".": [len(contents), zlib.crc32(contents)]}, replaced, growing))
        files.write_bytes(path.resolve(), contents)

    def make_room(self, name: str) -> None:
        """Set aside whatever has this file's name and is not instep's own."""
        path = self.root / name
        _make_folder(path.parent)
        if os.path.lexists(path) and not self._own(name):
            files.set_aside(path)

    def settle(self) -> None:
        """Record the files that were growing as they have ended, so that any later change counts as the user's."""
        for name in self.names():
            if (entry := self._entry(name)) and entry.growing and not self.changed(name):
                self.adopt(name, self.paths(name))

    @contextmanager
    def writing_folder(self, name: str) -> Iterator[Path]:
        """An empty folder to fill, which is then installed."""
        with staging(self.root / name) as staged:
            yield staged
            self.install(name, staged)

    def install(self, name: str, staged: Path) -> None:
        """Replace an output's files by those in `staged`. What the user has put or edited among them stays."""
        target = self.root / name
        self.remove(name)
        if target.is_dir() and (others := sorted(os.listdir(target))):
            notice(f"{target} is written anew. Your own files there are kept, and not updated: {', '.join(others)}.")
        for path in _files_in(staged):
            if path.suffix == _NOTES and os.path.lexists(theirs := target / path.relative_to(staged)):
                path.rename(path.with_name(files.free_name(theirs.with_suffix(f".instep{_NOTES}")).name))
        self._record(_Entry(name, {str(path.relative_to(staged)): _stamp(path) for path in _files_in(staged)}))
        place(staged, target)

    def move(self, name: str, new_name: str) -> None:
        """Give instep's own files of a folder another folder. The user's stay where they are."""
        source, own = self.root / name, self._own(name)
        if own and (entry := self._entry(name)):
            self.remove(new_name)
            self._record(_Entry(new_name, entry.stamps))
            for path in own:
                if not path.is_symlink():
                    _move(path, self.root / new_name / path.relative_to(source))
        self.remove(name)

    def remove(self, name: str) -> None:
        """Delete an output's own files, and the folders that this leaves empty.

        A file that has changed or become a link is set aside, since it would pass for the next output's.
        """
        own, paths = self._own(name), _weights_first(self.paths(name))
        for path in paths:
            if path in own and not path.is_symlink():
                path.unlink()
            elif path.suffix != _NOTES and os.path.lexists(path):
                files.set_aside(path)
        inner = {parent for path in paths for parent in path.relative_to(self.root).parents[:-1]}
        for folder in sorted(inner, reverse=True):
            with suppress(OSError):
                (self.root / folder).rmdir()
        if paths:
            self._file_of(name).unlink()

    def _own(self, name: str) -> list[Path]:
        if (entry := self._entry(name)) is None:
            return []
        versions = [
            (self.root / name / part, stamp) for part, stamp in (*entry.stamps.items(), *entry.replaced.items())
        ]
        return _weights_first({path for path, stamp in versions if _matches(path, stamp, entry.growing)})

    def _file_of(self, name: str) -> Path:
        return self.folder / f"{_short_digest(name)}.json"

    def _entry(self, name: str) -> _Entry | None:
        return self._read(self._file_of(name))

    def _read(self, file: Path) -> _Entry | None:
        """An entry. One that is damaged, or leads out of the folder, counts as none: its files are then the user's."""
        with suppress(OSError, ValueError, TypeError):
            entry = _Entry(**json.loads(file.read_bytes()))
            stamps = [*dict(**entry.stamps).values(), *dict(**entry.replaced).values()]
            paths = [Path(entry.name, part) for part in (*entry.stamps, *entry.replaced)]
            stays_inside = not any(path.is_absolute() or ".." in path.parts for path in paths)
            if stays_inside and file == self._file_of(entry.name) and all(min(size, crc) >= 0 for size, crc in stamps):
                return entry
        return None

    def _record(self, entry: _Entry) -> None:
        _make_folder(self.folder)
        files.write_text(self._file_of(entry.name), json.dumps(asdict(entry)))


def refuse_foreign_file(path: Path, what: str, is_earlier: Callable[[bytes], bool]) -> None:
    """Refuse an --out that holds anything but an earlier output of the same command."""
    try:
        contents = path.read_bytes() if path.is_file() else b""
    except OSError as error:
        raise InputError(f"Can't tell what --out {path} holds: {error.strerror}. Name another file.") from error
    if contents and not is_earlier(contents):
        raise InputError(f"--out {path} holds something other than {what}, and was left as it is. Name another file.")


def write_output(path: Path, text: str) -> None:
    """Write the file that --out names, also through a link. An earlier one that the user has edited is set aside.

    A folder of the user's gets no `.instep/`: its ledger is in the cache, and without that the file counts as edited.
    """
    path = path.resolve()
    if path.is_file() and not path.stat().st_size:  # as mktemp leaves it
        path.unlink()
    with suppress(OSError):  # a cache that can't be written must not cost the output
        _ledger_beside(path).write(path.name, text.encode())
        return
    Ledger(path.parent).write(path.name, text.encode())


@contextmanager
def appending_to_output(path: Path) -> Iterator[None]:
    """Record on leaving what has been added to a file that `write_output` began, unless it had changed before."""
    path = path.resolve()
    ledger = _ledger_beside(path)
    is_own = ledger.knows(path.name) and not ledger.changed(path.name)
    try:
        yield
    finally:
        with suppress(OSError):  # the file then counts as edited
            if is_own:
                ledger.adopt(path.name, [path])


def _ledger_beside(path: Path) -> Ledger:
    own = Ledger(path.parent)
    cached = files.user_cache() / "outputs" / _short_digest(path.parent)
    return own if own.folder.is_dir() else Ledger(path.parent, cached)


def _short_digest(name: str | Path) -> str:
    return hashlib.sha256(os.fsencode(name)).hexdigest()[:16]


@contextmanager
def staging(target: Path) -> Iterator[Path]:
    """An empty hidden folder beside where the target's files lie, so that `place` only has to rename them."""
    with files.staging(home_of(target)) as staged:
        yield staged


def home_of(target: Path) -> Path:
    """Where a folder's files lie, or will."""
    return target.resolve() if target.is_symlink() and target.is_dir() else target


def place(staged: Path, target: Path) -> None:
    """Move a staged folder's files into the target, at one stroke if that is new. Nothing there is overwritten."""
    for path in (*staged.rglob("*"), staged):
        files.sync(path)
    if os.path.lexists(target):
        _make_folder(target)
        for path in reversed(_weights_first(_files_in(staged))):
            _move(path, target / path.relative_to(staged))
        files.sync(target)
    else:
        staged.rename(target)
    files.sync(target.parent)


def _move(path: Path, destination: Path) -> None:
    _make_folder(destination.parent)
    if os.path.lexists(destination):
        files.set_aside(destination)
    shutil.move(path, destination)


def _make_folder(folder: Path) -> None:
    if os.path.lexists(folder) and not folder.is_dir():
        files.set_aside(folder)
    folder.mkdir(parents=True, exist_ok=True)


def _files_in(folder: Path) -> list[Path]:
    return [path for path in folder.rglob("*") if path.is_file()]


def _weights_first(paths: Iterable[Path]) -> list[Path]:
    return sorted(paths, key=lambda path: (path.suffix != WEIGHTS, path))


def _stamp(path: Path) -> Stamp:
    size = path.stat().st_size
    return [size, checksum(path, size)]


def _matches(path: Path, stamp: Stamp, growing: bool) -> bool:
    size, crc = stamp
    if not path.is_file() or path.stat().st_size < size or (path.stat().st_size > size and not growing):
        return False
    return checksum(path, size) == crc and not (growing and path.suffix == ".jsonl" and not is_log(path, size))


def is_log(path: Path, start: int = 0) -> bool:
    """Whether a file has only lines that begin as a job's do, from a byte on. The last may be cut anywhere."""
    opening = b'{"step": '
    with path.open("rb") as file:
        file.seek(start)
        return all(opening.startswith(line[: len(opening)]) for line in file)
