"""The export of a checkpoint as a transformers folder or a peft adapter, in one process and with no device."""

import json
import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from torch import nn

from instep import files
from instep.errors import InputError, InstepError
from instep.lm.building import build_model
from instep.lm.hf.loading import stored_dtypes
from instep.lm.hf.saving import save_model, set_stop_tokens
from instep.lm.record import ModelFindings
from instep.model_source import ADAPTER_ORIGIN, ModelSource, describe_base
from instep.recipes.harness.model_card import write_model_card
from instep.recipes.harness.model_spec import spec_of, unchanged_source
from instep.recipes.lora_config import LoraConfig
from instep.training.checkpoint import format as stored
from instep.training.run.folder import RunFolder


def export_run(run: RunFolder, step: int) -> None:
    """Export into the run's own folder: the model, a LoRA run's adapter, and the same of a moving average, if kept."""
    record = run.require_record()
    lora = record.settings_as(LoraConfig)
    with _open_weights(run, step) as saved:
        source = unchanged_source(record, flag="--model")
        for suffix, kind in (("-average", "average"), ("", "weights")):
            adapter, model = run.path / f"adapter{suffix}", run.path / f"model{suffix}"
            if not (saved[kind] and lora.merge):
                files.remove_folder(model)  # it would be that of an earlier end of the run
            if saved[kind]:
                export = _Export(run, step, source, {**saved["weights"], **saved[kind], **saved["buffers"]})
                if lora.lora_rank:
                    with _writing(adapter) as folder:
                        export.write_adapter(folder)
                if lora.merge:
                    with _writing(model) as folder:
                        export.write_model(folder)


def export_checkpoint(
    run: RunFolder, step: int, target: Path, *, model: str | None = None, merge: bool = True, average: bool = False
) -> None:
    """Export one step's checkpoint to `target`. `model` names the run's source model, if it has moved.

    A LoRA run's adapter goes into the target's `adapter` folder, or without `merge` into the target itself.
    """
    record = run.require_record()
    has_adapter = bool(record.settings_as(LoraConfig).lora_rank)
    if not merge and not has_adapter:
        raise InputError(f"--no-merge leaves only the adapter, but the run in {run.path} trained all weights.")
    with _open_weights(run, step) as saved:
        if average and not saved["average"]:
            raise InputError(f"The run in {run.path} keeps no moving average of its weights. Leave --average out.")
        trained = {**saved["weights"], **saved["average" if average else "weights"], **saved["buffers"]}
        export = _Export(run, step, unchanged_source(record, model, flag="--model"), trained)
        with _writing(target) as folder:
            if has_adapter:
                export.write_adapter(folder / "adapter" if merge else folder)
            if merge:
                export.write_model(folder)


@contextmanager
def _open_weights(run: RunFolder, step: int) -> Iterator[Mapping[str, Mapping[str, Any]]]:
    checkpoint = stored.folder_of(run.checkpoints, step)
    with ExitStack() as stack:
        try:
            if problem := stored.damage(checkpoint, only=(".weights.safetensors", ".average.safetensors")):
                raise InputError(f"Can't export {checkpoint}, which is damaged or was just pruned: {problem}.")
            stored.read_state(checkpoint)
            # Once open, the files stay readable even if the running job prunes them.
            saved = stack.enter_context(stored.open_weights(checkpoint, "model"))
        except FileNotFoundError as error:
            raise InputError(f"The running job has just pruned step {step}. Export a newer one.") from error
        yield saved


@contextmanager
def _writing(target: Path) -> Iterator[Path]:
    try:
        with files.replacing_folder(target) as folder:
            yield folder
            for path in folder.rglob("*.safetensors"):  # the library writes them for their owner only
                shutil.copymode(path.with_name("README.md"), path)
    except (OSError, SafetensorError) as error:
        reason = getattr(error, "strerror", None) or error
        raise InstepError(f"Could not write the model to {target}: {reason}. The checkpoint is whole.") from error


class _Export:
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
        from instep.lm.lora.files import write_adapter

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
        shutil.copytree(self._run.tokenizer, folder, dirs_exist_ok=True)
        write_model_card(folder, self._record, self._run.metrics, self._step, adapter=adapter)
