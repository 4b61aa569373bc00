"""CUDA's graphs, streams and events on the CPU. A replay runs the captured operators again on the same tensors."""

from contextlib import contextmanager, nullcontext
from unittest.mock import Mock, patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Graph(TorchDispatchMode):
    """As much of `torch.cuda.CUDAGraph` as decoding needs."""

    def __init__(self):
        super().__init__()
        self.capturing, self.replays, self._calls = False, 0, []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if torch.Tag.data_dependent_output in operator.tags:
            raise RuntimeError("a wait for the device")
        result = operator(*args, **kwargs or {})
        if not operator.is_view:
            self._calls.append((operator, args, kwargs or {}, result))
        return result

    def capture_begin(self, pool, capture_error_mode):
        self.capturing = True
        self.__enter__()

    def capture_end(self):
        self.capturing = False
        self.__exit__(None, None, None)

    def pool(self):
        return 0, 1

    def replay(self):
        self.replays += 1
        for operator, args, kwargs, result in self._calls:
            for kept, new in zip(tree_leaves(result), tree_leaves(operator(*args, **kwargs)), strict=True):
                kept.copy_(new)


@contextmanager
def standing_in_for_graphs():
    """Yields a list of the graphs that are made."""
    graphs = []
    idle = dict.fromkeys(["Stream", "Event", "current_stream", "get_sync_debug_mode", "set_sync_debug_mode"], Mock())
    with patch.multiple(torch.cuda, CUDAGraph=lambda: graphs.append(Graph()) or graphs[-1], stream=nullcontext, **idle):
        yield graphs
