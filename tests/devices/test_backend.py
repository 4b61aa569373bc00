"""`world.backend` is the live group's, and nothing else depends on a backend's name."""

import os

import pytest
import torch
import torch.distributed as dist

import instep
from instep.devices.registry import find_accelerator
from instep.devices.vendors import Gaudi
from instep.testing.sim import Simulated
from instep.training.checkpoint.format import damage
from tests.agreement import assert_same_run
from tests.devices import standins
from tests.gpu.checks import train
from tests.ranks import Pool
from tests.tiny import read_metrics

MISLEADING = {
    "BACKEND": "nccl",
    "DIST_BACKEND": "nccl",
    "TORCH_DISTRIBUTED_BACKEND": "mpi",
    "PL_TORCH_DISTRIBUTED_BACKEND": "gloo",
    "ACCELERATE_TORCH_DEVICE": "cuda",
    "DS_ACCELERATOR": "cuda",
    "HABANA_VISIBLE_MODULES": "1,2",
    "ASCEND_RT_VISIBLE_DEVICES": "2,3",
}


@pytest.mark.parametrize(("name", "cards"), [("hpu", ["1", "2"]), ("npu", [0, 1])])
def test_both_kinds_of_hccl_train_and_save(name, cards, settings, on_cpu, tmp_path):
    def body():
        standins.plug_in(name, tmp_path)
        Gaudi.device_type = "gaudi"  # The type that its stand-in computes on.
        with instep.start() as world:
            lines = train(world, settings, tmp_path / "run")
            card = os.environ["HLS_MODULE_ID"] if name == "hpu" else world.device.index
            return (world.accelerator.name, world.backend, card), lines, standins.calls.count("mark_step")

    with Pool(2, device=None, env=MISLEADING) as pool:
        found, lines, marks = zip(*pool.run(body), strict=True)
    assert list(found) == [(name, "hccl", card) for card in cards]
    assert_same_run(lines[0], read_metrics(on_cpu))
    assert min(marks) >= 10 if name == "hpu" else max(marks) == 0  # after each micro-batch and each update
    saved = sorted((tmp_path / "run/checkpoints").iterdir())
    assert {folder.name: damage(folder) for folder in saved} == {f"step-00000{step}": None for step in (2, 4, 5)}


@pytest.mark.parametrize(
    ("made", "device", "backend"),
    [
        ("simccl", "sim", "simccl"),
        ("cpu:gloo,sim:simccl", "sim", "simccl"),
        ("cpu:gloo,sim:simccl", "cpu", "gloo"),
        ("gloo", "sim", "gloo"),
    ],
)
def test_the_backend_of_a_group_that_the_user_made(made, device, backend):
    def body():
        find_accelerator("sim")
        Simulated.backend = "not to be asked"
        store = dist.FileStore(os.environ["INSTEP_STORE_FILE"], 2)
        dist.init_process_group(made, store=store, rank=int(os.environ["RANK"]), world_size=2)
        with instep.start(device) as world:
            return world.backend, world.all_reduce(torch.ones(1, device=world.device)).item()

    with Pool(2, device=None, env=MISLEADING) as pool:
        assert pool.run(body) == [(backend, 2)] * 2
