"""The output layer at trained positions only, in chunks, so that a pass's full logits never exist."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from instep.lm.lora_rows import HeadParts

# Backward finds this many chunks' probabilities kept, which covers a whole pass on CPU. It computes the others again.
_KEPT_CHUNKS = 2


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

    def at(self, temperature: float) -> "LogitTransform":
        return LogitTransform(self.scale / temperature, self.soft_cap and self.soft_cap / temperature)


@dataclass(frozen=True)
class Head:
    """In all methods, hidden: (tokens, width). targets, weights and each token's results: (tokens,)."""

    parts: HeadParts
    transform: LogitTransform
    chunk: int
    """Tokens that have logits at a time."""

    def weighted_loss(self, hidden: Tensor, targets: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """The sum of -weight * log p(target), and each log p(target), which carries no gradient."""
        inputs = self._inputs(hidden)
        if _needs_gradient(inputs):
            return _LossWithGradients.apply(*inputs, self, targets, weights)
        log_probs, _ = self.log_probs(hidden, targets)
        return -(log_probs * weights).sum(), log_probs

    def log_probs(self, hidden: Tensor, targets: Tensor, *, entropy: bool = False) -> tuple[Tensor, Tensor | None]:
        """Each log p(target), for any loss, and if asked each distribution's entropy, which carries no gradient."""
        inputs = self._inputs(hidden)
        return _LogProbs.apply(*inputs, self, targets, entropy, _KEPT_CHUNKS if _needs_gradient(inputs) else 0)

    def _inputs(self, hidden: Tensor) -> "_Inputs":
        parts = self.parts
        hidden = hidden.to(parts.weight.dtype)
        changes = None if parts.row_changes is None else F.linear(hidden, parts.row_changes.to(hidden.dtype)).float()
        return _Inputs(hidden, parts.weight, parts.bias, changes)


class _Inputs(NamedTuple):
    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    changes: Tensor | None
    """(tokens, rows): what the few trained rows of a frozen layer add to their logits."""


def _needs_gradient(inputs: _Inputs) -> bool:
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in inputs)


class _Chunk:
    """The distributions of a few tokens, in fp32."""

    def __init__(self, head: Head, inputs: _Inputs, targets: Tensor, start: int) -> None:
        self.span = slice(start, start + head.chunk)
        self._targets, self._cap_slopes = targets[self.span, None], None
        scale, cap = head.transform.scale, head.transform.soft_cap
        logits = F.linear(inputs.hidden[self.span], inputs.weight, inputs.bias).float()
        if inputs.changes is not None and head.parts.row_ids is not None:
            logits.index_add_(1, head.parts.row_ids, inputs.changes[self.span])
        if cap is not None:
            squashed = logits.mul_(scale / cap).tanh_()
            logits = squashed * cap
            self._cap_slopes = squashed.square_().neg_().add_(1)
        elif scale != 1:
            logits.mul_(scale)
        self._all = logits.log_softmax(1)
        self.log_probs = self._all.gather(1, self._targets)[:, 0]

    def entropy(self) -> Tensor:
        return self._all.exp().mul_(self._all).sum(1).neg_()

    def slopes(self) -> Tensor:
        """The derivative of -log p(target) by each scaled logit. This uses the chunk up."""
        slopes = self._all.exp_().scatter_(1, self._targets, self.log_probs[:, None].expm1())
        return slopes if self._cap_slopes is None else slopes.mul_(self._cap_slopes)


class _Gradients:
    """Of the sum of -factor * log p(target) by each of the inputs, a chunk at a time."""

    def __init__(self, head: Head, inputs: _Inputs, wanted: tuple[bool, ...], factors: Tensor) -> None:
        self._row_ids, self._inputs, self._wanted = head.parts.row_ids, inputs, wanted
        self._factors = (factors * head.transform.scale)[:, None]
        self._hidden: list[Tensor] = []
        self._changes: list[Tensor] = []
        self._weight: Tensor | None = None
        self._bias: Tensor | None = None

    def add(self, chunk: _Chunk) -> None:
        slopes, factors, weight = chunk.slopes(), self._factors[chunk.span], self._inputs.weight
        if self._wanted[2]:
            self._bias = _added(self._bias, (factors.T @ slopes)[0])
        if self._wanted[3] and self._row_ids is not None:
            self._changes.append(slopes.index_select(1, self._row_ids) * factors)
        slopes = slopes.to(weight.dtype)
        self._hidden.append((slopes @ weight) * factors)
        if self._wanted[1]:
            rows = (self._inputs.hidden[chunk.span] * factors).to(weight.dtype)
            if self._weight is not None and self._weight.dtype == weight.dtype:
                self._weight.addmm_(slopes.T, rows)
            else:
                self._weight = _added(self._weight, slopes.T @ rows)

    def result(self) -> tuple[Tensor | None, ...]:
        return torch.cat(self._hidden), self._weight, self._bias, torch.cat(self._changes) if self._changes else None


class _LossWithGradients(torch.autograd.Function):
    """The loss is linear in each log-probability, so a chunk's gradients can be taken while its logits are there.

    Backward then only scales them, and no logit is kept or computed twice.
    """

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor]:
        inputs, (head, targets, weights) = _Inputs(*arguments[:4]), arguments[4:]
        gradients, log_probs = _Gradients(head, inputs, ctx.needs_input_grad, weights), []
        for start in range(0, len(targets), head.chunk):
            chunk = _Chunk(head, inputs, targets, start)
            log_probs.append(chunk.log_probs)
            gradients.add(chunk)
            del chunk
        ctx.gradients, chosen = gradients.result(), torch.cat(log_probs)
        ctx.mark_non_differentiable(chosen)
        return -(chosen * weights).sum(), chosen

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        return (*(None if grad is None else grad.mul_(upstream) for grad in gradients), None, None, None)


class _LogProbs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor | None]:
        inputs, (head, targets, with_entropy, keep) = _Inputs(*arguments[:4]), arguments[4:]
        ctx.head, ctx.targets, ctx.kept = head, targets, {}
        ctx.save_for_backward(*inputs)
        log_probs, entropies = [], []
        for start in range(0, len(targets), head.chunk):
            chunk = _Chunk(head, inputs, targets, start)
            log_probs.append(chunk.log_probs)
            if with_entropy:
                entropies.append(chunk.entropy())
            if len(ctx.kept) < keep:
                ctx.kept[start] = chunk
            del chunk
        entropy = torch.cat(entropies) if with_entropy else None
        if entropy is not None:
            ctx.mark_non_differentiable(entropy)
        return torch.cat(log_probs), entropy

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, _: Tensor | None) -> tuple[Tensor | None, ...]:
        head, inputs = ctx.head, _Inputs(*ctx.saved_tensors)
        gradients = _Gradients(head, inputs, ctx.needs_input_grad, -upstream)
        for start in range(0, len(ctx.targets), head.chunk):
            gradients.add(ctx.kept.pop(start, None) or _Chunk(head, inputs, ctx.targets, start))
        return (*gradients.result(), None, None, None, None)


def _added(total: Tensor | None, part: Tensor) -> Tensor:
    return part.float() if total is None else total.add_(part)
