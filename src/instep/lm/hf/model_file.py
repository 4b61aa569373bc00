"""Replaces functions of one of transformers' model files for a while. RoPE and scans are functions, not layers."""

import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

_LOCK = threading.RLock()
"""Keeps two threads from restoring each other's replacement."""


@contextmanager
def replacing(model_file: str, functions: Mapping[str, Callable[..., Any]]) -> Iterator[None]:
    """Inside, this thread's calls go to these functions, of those names that the file has."""
    names, thread = vars(sys.modules[model_file]), threading.get_ident()
    with _LOCK:
        own = {name: names[name] for name in functions if name in names}
        try:
            names.update({name: partial(_by_thread, thread, functions[name], own[name]) for name in own})
            yield
        finally:
            names.update(own)


def _by_thread(thread: int, new: Callable[..., Any], own: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """A call from another thread is another model's."""
    return (new if threading.get_ident() == thread else own)(*args, **kwargs)
