"""AdamW's sweeps through the Triton kernel: which weights it takes, and its trial."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from instep.devices.ops.adamw import VECTOR, AdamWKernels, AdamWStep, Swept, zero_moments
from instep.devices.trial import passes_trial, relative_error

_TRIAL_SHAPES = [(3, 40), (37, 328), (2, 5, 128)]


class TritonAdamW(AdamWKernels):
    """AdamW's sweeps in one launch each. Each variant of the kernel is tried before it first meets a weight."""

    def __init__(self, send: Callable[[Tensor], Tensor], *, fused: bool) -> None:
        super().__init__(send, fused=fused)
        self._usable: dict[tuple[bool, torch.dtype | None], bool] = {}

    def sweep(self, weights: Sequence[Swept], step: AdamWStep, *, quantized: bool) -> None:
        by_dtype, others = defaultdict(list), []
        for weight in weights:
            if _is_regular(weight, quantized):
                by_dtype[None if weight.working is None else weight.working.dtype].append(weight)
            else:
                others.append(weight)
        for dtype, alike in by_dtype.items():
            if self._is_usable(alike[0].master.device, quantized, dtype):
                self._launch(alike, step, quantized=quantized)
            else:
                others += alike
        if others:
            super().sweep(others, step, quantized=quantized)

    def _launch(self, weights: Sequence[Swept], step: AdamWStep, *, quantized: bool) -> None:
        from instep.devices.triton import adamw

        adamw.sweep(weights, step, self._send, quantized=quantized)
        read_by_model = [weight.master if weight.working is None else weight.working for weight in weights]
        torch.autograd.graph.increment_version(read_by_model)

    def _is_usable(self, device: torch.device, quantized: bool, dtype: torch.dtype | None) -> bool:
        if (quantized, dtype) not in self._usable:
            error = partial(self._error, device, quantized, dtype)
            name = "8-bit AdamW" if quantized else "AdamW"
            # The limit allows for a last bit of bf16, and for a moment that rounds to the next level.
            usable = passes_trial(name, device, error, limit=0.01, instead="the update takes several passes")
            self._usable[quantized, dtype] = usable
        return self._usable[quantized, dtype]

    def _error(self, device: torch.device, quantized: bool, dtype: torch.dtype | None) -> float:
        """How far three steps are from the plain path's, with settings so large that each of them shows."""
        results = []
        for sweep in (self._launch, super().sweep):
            draw = partial(torch.randn, generator=torch.Generator().manual_seed(0))
            weights = []
            for shape in _TRIAL_SHAPES:
                master, gradient = self._send(draw(shape) / 10), self._send(draw(shape))
                working = torch.zeros_like(master, dtype=dtype) if dtype else None
                weights.append(Swept(master, gradient, zero_moments(master, quantized=quantized), working))
            for number in (1, 2, 3):
                sweep(weights, AdamWStep(number, 0.1, (0.6, 0.8), 0.1, 2.0, grad_factor=0.5), quantized=quantized)
            results.append([each for w in weights for each in (w.master, w.gradient, w.working) if each is not None])
        return relative_error(*results)


def _is_regular(weight: Swept, quantized: bool) -> bool:
    """Whether the kernel can walk the weight's tensors in whole vectors."""
    master, gradient, moments, working = weight
    if master.dtype != torch.float32 or (master.shape[-1] if quantized else master.numel()) % VECTOR:
        return False
    tensors = (master, gradient, *moments.values(), *([] if working is None else [working]))
    return all(tensor.is_contiguous() and tensor.data_ptr() % 16 == 0 for tensor in tensors)
