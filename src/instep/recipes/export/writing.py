"""One export from start to end: its files are written, it is measured, and its card reports the result."""

import gc
import json
import shutil
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from instep.errors import InstepError
from instep.lm.building import ModelSpec
from instep.lm.hf.loading import stored_dtypes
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
) -> dict[str, Gap]:
    """Fill the empty folders for the "adapter" and the "model", as far as they are given. Gives the gap of each.

    It raises if either is not the trained model, so the caller should give them their names only afterwards.
    """
    record = run.require_record()
    for folder in folders.values():
        _copy_tokenizer(run, folder)
    into_4_bits = (options.merge_into or record.settings_as(LoraConfig).merge_into) == "quantized"
    into_4_bits |= bool(spec.quantize) and is_stored_in_4_bits(spec.source)  # it has no other weights
    model = TrainedModel(spec, record.findings_as(ModelFindings), trained, into_4_bits=into_4_bits)
    loaders = _write_weights(model, folders, options)
    del model
    gc.collect()  # a fully trained mixture of experts is in memory whole
    gaps = _measure(run, step, spec, trained, folders, loaders, options) if options.check else {}
    for kind, folder in folders.items():
        write_model_card(folder, record, metrics.read(run.metrics), step, loaders[kind], gaps.get(kind))
    for kind, gap in gaps.items():
        (folders[kind] / GAP_FILE).write_text(json.dumps({"step": step, **asdict(gap)}, indent=2) + "\n")
        for warning in gap.warnings():
            notice(f"The exported {kind} {warning}")
    return gaps


def _copy_tokenizer(run: RunFolder, folder: Path) -> None:
    for path in run.files_of(run.tokenizer.name):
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
    run: RunFolder,
    step: int,
    spec: ModelSpec,
    trained: Mapping[str, Any],
    folders: Mapping[str, Path],
    loaders: Mapping[str, Loader],
    options: ExportOptions,
) -> dict[str, Gap]:
    gaps = {}
    try:
        dtype = options.dtype or stored_dtypes(spec.source.whole)("")
        measurement = Measurement(run.require_record(), spec, trained, Sample.read(run), dtype)
        for kind, folder in folders.items():
            gaps[kind] = measurement.gap(folder, loaders[kind])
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
