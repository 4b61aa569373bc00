"""The tensors in a model's safetensors files, known by their headers and read one at a time."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch
from safetensors import safe_open
from torch import Tensor

_DTYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}


@dataclass(frozen=True)
class StoredTensor:
    """A tensor in a model's files."""

    path: str
    name: str
    shape: tuple[int, ...]
    element: str
    """safetensors' name for the type of its elements."""

    @property
    def dtype(self) -> torch.dtype | None:
        """None if it holds no ordinary floating-point numbers."""
        return _DTYPES.get(self.element)

    def read(self) -> Tensor:
        with safe_open(self.path, "pt") as file:
            return file.get_tensor(self.name)


def tensors_in(paths: Iterable[str]) -> dict[str, StoredTensor]:
    found = {}
    for path in paths:
        with safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118
                header = file.get_slice(name)
                found[name] = StoredTensor(path, name, tuple(header.get_shape()), header.get_dtype())
    return found


def most_common_element(stored: Mapping[str, StoredTensor]) -> str:
    counts = Counter(tensor.element for tensor in stored.values() if tensor.dtype)
    return max(counts, key=counts.__getitem__, default="F32")


def most_common_dtype(stored: Mapping[str, StoredTensor]) -> torch.dtype:
    return _DTYPES[most_common_element(stored)]
