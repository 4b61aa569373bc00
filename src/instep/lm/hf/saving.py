"""Write a trained model as the kind of transformers folder that it came from, a few layers at a time."""

import json
import re
import shutil
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import AutoConfig, GenerationConfig, PreTrainedModel
from transformers.utils import GENERATION_CONFIG_NAME

from instep import files
from instep.data.chat.model_files import read_settings
from instep.devices.host_memory import limit_freed_pages
from instep.distributed.divided import alone
from instep.distributed.rank_zero import on_every_rank, on_rank_zero
from instep.distributed.world import World
from instep.engine.microbatch.partition import balance
from instep.errors import InstepError
from instep.lm.hf.loading import (
    load_config,
    load_skeleton,
    model_folder,
    read_headers,
    set_sub_config_dtypes,
    stored_dtypes,
)
from instep.lm.hf.mapped_files import require_unchanged_files
from instep.lm.hf.score_head import has_trained_head
from instep.lm.hf.stochastic_rounding import rounded
from instep.lm.hf.tensor_names import as_stored, conversions
from instep.model_source import WEIGHTS, WEIGHTS_INDEX, ModelSource

_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
_FILE_BYTES = 2 * 10**9


class WriteError(InstepError):
    """A file of an export could not be written. The message is only the reason."""


@contextmanager
def write_errors() -> Iterator[None]:
    """Turn a failure to write into a `WriteError`, which one rank can pass to all."""
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise WriteError(str(getattr(error, "strerror", None) or error)) from error


def own_modules(model: nn.Module, world: World) -> set[str]:
    """The names of the modules whose parameters this rank writes. They are whole layers, of about equal size in all."""
    sizes: Counter[str] = Counter()
    for name, parameter in model.named_parameters():
        sizes[layer_of(name.rpartition(".")[0] + ".")] += parameter.numel()
    layers = list(sizes)
    own = {layers[index] for index in balance(range(len(layers)), list(sizes.values()), world.size)[world.rank]}
    return {name for name, _ in model.named_modules() if layer_of(name + ".") in own}


def save_model(
    folder: Path,
    model: PreTrainedModel,
    parameters: Iterable[tuple[str, nn.Parameter]],
    source: ModelSource,
    dtype: torch.dtype | None = None,
    world: World | None = None,
) -> None:
    """Write the model as safetensors files with its config. Its weights are freed on the way.

    `parameters` are the model's, and need their values only once they are yielded. Each takes `dtype`, or else its
    dtype in the source's files, and no more than one file's worth is held at a time. Tensors of the source that
    transformers does not load are copied through. The generation config is left to `write_generation_config`.

    In a `world`, every rank calls it with the parameters of its `own_modules`, and writes files of its own. But a
    model that fits in one file is sent to rank 0 for that.
    """
    with nullcontext(world) if world else alone() as ranks:
        writer = _Writer(folder, model, source, dtype, ranks)
        progress = on_every_rank(ranks, partial(writer.write_full_files, parameters))
        if sum(written + held for written, held in progress) < _FILE_BYTES:
            writer.gather_on_rank_zero()
        parts = on_every_rank(ranks, writer.write_the_rest)
        on_rank_zero(ranks, partial(writer.finish, [part for own in parts for part in own]))


@dataclass(frozen=True)
class _Part:
    """A written file of tensors, before it has its number."""

    name: str
    tensors: list[str]
    nbytes: int


class _Writer:
    """One rank's work in `save_model`."""

    def __init__(
        self, folder: Path, model: PreTrainedModel, source: ModelSource, dtype: torch.dtype | None, world: World
    ) -> None:
        self._folder, self._model, self._source, self._world = folder, model, source, world
        self._dtype_of = (lambda name: dtype) if dtype else stored_dtypes(source)
        self._parts: list[_Part] = []
        self._held: dict[str, Tensor] = {}
        """The last tensors, which don't fill a file."""

    @write_errors()
    def write_full_files(self, parameters: Iterable[tuple[str, nn.Parameter]]) -> tuple[int, int]:
        """Gives the bytes that were written, and those that are held."""
        self._folder.mkdir(parents=True, exist_ok=True)
        tensors = self._converted(parameters)
        for group in _in_files(_with_buffers(self._model, tensors) if self._world.rank == 0 else tensors):
            self._held = group
            if _nbytes(group) >= _FILE_BYTES:
                self._write_held()
        return sum(part.nbytes for part in self._parts), _nbytes(self._held)

    def gather_on_rank_zero(self) -> None:
        world = self._world
        held = world.all_gather_object({name: (tensor.shape, tensor.dtype) for name, tensor in self._held.items()})
        if world.rank > 0:
            for name in list(self._held):
                world.send(self._held.pop(name).detach(), 0)
            return
        for rank in range(1, world.size):
            for name, (shape, dtype) in held[rank].items():
                self._held[name] = world.recv(torch.empty(shape, dtype=dtype), rank)

    @write_errors()
    def write_the_rest(self) -> list[_Part]:
        self._write_held()
        unloaded = _in_files(unloaded_tensors(self._source, self._model.config.get_text_config().vocab_size))
        for group in islice(unloaded, self._world.rank, None, self._world.size):
            self._write(group)
        require_unchanged_files(self._model)
        return self._parts

    @write_errors()
    def finish(self, parts: Sequence[_Part]) -> None:
        """Name all ranks' files, and write the config as `save_pretrained` does. That call writes only on rank 0."""
        model = self._model
        _name_files(self._folder, parts)
        first = next(name for name, parameter in model.named_parameters() if parameter.is_floating_point())
        model.config.dtype, model.config.architectures = self._dtype_of(first), [type(model).__name__]
        set_sub_config_dtypes(model.config, self._dtype_of(""))
        model.config.save_pretrained(self._folder)
        _copy_processor_files(model, self._source, self._folder)

    def _converted(self, parameters: Iterable[tuple[str, nn.Parameter]]) -> Iterator[tuple[str, Tensor]]:
        for name, parameter in parameters:
            parameter.data = rounded(parameter.data, self._dtype_of(name), name)
            limit_freed_pages()
            yield name, parameter

    def _write_held(self) -> None:
        group, self._held = self._held, {}
        self._write(as_stored(self._model, {name: tensor.detach() for name, tensor in group.items()}) if group else {})
        for tensor in group.values():
            tensor.data = torch.empty(0, dtype=tensor.dtype)

    def _write(self, tensors: Mapping[str, Tensor]) -> None:
        if tensors:
            path = self._folder / f"part-{self._world.rank}-{len(self._parts)}"
            save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, path, {"format": "pt"})
            files.sync(path)  # only its writer's host can
            self._parts.append(_Part(path.name, list(tensors), _nbytes(tensors)))


def rehearse_saving(
    folder: Path, model: PreTrainedModel, parameters: Iterable[tuple[str, nn.Parameter]], source: ModelSource
) -> int:
    """Do what `save_model` does to a model on the meta device, but write no weights. Gives the bytes they will take."""
    tensors = dict(_with_buffers(model, parameters))
    names = [name for group in _in_files(tensors.items()) for name in as_stored(model, group)]
    model.config.save_pretrained(folder)
    with torch.device("meta"):
        loaded = type(model)(AutoConfig.from_pretrained(folder, trust_remote_code=False))
    if lost := tensors.keys() - conversions(loaded, names)[0].keys():
        raise ValueError(f"transformers would save {min(lost)} under a name that it does not load")
    _copy_processor_files(model, source, folder)
    dtype_of = stored_dtypes(source)
    copied = sum(tensor.nbytes for _, tensor in unloaded_tensors(source))
    return copied + sum(tensor.numel() * dtype_of(name).itemsize for name, tensor in tensors.items())


def unloaded_tensors(source: ModelSource, vocabulary: int = 0) -> Iterator[tuple[str, Tensor]]:
    """The source's tensors that transformers does not load, such as the layers for multi-token prediction.

    The config still describes them, and other runtimes need them. Those layers may have an embedding and an LM head of
    their own, which grow to `vocabulary` by mean rows.
    """
    config, stored = load_config(source), read_headers(source)
    size = config.get_text_config().vocab_size
    _, names = conversions(load_skeleton(source, scorer=has_trained_head(config)), stored)
    for name in sorted(names):
        tensor = stored[name].read()
        if tensor.dim() == 2 and len(tensor) == size < vocabulary and ("embed" in name or "head" in name):
            tensor = torch.cat([tensor, tensor.mean(0).expand(vocabulary - size, -1)])
        yield name, tensor


def _with_buffers(model: PreTrainedModel, parameters: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    yield from parameters
    saved = model.state_dict().keys()
    yield from ((name, buffer) for name, buffer in model.named_buffers() if name in saved)


def _in_files(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    """The tensors, grouped into files. A layer is never split, since several of its weights may be one in the file."""
    group: dict[str, Tensor] = {}
    last_layer = None
    for name, tensor in tensors:
        layer = layer_of(name)
        if layer != last_layer and _nbytes(group) >= _FILE_BYTES:
            yield group
            group = {}
        group[name] = tensor
        last_layer = layer
    yield group


def layer_of(name: str) -> str:
    """A name up to the number of its layer, or else all of it."""
    return re.match(r".*?\.\d+\.|.*", name)[0]  # type: ignore[index]


def _nbytes(tensors: Mapping[str, Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors.values())


def _name_files(folder: Path, parts: Sequence[_Part]) -> None:
    """Give the files transformers' names, and an index if there are several."""
    if len(parts) == 1:
        (folder / parts[0].name).rename(folder / WEIGHTS)
        return
    places: dict[str, str] = {}
    for number, part in enumerate(parts, 1):
        path = (folder / part.name).rename(folder / f"model-{number:05d}-of-{len(parts):05d}.safetensors")
        places |= dict.fromkeys(part.tensors, path.name)
    index = {"metadata": {"total_size": sum(part.nbytes for part in parts)}, "weight_map": places}
    (folder / WEIGHTS_INDEX).write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")


def write_generation_config(folder: Path, source: ModelSource, stop_ids: Sequence[int]) -> None:
    """Write the source's generation config with these stop tokens. All else stays as its publisher wrote it."""
    settings = _generation_settings(source)
    settings["eos_token_id"] = list(stop_ids) if len(stop_ids) > 1 else stop_ids[0]
    if settings.get("pad_token_id") is None:
        settings["pad_token_id"] = stop_ids[0]
    (folder / GENERATION_CONFIG_NAME).write_text(json.dumps(settings, indent=2, sort_keys=True) + "\n")


def _generation_settings(source: ModelSource) -> dict[str, Any]:
    if settings := read_settings(source, GENERATION_CONFIG_NAME) or read_settings(source.whole, GENERATION_CONFIG_NAME):
        return settings
    # Older models keep these in config.json.
    return GenerationConfig.from_model_config(read_settings(source.whole, "config.json")).to_diff_dict()


def _copy_processor_files(model: PreTrainedModel, source: ModelSource, folder: Path) -> None:
    """Copy a multimodal model's processor settings, unless the folder has those that the run trained with."""
    if model.config.get_text_config() is model.config:
        return
    if source.revision is not None:
        from huggingface_hub import snapshot_download

        snapshot_download(source.location, revision=source.revision, allow_patterns=list(_PROCESSOR_FILES))
    for name in _PROCESSOR_FILES:
        if (path := model_folder(source) / name).is_file() and not (folder / name).exists():
            shutil.copyfile(path, folder / name)
