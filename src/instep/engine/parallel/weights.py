"""A model's weights under one strategy: fp32 master weights with their gradients, frozen weights, and buffers."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from instep.devices.ops import grad_accumulation
from instep.distributed.world import World
from instep.engine.parallel.mesh import Mesh
from instep.engine.parallel.placement import HOST, can_shard, compute_dtype, is_borrowed
from instep.engine.parallel.replicated import ReplicatedWeights
from instep.engine.parallel.shards import Shard, local_shard
from instep.errors import InputError
from instep.notices import notice

if TYPE_CHECKING:
    from instep.engine.parallel.fsdp.weights import FsdpWeights


class Weights:
    """One model's weights, gradients and buffers on this rank, with the same interface under every strategy.

    Each trained parameter is in one of three groups:

    - FSDP (`FsdpWeights`): under `shard`, all that FSDP2 can take.
    - ZeRO-1 (`ReplicatedWeights`, sharded): the others, unless the strategy is `replicate` or the rank is alone.
    - DDP (`ReplicatedWeights`): the rest. Scalars stay here, since their optimizer state looks like a step count.

    A step calls `zero_gradients`; `forward` and `backward` inside each `micro_batch`; then `reduce_gradients` and
    `gradient_squares`. Around the optimizer come `unscale_and_clip` and `cast`, unless it does their work in its own
    sweep, and last `distribute`.
    """

    def __init__(
        self,
        model: nn.Module,
        blocks: Sequence[nn.Module],
        world: World,
        *,
        trains: bool,
        working_dtype: torch.dtype | None,
        mesh: Mesh,
        offload: bool,
    ) -> None:
        """With a `working_dtype` the model's own parameters become copies in it, and the master weights live here."""
        self._model, self._world, self._offload = model, world, offload
        self._shard_group = mesh.shard_group(world)
        self.shapes = {name: tuple(parameter.shape) for name, parameter in model.named_parameters()}
        self.used: set[str] = set()
        """The parameters that got a gradient on this rank since `zero_gradients`."""
        self.outdated = False
        """Whether the model needs a `sync` before it runs again."""
        self._saved_buffers = {name for name, _ in model.named_buffers()} & model.state_dict().keys()

        options: dict[str, Any] = {"working_dtype": working_dtype, "offload": offload}
        self._fsdp: FsdpWeights | None = None
        if mesh.strategy == "shard":
            from instep.engine.parallel.fsdp import weights as fsdp

            self._fsdp = fsdp.FsdpWeights(model, blocks, world, mesh, self.used, trains=trains, **options)
        else:
            world.accelerator.place(model, world.device)

        in_fsdp = self._fsdp.parameters if self._fsdp else {}
        parameters = dict(model.named_parameters())
        self.frozen = {name: p for name, p in parameters.items() if not (trains and p.requires_grad)}
        for name, parameter in self.frozen.items():
            if name not in in_fsdp:
                parameter.data = parameter.data.to(compute_dtype(parameter, working_dtype))
                self._broadcast([parameter.data])
        for buffer in filter(is_borrowed, model.buffers()):  # running statistics are trained too
            buffer.data = buffer.data.clone()
        self._broadcast(model.buffers())

        others = {name: p for name, p in parameters.items() if name not in self.frozen and name not in in_fsdp}
        in_zero = {name: p for name, p in others.items() if mesh.shards > 1 and mesh.replicas == 1 and p.dim()}
        in_ddp = {name: p for name, p in others.items() if name not in in_zero}
        zero = ReplicatedWeights(in_zero, world, self.used, sharded=True, **options)
        ddp = ReplicatedWeights(in_ddp, world, self.used, sharded=False, **options)
        self._replicated = [zero, ddp]
        self._groups: list[FsdpWeights | ReplicatedWeights] = [self._fsdp, zero, ddp] if self._fsdp else [zero, ddp]
        self._offers = zero.offers | ddp.offers
        self.overlap = zero.overlap or ddp.overlap
        """Reduces gradients during backward, if they and the device are worth it."""
        masters = {name: master for group in self._groups for name, master in group.masters.items()}
        self.masters = {name: masters[name] for name in parameters if name in masters}
        """What the optimizer updates, in the model's order."""
        self.sharded = {*in_zero, *in_fsdp} if mesh.shards > 1 else set()
        """The parameters of whose master weights, or frozen weights, this rank has only a shard."""
        self.copy_dtypes = {name: dtype for group in self._groups for name, dtype in group.copy_dtypes.items()}
        """The dtypes of the model's parameters that are working copies of their master weights."""
        self.casts = {name: cast for group in self._groups for name, cast in group.casts.items()}
        """The master weights' copies in the precision of the computation, where those have their shape and device."""

    @property
    def communicates(self) -> bool:
        """Whether a micro-batch calls collectives to get at the weights."""
        return self._fsdp is not None and not self._fsdp.schedule.gathered

    def bytes_to_hold(self) -> int:
        """What a step of several micro-batches would keep on the device, beyond what one does, to send less."""
        return self._fsdp.bytes_to_hold() if self._fsdp else 0

    def expect(self, micro_batches: int, *, short_of_memory: bool) -> None:
        """Say after `zero_gradients` how many micro-batches follow. Every rank calls it."""
        if self._fsdp:
            self._fsdp.expect(micro_batches, short_of_memory=short_of_memory)

    def micro_batch(self) -> AbstractContextManager[None]:
        """The context of one micro-batch's `forward` and `backward`."""
        return self._fsdp.micro_batch() if self._fsdp else nullcontext()

    def forward(self, function: Callable[[], Any]) -> Any:
        """Run a function that calls the model."""
        return self._fsdp.schedule.forward(function) if self._fsdp else function()

    def backward(self, objective: Tensor | float) -> None:
        with grad_accumulation.accumulating_into(self._offers):
            if self._fsdp:
                self._fsdp.backward(objective)
            elif isinstance(objective, Tensor) and objective.requires_grad:
                with self.overlap.during_backward(objective) if self.overlap else nullcontext():
                    objective.backward()

    def gathered(self) -> AbstractContextManager[bool]:
        return self._fsdp.gathered() if self._fsdp else nullcontext(True)

    def release(self) -> None:
        if self._fsdp:
            self._fsdp.release()
            self._world.accelerator.place(self._model, HOST)

    def zero_gradients(self) -> None:
        for group in self._groups:
            group.zero_gradients()
        self.used.clear()

    def reduce_gradients(self, used_anywhere: set[str]) -> None:
        """Add up the ranks' gradients. Within a sharding group, FSDP has done that in backward."""
        for group in self._replicated:
            group.reduce_gradients()
        if self._offload:  # the host is about to read them
            self._world.accelerator.synchronize()
        if self._fsdp:
            self._fsdp.reduce_gradients()
        for name in self.masters.keys() - used_anywhere:
            self.masters[name].grad = None

    def gradient_squares(self) -> list[Tensor]:
        """Scalars whose total over all ranks is the squared L2 norm. Of replicas, only the first computes any.

        A sum's rounding depends on the thread count, and ranks that clipped differently would drift apart.
        """
        own = [group for group in self._groups if self._world.rank < (self._shard_group.size if group.sharded else 1)]
        return [squares for group in own for squares in group.sums_of_squares()]

    def unscale_and_clip(self, factor: float) -> None:
        """Multiply the gradients by the clipping factor over the loss scale."""
        for group in self._groups:
            group.unscale_and_clip(factor)

    def sync(self, values: Mapping[str, Tensor] | None = None) -> None:
        """Set the model's parameters from the master weights, or from `values` in their place. Every rank calls it."""
        values = self.masters if values is None else values
        self.cast(values)
        self.distribute(values)

    @torch.no_grad()
    def cast(self, values: Mapping[str, Tensor]) -> None:
        """The first half of `sync`, which fills the `casts`."""
        for name, cast in self.casts.items():
            cast.copy_(values[name])

    def distribute(self, values: Mapping[str, Tensor]) -> None:
        """The second half of `sync`, for what other ranks or the host hold. FSDP does that in every forward instead."""
        for group in self._replicated:
            group.distribute(values)
        self.outdated = False

    def local_weights(self, *, frozen: bool) -> dict[str, Tensor]:
        """What this rank holds of each weight."""
        local = {name: master.detach() for name, master in self.masters.items()}
        if frozen:
            shards = self._fsdp.local_shards() if self._fsdp else {}
            local |= {name: shards.get(name, parameter).detach() for name, parameter in self.frozen.items()}
        return local

    def local_part(self, name: str, saved: Any) -> Any:
        """This rank's part of a parameter's saved value. A checkpoint's tensor is read only as far as it is indexed."""
        if not hasattr(saved, "shape"):
            return saved
        return local_shard(saved, self._shard_group) if name in self.sharded and saved.shape else saved[...]

    def mark_shard(self, name: str, value: Any) -> Any:
        """Wrap a value that belongs to a parameter, such as its optimizer state, in a `Shard` if it is one."""
        if not (name in self.sharded and isinstance(value, Tensor) and value.dim()):
            return value
        if name in self.masters and not _has_the_rows_of(self.masters[name], value):
            raise InputError(
                f"The optimizer's state for {name} is not shaped like it, so the ranks' shards of it can't be joined. "
                'Use strategy="replicate" with this optimizer.'
            )
        return Shard(value, (self.shapes[name][0], *value.shape[1:]), self._shard_group.size)

    def mark_shards(self, values: Mapping[str, Any]) -> dict[str, Any]:
        return {name: self.mark_shard(name, value) for name, value in values.items()}

    def buffers(self) -> dict[str, Tensor]:
        """The buffers that belong in a state dict, such as running statistics."""
        return {name: self._model.get_buffer(name) for name in sorted(self._saved_buffers)}

    def broadcast_buffers(self) -> None:
        """Give every rank the buffers of rank 0, since evaluation must not depend on who runs it."""
        self._broadcast(self.buffers().values())

    def copy_buffers(self) -> dict[str, Tensor]:
        return {name: buffer.clone() for name, buffer in self._model.named_buffers()}

    def restore_buffers(self, copies: dict[str, Tensor]) -> None:
        for name, copy in copies.items():
            if (buffer := self._model.get_buffer(name)).shape == copy.shape:  # a cache that has grown stays grown
                buffer.detach().copy_(copy)

    def _broadcast(self, tensors: Iterable[Tensor]) -> None:
        if self._world.size > 1:
            for tensor in tensors:
                # Writing to mapped memory, even what it holds already, would make it this rank's own copy.
                received = tensor.clone() if is_borrowed(tensor) else tensor
                self._world.broadcast(received.detach())
                if received is not tensor and not torch.equal(received, tensor):
                    tensor.copy_(received)


def _has_the_rows_of(weight: Tensor, value: Tensor) -> bool:
    """Whether a value is shaped like a weight, but for the length of a matrix's rows."""
    return value.shape[:-1] == weight.shape[:-1] if weight.dim() > 1 else value.shape == weight.shape


def check_mesh(mesh: Mesh, model: nn.Module, blocks: Sequence[nn.Module], world: World) -> None:
    """Refuse a mesh that can't take this model on this device."""
    if any(hasattr(parameter, "device_mesh") for parameter in model.parameters()):
        raise InputError("The model is sharded already. Call `release()` on its engine first, or build it anew.")
    if mesh.strategy != "shard":
        return
    if not can_shard(world):
        raise InputError(f"FSDP2 does not run on this {world.accelerator.name} device. Use shard-optimizer.")
    inside = {module for block in blocks for module in block.modules() if module is not block}
    if not set(blocks) <= set(model.modules()) - inside - {model}:
        raise InputError("To be sharded, each of the `blocks` must be a part of the model, and of no other block.")
    if not blocks:
        notice("The engine was given no `blocks`, so each micro-batch gathers the whole model at once.")
