"""The GPU's layer kernels, where the tests can run them."""

from contextlib import contextmanager

import torch

from instep.devices.triton.layers import TritonLayers

SWITCHES = ("has_matmul", "has_loss", "has_gate", "has_norm", "has_rope")


def all_on(device):
    return TritonLayers(torch.device(device), **dict.fromkeys(SWITCHES, True))


@contextmanager
def widening_matmuls():
    """Gives the CPU the matmuls with an `out_dtype`, which torch has for GPUs only."""

    def add(total, left, right, dtype, *, beta=1, alpha=1, out):
        assert left.dtype == right.dtype != dtype == total.dtype == out.dtype
        return out.copy_(beta * total + alpha * left.to(dtype) @ right.to(dtype))

    with torch.library._scoped_library("aten", "IMPL") as aten:
        aten.impl("mm.dtype", lambda left, right, dtype: left.to(dtype) @ right.to(dtype), "CPU")
        aten.impl("addmm.dtype_out", add, "CPU")
        yield
