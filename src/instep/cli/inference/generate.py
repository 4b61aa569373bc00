"""`instep generate`: a model's replies to a file of prompts, and their figures."""

import json
from dataclasses import asdict
from typing import TYPE_CHECKING

from instep.config import parser
from instep.console.messages import show
from instep.console.sampling import SamplingProgress
from instep.console.streams import printing_results
from instep.jobs.command import run_on_ranks
from instep.text import counted, printable
from instep.workflows.generate.config import GenerateConfig

if TYPE_CHECKING:
    from instep.distributed.world import World
    from instep.workflows.generate.results import Generated


def main(argv: list[str]) -> int:
    config = parser.parse(GenerateConfig, argv, command="generate", positional=("model",))

    def job(world: "World") -> None:
        from instep.workflows.generate.run import generate

        if world.rank != 0:
            generate(config, world)
            return
        progress = SamplingProgress(world.size)
        generated = generate(config, world, on_progress=progress.advance, on_token=progress.count)
        with printing_results(lambda: f"The replies are in {config.out}."):
            if config.json:
                print(json.dumps(asdict(generated), indent=2))
            else:
                show(_described(generated))

    return run_on_ranks(job, device=config.device, processes=config.processes, max_memory=config.max_memory)


def _described(generated: "Generated") -> str:
    replies = counted(generated.replies, "reply", "replies")
    figures = {
        "replies": f"{replies} to {counted(generated.prompts, 'prompt')}, in {printable(generated.out)}",
        "tokens": f"{generated.tokens:.1f} a reply",
        "ended": f"{generated.ended:.0%}",
        "to train on": f"{generated.labelled_good:,}, which have the label true",
    }
    if generated.reward:
        over = counted(generated.scored_prompts, "distinct prompt")
        figures["reward (95%)"] = f"{generated.reward:.3f}, over {over}"
    figures |= {f"pass@{k}": f"{share:.1%}" for k, share in generated.pass_at.items()}
    return "\n".join(f"{name:13} {text}" for name, text in figures.items())
