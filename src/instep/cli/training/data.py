"""`instep data`: show what a model would be trained on."""

import json
import math
import os
import sys
from dataclasses import asdict, dataclass
from importlib import import_module
from typing import TYPE_CHECKING

from instep.config import parser
from instep.console.messages import console, show
from instep.data.config import DataConfig
from instep.text import counted, printable

if TYPE_CHECKING:
    from rich.text import Text

    from instep.workflows.inspect_data import DataReport, TextSpan

_BAR_WIDTH = 40
_SHOWN_AT_EACH_END = 400
_TRAINED = "bold green"


@dataclass(frozen=True, kw_only=True)
class DataCommand(DataConfig):
    """Show what a model would be trained on. Loads no weights."""

    show: int = 3
    """How many rows to show as the model sees them."""
    json: bool = False
    """Print one JSON object, for scripts."""


def main(argv: list[str]) -> int:
    # The training commands take --data, so a line copied from one of them works here too.
    flagged = any(word.partition("=")[0] == "--data" for word in argv)
    config = parser.parse(DataCommand, argv, command="data", positional=() if flagged else ("data",))
    if sys.argv[1:] == ["data", *argv]:
        _do_without_torch()
    from instep.workflows.inspect_data import inspect_data

    report = inspect_data(config, config.show)
    if config.json:
        print(json.dumps(asdict(report)))
    else:
        _show(report)
    return 0


def _do_without_torch() -> None:
    """Import transformers with torch hidden, since importing torch would double the start-up time and memory."""
    if "torch" in sys.modules:
        return
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        import_module("transformers")  # It looks once, and remembers.
    finally:
        del sys.modules["torch"]


def _show(report: "DataReport") -> None:
    screen = console()

    def line(text: "str | Text" = "") -> None:
        if isinstance(text, str):
            show(text)
        else:
            screen.print(text, soft_wrap=not screen.is_interactive)

    for label, value in _facts(report):
        line(f"{label:12}{value}")

    if report.histogram:
        line("\nTokens in a row, before any cut")
        tallest = max(entry.rows for entry in report.histogram)
        for entry in report.histogram:
            bar = "#" * math.ceil(_BAR_WIDTH * entry.rows / tallest)
            line(f"  up to {entry.up_to:>7,} {entry.rows:>9,} {bar}".rstrip())
    if report.notices:
        line("\nNotes")
        for notice in report.notices:
            line(f"  {notice}")
    if not report.used:
        line("\nNo row can be trained on.")

    coloured = screen.color_system is not None and not screen.no_color
    for sample in report.samples:
        for number, spans in enumerate(sample.sequences, 1):
            part = f", sequence {number}" if len(sample.sequences) > 1 else ""
            if report.kind == "pairs":
                part = ", chosen" if number == 1 else ", rejected"
            line(f"\n{sample.origin}{part} (trained tokens are {'green' if coloured else 'in [[ ]]'})")
            line(_marked(spans, coloured))


def _facts(report: "DataReport") -> list[tuple[str, str]]:
    shapes = [f"{shape}: {counted(count, 'row')}" for shape, count in report.shapes.items()]
    share = f" ({report.trained_tokens / report.tokens:.0%})" if report.tokens else ""
    facts = [
        ("Format", ", ".join(report.formats)),
        *(("" if index else "Shape", shape) for index, shape in enumerate(shapes)),
        ("Template", f"{report.template}; a turn ends with {report.end_token or 'no token'}"),
        ("Rows", f"{report.rows:,} read, {report.used:,} used, {report.rows - report.used:,} skipped"),
        ("Cut", f"{counted(report.cut, 'row')}, at {report.max_length:,} tokens"),
        *([("Split", f"{counted(report.split, 'row')}, into {report.pieces:,} pieces")] if report.split else []),
        ("Duplicates", counted(report.duplicates, "row")),
        ("Tokens", f"{report.tokens:,}, of which {report.trained_tokens:,} are trained{share}"),
    ]
    if held_out := report.evaluation:
        overlap = f"{held_out.same_prompt:,} with a training row's prompt, {held_out.identical:,} identical to one"
        facts.append(("Evaluation", f"{held_out.rows:,} read, {held_out.used:,} used, {overlap}"))
    return facts


def _marked(spans: "list[TextSpan]", coloured: bool) -> "Text":
    """A sequence with its loss mask shown: trained spans are green, or in brackets. Long spans lose their middle."""
    from rich.text import Text

    marked = Text()
    for span in spans:
        text = span.text
        if (hidden := len(text) - 2 * _SHOWN_AT_EACH_END) > 100:
            text = f"{text[:_SHOWN_AT_EACH_END]} [... {hidden:,} characters ...] {text[-_SHOWN_AT_EACH_END:]}"
        text = printable(text)
        marked.append(f"[[{text}]]" if span.weight and not coloured else text, _TRAINED if span.weight else "")
        if span.weight not in (0, 1):
            marked.append(f"(weight {span.weight:g})", "dim")
    return marked
