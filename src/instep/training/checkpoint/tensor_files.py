"""safetensors files, written and read a tensor at a time. The library's own code wants or maps all of them at once."""

import json
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from io import BufferedReader
from pathlib import Path
from types import EllipsisType
from typing import Any

import torch
from torch import Tensor

_CODES = {
    torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16", torch.complex64: "C64",
    torch.int64: "I64", torch.int32: "I32", torch.int16: "I16", torch.int8: "I8", torch.uint8: "U8", torch.bool: "BOOL",
}  # fmt: skip
_DTYPES = {code: dtype for dtype, code in _CODES.items()}


def encoded(tensors: dict[str, Tensor], before_each: Callable[[], None]) -> Iterator[Any]:
    """The file's bytes in pieces. Each tensor is taken out of the dict when its turn comes."""
    header, offset = {}, 0
    for name, tensor in sorted(tensors.items(), key=lambda item: -item[1].element_size()):  # keeps each aligned
        span = [offset, offset + tensor.nbytes]
        header[name] = {"dtype": _CODES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": span}
        offset += tensor.nbytes
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    yield len(text).to_bytes(8, "little") + text
    for name in header:
        before_each()
        tensor = tensors.pop(name)
        if tensor.numel():
            yield _bytes_of(tensor.detach().cpu().contiguous())


def _bytes_of(tensor: Tensor) -> Any:
    return tensor.view(-1).view(torch.uint8).numpy()


@dataclass(frozen=True)
class _ShardOnDisk:
    """Where the bytes of one shard of a tensor lie."""

    file: Path | BufferedReader
    offset: int
    size: int


@dataclass(frozen=True)
class StoredTensor:
    """A tensor on disk, which may be sharded along its first dimension over several files."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    shards: tuple[_ShardOnDisk, ...]

    def read(self) -> Tensor:
        return self[...]

    def __getitem__(self, rows: slice | EllipsisType) -> Tensor:
        """Read only this slice of the first dimension, which must have no stride."""
        shape, skipped = self.locate(rows)
        return self.read_into(torch.empty(shape, dtype=self.dtype), skipped)

    def locate(self, rows: slice | EllipsisType) -> tuple[tuple[int, ...], int]:
        """The shape of these rows, and the number of bytes before them."""
        if not isinstance(rows, slice):
            return self.shape, 0
        start, stop, _ = rows.indices(self.shape[0])
        return (stop - start, *self.shape[1:]), start * math.prod(self.shape[1:]) * self.dtype.itemsize

    def read_into(self, tensor: Tensor, skipped: int) -> Tensor:
        """Fill a contiguous tensor with the bytes that follow the `skipped` ones."""
        unfilled = memoryview(_bytes_of(tensor) if tensor.numel() else b"")
        for shard in self.shards:
            if (count := min(len(unfilled), shard.size - skipped)) > 0:
                with _opened(shard.file) as file:
                    file.seek(shard.offset + skipped)
                    if file.readinto(unfilled[:count]) != count:
                        raise OSError(f"{file.name} ends early")
                unfilled = unfilled[count:]
            skipped = max(0, skipped - shard.size)
        return tensor


def index(files: Sequence[Path | BufferedReader]) -> dict[str, StoredTensor]:
    """The tensors in these files, unread. A name that is in several has one shard in each, in the files' order."""
    tensors: dict[str, StoredTensor] = {}
    for source in files:
        with _opened(source) as file:
            length = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(length))
        for name, entry in header.items():
            start, stop = entry["data_offsets"]
            shard = _ShardOnDisk(source, 8 + length + start, stop - start)
            if (earlier := tensors.get(name)) is None:
                tensors[name] = StoredTensor(tuple(entry["shape"]), _DTYPES[entry["dtype"]], (shard,))
            else:
                shape = (earlier.shape[0] + entry["shape"][0], *earlier.shape[1:]) if earlier.shape else ()
                tensors[name] = StoredTensor(shape, earlier.dtype, (*earlier.shards, shard))
    return tensors


def _opened(file: Path | BufferedReader) -> Any:
    return file.open("rb") if isinstance(file, Path) else nullcontext(file)
