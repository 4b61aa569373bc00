"""The simulated device's plug-in, which adds its device type to torch as importing a vendor's does."""

from contextlib import nullcontext
from functools import cache
from types import SimpleNamespace

import torch

from instep.testing.sim import in_flight, internals
from instep.testing.sim.collectives import register_backend
from instep.testing.sim.hardware import hardware
from instep.testing.sim.kernels import register_kernels


@cache
def install(device_type: str, backend: str) -> list[torch.library.Library]:
    """Add the device type, once in a process and for good: torch can't forget one."""
    module = SimpleNamespace(
        is_available=lambda: True,
        is_initialized=lambda: True,
        device_count=lambda: 1,
        current_device=lambda: 0,
        set_device=lambda device: None,
        device=lambda device: nullcontext(),
        synchronize=_synchronize,
        # Work is done when it is queued, so streams order nothing.
        Stream=torch.cpu.Stream,
        Event=torch.cpu.Event,
        current_stream=torch.cpu.current_stream,
        stream=torch.cpu.stream,
        get_amp_supported_dtype=lambda: [torch.bfloat16, torch.float16],
        # Random numbers come from the CPU's generator.
        manual_seed_all=lambda seed: None,
        get_rng_state=lambda device=None: torch.get_rng_state(),
        set_rng_state=lambda state, device=None: torch.set_rng_state(state),
    )
    internals.add_device_type(device_type, module)
    # Autograd starts its device threads at the process's first backward pass, which may be over by now.
    torch.autograd.set_multithreading_enabled(False)
    return [*register_kernels(), register_backend(backend)]


def _synchronize(device: object = None) -> None:
    hardware().synchronize()
    in_flight.finish_all()
