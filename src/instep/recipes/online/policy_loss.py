"""The policy's loss on a micro-batch. PPO and every loss of GRPO go through `policy_sums`."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from instep.lm.model import LanguageModel
from instep.rl.episodes import EpisodeBatch
from instep.rl.losses import kl_estimates, sum_of_reply_means, truncated_importance_weights

TokenLosses = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]
"""Takes new and old log-probabilities and advantages. Gives the losses, and where a clip acts. All: (tokens,)."""


def policy_sums(
    policy: LanguageModel,
    model: Any,
    batch: EpisodeBatch,
    token_losses: TokenLosses,
    *,
    temperature: float,
    kl_weight: float = 0.0,
    by_reply: bool = False,
    importance_cap: float | None = None,
) -> dict[str, Tensor]:
    """The loss and its metrics, summed over the micro-batch's tokens.

    With `by_reply` the loss is the sum of each reply's mean, so that a long reply counts no more than a short one.
    `importance_cap` is for a sampler whose probabilities are not the trainer's: it weights each token's policy loss.
    """
    found = policy.forward.token_log_probs(model, batch.micro, temperature=temperature, entropy=True)
    log_probs = found.log_probs
    assert found.entropy is not None
    old = log_probs.detach() if batch.episodes[0].old_log_probs is None else batch.tokens("old_log_probs")
    sampled = batch.tokens("sampled_log_probs")

    def total(losses: Tensor) -> Tensor:
        return sum_of_reply_means(losses, [episode.length for episode in batch.episodes]) if by_reply else losses.sum()

    losses, is_clipped = token_losses(log_probs, old, batch.tokens("advantages"))
    capped = {}
    if importance_cap is not None:
        weights = truncated_importance_weights(old, sampled, importance_cap)
        losses, capped = losses * weights, {"importance_capped": (weights >= importance_cap).float().sum()}
    loss = total(losses)
    if kl_weight:
        loss = loss + kl_weight * total(kl_estimates(log_probs, batch.tokens("reference_log_probs")))
    return {
        "loss": loss,
        "entropy": found.entropy.sum(),
        "clip_fraction": is_clipped.float().sum(),
        "sampler_gap": (old - sampled).abs().sum(),
        **capped,
    }
