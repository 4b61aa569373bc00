"""HTML in which every piece of text is escaped, unless it was built here."""

import html
import json
from collections.abc import Iterable, Sequence
from typing import Any

from instep.text import printable
from instep.workflows.report.runs import RunHistory

_MOST_CHARACTERS = 2000


class Html(str):
    """Markup that is ready for the page."""


def joined(parts: Iterable[Any]) -> Html:
    """The parts as one piece of markup. Any that is not `Html` is escaped."""
    return Html("".join(part if isinstance(part, Html) else html.escape(printable(str(part))) for part in parts))


def tag(name: str, /, *children: Any, **attributes: Any) -> Html:
    """An element. Among the attributes, `class_` stands for `class`, and other underscores for dashes."""
    written = "".join(f' {key.rstrip("_").replace("_", "-")}="{joined([value])}"' for key, value in attributes.items())
    return Html(f"<{name}{written}>" + ("" if name in ("input", "meta") else f"{joined(children)}</{name}>"))


def table(heads: Sequence[Any], rows: Iterable[Sequence[Any]], kind: str = "") -> Html:
    head = tag("thead", tag("tr", *(tag("th", cell) for cell in heads)))
    body = tag("tbody", *(tag("tr", *(tag("td", cell) for cell in row)) for row in rows))
    return tag("div", tag("table", head, body, class_=kind), class_="scrolls")


def number(value: Any) -> str:
    if isinstance(value, bool) or not isinstance(value, int | float):
        return "" if value is None else str(value)
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e15 else f"{value:.4g}"


def shown(value: Any, limit: int = _MOST_CHARACTERS) -> str:
    """A setting or a piece of a sample as text, cut at `limit` characters."""
    if isinstance(value, list):
        return " ".join(map(shown, value))
    if value is None or value == {}:
        return ""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    return text if len(text) <= limit else f"{text[:limit]} [{len(text):,} characters in all]"


def run_name(index: int, run: RunHistory) -> Html:
    return tag("span", run.name, class_=f"name run-{index}")
