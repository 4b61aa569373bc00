"""The rehearsal of a run's export before its first step, so that what would fail after the last one fails now."""

import shutil
import tempfile
from pathlib import Path

from instep.data.chat.tokenizer import ChatTokenizer
from instep.errors import InputError, InstepError
from instep.lm.building import ModelSpec, build_skeleton
from instep.lm.hf.saving import rehearse_saving, write_generation_config
from instep.lm.record import ModelFindings
from instep.recipes.export.loader import Loader
from instep.recipes.export.measurement import tokens_fault
from instep.recipes.export.model_card import write_model_card
from instep.recipes.export.sample import Sample
from instep.recipes.export.trained_model import plain_parameters, set_special_tokens
from instep.recipes.lora_config import LoraConfig
from instep.text import describe_error
from instep.training.checkpoint.format import saved_steps
from instep.training.run.folder import RunFolder
from instep.training.run.resume import Start
from instep.units import format_bytes

_CHECKPOINT_BYTES = {"adamw": 12, "adamw-8bit": 6}
"""For each trained parameter: its fp32 value and the optimizer's two moments."""


def rehearse_export(run: RunFolder, start: Start, spec: ModelSpec, tokenizer: ChatTokenizer, sample: Sample) -> None:
    """Export a model that has shapes but no weights to a temporary folder, and check that the real one will fit."""
    try:
        with tempfile.TemporaryDirectory(prefix="instep-") as name:
            trained, export_bytes = _export_skeleton(Path(name), start, spec, tokenizer)
            fault = tokens_fault(Path(name), start.record, sample)
    except InstepError:
        raise
    except Exception as error:  # whatever transformers and peft make of this model
        raise _refusal(spec, f"a trial ended in {describe_error(error)}") from error
    if fault:
        raise _refusal(spec, f"in a trial, {fault}")
    average = bool(start.record.settings.get("average_decay"))
    each = _CHECKPOINT_BYTES[start.record.settings.get("optimizer", "adamw")]
    _require_room(run, start, trained * (each + 4 * average), export_bytes * (1 + average))


def _export_skeleton(folder: Path, start: Start, spec: ModelSpec, tokenizer: ChatTokenizer) -> tuple[int, int]:
    """Write all but the weights. Gives the number of trained parameters, and the bytes of the exported weights."""
    record, source = start.record, spec.source
    found = record.findings_as(ModelFindings)
    model = build_skeleton(spec)
    set_special_tokens(model, found)
    trained = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    tokenizer.tokenizer.save_pretrained(folder)
    write_generation_config(folder, source, found.stop_ids)
    write_model_card(folder, record, [], record.steps, Loader.of(model, source.whole if spec.lora else None), None)
    size = 0
    if spec.lora:
        from instep.lm.lora.saving import adapter_tensors

        size += sum(tensor.nbytes for tensor in adapter_tensors(model, source).values())
    if record.settings_as(LoraConfig).merge:
        size += rehearse_saving(folder, model, plain_parameters(model, spec, {}), source.whole)
    return trained, size


def _refusal(spec: ModelSpec, reason: str) -> InputError:
    return InputError(
        f"A run on {spec.source.name} could not be exported at its end, so it was not started: {reason}. "
        "Mend the model's files, or try another release of transformers."
    )


def _require_room(run: RunFolder, start: Start, checkpoint: int, export: int) -> None:
    """Refuse a disk that is certain to be too small: one without room for the last checkpoint and the export."""
    free = shutil.disk_usage(run.path).free
    if start.afresh:
        doomed = (
            path for folder in (run.checkpoints, run.model, run.adapter) for path in folder.rglob("*.safetensors")
        )
        free += sum(path.stat().st_size for path in doomed)
    elif saved_steps(run.checkpoints):
        checkpoint = 0  # it may take the place of an earlier one
    if checkpoint + export > free:
        also = f", and a checkpoint {format_bytes(checkpoint)}" if checkpoint else ""
        raise InputError(
            f"The disk of --out {run.path} has {format_bytes(free)} free, but the run's export needs "
            f"{format_bytes(export)}{also}. Make room or name another --out. A LoRA run with --no-merge needs least."
        )
