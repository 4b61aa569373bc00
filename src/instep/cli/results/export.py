"""`instep export`: a transformers model from one of a run's checkpoints."""

from dataclasses import dataclass
from typing import Literal

from instep.cli.training.recipes import show_gaps
from instep.config import parser
from instep.text import printable


@dataclass(frozen=True, kw_only=True)
class ExportConfig:
    """Write a transformers model from one of a run's checkpoints. The run's job may still be going."""

    run: str
    """The run's folder."""
    step: str | None = None
    """A step's number, or `best`. By default the newest checkpoint."""
    out: str | None = None
    """Where to write the model. By default RUN/exports/step-N."""
    model: str | None = None
    """The model that the run began with, if its folder has moved."""
    merge: bool = True
    """For a LoRA run, write the merged model with the adapter in its `adapter` folder; otherwise the adapter alone."""
    merge_into: Literal["original", "quantized"] | None = None
    """For a QLoRA run, merge into the base's own weights, or into the dequantized 4-bit ones, which gives exactly the
    model that trained. By default as the run says."""
    average: bool = False
    """Write the moving average of the weights, if the run keeps one."""
    dtype: Literal["fp32", "bf16", "fp16"] | None = None
    """The dtype of the model's weights. By default its source's. fp32 rounds nothing."""
    check: bool = True
    """Measure the export against the trained model, and write nothing if it is not that model."""


def main(argv: list[str]) -> int:
    config = parser.parse(ExportConfig, argv, command="export", positional=("run",))
    from instep.workflows.export import export

    step, folder = export(
        config.run,
        config.step,
        out=config.out,
        model=config.model,
        merge=config.merge,
        average=config.average,
        dtype=config.dtype,
        check=config.check,
        merge_into=config.merge_into,
        measured=show_gaps,
    )
    print(printable(f"Wrote the {'model' if config.merge else 'adapter'} of step {step} to {folder}"))
    return 0
