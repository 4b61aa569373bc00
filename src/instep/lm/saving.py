"""Write a trained model as the kind of transformers folder that it came from."""

import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from safetensors import SafetensorError
from torch import Tensor
from transformers import PreTrainedModel

from instep.errors import InputError
from instep.lm.loading import model_folder, stored_dtypes
from instep.model_source import ModelSource

_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")


def save_model(
    folder: Path,
    model: PreTrainedModel,
    trained: Mapping[str, Tensor],
    *,
    source: ModelSource,
    tokenizer: Path,
    stop_ids: Sequence[int],
) -> None:
    """`model` must be on the host. It takes the `trained` tensors in the source's dtypes, and is used up.

    `tokenizer` is a folder of the tokenizer's files.
    """
    tensors: dict[str, Tensor] = dict(model.named_parameters()) | dict(model.named_buffers())
    if strangers := trained.keys() - tensors.keys():
        raise InputError(f"This transformers release has no place in the model for the checkpoint's {min(strangers)}.")
    dtypes = stored_dtypes(source, model)
    for name, tensor in tensors.items():
        tensor.data = trained.get(name, tensor.data).to("cpu", dtypes.get(name, tensor.dtype))

    text_config, generation = model.config.get_text_config(), model.generation_config
    text_config.eos_token_id = stop_ids[0]
    generation.eos_token_id = list(stop_ids) if len(stop_ids) > 1 else stop_ids[0]
    if generation.pad_token_id is None:
        generation.pad_token_id = stop_ids[0]
    for name in model.config.sub_configs:
        if (part := getattr(model.config, name, None)) is not None:
            part.dtype = model.dtype
    if not generation.do_sample:  # publishers leave these set, and transformers then refuses to save them
        generation.temperature = generation.top_p = generation.top_k = None
    try:
        model.save_pretrained(folder)
    except SafetensorError as error:
        raise OSError(None, str(error)) from error
    for path in folder.glob("*.safetensors"):  # the library writes them for their owner only, whatever the umask
        shutil.copymode(folder / "config.json", path)
    shutil.copytree(tokenizer, folder, dirs_exist_ok=True)
    for path in _processor_files(source) if text_config is not model.config else []:
        shutil.copyfile(path, folder / path.name)


def _processor_files(source: ModelSource) -> list[Path]:
    """A multimodal model's export should take images as its source did."""
    if source.revision is not None:
        from huggingface_hub import snapshot_download

        snapshot_download(source.location, revision=source.revision, allow_patterns=list(_PROCESSOR_FILES))
    return [path for name in _PROCESSOR_FILES if (path := model_folder(source) / name).is_file()]
