"""A run's model with a checkpoint's tensors in it, written as a transformers folder or a peft adapter."""

import json
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from instep.errors import InputError
from instep.lm.building import build_model
from instep.lm.hf.loading import stored_dtypes
from instep.lm.hf.saving import save_model, set_stop_tokens
from instep.lm.record import ModelFindings
from instep.model_source import ADAPTER_ORIGIN, ModelSource, describe_base
from instep.recipes.harness.model_card import write_model_card
from instep.recipes.harness.model_spec import spec_of
from instep.recipes.lora_config import LoraConfig
from instep.training.run.folder import RunFolder


class TrainedModel:
    """One export: the source model with the trained tensors put in.

    Buffers and adapters are small and are read at once; fully trained weights are read one by one as they are written.
    A QLoRA adapter goes on the unquantized weights, as it does when peft loads it.
    """

    def __init__(self, run: RunFolder, step: int, source: ModelSource, trained: Mapping[str, Any]) -> None:
        self._run, self._step = run, step
        self._source, self._trained = source, trained
        self._record = run.require_record()
        self._spec = replace(spec_of(self._record, source), quantize=None)
        self._model = model = build_model(self._spec, "auto", merged=stored_dtypes(source.whole)(""))
        parameters, buffers = dict(model.named_parameters()), dict(model.named_buffers())
        if unknown := trained.keys() - parameters.keys() - buffers.keys():
            raise InputError(
                f"This transformers release has no place in the model for the checkpoint's {min(unknown)}."
            )
        small = {**parameters, **buffers} if self._spec.lora else buffers
        for name in trained.keys() & small.keys():
            small[name].data = trained[name].read()
        found = self._record.findings_as(ModelFindings)
        if found.head == "score":
            model.config.pad_token_id = model.config.get_text_config().pad_token_id = found.pad_token_id
        self._generation = set_stop_tokens(model, list(found.stop_ids))

    def write_adapter(self, folder: Path) -> None:
        from instep.lm.lora.saving import write_adapter

        self._write_tokenizer_and_card(folder, adapter=True)
        write_adapter(folder, self._model, self._source)
        origin = describe_base(self._source.whole, folder) | {"quantize": self._record.settings_as(LoraConfig).quantize}
        (folder / ADAPTER_ORIGIN).write_text(json.dumps(origin, indent=2) + "\n")
        if self._generation is not None:
            self._generation.save_pretrained(folder)

    def write_model(self, folder: Path) -> None:
        """Write the whole model, with any adapter merged. That uses the model up, so this comes last."""
        self._write_tokenizer_and_card(folder, adapter=False)
        save_model(folder, self._model, self._parameters(), self._source.whole)

    def _parameters(self) -> Iterator[tuple[str, nn.Parameter]]:
        if self._spec.lora:
            from instep.lm.lora.inject import merge_gradually

            yield from merge_gradually(self._model)
            return
        for name, parameter in self._model.named_parameters():
            if name in self._trained:
                parameter.data = self._trained[name].read()
            yield name, parameter

    def _write_tokenizer_and_card(self, folder: Path, *, adapter: bool) -> None:
        for path in self._run.files_of(self._run.tokenizer.name):
            copy = folder / path.relative_to(self._run.tokenizer)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, copy)
        write_model_card(folder, self._record, self._run.metrics, self._step, adapter=adapter)
