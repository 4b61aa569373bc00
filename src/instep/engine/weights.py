"""A model's weights under one strategy: fp32 masters with their gradients, frozen weights, and buffers."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from instep.distributed.world import World
from instep.engine.placing import compute_dtype
from instep.engine.resident import Resident
from instep.engine.strategy import Strategy


@dataclass(frozen=True)
class Snapshot:
    """Other values for an engine's trained weights. They are divided and offloaded as its masters are."""

    values: Mapping[str, Tensor]


class Weights:
    def __init__(
        self,
        model: nn.Module,
        world: World,
        *,
        trains: bool,
        working_dtype: torch.dtype | None,
        strategy: Strategy,
        offload: bool,
    ) -> None:
        """With a `working_dtype` the model's own parameters become copies in it, and the masters live here."""
        self._model, self._world = model, world
        self.divided = strategy != "replicate" and world.size > 1
        """Whether each rank's masters are its rows of the parameters."""
        self.shapes = {name: tuple(parameter.shape) for name, parameter in model.named_parameters()}
        self.used: set[str] = set()
        """The parameters that got a gradient on this rank since `clear`."""

        world.accelerator.place(model, world.device)
        trained = {name: p for name, p in model.named_parameters() if trains and p.requires_grad}
        self.frozen = {name: parameter for name, parameter in model.named_parameters() if name not in trained}
        for parameter in self.frozen.values():
            parameter.data = parameter.data.to(compute_dtype(parameter, working_dtype))
        self._broadcast([*(parameter.data for parameter in self.frozen.values()), *model.buffers()])
        self._saved_buffers = {name for name, _ in model.named_buffers()} & model.state_dict().keys()
        self._resident = Resident(
            trained, world, self.used, working_dtype=working_dtype, divided=self.divided, offload=offload
        )
        self.masters = self._resident.masters

    def clear(self) -> None:
        self._resident.clear()
        self.used.clear()

    def reduce(self, used_anywhere: set[str]) -> None:
        self._resident.reduce()
        for name in self.masters.keys() - used_anywhere:
            self.masters[name].grad = None

    def gradient_norm(self) -> float:
        # A sum's rounding depends on the thread count, and ranks that clipped differently would drift apart.
        squares = self._world.all_gather_object(self._resident.sum_of_squares())
        return (sum(squares) if self.divided else squares[0]) ** 0.5

    def hand_over(self, factor: float) -> None:
        """Scale the gradients for the optimizer."""
        self._resident.hand_over(factor)

    def refresh(self) -> None:
        """Set what the passes compute with from the masters. Every rank calls it."""
        self._resident.publish(self.masters)

    def snapshot(self, *, exact: bool) -> Snapshot:
        """Unless it must be `exact`, a weight that has a working copy is kept in that one's dtype."""
        dtypes = {} if exact else self._resident.copies
        return Snapshot({name: m.detach().to(dtypes.get(name, m.dtype), copy=True) for name, m in self.masters.items()})

    @contextmanager
    def using(self, snapshot: Snapshot) -> Iterator[None]:
        # Where the passes read the masters themselves, the two trade their contents, which takes no memory.
        traded = [name for name in self.masters if name not in self._resident.copies]
        self._trade(snapshot, traded)
        try:
            self._resident.publish({**snapshot.values, **{name: self.masters[name] for name in traded}})
            yield
        finally:
            self._trade(snapshot, traded)
        self.refresh()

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

    def _trade(self, snapshot: Snapshot, names: Iterable[str]) -> None:
        for name in names:
            master, other = self.masters[name].detach(), snapshot.values[name]
            held = master.clone()
            master.copy_(other)
            other.copy_(held)

    def _broadcast(self, tensors: Iterable[Tensor]) -> None:
        if self._world.size > 1:
            for tensor in tensors:
                self._world.broadcast(tensor.detach())
