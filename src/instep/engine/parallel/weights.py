"""A model's weights under one strategy: fp32 masters with their gradients, frozen weights, and buffers."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from instep.devices.ops import grad_accumulation
from instep.distributed.world import World
from instep.engine.parallel.placement import HOST, compute_dtype
from instep.engine.parallel.replicated import Resident
from instep.engine.parallel.shards import STAGING_BYTES, Shard
from instep.engine.parallel.strategy import Strategy
from instep.errors import InputError

if TYPE_CHECKING:
    from instep.engine.parallel.fsdp import Sharded


@dataclass(frozen=True)
class Snapshot:
    """Other values for an engine's trained weights. They are divided and offloaded as its masters are."""

    values: Mapping[str, Tensor]


class Weights:
    def __init__(
        self,
        model: nn.Module,
        blocks: Sequence[nn.Module],
        world: World,
        *,
        trains: bool,
        working_dtype: torch.dtype | None,
        strategy: Strategy,
        offload: bool,
    ) -> None:
        """With a `working_dtype` the model's own parameters become copies in it, and the masters live here."""
        self._model, self._world = model, world
        self.shapes = {name: tuple(parameter.shape) for name, parameter in model.named_parameters()}
        self.used: set[str] = set()
        """The parameters that got a gradient on this rank since `clear`."""
        self._saved_buffers = {name for name, _ in model.named_buffers()} & model.state_dict().keys()
        self._outdated = False

        options: dict[str, Any] = {"working_dtype": working_dtype, "offload": offload}
        self._sharded: Sharded | None = None
        if strategy == "shard":
            from instep.engine.parallel import fsdp

            self._sharded = fsdp.Sharded(model, blocks, world, self.used, trains=trains, **options)
        else:
            world.accelerator.place(model, world.device)

        in_fsdp = self._sharded.parameters if self._sharded else {}
        parameters = dict(model.named_parameters())
        self.frozen = {name: p for name, p in parameters.items() if not (trains and p.requires_grad)}
        for parameter in (parameter for name, parameter in self.frozen.items() if name not in in_fsdp):
            parameter.data = parameter.data.to(compute_dtype(parameter, working_dtype))
            self._broadcast([parameter.data])
        self._broadcast(model.buffers())

        resident = {name: p for name, p in parameters.items() if name not in self.frozen and name not in in_fsdp}
        # A scalar's optimizer state could not be told from a step count, so scalars stay whole.
        by_rows = {name: p for name, p in resident.items() if strategy != "replicate" and world.size > 1 and p.dim()}
        whole = {name: p for name, p in resident.items() if name not in by_rows}
        residents = [
            Resident(by_rows, world, self.used, divided=True, **options),
            Resident(whole, world, self.used, divided=False, **options),
        ]
        self._stores: list[Resident | Sharded] = [*([self._sharded] if self._sharded else []), *residents]
        self._offers = {key: offer for store in residents for key, offer in store.offers.items()}
        masters = {name: master for store in self._stores for name, master in store.masters.items()}
        self.masters = {name: masters[name] for name in parameters if name in masters}
        self.divided = {*by_rows, *in_fsdp} if world.size > 1 else set()
        """The parameters of whose masters, or frozen weights, this rank has only its rows."""
        self._copies = {name: dtype for store in self._stores for name, dtype in store.copies.items()}

    @property
    def communicates(self) -> bool:
        """Whether a pass calls collectives to get at the weights."""
        return self._sharded is not None and not self._sharded.turns.gathered

    def one_pass(self) -> AbstractContextManager[None]:
        return self._sharded.one_pass() if self._sharded else nullcontext()

    def forward(self, function: Callable[[], Any]) -> Any:
        return self._sharded.turns.forward(function) if self._sharded else function()

    def backward(self, objective: Tensor | float) -> None:
        with grad_accumulation.offering(self._offers):
            if self._sharded:
                self._sharded.turns.backward(objective)
            elif isinstance(objective, Tensor) and objective.requires_grad:
                objective.backward()

    def gathered(self) -> AbstractContextManager[bool]:
        return self._sharded.gathered() if self._sharded else nullcontext(True)

    def release(self) -> None:
        if self._sharded:
            self._sharded.release()
            self._world.accelerator.place(self._model, HOST)

    def clear(self) -> None:
        for store in self._stores:
            store.clear()
        self.used.clear()

    def reduce(self, used_anywhere: set[str]) -> None:
        for store in self._stores:
            store.reduce()
        for name in self.masters.keys() - used_anywhere:
            self.masters[name].grad = None

    def gradient_norm(self) -> float:
        # A sum's rounding depends on the thread count, and ranks that clipped differently would drift apart.
        own = sum(store.sum_of_squares() for store in self._stores if store.divided or self._world.rank == 0)
        return sum(self._world.all_gather_object(own)) ** 0.5

    def hand_over(self, factor: float) -> None:
        """Scale the gradients for the optimizer."""
        for store in self._stores:
            store.hand_over(factor)

    def refresh(self, *, if_outdated: bool = False) -> None:
        """Set what the passes compute with from the masters. Every rank calls it."""
        if self._outdated or not if_outdated:
            self._publish(self.masters)

    def snapshot(self, *, exact: bool) -> Snapshot:
        """Unless it must be `exact`, a weight that has a working copy is kept in that one's dtype."""
        dtypes = {} if exact else self._copies
        return Snapshot({name: m.detach().to(dtypes.get(name, m.dtype), copy=True) for name, m in self.masters.items()})

    @contextmanager
    def using(self, snapshot: Snapshot) -> Iterator[None]:
        # Where the passes read the masters themselves, the two trade their contents, which takes no memory.
        traded = {name: master for name, master in self.masters.items() if name not in self._copies}
        _trade(traded, snapshot.values)
        try:
            self._publish({**snapshot.values, **traded})
            yield
        finally:
            _trade(traded, snapshot.values)
            self._outdated = True  # after an error the other ranks may be gone, so refreshing must wait
        self.refresh()

    def held(self, *, frozen: bool) -> dict[str, Tensor]:
        """What this rank holds of each weight."""
        held = {name: master.detach() for name, master in self.masters.items()}
        for name, parameter in self.frozen.items() if frozen else ():
            in_fsdp = self._sharded is not None and name in self._sharded.parameters
            held[name] = self._sharded.rows(name) if self._sharded and in_fsdp else parameter.detach()
        return held

    def part(self, name: str, value: Any) -> Any:
        """Marks a value that belongs to a parameter, such as its optimizer state, if it is only this rank's rows."""
        if not (name in self.divided and isinstance(value, Tensor) and value.dim()):
            return value
        if name in self.masters and value.shape != self.masters[name].shape:
            raise InputError(
                f"The optimizer's state for {name} is not shaped like it, so the ranks' parts of it can't be joined. "
                'Use strategy="replicate" with this optimizer.'
            )
        return Shard(value, self.shapes[name])

    def buffers(self) -> dict[str, Tensor]:
        """The buffers that belong in a state dict, such as running statistics."""
        return {name: self._model.get_buffer(name) for name in sorted(self._saved_buffers)}

    def share_buffers(self) -> None:
        """Each rank's passes may have changed its own, and evaluation must not depend on who runs it."""
        self._broadcast(self.buffers().values())

    def copy_buffers(self) -> dict[str, Tensor]:
        return {name: buffer.clone() for name, buffer in self._model.named_buffers()}

    def restore_buffers(self, copies: dict[str, Tensor]) -> None:
        for name, copy in copies.items():
            if (buffer := self._model.get_buffer(name)).shape == copy.shape:  # a cache that has grown stays grown
                buffer.detach().copy_(copy)

    def _publish(self, values: Mapping[str, Tensor]) -> None:
        for store in self._stores:
            store.publish(values)
        self._outdated = False

    def _broadcast(self, tensors: Iterable[Tensor]) -> None:
        if self._world.size > 1:
            for tensor in tensors:
                self._world.broadcast(tensor.detach())


def _trade(masters: Mapping[str, Tensor], others: Mapping[str, Tensor]) -> None:
    for name, master in masters.items():
        pieces = (
            torch.atleast_1d(t.detach()).chunk(1 + master.nbytes // STAGING_BYTES) for t in (master, others[name])
        )
        for own, other in zip(*pieces, strict=True):
            held = own.clone()
            own.copy_(other)
            other.copy_(held)
