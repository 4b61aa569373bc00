"""Trained weights that every rank holds whole for its passes. Their masters may be divided, and on the host."""

import weakref
from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor, nn

from instep.devices.ops.grad_accumulation import Offer
from instep.distributed.world import World
from instep.engine.parallel.grad_buffer import Gradients, sum_of_squares
from instep.engine.parallel.placement import HOST, compute_dtype, master_dtype
from instep.engine.parallel.shards import Exchange, own_rows


class Resident:
    def __init__(
        self,
        parameters: Mapping[str, nn.Parameter],
        world: World,
        used: set[str],
        *,
        working_dtype: torch.dtype | None,
        divided: bool,
        offload: bool,
    ) -> None:
        """The parameters must be on the device. `used` gets the name of each that gets a gradient."""
        self._world, self.divided, self._offload = world, divided, offload
        self._working = dict(parameters)
        self.masters: dict[str, nn.Parameter] = {}
        self.copies: dict[str, torch.dtype] = {}
        """The dtypes of the parameters that are copies of their masters. The others share their memory."""
        layouts = {}
        for name, parameter in parameters.items():
            whole = _as_master(parameter.data.contiguous() if divided else parameter.data)
            if world.size > 1:
                world.broadcast(whole)
            layouts[name], dtype = torch.empty_like(whole, device="meta"), compute_dtype(whole, working_dtype)
            own = own_rows(whole, world) if divided else whole
            parameter.data = whole.to(dtype)
            if offload or dtype != whole.dtype:
                self.copies[name] = dtype
                own = own.to(HOST if offload else own.device, copy=divided or offload)
            self.masters[name] = nn.Parameter(own) if divided or name in self.copies else parameter

        self._sums = Gradients(layouts, world.device)
        self._own_sums = {name: own_rows(view, world) if divided else view for name, view in self._sums.views.items()}
        self._for_optimizer = Gradients(self.masters, HOST).views if offload else self._own_sums
        message = sum(flat.nbytes for flat in self._sums.flats)
        self._exchange = Exchange(world, message) if divided and parameters else None
        self.offers: dict[int, Offer] = {}
        for name, parameter in parameters.items():
            total = self._sums.views[name]
            self.offers[id(parameter)] = Offer(total, partial(used.add, name))
            # The hook neither refers to this object nor outlives it, so that a model can outlive its engine.
            hook = partial(_collect, used, name, None if total.dtype == parameter.dtype else total)
            weakref.finalize(self, parameter.register_post_accumulate_grad_hook(hook).remove)

    def clear(self) -> None:
        """Zero the gradients. Autograd then adds to them in place, where it computes in their dtype."""
        self._sums.zero()
        for name, working in self._working.items():
            total = self._sums.views[name]
            working.grad = total if total.dtype == working.dtype else None
            self.masters[name].grad = self._for_optimizer[name]

    def reduce(self) -> None:
        """Add up the ranks' gradients. The ranks have just agreed, so the collectives need no check of their own."""
        if self._exchange is not None:
            self._exchange.reduce_scatter(list(self._sums.views.values()))
        else:
            for flat in self._sums.flats:
                self._world.all_reduce(flat, check=False)

    def sum_of_squares(self) -> float:
        """Of the gradients of this rank's masters."""
        return sum_of_squares(self._own_sums.values() if self.divided else self._sums.flats)

    def hand_over(self, factor: float) -> None:
        """Scale the gradients, and put them where the optimizer reads them."""
        self._sums.scale(factor)
        if self._offload:
            for name, gradient in self._for_optimizer.items():
                gradient.copy_(self._own_sums[name])

    @torch.no_grad()
    def publish(self, values: Mapping[str, Tensor]) -> None:
        """Set the model's parameters from tensors that are divided like the masters."""
        if self._exchange is not None:
            self._exchange.all_gather([values[name] for name in self._working], list(self._working.values()))
        else:
            for name in self.copies:
                self._working[name].copy_(values[name])


def _as_master(weight: Tensor) -> Tensor:
    """At least fp32, and without gaps in memory. A permuted layout, such as channels-last, is kept."""
    has_gaps = torch.empty_like(weight, device="meta").stride() != weight.stride()
    return weight.to(master_dtype(weight), copy=has_gaps)


def _collect(used: set[str], name: str, total: Tensor | None, parameter: Tensor) -> None:
    used.add(name)
    if total is not None and parameter.grad is not None:
        total.add_(parameter.grad)
        parameter.grad = None
