import os
import sys
import warnings
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from instep.devices import host_memory
from instep.devices.contract import Memory
from instep.devices.cuda import accelerator as cuda
from instep.devices.ray_names import shared_cards
from instep.devices.registry import find_accelerator, survey
from instep.devices.visible_cards import first_card
from instep.engine.parallel.placement import can_shard
from instep.errors import InputError
from instep.lm.hf.four_bit import quantize
from tests.devices import standins
from tests.devices.standins import GB, VENDORS
from tests.ranks import Pool

PLUGINS = [name for name, vendor in VENDORS.items() if vendor.package]

pytestmark = pytest.mark.skipif(torch.accelerator.is_available(), reason="a real accelerator would answer instead")


def in_new_process(function, *args, **env):
    with Pool(1, device=None, env=env) as pool:
        return pool.run(function, *args)[0]


def refusal(function, *args):
    with pytest.raises(InputError) as raised:
        function(*args)
    return str(raised.value)


def exercise(name, folder):
    vendor = VENDORS[name]
    standins.plug_in(name, folder)
    host_memory.free_bytes = lambda: 64 * GB
    accelerator = find_accelerator()
    assert (accelerator.name, accelerator.backend) == (name, vendor.backend)
    assert accelerator.chip() == f"{name} card"
    assert accelerator.fastest_precision() == "bf16"

    if vendor.variable:
        assert accelerator.count() == standins.CARDS
        os.environ[vendor.variable] = "3,2"
    count = accelerator.default_processes()
    assert count == (2 if vendor.variable else 1)
    device = accelerator.select(count - 1, count)
    if name == "hpu":
        assert (device, os.environ["HLS_MODULE_ID"]) == (torch.device("hpu", 0), "2")
        assert "hccl" in standins.calls
    else:
        assert device == torch.device(vendor.device_type, count - 1)
        assert name == "mps" or ("set_device", 1) in standins.calls
    message = refusal(accelerator.select, 0, 3)
    assert f"3 processes and {count} device" in message
    assert vendor.variable is None or f"{vendor.variable}='3,2'" in message

    assert accelerator.memory() == Memory(used=2 * GB, peak=3 * GB, available=10 * GB)
    accelerator.cap_memory(6 * GB)
    assert accelerator.memory().available == 4 * GB
    accelerator.release_memory()
    accelerator.synchronize()
    accelerator.end_step()
    expected = ["mark_step"] if name == "hpu" else [("fraction", 6 / (12 if name == "mps" else 16)), "empty_cache"]
    assert standins.calls[-len(expected) :] == expected

    assert accelerator.is_out_of_memory(vendor.out_of_memory)
    assert accelerator.is_out_of_memory(accelerator.out_of_memory_error())
    assert not accelerator.is_out_of_memory(RuntimeError("shape '[3]' is invalid for input of size 4"))
    accelerator.tune()


@pytest.mark.parametrize("name", VENDORS)
def test_entry_against_its_stand_in(name, tmp_path):
    in_new_process(exercise, name, tmp_path)


def test_an_intel_gpu_that_does_not_tell_its_free_memory_is_held_to_its_size_and_the_hosts(tmp_path):
    def look():
        def refuse():
            raise RuntimeError("The device doesn't support querying the available free memory.")

        standins.plug_in("xpu", tmp_path)
        torch.xpu.mem_get_info = refuse
        torch.xpu.get_device_properties = lambda: SimpleNamespace(total_memory=16 * GB)
        accelerator, found = find_accelerator(), []
        for free in (64 * GB, 5 * GB):
            host_memory.free_bytes = lambda free=free: free
            found.append(accelerator.memory().available)
        accelerator.cap_memory(4 * GB)
        return found, standins.calls[-1]

    assert in_new_process(look) == ([14 * GB, 6 * GB], ("fraction", 0.25))


def test_a_gaudi_that_the_user_has_named_is_kept_and_not_shared(tmp_path):
    def look():
        standins.plug_in("hpu", tmp_path)
        accelerator = find_accelerator()
        accelerator.select(0, accelerator.default_processes())
        return os.environ["HLS_MODULE_ID"], first_card(accelerator).split(), refusal(accelerator.select, 1, 2)

    kept, card, message = in_new_process(look, HLS_MODULE_ID="2", HABANA_VISIBLE_MODULES="1,2")
    assert kept == "2" and "2" in card and "2 processes and 1 device" in message and "HLS_MODULE_ID='2'" in message


@pytest.mark.parametrize(("name", "shards"), [("musa", False), ("npu", True)])
def test_a_replaced_fsdp_and_bitsandbytes_missing_backend_are_not_used(name, shards, tmp_path):
    def look():
        standins.plug_in(name, tmp_path)
        accelerator = find_accelerator()
        device = torch.device(accelerator.device_type, 0)
        on_cpu = quantize(torch.randn(2, 64), torch.device("cpu"))
        kernels = on_cpu._has_kernel(), replace(on_cpu, packed=on_cpu.packed.to(device))._has_kernel()
        return can_shard(SimpleNamespace(device=device, accelerator=accelerator)), kernels

    pytest.importorskip("bitsandbytes")
    assert in_new_process(look) == (shards, (True, False))


def test_rays_workers_see_each_others_cards_whatever_the_vendor():
    workers = [{"ASCEND_RT_VISIBLE_DEVICES": card, "CUDA_VISIBLE_DEVICES": ""} for card in ("10", "2", "3")]
    assert shared_cards(workers) == {"ASCEND_RT_VISIBLE_DEVICES": "2,3,10"}


def test_every_built_in_entry_has_a_stand_in():
    ours = [each.name for each in survey() if type(each.accelerator).__module__.startswith("instep.devices")]
    assert set(ours) == {*VENDORS, "cpu"}


def test_without_accelerators_auto_is_the_cpu_and_no_plugin_is_imported():
    def look():
        return find_accelerator().name, set(sys.modules), hasattr(torch, "sim")

    name, modules, has_sim = in_new_process(look)
    assert (name, has_sim) == ("cpu", False)
    assert not modules & {VENDORS[plugin].package for plugin in PLUGINS}


@pytest.mark.parametrize("name", PLUGINS)
def test_a_broken_plugin_stops_auto_but_not_the_cpu(name, tmp_path):
    def look():
        standins.plug_in(name, tmp_path, source="raise OSError('libdriver.so: cannot open shared object file')")
        return refusal(find_accelerator), refusal(find_accelerator, name), find_accelerator("cpu").name

    automatic, named, fallback = in_new_process(look)
    assert automatic == named
    assert f"The {name} device is not usable" in named and "OSError: libdriver.so" in named
    assert fallback == "cpu"


def test_a_plugin_that_sees_no_card_is_broken_unless_the_cards_are_hidden(tmp_path):
    def look():
        standins.CARDS = 0
        standins.plug_in("npu", tmp_path)
        message = refusal(find_accelerator)
        os.environ["ASCEND_RT_VISIBLE_DEVICES"] = ""
        return message, find_accelerator().name, refusal(find_accelerator, "npu")

    broken, hidden, named = in_new_process(look)
    assert "torch_npu is installed, but torch" in broken
    assert hidden == "cpu"
    assert "under ASCEND_RT_VISIBLE_DEVICES=''" in named


def test_a_kunlun_is_never_taken_for_an_nvidia_gpu(tmp_path):
    def look():
        standins.plug_in("kunlun", tmp_path)
        standins.load("kunlun")  # Its images load it at start-up.
        return refusal(find_accelerator, "cuda")

    assert "This machine has: kunlun, cpu" in in_new_process(look)


@pytest.fixture
def nvidia_hardware(tmp_path, monkeypatch):
    (tmp_path / "nvidia0").touch()
    monkeypatch.setattr(cuda, "DEVICE_FILES", tmp_path)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def test_a_gpu_with_a_bad_driver_stops_auto(nvidia_hardware, monkeypatch):
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: warnings.warn("The driver is too old", stacklevel=1))
    message = refusal(find_accelerator)
    assert "nvidia0 exists, but torch" in message and "The driver is too old" in message


def test_a_gpu_that_this_torch_cannot_use_is_mentioned(nvidia_hardware, monkeypatch, caplog):
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: False)
    monkeypatch.setattr("instep.notices.logger.propagate", True)
    assert find_accelerator().name == "cpu"
    assert "is built without CUDA" in caplog.text


@pytest.mark.parametrize(("name", "hint"), [("cdua", "cuda"), ("Gaudi", "hpu"), ("cuda:1", "cuda"), ("atuo", "auto")])
def test_a_misspelt_device_gets_a_suggestion(name, hint):
    assert f"no device called {name!r}. Did you mean {hint}? The names are auto, cpu," in refusal(
        find_accelerator, name
    )


@pytest.mark.parametrize(("name", "reason"), [("cuda", "sees no such device"), ("npu", "torch_npu is not installed")])
def test_an_absent_device_says_why_and_what_is_there(name, reason):
    message = refusal(find_accelerator, name)
    assert reason in message and message.endswith("This machine has: cpu.")


ACME = """
from instep.devices.cpu.accelerator import Cpu
class Acme(Cpu):
    name = "acme"
"""


@pytest.mark.parametrize("source", [ACME, "import acme_runtime"], ids=["working", "broken"])
def test_a_vendor_adds_its_entry_through_the_entry_point(source, tmp_path, monkeypatch):
    info = tmp_path / "acme-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: acme\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[instep.devices]\nacme = acme_entry:Acme\n")
    (tmp_path / "acme_entry.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    try:
        if source == ACME:
            assert find_accelerator().name == find_accelerator("acme").name == "acme"
        else:
            assert "No module named 'acme_runtime'" in refusal(find_accelerator)
    finally:
        sys.modules.pop("acme_entry", None)
