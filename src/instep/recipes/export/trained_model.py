"""A run's model with a checkpoint's tensors in it, written as a transformers folder or a peft adapter."""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from instep.distributed.rank_zero import on_rank_zero
from instep.distributed.world import World
from instep.errors import InputError
from instep.lm.building import ModelSpec, build_model
from instep.lm.hf.deferred import fill
from instep.lm.hf.loading import is_rearranged, stored_dtypes
from instep.lm.hf.mapped_files import require_unchanged_files
from instep.lm.hf.saving import own_modules, save_model, write_errors, write_generation_config
from instep.lm.lora.targets import expert_weights
from instep.lm.record import ModelFindings
from instep.model_source import ADAPTER_ORIGIN, describe_base, is_stored_in_4_bits, stored_quantization
from instep.recipes.export.loader import Loader


class TrainedModel:
    """One export: the source model with the trained tensors put in.

    Buffers and adapters are small and are read at once; all other weights are read one by one as they are written.
    A QLoRA adapter goes on the base's own weights, as it does when peft loads it, unless `into_4_bits`.
    In a `world` every rank makes the same calls, and reads and writes its own layers of the model.
    """

    def __init__(
        self,
        spec: ModelSpec,
        found: ModelFindings,
        trained: Mapping[str, Any],
        *,
        into_4_bits: bool = False,
        world: World | None = None,
    ) -> None:
        self._world = world
        self._spec, self._found, self._trained, self._into_4_bits = spec, found, trained, into_4_bits
        built = spec if into_4_bits else replace(spec, quantize=None)
        is_deferred = bool(spec.has_adapters or stored_quantization(spec.source))
        is_deferred = is_deferred or bool(world and world.size > 1 and is_rearranged(spec.source.whole))
        merged = stored_dtypes(spec.source.whole)("")
        self._model = model = build_model(built, "auto", merged=merged, deferred=is_deferred)
        parameters, buffers = dict(model.named_parameters()), dict(model.named_buffers())
        if unknown := trained.keys() - parameters.keys() - buffers.keys():
            raise InputError(
                f"This transformers release has no place in the model for the checkpoint's {min(unknown)}."
            )
        small = {**parameters, **buffers} if spec.lora else buffers
        for name in trained.keys() & small.keys():
            small[name].data = trained[name].read()
        set_special_tokens(model, found)

    def write_adapter(self, folder: Path) -> Loader:
        source = self._spec.source
        self._on_rank_zero(partial(self._write_adapter_files, folder))
        has_4_bit_experts = self._spec.quantize_experts and bool(expert_weights(self._model))
        as_trained = not self._spec.quantize or (is_stored_in_4_bits(source) and not has_4_bit_experts)
        return replace(Loader.of(self._model, source.whole), as_trained=as_trained, has_4_bit_experts=has_4_bit_experts)

    def write_model(self, folder: Path, dtype: torch.dtype | None) -> Loader:
        """Write the whole model, with any adapter merged. That uses the model up, so this comes last."""
        parameters = plain_parameters(self._model, self._spec, self._trained, self._world)
        save_model(folder, self._model, parameters, self._spec.source.whole, dtype, self._world)
        self._on_rank_zero(partial(self._write_generation_config, folder))
        stored = stored_quantization(self._spec.source)
        return replace(Loader.of(self._model), stored=stored, as_trained=self._into_4_bits or not self._spec.quantize)

    def _on_rank_zero(self, write: Callable[[], None]) -> None:
        on_rank_zero(self._world, write_errors()(write)) if self._world else write()

    def _write_adapter_files(self, folder: Path) -> None:
        from instep.lm.lora.saving import write_adapter

        source = self._spec.source
        write_adapter(folder, self._model, source)
        require_unchanged_files(self._model)
        origin: dict[str, Any] = {**describe_base(source.whole, folder), "quantize": self._spec.quantize}
        if self._spec.quantize:
            origin |= {"double_quant": self._spec.double_quant, "quantize_experts": self._spec.quantize_experts}
        (folder / ADAPTER_ORIGIN).write_text(json.dumps(origin, indent=2) + "\n")
        self._write_generation_config(folder)

    def _write_generation_config(self, folder: Path) -> None:
        if self._found.head == "lm":
            write_generation_config(folder, self._spec.source, self._found.stop_ids)


def set_special_tokens(model: PreTrainedModel, found: ModelFindings) -> None:
    """Record in the model's config the token that ends a turn, and a reward model's pad token."""
    config = model.config.get_text_config()
    config.eos_token_id = found.stop_ids[0]
    if found.head == "score":
        model.config.pad_token_id = config.pad_token_id = found.pad_token_id


def plain_parameters(
    model: PreTrainedModel, spec: ModelSpec, trained: Mapping[str, Any], world: World | None = None
) -> Iterator[tuple[str, nn.Parameter]]:
    """The parameters of the model without adapters. Each is merged, or read from `trained`, when its turn comes.

    In a `world`, they are those that this rank writes.
    """
    if spec.lora:
        from instep.lm.lora.inject import defer_merges

        defer_merges(model)
    own = own_modules(model, world) if world else dict(model.named_modules())
    for name, parameter in model.named_parameters():
        if name.rpartition(".")[0] in own:
            if name in trained and not spec.lora:
                parameter.data = trained[name].read()
            fill(parameter)
            yield name, parameter
