"""A layer's routed experts as transformers holds them, in stacks, and as peft wraps them. Both go by structure."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from instep.devices.ops.experts import Stack
from instep.devices.ops.layers import ACTIVATIONS, Activation
from instep.lm.hf.nf4 import packed_stack

CHOICES = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k")
"""The configs' names for the number of experts that a token chooses."""
DOWN = "down_proj"
_GATED, _UNGATED = "gate_up_proj", "up_proj"


class Adapter(NamedTuple):
    """LoRA on a stack: scale * rows @ first @ second, with each row's own expert's factors."""

    first: Stack
    second: Stack
    scale: float


@dataclass(frozen=True)
class Experts:
    """The routed experts of one layer. Their weights are read on every call, so they may be cast or sharded."""

    block: Any
    """The module that routes to them."""
    base: Any
    """transformers' module."""
    wrappers: tuple[Any, ...]
    """peft's, one for each stack that has an adapter, outermost first."""
    up: str
    """The name of the first stack."""

    @classmethod
    def of(cls, block: nn.Module) -> "Experts | None":
        """The module's own experts, if it has some in stacks."""
        base: Any = getattr(block, "experts", None)
        wrappers = []
        while hasattr(base, "base_layer"):
            wrappers.append(base)
            base = base.base_layer
        up = next((name for name in (_GATED, _UNGATED) if len(_shape(base, name)) == 3), None)
        return cls(block, base, tuple(wrappers), up) if up and len(_shape(base, DOWN)) == 3 else None

    @property
    def module(self) -> nn.Module:
        """What the block calls."""
        return self.block.experts

    @property
    def count(self) -> int:
        return _shape(self.base, DOWN)[0]

    @property
    def is_gated(self) -> bool:
        return self.up == _GATED

    @property
    def takes_choices(self) -> bool:
        """Whether the block hands them each token's choices, as transformers' interface for experts has it."""
        return all(hasattr(self.base, name) for name in ("has_gate", "has_bias", "is_transposed"))

    @property
    def takes_every_token(self) -> bool:
        """Whether it gives each expert all tokens, scaled by scores that are mostly 0, as Llama 4's does."""
        has_parts = all(hasattr(self.block, name) for name in ("router", "shared_expert", "top_k"))
        return has_parts and self.is_gated and not self.takes_choices

    @property
    def router(self) -> nn.Module | None:
        children = dict(self.block.named_children())
        return children.get("router", children.get("gate"))

    @property
    def is_transposed(self) -> bool:
        """Whether a stack is (experts, inputs, outputs), as it is outside that interface."""
        return getattr(self.base, "is_transposed", True)

    @property
    def shared_size(self) -> int:
        """The intermediate size of the MLPs in the block that every token goes through."""
        return sum(getattr(getattr(module, DOWN, None), "in_features", 0) for module in self.block.modules())

    @property
    def activation(self) -> Callable[[Tensor], Tensor]:
        """The model's own code between the two stacks."""
        return getattr(self.base, "_apply_gate", partial(_gate, self.base)) if self.is_gated else self.base.act_fn

    def usual_activation(self) -> Activation | None:
        """The one with which that is activation(first half) * second half, found by trial."""
        sizes = torch.logspace(-2, 3, 50)  # large too, so that a clamp shows
        first = torch.cat([sizes, -sizes])[None]
        with suppress(Exception):  # it may need its true width, or the device
            output = self.activation(torch.cat([first, first.roll(7)], 1))
            for name, activation in ACTIVATIONS.items():
                if torch.allclose(output, activation(first) * first.roll(7), rtol=1e-5, atol=1e-6):
                    return name
        return None

    def sizes(self, name: str) -> tuple[int, int]:
        """A stack's inputs and outputs."""
        _, first, second = _shape(self.base, name)
        return (first, second) if self.is_transposed else (second, first)

    def stack(self, name: str) -> Stack:
        view = _as_it_is if self.is_transposed else _transposed
        packed = packed_stack(self.base, name)
        return Stack(getattr(self.base, name), view) if packed is None else Stack(None, view, packed.dequantize)

    def bias(self, name: str) -> Tensor | None:
        return getattr(self.base, f"{name}_bias") if getattr(self.base, "has_bias", False) else None

    def has_plain_adapters(self) -> bool:
        """Whether `adapters` tells all that the wrappers do."""
        return all(type(each).__name__ == "ParamWrapper" and hasattr(each, "lora_A") for each in self.wrappers)

    def adapters(self, name: str) -> list[Adapter]:
        """The adapters that now act on a stack."""
        return [
            self._adapter(wrapper, adapter)
            for wrapper in self.wrappers
            if getattr(wrapper, "parameter_name", None) == name and not (wrapper.disable_adapters or wrapper.merged)
            for adapter in wrapper.active_adapters
            if adapter in wrapper.lora_A
        ]

    def _adapter(self, wrapper: Any, name: str) -> Adapter:
        """peft holds A as (experts * rank, inputs) and B as (outputs, rank * experts).

        It takes a stack for (experts, outputs, inputs) unless the module says otherwise. Llama 4's does not, so there
        the two factors trade places.
        """
        a, b = wrapper.lora_A[name].weight, wrapper.lora_B[name].weight
        is_mistaken = self.is_transposed and not self.takes_choices
        of_a, of_b = (partial(view, self.count, is_mistaken) for view in (_factor_a, _factor_b))
        factors = (Stack(b, of_b), Stack(a, of_a)) if is_mistaken else (Stack(a, of_a), Stack(b, of_b))
        return Adapter(*factors, wrapper.scaling[name])


def experts_in(model: nn.Module) -> list[Experts]:
    return [experts for module in model.modules() if (experts := Experts.of(module))]


def _shape(base: Any, name: str) -> tuple[int, ...]:
    return tuple(getattr(packed_stack(base, name) or getattr(base, name, None), "shape", ()))


def _gate(base: Any, rows: Tensor) -> Tensor:
    first, second = rows.chunk(2, -1)
    return base.act_fn(first) * second


def _as_it_is(stack: Tensor) -> Tensor:
    return stack


def _transposed(stack: Tensor) -> Tensor:
    return stack.mT


def _factor_a(experts: int, transposed: bool, weight: Tensor) -> Tensor:
    factors = weight.unflatten(0, (experts, -1))
    return factors if transposed else factors.mT


def _factor_b(experts: int, transposed: bool, weight: Tensor) -> Tensor:
    factors = weight.unflatten(1, (-1, experts)).permute(2, 0, 1)
    return factors if transposed else factors.mT
