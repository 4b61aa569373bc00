"""The export of a checkpoint as a transformers folder or a peft adapter, by all ranks and with no device."""

import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from instep import ledger
from instep.distributed.divided import alone, hashing_for_each_host, hashing_for_rank_zero
from instep.distributed.rank_zero import on_every_rank, on_rank_zero
from instep.distributed.world import World
from instep.errors import InputError, InstepError
from instep.lm.building import ModelSpec
from instep.lm.hf.saving import WriteError, write_errors
from instep.notices import notice
from instep.recipes.export.gap import Gap
from instep.recipes.export.writing import ExportOptions, write_export
from instep.recipes.harness.model_spec import spec_of, unchanged_source
from instep.recipes.lora_config import LoraConfig
from instep.training.checkpoint import format as stored
from instep.training.run.folder import EXPORTS, RunFolder
from instep.training.run.host_checks import require_shared_folder
from instep.training.run.record import RunRecord


def export_run(run: RunFolder, step: int, world: World) -> dict[str, Gap]:
    """Export into the run's own folder: the model, a LoRA run's adapter, and the same of a moving average, if kept.

    Gives the gap of each to the trained model, by the name of its folder.
    """
    if world.local_size < world.size and on_rank_zero(world, partial(_has_linked_export, run)):
        return on_rank_zero(world, partial(_export_alone, run, step))
    record = on_rank_zero(world, run.require_record)
    lora = record.settings_as(LoraConfig)
    parts = ["adapter"] * bool(lora.lora_rank) + ["model"] * lora.merge
    gaps: dict[str, Gap] = {}
    with _open_weights(run, step, world) as saved:
        spec = _source_spec(record, None, world)
        for suffix, kind in (("-average", "average"), ("", "weights")):
            if saved[kind]:
                trained = {**saved["weights"], **saved[kind], **saved["buffers"]}
                with ExitStack() as stack:
                    targets = {part: run.path / (part + suffix) for part in parts}
                    folders = {part: stack.enter_context(_writing(run, targets[part], world)) for part in parts}
                    found = write_export(run, step, spec, trained, folders, ExportOptions(), world)
                gaps |= {part + suffix: gap for part, gap in found.items()}
    return gaps


def _has_linked_export(run: RunFolder) -> bool:
    """Whether an export's folder is a link, which may lead to a disk that the other hosts don't have."""
    return any((run.path / name).is_symlink() for name in EXPORTS)


def _export_alone(run: RunFolder, step: int) -> dict[str, Gap]:
    notice(f"An export's folder in {run.path} is a link, so one rank writes the export, which is slower.")
    with alone() as world:
        return export_run(run, step, world)


def export_checkpoint(
    run: RunFolder,
    step: int,
    target: Path,
    options: ExportOptions,
    world: World,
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
    if problem := hashing_for_rank_zero(world, run.path, run.tokenizer_damage):
        raise InputError(f"Can't export without the run's tokenizer: {problem}. Its training command writes it again.")
    with _open_weights(run, step, world) as saved:
        if average and not saved["average"]:
            raise InputError(f"The run in {run.path} keeps no moving average of its weights. Leave --average out.")
        trained = {**saved["weights"], **saved["average" if average else "weights"], **saved["buffers"]}
        spec = _source_spec(record, model, world)
        with _writing(run, target, world) as folder:
            folders = {"adapter": folder / "adapter" if merge else folder} if has_adapter else {}
            folders |= {"model": folder} if merge else {}
            return write_export(run, step, spec, trained, folders, options, world)


@contextmanager
def _open_weights(run: RunFolder, step: int, world: World) -> Iterator[Mapping[str, Mapping[str, Any]]]:
    checkpoint = stored.folder_of(run.checkpoints, step)
    saved: dict[str, Mapping[str, Any]] = {}

    @_explaining_pruning(step)
    def check() -> None:
        if problem := stored.damage(checkpoint, only=(".weights.safetensors", ".average.safetensors")):
            raise InputError(f"Can't export {checkpoint}, which is damaged or was just pruned: {problem}.")

    @_explaining_pruning(step)
    def open_files() -> None:  # Once open, they stay readable even if the running job prunes them.
        saved.update(stack.enter_context(stored.open_weights(checkpoint, "model")))

    with ExitStack() as stack:
        hashing_for_rank_zero(world, run.path, check)
        on_every_rank(world, open_files)
        yield saved


@contextmanager
def _explaining_pruning(step: int) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        raise InputError(f"The running job has just pruned step {step}. Export a newer one.") from error


def _source_spec(record: RunRecord, moved_to: str | None, world: World) -> ModelSpec:
    """The run's model. Each host checks the source, since it may have a copy of its own."""
    sources = hashing_for_each_host(world, partial(unchanged_source, record, moved_to, flag="--model"))
    return spec_of(record, sources[0])


@contextmanager
def _writing(run: RunFolder, target: Path, world: World) -> Iterator[Path]:
    """An empty folder that all ranks fill. One among the run's own goes into its ledger; any other is the user's."""
    first_start = run.read_status().get("starts", [])[:1]

    @write_errors()
    def stage() -> str:
        return stack.enter_context(ledger.staging(target)).name

    @write_errors()
    def install() -> None:
        for path in folder.rglob("*.safetensors"):  # the library writes them for their owner only
            shutil.copymode(path.with_name("README.md"), path)
        if first_start and run.read_status().get("starts", [])[:1] != first_start:
            raise InputError(f"The run in {run.path} was started over during the export, so nothing was written.")
        if name := run.export_name(target):
            run.ledger.install(name, folder)
        else:
            ledger.place(folder, target)

    try:
        with ExitStack() as stack, write_errors():
            folder = ledger.home_of(target).with_name(on_rank_zero(world, stage))
            require_shared_folder(world, folder)
            yield folder
            hashing_for_rank_zero(world, run.path, install)
    except WriteError as error:
        raise InstepError(f"Could not write the model to {target}: {error}. The checkpoint is whole.") from error
