"""Parquet and Arrow files, a batch at a time."""

from collections.abc import Iterator
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from instep.data.records import MAX_ROW_CHARACTERS, Place, Record, UnreadableFileError, within_limits

_BATCH_ROWS = 256


def read_arrow(stream: IO[bytes], container: str) -> Iterator[Record]:
    number = 0
    try:
        for batch in _batches(stream, container):
            for start in range(0, len(batch), _BATCH_ROWS):
                part = batch.slice(start, _BATCH_ROWS)
                needs_check = part.nbytes > MAX_ROW_CHARACTERS or any(pa.types.is_nested(c.type) for c in part.columns)
                for row in part.to_pylist(maps_as_pydicts="strict"):
                    number += 1
                    if needs_check and isinstance(row := within_limits(row), dict):
                        row = {name: _without_nulls(value) for name, value in row.items()}
                    yield Place(row=number), row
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


def _without_nulls(value: Any) -> Any:
    """A column has one type, so each object in it has gained every key that any other has, as null."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
