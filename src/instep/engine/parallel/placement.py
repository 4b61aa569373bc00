"""The device and dtype of each parameter. They move one at a time, for models that don't fit on the device whole."""

from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from instep.distributed.world import World

HOST = torch.device("cpu")
SHARDS_QUANTIZED = torch.__version__ >= "2.13"
"""Whether FSDP2 takes parameters of integers. In torch 2.11 it raises."""
MEMORY_FRACTION_FOR_HOLDING = 0.25
"""How much of the free memory FSDP's whole gradients may take, so that only a step's last micro-batch reduces them.
Beyond about a half, the smaller micro-batches would send more than that saves."""
_OUTSIDE = -1  # in place of a block's index


class Holders:
    """The modules that hold each parameter, so that tied weights stay tied when one is replaced."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        names = {id(parameter): name for name, parameter in model.named_parameters()}
        self._places: dict[str, list[tuple[nn.Module, str]]] = defaultdict(list)
        for module in model.modules():
            for attribute, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
                self._places[names[id(parameter)]].append((module, attribute))

    def get(self, name: str) -> nn.Parameter:
        return getattr(*self._places[name][0])

    def set(self, name: str, parameter: nn.Parameter) -> None:
        for module, attribute in self._places[name]:
            setattr(module, attribute, parameter)

    def move(self, name: str, world: World) -> None:
        """Move a parameter to the world's device, in the way that a module does."""
        carrier = nn.ParameterList([self.get(name)])
        world.accelerator.place(carrier, world.device)
        self.set(name, carrier[0])

    def by_block(self, blocks: list[nn.Module]) -> tuple[list[list[str]], list[str]]:
        """The names of each block's own parameters, and of the others, which include those that blocks share."""
        homes: dict[int, list[int]] = defaultdict(list)
        for index, block in enumerate(blocks):
            for module in block.modules():
                homes[id(module)].append(index)
        for module in _modules_outside(self._model, set(blocks)):
            homes[id(module)].append(_OUTSIDE)
        inner: list[list[str]] = [[] for _ in blocks]
        outer: list[str] = []
        for name, places in self._places.items():
            found = {index for module, _ in places for index in homes[id(module)]}
            if len(found) == 1 and _OUTSIDE not in found:
                inner[found.pop()].append(name)
            else:
                outer.append(name)
        return inner, outer


def _modules_outside(module: nn.Module, blocks: set[nn.Module]) -> Iterator[nn.Module]:
    if module not in blocks:
        yield module
        for child in module.children():
            yield from _modules_outside(child, blocks)


def move_buffers(model: nn.Module, world: World) -> None:
    moved: dict[Tensor, Tensor] = {}
    for module in model.modules():
        for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
            setattr(module, name, moved.setdefault(buffer, buffer.to(world.device)))


def can_shard(world: World) -> bool:
    """Whether torch's own FSDP2 runs on the world's device. It needs streams, which some devices don't have."""
    return hasattr(getattr(torch, world.device.type, None), "Stream") and not world.accelerator.replaces_fsdp


def is_quantized(parameter: Tensor) -> bool:
    """Whether a weight is packed in a way that only its module knows. Then it is never cast."""
    return not (parameter.is_floating_point() or parameter.is_complex())


def is_borrowed(tensor: Tensor) -> bool:
    """Whether its memory is not torch's own, as in a mapped file. Overwriting that file undoes any change to it."""
    return tensor.is_cpu and tensor.layout == torch.strided and not tensor.untyped_storage().resizable()


def compute_dtype(parameter: Tensor, working: torch.dtype | None) -> torch.dtype:
    """The dtype of a weight in forward and backward. fp32 lowers nothing."""
    if working is None or not parameter.is_floating_point():
        return parameter.dtype
    return master_dtype(parameter) if working == torch.float32 else working


def master_dtype(parameter: Tensor) -> torch.dtype:
    return torch.promote_types(parameter.dtype, torch.float32)
