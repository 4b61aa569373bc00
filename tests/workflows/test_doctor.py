"""`instep doctor` passes on what works, and each of its checks can fail."""

import io
import json
import os
import subprocess
import sys
from contextlib import redirect_stdout
from types import SimpleNamespace

import pytest
import torch

from instep.cli.main import run
from instep.devices.contract import Memory
from instep.devices.trial import passes_trial
from instep.engine.parallel.weights import Weights
from instep.errors import InstepError
from instep.lm.memory.layout import Layout
from instep.testing.sim import Simulated, collectives, simulate_interconnect
from instep.workflows import bench_collectives
from instep.workflows.doctor import collectives as doctor_collectives
from instep.workflows.doctor import layouts
from instep.workflows.doctor import run as cli_checks
from tests.devices import standins
from tests.gpu.checks import doctor_passes
from tests.ranks import Pool


def doctor(processes, *flags, prepare=lambda: None):
    """Each rank's exit status and message, and what rank 0 printed. The layouts, which take longest, are left out."""

    def body():
        layouts.layouts_of = lambda world: {}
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


@pytest.mark.parametrize(("processes", "device", "env"), [(4, "cpu", {}), (2, "sim", {"INSTEP_SIM_LIMITS": "all"})])
def test_every_check_passes(ranks, processes, device, env):
    def body(world):
        with pytest.MonkeyPatch.context() as patch:
            if device == "sim":  # the command's test runs them there
                patch.setattr(layouts, "layouts_of", lambda world: {})
            doctor_passes(world)

    ranks(processes, device, env).run(body)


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
    names = [check["name"] for check in report["checks"]]
    assert names[0] == "all_gather" and {"shard-optimizer", "shard, offload", "context parallel 2"} <= set(names)


def test_the_report_has_what_a_bug_report_needs_and_no_secret():
    def prepare():
        rank = os.environ["RANK"]
        os.environ.update(HF_TOKEN="s3cret", ACME_API_KEY="s3cret", ACME_URL="x://me:s3cret@hub/a", ACME_CARD=rank)
        Simulated.variable_prefixes, Simulated.status_commands = ("ACME_",), ("echo card 0", "no-such-smi")
        Simulated.library_versions = lambda self: {"driver": "1.2"}
        for kernel, error in (("norm", 0), ("loss", int(rank))):
            passes_trial(kernel, torch.device("cpu"), lambda error=error: error, limit=0.5, instead="torch's runs")
        cli_checks.run_checks = lambda world, scratch: iter(())

    output = doctor(2, "--device", "sim", "--json", prepare=prepare)[1]
    report = json.loads(output)
    assert "s3cret" not in output and report["environment"]["ACME_URL"] == "x://(hidden)@hub/a"
    assert [rank["differs"] for rank in report["ranks"]] == [{}, {"ACME_CARD": "1"}]
    assert report["versions"]["driver"] == "1.2" and report["tools"]["echo card 0"] == "card 0"
    assert report["tools"]["no-such-smi"].startswith("did not run")
    assert report["kernels"]["norm"] == "passed its trial" and report["kernels"]["loss"].startswith("dropped on rank 1")


def test_the_bus_bandwidth_is_what_each_link_carries(ranks):
    """Of two ranks, each sends and receives a whole all-reduce's bytes, and half of the others'."""

    def body(world):
        with (
            simulate_interconnect(seconds_per_byte=1e-6, clock=lambda: 0) as link,
            pytest.MonkeyPatch.context() as patch,
        ):
            patch.setattr(bench_collectives, "time", SimpleNamespace(perf_counter=link.now))
            return doctor_collectives.check_bandwidth(world)

    assert ranks(2, "sim").run(body)[0].startswith("all_reduce 1 MB/s, all_gather 500 kB/s, reduce_scatter 500 kB/s")


def test_a_layout_whose_update_does_not_reach_the_model_fails(ranks):
    def body(world):
        with pytest.MonkeyPatch.context() as patch, pytest.raises(AssertionError, match="two steps may differ"):
            patch.setattr(Weights, "distribute", lambda *_: None)
            layouts.check_layout(Layout("shard-optimizer"), world)

    ranks(2).run(body)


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
