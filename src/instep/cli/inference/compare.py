"""`instep compare`: models' replies side by side, and the table of their figures."""

import json
import time
from contextlib import suppress
from typing import TYPE_CHECKING

from instep.config import parser
from instep.console.messages import console, say
from instep.console.streams import OutputLostError, printing_results
from instep.jobs.command import run_on_ranks
from instep.text import counted, printable
from instep.workflows.compare.config import CompareConfig
from instep.workflows.rescue import rescue

if TYPE_CHECKING:
    from instep.distributed.world import World
    from instep.workflows.compare.results import Answer, Comparison

_SHOWN_BESIDE_FIGURES = 5
_PROMPT_CHARACTERS = 600
_QUIET_SECONDS = 30


class _Progress:
    """Progress lines on rank 0. It counts its own tokens, and takes every other rank to sample as many."""

    def __init__(self, ranks: int) -> None:
        self._ranks = ranks
        self._tokens = 0
        self._said_at = 0.0

    def begin(self, model: str, replies: int) -> None:
        self._tokens = 0
        self._said_at = time.monotonic()
        say(f"{model} is writing {counted(replies, 'reply', 'replies')}.")

    def count(self, _: int) -> None:
        self._tokens += self._ranks
        if time.monotonic() - self._said_at > _QUIET_SECONDS:
            self._said_at = time.monotonic()
            say(f"  about {self._tokens:,} tokens so far")


def main(argv: list[str]) -> int:
    config = parser.parse(CompareConfig, argv, command="compare", positional=("models",))

    def job(world: "World") -> None:
        from instep.workflows.compare.run import RepliesNotWrittenError, compare

        if world.rank != 0:
            compare(config, world)
            return
        progress = _Progress(world.size)
        try:
            comparison = compare(config, world, on_model=progress.begin, on_token=progress.count)
        except RepliesNotWrittenError as error:
            with suppress(OutputLostError):
                _print(error.comparison, config)
            raise
        written = config.out and f"The replies are in {config.out}."
        with printing_results(lambda: written or rescue("".join(comparison.lines()), "replies", ".jsonl")):
            _print(comparison, config)
        if written:
            say(written)

    return run_on_ranks(job, device=config.device, processes=config.processes, max_memory=config.max_memory)


def _print(comparison: "Comparison", config: CompareConfig) -> None:
    if config.json:
        print(json.dumps(comparison.summary(), indent=2))
    else:
        few = _SHOWN_BESIDE_FIGURES if config.out or config.reward else None
        show(comparison, few if config.show is None else config.show)


def show(comparison: "Comparison", prompts: int | None) -> None:
    """Print that many prompts with their replies, or all for None, and then the figures."""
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

    head_to_heads = comparison.head_to_heads()
    titles = ["tokens", "ended", "reward (95%)"] if head_to_heads else ["tokens", "ended"]
    columns = (Column(title, justify="right", no_wrap=True) for title in titles)
    table = Table(Column("model", overflow="fold"), *columns, box=None, pad_edge=False)
    for stats in comparison.model_stats():
        reward = [format(stats.reward, ".3f")] if stats.reward else []
        table.add_row(printable(stats.model), f"{stats.tokens:.1f}", f"{stats.ended:.0%}", *reward)
    out.print(table)
    if head_to_heads:
        out.print(f"\nOn {counted(len(comparison.scored()), 'prompt')}, with a tie counted as half a win:")
    for pair in head_to_heads:
        out.print(printable(f"{pair.model} against {pair.against}"), soft_wrap=not out.is_interactive)
        wins, gain = format(pair.win_rate, ".0%"), format(pair.gain, "+.3f")
        out.print(f"  win rate {wins}, ties {pair.ties:.0%}, reward {gain}", soft_wrap=not out.is_interactive)


def _cell(answer: "Answer") -> str:
    remarks = [] if answer.ended else ["cut off"]
    if answer.reward_parts:
        remarks.append("not scored" if answer.reward is None else f"reward {answer.reward:.3f}")
    return printable(answer.reply.strip() or "(empty)") + (f"\n({', '.join(remarks)})" if remarks else "")
