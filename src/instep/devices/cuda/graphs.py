"""Decoding as CUDA graphs. A decode step is a thousand small kernels, which take longer to launch than to run."""

import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from instep.devices.ops.decoding import Decoding
from instep.devices.trial import relative_error
from instep.notices import notice

_MOST_RESTING_BYTES = 1 << 30
"""Graphs whose results take more than this are not kept while the model trains."""
_REPLAY_TOLERANCE = 0.02


@dataclass(frozen=True)
class _Recording:
    """A graph, with the tensors that it reads and writes."""

    graph: torch.cuda.CUDAGraph
    inputs: Sequence[Tensor]
    output: Tensor

    def __call__(self, inputs: Sequence[Tensor]) -> Tensor:
        for own, given in zip(self.inputs, inputs, strict=True):
            own.copy_(given)
        self.graph.replay()
        return self.output


class GraphDecoding(Decoding):
    """Decode steps that are captured once for each shape, and then replayed. The graphs share one memory pool."""

    replays = True

    def __init__(self) -> None:
        self._stream = torch.cuda.Stream()
        self._depends_on: Hashable = None
        self._recordings: dict[tuple[torch.Size, ...], _Recording] = {}
        self._seen: set[tuple[torch.Size, ...]] = set()
        """A shape first runs as it is, which compiles its kernels."""

    def replay(
        self, run: Callable[..., Tensor], depends_on: Hashable, *inputs: Tensor, idle: Sequence[Tensor] = ()
    ) -> Tensor:
        if depends_on != self._depends_on:
            self._depends_on = depends_on
            self._recordings.clear()
        shapes = tuple(each.shape for each in inputs)
        if self.replays and shapes in self._seen and shapes not in self._recordings:
            try:
                self._recordings[shapes] = self._capture(run, [each.clone() for each in idle or inputs])
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # whatever a model or a driver makes of being captured
                self.replays = False
                self._recordings.clear()
                reason = str(error).strip().partition("\n")[0]
                notice(f"This model's decode steps can't be replayed as a graph, so it samples more slowly: {reason}.")
        self._seen.add(shapes)
        return self._recordings[shapes](inputs) if shapes in self._recordings else run(*inputs)

    def rest(self) -> None:
        if sum(recording.output.nbytes for recording in self._recordings.values()) > _MOST_RESTING_BYTES:
            self._recordings.clear()

    def _capture(self, run: Callable[..., Tensor], inputs: Sequence[Tensor]) -> _Recording:
        """The first graph of a memory pool is checked against a plain run."""
        graph, expected = torch.cuda.CUDAGraph(), None
        pool = next((recording.graph.pool() for recording in self._recordings.values()), None)
        self._stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(self._stream):
                if pool is None:
                    # This run also gives the stream its workspaces, and finds a wait while that is still harmless.
                    with _waits_refused():
                        expected = run(*inputs)
                # Other threads, such as one that saves a checkpoint, may go on using the device.
                graph.capture_begin(pool=pool, capture_error_mode="thread_local")
                try:
                    output = run(*inputs)
                finally:
                    graph.capture_end()
        finally:
            torch.cuda.current_stream().wait_stream(self._stream)
        if expected is not None:
            graph.replay()
            error = relative_error([output[:1].nan_to_num(0, 0, 0)], [expected[:1].nan_to_num(0, 0, 0)])
            if error > _REPLAY_TOLERANCE:
                raise RuntimeError(f"a replay is {error:.0%} off")
        return _Recording(graph, inputs, output)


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
