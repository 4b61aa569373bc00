"""A GGUF file's tensors, written from a transformers folder and read back, one at a time."""

import math
from collections.abc import Callable, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any, Literal

import gguf
import numpy as np
import torch
from torch import Tensor

from instep.devices.host_memory import limit_freed_pages
from instep.lm.hf.loading import read_headers
from instep.lm.hf.stochastic_rounding import rounded
from instep.model_source import ModelSource
from instep.recipes.export.gguf.architecture import Architecture

GgufType = Literal["f16", "q8_0"]
_Element = gguf.GGMLQuantizationType


def write_file(
    path: Path, source: ModelSource, architecture: Architecture, metadata: Mapping[str, Any], kind: GgufType
) -> None:
    """Write the metadata, and the model's tensors in llama.cpp's layout. Matrices take `kind`, and vectors fp32."""
    computed, headers = architecture.computed_tensors(), read_headers(source)
    stored = {name: tensor for own, tensor in headers.items() if (name := architecture.tensor_name(own))}
    shapes = {name: tuple(tensor.shape) for name, tensor in computed.items()}
    shapes |= {name: tensor.shape for name, tensor in stored.items()}
    elements = {name: _element(shape, kind) for name, shape in shapes.items()}
    with closing(gguf.GGUFWriter(path, architecture.name)) as writer:
        writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{kind.upper()}"])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        for key, value in metadata.items():
            is_count = type(value) is int
            writer.add_key_value(
                key, value, gguf.GGUFValueType.UINT32 if is_count else gguf.GGUFValueType.get_type(value)
            )
        for name, shape in shapes.items():
            block, block_bytes = gguf.GGML_QUANT_SIZES[elements[name]]
            size = math.prod(shape) // block * block_bytes
            writer.add_tensor_info(name, shape, np.dtype(np.float32), size, elements[name])
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for name, element in elements.items():
            tensor = computed[name] if name in computed else architecture.rearranged(name, stored[name].read().float())
            tensor = rounded(tensor, torch.float16, name) if element == _Element.F16 else tensor
            writer.write_tensor_data(gguf.quantize(tensor.numpy(), element))
            limit_freed_pages()


def weights_in(path: Path, architecture: Architecture) -> Callable[[str, Tensor], Tensor]:
    """A look-up of what the file holds for a parameter of transformers', given its name and its own values."""
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}

    def read(own_name: str, own: Tensor) -> Tensor:
        if (name := architecture.tensor_name(own_name)) is None:
            return own if architecture.has_towers else torch.full_like(own, torch.nan)
        values = torch.tensor(gguf.dequantize(tensors[name].data, tensors[name].tensor_type))
        return architecture.rearranged(name, values, back=True)

    return read


def _element(shape: tuple[int, ...], kind: GgufType) -> gguf.GGMLQuantizationType:
    if len(shape) == 1:
        return _Element.F32
    has_whole_blocks = shape[-1] % gguf.GGML_QUANT_SIZES[_Element.Q8_0][0] == 0
    return _Element.Q8_0 if kind == "q8_0" and has_whole_blocks else _Element.F16
