"""Sequences for continued pre-training: those of a row of token ids, and the pieces of a long document."""

from array import array
from bisect import bisect_right
from collections.abc import Iterator
from functools import cached_property
from operator import itemgetter

import numpy as np

from instep.data.chat.adapt import Notes
from instep.data.chat.tokenizer import ChatTokenizer
from instep.data.schema.records import BadRowError, UnusableRowError
from instep.data.schema.token_ids import TokenRow
from instep.data.tokenized.store import Encoded


class TokenRowEncoder:
    """Checks rows of token ids against a tokenizer, and gives their sequences. Nothing is added to them."""

    def __init__(self, tokenizer: ChatTokenizer) -> None:
        self._tokenizer = tokenizer

    @cached_property
    def _vocabulary(self) -> int:
        return max(self._tokenizer.tokenizer.get_vocab().values()) + 1

    def sequences(self, row: TokenRow, notes: Notes) -> list[Encoded]:
        if len(outside := np.flatnonzero((row.ids < 0) | (row.ids >= self._vocabulary))):
            raise BadRowError(
                f"the token id {row.ids[outside[0]]} is outside the model's vocabulary of {self._vocabulary:,}",
                "Tokenise the data with this model's tokenizer, name added tokens with --add-tokens, or pass "
                "--skip-bad-rows.",
            )
        first, last = self._without_padding(row.ids) if row.padding is None else (0, len(row.ids))
        if row.padding or last - first < len(row.ids):
            notes.add("Left out the padding of {rows}")
        edges = [first, *(start for start in row.starts if first < start < last), last]
        sequences = [_encoded(row.ids[part], row.trained[part]) for part in map(slice, edges, edges[1:])]
        if not (trained := [(ids, spans) for ids, spans in sequences if spans]):
            raise UnusableRowError("with no token to train")
        return trained

    def _without_padding(self, ids: np.ndarray) -> tuple[int, int]:
        """What lies between the runs of the pad token at the ends. One stays if it also starts or ends a text."""
        tokenizer = self._tokenizer.tokenizer
        others = np.flatnonzero(ids != tokenizer.pad_token_id)
        if not len(others):
            return 0, 0
        spared = tokenizer.pad_token_id in (tokenizer.bos_token_id, *self._tokenizer.stop_ids)
        return max(int(others[0]) - spared, 0), min(int(others[-1]) + 1 + spared, len(ids))


def _encoded(ids: np.ndarray, trained: np.ndarray) -> Encoded:
    # Nothing predicts the first token.
    edges = (np.flatnonzero(np.diff(trained[1:], prepend=False, append=False)) + 1).tolist()
    return array("i", ids.tolist()), [(start, end, 1.0) for start, end in zip(edges[::2], edges[1::2], strict=True)]


def pieces(sequence: Encoded, limit: int, start_id: int | None) -> Iterator[Encoded]:
    """A sequence in pieces of at most `limit` tokens, in which each of its targets is a target once.

    Nothing predicts a piece's first token, so a piece opens with the last token of the one before. Ahead of that goes
    the start token, if the sequence has it: models that are used to one do badly without. A piece that would have no
    target is left out.
    """
    ids, spans = sequence
    opening = ids[:1] if ids[0] == start_id and limit > 2 else ids[:0]
    first = 1
    while first < len(ids):
        context = ids[:1] if first == 1 else opening + ids[first - 1 : first]
        last, shift = first + limit - len(context), len(context) - first
        inside = []
        for start, end, weight in spans[bisect_right(spans, first, key=itemgetter(1)) :]:
            if start >= last:
                break
            inside.append((max(start, first) + shift, min(end, last) + shift, weight))
        if inside:
            yield context + ids[first:last], inside
        first = last
