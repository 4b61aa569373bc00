import json
import multiprocessing
import os
import re
import shutil
import signal
import sys
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pyarrow as pa
import pytest

from instep.data import cache
from instep.data.config import DataConfig
from instep.data.tokenized.build import StoreBuilder
from instep.data.tokenized.store import StoreWriter
from instep.errors import InputError
from tests.data import templates as t
from tests.data.kit import Run, write_rows


def numbered(count, name="row", prompts=None):
    return [{"prompt": f"{name} {n % (prompts or count)}", "completion": f"{name}{n}"} for n in range(count)]


def replies(done, rows):
    return [done.tokenizer.decode(one.ids[one.weights > 0].tolist())[:-4] for n in range(len(rows)) for one in rows[n]]


def write_arrow(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    table = pa.Table.from_pylist(rows)
    with pa.ipc.new_stream(path, table.schema) as writer:
        writer.write(table)


@pytest.mark.parametrize(
    ("rows", "share", "held"),
    [(99, None, 0), (200, None, 10), (200, 0, 0), (10, 0.01, 1), (6000, None, 256), (4, 0.99, 3)],
)
def test_how_many_rows_are_held_out(run, rows, share, held):
    done = run(numbered(rows), eval_share=share)
    assert (len(done.rows), len(done.prepared.held_out)) == (rows - held, held)
    assert done.rows.origin(len(done.rows) - 1).endswith(f"line {int(replies(done, done.rows)[-1][3:]) + 1}")


def test_the_split_depends_on_seed_and_contents_alone_and_keeps_prompts_whole(run):
    def held(rows, seed):
        done = run(rows, eval_share=0.2, seed=seed)
        assert sorted(replies(done, done.rows) + replies(done, done.prepared.held_out)) == sorted(
            row["completion"] for row in rows
        )
        return {int(reply[3:]) for reply in replies(done, done.prepared.held_out)}

    rows = numbered(100, prompts=25)
    assert held(rows, 1) == held(rows[::-1], 1) != held(rows, 2)
    assert list(Counter(row % 25 for row in held(rows, 1)).values()) == [4] * 5
    assert "Held nothing out" in run(numbered(10, prompts=1), eval_share=0.5).notices


@pytest.mark.parametrize(
    ("overlong", "words", "notice"),
    [
        ("cut", 49, "Cut 2 rows to --max-length 10, which leaves out 80 tokens, 76.2% of all"),
        ("drop", 49, "Skipped 2 rows longer than --max-length 10, which leaves out 100 tokens, 95.2% of all"),
        ("cut", 50_000, "which leaves out about 99,9"),
    ],
)
def test_the_tokens_that_long_documents_lose_are_counted(run, small_batches, overlong, words, notice):
    long, short = {"text": " Hello" * words}, {"text": " Hello" * 4}  # A token a word, and the end token.
    assert notice in run([long, short, long], max_length=10, overlong=overlong).notices


def test_the_tokens_of_turns_that_are_never_rendered_are_estimated(run):
    turns = [{"role": role, "content": " Hello" * 99} for role in ("user", "assistant") * 200]
    whole = run([turns[:2]], t.PHI).rows.lengths[0] * 200
    notice = re.search(r"leaves out about ([\d,]+) tokens", run([turns], t.PHI, max_length=150).notices)
    assert int(notice[1].replace(",", "")) == pytest.approx(whole - 150, rel=0.1)


def test_evaluation_data_replaces_the_share_and_its_overlap_is_reported(run, tmp_path):
    evaluation = write_rows(tmp_path / "eval.jsonl", numbered(2) + numbered(3, "new"))
    done = run(numbered(200), eval_data=evaluation, eval_share=None)
    assert (len(done.rows), len(done.prepared.held_out)) == (200, 5)
    assert "the prompt of 2 evaluation rows of 5" in done.notices


def test_sources_are_mixed_by_weight_after_rows_are_held_out(tmp_path):
    files = [write_rows(tmp_path / f"{name}.jsonl", numbered(count, name)) for name, count in (("a", 90), ("b", 18))]
    done = Run(files, mix=(2, 1), eval_share=0.1)
    seen = Counter(replies(done, done.rows))
    by_source = Counter(reply[0] for reply in seen.elements())
    assert by_source["b"] == round(by_source["a"] / 2) and len(seen) == 97
    assert {count for reply, count in seen.items() if reply[0] == "b"} == {2, 3}
    assert not seen.keys() & set(replies(done, done.prepared.held_out)) and "To meet --mix" in done.notices
    with pytest.raises(InputError, match="more than 1,000 times"):
        Run(files, mix=(1, 1e9))


def test_folders_and_globs_are_read_in_name_order(tmp_path):
    (tmp_path / "more [1]").mkdir()
    write_rows(tmp_path / "more [1]" / "train-2.jsonl", numbered(1, "c"))
    write_rows(tmp_path / "test.jsonl", numbered(1, "held"))
    write_rows(tmp_path / "b.jsonl", numbered(1, "b"))
    (tmp_path / "a.csv").write_text("prompt,completion\nQ,a0\n")
    for name in ("README.md", ".DS_Store", "~$a.xlsx", "plot.png"):
        (tmp_path / name).write_text("not data")
    done = Run(tmp_path)
    assert replies(done, done.rows) == ["a0", "b0", "c0"] and done.rows.origin(0) == f"{tmp_path}/a.csv, line 2"
    assert "Left out 2 files" in done.notices and '"plot.png", "test.jsonl"' in done.notices
    done = Run([f"{tmp_path}/*.jsonl", f"{tmp_path}/more [1]/train-2.jsonl"])
    assert replies(done, done.rows) == ["b0", "held0", "c0"]


def test_a_saved_datasets_folder(tmp_path):
    (tmp_path / "dataset_dict.json").write_text('{"splits": ["train", "test"]}')
    for split in ("train", "test"):
        write_arrow(tmp_path / split / "data-0.arrow", numbered(2, split))
        write_arrow(tmp_path / split / "cache-0.arrow", numbered(1, "stale"))
        (tmp_path / split / "state.json").write_text(json.dumps({"_data_files": [{"filename": "data-0.arrow"}]}))
    done = Run(tmp_path, eval_data=tmp_path / "test")
    assert replies(done, done.rows) + replies(done, done.prepared.held_out) == ["train0", "train1", "test0", "test1"]


def test_hub_names_go_through_datasets_and_mistyped_paths_do_not(tmp_path, monkeypatch):
    write_arrow(tmp_path / "kept" / "part.arrow", numbered(2))
    asked = []

    def load_dataset(name, subset, split):
        asked.append((name, subset, split))
        return SimpleNamespace(cache_files=[{"filename": str(tmp_path / "kept" / "part.arrow")}])

    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "datasets", SimpleNamespace(load_dataset=load_dataset))
    assert Run(["owner/name", "hf:owner/name/main:test"]).rows.origin(3) == "hf:owner/name/main:test, row 2"
    for path in ("data/chats.jsonl", "kept/prat", "chats", "./a/b"):
        with pytest.raises(InputError, match="There is no data file or folder"):
            Run(path)
    assert asked == [("owner/name", None, "train"), ("owner/name", "main", "test")]
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(InputError, match=r"instep\[datasets\]"):
        Run("owner/name")


def test_sources_that_are_not_there(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "empty").mkdir()
    (tmp_path / "chats.jsonl").touch()
    cases = {
        "chat.jsonl": "Did you mean chats.jsonl",
        "*.csv": "No data file matches",
        "empty": "no data files",
        "pipe": "pipe or a device",
    }
    for name, message in cases.items():
        with pytest.raises(InputError, match=message):
            Run(tmp_path / name)


@pytest.mark.parametrize(
    "settings",
    [
        {"data": ()},
        {"mix": (1, 2)},
        {"mix": 0},
        {"eval_share": 1},
        {"eval_share": 0.1, "eval_data": "b"},
        {"max_length": 1},
        {"train_on": "all"},
        {"eos_token": ""},
        {"template_args": {"messages": 1}},
    ],
    ids=str,
)
def test_bad_settings_are_named_by_their_flag(settings):
    with pytest.raises(InputError, match="--" + next(iter(settings)).replace("_", "-")):
        DataConfig(**{"model": "m", "data": "a"} | settings)


@pytest.fixture
def builds(tmp_path, monkeypatch):
    """An empty cache, and a file that gains a line for each build by any process."""
    monkeypatch.setenv("INSTEP_CACHE", str(tmp_path / "cache"))
    log, build = tmp_path / "builds", StoreBuilder.build
    log.touch()

    def logged(*arguments):
        with log.open("a") as file:
            file.write("built\n")
        build(*arguments)

    monkeypatch.setattr(StoreBuilder, "build", logged)
    return lambda: len(log.read_text().splitlines())


def test_the_cache_follows_contents_and_not_paths(tmp_path, builds):
    first = write_rows(tmp_path / "first.jsonl", [*numbered(2), {"text": ""}])
    done, moved = Run(first), Run(shutil.copy(first, tmp_path / "moved.jsonl"), seed=5, date="2001-01-01")
    assert builds() == 1 and moved.prepared.digests == done.prepared.digests and moved.texts(1) == done.texts(1)
    assert "moved.jsonl, line 3" in moved.notices and "first.jsonl" not in moved.notices

    status = first.stat()
    first.write_text(first.read_text().replace("row1", "new1"))
    os.utime(first, ns=(status.st_atime_ns, status.st_mtime_ns))
    changed = Run(first)
    assert changed.trained(1) == [["new1</s>"]] and changed.prepared.digests != done.prepared.digests


def test_the_digest_covers_evaluation_data_and_each_files_part(tmp_path):
    a, b, c = (write_rows(tmp_path / f"{name}.jsonl", numbered(1, name)) for name in "abc")
    runs = [Run([a, b]), Run([b, a]), Run(a, eval_data=b), Run(a, eval_data=c), Run(b, eval_data=a)]
    assert len({tuple(done.prepared.digests.values()) for done in runs}) == 5


def test_the_cache_key_covers_each_module_that_reads_or_words_a_store(monkeypatch):
    read = []
    monkeypatch.setattr(Path, "read_bytes", lambda path: read.append(path.as_posix()) or b"")
    cache._code.__wrapped__()
    for module in ("charset", "text", "data/prepare", "data/readers/xlsx", "data/chat/render", "data/tokenized/store"):
        assert any(path.endswith(f"instep/{module}.py") for path in read)


def test_the_cache_follows_tokenizer_template_and_settings(tmp_path, builds):
    path = write_rows(tmp_path / "rows.jsonl", numbered(2))
    changes = [
        {},
        {"template": t.PHI},
        {"adds_start": True},
        {"max_length": 99},
        {"train_on": "last"},
        {"overlong": "drop"},
    ]
    changes += [
        {"system_prompt": "S"},
        {"template_args": {"a": 1}},
        {"columns": {"text": "prompt"}},
        {"kind": "prompts"},
        {"encoding": "cp1251"},
    ]
    for count, change in enumerate(changes, 1):
        Run(path, **change)
        assert builds() == count


@pytest.mark.parametrize("name", ["ids", "rows", "summary.json"])
def test_a_damaged_cache_is_built_again(tmp_path, builds, name):
    path = write_rows(tmp_path / "rows.jsonl", numbered(3))
    expected = Run(path).texts(2)
    [damaged] = tmp_path.glob(f"cache/data/*/{name}")
    os.truncate(damaged, 8)
    assert Run(path).texts(2) == expected and builds() == 2


def test_an_unwritable_cache_costs_only_time(tmp_path, monkeypatch, caplog):
    path = write_rows(tmp_path / "rows.jsonl", numbered(2))
    monkeypatch.setenv("INSTEP_CACHE", str(path))
    monkeypatch.setattr("instep.data.cache.notice", (notices := []).append)
    assert Run(path).trained(1) == [["row1</s>"]] and "Can't write the data cache" in notices[0]


def test_a_file_that_changes_while_it_is_read_is_not_cached(tmp_path, builds, monkeypatch):
    path, finish = write_rows(tmp_path / "rows.jsonl", numbered(2)), StoreWriter.finish
    monkeypatch.setattr(StoreWriter, "finish", lambda *arguments: (finish(*arguments), write_rows(path, numbered(3))))
    with pytest.raises(InputError, match="changed while it was being read"):
        Run(path)
    assert not list(tmp_path.glob("cache/data/*/"))


@pytest.fixture
def small_batches(monkeypatch):
    monkeypatch.setattr("instep.data.tokenized.build._BATCH_BYTES", 500)
    monkeypatch.setattr("instep.data.tokenized.workers.worker_count", lambda: 3)


def test_workers_give_the_result_of_one_process(tmp_path, monkeypatch, small_batches):
    path = write_rows(tmp_path / "rows.jsonl", [row | {f"extra{n}": 1} for n, row in enumerate(numbered(300))])
    path.write_text(path.read_text() + '{broken\n{"prompt": "Q", "completion": 1.10}\n{"text": ""}\n' * 20)
    results = []
    for count in (1, 3):
        monkeypatch.setattr("instep.data.tokenized.workers.worker_count", lambda count=count: count)
        monkeypatch.setenv("INSTEP_CACHE", str(tmp_path / f"cache{count}"))
        with pytest.raises(InputError, match=r"line 301: this is not valid JSON \(.*\)\. Fix the row, or [^.]*\.$"):
            Run(path)
        done = Run(path, skip_bad_rows=True)
        assert replies(done, done.rows) == [f"row{n}" for n in range(300)] + ["1.10"] * 20
        results.append((done.notices, [done.rows.origin(row) for row in range(320)]))
    assert results[0] == results[1] and "In 292 rows, did not read other columns" in results[0][0]


def run_jobs(*jobs):
    processes = [multiprocessing.get_context("fork").Process(target=job) for job in jobs]
    for process in processes:
        process.start()
    for process in processes:
        process.join(100)
        process.kill()
    return [process.exitcode for process in processes]


def test_one_of_several_jobs_builds_and_a_killed_one_leaves_nothing_in_the_way(
    tmp_path, builds, monkeypatch, small_batches
):
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")  # Its threads don't survive the fork.
    path = write_rows(tmp_path / "rows.jsonl", numbered(500))
    Run(write_rows(tmp_path / "warm.jsonl", numbered(1)))  # So that the jobs have nothing left to import.
    together = multiprocessing.get_context("fork").Barrier(3)

    def killed():
        add = StoreWriter.add

        def add_until_workers_run(*arguments):
            add(*arguments)
            if multiprocessing.active_children():
                os.kill(os.getpid(), signal.SIGKILL)

        StoreWriter.add = add_until_workers_run
        Run(path)

    def job():
        together.wait(100)
        assert Run(path).trained(499) == [["row499</s>"]]

    assert run_jobs(killed) == [-signal.SIGKILL] and list(tmp_path.glob("cache/data/*.partial/ids"))
    assert run_jobs(job, job, job) == [0, 0, 0]
    assert builds() == 3 and not list(tmp_path.glob("cache/data/*.partial"))
