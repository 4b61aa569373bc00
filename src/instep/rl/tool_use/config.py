"""The settings of episodes with tools or an environment. Needs no torch."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from instep.config.checks import above_zero, at_least
from instep.errors import InputError
from instep.rl.rewards.config import FunctionName, named
from instep.text import flag, printable
from instep.training.config import FREE

_KEY = re.compile(r"([^=/:]+)=(.+)", re.DOTALL)


@dataclass(frozen=True, kw_only=True)
class ToolsConfig:
    """Tools and environments (they run with all your rights: their workers are no sandbox)."""

    tools: tuple[str, ...] = ()
    """Functions that the model may call, as file.py:name, or file.py for all whose names don't begin with _. Each
    needs types and a docstring, as in TRL."""
    environment: tuple[str, ...] = ()
    """A class as in TRL, as file.py:Class: it has reset(**row), its public methods are tools, and get_reward() adds to
    the reward. Of several, written as NAME=file.py:Class, a row's `environment` column chooses one."""
    max_turns: int | None = None
    """The most turns that the model gets in an episode. By default it goes on until --max-new-tokens, which counts
    its own tokens in all turns."""
    max_tool_output: int = 4000
    """A tool's result is cut after this many characters."""
    tool_timeout: float = field(default=30.0, metadata=FREE)
    """Seconds that a call may take. It is then ended, and the model is told so."""
    tool_workers: int = field(default=64, metadata=FREE)
    """How many calls may run at once for each process, or with an environment how many episodes."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "tools", tuple(map(named, _several(self.tools))))
        object.__setattr__(self, "environment", tuple(_environments(self.environment)))
        at_least(self, 1, "max_turns", "max_tool_output", "tool_workers")
        above_zero(self, "tool_timeout")
        for setting in fields(ToolsConfig):
            if not self.has_tools and getattr(self, setting.name) != setting.default:
                raise InputError(f"{flag(setting.name)} has no episode to apply to. Add --tools or --environment.")
        keys = [key_and_source(given)[0] for given in self.environment]
        if len(keys) > 1 and (None in keys or len(set(keys)) < len(keys)):
            raise InputError(
                "Of several --environment values each needs a name of its own, by which rows choose it, as in: "
                "--environment chess=games.py:Chess go=games.py:Go"
            )

    @property
    def has_tools(self) -> bool:
        return bool(self.tools or self.environment)

    def require_one_environment(self) -> None:
        """Refuse environments that rows must choose among, where there are no rows."""
        if any(key_and_source(given)[0] for given in self.environment):
            raise InputError("Named --environment values need --data, whose `environment` column chooses among them.")


def key_and_source(given: str) -> tuple[str | None, str]:
    """An --environment value as the name that rows choose it by, if it has one, and the rest."""
    found = _KEY.fullmatch(given)
    return (found[1], found[2]) if found else (None, given)


def _several(given: Any) -> list[Any]:
    return list(given) if isinstance(given, tuple | list) else [given]


def _environments(given: Any) -> list[str]:
    """The values as text. From Python, several come as a dict of factories, as in TRL."""
    texts = []
    for one in _several(given):
        for key, factory in one.items() if isinstance(one, Mapping) else [(None, one)]:
            text = named(factory)
            if key is not None:
                if key_and_source(f"{key}={text}")[0] != key:
                    raise InputError(printable(f"An environment's name is text without =, / or :, unlike {key!r}."))
                text = type(text)(f"{key}={text}")
                if isinstance(text, FunctionName):
                    text.function = factory
            texts.append(text)
    return texts
