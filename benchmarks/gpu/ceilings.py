"""The part `ceilings`: the memory bandwidth and the rate of matmuls that this card really reaches."""

import statistics
import time
from collections.abc import Callable, Iterator
from importlib.metadata import distributions

import torch

import instep
from benchmarks.gpu.runner import Bench, Result, Row, figure
from instep.devices.peaks import peak_flops

_PACKAGES = ("torch", "triton", "transformers", "peft", "liger_kernel", "bitsandbytes")


def part(bench: Bench) -> Iterator[Row]:
    (found,) = bench.measure("ceilings", _ceilings, bench.device, bench.is_toy, limit=60) or [{}]
    yield figure("copy bandwidth, read and written", found.get("bandwidth_gb"), "{:,.0f} GB/s")
    yield figure("a large matmul in bf16", found.get("teraflops"), "{:,.0f} TFLOP/s")
    yield figure("the datasheet's peak, on which MFU is based", found.get("peak_teraflops"), "{:,.0f} TFLOP/s")


def machine(device: str) -> Iterator[Result]:
    versions = {each.name.replace("-", "_"): each.version for each in reversed(list(distributions()))}
    packages = ", ".join(f"{name} {versions.get(name, 'absent')}" for name in _PACKAGES)
    with instep.start(device) as world:
        yield {"machine": f"{world.accelerator.chip()}; {packages}"}


def copy_bandwidth(world: instep.World, is_toy: bool) -> float:
    """Bytes a second, counting those read and those written."""
    source = torch.randn(2**12 if is_toy else 2**29, device=world.device)
    target = torch.empty_like(source)
    return 2 * source.nbytes / _seconds(world, lambda: target.copy_(source))


def _ceilings(device: str, is_toy: bool) -> Iterator[Result]:
    with instep.start(device) as world:
        size = 64 if is_toy else 8192
        left, right = torch.randn(2, size, size, dtype=torch.bfloat16, device=world.device)
        peak = peak_flops(world.accelerator.chip(), "bf16")
        yield {
            "bandwidth_gb": copy_bandwidth(world, is_toy) / 1e9,
            "teraflops": 2 * size**3 / _seconds(world, lambda: left @ right.T) / 1e12,
            "peak_teraflops": peak and peak / 1e12,
        }


def _seconds(world: instep.World, work: Callable[[], object], calls: int = 20) -> float:
    """Of one call: the median of five spells, after one that warms up."""
    spells = []
    for _ in range(6):
        began = time.perf_counter()
        for _ in range(calls):
            work()
        world.accelerator.synchronize()
        spells.append((time.perf_counter() - began) / calls)
    return statistics.median(spells[1:])
