"""The output layer at trained positions only, in chunks, so that a pass's full logits never exist."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from instep.devices.ops import grad_accumulation
from instep.devices.ops.layers import LayerKernels
from instep.lm.lora.trainable_tokens import HeadParts

# Backward finds this many bytes kept for each logit of a chunk, which on CPU covers most passes. It redoes the rest.
_KEPT_BYTES = 8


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
    kernels: LayerKernels = field(default_factory=LayerKernels)

    def weighted_loss(self, hidden: Tensor, targets: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """The sum of -weight * log p(target), and each log p(target), which carries no gradient."""
        inputs = self._inputs(hidden)
        # If nothing would be computed twice, waiting for backward spares a gradient as large as the weight.
        if _needs_gradient(inputs) and not (self.kernels.fuses and len(targets) <= self._kept_chunks() * self.chunk):
            return _LossWithGradients.apply(*inputs, self, targets, weights)
        log_probs, _ = self._log_probs(inputs, targets, entropy=False)
        return -(log_probs * weights).sum(), log_probs.detach()

    def log_probs(self, hidden: Tensor, targets: Tensor, *, entropy: bool = False) -> tuple[Tensor, Tensor | None]:
        """Each log p(target), for any loss, and if asked each distribution's entropy, which carries no gradient."""
        return self._log_probs(self._inputs(hidden), targets, entropy=entropy)

    def _log_probs(self, inputs: "_Inputs", targets: Tensor, *, entropy: bool) -> tuple[Tensor, Tensor | None]:
        return _LogProbs.apply(*inputs, self, targets, entropy, self._kept_chunks() if _needs_gradient(inputs) else 0)

    def _kept_chunks(self) -> int:
        return _KEPT_BYTES // self.parts.weight.element_size()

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
    """What is read from the distributions of a few tokens, in fp32."""

    def __init__(
        self, head: Head, inputs: _Inputs, targets: Tensor, start: int, *, slopes: bool = True, entropy: bool = False
    ) -> None:
        self.span = slice(start, start + head.chunk)
        scale, cap, dtype = head.transform.scale, head.transform.soft_cap, inputs.weight.dtype
        logits = head.kernels.multiply(inputs.hidden[self.span], inputs.weight.T, inputs.bias, wide=True)
        if inputs.changes is not None and head.parts.row_ids is not None:
            logits.index_add_(1, head.parts.row_ids, inputs.changes[self.span])
        cap_slopes = None
        if cap is not None:
            logits, scale = logits.mul_(scale / cap).tanh_(), cap
            cap_slopes = logits.square().neg_().add_(1) if slopes else None
        slopes_dtype = (dtype if cap is None else torch.float32) if slopes else None
        self.log_probs, self.entropy, found = head.kernels.read_logits(
            logits, targets[self.span], scale, entropy=entropy, slopes=slopes_dtype
        )
        self.slopes = found if found is None or cap_slopes is None else found.mul_(cap_slopes).to(dtype)
        """The derivative of -log p(target) by each scaled logit, in the weight's dtype."""


class _Gradients:
    """Of the sum of -factor * log p(target) by each of the inputs, a chunk at a time."""

    def __init__(
        self, head: Head, inputs: _Inputs, wanted: tuple[bool, ...], factors: Tensor, weight_sum: Tensor | None = None
    ) -> None:
        """With a `weight_sum`, the weight's gradient is added to that and is no part of the result."""
        self._row_ids, self._kernels, self._inputs, self._wanted = head.parts.row_ids, head.kernels, inputs, wanted
        self._factors = (factors * head.transform.scale)[:, None]
        self._hidden: list[Tensor] = []
        self._changes: list[Tensor] = []
        self._weight, self._returns_weight = weight_sum, weight_sum is None
        self._bias: Tensor | None = None

    def add(self, chunk: _Chunk) -> None:
        slopes, factors, weight = chunk.slopes, self._factors[chunk.span], self._inputs.weight
        assert slopes is not None
        if self._wanted[2]:
            part = (factors.T @ slopes.float())[0]
            self._bias = part if self._bias is None else self._bias.add_(part)
        if self._wanted[3] and self._row_ids is not None:
            self._changes.append(slopes.index_select(1, self._row_ids) * factors)
        self._hidden.append(self._kernels.multiply(slopes, weight, wide=True) * factors)
        if self._wanted[1]:
            rows = (self._inputs.hidden[chunk.span] * factors).to(weight.dtype)
            if self._weight is None:
                self._weight = self._kernels.multiply(slopes.T, rows, wide=True)
            else:
                self._kernels.add_product(self._weight, slopes.T, rows)

    def result(self) -> tuple[Tensor | None, ...]:
        weight, changes = self._weight if self._returns_weight else None, self._changes
        return torch.cat(self._hidden), weight, self._bias, torch.cat(changes) if changes else None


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
            chunk = _Chunk(head, inputs, targets, start, slopes=len(ctx.kept) < keep, entropy=with_entropy)
            log_probs.append(chunk.log_probs)
            if chunk.entropy is not None:
                entropies.append(chunk.entropy)
            if chunk.slopes is not None:
                ctx.kept[start] = chunk
            del chunk
        entropy = torch.cat(entropies) if with_entropy else None
        if entropy is not None:
            ctx.mark_non_differentiable(entropy)
        return torch.cat(log_probs), entropy

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, _: Tensor | None) -> tuple[Tensor | None, ...]:
        head, inputs = ctx.head, _Inputs(*ctx.saved_tensors)
        weight_sum = grad_accumulation.take(id(head.parts.weight)) if ctx.needs_input_grad[1] else None
        gradients = _Gradients(head, inputs, ctx.needs_input_grad, -upstream, weight_sum)
        for start in range(0, len(ctx.targets), head.chunk):
            gradients.add(ctx.kept.pop(start, None) or _Chunk(head, inputs, ctx.targets, start))
        return (*gradients.result(), None, None, None, None)
