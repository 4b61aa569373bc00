"""One export from start to end: its files are written, it is measured, and its card reports the result."""

import gc
import json
import shutil
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import torch

from instep.distributed.errors import LostRankError, WorkFailedError
from instep.distributed.rank_zero import on_rank_zero
from instep.distributed.world import World
from instep.errors import InstepError
from instep.lm.building import ModelSpec
from instep.lm.hf.loading import stored_dtypes
from instep.lm.hf.saving import write_errors
from instep.lm.record import ModelFindings
from instep.model_source import is_stored_in_4_bits
from instep.notices import notice
from instep.recipes.export.gap import Gap
from instep.recipes.export.loader import Loader
from instep.recipes.export.measurement import Measurement, WrongExportError
from instep.recipes.export.model_card import write_model_card
from instep.recipes.export.sample import Sample
from instep.recipes.export.trained_model import TrainedModel
from instep.recipes.lora_config import LoraConfig
from instep.text import describe_error, printable
from instep.training.run import metrics
from instep.training.run.folder import RunFolder

GAP_FILE = "export_gap.json"


@dataclass(frozen=True, kw_only=True)
class ExportOptions:
    """What `instep export` may ask for, and a run's own export leaves as it is."""

    dtype: torch.dtype | None = None
    """Of the whole model. By default its source's."""
    check: bool = True
    merge_into: str | None = None
    """After QLoRA, "original" or "quantized" weights. By default as the run's settings say."""


def write_export(
    run: RunFolder,
    step: int,
    spec: ModelSpec,
    trained: Mapping[str, Any],
    folders: Mapping[str, Path],
    options: ExportOptions,
    world: World,
) -> dict[str, Gap]:
    """Fill the empty folders for the "adapter" and the "model", as far as they are given. Gives the gap of each.

    It raises if either is not the trained model, so the caller should give them their names only afterwards. Every
    rank calls it.
    """
    record = on_rank_zero(world, run.require_record)
    on_rank_zero(world, partial(_copy_tokenizer, run, folders.values()))
    into_4_bits = (options.merge_into or record.settings_as(LoraConfig).merge_into) == "quantized"
    into_4_bits |= bool(spec.quantize) and is_stored_in_4_bits(spec.source)  # it has no other weights
    model = TrainedModel(spec, record.findings_as(ModelFindings), trained, into_4_bits=into_4_bits, world=world)
    loaders = _write_weights(model, folders, options)
    del model
    gc.collect()  # a fully trained mixture of experts is in memory whole
    gaps: dict[str, Gap] = {}
    if options.check:
        dtype = options.dtype or stored_dtypes(spec.source.whole)("")
        measurement = partial(Measurement, record, spec, trained, on_rank_zero(world, partial(Sample.read, run)), dtype)
        gaps = _measure(step, measurement, {kind: (folder, loaders[kind]) for kind, folder in folders.items()}, world)

    @write_errors()
    def describe() -> None:
        for kind, folder in folders.items():
            write_model_card(folder, record, metrics.read(run.metrics), step, loaders[kind], gaps.get(kind))
        for kind, gap in gaps.items():
            (folders[kind] / GAP_FILE).write_text(json.dumps({"step": step, **asdict(gap)}, indent=2) + "\n")
            for warning in gap.warnings():
                notice(f"The exported {kind} {warning}")

    on_rank_zero(world, describe)
    return gaps


@write_errors()
def _copy_tokenizer(run: RunFolder, folders: Iterable[Path]) -> None:
    for folder, path in product(folders, run.files_of(run.tokenizer.name)):
        copy = folder / path.relative_to(run.tokenizer)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, copy)


def _write_weights(model: TrainedModel, folders: Mapping[str, Path], options: ExportOptions) -> dict[str, Loader]:
    loaders = {}
    if "adapter" in folders:
        loaders["adapter"] = model.write_adapter(folders["adapter"])
    if "model" in folders:
        loaders["model"] = model.write_model(folders["model"], options.dtype)
    return loaders


def _measure(
    step: int, measurement: Callable[..., Measurement], exports: Mapping[str, tuple[Path, Loader]], world: World
) -> dict[str, Gap]:
    """The gaps, measured by all ranks together. If that finds a fault or fails, rank 0 measures alone and decides."""
    if world.size == 1:
        return _measure_alone(step, measurement, exports)
    try:
        together = measurement(world)
        return world.all_gather_object({kind: together.gap(*export) for kind, export in exports.items()})[0]
    except WorkFailedError as error:
        reasons = error.reasons
    except LostRankError:
        raise
    except Exception as error:
        reasons = world.mark_failed(describe_error(error))
    gc.collect()
    if gaps := on_rank_zero(world, partial(_measure_alone, step, measurement, exports)):
        notice(f"One rank measured the export, which is slower. Together, they met {reasons[min(reasons)]}")
    return gaps


def _measure_alone(
    step: int, measurement: Callable[..., Measurement], exports: Mapping[str, tuple[Path, Loader]]
) -> dict[str, Gap]:
    gaps = {}
    try:
        trained = measurement()
        for kind, export in exports.items():
            gaps[kind] = trained.gap(*export)
    except WrongExportError as error:
        raise InstepError(
            f"The exported {kind} is not the model that was trained: {printable(str(error))}. Nothing was exported, "
            f"and the checkpoint of step {step} is whole. `instep export --no-check` writes it all the same."
        ) from error
    except Exception as error:  # such as too little memory, or a layer that runs only on an accelerator
        notice(
            f"The export could not be measured against the trained model ({describe_error(error)}). "
            "Check it with `instep eval`."
        )
    return gaps
