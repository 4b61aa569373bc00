import json
import subprocess
import sys

import pytest

from instep.cli.main import run
from instep.errors import InputError
from instep.workflows.bench_collectives import time_collectives


def test_the_command_starts_two_ranks_and_times_each_size():
    flags = ["--device", "cpu", "--sizes", "3", "1KiB", "--seconds", "0.01", "--json"]
    command = [sys.executable, "-m", "instep", "bench", "collectives", "--operations", "all_reduce", "barrier", *flags]
    report = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE, timeout=200).stdout)
    assert (report["processes"], report["backend"], report["transport"]) == (2, "instep", "shared memory")
    lines = [(line["operation"], line["bytes"]) for line in report["timings"]]
    assert lines == [("all_reduce", 4), ("all_reduce", 1024), ("barrier", 0)]
    assert all(line["bytes_per_second"] == line["bytes"] / line["seconds"] for line in report["timings"])


def test_on_a_device_sizes_are_rounded_to_what_the_ranks_can_divide(ranks):
    operations = ["all_gather", "broadcast", "reduce_scatter", "all_to_all"]
    first, second = ranks(2, "sim").run(lambda world: list(time_collectives(world, operations, [4, 8], 0.001)))
    assert first == second and [timing.bytes for timing in first] == [4, 8, 4, 8, 8, 8]


def test_the_table(capsys):
    run(["bench", "collectives", "--device", "cpu", "--processes", "1", "--sizes", "4KiB", "--seconds", "0.001"])
    setting, titles, first, *_ = capsys.readouterr().out.splitlines()
    assert "processes: 1" in setting and titles.split() == ["collective", "bytes", "µs", "GB/s"]
    assert first.split()[:2] == ["all_reduce", "4,096"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [(["--sizes", "lots"], "not an amount"), (["--seconds", "0"], "--seconds is 0"), (["--sizes", "900TB"], "free")],
)
def test_bad_input(flags, message):
    with pytest.raises(InputError, match=message):
        run(["bench", "collectives", "--device", "cpu", "--processes", "1", *flags])
