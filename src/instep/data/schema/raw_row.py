"""A row as it was read, written as JSON so that it can be read again."""

import json
import math
from typing import Any

from instep.data.schema.records import SpelledNumber


def as_json(value: Any) -> str:
    """A value as JSON. Numbers keep their spelling, and what JSON has no type for, such as a date, becomes text."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(str(key))}: {as_json(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(as_json, value)) + "]"
    if isinstance(value, SpelledNumber):
        return value.spelling
    if isinstance(value, float) and not math.isfinite(value):
        return "null"
    if isinstance(value, bytes):
        value = value.decode(errors="surrogateescape")
    return json.dumps(value if isinstance(value, str | int | float | None) else str(value))
