"""What a model's recurrent layers call in place of their own convolution and scan, and its form for a packed row."""

from collections.abc import Callable
from functools import cache, partial
from typing import Protocol

from torch import Tensor

from instep.devices.ops.attention import Packing, Send
from instep.distributed.world import World
from instep.lm.recurrent.chunked import ChunkedScan
from instep.lm.recurrent.convolution import RowConvolution
from instep.lm.recurrent.fla import Library, LibraryScan
from instep.lm.recurrent.scan import Scan
from instep.lm.recurrent.waves import FinalStates, Wave

RECURRENCE = "packed_recurrence"


class Recurrence(Protocol):
    """What a hybrid model is called with as `packed_recurrence`."""

    def convolve(self, x: Tensor, taps: Tensor) -> Tensor:
        """See `RowConvolution`."""

    def scan(self, scan: Scan) -> Tensor:
        """The outputs, in the shape and dtype of the values."""


class ScanKernel(Protocol):
    """A scan of one packed row. It is made once a micro-batch, and called by every layer."""

    waves: list[Wave]

    def __call__(self, scan: Scan, final: FinalStates | None = None) -> Tensor:
        """The outputs. `final` is told the states at the end of each wave."""


class RowRecurrence:
    """The `Recurrence` for a packed row. A segment starts from nothing, or from where its shared prefix ends."""

    def __init__(self, packing: Packing, send: Send, library: Library | None) -> None:
        self.packing, self.send, self._library = packing, send, library
        self._convolution = cache(partial(RowConvolution, packing, send=send))
        self._kernel = cache(lambda kind: kind(packing, send))

    def convolve(self, x: Tensor, taps: Tensor) -> Tensor:
        return self._convolution(len(taps))(x, taps)

    def scan(self, scan: Scan) -> Tensor:
        return self.kernel_for(scan)(scan)

    def kernel_for(self, scan: Scan) -> ScanKernel:
        return self._kernel(LibraryScan if self._library and self._library.serves(scan) else ChunkedScan)


def row_recurrence(world: World) -> Callable[[Packing], RowRecurrence]:
    """What makes each packed row's `RowRecurrence` on this device."""
    send = partial(world.accelerator.send, device=world.device)
    return partial(RowRecurrence, send=send, library=Library(send) if world.accelerator.runs_fla else None)
