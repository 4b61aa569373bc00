"""Portable kernels for a language model's layers other than attention."""

from collections.abc import Callable
from functools import partial
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from instep.devices.ops import grouped_matmul
from instep.devices.ops.grouped_matmul import Groups
from instep.devices.ops.projections import Projection, can_project, project

Activation = Literal["silu", "gelu_tanh"]
ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
}
_DERIVATIVES: dict[Activation, Callable[..., Tensor]] = {
    "silu": torch.ops.aten.silu_backward,
    "gelu_tanh": partial(torch.ops.aten.gelu_backward, approximate="tanh"),
}
_ENTROPY_PIECES = 8

LogitReadings = tuple[Tensor, Tensor | None, Tensor | None]
"""Each token's log p(target), and where asked its entropy and its logit gradients."""


class LayerKernels:
    """A device's matmuls, loss, activation, RMS norm and RoPE. These defaults use torch's operators, on any device."""

    fuses = False
    """Whether the methods from `linear` on are faster than a model's own layers, and so should replace them."""
    adds_residuals = False
    """Whether it has `add_rms_norm`."""
    reads_half_logits = False
    """Whether `read_logits` takes logits in half precision too, and makes no fp32 copy of them."""

    def matmul(
        self, left: Tensor, right: Tensor, bias: Tensor | None = None, *, in_fp32: bool = False, scale: float = 1.0
    ) -> Tensor:
        """scale * left @ right + bias for two matrices, without gradients. `in_fp32` asks for the result in fp32."""
        if bias is not None:
            product = torch.addmm(bias, left, right, alpha=scale)
        else:
            product = left @ right if scale == 1 else torch.addmm(left.new_empty(()), left, right, beta=0, alpha=scale)
        return product.float() if in_fp32 else product

    def add_matmul(self, total: Tensor, left: Tensor, right: Tensor) -> None:
        """total += left @ right, where `total` is in fp32 or in the factors' dtype."""
        if total.dtype == left.dtype:
            total.addmm_(left, right)
        else:
            total.add_(left @ right)

    def grouped_matmul(self, rows: Tensor, matrices: Tensor, groups: Groups, bias: Tensor | None = None) -> Tensor:
        """rows @ matrices[g] + bias[g] for the rows of each group g, without gradients. All have one dtype.

        matrices: (groups, inputs, outputs), with a stride of 1 along one of the last two.
        """
        return grouped_matmul.multiply(rows, matrices, groups, bias)

    def add_grouped_matmul(self, total: Tensor, left: Tensor, right: Tensor, groups: Groups) -> None:
        """total[g] += left.T @ right over the rows of each group g, where `total` is contiguous and in fp32."""
        grouped_matmul.add_products(total, left, right, groups)

    def read_logits(
        self,
        logits: Tensor,
        targets: Tensor,
        scale: float,
        soft_cap: float | None = None,
        *,
        entropy: bool,
        grad_dtype: torch.dtype | None,
    ) -> LogitReadings:
        """Read the softmax of scale * logits, after any soft cap.

        logits: (tokens, vocabulary) in fp32, which are overwritten. The logit gradients are those of -log p(target) by
        the scaled logits, in `grad_dtype`. Without one they are not computed.
        """
        cap_derivative = None
        if soft_cap is not None:
            logits.mul_(scale / soft_cap).tanh_()
            cap_derivative = None if grad_dtype is None else logits.square().neg_().add_(1)
            scale = soft_cap
        log_softmax = torch.log_softmax(logits if scale == 1 else logits.mul_(scale), 1, out=logits)
        log_probs = log_softmax.gather(1, targets[:, None])
        entropies = None
        if entropy:  # in pieces, since it takes a second copy
            entropies = -torch.cat([piece.exp().mul_(piece).sum(1) for piece in log_softmax.chunk(_ENTROPY_PIECES)])
        if grad_dtype is None:
            return log_probs[:, 0], entropies, None
        logit_grads = log_softmax.exp_().scatter_(1, targets[:, None], log_probs.expm1())
        if cap_derivative is not None:
            logit_grads.mul_(cap_derivative)
        return log_probs[:, 0], entropies, logit_grads.to(grad_dtype)

    def gate(self, gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
        """activation(gate) * up, without gradients. Both are matrices with the same strides, the last of them 1."""
        return ACTIVATIONS[activation](gate).mul_(up)

    def gate_backward(
        self, gate: Tensor, up: Tensor, activation: Activation, upstream: Tensor, by_gate: Tensor, by_up: Tensor
    ) -> Tensor:
        """Fill in the gradients, which have the strides of `gate`, and give its result again. It uses up `upstream`."""
        activated = ACTIVATIONS[activation](gate)
        torch.mul(upstream, activated, out=by_up)
        _DERIVATIVES[activation](upstream.mul_(up), gate, grad_input=by_gate)
        return activated.mul_(up)

    def fuses_projections(self) -> bool:
        """Whether an MLP or a LoRA layer is faster as one function, with gradients on or off as they are now."""
        return self.fuses

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None, *, in_fp32: bool = False) -> Tensor:
        """A linear layer, with gradients. `in_fp32` allows a result in fp32."""
        if self.fuses and (in_fp32 or torch.is_grad_enabled()) and can_project(x, layer := Projection(weight, bias)):
            return project(self, x, layer, in_fp32=in_fp32)[0]
        return F.linear(x, weight, bias)

    def embed(self, ids: Tensor, weight: Tensor, padding_id: int | None) -> Tensor | None:
        """An embedding's rows. None, here and below, leaves these tensors to the model's own code."""
        return None

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float, offset: float) -> Tensor | None:
        """RMS norm, scaled by offset + weight."""
        return None

    def add_rms_norm(
        self, x: Tensor, branch: Tensor | None, weight: Tensor, epsilon: float, offset: float
    ) -> tuple[Tensor, Tensor] | None:
        """The RMS norm of x + branch, and that sum. Backward adds up the gradients of both in the norm's own pass."""
        return None

    def rotate(self, x: Tensor, cosines: Tensor, sines: Tensor) -> Tensor | None:
        """RoPE, in the form of `plain_rope`.

        x: (1, heads, rows, head_dim). cosines, sines: (1, rows, head_dim).
        """
        return None

    def rotate_both(self, query: Tensor, key: Tensor, cosines: Tensor, sines: Tensor) -> tuple[Tensor, Tensor] | None:
        """RoPE of the queries and the keys."""
        first, second = self.rotate(query, cosines, sines), self.rotate(key, cosines, sines)
        return None if first is None or second is None else (first, second)


def plain_rope(x: Tensor, cosines: Tensor, sines: Tensor) -> Tensor:
    """The RoPE that the kernels compute, which pairs each element with the one half a head away."""
    first, second = x.chunk(2, -1)
    return x * cosines[:, None] + torch.cat([-second, first], -1) * sines[:, None]


def fits_rope(x: Tensor, cosines: Tensor, sines: Tensor) -> bool:
    """Whether these have the shapes that `rotate` describes, and only x needs a gradient."""
    if x.dim() != 4 or cosines.requires_grad or sines.requires_grad:
        return False
    batch, _, rows, head_dim = x.shape
    return batch == 1 and head_dim % 2 == 0 and cosines.shape == sines.shape == (1, rows, head_dim)
