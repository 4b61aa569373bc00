"""Which of a model's layers get adapters."""

from collections.abc import Collection, Sequence

from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from instep.errors import InputError
from instep.lm.hf.loading import other_towers
from instep.lm.lora.trainable_tokens import token_layers
from instep.text import printable, suggestion


def linear_layers(model: PreTrainedModel) -> dict[str, nn.Module]:
    """The language model's linear layers by name, without the LM head or score head.

    Mamba's `out_proj` is left out, because its kernels read the weight instead of calling the layer.
    """
    inside = set(model.get_decoder().modules())
    heads = (model.get_output_embeddings(), getattr(model, "score", None))
    layers = {}
    for parent_name, parent in model.named_modules():
        for name, layer in parent.named_children():
            is_mambas = name == "out_proj" and type(parent).__name__.endswith("Mixer")
            if layer in inside and layer not in heads and _is_linear(layer) and not is_mambas:
                layers[f"{parent_name}.{name}"] = layer
    return layers


def _tower_layers(model: PreTrainedModel) -> list[str]:
    """The names of the linear layers in the vision tower and its projector."""
    outside = set(map(id, other_towers(model)))
    return [name for name, layer in model.named_modules() if type(layer) is nn.Linear and id(layer.weight) in outside]


def _is_linear(layer: nn.Module) -> bool:
    """Whether it is a plain linear layer. Some MoE routers derive from Linear, but return their choices."""
    return isinstance(layer, Conv1D) or (isinstance(layer, nn.Linear) and type(layer).__name__.endswith("Linear"))


def expert_weights(model: PreTrainedModel) -> list[str]:
    """The names of the MoE experts' weights. transformers stacks them into parameters that no linear layer holds."""
    inside = set(model.get_decoder().modules())
    return [
        name
        for owner_name, owner in model.named_modules()
        if owner in inside and type(owner).__name__.endswith("Experts")
        for name, parameter in owner.named_parameters(owner_name, recurse=False)
        if parameter.dim() == 3
    ]


def choose_targets(
    model: PreTrainedModel, wanted: Sequence[str], *, vision: bool = False
) -> tuple[list[str], list[str]]:
    """peft's `target_modules` and `target_parameters` for --lora-targets. By default, all linear layers and experts."""
    modules, experts = list(linear_layers(model)), expert_weights(model)
    if vision:
        modules += _tower_layers(model)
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
    return (
        _shortened(modules, [name for name, _ in model.named_modules()]),
        _shortened(experts, [name for name, _ in model.named_parameters()]),
    )


def _matching(names: Collection[str], endings: Collection[str]) -> list[str]:
    dotted = tuple(f".{ending}" for ending in endings)
    return [name for name in names if f".{name}".endswith(dotted)]


def _shortened(chosen: Collection[str], everything: Collection[str]) -> list[str]:
    """The names cut to their last part, like `q_proj`, unless that would also match a layer that was not chosen."""
    last_parts = {name.rpartition(".")[2] for name in chosen}
    return sorted(last_parts if len(_matching(everything, last_parts)) == len(chosen) else chosen)
