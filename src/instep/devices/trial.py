"""The trial that a fast kernel must pass on its device, against the plain path, before it is used."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from instep.notices import notice

OUTCOMES: dict[str, str | None] = {}
"""The kernels that this process has tried, each with the reason why it was dropped, if it ever was."""


def passes_trial(kernel: str, device: torch.device, error: Callable[[], float], *, limit: float, instead: str) -> bool:
    """Whether `error()` runs and stays under `limit`. If not, a notice names the kernel, and what happens `instead`."""
    try:
        with torch.inference_mode(False), torch.enable_grad(), torch.autocast(device.type, enabled=False):
            measured = error()
        if measured < limit:
            OUTCOMES.setdefault(kernel, None)
            return True
        reason = f"it is {measured:.2%} off the reference"
    except torch.OutOfMemoryError:
        raise
    except Exception as failure:  # a compiler, a driver or a missing library may each raise a kind of its own
        reason = str(failure).strip().partition("\n")[0].rstrip(".") or type(failure).__name__
    OUTCOMES[kernel] = reason
    notice(f"The {kernel} kernel is not usable here ({reason}), so {instead}.")
    return False


def relative_error(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """The largest relative L2 error among these pairs of tensors. One that is not finite counts as 1."""
    pairs = [(a.detach().cpu().float(), b.detach().cpu().float()) for a, b in zip(actual, expected, strict=True)]
    return max(float(((a - b).norm() / b.norm().clamp(min=1e-30)).nan_to_num(nan=1.0, posinf=1.0)) for a, b in pairs)
