"""Compiles each launched kernel for a chip that is not there, specialised as at a real launch."""

from contextlib import contextmanager
from unittest.mock import patch

from triton.backends.compiler import GPUTarget
from triton.runtime.driver import driver
from triton.runtime.jit import JITFunction

CHIPS = {
    "sm_80": (GPUTarget("cuda", 80, 32), 163 * 1024),
    "sm_90": (GPUTarget("cuda", 90, 32), 227 * 1024),
    "gfx942": (GPUTarget("hip", "gfx942", 64), 64 * 1024),
}
"""Each chip's target, and the bytes of shared memory that one block may have."""


class AbsentDriver:
    """As much of a driver as compiling needs. Triton keeps kernels by device, so each chip is a device of its own."""

    def __init__(self, chip):
        self._chip = chip

    def get_current_target(self):
        return CHIPS[self._chip][0]

    def get_current_device(self):
        return self._chip

    def get_current_stream(self, device):
        return None


@contextmanager
def compiling_for(chip):
    """Yields the distinct kernels that were compiled. No kernel runs, so outputs hold whatever their memory held."""
    kernels, run = [], JITFunction.run

    def compile_only(self, *args, grid, warmup, **kwargs):
        kernel = run(self, *args, grid=grid, warmup=True, **kwargs)
        needed, limit = kernel.metadata.shared, CHIPS[chip][1]
        assert needed <= limit, f"{kernel.name} needs {needed} bytes of shared memory, and {chip} has {limit}"
        if kernel not in kernels:
            kernels.append(kernel)
        return kernel

    with patch.object(driver, "_active", AbsentDriver(chip)), patch.object(JITFunction, "run", compile_only):
        yield kernels
