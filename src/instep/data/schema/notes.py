"""Notes on what became of rows, and their wording. In a note, "{rows}" stands for the count."""

from collections import Counter
from collections.abc import Iterator

from instep.data.schema.formats import Example
from instep.data.schema.messages import Conversation
from instep.notices import notice
from instep.text import counted, printable

UNREAD = "In {rows}, did not read "
UNREAD_KEY = UNREAD + "the "
FURTHER_KEYS = "Did not read further keys, too many to list"
_MOST_NOTES = 60


def notes_on_reading(example: Example) -> Iterator[str]:
    """What was left unread or changed when the row was read, before any chat template saw it."""
    if example.schema.unread:
        yield UNREAD + example.schema.unread + (" into the prompt" if example.columns else "")
    yield from (UNREAD_KEY + name for name in example.unread)
    yield from sorted(example.notes)
    if example.composed:
        yield "Joined separate accents to their letters (NFC) in {rows}"
    if isinstance(example.main, Conversation) and example.main.has_second_system:
        yield "Left out the system column in {rows} whose conversation has a system turn of its own"


def worded(note: str, count: int, first: str) -> str:
    """A note as the user reads it, with its count and the place of its first row."""
    place = f"first: {first}" if count > 1 else first
    return printable(f"{note.replace('{rows}', counted(count, 'row'), 1)} ({place}).")


class Tally:
    """Counts notes, where no token store does."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._first: dict[str, str] = {}

    def count(self, note: str, place: str) -> None:
        if note.startswith(UNREAD) and note not in self._counts and len(self._counts) >= _MOST_NOTES:
            note = FURTHER_KEYS
        self._counts[note] += 1
        self._first.setdefault(note, place)

    def report(self) -> None:
        for note, count in self._counts.items():
            notice(worded(note, count, self._first[note]))
