"""An engine's state dicts and snapshots: its weights and optimizer state outside of a step."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from instep.engine.optim import optimizer_state
from instep.engine.parallel.weights import Weights
from instep.errors import InputError

_SWAPPED_AT_ONCE = 1 << 25  # bytes


@dataclass(frozen=True)
class Snapshot:
    """Other values for an engine's trained weights. They are sharded and offloaded as its master weights are."""

    values: Mapping[str, Tensor]


def take_snapshot(weights: Weights, *, exact: bool) -> Snapshot:
    """Copy the master weights. Unless it must be `exact`, one that has a working copy is kept in that copy's dtype."""
    dtypes = {} if exact else weights.copy_dtypes
    return Snapshot({name: m.detach().to(dtypes.get(name, m.dtype), copy=True) for name, m in weights.masters.items()})


@contextmanager
def swapped_in(weights: Weights, snapshot: Snapshot) -> Iterator[None]:
    """Inside, the model computes with the snapshot's values.

    Where it reads the master weights themselves, they swap contents with the snapshot, which takes no memory.
    """
    swapped = {name: master for name, master in weights.masters.items() if name not in weights.copy_dtypes}
    _swap(swapped, snapshot.values)
    try:
        weights.sync({**snapshot.values, **swapped})
        yield
    finally:
        _swap(swapped, snapshot.values)
        weights.outdated = True  # after an error the other ranks may be gone, so syncing must wait
    weights.sync()


def _swap(masters: Mapping[str, Tensor], others: Mapping[str, Tensor]) -> None:
    for name, master in masters.items():
        count = 1 + master.nbytes // _SWAPPED_AT_ONCE
        chunks = [torch.atleast_1d(tensor.detach()).chunk(count) for tensor in (master, others[name])]
        for own, other in zip(*chunks, strict=True):
            held = own.clone()
            own.copy_(other)
            other.copy_(held)


def local_state(
    weights: Weights, optimizer: Optimizer | None, average: Snapshot | None, *, frozen: bool
) -> dict[str, Any]:
    """This rank's part of a state dict, but for the engine's counters. Sharded tensors are marked as a `Shard`."""
    state = {"weights": weights.mark_shards(weights.local_weights(frozen=frozen)), "buffers": weights.buffers()}
    if average:
        state["average"] = weights.mark_shards(average.values)
    return state | {
        "optimizer": optimizer_state.by_name(optimizer, weights) if optimizer else {},
        "optimizer_type": type(optimizer).__name__,
        "learning_rates": optimizer_state.learning_rates(optimizer) if optimizer else [],
    }


def load_weights(
    state: Mapping[str, Any], weights: Weights, optimizer: Optimizer | None, average: Snapshot | None
) -> None:
    """Load a state dict's weights, buffers and average. One of another model or optimizer is refused before that."""
    saved = {**state["weights"], **state["buffers"]}
    local = weights.local_weights(frozen=True)
    own = {name: t for name, t in local.items() if name in saved or name in weights.masters} | weights.buffers()
    own_shapes = {(name, weights.shapes.get(name, tuple(tensor.shape))) for name, tensor in own.items()}
    if differing := own_shapes ^ {(name, tuple(tensor.shape)) for name, tensor in saved.items()}:
        names = sorted({name for name, _ in differing})
        raise InputError(f"The saved state is of another model: it differs in {', '.join(names[:5])}.")
    if optimizer and state["optimizer"] and state["optimizer_type"] != type(optimizer).__name__:
        raise InputError(f"The saved state is of the optimizer {state['optimizer_type']}, which this is not.")
    for name, tensor in own.items():
        tensor.copy_(weights.local_part(name, saved[name]))
    if average:
        saved |= state.get("average", {})  # an average that was not saved starts from the saved weights
        for name, tensor in average.values.items():
            tensor.copy_(weights.local_part(name, saved[name]))
    weights.sync()
