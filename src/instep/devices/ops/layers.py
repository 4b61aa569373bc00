"""Kernels for a language model's layers other than attention. These are torch's own, and work on any device."""

import torch
import torch.nn.functional as F
from torch import Tensor


class LayerKernels:
    fuses = False
    """Whether the methods from `linear` on are faster than a model's own layers, and so should replace them."""

    def multiply(self, left: Tensor, right: Tensor, bias: Tensor | None = None, *, wide: bool = False) -> Tensor:
        """Of two matrices, without gradients. `wide` asks for the result in fp32."""
        product = left @ right if bias is None else torch.addmm(bias, left, right)
        return product.float() if wide else product

    def add_product(self, total: Tensor, left: Tensor, right: Tensor) -> None:
        """To an fp32 matrix."""
        if total.dtype == left.dtype:
            total.addmm_(left, right)
        else:
            total.add_(left @ right)

    def read_logits(
        self, logits: Tensor, targets: Tensor, scale: float, *, entropy: bool, slopes: torch.dtype | None
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """Each log p(target) under softmax(scale * logits), from (tokens, vocabulary) in fp32, which are used up.

        If asked, also each entropy, and in the dtype `slopes` the derivative of -log p(target) by each scaled logit.
        """
        everything = (logits if scale == 1 else logits.mul_(scale)).log_softmax(1)
        log_probs = everything.gather(1, targets[:, None])
        entropies = everything.exp().mul_(everything).sum(1).neg_() if entropy else None
        if slopes is None:
            return log_probs[:, 0], entropies, None
        return log_probs[:, 0], entropies, everything.exp_().scatter_(1, targets[:, None], log_probs.expm1()).to(slopes)

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None, *, wide: bool = False) -> Tensor:
        """`wide` allows a result in fp32."""
        return F.linear(x, weight, bias)

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float, offset: float) -> Tensor | None:
        """Scaled by offset + weight. None, here and below, leaves these tensors to the model's own code."""
        return None

    def rotate(self, x: Tensor, cosines: Tensor, sines: Tensor) -> Tensor | None:
        """The rotary embedding that pairs each element with the one half a head away.

        x: (1, heads, rows, width). cosines, sines: (1, rows, width).
        """
        return None
