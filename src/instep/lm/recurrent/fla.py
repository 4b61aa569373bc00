"""The scan of a packed row through flash-linear-attention, which takes each wave as one call without padding."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from importlib import import_module

import numpy as np
import torch
from torch import Tensor

from instep.devices.contract import is_installed
from instep.devices.ops.attention import Packing, Send
from instep.devices.trial import passes_trial, relative_error
from instep.lm.recurrent.chunked import ChunkedScan
from instep.lm.recurrent.scan import Scan
from instep.lm.recurrent.waves import FinalStates, waves
from instep.notices import notice

_SLOWER = "this model's recurrent layers run on torch's own operators, which is much slower"
_TENSORS = ("query", "key", "value", "log_decay", "strength")
# A sequence of more than one of the library's chunks, one that branches off it, and a short one.
_TRIAL = Packing((70, 9, 5), (np.arange(70), np.r_[:20, 70:79], np.arange(79, 84)))
_TOLERANCE = 0.05


class LibraryScan:
    """A `ScanKernel` for half precision, over the library's kernels for sequences of varying length."""

    def __init__(self, packing: Packing, send: Send) -> None:
        self.waves = waves(packing, send)
        lengths = [wave.ends - wave.starts for wave in self.waves]
        self._sizes = [int(each.sum()) for each in lengths]
        self._bounds = [torch.from_numpy(np.cumsum([0, *each])) for each in lengths]
        self._device_bounds = list(map(send, self._bounds))
        pieces = (piece for wave in self.waves for piece in map(np.arange, wave.starts, wave.ends))
        places = np.concatenate(list(pieces))
        self._places, self._back = send(torch.from_numpy(np.stack([places, np.argsort(places)])))

    def __call__(self, scan: Scan, final: FinalStates | None = None) -> Tensor:
        kernel, tensors = _kernel_for(scan)
        reorders = len(self.waves) > 1
        parts = {
            name: (tensor.index_select(0, self._places) if reorders else tensor)[None].split(self._sizes, 1)
            for name, tensor in tensors.items()
        }
        outputs, states = [], None
        for number, wave in enumerate(self.waves):
            output, states = kernel(
                **{name: pieces[number].contiguous() for name, pieces in parts.items()},
                scale=scan.scale,
                initial_state=wave.initial(states),
                output_final_state=bool(final or wave.continued),
                cu_seqlens=self._device_bounds[number],
                cu_seqlens_cpu=self._bounds[number],
            )
            outputs.append(output[0])
            if final:
                final.note(number, states)
        return torch.cat(outputs).index_select(0, self._back) if reorders else outputs[0]


def _kernel_for(scan: Scan) -> tuple[Callable[..., tuple[Tensor, Tensor]], dict[str, Tensor]]:
    """The library's function, and its arguments that run along the row."""
    repeats = scan.value.shape[1] // scan.key.shape[1]
    query, key = (each.repeat_interleave(repeats, 1) if repeats > 1 else each for each in (scan.query, scan.key))
    tensors = {"q": query, "k": key, "v": scan.value, "g": scan.log_decay.squeeze(2)}
    if not scan.delta:
        written = (scan.value * scan.strength[..., None]).to(scan.value.dtype)
        return import_module("fla.ops.simple_gla").chunk_simple_gla, tensors | {"v": written}
    name = "gated_delta_rule" if scan.log_decay.shape[2] == 1 else "kda"
    kernel = getattr(import_module(f"fla.ops.{name}"), f"chunk_{name}")
    return partial(kernel, use_qk_l2norm_in_kernel=scan.normalize), tensors | {"beta": scan.strength}


class Library:
    """Says whether flash-linear-attention serves a scan. It tries each kind once, forward and backward."""

    def __init__(self, send: Send) -> None:
        self._send = send
        self._verdicts: dict[tuple[object, ...], bool] = {}

    @cached_property
    def _is_there(self) -> bool:
        if not (installed := is_installed("fla")):
            notice(f"flash-linear-attention is not installed, so {_SLOWER}. Run `pip install flash-linear-attention`.")
        return installed

    def serves(self, scan: Scan) -> bool:
        if scan.value.dtype == torch.float32:  # its matmuls would round more than a run in fp32 may
            return False
        kind = scan.delta, *((getattr(scan, name).shape[1:], getattr(scan, name).dtype) for name in _TENSORS)
        if kind not in self._verdicts:
            self._verdicts[kind] = self._is_there and passes_trial(
                "flash-linear-attention", scan.key.device, partial(self._error, scan), limit=_TOLERANCE, instead=_SLOWER
            )
        return self._verdicts[kind]

    def _error(self, like: Scan) -> float:
        generator = torch.Generator().manual_seed(0)

        def random(name: str) -> Tensor:
            model = getattr(like, name)
            values = torch.randn(_TRIAL.bounds[-1], *model.shape[1:], generator=generator)
            values = {"log_decay": -0.05 * values.abs(), "strength": values.sigmoid()}.get(name, values)
            return self._send(values.to(model.dtype))

        inputs, upstream = {name: random(name).requires_grad_() for name in _TENSORS}, random("value")
        results = []
        # The first call may come inside a checkpointed block, whose hooks must not see these tensors.
        with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor):
            for kernel in (LibraryScan, ChunkedScan):
                output = kernel(_TRIAL, self._send)(replace(like, **inputs))  # type: ignore[arg-type]
                results.append([output, *torch.autograd.grad(output, list(inputs.values()), upstream)])
        return relative_error(*results)
