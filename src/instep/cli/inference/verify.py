"""`instep verify`: whether a server answers as a run's model does."""

import os
from typing import TYPE_CHECKING

from instep.config import parser
from instep.console.messages import show
from instep.endpoint import KEY_VARIABLE
from instep.errors import EXIT_FAULT
from instep.jobs.command import run_on_ranks
from instep.workflows.verify.config import VerifyConfig

if TYPE_CHECKING:
    from instep.distributed.world import World
    from instep.workflows.verify.run import Verdict


def main(argv: list[str]) -> int:
    config = parser.parse(VerifyConfig, argv, command="verify", positional=("model",))

    def job(world: "World") -> int:
        from instep.workflows.verify.run import verify

        verdict = verify(config, world, os.environ.get(KEY_VARIABLE, "").strip())
        if world.rank != 0:
            return 0
        show(_report(verdict))
        return EXIT_FAULT if verdict.faults else 0

    return run_on_ranks(job, device=config.device, processes=config.processes, max_memory=config.max_memory)


def _report(verdict: "Verdict") -> str:
    """The checks, and then each kind of fault with the first prompt that showed it."""
    from instep.workflows.verify.diagnosis import ADVICE

    lines = [*(f"{name:18} {found}" for name, found in verdict.checks.items()), ""]
    for name in dict.fromkeys(fault.name for fault in verdict.faults):
        first = next(fault for fault in verdict.faults if fault.name == name)
        lines += [f"FAULT {name}: {first.evidence}{first.origin and f' ({first.origin})'}.", f"  {ADVICE[name]}"]
    if not verdict.faults:
        unchecked = any(found.startswith("not checked") for found in verdict.checks.values())
        lines.append(f"The server answers as the model does{', as far as could be checked' if unchecked else ''}.")
    return "\n".join(lines)
