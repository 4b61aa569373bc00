"""Rows that are already token ids, with the columns that say which tokens are padding and which are trained."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from instep.data.schema.cells import as_structure, is_blank
from instep.data.schema.records import BadRowError, quoted

IGNORED_LABEL = -100
LOSS_MASK_NAME = re.compile(r"labels|(loss|completion|assistant|response|train|label)_masks?")
LAYOUT_NAMES = ("attention_mask", "position_ids", "seq_lengths")
_MASK_ADVICE = "Fix the row, pass --skip-bad-rows, or train every token with --columns mask=."

Numbers = NDArray[np.int64]


@dataclass(frozen=True, eq=False)
class TokenRow:
    """A row's ids, without those that its attention mask hides."""

    ids: Numbers
    trained: NDArray[np.bool_]
    starts: list[int]
    """Where each further sequence begins, in a row that was packed."""
    padding: int | None
    """How many ids were hidden. None if the row has no attention mask to tell."""


def read_token_row(cells: Mapping[str, Any]) -> TokenRow:
    """The row whose `input_ids` and masks are in `cells`, by their plain names."""
    ids = _numbers(cells["input_ids"], "input_ids")
    given = {name: _numbers(cell, name) for name, cell in cells.items() if name != "input_ids" and not is_blank(cell)}
    lengths = given.pop("seq_lengths", None)
    for name, values in given.items():
        if len(values) != len(ids):
            raise BadRowError(f'{quoted(name)} has {len(values):,} values, but "input_ids" has {len(ids):,}')
        if "mask" in name and not np.isin(values, (0, 1)).all():
            raise BadRowError(f"{quoted(name)} holds other values than 0 and 1")

    attended = _attended(given["attention_mask"]) if "attention_mask" in given else slice(None)
    kept = ids[attended]
    trained = np.ones(len(kept), bool)
    for name in filter(LOSS_MASK_NAME.fullmatch, given):
        values = given[name][attended]
        trained &= _labelled(values, kept, attended.start or 0) if name == "labels" else values == 1
    positions = given["position_ids"][attended] if "position_ids" in given else None
    padding = len(ids) - len(kept) if "attention_mask" in given else None
    return TokenRow(kept, trained, _starts(len(kept), lengths, positions), padding)


def hides_tokens(labels: Any, attention_mask: Any) -> bool:
    """Whether labels leave tokens untrained that are neither the first nor padding."""
    if not isinstance(labels, list):
        return False
    seen = zip(labels, attention_mask if isinstance(attention_mask, list) else [1] * len(labels), strict=False)
    return IGNORED_LABEL in [label for label, is_attended in seen if is_attended][1:-1]


def _numbers(cell: Any, name: str) -> Numbers:
    values = [] if is_blank(cell) else as_structure(cell, quoted(name))
    if isinstance(values, list) and len(values) == 1 and isinstance(values[0], list):
        values = values[0]  # A batch of one, as return_tensors gives.
    if not isinstance(values, list) or not all(issubclass(kind, int | float) for kind in set(map(type, values))):
        fault = f"{quoted(name)} should be a list of numbers, one for each token, but is {quoted(values)}"
        raise BadRowError(fault, _MASK_ADVICE) if LOSS_MASK_NAME.fullmatch(name) else BadRowError(fault)
    if values and not -(2**53) < min(values) <= max(values) < 2**53:
        raise BadRowError(f"{quoted(name)} holds a number that is far too large")
    numbers = np.array(values, np.float64)
    if (numbers != numbers.round()).any():
        raise BadRowError(f"{quoted(name)} holds a number that is not whole")
    return numbers.astype(np.int64)


def _attended(mask: Numbers) -> slice:
    places = np.flatnonzero(mask)
    if len(places) and places[-1] - places[0] >= len(places):
        raise BadRowError('"attention_mask" hides tokens between others, but only padding at the ends can be left out')
    return slice(int(places[0]), int(places[-1]) + 1) if len(places) else slice(0, 0)


def _labelled(labels: Numbers, ids: Numbers, offset: int) -> NDArray[np.bool_]:
    """Which tokens have a label. As in transformers, that is the token's own id, and the model does the shifting."""
    has_label = labels != IGNORED_LABEL
    differing = np.flatnonzero(has_label & (labels != ids))
    if not len(differing):
        return has_label
    if has_label[:-1].any() and (labels[:-1] == ids[1:])[has_label[:-1]].all():
        raise BadRowError(
            '"labels" are shifted by one, so that each is the next token\'s id',
            f"Give each token its own id or {IGNORED_LABEL}, as for transformers, or train every token with "
            "--columns mask=.",
        )
    place = differing[0]
    raise BadRowError(
        f'"labels" has {labels[place]} at position {place + offset:,}, where "input_ids" has {ids[place]}, but a label '
        f"is its token's id or {IGNORED_LABEL}",
        _MASK_ADVICE,
    )


def _starts(length: int, lengths: Numbers | None, positions: Numbers | None) -> list[int]:
    """Where the sequences after the first begin, by TRL's `seq_lengths` or by positions that start again."""
    if lengths is not None:
        if lengths.sum() != length or (lengths < 1).any():
            raise BadRowError(f'"seq_lengths" should be above 0 and add up to the row\'s {length:,} tokens')
        return np.cumsum(lengths)[:-1].tolist()
    if positions is None:
        return []
    if ((np.diff(positions) != 1) & (positions[1:] != 0)).any():
        raise BadRowError('"position_ids" jump, but they can only count up by one or start again at 0')
    return (np.flatnonzero(positions[1:] == 0) + 1).tolist()
