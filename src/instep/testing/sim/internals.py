"""Every private torch name that the simulated device needs."""

import ctypes
from collections.abc import Iterator
from functools import cache
from typing import Any, ClassVar

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

KEY = "PrivateUse1"
_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_AUTOCAST = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)  # type: ignore[attr-defined]
# ctypes raises whatever exception is pending when a function of Python's own API returns.
_raise_pending = ctypes.pythonapi.PyErr_Occurred


def add_device_type(name: str, module: Any) -> None:
    taken = torch._C._get_privateuse1_backend_name()
    if taken != "privateuseone":
        raise RuntimeError(f"torch has one slot for an added device type, and {taken} has taken it")
    module._is_in_bad_fork = lambda: False
    _setup_privateuseone_for_python_backend(name, module, device_guard=_Guard())
    torch.autograd.Variable._execution_engine = _Autograd()


class _Guard(torch._C._acc.DeviceGuard):
    """Autograd calls this while it unwinds from a hook's exception, and aborts the process if that is still pending.

    So the exception is put aside here, and `_Autograd` raises it again.
    """

    set_aside: ClassVar[list[BaseException]] = []

    def type_(self) -> Any:
        try:
            _raise_pending()
        except BaseException as error:
            self.set_aside.append(error)
        return torch._C._autograd.DeviceType.PrivateUse1


class _Autograd(torch._C._ImperativeEngine):
    def run_backward(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().run_backward(*args, **kwargs)
        except SystemError:
            if not _Guard.set_aside:
                raise
        raise _Guard.set_aside.pop()


@cache
def device_type() -> str:
    """The added device type's name: "sim", or a vendor's where the simulator stands in for its plug-in."""
    return torch._C._get_privateuse1_backend_name()


def storage_at(address: int, size: int, device: torch.device) -> Any:
    """A storage of `device` over memory that it does not own."""
    return torch._C._construct_storage_from_data_pointer(address, device, size)


def blank_tensor(dtype: torch.dtype) -> torch.Tensor:
    """A tensor of the added device type, made without a kernel."""
    return torch._C._acc.create_empty_tensor((0,), dtype)


def call_cpu_kernel(operator: Any, *args: Any, **kwargs: Any) -> Any:
    """Run the CPU's kernel on tensors of any device, which works where it only touches sizes and strides."""
    return operator.redispatch(_CPU, *args, **kwargs)


def schemas(namespace: str, *keys: str) -> Iterator[tuple[str, Any]]:
    """The name, as in "add.Tensor", and schema of each operator that has a kernel under one of the dispatch keys."""
    wanted = {name for key in keys for name in torch._C._dispatch_get_registrations_for_dispatch_key(key)}
    for schema in torch._C._jit_get_all_schemas():
        name = f"{schema.name}.{schema.overload_name}".rstrip(".")
        if name in wanted and name.startswith(f"{namespace}::"):
            wanted.remove(name)
            yield name.partition("::")[2], schema


@cache
def find_operator(namespace: str, name: str) -> Any:
    packet, _, overload = name.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")


def result_count(namespace: str, name: str) -> int:
    return len(find_operator(namespace, name)._schema.returns)


def is_for_device(keys: Any) -> bool:
    return keys.has(torch._C.DispatchKey.PrivateUse1)


def after_backend_select(namespace: str, name: str, keys: Any, *args: Any) -> Any:
    return find_operator(namespace, name).redispatch(keys.remove(torch._C.DispatchKey.BackendSelect), *args)


def without_autocast() -> Any:
    return torch._C._ExcludeDispatchKeyGuard(_AUTOCAST)


def is_average(argument: Any) -> bool:
    """Whether a collective's argument, as the dispatcher boxes it, is the reduction that averages."""
    is_reduction = isinstance(argument, torch.ScriptObject) and argument._type().name() == "ReduceOp"  # type: ignore
    return is_reduction and argument.op() == torch.distributed.ReduceOp.AVG.value
