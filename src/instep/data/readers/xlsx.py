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
from openpyxl.utils.escape import unescape

from instep.data.readers.tables import Cells, TableReader, trimmed
from instep.data.schema.limits import check_expansion
from instep.data.schema.records import BadRowError, Place, Record, UnreadableFileError, listed, quoted

_PADDING_AND_COLOURS = re.compile(r"[_*].|\[[A-Za-z]+\]")
_LITERALS = r"""(?:"[^"]*"|\\.|\[\$[^\]]*\]|[$€£¥() +-])*+"""
_LITERAL_MARKS = re.compile(r"""["\\]|\[\$([^\]-]*)[^\]]*\]""")
_NUMBER_FORMAT = re.compile(
    rf"(?P<before>{_LITERALS})(?P<grouped>#,##)?(?P<digits>0+)(?:\.(?P<decimals>0+))?(?P<percent>%?)(?P<after>{_LITERALS})"
)


def read_xlsx(stream: IO[bytes], table: TableReader) -> Iterator[Record]:
    try:
        members = zipfile.ZipFile(stream).infolist()
        if not any(member.filename.startswith("xl/") for member in members):
            raise UnreadableFileError("this is a zip archive, not a workbook. Unpack it first.")
        check_expansion(sum(member.file_size for member in members), sum(member.compress_size for member in members))
        with warnings.catch_warnings(action="ignore"):  # About styles and extensions that it would not write back.
            workbook = openpyxl.load_workbook(stream, read_only=True, data_only=True, keep_links=False)
        for sheet in _data_sheets(workbook, table):
            yield from table.read(_rows(sheet))
    except UnreadableFileError:
        raise
    except Exception as error:  # Damage surfaces as any error of zipfile, the XML parser or openpyxl.
        raise UnreadableFileError(f"the workbook can't be read ({error}). Save it again.") from error


def _data_sheets(workbook: Any, table: TableReader) -> list[Any]:
    """The visible sheets whose header is best known, or else the first that has rows."""
    heads = {sheet: [c for _, c in islice(_rows(sheet), 40) if isinstance(c, list)] for sheet in workbook.worksheets}
    known = {sheet: table.find_header(rows)[1] for sheet, rows in heads.items() if rows}
    visible = [sheet for sheet in known if sheet.sheet_state == "visible"]
    best = min(2, max((known[sheet] for sheet in visible), default=0))
    chosen = [sheet for sheet in visible if known[sheet] >= best] if best else visible[:1]
    for verb, sheets in (("Read", chosen), ("Did not read", [sheet for sheet in known if sheet not in chosen])):
        if sheets and len(known) > 1:
            table.notes.append(f"{verb} these sheets: {listed(sheet.title for sheet in sheets)}")
    return chosen


def _rows(sheet: Any) -> Iterator[Cells]:
    sheet.reset_dimensions()  # Some programs record a wrong size, which would hide rows.
    width = 0
    for number, row in enumerate(sheet.iter_rows(), 1):
        if broken := next((cell for cell in row if cell.data_type == "e"), None):
            yield Place(row=number), BadRowError(f"cell {broken.coordinate} shows the error {quoted(broken.value)}")
        elif any(cells := [_shown(cell) for cell in row]):
            width = max(width, len(cells))
            yield Place(row=number), cells + [""] * (width - len(cells))


def _shown(cell: Any) -> str:
    value = cell.value
    if value is None:
        return ""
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
