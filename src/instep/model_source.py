"""What `--model` names: a hub model, a transformers folder, a peft adapter or a run folder. Needs no torch."""

import hashlib
import importlib.util
import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from instep.errors import InputError
from instep.notices import notice
from instep.text import printable, suggestion

WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
ADAPTER_ORIGIN = "instep.json"
"""What instep knows about an adapter's base, and peft's config has no place for."""
_TOKENIZER_AND_SETTINGS = (
    "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "vocab.json",
    "merges.txt", "tekken.json", "tokenizer.model", "tiktoken.model", "spiece.model", "sentencepiece.bpe.model",
    "chat_template.jinja", "chat_template.json", "generation_config.json", "processor_config.json",
    "preprocessor_config.json", "video_preprocessor_config.json",
)  # fmt: skip
_SAMPLE_BYTES = 1 << 16
_SAMPLES_PER_FILE = 16


@dataclass(frozen=True)
class ModelSource:
    """Where a model's files are. For an adapter, also its base model and its peft config."""

    name: str
    """As the user gave it."""
    location: str
    """What transformers' `from_pretrained` takes."""
    revision: str | None = None
    """The hub's commit, so that every file and every rank gets the same one. None for a folder."""
    base: "ModelSource | None" = None
    """If this is an adapter, the model that it adapts."""
    adapter: Mapping[str, Any] = field(default_factory=dict, compare=False)
    """If this is an adapter, peft's config."""
    origin: Mapping[str, Any] = field(default_factory=dict, compare=False)
    """If this is an adapter that instep trained, what it noted about the base."""

    @property
    def trained_in_4_bits(self) -> bool:
        """Whether this is an adapter that instep trained with QLoRA."""
        return bool(self.origin.get("quantize"))

    @property
    def whole(self) -> "ModelSource":
        """The model with the config and the frozen weights: an adapter's base, or else this one."""
        return self.base or self

    @property
    def is_reward_adapter(self) -> bool:
        return self.adapter.get("task_type") == "SEQ_CLS" or "score" in (self.adapter.get("modules_to_save") or ())

    def lies_in(self, folder: Path) -> bool:
        """Whether replacing the folder would take this model away, or its base."""
        local = [Path(part.location) for part in (self, self.whole) if part.revision is None]
        return any(path.resolve().is_relative_to(folder.resolve()) for path in local)


@dataclass(frozen=True)
class StoredQuantization:
    """How a model's files hold its weights, if not as plain numbers."""

    format: Literal["bitsandbytes", "MXFP4", "FP8"]
    settings: Mapping[str, Any]
    """The `quantization_config` in its config.json."""
    block: tuple[int, ...] = ()
    """The rows and columns that share a scale in FP8, if the config says."""


def stored_quantization(source: ModelSource) -> StoredQuantization | None:
    """How the model, or an adapter's base, is stored. Refuses a format that instep can't read."""
    whole = source.whole
    path = hub_file(whole.location, "config.json", whole.revision) if whole.revision else None
    try:
        config = _json_object(path or Path(whole.location, "config.json"))
    except InputError:  # loading the config says what is wrong with it
        return None
    settings = config.get("quantization_config") or (config.get("text_config") or {}).get("quantization_config")
    if not settings:
        return None
    settings = settings if isinstance(settings, dict) else {}
    method = str(settings.get("quant_method") or "a method that it does not name")
    if settings.get("load_in_4bit"):
        return StoredQuantization("bitsandbytes", settings)
    if method == "mxfp4":
        return StoredQuantization("MXFP4", settings)
    if method in ("fp8", "fbgemm_fp8"):
        return StoredQuantization("FP8", settings, tuple(settings.get("weight_block_size") or ()))
    if method == "compressed-tensors":
        groups = [group.get("weights") or {} for group in (settings.get("config_groups") or {}).values()]
        kinds = {f"{each.get('type')}{each.get('num_bits')}" for each in groups}
        # Zero points and rotations change what the codes stand for.
        if (
            kinds == {"float8"}
            and all(each.get("symmetric", True) for each in groups)
            and not settings.get("transform_config")
        ):
            block = next((each["block_structure"] for each in groups if each.get("block_structure")), ())
            return StoredQuantization(
                "FP8", settings, tuple(map(int, block.split("x") if isinstance(block, str) else block))
            )
        method += f" ({', '.join(sorted(kinds))})"
    if settings.get("load_in_8bit"):
        method = "bitsandbytes in 8 bits"
    raise InputError(
        f"{whole.name} is quantized with {printable(method)}, "
        "which instep can't load. Use its unquantized release, or one in bitsandbytes' 4 bits, FP8 or MXFP4."
    )


def is_stored_in_4_bits(source: ModelSource) -> bool:
    """Whether the model, or an adapter's base, is a bitsandbytes release, which QLoRA takes as it is."""
    stored = stored_quantization(source)
    return stored is not None and stored.format == "bitsandbytes"


def require_bitsandbytes(what: str) -> None:
    if importlib.util.find_spec("bitsandbytes") is None:
        raise InputError(f"{what} needs bitsandbytes. Install it with: pip install bitsandbytes")


class _LostBaseError(InputError):
    """An adapter is intact, but its base is gone or has changed."""


def find_model(name: str, revision: str | None = None) -> ModelSource:
    """Check that the model exists, fetching no more than its config. A LoRA run stands for its adapter."""
    source, adapter = _find(name, revision)
    if adapter is None:
        return source
    try:
        return _with_base(source, adapter)
    except _LostBaseError as error:
        path = Path(name).expanduser()
        merged = _full_model_in(path) if adapter != path else None
        if merged is None or source.revision:
            raise InputError(str(error)) from error
        notice(f"{error} Using the merged model in {merged} instead, as a model without an adapter.")
        return ModelSource(name, str(merged))


def adapter_on(base: ModelSource, folder: Path) -> ModelSource:
    """The adapter in a folder, on this base whichever it names."""
    source = ModelSource(str(folder), str(folder), base=base, adapter=_json_object(folder / ADAPTER_CONFIG))
    if not (folder / ADAPTER_WEIGHTS).is_file():
        raise no_adapter_weights(source)
    return source


def _find(name: str, revision: str | None) -> tuple[ModelSource, Path | None]:
    """The source without its base, and the folder of its files if it is an adapter."""
    path = Path(name).expanduser()
    if path.is_dir():
        for folder in (path, path / "adapter"):
            if (folder / ADAPTER_CONFIG).is_file():
                return ModelSource(name, str(folder)), folder
        if model := _full_model_in(path):
            return ModelSource(name, str(model)), None
        if (path / "config.yaml").is_file():
            raise InputError(
                f"The run in {name} has no model yet. Let it finish, or run `instep export {name}` and name the folder "
                "that it writes."
            )
        raise InputError(f"{name} holds no config.json, so it is neither a transformers model nor a run folder.")
    if path.exists():
        raise InputError(f"{name} is a file, but a model is a folder. Pass the folder that holds config.json.")
    if name.startswith((".", "/", "~")) or name.count("/") > 1 or ("/" in name and path.parent.is_dir()):
        neighbours = map(str, path.parent.iterdir()) if path.parent.is_dir() else []
        raise InputError(f"There is no model folder {name}.{suggestion(str(path), neighbours)}")
    return _on_the_hub(name, revision)


def _full_model_in(path: Path) -> Path | None:
    return next((folder for folder in (path, path / "model") if (folder / "config.json").is_file()), None)


def _on_the_hub(name: str, revision: str | None) -> tuple[ModelSource, Path | None]:
    from huggingface_hub import hf_hub_download

    try:
        config = Path(hf_hub_download(name, "config.json", revision=revision))
    except (OSError, ValueError) as error:
        if (adapter := hub_file(name, ADAPTER_CONFIG, revision)) is None:
            reason = next((line for line in str(error).splitlines() if line.strip()), type(error).__name__)
            raise InputError(
                f"Model {name!r} is not a folder here, and the Hugging Face Hub did not provide it ({reason.strip()}). "
                "Check the name and the connection; a gated model needs `hf auth login`."
            ) from error
    else:
        # transformers would apply an adapter that lies beside a model's config, from a pickle if need be.
        if (adapter := hub_file(name, ADAPTER_CONFIG, config.parent.name)) is None:
            return ModelSource(name, name, config.parent.name), None
    hub_file(name, ADAPTER_ORIGIN, adapter.parent.name)
    return ModelSource(name, name, adapter.parent.name), adapter.parent


def hub_file(repository: str, name: str, revision: str | None) -> Path | None:
    """The local path of a file on the Hub, downloaded if need be. None if it can't be had."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    try:
        if revision and not isinstance(try_to_load_from_cache(repository, name, revision=revision), str | None):
            return None  # the cache remembers that this commit lacks it
        return Path(hf_hub_download(repository, name, revision=revision))
    except (OSError, ValueError):
        return None


def _with_base(source: ModelSource, folder: Path) -> ModelSource:
    config = _json_object(folder / ADAPTER_CONFIG)
    if "peft_type" not in config and config.keys() & {"lora_parameters", "fine_tune_type"}:
        raise InputError(
            f"{source.name} is an adapter in mlx-lm's format, and instep reads only peft's. Merge it with "
            "`mlx_lm.fuse --dequantize`, and name the folder that this writes."
        )
    if source.revision is None and not (folder / ADAPTER_WEIGHTS).is_file():
        raise no_adapter_weights(source)
    origin = _json_object(folder / ADAPTER_ORIGIN) if (folder / ADAPTER_ORIGIN).is_file() else {}
    named = config.get("base_model_name_or_path")
    if not named or not isinstance(named, str):
        raise InputError(f"The adapter {source.name} names no base. Set base_model_name_or_path in {ADAPTER_CONFIG}.")
    base = _find_base(source, folder, named, config.get("revision"), origin)
    return ModelSource(source.name, source.location, source.revision, base, config, origin)


def _find_base(
    source: ModelSource, folder: Path, named: str, revision: str | None, origin: Mapping[str, Any]
) -> ModelSource:
    """An adapter's base model. It may have moved together with the adapter, and is refused if it has changed."""
    places = [Path(named).expanduser(), (folder / str(origin.get("base_from_here", named))).resolve()]
    present = [place for place in places if (place / "config.json").is_file()]
    unchanged = [place for place in present if _has_samples(place, origin.get("base_sample"))]
    remedy = f"Set base_model_name_or_path in {folder / ADAPTER_CONFIG} to where the base is now."
    if present and not unchanged:
        raise _LostBaseError(f"{present[0]} has changed since the adapter {source.name} was trained on it. {remedy}")
    try:
        base, adapter = _find(str(unchanged[0]) if unchanged else named, revision)
    except InputError as error:
        raise _LostBaseError(f"Can't find the base of the adapter {source.name}: {error} {remedy}") from error
    if adapter is not None:
        raise InputError(f"The base of the adapter {source.name} is itself an adapter ({named}). Merge that one first.")
    return base


def describe_base(base: ModelSource, adapter: Path) -> dict[str, str]:
    """What lets `find_model` follow a base folder that moves with the adapter, and notice one that has changed."""
    if base.revision is not None:
        return {}
    folder = Path(base.location).resolve()
    sample = _sampled_digest(_weight_files(folder))
    return {"base_from_here": os.path.relpath(folder, adapter.resolve()), "base_sample": sample}


def _has_samples(folder: Path, digest: str | None) -> bool:
    every_file = folder.glob("*.safetensors")  # which release 0.1 sampled
    return digest is None or any(_sampled_digest(paths) == digest for paths in (_weight_files(folder), every_file))


def _sampled_digest(paths: Iterable[Path]) -> str:
    """A digest of samples of the weights, which tells a model from a retrained one without reading gigabytes."""
    digest = hashlib.sha256()
    for path in sorted(paths):
        with path.open("rb") as file:
            digest.update(file_samples(file.fileno()))
    return digest.hexdigest()


def file_samples(descriptor: int) -> bytes:
    """About a megabyte from all over an open file."""
    size = os.fstat(descriptor).st_size
    starts = (size * part // _SAMPLES_PER_FILE for part in range(_SAMPLES_PER_FILE))
    return b"".join(os.pread(descriptor, _SAMPLE_BYTES, start) for start in starts)


def files_read(source: ModelSource) -> list[Path]:
    """The files in a local model's folder, or adapter's, that loading or an export reads."""
    folder = Path(source.location)
    if source.base:
        names = [ADAPTER_CONFIG, ADAPTER_WEIGHTS, ADAPTER_ORIGIN]
    else:
        names = ["config.json", *([] if (folder / WEIGHTS).is_file() else [WEIGHTS_INDEX])]
    present = [folder / name for name in (*names, *_TOKENIZER_AND_SETTINGS) if (folder / name).is_file()]
    return sorted(present + ([] if source.base else _weight_files(folder)))


def _weight_files(folder: Path) -> list[Path]:
    is_sharded = (folder / WEIGHTS_INDEX).is_file() and not (folder / WEIGHTS).is_file()
    names = shard_names(folder / WEIGHTS_INDEX) if is_sharded else [WEIGHTS]
    return [folder / name for name in names if (folder / name).is_file()]


def shard_names(index: Path) -> list[str]:
    """The names of the files that a model's index lists."""
    return sorted(set(_json_object(index).get("weight_map", {}).values()))


def no_adapter_weights(source: ModelSource) -> InputError:
    problem = f"The adapter {source.name} has no {ADAPTER_WEIGHTS}."
    if source.revision is None and not Path(source.location, "adapter_model.bin").exists():
        return InputError(f"{problem} Copy that file too, or name a folder that peft saved.")
    return InputError(
        f"{problem} An adapter_model.bin is a pickle, which instep never opens: if you trust it, load it with peft and "
        "save it again."
    )


def _json_object(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"Can't read {path} as a JSON object: {printable(str(error))}") from error
