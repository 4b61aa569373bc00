"""`ModelSpec` and `build_model`: how every command gets its transformers model.

It may be a language model or a scorer, with new or continued LoRA adapters, and with 4-bit weights for QLoRA. The
modules that need peft are imported where they are used, so that a run without adapters does not wait for it.
"""

from dataclasses import dataclass
from functools import partial
from typing import Literal

import torch
from torch import nn
from transformers import PreTrainedModel

from instep.distributed.world import World
from instep.engine.parallel.placement import HOST
from instep.errors import InputError
from instep.lm.hf.deferred import Source, defer, fill, source_of
from instep.lm.hf.loading import (
    freeze_other_towers,
    is_rearranged,
    load_config,
    load_model,
    load_skeleton,
    other_towers,
)
from instep.lm.hf.mapped_files import require_unchanged_files
from instep.lm.hf.nf4 import Quantizer
from instep.lm.hf.score_head import draw_head, has_trained_head
from instep.lm.hf.stochastic_rounding import rounded
from instep.lm.hf.vocabulary import grow_vocabulary
from instep.lm.lora.targets import expert_weights, linear_layers
from instep.lm.lora.trainable_tokens import add_rows, other_embeddings
from instep.model_source import ModelSource, is_stored_in_4_bits, require_bitsandbytes, stored_quantization
from instep.notices import notice


@dataclass(frozen=True)
class Lora:
    """The shape of new LoRA adapters."""

    rank: int
    alpha: float
    targets: tuple[str, ...] = ()
    """All linear layers if empty."""


@dataclass(frozen=True)
class ModelSpec:
    """A description of a model to build: its source, its head, and what is added to it."""

    source: ModelSource
    head: Literal["lm", "score"] = "lm"
    vocabulary: int = 0
    """The smallest vocabulary size. Smaller embeddings are grown to it."""
    seed: int = 0
    lora: Lora | None = None
    """Train adapters. A source that is an adapter keeps its own shape. Without `lora` it is merged into its base,
    unless that is quantized."""
    quantize: str | None = None
    double_quant: bool = False
    quantize_experts: bool = False
    trained_tokens: tuple[int, ...] = ()
    """Under LoRA, the tokens whose rows of the embedding and the LM head train too."""
    train_vision: bool = False
    """Whether the vision tower and its projector train too, under LoRA through adapters of their own."""
    head_norm: float = 1.0
    """Of a new score head. A change of the layers below moves a score in proportion, so a small one learns slowly."""

    @classmethod
    def of_saved(cls, source: ModelSource, head: Literal["lm", "score"] = "lm") -> "ModelSpec":
        """A model to be run as it is: in 4 bits if it was trained or is stored so."""
        if not (source.trained_in_4_bits or is_stored_in_4_bits(source)):
            return cls(source, head)
        double, experts = bool(source.origin.get("double_quant")), bool(source.origin.get("quantize_experts"))
        return cls(source, head, quantize="nf4", double_quant=double, quantize_experts=experts)

    @property
    def has_adapters(self) -> bool:
        return self.lora is not None or self.source.base is not None


def build_model(
    spec: ModelSpec,
    dtype: torch.dtype | str = torch.float32,
    *,
    merged: torch.dtype = torch.float32,
    device: torch.device = HOST,
    deferred: bool = False,
    world: World | None = None,
) -> PreTrainedModel:
    """The model on the host, in evaluation mode. `requires_grad` marks what trains.

    Adapters are fp32 whatever the `dtype`. With "auto" nothing is rounded or widened: weights keep their files' dtypes
    and what is new is fp32, so the model must be cast before it runs. Weights that an adapter is merged into are new
    too, and they are most of the model: one that will be frozen should name its compute dtype as `merged`.

    Weights are quantized, on `device`, or dequantized one at a time as they are read. With `deferred` and "auto", the
    blocks' matrices are left unread and all layers plain: one that would be 4-bit reads as its dequantized values.

    In a `world` every rank calls it. Weights that can't be mapped from their files, such as 4-bit ones and experts
    that transformers stacks, are then made by one rank of each host and mapped by the others.
    """
    _check_head(spec)
    if spec.quantize:
        require_bitsandbytes(f"Running {spec.source.name} in 4 bits")
    stored = stored_quantization(spec.source)
    is_gradual = bool(
        deferred or spec.quantize or stored or (world and world.size > 1 and is_rearranged(spec.source.whole))
    )
    # What is worked out from the weights must not depend on the precision that they will have.
    is_derived = is_gradual or spec.has_adapters or spec.vocabulary
    whole, is_scorer = spec.source.whole, spec.head == "score"
    model = load_model(whole, "auto" if is_derived else dtype, scorer=is_scorer, deferred=is_gradual)
    if stored and not deferred and not (spec.quantize and is_stored_in_4_bits(whole)):
        notice(f"{whole.name} is stored in {stored.format}. Its weights are dequantized, and exports hold them so.")
    quantizer = Quantizer(weights_to_quantize(model, spec), spec.double_quant, device)  # before adapters wrap them
    _complete(model, spec)
    if merges := bool(spec.source.base and not spec.lora and not spec.quantize):
        _merge_adapter(model, dtype if isinstance(dtype, torch.dtype) else merged)
        if spec.source.trained_in_4_bits and not is_stored_in_4_bits(whole):
            notice(f"{spec.source.name} was trained on 4-bit weights. Unquantized, its numbers are not the run's.")
    if deferred:
        quantizer.defer()
    else:
        quantizer.pack(model, world)
        fill(*model.parameters(), world=world)
    if isinstance(dtype, torch.dtype) and (is_derived or is_scorer):
        for parameter in model.parameters():
            if parameter.is_floating_point() and not (spec.lora and parameter.requires_grad):
                parameter.data = parameter.data.to(dtype)
    if spec.lora and not spec.train_vision:
        freeze_other_towers(model)
    if merges and not deferred:
        require_unchanged_files(model)
    return model


def weights_to_quantize(model: PreTrainedModel, spec: ModelSpec) -> dict[nn.Module, list[str]]:
    """The layers of a model without adapters that are to hold 4 bits, each with the names of those weights.

    Of a bitsandbytes release, they are the ones that it stores so, and its other experts only if the spec asks.
    """
    if not spec.quantize:
        return {}
    is_release = is_stored_in_4_bits(spec.source)
    experts = expert_weights(model)
    weights: dict[nn.Module, list[str]] = {}
    for name in [*(f"{layer}.weight" for layer in linear_layers(model)), *experts]:
        is_asked_for = spec.quantize_experts if name in experts else not is_release
        if is_asked_for or source_of(model.get_parameter(name)).is_4_bit:
            owner, _, attribute = name.rpartition(".")
            weights.setdefault(model.get_submodule(owner), []).append(attribute)
    return weights


def build_skeleton(spec: ModelSpec) -> PreTrainedModel:
    """The model on the meta device, for planning: the same names, shapes and `requires_grad`, but never quantized."""
    _check_head(spec)
    model = load_skeleton(spec.source.whole, scorer=spec.head == "score")
    with torch.device("meta"):
        if spec.lora:
            _complete(model, spec)
        else:
            grow_vocabulary(model, spec.vocabulary, spec.seed)
    if not spec.train_vision:
        freeze_other_towers(model)
    return model


def is_reward_model(source: ModelSource) -> bool:
    """Whether it comes with a trained score head."""
    return has_trained_head(load_config(source))


def _merge_adapter(model: PreTrainedModel, dtype: torch.dtype) -> None:
    """Make it a plain model that trains. Its weights are deferred, and those in fp32 read as rounded to `dtype`."""
    from instep.lm.lora.inject import defer_merges

    def read(source: Source, name: str) -> torch.Tensor:
        return rounded(source.read(), dtype, name)

    defer_merges(model)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_()
        if parameter.dtype == torch.float32 != dtype:
            defer(parameter, Source(partial(read, source_of(parameter), name)), dtype)


def _check_head(spec: ModelSpec) -> None:
    if spec.head == "lm" and is_reward_model(spec.source):
        raise InputError(
            f"{spec.source.name} is a reward model, which gives scores and can't write text. Name a language model."
        )


def _complete(model: PreTrainedModel, spec: ModelSpec) -> None:
    """Add the score head, new tokens and adapters that the spec asks for. The adapters are not merged."""
    if spec.head == "score" and not has_trained_head(model.config) and model.device.type != "meta":
        draw_head(model, spec.seed, spec.head_norm)
    if not spec.has_adapters:
        grow_vocabulary(model, spec.vocabulary, spec.seed)
        return
    from instep.lm.lora.inject import add_adapters, train_tokens
    from instep.lm.lora.loading import SavedAdapter

    saved = SavedAdapter.open(spec.source) if spec.source.base else None
    tokens = set(spec.trained_tokens)
    other_sizes = {name: layer.num_embeddings for name, layer in other_embeddings(model).items()}
    if saved:
        tokens |= saved.tokens()
        saved.take_embeddings(model, spec.seed)
    size = model.get_input_embeddings().num_embeddings
    grow_vocabulary(model, max(spec.vocabulary, max(tokens, default=0) + 1), spec.seed)
    tokens.update(range(size, model.get_input_embeddings().num_embeddings))
    if saved:
        saved.inject_into(model)
    elif spec.lora:
        add_adapters(model, spec.lora.rank, spec.lora.alpha, spec.lora.targets, spec.seed, vision=spec.train_vision)
    if spec.lora and spec.train_vision and not any(parameter.requires_grad for parameter in other_towers(model)):
        cause = f"the adapter {spec.source.name} has" if saved else "--lora-targets names"
        raise InputError(f"--train-vision would change nothing, since {cause} no layer of the vision tower.")
    train_tokens(model, sorted(tokens))
    for name, layer in other_embeddings(model).items():  # the base lacks their new rows, so the adapter must hold them
        new = range(other_sizes.get(name, layer.num_embeddings), layer.num_embeddings)
        if rows := sorted({*new, *(saved.tokens_of(name) if saved and saved.has_rows(name) else ())}):
            add_rows([layer], rows)
    if spec.head == "score":
        model.score.float().requires_grad_()
    if saved and model.device.type != "meta":
        saved.load_into(model)
        if spec.lora and spec.source.adapter.get("lora_dropout"):
            notice("The adapter's lora_dropout stays off: it would make a step depend on its micro-batches.")
