"""A language model's layers on a GPU: Triton's kernels, and the vendor's matmuls with results in fp32."""

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from instep.devices.ops.grouped_matmul import Groups, passes
from instep.devices.ops.layers import Activation, LayerKernels, LogitReadings, fits_rope
from instep.devices.triton import cross_entropy, gated_activation, grouped_matmul, rms_norm, rope

_HALF = (torch.bfloat16, torch.float16)
_DTYPES = (*_HALF, torch.float32)


@dataclass(frozen=True)
class TritonLayers(LayerKernels):
    """One GPU's layer kernels. The work of each that is off, and tensors that it can't take, are left to torch."""

    device: torch.device
    has_matmul: bool = False
    has_loss: bool = False
    has_gate: bool = False
    has_norm: bool = False
    has_rope: bool = False

    fuses = True

    @property
    def adds_residuals(self) -> bool:  # type: ignore[override]
        return self.has_norm

    @property
    def reads_half_logits(self) -> bool:  # type: ignore[override]
        return self.has_loss

    def matmul(
        self, left: Tensor, right: Tensor, bias: Tensor | None = None, *, in_fp32: bool = False, scale: float = 1.0
    ) -> Tensor:
        if not (in_fp32 and scale == 1 and self._widens(left)):
            return super().matmul(left, right, bias, in_fp32=in_fp32, scale=scale)
        product = torch.mm(left, right, out_dtype=torch.float32)
        return product if bias is None else product.add_(bias)

    def add_matmul(self, total: Tensor, left: Tensor, right: Tensor) -> None:
        if total.dtype == torch.float32 and total.is_contiguous() and self._widens(left):
            torch.addmm(total, left, right, out_dtype=torch.float32, out=total)
        else:
            super().add_matmul(total, left, right)

    def grouped_matmul(self, rows: Tensor, matrices: Tensor, groups: Groups, bias: Tensor | None = None) -> Tensor:
        run = grouped_matmul.multiply if self._groups(rows, matrices) else super().grouped_matmul
        return run(rows, matrices, groups, bias)

    def add_grouped_matmul(self, total: Tensor, left: Tensor, right: Tensor, groups: Groups) -> None:
        run = grouped_matmul.add_products if self._groups(left, right) else super().add_grouped_matmul
        run(total, left, right, groups)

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
        if self.has_loss and self._takes(logits):
            return cross_entropy.read_logits(logits, targets, scale, soft_cap, entropy, grad_dtype)
        return super().read_logits(logits.float(), targets, scale, soft_cap, entropy=entropy, grad_dtype=grad_dtype)

    def gate(self, gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
        run = gated_activation.gate if self._gates(gate, up) else super().gate
        return run(gate, up, activation)

    def gate_backward(
        self, gate: Tensor, up: Tensor, activation: Activation, upstream: Tensor, by_gate: Tensor, by_up: Tensor
    ) -> Tensor:
        run = gated_activation.gate_backward if self._gates(gate, up, by_gate, by_up) else super().gate_backward
        return run(gate, up, activation, upstream, by_gate, by_up)

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float, offset: float) -> Tensor | None:
        return rms_norm.rms_norm(x, weight, epsilon, offset) if self._normalizes(x, weight) else None

    def add_rms_norm(
        self, x: Tensor, branch: Tensor | None, weight: Tensor, epsilon: float, offset: float
    ) -> tuple[Tensor, Tensor] | None:
        if self._normalizes(x, weight) and (branch is None or (branch.shape == x.shape and self._takes(x, branch))):
            return rms_norm.add_rms_norm(x, branch, weight, epsilon, offset)
        return None

    def rotate_both(self, query: Tensor, key: Tensor, cosines: Tensor, sines: Tensor) -> tuple[Tensor, Tensor] | None:
        fits = fits_rope(query, cosines, sines) and fits_rope(key, cosines, sines)
        if self.has_rope and fits and self._takes(query, key, cosines, sines):
            return rope.rotate_both(query, key, cosines, sines)
        return None

    def _takes(self, *tensors: Tensor) -> bool:
        """Whether all are on this device, in one dtype that the kernels know, and not empty."""
        dtype = tensors[0].dtype
        return dtype in _DTYPES and all(t.dtype is dtype and t.device == self.device and t.numel() for t in tensors)

    def _widens(self, left: Tensor) -> bool:
        return self.has_matmul and left.dtype in _HALF and self._takes(left)

    def _groups(self, left: Tensor, right: Tensor) -> bool:
        return self._takes(left, right) and _has_grouped_matmul(self.device, left.dtype)

    def _gates(self, gate: Tensor, *others: Tensor) -> bool:
        is_alike = all(other.shape == gate.shape and other.stride() == gate.stride() for other in others)
        return self.has_gate and is_alike and gate.stride(1) == 1 and self._takes(gate, *others)

    def _normalizes(self, x: Tensor, weight: Tensor) -> bool:
        fits = x.shape[-1:] == weight.shape and weight.is_contiguous() and len(weight) <= rms_norm.WIDEST
        return self.has_norm and fits and self._takes(x, weight)


@cache
def _has_grouped_matmul(device: torch.device, dtype: torch.dtype) -> bool:
    """Tried at its first use, so that a model without experts compiles none."""
    instead = "torch's own does its work, for which the host may have to wait in each layer"
    return passes(grouped_matmul.multiply, grouped_matmul.add_products, device, dtype, instead)
