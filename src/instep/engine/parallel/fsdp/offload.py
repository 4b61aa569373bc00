"""FSDP with its shards on the host: they travel a block ahead of the computation, and the host waits for none.

FSDP2's own offload sends fp32 when it is needed, and stops backward for each gradient to add it up on the host.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from instep.devices.ops.host_link import HostLink
from instep.distributed.world import World
from instep.engine.parallel.fsdp.internals import OffloadedParameter, add_gradients_to, local_shard
from instep.engine.parallel.pinned import pinned_copies, pinned_like
from instep.engine.parallel.placement import compute_dtype


class HostShards:
    """A model's offloaded shards, pinned in the precision of the computation, and their gradient sums."""

    def __init__(
        self,
        units: Sequence[Any],
        parameters: Mapping[str, Tensor],
        following: Callable[[int], int | None],
        working_dtype: torch.dtype | None,
        world: World,
    ) -> None:
        """Takes the copying over from FSDP2, for all `parameters` of these units."""
        link = world.accelerator.host_link(world.device)
        names = {id(parameter): name for name, parameter in parameters.items()}
        by_unit = [{names[id(each.parameter)]: each for each in OffloadedParameter.of_unit(unit)} for unit in units]
        places = {name: (index, each) for index, unit in enumerate(by_unit) for name, each in unit.items()}
        padded = {name: each.padded_shard for name, (_, each) in places.items()}
        dtypes = {name: compute_dtype(shard, working_dtype) for name, shard in padded.items()}

        to_send: list[dict[str, Tensor]] = [{} for _ in units]
        self.prefetcher = Prefetcher(to_send, following, link, world.device)
        self.casts: dict[str, Tensor] = {}
        """The pinned copies of master weights. A shard that needs no cast has moved into pinned memory itself."""
        for name, pinned in pinned_copies(padded, dtypes, link):
            index, each = places[name]
            shard = local_shard(each.parameter)
            unpadded = pinned[: shard.numel()].view(shard.shape)
            if padded.pop(name).dtype == pinned.dtype:
                each.keep_shard_in(unpadded)
            else:
                self.casts[name] = unpadded
            to_send[index][name] = pinned
            each.fetch_by(partial(self.prefetcher.take, index, name))

        trained = {name: local_shard(parameter) for name, parameter in parameters.items() if parameter.requires_grad}
        self.gradients = dict(pinned_like(trained, link))
        self._sums = [HostGradient(total, link) for total in self.gradients.values()]
        for name, total in zip(self.gradients, self._sums, strict=True):
            add_gradients_to(parameters[name], total)

    def zero_gradients(self) -> None:
        """Begin new sums. Their memory is left alone, since the device may still be writing to it."""
        for total in self._sums:
            total.is_empty = True

    def settle_gradients(self) -> None:
        """Zero the sums that got nothing. The device must be idle."""
        for total, memory in zip(self._sums, self.gradients.values(), strict=True):
            if total.is_empty:
                memory.zero_()


class Prefetcher:
    """Brings the units' shards to the device. While one unit computes, the next one's are on their way."""

    def __init__(
        self,
        shards: Sequence[Mapping[str, Tensor]],
        following: Callable[[int], int | None],
        link: HostLink,
        device: torch.device,
    ) -> None:
        """`shards` has each unit's by name. `following` guesses which unit runs next; a wrong guess costs a copy."""
        self._shards, self._following, self._link, self._device = shards, following, link, device
        self._arrived: dict[str, Tensor] = {}
        self._under_way: dict[str, Tensor] = {}

    def take(self, unit: int, name: str) -> Tensor:
        """One of a unit's shards, for the current stream."""
        if name not in self._arrived:
            if name not in self._under_way:
                self.drop()
                self._send(unit)
            self._link.wait()
            self._arrived, self._under_way = self._under_way, {}
            if (following := self._following(unit)) is not None:
                self._send(following)
        return self._arrived.pop(name)

    def drop(self) -> None:
        """Free what has not been taken. It would be out of date after an update."""
        self._link.wait()
        self._arrived, self._under_way = {}, {}

    def _send(self, unit: int) -> None:
        shards = self._shards[unit]
        self._under_way = {name: torch.empty_like(shard, device=self._device) for name, shard in shards.items()}
        self._link.copy(list(shards.values()), list(self._under_way.values()))


class HostGradient:
    """A shard's gradient sum in host memory. To be added to, it visits the device, in the order of a stream."""

    def __init__(self, total: Tensor, link: HostLink) -> None:
        self._total, self._non_blocking = total, link.non_blocking
        self.is_empty = True
        """Whether nothing has been added. The memory then holds an earlier sum."""

    def __iadd__(self, gradient: Tensor) -> "HostGradient":
        if not self.is_empty:
            gradient += self._total.to(gradient.device, non_blocking=self._non_blocking)
        self._total.copy_(gradient, non_blocking=self._non_blocking)
        self.is_empty = False
        return self
