"""Stand-ins for the vendors' plug-ins, with the names, quirks and errors of the real ones.

Each changes torch for good, so it needs a process of its own. Those that add a device type compute on the simulator.
"""

import os
import sys
from dataclasses import dataclass
from types import SimpleNamespace

import torch

from instep.devices.contract import Limits
from instep.testing.sim.hardware import hardware
from instep.testing.sim.plugin import install

CARDS, GB = 4, 10**9
calls = []


@dataclass(frozen=True)
class Vendor:
    device_type: str
    backend: str
    variable: str | None
    out_of_memory: BaseException
    package: str | None = None


VENDORS = {
    "cuda": Vendor("cuda", "nccl", "CUDA_VISIBLE_DEVICES", torch.OutOfMemoryError("CUDA out of memory.")),
    "rocm": Vendor("cuda", "nccl", "HIP_VISIBLE_DEVICES", torch.OutOfMemoryError("HIP out of memory.")),
    "kunlun": Vendor("cuda", "nccl", "CUDA_VISIBLE_DEVICES", RuntimeError("CUDA out of memory."), "torch_xmlir"),
    "xpu": Vendor("xpu", "xccl", "ZE_AFFINITY_MASK", torch.OutOfMemoryError("XPU out of memory.")),
    "mps": Vendor("mps", "gloo", None, RuntimeError("MPS backend out of memory (MPS allocated: 17.9 GB)")),
    "npu": Vendor("npu", "hccl", "ASCEND_RT_VISIBLE_DEVICES", RuntimeError("NPU out of memory. Tried"), "torch_npu"),
    "mlu": Vendor("mlu", "cncl", "MLU_VISIBLE_DEVICES", RuntimeError("MLU out of memory. Tried"), "torch_mlu"),
    "musa": Vendor("musa", "mccl", "MUSA_VISIBLE_DEVICES", MemoryError("MUSA out of memory. Tried"), "torch_musa"),
    "hpu": Vendor(
        "hpu",
        "hccl",
        "HABANA_VISIBLE_MODULES",
        RuntimeError("[Rank:0] FATAL ERROR :: MODULE:PT_DEVMEM Allocation failed for size::939524096 (896)MB"),
        "habana_frameworks",
    ),
}
GAUDI_FILES = {
    "__init__.py": "",
    "torch/__init__.py": "from tests.devices import standins\nstandins.load('hpu')",
    "torch/core.py": "from tests.devices import standins\ndef mark_step(): standins.calls.append('mark_step')",
    "torch/distributed/__init__.py": "",
    "torch/distributed/hccl.py": "from tests.devices import standins\nstandins.calls.append('hccl')",
}


def plug_in(name, folder, source=None):
    """Make this process look like the vendor's machine. A plug-in is only installed: importing it is instep's job."""
    package = VENDORS[name].package
    if package is None:
        return load(name)
    files = GAUDI_FILES if name == "hpu" else {"__init__.py": f"import {__name__}\n{__name__}.load({name!r})"}
    site = folder / f"site-{os.getpid()}"
    for path, text in files.items():
        (site / package / path).parent.mkdir(parents=True, exist_ok=True)
        (site / package / path).write_text(source or text)
    return sys.path.insert(0, str(site))


def load(name):
    """A card of 16 GB, of which this process uses 2 and has reserved 3, and other processes hold 4."""
    vendor = VENDORS[name]

    def count():
        visible = os.environ.get(vendor.variable or "")
        return CARDS if visible is None or name == "hpu" else len([each for each in visible.split(",") if each])

    functions = {
        "is_available": lambda: count() > 0,
        "device_count": count,
        "set_device": lambda index: calls.append(("set_device", index)),
        "get_device_name": lambda: f"{name} card",
        "synchronize": lambda: None,
        "mem_get_info": lambda: (9 * GB, 16 * GB),
        "memory_allocated": lambda: 2 * GB,
        "max_memory_allocated": lambda: 3 * GB,
        "memory_reserved": lambda: 3 * GB,
        "set_per_process_memory_fraction": lambda fraction: calls.append(("fraction", fraction)),
        "empty_cache": lambda: calls.append("empty_cache"),
        "is_bf16_supported": lambda including_emulation=True: True,
    }
    if name == "mps":
        torch.backends.mps.get_name = functions["get_device_name"]
        torch.backends.mps.is_macos_or_newer = lambda major, minor: True
        functions |= {
            "device_count": lambda: 1,
            "current_allocated_memory": lambda: 2 * GB,
            "driver_allocated_memory": lambda: 3 * GB,
            "recommended_max_memory": lambda: 12 * GB,
        }
    if name == "rocm":
        torch.version.hip = "7.0"
    if name == "hpu":
        # torch has this device type built in, without kernels, so the simulator computes under another name.
        install("gaudi", vendor.backend)
        hardware().limits = Limits(no_float64=True, no_int64_collectives=True, no_average_collective=True)
        torch.hpu = torch.gaudi
        functions |= {"mem_get_info": lambda: (10 * GB, 12 * GB), "memory_reserved": lambda: 12 * GB}
        del functions["empty_cache"], functions["set_per_process_memory_fraction"]
    elif not hasattr(torch, vendor.device_type):
        install(vendor.device_type, vendor.backend)
    module = getattr(torch, vendor.device_type)
    for function_name, function in functions.items():
        if isinstance(module, SimpleNamespace) or hasattr(module, function_name):  # torch's own gain no new names
            setattr(module, function_name, function)
