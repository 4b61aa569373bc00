"""State dicts as JSON and back, with the types that JSON lacks. Reading one runs no code, unlike a pickle."""

import base64
from collections import Counter, defaultdict, deque
from collections.abc import Mapping
from typing import Any

import numpy as np
import safetensors.numpy
import safetensors.torch
from torch import Tensor

from instep.errors import InputError

_COLLECTIONS: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset}


def encode(value: Any, where: str) -> Any:
    """A value as JSON. `where` names it in an error.

    Scalars and lists stay as they are. All else becomes an object whose one key names its type.
    """
    if isinstance(value, np.generic):
        return encode(value.item(), where)
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Tensor):
        return {"tensor": _text(safetensors.torch.save({"value": value.detach().cpu().contiguous()}))}
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return {"array": _text(safetensors.numpy.save({"value": value.copy(order="C")}))}
    if isinstance(value, defaultdict) or hasattr(value, "_fields"):
        raise InputError(f"{where} would lose its type {type(value).__name__} in a resume. Use a plain dict or tuple.")
    if isinstance(value, Mapping):
        pairs = [[encode(key, where), encode(item, f"{where}[{key!r}]")] for key, item in value.items()]
        return {"counter" if isinstance(value, Counter) else "dict": pairs}
    if isinstance(value, list):
        return [encode(item, f"{where}[{index}]") for index, item in enumerate(value)]
    if isinstance(value, deque):
        return {"deque": [encode(list(value), where), value.maxlen]}
    for name, kind in _COLLECTIONS.items():
        if isinstance(value, kind):
            return {name: encode(list(value), where)}
    raise InputError(
        f"{where} is a {type(value).__name__}, which a checkpoint can't hold without pickling. "
        "Keep numbers, text, tensors and arrays, in lists, tuples, sets and dicts."
    )


def decode(value: Any) -> Any:
    if isinstance(value, list):
        return [decode(item) for item in value]
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    match kind:
        case "tensor":
            return safetensors.torch.load(base64.b64decode(content))["value"].clone()
        case "array":
            return safetensors.numpy.load(base64.b64decode(content))["value"].copy()
        case "dict":
            return dict(decode(content))
        case "counter":
            return Counter(dict(decode(content)))
        case "deque":
            return deque(*decode(content))
    return _COLLECTIONS[kind](decode(content))


def _text(data: bytes) -> str:
    return base64.b64encode(data).decode()
