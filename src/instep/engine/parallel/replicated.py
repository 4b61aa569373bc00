"""DDP and ZeRO-1: trained weights that every rank holds whole in forward and backward."""

import weakref
from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor, nn

from instep.devices.ops.grad_accumulation import GradientSum
from instep.distributed.world import World
from instep.engine.parallel.grad_buffer import Bucket, GradBuffer, scale, sums_of_squares
from instep.engine.parallel.messages import message_bytes
from instep.engine.parallel.overlap import OverlappedReduction, can_overlap
from instep.engine.parallel.pinned import pinned_copies, pinned_like
from instep.engine.parallel.placement import HOST, compute_dtype, is_borrowed, master_dtype
from instep.engine.parallel.shards import ShardExchange, local_shard


class ReplicatedWeights:
    """Trained weights of which every rank has a whole replica, with their gradients and fp32 master weights.

    As in DDP, the gradients are all-reduced once a step, and every rank updates all master weights. If `sharded`, as
    in ZeRO-1, they are reduce-scattered, each rank updates its shards, and `distribute` all-gathers those. With
    `offload`, the master weights and the gradients that the optimizer reads are on the host, and the weights are cast
    there before they travel.
    """

    def __init__(
        self,
        parameters: Mapping[str, nn.Parameter],
        world: World,
        used: set[str],
        *,
        working_dtype: torch.dtype | None,
        sharded: bool,
        offload: bool,
    ) -> None:
        """The parameters must be on the device. `used` gets the name of each that gets a gradient."""
        self._world, self.sharded = world, sharded
        self._link = link = world.accelerator.host_link(world.device) if offload and parameters else None
        self._working = dict(parameters)
        self.masters: dict[str, nn.Parameter] = {}
        self.copy_dtypes: dict[str, torch.dtype] = {}
        """The dtypes of the parameters that are copies of their masters. The others share their memory."""
        layouts = {}
        for name, parameter in parameters.items():
            whole = _as_master(parameter.data.contiguous() if sharded else parameter.data)
            if world.size > 1:
                world.broadcast(whole)
            layouts[name] = torch.empty_like(whole, device="meta")
            dtype = compute_dtype(whole, working_dtype)
            own = local_shard(whole, world) if sharded else whole
            parameter.data = whole.to(dtype)
            if offload or dtype != whole.dtype:
                self.copy_dtypes[name] = dtype
                own = own.to(HOST if offload else own.device, copy=sharded or offload)
            self.masters[name] = nn.Parameter(own) if sharded or name in self.copy_dtypes else parameter

        self.casts: dict[str, Tensor] = {}
        if link:
            for name, pinned in pinned_copies(self.masters, self.copy_dtypes, link):
                if pinned.dtype == self.masters[name].dtype:
                    self.masters[name].data = pinned
                else:
                    self.casts[name] = pinned
        elif not sharded:
            self.casts = {name: parameters[name] for name in self.copy_dtypes}

        self._grads = GradBuffer(layouts, world.device)
        self._local_grads = {name: local_shard(v, world) if sharded else v for name, v in self._grads.views.items()}
        self._for_optimizer = dict(pinned_like(self.masters, link)) if link else self._local_grads
        total_bytes = sum(flat.nbytes for flat in self._grads.flats)
        message = message_bytes(total_bytes)
        overlaps = total_bytes > message and can_overlap(world)
        self._exchange = ShardExchange(world, message) if sharded and parameters else None
        self._buckets = self._cut_into_buckets(message if overlaps else None)
        self.overlap = OverlappedReduction(world, self._buckets, parameters) if overlaps else None
        """The means to reduce the gradients during backward, where that saves time."""
        self.offers: dict[int, GradientSum] = {}
        for name, parameter in parameters.items():
            total, note_use = self._grads.views[name], partial(_note_use, used, self.overlap, name)
            self.offers[id(parameter)] = GradientSum(total, note_use)
            # The hook neither refers to this object nor outlives it, so that a model can outlive its engine.
            hook = partial(_collect, note_use, None if total.dtype == parameter.dtype else total)
            weakref.finalize(self, parameter.register_post_accumulate_grad_hook(hook).remove)

    def zero_gradients(self) -> None:
        """Zero the gradients. Autograd then adds to them in place, where it computes in their dtype."""
        if self.overlap:
            self.overlap.reset()
        self._grads.zero()
        for name, working in self._working.items():
            total = self._grads.views[name]
            working.grad = total if total.dtype == working.dtype else None
            self.masters[name].grad = self._for_optimizer[name]

    def reduce_gradients(self) -> None:
        """Add up the ranks' gradients, as far as backward has not. The ranks have just agreed that all have theirs."""
        if self.overlap:
            self.overlap.finish()
        else:
            for bucket in self._buckets:
                bucket.reduce()
        if self._link:
            self._link.copy([self._local_grads[name] for name in self._for_optimizer], [*self._for_optimizer.values()])
            self._link.wait()

    def sums_of_squares(self) -> list[Tensor]:
        """Scalars that add up to the squared L2 norm of the gradients of this rank's master weights."""
        return sums_of_squares(self._local_grads.values() if self.sharded else self._grads.flats)

    def unscale_and_clip(self, factor: float) -> None:
        scale(self._for_optimizer.values() if self._link else self._grads.flats, factor)

    @torch.no_grad()
    def distribute(self, values: Mapping[str, Tensor]) -> None:
        """Send the `casts` on to the model's parameters, or for a weight without one, its value."""
        sources = [self.casts.get(name, values[name]) for name in self._working]
        targets: list[Tensor] = list(self._working.values())
        if self._exchange is not None:
            self._exchange.all_gather(sources, targets, non_blocking=bool(self._link and self._link.non_blocking))
        elif self._link:
            self._link.copy(sources, targets)
            self._link.wait()

    def _cut_into_buckets(self, size: int | None) -> list[Bucket]:
        """The gradients from the model's end, as backward completes them. Without a `size`, DDP's stay in one piece."""
        if self._exchange is not None:
            return self._exchange.buckets(dict(reversed(self._grads.views.items())))
        if size is None:  # This follows the ranks' agreement, so it needs no check of its own.
            names = frozenset(self._working)
            return [Bucket(names, partial(self._world.all_reduce, flat, check=False)) for flat in self._grads.flats]
        return [Bucket(names, partial(self._world.all_reduce, part)) for names, part in self._grads.stretches(size)]


def _as_master(weight: Tensor) -> Tensor:
    """The weight in at least fp32, in memory of its own and without gaps. A permuted layout (channels-last) is kept."""
    has_gaps = torch.empty_like(weight, device="meta").stride() != weight.stride()
    return weight.to(master_dtype(weight), copy=has_gaps or is_borrowed(weight))


def _note_use(used: set[str], overlap: OverlappedReduction | None, name: str) -> None:
    used.add(name)
    if overlap:
        overlap.note_gradient(name)


def _collect(note_use: Callable[[], None], total: Tensor | None, parameter: Tensor) -> None:
    """Note that a parameter got a gradient, and move a working copy's gradient into the fp32 `total`."""
    note_use()
    if total is not None and parameter.grad is not None:
        total.add_(parameter.grad)
        parameter.grad = None
