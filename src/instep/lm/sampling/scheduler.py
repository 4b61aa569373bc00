"""Continuous batching: which replies run, which wait, and who holds which pages of the KV cache."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from instep.devices.ops.paged_attention import PAGE
from instep.lm.sampling.kv_cache import KVCache, pages_for
from instep.lm.sampling.next_token import TokenSampler
from instep.lm.sampling.passes import Passes
from instep.lm.sampling.state import BatchLimits, ReplyState

_REFILL_FRACTION = 1 / 8
"""A prefill holds up all running replies, so it waits until this fraction of the batch and of the pages is free.

It does not wait if all waiting replies fit. They would only end later, in decode steps of their own.
"""
_HEADROOM = 64
"""Replies are admitted only while all have room for this many more tokens, so that few are pre-empted."""
_EXTENSION_DIVISOR = 4
"""A prefill's tokens over those of a pass that extends cached turns, in which each token reads the cache by itself."""


@dataclass(eq=False)
class _Row:
    """A running reply. The device may be some tokens ahead of its state."""

    state: ReplyState
    slot: int
    pages: list[int]
    position: int
    """That of its last token, which the next decode step runs."""
    shift: int = 0
    """What RoPE adds to it, after images."""


class ContinuousBatch:
    """A `Batch` over the paged KV cache. A step prefills waiting replies if there is room, or else decodes a token."""

    def __init__(
        self, passes: Passes, cache: KVCache, tokens: TokenSampler, limits: BatchLimits, after_pass: Callable[[], None]
    ) -> None:
        self._passes, self._cache, self._tokens = passes, cache, tokens
        self._limits, self._after_pass = limits, after_pass
        self._room = limits.cache_tokens // PAGE
        self._rotary, self._frequencies = passes.rotary, 0
        """All running replies have the same RoPE frequencies. One that outgrows them waits, and is prefilled anew."""
        self._live: set[ReplyState] = set()
        self._waiting: deque[list[ReplyState]] = deque()
        """Replies with the same tokens are admitted together, so that those are prefilled once."""
        self._running: list[_Row] = []
        """The longest first."""
        self._kept: dict[ReplyState, list[int]] = {}
        """The pages of finished replies that a next turn may use, the oldest first."""
        self._tables = np.zeros((1, 1), np.int64)
        """Each slot's pages."""
        self._done: list[ReplyState] = []

    def __len__(self) -> int:
        return len(self._live)

    def add(self, states: Sequence[ReplyState]) -> None:
        self._live.update(states)
        size = self._limits.batch_size
        for _, alike in groupby(states, lambda state: state if state.previous else (id(state.prompt), state.ids)):
            group = list(alike)
            self._waiting += [group[at : at + size] for at in range(0, len(group), size)]

    def abort(self, state: ReplyState) -> None:
        self._live.discard(state)
        self._tokens.discard(state)
        self._waiting = deque(filter(None, ([each for each in group if each is not state] for group in self._waiting)))
        self._retire(lambda row: row.state is state)
        self._cache.free(self._kept.pop(state, ()))

    def step(self) -> list[ReplyState]:
        if self._waiting and not self._running:
            self._frequencies = min(self._rotary.frequencies(group[0].length) for group in self._waiting)
            if self._rotary.dynamic:
                self._rotary.reset(self._passes.model)
        if not self._admit() and self._make_room():
            self._decode()
        self._retire(lambda row: row.position + 1 >= row.state.max_length)
        self._read(everything=not self._running)
        if self._running and self._outgrown(self._running[0]):
            self._read(everything=True)
            self._pre_empt(self._outgrown)
        self._after_pass()
        done, self._done = self._done, []
        return done

    def _admit(self) -> bool:
        """Run one prefill of waiting replies, in their order, and say whether there was room for any."""
        size = self._limits.batch_size
        all_fit = len(self._live) <= size
        if not self._waiting or (size - len(self._running) < _REFILL_FRACTION * size and not all_fit):
            return False
        promised = sum(_pages_soon(row.state, row.position + 1) - len(row.pages) for row in self._running)
        held = self._cache.used - sum(map(len, self._kept.values())) + promised
        free = self._room - held
        if self._running and free < _REFILL_FRACTION * self._room and not (all_fit and self._pages_to_come(0) <= free):
            return False
        prompt_pages = {id(row.state.prompt): row.pages[: len(row.state.prompt) // PAGE] for row in self._running}
        states: list[ReplyState] = []
        pages: list[list[int]] = []
        tokens, extends = 0, False
        for group in self._waiting:
            first = group[0]
            if self._rotary.frequencies(first.length) != self._frequencies:
                continue
            earlier = self._earlier_pages(first)
            tokens += first.length - len(earlier) * PAGE
            must_wait = tokens > self._limits.prefill_tokens or bool(earlier) != extends
            if len(self._running) + len(states) + len(group) > size or (states and must_wait):
                break
            extends = bool(earlier)
            filled = earlier or prompt_pages.get(id(first.prompt), [])
            shared, own = first.length // PAGE - len(filled), _pages_soon(first, first.length) - first.length // PAGE
            self._cache.share(filled)  # first, since making room may drop the turn that holds them
            count = len(group)
            if not self._has_room(promised + shared + own * count):
                if states or self._running:
                    self._cache.free(filled)
                    break
                count = max(1, (self._room - self._cache.used - shared) // max(1, own))
            self._cache.share(filled * (count - 1))
            promised += shared + own * count
            states += group[:count]
            pages += [list(filled) for _ in range(count)]
            del group[:count]
            if group or (extends and self._passes.fixed_shapes):
                break
        if states:
            self._waiting = deque(filter(None, self._waiting))
            self._reserve(promised, joining=len(states))
            self._prefill(states, pages, extends=extends)
        return bool(states)

    def _earlier_pages(self, state: ReplyState) -> list[int]:
        """The full pages of the previous turn, if they were kept, as far as both turns have the same tokens."""
        previous = state.previous
        if previous is None or previous not in self._kept or max(previous.length, state.length) > self._rotary.length:
            return []
        if min(state.prompt) < 0:  # only a prefill takes images
            return []
        pairs = enumerate(zip(previous.tokens(), state.tokens(), strict=False))
        same = next((at for at, (old, new) in pairs if old != new), state.length)
        return self._kept[previous][: min(same, previous.length - 1, state.length - 1) // PAGE]

    def _prefill(self, states: list[ReplyState], pages: list[list[int]], *, extends: bool) -> None:
        if extends:
            size = self._limits.prefill_tokens // _EXTENSION_DIVISOR
            logits = self._passes.extend([state.tokens() for state in states], pages, size)
        else:
            rows = self._arrange(states)[len(self._running) :]
            logits = self._passes.prefill([state.tokens() for state in states], pages, rows)
        slots = self._tokens.join(states)
        self._tokens.draw(slots, logits)
        for state, slot, own in zip(states, slots, pages, strict=True):
            self._running.append(_Row(state, slot, own, state.length, self._passes.shift(state.prompt)))
            self._note_pages(self._running[-1], 0)
            if state.previous:
                self._cache.free(self._kept.pop(state.previous, ()))
        self._running.sort(key=lambda row: -row.position)

    def _make_room(self) -> bool:
        """Give a page to each row that has filled its own, and say whether any row runs.

        If there are too few pages, the shortest rows are pre-empted: they have the least to recompute.
        """

        def full() -> list[_Row]:
            return [row for row in self._running if row.position == len(row.pages) * PAGE]

        if not (rows := full()):
            return bool(self._running)
        if not self._has_room(len(rows)) and len(self._running) > 1:
            self._read(everything=True)
            while not self._has_room(len(rows := full())) and len(self._running) > 1:
                self._pre_empt(lambda row: row is self._running[-1])
        self._reserve(len(rows))
        for row in rows:
            row.pages.append(self._cache.take())
            self._note_pages(row, len(row.pages) - 1)
        return bool(self._running)

    def _decode(self) -> None:
        rows = [self._running[index] for index in np.argsort(self._arrange())]
        slots, positions = [row.slot for row in rows], np.array([row.position for row in rows])
        ids = self._tokens.latest(slots, self._passes.padded_size(len(slots)))
        shifts = [row.shift for row in rows]
        self._tokens.draw(slots, self._passes.decode(ids, positions, self._tables[slots], shifts))
        for row in self._running:
            row.position += 1

    def _arrange(self, joining: Sequence[ReplyState] = ()) -> np.ndarray:
        """Where the running replies and then these stand in a decode step. Recurrent states stay where they can."""
        states = [*(row.state for row in self._running), *joining]
        return self._passes.states.arrange(states) if self._passes.states else np.arange(len(states))

    def _read(self, *, everything: bool) -> None:
        if done := self._tokens.read(everything=everything):
            self._done += done
            self._live.difference_update(done)
            self._retire(lambda row: row.state.done)

    def _outgrown(self, row: _Row) -> bool:
        return self._rotary.frequencies(row.position + 1) != self._frequencies

    def _retire(self, leaves: Callable[[_Row], bool], *, finished: bool = True) -> list[_Row]:
        """Take rows out of the batch, and give them."""
        rows = [row for row in self._running if leaves(row)]
        for row in rows:
            self._running.remove(row)
            self._tokens.leave(row.slot)
            # Pages alone can't serve a next turn of a model with recurrent states.
            if finished and row.state.keeps_cache and not self._passes.states:
                self._kept[row.state] = row.pages
            else:
                self._cache.free(row.pages)
        return rows

    def _pre_empt(self, leaves: Callable[[_Row], bool]) -> None:
        """Send rows that have no unread token back to the head of the queue."""
        self._waiting.extendleft([row.state] for row in reversed(self._retire(leaves, finished=False)))

    def _has_room(self, pages: int) -> bool:
        """Whether so many more pages are within the limit, after dropping finished replies' as needed."""
        while self._cache.used + pages > self._room and self._kept:
            self._cache.free(self._kept.pop(next(iter(self._kept))))
        return self._cache.used + pages <= self._room

    def _reserve(self, pages: int, joining: int = 0) -> None:
        """Grow the pool, if need be, to have so many free pages. It doubles: most replies end far below their limit."""
        cache = self._cache
        if (needed := cache.used + pages) > cache.size:
            most = 1 + sum(pages_for(state.max_length) for state in (*self._live, *self._kept))
            limit = self._room if needed <= self._room else most  # a reply that goes alone may pass the limit
            size = max(needed, min(max(2 * cache.size, needed + self._pages_to_come(joining)), most, limit))
            cache.grow(self._passes.accelerator.round_size(size * PAGE) // PAGE)

    def _pages_to_come(self, joining: int) -> int:
        """Those of the waiting replies that the next prefills will admit. Growing for each would copy the pool."""
        pages, places = 0, self._limits.batch_size - len(self._running) - joining
        for group in self._waiting:
            if (places := places - len(group)) < 0:
                break
            first, shared = group[0], group[0].length // PAGE
            pages += shared + (_pages_soon(first, first.length) - shared) * len(group)
        return pages

    def _note_pages(self, row: _Row, start: int) -> None:
        """Copy a row's pages from `start` on into its slot's table. What lies beyond them is never attended to."""
        slots, width = self._tables.shape
        if row.slot >= slots or len(row.pages) > width:
            more = max(0, 2 * row.slot - slots), max(0, 2 * len(row.pages) - width)
            self._tables = np.pad(self._tables, ((0, more[0]), (0, more[1])))
        self._tables[row.slot, start : len(row.pages)] = row.pages[start:]


def _pages_soon(state: ReplyState, length: int) -> int:
    """The pages of a reply of that length after `_HEADROOM` more tokens. Its very last token is never stored."""
    return pages_for(min(length + _HEADROOM, state.max_length - 1))
