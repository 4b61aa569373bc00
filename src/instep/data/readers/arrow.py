"""The reader of Parquet and Arrow files, a batch at a time."""

from collections.abc import Iterator
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from instep.data.schema.cells import as_structure
from instep.data.schema.limits import within_limits
from instep.data.schema.records import BadRowError, Place, Record, UnreadableFileError

_BATCH_ROWS = 256


def read_arrow(stream: IO[bytes], container: str) -> Iterator[Record]:
    number = 0
    try:
        for batch in _batches(stream, container):
            types = {column.name: column.type for column in batch.schema}
            for start in range(0, len(batch), _BATCH_ROWS):
                for row in batch.slice(start, _BATCH_ROWS).to_pylist(maps_as_pydicts="strict"):
                    number += 1
                    yield Place(row=number), _restored_row(row, types)
    except (pa.ArrowException, KeyError, OverflowError) as error:
        raise UnreadableFileError(f"the {container} file can't be read past its row {number} ({error}).") from error


def _batches(stream: IO[bytes], container: str) -> Iterator[Any]:
    if container == "Parquet":
        file = pq.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
        return file.iter_batches(_BATCH_ROWS, use_threads=False)
    is_file = stream.read(6) == b"ARROW1"
    stream.seek(0)
    if is_file:
        reader = pa.ipc.open_file(stream)
        return map(reader.get_batch, range(reader.num_record_batches))
    return iter(pa.ipc.open_stream(stream))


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
