"""Load a transformers model without running its code or unpickling it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedModel
from transformers.utils.hub import cached_files

from instep.errors import InputError
from instep.lm.hf.deferred import from_stored
from instep.lm.hf.download import fetch
from instep.lm.hf.mapped_files import OpenFile, open_files, watch
from instep.lm.hf.quantized_files import dequantized
from instep.lm.hf.score_head import HEAD, has_trained_head, is_scorer, scorer_class
from instep.lm.hf.stored_tensors import StoredTensor, most_common_dtype, tensors_in
from instep.lm.hf.tensor_names import conversions
from instep.lm.hf.vocabulary import correct_tie
from instep.model_source import WEIGHTS, WEIGHTS_INDEX, ModelSource, shard_names, stored_quantization
from instep.notices import notice
from instep.text import counted

SAFELY = {"trust_remote_code": False, "use_kernels": False, "use_safetensors": True}
"""For `from_pretrained`. By default, transformers fetches compiled layers from the Hub and runs them."""
_RANDOMNESS = ("dropout", "pdrop", "layerdrop", "jitter_noise")


def load_config(source: ModelSource) -> Any:
    """The transformers config, as of an unquantized model.

    An adapter has its base's, made a scorer's if the adapter brings a score head.
    """
    whole = source.whole
    with _load_errors(whole):
        config = AutoConfig.from_pretrained(whole.location, revision=whole.revision, trust_remote_code=False)
    stored_quantization(whole)  # refuses the formats that instep can't read
    forget_quantization(config)
    _model_class(whole, config)
    if source.is_reward_adapter and not has_trained_head(config):
        config.architectures, config.num_labels = [scorer_class(config).__name__], 1
    return config


def forget_quantization(config: Any) -> None:
    for each in (config, config.get_text_config()):
        vars(each).pop("quantization_config", None)


def load_model(
    source: ModelSource, dtype: torch.dtype | str = torch.float32, *, scorer: bool = False, deferred: bool = False
) -> PreTrainedModel:
    """A whole model on the host, in evaluation mode, as the class that its publisher saved or as a `scorer`.

    With "auto" each weight has the dtype of its file, and stays mapped to it unless transformers rearranges it.
    `deferred` implies "auto", and leaves the blocks' matrices unread. A model that is stored quantized needs it.
    A scorer made from a language model has a head that is yet to be drawn.
    """
    config = _config_for(source, scorer)
    is_new_head = scorer and not has_trained_head(config)
    has_soft_cap = getattr(config.get_text_config(), "attn_logit_softcapping", None)
    arguments = {
        "config": config,
        "attn_implementation": "eager" if has_soft_cap else None,  # only it applies a soft cap on every device
        "ignore_mismatched_sizes": True,  # refused below, in one sentence
    }
    with _load_errors(source), quietly():
        files = open_files(_weight_paths(source))
        stored = read_headers(source) if deferred or dtype == "auto" else {}
        model_class = scorer_class(config) if scorer else _model_class(source, config)
        if deferred:
            model, found = load_deferred(model_class, source, files, **arguments)
        else:
            model, found = model_class.from_pretrained(
                source.location,
                revision=source.revision,
                dtype=most_common_dtype(stored) if stored else dtype,
                output_loading_info=True,
                **SAFELY,
                **arguments,
            )
    if scorer and not is_scorer(model):
        raise InputError(f"{source.name} can't be a reward model: {type(model).__name__} has no plain `score` layer.")
    if missing := sorted(set(found["missing_keys"]) - ({HEAD} if is_new_head else set())):
        raise InputError(
            f"{source.name} lacks {counted(len(missing), 'weight')} that {type(model).__name__} needs, such as "
            f"{missing[0]}. Is it a complete causal language model?"
        )
    if mismatched := sorted(found["mismatched_keys"]):
        name, found_shape, shape = mismatched[0]
        raise InputError(f"{source.name} holds {name} as {list(found_shape)}, but its config calls for {list(shape)}.")
    # Seen from a scorer, the LM head is the one part that lies outside the base model.
    inside = f"{model.base_model_prefix}." if is_new_head else ""
    if unused := sorted(name for name in found["unexpected_keys"] if name.startswith(inside)):
        notice(f"{source.name} holds {counted(len(unused), 'tensor')} that the model has no use for ({unused[0]}).")
    if stored:
        undo_rounding(model, source, stored)
    if correct_tie(model):
        notice(
            f"{source.name} has an LM head of its own, which is kept. Its config should say tie_word_embeddings: "
            "false, or other tools may discard that head."
        )
    watch(model, files)
    return model.eval()


def load_deferred(
    model_class: Any, source: ModelSource, files: list[OpenFile] | None = None, *, config: Any, **arguments: Any
) -> tuple[PreTrainedModel, dict[str, Any]]:
    """What `from_pretrained` gives, with its loading info, but dequantized and with the blocks' matrices deferred."""
    files = files or open_files(_weight_paths(source))
    stored = _as_unquantized(source, tensors_in(file.alias for file in files))
    if not issubclass(model_class, PreTrainedModel):  # an auto class finds the real one only from a path or like this
        with torch.device("meta"):
            skeleton = model_class.from_config(config)
        model_class, config = type(skeleton), skeleton.config
    return from_stored(
        model_class, stored, files, config=config, dtype=most_common_dtype(stored), **SAFELY, **arguments
    )


def load_skeleton(source: ModelSource, *, scorer: bool = False) -> PreTrainedModel:
    """The model's shapes, on the meta device. Only its config is read."""
    config = _config_for(source, scorer)
    with torch.device("meta"):
        if scorer:
            return scorer_class(config)(config).eval()
        return _model_class(source, config).from_config(config, dtype=torch.float32).eval()


def _config_for(source: ModelSource, scorer: bool) -> Any:
    config = load_config(source)
    if scorer and has_trained_head(config) and config.num_labels != 1:
        raise InputError(f"{source.name} is a classifier with {config.num_labels} labels. A reward model has one.")
    if scorer:
        config.num_labels = 1
    return config


@torch.no_grad()
def undo_rounding(model: PreTrainedModel, source: ModelSource, stored: Mapping[str, StoredTensor]) -> None:
    """Restore the values that loading in one dtype has rounded.

    transformers gives that dtype to all weights, and to constants that the model computes, such as Gemma's scale.
    """
    saved = model.state_dict(keep_vars=True)
    for name, tensor in saved.items():
        if name in stored and stored[name].shape == tensor.shape and stored[name].dtype not in (None, tensor.dtype):
            tensor.data = stored[name].read()
    halves = (torch.float16, torch.bfloat16)
    rounded = [name for name, buffer in model.named_buffers() if name not in saved and buffer.dtype in halves]
    if rounded:
        from accelerate import init_empty_weights

        config = load_config(source)
        config.dtype = torch.float32
        set_sub_config_dtypes(config, torch.float32)
        with init_empty_weights(include_buffers=False):
            exact = type(model)(config)
        for name in rounded:
            model.get_buffer(name).data = exact.get_buffer(name)


def set_sub_config_dtypes(config: Any, dtype: torch.dtype) -> None:
    """Record the dtype in the configs of a multimodal model's towers."""
    for name in config.sub_configs:
        if (tower := getattr(config, name, None)) is not None:
            tower.dtype = dtype


@contextmanager
def quietly() -> Iterator[None]:
    """Silence transformers' table of missing and unused weights. instep words those itself."""
    transformers.logging.disable_progress_bar()
    level = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(level)


@contextmanager
def _load_errors(source: ModelSource) -> Iterator[None]:
    """Turn the errors of loading into an `InputError` that names the model."""
    try:
        yield
    except (OSError, ValueError, SafetensorError) as error:
        reason = str(error).strip().split("\n")[0]
        if "safetensors" in reason and isinstance(error, OSError):
            reason += _other_formats(source)
        raise InputError(f"Can't load the model {source.name}: {reason}") from error


def _other_formats(source: ModelSource) -> str:
    """A sentence on the weights that a model has in place of safetensors files. A hub model's can't be seen."""
    suffixes = {path.suffix for path in Path(source.location).glob("*")} if source.revision is None else {".bin"}
    if ".safetensors" not in suffixes and suffixes & {".bin", ".pt", ".pth"}:
        return " Weights in PyTorch's own format are pickles, which instep never opens."
    return " instep does not read GGUF. Name the release that it was made from." if ".gguf" in suffixes else ""


def _model_class(source: ModelSource, config: Any) -> Any:
    """The auto class to load with. A multimodal model keeps all its towers, so its export has the same architecture."""
    wrapper = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING.get(type(config), None) if config.sub_configs else None
    if config.is_encoder_decoder or (wrapper is None and type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING):
        raise InputError(f"{source.name} is a {config.model_type} model, which is not a causal language model.")
    # BERT's family has causal classes too, but they attend both ways unless the model was made as a decoder.
    if type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False):
        raise InputError(
            f"{source.name} is a {config.model_type} encoder. instep takes only causal models, also as reward models; "
            "a Python function given as --reward can call any other."
        )
    if wrapper is not None and wrapper.__name__ in (config.architectures or [wrapper.__name__]):
        return AutoModelForImageTextToText
    return AutoModelForCausalLM


def model_folder(source: ModelSource) -> Path:
    """The folder of the model's files. A hub model's weights are there once it has been loaded."""
    if source.revision is None:
        return Path(source.location)
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(source.location, "config.json", revision=source.revision)).parent


def _weight_paths(source: ModelSource) -> list[str]:
    """The model's safetensors files. A hub model's are downloaded."""
    try:
        return fetch(source, [WEIGHTS])
    except OSError as error:
        try:
            (index,) = cached_files(source.location, [WEIGHTS_INDEX], revision=source.revision)
        except OSError:
            raise error from None
        return fetch(source, shard_names(Path(index)))


def read_headers(source: ModelSource) -> dict[str, StoredTensor]:
    """The tensors in the model's files, by name. Quantized ones stand as the plain tensors that they are read as."""
    return _as_unquantized(source, tensors_in(_weight_paths(source)))


def is_rearranged(source: ModelSource) -> bool:
    """Whether transformers joins or splits the tensors in the model's files, so that loading it copies them."""
    model = load_skeleton(source, scorer=has_trained_head(load_config(source)))
    with _load_errors(source):
        stored = read_headers(source)
    return any(conversion.converter for conversion in conversions(model, stored)[0].values())


def _as_unquantized(source: ModelSource, stored: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
    quantization = stored_quantization(source)
    with _load_errors(source):
        return dequantized(stored, quantization) if quantization else stored


def stored_dtypes(source: ModelSource) -> Callable[[str], torch.dtype]:
    """A look-up of a parameter's dtype in the source's files. A new or renamed one gets the most common dtype."""
    stored = read_headers(source)
    usual = most_common_dtype(stored)
    return lambda name: (stored[name].dtype if name in stored else None) or usual


def stored_tensors(source: ModelSource, has_shape: Callable[[tuple[int, ...]], bool]) -> list[Tensor]:
    """The tensors of a wanted shape, memory-mapped straight from the files."""
    with _load_errors(source):
        return [tensor.read() for tensor in read_headers(source).values() if has_shape(tensor.shape)]


def other_towers(model: PreTrainedModel) -> list[nn.Parameter]:
    """The parameters of a multimodal model that text does not reach."""
    if model.config.get_text_config() is model.config:
        return []
    parts = (model.get_decoder(), model.get_output_embeddings(), getattr(model, "score", None))
    reached = {id(parameter) for part in parts if part is not None for parameter in part.parameters()}
    return [parameter for parameter in model.parameters() if id(parameter) not in reached]


def freeze_other_towers(model: PreTrainedModel) -> bool:
    """Freeze the `other_towers`. Gives whether there are any.

    Text gives a vision or audio tower no gradient, and weight decay must not wear it down.
    """
    others = other_towers(model)
    for parameter in others:
        parameter.requires_grad_(False)
    return bool(others)


def report_randomness(model: PreTrainedModel) -> None:
    """Tell the user which of the model's dropouts and router jitter stay off."""
    settings = model.config.get_text_config().to_dict()
    active = [
        name
        for name, value in settings.items()
        if name.endswith(_RANDOMNESS) and not name.startswith(("summary", "classifier")) and value
    ]
    if active:
        notice(f"The model's {', '.join(active)} stay off: they would make a step depend on its micro-batches.")


def repeated_blocks(model: PreTrainedModel) -> list[nn.Module]:
    """The language model's layers: the list of modules that holds most of its parameters."""
    lists = [module for module in model.get_decoder().modules() if isinstance(module, nn.ModuleList)]
    return list(max(lists, key=lambda layers: sum(p.numel() for p in layers.parameters()), default=[]))
