"""Runs whose models' files change: while they train, and before they resume."""

import hashlib
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file, save_file

from instep.engine.engine import Engine
from instep.engine.events import EngineEvent
from instep.errors import InputError
from instep.lm.building import Lora, ModelSpec, build_model
from instep.lm.lora.inject import defer_merges
from instep.lm.record import ModelFindings
from instep.model_source import find_model
from instep.recipes.export.trained_model import TrainedModel
from instep.training.checkpoint.events import SaveEvent
from tests.adapters import logits, save_adapter
from tests.recipes.runs import Runs, attempt
from tests.tiny import pairs, save_tiny_model, tiny_model, tiny_tokenizer

SHORT = {"steps": 4, "eval_every": 0, "save_every": 1, "warmup": 0}
ONLINE = {"max_new_tokens": 4, "batch_size": 4}


def overwrite(path, data):
    """As `cp` does: the file stays, and is emptied and filled."""
    Path(path).write_bytes(data)


def attempt_with_change(world, command, settings, change, when):
    """`change` is made once, by rank 0, at a phase and step."""
    pending = [change] if world.rank == 0 else []

    def listener(event):
        if (event.phase, event.step) == when and pending:
            pending.pop()()

    kind = SaveEvent if when[0] == "save" else EngineEvent
    with world.hooks.listening(kind, listener):
        return attempt(world, settings, command=command)


def disturbed(runs, name, change, when=("reduce", 2), size=1, **changes):
    settings = runs.settings | changes | {"out": runs.folder / name}
    return runs.ranks(size).run(attempt_with_change, runs.command, settings, change, when)


def weights_of(model):
    return Path(model) / "model.safetensors"


def save_scorer(folder, base, seed=0):
    build_model(ModelSpec(find_model(base), head="score", seed=seed)).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize(
    "layout",
    [
        {},
        {"offload": True},
        {"size": 2, "strategy": "replicate"},
        {"size": 2, "strategy": "shard-optimizer"},
        {"size": 2, "strategy": "shard"},
    ],
    ids=str,
)
def test_trained_weights_are_not_the_files(runs, layout):
    runs.settings |= SHORT
    path = weights_of(runs.settings["model"])
    data = path.read_bytes()
    runs.finish("calm", **layout)
    outcomes = disturbed(runs, "copied over", lambda: overwrite(path, data), **layout)
    assert [outcome.error for outcome in outcomes] == [None] * len(outcomes)
    runs.assert_identical("calm", "copied over")


def test_a_critic_and_a_reference_are_not_their_files(tmp_path, ranks):
    runs = Runs(tmp_path, ranks, "ppo")
    critic = save_scorer(tmp_path / "critic", runs.settings["model"])
    runs.settings |= SHORT | ONLINE | {"reward": ("regex:[a-m]",), "critic": critic, "steps": 3}
    files = {path: path.read_bytes() for path in map(weights_of, (critic, runs.settings["model"]))}
    runs.finish("calm")
    (outcome,) = disturbed(runs, "emptied", lambda: [overwrite(path, b"") for path in files])
    assert "model.safetensors" in str(outcome.error)  # only the export needs the base again
    for path, data in files.items():
        overwrite(path, data)
    runs.finish("emptied")
    assert load_file(weights_of(tmp_path / "emptied/model")).keys()
    for calm, emptied in zip(runs.metrics("calm"), runs.metrics("emptied"), strict=True):
        assert (calm["loss"], calm["kl"], calm["value_loss"]) == (emptied["loss"], emptied["kl"], emptied["value_loss"])


def test_an_engine_takes_any_modules_weights_and_statistics_out_of_their_file(tmp_path, ranks):
    def train(world):
        model, path = torch.nn.BatchNorm1d(2), tmp_path / "norm.safetensors"
        save_file(model.state_dict(), path)
        model.load_state_dict(load_file(path), assign=True)
        engine = Engine(model, lambda parameters: torch.optim.SGD(parameters, 0.1), world=world)
        engine.step([0], lambda model, _: model(torch.tensor([[1.0, 2.0], [3.0, 7.0]])).sum())
        overwrite(path, path.read_bytes())
        return model.bias.tolist(), model.running_mean.tolist()

    assert ranks(1).run(train) == [(pytest.approx([-0.2, -0.2]), pytest.approx([0.2, 0.45]))]


@pytest.mark.parametrize("config", [{}, {"bias": "all"}, {"init_lora_weights": "olora"}], ids=str)
def test_what_an_adapter_changes_in_its_base_is_not_in_the_file(tmp_path, config):
    base = save_tiny_model(tmp_path / "base", "gpt_neox")
    model = build_model(ModelSpec(find_model(save_adapter(tmp_path / "adapter", base, config))), "auto")
    before = logits(model)
    overwrite(weights_of(base), weights_of(base).read_bytes())
    assert torch.equal(logits(model), before)


def test_a_merge_fails_if_its_base_changes_on_the_way(tmp_path, monkeypatch):
    def overwriting(model):
        defer_merges(model)
        overwrite(weights_of(base), weights_of(other).read_bytes())

    base, other = (save_tiny_model(tmp_path / str(seed), seed=seed) for seed in (0, 1))
    adapter = find_model(save_adapter(tmp_path / "adapter", base))
    monkeypatch.setattr("instep.lm.lora.inject.defer_merges", overwriting)
    with pytest.raises(InputError, match="was overwritten"):
        build_model(ModelSpec(adapter), "auto")


@pytest.mark.parametrize("lora", [Lora(4, 8), None], ids=["adapter", "model"])
def test_an_export_fails_if_its_source_changes_on_the_way(tmp_path, lora):
    base, other = (save_tiny_model(tmp_path / str(seed), seed=seed) for seed in (0, 1))
    found = ModelFindings(model=base, revision=None, date="", stop_ids=(0,), vocabulary=0)
    model = TrainedModel(ModelSpec(find_model(base), lora=lora), found, {})
    overwrite(weights_of(base), weights_of(other).read_bytes())
    with pytest.raises(InputError, match="was overwritten"):
        model.write_adapter(tmp_path) if lora else model.write_model(tmp_path, None)


def keeping_times(path, data):
    status = path.stat()
    overwrite(path, data)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize(
    ("damage", "when", "size"),
    [
        (overwrite, ("backward", 3), 1),
        (overwrite, ("reduce", 3), 2),
        (keeping_times, ("backward", 3), 1),
        (lambda path, _: os.truncate(path, 100), ("update", 3), 1),
        (overwrite, ("save", 4), 1),
    ],
)
def test_a_change_under_frozen_weights_stops_the_run_before_it_saves(runs, damage, when, size):
    runs.settings |= SHORT | {"lora_rank": 4, "keep_checkpoints": 9}
    path = weights_of(runs.settings["model"])
    own, other = path.read_bytes(), weights_of(save_tiny_model(runs.folder / "other", seed=1)).read_bytes()
    for outcome in disturbed(runs, "run", lambda: damage(path, other), when, size):
        assert isinstance(outcome.error, InputError)
        assert f"{path} was overwritten" in str(outcome.error)
    assert max(runs.steps("run")) < when[1]
    assert not (runs.folder / "run/adapter").exists()

    overwrite(path, own)
    runs.finish("run", size)
    runs.finish("calm", size)
    runs.assert_identical("run", "calm")


def test_a_change_under_a_reward_model_stops_the_run(tmp_path, ranks):
    runs = Runs(tmp_path, ranks, "grpo")
    reward, other = (save_scorer(tmp_path / f"reward{seed}", runs.settings["model"], seed) for seed in (0, 1))
    runs.settings |= SHORT | ONLINE | {"reward": (reward,), "group_size": 2}
    own = weights_of(reward).read_bytes()
    (outcome,) = disturbed(runs, "run", lambda: overwrite(weights_of(reward), weights_of(other).read_bytes()))
    assert f"{weights_of(reward)} was overwritten" in str(outcome.error)
    runs.refused("run", "reward0/model.safetensors differs.*--reward has other contents")
    overwrite(weights_of(reward), own)
    (Path(reward) / "results.json").write_text("{}")
    assert len(runs.finish("run")) == 4


def test_a_reference_that_was_computed_from_a_changing_file_is_not_kept(tmp_path, ranks):
    runs = Runs(tmp_path, ranks, "dpo", pairs)
    runs.settings |= SHORT | {"lora_rank": 4, "micro_tokens": 10_000, "eval_data": ()}
    path, other = weights_of(runs.settings["model"]), weights_of(save_tiny_model(tmp_path / "other", seed=1))

    def train(world, settings):
        def during_the_only_pass(event):
            event.engine.model.model.norm.register_forward_hook(lambda *_: overwrite(path, other.read_bytes()))

        with world.hooks.listening(EngineEvent, during_the_only_pass):
            return attempt(world, settings, command="dpo")

    (outcome,) = ranks(1).run(train, runs.settings | {"out": tmp_path / "run"})
    assert "was overwritten" in str(outcome.error)
    assert not (tmp_path / "run/reference.safetensors").exists()


def test_a_file_that_is_linked_or_replaced_by_a_copy_stops_nothing(runs):
    path = weights_of(runs.settings["model"])

    def back_up():
        os.link(path, path.with_name("backup"))
        path.chmod(0o640)
        os.replace(shutil.copyfile(path, path.with_name("copy")), path)

    assert disturbed(runs, "run", back_up, lora_rank=4, **SHORT)[0].error is None


BUS_ERRORS = """
import os, signal, sys, torch
from instep.lm.hf.loading import load_model
from instep.model_source import find_model
model = load_model(find_model(sys.argv[1]))
if os.fork() == 0:
    os.kill(os.getpid(), signal.SIGBUS)
    os._exit(0)
print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
os.truncate(sys.argv[1] + "/model.safetensors", 0)
model(torch.tensor([[1, 2, 3]]))
"""


def test_truncation_in_the_middle_of_a_pass_is_named_and_other_bus_errors_stay(tmp_path):
    command = [sys.executable, "-c", BUS_ERRORS, save_tiny_model(tmp_path)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert (done.returncode, int(done.stdout)) == (2, -signal.SIGBUS)
    assert done.stderr.count(f"error: {weights_of(tmp_path)} was overwritten") == 1


def test_only_files_that_loading_reads_hold_up_a_resume(runs):
    base = runs.folder / "sharded"
    tiny_model().save_pretrained(base, max_shard_size="50KB")
    tiny_tokenizer().save_pretrained(base)
    (base / "notes.json").write_text("1")
    runs.settings |= SHORT | {"model": str(base), "lora_rank": 4, "steps": 1}
    runs.finish("run")
    for name in ("results.json", "notes.json", "consolidated.safetensors", "prompt.jinja", "classifier.model"):
        (base / name).write_text("{}")
    assert len(runs.finish("run", steps=2)) == 2
    (base / "probe.safetensors").write_text("{}")
    assert find_model(str(runs.folder / "run/adapter")).base.location == str(base)

    shard = max(base.glob("model-*.safetensors"))
    save_file({name: tensor + 1 for name, tensor in load_file(shard).items()}, base / "new", {"format": "pt"})
    (base / "new").replace(shard)
    (base / "generation_config.json").unlink()
    (base / "added_tokens.json").write_text("{}")
    named = f"added_tokens.json is new, {base}/generation_config.json is gone, {shard} differs. .*--model has other"
    runs.refused("run", named, steps=3)


def digest_of_0_1(folder):
    patterns = ("*.safetensors", "*.json", "*.jinja", "*.model", "merges.txt")
    paths = sorted(path for pattern in patterns for path in Path(folder).glob(pattern))
    return hashlib.sha256(
        b"".join(p.name.encode() + hashlib.sha256(p.read_bytes()).digest() for p in paths)
    ).hexdigest()


def test_a_run_that_counted_unread_files_resumes_after_more_are_added(tmp_path, ranks):
    runs = Runs(tmp_path, ranks, "ppo")
    folders = {"model": runs.settings["model"], "critic": save_scorer(tmp_path / "critic", runs.settings["model"])}
    runs.settings |= SHORT | ONLINE | folders | {"reward": ("regex:[a-m]",), "steps": 1}
    runs.finish("run")
    config = tmp_path / "run/config.yaml"
    record = yaml.safe_load(config.read_text())
    del record["resolved"]["model_files"]
    for name, folder in folders.items():
        Path(folder, "trainer_state.json").write_text("{}")
        os.utime(Path(folder, "trainer_state.json"), (1, 1))
        record["resolved"]["contents"][name] = digest_of_0_1(folder)
    config.write_text(yaml.safe_dump(record))

    for folder in folders.values():
        Path(folder, "results.json").write_text("{}")
    assert len(runs.finish("run", steps=2)) == 2
    Path(folders["model"], "trainer_state.json").unlink()  # the record now has each file's digest
    assert len(runs.finish("run", steps=3)) == 3
    assert yaml.safe_load(config.read_text())["resolved"]["contents"] == record["resolved"]["contents"]
