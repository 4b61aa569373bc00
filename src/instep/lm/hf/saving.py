"""Write a trained model as the kind of transformers folder that it came from, a few layers at a time."""

import json
import re
import shutil
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn
from transformers import PreTrainedModel

from instep.lm.hf.loading import WEIGHTS, WEIGHTS_INDEX, model_folder, set_sub_config_dtypes, stored_dtypes
from instep.lm.hf.stochastic_rounding import rounded
from instep.model_source import ModelSource

_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
_FILE_BYTES = 2 * 10**9


def save_model(
    folder: Path, model: PreTrainedModel, parameters: Iterable[tuple[str, nn.Parameter]], source: ModelSource
) -> None:
    """Write the model as safetensors files with its config. Its weights are freed on the way.

    `parameters` are the model's, and need their values only once they are yielded. Each takes its dtype in the source's
    files, and no more than one file's worth is held at a time.
    """
    dtype_of = stored_dtypes(source)
    set_sub_config_dtypes(model.config, dtype_of(""))

    def converted() -> Iterator[tuple[str, Tensor]]:
        for name, parameter in parameters:
            parameter.data = rounded(parameter.data, dtype_of(name), name)
            yield name, parameter
        saved = model.state_dict().keys()
        yield from ((name, buffer) for name, buffer in model.named_buffers() if name in saved)

    parts: list[Path] = []
    for group in _in_files(converted()):
        # transformers knows how to give weights the names and layout that they had in the source's files.
        model.save_pretrained(folder, state_dict={name: tensor.detach() for name, tensor in group.items()})
        parts.append((folder / WEIGHTS).rename(folder / f"part-{len(parts)}"))
        for tensor in group.values():
            tensor.data = torch.empty(0, dtype=tensor.dtype)
    _name_files(folder, parts)
    if model.config.get_text_config() is not model.config:
        _copy_processor_files(source, folder)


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


def set_stop_tokens(model: PreTrainedModel, stop_ids: Sequence[int]) -> Any:
    """Record the stop tokens in the model's configs. Gives its generation config, or None for a scorer."""
    model.config.get_text_config().eos_token_id = stop_ids[0]
    if not model.can_generate():
        return None
    generation = model.generation_config
    generation.eos_token_id = list(stop_ids) if len(stop_ids) > 1 else stop_ids[0]
    if generation.pad_token_id is None:
        generation.pad_token_id = stop_ids[0]
    if not generation.do_sample:  # publishers leave these set, and transformers then refuses to save them
        generation.temperature = generation.top_p = generation.top_k = None
    return generation


def _copy_processor_files(source: ModelSource, folder: Path) -> None:
    """Copy a multimodal model's processor settings, so that its export takes images as its source did."""
    if source.revision is not None:
        from huggingface_hub import snapshot_download

        snapshot_download(source.location, revision=source.revision, allow_patterns=list(_PROCESSOR_FILES))
    for name in _PROCESSOR_FILES:
        if (path := model_folder(source) / name).is_file():
            shutil.copyfile(path, folder / name)
