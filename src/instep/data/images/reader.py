"""From the value that stands for an image in a row, such as a path or a data URL, to a checked `Image`."""

import base64
import os
import re
import string
import unicodedata
import urllib.request
from collections.abc import Sequence
from contextlib import suppress
from http.client import HTTPException
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote, urlsplit

from instep.data.images.decoding import BadImageError, check
from instep.data.images.image import MAX_FILE_BYTES, Image, id_of, read_file
from instep.data.images.processor import ImageProcessor
from instep.data.schema.media import holds_media
from instep.data.schema.records import BadRowError, quoted
from instep.files import user_cache

_DATA_URL = re.compile(r"\s*data:[\w/.+;=-]{0,100};base64,", re.IGNORECASE)
_LONGEST_PATH = 4096
_FETCH_SECONDS = 30


class FetchError(BadRowError):
    """An image that a server did not give. It may do so next time, so this is no finding about the data."""


class FileState(NamedTuple):
    """An image's file as it was found, by which a token store knows that it is stale."""

    written: str
    """Its path, as the row has it."""
    stamp: list[int]
    id: int | None
    """None if it could not be read."""


class ImageReader:
    """Reads images, whose relative paths start at `folder`. Without one it follows no path and no address."""

    def __init__(self, processor: ImageProcessor, folder: Path | None = None, *, fetches: bool = False) -> None:
        self._processor, self._folder, self._fetches = processor, folder, fetches
        self.files: list[FileState] = []
        """Every file that it has tried to read."""

    def read(self, value: Any, what: str, notes: set[str]) -> Image:
        """`what` is the image's place in its row."""
        is_named = isinstance(value, str) and not _is_encoded(value)
        name = f"the image {quoted(value, 200)}" if is_named else f"an image in {what}"
        try:
            content, path = self._named(value.strip()) if is_named else (_decoded(value), None)
            if len(content) > MAX_FILE_BYTES:
                raise BadImageError(f"is larger than the limit of {MAX_FILE_BYTES:,} bytes")
            size, has_more_frames = check(content)
            tokens = self._processor.layout(size).tokens
        except BadImageError as error:
            raise BadRowError(f"{name} {error}") from None
        if has_more_frames:
            notes.add("Took only the first frame or page of an image in {rows}")
        return Image(id_of(content), size, tokens, path, None if path else content)

    def _named(self, name: str) -> tuple[bytes, str | None]:
        if self._folder is None:
            raise BadImageError("is a path or an address, and neither is followed. Send it as a data URL")
        if name.lower().startswith(("http://", "https://")):
            return self._fetched(name), None
        path = locate(name, self._folder)
        stamp = stamp_of(path)
        try:
            content = read_file(path)
        except (OSError, ValueError) as error:
            self.files.append(FileState(name, stamp, None))
            reason = getattr(error, "strerror", error)
            raise BadImageError(f"can't be read: {reason} (looked for {quoted(path, 300)})") from None
        self.files.append(FileState(name, stamp, id_of(content)))
        return content, str(path)

    def _fetched(self, url: str) -> bytes:
        if not self._fetches:
            advice = "To download such images, pass --fetch-images. To leave their rows out, pass --skip-bad-rows."
            raise BadRowError(f"the image {quoted(url, 200)} is on the web", advice)
        try:
            # As a browser would: with spaces and accents escaped. Many hosts refuse Python's own name for itself.
            request = urllib.request.Request(quote(url, safe=string.punctuation), headers={"User-Agent": "instep"})
            with urllib.request.urlopen(request, timeout=_FETCH_SECONDS) as response:
                return response.read(MAX_FILE_BYTES + 1)
        except (OSError, ValueError, HTTPException) as error:
            advice = "Try again, or pass --skip-bad-rows."
            raise FetchError(f"the image {quoted(url, 200)} could not be downloaded ({error})", advice) from None


def folder_of(data_file: Path) -> Path:
    """Where a file's relative paths start: beside it, or for rows from memory, in the working directory."""
    return Path.cwd() if data_file.is_relative_to(user_cache()) else data_file.absolute().parent


def locate(written: str, folder: Path) -> Path:
    """Where a path in a row leads, also with Windows' separators, with macOS's separate accents, or in any locale."""
    if written.startswith("file://"):
        written = urllib.request.url2pathname(urlsplit(written).path)
    if os.path.exists(path := folder / os.path.expanduser(written)):
        return path
    spellings = (unicodedata.normalize(form, written.replace("\\", "/")) for form in ("NFC", "NFD"))
    others = (folder / os.fsdecode(each.encode(errors="replace")) for each in spellings)
    return next(filter(os.path.exists, others), path)


def stamp_of(path: Path) -> list[int]:
    """What changes when a file does. Empty if there is none."""
    with suppress(OSError, ValueError):
        status = path.stat()
        return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    return []


def changed_files(states: Sequence[tuple[Path, FileState]]) -> list[tuple[str, int | None]]:
    """Of files and the folders that their paths start at, those that hold something else now, with their new ids."""
    changed = []
    for folder, (written, stamp, image_id) in states:
        if stamp_of(path := locate(written, folder)) != stamp:
            now = None
            with suppress(OSError, ValueError):
                now = id_of(read_file(path))
            if now != image_id:
                changed.append((written, now))
    return changed


def _is_encoded(text: str) -> bool:
    return len(text) > _LONGEST_PATH or bool(_DATA_URL.match(text)) or holds_media(text)


def _decoded(value: Any) -> bytes:
    if isinstance(value, bytes):
        return value
    if not isinstance(value, str):
        raise BadImageError(f"is {quoted(value)}, and not a path, a data URL or a file's bytes")
    try:
        return base64.b64decode(_DATA_URL.sub("", value, count=1) + "==", altchars="-_")
    except ValueError as error:
        raise BadImageError(f"is not valid base64 ({error})") from None
