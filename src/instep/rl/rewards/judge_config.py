"""What --reward judge:URL or judge:FILE names: an LLM behind an OpenAI-compatible address. Needs no torch."""

import json
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from instep.config import parser
from instep.errors import InputError
from instep.text import printable

KEY_VARIABLE = "INSTEP_JUDGE_API_KEY"
_MOST_AT_ONCE = 256
_SET_BY_INSTEP = ("model", "messages", "stream", "n")


@dataclass(frozen=True, kw_only=True)
class JudgeConfig:
    """A judge's settings. They name the variable that holds its key, and never the key."""

    url: str = ""
    model: str | None = None
    """By default the only one that the server lists."""
    rubric: str = "Judge how correct, helpful and clear the reply is. Length is no merit."
    top_score: int = 10
    """The judge scores from 0 to this, and the reward is the score over it."""
    show_answer: bool = True
    """Whether the judge sees the row's answer, if it has one."""
    request: dict[str, Any] = field(default_factory=dict)
    """Further fields of each request, on top of temperature 0. A null leaves one out."""
    concurrency: int = 8
    """The most requests in flight, over all processes."""
    key_variable: str = KEY_VARIABLE

    def __post_init__(self) -> None:
        require_plain_url(self.url)
        if not self.rubric.strip():
            raise InputError("The judge's rubric is empty. Say what makes a reply good, or remove the line.")
        if self.top_score < 1:
            raise InputError(f"The judge's top_score must be at least 1, not {self.top_score}.")
        if not 1 <= self.concurrency <= _MOST_AT_ONCE:
            raise InputError(f"The judge's concurrency must be from 1 to {_MOST_AT_ONCE}, not {self.concurrency}.")
        if not re.fullmatch("[A-Z_][A-Z0-9_]*", self.key_variable):  # not shown, since it may be the key itself
            raise InputError("The judge's key_variable names an environment variable, in capitals, and is not the key.")
        if taken := [name for name in _SET_BY_INSTEP if name in self.request]:
            raise InputError(f"The judge's request can't set {taken[0]}, which instep fills in. Remove it from there.")

    @property
    def definition(self) -> str:
        """What decides its scores. A model that is named may move to another address."""
        return json.dumps(
            [self.model or self.url, self.rubric, self.top_score, self.show_answer, self.request], sort_keys=True
        )


def is_url(target: str) -> bool:
    return "://" in target


def require_plain_url(url: str) -> None:
    """Refuse an address that could hold a key, since a run records it. For the same reason the message omits it."""
    try:
        parts = urlsplit(url)
        is_plain = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_plain = False
    if not is_plain or re.search(r"[@?#\s]", url) or not url.isascii():
        raise InputError(
            "The judge needs a url like http://127.0.0.1:8000/v1, with no password or query in it. "
            f"A key goes in {KEY_VARIABLE}."
        )


def read_judge(target: str) -> JudgeConfig:
    """The judge at an address, or the one that a YAML file describes."""
    if is_url(target):
        return JudgeConfig(url=target)
    path = Path(target).expanduser()
    if not os.path.isfile(path):
        shown = "..." if re.search("[@?#]", target) else target  # it may be an address with a key, less its http://
        raise InputError(
            printable(f"--reward judge:{shown} is neither a file nor an address like http://127.0.0.1:8000/v1.")
        )
    return parser.from_keywords(JudgeConfig, {"config": str(path)}, call="The judge")
