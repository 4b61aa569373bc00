"""The table at the report's top: a row for each run."""

import datetime
from collections.abc import Sequence
from statistics import fmean

from instep.workflows.report.best import best_runs, best_step
from instep.workflows.report.markup import Html, joined, number, run_name, table, tag
from instep.workflows.report.runs import RunHistory
from instep.workflows.report.settings import differing_settings

HEADLINE_METRICS = ("loss", "eval_loss", "reward", "eval_reward", "accuracy", "eval_accuracy", "kl", "eval_kl")
_MOST_DIFFERENCES = 5


def overview(runs: Sequence[RunHistory]) -> Html:
    """A column that is empty for every run is left out."""
    winners = best_runs(runs)
    rows = [
        {
            "run": joined([run_name(index, run), tag("mark", "best") if index in winners else ""]),
            "command": run.record.command,
            "differs in": _differences(run, runs),
            "steps": _steps(run),
            "best evaluation": _best(run),
            **{
                f"last {name}": number(run.curves[name][-1][1]) if name in run.curves else ""
                for name in HEADLINE_METRICS
            },
            "time in steps": str(datetime.timedelta(seconds=round(run.total("seconds")))),
            "speed": _speed(run),
            "peak memory": _peak_memory(run),
        }
        for index, run in enumerate(runs)
    ]
    heads = [head for head in rows[0] if any(row[head] for row in rows)]
    return table(heads, [[row[head] for head in heads] for row in rows], "overview")


def _differences(run: RunHistory, runs: Sequence[RunHistory]) -> str:
    lines = [f"{name} {value or 'not set'}" for name, value in differing_settings(run, runs).items()]
    if len(lines) > _MOST_DIFFERENCES:
        lines[_MOST_DIFFERENCES - 1 :] = [f"and {len(lines) - _MOST_DIFFERENCES + 1} more, below"]
    return "\n".join(lines)


def _steps(run: RunHistory) -> str:
    step = run.lines[-1]["step"] if run.lines else 0
    return f"{step:,} of {number(run.record.steps)}" + (", finished" if run.finished else "")


def _best(run: RunHistory) -> str:
    best = best_step(run)
    return f"{best.metric} {number(best.value)} at step {best.step:,}" if best else ""


def _speed(run: RunHistory) -> str:
    seconds, unit = run.total("seconds"), "tokens" if "tokens" in run.curves else "rows"
    speed = f"{run.total(unit) / seconds:,.0f} {unit}/s" if seconds else ""
    times = dict(run.curves.get("seconds", []))
    if timed := [(mfu, times[step]) for step, mfu in run.curves.get("mfu", []) if times.get(step)]:
        speed += f", {fmean(*zip(*timed, strict=True)):.1%} MFU"
    return speed


def _peak_memory(run: RunHistory) -> str:
    peak = max((value for _, value in run.curves.get("peak_memory", [])), default=None)
    return "" if peak is None else f"{peak / 1e9:.2f} GB"
