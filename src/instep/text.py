"""Pieces of messages, and text from data, models and paths made safe to show."""

import difflib
import json
import re
from collections.abc import Iterable
from unicodedata import is_normalized, normalize

# C0 and C1 controls other than tab and newline, the overrides that reorder a line, and lone surrogates.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Spell out the characters that a terminal would obey instead of showing."""
    return _UNSAFE.sub(lambda match: ascii(match.group())[1:-1], text)


def json_line(value: object) -> str:
    """One JSON line. Letters of any alphabet stay readable, while all that a terminal would obey is escaped."""
    text = json.dumps(value, ensure_ascii=False, default=str)
    if text.isprintable():
        return f"{text}\n"
    return "".join(c if c == printable(c) and c not in "\u2028\u2029" else json.dumps(c)[1:-1] for c in text) + "\n"


def composed(text: str) -> str:
    """The text in NFC, if it came in NFD. macOS and PDF tools write that form, which models have hardly seen."""
    return normalize("NFC", text) if is_normalized("NFD", text) else text


def describe_error(error: BaseException) -> str:
    """An error of another library as a piece of one of instep's messages: its type, and its words on one line."""
    return printable(f"{type(error).__name__}: {' '.join(str(error).split())[:300]}")


def counted(count: int, noun: str, plural: str | None = None) -> str:
    """A count with its noun, as in "1 row" and "2,200 rows"."""
    plural = plural or f"{noun}s"
    return f"{count:,} {noun if count == 1 else plural}"


def flag(setting: str) -> str:
    """A setting's name on the command line."""
    return "--" + setting.rstrip("_").replace("_", "-")


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence to append to a message if the word looks like a misspelling, or nothing."""
    close = difflib.get_close_matches(word, list(known), n=1, cutoff=0.7)
    return f" Did you mean {close[0]}?" if close else ""
