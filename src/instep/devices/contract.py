"""The `Accelerator` contract for a kind of device. A vendor's entry overrides what torch's own calls don't cover."""

import os
import sys
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any, Literal

import torch

from instep.devices.ops.adamw import AdamWKernels
from instep.devices.ops.attention import Attention, Packing
from instep.devices.ops.decoding import Decoding
from instep.devices.ops.host_link import HostLink
from instep.devices.ops.layers import LayerKernels
from instep.devices.ops.portable_attention import MaskedAttention, SegmentAttention
from instep.errors import InputError
from instep.text import counted

Precision = Literal["fp32", "bf16", "fp16"]
DTYPES: dict[str, torch.dtype] = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Limits:
    """The features that a device lacks. Each is worked around in one place."""

    no_float64: bool = False
    no_int64_collectives: bool = False
    no_average_collective: bool = False
    host_staged_collectives: bool = False
    fixed_shapes: bool = False
    """It compiles or caches each new shape, so callers round theirs with `round_size`."""


@dataclass(frozen=True)
class Memory:
    """A device's memory in bytes, as this process sees it."""

    used: int
    peak: int
    available: int
    """What this process may still take: its part of what is free, within any cap."""


@dataclass(frozen=True)
class Finding:
    """The result of detecting one kind of device."""

    state: Literal["found", "absent", "broken"]
    """Broken means that the device should be here and can't be used, which stops `--device auto`."""
    reason: str


class Accelerator:
    """One kind of device. The CPU counts as one. Nothing touches the hardware before a method is called."""

    name: str
    """The value of `--device`."""
    device_type: str
    """torch's name for it."""
    backend: str
    """The torch.distributed backend to make a new group with."""
    plugins: tuple[str, ...] = ()
    """The modules that teach torch about the device. They are imported only if the first is installed."""
    visibility_variables: tuple[str, ...] = ()
    """The vendor's environment variables that hide devices from a process."""
    variable_prefixes: tuple[str, ...] = ()
    """The beginnings of the vendor's other variables, which `instep doctor` shows."""
    status_commands: tuple[str, ...] = ()
    """The vendor's commands that print the driver, the cards and their links, for `instep doctor`."""
    kernel_packages: tuple[str, ...] = ()
    """The optional packages whose kernels it uses."""
    replaces_fsdp = False
    """Whether its plug-in replaces parts of FSDP2, whose own workings the strategy `shard` rests on."""
    automatic = True
    """Whether `--device auto` may choose it."""
    limits = Limits()
    fastest_micro_tokens = 16384
    """The tokens in a micro-batch beyond which the device gets no faster."""
    bulk_message_bytes = 256 << 20
    """The size of a message beyond which its backend chooses no other algorithm, and gets no faster."""
    out_of_memory_signs: tuple[str, ...] = ()
    """Words that mark a RuntimeError as out-of-memory, where that is not always a `torch.OutOfMemoryError`."""
    runs_fla = False
    """Whether flash-linear-attention has kernels for it."""
    _cap: int | None = None

    @property
    def module(self) -> Any:
        return torch.get_device_module(self.device_type)

    def detect(self) -> Finding:
        """Load the plug-in and look for devices. Whatever this raises marks the device as broken."""
        if self.plugins and not is_installed(self.plugins[0]):
            return Finding("absent", f"{self.plugins[0]} is not installed")
        for plugin in self.plugins:
            import_module(plugin)
        with warnings.catch_warnings(record=True) as complaints:  # Drivers report their faults as warnings.
            warnings.simplefilter("always")
            count = self.count()
        if count:
            return Finding("found", counted(count, "device") + self._visibility())
        nothing = f"torch {torch.__version__} sees no such device{self._visibility()}"
        if complaints:
            nothing += f" ({complaints[0].message})"
        hidden = any(os.environ.get(name) in ("", "-1") for name in self.visibility_variables)
        if not hidden and (evidence := self.evidence()):
            return Finding("broken", f"{evidence}, but {nothing}")
        return Finding("absent", nothing)

    def evidence(self) -> str | None:
        """A reason to expect the device on this machine. With one, seeing no device is a fault."""
        return f"{self.plugins[0]} is installed" if self.plugins else None

    def _visibility(self) -> str:
        settings = [f"{name}={os.environ[name]!r}" for name in self.visibility_variables if name in os.environ]
        return f" under {' and '.join(settings)}" if settings else ""

    def count(self) -> int:
        """The devices that this process can see."""
        return self.module.device_count() if self.module.is_available() else 0

    def default_processes(self) -> int:
        return self.count()

    def select(self, local_rank: int, local_size: int) -> torch.device:
        """Make one device this process's own. `local_size` ranks share the host."""
        index = self.index_for(local_rank, local_size)
        self.module.set_device(index)
        return torch.device(self.device_type, index)

    def index_for(self, local_rank: int, local_size: int) -> int:
        """Which of the visible devices is this rank's. Refuses more ranks than devices."""
        count = self.count()
        if local_size > count:
            raise InputError(
                f"Each process needs its own {self.name} device, but this host has "
                f"{counted(local_size, 'process', 'processes')} and {counted(count, 'device')}{self._visibility()}. "
                f"Start at most {count} here: the result does not depend on their number."
            )
        return local_rank

    def tune(self) -> None:
        """Turn on process-wide speed settings. The commands call this; the library leaves them to its user."""

    def chip(self) -> str:
        """The hardware's model name."""
        return self.module.get_device_name()

    def library_versions(self) -> dict[str, str]:
        """The versions of the vendor's libraries that are no Python packages."""
        return {}

    def synchronize(self) -> None:
        self.module.synchronize()

    def marker(self) -> Callable[[], bool]:
        """A function that tells any thread, without waiting, whether the work queued on this stream so far is done."""
        event = self.module.Event()
        event.record()
        return event.query

    def use_in_thread(self, device: torch.device) -> None:
        """Make `device` a new thread's own. Its first call would otherwise open device 0 too."""
        self.module.set_device(device.index)

    def abort_collectives(self, group: "torch.distributed.ProcessGroup") -> None:
        """End a group's unfinished collectives, from another thread. On some backends it does nothing."""
        group.abort()

    def link_hazards(self, local_size: int) -> list[str]:
        """What on this host, which has `local_size` ranks, may make the backend fail. Each says what to do."""
        return []

    def end_step(self) -> None:
        """Tell a device that runs lazily that a micro-batch or an update is complete."""

    def place(self, model: torch.nn.Module, device: torch.device) -> None:
        """Move a model to the device, keeping tied weights tied."""
        holders = defaultdict(list)
        for name, parameter in model.named_parameters(remove_duplicate=False):
            holders[id(parameter)].append(name)
        model.to(device)
        # On device types that a plug-in adds, moving gives each holder a parameter of its own.
        for first, *others in holders.values():
            for name in others:
                owner, _, attribute = name.rpartition(".")
                setattr(model.get_submodule(owner), attribute, model.get_parameter(first))

    def send(self, tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
        """Copy a host tensor to the device, without waiting for the device where that is possible."""
        return tensor.to(device)

    def host_link(self, device: torch.device) -> HostLink:
        """The way in which offloaded tensors travel to the host and back."""
        return HostLink(device)

    def memory(self) -> Memory:
        memory = self.read_memory()
        available = memory.available if self._cap is None else min(memory.available, self._cap - memory.used)
        return Memory(memory.used, memory.peak, max(0, available))

    def read_memory(self) -> Memory:
        """The device's own figures, before any cap. What the allocator has cached counts as available."""
        free, _ = self.free_and_total_memory()
        used = self.module.memory_allocated()
        return Memory(used, self.module.max_memory_allocated(), free + self.module.memory_reserved() - used)

    def free_and_total_memory(self) -> tuple[int, int]:
        return self.module.mem_get_info()

    def cap_memory(self, limit: int) -> None:
        """Keep this process under `limit` bytes: enforced where the device can, and always reflected in `memory`."""
        self._cap = limit
        self.enforce_cap(limit)

    def enforce_cap(self, limit: int) -> None:
        self.module.set_per_process_memory_fraction(min(1.0, limit / self.free_and_total_memory()[1]))

    def guard_memory(self) -> AbstractContextManager[None]:
        """Inside, exhausting memory raises instead of ending the process. Most devices need nothing for that."""
        return nullcontext()

    def release_memory(self) -> None:
        """Hand cached blocks back, after running out of memory."""
        self.module.empty_cache()

    def is_out_of_memory(self, error: BaseException) -> bool:
        if isinstance(error, torch.OutOfMemoryError | MemoryError):
            return True
        return isinstance(error, RuntimeError) and any(sign in str(error) for sign in self.out_of_memory_signs)

    def out_of_memory_error(self) -> BaseException:
        """An error like this device's own, for fault injection."""
        if self.out_of_memory_signs:
            return RuntimeError(f"{self.out_of_memory_signs[0]} (injected)")
        return torch.OutOfMemoryError(f"{self.name} out of memory (injected)")

    def precisions(self) -> tuple[Precision, ...]:
        """The precisions that work here."""
        return ("fp32", "bf16", "fp16") if self.module.is_bf16_supported() else ("fp32", "fp16")

    def fastest_precision(self) -> Precision:
        """What `--precision auto` means on this chip."""
        return "bf16" if "bf16" in self.precisions() else "fp32"

    def has_fused_optimizer(self) -> bool:
        return False

    def adamw_kernels(self, device: torch.device) -> AdamWKernels:
        """The kernels for AdamW's update of master weights on `device`, which is the host's if they are offloaded."""
        if device.type == "cpu":
            return AdamWKernels(torch.Tensor.cpu, fused=True)
        return AdamWKernels(partial(self.send, device=device), fused=self.has_fused_optimizer())

    @contextmanager
    def matrix_route(self, precision: Precision) -> Iterator[None]:
        """Inside, matmuls use this chip's fastest mode for the precision, such as TF32."""
        yield

    def round_size(self, size: int) -> int:
        """The size to pad a varying dimension to."""
        return max(64, 1 << (size - 1).bit_length()) if self.limits.fixed_shapes else size

    def attention(self, packing: Packing, device: torch.device) -> Attention:
        """The attention kernel for one packed row."""
        kernel = MaskedAttention if self.limits.fixed_shapes else SegmentAttention
        return kernel(packing, device, partial(self.send, device=device))

    def layer_kernels(self) -> LayerKernels:
        """The kernels for a language model's other layers."""
        return LayerKernels()

    def decoding(self) -> Decoding:
        """The kernels for decode steps, which have one new token a row."""
        return Decoding()


def is_installed(module: str) -> bool:
    """Whether the package that holds `module` is there, without importing any of it."""
    package = module.partition(".")[0]
    return package in sys.modules or find_spec(package) is not None
