"""Token sampling: each reply's next token is drawn on the device, stays there for the next step, and is read later."""

import math
from collections import deque
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from instep.devices.ops.decoding import Decoding
from instep.devices.ops.drawing import DRAW
from instep.distributed.world import World
from instep.engine.report import NonFiniteError
from instep.lm.sampling.state import ReplyState

_FIRST_SLOTS, _FIRST_LENGTH = 64, 256


class TokenSampler:
    """Draws tokens by each reply's own settings. A reply has a slot while it runs. Slot 0 is for padding."""

    def __init__(self, world: World, kernels: Decoding) -> None:
        self._accelerator, self._kernels = world.accelerator, kernels
        self._send = partial(world.accelerator.send, device=world.device)
        self._states: list[ReplyState | None] = [None]
        self._free: list[int] = []
        self._draws, self._penalties = np.zeros(_FIRST_SLOTS, DRAW), np.ones(_FIRST_SLOTS, np.float32)
        self._history = torch.zeros((_FIRST_SLOTS, _FIRST_LENGTH), dtype=torch.int64, device=world.device)
        """Each slot's tokens, on the device. A prompt's are not among them."""
        self._readback = kernels.readback()
        self._unread: deque[list[ReplyState | None]] = deque()
        """For each draw that the host has not read, the replies that it was for."""

    def join(self, states: Sequence[ReplyState]) -> list[int]:
        """A slot for each reply, which has no unread token."""
        while len(self._free) < len(states):
            self._free.append(len(self._states))
            self._states.append(None)
        self._reserve(max(len(state.ids) for state in states))
        slots = [self._free.pop() for _ in states]
        for slot, state in zip(slots, states, strict=True):
            settings = state.settings
            self._states[slot], self._penalties[slot] = state, settings.repetition_penalty
            top_k = min(settings.top_k, np.iinfo(np.int64).max)
            self._draws[slot] = state.seed, len(state.ids), top_k, settings.temperature, settings.top_p
            if state.ids and settings.repetition_penalty != 1:
                ids = np.pad(state.ids, (0, self._history.shape[1] - len(state.ids)))
                self._history.index_copy_(0, self._tensor(np.array([slot])), self._tensor(ids[None]))
        return slots

    def leave(self, slot: int) -> None:
        """Free a slot. Its unread tokens will still reach their reply."""
        self._states[slot] = None
        self._free.append(slot)

    def discard(self, state: ReplyState) -> None:
        """Drop the reply's unread tokens."""
        for states in self._unread:
            states[:] = [None if other is state else other for other in states]

    def latest(self, slots: Sequence[int], size: int) -> Tensor:
        """The slots' last tokens, on the device, and then padding up to `size`."""
        return self._history.view(-1).index_select(0, self._places(slots, size, back=1))

    def draw(self, slots: Sequence[int], logits: Tensor) -> None:
        """Draw a token for each slot, without waiting for it. logits: (slots and then any padding, vocabulary)."""
        rows = np.pad(slots, (0, len(logits) - len(slots)), mode="edge")
        draws = self._draws[rows]
        self._reserve(int(draws["number"].max()))
        scores = logits if (self._penalties[rows] == 1).all() else self._penalized(rows, logits)
        drawn = self._kernels.draw(logits, scores, draws, self._send)
        self._history.view(-1).index_copy_(0, self._places(slots, len(logits), back=0), drawn[:, 0].long())
        for row, slot in enumerate(slots):
            if (state := self._states[slot]) and state.on_logits:
                state.on_logits(int(draws["number"][row]), logits[row])
        self._draws["number"][slots] += 1
        self._accelerator.end_step()
        self._readback.put(drawn)
        self._unread.append([self._states[slot] for slot in slots])

    def read(self, *, everything: bool) -> list[ReplyState]:
        """Append the tokens that are due, or all, to their replies. Gives the replies that are done with them."""
        done: list[ReplyState] = []
        for drawn in self._readback.take(everything=everything):
            for state, (number, log_prob) in zip(self._unread.popleft(), drawn.tolist(), strict=False):
                if state is None or state.done:  # it was drawn before the host knew
                    continue
                if math.isnan(log_prob):
                    raise NonFiniteError(
                        "The model's logits are not finite, so there is nothing to sample from. Its weights may have "
                        "diverged, or it may need a higher --precision."
                    )
                state.append(int(number), log_prob)
                if state.done:
                    done.append(state)
        return done

    def _penalized(self, rows: np.ndarray, logits: Tensor) -> Tensor:
        """The logits under the repetition penalty, which counts only a reply's own tokens."""
        counts = self._draws["number"][rows, None]
        columns = np.arange(self._accelerator.round_size(max(1, int(counts.max()))))
        places = rows[:, None] * self._history.shape[1] + np.where(columns < counts, columns, 0)
        ids = self._history.view(-1).index_select(0, self._tensor(places.ravel())).view(places.shape)
        penalty = self._tensor(np.where(counts > 0, self._penalties[rows, None], np.float32(1)))
        logits = logits.float()
        before = logits.gather(1, ids)
        return logits.scatter(1, ids, torch.where(before > 0, before / penalty, before * penalty))

    def _places(self, slots: Sequence[int], size: int, *, back: int) -> Tensor:
        places = np.zeros(size, np.int64)
        places[: len(slots)] = np.multiply(slots, self._history.shape[1]) + self._draws["number"][slots] - back
        return self._tensor(places)

    def _reserve(self, column: int) -> None:
        """Make room for all slots, and for that column of the history."""
        slots, length = self._history.shape
        if len(self._states) > slots or column >= length:
            more = max(0, (1 << (len(self._states) - 1).bit_length()) - slots)
            self._history = F.pad(self._history, (0, max(0, (1 << column.bit_length()) - length), 0, more))
            self._draws = np.resize(self._draws, slots + more)
            self._penalties = np.resize(self._penalties, slots + more)

    def _tensor(self, array: np.ndarray) -> Tensor:
        return self._send(torch.from_numpy(array))
