"""A cell's value as text or as a structure, however its file spells it."""

import ast
import datetime
import decimal
import json
import re
from typing import Any

from instep.data.schema.limits import TOO_DEEP, within_limits
from instep.data.schema.records import JSON, BadRowError, SpelledNumber, quoted

_ITEM_END = re.compile(r"""('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|\}|['"].*)(\s+(?=['"{]))?""", re.DOTALL)


def is_blank(value: Any) -> bool:
    """Whether a value says nothing: null, pandas' NaN, or an empty text, list or object, also as a table spells it."""
    if isinstance(value, str):
        return value in ("", "[]", "{}") or value.isspace()
    return value is None or value != value or (isinstance(value, list | dict) and not value)


def as_text(value: Any, what: str) -> str:
    """A cell as text. `what` names it in the error for a list or an object."""
    if isinstance(value, str):
        return value
    if value is None:
        return ""
    if isinstance(value, SpelledNumber):
        return value.spelling
    if isinstance(value, bool | int | float):
        return "" if value != value else json.dumps(value)  # NaN is pandas' empty cell.
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    if isinstance(value, decimal.Decimal | datetime.date | datetime.time):
        return str(value)
    type_name = type(value).__name__
    kind = {"dict": "an object", "list": "a list"}.get(type_name, type_name)
    advice = "Fix the row, pass --skip-bad-rows, or pick the text inside it, as in --columns completion=COLUMN.KEY.0."
    raise BadRowError(f"{what} is {kind}, where text belongs", advice)


def as_structure(value: Any, what: str) -> Any:
    """A list or an object, also from a cell that spells it as JSON or, as pandas does, as Python."""
    if not isinstance(value, str):
        return value
    if not value.strip():
        return None
    try:
        parsed = JSON.decode(value)
    except RecursionError:
        raise BadRowError(TOO_DEEP) from None
    except ValueError as error:
        try:
            parsed = JSON.decode(json.dumps(_python_literal(value.strip())))
        except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            raise BadRowError(f"{what} should hold JSON, but holds {quoted(value)} ({error})") from None
    parsed = within_limits(parsed)
    if isinstance(parsed, BadRowError):
        raise parsed
    return parsed


def _python_literal(text: str) -> Any:
    """The value of a cell written by pandas, which prints a list from Arrow as numpy does, with no commas."""
    with_commas = _ITEM_END.sub(lambda match: match[1] + ("," if match[2] else ""), text)
    return ast.literal_eval(_WithoutNumpy().visit(ast.parse(with_commas, mode="eval")))


class _WithoutNumpy(ast.NodeTransformer):
    """Undoes how pandas writes values inside a cell: a list as array([...], dtype=object), a missing one as nan."""

    def visit_Call(self, node: ast.Call) -> Any:
        is_array = isinstance(node.func, ast.Name) and node.func.id == "array" and len(node.args) == 1
        return self.visit(node.args[0]) if is_array else node

    def visit_Name(self, node: ast.Name) -> Any:
        return ast.Constant(None) if node.id == "nan" else node
