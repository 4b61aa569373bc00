"""What is changed about a model while it decodes, and put back afterwards."""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from instep.devices.decoding import Decoding, Layer

_ROTARY = "apply_rotary_pos_emb"


@contextmanager
def faster_layers(model: nn.Module, kernels: Decoding, device: torch.device) -> Iterator[None]:
    """Linear layers, norms and the rotary embedding run on the device's kernels for few rows, if it has any.

    The weights must stay where they are meanwhile. Hooks, and adapters around a layer, still run.
    """
    offsets: dict[type, int | None] = {}
    with ExitStack() as undo:
        for module in model.modules():
            if "forward" not in vars(module) and (forward := _faster(module, kernels, offsets)):
                module.forward = forward
                undo.callback(delattr, module, "forward")
        # The rotary embedding is no layer, but a function that each model's file defines and calls by this name.
        for file in {sys.modules.get(type(module).__module__) for module in model.modules()}:
            if (own := getattr(file, _ROTARY, None)) and (faster := _faster_rotary(own, kernels, device)):
                setattr(file, _ROTARY, faster)
                undo.callback(setattr, file, _ROTARY, own)
        yield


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


def _faster_rotary(own: Callable[..., Any], kernels: Decoding, device: torch.device) -> Callable[..., Any] | None:
    """None unless the kernel does what the model's own function does. Some pair neighbouring elements instead."""
    if not kernels.rotates:
        return None

    def faster(*arguments: Any, **options: Any) -> Any:
        # Other models of this kind call the same function, perhaps to train on another thread.
        if len(arguments) == 4 and not options and not torch.is_grad_enabled() and arguments[0].device == device:
            query, key, cosines, sines = arguments
            query, key = kernels.rotate(query, cosines, sines), kernels.rotate(key, cosines, sines)
            if query is not None and key is not None:
                return query, key
        return own(*arguments, **options)

    numbers = torch.arange(6 * 3 * 64, device=device).sin().view(1, 6, 3, 64)
    trial = numbers[:, :2], numbers[:, 2:4], numbers[:, 4], numbers[:, 5]
    with suppress(Exception):  # it may take other arguments
        if all(torch.allclose(a, b, atol=1e-6) for a, b in zip(faster(*trial), own(*trial), strict=True)):
            return faster
    return None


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
