"""Move and replace a model's parameters one at a time, for models that don't fit on the device whole."""

from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from instep.distributed.world import World

HOST = torch.device("cpu")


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

    def move(self, name: str, world: World) -> nn.Parameter:
        """To the world's device, in the way that a module moves it."""
        carrier = nn.ParameterList([self.get(name)])
        world.accelerator.place(carrier, world.device)
        self.set(name, carrier[0])
        return carrier[0]

    def by_block(self, blocks: list[nn.Module]) -> tuple[list[list[str]], list[str]]:
        """The names of each block's own parameters, and of the others, which include those that blocks share."""
        homes: dict[int, list[int]] = defaultdict(list)
        for index, block in enumerate(blocks):
            for module in block.modules():
                homes[id(module)].append(index)
        for module in _modules_outside(self._model, set(blocks)):
            homes[id(module)].append(-1)
        inner: list[list[str]] = [[] for _ in blocks]
        outer: list[str] = []
        for name, places in self._places.items():
            found = {index for module, _ in places for index in homes[id(module)]}
            (inner[min(found)] if len(found) == 1 and min(found) >= 0 else outer).append(name)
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
    """FSDP2 needs streams, which some devices don't have."""
    return hasattr(getattr(torch, world.device.type, None), "Stream")


def is_quantized(parameter: Tensor) -> bool:
    """Such a weight is packed in a way that only its module knows, so it is neither cast nor divided."""
    return not (parameter.is_floating_point() or parameter.is_complex())


def compute_dtype(parameter: Tensor, working: torch.dtype | None) -> torch.dtype:
    """What a weight is cast to for the passes. fp32 lowers nothing."""
    if working is None or is_quantized(parameter) or not parameter.is_floating_point():
        return parameter.dtype
    return master_dtype(parameter) if working == torch.float32 else working


def master_dtype(parameter: Tensor) -> torch.dtype:
    return torch.promote_types(parameter.dtype, torch.float32)
