"""Loss masks: which characters of a conversation are trained. Found by rendering, never by searching for the reply."""

from contextlib import suppress
from dataclasses import dataclass, replace

from instep.data.chat.adapt import Notes, alternating
from instep.data.chat.alignment import ReplyWriter, UnalignedError
from instep.data.chat.matching import MARKER, shared_length
from instep.data.chat.segments import MaskSpan, segment_spans, with_marked_end
from instep.data.chat.template import TemplateRefusalError
from instep.data.chat.tokenizer import ChatTokenizer
from instep.data.chat.windows import ALWAYS_WHOLE, DistantEffectError, Prompted, Windows, is_checked
from instep.data.schema.messages import Conversation, Message
from instep.data.schema.records import BadRowError, UnreadableFileError, UnusableRowError, quoted

MAX_TURNS = 10_000
MAX_TURNS_WITHOUT_WINDOWS = 1_000
"""For the rare row that must be rendered whole for each of its turns."""
MAX_SPLIT_CHARACTERS = 150_000_000
"""In all the sequences of one row. Each repeats the turns before its reply."""

_CHARACTERS_OF_CONTEXT = 16
_OTHER_TEMPLATE = "Fix the row, or pass --chat-template plain or --skip-bad-rows."
_JOINED = "Joined neighbouring turns by one speaker in {rows}: the chat template needs turns to alternate"


@dataclass(slots=True)
class RenderedText:
    """The text of one sequence, with its loss mask."""

    text: str
    loss_mask: list[MaskSpan]
    """The trained stretches of the text, in characters."""
    tail: str = ""
    """What the template writes after the last end token. It is not trained, and later turns may replace it."""


class LossMasker:
    """Renders texts, prompts and conversations with a chat template, and finds their loss masks."""

    def __init__(self, tokenizer: ChatTokenizer) -> None:
        self._tokenizer = tokenizer
        self._render = tokenizer.template.render
        self._replies = ReplyWriter(tokenizer)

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
        raise UnalignedError(f"the chat template refuses the prompt: {refusal}", _OTHER_TEMPLATE)

    def conversation(
        self, conversation: Conversation, train_on: str, notes: Notes, *, train_empty: bool = False
    ) -> list[RenderedText]:
        """A conversation as one text, or as several where the template rewrites earlier turns."""
        if len(conversation.messages) > MAX_TURNS:
            raise BadRowError(
                f"the conversation has {len(conversation.messages):,} turns, and at most {MAX_TURNS:,} can be trained",
                "Split it, or pass --skip-bad-rows.",
            )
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
        if train_on == "everything":
            if any(message.get("weight") == 0 for message in conversation.messages):
                notes.add("Did not train the turns with a weight of 0 in {rows}, although --train-on is everything")
            [rendered] = self._sequences(conversation, turns[-1:], notes, whole=True)
            try:
                return [self._everything(replace(conversation, messages=conversation.messages[: turns[-1]]), rendered)]
            except TemplateRefusalError as error:
                raise UnalignedError(
                    f"with --train-on everything, the chat template refuses the prompt: {quoted(error, 200)}",
                    "Pass --train-on assistant, --chat-template plain or --skip-bad-rows.",
                ) from None
        try:
            found: Notes = set()
            renderings = self._sequences(conversation, turns, found, whole=False)
            notes |= found
        except DistantEffectError:
            _check_whole_renderings(conversation)
            renderings = self._sequences(conversation, turns, notes, whole=True)
        if len(renderings) > 1:
            notes.add("Split {rows} into several sequences: the chat template rewrites earlier turns")
        return renderings

    def _sequences(self, conversation: Conversation, turns: list[int], notes: Notes, whole: bool) -> list[RenderedText]:
        prompts = Windows(self._tokenizer.template, conversation).prompts(turns, whole=whole)
        renderings: list[RenderedText] = []
        size = 0
        for count, turn in enumerate(turns, 1):
            try:
                prompt = next(prompts)
                rendered = self._turn(conversation, turn, prompt, notes)
            except TemplateRefusalError as error:
                refusal = f"the chat template refuses turn {turn + 1}: {quoted(error, 200)}"
                raise UnalignedError(refusal, _OTHER_TEMPLATE) from None
            # An earlier turn shares this sequence if this one holds it, and its prompt, unchanged.
            while renderings and rendered.text.startswith(renderings[-1].text):
                earlier = renderings.pop()
                size -= len(earlier.text)
                earlier.loss_mask += rendered.loss_mask
                rendered.loss_mask = earlier.loss_mask
            renderings.append(rendered)
            size += len(rendered.text)
            if size > MAX_SPLIT_CHARACTERS:
                raise BadRowError(
                    "the chat template rewrites earlier turns, so each reply needs a sequence of its own, and this "
                    f"row's come to more than the limit of {MAX_SPLIT_CHARACTERS:,} characters",
                    "Split the row, or pass --train-on last, a lower --max-length or --skip-bad-rows.",
                )
            if is_checked(count) and self._tokenizer.overflows(prompt.text):
                break  # The turns to come can only be cut off.
        return renderings

    def _turn(self, conversation: Conversation, turn: int, prompt: Prompted, notes: Notes) -> RenderedText:
        """The prompt that this turn gets at inference, then the turn up to the token that ends it."""
        message = conversation.messages[turn]
        joins_results = self._tokenizer.template.result_form.joins_call(conversation.messages, turn)

        def written(last: Message, notes: Notes) -> tuple[str, str]:
            nearby = Conversation([*prompt.window, last], conversation.tools, conversation.template_args)
            return self._replies.write(nearby, prompt.window_text, turn + 1, notes, joins_results=joins_results)

        reply, tail = written(message, notes)
        text, start = prompt.text + reply, len(prompt.text)
        if "segments" not in message:
            return RenderedText(text, [(start, len(text), message.get("weight", 1.0))], tail)
        marked = prompt.text + written(with_marked_end(message), set())[0]
        return RenderedText(text, segment_spans(message, text, marked, start, len(text), self._tokenizer), tail)

    def _everything(self, before: Conversation, rendered: RenderedText) -> RenderedText:
        """Also train all that leads to the last reply, but for tool results, masked turns and weighted replies."""
        messages, windows = before.messages, Windows(self._tokenizer.template, before)
        prompt = rendered.text[: rendered.loss_mask[0][0]]
        spans: list[MaskSpan] = []
        position = 0
        for index, message in enumerate(messages):
            weight = message.get("weight", 1.0)
            if message["role"] != "assistant":
                weight = float(weight != 0 and message["role"] != "tool")
            if weight == 1 and "segments" not in message:
                continue
            place = None
            if message["role"] == "tool" and len(messages) > 2 * ALWAYS_WHOLE:
                place = self._result_in(prompt, position, replace(before, messages=windows.window(index, index + 1)))
            if place is None:
                _check_whole_renderings(before)
                place = self._place_of(index, before, prompt)
            start = max(position, place[0])
            end = max(start, place[1])
            spans.append((position, start, 1.0))
            if "segments" in message:
                marked = self._prompt_with(with_marked_end(message), index, before)
                spans += segment_spans(message, prompt, marked, start, end, self._tokenizer)
            else:
                spans.append((start, end, weight))
            position = end
        return RenderedText(rendered.text, [*spans, (position, len(prompt), 1.0), *rendered.loss_mask], rendered.tail)

    def _place_of(self, index: int, before: Conversation, prompt: str) -> tuple[int, int]:
        """The stretch of a prompt that changes with what one turn says."""
        message = before.messages[index]
        blank = {key: value for key, value in message.items() if key != "tool_calls"}
        other = self._prompt_with(blank | dict.fromkeys(blank.keys() & {"content", "result"}, MARKER), index, before)
        return shared_length(prompt, other), len(prompt) - shared_length(prompt[::-1], other[::-1])

    def _result_in(self, prompt: str, position: int, window: Conversation) -> tuple[int, int] | None:
        """Where the tool result that ends a window comes next in the whole prompt, behind the same markup."""
        text = self._render(window.messages, window, prompt=True)
        start, end = self._place_of(len(window.messages) - 1, window, text)
        lead = min(start, _CHARACTERS_OF_CONTEXT)
        found = prompt.find(text[start - lead : end], max(0, position - lead + 1))
        return None if found < 0 else (found + lead, found + lead + end - start)

    def _prompt_with(self, message: Message, index: int, before: Conversation) -> str:
        return self._render([*before.messages[:index], message, *before.messages[index + 1 :]], before, prompt=True)


def _check_whole_renderings(conversation: Conversation) -> None:
    if len(conversation.messages) > MAX_TURNS_WITHOUT_WINDOWS:
        raise BadRowError(
            "where a turn stands in this conversation's text depends on turns far from it, and in that case the limit "
            f"is {MAX_TURNS_WITHOUT_WINDOWS:,} turns",
            "Split the row, or pass --train-on last or --skip-bad-rows.",
        )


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
