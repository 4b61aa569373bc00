"""A GPU's kernels for the simulated device. Importing this needs Triton."""

from functools import cache, partial

import torch
from torch import Tensor

from instep.devices.ops.attention import Packing, Send
from instep.devices.ops.flash_attention import Scoring, flash_attention
from instep.devices.triton.attention import Chip, TritonKernel
from instep.devices.triton.layer_trials import tried_layers

_H100 = Chip(shared_memory=227 * 1024, processors=132)

layers = cache(partial(tried_layers, half=torch.float16))


class TritonAttention:
    """`Attention` through instep's own flash kernel, tiled as for an H100."""

    def __init__(self, packing: Packing, send: Send) -> None:
        self._kernel = TritonKernel(packing, send, _H100)

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        *,
        scale: float,
        window: int | None,
        soft_cap: float | None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        return flash_attention(self._kernel, query, key, value, Scoring(scale, window, soft_cap), sinks)
