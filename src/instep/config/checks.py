"""Checks of a config's values, with messages that name the flag."""

from typing import Any

from instep.errors import InputError
from instep.text import flag


def require(config: Any, name: str, holds: bool, expectation: str) -> None:
    """Refuse the setting `name` unless its condition holds."""
    if not holds:
        raise InputError(f"{flag(name)} is {getattr(config, name)}, but it must be {expectation}.")


def at_least(config: Any, lowest: int, *names: str) -> None:
    """Refuse any of these settings that is below `lowest`. None is allowed."""
    for name in names:
        require(config, name, getattr(config, name) is None or getattr(config, name) >= lowest, f"at least {lowest}")


def above_zero(config: Any, *names: str) -> None:
    """Refuse any of these settings that is not positive. None is allowed."""
    for name in names:
        require(config, name, getattr(config, name) is None or getattr(config, name) > 0, "above 0")
