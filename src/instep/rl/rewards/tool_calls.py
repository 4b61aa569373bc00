"""The verifier of tool calls: which ones a row expects, and whether a reply makes just those."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from instep.data.prompts import Prompt
from instep.data.schema.aliases import ANSWER_COLUMNS, plain_name
from instep.notices import notice
from instep.text import counted

_COLUMNS = (*ANSWER_COLUMNS, "tool_calls")
_MAY_BE_LEFT_OUT = ""
"""Among an argument's accepted values, in BFCL's answers."""


@dataclass(frozen=True)
class ExpectedCall:
    """A call that a row expects."""

    name: str
    arguments: dict[str, Any]
    lists_choices: bool = False
    """Whether each argument has a list of accepted values, as in BFCL, and not its one value."""

    def accepts(self, call: dict[str, Any]) -> bool:
        same = _is_among_choices if self.lists_choices else _is_equal
        return call["function"]["name"] == self.name and same(call["function"]["arguments"], self.arguments)


def expected_calls(prompt: Prompt) -> list[ExpectedCall] | None:
    """The calls in a row's answer column, or else those of its own reply, which may be none. None if it has neither."""
    cells = {plain_name(name): cell for name, cell in prompt.row.items()}
    for value in (*(cells[name] for name in _COLUMNS if name in cells), prompt.answer):
        with suppress(ValueError, TypeError, LookupError, AttributeError, RecursionError):
            if calls := _read(value):
                return calls
    if prompt.calls is not None:
        return _read(prompt.calls)
    return [] if prompt.answer is not None or cells.get("tool_calls") == [] else None


def same_calls(made: Sequence[dict[str, Any]], expected: Sequence[ExpectedCall]) -> float:
    """Whether the calls can be paired off with the expected ones, in any order."""
    partners: dict[int, int] = {}

    def pair(call: int, tried: set[int]) -> bool:
        for place, wanted in enumerate(expected):
            if place not in tried and wanted.accepts(made[call]):
                tried.add(place)
                if place not in partners or pair(partners[place], tried):
                    partners[place] = call
                    return True
        return False

    return float(len(made) == len(expected) and all(pair(call, set()) for call in range(len(made))))


def before_last_calls(prompts: Sequence[Prompt]) -> list[Prompt]:
    """The prompts, with each conversation that goes on after its last tool call cut back to where that was made.

    Its last reply only puts a result into words, and a model that never calls a tool would get it right.
    """
    cut = list(map(_before_last_call, prompts))
    if count := sum(one is not other for one, other in zip(cut, prompts, strict=True)):
        notice(f"To check their tool calls, {counted(count, 'conversation')} will be answered from the last call on.")
    return cut


def _before_last_call(prompt: Prompt) -> Prompt:
    turns = [at for at, turn in enumerate(prompt.messages) if at and turn.get("tool_calls")]
    if not turns or expected_calls(prompt):
        return prompt
    conversation, turn = replace(prompt.conversation, messages=prompt.messages[: turns[-1]]), prompt.messages[turns[-1]]
    return replace(prompt, conversation=conversation, answer=turn["content"] or None, calls=turn["tool_calls"])


def _read(value: Any) -> list[ExpectedCall]:
    """Calls in OpenAI's form, as names with arguments, in turns, or in BFCL's form. Raises on anything else."""
    value = json.loads(value) if isinstance(value, str) else value
    calls: list[ExpectedCall] = []
    for item in value if isinstance(value, list) else [value]:
        function = item.get("function", item)
        if "role" in item:
            if calls and not item.get("tool_calls"):
                break
            calls += _read(item.get("tool_calls") or [])
        elif isinstance(function.get("name"), str) and function.keys() & {"arguments", "parameters"}:
            given = function.get("arguments", function.get("parameters")) or {}
            calls.append(ExpectedCall(function["name"], json.loads(given) if isinstance(given, str) else given))
        else:
            [(name, choices)] = item.items()
            if not all(isinstance(values, list) for values in choices.values()):
                raise ValueError("no lists of accepted values")
            calls.append(ExpectedCall(name, choices, lists_choices=True))
    return calls


def _is_equal(given: Any, wanted: Any) -> bool:
    """As JSON values: 2 is 2.0, but neither "2" nor true."""
    if isinstance(given, dict) and isinstance(wanted, dict):
        return given.keys() == wanted.keys() and all(_is_equal(given[key], wanted[key]) for key in wanted)
    if isinstance(given, list) and isinstance(wanted, list):
        return len(given) == len(wanted) and all(map(_is_equal, given, wanted))
    return isinstance(given, bool) == isinstance(wanted, bool) and bool(given == wanted)


def _is_among_choices(given: Any, wanted: Any) -> bool:
    """Whether a value is the wanted one, where each object in that lists the accepted values of its keys."""
    if isinstance(given, list) and isinstance(wanted, list):
        return len(given) == len(wanted) and all(map(_is_among_choices, given, wanted))
    if not (isinstance(given, dict) and isinstance(wanted, dict)):
        return _is_equal(given, wanted)
    choices = {key: values if isinstance(values, list) else [values] for key, values in wanted.items()}
    return given.keys() <= choices.keys() and all(
        any(_is_among_choices(given[key], value) for value in values) if key in given else _MAY_BE_LEFT_OUT in values
        for key, values in choices.items()
    )
