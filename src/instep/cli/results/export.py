"""`instep export`: a transformers model from one of a run's checkpoints."""

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Literal

from instep.cli.training.recipes import show_gaps
from instep.config import parser
from instep.jobs.command import run_on_ranks
from instep.text import printable

if TYPE_CHECKING:
    from instep.distributed.world import World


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
    processes: int | None = None
    """Processes on this machine, which divide the work among them. They need no device. By default one."""


def main(argv: list[str]) -> int:
    config = parser.parse(ExportConfig, argv, command="export", positional=("run",))
    if config.processes is None:
        _export(config, None)
        return 0
    return run_on_ranks(partial(_export, config), device="cpu", processes=config.processes)


def _export(config: ExportConfig, world: "World | None") -> None:
    from instep.workflows.export import export

    speaks = world is None or world.rank == 0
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
        measured=show_gaps if speaks else lambda gaps: None,
        world=world,
    )
    if speaks:
        print(printable(f"Wrote the {'model' if config.merge else 'adapter'} of step {step} to {folder}"))
