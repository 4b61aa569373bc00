"""Token sampling: from a batch of logits to each reply's next token, on the device and without sorting.

Tokens are drawn by the Gumbel-max trick, in its exponential form: argmax(p / E) with E ~ Exp(1) is argmax(log p + G)
with the Gumbel noise G = -log E. Rounding changes the result only in a near tie. One uniform number along the
cumulative distribution would be cheaper, but there rounding shifts the edges of all the unlikely tokens, and replies
would depend on who shares the batch.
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
from instep.lm.sampling.state import ReplyState

_BLOCK = 64
"""A block of tokens is drawn first, then a token in it. So 192 random numbers serve a vocabulary of 262,144."""


class TokenSampler:
    """Applies the repetition penalty, temperature, top-k and top-p to logits, and appends the tokens that it draws."""

    def __init__(
        self,
        settings: Sampling,
        world: World,
        on_token: Callable[[int], None] | None = None,
        after_step: Callable[[], None] | None = None,
    ) -> None:
        self._settings, self._world = settings, world
        self._on_token, self._after_step = on_token, after_step
        self._stop_ids = frozenset(settings.stop_ids)

    def extend(self, states: Sequence[ReplyState], logits: Tensor) -> None:
        """Add a token to each reply that is not done. logits: (replies and then any padding, vocabulary)."""
        settings = self._settings
        logits = logits.float()
        log_probs = _tempered(logits, settings.temperature).log_softmax(1)
        scores = log_probs
        if settings.repetition_penalty != 1:
            scores = _tempered(self._penalized(states, logits), settings.temperature).log_softmax(1)
        tokens = self._draw(states, scores) if settings.temperature else scores.argmax(1, keepdim=True)
        # One tensor, so that the host waits once. fp32 holds any token id exactly.
        chosen = torch.cat([tokens.float(), log_probs.gather(1, tokens)], dim=1)
        self._world.accelerator.end_step()
        for state, (token, log_prob) in zip(states, chosen.cpu().tolist(), strict=False):
            if state.done:
                continue
            if math.isnan(log_prob):
                raise NonFiniteError(
                    "The model's logits are not finite, so there is nothing to sample from. Its weights may have "
                    "diverged, or it may need a higher --precision."
                )
            state.ids.append(int(token))
            state.log_probs.append(log_prob)
            state.ended = state.ids[-1] in self._stop_ids
            if self._on_token:
                self._on_token(state.ids[-1])
        if self._after_step:
            self._after_step()

    def _draw(self, states: Sequence[ReplyState], log_probs: Tensor) -> Tensor:
        """One token for each row, under top-k and top-p. (batch, vocabulary) gives (batch, 1).

        Top-p is rejection sampling. A token is outside the nucleus if likelier ones fill it. Those then hold the whole
        nucleus, so drawing again among them is exact, and about halves what is left outside.
        """
        batch_size, vocabulary = log_probs.shape
        mass = log_probs.exp()
        if 0 < self._settings.top_k < vocabulary:
            mass.mul_(log_probs >= log_probs.topk(self._settings.top_k).values[:, -1:])

        def draw(candidates: Tensor, attempt: int) -> Tensor:
            noise = self._send(_noise(states, batch_size, _levels(vocabulary), attempt))
            return _gumbel_max(candidates, noise).clamp_(max=vocabulary - 1)

        tokens = draw(mass, 0)
        if self._settings.top_p == 1:
            return tokens
        nucleus = mass.sum(1, keepdim=True) * self._settings.top_p
        for attempt in count(1):
            mass.mul_(mass > mass.gather(1, tokens))
            outside = mass.sum(1, keepdim=True) >= nucleus.clamp(min=torch.finfo(torch.float32).tiny)
            if not outside.any():
                break
            tokens = torch.where(outside, draw(mass, attempt), tokens)
        return tokens

    def _penalized(self, states: Sequence[ReplyState], logits: Tensor) -> Tensor:
        """The logits under the repetition penalty, which counts only a reply's own tokens."""
        length = self._world.accelerator.round_size(max(1, *(len(state.ids) for state in states)))
        used = np.zeros((len(logits), length), np.int64)
        penalties = np.ones((len(logits), 1), np.float32)
        for index, state in enumerate(states):
            if state.ids:
                penalties[index] = self._settings.repetition_penalty
                used[index] = state.ids[0]  # as padding
                used[index, : len(state.ids)] = state.ids
        ids, penalty = self._send(used), self._send(penalties)
        before = logits.gather(1, ids)
        return logits.scatter(1, ids, torch.where(before > 0, before / penalty, before * penalty))

    def _send(self, array: np.ndarray) -> Tensor:
        return self._world.accelerator.send(torch.from_numpy(array), self._world.device)


def _tempered(logits: Tensor, temperature: float) -> Tensor:
    return logits if temperature in (0, 1) else logits / temperature


def _levels(vocabulary: int) -> int:
    """How many draws among `_BLOCK` candidates it takes to reach one token."""
    return 1 if vocabulary <= _BLOCK else 1 + _levels(math.ceil(vocabulary / _BLOCK))


def _gumbel_max(mass: Tensor, noise: Tensor) -> Tensor:
    """An index drawn in proportion to `mass`. (batch, candidates) and (batch, levels, _BLOCK) give (batch, 1)."""
    if mass.shape[1] <= _BLOCK:
        return (mass / noise[:, 0, : mass.shape[1]]).argmax(1, keepdim=True)
    padding = -mass.shape[1] % _BLOCK
    blocks = (F.pad(mass, (0, padding)) if padding else mass).unflatten(1, (-1, _BLOCK))
    block = _gumbel_max(blocks.sum(2), noise[:, 1:])
    return block * _BLOCK + _gumbel_max(blocks.gather(1, block[:, :, None].expand(-1, 1, _BLOCK))[:, 0], noise)


def _noise(states: Sequence[ReplyState], batch_size: int, levels: int, attempt: int) -> np.ndarray:
    """The Gumbel noise, as Exp(1) numbers. They are a hash of seed and position, and so the same on every device."""
    starts = np.zeros((batch_size, 2), np.uint64)
    starts[: len(states)] = [(state.seed, len(state.ids) << 32 | attempt) for state in states]
    streams = _splitmix64(starts[:, :1] ^ _splitmix64(starts[:, 1:]))
    bits = _splitmix64(streams + _splitmix64(np.arange(levels * _BLOCK, dtype=np.uint64)))
    uniform = ((bits >> np.uint64(12)).astype(np.float64) + 0.5) / 2**52
    return -np.log(uniform).astype(np.float32).reshape(batch_size, levels, _BLOCK)


def _splitmix64(bits: np.ndarray) -> np.ndarray:
    """SplitMix64's step: a one-to-one map after which neighbouring numbers look unrelated."""
    bits = bits + np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))
