"""Injecting LoRA adapters into a transformers model with peft, and merging them again. The model keeps its class."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import ModulesToSaveWrapper
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from instep.errors import InputError
from instep.lm.hf.deferred import Source, defer, fill, source_of
from instep.lm.hf.vocabulary import correct_tie
from instep.lm.lora.targets import choose_targets
from instep.lm.lora.trainable_tokens import add_rows, fold_rows, token_layers
from instep.notices import notice
from instep.seeds import derive_seed
from instep.text import printable

ADAPTER_NAME = "default"


def add_adapters(
    model: PreTrainedModel, rank: int, alpha: float, targets: Sequence[str], seed: int, *, vision: bool = False
) -> None:
    """Add new LoRA adapters, which leave the model's outputs as they are.

    Their first values have peft's distributions, but depend on nothing but the seed and the parameter's name.
    """
    modules, parameters = choose_targets(model, targets, vision=vision)
    config = LoraConfig(
        r=rank,
        lora_alpha=int(alpha) if alpha == int(alpha) else alpha,
        target_modules=modules,
        target_parameters=parameters or None,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
    )
    inject(model, config, "Can't add adapters to this model")
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and not parameter.is_meta:
            generator = torch.Generator().manual_seed(derive_seed(seed, name))
            if ".lora_A." in name:
                bound = parameter.shape[1] ** -0.5
                nn.init.uniform_(parameter, -bound, bound, generator=generator)
            elif ".lora_embedding_B." in name:
                nn.init.normal_(parameter, generator=generator)


def inject(model: PreTrainedModel, config: Any, failure: str) -> None:
    """Add the layers of a peft config. Afterwards only they train, and they are fp32.

    What peft draws has a fixed seed, because PiSSA's fast SVD changes the base's weights with it.
    """
    embedding = model.get_input_embeddings()
    fill_for_peft(model, config)
    with peft_errors(failure), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        inject_adapter_in_model(config, model, ADAPTER_NAME)
    if isinstance(wrapper := model.get_input_embeddings(), BaseTunerLayer):  # it stands in for the embedding
        vars(wrapper).update(num_embeddings=embedding.num_embeddings, embedding_dim=embedding.embedding_dim)
    for parameter in model.parameters():
        if parameter.requires_grad:  # a copy, since the base's biases may be among them
            parameter.data = parameter.data.to(torch.float32, copy=True)
    model.eval()


def fill_for_peft(model: PreTrainedModel, config: Any) -> None:
    """Read the base's deferred weights, unless this is plain LoRA. peft's other ways may start from them."""
    if not (isinstance(config, LoraConfig) and config.init_lora_weights in (True, False, "gaussian")):
        fill(*model.parameters())


@contextmanager
def peft_errors(failure: str) -> Iterator[None]:
    """Turn peft's errors into an `InputError` that begins with `failure`, and silence its warnings.

    The warnings are about what instep has handled: ties, transposed weights, a resized vocabulary.
    """
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    except (ValueError, TypeError, KeyError, NotImplementedError) as error:
        raise InputError(f"{failure}: peft says: {printable(' '.join(str(error).split())[:400])}") from error


def train_tokens(model: PreTrainedModel, tokens: Sequence[int]) -> None:
    """Make the tokens' rows of the embedding and the LM head trainable.

    peft's format allows no trained rows in a layer that has an adapter, or is tied to one that has.
    """
    if not tokens:
        return
    layers = list(token_layers(model).values())
    adapted = [layer for layer in layers if isinstance(layer, BaseTunerLayer | ModulesToSaveWrapper)]
    if not (adapted and _is_tied(model)):
        add_rows([layer for layer in layers if layer not in adapted], tokens)
    if any(isinstance(layer, BaseTunerLayer) for layer in adapted):
        notice("New tokens learn through the adapter on the embedding or LM head, not in rows of their own.")


def _is_tied(model: PreTrainedModel) -> bool:
    weights = [_original(layer).weight for layer in token_layers(model).values()]
    return len(weights) == 2 and weights[0] is weights[1]


def _original(layer: Any) -> Any:
    if isinstance(layer, ModulesToSaveWrapper):
        return layer.original_module
    return layer.get_base_layer() if isinstance(layer, BaseTunerLayer) else layer


def defer_merges(model: PreTrainedModel) -> None:
    """Make the model a plain one, whose adapted weights are deferred: each is merged in fp32 when it is read.

    So a caller can cast a weight or write it away before the next, and a rank merges only what it reads.
    """
    layers = list(token_layers(model).values())
    if _is_tied(model) and any(isinstance(layer, BaseTunerLayer) for layer in layers):
        head = _original(layers[1])
        head.weight = nn.Parameter(head.weight.detach().clone(), requires_grad=False)
    fold_rows(model)
    adapters = _unwrap(model)
    correct_tie(model)
    del model.peft_config
    for module, wrappers in adapters.items():
        sources = {name: source_of(parameter) for name, parameter in module.named_parameters(recurse=False)}
        for name in sources:
            read = partial(_merged, module, wrappers, sources, name)
            defer(module.get_parameter(name), Source(read), torch.float32)


def _merged(module: nn.Module, wrappers: list[Any], sources: Mapping[str, Source], name: str) -> Tensor:
    """One of the module's parameters with its adapters merged. peft does that in place, so it is given copies."""
    before = dict(module.named_parameters(recurse=False))
    try:
        for key, source in sources.items():
            setattr(module, key, nn.Parameter(source.read().to(torch.float32, copy=True), requires_grad=False))
        with peft_errors("Can't merge the adapter into its base"), torch.no_grad():
            for wrapper in wrappers:
                wrapper.merge()
                wrapper.merged_adapters.clear()
        return module.get_parameter(name).data
    finally:
        for key, parameter in before.items():
            setattr(module, key, parameter)


def _unwrap(parent: nn.Module) -> dict[nn.Module, list[BaseTunerLayer]]:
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
        adapters |= _unwrap(child)
        if wrappers:
            adapters[child] = wrappers
    return adapters
