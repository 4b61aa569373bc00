"""Loss masks as data gives them: weights on rows, turns and parts, and Axolotl's spans within a turn's text."""

import math
from collections.abc import Collection, Mapping
from typing import Any

from instep.data.schema.accounting import Entry
from instep.data.schema.aliases import plain_name, spellings
from instep.data.schema.cells import as_structure, is_blank
from instep.data.schema.labels import LabelRules
from instep.data.schema.records import BadRowError, quoted

_TRUTHS = {"true": 1, "yes": 1, "false": 0, "no": 0}
_EVERYDAY_WORDS = ("weight", "loss", "train", "training", "trainable", "mask", "masked")
_WEIGHTS, _DETAILS = spellings("weight"), spellings("train_detail")


class MaskReader:
    """Takes the keys that say how much something is trained. `names` has the file's own for weight and masked."""

    def __init__(self, names: Mapping[str, str], labels: LabelRules) -> None:
        self._labels = labels
        self._told = {plain_name(names[name]) for name in ("weight", "masked") if name in names}
        self._masked = {"masked", plain_name(names.get("masked", "masked"))}
        self._weights = {*_WEIGHTS, *self._told}

    def weight(self, entry: Entry, of_reply: bool = False) -> float | None:
        """The weight that an object gives itself, if any. A reply with a bad label has the weight 0."""
        weights = set()
        if entry.left and "mask" not in entry.account.ignored:
            weights = {float(not weight) for weight in _take_weights(entry, self._masked)}
            weights |= _take_weights(entry, self._weights)
        if of_reply and (entry.left or self._labels.source) and entry.has(*self._labels.keys):
            entry.account.labelled = True
            labels = entry.take_each(self._labels.keys) or [(self._labels.source, None)]
            bad, others = self._labels.judge_reply(labels, "")
            for key in others:
                entry.account.name(key, entry.holder)
            if bad is not None:
                entry.account.notes.add(f"Did not train a reply whose {quoted(bad)} marks it as a bad one in {{rows}}")
                weights.add(0.0)
        return math.prod(weights) if weights else None

    def feedback(self, turn: Entry) -> bool | None:
        """Whether a reply's own labels mark it as desirable. None if it has none that say."""
        turn.account.labelled |= turn.has(*self._labels.keys)
        desirable, others = self._labels.feedback(labels := turn.take_each(self._labels.keys))
        if desirable is False:
            turn.account.notes |= self._labels.notes_on_feedback(labels)
        for key in others:
            turn.account.name(key, turn.holder)
        return desirable

    def row_weight(self, entry: Entry) -> float | None:
        """The weight of a whole row. A column may also be about something else, such as the weight of a parcel."""
        for name in _EVERYDAY_WORDS:
            if name in entry.left and name not in self._told:
                key, value = entry.left[name]
                if isinstance(value, str) and math.isnan(_number(value)):
                    entry.take(name)
                    entry.account.name(key, "")
                elif _number(value) not in (0, 1):
                    entry.account.check(key, value, "", entry.what)
        return self.weight(entry)


def take_segments(entry: Entry, texts: list[tuple[str, float]]) -> list[tuple[str, float]]:
    """A turn's text, divided by its "train_detail". As in Axolotl, ends are inclusive and gaps are masked."""
    if "mask" in entry.account.ignored or is_blank(details := entry.take(*_DETAILS)):
        return texts
    details = as_structure(details, f'"train_detail" in {entry.what}')
    text = "".join(piece for piece, _ in texts)
    if not isinstance(details, list) or len({weight for _, weight in texts}) != 1:
        raise BadRowError(f'"train_detail" in {entry.what} should be a list of spans in a text with no other mask')
    spans = sorted(_span(detail, entry, len(text)) for detail in details)
    segments, position = [], 0
    for (begin, end, weight), following in zip(spans, [*(span[0] for span in spans[1:]), len(text)], strict=True):
        if following < min(end, len(text)):
            raise BadRowError(f'the spans of "train_detail" in {entry.what} overlap at character {following}')
        end = min(end + 1, following)  # A span that ends where the next begins was written as a slice.
        segments += [(text[position:begin], 0.0), (text[begin:end], weight * texts[0][1])]
        position = end
    return [*segments, (text[position:], 0.0)]


def _span(detail: Any, turn: Entry, length: int) -> tuple[int, int, float]:
    entry = turn.open(detail if isinstance(detail, dict) else {}, "a span")
    begin, end = entry.take("begin_offset"), entry.take("end_offset")
    weights = _take_weights(entry, _WEIGHTS)
    if not (weights and isinstance(begin, int) and isinstance(end, int) and 0 <= begin <= end and begin < length):
        raise BadRowError(
            f'each span of "train_detail" in {turn.what} needs "train", and a "begin_offset" and an "end_offset" '
            f"within the turn's {length:,} characters"
        )
    return begin, end, math.prod(weights)


def _take_weights(entry: Entry, names: Collection[str]) -> set[float]:
    """A set, so that one weight given under two names counts once."""
    return {_weight(value, entry.what) for _, value in entry.take_each(names) if not is_blank(value)}


def _number(value: Any) -> float:
    try:
        return float(_TRUTHS.get(value.strip().lower(), value) if isinstance(value, str) else value)
    except (TypeError, ValueError, OverflowError):
        return math.nan


def _weight(value: Any, what: str) -> float:
    weight = _number(value)
    if not (weight == 0 or 1e-30 < weight < 1e30):
        raise BadRowError(
            f"the weight of {what} is {quoted(value)}, not a number from 0 up",
            "Fix the row, pass --skip-bad-rows, or leave all masks unread with --columns mask=.",
        )
    return weight
