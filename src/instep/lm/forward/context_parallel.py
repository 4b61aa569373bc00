"""Context parallelism: the ranks of a group each compute a share of one packed row, as in Ulysses (Jacobs et al. 2023).

Only attention and recurrence look along the row. Around them an all-to-all trades each rank's share of the tokens, with
all heads, for all tokens with a share of the heads. So a kernel sees the whole row, with its segments and prefixes.

Tokens are dealt out in turn. Consecutive slices would leave a prompt to some ranks, and the LM head to the others.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from instep.distributed.world import World
from instep.lm.forward.attention import ModelAttention
from instep.lm.recurrent.row import Recurrence
from instep.lm.recurrent.scan import Scan

_Move = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class HeadShare:
    """The heads that one rank attends with. Ranks whose query heads have the same key head each get a copy of it."""

    queries: slice
    keys: slice
    repeats: tuple[int, ...] | None
    """Each query head's place among `keys`. None where each key head serves equally many, as the kernels assume."""

    @property
    def held(self) -> tuple[int, int]:
        """How many query heads and key heads the kernel is given."""
        queries, keys = (span.stop - span.start for span in (self.queries, self.keys))
        return queries, queries if self.repeats else keys


@cache
def head_shares(ranks: int, heads: int, key_heads: int) -> tuple[HeadShare, ...]:
    """Each rank's share of a layer's heads: consecutive ones, and as nearly equal in number as they can be."""
    if heads < ranks:
        raise ValueError(f"each rank needs a head, and one of its layers has only {heads}")
    shares = []
    for queries in np.array_split(np.arange(heads), ranks):
        keys = queries // (heads // key_heads)
        is_even = len(set(np.bincount(keys - keys[0]))) == 1
        query_span, key_span = (slice(int(each[0]), int(each[-1]) + 1) for each in (queries, keys))
        shares.append(HeadShare(query_span, key_span, None if is_even else tuple((keys - keys[0]).tolist())))
    return tuple(shares)


class RowShare:
    """This rank's share of a packed row and of the places that are read in it, and the ways back to the whole.

    All ranks of the group get the whole results, and so compute the same loss, of which the engine trains an equal
    fraction on each.
    """

    def __init__(self, group: World, length: int, read: np.ndarray, *, spare: bool) -> None:
        """`read` has places in a row of `length` tokens. With `spare`, every rank has at least one token of padding."""
        self._group, self._length = group, length
        self._width = math.ceil(length / group.size) + spare
        round_size = group.accelerator.round_size
        read_by = [np.flatnonzero(read % group.size == rank) for rank in range(group.size)]
        self._own_read, self._most_read = read_by[group.rank], round_size(max(map(len, read_by)))
        order = np.zeros(round_size(len(read)), np.int64)
        for rank, places in enumerate(read_by):
            order[places] = rank * self._most_read + np.arange(len(places))
        self._order = self._send(order)
        self._repeats: dict[tuple[int, ...], Tensor] = {}

    def of_tokens(self, values: np.ndarray, padding: int) -> np.ndarray:
        """This rank's share of a value for each token, padded to the same length on all ranks."""
        own = values[self._group.rank :: self._group.size]
        return np.pad(own, (0, self._width - len(own)), constant_values=padding)

    def of_read(self, values: np.ndarray) -> np.ndarray:
        """Likewise of a value for each place that is read. Even a rank that reads none must run its backward."""
        return np.pad(values[self._own_read], (0, self._most_read - len(self._own_read)))

    def joined(self, values: Tensor) -> Tensor:
        """A value for each place that is read, from each rank's values for its own."""
        return self._gathered(values).flatten(0, 1).index_select(0, self._order)

    def summed(self, value: Tensor) -> Tensor:
        return self._gathered(value[None]).sum()

    def attend(
        self,
        attention: ModelAttention,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        *,
        sinks: Tensor | None = None,
        **options: Any,
    ) -> Tensor:
        """The `ModelAttention` for this rank's tokens, from the one for the whole row."""
        query, key, value = (states.squeeze(0).transpose(0, 1) for states in (query, key, value))
        shares = head_shares(self._group.size, query.shape[1], key.shape[1])
        whole = self._own_heads(query, shares), self._own_keys(key, shares), self._own_keys(value, shares)
        sinks = None if sinks is None else sinks[shares[self._group.rank].queries]
        output = attention(*(states.transpose(0, 1)[None] for states in whole), sinks=sinks, **options)
        return self._own_tokens(output.squeeze(0), shares)[None]

    def convolve(self, recurrence: Recurrence, x: Tensor, taps: Tensor) -> Tensor:
        """Each channel has a filter of its own, and so counts as a head."""
        shares = head_shares(self._group.size, x.shape[1], x.shape[1])
        output = recurrence.convolve(self._own_heads(x, shares), taps[:, shares[self._group.rank].queries])
        return self._own_tokens(output, shares)

    def scan(self, recurrence: Recurrence, scan: Scan) -> Tensor:
        """Here the heads are those of the values, and groups of them share both queries and keys."""
        shares = head_shares(self._group.size, scan.value.shape[1], scan.key.shape[1])
        whole = replace(
            scan,
            query=self._own_keys(scan.query, shares),
            key=self._own_keys(scan.key, shares),
            value=self._own_heads(scan.value, shares),
            log_decay=self._own_heads(scan.log_decay, shares),
            strength=self._own_heads(scan.strength, shares),
        )
        return self._own_tokens(recurrence.scan(whole), shares)

    def _own_heads(self, states: Tensor, shares: Sequence[HeadShare]) -> Tensor:
        heads = [share.queries for share in shares]
        return _Exchange.apply(states, partial(self._by_heads, heads), partial(self._by_tokens, heads))

    def _own_keys(self, states: Tensor, shares: Sequence[HeadShare]) -> Tensor:
        heads = [share.keys for share in shares]
        whole = _Exchange.apply(states, partial(self._by_heads, heads), partial(self._by_tokens, heads))
        if (repeats := shares[self._group.rank].repeats) is None:
            return whole
        if repeats not in self._repeats:
            self._repeats[repeats] = self._send(np.array(repeats, np.int64))
        return whole.index_select(1, self._repeats[repeats])

    def _own_tokens(self, output: Tensor, shares: Sequence[HeadShare]) -> Tensor:
        heads = [share.queries for share in shares]
        return _Exchange.apply(output, partial(self._by_tokens, heads), partial(self._by_heads, heads))

    def _by_heads(self, heads: Sequence[slice], share: Tensor) -> Tensor:
        """From (own tokens, all heads, ...) to (all tokens, own heads, ...). Padding stays behind."""
        group = self._group
        whole = share.new_empty(self._length, *share[:, heads[group.rank]].shape[1:])
        parts = [whole[rank :: group.size] for rank in range(group.size)]
        group.all_to_all([share[: len(parts[group.rank]), span] for span in heads], out=parts)
        return whole

    def _by_tokens(self, heads: Sequence[slice], whole: Tensor) -> Tensor:
        """The way back, on which a head that several ranks hold gets their sum, and padding gets zeros."""
        group = self._group
        parts = group.all_to_all([whole[rank :: group.size] for rank in range(group.size)])
        share = whole.new_zeros(self._width, heads[-1].stop, *whole.shape[2:])
        for span, part in zip(heads, parts, strict=True):
            share[: len(part), span].add_(part)
        return share

    def _gathered(self, values: Tensor) -> Tensor:
        # Every rank has the same gradient by the whole, so the ranks' sum takes no message.
        group = self._group
        return _Exchange.apply(values, group.all_gather, lambda gradient: group.size * gradient[group.rank])

    def _send(self, array: np.ndarray) -> Tensor:
        return self._group.accelerator.send(torch.from_numpy(array), self._group.device)


class DividedRecurrence:
    """The `Recurrence` for a rank's tokens, from the one for the whole row."""

    def __init__(self, share: RowShare, whole: Recurrence) -> None:
        self.convolve, self.scan = partial(share.convolve, whole), partial(share.scan, whole)


class _Exchange(torch.autograd.Function):
    """A move of values between ranks, whose gradient takes the way back."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, there: _Move, back: _Move) -> Tensor:
        ctx.back = back
        return there(values.detach())

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.back(gradient), None, None
