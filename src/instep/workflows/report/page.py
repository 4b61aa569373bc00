"""The report's page: an overview, curves, sample replies, events and settings."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from instep.text import counted
from instep.workflows.report.best import best_step
from instep.workflows.report.charts import chart
from instep.workflows.report.markup import Html, joined, run_name, table, tag
from instep.workflows.report.overview import HEADLINE_METRICS, overview
from instep.workflows.report.runs import RunHistory
from instep.workflows.report.samples import SampleLog, replies_table
from instep.workflows.report.settings import settings_tables

_COLOURS = ("#2f7ed8", "#e8710a", "#1a9e6e", "#d6409f", "#8e6fd8", "#b08900", "#d93d42", "#12a0b8")
_STYLE = """
:root { color-scheme: light dark; --faint: #8883; --soft: #888; }
body { font: 14px/1.45 system-ui, sans-serif; max-width: 1320px; margin: 0 auto; padding: 16px 24px 48px; }
h1 { font-size: 22px; overflow-wrap: anywhere; } h2 { font-size: 17px; margin: 32px 0 8px; } h3 { font-size: 14px; }
p { color: var(--soft); margin: 6px 0; } summary { cursor: pointer; margin: 8px 0; }
.scrolls { overflow-x: auto; } table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { text-align: left; vertical-align: top; padding: 4px 18px 4px 0; border-bottom: 1px solid var(--faint); }
td { white-space: pre-wrap; overflow-wrap: break-word; max-width: 60ch; } td div + div { margin-top: 8px; }
.replies { width: 100%; table-layout: fixed; min-width: 640px; } small { color: var(--soft); display: block; }
.name, label { color: var(--colour); font-weight: 600; } label { white-space: nowrap; }
nav { position: sticky; top: 0; display: flex; flex-wrap: wrap; gap: 4px 20px; padding: 8px 0; background: Canvas; }
input { accent-color: var(--colour); margin: 0 6px 0 0; }
.charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(340px, 100%), 1fr)); gap: 12px 20px; }
figure { margin: 0; } figcaption { font-weight: 600; } text { font-size: 11px; fill: var(--soft); }
.grid { stroke: var(--faint); } .resume { stroke: var(--colour); stroke-dasharray: 3 4; }
polyline { fill: none; stroke: var(--colour); stroke-width: 1.6; stroke-linejoin: round; }
polygon { fill: var(--colour); opacity: .15; } circle { fill: var(--colour); }
circle.best { fill: none; stroke: var(--colour); stroke-width: 1.6; }
figcaption { display: flex; justify-content: space-between; gap: 12px; overflow-wrap: anywhere; }
figcaption label { color: var(--soft); font-size: 12px; font-weight: 400; padding-right: 4%; cursor: pointer; }
figure:has(:checked) .linear, figure:not(:has(:checked)) .log { display: none; }
mark { background: #1a9e6e; color: white; border-radius: 4px; padding: 1px 6px; margin-left: 8px; font-size: 12px; }
.overview td { white-space: pre; max-width: none; } .overview tr:has(mark) { background: #1a9e6e18; }
dl, td summary { margin: 0; } dt, td summary { color: var(--soft); font-size: 12px; }
dd { margin: 0 0 6px; padding-left: 8px; border-left: 2px solid var(--faint); } dd.own { border-color: #2f7ed8; }
dd i, dd code { display: block; } dd code { font-size: 12px; }
rect { fill: transparent; } rect:hover { fill: var(--faint); }
"""
_COSTS = ("tokens a second", "rows a second", "mfu", "seconds", "peak_memory")
_UNPLOTTED = ("epoch", "retries", "skipped", "tokens", "trained_tokens", "rows", "tokens_per_second")
_TITLES_AND_UNITS = {"peak_memory": ("peak memory of a process, GB", 1e9), "mfu": ("MFU, % of the peak", 0.01)}
_HARDWARE = ("device", "chip", "precision", "strategy")
_MOST_EVENTS = 100
_KEY = "By step. A ring marks a best evaluation, a dashed line a resume, and a band the extremes of averaged steps."
_TITLE_ENDING = " - instep report"


def page(runs: Sequence[RunHistory], replies: Mapping[str, SampleLog]) -> str:
    """The whole page as HTML. `replies` are further samples, by the name of their file."""
    title = ", ".join(run.name for run in runs) if len(runs) <= 4 else counted(len(runs), "run")
    rules = "".join(
        f".run-{index} {{ --colour: {_COLOURS[index % len(_COLOURS)]}; }}"
        f"body:has(#show-{index}:not(:checked)) g.run-{index} {{ display: none; }}\n"
        for index in range(len(runs))
    )
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content="default-src 'none'; style-src 'unsafe-inline'"),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", title + _TITLE_ENDING),
        tag("style", Html(_STYLE + rules)),
    )
    samples = {run.name: run.samples for run in runs if run.samples} | dict(replies)
    body = tag(
        "body",
        tag("h1", title),
        *([_legend(runs)] if len(runs) > 1 else []),
        overview(runs),
        tag("h2", "Curves"),
        tag("p", _KEY),
        _charts(runs, lambda metric: not _is_cost(metric) and metric not in _UNPLOTTED),
        *([tag("h2", "Sample replies")] if samples else []),
        *(replies_table(name, each) for name, each in samples.items()),
        tag("h2", "Throughput and memory"),
        _charts(runs, _is_cost),
        tag("h2", "Retries and resumes"),
        _events(runs),
        settings_tables(runs),
    )
    return f"<!doctype html>\n{tag('html', head, body, lang='en')}\n"


def is_report(contents: bytes) -> bool:
    return f"{_TITLE_ENDING}</title>".encode() in contents


def _legend(runs: Sequence[RunHistory]) -> Html:
    switches = [
        tag("label", tag("input", type="checkbox", checked="", id=f"show-{index}"), run.name, class_=f"run-{index}")
        for index, run in enumerate(runs)
    ]
    return tag("nav", *switches, title="Show or hide a run's curves")


def _is_cost(metric: str) -> bool:
    return metric in _COSTS or metric.startswith("seconds_")


def _charts(runs: Sequence[RunHistory], wanted: Callable[[str], bool]) -> Html:
    """A chart for each wanted metric, with its held-out twin beside it. Those that are always 0 are only named."""
    present = dict.fromkeys(metric for run in runs for metric in run.curves if wanted(metric))
    if not present:
        return tag("p", "No step has been logged yet.")
    ordered = [metric.removeprefix("eval_") for metric in (*HEADLINE_METRICS, *_COSTS, *present)]
    bests = {index: best for index, run in enumerate(runs) if (best := best_step(run))}
    charts, zeros = [], []
    for metric in dict.fromkeys(name for stem in ordered for name in (stem, f"eval_{stem}") if name in present):
        title, unit = _TITLES_AND_UNITS.get(metric, (metric, 1))
        curves = {
            index: [(step, value / unit) for step, value in run.curves[metric]]
            for index, run in enumerate(runs)
            if metric in run.curves
        }
        if any(value for curve in curves.values() for _, value in curve):
            ringed = {index: best.step or 0 for index, best in bests.items() if best.metric == metric}
            charts.append(chart(title, runs, curves, ringed))
        else:
            zeros.append(metric)
    return joined([tag("div", *charts, class_="charts"), tag("p", f"Always 0: {', '.join(zeros)}.") if zeros else ""])


def _events(runs: Sequence[RunHistory]) -> Html:
    rows: list[list[Any]] = []
    for index, run in enumerate(runs):
        events = []
        if run.record.origin.run:
            events.append((run.record.origin.step, f"Branched from {run.record.origin.run}"))
        for count, start in enumerate(run.starts):
            hardware = [counted(start["processes"], "process", "processes"), *map(start.get, _HARDWARE)]
            words = f"{'Resumed' if count else 'Started'} at {start['time']}: {', '.join(filter(None, hardware))}"
            events.append((start["after_step"], words))
        for line in run.lines:
            if line.get("retries"):
                events.append((line["step"], f"Work was redone {counted(line['retries'], 'time')}"))
            if line.get("skipped"):
                events.append((line["step"], "An update was skipped, because its loss or gradient was not finite"))
        events.sort(key=lambda event: event[0])
        rows += [[run_name(index, run), f"{step:,}", words] for step, words in events[:_MOST_EVENTS]]
        if len(events) > _MOST_EVENTS:
            rows.append([run_name(index, run), "later", f"{len(events) - _MOST_EVENTS:,} more, in metrics.jsonl"])
    return table(["run", "step", "event"], rows, "events") if rows else tag("p", "None is recorded.")
