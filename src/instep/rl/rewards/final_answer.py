"""Finding the final answer in a text, and reading it as a whole: as a number, or else as an expression's spelling."""

import re
import unicodedata
from collections.abc import Iterator
from fractions import Fraction

_MARK = re.compile(r"\\(?:boxed|fbox)\s*\{|<answer>|#{4,}\s*(?P<line>[^#\n]*)")
_ANSWER_LINE = re.compile(r"\W*(?:\\|\d(?!\d*[.)]\s+\w))(?!(?:.*?\s[A-Za-z]{2}){3})")
"""What tells `#### 18 eggs` from a Markdown heading, such as `#### Step 2` or `#### 2. Add them`."""
_FUNCTIONS = "sqrt|sin|cos|tan|log|ln|exp|pi"
_WORD = re.compile(rf"(?<![\\A-Za-z])(?!(?:{_FUNCTIONS})\b)(?:[A-Za-z]{{3}}|(?i:i[st]|so|of|to|[wh]e)\b)")
_TEXT_COMMAND = re.compile(r"\\(?:text(?:bf|it|rm)?|math(?:bf|rm)|mbox)\s*\{([^{}]*)\}")
_UNITS = "[kcm]m|[km]g|m[lL]|[KMGT][Bb]|ft|in|yd|mi|lbs?|oz|mph|hrs?|mins?|sec|[ap]m|st|nd|rd|th"
_SCALES = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12}

_REWRITES = [
    (re.compile(pattern, re.MULTILINE), replacement)
    for pattern, replacement in {
        r"<<[^<>]*>>": "",  # GSM8K's notes for a calculator
        r"\\!|\\left\b|\\right\b|\\displaystyle|\^\{?\\circ\}?|\\?[$%]|[€£¥₹°]": "",
        r"\{,\}|(?<=\d)(?:\\,|[\u2009\u202f'_])(?=\d{3}(?!\d))": ",",
        r"\\[()\[\]]": "\n",
        r"\\[,;: ]|\\q?quad|[~\t\xa0]": " ",
        r"\\[dt]frac": r"\\frac",
        r"\\frac ?(\d) ?(\d)": r"\\frac{\1}{\2}",
        r"\\sqrt ?(\d)": r"\\sqrt{\1}",
        rf"\b((?:{_FUNCTIONS})(?:_\w+|_\{{\w+\}})?) +(?=\d)": r"\1&",  # keeps a function with its argument
        r"[\u2212\u2013]": "-",
        r"\\approx|≈": "=",
        r"\\times|\\cdot\b|[\xd7·]|(?<=\d) x (?=\d)": "*",
        r"(?<=[\d)]) ?\*\* ?(?=[\d(])": "^",
        r"\*\*|^ *[-*] (?=\S)|(?<=[A-Za-z]{2})-(?=\d)": " ",  # bold type, a list's bullet, a hyphen
        r"(?<![\d)*] )(?<![\w)}*])\*([\d.,]+)\*": r" \1 ",  # italics
        rf"(?<=\d) *(?:{_UNITS}|(?<= )m|units)(?: *\^\{{?[23]\}}?|[²³]|\b)": " units",
        r"(?<=\d) (?=\d+/\d|[¼-¾⅐-⅞])": "&",  # joins the parts of a mixed number
        r"(?<![\d.,])\d{1,3}(?: \d{3})+(?!\d)": lambda found: found[0].replace(" ", ","),
        rf"(?<=\d) ({'|'.join(_SCALES)})\b": lambda found: f"e{_SCALES[found[1]]}",
    }.items()
]
_TOKEN = re.compile(
    rf"""(?P<operand>\d+\.\d+(?:\.\.\.|…)|(?:(?<![\w.])\.)?\d(?:\d|[.,:](?=[\d\\]))*(?:[eE][-+]?\d+)?
        |(?:{_FUNCTIONS}|[A-Za-z])(?![A-Za-z])|(?<=\d)[A-Za-z]+|[A-Za-z]+(?=\d)|[¼-¾⅐-⅞²³¹⁰-⁻\u03b1-\u03c9∞&|()\[\]{{}}])
    |(?P<operator>\\[A-Za-z]+|\\[{{}}]|[-+*/^_=<>÷±√≤≥≠])
    |(?P<word>[A-Za-z]+)|(?P<space>[ ]+)|(?P<other>.)""",
    re.VERBOSE | re.DOTALL,
)
_DECIMAL = r"(?:(?:[1-9]\d{0,2}(?:,\d{3})+|\d+)(?:\.\d+)?|\.\d+)"
_NUMBER = re.compile(
    rf"""(?P<sign>[-+]?)(?:
        (?P<decimal>{_DECIMAL})(?:(?:[eE]|\*10\^\{{?)(?P<power>[-+]?\d{{1,3}})\}}?)?
        |(?:(?P<whole>\d+)&)?(?P<above>-?{_DECIMAL})/(?P<below>-?{_DECIMAL}))""",
    re.VERBOSE,
)
_LATEX_FRACTION = re.compile(r"([-+]?\d*)\\frac\{([-\d.,]+)\}\{([-\d.,]+)\}")
_LONGEST_NUMBER = 1000
"""In characters. A longer one is compared by its spelling, so that no reply can be costly to convert."""


def marked_answer(text: str) -> tuple[str, bool] | None:
    """What the last `\\boxed{}`, `<answer>` or `####` holds, and whether it is a box. A cut-off box holds nothing."""
    end = len(text.rstrip())
    for mark in reversed(list(_MARK.finditer(text))):
        if mark[0].endswith("{") and mark["line"] is None:
            if (boxed := _inside_braces(text, mark.end())) is None or boxed.strip():
                return boxed or "", True
        elif mark[0] == "<answer>":
            close = text.find("</answer>", mark.end())
            if tagged := text[mark.end() : close if close >= 0 else None].strip():
                return marked_answer(tagged) or (tagged, False)
        elif (line := mark["line"].strip()) and (mark.end() >= end or _ANSWER_LINE.match(line[:200])):
            return marked_answer(line) or (line, False)
    return None


def is_prose(text: str) -> bool:
    """Whether a text has words, apart from those that belong to a formula."""
    return _WORD.search(_TEXT_COMMAND.sub("", text)) is not None


def final_answer(text: str, *, is_reference: bool = False) -> Fraction | str | None:
    """A text's final number; or, where that is part of an expression, the expression's spelling; or None.

    A box is read as a whole, and so is a reference answer that has no words. After another mark the first number
    counts, and with no mark the last.
    """
    marked = marked_answer(text)
    span, is_whole = marked or (text, False)
    is_whole |= is_reference and not is_prose(span) and "\n" not in span.strip()
    span = _TEXT_COMMAND.sub(r" \1 ", span.strip())
    if is_whole:
        span = re.sub(r"^- +", "-", span)  # not a bullet
    for pattern, replacement in _REWRITES:
        span = pattern.sub(replacement, span)  # type: ignore[call-overload]
    if is_whole:
        return _read_whole(span)
    equations = [[side for side in found.split("=") if _has_a_value(side)] for found in _expressions(span)]
    results = [sides[-1] for sides in equations if sides]
    return _read(results[0 if marked else -1]) if results else None


def _inside_braces(text: str, start: int) -> str | None:
    depth = 1
    for brace in re.compile(r"\\.|[{}]").finditer(text, start):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if not depth:
            return text[start : brace.start()]
    return None


def _expressions(text: str) -> Iterator[str]:
    """Each stretch of operands and operators, without its spaces. Only an operator reaches across a space."""
    tokens: list[str] = []
    last, spaced, depth = "", False, 0
    for token in _TOKEN.finditer(text + "\n"):
        kind = "operator" if token[0] == "," and depth > 0 else token.lastgroup or ""
        if kind == "space":
            spaced = True
            continue
        joins = kind == "operator" or (kind == "operand" and (last == "operator" or not spaced))
        if tokens and not joins:
            if kind == "word" and tokens[-1] in ("-", "/", ","):  # as in "a 5-day week" and "18/day"
                tokens.pop()
            yield "".join(tokens)
            tokens, depth = [], 0
        if kind in ("operand", "operator"):
            tokens.append(token[0])
            depth += (token[0] in ("(", "[", "\\{")) - (token[0] in (")", "]", "\\}"))
        last, spaced = kind, False


def _has_a_value(expression: str) -> bool:
    return re.search(r"[\d¼-¾⅐-⅞π∞]|\\pi|\\infty", expression) is not None


def _read_whole(text: str) -> Fraction | str | None:
    """One number, perhaps with a unit or after `x =`; or else the spelling of it all."""
    left, _, right = text.strip().rstrip(".").rpartition("=")
    if len(left.strip()) > 1 and re.search(r"(?<![\\A-Za-z])[A-Za-z](?![A-Za-z])", left):  # an equation
        right = f"{left}={right}"
    without_words = re.sub(rf"(?<!\S)(?!(?:{_FUNCTIONS})\b)[A-Za-z]{{2,}}[A-Za-z/:]*(?!\S)", ";", right).strip("; \n")
    return _read("".join(without_words.split())) if _has_a_value(right) else None


def _read(expression: str) -> Fraction | str:
    if len(expression) > _LONGEST_NUMBER:
        return expression
    text = expression.lstrip("(").rstrip(")")
    if found := _LATEX_FRACTION.fullmatch(text):
        text = f"{found[1]}{'&' * found[1][-1:].isdigit()}{found[2]}/{found[3]}"
    elif found := re.fullmatch(r"([-+]?\d*)&?([¼-¾⅐-⅞])", text):
        fraction = unicodedata.normalize("NFKC", found[2]).replace("\u2044", "/")
        text = f"{found[1]}{'&' * found[1][-1:].isdigit()}{fraction}"
    if not (found := _NUMBER.fullmatch(text)):
        return expression
    decimal, whole, above, below = (
        Fraction((found[name] or "0").replace(",", "")) for name in ("decimal", "whole", "above", "below")
    )
    if found["decimal"]:
        value = decimal * Fraction(10) ** int(found["power"] or 0)
    elif below and (not found["whole"] or 0 < above < below):
        value = whole + above / below
    else:
        return expression
    return -value if found["sign"] == "-" else value
