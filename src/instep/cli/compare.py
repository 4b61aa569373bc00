"""`instep compare`."""

import json
import time
from typing import TYPE_CHECKING

from instep.config import parser
from instep.console.messages import console, say
from instep.jobs.command import run_on_ranks
from instep.text import counted, printable
from instep.workflows.compare.config import CompareConfig

if TYPE_CHECKING:
    from instep.distributed.world import World
    from instep.workflows.compare.results import Answer, Comparison
    from instep.workflows.intervals import Estimate

_SHOWN_BESIDE_FIGURES = 5
_PROMPT_CHARACTERS = 600
_QUIET_SECONDS = 30


class _Progress:
    """As the first rank sees it, whose share is about as large as any other's."""

    def __init__(self, ranks: int) -> None:
        self._ranks, self._tokens, self._said_at = ranks, 0, 0.0

    def begin(self, model: str, replies: int) -> None:
        self._tokens, self._said_at = 0, time.monotonic()
        say(f"{model} is writing {counted(replies, 'reply', 'replies')}.")

    def count(self, _: int) -> None:
        self._tokens += self._ranks
        if time.monotonic() - self._said_at > _QUIET_SECONDS:
            self._said_at = time.monotonic()
            say(f"  about {self._tokens:,} tokens so far")


def main(argv: list[str]) -> int:
    config = parser.parse(CompareConfig, argv, command="compare", positional=("models",))

    def job(world: "World") -> None:
        from instep.workflows.compare.run import compare

        progress = _Progress(world.size)
        if world.rank:
            compare(config, world)
            return
        comparison = compare(config, world, on_model=progress.begin, on_token=progress.count)
        if config.json:
            print(json.dumps(comparison.summary(), indent=2))
        else:
            few = _SHOWN_BESIDE_FIGURES if config.out or config.reward else None
            show(comparison, few if config.show is None else config.show)
        if config.out:
            say(f"The replies are in {config.out}.")

    return run_on_ranks(job, device=config.device, processes=config.processes, max_memory=config.max_memory)


def show(comparison: "Comparison", prompts: int | None = _SHOWN_BESIDE_FIGURES) -> None:
    """Print the first prompts with their replies, and then the figures."""
    from rich import box
    from rich.table import Column, Table

    out = console()
    for number, (prompt, by_model) in enumerate(zip(comparison.prompts[:prompts], comparison.answers, strict=False), 1):
        text = prompt.text if len(prompt.text) <= _PROMPT_CHARACTERS else prompt.text[:_PROMPT_CHARACTERS] + " [...]"
        columns = (Column(printable(model), ratio=1, overflow="fold") for model in comparison.models)
        table = Table(*columns, box=box.SQUARE, expand=True, show_lines=True)
        for samples in zip(*by_model, strict=True):
            table.add_row(*map(_cell, samples))
        out.print(f"{number}. {printable(text)}", style="bold")
        out.print(table)
        out.print()
    if prompts and (hidden := len(comparison.prompts[prompts:])):
        out.print(f"({counted(hidden, 'more prompt')}; see --show and --out.)\n")

    duels = comparison.duels()
    titles = ["tokens", "ended", *["reward (95%)"] * bool(duels)]
    columns = (Column(title, justify="right", no_wrap=True) for title in titles)
    table = Table(Column("model", overflow="fold"), *columns, box=None, pad_edge=False)
    for standing in comparison.standings():
        reward = [_interval(standing.reward, ".3f")] if standing.reward else []
        table.add_row(printable(standing.model), f"{standing.tokens:.1f}", f"{standing.ended:.0%}", *reward)
    out.print(table)
    if duels:
        out.print(f"\nOn {counted(len(comparison.scored()), 'prompt')}, with a tie counted as half a win:")
    for duel in duels:
        out.print(printable(f"{duel.model} against {duel.against}"), soft_wrap=True)
        wins, gain = _interval(duel.win_rate, ".0%"), _interval(duel.gain, "+.3f")
        out.print(f"  win rate {wins}, ties {duel.ties:.0%}, reward {gain}", soft_wrap=True)


def _cell(answer: "Answer") -> str:
    remarks = ["cut off"] * (not answer.ended)
    if answer.reward_parts:
        remarks.append("not scored" if answer.reward is None else f"reward {answer.reward:.3f}")
    return printable(answer.reply.strip() or "(empty)") + (f"\n({', '.join(remarks)})" if remarks else "")


def _interval(estimate: "Estimate", style: str) -> str:
    bounds = "" if estimate.low is None else f" ({estimate.low:{style}} to {estimate.high:{style}})"
    return f"{estimate.value:{style}}{bounds}"
