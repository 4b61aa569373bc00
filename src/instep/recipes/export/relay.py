"""A forward pass on the host as a relay: each block runs on one rank, which alone reads its weights."""

from collections.abc import Callable, Iterator, MutableMapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from instep.devices.host_memory import limit_freed_pages
from instep.distributed.world import World
from instep.engine.microbatch.partition import balance
from instep.engine.parallel.placement import Holders, master_dtype
from instep.lm.hf.deferred import source_of
from instep.lm.hf.loading import repeated_blocks
from instep.lm.lora.trainable_tokens import other_embeddings, token_layers


@contextmanager
def relayed(model: PreTrainedModel, world: World, read: Callable[[str, Tensor], Tensor]) -> Iterator[None]:
    """As `layerwise` on the host in fp32, for all ranks at once. Every rank calls the model, and gets its outputs.

    A rank reads its next block while the others run theirs. A weight that it does not hold is NaN, so a model that
    uses one outside of its block gives no number.
    """
    relay = _Relay(model, world, read)
    with ExitStack() as stack:
        stack.callback(relay.restore)
        relay.begin()
        for stage in relay.stages:
            stack.enter_context(_replacing_forward(stage, partial(relay.run, stage, stage.forward)))
        yield


class _Relay:
    """The stages of a model, which are its embeddings, blocks and LM head, and the rank that runs each."""

    def __init__(self, model: PreTrainedModel, world: World, read: Callable[[str, Tensor], Tensor]) -> None:
        self._world, self._read, self._holders = world, read, Holders(model)
        self._originals = {name: p for name, p in model.named_parameters() if p.is_floating_point()}
        # Trained rows are added by a hook around the stage, which all ranks run.
        names = {p: name for name, p in self._originals.items() if not name.endswith(".row_changes")}
        blocks = repeated_blocks(model)
        in_blocks = {module for block in blocks for module in block.modules()}
        embedding, *head = token_layers(model).values()
        others = [layer for layer in other_embeddings(model).values() if layer not in in_blocks]
        self.stages = {
            stage: [names[p] for p in stage.parameters() if p in names]
            for stage in (embedding, *others, *blocks, *head)
        }
        """The names of each one's parameters, in the order in which they run."""
        stages = list(self.stages)
        sizes = [sum(p.numel() for p in stage.parameters()) for stage in stages]
        parts = balance(range(len(stages)), sizes, world.size)
        self._ranks = {stages[index]: rank for rank, part in enumerate(parts) for index in part}
        self._own = [stages[index] for index in parts[world.rank]]
        self._held: nn.Module | None = None

    def begin(self) -> None:
        staged = {name for names in self.stages.values() for name in names}
        for name in self._originals:
            (self._drop if name in staged else self._bring)(name)
        self._hold(next(iter(self._own), None))

    def run(self, stage: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """The stage's outputs, and what it has put in a dict for later ones, such as keys and values to share."""
        is_own, dicts = stage in self._own, [v for v in (*args, *kwargs.values()) if isinstance(v, MutableMapping)]
        if is_own:
            self._hold(stage)
        sent = (forward(*args, **kwargs), dicts) if is_own else None
        outputs, filled = self._world.broadcast_object(sent, self._ranks[stage])
        for own, theirs in zip(dicts, filled, strict=True):
            own.update(theirs)
        if is_own:
            self._hold(next(iter(self._own[self._own.index(stage) + 1 :]), None))
        return outputs

    def restore(self) -> None:
        for name, parameter in self._originals.items():
            self._holders.set(name, parameter)

    def _hold(self, stage: nn.Module | None) -> None:
        if stage is not self._held:
            for name in () if self._held is None else self.stages[self._held]:
                self._drop(name)
            limit_freed_pages()
            self._held = stage
            for name in () if stage is None else self.stages[stage]:
                self._bring(name)

    def _bring(self, name: str) -> None:
        own = self._originals[name]
        self._set(name, self._read(name, source_of(own).read()).to(master_dtype(own)))

    def _drop(self, name: str) -> None:
        own = self._originals[name]
        self._set(name, torch.full((), torch.nan, dtype=master_dtype(own)).expand(own.shape))

    def _set(self, name: str, values: Tensor) -> None:
        self._holders.set(name, nn.Parameter(values, self._originals[name].requires_grad))


@contextmanager
def _replacing_forward(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    before = {name: value for name, value in vars(module).items() if name == "forward"}
    module.forward = forward
    try:
        yield
    finally:
        del module.forward
        vars(module).update(before)
