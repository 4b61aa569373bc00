"""Tokens' log-probabilities beside those of the likeliest tokens in their place, at temperature 1."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from instep.lm.model import LanguageModel


@dataclass(frozen=True)
class ScoredToken:
    """A token with its log-probability, and the tokens that the model finds likeliest in its place."""

    id: int
    log_prob: float
    likeliest: dict[int, float]
    """Their log-probabilities by id, the likeliest first."""


def score_logits(policy: LanguageModel, logits: Tensor, ids: Sequence[int], top: int) -> list[ScoredToken]:
    """logits: (tokens, vocabulary), with a row for each id."""
    world = policy.engine.world
    log_probs = logits.float().log_softmax(1)
    own = log_probs.gather(1, world.accelerator.send(torch.tensor(ids)[:, None], world.device))[:, 0]
    values, indices = log_probs.topk(min(top, log_probs.shape[1]))
    rows = zip(ids, own.tolist(), indices.tolist(), values.tolist(), strict=True)
    return [ScoredToken(token, value, dict(zip(*likeliest, strict=True))) for token, value, *likeliest in rows]


def score_sequence(policy: LanguageModel, ids: Sequence[int], start: int, top: int) -> list[ScoredToken]:
    """The sequence's tokens from `start` on, which is at least 1, by training's forward pass. Every rank calls it."""
    if start >= len(ids):
        return []
    return policy.engine.map([ids], partial(_score, policy, start, top), divided=False)[0]


def _score(
    policy: LanguageModel, start: int, top: int, model: nn.Module, sequences: Sequence[Sequence[int]]
) -> list[list[ScoredToken]]:
    [ids] = sequences
    scored: list[ScoredToken] = []
    for logits in policy.forward.logits(model, np.array(ids), start):
        at = start + len(scored)
        scored += score_logits(policy, logits, ids[at : at + len(logits)], top)
    return [scored]
