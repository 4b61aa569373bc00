"""The simulated device's operators. Each checks what a real device would refuse, counts, and lets the CPU compute."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from instep.devices.cpu.accelerator import Cpu
from instep.testing.sim import internals, traffic
from instep.testing.sim.hardware import SimulatedOutOfMemory, hardware
from instep.testing.sim.internals import device_type
from instep.testing.sim.memory import on_device, on_host, sync_layout

_operator = partial(internals.find_operator, "aten")
_COPIES = {"copy_", "_to_copy", "_foreach_copy_"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_READ_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_MATMULS = "linear matmul mm bmm addmm baddbmm einsum conv1d conv2d conv3d scaled_dot_product_attention"
_NEED_FP32 = "softmax.int log_softmax.int layer_norm group_norm cross_entropy_loss nll_loss mse_loss"


def _histc(values: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    """Devices count integers too, which transformers' experts rely on. The CPU does not."""
    return torch.histc(values.double(), *args, **kwargs).to(values.dtype)


def _widening_addmm(
    total: torch.Tensor, left: torch.Tensor, right: torch.Tensor, dtype: torch.dtype, **options: Any
) -> torch.Tensor:
    return torch.addmm(total, left.to(dtype), right.to(dtype), **options)


_WIDENING: dict[str, Callable[..., torch.Tensor]] = {
    "mm.dtype": lambda left, right, dtype: left.to(dtype) @ right.to(dtype),
    "addmm.dtype_out": _widening_addmm,
}
"""Matmuls of half precision with a result in fp32, which accelerators have and the CPU lacks."""
_UNLIKE_THE_CPU = _WIDENING | {"histc": _histc}


def register_kernels() -> list[torch.library.Library]:
    """Register every operator. They stay registered for as long as the result is kept."""
    aten, everything = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    on_cpu = dict(internals.schemas("aten", "CPU"))
    generic = dict(internals.schemas("aten", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional"))
    for name in _WIDENING:
        aten.impl(name, partial(_compute, name), internals.KEY)
    for name, schema in (generic | on_cpu).items():
        is_view = any(result.alias_info and not result.alias_info.is_write for result in schema.returns)
        if not is_view and not name.startswith(("set_.source", "_unsafe_view", "unsafe_split")):
            aten.impl(name, partial(_compute, name), internals.KEY)
        elif name in on_cpu:
            aten.impl(name, partial(internals.call_cpu_kernel, _operator(name)), internals.KEY)

    autocast = f"Autocast{internals.KEY}"
    everything.fallback(torch.library.fallthrough_kernel, autocast)
    for name in _MATMULS.split():
        aten.impl(name, partial(_autocast, name, partial(torch.get_autocast_dtype, device_type())), autocast)
    for name in _NEED_FP32.split():
        aten.impl(name, partial(_autocast, name, lambda: torch.float32), autocast)
    return [aten, everything]


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, list | tuple):
        return type(value)([map_leaves(function, each) for each in value])
    if isinstance(value, dict):
        return {key: map_leaves(function, each) for key, each in value.items()}
    return function(value)


def _compute(name: str, /, *args: Any, **kwargs: Any) -> Any:
    family = name.partition(".")[0]
    inputs: list[tuple[torch.Tensor, torch.Tensor]] = []
    foreign: list[torch.Tensor] = []

    def to_host(value: Any) -> Any:
        if isinstance(value, torch.device) and value.type == device_type():
            return torch.device("cpu")
        if not isinstance(value, torch.Tensor):
            return value
        if value.device.type != device_type():
            foreign.append(value)
            return value
        inputs.append((value, on_host(value)))
        return inputs[-1][1]

    host_args, host_kwargs = map_leaves(to_host, (args, kwargs))
    leaves_device = kwargs.get("device") is not None and kwargs["device"].type != device_type()
    if leaves_device and kwargs["device"].type not in ("cpu", "meta"):
        raise RuntimeError(f"{name} was asked for a tensor on {kwargs['device']} in a run on {device_type()}.")
    if family in _COPIES:
        asynchronous = kwargs.get("non_blocking") or args[-1] is True
        waits = (leaves_device or bool(foreign)) and not asynchronous
    else:
        _refuse_foreign(name, foreign, allowed=args[1] if family in _INDEXING else ())
        waits = _reads_values(name, family, args, kwargs)
    if waits:
        hardware().synchronize()
    hardware().shapes[family].add(tuple(host_view.shape for _, host_view in inputs))

    def to_device(value: Any) -> Any:
        if not isinstance(value, torch.Tensor) or any(value is each for each in foreign):
            return value
        for tensor, host_view in inputs:
            if value is host_view:
                return sync_layout(tensor, host_view)
        if value.dtype in (torch.float64, torch.complex128) and hardware().limits.no_float64:
            raise TypeError(f"{name} would make a {value.dtype} tensor, which the simulated device does not have.")
        return on_device(value)

    try:
        result = (_UNLIKE_THE_CPU.get(name) or _operator(name))(*host_args, **host_kwargs)
    except RuntimeError as error:
        if Cpu().is_out_of_memory(error):
            raise SimulatedOutOfMemory(f"The simulated device has no room for the result of {name}.") from error
        raise
    if traffic.launches_kernel(family):
        _count_launch(family, [tensor for tensor, _ in inputs], args, kwargs, result)
    return result if leaves_device else map_leaves(to_device, result)


def _count_launch(family: str, inputs: list[torch.Tensor], args: tuple, kwargs: dict, result: Any) -> None:
    """An operator that returns nothing has changed its first argument, a list of tensors."""
    results: list[torch.Tensor] = []
    changed = args[:1] if result is None else result
    map_leaves(lambda value: results.append(value) if isinstance(value, torch.Tensor) else None, changed)
    operands = inputs[:-1] if "out" in kwargs else inputs
    hardware().launch(family, traffic.bytes_moved(family, operands, results))


def _refuse_foreign(name: str, foreign: list[torch.Tensor], allowed: Any) -> None:
    """Refuse tensors of another device. As on real devices, scalars and indices may come from the CPU."""
    for tensor in foreign:
        if tensor.dim() and not any(tensor is index for index in allowed):
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but {name} got one of shape "
                f"{tuple(tensor.shape)} on {tensor.device} beside those on {device_type()}."
            )


def _reads_values(name: str, family: str, args: tuple, kwargs: dict) -> bool:
    """Whether the host has to wait for the device: for a value, for a result's size, or to send it indices."""
    if family in _INDEXING:
        return any(index is not None and (index.dtype == torch.bool or index.is_cpu) for index in args[1])
    return kwargs.get("output_size") is None and not _READ_VALUES.isdisjoint(_operator(name).tags)


def _autocast(name: str, dtype: Callable[[], torch.dtype], /, *args: Any, **kwargs: Any) -> Any:
    def cast(value: Any) -> Any:
        eligible = isinstance(value, torch.Tensor) and value.is_floating_point() and value.dtype != torch.float64
        return value.to(dtype()) if eligible and value.device.type == device_type() else value

    with internals.without_autocast():
        return _operator(name)(*map_leaves(cast, args), **map_leaves(cast, kwargs))
