"""An optimizer's state: memory for it before it exists, whether it can be sharded, and its tensors by name."""

import copy
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from instep.engine.optim.adamw import AdamW
from instep.engine.parallel.weights import Weights
from instep.errors import InputError
from instep.notices import notice

_ADAMS_COPIES = 2


def reserve(optimizer: Optimizer) -> Tensor | None:
    """Memory to hold until the first update creates the state, so that a micro-batch which fits now fits later.

    A step on zero gradients would create the state too, but would advance counters and decay weights.
    """
    groups = [group for group in optimizer.param_groups if group["params"]]
    if isinstance(optimizer, AdamW):
        size = optimizer.state_bytes()
    else:
        size = sum(_copies_of_each_weight(optimizer, each) * sum(p.nbytes for p in each["params"]) for each in groups)
    # One block, because an aligned tensor may not fit the gap that a freed one of the same size leaves.
    return torch.zeros(size, dtype=torch.uint8, device=groups[0]["params"][0].device) if size else None


def _copies_of_each_weight(optimizer: Optimizer, group: dict[str, Any]) -> int:
    """The size of the state, in copies of the weights. A copy of the optimizer takes a step on a dummy to find it."""
    dummy = nn.Parameter(group["params"][0].new_zeros(32, 32))
    dummy.grad = torch.ones_like(dummy)
    try:
        trial = _trial(optimizer, {**group, "params": [dummy]})
        trial.step()
    except Exception:  # not every optimizer can be copied, or can step without a closure
        return _ADAMS_COPIES
    elements = sum(value.numel() for value in trial.state[dummy].values() if isinstance(value, Tensor))
    return round(elements / dummy.numel())


def _trial(optimizer: Optimizer, group: dict[str, Any]) -> Optimizer:
    trial = copy.copy(optimizer)
    trial.state, trial.param_groups = defaultdict(dict), [group]
    return trial


def require_known_parameters(optimizer: Optimizer, weights: Weights) -> None:
    """Refuse to train a parameter that did not train when the engine was made. It would not be reduced or saved."""
    if thawed := [name for name, parameter in weights.frozen.items() if parameter.requires_grad]:
        raise InputError(f"{thawed[0]} was frozen when the engine was made. Make a new engine to train it.")
    own = {id(p) for p in (*weights.masters.values(), *weights.frozen.values())}
    if any(id(parameter) not in own for group in optimizer.param_groups for parameter in group["params"]):
        raise InputError(
            "The optimizer holds a parameter that the engine did not give it. Make it a part of the model, "
            "and build the optimizer from the function's argument."
        )


def require_elementwise(optimizer: Optimizer) -> None:
    """Refuse an optimizer that updates shards differently from whole weights. It is tried on a dummy."""
    if isinstance(optimizer, AdamW):
        return
    name = type(optimizer).__name__
    for group in (group for group in optimizer.param_groups if group["params"]):
        try:
            whole, sharded = _updated_in_shards(optimizer, group, 1), _updated_in_shards(optimizer, group, 4)
        except Exception:  # as above
            notice(f"{name} could not be tried on sharded weights. They are right only if it works element by element.")
            return
        if not torch.allclose(whole, sharded, rtol=1e-4, atol=1e-6):
            raise InputError(
                f"{name} updates a weight from its whole matrix, and no rank would have that. "
                'Use strategy="replicate", or an optimizer that works element by element, such as AdamW.'
            )


def _updated_in_shards(optimizer: Optimizer, group: dict[str, Any], count: int) -> Tensor:
    values = torch.randn(3, 8, 8, generator=torch.Generator().manual_seed(0)).to(group["params"][0])
    shards = [nn.Parameter(chunk.clone()) for chunk in values[0].chunk(count)]
    trial = _trial(optimizer, {**group, "params": shards, "lr": 0.1})  # a warm-up may start at zero
    for gradient in values[1:]:
        for shard, chunk in zip(shards, gradient.chunk(count), strict=True):
            shard.grad = chunk.clone()
        trial.step()
    return torch.cat([shard.detach() for shard in shards]).cpu()


def learning_rates(optimizer: Optimizer) -> list[dict[str, float]]:
    """Each group's learning rate, and those that schedulers keep beside it, such as `initial_lr`."""
    return [
        {key: float(rate) for key, rate in group.items() if key.split("_")[-1] == "lr" and rate is not None}
        for group in optimizer.param_groups
    ]


def by_name(optimizer: Optimizer, weights: Weights) -> dict[str, dict[str, Any]]:
    """This rank's state by parameter name, with each shard marked as one."""
    return {
        name: {key: weights.mark_shard(name, value) for key, value in optimizer.state[master].items()}
        for name, master in weights.masters.items()
        if optimizer.state.get(master)
    }


def load(optimizer: Optimizer, weights: Weights, state: Mapping[str, Any], rates: Sequence[dict[str, float]]) -> None:
    """Load this rank's part of what `by_name` and `learning_rates` gave. Other settings stay the optimizer's own."""
    names = {id(master): name for name, master in weights.masters.items()}
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    numbered = {}
    for number, parameter in enumerate(parameters):
        if (name := names.get(id(parameter), "")) in state:
            saved = state[name]
            numbered[number] = {key: _laid_out_like(parameter, weights.local_part(name, saved[key])) for key in saved}
    optimizer.load_state_dict({"state": numbered, "param_groups": optimizer.state_dict()["param_groups"]})
    for group, group_rates in zip(optimizer.param_groups, rates, strict=False):
        group.update(group_rates)


def _laid_out_like(parameter: Tensor, value: Any) -> Any:
    """A copy with the parameter's strides, since fused optimizers walk it and its state in memory order."""
    if not isinstance(value, Tensor):
        return value
    if value.shape == parameter.shape and value.dim() > 0:
        return torch.empty_like(parameter, dtype=value.dtype).copy_(value)
    return value.clone()
