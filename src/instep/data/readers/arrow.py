"""The reader of Parquet and Arrow files, a batch at a time."""

import struct
from collections.abc import Iterator
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from instep.data.readers.arrow_sizes import BATCH_BYTES, largest_ipc_row, largest_parquet_rows
from instep.data.schema.cells import as_structure
from instep.data.schema.limits import Repeats, check_columns, within_limits
from instep.data.schema.records import BadRowError, Place, Record, UnreadableFileError

_BATCH_ROWS = 256


def read_arrow(stream: IO[bytes], container: str, file_bytes: int) -> Iterator[Record]:
    batches = _parquet_batches if container == "Parquet" else _ipc_batches
    number = 0
    try:
        for batch in batches(stream, Repeats(file_bytes)):
            types = {column.name: column.type for column in batch.schema}
            for row in batch.to_pylist(maps_as_pydicts="strict"):
                number += 1
                yield Place(row=number), _restored_row(row, types)
    except (pa.ArrowException, LookupError, OverflowError, struct.error) as error:
        raise UnreadableFileError(f"the {container} file can't be read past its row {number} ({error}).") from error


def _parquet_batches(stream: IO[bytes], repeats: Repeats) -> Iterator[Any]:
    file = pq.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
    check_columns(file.metadata.num_columns)
    for group, largest_row in enumerate(largest_parquet_rows(stream, file.metadata, repeats)):
        yield from file.iter_batches(_batch_rows(largest_row), [group], use_threads=False)


def _ipc_batches(stream: IO[bytes], repeats: Repeats) -> Iterator[Any]:
    is_file = stream.read(6) == b"ARROW1"

    def stored_batches() -> Iterator[Any]:
        stream.seek(0)
        reader = pa.ipc.open_file(stream) if is_file else pa.ipc.open_stream(stream)
        check_columns(len(reader.schema))
        yield from map(reader.get_batch, range(reader.num_record_batches)) if is_file else reader

    rows = _batch_rows(largest_ipc_row(stream, is_file, stored_batches(), repeats))
    for batch in stored_batches():
        batch.validate(full=True)  # Arrow trusts a file's offsets.
        yield from (batch.slice(start, rows) for start in range(0, len(batch), rows))


def _batch_rows(largest_row: int) -> int:
    return max(1, min(_BATCH_ROWS, BATCH_BYTES // max(1, largest_row)))


def _restored_row(row: dict[str, Any], types: dict[str, Any]) -> Any:
    try:
        return within_limits({name: _restored(value, types[name]) for name, value in row.items()})
    except BadRowError as error:
        return error


def _restored(value: Any, kind: Any) -> Any:
    """A value as it was before it had to fit its column's type."""
    if isinstance(value, str):
        # Values whose structure varies from row to row are stored as JSON text.
        is_json = getattr(kind, "extension_name", None) == "arrow.json"
        return as_structure(value, "a JSON column") if is_json else value
    if isinstance(value, dict) and isinstance(kind, pa.StructType):
        # Each object has gained every key that any other has, as null.
        return {key: _restored(item, kind.field(key).type) for key, item in value.items() if item is not None}
    if isinstance(value, float) and kind is not None and pa.types.is_float32(kind):
        return float(f"{value:.7g}")  # 0.1, and not 0.10000000149011612.
    if isinstance(value, list):
        return [_restored(item, getattr(kind, "value_type", None)) for item in value]
    return value
