"""One checkpoint on disk: safetensors files and JSON, under a manifest of sizes and checksums. Nothing is pickled.

step-000120/
  ENGINE.weights.safetensors     weights/NAME and buffers/NAME, by the plain model's names, tied weights once
  ENGINE.optimizer.safetensors   NAME/KEY
  state.json                     the format's version, the step, and all that is no tensor
  manifest.json                  written last
"""

import json
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from instep.errors import InputError

FORMAT = 1
_STATE, _MANIFEST = "state.json", "manifest.json"
_BLOCK = 1 << 22
_DTYPES = {
    torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16", torch.complex64: "C64",
    torch.int64: "I64", torch.int32: "I32", torch.int16: "I16", torch.int8: "I8", torch.uint8: "U8", torch.bool: "BOOL",
}  # fmt: skip


def folder_of(checkpoints: Path, step: int) -> Path:
    return checkpoints / f"step-{step:06d}"


def saved_steps(checkpoints: Path) -> list[int]:
    names = (re.fullmatch(r"step-(\d+)", path.name) for path in checkpoints.glob("step-*"))
    return sorted(int(name[1]) for name in names if name)


@dataclass(frozen=True)
class Contents:
    """What a checkpoint will hold, with its tensors still where they are."""

    tensors: dict[str, dict[str, Tensor]]
    """By file."""
    state: str

    @classmethod
    def of(cls, step: int, engines: Mapping[str, dict[str, Any]], state: Any, protects: int | None) -> "Contents":
        tensors: dict[str, dict[str, Tensor]] = {}
        plain = {}
        for engine, saved in engines.items():
            plain[engine] = {key: value for key, value in saved.items() if key not in ("weights", "buffers")}
            slots = {f"{name}/{key}": value for name, own in saved["optimizer"].items() for key, value in own.items()}
            plain[engine]["optimizer"] = {key: value for key, value in slots.items() if not isinstance(value, Tensor)}
            tensors[f"{engine}.optimizer.safetensors"] = {k: v for k, v in slots.items() if isinstance(v, Tensor)}
            tensors[f"{engine}.weights.safetensors"] = {
                f"{kind}/{name}": tensor for kind in ("weights", "buffers") for name, tensor in saved[kind].items()
            }
        try:
            text = json.dumps({"format": FORMAT, "step": step, "protects": protects, "engines": plain, "state": state})
        except TypeError as error:
            raise InputError(f"A checkpoint's state must be JSON, so that loading it runs no code: {error}.") from error
        return cls(tensors, text)

    @property
    def bytes(self) -> int:
        return sum(tensor.nbytes for file in self.tensors.values() for tensor in file.values())

    def copy_to_host(self, prefix: str = "") -> None:
        """Take copies of the tensors that are not written yet, or of those whose names start like this."""
        for file in self.tensors.values():
            file |= {key: t.detach().to("cpu", copy=True) for key, t in file.items() if key.startswith(prefix)}

    def write_files(self, folder: Path, before_each_tensor: Callable[[], None]) -> dict[str, list[int]]:
        """Gives the manifest. Each tensor is let go once it is written."""
        files = {name: _safetensors(tensors, before_each_tensor) for name, tensors in self.tensors.items()}
        return {
            name: _write(folder / name, pieces) for name, pieces in {**files, _STATE: [self.state.encode()]}.items()
        }


def write_manifest(folder: Path, manifest: Mapping[str, list[int]]) -> None:
    (folder / _MANIFEST).write_text(json.dumps(manifest, separators=(",", ":")))


def _safetensors(tensors: dict[str, Tensor], before_each: Callable[[], None]) -> Iterator[Any]:
    """The library's writer wants all tensors on the host at once, and its file would be read again for a checksum."""
    header, offset = {}, 0
    for name, tensor in sorted(tensors.items(), key=lambda item: -item[1].element_size()):  # keeps each aligned
        span = [offset, offset := offset + tensor.nbytes]
        header[name] = {"dtype": _DTYPES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": span}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    yield len(text).to_bytes(8, "little") + text
    for name in header:
        before_each()
        if (tensor := tensors.pop(name)).numel():
            yield tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()


def _write(path: Path, pieces: Iterable[Any]) -> list[int]:
    checksum = 0
    with path.open("wb") as file:
        for piece in pieces:
            file.write(piece)
            checksum = zlib.crc32(piece, checksum)
        return [file.tell(), checksum]


def damage(folder: Path, only: tuple[str, ...] = ("",)) -> str | None:
    """What is wrong with a checkpoint, if anything. `only` limits the check to files with these endings."""
    try:
        manifest = {name: (size, crc) for name, (size, crc) in json.loads((folder / _MANIFEST).read_bytes()).items()}
    except FileNotFoundError:
        return f"{_MANIFEST} is missing"
    except (ValueError, TypeError, AttributeError):
        return f"{_MANIFEST} can't be read"
    present = {path.name for path in folder.iterdir()}
    for name in sorted({_STATE, *manifest}):
        if name not in present or name not in manifest:
            return f"{name} is missing"
        if name == _STATE or name.endswith(only):
            if (size := (folder / name).stat().st_size) != manifest[name][0]:
                return f"{name} has {size:,} bytes instead of {manifest[name][0]}"
            if _checksum(folder / name) != manifest[name][1]:
                return f"{name} does not match its checksum"
    return None


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(_BLOCK):
            checksum = zlib.crc32(block, checksum)
    return checksum


def read_state(folder: Path) -> dict[str, Any]:
    state = json.loads((folder / _STATE).read_bytes())
    if state["format"] > FORMAT:
        raise InputError(f"The checkpoint {folder} has format {state['format']}, from a newer instep. Upgrade instep.")
    return state


def read_weights(folder: Path, engine: str) -> dict[str, dict[str, Tensor]]:
    """`weights` and `buffers`, each by name."""
    found: dict[str, dict[str, Tensor]] = {"weights": {}, "buffers": {}}
    for key, tensor in load_file(folder / f"{engine}.weights.safetensors").items():
        kind, _, name = key.partition("/")
        found[kind][name] = tensor
    return found


def read_engine(folder: Path, engine: str) -> dict[str, Any]:
    """What `Engine.load_state_dict` takes."""
    engines = read_state(folder)["engines"]
    if engine not in engines:
        raise InputError(f"The checkpoint {folder} holds the engines {list(engines)}, but none named {engine!r}.")
    optimizer: dict[str, dict[str, Any]] = {}
    for key, value in (engines[engine]["optimizer"] | load_file(folder / f"{engine}.optimizer.safetensors")).items():
        name, _, slot = key.rpartition("/")
        optimizer.setdefault(name, {})[slot] = value
    return engines[engine] | read_weights(folder, engine) | {"optimizer": optimizer}
