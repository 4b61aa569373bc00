"""The losses of `dpo`. Each takes tensors of (pairs, 2), with the chosen side first, and gives (pairs,)."""

import torch.nn.functional as F
from torch import Tensor

_HIGHEST_LOG_PROB = -1e-6
"""A certain reply would have infinite odds."""


def sigmoid_losses(rewards: Tensor, *, margin: float, label_smoothing: float) -> Tensor:
    """DPO's loss, and with a margin SimPO's (Meng et al., 2024).

    Label smoothing takes that fraction of it with the sides exchanged.
    """
    leads = rewards[:, 0] - rewards[:, 1] - margin
    return -(1 - label_smoothing) * F.logsigmoid(leads) - label_smoothing * F.logsigmoid(-leads)


def ipo_losses(log_ratios: Tensor, lengths: Tensor, *, beta: float) -> Tensor:
    """IPO's loss (Azar et al., 2023), from the policy's log-probability of each reply less the reference's.

    It is per token, unlike the paper's formula: a square of sums would grow with the replies' lengths.
    """
    means = log_ratios / lengths
    return (means[:, 0] - means[:, 1] - 1 / (2 * beta)).square()


def orpo_losses(mean_log_probs: Tensor, *, beta: float) -> Tensor:
    """The odds-ratio term of ORPO's loss (Hong et al., 2024), from the mean log-probability of each reply's tokens."""
    log_odds = mean_log_probs - (-mean_log_probs.clamp(max=_HIGHEST_LOG_PROB).expm1()).log()
    return -beta * F.logsigmoid(log_odds[:, 0] - log_odds[:, 1])
