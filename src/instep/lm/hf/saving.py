"""Write a trained model as the kind of transformers folder that it came from, a few layers at a time."""

import json
import re
import shutil
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import AutoConfig, GenerationConfig, PreTrainedModel
from transformers.utils import GENERATION_CONFIG_NAME

from instep.data.chat.model_files import read_settings
from instep.devices.host_memory import return_freed_pages
from instep.lm.hf.loading import (
    load_config,
    load_skeleton,
    model_folder,
    read_headers,
    set_sub_config_dtypes,
    stored_dtypes,
)
from instep.lm.hf.score_head import has_trained_head
from instep.lm.hf.stochastic_rounding import rounded
from instep.lm.hf.tensor_names import as_stored, conversions
from instep.model_source import WEIGHTS, WEIGHTS_INDEX, ModelSource

_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
_FILE_BYTES = 2 * 10**9


def save_model(
    folder: Path,
    model: PreTrainedModel,
    parameters: Iterable[tuple[str, nn.Parameter]],
    source: ModelSource,
    dtype: torch.dtype | None = None,
) -> None:
    """Write the model as safetensors files with its config. Its weights are freed on the way.

    `parameters` are the model's, and need their values only once they are yielded. Each takes `dtype`, or else its
    dtype in the source's files, and no more than one file's worth is held at a time. Tensors of the source that
    transformers does not load are copied through. The generation config is left to `write_generation_config`.
    """
    dtype_of = (lambda name: dtype) if dtype else stored_dtypes(source)
    set_sub_config_dtypes(model.config, dtype_of(""))
    model.generation_config = GenerationConfig()  # transformers refuses to save many that it loads

    def converted() -> Iterator[tuple[str, nn.Parameter]]:
        for name, parameter in parameters:
            parameter.data = rounded(parameter.data, dtype_of(name), name)
            return_freed_pages()
            yield name, parameter

    parts: list[Path] = []
    for group in _in_files(_with_buffers(model, converted())):
        # transformers knows how to give weights the names and layout that they had in the source's files.
        model.save_pretrained(folder, state_dict={name: tensor.detach() for name, tensor in group.items()})
        parts.append((folder / WEIGHTS).rename(folder / f"part-{len(parts)}"))
        for tensor in group.values():
            tensor.data = torch.empty(0, dtype=tensor.dtype)
    for group in filter(None, _in_files(unloaded_tensors(source, model.config.get_text_config().vocab_size))):
        parts.append(folder / f"part-{len(parts)}")
        save_file(group, parts[-1], metadata={"format": "pt"})
    _name_files(folder, parts)
    _copy_processor_files(model, source, folder)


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
        layer = re.match(r".*?\.\d+\.|.*", name)[0]  # type: ignore[index]
        if layer != last_layer and sum(held.nbytes for held in group.values()) >= _FILE_BYTES:
            yield group
            group = {}
        group[name] = tensor
        last_layer = layer
    yield group


def _name_files(folder: Path, parts: Sequence[Path]) -> None:
    """Give the files transformers' names, and an index if there are several."""
    if len(parts) == 1:
        parts[0].rename(folder / WEIGHTS)
        return
    files: dict[str, str] = {}
    size = 0
    for number, part in enumerate(parts, 1):
        path = part.rename(folder / f"model-{number:05d}-of-{len(parts):05d}.safetensors")
        with safe_open(path, "pt") as file:
            files |= dict.fromkeys(file.keys(), path.name)
            size += sum(file.get_tensor(name).nbytes for name in file.keys())  # noqa: SIM118
    index = {"metadata": {"total_size": size}, "weight_map": files}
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
    """Copy a multimodal model's processor settings, so that its export takes images as its source did."""
    if model.config.get_text_config() is model.config:
        return
    if source.revision is not None:
        from huggingface_hub import snapshot_download

        snapshot_download(source.location, revision=source.revision, allow_patterns=list(_PROCESSOR_FILES))
    for name in _PROCESSOR_FILES:
        if (path := model_folder(source) / name).is_file():
            shutil.copyfile(path, folder / name)
