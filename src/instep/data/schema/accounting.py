"""The account of a row's keys. Each is taken by a reader, named as unread, or refused if the row needs it."""

import re
from collections.abc import Collection
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from instep.data.schema.aliases import CACHED_NAMES, plain_name, spellings
from instep.data.schema.cells import is_blank
from instep.data.schema.media import MEDIA_NAME, ORNAMENT_NAME, holds_media
from instep.data.schema.records import BadRowError, quoted

if TYPE_CHECKING:
    from instep.data.images.image import Image
    from instep.data.schema.columns import RowSchema
    from instep.data.schema.messages import Message

_VITAL_NAMES = {
    "media": MEDIA_NAME,
    "mask": re.compile(
        "|".join(spellings("weight"))
        + r"|mask|masked|(\w+_)?train(ing)?_details?|(loss|completion|assistant|response|train|label)_masks?"
    ),
    "tool_use": re.compile(r"(tool|function)_(call|response|result|output)s?"),
}
RESULT_KEYS = ("response", "output", "result", "observation")
"""Where a tool's result is, if not in "content"."""

MEDIA_ADVICE = "To train on the text alone, pass --columns media=. To leave such rows out, pass --skip-bad-rows."


@lru_cache(maxsize=CACHED_NAMES)
def vital_kind(key: object) -> str | None:
    """What a key of this name holds, if a row means something else without it: "media", "mask" or "tool_use"."""
    return next((kind for kind, names in _VITAL_NAMES.items() if names.fullmatch(plain_name(key))), None)


class Entry:
    """One object in a row, such as a turn or a tool call, from which its reader takes the keys that it knows."""

    __slots__ = ("_names", "account", "holder", "left", "what")

    def __init__(self, account: "KeyAccount", value: dict[Any, Any], holder: str, what: str) -> None:
        self.account, self.holder, self.what = account, holder, what
        self.left: dict[str, tuple[Any, Any]] = {}
        """The keys that have a value and were not taken, by their plain names."""
        self._names = set()
        for key, item in value.items():
            self._names.add(name := plain_name(key))
            if name in self.left:
                account.leave(key, item, holder, what)
            elif item is not None and item != "" and item == item:  # NaN is pandas' empty cell.
                self.left[name] = key, item

    def has(self, *names: str) -> bool:
        """Whether any of these keys is there, even with no value."""
        return not self._names.isdisjoint(names)

    def peek(self, name: str) -> Any:
        return self.left[name][1] if name in self.left else None

    def take(self, *names: str) -> Any:
        """The value of the first of these keys. The others are taken with it only if they say the same."""
        value = None
        for name in names:
            if name in self.left and (value is None or self.left[name][1] == value):
                value = self.left.pop(name)[1]
        return value

    def take_each(self, names: Collection[str]) -> list[tuple[Any, Any]]:
        return [self.left.pop(name) for name in list(self.left) if name in names]

    def open(self, value: dict[Any, Any], holder: str) -> "Entry":
        """An object inside this one."""
        return self.account.open(value, holder, self.what)


class KeyAccount:
    """One row's account. Every object in the row is opened through it, so no reader can drop a key by forgetting it."""

    __slots__ = ("_entries", "ignored", "images", "labelled", "notes", "unread")

    def __init__(self, ignored: Collection[str]) -> None:
        self.ignored = ignored
        """The vital kinds that --columns says to leave unread."""
        self.unread: dict[str, None] = {}
        """What was not read, in order, as in: key "id" of a turn."""
        self.notes: set[str] = set()
        """What else was done to the row, each as a sentence in which "{rows}" stands for the count."""
        self.labelled = False
        """Whether a label was found on the row or in it."""
        self.images: dict[int, Image] = {}
        """Those that were read, by their ids. This account reads none: see `ImageAccount`."""
        self._entries: list[Entry] = []

    def open(self, value: dict[Any, Any], holder: str, what: str) -> Entry:
        """`holder` says what the object is, as in "a turn", or is empty for the row. `what` is its place in the row."""
        self._entries.append(entry := Entry(self, value, holder, what))
        return entry

    def take_columns(self, row: dict[Any, Any], schema: "RowSchema") -> "RowSchema":
        """Read the row's columns of images, and give its schema without them among the unread."""
        return schema

    def take_image(self, part: Entry, kind: str) -> str:
        """The text that stands for a content part, if that is an image which is read."""
        return ""

    def take_images(self, turn: Entry) -> str:
        """Likewise for the images that a turn has beside its content."""
        return ""

    def with_images(self, messages: list["Message"]) -> list["Message"]:
        """A conversation with the columns' images in their places."""
        return messages

    def close(self) -> None:
        for entry in self._entries:
            for key, value in entry.left.values():
                self.leave(key, value, entry.holder, entry.what)

    def leave(self, key: Any, value: Any, holder: str, what: str) -> None:
        """Name a key that was not read, unless the row has to be refused for it."""
        if not is_blank(value):
            self.check(key, value, holder, what)
            self.name(key, holder)

    def name(self, key: Any, holder: str) -> None:
        self.unread[f"key {quoted(key)} of {holder}" if holder else f"column {quoted(key)}"] = None

    def name_part(self, kind: str) -> None:
        self.unread[f"content part {quoted(kind)}"] = None

    def check(self, key: Any, value: Any, holder: str, what: str) -> None:
        """Refuse the row if it would mean something else without this key."""
        kind = "media" if holds_media(value) and not ORNAMENT_NAME.search(plain_name(key)) else vital_kind(key)
        if holder in ("a tool call", "a tool result") and plain_name(key) in RESULT_KEYS:
            kind = "tool_use"
        if kind is None or kind in self.ignored or is_blank(value) or (kind != "mask" and is_absent(value)):
            return
        if kind == "media":
            raise BadRowError(f"{what} holds media in {quoted(key)}, which can't be trained on", MEDIA_ADVICE)
        if kind == "tool_use":
            raise BadRowError(
                f"{what} has a tool's call or result in {quoted(key)}, where it can't be placed in the conversation",
                'Give calls as a turn\'s "tool_calls" and results as turns with the role "tool", pass '
                "--skip-bad-rows, or leave it unread with --columns tool_use=.",
            )
        if holder in ("", "a turn", "a content part") and not isinstance(value, list | dict):
            raise BadRowError(
                f"{what} has {quoted(key)}: {quoted(value)}, and it is unclear what that leaves untrained",
                f"Pass --columns weight={key} if it scales the loss, so that 0 or false is untrained; masked={key} "
                "if 1 or true is untrained; or mask= to leave all masks unread.",
            )
        raise BadRowError(
            f"{what} has a mask in {quoted(key)} that can't be applied",
            'Give turns or their text parts a "weight", pass --skip-bad-rows, or leave all masks unread with '
            "--columns mask=.",
        )


def is_absent(value: Any) -> bool:
    """Whether a value only says that there is none, as false, a count of 0 or a list of nulls does."""
    if isinstance(value, list | dict):
        return all(map(is_blank, value.values() if isinstance(value, dict) else value))
    return not value or (isinstance(value, str) and value.lower() in ("none", "null", "nan", "false", "0"))
