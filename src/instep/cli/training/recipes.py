"""The training commands: one for each recipe in the registry."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from instep.config import parser
from instep.console.messages import show
from instep.console.streams import outliving_output
from instep.jobs.command import Job, run_on_ranks
from instep.jobs.gc_tuning import forget_imports
from instep.recipes.config import RecipeConfig
from instep.recipes.registry import RECIPES
from instep.training.run.branch import branched_config

if TYPE_CHECKING:
    from instep.distributed.world import World
    from instep.recipes.export.gap import Gap
    from instep.recipes.harness.run import Finished
    from instep.workflows.pipeline.config import PipelineConfig


def train(name: str, argv: list[str]) -> int:
    """Run the command of the registry's recipe of that name."""
    config = parser.parse(RECIPES[name].config_class(), argv, command=name, inherited=branched_config)

    def job(world: "World") -> None:
        from instep.console.progress import showing_progress
        from instep.recipes.harness.run import run_recipe

        forget_imports()
        with showing_progress() as observer:
            finished = run_recipe(name, config, world, observer)
        if world.rank == 0:
            show_gaps(finished.gaps)
            show(_closing_words(finished))

    return launch(job, config)


def launch(job: Job, config: "RecipeConfig | PipelineConfig") -> int:
    """Run a training job on the ranks that the config asks for, and return the exit status."""
    with outliving_output() as faults:
        status = run_on_ranks(
            job,
            device=config.device,
            processes=config.processes,
            timeout=config.timeout,
            max_memory=config.max_memory,
            max_restarts=config.max_restarts,
            out=config.out,
        )
    return status or (faults[0].exit_status if faults else 0)


def show_gaps(gaps: Mapping[str, "Gap"]) -> None:
    """Print how far each export is from the trained model."""
    for name, gap in gaps.items():
        show(f"The exported {name} differs from the trained model by {gap.summary()}")


def _closing_words(finished: "Finished") -> str:
    if finished.exported_step is None:
        return (
            f"This run is already finished, at step {finished.step}, and its model is in {finished.model}. "
            "Raise --steps or --epochs to extend it."
        )
    which = "" if finished.exported_step == finished.step else f" of step {finished.exported_step}, the best,"
    adapter = finished.model.with_name("adapter")
    also = f", and its adapter in {adapter}" if adapter != finished.model and adapter.is_dir() else ""
    return f"Finished at step {finished.step}. The model{which} is in {finished.model}{also}."
