"""The CUDA entry's own logic, with stand-ins for the flash kernels. tests/gpu has the same checks for real ones."""

import shutil
from types import SimpleNamespace

import pytest
import torch

from instep.devices.cuda import attention as choosing
from instep.devices.cuda.accelerator import Cuda
from instep.devices.cuda.attention import Call, candidates
from tests import hearing
from tests.devices import flash_standins
from tests.devices.attention_kit import BRANCHING, LAYERS, PLAIN, Layer, assert_agrees, bytes_kept, row_of

CPU = torch.device("cpu")
FA2, FA3, FA4 = (f"FlashAttention {version}" for version in (2, 3, 4))
TORCH, TRITON = "variable-length attention", "Triton attention"
DISTRIBUTIONS = {FA2: "flash-attn", FA3: "flash-attn-3", FA4: "flash-attn-4", TORCH: None}


@pytest.fixture
def hopper(monkeypatch):
    """Gives the set of installed distributions, which starts empty. Any library can be imported."""
    installed = set()
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setattr(choosing, "_has", installed.__contains__)
    monkeypatch.setattr(choosing, "_has_triton", lambda: "triton" in installed)
    with flash_standins.libraries():
        yield installed
    choosing.works.cache_clear()
    choosing._note_fallback.cache_clear()


@pytest.mark.parametrize(
    ("library", "layer"),
    [(name, layer) for name in DISTRIBUTIONS for layer in ("plain", "sinks")]
    + [(FA2, "soft cap"), (FA3, "everything"), (FA4, "everything")],
)
def test_each_library_agrees_with_separate_rows_and_keeps_no_gathered_prefix(hopper, library, layer):
    hopper.add(DISTRIBUTIONS[library])
    with hearing.notices() as said:
        for packing in (PLAIN, BRANCHING):
            attention = Cuda().attention(packing, CPU)
            assert_agrees(attention, packing, LAYERS[layer], torch.bfloat16)
            assert list(attention._kernels) == [library]
    assert said == [] and not torch.are_deterministic_algorithms_enabled()
    assert bytes_kept(attention, BRANCHING, LAYERS[layer], torch.bfloat16) < 1.1


@pytest.mark.parametrize(
    ("changes", "packing", "generation", "expected"),
    [
        ({}, BRANCHING, 9, [FA3, FA4, FA2, TORCH, TRITON]),
        ({}, PLAIN, 8, [FA2, TORCH, TRITON]),
        ({}, PLAIN, 10, [FA4, FA2, TORCH, TRITON]),
        ({}, PLAIN, 7, []),
        ({"capped": True, "head_dim": 256, "value_dim": 256}, PLAIN, 9, [FA4, FA2, TRITON]),
        ({"head_dim": 192}, PLAIN, 9, [FA3, FA4, TRITON]),
        ({"head_dim": 36, "value_dim": 36}, PLAIN, 9, [TRITON]),
        ({"head_dim": 512, "value_dim": 512}, PLAIN, 9, []),
        ({"dtype": torch.float32}, PLAIN, 9, [TRITON]),
        ({}, row_of(350_000), 9, [FA3, FA4, TRITON]),
        ({}, row_of(1000, *[(10, 0, 1000)] * 8), 9, [TRITON]),
    ],
)
def test_the_order_of_kernels(hopper, changes, packing, generation, expected):
    hopper.update(DISTRIBUTIONS.values(), ["triton"])
    llama = {"dtype": torch.bfloat16, "group": 4, "head_dim": 128, "value_dim": 128, "windowed": False, "capped": False}
    assert list(candidates(Call(**llama | changes), packing, generation)) == expected


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (lambda settings: settings | {"cap": 0.0}, "off the reference"),
        (lambda settings: settings | {"left": settings["left"] + 1}, "off the reference"),
        (lambda settings: settings["no such kernel"], "no such kernel"),
    ],
    ids=["ignores the soft cap", "sees one key more", "raises"],
)
def test_a_kernel_whose_backward_fails_its_trial_gives_way(hopper, fault, reason, monkeypatch):
    hopper.add(DISTRIBUTIONS[FA3])
    backward = flash_standins.backward
    monkeypatch.setattr(flash_standins, "backward", lambda *tensors, **settings: backward(*tensors, **fault(settings)))
    with hearing.notices() as said:
        for _ in range(2):
            assert_agrees(Cuda().attention(PLAIN, CPU), PLAIN, Layer(window=9, soft_cap=2.0), torch.bfloat16)
    assert len(said) == 2 and FA3 in said[0] and reason in said[0] and "a segment at a time" in said[1]


def test_a_trial_may_fall_inside_a_checkpointed_layer(hopper):
    attention = Cuda().attention(BRANCHING, CPU)

    def checkpointed(*heads, **options):
        return torch.utils.checkpoint.checkpoint(attention, *heads, **options, use_reentrant=False)

    assert_agrees(checkpointed, BRANCHING, LAYERS["window"], torch.float16)
    assert list(attention._kernels) == [TORCH]


def test_index_tensors_are_sent_once_for_all_layers(hopper, monkeypatch):
    sent = []
    monkeypatch.setattr(Cuda, "send", lambda self, tensor, device: sent.append(tensor) or tensor)
    attention, counts = Cuda().attention(BRANCHING, CPU), []
    for layer in ("plain", "window", "plain"):
        assert_agrees(attention, BRANCHING, LAYERS[layer], torch.float16)
        counts.append(len(sent))
    assert counts == [5, 5, 5]


@pytest.mark.parametrize(("precision", "tf32"), [("fp32", False), ("bf16", True), ("fp16", True)])
def test_tf32_serves_mixed_precision_only_and_is_switched_back(precision, tf32):
    def switches():
        with torch.backends.cudnn.flags():  # as some models do; it raises if the switches were set in mixed ways
            pass
        return torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32

    before = switches()
    with Cuda().matrix_route(precision):
        assert switches() == (tf32, tf32)
    assert switches() == before


def test_bf16_is_not_offered_where_it_would_be_emulated(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation=True: including_emulation)
    assert (Cuda().precisions(), Cuda().fastest_precision()) == (("fp32", "fp16"), "fp32")


def test_a_small_dev_shm_and_cards_that_slurm_hides_are_hazards(monkeypatch):
    def hazards(free, local_size, visible):
        monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=free))
        monkeypatch.setattr(Cuda, "count", lambda self: visible)
        return Cuda().link_hazards(local_size)

    monkeypatch.setenv("SLURM_JOB_ID", "7")
    assert hazards(1 << 30, 8, 8) == hazards(0, 1, 1) == []
    (small,), (hidden,) = hazards(64 << 20, 8, 8), hazards(1 << 30, 8, 1)
    assert "--shm-size" in small and "--gpus-per-node instead of --gpus-per-task" in hidden
