"""Loss masks: which characters of a conversation are trained. Found by rendering, never by searching for the reply."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from instep.data.chat.adapt import BREAK, Notes, alternating
from instep.data.chat.template import TemplateRefusalError
from instep.data.chat.tokenizer import ChatTokenizer
from instep.data.schema.messages import Conversation, Message
from instep.data.schema.records import BadRowError, UnreadableFileError, UnusableRowError, quoted

_MARKER = "\ufdd1"
_WORD = re.compile(r"\w+")
_TURNS_BETWEEN_LENGTH_CHECKS = 16
_NEEDED = ("a tool call", "a tool result", "a turn by the assistant", "a turn by the user")
_JOINED = "Joined neighbouring turns by one speaker in {rows}: the chat template needs turns to alternate"

MaskSpan = tuple[int, int, float]
"""One stretch of a loss mask: its start, end and weight."""


@dataclass(slots=True)
class RenderedText:
    """The text of one sequence, with its loss mask."""

    text: str
    loss_mask: list[MaskSpan]
    """The trained stretches of the text, in characters."""
    tail: str = ""
    """What the template writes after the last end token. It is not trained, and later turns may replace it."""


class UnalignedError(BadRowError):
    """A well-formed row that the template can't render so that its turns can be told apart."""


class LossMasker:
    """Renders texts, prompts and conversations with a chat template, and finds their loss masks."""

    def __init__(self, tokenizer: ChatTokenizer) -> None:
        self._tokenizer = tokenizer
        self._render = tokenizer.template.render
        self._traits = tokenizer.traits
        self._ends = {end for end in (self._traits.reply_end, self._traits.call_end) if end}

    def text(self, text: str, notes: Notes, trained_from: int = 0) -> RenderedText:
        """Plain text, between one start token (if the model has one) and one end token."""
        start, end = self._tokenizer.start_text, self._tokenizer.tokenizer.eos_token
        if not end:
            raise UnreadableFileError("the tokenizer has no token to end a text with. Name one with --eos-token.")
        body = text.removeprefix(start)
        if not body.replace(end, "").strip():
            raise UnusableRowError("with no text")
        if found := self._tokenizer.preprocessor.special_in(text):
            notes.add(f"Read {found} as the special token in {{rows}} of plain text")
        whole = start + (body.rstrip() if body.rstrip().endswith(end) else body + end)
        return RenderedText(whole, [(len(start) + max(0, trained_from - len(text) + len(body)), len(whole), 1.0)])

    def prompt(self, conversation: Conversation, notes: Notes) -> RenderedText:
        """The text after which the assistant would reply."""
        adapted = self._tokenizer.preprocessor.adapt(conversation, notes)
        try:
            return RenderedText(self._render(adapted.messages, adapted, prompt=True), [])
        except TemplateRefusalError as error:
            refusal = quoted(error, 200)
        with suppress(TemplateRefusalError):
            rendered = RenderedText(self._render(alternating(adapted).messages, adapted, prompt=True), [])
            notes.add(_JOINED)
            return rendered
        roles = [message["role"] for message in adapted.messages if message["role"] != "system"]
        if roles[:1] == ["assistant"]:
            raise UnusableRowError("in which the assistant speaks first, which the chat template refuses")
        raise UnalignedError(f"the chat template refuses the prompt: {refusal}")

    def conversation(
        self, conversation: Conversation, train_on: str, notes: Notes, *, train_empty: bool = False
    ) -> list[RenderedText]:
        """A conversation as one text, or as several where the template rewrites earlier turns."""
        adapted = self._tokenizer.preprocessor.adapt(conversation, notes)
        try:
            return self._turns(adapted, train_on, notes, train_empty)
        except UnalignedError as error:
            repaired = alternating(adapted)
            if repaired == adapted:
                raise
            notes.add(_JOINED)
            try:
                return self._turns(repaired, train_on, notes, train_empty)
            except UnalignedError:
                raise error from None

    def _turns(self, conversation: Conversation, train_on: str, notes: Notes, train_empty: bool) -> list[RenderedText]:
        turns = _trained_turns(conversation.messages, train_on, notes, train_empty)
        renderings: list[RenderedText] = []
        for count, turn in enumerate(turns[-1:] if train_on == "everything" else turns, 1):
            try:
                rendered = self._turn(conversation, turn, notes)
                if train_on == "everything":
                    return [self._everything(conversation, turn, rendered)]
            except TemplateRefusalError as error:
                raise UnalignedError(f"the chat template refuses turn {turn + 1}: {quoted(error, 200)}") from None
            # An earlier turn shares this sequence if this one holds it, and its prompt, unchanged.
            while renderings and rendered.text.startswith(renderings[-1].text):
                rendered.loss_mask[:0] = renderings.pop().loss_mask
            renderings.append(rendered)
            # Each turn renders all before it, so stop once the turns to come can only be cut off.
            if count % _TURNS_BETWEEN_LENGTH_CHECKS == 0 and self._tokenizer.overflows(rendered.text):
                break
        if len(renderings) > 1:
            notes.add("Split {rows} into several sequences: the chat template rewrites earlier turns")
        return renderings

    def _turn(self, conversation: Conversation, turn: int, notes: Notes) -> RenderedText:
        """The prompt that this turn gets at inference, then the turn up to the token that ends it."""
        before, message = conversation.messages[:turn], conversation.messages[turn]
        for kind in sorted(self._tokenizer.preprocessor.dropped(conversation, turn)):
            if kind in _NEEDED:
                raise UnusableRowError(f"because the chat template drops {kind} (try --chat-template plain)")
            notes.add(f"The chat template leaves out {kind} in {{rows}}")
        prompt = self._render(before, conversation, prompt=True)
        finished = self._render([*before, message], conversation)
        if not self._ends:
            raise UnreadableFileError(
                f"the chat template ends a reply with {quoted(self._traits.after_reply)} and no special token, so the "
                "model could not learn to stop. Pass --eos-token with the marker that it writes there, or a "
                "--chat-template that writes {{ eos_token }} after each reply."
            )
        reply = finished[len(prompt) :] if finished.startswith(prompt) else self._reply_alone(conversation, turn)

        if self._traits.next_turn_ends_reply:
            reply += (self._traits.call_end if "tool_calls" in message else self._traits.reply_end) or ""
        end = max(reply.rfind(token) + len(token) if token in reply else 0 for token in self._ends)
        if not end:
            raise UnalignedError(f"the chat template writes no end token after turn {turn + 1}")
        content = message["content"]
        if content.strip() not in reply and not set(_WORD.findall(content)) <= set(_WORD.findall(prompt[-40:] + reply)):
            notes.add("The chat template drops or changes part of a trained reply in {rows}")
        span = (len(prompt), len(prompt) + end, message.get("weight", 1.0))
        return RenderedText(prompt + reply[:end], [span], tail=reply[end:])

    def _reply_alone(self, conversation: Conversation, turn: int) -> str:
        """The rendered reply, for templates that render a prompt otherwise once it has one."""
        *earlier, last, message = conversation.messages[: turn + 1]
        marked = [*earlier, last | {"content": last["content"] + _MARKER}]
        _, found, opening = self._render(marked, conversation, prompt=True).rpartition(_MARKER)
        _, still_found, written = self._render([*marked, message], conversation).rpartition(_MARKER)
        if found and still_found and written.startswith(opening):
            return written[len(opening) :]
        same = shared_length(opening, written)
        # Some open the reasoning in the prompt and drop it from every finished turn, although the model writes it.
        content = message["content"].strip()
        begun = opening[opening.rfind("<", 0, same + 1) :]
        if begun.strip() == "<think>" and content.startswith("<think>") and "tool_calls" not in message:
            rest = content.removeprefix("<think>")
            return (rest if begun == "<think>" else rest.lstrip()) + self._traits.after_reply
        raise UnalignedError(
            f"turn {turn + 1} can't be aligned: at inference the chat template prompts for it with "
            f"{quoted(opening[max(0, same - 20) :], 60)}, but it writes the turn as "
            f"{quoted(written[max(0, same - 20) :].replace(BREAK, ''), 60)}",
            "Pass --template-args or a --chat-template under which the two agree, or --skip-bad-rows.",
        )

    def _everything(self, conversation: Conversation, turn: int, rendered: RenderedText) -> RenderedText:
        """Also train all that leads to the last reply, but for tool results and replies with a weight of their own."""
        messages = conversation.messages[:turn]
        prompt = rendered.text[: rendered.loss_mask[0][0]]
        spans = []
        position = 0
        for index, message in enumerate(messages):
            weight = message.get("weight", 1.0) if message["role"] == "assistant" else float(message["role"] != "tool")
            if weight != 1:
                blank = {key: value for key, value in message.items() if key != "tool_calls"} | {"content": _MARKER}
                other = self._render([*messages[:index], blank, *messages[index + 1 :]], conversation, prompt=True)
                start = max(position, shared_length(prompt, other))
                end = max(start, len(prompt) - shared_length(prompt[::-1], other[::-1]))
                spans += [(position, start, 1.0), (start, end, weight)]
                position = end
        return RenderedText(rendered.text, [*spans, (position, len(prompt), 1.0), *rendered.loss_mask], rendered.tail)


def is_empty(reply: Message) -> bool:
    return not (reply["content"].strip() or reply.keys() & {"tool_calls", "thinking", "reasoning_content"})


def _trained_turns(messages: list[Message], train_on: str, notes: Notes, train_empty: bool) -> list[int]:
    replies = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    if not replies:
        raise UnusableRowError("with no assistant turn")
    if replies[-1] < len(messages) - 1:
        notes.add("Left out the turns after the last reply in {rows}")
    turns, faults = [], []
    for index in replies[-1:] if train_on == "last" else replies:
        message = messages[index]
        if message.get("weight") == 0:
            continue
        if is_empty(message) and not train_empty:
            faults.append("an empty reply")
        elif index == replies[0] and not _has_prompt(messages[:index]):
            faults.append("a reply to an empty prompt")
        else:
            turns.append(index)
    if not turns:
        raise UnusableRowError(f"with {faults[0]}" if faults else "whose replies have a weight of 0")
    notes.update(f"Did not train {fault} in {{rows}}" for fault in faults)
    return turns


def _has_prompt(messages: list[Message]) -> bool:
    """A system turn is a prompt by itself, but does not make up for an empty user turn."""
    asked = [message for message in messages if message["role"] != "system"] or messages
    return any(message["content"].strip() for message in asked)


def shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    """How many items the two have in common at their start."""
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (one, other) in pairs if one != other), min(len(first), len(second)))
