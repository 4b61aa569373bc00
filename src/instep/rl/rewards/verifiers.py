"""The built-in verifiers, which check a reply against its row's answer. Each gives 1 or 0."""

import logging
import re
import unicodedata
from fractions import Fraction
from functools import lru_cache
from typing import Any

from instep.rl.rewards.final_answer import final_answer, is_prose, marked_answer

_MATH_MODE = re.compile(r"(?<!\\)\$.+\$|\\[(\[]", re.DOTALL)
_SCIENTIFIC = re.compile(r"-?[\d.]+[eE][-+]?\d+")


def final_number(text: str) -> Fraction | None:
    """A text's final answer, if that is a number."""
    return found if isinstance(found := final_answer(text), Fraction) else None


def same_number(reply: str, answer: str) -> float:
    """Whether the final numbers are equal: 18, 18.0, $18 and 36/2 are. Expressions must be spelled alike."""
    said = final_answer(reply)
    return float(said is not None and said == final_answer(answer, is_reference=True))


def same_text(reply: str, answer: str) -> float:
    """Whether the texts are equal, but for the white space around them and how their accents are encoded."""
    return float(unicodedata.normalize("NFC", reply.strip()) == unicodedata.normalize("NFC", answer.strip()))


def same_math(reply: str, answer: str) -> float | None:
    """Whether math-verify finds the final answers equivalent, or None if it can't read the row's.

    Its time-outs are alarms, which work only on a process's main thread, so this runs in a worker.
    """
    from math_verify import verify

    logging.getLogger("math_verify").setLevel(logging.ERROR)  # or it prints each reply that times out, unescaped
    expected = _parsed(answer)
    return float(verify(expected, _parsed(reply))) if expected else None


@lru_cache(maxsize=64)
def _parsed(text: str) -> list[Any]:
    """math-verify's reading of the final answer. A bare formula is boxed first, or 3\\sqrt{2} would be read as 3."""
    from math_verify import parse

    span, is_box = marked_answer(text) or (text.strip(), False)
    if not is_box and (is_prose(span) or _MATH_MODE.search(span) or "\n" in span):
        found = None if _MATH_MODE.search(span) else final_answer(span)
        if not (isinstance(found, str) and "\\" in found):
            return parse(span)
        span = found.replace("&", " ")
    if _SCIENTIFIC.fullmatch(span) and (number := final_number(span)) is not None:  # in LaTeX, 1e-05 is e minus 5
        span = f"\\frac{{{number.numerator}}}{{{number.denominator}}}"
    return parse(f"\\boxed{{{span.rstrip('.')}}}") if span else []
