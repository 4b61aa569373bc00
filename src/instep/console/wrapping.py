"""Lines broken between words to fit a terminal, which left alone would break them anywhere. Files get them whole."""

import re
from typing import IO

from rich.cells import cell_len
from rich.console import Console

_LABEL = re.compile(r"(?P<margin> *)(?:[^ ]+(?: [^ ]+){0,2} {2,})?")
_CELL = re.compile(r"( *)([^ ]+(?: [^ ]+)*)")
_WORD = re.compile(r"( *)([^ ]+)")
_UNSPACED = "\u2e80-\ud7ff"
"""Chinese, Japanese and Korean, which may break after any character."""
_FINISHED_WORD = re.compile(rf"([ \t]*)(\n|[{_UNSPACED}]|[^ \t\n{_UNSPACED}]+(?=[ \t\n{_UNSPACED}]))")


def terminal_width() -> int:
    return Console(force_jupyter=False).width


def wrapped(text: str, width: int) -> str:
    """The text in lines of at most `width` columns. A longer word, such as a path, stays whole on a line of its own."""
    return "\n".join(_wrapped_line(line, width) for line in text.split("\n"))


def _wrapped_line(line: str, width: int) -> str:
    """Two spaces divide a line into cells. It goes on under the second, and a short one, as "kl 0.2", is not broken."""
    if cell_len(line := line.expandtabs()) <= width:
        return line
    label = _LABEL.match(line)
    assert label is not None
    indent = next(column for column in (cell_len(label[0]), len(label["margin"]), 0) if column <= width * 0.4)
    lines = [""]
    for space, cell in _CELL.findall(line):
        is_short = cell_len(cell) <= (width - indent) / 2
        for gap, piece in [(space, cell)] if is_short else _WORD.findall(space + cell):
            if cell_len(lines[-1] + gap + piece) <= width:
                lines[-1] += gap + piece
            else:
                lines.append(" " * indent * (indent + cell_len(piece) <= width) + piece)
    return "\n".join(filter(None, lines))


class StreamedText:
    """Text that arrives in pieces. On a terminal a word is held back until it is known to fit its line."""

    def __init__(self, stream: IO[str]) -> None:
        self._stream, self._width = stream, terminal_width() if stream.isatty() else None
        self._held, self._column = "", 0

    def write(self, text: str) -> None:
        if self._width is not None:
            self._held, text = self._held + text, ""
            while found := _FINISHED_WORD.match(self._held):
                self._held = self._held[found.end() :]
                text += self._placed(found[1], found[2], self._width)
        print(text, end="", file=self._stream, flush=True)

    def _placed(self, gap: str, word: str, width: int) -> str:
        if word == "\n":
            self._column = 0
            return word
        piece = gap.expandtabs() + word
        if self._column and self._column + cell_len(piece) > width:
            self._column = cell_len(word)
            return f"\n{word}"
        self._column += cell_len(piece)
        return piece
