import copy
import os
import pickle
import shutil
import subprocess
import threading
import time
from contextlib import nullcontext
from functools import partial
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import instep
from instep import Checkpoints, Engine, InputError
from instep.engine.events import EngineEvent
from instep.testing.faults import Fault, inject
from instep.training.checkpoint import format as stored
from instep.training.checkpoint import manager
from instep.training.checkpoint.events import SaveEvent
from instep.training.checkpoint.manager import SaveFailedError
from tests.engine.toy import Toy, toy_engine, toy_rows, toy_step, weights_of
from tests.hearing import notices
from tests.ranks import Pool

BATCHES = [toy_rows(seed=seed) for seed in range(4)]
FILES = ["model.weights.safetensors", "model.optimizer.safetensors", "state.json", "manifest.json"]


def train(world, folder, until, **options):
    engine = toy_engine(world, lambda parameters: torch.optim.AdamW(parameters, lr=0.01))
    checkpoints = Checkpoints(folder, engine, **options)
    resumed = checkpoints.resume()
    for step in range(resumed.step if resumed else 0, until):
        toy_step(engine, BATCHES[step])
        checkpoints.save(step + 1, {"next": step + 2}, background=step % 2 == 0)
    checkpoints.wait()
    return resumed, weights_of(engine)


@pytest.fixture
def world():
    with instep.start("cpu") as alone:
        yield alone


@pytest.mark.parametrize("size", [1, 2, 3])
def test_a_checkpoint_from_two_processes_resumes_on_any_number(ranks, tmp_path, size):
    _, undisturbed = ranks(2).run(train, tmp_path / "whole", 4)[0]
    ranks(2).run(train, tmp_path / "parts", 2)
    for resumed, weights in ranks(size).run(train, tmp_path / "parts", 4):
        assert (resumed.step, resumed.state) == (2, {"next": 3})
        torch.testing.assert_close(weights, undisturbed, **({"rtol": 0, "atol": 0} if size == 2 else {}))
    assert sorted(os.listdir(tmp_path / "parts")) == ["step-000003", "step-000004"]


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("harm", ["truncated", "flipped", "missing"])
def test_a_damaged_newest_checkpoint_gives_way_to_the_one_before_on_all_ranks(ranks, tmp_path, name, harm):
    def resume(world):
        with notices() as said:
            return train(world, tmp_path, 3), said

    _, expected = ranks(2).run(train, tmp_path, 3)[0]
    path = tmp_path / "step-000003" / name
    content = bytearray(path.read_bytes())
    content[-3] ^= 1
    path.write_bytes(content if harm == "flipped" else content[:-5])
    if harm == "missing":
        path.unlink()
    for (resumed, weights), said in ranks(2).run(resume):
        assert resumed.step == 2
        assert len(said) == 1 and "step-000003 is damaged" in said[0] and "going back to step 2" in said[0]
        torch.testing.assert_close(weights, expected, rtol=0, atol=0)
    assert (tmp_path / "step-000003.damaged").is_dir()


def test_any_flipped_bit_of_the_manifest_is_found(world, tmp_path):
    train(world, tmp_path, 1)
    manifest = tmp_path / "step-000001" / "manifest.json"
    whole = manifest.read_bytes()
    assert stored.damage(manifest.parent) is None
    for place in range(len(whole)):
        for bit in range(8):
            manifest.write_bytes(whole[:place] + bytes([whole[place] ^ 1 << bit]) + whole[place + 1 :])
            assert stored.damage(manifest.parent)


def test_loading_unpickles_nothing_and_the_files_are_plain_safetensors(world, tmp_path, monkeypatch):
    _, weights = train(world, tmp_path, 2)
    checkpoints = Checkpoints(tmp_path, toy_engine(world, torch.optim.AdamW))
    with monkeypatch.context() as patch:
        for module, name in [(pickle, "load"), (pickle, "loads"), (pickle, "Unpickler"), (torch, "load")]:
            patch.setattr(module, name, None)
        assert checkpoints.resume().step == 2
    assert sorted(os.listdir(tmp_path / "step-000002")) == sorted(FILES)
    saved = load_file(tmp_path / "step-000002" / FILES[0])
    torch.testing.assert_close(saved, {f"weights/{name}": weight for name, weight in weights.items()}, rtol=0, atol=0)


def test_frozen_weights_buffers_of_every_kind_and_the_learning_rate_come_back(world, tmp_path):
    def make(seed):
        torch.manual_seed(seed)
        model = nn.Linear(2, 2)
        for index, dtype in enumerate([torch.bool, torch.bfloat16, torch.int64, torch.float64, torch.complex64]):
            model.register_buffer(f"kept{index}", (torch.randn(3, 3) * 9).to(dtype).T)
        model.bias.requires_grad_(False)
        model.register_buffer("nothing", torch.ones(0))
        model.register_buffer("scalar", torch.rand(()))
        return Engine(model, lambda parameters: torch.optim.SGD(parameters, lr=seed), world=world)

    saved, loaded = make(1), make(2)
    Checkpoints(tmp_path, {"actor": saved}).save(0)
    assert Checkpoints(tmp_path, {"actor": loaded}).resume().step == 0
    torch.testing.assert_close(loaded.model.state_dict(), saved.model.state_dict(), rtol=0, atol=0)
    assert loaded.optimizer.param_groups[0]["lr"] == 1
    with pytest.raises(InputError, match="none named 'model'"):
        Checkpoints(tmp_path, loaded).resume()
    with pytest.raises(InputError, match="of another model"):
        Checkpoints(tmp_path, {"actor": toy_engine(world)}).resume()
    with pytest.raises(InputError, match="must be JSON"):
        Checkpoints(tmp_path, loaded).save(1, {"tensor": torch.ones(1)})


def test_a_scheduler_made_after_resuming_starts_from_the_original_learning_rate(world, tmp_path):
    engine = toy_engine(world)
    torch.optim.lr_scheduler.LambdaLR(engine.optimizer, lambda step: 0.5)
    Checkpoints(tmp_path, engine).save(0)
    Checkpoints(tmp_path, engine := toy_engine(world)).resume()
    assert torch.optim.lr_scheduler.LambdaLR(engine.optimizer, lambda step: 0.5).get_last_lr() == [0.025]


def test_saving_below_another_runs_newer_step_is_refused(world, tmp_path):
    Checkpoints(tmp_path, toy_engine(world)).save(100)
    with pytest.raises(InputError, match="already holds step 100"):
        Checkpoints(tmp_path, toy_engine(world)).save(5)


@pytest.mark.parametrize("renames", [1, 2, 3])
def test_a_kill_after_any_rename_of_saving_a_step_again_leaves_it_loadable(world, tmp_path, renames):
    def program():
        checkpoints = Checkpoints(tmp_path, toy_engine(instep.start("cpu")), keep=1)
        checkpoints.save(7)
        rename, done = os.rename, []

        def rename_and_die(*paths):
            done.append(rename(*paths))
            if len(done) == renames:
                os._exit(9)

        os.rename = rename_and_die
        checkpoints.save(7)

    with Pool(1, device=None) as pool, pytest.raises(AssertionError, match="its process ended"):
        pool.run(program)
    checkpoints = Checkpoints(tmp_path, toy_engine(world), keep=1)
    assert checkpoints.resume().step == 7
    checkpoints.save(8)
    assert os.listdir(tmp_path) == ["step-000008"]


def test_a_background_save_holds_the_state_as_it_was_and_prunes_only_after_committing(world, tmp_path):
    engine, gate = toy_engine(world), threading.Event()
    checkpoints = Checkpoints(tmp_path, engine, keep=1)
    checkpoints.save(0)
    toy_step(engine, BATCHES[0])
    expected = weights_of(engine)
    with world.hooks.listening(SaveEvent, lambda event: event.phase == "save" and gate.wait(60)):
        checkpoints.save(1, background=True)
        toy_step(engine, BATCHES[1])
        assert stored.saved_steps(tmp_path) == [0]
        gate.set()
        checkpoints.wait()
    assert stored.saved_steps(tmp_path) == [1]
    checkpoints.resume()
    torch.testing.assert_close(weights_of(engine), expected, rtol=0, atol=0)


@pytest.mark.parametrize("fails", [False, True])
def test_weights_lent_to_a_slow_writer_are_saved_as_they_were_and_never_block_for_good(
    world, tmp_path, monkeypatch, fails
):
    engine, write = toy_engine(world, torch.optim.AdamW), stored._write
    engine.model.register_buffer("seen", torch.zeros(1))
    engine = Engine(engine.model, torch.optim.AdamW, world=world)
    toy_step(engine, BATCHES[0])
    expected, updating = copy.deepcopy(engine.state_dict()), threading.Event()

    def write_late(path, pieces):
        assert updating.wait(60)
        time.sleep(0.1)
        if fails:
            raise OSError(5, "Input/output error")
        return write(path, pieces)

    monkeypatch.setattr(stored, "_write", write_late)
    checkpoints = Checkpoints(tmp_path, engine)
    with (
        world.hooks.listening(EngineEvent, lambda event: event.phase == "update" and updating.set()),
        checkpoints.lending_weights(),
    ):
        checkpoints.save(1, background=True)
        engine.model.seen += 1
        toy_step(engine, BATCHES[1])
    with pytest.raises(SaveFailedError) if fails else nullcontext():
        checkpoints.resume()
        for part in ("weights", "buffers", "optimizer"):
            torch.testing.assert_close(engine.state_dict()[part], expected[part], rtol=0, atol=0)


def test_a_copy_that_does_not_fit_means_a_blocking_save(world, tmp_path, monkeypatch, caplog):
    engine = toy_engine(world)
    memory = world.accelerator.memory()
    monkeypatch.setattr(world.accelerator, "memory", lambda: type(memory)(memory.used, memory.used, available=100))
    with inject(world, Fault("full-disk", phase="save")), pytest.raises(SaveFailedError):
        Checkpoints(tmp_path, engine).save(1, background=True)
    assert "does not fit in memory" in caplog.text


def test_a_protected_step_survives_pruning_as_long_as_a_kept_checkpoint_needs_it(world, tmp_path):
    checkpoints, found = Checkpoints(tmp_path, toy_engine(world), keep=2), []
    for step, best in enumerate([1, 1, 1, 1, 5, 5, 5], start=1):
        checkpoints.save(step, protect=best)
        found.append(stored.saved_steps(tmp_path))
    assert found[3:] == [[1, 3, 4], [1, 4, 5], [5, 6], [5, 6, 7]]


def test_a_failed_background_save_is_raised_on_all_ranks(ranks, tmp_path):
    def fail(world):
        words = "Could not save step 3 .* No space left on device. The checkpoint of step 2 is whole"
        with inject(world, Fault("full-disk", step=3, phase="save")), pytest.raises(SaveFailedError, match=words):
            train(world, tmp_path, 4, keep=1)

    ranks(2).run(fail)
    assert os.listdir(tmp_path) == ["step-000002"]


def test_a_disk_that_is_really_full_leaves_the_earlier_checkpoints_whole(world, tmp_path):
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1600k", "none", tmp_path], capture_output=True).returncode:
        pytest.skip("mounting a small file system takes privileges")
    try:
        checkpoints = Checkpoints(tmp_path, Engine(nn.Linear(500, 500), torch.optim.SGD, world=world), keep=1)
        checkpoints.save(1)
        with pytest.raises(SaveFailedError, match=r"No space left on device\. The checkpoint of step 1 is whole"):
            checkpoints.save(2)
        assert os.listdir(tmp_path) == ["step-000001"] and checkpoints.resume().step == 1
    finally:
        subprocess.run(["umount", "--lazy", tmp_path], check=True)


def test_saving_works_after_the_world_has_closed(world, tmp_path):
    def program():
        with instep.start("cpu") as own:
            engine = toy_engine(own)
            toy_step(engine, BATCHES[0])
        Checkpoints(tmp_path, engine).save(1)
        return weights_of(engine)

    with Pool(2, device=None) as pool:
        expected = pool.run(program)[0]
    engine = toy_engine(world)
    assert Checkpoints(tmp_path, engine).resume().step == 1
    torch.testing.assert_close(weights_of(engine), expected, rtol=0, atol=0)
    with pytest.raises(InputError, match="the optimizer SGD"):
        train(world, tmp_path, 1)


def test_a_save_that_outlasts_the_time_out_does_not_end_the_job(tmp_path):
    def program():
        with instep.start("cpu") as world, world.subgroup(range(2), timeout=2) as impatient:
            with inject(impatient, Fault("slow", phase="save")):
                Checkpoints(tmp_path, toy_engine(impatient)).save(1)
            return stored.saved_steps(tmp_path)

    with Pool(2, device=None) as pool:
        assert pool.run(program) == [[1], [1]]


def test_a_newer_format_is_refused_by_name(world, ranks, tmp_path, monkeypatch):
    ranks(2).run(train_sharded, tmp_path, 1, "shard-optimizer")
    monkeypatch.setattr(stored, "FORMAT", 1)
    with pytest.raises(InputError, match="format 2, from a newer instep"):
        train(world, tmp_path, 1)


def train_sharded(world, folder, until, strategy):
    model = Toy()
    model.out.requires_grad_(False)
    model.scale = nn.Parameter(torch.tensor(1.0))
    model.register_forward_hook(lambda module, inputs, output: output * module.scale)
    optimizer = partial(torch.optim.AdamW, lr=0.01, eps=0.01)  # with this eps, rounding noise stays small
    engine = Engine(model, optimizer, world=world, strategy=strategy, blocks=model.blocks)
    engine.keep_average(0.5)
    checkpoints = Checkpoints(folder, engine)
    resumed = checkpoints.resume()
    with checkpoints.lending_weights():
        for step in range(resumed.step if resumed else 0, until):
            toy_step(engine, BATCHES[step])
            checkpoints.save(step + 1, background=step % 2 == 0)
    checkpoints.wait()
    state = engine.state_dict()
    return resumed, copy.deepcopy({part: state[part] for part in ("weights", "average", "optimizer", "steps")})


LAYOUTS = [("replicate", 1), ("shard-optimizer", 2), ("shard-optimizer", 3), ("shard", 1), ("shard", 2), ("shard", 3)]


@pytest.mark.parametrize(("strategy", "size"), LAYOUTS)
def test_a_checkpoint_of_any_strategy_and_process_count_resumes_on_any_other(ranks, tmp_path, strategy, size):
    _, undisturbed = ranks(1).run(train_sharded, tmp_path / "whole", 3, "replicate")[0]
    _, saved = ranks(size).run(train_sharded, tmp_path / "first", 2, strategy)[0]
    for other, count in LAYOUTS:
        shutil.copytree(tmp_path / "first", folder := tmp_path / f"{other}-{count}")
        torch.testing.assert_close(ranks(count).run(train_sharded, folder, 2, other)[-1][1], saved, rtol=0, atol=0)
        resumed, state = ranks(count).run(train_sharded, folder, 3, other)[-1]
        assert resumed.step == 2
        torch.testing.assert_close(state, undisturbed)


def test_each_rank_writes_only_its_shards_and_a_reader_gets_whole_tensors_even_after_pruning(ranks, tmp_path):
    _, state = ranks(3).run(train_sharded, tmp_path, 1, "shard")[0]
    folder = tmp_path / "step-000001"
    files = [load_file(folder / f"model.rank-{rank}.weights.safetensors") for rank in range(3)]
    assert [len(file["weights/blocks.0.0.weight"]) for file in files] == [2, 2, 0]
    assert ["weights/scale" in file for file in files] == [True, False, False]
    assert len(os.listdir(folder)) == 3 * 3 + 2
    with stored.open_weights(folder, "model") as saved:
        shutil.rmtree(folder)
        for kind in ("weights", "average"):
            found = {name: tensor.read() for name, tensor in saved[kind].items()}
            torch.testing.assert_close(found, state[kind], rtol=0, atol=0)


@pytest.mark.parametrize(("strategy", "shard_size"), [("replicate", None), ("shard", 2)])
def test_replicas_write_and_read_parts_of_what_they_all_hold(ranks, tmp_path, strategy, shard_size):
    def save_and_load(world):
        def make(seed):
            torch.manual_seed(seed)
            model = Toy()
            options = {"strategy": strategy, "shard_size": shard_size, "blocks": model.blocks}
            return Engine(model, torch.optim.AdamW, world=world, **options)

        saved, loaded = make(0), make(1)
        toy_step(saved, BATCHES[0])
        with mock.patch.multiple("instep.training.checkpoint.replicas", _SAVED_TOGETHER=0, _READ_TOGETHER=0):
            Checkpoints(tmp_path, saved).save(1)
            Checkpoints(tmp_path, loaded).resume()
        for part in ("weights", "optimizer"):
            torch.testing.assert_close(loaded.state_dict()[part], saved.state_dict()[part], rtol=0, atol=0)

    ranks(4).run(save_and_load)
    assert stored.read_state(tmp_path / "step-000001")["writers"] == (shard_size or 4)


def test_a_damaged_file_of_any_rank_is_found(ranks, tmp_path):
    ranks(2).run(train_sharded, tmp_path, 2, "shard")
    (tmp_path / "step-000002" / "model.rank-1.optimizer.safetensors").unlink()
    assert ranks(3).run(train_sharded, tmp_path, 1, "shard")[2][0].step == 1


@pytest.mark.parametrize("step", [2, 3])
@pytest.mark.parametrize("rank", [0, 1])
def test_a_rank_that_cannot_write_its_shards_fails_the_save_on_all(ranks, tmp_path, rank, step):
    def fail(world):
        words = f"Could not save step {step} .*{'on rank 1' * rank}: No space left on device"
        fault = Fault("full-disk", rank=rank, step=step, phase="save")
        with inject(world, fault), pytest.raises(SaveFailedError, match=words):
            train_sharded(world, tmp_path, 4, "shard-optimizer")

    ranks(3).run(fail)
    assert max(stored.saved_steps(tmp_path)) == step - 1


def test_draining_gives_up_on_a_rank_that_never_delivers(ranks, tmp_path):
    def drain(world):
        checkpoints = Checkpoints(tmp_path, toy_engine(world, strategy="shard-optimizer"))
        with mock.patch.object(manager, "_PATIENCE_SECONDS", 0.1), inject(world, Fault("error", rank=1, phase="save")):
            checkpoints.save(1, background=True)
            checkpoints.drain()

    ranks(2).run(drain)
    assert os.listdir(tmp_path) == []
