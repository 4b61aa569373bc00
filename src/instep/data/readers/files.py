"""One data file: its compression, its encoding and its format, told by its contents where they can tell."""

import bz2
import gzip
import lzma
import re
import zlib
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import groupby
from pathlib import Path
from typing import IO, Any

from instep.charset import WINDOWS_1252, open_text
from instep.data.readers.json_rows import read_json
from instep.data.readers.tables import TableReader
from instep.data.readers.wrapped import unwrapped
from instep.data.readers.zstd import open_zstd
from instep.data.schema.columns import ColumnMap
from instep.data.schema.limits import MAX_ROW_CHARACTERS, check_expansion, lines, too_large
from instep.data.schema.records import Place, Record, UnreadableFileError

_SUFFIXES = {
    "JSON": ".json .jsonl .ndjson .jsonlines",
    "CSV": ".csv .psv",
    "TSV": ".tsv .tab",
    "YAML": ".yaml .yml",
    "text": ".txt .text .md",
    "Parquet": ".parquet .pq",
    "Arrow": ".arrow .feather",
    "xlsx": ".xlsx .xlsm",
}
_FORMATS = {suffix: name for name, suffixes in _SUFFIXES.items() for suffix in suffixes.split()}
_BINARY = {b"PAR1": "Parquet", b"ARROW1": "Arrow", b"\xff\xff\xff\xff": "Arrow", b"PK\x03\x04": "xlsx"}
_COMPRESSIONS: dict[bytes, Any] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh\d(1AY|\x17rE)": bz2.open,
    rb"\xfd7zXZ": lzma.open,
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": open_zstd,  # pzstd begins with a frame that is to be skipped.
}
_FOREIGN = {
    b"\xd0\xcf\x11\xe0": "an old or password-protected Excel file. Save it as .xlsx or CSV",
    b"%PDF-": "a PDF. Extract its text first",
    b"version https://git-lfs": "a Git LFS pointer in place of the data. Run: git lfs pull",
    b"<!DOCTYPE html": "a web page. Download the raw file instead",
}
_OPENS_AS_JSON = re.compile(r'\s*(```\w*\s*)?(\[\s*)*\{\s*"')


def format_hint(path: Path) -> str | None:
    """The format that a file's name promises."""
    return _FORMATS.get(Path(re.sub(r"\.(gz|bz2|xz|zstd?)$", "", path.name.lower())).suffix)


class DataFile:
    """One data file, as a stream of records."""

    def __init__(self, path: Path, columns: ColumnMap, text_rows: str = "line", encoding: str | None = None) -> None:
        self._path = path
        self._columns = columns
        self._text_rows = text_rows
        self._encoding = encoding
        self.format = format_hint(path) or "text"
        """The file format. It is final once the records are read, as are the notes."""
        self.notes: list[str] = []

    def records(self) -> Iterator[Record]:
        try:
            with ExitStack() as stack:
                stream = stack.enter_context(self._path.open("rb"))
                yield from self._read(_unpacked(stream, stack), self._path.stat().st_size)
        except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            raise UnreadableFileError(f"the file is damaged or cut short ({error}).") from error
        except UnicodeError as error:
            raise UnreadableFileError(f"the text is cut short, or needs another --encoding ({error}).") from error

    def _read(self, stream: IO[bytes], file_bytes: int) -> Iterator[Record]:
        head = stream.read(64)
        stream.seek(0)
        for magic, what in _FOREIGN.items():
            if head.startswith(magic):
                raise UnreadableFileError(f"this is {what}.")
        binary = next((name for magic, name in _BINARY.items() if head.startswith(magic)), None)
        if head and not binary and self.format in _BINARY.values():
            raise UnreadableFileError(f"this is not the {self.format} file that its name says. Correct its extension.")
        self.format = binary or self.format
        if binary == "xlsx":
            from instep.data.readers.xlsx import read_xlsx

            return read_xlsx(stream, TableReader(self._columns, self.notes), file_bytes)
        if binary:
            from instep.data.readers.arrow import read_arrow

            return read_arrow(stream, binary, file_bytes)
        text = open_text(stream, self._encoding)
        if text.encoding == WINDOWS_1252 and not self._encoding:
            self.notes.append("Read a file that is not UTF-8 as Windows-1252; check its accents, or pass --encoding")
        return self._read_text(text, file_bytes)

    def _read_text(self, text: IO[str], file_bytes: int) -> Iterator[Record]:
        sample = text.read(1 << 16)
        text.seek(0)
        if len(re.findall("[\x00-\x08\ud800-\udfff]", sample)) > len(sample) / 10 and not sample.startswith(("{", "[")):
            raise UnreadableFileError("this is not text, Parquet, Arrow or xlsx, or it needs another --encoding.")
        if self.format == "YAML":
            from instep.data.readers.yaml_rows import read_yaml

            return unwrapped(read_yaml(text, file_bytes), self._columns, self.notes, file_bytes)
        if self.format == "JSON" or _OPENS_AS_JSON.match(sample):
            self.format = "JSON"
            return unwrapped(read_json(text), self._columns, self.notes, file_bytes)
        table = TableReader(self._columns, self.notes)
        dialect = table.sniff(sample, "\t" if self.format != "CSV" else ",")
        if self.format == "text" and not dialect.unmistakable and not self._columns.numbered:
            return _plain_text(text, self._text_rows)
        self.format = "TSV" if dialect.separator == "\t" else "CSV"
        return table.read_separated(text, dialect)


def _unpacked(stream: IO[bytes], stack: ExitStack) -> IO[bytes]:
    head = stream.read(16)
    stream.seek(0)
    opener = next((opener for magic, opener in _COMPRESSIONS.items() if re.match(magic, head)), None)
    if opener is None:
        return stream
    # Unpacking is far quicker than reading rows, so a scan of its own finds a file without end at once.
    unpacked = stack.enter_context(opener(stream))
    while unpacked.read(1 << 20):
        check_expansion(unpacked.tell(), stream.tell())
    unpacked.seek(0)
    return unpacked


def _plain_text(text: IO[str], unit: str) -> Iterator[Record]:
    keys = {"line": lambda line: line[0], "paragraph": lambda line: line[1].isspace(), "file": lambda line: 0}
    for _, group in groupby(enumerate(lines(text), 1), keys[unit]):
        pieces: list[str] = []
        first = size = 0
        for number, piece in group:
            first = first or number
            pieces.append(piece)
            size += len(piece)
            if size > MAX_ROW_CHARACTERS:
                raise too_large(first)
        row = "".join(pieces)
        if not row.isspace():
            yield Place(first), {"text": row.strip("\n")}
