"""A folder for a model in memory: the one that it was loaded from if it has not changed, and otherwise a copy."""

import copy
import fcntl
import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from peft import get_base_model_state_dict, get_peft_model_state_dict
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from instep import files, hashing
from instep.data.chat.model_files import read_settings, read_tokenizer
from instep.errors import InputError
from instep.lm.hf.loading import load_config, model_folder, quietly, read_headers
from instep.lm.objects.identity import digest, is_as_saved, model_facts, text_tokenizer, tokenizer_facts, unwrapped
from instep.model_source import ADAPTER_WEIGHTS, ModelSource, files_read, find_model, hub_file, no_adapter_weights
from instep.notices import notice
from instep.seeds import derive_seed
from instep.units import format_bytes

_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
_MODEL_FILES = ("config.json", "generation_config.json", "adapter_config.json", "instep.json")
_CHECKSUMS = ".checksums.json"


@dataclass(frozen=True)
class ModelFolders:
    """Finds or writes folders. Those that it writes lie in `home`, named by their contents, so that a call resumes."""

    home: Path
    seed: int
    out: Path | None = None
    """The folder of the run that will train the model, if one will."""
    is_temporary: bool = False
    """Whether `home` goes when the call returns. Nothing else is deleted: a run that was moved may still need it."""

    def folder_for(self, model: Any, origin: str | None, tokenizer: Any, *, spare_tokenizer: Any = None) -> str:
        """A name that stands for the model with this tokenizer, or else with its own, or else with the spare one.

        `origin` is where the model last got its weights from, if that is not what it says itself.
        """
        base = unwrapped(model)
        sources = list(filter(None, map(_found, (origin, base.name_or_path))))
        own = _own_tokenizer(sources[0]) if sources else None
        if tokenizer is None and (tokenizer := spare_tokenizer if own is None else own) is None:
            raise InputError("The model was not loaded from files that hold a tokenizer. Pass one, as tokenizer=.")
        _check_vocabulary(tokenizer, own, base.config)
        weights = model.state_dict() if base is model else get_base_model_state_dict(model)
        saved = next((source.whole for source in sources if self._holds(source.whole, base, weights)), None)
        if saved and base is model:
            return self.with_tokenizer(saved, tokenizer)
        saved = saved or find_model(self._copy(base, weights, tokenizer, sources[0] if sources else None))
        return saved.name if base is model else self._adapter(model, saved, tokenizer)

    def _holds(self, source: ModelSource, model: Any, weights: Mapping[str, Tensor]) -> bool:
        """Whether the source is this model, and will outlast the run."""
        with suppress(InputError):
            return not (self.out and source.lies_in(self.out)) and is_as_saved(model, weights, source)
        return False

    def _copy(self, model: Any, weights: Mapping[str, Tensor], tokenizer: Any, source: ModelSource | None) -> str:
        def write(folder: Path) -> None:
            # For a quantized model, save_pretrained ignores its argument `state_dict`, and would save peft's layers.
            shallow = copy.copy(model)
            shallow.state_dict = lambda: dict(weights)
            with quietly():
                shallow.save_pretrained(folder)
            _save_tokenizer(folder, tokenizer, source)

        folder = self._stored(digest([model_facts(model), tokenizer_facts(tokenizer)], weights), write)
        if not self.is_temporary:
            need = " Resuming, exporting and an adapter need it." if self.out else ""
            notice(
                f"A model in memory is in no folder as it is, so it is read from a copy in {folder}.{need} Copies "
                f"stay until you delete them, and now take {format_bytes(_size(self.home))}."
            )
        return folder

    def with_tokenizer(self, source: ModelSource, tokenizer: Any) -> str:
        """The source itself if it has this tokenizer, and otherwise a folder that links to its weights."""
        own, facts = _own_tokenizer(source), tokenizer_facts(tokenizer)
        if own is not None and facts | {"template": facts["template"] or own.chat_template} == tokenizer_facts(own):
            return source.name
        _check_vocabulary(tokenizer, own, load_config(source))
        linked = _model_files(source)

        def write(folder: Path) -> None:
            _save_tokenizer(folder, tokenizer, source)
            for path in linked:
                (folder / path.name).symlink_to(path)

        return self._stored(digest([linked, facts], {}), write)

    def _adapter(self, model: Any, base: ModelSource, tokenizer: Any) -> str:
        config = copy.deepcopy(model.active_peft_config)
        tensors = get_peft_model_state_dict(model, adapter_name=model.active_adapter, save_embedding_layers=False)
        tensors = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
        if getattr(config, "init_lora_weights", None) is True:
            self._redraw_if_new(tensors)
        elif hasattr(config, "init_lora_weights"):
            config.init_lora_weights = True  # What PiSSA and the like do to the base is already done to this one.
        config.base_model_name_or_path = base.location if base.revision else str(Path(base.location).resolve())
        config.revision, config.inference_mode = base.revision, True
        settings = json.loads(json.dumps(config.to_dict(), default=sorted))

        def write(folder: Path) -> None:
            (folder / "adapter_config.json").write_text(json.dumps(settings, indent=2, sort_keys=True))
            save_file(tensors, folder / ADAPTER_WEIGHTS, metadata={"format": "pt"})
            _save_tokenizer(folder, tokenizer, base)

        return self._stored(digest([settings, tokenizer_facts(tokenizer)], tensors), write)

    def _redraw_if_new(self, tensors: dict[str, Tensor]) -> None:
        """Draw an untrained LoRA's A as peft does, but from the run's seed, so that a rerun of the script resumes."""
        if any(tensor.any() for name, tensor in tensors.items() if ".lora_B." in name):
            return
        for name, tensor in tensors.items():
            if ".lora_A." in name:
                generator = torch.Generator().manual_seed(derive_seed(self.seed, "adapter", name))
                torch.nn.init.kaiming_uniform_(tensor, a=5**0.5, generator=generator)

    def _stored(self, name: str, write: Callable[[Path], None]) -> str:
        """The folder of this name, written unless it is there and whole. A launcher's ranks all come here at once."""
        folder = self.home / name
        try:
            self.home.mkdir(parents=True, exist_ok=True)
            with (self.home / f".{name}.lock").open("w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                if not _is_whole(folder):
                    with files.replacing_folder(folder) as staged:
                        write(staged)
                        (staged / _CHECKSUMS).write_text(json.dumps(_checksums(staged)))
        except (OSError, SafetensorError) as error:
            raise InputError(
                f"Can't write a copy of the model to {self.home} ({error}). Free some space, set INSTEP_CACHE to a "
                "folder on another disk, or pass the model's name."
            ) from error
        return str(folder)


def _checksums(folder: Path) -> dict[str, int]:
    sizes = {path: path.stat().st_size for path in folder.glob("[!.]*") if not path.is_dir()}
    return {path.name: checksum for path, checksum in hashing.checksums(sizes).items()}


def _size(home: Path) -> int:
    """The bytes in all copies. Links to weights elsewhere take none."""
    return sum(path.lstat().st_size for path in home.glob("[!.]*/[!.]*"))


def _is_whole(folder: Path) -> bool:
    with suppress(OSError, ValueError):
        return json.loads((folder / _CHECKSUMS).read_text()) == _checksums(folder)
    return False


def _found(name: str | None) -> ModelSource | None:
    with suppress(InputError):
        return find_model(str(name)) if name else None
    return None


def _own_tokenizer(source: ModelSource) -> Any:
    with suppress(InputError):
        return read_tokenizer(source)
    return None


def _check_vocabulary(tokenizer: Any, own: Any, config: Any) -> None:
    """Refuse added tokens that have no embedding. Some publishers' tokenizers list unused ones beyond the last."""
    size, rows = len(text_tokenizer(tokenizer)), config.get_text_config().vocab_size
    if size > max(rows, 0 if own is None else len(own)):
        raise InputError(
            f"The tokenizer has {size:,} tokens, but the model has embeddings for {rows:,}. Call "
            "model.resize_token_embeddings(len(tokenizer)), or name new tokens with add_tokens instead."
        )


def _save_tokenizer(folder: Path, tokenizer: Any, source: ModelSource | None) -> None:
    """Save a processor, or a tokenizer with the settings of its source's processor."""
    tokenizer.save_pretrained(folder)
    if source and tokenizer is text_tokenizer(tokenizer):
        for name in _PROCESSOR_FILES:
            if settings := read_settings(source.whole, name):
                (folder / name).write_text(json.dumps(settings, indent=2))


def _model_files(source: ModelSource) -> list[Path]:
    """A source's weights and configs, without its tokenizer. Those on the Hub are downloaded."""
    folder = Path(source.location)
    if source.revision and source.base:
        if (weights := hub_file(source.location, ADAPTER_WEIGHTS, source.revision)) is None:
            raise no_adapter_weights(source)
        folder = weights.parent
    elif source.revision:
        read_headers(source)
        read_settings(source, "generation_config.json")
        folder = model_folder(source)
    paths = files_read(replace(source, location=str(folder.resolve())))
    return [path for path in paths if path.name in _MODEL_FILES or ".safetensors" in path.name]
