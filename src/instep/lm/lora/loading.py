"""Read an adapter in peft's format, and put it on a model."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from peft import PeftConfig, set_peft_model_state_dict
from peft.tuners.tuners_utils import BaseTunerLayer
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor
from transformers import PreTrainedModel

from instep.errors import InputError
from instep.lm.hf.score_head import HEAD
from instep.lm.hf.vocabulary import resize_vocabulary
from instep.lm.lora.inject import ADAPTER_NAME, inject, peft_errors
from instep.lm.lora.trainable_tokens import layers_with_rows, token_layers, write_rows
from instep.model_source import ADAPTER_WEIGHTS, ModelSource, hub_file, no_adapter_weights
from instep.notices import notice
from instep.text import counted, printable

KEY_PREFIX = "base_model.model."
ROWS_SUFFIX = ".token_adapter.trainable_tokens_delta"
_UNSUPPORTED = (
    "num_virtual_tokens", "adapter_len", "total_step", "xlora_depth", "alora_invocation_tokens", "arrow_config",
    "layer_replication", "megatron_config",
)  # fmt: skip
"""Settings that need peft's own forward or training loop, or make it import a module that the file names."""
_FROM_CALIBRATION = ("corda", "astra", "lora_ga")
"""Initializations that take a part out of the base's weights, which depends on data that the adapter does not hold."""
_FROM_WEIGHTS = ("pissa", "olora", "loftq")
"""Those that change the base's weights too, in a way that peft works out again on each load."""


@dataclass(frozen=True)
class SavedAdapter:
    """A peft adapter's files, to be put on a model: `take_embeddings`, then `inject_into`, then `load_into`."""

    source: ModelSource
    tensors: dict[str, Tensor]
    """By the model's own names. They are mapped, not read."""

    @classmethod
    def open(cls, source: ModelSource) -> "SavedAdapter":
        if setting := next((name for name in _UNSUPPORTED if source.adapter.get(name)), None):
            raise InputError(
                f"{source.name} is a {printable(str(source.adapter.get('peft_type')))} adapter with {setting}. instep "
                "takes only adapters that stand for a change of the model's weights, such as LoRA, DoRA and IA3."
            )
        if (method := _initialization(source)).startswith(_FROM_CALIBRATION):
            raise InputError(
                f"{source.name} was initialized with {printable(method)}, which changed its base's weights by data "
                "that the adapter does not hold. Save it with peft's path_initial_model_for_weight_conversion. If the "
                "base that it names already is the residual model, set init_lora_weights to true in its config."
            )
        path: Path | None = Path(source.location) / ADAPTER_WEIGHTS
        if source.revision:
            path = hub_file(source.location, ADAPTER_WEIGHTS, source.revision)
        if path is None:
            raise no_adapter_weights(source)
        try:
            tensors = load_file(path)
        except (OSError, SafetensorError) as error:
            raise InputError(f"Can't read the weights of the adapter {source.name}: {error}") from error
        return cls(source, {_plain(key): tensor for key, tensor in tensors.items()})

    def full_weights(self, model: PreTrainedModel) -> dict[str, Tensor]:
        """The embedding's and the LM head's weights, which peft saves if they were trained, adapted or resized."""
        keys = [f"{name}.{ending}" for name in token_layers(model) for ending in ("weight", "base_layer.weight")]
        return {key: self.tensors[key] for key in keys if key in self.tensors}

    def take_embeddings(self, model: PreTrainedModel, seed: int) -> None:
        """Give the embedding and the LM head the adapter's vocabulary size, and fp32 so that loading rounds nothing."""
        if sizes := [len(weight) for weight in self.full_weights(model).values()]:
            resize_vocabulary(model, sizes[0], seed)
            for layer in token_layers(model).values():
                for parameter in layer.parameters():
                    parameter.data = parameter.data.to(torch.float32, copy=True)

    def tokens(self) -> set[int]:
        """The tokens that have trained rows in any layer."""
        listed = self.source.adapter.get("trainable_token_indices") or []
        return set().union(*listed.values()) if isinstance(listed, dict) else set(listed)

    def inject_into(self, model: PreTrainedModel) -> None:
        """Add the adapter's layers to the model, without their values.

        The score head and the tokens' rows are left to instep, which trains them without peft's wrappers.
        """
        settings = copy.deepcopy(dict(self.source.adapter))
        settings |= {"trainable_token_indices": None, "inference_mode": False}
        copies = [name for name in settings.get("modules_to_save") or () if name not in ("score", "classifier")]
        settings["modules_to_save"] = copies or None
        if model.device.type == "meta" and "init_lora_weights" in settings:
            settings["init_lora_weights"] = True  # some other ways start from the base's weights
        failure = f"Can't put the adapter {self.source.name} on {self.source.whole.name}"
        with peft_errors(failure):
            config = PeftConfig.from_peft_type(**settings)
        inject(model, config, failure)
        if _initialization(self.source).startswith(_FROM_WEIGHTS) and model.device.type != "meta":
            self._keep_changed_base(model)
        # peft ties these by sharing memory between two parameters, which lasts only until either is moved or cast.
        if getattr(config, "target_modules_to_tie", None):
            raise InputError(
                f"{self.source.name} ties the adapters of its embedding and LM head. Merge it with peft first."
            )

    def _keep_changed_base(self, model: PreTrainedModel) -> None:
        """Take the weights that the initialization changed out of their mapped file, and say what was done."""
        for layer in model.modules():
            if isinstance(layer, BaseTunerLayer):
                for parameter in layer.get_base_layer().parameters():
                    parameter.data = parameter.data.clone()
        method = _initialization(self.source)
        done = f"{self.source.name} was initialized with {printable(method)}, so that is done to its base again."
        if "niter" in method:
            done += (
                " That SVD is random and its first draw is lost, so the model is only close to the one that was "
                "trained. instep always draws the same, but peft does not: of a run's exports, use the merged model."
            )
        notice(done)

    def load_into(self, model: PreTrainedModel) -> None:
        """Load the adapter's values, and refuse it if any tensor is missing, left over or of another shape."""
        layers = token_layers(model)
        tensors = dict(self.tensors)
        if len(layers) < 2:  # a language model's adapter can go on a scorer, which has no LM head
            children = dict(model.named_children())
            tensors = {key: tensor for key, tensor in tensors.items() if key.split(".")[0] in children}
        with_rows = layers_with_rows(model)
        rows = {name: tensors.pop(key) for name in {*layers, *with_rows} if (key := name + ROWS_SUFFIX) in tensors}
        if saved_size := next(map(len, self.full_weights(model).values()), None):
            tensors |= _with_added_tokens(tensors, layers, saved_size)
        # peft converts LoRA matrices from older model layouts by their full keys, and looks the rest up by plain ones.
        tensors = {(KEY_PREFIX + key if ".lora_" in key else key): tensor for key, tensor in tensors.items()}
        try:
            with peft_errors(f"Can't load the adapter {self.source.name}"):
                result = set_peft_model_state_dict(model, tensors, ADAPTER_NAME)
            for name, values in rows.items():
                write_rows(model.get_submodule(name), self.tokens_of(name), values)
        except RuntimeError as error:
            reason = printable(str(error).strip().splitlines()[-1].strip())
            raise InputError(f"The adapter {self.source.name} has other shapes than its base: {reason}") from error

        trained = {name for name, parameter in model.named_parameters() if parameter.requires_grad}
        missing = [key for key in result.missing_keys if key in trained and not key.endswith(".row_changes")]
        missing = [key for key in missing if key != HEAD or self.source.is_reward_adapter]
        # Along with full embeddings, peft saves second copies of what is in their wrappers.
        copies = tuple(f"{name}." for name in layers if self.full_weights(model))
        unexpected = [key for key in result.unexpected_keys if not key.startswith(copies)]
        if keys := missing or unexpected:
            amount = counted(len(keys), "tensor")
            problem = f"lacks {amount} that its config calls for" if missing else f"holds {amount} that fit no layer"
            raise InputError(f"The adapter {self.source.name} {problem}, such as {printable(min(keys))}.")

    def has_rows(self, layer: str) -> bool:
        return layer + ROWS_SUFFIX in self.tensors

    def tokens_of(self, layer: str) -> Sequence[int]:
        """The tokens that have trained rows in one layer that `has_rows`."""
        listed = self.source.adapter.get("trainable_token_indices") or []
        if not isinstance(listed, dict):
            return listed
        return next((tokens for name, tokens in listed.items() if f".{layer}".endswith(f".{name}")), [])


def _initialization(source: ModelSource) -> str:
    return str(source.adapter.get("init_lora_weights")).lower()


def _with_added_tokens(tensors: Mapping[str, Tensor], layers: Mapping[str, Any], size: int) -> dict[str, Tensor]:
    """The embedding's and the LM head's tensors, saved for `size` tokens, with those that this run has added.

    The new tokens keep the rows that were drawn for them, and LoRA's matrices begin by adding nothing to those.
    """
    grown = {}
    for name, layer in layers.items():
        own = {_saved_name(key): value.detach() for key, value in layer.named_parameters(name, remove_duplicate=False)}
        for key in own.keys() & tensors.keys():
            for dim, (saved, wanted) in enumerate(zip(tensors[key].shape, own[key].shape, strict=False)):
                if saved == size < wanted:
                    added = own[key].narrow(dim, size, wanted - size).float()
                    is_update = ".lora_embedding_A" in key or ".lora_B." in key
                    grown[key] = torch.cat([tensors[key].float(), added * 0 if is_update else added], dim)
    return grown


def _saved_name(parameter: str) -> str:
    """The key under which peft saves a parameter."""
    name = parameter.replace(f".{ADAPTER_NAME}", "").replace(".modules_to_save.", ".")
    return name.replace("lora_magnitude_vector.weight", "lora_magnitude_vector")


def _plain(key: str) -> str:
    """The model's own name for one of peft's keys."""
    return key.removeprefix(KEY_PREFIX).replace(".token_adapter.base_layer.", ".")
