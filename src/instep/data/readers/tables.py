"""The reader of tables (CSV, TSV and sheets), which finds the separator and the header."""

import csv
import io
import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import IO, NamedTuple

from instep.data.schema.aliases import FIELDS, plain_name
from instep.data.schema.columns import ColumnMap
from instep.data.schema.limits import MAX_ROW_CHARACTERS, check_columns, lines, too_large, within_limits
from instep.data.schema.records import BadRowError, Place, Record, UnreadableFileError
from instep.text import counted

_SEPARATORS = ",\t;|"
ROWS_TO_JUDGE_BY = 40
_LONGEST_NAME = 1_000  # Every row carries the names.
_MOST_NAMESAKES = 16

Cells = tuple[Place, list[str] | BadRowError]


class Dialect(NamedTuple):
    """How the cells of a CSV or TSV file are separated."""

    separator: str
    padded: bool
    """Whether spaces follow the separators."""
    unmistakable: bool = False
    """Whether this is a table whatever the file is called."""


class TableReader:
    """Finds the header of a table, and turns its rows into records."""

    def __init__(self, columns: ColumnMap, notes: list[str]) -> None:
        self._columns = columns
        self.notes = notes
        self._names = {*FIELDS, *columns.names}

    def sniff(self, sample: str, usual: str) -> Dialect:
        """The separator that gives a header with known names, or else rows of one width."""
        declared = re.match(r'"?sep=(.)"?\s*\n', sample)
        separators = declared[1] if declared else dict.fromkeys(usual + _SEPARATORS)
        ranked = []
        for separator in separators:
            head = list(islice(_split(io.StringIO(sample), Dialect(separator, True)), ROWS_TO_JUDGE_BY))
            rows = readable(head)
            index, known = self.find_header(rows)
            width = len(rows[index]) if rows else 0
            fit = sum(len(row) == width for row in rows[index:]) / max(1, len(head) - index)
            # Where two fit equally well, the one that spaces follow is punctuation.
            tight = width > 1 and 2 * sample.count(f"{separator} ") < sample.count(separator)
            ranked.append(((known > 1, width > 1 and fit > 0.5, known, fit, tight), separator, index))
        (named, even, *_), separator, index = max(ranked, key=lambda entry: entry[0])
        rows = readable(islice(_split(io.StringIO(sample), Dialect(separator, False)), index + 1))
        after_first = [cell for row in rows[index:] for cell in row[1:] if cell]
        padded = sum(cell.startswith(" ") for cell in after_first) > len(after_first) / 2
        return Dialect(separator, padded, named and even)

    def find_header(self, rows: list[list[str]]) -> tuple[int, int]:
        """Which of the first rows is the header, and how many known names it has."""
        if not rows:
            return 0, 0
        widths = Counter(len(row) for row in rows)
        width = max(widths, key=lambda width: (widths[width], width))
        least_filled = min(2, max(sum(map(bool, row)) for row in rows if len(row) == width))
        known = [self._known_names(row, rows if index else []) for index, row in enumerate(rows)]
        full = [index for index, row in enumerate(rows) if len(row) == width and sum(map(bool, row)) >= least_filled]
        if max(known) > 1:
            index = known.index(max(known))
            # A title such as "Questions, answers" stands directly above the header.
            filled = [sum(map(bool, row)) for row in rows[index : index + 2]]
            may_be_title = filled[0] == max(known) or filled[0] < filled[-1]
            if may_be_title and known[index + 1 : index + 2] == [max(known)]:
                index += 1
            return index, max(known)
        # One known name may be a title, or a cell of data.
        index = next((index for index in full[:3] if known[index] and not self._columns.numbered), full[0])
        return index, known[index]

    def _known_names(self, row: list[str], table: list[list[str]]) -> int:
        """A word that other rows have in the same column, such as the category "question", is data and no name."""
        names = {n: name for n, cell in enumerate(row) if len(cell) < 200 and (name := plain_name(cell)) in self._names}
        others = [other for other in table if len(other) == len(row) and other != row] if names else []
        return len({name for n, name in names.items() if all(other[n] != row[n] for other in others)})

    def read_separated(self, text: IO[str], dialect: Dialect) -> Iterator[Record]:
        return self.read(map(_trimmed_row, _split(text, dialect)))

    def read(self, rows: Iterator[Cells]) -> Iterator[Record]:
        """Rows that are not blank, as records by the header's names. With no header, the names are 1, 2, 3."""
        head = list(islice(rows, ROWS_TO_JUDGE_BY))
        candidates = readable(head)
        if not candidates:
            yield from head
            if len(head) == ROWS_TO_JUDGE_BY:
                raise UnreadableFileError(f"none of the first {len(head)} rows is a header. Fix them.")
            return
        index, known = self.find_header(candidates)
        header = candidates[index]
        start = next(position for position, (_, cells) in enumerate(head) if cells is header)
        if self._columns.numbered and known < min(2, len(header)):
            self.notes.append("Found no header, so read the table's first row as data")
            # Only a lone cell can be told from data as a title.
            start = next(n for n, (_, cells) in enumerate(head) if n == start or not _is_title(cells))
            names = [str(n) for n in range(1, len(header) + 1)]
            header = []
        else:
            names = _names(header)
        if start:
            self.notes.append(f"Passed over {counted(start, 'line')} above the table")

        for place, cells in chain(head[start:], rows):
            if isinstance(cells, BadRowError):
                yield place, cells
            elif cells != header:  # Skip the header, also where files that were joined repeat it.
                yield place, _record(names, cells, ragged=not place.line)


def _trimmed_row(row: Cells) -> Cells:
    place, cells = row
    if isinstance(cells, BadRowError):
        return row
    check_columns(len(cells), place.line)
    return place, list(map(trimmed, cells))


def readable(rows: Iterable[Cells]) -> list[list[str]]:
    return [cells for _, cells in rows if isinstance(cells, list)]


def _is_title(cells: list[str] | BadRowError) -> bool:
    return isinstance(cells, list) and not any(cells[1:])


def _names(header: list[str]) -> list[str]:
    names: list[str] = []
    seen: Counter[str] = Counter()
    last = max((number for number, cell in enumerate(header, 1) if cell), default=0)
    for number, cell in enumerate(header[:last], 1):
        name = cell.strip()[:_LONGEST_NAME].rstrip()
        if not name or seen[name] >= _MOST_NAMESAKES:
            name = f"column {number}"
        names.append(name + " " * seen[name])  # Still the same name to `find_schema`, which refuses to choose.
        seen[name] += 1
    return names


def _record(names: list[str], cells: list[str], ragged: bool) -> dict[str, str] | BadRowError:
    """A row by its column names. `ragged` is for spreadsheets, where a row's length says nothing about its cells."""
    if not ragged and (len(cells) < len(names) or any(cells[len(names) :])):
        return BadRowError(
            f"has {counted(len(cells), 'cell')}, but the table has {counted(len(names), 'column')}",
            "Put quotes around cells that hold the separator or a line break, or pass --skip-bad-rows.",
        )
    record = dict(zip(names, chain(cells, [""] * len(names)), strict=False))
    record |= {f"column {n}": cell for n, cell in enumerate(cells[len(names) :], len(names) + 1) if cell}
    return record if sum(map(len, cells)) <= MAX_ROW_CHARACTERS else within_limits(record)


def trimmed(cell: str) -> str:
    """A cell without the stray spaces that nobody sees. Indentation, of two spaces or more, stays."""
    cell = cell.rstrip(" ")
    return cell if cell.startswith("  ") else cell.removeprefix(" ")


def _split(text: IO[str], dialect: Dialect) -> Iterator[Cells]:
    """The rows that are not blank. After a quoting error, reading goes on at the next line."""
    csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_ROW_CHARACTERS))
    source = lines(text)
    again: deque[str] = deque()
    taken: list[str] = []
    number, reread = 1, 0

    def feed() -> Iterator[str]:
        size = 0
        while line := again.popleft() if again else next(source, ""):
            size = size + len(line) if taken else len(line)
            if size > MAX_ROW_CHARACTERS:
                raise too_large(number)
            taken.append(line)
            yield line.removeprefix("\ufeff")

    while True:
        try:
            for cells in csv.reader(feed(), delimiter=dialect.separator, skipinitialspace=dialect.padded, strict=True):
                if dialect.separator == "\t" and _are_whole_rows(taken, len(cells)):
                    reason = f"its quotes join {len(taken)} lines that could each be a row"
                    yield Place(number), BadRowError(reason, "Save the table as CSV, where quotes are not in doubt.")
                elif not _is_blank(cells, taken[0]):
                    yield Place(number), cells
                number += len(taken)
                taken.clear()
            return
        except csv.Error as error:
            if dialect.separator == "\t" and "\t" in taken[0]:
                yield Place(number), taken[0].rstrip("\n").split("\t")  # Much TSV is written with no quoting at all.
            else:
                advice = "Write a quote inside a quoted cell as two quotes, or pass --skip-bad-rows."
                yield Place(number), BadRowError(f"a quoted cell is not closed properly ({error})", advice)
            reread += sum(map(len, taken[1:])) + 20 * len(taken)  # A line costs about as much as 20 characters.
            if reread > 5 * MAX_ROW_CHARACTERS + 1_000 * number:
                message = "quotes are left open on line after line, so the rows can't be told apart. Fix the file."
                raise UnreadableFileError(message, number) from error
            again.extendleft(reversed(taken[1:]))
            number += 1
            taken.clear()


def _are_whole_rows(taken: list[str], width: int) -> bool:
    """Whether lines that quotes joined could each be a row. In unquoted TSV, two stray quotes can look like a pair."""
    return min(len(taken), width) > 1 and all(line.count("\t") == width - 1 and line[0] != "\t" for line in taken)


def _is_blank(cells: list[str], line: str) -> bool:
    return not any(cell.strip(" \t\n\x1a\xa0") for cell in cells) or bool(re.fullmatch(r'(```\w*|"?sep=."?)\s*', line))
