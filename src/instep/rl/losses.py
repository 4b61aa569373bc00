"""The arithmetic of PPO, GRPO and their variants, as functions of tensors.

PPO: Schulman et al. 2017, with GAE (Schulman et al. 2015) and the per-token KL penalty of Ziegler et al. 2019.
GRPO: Shao et al. 2024, with DAPO's two clips and token-level mean (Yu et al. 2025).
Dr. GRPO (Liu et al. 2025) is GRPO's loss on unscaled advantages, over a constant number of tokens.

A tensor of (tokens,) holds the policy's own tokens of some replies, one reply after another. `lengths` divides it.
"""

import math
from collections.abc import Sequence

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


def leave_one_out_advantages(rewards: Tensor, *, scale: bool) -> Tensor:
    """RLOO's advantages: each reward less the mean of its group's other rewards. rewards: (replies,).

    Of n replies, that is n / (n - 1) times the distance from the mean of all.
    """
    return group_advantages(rewards, scale=scale) * len(rewards) / max(len(rewards) - 1, 1)


def clipped_policy_losses(
    log_probs: Tensor, old_log_probs: Tensor, advantages: Tensor, low: float, high: float
) -> tuple[Tensor, Tensor]:
    """PPO's clipped surrogate loss for each token, and whether the clip acts on it.

    The loss is -min(ratio * A, clip(ratio, 1 - low, 1 + high) * A), with ratio = policy / old policy. All: (tokens,).
    """
    return _clipped_surrogate(log_probs - old_log_probs, advantages, low, high)


def gspo_losses(
    log_probs: Tensor, old_log_probs: Tensor, advantages: Tensor, lengths: Sequence[int], low: float, high: float
) -> tuple[Tensor, Tensor]:
    """GSPO (Zheng et al. 2025): the clipped loss, with the geometric mean of a reply's ratios for each of its tokens.

    So the clip acts on whole replies. All tensors: (tokens,).
    """
    replies = (log_probs - old_log_probs).split(list(lengths))
    return _clipped_surrogate(torch.cat([reply.mean().expand_as(reply) for reply in replies]), advantages, low, high)


def rloo_losses(
    log_probs: Tensor, old_log_probs: Tensor, advantages: Tensor, lengths: Sequence[int], low: float, high: float
) -> tuple[Tensor, Tensor]:
    """RLOO (Ahmadian et al. 2024): a reply is one action, whose ratio is the product of its tokens'.

    Each token has its reply's loss. The paper is on-policy, where the clip never acts. All tensors: (tokens,).
    """
    replies = (log_probs - old_log_probs).split(list(lengths))
    return _clipped_surrogate(torch.cat([reply.sum().expand_as(reply) for reply in replies]), advantages, low, high)


def cispo_losses(
    log_probs: Tensor, old_log_probs: Tensor, advantages: Tensor, low: float, high: float
) -> tuple[Tensor, Tensor]:
    """CISPO (MiniMax 2025): -clip(ratio, 1 - low, 1 + high) * A * log p, with no gradient through the ratio.

    The clip limits a token's weight, where PPO's takes its gradient away. All: (tokens,).
    """
    ratios = (log_probs.detach() - old_log_probs).exp()
    weights = ratios.clamp(1 - low, 1 + high)
    return -weights * advantages * log_probs, weights != ratios


def truncated_importance_weights(old_log_probs: Tensor, sampled_log_probs: Tensor, cap: float) -> Tensor:
    """min(trainer's probability / sampler's, cap): corrects for an outside sampler, at bounded variance. (tokens,)."""
    return (old_log_probs - sampled_log_probs).exp().clamp(max=cap)


def sum_of_reply_means(losses: Tensor, lengths: Sequence[int]) -> Tensor:
    """The sum over the replies of each one's mean loss. losses: (tokens,)."""
    return torch.stack([reply.mean() for reply in losses.split(list(lengths))]).sum()


def _clipped_surrogate(log_ratios: Tensor, advantages: Tensor, low: float, high: float) -> tuple[Tensor, Tensor]:
    ratios = log_ratios.exp()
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
