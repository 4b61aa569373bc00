"""The reader of Excel workbooks, with cells read as the text that the sheet shows."""

import datetime
import decimal
import re
import warnings
import zipfile
from collections.abc import Iterator
from itertools import islice
from typing import IO, Any

import openpyxl
from openpyxl.cell.read_only import EMPTY_CELL
from openpyxl.utils.escape import unescape

from instep.data.readers.tables import ROWS_TO_JUDGE_BY, Cells, TableReader, readable, trimmed
from instep.data.schema.limits import MAX_ROW_CHARACTERS, TOO_LARGE, Repeats, check_expansion
from instep.data.schema.records import BadRowError, Place, Record, UnreadableFileError, listed, quoted

_LAST_ROW = 1_048_576
_PADDING_AND_COLOURS = re.compile(r"[_*].|\[[A-Za-z]+\]")
_LITERALS = r"""(?:"[^"]*"|\\.|\[\$[^\]]*\]|[$€£¥() +-])*+"""
_LITERAL_MARKS = re.compile(r"""["\\]|\[\$([^\]-]*)[^\]]*\]""")
_NUMBER_FORMAT = re.compile(
    rf"(?P<before>{_LITERALS})(?P<grouped>#,##)?(?P<digits>0+)(?:\.(?P<decimals>0+))?(?P<percent>%?)(?P<after>{_LITERALS})"
)


def read_xlsx(stream: IO[bytes], table: TableReader, file_bytes: int) -> Iterator[Record]:
    try:
        members = zipfile.ZipFile(stream).infolist()
        if not any(member.filename.startswith("xl/") for member in members):
            raise UnreadableFileError("this is a zip archive, not a workbook. Unpack it first.")
        check_expansion(sum(member.file_size for member in members), sum(member.compress_size for member in members))
        with warnings.catch_warnings(action="ignore"):  # About styles and extensions that it would not write back.
            workbook = openpyxl.load_workbook(stream, read_only=True, data_only=True, keep_links=False)
        sheets = _data_sheets(workbook, table)
        # A text is stored once for all the cells that show it, and the gaps between cells are not stored at all.
        repeats = Repeats(file_bytes)
        for sheet in sheets:
            for _, cells in _filled_rows(sheet):
                repeats.add(cells[-1].column, _characters(cells))
        for sheet in sheets:
            yield from table.read(_rows(sheet))
    except UnreadableFileError:
        raise
    except Exception as error:  # Damage surfaces as any error of zipfile, the XML parser or openpyxl.
        raise UnreadableFileError(f"the workbook can't be read ({error}). Save it again.") from error


def _data_sheets(workbook: Any, table: TableReader) -> list[Any]:
    """The visible sheets whose header is best known, or else the first that has rows."""
    heads = ((sheet, readable(islice(_rows(sheet), ROWS_TO_JUDGE_BY))) for sheet in workbook.worksheets)
    known = {sheet: table.find_header(rows)[1] for sheet, rows in heads if rows}
    visible = [sheet for sheet in known if sheet.sheet_state == "visible"]
    best = min(2, max((known[sheet] for sheet in visible), default=0))
    chosen = [sheet for sheet in visible if known[sheet] >= best] if best else visible[:1]
    for verb, sheets in (("Read", chosen), ("Did not read", [sheet for sheet in known if sheet not in chosen])):
        if sheets and len(known) > 1:
            table.notes.append(f"{verb} these sheets: {listed(sheet.title for sheet in sheets)}")
    return chosen


def _filled_rows(sheet: Any) -> Iterator[tuple[int, list[Any]]]:
    """The number of each row that has a value, and the cells that have one."""
    sheet.reset_dimensions()  # Some programs record a wrong size, which would hide rows.
    for number, row in enumerate(sheet.iter_rows(), 1):
        if number > _LAST_ROW:
            raise UnreadableFileError(
                f"the sheet {quoted(sheet.title)} passes Excel's limit of {_LAST_ROW:,} rows. Save it as CSV."
            )
        if row and (cells := [cell for cell in row if cell is not EMPTY_CELL and cell.value is not None]):
            yield number, cells


def _characters(cells: list[Any]) -> int:
    return sum(len(str(cell.value)) for cell in cells)


def _rows(sheet: Any) -> Iterator[Cells]:
    width = 0
    for count, (number, cells) in enumerate(_filled_rows(sheet)):
        if broken := next((cell for cell in cells if cell.data_type == "e"), None):
            yield Place(row=number), BadRowError(f"cell {broken.coordinate} shows the error {quoted(broken.value)}")
        elif _characters(cells) > MAX_ROW_CHARACTERS:
            yield Place(row=number), BadRowError(TOO_LARGE)
        else:
            texts = [""] * max(width, cells[-1].column)
            for cell in cells:
                texts[cell.column - 1] = _shown(cell)
            if any(texts):
                width = len(texts) if count < ROWS_TO_JUDGE_BY else width  # One stray cell must not widen all rows.
                yield Place(row=number), texts


def _shown(cell: Any) -> str:
    value = cell.value
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        return _number(value, cell.number_format)
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    if isinstance(value, datetime.time) and (style := re.fullmatch(r"(hh?):mm(;@)?", cell.number_format)):
        return f"{value.hour:0{len(style[1])}}:{value.minute:02}"
    return trimmed(unescape(str(value)).replace("\r\n", "\n"))


def _number(value: float, number_format: str) -> str:
    """A number as its cell shows it: 7 may be 007, and 1.1 may be $1.10."""
    plain = f"{value:.15g}" if isinstance(value, float) else str(value)
    sections = _PADDING_AND_COLOURS.sub("", number_format or "").split(";")
    has_own_sign = value < 0 and len(sections) > 1
    style = _NUMBER_FORMAT.fullmatch(sections[1 if has_own_sign else 0])
    if style is None:
        return plain
    decimals = len(style["decimals"] or "")
    width = len(style["digits"]) + (decimals + 1 if decimals else 0)
    with decimal.localcontext(rounding=decimal.ROUND_HALF_UP):  # Python's floats would round 2.5 to 2.
        scaled = abs(decimal.Decimal(plain)) * (100 if style["percent"] else 1)
        digits = f"{scaled:0{width}{',' if style['grouped'] else ''}.{decimals}f}"
    before, after = (_LITERAL_MARKS.sub(r"\1", style[side]) for side in ("before", "after"))
    return f"{'-' if value < 0 and not has_own_sign else ''}{before}{digits}{style['percent']}{after}".strip()
