"""Runs routed experts as grouped matmuls, with any LoRA adapters beside their stacks.

Training and sampling take this one path at every number of tokens. peft's own forward would add the adapters to a copy
of each whole stack, which autograd would then keep.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from instep.devices.ops.experts import Routing, combine, dispatch, gate, grouped_linear
from instep.devices.ops.layers import ACTIVATIONS, LayerKernels
from instep.engine.blocks import Stage, add_transform
from instep.lm.experts.stacks import DOWN, Experts, experts_in
from instep.notices import notice

_DENSE_PARTS = ("router", "shared_expert", "top_k")
"""Of a block that gives every token to every expert, scaled by a score that is mostly 0, as Llama 4's does."""


def group_experts(model: nn.Module, kernels: LayerKernels) -> bool:
    """Give the kernels every layer of experts whose form is known. Gives whether there is any."""
    grouped, others = False, set()
    for experts in experts_in(model):
        is_dense = experts.is_gated and all(hasattr(experts.block, name) for name in _DENSE_PARTS)
        if not (experts.has_plain_adapters() and (experts.takes_choices or is_dense)):
            others.add(type(experts.base).__name__)
        elif experts.takes_choices:
            add_transform(experts.module, Stage.KERNELS, _GroupedExperts(kernels, experts).in_place_of_experts)
            grouped = True
        else:
            add_transform(experts.block, Stage.KERNELS, _GroupedExperts(kernels, experts).in_place_of_block)
            grouped = True
    if others:
        notice(f"This model's experts ({min(others)}) run on their own code, not as grouped matmuls, which is slower.")
    return grouped


class _GroupedExperts:
    """The forward of one layer's experts."""

    def __init__(self, kernels: LayerKernels, experts: Experts) -> None:
        self._kernels, self._experts = kernels, experts
        self._activate = _activation(kernels, experts)

    def in_place_of_experts(self, _: Callable[..., Any], /, *args: Tensor, **kwargs: Tensor) -> Tensor:
        x, choices, weights = *args, *kwargs.values()  # families differ in their names, and not in their order
        routing = Routing.of(choices, self._experts.count)
        rows = self._through_experts(dispatch(x, routing), routing)
        if getattr(self._experts.base, "has_post_expert_norm", False):
            rows = self._experts.base._apply_post_expert_norm(rows, choices.flatten()[routing.order])
        return combine(rows, routing, weights)

    def in_place_of_block(self, _: Callable[..., Any], hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        """An expert makes 0 of an input of 0, so only the chosen ones have to run."""
        block, x = self._experts.block, hidden_states.flatten(0, -2)
        scores, logits = block.router(x)
        choices = logits.topk(block.top_k).indices
        routing, weights = Routing.of(choices, self._experts.count), scores.gather(1, choices)
        rows = self._through_experts(dispatch(x, routing) * weights.flatten()[routing.order, None], routing)
        return block.shared_expert(x) + combine(rows, routing, torch.ones_like(weights)), logits

    def _through_experts(self, rows: Tensor, routing: Routing) -> Tensor:
        return self._project(self._activate(self._project(rows, routing, self._experts.up)), routing, DOWN)

    def _project(self, rows: Tensor, routing: Routing, name: str) -> Tensor:
        linear = partial(grouped_linear, self._kernels)
        output = linear(rows, routing.groups, self._experts.stack(name), self._experts.bias(name))
        for first, second, scale in self._experts.adapters(name):
            output += linear(linear(rows, routing.groups, first) * scale, routing.groups, second)
        return output


def _activation(kernels: LayerKernels, experts: Experts) -> Callable[[Tensor], Tensor]:
    """What lies between the two stacks: the device's gated activation if a trial shows that it is the same."""
    base = experts.base
    own = getattr(base, "_apply_gate", partial(_usual_gate, base)) if experts.is_gated else base.act_fn
    sizes = torch.logspace(-2, 3, 50)  # large too, so that a clamp shows
    first = torch.cat([sizes, -sizes])[None]
    with suppress(Exception):  # it may need its true width, or the device
        output = own(torch.cat([first, first.roll(7)], 1))
        for name, activation in ACTIVATIONS.items():
            if torch.allclose(output, activation(first) * first.roll(7), rtol=1e-5, atol=1e-6):
                return partial(gate, kernels, activation=name)
    return partial(_keeping_only_input, own)


def _usual_gate(base: Any, rows: Tensor) -> Tensor:
    first, second = rows.chunk(2, -1)
    return base.act_fn(first) * second


def _keeping_only_input(activation: Callable[[Tensor], Tensor], rows: Tensor) -> Tensor:
    if not torch.is_grad_enabled():
        return activation(rows)
    return checkpoint(activation, rows, use_reentrant=False, preserve_rng_state=False)
