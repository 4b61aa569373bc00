"""The fingerprints of a run's models, by which a resume or an export knows that they are still the same."""

import hashlib
import json
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from pathlib import Path
from typing import Any, TypeVar

from instep import hashing
from instep.errors import InputError
from instep.model_source import ADAPTER_CONFIG, ModelSource, files_read
from instep.text import printable
from instep.training.run.record import RunRecord

_COUNTED_BY_0_1 = ("*.safetensors", "*.json", "*.jinja", "*.model", "merges.txt")
"""Release 0.1 counted all these files, read or not, and recorded only their joint digest."""
_FILES_NAMED = 3
Result = TypeVar("Result")
Digests = Callable[[], Mapping[str, str]]


def fingerprint(source: ModelSource) -> str:
    """A digest that changes with the files that loading reads, an adapter's base included, but not when they move."""
    own = source.revision or (_in_use.get(None) or Fingerprints(None)).of_folder(source)
    return f"{own} on {fingerprint(source.base)}" if source.base else own


class Fingerprints:
    """The fingerprints of the model folders that one command uses, beside those that an earlier record holds."""

    def __init__(self, earlier: RunRecord | None) -> None:
        self._earlier = earlier
        self._recorded = earlier.findings.get("model_files") if earlier else None
        self._found: list[tuple[Path, dict[str, Any]]] = []
        self._digests: dict[Path, bytes] = {}
        self._unread: set[Path] = set()
        self._also_counted: set[Path] = set()

    @property
    def model_files(self) -> tuple[dict[str, Any], ...]:
        """Each folder's fingerprint and the digests of its files, for the record."""
        return tuple(entry for _, entry in self._found)

    def contents(self, digests: Digests) -> Mapping[str, str]:
        """Call `digests`, which fingerprints models. An unchanged one has the fingerprint that the record gave it."""
        best = self._calling(digests), self._found
        if self._earlier and self._recorded is None:
            for guess in self._guesses():
                if not self._differing(best[0]):
                    break
                self._also_counted = guess
                best = min(best, (self._calling(digests), self._found), key=lambda tried: self._differing(tried[0]))
        contents, self._found = best
        return contents

    def changes(self) -> str:
        """A sentence that names the files which differ from the record's, followed by a space. Empty if none do."""
        changes = []
        for (folder, entry), recorded in zip(self._found, self._recorded or (), strict=False):
            now, before = entry["files"], recorded["files"]
            for name in sorted(now.keys() | before.keys()):
                if now.get(name) != before.get(name):
                    what = "is gone" if name not in now else "differs" if name in before else "is new"
                    changes.append(f"{printable(str(folder / name))} {what}")
        if len(changes) > _FILES_NAMED:
            changes[_FILES_NAMED:] = [f"and {len(changes) - _FILES_NAMED} more"]
        return f"These are not the files that the run began with: {', '.join(changes)}. " if changes else ""

    def naming_changes(self, check: Callable[[], Result]) -> Callable[[], Result]:
        """`check`, with the changed files at the head of its refusal."""

        def checked() -> Result:
            try:
                return check()
            except InputError as error:
                raise InputError(f"{self.changes()}{error}") from error

        return checked

    def of_folder(self, source: ModelSource) -> str:
        folder, read = Path(source.location), files_read(source)
        unread = {path for pattern in _COUNTED_BY_0_1 for path in folder.glob(pattern) if path.is_file()} - set(read)
        self._unread |= unread
        counted = sorted({*read, *(unread & self._also_counted)})
        self._hash_files(source, counted)
        files = {path.name: hashlib.sha256(self._part(source, path)).hexdigest()[:16] for path in read}
        digest = hashlib.sha256(b"".join(self._part(source, path) for path in counted)).hexdigest()
        entry = next((entry for entry in self._recorded or () if entry["files"] == files), None)
        self._found.append((folder, entry or {"fingerprint": digest, "files": files}))
        return self._found[-1][1]["fingerprint"]

    def _part(self, source: ModelSource, path: Path) -> bytes:
        """What one file adds to a fingerprint."""
        if path.name == ADAPTER_CONFIG:  # it says where the base is
            return json.dumps({**source.adapter, "base_model_name_or_path": None}, sort_keys=True).encode()
        return path.name.encode() + self._digests[path]

    def _hash_files(self, source: ModelSource, paths: list[Path]) -> None:
        try:
            self._digests |= hashing.digests([path for path in paths if path not in self._digests])
        except OSError as error:
            path = error.filename or source.location
            raise InputError(f"Can't read {path}, a file of the model {source.name}: {error.strerror}.") from error

    def _calling(self, digests: Digests) -> Mapping[str, str]:
        self._found, token = [], _in_use.set(self)
        try:
            return digests()
        finally:
            _in_use.reset(token)

    def _differing(self, contents: Mapping[str, str]) -> int:
        recorded = self._earlier.contents if self._earlier else {}
        return sum(digest != recorded.get(name, digest) for name, digest in contents.items())

    def _guesses(self) -> Iterator[set[Path]]:
        """The unread files that release 0.1 may have seen: all but the newest few, or all but any one."""
        unread = sorted(self._unread, key=lambda path: path.stat().st_mtime_ns)
        yield from (set(unread[:count]) for count in range(len(unread), 0, -1))
        yield from (set(unread) - {path} for path in unread[:-1])


_in_use: ContextVar[Fingerprints] = ContextVar("fingerprints")
