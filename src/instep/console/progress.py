"""A run's summary and progress: a bar on a terminal, and a plain line a step anywhere else."""

import datetime
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from rich.console import RenderableType
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from rich.text import Text

from instep.console.messages import console, fitted
from instep.console.wrapping import wrapped
from instep.text import printable

_RECENT_STEPS = 20
_SHOWN_SAMPLES, _SAMPLE_CHARACTERS = 2, 200
_SHOWN = ("loss", "accuracy", "reward", "kl")
_SHOWN_OF_ROLLOUTS = ("kl", "reply_length", "tool_calls", "flat_groups", "refilled_groups")
"""After the reward and its terms. Their loss stays near 0 however the run goes."""
_DECIMALS = {"reply_length": 0, "tool_calls": 1, "flat_groups": 2, "refilled_groups": 2}


class _Bar(Progress):
    """A progress bar over the step's figures, which take as many lines as they need."""

    figures = ""

    def get_renderables(self) -> Iterable[RenderableType]:
        yield from super().get_renderables()
        if self.figures:
            yield Text(wrapped(printable(self.figures), self.console.width))


class _ProgressDisplay:
    """An observer of the training loop that prints its summary, steps and evaluations."""

    def __init__(self, unit: str) -> None:
        self._console, self._unit = console(), unit
        self._bar: _Bar | None = None
        self._steps = 0
        self._recent: deque[tuple[int, float]] = deque(maxlen=_RECENT_STEPS)

    def started(self, summary: Mapping[str, str], step: int, steps: int) -> None:
        self.close()
        self._steps = steps
        if step:
            summary = {**summary, "resuming": f"after step {step:,}"}
        for name, value in summary.items():
            self._print(f"{name:15} {value}")
        if self._console.is_interactive:
            columns = (TextColumn("step"), MofNCompleteColumn(), BarColumn(), TextColumn("{task.description}"))
            # Drawn when a step ends, not by a thread, which would take time from the cores that train.
            self._bar = _Bar(*columns, console=self._console, auto_refresh=False)
            self._bar.add_task("", total=steps, completed=step)
            self._bar.start()

    def stepped(self, line: Mapping[str, Any]) -> None:
        step = line["step"]
        if at_start := _evaluation(line, "eval_start_"):
            self._print(f"before training  {at_start}")
        self._recent.append((line[self._unit], line["seconds"]))
        done, seconds = map(sum, zip(*self._recent, strict=True))
        left = datetime.timedelta(seconds=round(seconds / len(self._recent) * (self._steps - step)))
        pace = f"{done / max(seconds, 1e-6):,.0f} {self._unit}/s  {left} left"
        if self._bar is None:
            self._print(f"step {step}/{self._steps}  {_figures(line)}  {pace}")
        else:
            self._bar.figures = _figures(line)
            self._bar.update(self._bar.task_ids[0], completed=step, description=pace, refresh=True)
        if evaluation := _evaluation(line, "eval_"):
            self._print(f"after step {step}  {evaluation}")

    def sampled(self, step: int, samples: Sequence[Mapping[str, Any]]) -> None:
        """Show a few of an evaluation's answers to held-out prompts."""
        self._print(f"held-out answers {f'after step {step}' if step else 'before training'}")
        for sample in samples[:_SHOWN_SAMPLES]:
            reward = "not scored" if sample["reward"] is None else f"reward {sample['reward']:.4g}"
            self._print(f"  > {_excerpt(sample['prompt'])}")
            self._print(f"    {_excerpt(sample['reply'])}  ({reward}{'' if sample['ended'] else ', cut off'})")

    def close(self) -> None:
        if self._bar is not None:
            self._bar.stop()
            self._bar = None

    def _print(self, text: str) -> None:
        self._console.print(fitted(text, self._console.file), soft_wrap=True)


def _excerpt(text: str) -> str:
    line = " ".join(text.split())
    return line if len(line) <= _SAMPLE_CHARACTERS else f"{line[:_SAMPLE_CHARACTERS]} [...]"


def _figures(line: Mapping[str, Any]) -> str:
    names = ("reward", *_reward_terms(line), *_SHOWN_OF_ROLLOUTS) if "reward_std" in line else _SHOWN
    figures = [f"{name} {line[name]:.{_DECIMALS.get(name, 4)}f}" for name in names if line.get(name) is not None]
    if skipped := line.get("skipped_replies"):
        figures.append(f"skipped_replies {skipped}")
    return "  ".join(figures)


def _reward_terms(line: Mapping[str, Any]) -> list[str]:
    """The keys of the reward's terms, unless there is only one and it is the reward."""
    terms = [name for name in line if name.startswith("reward/") and name.count("/") == 1]
    return [] if [line[name] for name in terms] == [line.get("reward")] else terms


def _evaluation(line: Mapping[str, Any], prefix: str) -> str:
    names = [name for name in line if name.startswith(prefix) and not name.removeprefix(prefix).startswith("start_")]
    figures = "  ".join(f"{name.removeprefix(prefix)} {line[name]:.5g}" for name in names if line[name] is not None)
    return f"held-out {figures}" if figures else ""


@contextmanager
def showing_progress(unit: str = "tokens") -> Iterator[_ProgressDisplay]:
    """An observer that shows progress, with the speed in `unit` a second."""
    display = _ProgressDisplay(unit)
    try:
        yield display
    finally:
        display.close()
