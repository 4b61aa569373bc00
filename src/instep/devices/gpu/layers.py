"""The layer kernels of the devices that Triton serves."""

from functools import cache

import torch

from instep.devices.contract import Accelerator
from instep.devices.ops.layers import LayerKernels
from instep.notices import notice


def gpu_layers(accelerator: Accelerator) -> LayerKernels:
    """The kernels that pass their trials on the current device. Those run once in a process."""
    device = torch.device(accelerator.device_type, accelerator.module.current_device())
    return _tried(device, torch.bfloat16 if "bf16" in accelerator.precisions() else torch.float16)


@cache
def _tried(device: torch.device, half: torch.dtype) -> LayerKernels:
    try:
        from instep.devices.triton.layer_trials import tried_layers
    except ImportError as error:
        notice(f"The fused layers need Triton ({error}), so the model's own layers run, which is slower.")
        return LayerKernels()
    return tried_layers(device, half)
