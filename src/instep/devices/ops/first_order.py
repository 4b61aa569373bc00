"""The guard of a hand-written backward pass, which has no derivatives of its own."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch

from instep.errors import InputError


def first_order_only(backward: Callable[..., Any]) -> Callable[..., Any]:
    """Make a backward refuse second derivatives.

    torch's `once_differentiable` stays silent if the incoming gradient is a constant, and terms go missing.
    """

    @wraps(backward)
    def checked(*args: Any) -> Any:
        if torch.is_grad_enabled():
            raise InputError("The fused layers have no second derivatives, which create_graph=True asks for.")
        return backward(*args)

    return checked
