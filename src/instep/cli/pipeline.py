"""`instep pipeline`."""

from typing import TYPE_CHECKING

from instep.cli.training import launch
from instep.config import parser
from instep.text import printable
from instep.workflows.pipeline.config import PipelineConfig

if TYPE_CHECKING:
    from instep.distributed.world import World

_SHOWN_PROMPTS = 3


def main(argv: list[str]) -> int:
    config = parser.parse(PipelineConfig, argv, command="pipeline")

    def job(world: "World") -> None:
        from instep.cli.compare import show
        from instep.console.progress import showing_progress
        from instep.workflows.pipeline.run import pipeline

        def say(text: str) -> None:
            if world.rank == 0:
                print(printable(text), flush=True)

        with showing_progress() as observer:

            def announce(stage: str) -> None:
                observer.close()
                say(f"\n== {stage} ==")

            result = pipeline(config, world, observer, announce)
        if result.comparison and world.rank == 0:
            show(result.comparison, config.compare.get("show", _SHOWN_PROMPTS))
        say(f"\nFinished. The model is in {result.model}.")

    return launch(job, config)
