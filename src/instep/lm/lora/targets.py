"""Which of a model's layers get adapters."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from instep.errors import InputError
from instep.lm.lora.trainable_tokens import token_layers
from instep.text import printable, suggestion


@dataclass(frozen=True)
class Targets:
    """In the terms of peft's config."""

    modules: list[str]
    parameters: list[str]


def linear_layers(model: PreTrainedModel) -> dict[str, nn.Module]:
    """The language model's, without the head. Mamba's kernels read `out_proj`'s weight instead of calling it."""
    inside, heads = set(model.get_decoder().modules()), (model.get_output_embeddings(), getattr(model, "score", None))
    return {
        f"{parent_name}.{name}": layer
        for parent_name, parent in model.named_modules()
        for name, layer in parent.named_children()
        if layer in inside and layer not in heads and _is_linear(layer)
        if not (name == "out_proj" and type(parent).__name__.endswith("Mixer"))
    }


def _is_linear(layer: nn.Module) -> bool:
    """Some routers derive from Linear, but return their choices."""
    return isinstance(layer, Conv1D) or (isinstance(layer, nn.Linear) and type(layer).__name__.endswith("Linear"))


def expert_weights(model: PreTrainedModel) -> list[str]:
    """transformers stacks the matrices of a layer's experts into one parameter, which no linear layer holds."""
    inside = set(model.get_decoder().modules())
    return [
        name
        for owner_name, owner in model.named_modules()
        if owner in inside and type(owner).__name__.endswith("Experts")
        for name, parameter in owner.named_parameters(owner_name, recurse=False)
        if parameter.dim() == 3
    ]


def choose_targets(model: PreTrainedModel, wanted: Sequence[str]) -> Targets:
    modules, experts = list(linear_layers(model)), expert_weights(model)
    if wanted:
        modules += token_layers(model)
        for target in wanted:
            if not _matching([*modules, *experts], [target]):
                known = sorted({name.rpartition(".")[2] for name in (*modules, *experts)})
                raise InputError(
                    f"--lora-targets: no layer of this model is named {printable(target)}.{suggestion(target, known)} "
                    f"It has {', '.join(known)}."
                )
        modules, experts = _matching(modules, wanted), _matching(experts, wanted)
    return Targets(
        _shortened(modules, [name for name, _ in model.named_modules()]),
        _shortened(experts, [name for name, _ in model.named_parameters()]),
    )


def _matching(names: Collection[str], endings: Collection[str]) -> list[str]:
    dotted = tuple(f".{ending}" for ending in endings)
    return [name for name in names if f".{name}".endswith(dotted)]


def _shortened(chosen: Collection[str], everything: Collection[str]) -> list[str]:
    """The usual `q_proj`, unless that would also match another tower's, or a layer that was not chosen."""
    last_parts = {name.rpartition(".")[2] for name in chosen}
    return sorted(last_parts if len(_matching(everything, last_parts)) == len(chosen) else chosen)
