"""The arithmetic of PPO and GRPO, as functions of tensors.

PPO: Schulman et al. 2017, with GAE (Schulman et al. 2015) and the per-token KL penalty of Ziegler et al. 2019.
GRPO: Shao et al. 2024, with DAPO's two clips and token-level mean (Yu et al. 2025).
"""

import math

import torch
from torch import Tensor

# Keeps a group whose rewards differ only by rounding from getting advantages of full size.
_SMALLEST_SPREAD = 1e-4


def token_rewards(score: float, log_ratios: Tensor, kl_weight: float) -> Tensor:
    """Each token pays for its log(policy / reference), and the last earns the score. log_ratios: (tokens,)."""
    rewards = -kl_weight * log_ratios
    rewards[-1] += score
    return rewards


def generalised_advantages(rewards: Tensor, values: Tensor, gamma: float, lam: float) -> Tensor:
    """GAE over one reply, after which nothing more is earned. values[t] is taken before token t. All: (tokens,)."""
    errors = rewards + gamma * torch.cat([values[1:], values.new_zeros(1)]) - values
    advantages, later = [], 0.0
    for error in reversed(errors.tolist()):
        later = error + gamma * lam * later
        advantages.append(later)
    return torch.tensor(advantages[::-1], dtype=values.dtype)


def whitened(advantages: Tensor) -> Tensor:
    """With a mean of 0 and a variance of 1. advantages: (tokens,)."""
    centred = advantages.double() - advantages.double().mean()
    return (centred / (centred.square().mean() + 1e-8).sqrt()).to(advantages.dtype)


def group_advantages(rewards: Tensor, *, scale: bool) -> Tensor:
    """How much better each reply is than its group's mean; exactly 0 if all are equal. rewards: (replies,)."""
    if rewards.min() == rewards.max():
        return torch.zeros_like(rewards)
    centred = rewards - rewards.mean()
    return centred / (rewards.std() + _SMALLEST_SPREAD) if scale else centred


def clipped_policy_losses(
    log_probs: Tensor, old_log_probs: Tensor, advantages: Tensor, low: float, high: float
) -> tuple[Tensor, Tensor]:
    """Each token's -min(ratio * A, clip(ratio, 1 - low, 1 + high) * A), and whether the clip acts. All: (tokens,)."""
    ratios = (log_probs - old_log_probs).exp()
    plain, clipped = -advantages * ratios, -advantages * ratios.clamp(1 - low, 1 + high)
    is_clipped = clipped > plain
    return torch.where(is_clipped, clipped, plain), is_clipped


def clipped_value_losses(values: Tensor, old_values: Tensor, returns: Tensor, clip: float) -> Tensor:
    """Half the squared error of each value, or of the value kept within `clip` of its old one if that is larger."""
    errors = (values - returns).square()
    if clip:
        errors = torch.maximum(errors, (old_values + (values - old_values).clamp(-clip, clip) - returns).square())
    return errors / 2


def kl_estimates(log_probs: Tensor, reference_log_probs: Tensor) -> Tensor:
    """r - log r - 1 with r = reference / policy: never negative, and KL(policy, reference) on average."""
    log_ratios = reference_log_probs - log_probs
    return log_ratios.expm1() - log_ratios


def explained_variance(values: Tensor, returns: Tensor) -> float:
    """1 for a perfect critic, 0 for a constant one, and NaN if the returns don't vary."""
    spread = float(returns.var()) if len(returns) > 1 else 0.0
    return 1 - float((returns - values).var()) / spread if spread else math.nan
