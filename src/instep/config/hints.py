"""Hints for the options of other training tools, read from the tables of the manual's page on migrating.

The `migrating.md` beside this file links to that page, and a build copies it into the package.
"""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from instep.text import flag, suggestion

_THEIR_NAME = re.compile(r"`(?:--)?(\w+)`")
_OUR_SETTING = re.compile(r"`--(no-)?([\w-]+) ?([^`]*)`")
_LINK = re.compile(r"\[([^]]*)\]\([^)]*\)")


@dataclass(frozen=True)
class Option:
    """An option of another tool, with the table's words on what takes its place."""

    name: str
    tool: str
    counterpart: str


def options() -> Iterator[Option]:
    """All the tables' options. A column is headed by its tool's name, and instep's is the last."""
    lines = Path(__file__).with_name("migrating.md").read_text(encoding="utf-8").splitlines()
    for is_table, table in groupby(lines, lambda line: line.startswith("|")):
        if is_table:
            tools, _, *rows = ([cell.strip() for cell in line[1:-1].split("|")] for line in table)
            for *theirs, ours in rows:
                for tool, cell in zip(tools[:-1], theirs, strict=True):
                    yield from (Option(name, tool, ours) for name in _THEIR_NAME.findall(cell))


def hint(unknown: Sequence[str], known: Collection[str]) -> str:
    """Sentences to append to the message that refuses the first of these flags or keys, or nothing.

    Further ones of another tool get a line each, so that a pasted command or config is translated in one go.
    """
    flags = {flag(name.lstrip("-")) for name in known}
    by_name: dict[str, list[Option]] = {}
    for option in options():
        named = {f"--{name}" for _, name, _ in _OUR_SETTING.findall(option.counterpart)}
        if not named or named & flags:  # TRL's beta is one flag in dpo, another in grpo and none in sft
            by_name.setdefault(option.name, []).append(option)
    first = unknown[0]
    found = {word: same for word in unknown if (same := by_name.get(word.lstrip("-").replace("-", "_")))}
    if same := found.pop(first, None):
        *others, last = dict.fromkeys(f"{option.tool}'s" for option in same)
        text = f" It is {', '.join(others)}{' and ' * bool(others)}{last}; here: {_words(same[0], first)}."
    else:
        text = suggestion(first, known)
    if found:
        width = max(map(len, found))
        text += "\nAlso from another tool:"
        text += "".join(f"\n  {word:{width}}  {_words(same[0], word)}" for word, same in found.items())
    return text


def _words(option: Option, word: str) -> str:
    """The counterpart as plain text, with settings as flags or as keys, whichever `word` is."""
    text = option.counterpart if word.startswith("-") else _OUR_SETTING.sub(_as_key, option.counterpart)
    return _LINK.sub(r"\1", text).replace("`", "")


def _as_key(setting: re.Match[str]) -> str:
    negated, name, value = setting.groups()
    key, value = name.replace("-", "_"), "false" if negated else value
    return f"{key}: {value}" if value else key
