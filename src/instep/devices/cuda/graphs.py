"""Decoding as a CUDA graph. A pass is a thousand small kernels, which take longer to launch than to run."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from instep.devices.ops.decoding import Decoding, Layer
from instep.notices import notice

# Recording costs about as much as this many passes, so shapes that last no longer are not recorded.
_PASSES_BEFORE_RECORDING = 3


class GraphDecoding(Decoding):
    replays = True

    def __init__(self) -> None:
        self._stream = torch.cuda.Stream()
        self._latest: torch.cuda.CUDAGraph | None = None
        """Kept for its memory, which the next graph takes over."""

    def repeatable(self, run: Layer) -> Layer:
        passes = 0
        recorded: tuple[torch.cuda.CUDAGraph, Tensor, Tensor] | None = None

        def repeat(inputs: Tensor) -> Tensor:
            nonlocal passes, recorded
            passes += 1
            if self.replays and passes == _PASSES_BEFORE_RECORDING:
                recorded = self._record(run, inputs.clone())
            if recorded is None:
                return run(inputs)
            graph, own_inputs, outputs = recorded
            own_inputs.copy_(inputs)
            graph.replay()
            return outputs

        return repeat

    def _record(self, run: Layer, inputs: Tensor) -> tuple[torch.cuda.CUDAGraph, Tensor, Tensor] | None:
        graph, pool = torch.cuda.CUDAGraph(), None if self._latest is None else self._latest.pool()
        self._stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(self._stream):
                if self._latest is None:
                    # A rehearsal gives the stream its workspaces, and finds a wait while that is still harmless.
                    with _waits_refused():
                        run(inputs)
                # Other threads, such as one that saves a checkpoint, may go on using the device.
                graph.capture_begin(pool=pool, capture_error_mode="thread_local")
                try:
                    outputs = run(inputs)
                finally:
                    graph.capture_end()
        except torch.OutOfMemoryError:
            return None
        except Exception as error:  # whatever a model or a driver makes of being recorded
            self.replays, reason = False, str(error).strip().partition("\n")[0]
            notice(f"This model's passes can't be replayed as a graph, so it samples more slowly: {reason}.")
            return None
        finally:
            torch.cuda.current_stream().wait_stream(self._stream)
        self._latest = graph
        return graph, inputs, outputs


@contextmanager
def _waits_refused() -> Iterator[None]:
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(before)
