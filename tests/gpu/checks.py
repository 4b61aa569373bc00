"""The bodies of the GPU tests. They take any device, so tests/devices runs them where there is no GPU."""

import numpy as np
import torch

from instep.devices.attention import Packing

# A prompt, two answers that share it, and a row of its own.
PACKING = Packing((11, 8, 5, 20), (np.r_[0:11], np.r_[0:19], np.r_[0:11, 19:24], np.r_[24:44]))


def relative_error(actual, expected):
    actual, expected = (
        torch.cat([each.detach().cpu().float().flatten() for each in side]) for side in (actual, expected)
    )
    return float((actual - expected).norm() / expected.norm())


def attention_agrees_with_separate_rows(accelerator, device, dtype, *, window=None, soft_cap=None, width=32):
    generator = torch.Generator().manual_seed(0)
    query, key, value, cotangent = (torch.randn(1, heads, 44, width, generator=generator) for heads in (4, 2, 2, 4))

    def written_out(query, key, value):
        outputs = []
        for length, context in zip(PACKING.lengths, PACKING.contexts, strict=True):
            keys, values = (tensor[:, :, context].repeat_interleave(2, dim=1) for tensor in (key, value))
            scores = query[:, :, context] @ keys.mT * 0.2
            scores = scores if soft_cap is None else soft_cap * torch.tanh(scores / soft_cap)
            visible = torch.ones(len(context), len(context)).tril().triu(1 - (window or len(context))).bool()
            outputs.append((scores.masked_fill(~visible, -torch.inf).softmax(-1) @ values)[:, :, -length:])
        return torch.cat(outputs, dim=2)

    def packed(*tensors):
        kernel = accelerator.attention(PACKING, device)
        return kernel(*tensors, scale=0.2, window=window, soft_cap=soft_cap).transpose(1, 2)

    def with_gradients(attend, device, dtype):
        leaves = [tensor.to(device, dtype, copy=True).requires_grad_() for tensor in (query, key, value)]
        output = attend(*leaves)
        return [output, *torch.autograd.grad(output, leaves, cotangent.to(device, dtype))]

    error = relative_error(with_gradients(packed, device, dtype), with_gradients(written_out, "cpu", torch.float32))
    assert error < (1e-5 if dtype == torch.float32 else 2e-2)
