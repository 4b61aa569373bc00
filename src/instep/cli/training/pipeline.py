"""`instep pipeline`: all stages in one command, each under a heading, and then the comparison."""

from typing import TYPE_CHECKING

from instep.cli.training.recipes import launch, show_gaps
from instep.config import parser
from instep.console import messages
from instep.workflows.pipeline.config import PipelineConfig

if TYPE_CHECKING:
    from instep.distributed.world import World
    from instep.recipes.harness.run import Finished

_SHOWN_PROMPTS = 3


def main(argv: list[str]) -> int:
    config = parser.parse(PipelineConfig, argv, command="pipeline")

    def job(world: "World") -> None:
        from instep.cli.inference.compare import show
        from instep.console.progress import showing_progress
        from instep.workflows.pipeline.run import pipeline

        with showing_progress() as observer:

            def announce(stage: str) -> None:
                observer.close()
                if world.rank == 0:
                    print(f"\n== {stage} ==", flush=True)

            def on_finished(stage: "Finished") -> None:
                observer.close()
                if world.rank == 0:
                    show_gaps(stage.gaps)

            result = pipeline(config, world, observer, announce, on_finished)
        if world.rank == 0:
            if result.comparison:
                show(result.comparison, config.compare.get("show", _SHOWN_PROMPTS))
            messages.show(f"\nFinished. The model is in {result.model}.")

    return launch(job, config)
