"""QLoRA's frozen 4-bit linear layers: bitsandbytes' NF4, in blocks of 64 with an fp32 scale each."""

from collections.abc import Collection
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_BLOCK = 64


class Nf4Linear(nn.Module):
    """A frozen linear layer with NF4 weights, which computes in its input's dtype and moves like any module.

    bitsandbytes' own layer fixes its precision at its first call, and in evaluation mode on some CPUs repacks its
    weights into a form that has no gradient.
    """

    def __init__(self, layer: Any) -> None:
        import bitsandbytes

        super().__init__()
        self._transposed = not isinstance(layer, nn.Linear)  # GPT-2's Conv1D
        weight = layer.weight.detach().T.contiguous() if self._transposed else layer.weight.detach()
        self.out_features, self.in_features = weight.shape
        packed, state = bitsandbytes.functional.quantize_4bit(weight, blocksize=_BLOCK, quant_type="nf4")
        self.packed = nn.Parameter(packed, requires_grad=False)
        self.scales = nn.Parameter(state.absmax.view(torch.int32), requires_grad=False)
        """fp32 viewed as integers, so that nothing that casts a model's weights rounds them."""
        self.register_buffer("levels", state.code.clone(), persistent=False)
        self.bias = layer.bias

    @property
    def weight(self) -> Tensor:
        """The dequantized weight, for the models and adapters that read it."""
        weight = self.dequantize(torch.float32)
        return weight.T if self._transposed else weight

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        """The weight matrix in `dtype`, as (out, in).

        Where bitsandbytes has no kernel, its fallback would call a compiler. Its CPU kernel takes the wrong scales
        for blocks that span two rows.
        """
        import bitsandbytes

        shape = torch.Size((self.out_features, self.in_features))
        scales = self.scales.view(torch.float32)
        if self.packed.device.type in bitsandbytes.supported_torch_devices and self.in_features % _BLOCK == 0:
            state = bitsandbytes.functional.QuantState(scales, shape, blocksize=_BLOCK, quant_type="nf4", dtype=dtype)
            return bitsandbytes.functional.dequantize_4bit(self.packed, state)
        codes = torch.cat([self.packed >> 4, self.packed & 15], 1).flatten().int()
        values = F.pad(self.get_buffer("levels").index_select(0, codes), (0, len(scales) * _BLOCK - len(codes)))
        return (values.view(-1, _BLOCK) * scales[:, None]).flatten()[: shape.numel()].view(shape).to(dtype)

    def forward(self, inputs: Tensor) -> Tensor:
        outputs = _Nf4Matmul.apply(inputs, self)
        return outputs if self.bias is None else outputs + self.bias.to(outputs.dtype)


class _Nf4Matmul(torch.autograd.Function):
    """A matmul that dequantizes again in backward. Autograd would keep every layer's matrix, undoing the saving."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, layer: Nf4Linear) -> Tensor:
        ctx.layer = layer
        return F.linear(inputs, layer.dequantize(inputs.dtype))

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        return grad_output @ ctx.layer.dequantize(grad_output.dtype), None


def quantize(model: nn.Module, layers: Collection[nn.Module]) -> None:
    """Replace the layers with `Nf4Linear`, one at a time and wherever adapters have since put them."""
    wanted = set(layers)
    for parent in list(model.modules()):
        for name, child in list(parent.named_children()):
            if child in wanted:
                setattr(parent, name, Nf4Linear(child))
    for parameter in model.parameters():  # any weight that is still mapped would keep the whole file in memory
        if parameter.is_floating_point():
            parameter.data = parameter.data.clone()
