"""Tool results that were given as objects, in the form that a chat template writes them best."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from instep.data.schema.messages import Message

_OBJECT = {"key": "ProbeResult"}


@dataclass(frozen=True)
class ResultForm:
    """How a template takes a tool turn's `result`. One that takes it in neither way gets the turn's JSON text."""

    encoded_types: tuple[type, ...] = ()
    """What the template writes as JSON itself, so that JSON text would be encoded twice."""
    within_call: bool = False
    """Whether it reads results from the `tool_responses` of the turn that made the calls."""

    def arrange(self, messages: list[Message]) -> list[Message]:
        if not (self.within_call or self.encoded_types) or not any("result" in turn for turn in messages):
            return messages
        if self.within_call:
            return _within_calls(messages)
        return [
            turn | {"content": turn["result"]} if isinstance(turn.get("result"), self.encoded_types) else turn
            for turn in messages
        ]

    def joins_call(self, messages: list[Message], turn: int) -> bool:
        """Whether the results that follow this turn are written as part of it."""
        if not self.within_call or "tool_calls" not in messages[turn]:
            return False
        for index in range(turn + 1, len(messages)):
            if messages[index]["role"] != "tool" or "result" in messages[index]:
                return messages[index]["role"] == "tool"
        return False


def find_result_form(render: Callable[[list[Message]], str], call: Message) -> ResultForm:
    """Probe a template. `render` gives its text for the turns after a question, or nothing if it refuses them."""

    def written(content: Any) -> str:
        return render([call, {"role": "tool", "name": "called", "tool_call_id": "call00001", "content": content}])

    def encodes(value: Any) -> bool:
        text, as_object = json.dumps(value), written(value)
        return "".join(text.split()) in "".join(as_object.split()) and as_object != written(text)

    within_call = "ProbeResult" in render([call | {"tool_responses": [{"name": "called", "response": _OBJECT}]}])
    return ResultForm(tuple(type(value) for value in (_OBJECT, [_OBJECT, "ProbeItem"]) if encodes(value)), within_call)


def _within_calls(messages: list[Message]) -> list[Message]:
    """Make one turn of calls, their results and the text that follows those."""
    arranged: list[Message] = []
    for are_results, group in groupby(messages, key=lambda turn: turn["role"] == "tool"):
        turns, last = list(group), arranged[-1] if arranged else {}
        if are_results and "tool_calls" in last and any("result" in turn for turn in turns):
            arranged[-1] = last | {"tool_responses": _responses(last["tool_calls"], turns)}
            continue
        is_text = turns[0]["role"] == "assistant" and not turns[0].keys() & {"tool_calls", "reasoning_content"}
        if is_text and "tool_responses" in last and not last["content"]:
            arranged[-1] = last | {"content": turns.pop(0)["content"]}
        arranged += turns
    return arranged


def _responses(calls: list[dict[str, Any]], results: list[Message]) -> list[dict[str, Any]]:
    names = {call["id"]: call["function"]["name"] for call in calls if "id" in call}
    responses = []
    for number, turn in enumerate(results):
        in_order = calls[min(number, len(calls) - 1)]["function"]["name"]
        name = turn.get("name") or names.get(turn.get("tool_call_id"), in_order)
        responses.append({"name": name, "response": turn.get("result", turn["content"])})
    return responses
