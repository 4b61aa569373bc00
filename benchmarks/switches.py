"""Switches that put a device's fast paths back to the plain ones, to see what each buys."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from types import MethodType
from unittest.mock import patch

from instep.devices.contract import Accelerator
from instep.lm.forward import probe

_METHODS = {
    "layer kernels": "layer_kernels",
    "attention kernel": "attention",
    "AdamW kernel": "adamw_kernels",
    "decoding kernels": "decoding",
}
"""The accelerator's method behind each. The contract's own is the plain path."""
_OBSTACLES = {"chunked LM head": ("head_parts", None), "packed rows": ("unpackable_layers", {"switched off"})}
"""What the probe asks about a model, and the answer that makes it leave the path out."""

KERNELS = tuple(_METHODS)
IN_TRAINING = (*(name for name in _METHODS if name != "decoding kernels"), *_OBSTACLES)
IN_SAMPLING = ("layer kernels", "decoding kernels")


@contextmanager
def switched_off(accelerator: Accelerator, names: Iterable[str]) -> Iterator[None]:
    """Inside, models are made without these fast paths."""
    with ExitStack() as patches:
        for name in names:
            if method := _METHODS.get(name):
                plain = MethodType(getattr(Accelerator, method), accelerator)
                patches.enter_context(patch.object(accelerator, method, plain))
            else:
                question, answer = _OBSTACLES[name]
                patches.enter_context(patch.object(probe, question, return_value=answer))
        yield
