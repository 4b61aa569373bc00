"""What a Parquet or Arrow file comes to once it is unpacked, found before any row is built.

Both formats compress, and both can store a value once for many rows, so a kilobyte can stand for gigabytes.
"""

import io
import struct
from collections.abc import Iterator
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from instep.data.schema.limits import MAX_ROW_CHARACTERS, Repeats, check_expansion
from instep.data.schema.records import UnreadableFileError

BATCH_BYTES = 32_000_000
_ALWAYS_UNPACKED = 256_000_000
"""What a row group or a record batch may unpack to, however small it is. A column compresses far better than a file."""
_MAX_ROW_BYTES = 128_000_000
"""Past this a row is not even built, in order to be skipped. Unlike the limit on its text, it counts images."""
_VALUE_BYTES = 4
_SCAN_ROWS = 8_192


def largest_parquet_rows(stream: IO[bytes], metadata: Any, repeats: Repeats) -> list[int]:
    """For each row group, about how many bytes its largest row may have."""
    columns = [metadata.schema.column(index) for index in range(metadata.num_columns)]
    texts = [index for index, column in enumerate(columns) if column.physical_type == "BYTE_ARRAY"]
    # As an extension, a JSON column would come with its texts written out.
    options = {"buffer_size": 1 << 20, "pre_buffer": False, "arrow_extensions_enabled": False}
    coded = pq.ParquetFile(stream, metadata=metadata, read_dictionary=texts, **options)
    largest = []
    for number in range(metadata.num_row_groups):
        group = metadata.row_group(number)
        chunks = list(map(group.column, range(len(columns))))
        unpacked = sum(chunk.total_uncompressed_size for chunk in chunks)
        check_expansion(unpacked, sum(chunk.total_compressed_size for chunk in chunks), _ALWAYS_UNPACKED)
        values = sum(chunk.num_values for chunk in chunks)
        unpacked += sum(chunk.num_values * max(0, column.length) for chunk, column in zip(chunks, columns, strict=True))
        repeats.add(values, unpacked)
        row = (unpacked + _VALUE_BYTES * values) // max(1, group.num_rows)
        for chunk in map(chunks.__getitem__, texts):
            if "DELTA_BYTE_ARRAY" in chunk.encodings:  # Each text may repeat all of the one before it.
                row += min(chunk.total_uncompressed_size, MAX_ROW_CHARACTERS)
            elif any("DICTIONARY" in encoding for encoding in chunk.encodings):
                rows = min(_SCAN_ROWS, 1 + BATCH_BYTES * group.num_rows // max(1, chunk.total_uncompressed_size))
                batches = coded.iter_batches(rows, [number], [chunk.path_in_schema], use_threads=False)
                row += _largest_row(_while_coded(batches), repeats)
        largest.append(_checked(row))
    return largest


def _while_coded(batches: Iterator[Any]) -> Iterator[Any]:
    """The batches until the dictionary grows. From there the file spells its texts out, so nothing is repeated."""
    first = None
    for batch in batches:
        yield batch
        leaf = batch.column(0)
        while not isinstance(leaf, pa.DictionaryArray) and (inner := _children(leaf)):
            leaf = inner[0]
        size = len(leaf.dictionary) if isinstance(leaf, pa.DictionaryArray) else 0
        first = first or size
        if size != first:
            return


def largest_ipc_row(stream: IO[bytes], is_file: bool, batches: Iterator[Any], repeats: Repeats) -> int:
    """About how many bytes the largest row has. No batch is unpacked before its header has been judged."""
    for message in _ipc_messages(stream, is_file):
        if message.type not in ("record batch", "dictionary"):
            continue
        batch = _Flatbuffer.root(message.metadata.to_pybytes()).table(2)
        batch = batch.table(1) if message.type == "dictionary" else batch
        repeats.add(sum(max(0, length) for length, _ in batch.structs(1, "<qq")), 0)
        if batch.has(3):  # Compressed: each buffer begins with its unpacked size, or with -1 if it was left as it is.
            starts = [start for start, size in batch.structs(2, "<qq") if size]
            sizes = [max(0, *struct.unpack_from("<q", message.body, start)) for start in starts]
            check_expansion(sum(sizes), message.body.size, _ALWAYS_UNPACKED)
    return _largest_row(batches, repeats)


def _ipc_messages(stream: IO[bytes], is_file: bool) -> Iterator[Any]:
    stream.seek(0)
    if not is_file:
        yield from pa.ipc.MessageReader.open_stream(stream)
        return
    pa.ipc.open_file(stream)  # It verifies the footer.
    stream.seek(-10, io.SEEK_END)
    [size] = struct.unpack("<i", stream.read(4))
    stream.seek(-10 - size, io.SEEK_END)
    footer = _Flatbuffer.root(stream.read(size))
    for start, _, _ in (*footer.structs(2, "<qi4xq"), *footer.structs(3, "<qi4xq")):
        stream.seek(start)
        yield pa.ipc.read_message(stream)


class _Flatbuffer:
    """A table of Arrow's metadata, with fields numbered as in Message.fbs and File.fbs. pyarrow does not show them."""

    def __init__(self, content: bytes, start: int) -> None:
        self._content, self._start = content, start

    @classmethod
    def root(cls, content: bytes) -> "_Flatbuffer":
        return cls(content, struct.unpack_from("<I", content)[0])

    def has(self, field: int) -> bool:
        return bool(self._offset(field))

    def table(self, field: int) -> "_Flatbuffer":
        return _Flatbuffer(self._content, self._target(field))

    def structs(self, field: int, layout: str) -> list[tuple[int, ...]]:
        if not self.has(field):
            return []
        start = self._target(field)
        size = self._number("<I", start) * struct.calcsize(layout)
        return list(struct.iter_unpack(layout, self._content[start + 4 : start + 4 + size]))

    def _target(self, field: int) -> int:
        position = self._start + self._offset(field)
        return position + self._number("<I", position)

    def _offset(self, field: int) -> int:
        vtable, entry = self._start - self._number("<i", self._start), 4 + 2 * field
        return self._number("<H", vtable + entry) if entry < self._number("<H", vtable) else 0

    def _number(self, layout: str, position: int) -> int:
        return struct.unpack_from(layout, self._content, position)[0]


def _largest_row(batches: Iterator[Any], repeats: Repeats) -> int:
    largest = 0
    for batch in batches:
        batch.validate()
        sizes = np.asarray(sum(map(_sizes, batch.columns)))
        repeats.add(0, int(sizes.sum()))
        largest = _checked(max(largest, int(sizes.max(initial=0))))
    return largest


def _checked(row_bytes: int) -> int:
    if row_bytes > _MAX_ROW_BYTES:
        raise UnreadableFileError(
            f"a row unpacks to more than the limit of {_MAX_ROW_BYTES:,} bytes. Remove it, or its largest column."
        )
    return row_bytes


def _sizes(array: Any) -> NDArray[np.float64]:
    """The bytes in each item, with references followed and nothing copied. Floats, since they can't overflow."""
    kind, count = array.type, len(array)
    if not count:
        return np.zeros(0)
    inner = list(map(_sizes, _children(array)))
    if isinstance(array, pa.DictionaryArray):
        return np.append(inner[0], 0)[array.indices.cast(pa.int64()).fill_null(-1).to_numpy()]
    if isinstance(array, pa.RunEndEncodedArray):
        return inner[0][np.searchsorted(array.run_ends.to_numpy(), np.arange(count) + array.offset, "right")]
    if isinstance(array, pa.UnionArray):
        return np.full(count, max((sizes.max(initial=0) for sizes in inner), default=0.0))
    if isinstance(array, pa.StructArray | pa.ExtensionArray):
        return sum(inner, np.zeros(count))
    if inner:
        starts, ends = _list_bounds(array)
        totals = np.concatenate([[0], np.cumsum(inner[0] + _VALUE_BYTES)])
        return np.abs(totals[ends] - totals[starts])
    if kind in (pa.string_view(), pa.binary_view()):  # A view is 16 bytes, of which the first 4 are its length.
        return np.frombuffer(array.buffers()[1], np.uint32, 4 * count, 16 * array.offset)[::4].astype(float)
    if kind in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary()) or pa.types.is_fixed_size_binary(kind):
        return np.abs(pc.binary_length(array).fill_null(0).to_numpy().astype(float))
    return np.zeros(count)


def _children(array: Any) -> list[Any]:
    if isinstance(array, pa.ExtensionArray):
        return [array.storage]
    if isinstance(array, pa.DictionaryArray):
        return [array.dictionary]
    if isinstance(array, pa.StructArray | pa.UnionArray):
        return list(map(array.field, range(array.type.num_fields)))
    return [array.values] if array.type.num_fields else []


def _list_bounds(array: Any) -> tuple[NDArray[Any], NDArray[Any]]:
    """Where each list starts and ends among the values of all."""
    if isinstance(array, pa.FixedSizeListArray):
        offsets = (np.arange(len(array) + 1) + array.offset) * array.type.list_size
    else:
        offsets = array.offsets.to_numpy()
    if isinstance(array, pa.ListViewArray | pa.LargeListViewArray):
        return offsets, offsets + array.sizes.to_numpy()
    return offsets[:-1], offsets[1:]
