"""Decoding as a CUDA graph. A decode step is a thousand small kernels, which take longer to launch than to run."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from instep.devices.ops.decoding import DecodeStep, Decoding
from instep.notices import notice

# Capturing costs about as much as this many decode steps, so shapes that last no longer are not captured.
_STEPS_BEFORE_CAPTURE = 3


class GraphDecoding(Decoding):
    """Decode steps that are captured once as a CUDA graph, and then replayed."""

    replays = True

    def __init__(self) -> None:
        self._stream = torch.cuda.Stream()
        self._latest: torch.cuda.CUDAGraph | None = None
        """The last graph. It is kept for its memory pool, which the next graph takes over."""

    def repeatable(self, run: DecodeStep) -> DecodeStep:
        steps = 0
        captured: tuple[torch.cuda.CUDAGraph, Tensor, Tensor] | None = None

        def repeat(inputs: Tensor) -> Tensor:
            nonlocal steps, captured
            steps += 1
            if self.replays and steps == _STEPS_BEFORE_CAPTURE:
                captured = self._capture(run, inputs.clone())
            if captured is None:
                return run(inputs)
            graph, own_inputs, outputs = captured
            own_inputs.copy_(inputs)
            graph.replay()
            return outputs

        return repeat

    def _capture(self, run: DecodeStep, inputs: Tensor) -> tuple[torch.cuda.CUDAGraph, Tensor, Tensor] | None:
        graph = torch.cuda.CUDAGraph()
        pool = None if self._latest is None else self._latest.pool()
        self._stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(self._stream):
                if self._latest is None:
                    # A warm-up run gives the stream its workspaces, and finds a wait while that is still harmless.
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
        except Exception as error:  # whatever a model or a driver makes of being captured
            self.replays = False
            reason = str(error).strip().partition("\n")[0]
            notice(f"This model's decode steps can't be replayed as a graph, so it samples more slowly: {reason}.")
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
