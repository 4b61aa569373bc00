"""Curves as inline SVG, with no script."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from statistics import fmean, median

from instep.workflows.report.markup import Html, number, tag
from instep.workflows.report.runs import Curve, RunHistory

_WIDTH, _HEIGHT = 400, 220
_LEFT, _RIGHT, _TOP, _BOTTOM = 58, 384, 10, 196
_MOST_POINTS = 120
_MOST_DOTS = 30
_READINGS = 40
_MOST_DECADES = 6
Scale = Callable[[float], float]


def chart(title: str, runs: Sequence[RunHistory], curves: Mapping[int, Curve], best: Mapping[int, int]) -> Html:
    """A figure of one metric by step. `curves` is keyed by a run's index in `runs`, which also picks its colour.

    `best` has the steps to ring. Where a log axis is of use, both are drawn, and a switch shows one of them.
    """
    points = [point for curve in curves.values() for point in curve]
    last = max(1, *(step for step, _ in points))
    values = [value for _, value in points]
    low, high = min(values), max(values)

    def x(step: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * step / last, 1)

    def on_axis(kind: str, levels: Sequence[float], scale: Scale) -> Html:
        def y(value: float) -> float:
            share = (scale(value) - scale(levels[0])) / (scale(levels[-1]) - scale(levels[0]))
            return round(_BOTTOM - (_BOTTOM - _TOP) * share, 1)

        grid = [tag("line", x1=_LEFT, x2=_RIGHT, y1=y(level), y2=y(level), class_="grid") for level in levels]
        grid += [tag("text", _label(level), x=_LEFT - 6, y=y(level) + 4, text_anchor="end") for level in levels]
        drawn = [_drawn(index, runs[index], curve, x, y, best.get(index)) for index, curve in curves.items()]
        return tag("g", *grid, *drawn, class_=kind)

    parts, caption = [on_axis("linear", ticks(low, high), float)], [title]
    if low > 1e-100 and 2 * low <= high < 1e100:
        parts.append(on_axis("log", log_ticks(low, high), math.log))
        is_squashed = high > 10 * low and median(values) - low < (high - low) / 10
        switch = tag("input", type="checkbox", **({"checked": ""} if is_squashed else {}))
        caption.append(tag("label", switch, "log axis"))
    for step in ticks(0, last):
        if step <= last and step == int(step):
            parts.append(tag("text", _label(step), x=x(step), y=_BOTTOM + 17, text_anchor="middle"))
    parts += _readings(runs, curves, last, x)
    picture = tag("svg", *parts, viewBox=f"0 0 {_WIDTH} {_HEIGHT}", role="img", aria_label=f"{title} by step")
    return tag("figure", tag("figcaption", *caption), picture)


def ticks(low: float, high: float) -> list[float]:
    """Round numbers from `low` or below to `high` or above."""
    if high - low <= max(1e-6 * abs(high), 1e-30):
        margin = abs(high) / 10 if abs(high) > 1e-29 else 1.0
        low, high = (low - margin if low else 0.0), high + margin
    power = 10.0 ** math.floor(math.log10((high - low) / 5))
    gap = next(power * factor for factor in (1, 2, 5, 10) if power * factor * 5 >= (high - low) * (1 - 1e-9))
    return [count * gap for count in range(math.floor(low / gap + 1e-9), math.ceil(high / gap - 1e-9) + 1)]


def log_ticks(low: float, high: float) -> list[float]:
    """The same for a log axis: powers of ten, with 2 and 5 times them between if they are few."""
    first, last = math.floor(math.log10(low)), math.ceil(math.log10(high))
    if high > 100 * low:
        stride = math.ceil((last - first) / _MOST_DECADES)
        return [10.0**power for power in range(first, last + stride, stride)]
    levels = [factor * 10.0**power for power in range(first - 1, last + 1) for factor in (1, 2, 5)]
    start, end = max(level for level in levels if level <= low), min(level for level in levels if level >= high)
    return [level for level in levels if start <= level <= end]


def _label(value: float) -> str:
    for size, letter in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if 10 * size <= abs(value) < 1e13:
            return f"{value / size:.6g}{letter}"
    one_digit = f"{value:.0e}"
    if 0 < abs(value) < 1e-3 and math.isclose(float(one_digit), value):
        return one_digit.replace("e-0", "e-")
    return f"{value:.7g}"


def _drawn(index: int, run: RunHistory, curve: Curve, x: Scale, y: Scale, best: int | None) -> Html:
    """A curve. A long one is the means of short stretches, over a band of their extremes that keeps spikes."""
    size = math.ceil(len(curve) / _MOST_POINTS)
    stretches = [list(zip(*curve[start : start + size], strict=True)) for start in range(0, len(curve), size)]

    def path(summary: Callable[[Sequence[float]], float]) -> list[str]:
        return [f"{x(fmean(steps))},{y(summary(values))}" for steps, values in stretches]

    parts = [tag("polyline", points=" ".join(path(fmean)))]
    if size > 1:
        parts.append(tag("polygon", points=" ".join(path(max) + path(min)[::-1])))
    if len(curve) <= _MOST_DOTS:
        parts += [tag("circle", cx=x(step), cy=y(value), r=2.2) for step, value in curve]
    parts += [tag("circle", cx=x(step), cy=y(value), r=6, class_="best") for step, value in curve if step == best]
    for step in {start["after_step"] for start in run.starts[1:]}:
        if 0 < step <= curve[-1][0]:
            parts.append(tag("line", x1=x(step), x2=x(step), y1=_TOP, y2=_BOTTOM, class_="resume"))
    return tag("g", *parts, class_=f"run-{index}")


def _readings(runs: Sequence[RunHistory], curves: Mapping[int, Curve], last: int, x: Scale) -> list[Html]:
    """Columns that show their values under the pointer."""
    span = math.ceil(last / _READINGS)
    columns: dict[int, dict[int, str]] = defaultdict(dict)
    for index, curve in curves.items():
        for step, value in curve:  # a column keeps its last step
            columns[math.ceil(step / span)][index] = f"{runs[index].name}, step {step:,}: {number(value)}"
    width = round(x(span) - x(0), 1)
    rects = []
    for column, texts in columns.items():
        left = round(x(min(last, column * span)) - width / 2, 1)
        tooltip = tag("title", "\n".join(texts.values()))
        rects.append(tag("rect", tooltip, x=left, y=_TOP, width=width, height=_BOTTOM - _TOP))
    return rects
