"""Changes to a model in memory that its files don't hold: classes, hooks, methods and layers of the user's own.

torch has no public way to list hooks, so this reads its private names for them.
"""

import copy
import inspect
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from instep.errors import InputError
from instep.lm.hf.loading import quietly
from instep.lm.objects.identity import unwrapped
from instep.text import printable

_WRAPPERS = ("peft", "bitsandbytes")
_LIBRARIES = ("torch", "transformers", *_WRAPPERS)
_PLUMBING = (*_LIBRARIES, "accelerate", "kernels", "instep", "contextlib")
"""Their own hooks and patches place weights, cast them or save memory, which a run does in its own way."""
_MODULE_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_GRADIENT_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")


def patches(model: nn.Module) -> Iterator[str]:
    """Each change, as the start of a sentence."""
    for name, module in model.named_modules():
        subject = f"The layer {name}" if name else "The model"
        if _package(type(module).__module__) not in _LIBRARIES:
            yield f"{subject} is a {type(module).__name__}"
        for hook in _hooks(module, _MODULE_HOOKS):
            yield f"{subject} has the hook {hook}"
        for method, function in _methods(module):
            if own := _own_code(function):
                yield f"{subject} has {own} in place of its {method}"
    if not getattr(base := unwrapped(model), "is_quantized", False):  # quantizers have layers of their own
        yield from _replaced_layers(base, _as_configured(base), "")


def gradient_hooks(model: nn.Module) -> Iterator[str]:
    """As `patches`, for those that matter only in training."""
    for name, parameter in model.named_parameters():
        yield from (f"The gradient of {name} has the hook {hook}" for hook in _hooks(parameter, _GRADIENT_HOOKS))


def _hooks(owner: nn.Module | Tensor, kinds: tuple[str, ...]) -> Iterator[str]:
    return filter(None, (_own_code(hook) for kind in kinds for hook in (getattr(owner, kind) or {}).values()))


def _methods(module: nn.Module) -> Iterator[tuple[str, Any]]:
    """Its class's forward, and the functions that were set on the module itself over those of its class."""
    yield "forward", inspect.unwrap(type(module).forward)  # the libraries decorate theirs with those of others
    for name, value in vars(module).items():
        method = "loss_function" if name == "_loss_function" else name  # where transformers keeps one that was set
        if callable(value) and hasattr(type(module), method):
            yield method, value


def _own_code(function: Any) -> str | None:
    """The function's name, or that of one which it wraps, if that is none of the libraries' own."""
    if function is None:
        return None
    if isinstance(function, partial):
        return _own_code(function.func) or _own_code(getattr(function, "__wrapped__", None))
    # A decorator copies `__module__` and `__name__` from what it wraps, but has globals and code of its own.
    if hasattr(function, "__code__"):
        home, name = function.__globals__.get("__name__", ""), function.__code__.co_name
    else:
        home, name = type(function).__module__, getattr(function, "__name__", type(function).__name__)
    return _own_code(getattr(function, "__wrapped__", None)) if _package(home) in _PLUMBING else name


def _as_configured(model: Any) -> nn.Module:
    """The layers that the model's config stands for, without weights."""
    try:
        with torch.device("meta"), quietly():
            return type(model)(copy.deepcopy(model.config))
    except Exception as error:  # whatever a constructor makes of a config that was edited
        raise InputError(printable(f"The model's config no longer builds a model: {error}")) from error


def _replaced_layers(own: nn.Module, configured: nn.Module, path: str) -> Iterator[str]:
    for name, expected in configured.named_children():
        found = getattr(own, name, None)
        if isinstance(expected, nn.Dropout) or _package(type(found).__module__) in _WRAPPERS:  # dropout stays off
            continue
        if found is not None and type(found) is type(expected):
            yield from _replaced_layers(found, expected, f"{path}{name}.")
        else:
            state = "missing" if found is None else f"a {type(found).__name__}"
            yield f"The layer {path}{name} is {state} where the config has a {type(expected).__name__}"


def _package(module: str) -> str:
    return module.partition(".")[0]
