"""Feedback: single replies, each labelled as desirable or undesirable. A pair is two of them."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from instep.data.schema.accounting import KeyAccount
from instep.data.schema.columns import ColumnMap
from instep.data.schema.formats import Example, ExampleReader
from instep.data.schema.labels import LOW_LABEL_NOTES, Label
from instep.data.schema.messages import Conversation, Message
from instep.data.schema.records import BadRowError, UnreadableFileError, UnusableRowError, quoted
from instep.data.schema.turns import TurnReader

MAX_LABELLED_TURNS = 256
"""In one conversation. Each becomes a row that repeats the turns before it."""


class FeedbackReader(ExampleReader):
    """Reads rows whose labels are to be learnt from, where other training leaves the bad ones out."""

    def __init__(self, columns: ColumnMap, system_prompt: str | None = None) -> None:
        super().__init__(columns, system_prompt)
        self._turns = TurnReader(columns.turn_names, columns.labels, keeps_labels=True)

    def _obey_labels(self, example: Example, labels: list[Label], account: KeyAccount) -> None:
        if example.rejected is not None:
            super()._obey_labels(example, labels, account)
            return
        example.desirable, others = self._columns.labels.feedback(labels)
        if example.desirable is False:
            account.notes |= self._columns.labels.notes_on_feedback(labels)
        for key in others:
            account.name(key, "")

    def _approves(self, example: Example, labels: list[Label], account: KeyAccount) -> bool:
        if example.rejected is not None:
            return super()._approves(example, labels, account)
        with suppress(UnreadableFileError):
            return self._columns.labels.feedback(labels)[0] is True
        return False


def third_label(notes: Mapping[str, list[Any]]) -> tuple[Any, str] | None:
    """Where a source with these notes first has both 0 and -1 as labels, and its refusal. No single row shows that."""
    if not notes.keys() >= set(LOW_LABEL_NOTES.values()):
        return None
    return max(notes[note][1] for note in LOW_LABEL_NOTES.values()), (
        "the labels now have both 0 and -1, so one of them may mean that nobody voted. Name the values of each kind, "
        "as in --columns label=COLUMN good=1 bad=-1. Others are then skipped."
    )


def labelled_replies(example: Example) -> list[Example]:
    """One example for each reply that the row passes a verdict on. In each, only that reply has a weight."""
    if example.rejected is None:
        replies = list(_labelled(example))
    elif example.main == example.rejected:
        raise UnusableRowError("whose two sides are identical")
    else:
        sides = {True: example.main, False: example.rejected}
        single = (replace(example, main=side, rejected=None, desirable=label) for label, side in sides.items())
        replies = [reply for one in single for reply in _labelled(one)]
    if replies:
        return replies
    if example.schema.labels or example.has_turn_labels:
        raise UnusableRowError("whose label is empty, or neither good nor bad")
    unread = f" It also has {example.schema.unread}." if example.schema.unread else ""
    raise BadRowError(
        "has no label that says whether its reply is a good one",
        f'Give it a "label" of true or false, or name yours, as in --columns label=score good=4..5 bad=1..2.{unread}',
    )


def _labelled(example: Example) -> Iterator[Example]:
    if isinstance(example.main, str):
        yield from [example] if example.desirable is not None else []
        return
    messages = example.main.messages
    labels = {index: message["desirable"] for index, message in enumerate(messages) if "desirable" in message}
    if example.desirable is not None:
        last = max((index for index, message in enumerate(messages) if message["role"] == "assistant"), default=None)
        if last is None:
            raise UnusableRowError("with a label, but no reply")
        if labels.setdefault(last, example.desirable) != example.desirable:
            raise UnusableRowError("whose label contradicts that of its last reply")
    if len(labels) > MAX_LABELLED_TURNS:
        raise BadRowError(
            f"has {len(labels):,} labelled replies, and a conversation may have {MAX_LABELLED_TURNS}",
            "Split it, or pass --skip-bad-rows.",
        )
    start = 0
    for index, message in enumerate(messages):
        if message["role"] == "user":
            start = index
        if index in labels:
            yield replace(example, main=_ending_in_reply(example.main, start, index + 1), desirable=labels[index])
            start = index + 1


def _ending_in_reply(conversation: Conversation, start: int, end: int) -> Conversation:
    """The turns before `end`. The reply is what the assistant says from `start` on, with any calls of tools."""

    def weighted(index: int, message: Message) -> Message:
        if message["role"] != "assistant":
            return message
        weight = message.get("weight", 1.0) if index >= start else 0.0
        if weight not in (0, 1):
            raise BadRowError(
                f"a labelled reply has the weight {quoted(weight)}, but feedback counts a reply whole",
                "Remove the weight, pass --skip-bad-rows, or leave all masks unread with --columns mask=.",
            )
        return {key: value for key, value in message.items() if key != "desirable"} | {"weight": weight}

    return replace(conversation, messages=[weighted(*each) for each in enumerate(conversation.messages[:end])])
