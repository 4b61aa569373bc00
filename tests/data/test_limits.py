"""Files past a limit are refused in bounded memory, and honest files that resemble them are read."""

import json
import os
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from instep.data.readers import arrow, json_rows, yaml_rows
from instep.data.readers.files import DataFile
from instep.data.schema import limits
from instep.data.schema.aliases import plain_name
from instep.data.schema.columns import ColumnMap
from instep.data.schema.formats import ExampleReader
from instep.data.schema.records import BadRowError, UnreadableFileError
from instep.data.sources import find_source
from tests.data import excess
from tests.data.kit import assistant, records, user

CHAT = [user("Q"), assistant("A")]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces a cap on a process's memory")
def test_files_past_a_limit_are_refused_under_a_cap(tmp_path):
    for name, (write, _) in excess.FILES.items():
        write(tmp_path / name)
    found = excess.refusals(tmp_path / name for name in excess.FILES)
    pairs = zip(excess.FILES.items(), found, strict=True)
    assert {name: message for (name, (_, expected)), (message, *_) in pairs if expected not in message} == {}


@pytest.mark.parametrize("name", ["dictionary.parquet", "dictionary.arrow", "shared.xlsx", "rows.yaml", "context.json"])
def test_a_refusal_for_repeats_comes_before_the_rows_are_tokenised(tmp_path, name):
    excess.FILES[name][0](tmp_path / name)
    with pytest.raises(UnreadableFileError, match=excess.REPEATS):
        next(DataFile(tmp_path / name, ColumnMap.parse({})).records())


@pytest.fixture
def small_limits(monkeypatch):
    """A row may have 50,000 characters, and a file that is read whole 1,000,000."""
    for module in (limits, json_rows, yaml_rows):
        monkeypatch.setattr(module, "MAX_ROW_CHARACTERS", 50_000)
    monkeypatch.setattr(limits, "MAX_HOLDER_CHARACTERS", 1_000_000)
    monkeypatch.setattr(json_rows, "_CHUNK", 997)


@pytest.mark.parametrize("suffix", ["json", "yaml"])
@pytest.mark.parametrize(
    "value",
    [
        {"messages": CHAT * 9_000},
        {"tools": [{"name": "f"}], "dialog": CHAT * 9_000},
        {"conversation": [{"human": "Q", "assistant": "A"}] * 20_000},
        {"history": [["Q", "A"]] * 40_000},
        {"data": [{"text": "A"}, {"messages": CHAT * 9_000}]},
        {"scores": [1] * 200_000},
    ],
    ids=lambda value: next(iter(value)),
)
def test_a_huge_first_row_is_given_up_at_the_limit_of_a_row(tmp_path, small_limits, suffix, value):
    # Reading on would meet the damage at the end.
    (path := tmp_path / f"a.{suffix}").write_text(json.dumps(value)[:-9] + '"}{]')
    with pytest.raises(UnreadableFileError, match=excess.ROW):
        records(path)


@pytest.mark.parametrize("suffix", ["json", "yaml"])
@pytest.mark.parametrize("form", ["list", "named", "by id", "split", "pandas", "columns"])
def test_rows_inside_one_object_are_read_in_pieces_up_to_its_limit(tmp_path, small_limits, suffix, form):
    def save(count):
        rows = [{"prompt": f"Question {n} " * 9, "completion": "A", "id": 10**9 + n} for n in range(count)]
        by_column = {name: [row[name] for row in rows] for name in rows[0]}
        value = {
            "list": {"version": 1, "test": rows[:9], "train": rows, "tags": []},
            "named": {"questions": rows},
            "by id": {f"row {n}": row for n, row in enumerate(rows)},
            "split": {"columns": list(by_column), "data": [list(row.values()) for row in rows]},
            "pandas": {name: dict(enumerate(column)) for name, column in by_column.items()},
            "columns": by_column,
        }[form]
        (tmp_path / f"a.{suffix}").write_text(json.dumps(value))
        return rows

    rows = save(1_000)
    assert records(tmp_path / f"a.{suffix}") == rows
    save(9_000)
    with pytest.raises(UnreadableFileError, match="one object that holds all the rows is larger than the limit"):
        records(tmp_path / f"a.{suffix}")


@pytest.mark.parametrize("ending", ["", "]", '], "data": []}', ', {"text": A}]}', '], "more"}'])
def test_damage_in_a_large_object_is_named(tmp_path, small_limits, ending):
    (tmp_path / "a.json").write_text('{"data": [' + '{"text": "A"},\n' * 9_000 + '{"text": "A"}' + ending)
    with pytest.raises(UnreadableFileError, match="within the object that holds all the rows") as refusal:
        records(tmp_path / "a.json")
    assert refusal.value.place.line == 9_001


def test_a_long_system_prompt_that_is_stored_once_is_no_excess(tmp_path):
    rows = [{"system": "Be kind. " * 2_000, "prompt": f"Q{n}", "completion": "A"} for n in range(3_000)]
    table = pa.Table.from_pylist(rows)
    pq.write_table(table, tmp_path / "coded.parquet", compression="zstd")
    pq.write_table(table, tmp_path / "plain.parquet", compression="zstd", use_dictionary=False)
    with pa.ipc.new_file(
        tmp_path / "a.arrow", table.schema, options=pa.ipc.IpcWriteOptions(compression="zstd")
    ) as file:
        file.write(table)
    first = f"- &first {{system: {rows[0]['system']!r}, prompt: Q0, completion: A}}\n"
    (tmp_path / "a.yaml").write_text(first + "".join(f"- {{<<: *first, prompt: Q{n}}}\n" for n in range(1, 3_000)))
    for path in tmp_path.iterdir():
        assert records(path) == rows


@pytest.mark.parametrize(
    "write",
    [
        excess.parquet(lambda: excess.repeated(12)),
        excess.parquet(lambda: excess.repeated(12), store_schema=True),
        excess.parquet(lambda: pa.array([excess.LONG] * 12), use_dictionary=False, column_encoding="DELTA_BYTE_ARRAY"),
        excess.arrow(lambda: excess.repeated(12)),
    ],
)
def test_large_rows_are_built_a_few_at_a_time(tmp_path, monkeypatch, write):
    write(tmp_path / "rows")
    sizes, batch_rows = [], arrow._batch_rows
    monkeypatch.setattr(arrow, "_batch_rows", lambda largest: sizes.append(batch_rows(largest)) or sizes[-1])
    assert records(tmp_path / "rows") == [{"text": excess.LONG}] * 12 and max(sizes) <= 4


def test_every_kind_of_arrow_column_is_measured_and_read(tmp_path):
    columns = {
        "view": pa.array(["a long enough text", None, "b"], pa.string_view()),
        "coded": pa.array(["a", None, "a"]).dictionary_encode(),
        "lists": pa.array([[["a"], []], None, [None]], pa.large_list(pa.list_(pa.large_string()))),
        "pairs": pa.array([[1, 2], [3, 4], [5, 6]], pa.list_(pa.int8(), 2)),
        "map": pa.array([{"a": "b"}, {}, None], pa.map_(pa.string(), pa.string())),
        "bytes": pa.array([b"ab", None, b"cd"], pa.binary(2)),
        "a.b": pa.array([{"c": "d"}, None, {"c": "e"}]),
        "nothing": pa.nulls(3),
    }
    pq.write_table(table := pa.table(columns), tmp_path / "a.parquet")
    assert records(tmp_path / "a.parquet") == table.to_pylist(maps_as_pydicts="strict")
    columns["runs"] = pa.RunEndEncodedArray.from_arrays([2, 3], ["a", "b"])
    columns["either"] = pa.UnionArray.from_sparse(
        pa.array([0, 1, 0], pa.int8()), [columns["view"], pa.array([1, 2, 3])]
    )
    table = pa.table(columns)
    for open_writer in (pa.ipc.new_file, pa.ipc.new_stream):
        with open_writer(tmp_path / "a", table.schema, options=pa.ipc.IpcWriteOptions(compression="lz4")) as writer:
            writer.write_table(table, max_chunksize=2)
        assert records(tmp_path / "a") == table.to_pylist(maps_as_pydicts="strict")


def test_zstd_files_of_several_frames_are_found_and_read_and_a_cut_one_is_refused(tmp_path):
    rows = [{"text": os.urandom(500).hex()} for _ in range(300)]
    frames = b"".join(pa.compress(json.dumps(row).encode() + b"\n", "zstd", asbytes=True) for row in rows)
    (tmp_path / "a.jsonl.zst").write_bytes(b"\x50\x2a\x4d\x18\x01\0\0\0x" + frames)
    pq.write_table(pa.Table.from_pylist(rows), sink := pa.BufferOutputStream())
    (tmp_path / "b.parquet.zstd").write_bytes(pa.compress(sink.getvalue(), "zstd", asbytes=True))
    assert [records(path) for path in find_source(str(tmp_path)).files] == [rows, rows]
    (tmp_path / "a.jsonl.zst").write_bytes(frames[:-9])
    with pytest.raises(UnreadableFileError, match="damaged or cut short"):
        records(tmp_path / "a.jsonl.zst")


def test_the_widest_table_keeps_every_column_under_short_names(tmp_path):
    header = ["prompt", "completion", "n" * 100_000, *["same"] * (limits.MAX_COLUMNS - 3)]
    (tmp_path / "a.csv").write_text(",".join(header) + "\n" + ",".join(map(str, range(len(header)))) + "\n")
    [row] = records(tmp_path / "a.csv")
    assert list(row.values()) == list(map(str, range(len(header)))) and sum(map(len, row)) < 15 * len(header)


def test_a_table_whose_first_rows_are_all_bad_does_not_lose_the_rest_in_silence(tmp_path):
    (tmp_path / "a.csv").write_text('"a"b\n' * 40 + "prompt,completion\nQ,A\n")
    with pytest.raises(UnreadableFileError, match="none of the first 40 rows"):
        records(tmp_path / "a.csv")


def test_quotes_that_never_close_end_the_reading(tmp_path, monkeypatch):
    monkeypatch.setattr("instep.data.readers.tables.MAX_ROW_CHARACTERS", 100_000)
    (tmp_path / "a.csv").write_text("prompt,completion\n" + "Q,A\n" * 50 + 'a","b\n' * 2_000)
    with pytest.raises(UnreadableFileError, match="quotes are left open"):
        records(tmp_path / "a.csv")


def test_a_sheets_empty_far_cells_cost_no_columns_and_a_row_of_shared_texts_is_measured(tmp_path):
    rows = "".join(f'<row>{cell}<c r="XFD1"/></row>' for cell in [excess.SHARED, *["<c><v>7</v></c>"] * 400])
    excess.workbook(rows + '<row r="100000"/>')(tmp_path / "a.xlsx")
    assert records(tmp_path / "a.xlsx") == [{"text": "7"}] * 400
    excess.workbook(f"<row>{excess.SHARED}</row><row>{excess.SHARED * 2}</row>", excess.LONG)(tmp_path / "a.xlsx")
    assert [type(row) for row in records(tmp_path / "a.xlsx")] == [BadRowError]


def test_each_name_of_the_widest_table_is_worked_out_once():
    row = {"prompt": "Q"} | {f"Column {number}": "" for number in range(limits.MAX_COLUMNS - 1)}
    reader = ExampleReader(ColumnMap.parse({}))
    reader.read_prompt(row)
    misses = plain_name.cache_info().misses
    reader.read_prompt(row)
    assert plain_name.cache_info().misses == misses
