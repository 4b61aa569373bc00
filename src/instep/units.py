"""Sizes in bytes, as people write and read them."""

import re

from instep.errors import InputError

_PREFIXES = "kmgt"


def parse_bytes(text: str) -> int:
    """Read "3GB" (powers of 1000) or "512MiB" (powers of 1024)."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *([kmgt])(i?)b?", text.strip().lower())
    if match is None or float(match[1]) == 0:
        raise InputError(f"{text!r} is not an amount of memory. Write it with a unit, as in 3GB or 512MiB.")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** (_PREFIXES.index(match[2]) + 1))


def format_bytes(count: float) -> str:
    """Three digits and a decimal unit, as in "1.25 GB"."""
    for unit in ("B", "kB", "MB", "GB"):
        if abs(count) < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} TB"
