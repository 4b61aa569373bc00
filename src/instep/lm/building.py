"""The one way in which every command gets a model."""

from dataclasses import dataclass
from typing import Literal

import torch
from transformers import PreTrainedModel

from instep.lm.loading import grow_vocabulary, load_model
from instep.model_source import ModelSource


@dataclass(frozen=True)
class Lora:
    rank: int
    alpha: float
    targets: tuple[str, ...] = ()


@dataclass(frozen=True)
class ModelSpec:
    source: ModelSource
    head: Literal["lm", "score"] = "lm"
    vocabulary: int = 0
    seed: int = 0
    lora: Lora | None = None
    quantize: str | None = None
    trained_tokens: tuple[int, ...] = ()


def build_model(spec: ModelSpec, dtype: torch.dtype | str = torch.float32) -> PreTrainedModel:
    model = load_model(spec.source, dtype)
    grow_vocabulary(model, spec.vocabulary, spec.seed)
    return model
