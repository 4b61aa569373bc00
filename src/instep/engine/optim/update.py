"""The update of a rank's master weights, which is the one part of a step that can't be undone."""

from collections.abc import Callable

from torch import Tensor
from torch.optim import Optimizer

from instep.devices.contract import Accelerator
from instep.engine.optim.adamw import AdamW
from instep.engine.parallel.weights import Weights


def step_optimizer(
    optimizer: Optimizer, weights: Weights, accelerator: Accelerator, grad_factor: float, announce: Callable[[], None]
) -> None:
    """Multiply the gradients by `grad_factor`, `announce` the update, make it, and fill the weights' casts."""
    if not isinstance(optimizer, AdamW):
        weights.unscale_and_clip(grad_factor)
    announce()
    # Guarded too: after a failed allocation, glibc would take new memory before the reserve just freed.
    with accelerator.guard_memory():
        if isinstance(optimizer, AdamW):
            working: dict[Tensor, Tensor] = {weights.masters[name]: cast for name, cast in weights.casts.items()}
            optimizer.step(grad_factor=grad_factor, working=working)
        else:
            optimizer.step()
            weights.cast(weights.masters)
