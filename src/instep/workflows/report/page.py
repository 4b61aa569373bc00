"""The report's page: an overview, curves, events, settings and sample replies."""

import datetime
import json
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from statistics import fmean
from typing import Any

from instep.text import counted
from instep.training.run.record import RunRecord
from instep.workflows.report.charts import chart
from instep.workflows.report.markup import Html, joined, number, table, tag
from instep.workflows.report.runs import RunHistory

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
rect { fill: transparent; } rect:hover { fill: var(--faint); }
"""
_FIRST = ("loss", "eval_loss", "reward", "eval_reward", "accuracy", "eval_accuracy", "kl", "eval_kl")
_COSTS = ("tokens a second", "rows a second", "mfu", "seconds", "peak_memory")
_UNPLOTTED = ("epoch", "retries", "skipped", "tokens", "trained_tokens", "rows", "tokens_per_second")
_TITLES_AND_UNITS = {"peak_memory": ("peak memory of a process, GB", 1e9), "mfu": ("MFU, % of the peak", 0.01)}
_HARDWARE = ("device", "chip", "precision", "strategy")
_MOST_EVENTS, _MOST_PROMPTS, _MOST_REPLIES, _MOST_CHARACTERS = 100, 8, 2, 2000
_TITLE_ENDING = " - instep report"
SampleLog = Sequence[Mapping[str, Any]]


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
        _overview(runs),
        tag("h2", "Curves"),
        tag("p", "By step. A band spans the extremes of averaged steps, and a dashed line marks a resume."),
        _charts(runs, lambda metric: not _is_cost(metric) and metric not in _UNPLOTTED),
        tag("h2", "Throughput and memory"),
        _charts(runs, _is_cost),
        tag("h2", "Retries and resumes"),
        _events(runs),
        _settings(runs),
        *([tag("h2", "Sample replies")] if samples else []),
        *(_replies(name, each) for name, each in samples.items()),
    )
    return f"<!doctype html>\n{tag('html', head, body, lang='en')}\n"


def is_report(contents: bytes) -> bool:
    return f"{_TITLE_ENDING}</title>".encode() in contents


def _name(index: int, run: RunHistory) -> Html:
    return tag("span", run.name, class_=f"name run-{index}")


def _legend(runs: Sequence[RunHistory]) -> Html:
    switches = [
        tag("label", tag("input", type="checkbox", checked="", id=f"show-{index}"), run.name, class_=f"run-{index}")
        for index, run in enumerate(runs)
    ]
    return tag("nav", *switches, title="Show or hide a run's curves")


def _overview(runs: Sequence[RunHistory]) -> Html:
    shown = [metric for metric in _FIRST if any(metric in run.curves for run in runs)]
    rows = []
    for index, run in enumerate(runs):
        seconds = run.total("seconds")
        peak = max((value for _, value in run.curves.get("peak_memory", [])), default=None)
        step = run.lines[-1]["step"] if run.lines else 0
        steps = f"{step:,} of {number(run.record.steps)}" + (", finished" if run.finished else "")
        latest = [number(run.curves[metric][-1][1]) if metric in run.curves else "" for metric in shown]
        duration = datetime.timedelta(seconds=round(seconds))
        unit = "tokens" if "tokens" in run.curves else "rows"
        speed = f"{run.total(unit) / seconds:,.0f} {unit}/s" if seconds else ""
        times = dict(run.curves.get("seconds", []))
        if timed := [(mfu, times[step]) for step, mfu in run.curves.get("mfu", []) if times.get(step)]:
            speed += f", {fmean(*zip(*timed, strict=True)):.1%} MFU"
        memory = "" if peak is None else f"{peak / 1e9:.2f} GB"
        rows.append([_name(index, run), run.record.command, steps, *latest, duration, speed, memory])
    latest_heads = [f"last {metric}" for metric in shown]
    return table(["run", "command", "steps", *latest_heads, "time in steps", "speed", "peak memory"], rows)


def _is_cost(metric: str) -> bool:
    return metric in _COSTS or metric.startswith("seconds_")


def _charts(runs: Sequence[RunHistory], wanted: Callable[[str], bool]) -> Html:
    """A chart for each wanted metric, with its held-out twin beside it. Those that are always 0 are only named."""
    present = dict.fromkeys(metric for run in runs for metric in run.curves if wanted(metric))
    if not present:
        return tag("p", "No step has been logged yet.")
    ordered = [metric.removeprefix("eval_") for metric in (*_FIRST, *_COSTS, *present)]
    charts, zeros = [], []
    for metric in dict.fromkeys(name for stem in ordered for name in (stem, f"eval_{stem}") if name in present):
        title, unit = _TITLES_AND_UNITS.get(metric, (metric, 1))
        curves = {
            index: [(step, value / unit) for step, value in run.curves[metric]]
            for index, run in enumerate(runs)
            if metric in run.curves
        }
        if any(value for curve in curves.values() for _, value in curve):
            charts.append(chart(title, runs, curves))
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
        rows += [[_name(index, run), f"{step:,}", words] for step, words in events[:_MOST_EVENTS]]
        if len(events) > _MOST_EVENTS:
            rows.append([_name(index, run), "later", f"{len(events) - _MOST_EVENTS:,} more, in metrics.jsonl"])
    return table(["run", "step", "event"], rows, "events") if rows else tag("p", "None is recorded.")


def _settings(runs: Sequence[RunHistory]) -> Html:
    settings = [_flattened(run.record) for run in runs]
    names = dict.fromkeys(name for own in settings for name in own)
    rows = [[name, *(own.get(name, "") for own in settings)] for name in names]
    heads = ["setting", *(_name(index, run) for index, run in enumerate(runs))]
    if len(runs) == 1:
        return joined([tag("h2", "Settings"), table(heads, [row for row in rows if row[1]])])
    differing = [row for row in rows if len(set(row[1:])) > 1 and row[0] != "out"]
    same = [row[:2] for row in rows if len(set(row[1:])) == 1 and row[1]]
    differences = table(heads, differing) if differing else tag("p", "None.")
    folded = tag("details", tag("summary", "Settings that are the same"), table(["setting", "value"], same))
    return joined([tag("h2", "Settings that differ"), differences, folded])


def _flattened(record: RunRecord) -> dict[str, str]:
    """A run's settings as text, with digests, since two runs may have read different contents under one name."""
    found = {**record.settings, "precision used": record.precision, "model revision": record.findings.get("revision")}
    found |= {f"{name} digest": str(digest or "")[:12] for name, digest in record.contents.items()}
    found |= {f"{name} version": version for name, version in record.versions.items()}
    return {name: _shown(value) for name, value in found.items()}


def _shown(value: Any) -> str:
    if isinstance(value, list):
        return " ".join(map(_shown, value))
    if value is None or value == {}:
        return ""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    return text if len(text) <= _MOST_CHARACTERS else f"{text[:_MOST_CHARACTERS]} [{len(text):,} characters in all]"


def _replies(name: str, samples: SampleLog) -> Html:
    """A table of replies, with a row for each prompt and a column for each model or step.

    Held-out prompts are preferred: they come back at every evaluation, so they show the change best.
    """
    by_prompt: dict[str, dict[str, list[Mapping[str, Any]]]] = defaultdict(lambda: defaultdict(list))
    held_out = [sample for sample in samples if sample.get("held_out")]
    for sample in held_out or samples:
        column = f"step {sample['step']}" if "step" in sample else str(sample.get("model", "reply"))
        by_prompt[_shown(sample["prompt"])][column].append(sample)
    columns = list(dict.fromkeys(column for replies in by_prompt.values() for column in replies))
    if "step" in samples[0] and len(columns) > 3:
        columns = [columns[0], columns[len(columns) // 2], columns[-1]]
    rows: list[list[str]] = []
    for column in columns * _MOST_PROMPTS:  # training prompts differ from step to step, so each column gets its turn
        prompt = next((prompt for prompt, replies in by_prompt.items() if column in replies), None)
        if prompt is not None and len(rows) < _MOST_PROMPTS:
            replies = by_prompt.pop(prompt)
            rows.append([prompt, *(joined(map(_reply, replies[each][:_MOST_REPLIES])) for each in columns)])
    rest = [tag("p", f"{counted(len(by_prompt), 'further prompt')} not shown.")] if by_prompt else []
    return joined([tag("h3", name), table(["prompt", *columns], rows, "replies"), *rest])


def _reply(sample: Mapping[str, Any]) -> Html:
    notes = [f"reward {number(sample['reward'])}"] if sample.get("reward") is not None else []
    if sample.get("ended") is False:
        notes.append("cut off")
    return tag("div", _shown(sample["reply"]), tag("small", ", ".join(notes)))
