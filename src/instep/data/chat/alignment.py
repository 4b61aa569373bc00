"""What a model writes after its prompt at inference, which is not always what its template writes for that turn."""

import re
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from instep.data.chat.adapt import REASONING, Notes
from instep.data.chat.matching import BREAK, MARKER, shared_length
from instep.data.chat.reasoning import ReasoningMarks
from instep.data.chat.template import TemplateRefusalError
from instep.data.chat.tokenizer import ChatTokenizer
from instep.data.schema.messages import Conversation, Message
from instep.data.schema.records import BadRowError, UnreadableFileError, UnusableRowError, quoted

_WORD = re.compile(r"\w+")
_NEEDED = ("a tool call", "a tool result", "a turn by the assistant", "a turn by the user")
_CLOSED = "Closed the reasoning that the prompt opens in {rows} with none, which teaches the model to answer at once"


class UnalignedError(BadRowError):
    """A well-formed row that the template can't render so that its turns can be told apart."""


class _Attempt(NamedTuple):
    reply: str | None
    """None if the turn can't follow its prompt."""
    lacks_reasoning: bool = False
    closes_reasoning: bool = False


class ReplyWriter:
    """Writes the last turn of a conversation as it follows its prompt."""

    def __init__(self, tokenizer: ChatTokenizer) -> None:
        self._template = tokenizer.template
        self._preprocessor = tokenizer.preprocessor
        self._traits = tokenizer.traits
        self._ends = {end for end in (self._traits.reply_end, self._traits.call_end) if end}

    def write(
        self, conversation: Conversation, prompt: str, number: int, notes: Notes, *, joins_results: bool = False
    ) -> tuple[str, str]:
        """The reply up to its end token, and what the template writes after that. Errors call it turn `number`."""
        message = conversation.messages[-1]
        for kind in sorted(self._preprocessor.dropped(conversation) - {REASONING}):
            if kind in _NEEDED:
                raise UnusableRowError(f"because the chat template drops {kind} (try --chat-template plain)")
            notes.add(f"The chat template leaves out {kind} in {{rows}}")
        attempt = self._attempt(conversation, prompt)
        if not self._ends:
            raise UnreadableFileError(
                f"the chat template ends a reply with {quoted(self._traits.after_reply)} and no special token, so the "
                "model could not learn to stop. Pass --eos-token with the marker that it writes there, or a "
                "--chat-template that writes {{ eos_token }} after each reply."
            )
        reply = attempt.reply
        if reply is None or attempt.lacks_reasoning:
            name, setting = self._switch(conversation) or (None, None)
            is_chosen = name in conversation.template_args or name in self._template.variables
            if reply is None or (name and not is_chosen):
                raise self._unaligned(conversation, prompt, number, setting, reply is not None)
            notes.add(f"The chat template leaves out {REASONING} in {{rows}}")
        if attempt.closes_reasoning:
            notes.add(_CLOSED)

        if self._traits.next_turn_ends_reply:
            reply += (self._traits.call_end if "tool_calls" in message else self._traits.reply_end) or ""
        start, token = max((reply.rfind(token), token) for token in self._ends)
        if start < 0:
            advice = "Pass a --chat-template that writes one, such as plain, or --skip-bad-rows."
            raise UnalignedError(f"the chat template writes no end token after turn {number}", advice)
        content = message["content"]
        if content.strip() not in reply and not set(_WORD.findall(content)) <= set(_WORD.findall(prompt[-40:] + reply)):
            notes.add("The chat template drops or changes part of a trained reply in {rows}")
        if joins_results and self._traits.results_opening:
            return reply[:start] + self._traits.results_opening, ""
        return reply[: start + len(token)], reply[start + len(token) :]

    def _attempt(self, conversation: Conversation, prompt: str) -> _Attempt:
        message, marks = conversation.messages[-1], self._traits.reasoning_marks
        opening, written = self._prompted_and_written(conversation, prompt)
        reply = written[len(opening) :] if written.startswith(opening) else None
        is_lost = "reasoning_content" in message and REASONING in self._preprocessor.dropped(conversation)
        if marks is None:
            return _Attempt(reply, is_lost)
        is_lost |= marks.closing in message["content"] and marks.closing not in written[len(opening) :]
        if reply is not None and not is_lost:
            return _Attempt(reply)

        # The reasoning is left to the model: take the answer from the template, and write what leads up to it.
        block, answer = _split(message, marks)
        if block:
            answered = replace(conversation, messages=[*conversation.messages[:-1], answer])
            opening, written = self._prompted_and_written(answered, prompt)
        prefill = marks.prefill(opening)
        header = opening.removesuffix(prefill)
        if not written.startswith(header):
            return _Attempt(reply, is_lost)
        rest = marks.without_empty_block(written[len(header) :])
        if marks.closing in prefill:
            if not marks.inside(block):
                return _Attempt(rest if reply is None else reply)
            return _Attempt((reply or rest) if is_lost else None, lacks_reasoning=True)
        if not block:
            return _Attempt(marks.closing + rest, closes_reasoning=True) if prefill else _Attempt(None)
        if "reasoning_content" in message and rest != written[len(header) :]:
            block = marks.inside(block) + marks.closing  # The template has shown how it spaces the answer.
        block = block.removeprefix(marks.opening)
        if not prefill:
            return _Attempt(marks.opening + block + rest)
        return _Attempt((block if prefill == marks.opening else block.lstrip()) + rest)

    def _prompted_and_written(self, conversation: Conversation, prompt: str) -> tuple[str, str]:
        """The prompt and the finished conversation, from a point up to which they agree."""
        render = self._template.render
        finished = render(conversation.messages, conversation)
        if finished.startswith(prompt):
            return prompt, finished
        # Some templates write the earlier turns otherwise once a reply follows, so only what comes after them counts.
        *earlier, last, message = conversation.messages
        marked = [*earlier, last | {key: last["content"] + MARKER for key in ("content", "result") if key in last}]
        opening, written = render(marked, conversation, prompt=True), render([*marked, message], conversation)
        if MARKER not in opening or MARKER not in written:
            return prompt, finished
        return opening.rpartition(MARKER)[2], written.rpartition(MARKER)[2]

    def _switch(self, conversation: Conversation) -> tuple[str, str] | None:
        """The template argument under which the whole turn would follow its prompt: its name, and its setting."""
        for name in self._template.reasoning_switches:
            for value in (True, False):
                switched = replace(conversation, template_args=conversation.template_args | {name: value})
                with suppress(TemplateRefusalError):
                    prompt = self._template.render(switched.messages[:-1], switched, prompt=True)
                    attempt = self._attempt(switched, prompt)
                    if attempt.reply is not None and not attempt.lacks_reasoning:
                        return name, f"{name}={str(value).lower()}"
        return None

    def _unaligned(
        self, conversation: Conversation, prompt: str, number: int, setting: str | None, can_leave_out: bool
    ) -> UnalignedError:
        if setting and can_leave_out:
            return UnalignedError(
                f"turn {number} has reasoning, for which the chat template's prompt leaves no room",
                f"Pass --template-args {setting} to train it, or the opposite to leave it out.",
            )
        opening, written = self._prompted_and_written(conversation, prompt)
        same = max(0, shared_length(opening, written) - 20)
        remedy = f"--template-args {setting}" if setting else "--template-args or a --chat-template"
        return UnalignedError(
            f"turn {number} can't be aligned: at inference the chat template prompts for it with "
            f"{quoted(opening[same:], 60)}, but it writes the turn as {quoted(written[same:].replace(BREAK, ''), 60)}",
            f"Pass {remedy} so that the two agree, or --skip-bad-rows.",
        )


def _split(message: Message, marks: ReasoningMarks) -> tuple[str, Message]:
    """A turn's reasoning as the model writes it, and the turn without it."""
    answer = {key: value for key, value in message.items() if key not in ("reasoning_content", "thinking")}
    if "reasoning_content" in message:
        return marks.layout.format(message["reasoning_content"].strip()), answer
    block, answer["content"] = marks.split(message["content"])
    return block, answer
