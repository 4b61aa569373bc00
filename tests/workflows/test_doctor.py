"""`instep doctor` passes on what works, and each of its checks can fail."""

import io
import json
import os
import subprocess
import sys
from contextlib import redirect_stdout

import pytest
import torch

from instep.cli.main import run
from instep.devices.contract import Memory
from instep.errors import InstepError
from instep.testing.sim import Simulated, collectives
from instep.workflows.doctor import collectives as doctor_collectives
from tests.devices import standins
from tests.gpu.checks import doctor_passes
from tests.ranks import Pool


def doctor(processes, *flags, prepare=lambda: None):
    """Each rank's exit status and message, and what rank 0 printed."""

    def body():
        prepare()
        with redirect_stdout(io.StringIO()) as output:
            try:
                ending = run(["doctor", *flags]), ""
            except InstepError as error:
                ending = error.exit_status, str(error)
        return ending, output.getvalue()

    with Pool(processes, device=None) as pool:
        endings, outputs = zip(*pool.run(body), strict=True)
    assert not any(outputs[1:])
    return endings, outputs[0]


def failures(output):
    report = json.loads(output)
    assert report["ok"] is False
    return {check["name"]: check["detail"] for check in report["checks"] if check["status"] == "failed"}


@pytest.mark.parametrize(("processes", "device", "env"), [(3, "cpu", {}), (2, "sim", {"INSTEP_SIM_LIMITS": "all"})])
def test_every_check_passes(ranks, processes, device, env):
    ranks(processes, device, env).run(doctor_passes)


def test_the_command_starts_its_ranks_and_prints_json():
    command = [sys.executable, "-m", "instep", "doctor", "--device", "sim", "--processes", "2", "--json"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert report["ok"] and report["versions"]["torch"] == torch.__version__
    assert (
        report["chosen"].items() >= {"device": "sim", "processes": 2, "backend": "simccl", "precision": "fp32"}.items()
    )
    assert {"name": "sim", "state": "found", "reason": "8 simulated devices"} in report["devices"]
    assert report["checks"][0]["name"] == "all_gather"


def test_the_table_says_what_was_found_chosen_and_checked():
    endings, output = doctor(1, "--device", "cpu")
    rows = [" ".join(line.split()) for line in output.splitlines()]
    assert endings == ((0, ""),)
    assert {"npu absent torch_npu is not installed", "device cpu", "backend none", "limits none"} <= set(rows)
    assert any(row.startswith("shared memory ") for row in rows) and rows[-1].startswith("checkpoint passed")


def test_a_broken_plugin_is_shown_among_the_findings(tmp_path):
    endings, output = doctor(1, "--json", prepare=lambda: standins.plug_in("mlu", tmp_path, source="import cnrt"))
    assert endings[0][0] == 2 and failures(output) == {}
    assert [device["name"] for device in json.loads(output)["devices"] if device["state"] == "broken"] == ["mlu"]


def test_a_backend_that_gives_wrong_numbers_fails_only_the_checks_that_use_it():
    def corrupt_gathering():
        honest = collectives._communicate

        def communicate(name, keys, *args):
            if "allgather" in name and os.environ["RANK"] == "1":
                args = (args[0], collectives.map_leaves(torch.zeros_like, args[1]), *args[2:])
            return honest(name, keys, *args)

        collectives._communicate = communicate

    endings, output = doctor(2, "--device", "sim", "--json", prepare=corrupt_gathering)
    failed = failures(output)
    assert "instead of" in failed["all_gather"] and not failed.keys() & {"broadcast", "all_to_all", "checkpoint"}
    assert endings[0] == endings[1] and endings[0][0] == 1 and "failed: all_gather" in endings[0][1]


def test_a_port_with_mistakes_fails_the_checks_for_them_on_the_rank_that_has_them(tmp_path):
    def port_badly():
        if os.environ["RANK"] == "1":
            Simulated.is_out_of_memory = lambda self, error: False
            Simulated.memory = lambda self: Memory(0, 0, 1)
            attention = Simulated.attention

            def without_windows(*args):
                kernel = attention(*args)
                return lambda *tensors, window, **options: kernel(*tensors, window=None, **options)

            Simulated.attention = without_windows
            load = torch.optim.AdamW.load_state_dict
            torch.optim.AdamW.load_state_dict = lambda self, state: load(self, state | {"state": {}})

    failed = failures(doctor(2, "--device", "sim", "--json", "--scratch", str(tmp_path), prepare=port_badly)[1])
    assert not failed.keys() & doctor_collectives.CALLS.keys()
    assert failed["memory figures"].startswith("rank 1: while holding")
    assert failed["out of memory"].startswith("rank 1: SimulatedOutOfMemory")
    assert all("off the CPU's, where" in failed[f"step in {precision}"] for precision in ("fp32", "bf16", "fp16"))
    assert failed["checkpoint"].startswith("rank 1: the loaded weights or optimizer state differ")
    assert list(tmp_path.iterdir()) == []


def test_a_rank_that_dies_is_named_and_the_report_still_comes():
    def body():
        if os.environ["RANK"] == "1":
            doctor_collectives.CALLS["broadcast"] = lambda *_: sys.exit()
        with redirect_stdout(io.StringIO()) as output, pytest.raises((InstepError, SystemExit)):
            run(["doctor", "--device", "cpu", "--json", "--timeout", "60"])
        return output.getvalue()

    with Pool(2, device=None) as pool:
        output = pool.run(body)[0]
    assert list(failures(output)) == ["broadcast"] and "rank 1" in failures(output)["broadcast"]
    assert json.loads(output)["checks"][-1]["status"] == "not run"
