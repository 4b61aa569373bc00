"""Rendering of an example into the texts that one kind of training needs of it."""

import hashlib
from dataclasses import dataclass, replace
from typing import Literal

from instep.data.chat.adapt import Notes
from instep.data.chat.alignment import UnalignedError
from instep.data.chat.loss_mask import LossMasker, RenderedText, is_empty
from instep.data.chat.matching import shared_length
from instep.data.prompts import conversation_before_reply, prompt_of
from instep.data.schema.formats import Example
from instep.data.schema.messages import Message
from instep.data.schema.raw_row import as_json
from instep.data.schema.records import BadRowError, UnusableRowError, quoted
from instep.data.schema.token_ids import TokenRow

RowFormat = Literal["sft", "pairs", "feedback", "prompts"]


@dataclass(slots=True)
class RenderedRow:
    """One row's texts, ready to be tokenised, with its hashes and what was changed in it."""

    renderings: list[RenderedText]
    notes: Notes
    prompt_hash: int
    """Equal for rows that open with the same user turn, or that have none and the same columns."""
    content_hash: int
    prompt: bytes
    """The packed `Prompt` of a row that was read for it."""


def natural_kind(example: Example) -> RowFormat:
    """The kind of training that an example is made for."""
    if example.rejected is not None:
        return "pairs"
    return "sft" if example.schema.paths.keys() & {"messages", "completion", "text", "input_ids"} else "prompts"


def render_row(example: Example, kind: RowFormat, train_on: str, masker: LossMasker) -> RenderedRow:
    if example.tokens:
        return _token_row(example.tokens, kind, train_on)
    notes: Notes = set()
    main = example.main
    if kind == "pairs":
        renderings = _pair(example, masker, notes)
    elif kind == "feedback":
        renderings = [_labelled_reply(example, masker, notes)]
    elif kind == "prompts":
        renderings = [masker.prompt(conversation_before_reply(example), notes)]
    elif natural_kind(example) == "prompts":
        raise BadRowError(
            f"has a prompt, {quoted(example.schema.name('prompt'))}, but no reply to train on",
            "Name the reply with --columns completion=COLUMN, fix the row, or pass --skip-bad-rows.",
        )
    else:
        if example.rejected is not None:
            notes.add("Trained only the chosen side of {rows} of preference data")
        renderings = [masker.text(main, notes)] if isinstance(main, str) else masker.conversation(main, train_on, notes)

    prompt = b"" if example.columns is None else prompt_of(example).pack()
    try:
        opening = _hash(main.strip()) if isinstance(main, str) else prompt_hash(main.messages)
        if example.may_lack_prompt and opening == _hash(""):
            opening = _hash(as_json(example.columns))
        return RenderedRow(renderings, notes, opening, _hash(*(one.text for one in renderings)), prompt)
    except UnicodeEncodeError:
        raise BadRowError(
            "holds bytes that don't decode, or half of a surrogate pair",
            "If the file is not UTF-8, name its --encoding. Otherwise fix the row, or pass --skip-bad-rows.",
        ) from None


def _token_row(tokens: TokenRow, kind: RowFormat, train_on: str) -> RenderedRow:
    """A row of token ids, which has no text. Its prompt is what precedes its first target, or else all of it."""
    if kind != "sft":
        raise BadRowError("is token ids, which only supervised training takes", "Give the rows as text or as turns.")
    first_target = int(tokens.trained.argmax()) if len(tokens.ids) else 0
    ids = tokens.ids.astype("<i8")
    opening = _hash((ids[:first_target] if first_target > 1 else ids).tobytes().hex())
    notes = set() if train_on == "assistant" else {"Went by the labels, not --train-on, in {rows} of token ids"}
    return RenderedRow([], notes, opening, _hash(ids.tobytes().hex(), tokens.trained.tobytes().hex()), b"")


def prompt_hash(messages: list[Message]) -> int:
    """A hash that is equal for conversations that open with the same user turn."""
    opening = next((message["content"] for message in messages if message["role"] == "user"), "")
    return _hash(opening.encode(errors="replace").decode().strip())


def _hash(text: str, *more: str) -> int:
    digest = hashlib.sha256(text.encode())
    for other in more:
        digest.update(b"\0" + other.encode())
    return int.from_bytes(digest.digest()[:8], signed=True)


def _pair(example: Example, masker: LossMasker, notes: Notes) -> list[RenderedText]:
    """One text for each side, trained from the turn at which the sides part."""
    chosen, rejected = example.main, example.require_pair()
    if chosen == rejected:
        raise UnusableRowError("whose two sides are identical")
    if isinstance(chosen, str) or isinstance(rejected, str):
        texts = [str(chosen), str(rejected)]
        return [masker.text(text, notes, trained_from=shared_length(*texts)) for text in texts]

    shared = shared_length(chosen.messages, rejected.messages)
    first_to_differ = chosen.messages[shared : shared + 1] + rejected.messages[shared : shared + 1]
    if any(message["role"] != "assistant" for message in first_to_differ):
        raise UnusableRowError("whose two sides answer different prompts")
    renderings = []
    for side in (chosen, rejected):
        if shared == len(side.messages):
            raise UnusableRowError("in which one side has no reply of its own")
        messages = [_weighted(message, float(index >= shared)) for index, message in enumerate(side.messages)]
        try:
            is_silent = side is rejected and len(messages) == shared + 1 and is_empty(messages[-1])
            conversation = replace(side, messages=messages)
            *earlier, last = masker.conversation(conversation, "assistant", notes, train_empty=is_silent)
        except UnalignedError as error:
            if _alternates(messages):
                raise
            raise UnusableRowError("whose turns don't alternate as the chat template needs") from error
        if earlier:
            raise UnusableRowError("with several replies on one side, which the chat template can't show at once")
        if is_silent:
            notes.add("Used an empty rejected reply, of which only the end token counts, in {rows}")
        renderings.append(last)
    return renderings


def _labelled_reply(example: Example, masker: LossMasker, notes: Notes) -> RenderedText:
    """The text of one of `labelled_replies`."""
    if isinstance(example.main, str):
        return masker.text(example.main, notes)
    is_silent = not example.desirable and is_empty(example.main.messages[-1])
    *earlier, last = masker.conversation(example.main, "assistant", notes, train_empty=is_silent)
    if earlier:
        raise UnusableRowError("whose reply has several turns, which the chat template can't show at once")
    if is_silent:
        notes.add("Used an empty undesirable reply, of which only the end token counts, in {rows}")
    return last


def _weighted(message: Message, weight: float) -> Message:
    return message | {"weight": weight} if message["role"] == "assistant" else message


def _alternates(messages: list[Message]) -> bool:
    roles = [message["role"] for message in messages if message["role"] != "system"]
    return all((role == "assistant") == bool(index % 2) for index, role in enumerate(roles))
