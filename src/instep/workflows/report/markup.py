"""HTML in which every piece of text is escaped, unless it was built here."""

import html
from collections.abc import Iterable, Sequence
from typing import Any

from instep.text import printable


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
