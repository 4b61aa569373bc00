"""The traits of a chat template, found by rendering small conversations with it."""

import json
import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from instep.data.chat.template import ChatTemplate, TemplateRefusalError
from instep.data.schema.messages import Conversation, Message

_SCHEMA = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}, "required": ["key"]}
PROBE_TOOLS = [{"type": "function", "function": {"name": "ProbeTool", "description": "A tool.", "parameters": _SCHEMA}}]
_QUESTION = {"role": "user", "content": "ProbeQuestion"}
_REPLY = {"role": "assistant", "content": "ProbeReply"}
_FOLLOW_UP = {"role": "user", "content": "ProbeFollowUp"}
_RESULT = {"role": "tool", "content": "ProbeResult", "name": "called", "tool_call_id": "call00001"}


@dataclass(frozen=True)
class TemplateTraits:
    """How a chat template ends turns, and what it needs of a conversation."""

    reply_end: str | None
    """The token that ends a reply, if any does."""
    call_end: str | None
    """The token that ends a turn with a tool call."""
    next_turn_ends_reply: bool
    """Whether those tokens are written only as the opening of the turn that follows."""
    after_reply: str
    """What the template writes after a final reply."""
    frame_tokens: frozenset[str]
    """The added tokens that mark out turns."""
    keeps_system: bool
    arguments_as_text: bool
    needs_nine_character_ids: bool


def find_traits(template: ChatTemplate, added_tokens: Collection[str], stop_tokens: Collection[str]) -> TemplateTraits:
    """Probe a template. `stop_tokens` are those at which the model is declared to stop, which settle ties."""
    pattern = any_of(token for token in added_tokens if token.strip())

    def tokens_after(marker: str, text: str) -> list[str]:
        return pattern.findall(text.partition(marker)[2].partition("Probe")[0])

    def preferred(tokens: list[str], otherwise: int) -> str | None:
        return next((token for token in tokens if token in stop_tokens), tokens[otherwise] if tokens else None)

    finished, continued = _try(template, _QUESTION, _REPLY), _try(template, _QUESTION, _REPLY, _FOLLOW_UP)
    closing, between = tokens_after("ProbeReply", finished), tokens_after("ProbeReply", continued)
    after_reply = finished.partition("ProbeReply")[2]
    opening = [] if after_reply.strip() else between[:1]
    # A token that only ever closes the whole text, as Phi's eos_token does, is not what ends a turn.
    reply_end = preferred([token for token in closing if token in between] or closing or opening, 0)

    probe = {"key": "ProbeValue"}
    as_object = _try(template, _QUESTION, _call(probe))
    as_text = _try(template, _QUESTION, _call(json.dumps(probe)))
    # Handed an object, a template that expects text raises, or prints it as Python does.
    arguments_as_text = json.dumps(probe) in as_text and ("ProbeValue" not in as_object or repr(probe) in as_object)
    arguments = json.dumps(probe) if arguments_as_text else probe
    called = as_text if arguments_as_text else as_object
    after_call = tokens_after("ProbeValue", called)
    if closing or not reply_end:
        call_end = reply_end if reply_end in (None, *after_call) or not after_call else preferred(after_call, -1)
    else:
        answered = tokens_after("ProbeValue", _try(template, _QUESTION, _call(arguments), _RESULT))
        call_end = preferred(answered[len(after_call) :][:1], 0) or reply_end

    return TemplateTraits(
        reply_end=reply_end,
        call_end=call_end,
        next_turn_ends_reply=not closing,
        after_reply=after_reply,
        frame_tokens=frozenset(pattern.findall(continued)),
        keeps_system="ProbeSystem" in _try(template, {"role": "system", "content": "ProbeSystem"}, _QUESTION),
        arguments_as_text=arguments_as_text,
        needs_nine_character_ids=bool(called) and not _try(template, _QUESTION, _call(arguments, "call_1")),
    )


def any_of(spellings: Any) -> re.Pattern[str]:
    """Matches the longest of the spellings, and nothing if there are none."""
    return re.compile("|".join(map(re.escape, sorted(spellings, key=lambda text: (-len(text), text)))) or "(?!)")


def _call(arguments: Any, identifier: str = "call00001") -> Message:
    call = {"id": identifier, "type": "function", "function": {"name": "called", "arguments": arguments}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


def _try(template: ChatTemplate, *messages: Message) -> str:
    tools = PROBE_TOOLS if any("tool_calls" in message for message in messages) else None
    try:
        turns = list(messages)
        return template.render(turns, Conversation(turns, tools), prompt=len(turns) == 2 and turns[-1] is _QUESTION)
    except TemplateRefusalError:
        return ""
