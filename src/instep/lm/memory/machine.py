"""`Machine`: the hardware that a run is planned for."""

import math
from dataclasses import dataclass

from instep.devices import host_memory
from instep.devices.contract import Accelerator
from instep.distributed.world import World
from instep.engine.parallel.placement import can_shard

WORTHWHILE_TOKENS = 2048
"""Smaller micro-batches leave an accelerator idle."""
USABLE = 0.95
"""The fraction of memory that an estimate may fill, since it leaves out the allocator's gaps."""
FILLED = 0.85
"""The fraction of the free memory that a micro-batch is planned to take. The rest is for the allocator's gaps."""


@dataclass(frozen=True)
class Machine:
    """The hardware that a run is planned for, with its precision and micro-batch size."""

    processes: int
    memory: float
    """Bytes for each process."""
    precision: str
    on_host: bool
    """Whether the device is the CPU, from which there is nowhere to offload to."""
    tokens: int
    """In a micro-batch that is large enough to be fast."""
    longest_row: int | None = None
    """The smallest micro-batch that must fit, in tokens. By default `tokens`."""
    runtime: float | None = None
    """What a process takes before it loads a model. By default what is usual."""
    can_shard: bool = True
    """Whether FSDP2 runs on the device."""
    host_memory: float | None = None
    """Bytes that each process may offload, where that is known."""
    fastest_tokens: int = Accelerator.fastest_micro_tokens
    """In the micro-batch beyond which the device gets no faster."""
    micro_tokens: int | None = None
    """The most in a micro-batch, where the user has set that."""
    step_tokens: float | None = None
    """In a global batch. By default each rank has one row."""
    devices_in_a_host: int = 8

    def holds(self, size: float) -> bool:
        return size <= USABLE * self.memory

    def host_holds(self, size: float) -> bool:
        return size <= self.room_on_host

    @property
    def room_on_host(self) -> float:
        return math.inf if self.host_memory is None else USABLE * self.host_memory

    @classmethod
    def of(cls, world: World, precision: str) -> "Machine":
        """The hardware of a running job, as the rank with the least free memory has it now. Every rank calls it."""
        world.warm_up()
        found = world.all_gather_object((world.accelerator.memory(), host_memory.free_bytes() // world.local_size))
        memory = min((memory for memory, _ in found), key=lambda memory: memory.available)
        return cls(
            world.size,
            memory.used + memory.available,
            precision,
            on_host=world.device.type == "cpu",
            tokens=min(world.accelerator.fastest_micro_tokens, WORTHWHILE_TOKENS),
            runtime=memory.used,
            can_shard=can_shard(world),
            host_memory=min(host for _, host in found),
            fastest_tokens=world.accelerator.fastest_micro_tokens,
            devices_in_a_host=world.local_size,
        )
