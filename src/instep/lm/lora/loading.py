"""Read an adapter in peft's format, and put it on a model."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from peft import PeftConfig, set_peft_model_state_dict
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor
from transformers import PreTrainedModel

from instep.errors import InputError
from instep.lm.hf.loading import grow_vocabulary
from instep.lm.hf.score_head import HEAD
from instep.lm.lora.inject import ADAPTER_NAME, inject, peft_errors
from instep.lm.lora.trainable_tokens import token_layers, write_rows
from instep.model_source import ADAPTER_WEIGHTS, ModelSource, hub_file, no_adapter_weights
from instep.text import counted, printable

KEY_PREFIX = "base_model.model."
ROWS_SUFFIX = ".token_adapter.trainable_tokens_delta"
_UNSUPPORTED = (
    "num_virtual_tokens", "adapter_len", "total_step", "xlora_depth", "alora_invocation_tokens", "arrow_config",
    "layer_replication", "megatron_config",
)  # fmt: skip
"""Settings that need peft's own forward or training loop, or make it import a module that the file names."""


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
            grow_vocabulary(model, sizes[0], seed)
            model.resize_token_embeddings(sizes[0], mean_resizing=False)  # it may also have fewer
            for layer in token_layers(model).values():
                layer.float()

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
        # peft ties these by sharing memory between two parameters, which lasts only until either is moved or cast.
        if getattr(config, "target_modules_to_tie", None):
            raise InputError(
                f"{self.source.name} ties the adapters of its embedding and LM head. Merge it with peft first."
            )

    def load_into(self, model: PreTrainedModel) -> None:
        """Load the adapter's values, and refuse it if any tensor is missing, left over or of another shape."""
        layers = token_layers(model)
        tensors = dict(self.tensors)
        if len(layers) < 2:  # a language model's adapter can go on a scorer, which has no LM head
            children = dict(model.named_children())
            tensors = {key: tensor for key, tensor in tensors.items() if key.split(".")[0] in children}
        rows = {name: tensors.pop(name + ROWS_SUFFIX) for name in layers if name + ROWS_SUFFIX in tensors}
        for key, weight in self.full_weights(model).items():  # this run may have added tokens of its own
            own: Any = layers[key.removesuffix(".weight").removesuffix(".base_layer")]
            tensors[key] = torch.cat([weight.float(), own.weight.detach()[len(weight) :]])
        # peft converts LoRA matrices from older model layouts by their full keys, and looks the rest up by plain ones.
        tensors = {(KEY_PREFIX + key if ".lora_" in key else key): tensor for key, tensor in tensors.items()}
        try:
            with peft_errors(f"Can't load the adapter {self.source.name}"):
                result = set_peft_model_state_dict(model, tensors, ADAPTER_NAME)
            for name, values in rows.items():
                write_rows(layers[name], self._tokens_of(name), values)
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

    def _tokens_of(self, layer: str) -> Sequence[int]:
        listed = self.source.adapter.get("trainable_token_indices") or []
        if not isinstance(listed, dict):
            return listed
        return next((tokens for name, tokens in listed.items() if f".{layer}".endswith(f".{name}")), [])


def _plain(key: str) -> str:
    """The model's own name for one of peft's keys."""
    return key.removeprefix(KEY_PREFIX).replace(".token_adapter.base_layer.", ".")
