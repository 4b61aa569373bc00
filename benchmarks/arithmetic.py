"""This machine's peak rate of matmuls."""

import time

import torch

from instep.devices.contract import DTYPES
from instep.devices.cpu.accelerator import Cpu


def matmul_rate(seconds: float = 1.0) -> float:
    """FLOP/s on a 512 x 576 by 576 x 1,536 matmul in the default precision, with all threads.

    It is the faster of torch's kernel and instep's, each in the best of ten spells, with everything in the cache.
    """
    cpu = Cpu()
    x, weight = (torch.randn(rows, 576).to(DTYPES[cpu.fastest_precision()]) for rows in (512, 1536))
    rates = []
    for matmul in (torch.mm, cpu.layer_kernels().matmul) * 10:
        began, count = time.perf_counter(), 0
        while time.perf_counter() - began < seconds / 20:
            matmul(x, weight.T)
            count += 1
        rates.append(count * 2 * 512 * weight.numel() / (time.perf_counter() - began))
    return max(rates)
