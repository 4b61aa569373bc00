"""Scorers: causal models with a score head in place of the LM head, as reward models and critics are.

The head gives one number. To transformers, a scorer is a sequence classifier with one label.
"""

import math
from collections.abc import Collection
from functools import cache, partialmethod
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_layers import GenericForSequenceClassification
from transformers.modeling_outputs import SequenceClassifierOutput

from instep.seeds import derive_seed

HEAD = "score.weight"
_CLASS_ENDING = "ForSequenceClassification"


def scorer_class(config: Any) -> Any:
    """The family's sequence classifier: transformers' own, or one made here. Load it with `num_labels=1`."""
    kind: Any = type(config)
    return transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING.get(kind, None) or _made_class(kind)


@cache
def _made_class(config_class: type) -> type:
    multimodal = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING.get(config_class, None)
    causal = multimodal or transformers.MODEL_FOR_CAUSAL_LM_MAPPING[config_class]
    family = next(parent for parent in causal.__mro__ if parent.__name__.endswith("PreTrainedModel"))
    # Llama 4's text model declares the name that it has inside the multimodal one.
    prefix = "model" if causal.base_model_prefix == "language_model" and not multimodal else causal.base_model_prefix
    # transformers reads a class's module to learn which attention kernels it takes.
    settings = {"base_model_prefix": prefix, "config_class": config_class, "__module__": causal.__module__}
    settings |= {"forward": _score_last_token, "post_init": partialmethod(_drop_lm_head, family)}
    name = config_class.__name__.removesuffix("Config") + _CLASS_ENDING
    return type(name, (GenericForSequenceClassification, family), settings)


def _drop_lm_head(model: Any, family: Any) -> None:
    """`post_init`. Llama 4's base model has an LM head. Without that, its logits are the hidden states."""
    if model.base_model.get_output_embeddings() is not None:
        model.base_model.set_output_embeddings(nn.Identity())
    family.post_init(model)


def _score_last_token(model: Any, input_ids: Tensor, **inputs: Any) -> SequenceClassifierOutput:
    """The forward pass, for unpadded rows. The generic one takes every model for a transformer, which Mamba is not."""
    return SequenceClassifierOutput(logits=model.score(model.base_model(input_ids, **inputs)[0])[:, -1])


def is_scorer(model: nn.Module) -> bool:
    """Whether the model has a score head."""
    return isinstance(getattr(model, "score", None), nn.Module)


def has_trained_head(config: Any) -> bool:
    """Whether the model with this config was saved as a scorer."""
    return any(name.endswith(_CLASS_ENDING) for name in config.architectures or ())


@torch.no_grad()
def draw_head(model: PreTrainedModel, seed: int, norm: float) -> None:
    """Initialize a new score head in fp32 with about this L2 norm, the same on every rank and device."""
    shape = model.score.weight.shape
    noise = torch.randn(shape, generator=torch.Generator().manual_seed(derive_seed(seed, HEAD)))
    model.score.weight = nn.Parameter(noise * norm / shape[1] ** 0.5)


def choose_pad_token(tokenizer: Any, endings: Collection[int], size: float = math.inf) -> int | None:
    """A pad token that no conversation ends in, or None if no special token is left for that.

    transformers reads a score at the last token that is not padding. `endings` are the tokens that conversations end
    in. `size` is the model's vocabulary, beyond which some tokenizers list tokens.
    """
    specials = [index for index, token in tokenizer.added_tokens_decoder.items() if token.special]
    named = [index for index in specials if "pad" in tokenizer.convert_ids_to_tokens(index).lower()]
    candidates = [tokenizer.pad_token_id, *named, tokenizer.unk_token_id, *specials]
    return next((index for index in candidates if index is not None and index < size and index not in endings), None)
