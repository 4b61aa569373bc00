"""Hosts that differ are refused. Here two ranks play hosts."""

import shutil
import time
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest

from instep.distributed.rank_zero import on_each_host
from instep.errors import InputError
from instep.recipes.config import SftConfig
from instep.training.run import host_checks
from tests.distributed.worlds import caught
from tests.recipes.runs import attempt
from tests.tiny import conversations, write_rows


@contextmanager
def as_hosts(world):
    with (
        mock.patch.multiple(world, local_rank=0, local_size=1),
        mock.patch("socket.gethostname", lambda: f"host-{'ab'[world.rank]}"),
        mock.patch.object(host_checks, "SHARING_PATIENCE_SECONDS", 0.2),
    ):
        yield


@pytest.fixture
def train(ranks, tiny, tmp_path):
    """The error of a run whose second host has these changes."""
    data = write_rows(tmp_path / "rows.jsonl", conversations(8))
    settings = {"model": tiny, "data": data, "out": tmp_path / "run", "steps": 1, "batch_size": 2, "lr": 0.001}

    def work(world, changes):
        with as_hosts(world):
            return attempt(world, settings | (changes if world.rank else {})).error

    def error(**changes):
        first, second = ranks(2).run(work, changes)
        assert type(first) is type(second) and (first is None or isinstance(first, InputError))
        assert (tmp_path / "run").exists() == (first is None)
        return first and str(first)

    return error


def test_different_settings(train):
    refusal = train(lr=0.002, save_every=3)
    assert "--lr is 0.001 on host-a (rank 0) and 0.002 on host-b (rank 1)" in refusal and "--save-every" in refusal


def test_different_data(train, tmp_path):
    other = write_rows(tmp_path / "other.jsonl", conversations(8, seed=1))
    assert "--data has other contents on host-b than on host-a" in train(data=other)


def test_a_file_for_each_rank_of_one_host(ranks):
    def work(world):
        config = SftConfig(model="m", data=f"part{world.rank}.jsonl", out="run")
        return str(caught(host_checks.require_same_settings, world, "sft", config))

    assert all("--data is part0.jsonl on" in refusal for refusal in ranks(2).run(work))


def test_a_folder_that_is_not_shared(train, tmp_path):
    assert "a file that host-a wrote there did not appear on host-b" in train(out=tmp_path / "own")


def test_other_paths_to_the_same_things_and_other_hardware_are_fine(train, tmp_path):
    (tmp_path / "mount").symlink_to(tmp_path)
    copy = shutil.copy(tmp_path / "rows.jsonl", tmp_path / "copy.jsonl")
    assert train(data=copy, out=tmp_path / "mount" / "run", micro_tokens=100) is None
    assert not list(Path(tmp_path / "run").glob(".shared*"))


def test_a_slow_host_causes_no_time_out_and_its_error_reaches_all(ranks):
    def work(world):
        def slowly():
            time.sleep(4 * world.rank)
            if world.rank:
                raise InputError("unreadable")

        with world.subgroup([0, 1], timeout=3) as group, as_hosts(group):
            return str(caught(on_each_host, group, slowly))

    assert ranks(2).run(work) == ["unreadable"] * 2
