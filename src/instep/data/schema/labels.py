"""Labels, which say whether a reply is a good one, or which side of a pair won."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from instep.data.schema.aliases import FIELDS, plain_name
from instep.data.schema.cells import is_blank
from instep.data.schema.records import UnreadableFileError, UnusableRowError, quoted

Label = tuple[Any, Any]
"""A column or a key, and its value."""

_VERDICTS = {
    *("label", "kto_tag", "kto_label", "thumbs", "thumb", "thumbs_up", "thumb_up", "liked", "is_liked", "desirable"),
    *("is_desirable", "is_good", "is_correct", "is_helpful", "is_accepted", "is_chosen", "is_preferred", "upvoted"),
}
_INVERTED = {"thumbs_down", "thumb_down", "disliked", "downvoted", "undesirable", "is_bad", "is_rejected"}
_SCALES = {"rating", "user_rating", "human_rating", "stars", "reward"}
"""Their numbers are on a scale that the file does not state: 1 may be the best or the worst."""
_MAY_BE_PROSE = {
    *("labels", "feedback", "user_feedback", "human_feedback", "vote", "like", "verdict", "good", "correct"),
    *("helpful", "approved", "success", "resolved", "passed"),
}
"""They hold a verdict in some data, and a comment or tags in other."""
_GENERIC = ("label", "labels")
_WINNERS = re.compile(
    r"labels?|winner(_\w+)?|choice|chosen|vote|(overall_|human_)?preference"
    r"|(better|best|preferred)(_response)?(_id|_index)?"
)
_REPLY_LABELS = _VERDICTS | _INVERTED | _SCALES | _MAY_BE_PROSE

_TRUTHS = {"true": True, "yes": True, "y": True, "1": True, "false": False, "no": False, "n": False, "0": False}
_GOOD = "good up thumbs_up thumb_up thumbsup upvote like liked desirable positive pos correct helpful accept accepted"
_BAD = "bad down thumbs_down thumb_down thumbsdown downvote dislike disliked undesirable negative neg incorrect wrong"
_WORDS = dict.fromkeys(f"{_GOOD} approved chosen preferred pass passed success 👍".split(), True)
_WORDS |= dict.fromkeys(f"{_BAD} unhelpful not_helpful reject rejected fail failed failure poor -1 👎".split(), False)
_UNRATED = {"n/a", "na", "nan", "null", "none", "_", "neutral", "unrated", "skip", "skipped"}
"""What logs and spreadsheets have where nobody gave a verdict. A dash is spelled as _."""
LOW_LABEL_NOTES = {word: f"Took the label {word} as undesirable in {{rows}}" for word in ("0", "-1")}
"""Either means bad. In data that has both, one of them means that nobody voted."""
_PLAIN_SIGNS: dict[int, str | None] = {ord("\N{MINUS SIGN}"): "-", **dict.fromkeys([0xFE0F, *range(0x1F3FB, 0x1F400)])}
"""Keyboards add a variation selector or a skin tone to a thumb."""
_TIES = re.compile(r"(winner_)?(tie|draw|equal|same|both|neither)(_.*)?")
_SIDE = re.compile(r"(?:^|_|(?<=[a-z])(?=\d))([ab012])$")


def is_label(key: object, of_pair: bool) -> bool:
    name = plain_name(key)
    if not of_pair:
        return name in _REPLY_LABELS
    return name in _VERDICTS or name in _INVERTED or bool(_WINNERS.fullmatch(name))


def side_of(name: str) -> str | None:
    """The letter or number that ends a plain name such as response_a or answer2."""
    return found[1] if (found := _SIDE.search(name)) else None


@dataclass(frozen=True)
class LabelRules:
    """What --columns says about labels: where they are, and which values are good and which are bad."""

    source: str | None = None
    """None if they are recognised by name, and empty if there are none."""
    good: str = ""
    bad: str = ""

    @cached_property
    def keys(self) -> set[str]:
        """The plain names under which a turn or a part may have one."""
        return _REPLY_LABELS if self.source is None else {plain_name(key) for key in self.source.split("+") if key}

    def judge_reply(self, labels: Sequence[Label], reply: str | None) -> tuple[Any, list[Any]]:
        """The key that marks this reply as bad, or None; and the keys that turned out to be no labels.

        For a plain text, `reply` is None. It answers nothing, so a label that is no clear verdict is its class.
        """
        verdicts = [(key, value, self._verdict(key, value, reply)) for key, value in labels if self._is_given(value)]
        unclear = [(key, value) for key, value, verdict in verdicts if verdict is None]
        bad = next((key for key, _, verdict in verdicts if verdict is False), None)
        for key, value in unclear if bad is None else ():
            name = plain_name(key)
            is_prose = name in _MAY_BE_PROSE and _is_prose(value)
            is_detail = name in _SCALES and len(unclear) < len(verdicts)
            is_class = reply is None or _word(value) == _word(reply) or (name in _GENERIC and _is_tags(value))
            if self.source or not (is_prose or is_detail or is_class):
                example = "4..5" if name in _SCALES else "VALUE+VALUE"
                column = f"{key}.KEY" if isinstance(value, dict) else key
                # No BadRowError: with such rows skipped, a 1 on a scale of 1 to 5 would pass for "good".
                raise UnreadableFileError(
                    f"{quoted(key)} is {quoted(value)}, and it is unclear whether that marks a good example or a bad "
                    f"one. Say which values to train on, as in --columns label={column} good={example}, or train on "
                    "all with --columns label=."
                )
        return bad, [key for key, _ in unclear]

    def feedback(self, labels: Sequence[Label]) -> tuple[bool | None, list[Any]]:
        """Whether these mark a reply as desirable, or None if they don't say; and the keys that are no labels."""
        given = [(key, plain_name(key), value) for key, value in labels if not is_blank(value)]
        verdicts: set[bool | None] = set()
        unclear = []
        for key, name, value in given:
            word = _word(value)
            if word in _UNRATED and not _among(word, f"{self.good}+{self.bad}"):
                continue
            if self.good or self.bad:
                is_bad = _among(word, self.bad) or (not self.bad and not _among(word, self.good))
                verdicts.add(False if is_bad else (not self.good or _among(word, self.good) or None))
            elif (verdict := _approves(name, word)) is None or (name in _SCALES and word in ("0", "1")):
                unclear.append((key, name, value))
            else:
                verdicts.add(verdict)
        has_verdict_column = any(plain_name(key) in _VERDICTS | _INVERTED for key, _ in labels)
        for key, name, value in unclear if self.source or not verdicts else ():
            is_detail = (name in _MAY_BE_PROSE and _is_prose(value)) or (name in _SCALES and has_verdict_column)
            if self.source or not is_detail:
                example = "good=4..5 bad=1..2" if _number(_word(value)) is not None else "good=VALUE bad=VALUE"
                column = f"{key}.KEY" if isinstance(value, dict) else key
                raise UnreadableFileError(
                    f"{quoted(key)} is {quoted(value)}, and it is unclear whether that marks a desirable reply. Name "
                    f"the values of each kind, as in --columns label={column} {example}. Others are then skipped."
                )
        return (verdicts.pop() if len(verdicts) == 1 else None), [key for key, _, _ in unclear]

    def notes_on_feedback(self, labels: Sequence[Label]) -> set[str]:
        """Which of `LOW_LABEL_NOTES` holds for a reply that these mark as undesirable, if one does."""
        found = {_word(value) for key, value in labels if plain_name(key) not in _INVERTED} & LOW_LABEL_NOTES.keys()
        return {LOW_LABEL_NOTES[found.pop()]} if len(found) == 1 and not (self.good or self.bad) else set()

    def rejects_answer(self, labels: Sequence[Label]) -> bool:
        """Whether a row's reply is surely no right answer. Beside a prompt, a number may well be the answer's class."""
        return any(
            self._verdict(key, value, "") is False and (self.source or _number(_word(value)) is None)
            for key, value in labels
            if not is_blank(value)
        )

    def says_nothing_of_ranking(self, label: Label, sides: tuple[str, str]) -> bool:
        """Whether a label of a pair that its columns' names already rank is only a topic, a margin or the like."""
        word, names = _word(label[1]), [plain_name(side) for side in sides]
        if self.source or FIELDS.get(names[1]) != "rejected" or word in names or _TIES.fullmatch(word):
            return False
        return _approves(plain_name(label[0]), word) is None and (_number(word) or 0) >= 0

    def first_wins(self, labels: Sequence[Label], sides: tuple[str, str]) -> bool:
        """Whether the side that was read as chosen is the better one. `sides` are the two columns' names."""
        verdicts = set()
        for key, value in labels:
            word = _word(value)
            if not self.source and plain_name(key).startswith("winner_") and word in _TRUTHS:
                word = plain_name(key) if _TRUTHS[word] else ""  # One column for each outcome.
            if word:
                verdicts.add(self._winner(key, word, sides))
        if not verdicts and not (self.good or side_of(plain_name(sides[0]))):
            return True
        if verdicts not in ({True}, {False}):
            raise UnusableRowError(f"whose {quoted(labels[0][0])} names no winner")
        return True in verdicts

    def _is_given(self, value: Any) -> bool:
        return bool(self.good) or not is_blank(value)

    def _verdict(self, key: Any, value: Any, reply: str | None) -> bool | None:
        word, name = _word(value), plain_name(key)
        if self.good or self.bad:
            return not _among(word, self.bad) and (not self.good or _among(word, self.good))
        if not self.source:
            # These are as often the classes of a text as verdicts on it.
            is_class = word in ("negative", "neg") or (reply is None and word in ("0", "-1"))
            if (name in _GENERIC and is_class) or (name in _SCALES and word in ("0", "1")):
                return None
        return _approves(name, word)

    def _winner(self, key: Any, word: str, sides: tuple[str, str]) -> bool | None:
        """True for the first side, False for the second, and None for neither."""
        if _among(word, self.bad) or _among(word, self.good):
            return not _among(word, self.bad)
        if self.good or _TIES.fullmatch(word):
            return None
        names = [plain_name(side) for side in sides]
        marks = [side_of(name) for name in names]
        for first, name, mark in zip((True, False), names, marks, strict=True):
            if word == name or (mark and marks[0] != marks[1] and side_of(word) == mark):
                return first
        if self.bad or (_approves(plain_name(key), word) and not any(marks)):
            return True
        raise UnreadableFileError(
            f"{quoted(key)} is {quoted(word)}, and it is unclear which side of the pair that prefers. Pass --columns "
            f"label={key} good=VALUE bad=VALUE, with the values for which {quoted(sides[0])} is the better and the "
            "worse side, or take the pairs as they stand with --columns label=."
        )


def _approves(name: str, word: str) -> bool | None:
    return _TRUTHS[word] != (name in _INVERTED) if word in _TRUTHS else _WORDS.get(word)


def _word(value: Any) -> str:
    """A value in one spelling: 1.0 and "+1" are "1", and "Thumbs Up" is thumbs_up."""
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    text = "" if is_blank(value) else str(value).strip().translate(_PLAIN_SIGNS)
    if (number := _number(text)) is not None:
        return repr(number).removesuffix(".0")
    return plain_name(text) if len(text) < 80 else text


def _number(text: str) -> float | None:
    with suppress(ValueError):
        return float(text)
    return None


def _is_prose(value: Any) -> bool:
    texts = value if isinstance(value, list) else [value]
    return all(isinstance(text, str) and _number(text) is None for text in texts)


def _is_tags(value: Any) -> bool:
    """Whether a value is an object of annotations, as OASST's labels are, with no verdict among its keys or values."""
    return isinstance(value, dict) and not any(
        is_label(key, of_pair=False) or _approves("", _word(item)) is False for key, item in value.items()
    )


def _among(word: str, values: str) -> bool:
    """Whether a word is one of the values, written as in "good+fine" or as a range: "4..5", "4.." or "..2"."""
    number = _number(word)
    for value in filter(None, re.split(r"[+,]", values)):
        low, dots, high = value.partition("..")
        least, most = _number(low) if low else -math.inf, _number(high) if high else math.inf
        if dots and number is not None and least is not None and most is not None and least <= number <= most:
            return True
        if word == _word(value):
            return True
    return False
