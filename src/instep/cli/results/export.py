"""`instep export`: a transformers model or a GGUF file from one of a run's checkpoints."""

import shlex
from functools import partial
from typing import TYPE_CHECKING

from instep.cli.training.recipes import show_gaps
from instep.config import parser
from instep.console.messages import show
from instep.jobs.command import run_on_ranks
from instep.workflows.export_config import ExportConfig

if TYPE_CHECKING:
    from instep.distributed.world import World
    from instep.workflows.export import Exported


def main(argv: list[str]) -> int:
    config = parser.parse(ExportConfig, argv, command="export", positional=("run",))
    if config.processes is None:
        _export(config, None)
        return 0
    return run_on_ranks(partial(_export, config), device="cpu", processes=config.processes)


def _export(config: ExportConfig, world: "World | None") -> None:
    from instep.workflows.export import run_export

    exported = run_export(config, world, on_written=partial(_show, config))
    if exported.url and (world is None or world.rank == 0):
        show(f"Pushed it to {exported.url}")


def _show(config: ExportConfig, exported: "Exported") -> None:
    from instep.recipes.export.gguf.writing import modelfile_of
    from instep.recipes.export.vllm import vllm_advice

    show_gaps(exported.gaps)
    path = exported.path
    beside = f", and {modelfile_of(path).name} for Ollama beside it" if config.format == "gguf" else ""
    show(f"Wrote the {'model' if config.merge else 'adapter'} of step {exported.step} to {path}{beside}")
    if not config.merge:
        show(vllm_advice(path).replace("PATH", shlex.quote(str(path))))
