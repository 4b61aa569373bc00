"""The built-in verifiers, which check a reply against its row's answer. Each gives 1 or 0."""

import re
import unicodedata
from fractions import Fraction

_NUMBER = re.compile(
    r"""(?:(?<![\w)])(?P<sign>[-\u2212])[$€£]?)?
    (?P<digits>(?:[0-9]{1,3}(?:,[0-9]{3}){1,20}(?![0-9])|[0-9]{1,60})(?:\.[0-9]{1,60})?|(?<![\w.])\.[0-9]{1,60})
    (?:/(?P<below>[1-9][0-9]{0,20})|(?P<power>[eE][-+]?[0-9]{1,2}))?""",
    re.VERBOSE,
)
"""Digits are bounded, so that a reply of nothing else can't make a number too large to convert."""
_MARKED = re.compile(r"####|\\boxed\{|<answer>")
_LATEX_FRACTION = re.compile(r"\\[dt]?frac\{([0-9]+)\}\{([0-9]+)\}")


def final_number(text: str) -> Fraction | None:
    """The first number after the last `####`, `\\boxed{` or `<answer>`, or else the last number."""
    text = _LATEX_FRACTION.sub(r"\1/\2", text).replace("{,}", ",")
    *before, marked = _MARKED.split(text)
    numbers = list(_NUMBER.finditer(text))
    found = _NUMBER.search(marked) if before else None
    if found is None and numbers:
        found = numbers[-1]
    if found is None:
        return None
    value = Fraction(found["digits"].replace(",", "") + (found["power"] or "")) / int(found["below"] or 1)
    return -value if found["sign"] else value


def same_number(reply: str, answer: str) -> float:
    """Whether the final numbers are equal. 18, 18.0, $18 and 36/2 are the same."""
    said = final_number(reply)
    return float(said is not None and said == final_number(answer))


def same_text(reply: str, answer: str) -> float:
    """Whether the texts are equal, but for the white space around them and how their accents are encoded."""
    return float(unicodedata.normalize("NFC", reply.strip()) == unicodedata.normalize("NFC", answer.strip()))
