"""QLoRA's frozen layers: linear layers and stacked experts that hold 4 bits, and dequantize only while they run."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, fields
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from instep.devices.host_memory import limit_freed_pages
from instep.distributed.host_sharing import map_on_host
from instep.distributed.world import World
from instep.engine.blocks import Stage, add_transform, has_transform
from instep.engine.parallel.placement import HOST
from instep.lm.hf import deferred
from instep.lm.hf.four_bit import FourBit, quantize

_IN_4_BITS = "_in_4_bits"


class Nf4Weight(nn.Module):
    """A `FourBit` as a module's frozen parameters, which move and are sharded like any others."""

    def __init__(self, weight: FourBit) -> None:
        super().__init__()
        self.shape = weight.shape
        self._settings: dict[str, Any] = {}
        self._dtypes: dict[str, torch.dtype] = {}
        for name in (field.name for field in fields(weight)):
            value = getattr(weight, name)
            if not isinstance(value, Tensor):
                self._settings[name] = value
                continue
            self._dtypes[name] = value.dtype
            # fp32 is viewed as integers, so that nothing that casts a model's weights rounds it.
            value = value.view(torch.int32) if value.is_floating_point() else value
            if name.endswith("levels"):
                self.register_buffer(name, value, persistent=False)
            else:
                self.register_parameter(name, nn.Parameter(value, requires_grad=False))

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        """The weights in `dtype`. A linear layer's are (out, in)."""
        tensors = {name: getattr(self, name).view(own) for name, own in self._dtypes.items()}
        return FourBit(**self._settings, **tensors).dequantize(dtype, kernels=True)


class Nf4Linear(Nf4Weight):
    """A frozen linear layer with 4-bit weights, which computes in its input's dtype.

    bitsandbytes' own layer fixes its precision at its first call, and in evaluation mode on some CPUs repacks its
    weights into a form that has no gradient.
    """

    def __init__(self, layer: Any, weight: FourBit | None = None) -> None:
        """`weight` is the layer's matrix, as (out, in), if it has been quantized already."""
        weight = weight or quantize(_as_rows(layer, layer.weight), HOST)
        super().__init__(weight)
        self._transposed = not isinstance(layer, nn.Linear)
        self.out_features, self.in_features = weight.shape
        self.bias = layer.bias

    @property
    def weight(self) -> Tensor:
        """The dequantized weight, for the models and adapters that read it."""
        weight = self.dequantize(torch.float32)
        return weight.T if self._transposed else weight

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


def _as_rows(owner: nn.Module, weight: Tensor) -> Tensor:
    """The weight in the layout that is quantized, or back. GPT-2's Conv1D holds a linear layer's transposed."""
    return weight.T if weight.dim() == 2 and not isinstance(owner, nn.Linear) else weight


@dataclass(frozen=True)
class Quantizer:
    """Takes a model's weights to 4 bits, one at a time."""

    weights: Mapping[nn.Module, Iterable[str]]
    """The linear layers and the modules of stacked experts, each with the names of its weights."""
    double: bool
    device: torch.device = HOST

    def pack(self, model: nn.Module, world: World | None = None) -> None:
        """Make the layers hold 4 bits, wherever adapters have since put them. A `world`'s ranks share the work."""
        places = [
            (parent, name, child, attribute)
            for parent in model.modules()
            for name, child in parent.named_children()
            for attribute in self.weights.get(child, ())
        ]

        def in_4_bits(place: tuple[nn.Module, str, nn.Module, str]) -> FourBit | None:
            *_, child, attribute = place
            weight = self._four_bit(child, deferred.source_of(child.get_parameter(attribute)))
            limit_freed_pages()
            return weight

        weights = map_on_host(world, in_4_bits, places)
        for (parent, name, child, attribute), weight in zip(places, weights, strict=True):
            if weight and len(weight.shape) == 2:
                setattr(parent, name, Nf4Linear(child, weight))
            elif weight:
                _pack_experts(model, child, attribute, weight)

    def defer(self) -> None:
        """Leave the layers plain, but have their weights read as what 4 bits make of them."""
        for owner, attributes in self.weights.items():
            for parameter in map(owner.get_parameter, attributes):
                if not (source := deferred.source_of(parameter)).is_4_bit:
                    deferred.defer(parameter, deferred.Source(partial(self._dequantized, owner, source)))

    def _dequantized(self, owner: nn.Module, source: deferred.Source) -> Tensor:
        weight = quantize(_as_rows(owner, source.read()), self.device, double=self.double)
        return _as_rows(owner, weight.dequantize(torch.float32, kernels=True))

    def _four_bit(self, owner: nn.Module, source: deferred.Source) -> FourBit | None:
        """The weight in 4 bits. One that is stored so keeps its values to the bit, or else stays dequantized."""
        if source.as_stored:
            return source.as_stored()
        values = _as_rows(owner, source.read())
        weight = quantize(values, self.device, double=self.double and not source.is_4_bit)
        # transformers has joined it from several. Quantizing finds their codes again if the blocks are still whole.
        return weight if not source.is_4_bit or torch.equal(weight.dequantize(values.dtype), values) else None


def _pack_experts(model: nn.Module, experts: nn.Module, attribute: str, weight: FourBit) -> None:
    delattr(experts, attribute)
    experts.add_module(attribute + _IN_4_BITS, Nf4Weight(weight))
    outermost = next(module for module in model.modules() if _base_of(module) is experts)
    add_transform(outermost, Stage.WEIGHTS, partial(_run_experts, outermost, experts))


def packed_stack(experts: nn.Module, attribute: str) -> Nf4Weight | None:
    """The experts' stack of this name, if it is in 4 bits."""
    return getattr(experts, attribute + _IN_4_BITS, None)


def _base_of(module: nn.Module) -> nn.Module:
    """The module inside peft's wrappers, of which experts have one for each stack."""
    inner = dict(module.named_children()).get("base_layer")
    return module if inner is None else _base_of(inner)


def _run_experts(
    outermost: nn.Module, experts: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """The experts' own forward, with any adapters, on stacks that exist only meanwhile. Backward runs it again."""
    if has_transform(outermost, Stage.KERNELS):  # grouped matmuls dequantize for themselves, one stack at a time
        return forward(*args, **kwargs)

    def run(*inputs: Any) -> Any:
        hidden = next(each for each in (*inputs, *kwargs.values()) if torch.is_floating_point(each))
        stacks = {name: child for name, child in experts.named_children() if isinstance(child, Nf4Weight)}
        try:
            for name, stack in stacks.items():
                experts.register_buffer(name.removesuffix(_IN_4_BITS), stack.dequantize(hidden.dtype))
            return forward(*inputs, **kwargs)
        finally:
            for name in stacks:
                experts.register_buffer(name.removesuffix(_IN_4_BITS), None)

    if not torch.is_grad_enabled():
        return run(*args)
    return checkpoint(run, *args, use_reentrant=False, preserve_rng_state=False)
