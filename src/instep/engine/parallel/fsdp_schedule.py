"""Let ranks call a sharded model's blocks as often as each likes, and in any order.

FSDP2 needs every rank to run the same blocks, forward and backward. So before each block the ranks say which one they
want next, and a rank that wants another, or none, stands in: it joins the collectives and computes nothing. A baton
passes through every block's call in the autograd graph, which makes backward meet the blocks in the same order on
every rank, whatever the loss did with their outputs.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from instep.distributed.world import World
from instep.engine.blocks import Stage, add_transform, remove_transform
from instep.engine.parallel.placement import Holders


class Unit(nn.Module):
    """What FSDP2 is applied to. It holds a module and is no part of the model, whose classes and hooks stay as is."""

    def __init__(self, held: nn.Module, trained: Sequence[str], holders: Holders, used: set[str]) -> None:
        super().__init__()
        self.held = held
        self._trained, self._holders, self._used = trained, holders, used
        self.whole: list[nn.Parameter] = []
        """The trained parameters in their gathered form, which FSDP2 makes once."""

    def forward(self, baton: Tensor, run: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
        """`run` takes the baton and passes it on. FSDP2 sees no other output, and so hooks only that one."""
        if not self.whole:
            self.whole = [self._holders.get(name) for name in self._trained]
            for name, parameter in zip(self._trained, self.whole, strict=True):
                parameter.register_post_accumulate_grad_hook(partial(_note_use, self._used, name))
        return run(_FillGradients.apply(baton, self.whole), *args, **kwargs)


class Turns:
    def __init__(self, world: World, root: Unit, units: Sequence[Unit]) -> None:
        """From here on, the blocks that the units hold run through them."""
        self._world, self._root, self._units = world, root, units
        self.gathered = False
        """Whether all weights are whole, so that calls need no unit."""
        self._baton: Tensor | None = None
        self._in_forward = False
        for index, unit in enumerate(units):
            add_transform(unit.held, Stage.SHARD, partial(self._call_block, index))

    def forward(self, function: Callable[[], Any]) -> Any:
        """Run a pass's function with the outer weights gathered."""
        if self.gathered:
            return function()
        results = []

        def run(baton: Tensor) -> Tensor:
            self._baton = baton
            results.append(function())
            self._wait_for_turn(None)
            return _Tie.apply(self._baton)

        self._in_forward = True
        try:
            self._baton = self._root(self._new_baton(), run)
        finally:
            self._in_forward = False
        return results.pop()

    def backward(self, objective: Tensor | float) -> None:
        """Even an objective without a gradient must take this rank through the others' collectives."""
        assert self._baton is not None
        _Join.apply(self._baton, objective).backward()

    def rehearse(self) -> None:
        """Gather every unit once. FSDP2 makes its lasting tensors then, which must not be in inference mode."""
        with torch.no_grad():
            self.forward(lambda: [self._take_turn(index, lambda: None, (), {}) for index in range(len(self._units))])

    def release(self) -> None:
        """The blocks run by themselves again."""
        for unit in self._units:
            remove_transform(unit.held, Stage.SHARD)
            remove_transform(unit.held, Stage.CHECKPOINTING)

    def forget_pass(self) -> None:
        self._baton = None
        for parameter in (parameter for unit in (self._root, *self._units) for parameter in unit.whole):
            parameter.grad = None

    def _new_baton(self) -> Tensor:
        return torch.zeros((), device=self._world.device, requires_grad=torch.is_grad_enabled())

    def _call_block(self, index: int, inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self.gathered:
            return inner(*args, **kwargs)
        if not self._in_forward:
            raise RuntimeError(
                "A sharded model runs only inside the function given to `step` or `map`, and not again in backward. "
                "For activation checkpointing, set `recompute` in the engine's memory plan."
            )
        self._wait_for_turn((index, torch.is_grad_enabled()))
        return self._take_turn(index, inner, args, kwargs)

    def _wait_for_turn(self, own: tuple[int, bool] | None) -> None:
        """Stand in for other ranks until this one's wish is served. Without a wish, until nobody has one."""
        while self._world.size > 1:
            wish = min((wish for wish in self._world.all_gather_object(own) if wish is not None), default=None)
            if wish is None or wish == own:
                return
            with torch.set_grad_enabled(wish[1]):
                self._take_turn(wish[0], lambda: None, (), {})

    def _take_turn(self, index: int, body: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        outputs = []

        def run(baton: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
            outputs.append(body(*args, **kwargs))
            return _Tie.apply(baton, *_tensors_in(outputs))

        baton = self._units[index](self._baton, run, *args, **kwargs)
        if torch.is_grad_enabled():
            self._baton = baton
        return outputs.pop()


def _tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors_in(item)


def _note_use(used: set[str], name: str, parameter: Tensor) -> None:
    if parameter.grad is not None:
        used.add(name)


class _Tie(torch.autograd.Function):
    """Backward reaches the tensors only after the baton, and reaches them even if the loss does not."""

    @staticmethod
    def forward(ctx: Any, baton: Tensor, *tensors: Tensor) -> Tensor:
        return baton.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return gradient, *[None] * (len(ctx.needs_input_grad) - 1)


class _Join(torch.autograd.Function):
    """One start for backward: with two, a device's thread could begin on one before the other is queued."""

    @staticmethod
    def forward(ctx: Any, baton: Tensor, objective: Tensor | float) -> Tensor:
        ctx.one = torch.ones_like(objective) if isinstance(objective, Tensor) else None
        return baton.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None]:
        return gradient, ctx.one


class _FillGradients(torch.autograd.Function):
    """FSDP2 reduces only the parameters that have a gradient, and the ranks must not differ in which those are."""

    @staticmethod
    def forward(ctx: Any, baton: Tensor, parameters: list[nn.Parameter]) -> Tensor:
        ctx.parameters = parameters
        return baton.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        for parameter in ctx.parameters:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        return gradient, None
