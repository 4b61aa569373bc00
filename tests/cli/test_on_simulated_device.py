"""Every command that runs a model gives on the simulated device what it gives on the CPU."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from instep.cli.main import COMMANDS
from instep.devices.contract import Limits
from instep.engine.events import EngineEvent
from instep.errors import InputError
from instep.testing.sim import simulate
from instep.text import flag
from tests.agreement import assert_same_run
from tests.commands import in_process
from tests.gpu import checks
from tests.gpu.checks import train
from tests.ranks import Pool
from tests.tiny import read_metrics

REAL_ROWS = Path(__file__).parents[3] / "shared/data/sft/dolly.jsonl"
ALL_LIMITS = {"INSTEP_SIM_LIMITS": "all"}
LIMITS = pytest.mark.parametrize("env", [{}, ALL_LIMITS], ids=["no limits", "all limits"])


def command(name, settings, run, *more, env=()):
    flags = [str(word) for key, value in settings.items() for word in (flag(key), value)]
    arguments = [sys.executable, "-m", "instep", name, *flags, "--out", run, *more]
    return subprocess.run(arguments, env=os.environ | dict(env), capture_output=True, text=True, timeout=200)


def test_no_command_is_left_out():
    """A new command that runs a model needs a test on the simulated device."""
    tested_in = {
        "cli/test_on_simulated_device.py": ["sft", "chat", "export"],
        "workflows/serving/test_serve.py": ["serve"],
        "workflows/serving/test_verify.py": ["verify"],
        "workflows/test_doctor.py": ["doctor"],
        "recipes/test_pairs.py": ["reward", "dpo", "score", "eval"],
        "recipes/test_kto.py": ["kto"],
        "recipes/test_distill.py": ["distill"],
        "rl/test_runs.py": ["ppo", "grpo"],
        "workflows/test_pipeline.py": ["pipeline"],
        "workflows/test_compare.py": ["compare"],
        "workflows/test_generate.py": ["generate"],
        "workflows/test_plan.py": ["plan"],
    }
    assert set(COMMANDS) - {"data", "bench", "report", "ray"} == {
        name for names in tested_in.values() for name in names
    }
    assert all('"sim"' in (Path(__file__).parents[1] / file).read_text() for file in tested_in)


@LIMITS
@pytest.mark.parametrize("processes", [1, 2])
def test_sft_agrees_with_the_cpu(ranks, processes, env, settings, on_cpu, tmp_path):
    lines = ranks(processes, "sim", env).run(train, settings, tmp_path / "run")[0]
    assert_same_run(lines, read_metrics(on_cpu))
    assert lines[0]["grad_norm"] == pytest.approx(read_metrics(on_cpu)[0]["grad_norm"], rel=1e-5)
    assert 0 < lines[-1]["peak_memory"] < 100e6  # the device's, not the host's


@LIMITS
def test_chat_and_export_agree_with_the_cpu(ranks, env, settings, on_cpu, tmp_path):
    sim, trained = ranks(1, "sim", env), tmp_path / "run"
    sim.run(train, settings, trained)
    sim.run(in_process, ["export", trained, "--step", "4", "--out", tmp_path / "from-sim"])
    ranks(1).run(in_process, ["export", on_cpu, "--step", "4", "--out", tmp_path / "from-cpu"])
    folders = (tmp_path / "from-sim", tmp_path / "from-cpu", Path(settings["model"]))
    found, expected, untrained = (load_file(folder / "model.safetensors").values() for folder in folders)
    assert checks.relative_error(found, expected) < 0.01 * checks.relative_error(untrained, expected)

    for temperature in (0, 1):
        chat = ["chat", on_cpu, "--max-new-tokens", 12, "--temperature", temperature, "--precision", "fp32"]
        replies = [
            pool.run(in_process, [*chat, "--device", device], "red cat\nblue sun\n")[0]
            for pool, device in ((sim, "sim"), (ranks(1), "cpu"))
        ]
        assert replies[0] == replies[1] and len(replies[0]) > 4


@pytest.mark.parametrize(("first", "second"), [("sim", "cpu"), ("cpu", "sim")])
def test_a_run_resumes_on_the_other_device(ranks, first, second, settings, on_cpu, tmp_path):
    run = tmp_path / "run"

    def until_killed(world):
        def kill(event):
            if (event.phase, event.step) == ("forward", 4):
                raise SystemExit

        with world.hooks.listening(EngineEvent, kill), pytest.raises(SystemExit):
            train(world, settings, run)

    def to_the_end(world):
        steps = set()
        with world.hooks.listening(EngineEvent, lambda event: event.phase == "update" and steps.add(event.step)):
            return train(world, settings, run), steps

    ranks(1, first).run(until_killed)
    lines, steps = ranks(2 if second == "sim" else 1, second).run(to_the_end)[0]
    assert steps == {3, 4, 5}
    assert_same_run(lines, read_metrics(on_cpu))


def shapes_in_the_layers(world, settings, run, limits):
    """How many shapes the MLP's activation and the attention's softmax have seen."""
    with simulate(limits) as device:
        train(world, settings, run, micro_tokens=None, save_every=0)
    return len(device.shapes["silu"]), len(device.shapes["_softmax"] | device.shapes["_safe_softmax"])


@pytest.mark.parametrize("rows", ["generated", pytest.param("real", marks=pytest.mark.sweep)])
def test_fifty_steps_use_at_most_eight_shapes(ranks, rows, settings, tmp_path):
    settings = settings | {"steps": 50, "batch_size": 2}
    if rows == "real":
        if not REAL_ROWS.is_file():
            pytest.skip("the shared data is not beside the checkout")
        (tmp_path / "rows.jsonl").write_bytes(b"\n".join(REAL_ROWS.read_bytes().split(b"\n")[:200]))
        settings = settings | {"data": tmp_path / "rows.jsonl"}
    sim = ranks(1, "sim")
    (fixed,) = sim.run(shapes_in_the_layers, settings, tmp_path / "fixed", Limits(fixed_shapes=True))
    (free,) = sim.run(shapes_in_the_layers, settings | {"steps": 10}, tmp_path / "free", Limits())
    assert 0 < min(fixed) <= max(fixed) <= 8 < min(free)


def test_decoding_adds_no_shape_for_each_token(ranks, on_cpu):
    def shapes(world, limits, tokens):
        with simulate(limits) as device:
            argv = ["chat", on_cpu, "--device", "sim", "--max-new-tokens", tokens, "--temperature", 1]
            in_process(world, argv, "red cat\n/clear\nblue sun rain\n")
        return len(device.shapes["_softmax"] | device.shapes["_safe_softmax"])

    sim = ranks(1, "sim")
    short, long = (sim.run(shapes, Limits(fixed_shapes=True), tokens)[0] for tokens in (6, 20))
    assert short == long <= 4 and sim.run(shapes, Limits(), 20)[0] > 8


@LIMITS
def test_micro_batches_never_wait_for_the_device(ranks, env, settings, tmp_path):
    def body(world):
        with simulate() as device:
            checks.micro_batches_never_wait_for_the_device(
                world, settings, tmp_path / "run", device.synchronizations.copy
            )

    ranks(1, "sim", env).run(body)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_stays_near_fp32(ranks, precision, settings, on_cpu, tmp_path):
    ranks(1, "sim").run(checks.half_precision_stays_near_fp32, settings, tmp_path / "run", on_cpu, precision)


def test_running_out_of_memory_changes_nothing(ranks):
    def body(world):
        with simulate(free=200_000_000):
            checks.running_out_of_memory_changes_nothing(world)

    ranks(1, "sim").run(body)


@pytest.mark.parametrize("device", ["sim", "cpu"])
def test_profile_writes_a_trace_of_three_steps(ranks, device, settings, tmp_path):
    ranks(1, device).run(train, settings | {"profile": True}, tmp_path / "run")
    names = [event["name"] for event in json.loads((tmp_path / "run/profile/rank-0.json").read_text())["traceEvents"]]
    assert sum(name.startswith("ProfilerStep") for name in names) == 3
    assert {"aten::silu", "_Gate"} & set(names), "the activation is missing, as torch's kernel and as the compiled one"


@LIMITS
def test_all_gather_works_as_the_first_operation_of_a_process(env):
    def body(world):
        gathered = world.all_gather(torch.full((2,), world.rank + 1, device=world.device))
        return gathered.device.type, gathered.tolist()

    with Pool(2, "sim", env) as pool:
        assert pool.run(body) == [("sim", [[1, 1], [2, 2]])] * 2


def test_a_precision_that_the_device_lacks_is_refused_before_anything_is_written(settings, tmp_path):
    def body(world):
        world.accelerator.precisions = lambda: ("fp32", "fp16")
        with pytest.raises(InputError) as raised:
            train(world, settings, tmp_path / "run", precision="bf16")
        return str(raised.value)

    with Pool(1, "sim") as pool:
        (message,) = pool.run(body)
    assert "'bf16'" in message and "sim" in message and "fp32, fp16" in message
    assert not (tmp_path / "run").exists()


def test_a_broken_plugin_that_torch_loads_by_itself_gets_one_message(settings, tmp_path):
    (info := tmp_path / "torch_npu-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: torch-npu\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[torch.backends]\ntorch_npu = torch_npu:_autoload\n")
    (tmp_path / "torch_npu.py").write_text("raise ImportError('libhccl.so: cannot open shared object file')")
    done = command("sft", settings, tmp_path / "run", env={"PYTHONPATH": str(tmp_path)})
    assert done.returncode == 2
    assert done.stderr.count("\n") == 1 and "libhccl.so" in done.stderr and "--device cpu" in done.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="it takes things away from Linux")
def test_a_run_works_as_on_a_mac(settings, on_cpu, tmp_path):
    (site := tmp_path / "site").mkdir()
    shutil.copy(Path(__file__).with_name("as_on_a_mac.py"), site / "sitecustomize.py")
    env = {"PYTHONPATH": str(site), "PATH": str(site), "CC": "/absent", "CXX": "/absent"}
    done = command("sft", settings, tmp_path / "run", "--device", "cpu", "--processes", "2", env=env)
    assert done.returncode == 0, done.stderr
    assert "for Linux only" in done.stderr and "sitecustomize" not in done.stderr
    assert_same_run(lines := read_metrics(tmp_path / "run"), read_metrics(on_cpu))
    assert 100e6 < lines[-1]["peak_memory"] < 100e9
