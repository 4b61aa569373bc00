"""The probe's check that no recurrent layer carries anything from one segment of a packed row into another."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from instep.lm.recurrent.patch import mixers
from instep.lm.recurrent.row import RowRecurrence


@contextmanager
def finding_leaks(model: PreTrainedModel, row: RowRecurrence | None) -> Iterator[list[nn.Module]]:
    """Run the model on that row inside. The list gets the layers in which a segment's end reaches another segment.

    Each layer runs again with the segments' last tokens changed, and must give all other outputs bit for bit. A state
    that decays fast would hide within any tolerance, and may decay slowly once it is trained.
    """
    if row is None:
        yield []
        return
    last = row.packing.bounds[1:] - 1
    reached = np.zeros(row.packing.bounds[-1], bool)
    for context in row.packing.contexts:
        reached[context[np.isin(context, last).argmax() :]] = True
    changed = row.send(torch.from_numpy(reached))[:, None]
    leaking: list[nn.Module] = []

    def judge(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Tensor) -> None:
        kwargs = dict(kwargs)
        x = args[0] if args else kwargs.pop("hidden_states")
        again = layer.forward(torch.where(changed, -3 * x, x), *args[1:], **kwargs)
        if not torch.equal(again.masked_fill(changed, 0), output.masked_fill(changed, 0)):
            leaking.append(layer)

    with ExitStack() as hooks:
        for layer in mixers(model.get_decoder()):
            hooks.enter_context(layer.register_forward_hook(judge, with_kwargs=True, prepend=True))
        yield leaking
