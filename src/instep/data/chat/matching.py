"""Finding spellings in a text, and where two texts part."""

import re
from collections.abc import Iterable, Sequence

BREAK = "\ufdd0"
"""A non-character. Put inside a special token's spelling, it keeps the tokenizer from matching the token."""
MARKER = "\ufdd1"
"""Another. Put into a turn, it shows where the template writes that turn."""


def any_of(spellings: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest of the spellings, and nothing if there are none."""
    return re.compile("|".join(map(re.escape, sorted(spellings, key=lambda text: (-len(text), text)))) or "(?!)")


def shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    """How many items the two have in common at their start."""
    low, high = 0, min(len(first), len(second))
    while low < high:  # Comparing slices is far faster than a loop over items.
        middle = (low + high + 1) // 2
        if first[low:middle] == second[low:middle]:
            low = middle
        else:
            high = middle - 1
    return low
