"""Files past each limit, small on disk wherever the format allows, and a reader of them under a cap on memory.

python -m tests.data.excess    # prints the time and memory that each refusal takes
"""

import json
import resource
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from instep.data.readers.files import DataFile
from instep.data.schema.columns import ColumnMap
from instep.data.schema.records import UnreadableFileError

CAP_BYTES = 1_000_000_000
LONG = "a" * 7_500_000
TURNS = '{"role": "user", "content": "a"}, '
REPEATS, UNPACKS, ROW = "with all that it repeats", "unpacks to more than the limit of 250", "the row is larger than"


def repeated(count, text=LONG):
    return pa.DictionaryArray.from_arrays(np.zeros(count, np.int32), [text])


def in_one_list(values):
    return pa.LargeListArray.from_arrays([0, len(values)], values)


def parquet(column, **options):
    options = {"compression": "zstd", "store_schema": False, "dictionary_pagesize_limit": 1 << 30} | options
    return lambda path: pq.write_table(pa.table({"text": column()}), path, write_statistics=False, **options)


def arrow(column, open_writer=pa.ipc.new_file):
    def write(path):
        table = pa.table({"text": column()})
        with open_writer(path, table.schema, options=pa.ipc.IpcWriteOptions(compression="zstd")) as writer:
            writer.write(table)

    return write


def zeros(size):
    """One text of pages that were never touched, and so take no memory."""
    buffers = [None, pa.py_buffer(np.array([0, size], np.int32)), pa.py_buffer(np.zeros(size, np.uint8))]
    return pa.Array.from_buffers(pa.binary(), 1, buffers)


def workbook(rows, shared="text"):
    """A workbook of one sheet, in which a cell `<c t="s"><v>0</v></c>` shows the shared text."""
    main = 'xmlns="http://schemas.openxmlformats.org/spreadsheetml/2006/main"'
    kind = "application/vnd.openxmlformats-officedocument.spreadsheetml"
    links = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"
    parts = {
        "[Content_Types].xml": f'<Types><Override PartName="/xl/workbook.xml" ContentType="{kind}.sheet.main+xml"/>'
        f'<Override PartName="/xl/strings.xml" ContentType="{kind}.sharedStrings+xml"/></Types>',
        "xl/workbook.xml": f'<workbook {main} xmlns:r="{links}"><sheets><sheet name="S" sheetId="1" r:id="s"/>'
        "</sheets></workbook>",
        "xl/_rels/workbook.xml.rels": f'<Relationships><Relationship Id="s" Type="{links}/worksheet" Target="s.xml"/>'
        "</Relationships>",
        "xl/strings.xml": f"<sst {main}><si><t>{shared}</t></si></sst>",
        "xl/s.xml": f"<worksheet {main}><sheetData>{rows}</sheetData></worksheet>",
    }

    def write(path):
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, content in parts.items():
                archive.writestr(name, content)

    return write


def text(*pieces):
    """A file of these pieces. (text, count) stands for a text that many times."""

    def write(path):
        with path.open("w") as file:
            file.writelines(piece if isinstance(piece, str) else piece[0] * piece[1] for piece in pieces)

    return write


def zstd_of_blank_lines(path):
    path.write_bytes(pa.compress(b"\n" * 10_000_000, "zstd", asbytes=True) * 10_000)


SHARED = '<c t="s"><v>0</v></c>'
MERGES = "".join(f"a{n + 1}: &a{n + 1} {{<<: [{f'*a{n}, ' * 9}]}}\n" for n in range(9))
QUESTIONS = "q: &q {question: Q, answer: A}\np: &p {qas: [" + "*q, " * 300 + "]}\nr: &r {paragraphs: [" + "*p, " * 300

FILES = {
    "dictionary.parquet": (parquet(lambda: repeated(256)), REPEATS),
    "dictionary-with-schema.parquet": (parquet(lambda: repeated(256), store_schema=True), REPEATS),
    "row-groups.parquet": (parquet(lambda: repeated(2_000, "a" * 100_000), row_group_size=100), REPEATS),
    "nested.parquet": (parquet(lambda: in_one_list(pa.StructArray.from_arrays([repeated(999)], ["a"]))), REPEATS),
    "nulls.parquet": (parquet(lambda: in_one_list(pa.nulls(5_000_000))), REPEATS),
    "compressed.parquet": (parquet(lambda: zeros(260_000_000), use_dictionary=False), UNPACKS),
    "dictionary.arrow": (arrow(lambda: repeated(256)), REPEATS),
    "runs.arrow": (arrow(lambda: pa.RunEndEncodedArray.from_arrays([256], [LONG])), REPEATS),
    "views.arrow": (arrow(lambda: pa.ListViewArray.from_arrays([0] * 256, [1] * 256, [LONG])), REPEATS),
    "nulls.arrow": (arrow(lambda: in_one_list(pa.Array.from_buffers(pa.null(), 2 * 10**9, [None]))), REPEATS),
    "compressed.feather": (arrow(lambda: zeros(1_100_000_000)), UNPACKS),
    "compressed.arrow": (
        arrow(lambda: pa.DictionaryArray.from_arrays([0], zeros(300_000_000)), pa.ipc.new_stream),
        UNPACKS,
    ),
    "blank.jsonl.zst": (zstd_of_blank_lines, UNPACKS),
    "shared.xlsx": (workbook(f"<row>{SHARED}</row>" * 256, LONG), REPEATS),
    "shared-in-a-row.xlsx": (workbook(f"<row>{SHARED}</row>" + f"<row>{SHARED * 999}</row>", LONG), REPEATS),
    "far-row.xlsx": (workbook(f'<row>{SHARED}</row><row r="2000000000">{SHARED}</row>'), "limit of 1,048,576 rows"),
    "far-column.xlsx": (workbook('<row><c r="XFD1" t="s"><v>0</v></c></row>' * 2_000), REPEATS),
    "questions.yaml": (text(QUESTIONS, "]}\ndata: [", ("*r, ", 300), "]\n"), REPEATS),
    "rows.yaml": (text("- &r {text: ", ("a", 100_000), "}\n", ("- *r\n", 100_000)), REPEATS),
    "merges.yaml": (text("a0: &a0 {text: a}\n", MERGES), REPEATS),
    "long-text.yaml": (text("- text: ", ("a", 9_000_000)), ROW),
    "context.json": (
        text(
            '{"data": [{"paragraphs": [{"context": "',
            ("a", 10**6),
            '", "qas": [',
            ('{"question": "Q"},', 10**4),
            "]}]}]}",
        ),
        REPEATS,
    ),
    "wide.csv": (text(",".join(f"c{n}" for n in range(100_000)), "\n"), "100,000 columns, and the limit is 20,000"),
    "long-header.csv": (text(("name,", 2_000_000)), ROW),
}

# These are large on disk, or take a second or more to refuse.
SLOW_FILES = {
    "turns.jsonl": (text('{"messages": [', (TURNS, 5_800_000), "]}\n"), ROW),
    "turns-after-tools.jsonl": (text('{"tools": [{"name": "f"}], "dialog": [', (TURNS, 5_800_000), "]}\n"), ROW),
    "turns-in-a-row.json": (text('{"data": [{"text": "a"}, {"messages": [', (TURNS, 5_800_000), "]}]}"), ROW),
    "holder.json": (text('{"data": [', ('{"text": "a"}, ', 14_000_000), "]}"), "limit of 200,000,000 characters"),
    "turns.yaml": (text("messages:\n", ("- {role: user, content: a}\n", 7_000_000)), ROW),
    "open-quotes.csv": (text("prompt,completion\n", ("Q,A\n", 50), ('a","b\n', 200_000)), "quotes are left open"),
}


def refusals(paths):
    """For each file, the message that ends its reading, and the seconds and peak bytes of the process by then."""
    command = [sys.executable, "-m", "tests.data.excess", *map(str, paths)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, cwd=Path(__file__).parents[2])
    assert done.returncode == 0, done.stdout + done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


def _read_under_cap(paths):
    import psutil

    pa.set_memory_pool(pa.system_memory_pool())  # The default one reserves a gigabyte of addresses.
    pa.set_cpu_count(1)
    cap = psutil.Process().memory_info().vms + CAP_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    for path in paths:
        message, start = "", time.process_time()
        try:
            for _ in DataFile(Path(path), ColumnMap.parse({})).records():
                pass
        except UnreadableFileError as error:
            message = str(error)
        peak = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM"))
        print(json.dumps([message, time.process_time() - start, int(peak.split()[1]) * 1024]), flush=True)


def _report():
    for name, (write, expected) in (FILES | SLOW_FILES).items():
        with tempfile.TemporaryDirectory() as folder:
            write(path := Path(folder, name))
            [(message, seconds, peak)] = refusals([path])
            verdict = "" if expected in message else f"not refused as expected: {message}"
            print(f"{name:32}{path.stat().st_size:>13,} B {seconds:5.1f} s {peak / 1e9:5.2f} GB  {verdict}", flush=True)


if __name__ == "__main__":
    _read_under_cap(sys.argv[1:]) if sys.argv[1:] else _report()
