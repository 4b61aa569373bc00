"""Models that are stored quantized, seen as the plain tensors that their files stand for.

The formats are bitsandbytes' 4 bits, MXFP4 as gpt-oss has it, and FP8 with scales by block, channel or tensor.
"""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from instep.lm.hf.four_bit import FourBit
from instep.lm.hf.stored_tensors import StoredTensor, most_common_element
from instep.model_source import StoredQuantization

_BITSANDBYTES_STATE = re.compile(r"\.quant_state\.bitsandbytes__(nf4|fp4)$")
_BITSANDBYTES_PARTS = re.compile(r"\.(nested_)?(absmax|quant_map)$|" + _BITSANDBYTES_STATE.pattern)
_FP8_SCALES = ("_scale_inv", "_scale")
"""Both multiply. The first is the inverse of what the weights were multiplied by to be stored."""
_ACTIVATION_SCALES = re.compile(r"[._](input|activation|output)_scale(_ub)?$|\.(q|k|v|kv|prob)_scale$|_zero_point$")
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_MX_BLOCK = 32


@dataclass(frozen=True)
class _Quantized(StoredTensor):
    """A tensor that is worked out from several. `element` is that of the model's unquantized tensors."""

    parts: Mapping[str, StoredTensor]
    """By what their names add to this one's."""


@dataclass(frozen=True)
class BitsAndBytesTensor(_Quantized):
    """It is read in fp32, since QLoRA too rounds a weight no further than its precision asks."""

    state: Mapping[str, Any]

    def four_bit(self) -> FourBit:
        parts = {ending: part.read().clone() for ending, part in self.parts.items()}
        packed = parts[""].view(-1).view(torch.uint8)[: -(-torch.Size(self.shape).numel() // 2), None]
        weight = FourBit(self.shape, packed, parts[".quant_map"].float(), parts[".absmax"])
        weight = replace(weight, kind=self.state["quant_type"], block=self.state["blocksize"])
        if "nested_offset" not in self.state:
            return replace(weight, scales=weight.scales.float())
        return replace(
            weight,
            scale_levels=parts[".nested_quant_map"].float(),
            scale_scales=parts[".nested_absmax"].float(),
            scale_offset=self.state["nested_offset"],
            scale_block=self.state["nested_blocksize"],
        )

    def read(self) -> Tensor:
        return self.four_bit().dequantize(torch.float32)


@dataclass(frozen=True)
class _Mxfp4Tensor(_Quantized):
    """Experts as (expert, out, block, 16) bytes of two codes, the first in the low bits, and a power of 2 a block."""

    def read(self) -> Tensor:
        levels = torch.tensor([*_E2M1, *(-level for level in _E2M1)])
        pairs = torch.stack([levels.repeat(16), levels.repeat_interleave(16)], 1)
        stack = torch.empty(self.shape, dtype=self.dtype)
        for expert, blocks, scales in zip(
            stack, self.parts["_blocks"].read(), self.parts["_scales"].read(), strict=True
        ):
            values = pairs.index_select(0, blocks.flatten().int()).view(*scales.shape, _MX_BLOCK)
            expert.copy_(values.mul_(_as_factors(scales)[..., None]).flatten(1).T)
        return stack


@dataclass(frozen=True)
class _Fp8Tensor(_Quantized):
    block: tuple[int, ...]
    """How many weights share a scale along each dimension."""

    def read(self) -> Tensor:
        values = self.parts[""].read().float()
        grid = [-(-size // step) for size, step in zip(self.shape, self.block, strict=True)]
        scales = _as_factors(self.parts["scale"].read()).reshape(grid)
        for dim, (size, step) in enumerate(zip(self.shape, self.block, strict=True)):
            if 1 < step < size:
                scales = scales.repeat_interleave(step, dim).narrow(dim, 0, size)
        return values.mul_(scales).to(self.dtype)


def _as_factors(scales: Tensor) -> Tensor:
    """Scales in fp32. Those in bytes are biased exponents."""
    return (scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales).float()


def dequantized(stored: Mapping[str, StoredTensor], quantization: StoredQuantization) -> dict[str, StoredTensor]:
    """The tensors of an unquantized model, in place of codes and scales. Raises `ValueError` if those don't fit."""
    if quantization.format == "bitsandbytes":
        return _from_bitsandbytes(stored)
    return _from_mxfp4(stored) if quantization.format == "MXFP4" else _from_fp8(stored, quantization.block)


def _part(stored: Mapping[str, StoredTensor], name: str) -> StoredTensor:
    if name not in stored:
        raise ValueError(f"it is stored quantized, but its files lack {name}.")
    return stored[name]


def _from_bitsandbytes(stored: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    states = {key[: found.start()]: key for key in stored if (found := _BITSANDBYTES_STATE.search(key))}
    plain = {name: each for name, each in stored.items() if name not in states and not _BITSANDBYTES_PARTS.search(name)}
    element = most_common_element(plain)
    for name, key in states.items():
        state = json.loads(stored[key].read().numpy().tobytes())
        endings = ["", ".absmax", ".quant_map", *[".nested_absmax", ".nested_quant_map"] * ("nested_offset" in state)]
        parts = {ending: _part(stored, name + ending) for ending in endings}
        plain[name] = BitsAndBytesTensor(parts[""].path, name, tuple(state["shape"]), element, parts, state)
    return plain


def _from_mxfp4(stored: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    plain, element = dict(stored), most_common_element(stored)
    for name in [key.removesuffix("_blocks") for key in stored if key.endswith("_blocks")]:
        blocks, scales = plain.pop(name + "_blocks"), _part(stored, name + "_scales")
        if len(scales.shape) != 3 or blocks.shape != (*scales.shape, _MX_BLOCK // 2):
            raise ValueError(f"{blocks.name} and its scales are not MXFP4 experts as gpt-oss stores them.")
        del plain[scales.name]
        experts, rows, groups = scales.shape
        parts = {"_blocks": blocks, "_scales": scales}
        plain[name] = _Mxfp4Tensor(blocks.path, name, (experts, groups * _MX_BLOCK, rows), element, parts)
    return plain


def _from_fp8(stored: Mapping[str, StoredTensor], block: tuple[int, ...]) -> dict[str, StoredTensor]:
    scales = {name: stored[name + end] for end in _FP8_SCALES for name in stored if name + end in stored}
    spent = {scale.name for scale in scales.values()}
    plain = {name: each for name, each in stored.items() if name not in spent and not _ACTIVATION_SCALES.search(name)}
    element = most_common_element(plain)
    for name, codes in list(plain.items()):
        if codes.element.startswith("F8_") != (name in scales):
            problem = f"has scales, but holds {codes.element}" if name in scales else "is in FP8, but has no scales"
            raise ValueError(f"its tensor {name} {problem}.")
        if name in scales:
            parts = {"": codes, "scale": scales[name]}
            plain[name] = _Fp8Tensor(
                codes.path, name, codes.shape, element, parts, _fp8_block(codes, scales[name], block)
            )
    return plain


def _fp8_block(codes: StoredTensor, scales: StoredTensor, declared: tuple[int, ...]) -> tuple[int, ...]:
    """The weights that share a scale. Where the last block is short, as in DeepSeek, only the config tells."""
    grid = (*scales.shape, *[1] * (len(codes.shape) - len(scales.shape)))
    if len(grid) == len(codes.shape):
        block = (*[1] * (len(grid) - len(declared)), *declared)
        if declared and grid == tuple(-(-size // step) for size, step in zip(codes.shape, block, strict=False)):
            return block
        if not any(size % count for size, count in zip(codes.shape, grid, strict=True)):
            return tuple(size // count for size, count in zip(codes.shape, grid, strict=True))
    raise ValueError(
        f"the scales of {codes.name} are {list(scales.shape)}, which fits no blocks of {list(codes.shape)}."
    )
