"""The block schedule under FSDP: each rank may call the model's blocks as often as it likes, and in any order.

FSDP2 needs every rank to run the same blocks, forward and backward. So the ranks exchange requests for the block that
they want next, and agree on a pass: from the lowest such block through those that usually follow it. Within a pass they
need no handshake, and each block is gathered while the one before it runs. A rank that wants another block, or none,
makes a dummy call: it joins the collectives and computes nothing. A block that no rank wanted is left out of all later
passes, so a model that runs its blocks in no order soon has a handshake for each.

An ordering token, a scalar in the autograd graph, goes through every block's call. It makes backward meet the blocks in
the same order on every rank, whatever the loss did with their outputs.
"""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from instep.distributed.world import World
from instep.engine.blocks import Stage, add_transform, remove_transform
from instep.engine.parallel.placement import Holders


class FsdpUnit(nn.Module):
    """The module that FSDP2 wraps. It holds one of the model's, whose own classes and hooks so stay as they are."""

    def __init__(self, held: nn.Module, trained: Sequence[str], holders: Holders, used: set[str]) -> None:
        super().__init__()
        self.held = held
        self._trained, self._holders, self._used = trained, holders, used
        self._whole: list[nn.Parameter] = []
        """The trained parameters in their gathered form, which FSDP2 makes once."""

    def forward(self, token: Tensor, run: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
        """Call `run`, which takes the ordering token and returns it. FSDP2 sees and hooks no other output."""
        if not self._whole:
            self._whole = [self._holders.get(name) for name in self._trained]
            for name, parameter in zip(self._trained, self._whole, strict=True):
                parameter.register_hook(partial(_note_use, self._used, name))
        return run(_FillGradients.apply(token, self._whole), *args, **kwargs)


class BlockSchedule:
    """The order in which all ranks run a sharded model's units, agreed on a pass at a time."""

    def __init__(self, world: World, root: FsdpUnit, units: Sequence[Any]) -> None:
        """From here on, the blocks that the units hold run through them. `world` is the sharding group."""
        self._world, self._root, self._units = world, root, units
        self._usual = list(range(len(units)))
        """The blocks that some rank has wanted in every pass that held them."""
        self._pass: deque[int] = deque()
        """The blocks that the current pass has still to run."""
        self._pass_has_gradients = False
        self._unwanted: set[int] = set()
        """The blocks of the current pass for which this rank made dummy calls."""
        self.gathered = False
        """Whether all weights are whole, so that calls need no unit."""
        self._token: Tensor | None = None
        self._in_forward = self._in_backward = self._backward_follows = False
        for index, unit in enumerate(units):
            add_transform(unit.held, Stage.SHARD, partial(self._call_block, index))

    def forward(self, function: Callable[[], Any]) -> Any:
        """Run a micro-batch's function with the outer weights gathered."""
        if self.gathered:
            return function()
        results = []

        def run(token: Tensor) -> Tensor:
            self._token = token
            results.append(function())
            self._serve_others(None)
            return _Tie.apply(self._token)

        self._in_forward, self._backward_follows = True, torch.is_grad_enabled()
        try:
            first = torch.zeros((), device=self._world.device, requires_grad=torch.is_grad_enabled())
            self._token = self._root(first, run)
        finally:
            self._in_forward = False
        return results.pop()

    def backward(self, objective: Tensor | float) -> None:
        """Run backward. Even an objective without a gradient must take this rank through the others' collectives."""
        assert self._token is not None
        self._in_backward = True
        _Join.apply(self._token, objective).backward()

    def following(self, unit: int) -> int | None:
        """The unit that comes next if each block runs once and in order. The root is 0, and the blocks count from 1."""
        if self._in_backward:
            return unit - 1 if unit > 1 else None
        if unit < len(self._units):
            return unit + 1
        return unit if unit and self._backward_follows else None

    def warm_up(self) -> None:
        """Gather every unit once. FSDP2 makes its lasting tensors then, which must not be in inference mode."""
        with torch.no_grad():
            self.forward(lambda: [self._run_unit(index, lambda: None, (), {}) for index in range(len(self._units))])

    def release(self) -> None:
        """Let the blocks run by themselves again, and without activation checkpointing."""
        for unit in self._units:
            remove_transform(unit.held, Stage.SHARD)
            remove_transform(unit.held, Stage.CHECKPOINTING)

    def end_micro_batch(self) -> None:
        self._token = None
        self._in_backward = self._backward_follows = False
        self._pass.clear()
        self._unwanted.clear()

    def _call_block(self, index: int, inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self.gathered:
            return inner(*args, **kwargs)
        if not self._in_forward:
            raise RuntimeError(
                "A sharded model runs only inside the function given to `step` or `map`, and not again in backward. "
                "For activation checkpointing, set `recompute` in the engine's memory plan."
            )
        self._serve_others((index, torch.is_grad_enabled()))
        return self._run_unit(index, inner, args, kwargs)

    def _serve_others(self, own: tuple[int, bool] | None) -> None:
        """Make dummy calls for other ranks until this rank's request is next, or without one, until nobody has any.

        A request is a block's index and whether gradients are on. The lowest goes first.
        """
        while self._world.size > 1:
            if not self._pass:
                self._agree_on_pass(own)
            if not self._pass or ((index := self._pass.popleft()), self._pass_has_gradients) == own:
                return
            self._unwanted.add(index)
            with torch.set_grad_enabled(self._pass_has_gradients):
                self._run_unit(index, lambda: None, (), {})

    def _agree_on_pass(self, own: tuple[int, bool] | None) -> None:
        """The handshake. It begins no pass if no rank has a request."""
        requests, unwanted = zip(*self._world.all_gather_object((own, self._unwanted)), strict=True)
        wasted, self._unwanted = set.intersection(*unwanted), set()
        self._usual = usual = [index for index in self._usual if index not in wasted]
        if request := min(filter(None, requests), default=None):
            first, self._pass_has_gradients = request
            self._pass.extend(usual[usual.index(first) :] if first in usual else [first])

    def _run_unit(self, index: int, body: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        outputs = []

        def run(token: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
            if self._pass:
                self._units[self._pass[0]].unshard(async_op=True)
            outputs.append(body(*args, **kwargs))
            return _Tie.apply(token, *_tensors_in(outputs))

        token = self._units[index](self._token, run, *args, **kwargs)
        if torch.is_grad_enabled():
            self._token = token
        return outputs.pop()


def _tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors_in(item)


def _note_use(used: set[str], name: str, gradient: Tensor | None) -> None:
    if gradient is not None:
        used.add(name)


class _Tie(torch.autograd.Function):
    """A node through which backward reaches some tensors: only after the token, and even if the loss does not."""

    @staticmethod
    def forward(ctx: Any, token: Tensor, *tensors: Tensor) -> Tensor:
        return token.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return gradient, *[None] * (len(ctx.needs_input_grad) - 1)


class _Join(torch.autograd.Function):
    """The one root of backward. With two, a device's thread could begin on one before the other is queued."""

    @staticmethod
    def forward(ctx: Any, token: Tensor, objective: Tensor | float) -> Tensor:
        ctx.one = torch.ones_like(objective) if isinstance(objective, Tensor) else None
        return token.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None]:
        return gradient, ctx.one


class _FillGradients(torch.autograd.Function):
    """A node that gives unused parameters zero gradients. FSDP2 reduces only those with one, and ranks must agree."""

    @staticmethod
    def forward(ctx: Any, token: Tensor, parameters: list[nn.Parameter]) -> Tensor:
        ctx.parameters = parameters
        return token.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        for parameter in ctx.parameters:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        return gradient, None
