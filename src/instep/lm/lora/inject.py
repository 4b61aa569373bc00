"""Adapters inside a transformers model: put there by peft, and merged out again. The model keeps its class."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import ModulesToSaveWrapper
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from instep.errors import InputError
from instep.lm.lora.targets import choose_targets
from instep.lm.lora.trainable_tokens import add_rows, fold_rows, token_layers
from instep.notices import notice
from instep.seeds import derive_seed
from instep.text import printable

ADAPTER_NAME = "default"


def add_adapters(model: PreTrainedModel, rank: int, alpha: float, targets: Sequence[str], seed: int) -> None:
    """New adapters, which leave the model's outputs as they are."""
    chosen = choose_targets(model, targets)
    config = LoraConfig(
        r=rank,
        lora_alpha=int(alpha) if alpha == int(alpha) else alpha,
        target_modules=chosen.modules,
        target_parameters=chosen.parameters or None,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
    )
    inject(model, config, "Can't add adapters to this model")
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and not parameter.is_meta:
            _draw(name, parameter, seed)


@torch.no_grad()
def _draw(name: str, parameter: nn.Parameter, seed: int) -> None:
    """peft's distributions, but from a stream that depends on nothing but the seed and the name."""
    generator = torch.Generator().manual_seed(derive_seed(seed, name))
    if ".lora_A." in name:
        bound = parameter.shape[1] ** -0.5
        parameter.uniform_(-bound, bound, generator=generator)
    elif ".lora_embedding_B." in name:
        parameter.normal_(generator=generator)


def inject(model: PreTrainedModel, config: Any, failure: str) -> None:
    """Afterwards only the adapters train, and they are fp32."""
    with wording_errors(failure):
        inject_adapter_in_model(config, model, ADAPTER_NAME)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()
    model.eval()


@contextmanager
def wording_errors(failure: str) -> Iterator[None]:
    """peft's warnings are about what instep has handled: ties, transposed weights, a resized vocabulary."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    except (ValueError, TypeError, KeyError, NotImplementedError) as error:
        raise InputError(f"{failure}: peft says: {printable(' '.join(str(error).split())[:400])}") from error


def train_rows(model: PreTrainedModel, tokens: Sequence[int]) -> None:
    """peft's format allows no trained rows in a layer that has an adapter, or is tied to one that has."""
    layers = list(token_layers(model).values())
    adapted = [layer for layer in layers if isinstance(layer, BaseTunerLayer | ModulesToSaveWrapper)]
    if tokens:
        add_rows([] if adapted and _is_tied(model) else [layer for layer in layers if layer not in adapted], tokens)
    if tokens and any(isinstance(layer, BaseTunerLayer) for layer in adapted):
        notice("New tokens learn through the adapter on the embedding or output layer, not in rows of their own.")


def _is_tied(model: PreTrainedModel) -> bool:
    weights = [_original(layer).weight for layer in token_layers(model).values()]
    return len(weights) == 2 and weights[0] is weights[1]


def _original(layer: Any) -> Any:
    if isinstance(layer, ModulesToSaveWrapper):
        return layer.original_module
    return layer.get_base_layer() if isinstance(layer, BaseTunerLayer) else layer


def merge_gradually(model: PreTrainedModel) -> Iterator[tuple[str, nn.Parameter]]:
    """Make it a plain model again, and give its parameters one by one.

    Each is merged in fp32 only when its turn comes, so the caller can cast it or write it away before the next.
    """
    layers = list(token_layers(model).values())
    was_tied = _is_tied(model)
    if was_tied and any(isinstance(layer, BaseTunerLayer) for layer in layers):
        head = _original(layers[1])
        head.weight = nn.Parameter(head.weight.detach().clone(), requires_grad=False)
    fold_rows(layers)
    adapters = _take_out(model)
    if was_tied and not _is_tied(model):
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
    del model.peft_config
    seen: set[int] = set()
    for module_name, module in model.named_modules():
        for parameter in module.parameters() if module in adapters else ():
            parameter.data = parameter.data.float()
        for adapter in adapters.pop(module, ()):
            with wording_errors("Can't merge the adapter into its base"), torch.no_grad():
                adapter.merge()
        for name, parameter in module.named_parameters(module_name, recurse=False):
            if id(parameter) not in seen:
                seen.add(id(parameter))
                yield name, parameter


def _take_out(parent: nn.Module) -> dict[nn.Module, list[BaseTunerLayer]]:
    """Put each adapted layer back in its wrapper's place. Stacked experts have one wrapper for each matrix."""
    adapters: dict[nn.Module, list[BaseTunerLayer]] = {}
    for name, child in list(parent.named_children()):
        if isinstance(child, ModulesToSaveWrapper):
            child = child.modules_to_save[ADAPTER_NAME]
        wrappers = []
        while isinstance(child, BaseTunerLayer):
            wrappers.append(child)
            child = child.base_layer
        setattr(parent, name, child)
        adapters |= _take_out(child) | ({child: wrappers} if wrappers else {})
    return adapters
