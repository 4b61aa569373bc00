"""Preprocessing of a conversation for one chat template, and an account of what that template drops."""

import json
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import lru_cache
from itertools import accumulate
from typing import Any

from instep.data.chat.matching import BREAK, any_of
from instep.data.chat.reasoning import THINK
from instep.data.chat.template import ChatTemplate, TemplateRefusalError
from instep.data.chat.template_traits import PROBE_TOOLS, TemplateTraits
from instep.data.schema.messages import Conversation, Message

REASONING = "the reasoning"

Notes = set[str]
"""What happened to a row, each as a sentence in which "{rows}" stands for the count."""

_Outline = tuple[tuple[str, bool, bool, int], ...]
"""For each turn: its role, whether it has text, whether it has reasoning, and its number of tool calls."""


class ConversationPreprocessor:
    """Rewrites conversations into the form that a chat template needs, and escapes special tokens in their text."""

    def __init__(
        self, template: ChatTemplate, traits: TemplateTraits, special: Collection[str], intended: Collection[str]
    ) -> None:
        """`special` are the tokenizer's special tokens, and `intended` those that the user wants read as tokens."""
        self._template = template
        self._traits = traits
        self._ends = tuple(filter(None, (traits.reply_end, traits.call_end, template.variables.get("eos_token"))))
        self.guarded = {token for token in {*special, *traits.frame_tokens, *self._ends} if len(token) > 1} - {
            *intended
        }
        self._in_prompts = any_of(self.guarded)
        # Replies may use the template's ordinary added tokens, such as <think>.
        self._in_replies = any_of(self.guarded & {*special, *self._ends})
        marks = traits.reasoning_marks
        around_reasoning = {token for token in special if token in marks.layout} if marks else set()
        self._in_reasoned_replies = any_of(self.guarded & {*special, *self._ends} - around_reasoning)
        self._dropped = lru_cache(maxsize=4096)(self._find_dropped)

    def special_in(self, text: str) -> str | None:
        found = self._in_replies.search(text)
        return found[0] if found else None

    def adapt(self, conversation: Conversation, notes: Notes) -> Conversation:
        if conversation.images and self._template.images:
            self._template.images.learn(conversation.images)
        messages = [self._message(message, notes) for message in conversation.messages]
        if not self._traits.keeps_system and any(message["role"] == "system" for message in messages):
            notes.add("Moved the system prompt into the user's turn in {rows}: the chat template has no system role")
            messages = _merged(messages, lambda first, second: first["role"] == "system" and second["role"] == "user")
        if self._traits.needs_nine_character_ids and any("tool_calls" in message for message in messages):
            notes.add("Renumbered the tool calls of {rows}: the chat template needs ids of nine characters")
            messages = _renumbered(messages)
        tools = self._escaped(conversation.tools, self._in_prompts, notes)
        return Conversation(messages, tools, conversation.template_args)

    def _message(self, message: Message, notes: Notes) -> Message:
        pattern = self._in_prompts
        if message["role"] == "assistant":
            message, marks = self._reply(message, notes), self._traits.reasoning_marks
            is_reasoned = marks and message["content"].lstrip().startswith(marks.opening)
            pattern = self._in_reasoned_replies if is_reasoned else self._in_replies
        if len(message) == 2 and not pattern.search(message["content"]):
            return message
        message = self._escaped(message, pattern, notes)
        if message.get("weight") and message["role"] != "assistant":
            notes.add("Ignored the weight of a turn that is not the assistant's in {rows}")
        if "reasoning_content" in message:
            message["thinking"] = message["reasoning_content"]  # Templates read it under either name.
        if self._traits.arguments_as_text:
            for call in message.get("tool_calls", ()):
                call["function"]["arguments"] = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        return message

    def _reply(self, message: Message, notes: Notes) -> Message:
        content = message["content"].rstrip()
        if content.endswith(self._ends):
            notes.add("Removed an end token typed at the end of a reply in {rows}: the chat template adds it")
            end = next(end for end in self._ends if content.endswith(end))
            message = _shortened(message, len(content) - len(end))
        if content.lstrip().startswith(THINK.opening) and THINK.closing in content:
            if self._traits.doubles_reasoning and "reasoning_content" not in message:
                block, answer = THINK.split(message["content"])
                reasoning = THINK.inside(block)
                return message | {"content": answer} | ({"reasoning_content": reasoning} if reasoning else {})
            marks = self._traits.reasoning_marks
            if marks is not THINK and (marks or self._traits.keeps_reasoning):
                notes.add(
                    "Kept <think> as part of the answer in {rows}. This model writes reasoning otherwise: "
                    'to train it as such, give it as "reasoning_content"'
                )
        return message

    def _escaped(self, value: Any, pattern: Any, notes: Notes) -> Any:
        """A copy in which no special token's spelling will be read as that token."""
        if isinstance(value, dict):
            return {self._escaped(k, pattern, notes): self._escaped(item, pattern, notes) for k, item in value.items()}
        if isinstance(value, list):
            return [self._escaped(item, pattern, notes) for item in value]
        if not isinstance(value, str):
            return value if isinstance(value, int | float | None) else str(value)
        if found := pattern.search(value):
            notes.add(f"Kept {found[0]} as ordinary text in {{rows}}; --add-tokens would have it read as the token")
            return pattern.sub(lambda match: match[0][0] + BREAK + match[0][1:], value)
        return value

    def dropped(self, conversation: Conversation) -> frozenset[str]:
        """What the template leaves out of the last turn, or out of the prompt that leads to it."""
        outline = tuple(
            (message["role"], bool(message["content"]), "thinking" in message, len(message.get("tool_calls", ())))
            for message in conversation.messages
        )
        arguments = json.dumps(conversation.template_args, default=str) if conversation.template_args else "{}"
        return self._dropped(outline, bool(conversation.tools), arguments)

    def _find_dropped(self, outline: _Outline, has_tools: bool, arguments: str) -> frozenset[str]:
        """Render a conversation of this outline with a word of its own in every field, and look for each word."""
        words: dict[str, str] = {}

        def word(kind: str) -> str:
            spelling = f"Probe{len(words)}Word"
            words[spelling] = kind
            return spelling

        messages: list[Message] = []
        for number, (role, has_text, has_reasoning, calls) in enumerate(outline, 1):
            kind = "a tool result" if role == "tool" else f"a turn by the {role}"
            if calls:
                kind = "text beside a tool call"
            message: Message = {"role": role, "content": word(kind) if has_text else ""}
            if has_reasoning:  # Dropping it from earlier turns is what the template does at inference too.
                thought = word(REASONING) if number == len(outline) else "Thought"
                message |= {"reasoning_content": thought, "thinking": thought}
            if calls:
                functions = [{"name": word("a tool call"), "arguments": {"key": "value"}} for _ in range(calls)]
                message["tool_calls"] = [{"type": "function", "function": function} for function in functions]
            messages.append(self._message(message, set()))
        probe = Conversation(_renumbered(messages), PROBE_TOOLS if has_tools else None, json.loads(arguments))
        if has_tools:
            words["ProbeTool"] = "the list of tools"
        try:
            text = self._template.render(probe.messages, probe)
            if len(messages) > 1:
                text += self._template.render(probe.messages[:-1], probe, prompt=True)
        except TemplateRefusalError:
            return frozenset()  # The row's own rendering will say why.
        return frozenset(kind for spelling, kind in words.items() if spelling not in text)


def alternating(conversation: Conversation) -> Conversation:
    """The conversation with neighbouring turns by one speaker joined, for templates that need turns to alternate."""

    def one_speaker(first: Message, second: Message) -> bool:
        if "tool_calls" in first or "thinking" in second or first.get("weight", 1) != second.get("weight", 1):
            return False
        return first["role"] == second["role"] != "tool"

    later = [turn | {"role": "user"} if turn["role"] == "system" else turn for turn in conversation.messages[1:]]
    return replace(conversation, messages=_merged(conversation.messages[:1] + later, one_speaker))


def _merged(messages: list[Message], belong_together: Callable[[Message, Message], bool]) -> list[Message]:
    merged: list[Message] = []
    for message in messages:
        if merged and belong_together(merged[-1], message):
            first = merged.pop()
            gap = "\n\n" if first["content"] and message["content"] else ""
            joined = first | message | {"content": first["content"] + gap + message["content"]}
            if "segments" in joined:
                *earlier, (text, weight) = _segments(first)
                joined["segments"] = [*earlier, [text + gap, weight], *_segments(message)]
            message = joined
        merged.append(message)
    return merged


def _segments(message: Message) -> list[Any]:
    return message.get("segments") or [[message["content"], 1.0]]


def _shortened(message: Message, length: int) -> Message:
    """The turn with only the first characters of its text."""
    shortened = message | {"content": message["content"][:length]}
    if "segments" in message:
        starts = accumulate((len(text) for text, _ in message["segments"]), initial=0)
        placed = zip(message["segments"], starts, strict=False)
        shortened["segments"] = [[text[: max(0, length - start)], weight] for (text, weight), start in placed]
    return shortened


def _renumbered(messages: list[Message]) -> list[Message]:
    """Give each call an id of nine letters and digits, and each result the id of its call."""
    waiting: list[tuple[str | None, str]] = []
    renumbered: list[Message] = []
    count = 0
    for message in messages:
        if "tool_calls" in message:
            calls = message["tool_calls"]
            waiting = [(call.get("id"), f"call{count + n:05}") for n, call in enumerate(calls, 1)]
            count += len(calls)
            message = message | {"tool_calls": [c | {"id": new} for c, (_, new) in zip(calls, waiting, strict=True)]}
        elif message["role"] == "tool" and waiting:
            answered = next((ids for ids in waiting if ids[0] == message.get("tool_call_id")), waiting[0])
            waiting.remove(answered)
            message = message | {"tool_call_id": answered[1]}
        renumbered.append(message)
    return renumbered
