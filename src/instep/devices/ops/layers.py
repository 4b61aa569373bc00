"""Portable kernels for a language model's layers other than attention."""

import torch
import torch.nn.functional as F
from torch import Tensor


class LayerKernels:
    """A device's matmuls, RMS norm and RoPE. These defaults use torch's operators, and work on any device."""

    fuses = False
    """Whether the methods from `linear` on are faster than a model's own layers, and so should replace them."""

    def matmul(self, left: Tensor, right: Tensor, bias: Tensor | None = None, *, in_fp32: bool = False) -> Tensor:
        """left @ right + bias for two matrices, without gradients. `in_fp32` asks for the result in fp32."""
        product = left @ right if bias is None else torch.addmm(bias, left, right)
        return product.float() if in_fp32 else product

    def add_matmul(self, total: Tensor, left: Tensor, right: Tensor) -> None:
        """total += left @ right, where `total` is in fp32."""
        if total.dtype == left.dtype:
            total.addmm_(left, right)
        else:
            total.add_(left @ right)

    def read_logits(
        self, logits: Tensor, targets: Tensor, scale: float, *, entropy: bool, grad_dtype: torch.dtype | None
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """Each log p(target) under softmax(scale * logits), each entropy if asked, and the logit gradients.

        logits: (tokens, vocabulary) in fp32, which are overwritten. The logit gradients are those of -log p(target) by
        the scaled logits, in `grad_dtype`. Without one they are not computed.
        """
        log_softmax = (logits if scale == 1 else logits.mul_(scale)).log_softmax(1)
        log_probs = log_softmax.gather(1, targets[:, None])
        entropies = log_softmax.exp().mul_(log_softmax).sum(1).neg_() if entropy else None
        if grad_dtype is None:
            return log_probs[:, 0], entropies, None
        logit_grads = log_softmax.exp_().scatter_(1, targets[:, None], log_probs.expm1())
        return log_probs[:, 0], entropies, logit_grads.to(grad_dtype)

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None, *, in_fp32: bool = False) -> Tensor:
        """A linear layer, with gradients. `in_fp32` allows a result in fp32."""
        return F.linear(x, weight, bias)

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float, offset: float) -> Tensor | None:
        """RMS norm, scaled by offset + weight. None, here and below, leaves these tensors to the model's own code."""
        return None

    def rotate(self, x: Tensor, cosines: Tensor, sines: Tensor) -> Tensor | None:
        """RoPE, in the form that pairs each element with the one half a head away.

        x: (1, heads, rows, head_dim). cosines, sines: (1, rows, head_dim).
        """
        return None
