"""The LM head at trained positions only, in chunks, so that a micro-batch's full logits never exist."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from instep.devices.ops import grad_accumulation
from instep.devices.ops.layers import LayerKernels
from instep.lm.lora.trainable_tokens import HeadParts

# Bytes kept for backward for each logit of a chunk. On CPU that covers most micro-batches; the rest is recomputed.
KEPT_BYTES = 8

LogitLoss = Callable[[Tensor, slice, bool], Tensor]
"""Takes a chunk's logits in fp32, which tokens they are of, and whether to overwrite them with the loss's gradient by
them. Gives each token's loss."""


@dataclass(frozen=True)
class LogitTransform:
    """The scale and soft cap that a model applies to its logits after the LM head."""

    scale: float = 1.0
    soft_cap: float | None = None

    @classmethod
    def of(cls, config: Any) -> "LogitTransform":
        """The transform that the usual config keys describe. The probe checks it against the model."""

        def setting(name: str) -> Any:
            return getattr(config, name, None)

        scale = (setting("logit_scale") or setting("lm_head_multiplier") or 1) / (setting("logits_scaling") or 1)
        return cls(scale, setting("final_logit_softcapping"))

    def at(self, temperature: float) -> "LogitTransform":
        soft_cap = None if self.soft_cap is None else self.soft_cap / temperature
        return LogitTransform(self.scale / temperature, soft_cap)

    def apply_(self, logits: Tensor) -> Tensor:
        if self.soft_cap is not None:
            return logits.mul_(self.scale / self.soft_cap).tanh_().mul_(self.soft_cap)
        return logits if self.scale == 1 else logits.mul_(self.scale)


@dataclass(frozen=True)
class ChunkedHead:
    """The LM head fused with the log-softmax, computed a chunk of tokens at a time.

    In all methods, hidden: (tokens, hidden_size). targets, weights and each token's results: (tokens,).
    """

    parts: HeadParts
    transform: LogitTransform
    chunk: int
    """The number of tokens that have logits at a time."""
    kernels: LayerKernels = field(default_factory=LayerKernels)

    def weighted_loss(self, hidden: Tensor, targets: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """The sum of -weight * log p(target), and each log p(target), which carries no gradient."""
        inputs = self._inputs(hidden)
        # If nothing would be computed twice, waiting for backward spares a gradient as large as the weight. Where
        # logits are read in half precision, micro-batches are long, and their logits would be the larger.
        kernels = self.kernels
        waits = kernels.fuses and not kernels.reads_half_logits and len(targets) <= self._kept_chunks() * self.chunk
        if _needs_gradient(inputs) and not waits:
            # Nothing here takes a difference of log-probabilities, as DPO and RL do. So the logits may be rounded to
            # half precision, as the model's own are, unless trained rows add small changes to them.
            in_fp32 = not kernels.reads_half_logits or inputs.changes is not None
            read = partial(_Chunk, self, targets=targets, in_fp32=in_fp32)
            loss, losses = _LossWithGradients.apply(*inputs, self, read, weights)
            return loss, -losses
        log_probs, _ = self._log_probs(inputs, targets, entropy=False)
        return -(log_probs * weights).sum(), log_probs.detach()

    def log_probs(self, hidden: Tensor, targets: Tensor, *, entropy: bool = False) -> tuple[Tensor, Tensor | None]:
        """Each log p(target), for any loss, and if asked each distribution's entropy, which carries no gradient."""
        return self._log_probs(self._inputs(hidden), targets, entropy=entropy)

    def logits(self, hidden: Tensor) -> Tensor:
        """The logits of one chunk of tokens in fp32, without gradients."""
        with torch.no_grad():
            return self.transform.apply_(_product(self, self._inputs(hidden), slice(None)))

    def loss_of(self, hidden: Tensor, weights: Tensor, loss: LogitLoss) -> Tensor:
        """The weighted sum of any loss of each token's logits."""
        inputs = self._inputs(hidden)
        if _needs_gradient(inputs):
            return _LossWithGradients.apply(*inputs, self, partial(_LossChunk, self, loss=loss), weights)[0]
        starts = range(0, len(hidden), self.chunk)
        losses = torch.cat([_LossChunk(self, inputs, start, loss, grads=False).losses for start in starts])
        return (losses * weights).sum()

    def _log_probs(self, inputs: "_Inputs", targets: Tensor, *, entropy: bool) -> tuple[Tensor, Tensor | None]:
        return _LogProbs.apply(*inputs, self, targets, entropy, self._kept_chunks() if _needs_gradient(inputs) else 0)

    def _kept_chunks(self) -> int:
        return KEPT_BYTES // self.parts.weight.element_size()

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


def _product(head: ChunkedHead, inputs: _Inputs, span: slice, *, in_fp32: bool = True) -> Tensor:
    """Some tokens' logits, before the transform."""
    logits = head.kernels.matmul(inputs.hidden[span], inputs.weight.T, inputs.bias, in_fp32=in_fp32)
    if inputs.changes is not None and head.parts.row_ids is not None:
        logits.index_add_(1, head.parts.row_ids, inputs.changes[span])
    return logits


class _Chunk:
    """One chunk's log-probabilities and, if asked, its entropies and logit gradients."""

    def __init__(
        self,
        head: ChunkedHead,
        inputs: _Inputs,
        start: int,
        targets: Tensor,
        *,
        grads: bool = True,
        entropy: bool = False,
        in_fp32: bool = True,
    ) -> None:
        self.span = slice(start, start + head.chunk)
        self.log_probs, self.entropy, logit_grads = head.kernels.read_logits(
            _product(head, inputs, self.span, in_fp32=in_fp32),
            targets[self.span],
            head.transform.scale,
            head.transform.soft_cap,
            entropy=entropy,
            grad_dtype=inputs.weight.dtype if grads else None,
        )
        self.logit_grads = logit_grads
        """The gradient of -log p(target) by each scaled logit, in the weight's dtype."""

    @property
    def losses(self) -> Tensor:
        return -self.log_probs


class _LossChunk:
    """One chunk's losses under a `LogitLoss` and, if asked, their gradients by the scaled logits."""

    def __init__(self, head: ChunkedHead, inputs: _Inputs, start: int, loss: LogitLoss, *, grads: bool = True) -> None:
        self.span = slice(start, start + head.chunk)
        logits, cap = head.transform.apply_(_product(head, inputs, self.span)), head.transform.soft_cap
        cap_derivative = (logits / cap).square_().neg_().add_(1) if cap and grads else None
        self.losses = loss(logits, self.span, grads)
        if cap_derivative is not None:
            logits.mul_(cap_derivative)
        self.logit_grads = logits.to(inputs.weight.dtype) if grads else None


class _Gradients:
    """The gradients of the sum of factor * each token's loss by each of the inputs, accumulated a chunk at a time."""

    def __init__(
        self,
        head: ChunkedHead,
        inputs: _Inputs,
        wanted: tuple[bool, ...],
        factors: Tensor,
        weight_sum: Tensor | None = None,
    ) -> None:
        """With a `weight_sum`, the weight's gradient is added to that and is no part of the result."""
        self._row_ids, self._kernels = head.parts.row_ids, head.kernels
        self._inputs = inputs
        _, self._wants_weight, self._wants_bias, self._wants_changes = wanted[:4]
        self._factors = (factors * head.transform.scale)[:, None]
        self._hidden: list[Tensor] = []
        self._changes: list[Tensor] = []
        self._weight = weight_sum
        self._returns_weight = weight_sum is None
        self._bias: Tensor | None = None

    def add(self, chunk: _Chunk | _LossChunk) -> None:
        weight = self._inputs.weight
        logit_grads, factors = chunk.logit_grads, self._factors[chunk.span]
        assert logit_grads is not None
        if self._wants_bias:
            part = self._kernels.matmul(factors.T.to(weight.dtype), logit_grads, in_fp32=True)[0]
            self._bias = part if self._bias is None else self._bias.add_(part)
        if self._wants_changes and self._row_ids is not None:
            self._changes.append(logit_grads.index_select(1, self._row_ids) * factors)
        self._hidden.append(self._kernels.matmul(logit_grads, weight, in_fp32=True).mul_(factors))
        if self._wants_weight:
            rows = (self._inputs.hidden[chunk.span] * factors).to(weight.dtype)
            if self._weight is None:
                self._weight = self._kernels.matmul(logit_grads.T, rows, in_fp32=True)
            else:
                self._kernels.add_matmul(self._weight, logit_grads.T, rows)

    def result(self) -> tuple[Tensor | None, ...]:
        weight = self._weight if self._returns_weight else None
        changes = torch.cat(self._changes) if self._changes else None
        return torch.cat(self._hidden), weight, self._bias, changes


class _LossWithGradients(torch.autograd.Function):
    """The weighted loss, with its gradients computed in the forward pass.

    It is linear in each token's loss, so a chunk's gradients can be taken while its logits are there. Backward then
    only scales them, and no logit is kept or computed twice.
    """

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor]:
        inputs = _Inputs(*arguments[:4])
        head, read, weights = arguments[4:]
        gradients = _Gradients(head, inputs, ctx.needs_input_grad, weights)
        parts = []
        for start in range(0, len(weights), head.chunk):
            chunk = read(inputs, start)
            parts.append(chunk.losses)
            gradients.add(chunk)
            del chunk
        ctx.gradients, ctx.weight_id = gradients.result(), id(inputs.weight)
        losses = torch.cat(parts)
        ctx.mark_non_differentiable(losses)
        return (losses * weights).sum(), losses

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = list(ctx.gradients), None
        if gradients[1] is not None and (total := grad_accumulation.take(ctx.weight_id)) is not None:
            total.addcmul_(gradients[1], upstream)
            gradients[1] = None
        return (*(None if grad is None else grad.mul_(upstream) for grad in gradients), None, None, None)


class _LogProbs(torch.autograd.Function):
    """The log-probabilities. The first `keep` chunks' logit gradients are kept for backward, which redoes the rest."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor | None]:
        inputs = _Inputs(*arguments[:4])
        head, targets, with_entropy, keep = arguments[4:]
        ctx.head, ctx.targets = head, targets
        ctx.kept = {}
        ctx.save_for_backward(*inputs)
        log_probs, entropies = [], []
        for start in range(0, len(targets), head.chunk):
            chunk = _Chunk(head, inputs, start, targets, grads=len(ctx.kept) < keep, entropy=with_entropy)
            log_probs.append(chunk.log_probs)
            if chunk.entropy is not None:
                entropies.append(chunk.entropy)
            if chunk.logit_grads is not None:
                ctx.kept[start] = chunk
            del chunk
        entropy = torch.cat(entropies) if with_entropy else None
        if entropy is not None:
            ctx.mark_non_differentiable(entropy)
        return torch.cat(log_probs), entropy

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, _: Tensor | None) -> tuple[Tensor | None, ...]:
        head = ctx.head
        inputs = _Inputs(*ctx.saved_tensors)
        weight_sum = grad_accumulation.take(id(head.parts.weight)) if ctx.needs_input_grad[1] else None
        gradients = _Gradients(head, inputs, ctx.needs_input_grad, -upstream, weight_sum)
        for start in range(0, len(ctx.targets), head.chunk):
            gradients.add(ctx.kept.pop(start, None) or _Chunk(head, inputs, start, ctx.targets))
        return (*gradients.result(), None, None, None, None)
