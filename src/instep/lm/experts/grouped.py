"""Runs routed experts as grouped matmuls, with any LoRA adapters beside their stacks.

Training and sampling take this one path at every number of tokens. peft's own forward would add the adapters to a copy
of each whole stack, which autograd would then keep.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from instep.devices.ops.experts import Routing, combine, dispatch, gate, grouped_linear
from instep.devices.ops.layers import LayerKernels
from instep.engine.blocks import Stage, add_transform
from instep.lm.experts.stacks import DOWN, Experts, experts_in
from instep.notices import notice


def group_experts(model: nn.Module, kernels: LayerKernels) -> bool:
    """Give the kernels every layer of experts whose form is known. Gives whether there is any."""
    grouped, others = False, set()
    for experts in experts_in(model):
        if not (experts.has_plain_adapters() and (experts.takes_choices or experts.takes_every_token)):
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
        self._usual_activation = experts.usual_activation()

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

    def _activate(self, rows: Tensor) -> Tensor:
        """Either way, only its input is kept for backward."""
        if self._usual_activation:
            return gate(self._kernels, rows, self._usual_activation)
        if not torch.is_grad_enabled():
            return self._experts.activation(rows)
        return checkpoint(self._experts.activation, rows, use_reentrant=False, preserve_rng_state=False)

    def _project(self, rows: Tensor, routing: Routing, name: str) -> Tensor:
        linear = partial(grouped_linear, self._kernels)
        output = linear(rows, routing.groups, self._experts.stack(name), self._experts.bias(name))
        for first, second, scale in self._experts.adapters(name):
            output += linear(linear(rows, routing.groups, first) * scale, routing.groups, second)
        return output
