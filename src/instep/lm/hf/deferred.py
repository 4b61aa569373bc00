"""Deferred weights: parameters that have their shape, but get their values from the files only when asked.

That lets a model be quantized, dequantized, merged or run without ever being whole in memory. Until it is filled, such
a parameter is a single NaN, so that code which forgets to ask can't go unnoticed.
"""

import copy
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from instep.distributed.host_sharing import map_on_host
from instep.distributed.world import World
from instep.engine.parallel.placement import HOST, is_borrowed
from instep.lm.hf.four_bit import FourBit
from instep.lm.hf.mapped_files import OpenFile, require_unchanged
from instep.lm.hf.quantized_files import BitsAndBytesTensor
from instep.lm.hf.stored_tensors import StoredTensor
from instep.lm.hf.tensor_names import Conversion, conversions

_SOURCE = "_instep_source"
_IN_A_BLOCK = re.compile(r"\.\d+\.")
Read = TypeVar("Read")


@dataclass(frozen=True)
class Source:
    """Where a parameter's values come from."""

    read: Callable[[], Tensor]
    is_4_bit: bool = False
    """Whether the files hold it in bitsandbytes' 4 bits."""
    as_stored: Callable[[], FourBit] | None = None
    """Those 4 bits, if they are one tensor there."""


def defer(parameter: nn.Parameter, source: Source, dtype: torch.dtype | None = None) -> None:
    """`dtype` is that of the source's values, if it is not the parameter's."""
    parameter.data = _placeholder(parameter.shape, dtype or parameter.dtype, parameter.device)
    vars(parameter)[_SOURCE] = source


def _placeholder(shape: torch.Size, dtype: torch.dtype, device: torch.device = HOST) -> Tensor:
    return torch.full((), torch.nan, dtype=dtype, device=device).expand(shape)


def _is_deferred(parameter: Tensor) -> bool:
    return _SOURCE in vars(parameter) and not any(parameter.stride())  # else it has been given other values since


def source_of(parameter: nn.Parameter) -> Source:
    """The source of any parameter's values. One that is not deferred is its own."""
    return vars(parameter)[_SOURCE] if _is_deferred(parameter) else Source(parameter.data.detach)


def fill(*parameters: nn.Parameter, world: World | None = None) -> None:
    """Give those that are deferred their values. In a `world` every rank calls it, and a host's ranks share them."""
    unread = sorted(filter(_is_deferred, dict.fromkeys(parameters)), key=Tensor.numel)  # so that ranks read alike
    filled = map_on_host(world, lambda parameter: source_of(parameter).read().contiguous(), unread)
    for parameter, values in zip(unread, filled, strict=True):
        parameter.data = values
        del vars(parameter)[_SOURCE]


def from_stored(
    model_class: Any, stored: Mapping[str, StoredTensor], files: list[OpenFile], **arguments: Any
) -> tuple[PreTrainedModel, dict[str, Any]]:
    """`from_pretrained` and its loading info, with the matrices of the model's blocks deferred."""
    checked = partial(_checked, files)
    state = {
        name: _Shape(each.shape)
        if each.dtype and len(each.shape) > 1 and _IN_A_BLOCK.search(name)
        else checked(each.read)
        for name, each in stored.items()
    }
    model, found = model_class.from_pretrained(None, state_dict=state, output_loading_info=True, **arguments)
    tensors = model.state_dict(keep_vars=True)
    made: dict[int, Tensor] = {}
    with torch.device("meta"):  # the model itself will have adapters and other names by the time that it is read
        skeleton = type(model)(copy.deepcopy(model.config))
    for name, conversion in conversions(skeleton, stored)[0].items():
        if (empty := tensors[name]).is_meta:
            source = _source(name, conversion, stored, checked)
            if isinstance(empty, nn.Parameter) and not isinstance(_owner(model, name), nn.Embedding):
                dtype = stored[conversion.names[0]].dtype or empty.dtype
                made[id(empty)] = parameter = nn.Parameter(_placeholder(empty.shape, dtype))
                defer(parameter, source)
            else:
                made[id(empty)] = nn.Parameter(source.read()) if isinstance(empty, nn.Parameter) else source.read()
    for name, tensor in tensors.items():  # by every name, so that tied ones stay tied
        if id(tensor) in made:
            setattr(_owner(model, name), name.rpartition(".")[2], made[id(tensor)])
    return model, found


def _owner(model: nn.Module, name: str) -> nn.Module:
    return model.get_submodule(name.rpartition(".")[0])


def _source(
    name: str, conversion: Conversion, stored: Mapping[str, StoredTensor], checked: Callable[..., Any]
) -> Source:
    read = partial(checked, partial(conversion.apply, name, lambda key: stored[key].read()))
    parts = [stored[key] for key in conversion.names]
    if not isinstance(parts[0], BitsAndBytesTensor):
        return Source(read)
    return Source(read, True, None if conversion.converter else partial(checked, parts[0].four_bit))


def _checked(files: list[OpenFile], read: Callable[[], Read]) -> Read:
    """What `read` gives, in memory of its own and from files that are still as they were opened."""
    require_unchanged(files)
    value: Any = read()
    if isinstance(value, Tensor) and is_borrowed(value):
        value = value.clone()
    require_unchanged(files)
    return value


@dataclass(frozen=True)
class _Shape:
    """Stands in for a tensor of a file. transformers then renames, joins and checks it on the meta device."""

    shape: tuple[int, ...]

    def __getitem__(self, _: Any) -> "_Shape":
        return self

    def to(self, device: Any, dtype: torch.dtype) -> Tensor:
        return torch.empty(self.shape, dtype=dtype, device="meta")
