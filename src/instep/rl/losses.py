"""The arithmetic of PPO and GRPO, as functions of tensors.

PPO: Schulman et al. 2017, with GAE (Schulman et al. 2015) and the per-token KL penalty of Ziegler et al. 2019.
GRPO: Shao et al. 2024, with DAPO's two clips and token-level mean (Yu et al. 2025).
"""

import math

import torch
from torch import Tensor

_STD_EPSILON = 1e-4
"""Keeps a group whose rewards differ only by rounding from getting advantages of full size."""


def token_rewards(score: float, log_ratios: Tensor, kl_weight: float) -> Tensor:
    """PPO's reward for each token: the KL penalty, plus the score on the last.

    log_ratios: log(policy / reference), as (tokens,).
    """
    rewards = -kl_weight * log_ratios
    rewards[-1] += score
    return rewards


def generalised_advantages(rewards: Tensor, values: Tensor, gamma: float, lam: float) -> Tensor:
    """GAE(gamma, lambda) over one reply, after whose last token the value is 0.

    delta[t] = r[t] + gamma * V[t + 1] - V[t], and A[t] = delta[t] + gamma * lambda * A[t + 1]. values[t] is taken
    before token t. All: (tokens,).
    """
    deltas = rewards + gamma * torch.cat([values[1:], values.new_zeros(1)]) - values
    advantages, advantage = [], 0.0
    for delta in reversed(deltas.tolist()):
        advantage = delta + gamma * lam * advantage
        advantages.append(advantage)
    return torch.tensor(advantages[::-1], dtype=values.dtype)


def whitened(advantages: Tensor) -> Tensor:
    """The advantages with a mean of 0 and a variance of 1. advantages: (tokens,)."""
    centred = advantages.double() - advantages.double().mean()
    return (centred / (centred.square().mean() + 1e-8).sqrt()).to(advantages.dtype)


def group_advantages(rewards: Tensor, *, scale: bool) -> Tensor:
    """GRPO's advantages: each reward less its group's mean, and with `scale` over the standard deviation.

    They are exactly 0 if all rewards are equal. rewards: (replies,).
    """
    if rewards.min() == rewards.max():
        return torch.zeros_like(rewards)
    centred = rewards - rewards.mean()
    return centred / (rewards.std() + _STD_EPSILON) if scale else centred


def clipped_policy_losses(
    log_probs: Tensor, old_log_probs: Tensor, advantages: Tensor, low: float, high: float
) -> tuple[Tensor, Tensor]:
    """PPO's clipped surrogate loss for each token, and whether the clip acts on it.

    The loss is -min(ratio * A, clip(ratio, 1 - low, 1 + high) * A), with ratio = policy / old policy. All: (tokens,).
    """
    ratios = (log_probs - old_log_probs).exp()
    unclipped, clipped = -advantages * ratios, -advantages * ratios.clamp(1 - low, 1 + high)
    is_clipped = clipped > unclipped
    return torch.where(is_clipped, clipped, unclipped), is_clipped


def clipped_value_losses(values: Tensor, old_values: Tensor, returns: Tensor, clip: float) -> Tensor:
    """PPO's clipped value loss for each token. A `clip` of 0 turns clipping off.

    It is half the squared error of the value, or of the value kept within `clip` of its old one if that is larger.
    """
    errors = (values - returns).square()
    if clip:
        errors = torch.maximum(errors, (old_values + (values - old_values).clamp(-clip, clip) - returns).square())
    return errors / 2


def kl_estimates(log_probs: Tensor, reference_log_probs: Tensor) -> Tensor:
    """GRPO's KL estimator (k3) for each token: r - log r - 1, with r = reference / policy.

    It is never negative, and its mean over the policy's samples is KL(policy, reference).
    """
    log_ratios = reference_log_probs - log_probs
    return log_ratios.expm1() - log_ratios


def explained_variance(values: Tensor, returns: Tensor) -> float:
    """1 - Var(returns - values) / Var(returns): 1 for a perfect critic, 0 for a constant one. NaN for equal returns."""
    variance = float(returns.var()) if len(returns) > 1 else 0.0
    return 1 - float((returns - values).var()) / variance if variance else math.nan
