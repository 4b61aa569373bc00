"""From a run's checkpoint to a transformers folder, in one process and with no device."""

from pathlib import Path

from instep import files
from instep.errors import InputError, InstepError
from instep.lm.loading import fingerprint, grow_vocabulary, load_model
from instep.lm.saving import save_model
from instep.model_source import find_model
from instep.training import checkpoint_format as stored
from instep.training.run_folder import RunFolder


def export_checkpoint(run: RunFolder, step: int, target: Path, *, model: str | None = None) -> None:
    """`model` names the run's source model, if it has moved."""
    record = run.require_record()
    resolved, checkpoint = record["resolved"], stored.folder_of(run.checkpoints, step)
    try:
        if problem := stored.damage(checkpoint, only=(".weights.safetensors",)):
            raise InputError(f"Can't export {checkpoint}, which is damaged or was just pruned: {problem}.")
        stored.read_state(checkpoint)
        # Once mapped, the file stays readable even if the running job prunes it.
        saved = stored.read_weights(checkpoint, "model")
    except FileNotFoundError as error:
        raise InputError(f"The running job has just pruned step {step}. Export a newer one.") from error

    source = find_model(model or resolved["model"], resolved["revision"])
    if fingerprint(source) != resolved["contents"]["model"]:
        raise InputError(f"{source.name} is no longer the model that this run began with. Name a copy with --model.")
    base = load_model(source)
    grow_vocabulary(base, resolved["vocabulary"], record["seed"])
    try:
        with files.replacing_folder(target) as folder:
            trained = saved["weights"] | saved["buffers"]
            save_model(folder, base, trained, source=source, stop_ids=resolved["stop_ids"], tokenizer=run.tokenizer)
    except OSError as error:
        raise InstepError(
            f"Could not write the model to {target}: {error.strerror}. The checkpoint is whole."
        ) from error
