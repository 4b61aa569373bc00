"""The traits of a chat template, found by rendering small conversations with it."""

import json
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from instep.data.chat.matching import any_of
from instep.data.chat.reasoning import THINK, ReasoningMarks, marks_in
from instep.data.chat.template import ChatTemplate, TemplateRefusalError
from instep.data.chat.tool_results import find_result_form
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
    results_opening: str | None
    """The token that ends the calls where their results are written within the same turn."""
    next_turn_ends_reply: bool
    """Whether those tokens are written only as the opening of the turn that follows."""
    after_reply: str
    """What the template writes after a final reply."""
    frame_tokens: frozenset[str]
    """The added tokens that mark out turns."""
    keeps_system: bool
    arguments_as_text: bool
    needs_nine_character_ids: bool
    reasoning_marks: ReasoningMarks | None
    keeps_reasoning: bool
    """Whether it writes the `reasoning_content` of a final reply."""
    doubles_reasoning: bool
    """Whether it writes an empty block of its own before a reply that starts with `<think>`."""


def find_traits(template: ChatTemplate, added_tokens: Collection[str], stop_tokens: Collection[str]) -> TemplateTraits:
    """Probe a template, and set its result form. `stop_tokens`, the model's declared ones, settle ties."""
    pattern = any_of(token for token in added_tokens if token.strip())

    def tokens_after(marker: str, text: str) -> list[str]:
        return pattern.findall(text.partition(marker)[2].partition("Probe")[0])

    def preferred(tokens: list[str], otherwise: int) -> str | None:
        return next((token for token in tokens if token in stop_tokens), tokens[otherwise] if tokens else None)

    finished, continued = _try(template, _QUESTION, _REPLY), _try(template, _QUESTION, _REPLY, _FOLLOW_UP)
    closing, between = tokens_after("ProbeReply", finished), tokens_after("ProbeReply", continued)
    after_reply = finished.partition("ProbeReply")[2]
    opening = [] if after_reply.strip() else between[:1]
    reasoned = _try(template, _QUESTION, _REPLY | {"reasoning_content": "ProbeThought", "thinking": "ProbeThought"})
    # A token that also closes the reasoning is not what ends a turn, nor one that only ever closes the whole text.
    midway = set(tokens_after("ProbeThought", reasoned)).difference(stop_tokens)
    closing = [token for token in closing if token not in midway] or closing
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

    template.result_form = find_result_form(lambda turns: _try(template, _QUESTION, *turns), _call(arguments))
    results_opening = None
    if template.result_form.within_call and after_call:
        joined = _try(template, _QUESTION, _call(arguments), _RESULT | {"result": "ProbeResult"})
        results_opening = preferred(tokens_after("ProbeValue", joined)[len(after_call) - 1 :][:1], 0)

    thought_aloud = _try(template, _QUESTION, _REPLY | {"content": THINK.layout.format("ProbeThought") + "ProbeReply"})
    return TemplateTraits(
        reply_end=reply_end,
        call_end=call_end,
        results_opening=results_opening,
        next_turn_ends_reply=not closing,
        after_reply=after_reply,
        frame_tokens=frozenset(pattern.findall(continued)),
        keeps_system="ProbeSystem" in _try(template, {"role": "system", "content": "ProbeSystem"}, _QUESTION),
        arguments_as_text=arguments_as_text,
        needs_nine_character_ids=bool(called) and not _try(template, _QUESTION, _call(arguments, "call_1")),
        reasoning_marks=marks_in("".join(template.sources.values())),
        keeps_reasoning="ProbeThought" in reasoned,
        doubles_reasoning=thought_aloud.partition("ProbeQuestion")[2].count(THINK.closing) > 1,
    )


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
