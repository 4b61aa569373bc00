"""An optimizer's state: room for it before it exists, and its tensors by parameter name."""

import copy
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from instep.errors import InputError
from instep.notices import notice

_ADAMS_COPIES = 2


def reserve(optimizer: Optimizer) -> list[Tensor]:
    """Memory to hold until the first update creates the state, so that a micro-batch which fits now fits later.

    A step on zero gradients would create the state too, but would advance counters and decay weights.
    """
    groups = [group for group in optimizer.param_groups if group["params"]]
    size = sum(_copies_of_each_weight(optimizer, group) * sum(p.nbytes for p in group["params"]) for group in groups)
    # One block, because an aligned tensor may not fit the gap that a freed one of the same size leaves.
    return [torch.zeros(size, dtype=torch.uint8, device=groups[0]["params"][0].device)] if size else []


def _copies_of_each_weight(optimizer: Optimizer, group: dict[str, Any]) -> int:
    """Found by letting a copy of the optimizer take a step on a small stand-in."""
    stand_in = nn.Parameter(group["params"][0].new_zeros(32, 32))
    stand_in.grad = torch.ones_like(stand_in)
    try:
        trial = _trial(optimizer, {**group, "params": [stand_in]})
        trial.step()
    except Exception:  # not every optimizer can be copied, or can step without a closure
        return _ADAMS_COPIES
    elements = sum(value.numel() for value in trial.state[stand_in].values() if isinstance(value, Tensor))
    return round(elements / stand_in.numel())


def _trial(optimizer: Optimizer, group: dict[str, Any]) -> Optimizer:
    trial = copy.copy(optimizer)
    trial.state, trial.param_groups = defaultdict(dict), [group]
    return trial


def require_elementwise(optimizer: Optimizer) -> None:
    """Ranks update their rows apart, which must give what updating the whole would. It is tried on a stand-in."""
    name = type(optimizer).__name__
    for group in (group for group in optimizer.param_groups if group["params"]):
        try:
            whole, in_parts = (_updated_in_parts(optimizer, group, count) for count in (1, 4))
        except Exception:  # as above
            notice(f"{name} could not be tried on divided weights. They are right only if it works element by element.")
            return
        if not torch.allclose(whole, in_parts, rtol=1e-4, atol=1e-6):
            raise InputError(
                f"{name} updates a weight from its whole matrix, and no rank would have that. "
                'Use strategy="replicate", or an optimizer that works element by element, such as AdamW.'
            )


def _updated_in_parts(optimizer: Optimizer, group: dict[str, Any], count: int) -> Tensor:
    values = torch.randn(3, 8, 8, generator=torch.Generator().manual_seed(0)).to(group["params"][0])
    parts = [nn.Parameter(rows.clone()) for rows in values[0].chunk(count)]
    trial = _trial(optimizer, {**group, "params": parts, "lr": 0.1})  # a warm-up may start at a rate of zero
    for gradient in values[1:]:
        for part, rows in zip(parts, gradient.chunk(count), strict=True):
            part.grad = rows.clone()
        trial.step()
    return torch.cat([part.detach() for part in parts]).cpu()


def learning_rates(optimizer: Optimizer) -> list[dict[str, float]]:
    """Each group's rate, and those that schedulers keep beside it, such as `initial_lr`."""
    return [
        {key: float(rate) for key, rate in group.items() if key.split("_")[-1] == "lr" and rate is not None}
        for group in optimizer.param_groups
    ]


def by_name(optimizer: Optimizer, masters: Mapping[str, nn.Parameter]) -> dict[str, dict[str, Any]]:
    return {name: dict(optimizer.state[master]) for name, master in masters.items() if optimizer.state.get(master)}


def load(
    optimizer: Optimizer,
    masters: Mapping[str, nn.Parameter],
    state: Mapping[str, dict[str, Any]],
    own: Callable[[str, Any], Any],
) -> None:
    """The optimizer's settings stay its own. `own(name, value)` gives this rank's share of a saved value."""
    names = {id(master): name for name, master in masters.items()}
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    numbered = {
        number: {key: _laid_out_like(parameter, own(name, value)) for key, value in state[name].items()}
        for number, parameter in enumerate(parameters)
        if (name := names.get(id(parameter), "")) in state
    }
    optimizer.load_state_dict({"state": numbered, "param_groups": optimizer.state_dict()["param_groups"]})


def _laid_out_like(parameter: Tensor, value: Any) -> Any:
    """Fused optimizers walk a parameter and its state in memory order."""
    if not isinstance(value, Tensor):
        return value
    if value.shape == parameter.shape and value.dim() > 0:
        return torch.empty_like(parameter, dtype=value.dtype).copy_(value)
    return value.clone()
