"""What is changed about a model while it decodes, and put back afterwards."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from instep.devices.decoding import Decoding, Layer


@contextmanager
def faster_layers(model: nn.Module, kernels: Decoding) -> Iterator[None]:
    """Linear layers and norms run on the device's kernels for few rows, if it has any.

    The weights must stay where they are meanwhile. Hooks, and adapters around a layer, still run.
    """
    offsets: dict[type, int | None] = {}
    replaced = []
    try:
        for module in model.modules():
            if "forward" not in vars(module) and (forward := _faster(module, kernels, offsets)):
                module.forward = forward
                replaced.append(module)
        yield
    finally:
        for module in replaced:
            del module.forward


@contextmanager
def without_bookkeeping(model: nn.Module) -> Iterator[None]:
    """Inference mode, which spares each small operation some time. Training can't use the tensors that it makes."""
    try:
        with torch.inference_mode():
            yield
    finally:
        for module in model.modules():  # such as rotary frequencies that a long row has changed
            for name, value in [*module.named_buffers(recurse=False, remove_duplicate=False), *vars(module).items()]:
                if isinstance(value, Tensor) and value.is_inference():
                    setattr(module, name, value.clone())


def _faster(module: nn.Module, kernels: Decoding, offsets: dict[type, int | None]) -> Layer | None:
    kind = type(module)
    if type(module) is nn.Linear:
        return kernels.linear(module.weight, module.bias)
    if not kind.__name__.endswith("RMSNorm"):
        return None
    if kind not in offsets:
        # Some models scale by the weight and some by 1 + weight. A norm that does neither stays as it is.
        offsets[kind] = next((offset for offset in (0, 1) if _is_same(module, _norm(module, kernels, offset))), None)
    return None if (offset := offsets[kind]) is None else _norm(module, kernels, offset)


def _norm(module: nn.Module, kernels: Decoding, offset: int) -> Layer | None:
    weight, epsilon = getattr(module, "weight", None), getattr(module, "variance_epsilon", getattr(module, "eps", None))
    if weight is None or weight.dim() != 1 or epsilon is None:
        return None
    return kernels.rms_norm(weight + offset if offset else weight, epsilon)


def _is_same(module: nn.Module, norm: Layer | None) -> bool:
    if norm is None or len(inspect.signature(module.forward).parameters) != 1:
        return False
    weight = module.get_parameter("weight")
    trial = torch.arange(len(weight), device=weight.device).to(weight.dtype)[None, None] / 1000
    return torch.allclose(norm(trial), module.forward(trial), rtol=1e-5, atol=1e-7)
