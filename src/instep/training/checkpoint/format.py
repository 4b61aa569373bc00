"""One checkpoint on disk: safetensors files and JSON, under a manifest of sizes and checksums. Nothing is pickled.

step-000120/
  ENGINE.weights.safetensors     weights/NAME and buffers/NAME, by the plain model's names, tied weights once
  ENGINE.optimizer.safetensors   NAME/KEY
  ENGINE.average.safetensors     average/NAME, if the engine keeps one
  state.json                     the format's version, the step, and all that is no tensor
  manifest.json                  written last

That is format 1. Format 2 is for state that is sharded (ZeRO-1 and FSDP) or large: each rank writes its shards into
files of its own, such as ENGINE.rank-3.weights.safetensors, and what is not sharded is in those of rank 0.
"""

import json
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from instep import hashing
from instep.engine.parallel.shards import Shard
from instep.errors import InputError
from instep.training.checkpoint import tensor_files
from instep.training.checkpoint.tensor_files import StoredTensor

FORMAT = 2
_STATE, MANIFEST = "state.json", "manifest.json"
_MOST_OPEN_FILES = 200
"""Beyond this many, a file is opened anew for each read, to stay below the usual limit on open files."""

Manifest = dict[str, list[int]]
"""Each file's size and CRC-32, by its name."""


def folder_of(checkpoints: Path, step: int) -> Path:
    return checkpoints / f"step-{step:06d}"


def saved_steps(checkpoints: Path) -> list[int]:
    """The steps that have a checkpoint, whole or damaged. A folder of that name may hold only the user's files."""
    names = (re.fullmatch(r"step-(\d+)", path.name) for path in checkpoints.glob("step-*"))
    return sorted(step for step in {int(name[1]) for name in names if name} if _is_saved(folder_of(checkpoints, step)))


def _is_saved(folder: Path) -> bool:
    with suppress(OSError, ValueError):
        return bool(read_manifest(folder))
    return (folder / _STATE).is_file() and any(folder.glob("*.weights.safetensors"))


def _file_name(engine: str, kind: str, rank: int, writers: int) -> str:
    return f"{engine}.rank-{rank}.{kind}.safetensors" if writers > 1 else f"{engine}.{kind}.safetensors"


def _writers_of(value: Tensor | Shard, size: int) -> int:
    """How many ranks, from the first on, hold all of a tensor between them. Any others have only replicas."""
    return value.parts or size if isinstance(value, Shard) else 1


@dataclass(frozen=True)
class RankFiles:
    """The files that one rank will write of a checkpoint. Their tensors are training's own until they are copied."""

    tensors: dict[str, dict[str, Tensor]]
    """By file name, then by key."""
    state: str | None
    """The text of state.json, on rank 0."""
    writers: int
    """How many ranks write: those of the first sharding group, or rank 0 alone if nothing is sharded."""

    @classmethod
    def of(
        cls, step: int, engines: Mapping[str, dict[str, Any]], state: Any, protects: int | None, rank: int, size: int
    ) -> "RankFiles":
        """Sort the engines' states into files. `engines` has each engine's `own_state`."""
        groups: dict[tuple[str, str], dict[str, Tensor | Shard]] = {}
        plain = {}
        for engine, saved in engines.items():
            plain[engine] = {key: value for key, value in saved.items() if key not in ("weights", "buffers", "average")}
            slots = {f"{name}/{key}": value for name, own in saved["optimizer"].items() for key, value in own.items()}
            groups[engine, "optimizer"] = {key: v for key, v in slots.items() if isinstance(v, Tensor | Shard)}
            plain[engine]["optimizer"] = {key: v for key, v in slots.items() if not isinstance(v, Tensor | Shard)}
            for kind, file in (("weights", "weights"), ("buffers", "weights"), ("average", "average")):
                if kind in saved:
                    groups.setdefault((engine, file), {}).update({f"{kind}/{key}": v for key, v in saved[kind].items()})
        writers = max((_writers_of(value, size) for group in groups.values() for value in group.values()), default=1)
        header = {"format": FORMAT, "writers": writers} if writers > 1 else {"format": 1}
        try:
            text = json.dumps({**header, "step": step, "protects": protects, "engines": plain, "state": state})
        except TypeError as error:
            raise InputError(f"A checkpoint's state must be JSON, so that loading it runs no code: {error}.") from error
        tensors = {}
        for (engine, kind), group in groups.items():
            own = {key: value for key, value in group.items() if rank < _writers_of(value, size)}
            name = _file_name(engine, kind, rank, writers)
            tensors[name] = {key: value.local if isinstance(value, Shard) else value for key, value in own.items()}
        return cls(tensors, text if rank == 0 else None, writers)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for file in self.tensors.values() for tensor in file.values())

    def copy_to_host(self, prefix: str = "") -> None:
        """Replace the tensors that are not written yet, and whose keys start with `prefix`, by copies on the CPU."""
        for file in self.tensors.values():
            file |= {key: t.detach().to("cpu", copy=True) for key, t in file.items() if key.startswith(prefix)}

    def write_files(self, folder: Path, before_each_tensor: Callable[[], None]) -> Manifest:
        """Write this rank's files into `folder`. Each tensor is released once it is written."""
        contents: dict[str, Iterable[Any]] = {
            name: tensor_files.encoded(tensors, before_each_tensor) for name, tensors in self.tensors.items()
        }
        if self.state is not None:
            contents[_STATE] = [self.state.encode()]
        return {name: _write(folder / name, pieces) for name, pieces in contents.items()}


def write_manifest(folder: Path, manifest: Manifest) -> None:
    (folder / MANIFEST).write_text(json.dumps(manifest, separators=(",", ":")))


def read_manifest(folder: Path) -> Manifest:
    """Raises ValueError if the file is no checkpoint's manifest."""
    try:
        manifest = {
            name: [int(size), int(crc)] for name, (size, crc) in json.loads((folder / MANIFEST).read_bytes()).items()
        }
    except (TypeError, AttributeError) as error:
        raise ValueError(error) from error
    if _STATE not in manifest:
        raise ValueError(f"it does not list {_STATE}")
    return manifest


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
        manifest = read_manifest(folder)
    except FileNotFoundError:
        return f"{MANIFEST} is missing"
    except ValueError:
        return f"{MANIFEST} can't be read"
    present = {path.name for path in folder.iterdir()}
    if missing := manifest.keys() - present:
        return f"{min(missing)} is missing"
    # In the manifest's order, which is the ranks', each rank checks about the bytes that it will load.
    sizes = {folder / name: size for name, (size, _) in manifest.items() if name == _STATE or name.endswith(only)}
    for path, expected in sizes.items():
        if (size := path.stat().st_size) != expected:
            return f"{path.name} has {size:,} bytes instead of {expected}"
    differing = (path.name for path, crc in hashing.checksums(sizes).items() if crc != manifest[path.name][1])
    return next((f"{name} does not match its checksum" for name in differing), None)


def read_state(folder: Path) -> dict[str, Any]:
    state = json.loads((folder / _STATE).read_bytes())
    if state["format"] > FORMAT:
        raise InputError(f"The checkpoint {folder} has format {state['format']}, from a newer instep. Upgrade instep.")
    return state


def _files_of(folder: Path, engine: str, kind: str) -> list[Path]:
    writers = read_state(folder).get("writers", 1)
    paths = [folder / _file_name(engine, kind, rank, writers) for rank in range(writers)]
    return paths if kind != "average" or paths[0].exists() else []


def _by_kind(*groups: Sequence[Any]) -> dict[str, dict[str, StoredTensor]]:
    found: dict[str, dict[str, StoredTensor]] = {"weights": {}, "buffers": {}, "average": {}}
    for group in groups:
        for key, tensor in tensor_files.index(group).items():
            kind, _, name = key.partition("/")
            found[kind][name] = tensor
    return found


@contextmanager
def open_weights(folder: Path, engine: str) -> Iterator[dict[str, dict[str, StoredTensor]]]:
    """An engine's `weights`, `buffers` and `average`, by name and not yet read. The open files survive pruning."""
    groups: list[list[Any]] = [_files_of(folder, engine, kind) for kind in ("weights", "average")]
    with ExitStack() as stack:
        if sum(map(len, groups)) <= _MOST_OPEN_FILES:
            groups = [[stack.enter_context(path.open("rb")) for path in group] for group in groups]
        yield _by_kind(*groups)


def read_engine(folder: Path, engine: str) -> dict[str, Any]:
    """What `Engine.load_state_dict` takes. Its tensors are on disk, and each rank reads only its own shards."""
    engines = read_state(folder)["engines"]
    if engine not in engines:
        raise InputError(f"The checkpoint {folder} holds the engines {list(engines)}, but none named {engine!r}.")
    optimizer: dict[str, dict[str, Any]] = {}
    slots = engines[engine]["optimizer"] | tensor_files.index(_files_of(folder, engine, "optimizer"))
    for key, value in slots.items():
        name, _, slot = key.rpartition("/")
        optimizer.setdefault(name, {})[slot] = value
    weights = _by_kind(*(_files_of(folder, engine, kind) for kind in ("weights", "average")))
    return engines[engine] | weights | {"optimizer": optimizer}
