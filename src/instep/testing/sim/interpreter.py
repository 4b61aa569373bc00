"""Triton's kernels on the simulated device: its interpreter runs them on the host's view of the device's tensors."""

import os
from collections.abc import Callable
from functools import cache, partial
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

from instep.devices.contract import is_installed
from instep.errors import InputError
from instep.testing.sim.hardware import hardware
from instep.testing.sim.internals import device_type
from instep.testing.sim.kernels import map_leaves
from instep.testing.sim.memory import on_host


@cache
def accept_launches() -> None:
    """From now on, a launch on the simulated device's tensors runs and is counted."""
    if not (is_installed("triton") and os.environ.get("TRITON_INTERPRET") == "1"):
        raise InputError("The simulated device runs Triton's kernels only if it is installed, with TRITON_INTERPRET=1.")
    from triton.runtime.interpreter import InterpretedFunction

    run = InterpretedFunction.run
    InterpretedFunction.run = lambda kernel, *args, **kwargs: _launch(run, kernel, args, kwargs)


def _launch(run: Callable[..., Any], kernel: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    """Its bytes are the distinct ones that it loads and stores. Arguments don't tell: one may be a table of others."""
    from triton.runtime.interpreter import interpreter_builder as builder

    devices = {value.device.type for value in (*args, *kwargs.values()) if isinstance(value, torch.Tensor)}
    if device_type() not in devices:
        return run(kernel, *args, **kwargs)
    if len(devices) > 1:
        raise RuntimeError(f"The kernel {kernel.__name__} was given tensors on {' and '.join(sorted(devices))}.")
    args, kwargs = map_leaves(
        lambda value: on_host(value) if isinstance(value, torch.Tensor) else value, (args, kwargs)
    )
    touched: dict[tuple[int, int], list[np.ndarray]] = {}

    def noted(access: Callable[..., Any], mask_at: int, pointers: Any, *rest: Any) -> Any:
        addresses, mask = np.broadcast_arrays(pointers.data, rest[mask_at].data.astype(bool))
        size = max(1, pointers.get_element_ty().primitive_bitwidth // 8)
        touched.setdefault((mask_at, size), []).append(addresses[mask])
        return access(pointers, *rest)

    with (
        patch.object(builder, "create_masked_load", partial(noted, builder.create_masked_load, 0)),
        patch.object(builder, "create_masked_store", partial(noted, builder.create_masked_store, 1)),
    ):
        result = run(kernel, *args, **kwargs)
    moved = sum(size * len(np.unique(np.concatenate(addresses))) for (_, size), addresses in touched.items())
    hardware().launch(f"triton:{kernel.fn.__module__.rpartition('.')[2]}.{kernel.__name__}", moved)
    return result
