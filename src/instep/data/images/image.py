"""`Image`, a light reference to one, and the two forms in which the rest of instep carries it.

In a turn's text an image is a mark, and among tokens it is a run of one negative id. Both derive from its contents. So
whatever compares, hashes or shares texts or tokens tells two images apart, without knowing that there are any.
"""

import hashlib
import re
from dataclasses import dataclass, field
from pathlib import Path

from instep.errors import InstepError
from instep.text import printable

MARK_OPENS, MARK_CLOSES = "\ufdd4", "\ufdd5"
"""Non-characters, which Unicode keeps for a program's own use."""
MARK = re.compile(f"{MARK_OPENS}(-[0-9]{{1,19}}){MARK_CLOSES}")
MAX_FILE_BYTES = 100_000_000


@dataclass(frozen=True)
class Image:
    """An image that has been checked. Its pixels are read only when a model needs them."""

    id: int
    """The id of each of its tokens."""
    size: tuple[int, int]
    """Its width and height, once it is upright."""
    tokens: int
    """How many the vision tower fills."""
    path: str | None = None
    content: bytes | None = field(default=None, repr=False)
    """Its file's bytes, if it has no path."""

    @property
    def mark(self) -> str:
        return f"{MARK_OPENS}{self.id}{MARK_CLOSES}"

    def read(self) -> bytes:
        """Its file's bytes, which must still be those that were checked."""
        if self.content is not None:
            return self.content
        try:
            content = read_file(Path(self.path or ""))
            if id_of(content) == self.id:
                return content
            cause = "was changed"
        except OSError as error:
            cause = f"became unreadable ({error.strerror})"
        raise InstepError(
            printable(f"The image {self.path} {cause} while this job was using it. Restore it, and run the job again.")
        )


def id_of(content: bytes) -> int:
    """63 bits of a file's SHA-256, as a number that is no token of any vocabulary."""
    return -1 - (int.from_bytes(hashlib.sha256(content).digest()[:8]) >> 1)


def read_file(path: Path) -> bytes:
    """An image's file, or enough of it to show that it is too large. A pipe or a device counts as missing."""
    if not path.is_file():
        raise FileNotFoundError(2, "there is no such file")
    with path.open("rb") as file:
        return file.read(min(path.stat().st_size, MAX_FILE_BYTES) + 1)


def has_marks(text: str) -> bool:
    return MARK_OPENS in text and bool(MARK.search(text))


def split_at_marks(text: str) -> list[str | int]:
    """A text's stretches and its images' ids, in order."""
    return [int(piece) if index % 2 else piece for index, piece in enumerate(MARK.split(text)) if piece]


def shown(text: str) -> str:
    """A turn's text for people to read."""
    return MARK.sub("<image>", text)
