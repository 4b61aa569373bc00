"""The token cache under damage, a second job and a full disk."""

import errno
import multiprocessing
import os
import shutil
import signal

import pytest

from instep.data import cache
from instep.data.tokenized.store import STORE_FILES, StoreWriter
from instep.errors import InstepError
from tests.data.kit import Run, write_rows

COUNT = 40
REPLIES = [[[f"a{n}</s>"]] for n in range(COUNT)]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("INSTEP_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("instep.data.tokenized.build._BATCH_BYTES", 500)
    monkeypatch.setattr("instep.data.tokenized.workers.worker_count", lambda: 1)
    return tmp_path / "cache" / "data"


@pytest.fixture
def notices(monkeypatch):
    monkeypatch.setattr(cache, "notice", (notices := []).append)
    return notices


def rows(folder, reply="a"):
    return write_rows(folder / f"{reply}.jsonl", [{"prompt": "Q", "completion": f"{reply}{n}"} for n in range(COUNT)])


def replies(done):
    return [done.trained(row) for row in range(len(done.rows))]


def zero(path):
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def halve(path):
    os.truncate(path, path.stat().st_size // 2)


@pytest.mark.parametrize("damage", [zero, flip_a_bit, halve, os.unlink])
def test_any_damaged_file_is_noticed_and_rebuilt_and_the_users_files_stay(tmp_path, folder, notices, damage):
    Run(rows(tmp_path))
    [store] = folder.glob("*/")
    leftover = folder / f".{store.name}.killed.partial"
    leftover.mkdir()
    theirs = [place / "notes.txt" for place in (folder, store, leftover)]
    for path in theirs:
        path.write_text("mine")
    names = [name for name in STORE_FILES if (store / name).stat().st_size]
    for name in names:
        damage(store / name)
        assert replies(Run(rows(tmp_path))) == REPLIES
    assert replies(Run(rows(tmp_path))) == REPLIES
    assert len(notices) == len(names) == 6 and all("is damaged" in notice for notice in notices)
    assert [path.read_text() for path in theirs] == ["mine"] * 3


@pytest.mark.parametrize("names", [["ids"], STORE_FILES])
def test_another_stores_files_do_not_pass(tmp_path, folder, names):
    Run(rows(tmp_path))
    [store] = folder.glob("*/")
    Run(rows(tmp_path, "b"))
    [other] = set(folder.glob("*/")) - {store}
    for name in names:
        shutil.copy(other / name, store / name)
    assert replies(Run(rows(tmp_path))) == REPLIES


def during_tokenising(monkeypatch, act, batches):
    """Call `act` once each of these batches is written, counted over all builds."""
    add, numbers = StoreWriter.add, iter(range(10**6))
    monkeypatch.setattr(StoreWriter, "add", lambda *given: (add(*given), next(numbers) in batches and act()))


@pytest.mark.parametrize(
    "damage",
    [
        shutil.rmtree,
        lambda folder: [path.unlink() for path in list(folder.rglob("*")) if path.is_file()],
        lambda folder: [zero(path) for path in folder.rglob("ids")],
    ],
    ids=["folder", "files", "zeros"],
)
@pytest.mark.parametrize("batches", [[1], range(1000)], ids=["once", "always"])
def test_damage_during_tokenising_loses_no_row(tmp_path, folder, notices, monkeypatch, damage, batches):
    during_tokenising(monkeypatch, lambda: folder.exists() and damage(folder), batches)
    assert replies(Run(rows(tmp_path))) == REPLIES and "during tokenising" in notices[0]
    assert replies(Run(rows(tmp_path))) == REPLIES


@pytest.mark.parametrize("damage", [zero, halve])
@pytest.mark.parametrize("name", ["ids", "spans", "sequences", "rows"])
def test_a_running_job_stops_rather_than_read_a_changed_file(tmp_path, folder, name, damage):
    done = Run(rows(tmp_path))
    [path] = folder.glob(f"*/{name}")
    damage(path)
    with pytest.raises(InstepError, match=f"{name} was changed while this job was using it"):
        done.rows[COUNT - 1]


def test_a_running_job_outlives_a_touch_a_rebuild_and_the_deletion_of_the_cache(tmp_path, folder):
    done = Run(rows(tmp_path))
    for path in folder.glob("*/*"):
        os.utime(path, (0, 0))
    assert replies(done) == REPLIES
    next(folder.glob("*/ids")).unlink()
    assert replies(Run(rows(tmp_path))) == replies(done) == REPLIES
    shutil.rmtree(folder)
    assert replies(done) == REPLIES


def test_a_second_job_names_the_suspended_one_and_then_uses_its_store(tmp_path, folder, monkeypatch):
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")  # Its threads don't survive the fork.
    path, notices = rows(tmp_path), []
    Run(rows(tmp_path, "b"))  # So that the first job has nothing left to import.
    during_tokenising(monkeypatch, lambda: os.kill(os.getpid(), signal.SIGSTOP), [0])
    first = multiprocessing.get_context("fork").Process(target=Run, args=(path,))
    first.start()
    try:
        os.waitpid(first.pid, os.WUNTRACED)
        monkeypatch.setattr(StoreWriter, "add", None)
        monkeypatch.setattr(cache, "_QUIET_WAIT_SECONDS", 0.05)
        monkeypatch.setattr(cache, "notice", lambda text: (notices.append(text), os.kill(first.pid, signal.SIGCONT)))
        assert replies(Run(path)) == REPLIES
    finally:
        first.kill()
        first.join()
    assert len(notices) == 1 and notices[0].startswith(f"Waiting for process {first.pid} on ")


def test_a_full_disk_under_the_cache_and_the_temporary_folder_gives_one_message(tmp_path, folder, notices, monkeypatch):
    def fill():
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    during_tokenising(monkeypatch, fill, range(1000))
    with pytest.raises(InstepError, match=r"neither to the data cache .*No space left.* nor .*No space left"):
        Run(rows(tmp_path))
    assert not notices and not list(folder.glob("*/"))
