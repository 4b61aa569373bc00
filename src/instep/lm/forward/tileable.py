"""Which of a model's modules treat each position alone, so that they may run on a part of the row at a time."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from instep.devices.trial import relative_error
from instep.engine.microbatch.recompute import joined, position_dim

_MLP_NAMES = ("mlp", "moe", "moeblock", "feedforward", "ffn")
_ROUNDINGS = 30
"""How far, in units of the dtype's precision, a module's results on tiles may lie from its result on the row."""


def is_mlp(module: nn.Module) -> bool:
    return type(module).__name__.lower().endswith(_MLP_NAMES)


def candidates(module: nn.Module) -> Iterator[nn.Module]:
    """The MLPs and norms within a module, by their names, without those that lie inside another."""
    for child in module.children():
        if is_mlp(child) or type(child).__name__.endswith("Norm"):
            yield child
        else:
            yield from candidates(child)


@contextmanager
def finding_tileable(model: PreTrainedModel) -> Iterator[list[nn.Module]]:
    """Run the model inside. Afterwards the list has the candidates whose every call gave the same in two tiles."""
    verdicts: dict[nn.Module, bool] = {}
    tileable: list[nn.Module] = []

    def judge(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        are_tensors = all(isinstance(each, Tensor) for each in (*args, *_parts(output)))
        is_plain = len(args) == 1 and not kwargs and are_tensors
        verdicts[module] = verdicts.get(module, True) and is_plain and _same_in_tiles(module, args[0], output)

    with ExitStack() as hooks:
        for module in dict.fromkeys(candidates(model.get_decoder())):
            hooks.enter_context(module.register_forward_hook(judge, with_kwargs=True, prepend=True))
        yield tileable
    tileable += [module for module, is_same in verdicts.items() if is_same]


@torch.no_grad()
def _same_in_tiles(module: nn.Module, row: Tensor, output: Any) -> bool:
    try:
        found = _parts(joined([module.forward(tile) for tile in row.chunk(2, position_dim(row))]))
    except (RuntimeError, ValueError, IndexError):  # it needs the whole of that dimension
        return False
    whole = _parts(output)
    limit = min(0.03, _ROUNDINGS * torch.finfo(whole[0].dtype).eps)
    return [each.shape for each in found] == [each.shape for each in whole] and relative_error(found, whole) <= limit


def _parts(output: Any) -> tuple[Any, ...]:
    return output if isinstance(output, tuple) else (output,)
