"""From a batch of logits to each row's next token, on the device and without sorting.

A token is drawn by a race: each candidate gets an exponential clock, and the highest probability / clock wins. Rounding
changes the winner only in a near tie. One uniform number along the cumulative distribution would be cheaper, but there
rounding shifts the edges of all the unlikely tokens, and replies would depend on who shares the batch.
"""

import math
from collections.abc import Callable, Sequence
from itertools import count

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from instep.distributed.world import World
from instep.engine.report import NonFiniteError
from instep.lm.sampling.interface import Sampling
from instep.lm.sampling.state import Row

# Blocks of tokens race first, then the tokens of the winning block: 192 clocks serve a vocabulary of 262,144.
_BLOCK = 64


class Chooser:
    def __init__(
        self,
        settings: Sampling,
        world: World,
        on_token: Callable[[int], None] | None = None,
        after_pass: Callable[[], None] | None = None,
    ) -> None:
        self._settings, self._world, self._on_token, self._after_pass = settings, world, on_token, after_pass
        self._stop_ids = frozenset(settings.stop_ids)

    def extend(self, rows: Sequence[Row], logits: Tensor) -> None:
        """Add a token to each row that is not done. logits: (rows and then any padding, vocabulary)."""
        settings = self._settings
        logits = logits.float()
        log_probs = _tempered(logits, settings.temperature).log_softmax(1)
        scores = log_probs
        if settings.repetition_penalty != 1:
            scores = _tempered(self._penalized(rows, logits), settings.temperature).log_softmax(1)
        tokens = self._draw(rows, scores) if settings.temperature else scores.argmax(1, keepdim=True)
        # One tensor, so that the host waits once. fp32 holds any token id exactly.
        chosen = torch.cat([tokens.float(), log_probs.gather(1, tokens)], dim=1)
        self._world.accelerator.end_step()
        for row, (token, log_prob) in zip(rows, chosen.cpu().tolist(), strict=False):
            if row.done:
                continue
            if math.isnan(log_prob):
                raise NonFiniteError(
                    "The model's logits are not finite, so there is nothing to sample from. Its weights may have "
                    "diverged, or it may need a higher --precision."
                )
            row.ids.append(int(token))
            row.log_probs.append(log_prob)
            row.ended = row.ids[-1] in self._stop_ids
            if self._on_token:
                self._on_token(row.ids[-1])
        if self._after_pass:
            self._after_pass()

    def _draw(self, rows: Sequence[Row], log_probs: Tensor) -> Tensor:
        (height, vocabulary), settings = log_probs.shape, self._settings
        mass = log_probs.exp()
        if 0 < settings.top_k < vocabulary:
            mass.mul_(log_probs >= log_probs.topk(settings.top_k).values[:, -1:])

        def draw(candidates: Tensor, attempt: int) -> Tensor:
            clocks = self._send(_clocks(rows, height, _rounds(vocabulary), attempt))
            return _race(candidates, clocks).clamp_(max=vocabulary - 1)

        tokens = draw(mass, 0)
        if settings.top_p == 1:
            return tokens
        # A token is outside the nucleus if likelier ones fill it. Those then hold the whole nucleus, so drawing again
        # among them is exact, and about halves what is left outside.
        nucleus = mass.sum(1, keepdim=True) * settings.top_p
        for attempt in count(1):
            mass.mul_(mass > mass.gather(1, tokens))
            outside = mass.sum(1, keepdim=True) >= nucleus.clamp(min=torch.finfo(torch.float32).tiny)
            if not outside.any():
                break
            tokens = torch.where(outside, draw(mass, attempt), tokens)
        return tokens

    def _penalized(self, rows: Sequence[Row], logits: Tensor) -> Tensor:
        width = self._world.accelerator.round_size(max(1, *(len(row.ids) for row in rows)))
        said, penalties = np.zeros((len(logits), width), np.int64), np.ones((len(logits), 1), np.float32)
        for index, row in enumerate(rows):
            if row.ids:
                said[index], penalties[index] = row.ids[0], self._settings.repetition_penalty
                said[index, : len(row.ids)] = row.ids
        ids, penalty = self._send(said), self._send(penalties)
        before = logits.gather(1, ids)
        return logits.scatter(1, ids, torch.where(before > 0, before / penalty, before * penalty))

    def _send(self, array: np.ndarray) -> Tensor:
        return self._world.accelerator.send(torch.from_numpy(array), self._world.device)


def _tempered(logits: Tensor, temperature: float) -> Tensor:
    return logits if temperature in (0, 1) else logits / temperature


def _rounds(vocabulary: int) -> int:
    return 1 if vocabulary <= _BLOCK else 1 + _rounds(-(-vocabulary // _BLOCK))


def _race(mass: Tensor, clocks: Tensor) -> Tensor:
    """An index drawn in proportion to `mass`. (rows, candidates) and (rows, rounds, _BLOCK) give (rows, 1)."""
    if mass.shape[1] <= _BLOCK:
        return (mass / clocks[:, 0, : mass.shape[1]]).argmax(1, keepdim=True)
    padding = -mass.shape[1] % _BLOCK
    blocks = (F.pad(mass, (0, padding)) if padding else mass).unflatten(1, (-1, _BLOCK))
    block = _race(blocks.sum(2), clocks[:, 1:])
    return block * _BLOCK + _race(blocks.gather(1, block[:, :, None].expand(-1, 1, _BLOCK))[:, 0], clocks)


def _clocks(rows: Sequence[Row], height: int, rounds: int, attempt: int) -> np.ndarray:
    """Exponential numbers that are a hash of each row's seed and position, and so the same on every device."""
    starts = np.zeros((height, 2), np.uint64)
    starts[: len(rows)] = [(row.seed, len(row.ids) << 32 | attempt) for row in rows]
    streams = _mixed(starts[:, :1] ^ _mixed(starts[:, 1:]))
    bits = _mixed(streams + _mixed(np.arange(rounds * _BLOCK, dtype=np.uint64)))
    uniform = ((bits >> np.uint64(12)).astype(np.float64) + 0.5) / 2**52
    return -np.log(uniform).astype(np.float32).reshape(height, rounds, _BLOCK)


def _mixed(bits: np.ndarray) -> np.ndarray:
    """SplitMix64's step: a one-to-one map after which neighbouring numbers look unrelated."""
    bits = bits + np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))
