import bz2
import csv
import datetime
import gzip
import io
import json
import lzma

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from instep.charset import _BLOCK_BYTES, read_text
from instep.data.prompts import read_prompts
from instep.data.readers import json_rows
from instep.data.readers.files import DataFile
from instep.data.schema.cells import as_text
from instep.data.schema.columns import ColumnMap
from instep.data.schema.limits import MAX_DEPTH, MAX_ROW_CHARACTERS
from instep.data.schema.records import UnreadableFileError
from instep.errors import InputError
from tests.data.kit import Run, assistant, records, user

ROWS = [
    {"prompt": "Bond's number?", "completion": "007"},
    {"prompt": 'Version, "quoted"; café', "completion": "1.10"},
    {"prompt": "Two\nlines – naïve", "completion": "no"},  # noqa: RUF001
]
GOOD = '{"prompt": "Q", "completion": "A"}\n'


def as_csv(rows, **dialect):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), **{"lineterminator": "\n"} | dialect)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


WRITERS = {
    "jsonl": lambda rows: "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows),
    "json": lambda rows: json.dumps(rows, ensure_ascii=False, indent=2),
    "ndjson": lambda rows: "\n".join(json.dumps(row, indent=4) for row in rows),
    "csv": as_csv,
    "tsv": lambda rows: as_csv(rows, delimiter="\t"),
    "yaml": lambda rows: yaml.safe_dump(rows, allow_unicode=True),
}
SAVERS = {
    "utf-8": str.encode,
    "marked": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "utf-16-unmarked": lambda text: text.encode("utf-16-le"),
    "windows": lambda text: text.replace("\n", "\r\n").encode("cp1252"),
    "old-mac": lambda text: text.replace("\n", "\r").encode(),
    "blank-lines": lambda text: f"\n\n{text}\n  \n\n".encode(),
    "gzip": lambda text: gzip.compress(text.encode("utf-16")),
    "bzip2": lambda text: bz2.compress(text.encode()),
    "xz": lambda text: lzma.compress(text.encode(), preset=0),
    "zstd": lambda text: pa.compress(text.encode("utf-16"), "zstd", asbytes=True),
}


@pytest.fixture(scope="module")
def save(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")

    def save(name, content):
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return folder / name

    return save


def texts(path, **columns):
    return [{key.strip().lower(): as_text(cell, "") for key, cell in row.items()} for row in records(path, **columns)]


@pytest.mark.parametrize("saver", SAVERS)
@pytest.mark.parametrize("suffix", WRITERS)
def test_a_file_reads_the_same_however_it_was_saved(save, suffix, saver):
    assert texts(save(f"rows.{suffix.upper()}", SAVERS[saver](WRITERS[suffix](ROWS)))) == ROWS


AWKWARD = [*"\"',;|\t\n\\{}[]#:- ", "007", "1.10", "null", "prompt", "é", "猫", "\u2028", "\x85", "//", "```"]
CELLS = st.lists(st.sampled_from([*AWKWARD, "word"]), min_size=1, max_size=6).map(
    lambda parts: f"{''.join(parts)}.".strip(" ")
)
TABLES = st.lists(st.fixed_dictionaries({"prompt": CELLS, "completion": CELLS}), min_size=1, max_size=5)


@settings(max_examples=150)
@given(rows=TABLES, suffix=st.sampled_from(["jsonl", "json", "ndjson", "yaml"]), chunk=st.integers(1, 60))
def test_any_rows_survive_json_and_yaml_wherever_the_chunks_end(save, rows, suffix, chunk):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_rows, "_CHUNK", chunk)
        text = yaml.safe_dump(rows) if suffix == "yaml" else WRITERS[suffix](rows)
        assert texts(save(f"any.{suffix}", text)) == rows


@settings(max_examples=150)
@given(
    rows=TABLES,
    separator=st.sampled_from(",;\t|"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    title=st.sampled_from(["", "Questions, answers\n\n", "Exported;today\nUser;someone\n"]),
)
def test_any_rows_survive_any_separator(save, rows, separator, quoting, title):
    assert texts(save("any.csv", title + as_csv(rows, delimiter=separator, quoting=quoting))) == rows


@settings(max_examples=200)
@given(suffix=st.sampled_from(list(WRITERS)), at=st.integers(0, 150), cut=st.integers(0, 9), junk=st.binary(max_size=3))
def test_damage_gives_rows_or_a_refusal_and_never_a_crash(save, suffix, at, cut, junk):
    content = WRITERS[suffix](ROWS).encode()
    try:
        found = records(save(f"damaged.{suffix}", content[:at] + junk + content[at + cut :]))
    except UnreadableFileError as error:
        assert str(error).endswith(".")
    else:
        assert found


@pytest.mark.parametrize(
    "text",
    [
        "prompt,completion\nQ,A\n,\n\nR,B\n,\n",
        'Prompt , Completion\nQ , A\n"R", "B"',
        "prompt,completion,\n Q ,A,\nR,B,\n",
        "sep=^\nprompt^completion\nQ^A\nR^B\n",
        "My questions,\n,\nprompt,completion\nQ,A\nR,B\n",
        "prompt,completion\nQ,A\n\ufeffprompt,completion\nR,B\n",
        "```csv\nprompt,completion\nQ,A\nR,B\n```\n",
        '// made today\n[{"prompt": "Q", "completion": "A",}, /* next */ {"prompt": "R", "completion": "B"},]',
        '```json\n{"prompt": "Q", "completion": "A"}{"prompt": "R", "completion": "B"},\n```',
        '{"version": 1, "data": [{"prompt": "Q", "completion": "A"}, {"prompt": "R", "completion": "B"}]}',
        '{"prompt": {"0": "Q", "1": "R"}, "completion": {"0": "A", "1": "B"}}',
        '{"columns": ["prompt", "completion"], "index": [0, 1], "data": [["Q", "A"], ["R", "B"]]}',
        '{"questions": [{"prompt": "Q", "completion": "A"}, {"prompt": "R", "completion": "B"}]}',
        '{"prompt": ["Q", "R"], "completion": ["A", "B"]}',
        '{"x": {"prompt": "Q", "completion": "A"}, "y": {"prompt": "R", "completion": "B"}}',
    ],
)
def test_liberties_that_people_and_programs_take(save, text):
    path = save("liberal.json" if "{" in text else "liberal.csv", text)
    assert texts(path) == [{"prompt": "Q", "completion": "A"}, {"prompt": "R", "completion": "B"}]


def test_cells_stay_text(save):
    expected = [{"prompt": "007", "completion": "1.10"}, {"prompt": "no", "completion": "12:30"}]
    assert texts(save("a.yaml", "- prompt: 007\n  completion: 1.10\n- {prompt: no, completion: 12:30}")) == expected
    assert (
        texts(save("b.yml", "---\nprompt: 007\ncompletion: 1.10\n---\nprompt: no\ncompletion: 12:30\n---\n"))
        == expected
    )
    assert texts(save("a.jsonl", '{"prompt": "007", "completion": 1.10}')) == expected[:1]
    assert texts(save("a.csv", "prompt,completion\nNA,    return 1\n")) == [
        {"prompt": "NA", "completion": "    return 1"}
    ]
    assert texts(save("a.tsv", 'prompt\tcompletion\n"Hi" she said\tA\n')) == [
        {"prompt": '"Hi" she said', "completion": "A"}
    ]
    assert texts(save("one.csv", "text\nOne, two\nThree\n")) == [{"text": "One, two"}, {"text": "Three"}]


def test_stray_quotes_in_tsv_never_merge_rows_in_silence(save):
    with pytest.raises(InputError, match=r"line 2: its quotes join 2 lines"):
        Run(save("inches.tsv", 'prompt\tcompletion\nWho?\t"Me, he said\nHow long?\t12"\nWhy?\tSo\n'))
    quoted = save("code.tsv", 'prompt\tcompletion\nCode?\t"def f():\n\treturn"\n')
    assert Run(quoted).trained() == [["def f():\n\treturn</s>"]]


def test_replies_that_an_unpaired_preference_set_marks_as_bad_are_not_trained(save):
    done = Run(save("kto.csv", "prompt,completion,label\nWhy?,Rude,False\nWhy?,Kind,True\n"))
    assert len(done.rows) == 1 and done.trained() == [["Kind</s>"]] and "marks the reply as a bad one" in done.notices


def test_a_table_with_no_header_needs_columns_and_keeps_its_first_row(save):
    path = save("bare.csv", "A title\nWhy?;answer\nHow?;So\nWhen?;Now\n")
    with pytest.raises(InputError, match="--columns prompt=1 completion=2"):
        Run(save("bare2.csv", "Why?;Because\nHow?;So\n"))
    done = Run(path, columns={"prompt": 1, "completion": 2})
    assert [done.trained(row) for row in range(3)] == [[["answer</s>"]], [["So</s>"]], [["Now</s>"]]]
    assert "Found no header" in done.notices and "Passed over 1 line" in done.notices
    assert len(Run(save("headed.csv", as_csv(ROWS)), columns={"prompt": 2, "completion": 1}).rows) == 3


@pytest.mark.parametrize(
    "text",
    [
        "question,answer,kind,by\nQ,A,problem,assistant\nR,B,other,nobody\n",
        "text,kind,by\nT,other,nobody\nU,question,assistant\nV,question,assistant\n",
    ],
)
def test_cells_that_spell_column_names_are_not_the_header(save, text):
    assert records(save("kinds.csv", text)) == list(csv.DictReader(io.StringIO(text)))


def test_a_comma_in_every_sentence_is_not_the_separator(save):
    rows = records(save("commas.csv", "Hi, you;A\nSo, what;B\n"), prompt="1", completion="2")
    assert rows == [{"1": "Hi, you", "2": "A"}, {"1": "So, what", "2": "B"}]


def test_conversations_and_questions_inside_one_object(save):
    chat = [user("Q"), assistant("A")]
    assert records(save("a.json", json.dumps({"data": [chat, chat]}))) == [chat, chat]
    rows = [{"messages": chat}] * 2
    assert records(save("a.json", json.dumps({"conversations": rows}))) == rows
    one = {"conversation": [{"human": "Q", "assistant": "A"}] * 2}
    assert records(save("a.json", json.dumps(one))) == [one]
    questions = [{"question": "Q", "answers": [{"text": "A", "answer_start": 0}]}, {"question": "R", "answers": []}]
    squad = {"version": "v2.0", "data": [{"title": "T", "paragraphs": [{"context": "C", "qas": questions}]}]}
    done = Run(save("squad.json", json.dumps(squad)))
    assert done.trained() == [["A</s>"]] and "C\n\nQ" in done.texts()[0] and "Skipped 1 row" in done.notices


def test_parquet_cells_of_other_types_are_text(tmp_path):
    table = pa.table({"prompt": ["café".encode()], "input": [float("nan")], "output": pa.array([0.1], pa.float32())})
    pq.write_table(table, tmp_path / "a.parquet")
    assert texts(tmp_path / "a.parquet") == [{"prompt": "café", "input": "", "output": "0.1"}]


def test_a_workbook_rounds_and_writes_money_and_times_as_excel_does(tmp_path):
    cases = [
        (2.5, "0", "3"),
        (1.005, "0.00_ ", "1.01"),
        (-7, "000", "-007"),
        (1234.1, '"$"#,##0.00', "$1,234.10"),
        (-1.1, '"$"#,##0.00_);[Red]\\("$"#,##0.00\\)', "($1.10)"),
        (1.1, "#,##0.00\\ [$€-407]", "1.10 €"),
        (1500, "0.00E+00", "1500"),
        (datetime.time(9, 30), "h:mm", "9:30"),
    ]
    workbook = openpyxl.Workbook()
    workbook.active.append(["text"])
    for row, (value, number_format, _) in enumerate(cases, 2):
        workbook.active.cell(row, 1, value).number_format = number_format
    workbook.save(tmp_path / "a.xlsx")
    assert records(tmp_path / "a.xlsx") == [{"text": shown} for *_, shown in cases]


def test_plain_text_and_what_hides_under_its_name(save):
    path = save("a.txt", "One, two\r\nThree, four\n\n \nFive\n")
    assert [row["text"] for row in records(path)] == ["One, two", "Three, four", "Five"]
    assert [row["text"] for row in records(path, "paragraph")] == ["One, two\nThree, four", "Five"]
    assert [row["text"] for row in records(path, "file")] == ["One, two\nThree, four\n\n \nFive"]
    assert texts(save("excel.txt", WRITERS["tsv"](ROWS).encode("utf-16"))) == ROWS
    assert texts(save("no-extension", WRITERS["jsonl"](ROWS))) == ROWS


def test_lines_that_are_lists_of_turns_are_rows(save):
    chat = [user("Q"), assistant("A")]
    assert records(save("chats.jsonl", f"{json.dumps(chat)}\n" * 2)) == [chat, chat]
    assert records(save("chats.json", json.dumps([chat, chat]))) == [chat, chat]


def test_parquet_and_arrow_forget_the_nulls_that_their_types_added(tmp_path):
    rows = [{"messages": [assistant("A", tool_calls=[{"name": "f", "arguments": {key: 1}}])]} for key in "ab"] * 200
    table = pa.Table.from_pylist(rows)
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=150)
    for name, open_writer in (("a.arrow", pa.ipc.new_stream), ("a.feather", pa.ipc.new_file)):
        with open_writer(tmp_path / name, table.schema) as writer:
            writer.write(table)
    for path in tmp_path.iterdir():
        assert records(path) == rows
        path.write_bytes(path.read_bytes()[:-600])
        with pytest.raises(UnreadableFileError):
            records(path)


def test_json_inside_an_arrow_column_is_parsed(tmp_path):
    stored = pa.ExtensionArray.from_storage(pa.json_(), pa.array(['{"a": null}']))
    table = pa.table({"text": ['{"a": 1}'], "tool": pa.StructArray.from_arrays([stored], ["properties"])})
    pq.write_table(table, tmp_path / "a.parquet")
    assert records(tmp_path / "a.parquet") == [{"text": '{"a": 1}', "tool": {"properties": {"a": None}}}]


def test_a_workbook_reads_as_it_shows(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Read me first"])
    sheet = workbook.create_sheet("Rows")
    for row in (
        ["Title"],
        [],
        ["Prompt", "Completion"],
        [7, 1.1],
        ["a_x000D_\nb", 0.25],
        [],
        [0.1 + 0.2],
        ["#NAME?", 1],
    ):
        sheet.append(row)
    sheet["A4"].number_format, sheet["B4"].number_format, sheet["B5"].number_format = "000", "0.00", "0%"
    workbook.save(tmp_path / "a.xlsx")
    *rows, broken = records(tmp_path / "a.xlsx")
    assert [list(row.values()) for row in rows] == [["007", "1.10"], ["a\nb", "25%"], ["0.3", ""]]
    assert "A8" in str(broken)
    done = Run(tmp_path / "a.xlsx", skip_bad_rows=True)
    assert done.rows.origin(1).endswith("a.xlsx, row 5") and 'Did not read these sheets: "Sheet"' in done.notices


@pytest.mark.parametrize(
    ("name", "text", "line"),
    [
        ("a.jsonl", GOOD + '\n{"prompt": "Q", "completion": "A\n' + GOOD, 3),
        ("a.jsonl", GOOD + '{"messages": [\n' + GOOD, 2),
        ("a.jsonl", GOOD + "not json\n" + GOOD, 2),
        ("a.jsonl", f"  {GOOD}  {{broken\n  {GOOD}", 2),
        ("a.jsonl", "{broken\n" + GOOD + GOOD, 1),
        ("a.jsonl", GOOD + GOOD + '{"prompt": "cut', 3),
        ("a.jsonl", GOOD + '{"prompt": "Q", "prompt": "R", "completion": "A"}\n' + GOOD, 2),
        ("a.jsonl", GOOD + '{"text": ' + "[" * 100_000 + "\n" + GOOD, 2),
        ("a.jsonl", GOOD + '{"text": "A", "x": ' + "[" * 70 + "]" * 70 + "}\n" + GOOD, 2),
        ("a.jsonl", (GOOD + '{"text": "é"}\n').encode() + b'{"text": "caf\xe9"}\n', 3),
        ("a.json", f'[\n  {GOOD},\n  {{\n    "prompt": Q\n  }},\n  {GOOD}]', 4),
        ("a.csv", 'prompt,completion\n"Q\nQ",A\nOne, two,A\nQ,A\n', 4),
        ("a.csv", "prompt,completion\nQ,A\nalone\nQ,A\n", 3),
        ("a.csv", 'prompt,completion\nQ,"open\nQ,A\nQ,A\n', 2),
        ("a.yaml", "- {prompt: Q, completion: A}\n- prompt: Q\n  prompt: R\n- {prompt: Q, completion: A}\n", 2),
        ("a.yaml", "- {text: A}\n- text: !important A\n- {text: A}\n", 2),
    ],
    ids=lambda value: ascii(value)[-40:],
)
def test_a_bad_row_is_named_by_its_line_and_costs_no_other_row(save, name, text, line):
    with pytest.raises(InputError, match=rf"{name}, line {line}: .*--skip-bad-rows"):
        Run(save(name, text))
    done = Run(save(name, text), skip_bad_rows=True)
    assert len(done.rows) == 2 and f"{name}, line {line}: " in done.notices


def test_rows_on_one_line_are_named_by_number(save):
    with pytest.raises(InputError, match=r"a\.json, line 1, row 2: "):
        Run(save("a.json", json.dumps([ROWS[0], {"other": 1}])))


HUGE = "a" * (MAX_ROW_CHARACTERS + 1)
ALIASES = "- a0: &a0 [x, x, x, x]\n" + "".join(f"  a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(20))


@pytest.mark.parametrize(
    ("name", "make", "message"),
    [
        ("a.jsonl", lambda: GOOD + f'{{"text": "{HUGE}"}}', "line 2: the row is larger than the limit"),
        ("a.jsonl", lambda: f'{{"messages": [{{"role": "user", "content": "{HUGE}"}}]}}', "larger than the limit"),
        ("a.csv", lambda: f"text\n{HUGE}", "line 2: the row is larger than the limit"),
        ("a.txt", lambda: HUGE, "line 1: the row is larger than the limit"),
        ("a.yaml", lambda: ALIASES, "line 8: with all that it repeats written out"),
        ("a.yaml", lambda: "- " + "[" * 100 + "]" * 100, f"deeper than the limit of {MAX_DEPTH}"),
        ("a.jsonl.gz", lambda: gzip.compress(GOOD.encode() * 100_000) * 300, "unpacks to more than the limit"),
        ("a.jsonl.gz", lambda: gzip.compress(b"\n" * 10_000_000) * 1000, "unpacks to more than the limit"),
        ("a.jsonl.gz", lambda: gzip.compress(GOOD.encode() * 50)[:-12], "damaged or cut short"),
        ("a.json", lambda: "[" + GOOD, "line 1: the list that opens here is never closed"),
        ("a.yaml", lambda: "- prompt: Q\n\tcompletion: A", "line 2: this is not valid YAML"),
        ("a.csv", lambda: bytes(range(256)) * 9, "is not text"),
        ("a.csv", lambda: "text\nжизнь\n".encode("cp1251"), "--encoding"),
        ("a.jsonl", lambda: GOOD.encode("utf-16")[:-1], "cut short, or needs another --encoding"),
        ("a.parquet", lambda: GOOD, "not the Parquet file"),
        ("a.parquet", lambda: "version https://git-lfs.example/spec/v1", "Git LFS pointer"),
        ("a.xlsx", lambda: b"PK\x03\x04 and no more", "workbook can't be read"),
        ("a.jsonl", lambda: "\n", "holds no rows"),
        ("a.csv", lambda: "prompt,completion\n", "holds no rows"),
    ],
)
def test_limits_and_unreadable_files(save, name, make, message):
    with pytest.raises(InputError, match=message):
        Run(save(name, make()))


def test_one_object_that_holds_all_rows_may_be_larger_than_a_row(save):
    rows = [{"text": "a" * 100_000}] * 100
    assert records(save("all.json", json.dumps({"instances": rows}))) == rows


def test_a_guess_at_the_encoding_is_reported(save):
    file = DataFile(save("a.csv", as_csv(ROWS).encode("cp1252")), ColumnMap.parse({}))
    assert len(list(file.records())) == 3 and "Windows-1252" in file.notes[0]


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
@pytest.mark.parametrize("before", [0, 1, _BLOCK_BYTES - 1, _BLOCK_BYTES, 2 * _BLOCK_BYTES - 1, 3_000_000])
@pytest.mark.parametrize("after", ["", " b\n"])
def test_one_accent_is_read_wherever_it_lies(save, encoding, before, after):
    text = "a" * before + "é" + after
    assert read_text(save("late.txt", text.encode(encoding))) == text


@pytest.mark.parametrize("text", ["plain", "\x1b[0m bold", "~{ab~} +AGE-", "<meta charset=cp1252> é", "👩‍💻 猫"])
def test_utf8_is_never_taken_for_another_encoding(save, text):
    file = DataFile(save("a.txt", text), ColumnMap.parse({}))
    assert [row for _, row in file.records()] == [{"text": text}] and not file.notes


@pytest.mark.parametrize("gap", [0, 3 * _BLOCK_BYTES])
def test_a_damaged_byte_does_not_garble_the_utf8_after_it(save, gap):
    content = b'{"text": "caf\xe9"}\n' + b" " * gap + '{"text": "déjà"}\n'.encode()
    done = Run(save("a.jsonl", content), skip_bad_rows=True)
    assert len(done.rows) == 1 and done.texts() == ["déjà</s>"] and "line 1: " in done.notices


@pytest.mark.parametrize(
    ("encoding", "text"), [("cp1251", "жизнь"), ("Shift_JIS", "東京は日本の首都です。"), ("gbk", "北京是首都")]
)
@pytest.mark.parametrize("suffix", ["csv", "jsonl", "yaml"])
def test_another_code_page_is_refused_until_it_is_named(save, encoding, text, suffix):
    path = save(f"a.{suffix}", WRITERS[suffix]([{"prompt": text, "completion": text}]).encode(encoding))
    with pytest.raises(InputError, match="--encoding"):
        Run(path)
    assert Run(path, encoding=encoding).trained() == [[f"{text}</s>"]]
    assert read_prompts([str(path)], encoding=encoding)[0].text == text


def test_a_named_encoding_is_obeyed_with_no_notice(save):
    done = Run(save("a.txt", "café".encode("cp1252")), encoding="windows-1252")
    assert done.texts() == ["café</s>"] and not done.notices
    assert Run(save("a.txt", "café".encode("utf-8-sig")), encoding="UTF8").texts() == ["café</s>"]


@pytest.mark.parametrize("name", ["", "utf-9", "hex", "undefined"])
def test_a_wrong_encoding_name_is_refused(name):
    with pytest.raises(InputError, match="must name a text codec"):
        Run("unused", encoding=name)


def test_read_text(save, tmp_path):
    for saver in ("marked", "utf-16", "utf-16-be", "windows"):
        assert read_text(save("a.yaml", SAVERS[saver]("name: café\nlr: 1\n"))) == "name: café\nlr: 1\n"
    with pytest.raises(InputError, match="line 2: this is neither UTF-8 nor UTF-16"):
        read_text(save("a.yaml", "a: é\n".encode() + b"b: \xe9"))
    with pytest.raises(InputError, match="No such file"):
        read_text(tmp_path / "absent")
