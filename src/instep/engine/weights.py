"""Replicated weights: fp32 masters, their gradients in flat buffers, and optional working copies."""

import weakref
from collections import defaultdict
from collections.abc import Iterable
from functools import partial

import torch
from torch import Tensor, nn

from instep.distributed.world import World

# Gradients start on multiples of this, for vector instructions, and the norm is summed in rows of it, for accuracy.
_ALIGNMENT = 256


class Weights:
    def __init__(self, model: nn.Module, world: World, *, trains: bool, working_dtype: torch.dtype | None) -> None:
        """With a `working_dtype` the model's own parameters become copies in it, and the masters live here."""
        self._model, self._world = model, world
        self._working: dict[str, nn.Parameter] = {}
        self.masters: dict[str, nn.Parameter] = {}
        self.frozen: dict[str, nn.Parameter] = {}
        self.used: set[str] = set()
        """The parameters that got a gradient on this rank since `clear`."""

        world.accelerator.place(model, world.device)
        for name, parameter in model.named_parameters():
            is_master = trains and parameter.requires_grad
            if is_master:
                parameter.data = _as_master(parameter.data)
                self.masters[name] = parameter
            else:
                self.frozen[name] = parameter
            self._broadcast([parameter.data])
            if working_dtype and parameter.is_floating_point():
                if is_master:
                    self.masters[name], self._working[name] = nn.Parameter(parameter.data), parameter
                parameter.data = parameter.data.to(working_dtype)
        self._broadcast(model.buffers())
        self._saved_buffers = {name for name, _ in model.named_buffers()} & model.state_dict().keys()
        self._flats, self._gradients = _flat_gradients(self.masters)
        for name, master in self.masters.items():
            # The hook neither refers to this object nor outlives it, so that a model can outlive its engine.
            hook = partial(_collect, self.used, name, master if name in self._working else None)
            weakref.finalize(self, self._working.get(name, master).register_post_accumulate_grad_hook(hook).remove)

    def clear(self) -> None:
        """Zero the gradients. Autograd then adds to them in place."""
        for flat in self._flats:
            flat.zero_()
        for name, master in self.masters.items():
            master.grad = self._gradients[name]
        for working in self._working.values():
            working.grad = None
        self.used.clear()

    def reduce(self, used_anywhere: set[str]) -> None:
        """Add up the ranks' gradients. The ranks have just agreed, so the collectives need no check of their own."""
        for flat in self._flats:
            self._world.all_reduce(flat, check=False)
        for name in self.masters.keys() - used_anywhere:
            self.masters[name].grad = None

    def gradient_norm(self) -> float:
        rows = (torch.linalg.vector_norm(flat.view(-1, _ALIGNMENT), dim=1) for flat in self._flats)
        norm = sum(float(row.square().sum()) for row in rows) ** 0.5
        # A sum's rounding depends on the thread count, and ranks that clipped differently would drift apart.
        return self._world.broadcast_object(norm)

    def scale_gradients(self, factor: float) -> None:
        if factor != 1:
            for flat in self._flats:
                flat.mul_(factor)

    @torch.no_grad()
    def refresh(self) -> None:
        """Cast the masters to the working copies."""
        for name, working in self._working.items():
            working.copy_(self.masters[name])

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

    def _broadcast(self, tensors: Iterable[Tensor]) -> None:
        if self._world.size > 1:
            for tensor in tensors:
                self._world.broadcast(tensor.detach())


def _as_master(weight: Tensor) -> Tensor:
    """At least fp32, and without gaps in memory. A permuted layout, such as channels-last, is kept."""
    dtype = torch.promote_types(weight.dtype, torch.float32)
    has_gaps = torch.empty_like(weight, device="meta").stride() != weight.stride()
    return weight.to(dtype, copy=has_gaps)


def _flat_gradients(masters: dict[str, nn.Parameter]) -> tuple[list[Tensor], dict[str, Tensor]]:
    """One buffer a dtype, so that reducing, scaling and zeroing are one call each, and a view for each parameter."""
    sizes: dict[torch.dtype, int] = defaultdict(int)
    offsets = {}
    for name, master in masters.items():
        offsets[name] = sizes[master.dtype]
        sizes[master.dtype] += -(-master.numel() // _ALIGNMENT) * _ALIGNMENT
    device = next(iter(masters.values())).device if masters else None
    flats = {dtype: torch.zeros(size, dtype=dtype, device=device) for dtype, size in sizes.items()}
    views = {name: flats[m.dtype].as_strided(m.shape, m.stride(), offsets[name]) for name, m in masters.items()}
    return list(flats.values()), views


def _collect(used: set[str], name: str, master: nn.Parameter | None, parameter: Tensor) -> None:
    used.add(name)
    if master is not None and master.grad is not None and parameter.grad is not None:
        master.grad.add_(parameter.grad)
        parameter.grad = None
