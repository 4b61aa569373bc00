"""The export of a checkpoint as a transformers folder or a peft adapter, in one process and with no device."""

import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from instep import ledger
from instep.errors import InputError, InstepError
from instep.recipes.export.gap import Gap
from instep.recipes.export.writing import ExportOptions, write_export
from instep.recipes.harness.model_spec import spec_of, unchanged_source
from instep.recipes.lora_config import LoraConfig
from instep.training.checkpoint import format as stored
from instep.training.run.folder import RunFolder


def export_run(run: RunFolder, step: int) -> dict[str, Gap]:
    """Export into the run's own folder: the model, a LoRA run's adapter, and the same of a moving average, if kept.

    Gives the gap of each to the trained model, by the name of its folder.
    """
    record = run.require_record()
    lora = record.settings_as(LoraConfig)
    parts = ["adapter"] * bool(lora.lora_rank) + ["model"] * lora.merge
    gaps: dict[str, Gap] = {}
    with _open_weights(run, step) as saved:
        spec = spec_of(record, unchanged_source(record, flag="--model"))
        for suffix, kind in (("-average", "average"), ("", "weights")):
            if saved[kind]:
                trained = {**saved["weights"], **saved[kind], **saved["buffers"]}
                with ExitStack() as stack:
                    folders = {part: stack.enter_context(_writing(run, run.path / (part + suffix))) for part in parts}
                    found = write_export(run, step, spec, trained, folders, ExportOptions())
                gaps |= {part + suffix: gap for part, gap in found.items()}
    return gaps


def export_checkpoint(
    run: RunFolder,
    step: int,
    target: Path,
    options: ExportOptions,
    *,
    model: str | None = None,
    merge: bool = True,
    average: bool = False,
) -> dict[str, Gap]:
    """Export one step's checkpoint to `target`. `model` names the run's source model, if it has moved.

    A LoRA run's adapter goes into the target's `adapter` folder, or without `merge` into the target itself.
    """
    record = run.require_record()
    has_adapter = bool(record.settings_as(LoraConfig).lora_rank)
    if not merge and not has_adapter:
        raise InputError(f"--no-merge leaves only the adapter, but the run in {run.path} trained all weights.")
    if options.merge_into == "quantized" and not record.settings_as(LoraConfig).quantize:
        raise InputError(f"--merge-into quantized is for QLoRA, but the run in {run.path} had no 4-bit weights.")
    if problem := run.tokenizer_damage():
        raise InputError(f"Can't export without the run's tokenizer: {problem}. Its training command writes it again.")
    with _open_weights(run, step) as saved:
        if average and not saved["average"]:
            raise InputError(f"The run in {run.path} keeps no moving average of its weights. Leave --average out.")
        trained = {**saved["weights"], **saved["average" if average else "weights"], **saved["buffers"]}
        spec = spec_of(record, unchanged_source(record, model, flag="--model"))
        with _writing(run, target) as folder:
            folders = {"adapter": folder / "adapter" if merge else folder} if has_adapter else {}
            return write_export(run, step, spec, trained, folders | ({"model": folder} if merge else {}), options)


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
def _writing(run: RunFolder, target: Path) -> Iterator[Path]:
    """An empty folder for an export. One among the run's own goes into its ledger; any other is the user's."""
    first_start = run.read_status().get("starts", [])[:1]
    try:
        with ledger.staging(target) as folder:
            yield folder
            for path in folder.rglob("*.safetensors"):  # the library writes them for their owner only
                shutil.copymode(path.with_name("README.md"), path)
            if first_start and run.read_status().get("starts", [])[:1] != first_start:
                raise InputError(f"The run in {run.path} was started over during the export, so nothing was written.")
            if name := run.export_name(target):
                run.ledger.install(name, folder)
            else:
                ledger.place(folder, target)
    except (OSError, SafetensorError) as error:
        reason = getattr(error, "strerror", None) or error
        raise InstepError(f"Could not write the model to {target}: {reason}. The checkpoint is whole.") from error
