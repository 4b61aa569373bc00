"""The check that the server has the policy's weights: both compute the log-probabilities of the same few replies.

Status 200 proves nothing, since a server can take weights and go on with others.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from instep.data.tokenized.sequence import TokenSequence
from instep.errors import InputError
from instep.lm.model import LanguageModel
from instep.text import counted

_CLEARLY_NEARER = 3
"""Rounding leaves the server about equally far from two sets of weights that it can't tell apart."""
_UNCHANGED_STEPS = 2
"""Below fp32, where the trainer's rounding may tip in one step and the server's not."""
_ROUNDING = 1e-4
"""In nats a token. A smaller gap says nothing, even in fp32."""


class WeightsCheck:
    """A probe of fixed replies, with the trainer's log-probabilities for them under each set of weights so far.

    One update moves those less than any tolerance could allow. So a stale server is one that is nearer to the past or,
    where rounding hides even that, one that does not move at all.
    """

    def __init__(
        self, policy: LanguageModel, probe: Sequence[tuple[Sequence[int], Sequence[int]]], subject: str
    ) -> None:
        """The probe is prompts with their replies. `subject` names the server."""
        self._policy, self._subject = policy, subject
        self.sequences = [[*prompt, *reply] for prompt, reply in probe]
        self._lengths = [len(reply) for _, reply in probe]
        self._history: dict[int, np.ndarray] = {}
        """By the number of updates."""
        self._last_found, self._found_since = np.empty(0), 0

    def require_current(self, scores: Sequence[Sequence[float]], tolerance: float, advice: str) -> None:
        """`scores` are the server's for `sequences`. Every rank calls it."""
        found = np.concatenate([row[-length:] for row, length in zip(scores, self._lengths, strict=True)])
        now = self._policy.engine.steps
        self._history[now] = expected = self._log_probs(1.0)
        gaps = {updates: _gap(found, earlier) for updates, earlier in self._history.items()}
        nearest = min(reversed(gaps), key=gaps.__getitem__)
        if gaps[now] > max(_ROUNDING, _CLEARLY_NEARER * gaps[nearest]):
            ago = counted(now - nearest, "update")
            raise self._stale(
                f"are {gaps[now]:.2g} nats a token from the trainer's, and {gaps[nearest]:.2g} from those of {ago} ago"
            )
        steps = 1 if self._policy.engine.precision == "fp32" else _UNCHANGED_STEPS
        if self._stands_still(found, steps):
            raise self._stale(f"have not changed by a bit in {counted(steps, 'step')}, while the trainer's have")
        # Unlikely tokens have larger rounding errors, and the probe's become unlikely as the policy moves on.
        first = next(iter(self._history.values()))
        growth = -float(expected.mean()) / max(1.0, -float(first.mean()))
        if not gaps[now] <= (allowed := tolerance * max(1.0, growth)):
            raise InputError(
                f"{self._subject} does not compute the policy: its log-probabilities are {gaps[now]:.2g} nats a token "
                f"from the trainer's, where --rollout-tolerance allows {allowed:.2g}. {advice}"
            )

    def require_temperature(self, sampled: Sequence[float], temperature: float) -> None:
        """`sampled` are the log-probabilities that came with the probe's replies. Every rank calls it."""
        found = np.array(sampled)
        tempered, raw = (_gap(found, self._log_probs(each)) for each in (temperature, 1.0))
        if tempered > max(_ROUNDING, _CLEARLY_NEARER * raw):
            raise InputError(
                f"{self._subject} gives log-probabilities from before the temperature, and --temperature is "
                f"{temperature:g}. Start vLLM with --logprobs-mode processed_logprobs."
            )

    def _stands_still(self, found: np.ndarray, steps: int) -> bool:
        """Whether the server's are exactly as they were, though so many steps have moved the trainer's."""
        if not np.array_equal(found, self._last_found):
            self._last_found, self._found_since = found, self._policy.engine.steps
        since = [each for updates, each in self._history.items() if updates >= self._found_since]
        moves = sum(_gap(before, after) > _ROUNDING for before, after in pairwise(since))
        # A forward pass that does not repeat moves without any update.
        return moves >= steps and _gap(since[-1], self._log_probs(1.0)) <= _ROUNDING

    def _stale(self, finding: str) -> InputError:
        return InputError(
            f"{self._subject} has stale weights. It took the new ones without an error, but its log-probabilities "
            f"{finding}. Read its log, see that its precision is not below the trainer's, and restart it. The same "
            "command continues."
        )

    def _log_probs(self, temperature: float) -> np.ndarray:
        forward = self._policy.forward

        def compute(model: Any, rows: list[TokenSequence]) -> Sequence[Tensor]:
            log_probs = forward.token_log_probs(model, forward.load(rows), temperature=temperature).log_probs
            return log_probs.float().split([int(row.weights.sum()) for row in rows])

        rows = [
            TokenSequence(np.array(ids), (np.arange(len(ids)) >= len(ids) - length).astype(np.float32))
            for ids, length in zip(self.sequences, self._lengths, strict=True)
        ]
        return torch.cat(self._policy.engine.map(rows, compute, cost=lambda row: len(row.ids))).numpy()


def _gap(found: np.ndarray, expected: np.ndarray) -> float:
    return float(np.abs(found - expected).mean())
