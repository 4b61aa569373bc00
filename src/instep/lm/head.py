"""The output layer at trained positions only, in chunks, so that a pass's full logits never exist."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


@dataclass(frozen=True)
class LogitTransform:
    """What a model does to its logits outside the output layer."""

    scale: float = 1.0
    soft_cap: float | None = None

    @classmethod
    def of(cls, config: Any) -> "LogitTransform":
        """A reading of the usual settings. The probe checks it against the model."""

        def setting(name: str) -> Any:
            return getattr(config, name, None)

        scale = (setting("logit_scale") or setting("lm_head_multiplier") or 1) / (setting("logits_scaling") or 1)
        return cls(scale, setting("final_logit_softcapping"))


def weighted_loss(
    hidden: Tensor, layer: nn.Linear, transform: LogitTransform, targets: Tensor, weights: Tensor, chunk: int
) -> tuple[Tensor, Tensor]:
    """The sum of -weight * log p(target), and each log p(target), which carries no gradient.

    hidden: (tokens, width). targets, weights: (tokens,). `chunk` tokens have logits at a time.
    """
    if torch.is_grad_enabled() and (hidden.requires_grad or layer.weight.requires_grad):
        return _LossWithGradients.apply(hidden, layer.weight, layer.bias, transform, targets, weights, chunk)
    pieces = zip(hidden.split(chunk), targets.split(chunk), strict=True)
    log_probs = torch.cat(
        [_log_softmax(rows, layer.weight, layer.bias, transform)[0].gather(1, ids[:, None]) for rows, ids in pieces]
    )[:, 0]
    return -(log_probs * weights).sum(), log_probs


def _log_softmax(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, transform: LogitTransform
) -> tuple[Tensor, Tensor | None]:
    """Log-probabilities in fp32, and under a soft cap its derivative."""
    logits = F.linear(hidden, weight, bias).float()
    if transform.soft_cap is None:
        return (logits if transform.scale == 1 else logits.mul_(transform.scale)).log_softmax(1), None
    squashed = logits.mul_(transform.scale / transform.soft_cap).tanh_()
    log_probs = (squashed * transform.soft_cap).log_softmax(1)
    return log_probs, squashed.square_().neg_().add_(1)


class _LossWithGradients(torch.autograd.Function):
    """The loss is linear in each log-probability, so a chunk's gradients can be taken while its logits are there.

    Backward then only scales them, and no logit is kept or computed twice.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        transform: LogitTransform,
        targets: Tensor,
        weights: Tensor,
        chunk: int,
    ) -> tuple[Tensor, Tensor]:
        log_probs, hidden_grads, weight_grad, bias_grad = [], [], None, None
        factors = (weights * transform.scale)[:, None]
        for rows, ids, factor in zip(*(t.split(chunk) for t in (hidden, targets[:, None], factors)), strict=True):
            slopes, cap_slopes = _log_softmax(rows, weight, bias, transform)
            log_probs.append(slopes.gather(1, ids))
            slopes.exp_().scatter_(1, ids, log_probs[-1].expm1())
            if cap_slopes is not None:
                slopes.mul_(cap_slopes)
            if ctx.needs_input_grad[2]:
                bias_grad = _added(bias_grad, (factor.T @ slopes)[0])
            slopes = slopes.to(weight.dtype)
            hidden_grads.append((slopes @ weight) * factor)
            if ctx.needs_input_grad[1]:
                weight_grad = _added(weight_grad, slopes.T @ (rows * factor).to(weight.dtype))
        ctx.gradients = (torch.cat(hidden_grads), weight_grad, bias_grad)
        chosen = torch.cat(log_probs)[:, 0]
        ctx.mark_non_differentiable(chosen)
        return -(chosen * weights).sum(), chosen

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        return (*(None if grad is None else grad.mul_(upstream) for grad in gradients), None, None, None, None)


def _added(total: Tensor | None, part: Tensor) -> Tensor:
    return part.float() if total is None else total.add_(part)
