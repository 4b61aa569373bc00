"""The one way in which every command gets a model: plain or a scorer, with new or continued adapters, in 4 bits."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import nn
from transformers import PreTrainedModel

from instep.errors import InputError
from instep.lm.hf.loading import grow_vocabulary, load_config, load_model, load_skeleton, other_towers
from instep.lm.hf.nf4 import quantize
from instep.lm.hf.score_head import draw_head, has_trained_head
from instep.lm.hf.stochastic_rounding import rounded
from instep.lm.lora.targets import expert_weights, linear_layers
from instep.model_source import ModelSource
from instep.notices import notice

# The modules that need peft are imported where they are used, so that a run without adapters does not wait for it.


@dataclass(frozen=True)
class Lora:
    rank: int
    alpha: float
    targets: tuple[str, ...] = ()
    """All linear layers if empty."""


@dataclass(frozen=True)
class ModelSpec:
    source: ModelSource
    head: Literal["lm", "score"] = "lm"
    vocabulary: int = 0
    """The fewest rows that the embeddings must have."""
    seed: int = 0
    lora: Lora | None = None
    """If the source is an adapter, that trains on in its own shape. Without `lora`, it is merged into its base."""
    quantize: str | None = None
    trained_tokens: tuple[int, ...] = ()
    """Under LoRA, the tokens whose embedding and output rows train too."""

    @property
    def has_adapters(self) -> bool:
        return self.lora is not None or self.source.base is not None


def build_model(
    spec: ModelSpec, dtype: torch.dtype | str = torch.float32, *, merged: torch.dtype = torch.float32
) -> PreTrainedModel:
    """On the host, in evaluation mode. `requires_grad` marks what trains. Adapters are fp32 whatever the `dtype`.

    With "auto" nothing is rounded or widened: weights keep their files' dtypes and what is new is fp32, so the model
    must be cast before it runs. Weights that an adapter is merged into are new too, and they are most of the model:
    one that will be frozen should name the dtype of its passes as `merged`.
    """
    _check_head(spec)
    # What is worked out from the weights must not depend on the precision that they will have.
    is_derived = spec.has_adapters or spec.quantize or spec.vocabulary
    model = load_model(spec.source.whole, "auto" if is_derived else dtype, scorer=spec.head == "score")
    linear, experts = (linear_layers(model).values(), expert_weights(model)) if spec.quantize else ((), [])
    _complete(model, spec)
    if spec.source.base and not spec.lora:
        from instep.lm.lora.inject import merge_gradually

        for name, parameter in merge_gradually(model):
            if parameter.requires_grad_().dtype == torch.float32:
                parameter.data = rounded(parameter.data, dtype if isinstance(dtype, torch.dtype) else merged, name)
        if spec.source.trained_in_4_bits and not spec.quantize:
            notice(
                f"{spec.source.name} was trained on 4-bit weights. On the whole ones, its numbers are not the run's."
            )
    if spec.quantize:
        quantize(model, linear)
        if experts:
            notice("The experts' weights are not quantized: bitsandbytes takes only linear layers.")
    if is_derived or spec.head == "score":
        _cast((p for p in model.parameters() if not (spec.lora and p.requires_grad)), dtype)
    return _without_other_towers(model) if spec.lora else model


def build_skeleton(spec: ModelSpec) -> PreTrainedModel:
    """For planning: the same names, shapes and `requires_grad` on the meta device, but never quantized."""
    _check_head(spec)
    model = load_skeleton(spec.source.whole, scorer=spec.head == "score")
    with torch.device("meta"):
        if spec.lora:
            _complete(model, spec)
        else:
            grow_vocabulary(model, spec.vocabulary, spec.seed)
    return _without_other_towers(model)


def is_reward_model(source: ModelSource) -> bool:
    """Whether it comes with a trained score head."""
    return has_trained_head(load_config(source))


def _check_head(spec: ModelSpec) -> None:
    if spec.head == "lm" and is_reward_model(spec.source):
        raise InputError(
            f"{spec.source.name} is a reward model, which gives scores and can't write text. Name a language model."
        )


def _complete(model: PreTrainedModel, spec: ModelSpec) -> None:
    """Add to the base all that the spec asks for, with the adapters not merged."""
    if spec.head == "score" and not has_trained_head(model.config) and model.device.type != "meta":
        draw_head(model, spec.seed)
    if not spec.has_adapters:
        grow_vocabulary(model, spec.vocabulary, spec.seed)
        return
    from instep.lm.lora.files import SavedAdapter
    from instep.lm.lora.inject import add_adapters, train_rows

    saved = SavedAdapter.open(spec.source) if spec.source.base else None
    tokens = {*spec.trained_tokens, *(saved.tokens() if saved else ())}
    if saved:
        saved.take_embeddings(model, spec.seed)
    size = model.get_input_embeddings().num_embeddings
    grow_vocabulary(model, max(spec.vocabulary, max(tokens, default=0) + 1), spec.seed)
    tokens.update(range(size, model.get_input_embeddings().num_embeddings))
    if saved:
        saved.inject_into(model)
    elif spec.lora:
        add_adapters(model, spec.lora.rank, spec.lora.alpha, spec.lora.targets, spec.seed)
    train_rows(model, sorted(tokens))
    if spec.head == "score":
        model.score.float().requires_grad_()
    if saved and model.device.type != "meta":
        saved.load_into(model)
        if spec.lora:
            saved.report_dropout()


def _cast(parameters: Iterable[nn.Parameter], dtype: torch.dtype | str) -> None:
    for parameter in parameters:
        if isinstance(dtype, torch.dtype) and parameter.is_floating_point():
            parameter.data = parameter.data.to(dtype)


def _without_other_towers(model: PreTrainedModel) -> PreTrainedModel:
    for parameter in other_towers(model):
        parameter.requires_grad_(False)
    return model
