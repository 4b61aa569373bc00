"""The portable scan of a packed row, in chunks: matmuls within a chunk, and a state from each to the next.

The delta rule's chunked form is that of Yang et al. 2024, "Gated Delta Networks".
"""

import numpy as np
import torch
from torch import Tensor

from instep.devices.ops.attention import Packing, Send
from instep.lm.recurrent.scan import Scan
from instep.lm.recurrent.waves import FinalStates, waves

CHUNK = 32


class ChunkedScan:
    """A `ScanKernel` in torch's operators, in fp32. A piece shorter than a chunk is padded."""

    def __init__(self, packing: Packing, send: Send) -> None:
        self.waves = waves(packing, send, CHUNK)
        starts, ends = np.concatenate([(wave.starts, wave.ends) for wave in self.waves], 1)[..., None]
        places = starts + np.arange(CHUNK)
        real = places < ends
        self._places = send(torch.from_numpy(np.minimum(places, ends - 1).ravel()))
        self._real = send(torch.from_numpy(real[:, None, None, :, None].astype(np.float32)))
        self._back = send(torch.from_numpy(np.flatnonzero(real)[np.argsort(places[real])]))

    def __call__(self, scan: Scan, final: FinalStates | None = None) -> Tensor:
        query, key, value, log_decay, strength = map(self._chunked, scan.grouped())
        # Padding repeats a token, which neither decays the state nor writes to it.
        decayed, strength = (log_decay * self._real).cumsum(-2), strength * self._real
        between = _decay_between(decayed)
        scores = _scores(query, key, between)
        if scan.delta:  # what a token writes depends on what those before it in the chunk wrote
            system = _scores(key, key, between) * strength
            identity = torch.eye(CHUNK, device=key.device)
            strength = torch.linalg.solve_triangular(system, identity * strength, upper=False, unitriangular=True)

        sizes = [len(wave.starts) for wave in self.waves]
        by_wave = zip(*(each.split(sizes) for each in (query, key, value, decayed, strength, scores)), strict=True)
        outputs, states = [], None
        for number, (query, key, value, decayed, strength, scores) in enumerate(by_wave):
            wave = self.waves[number]
            states = wave.initial(states)
            if states is not None and scan.delta:
                value = value - (key * decayed.exp()) @ states
            written = strength @ value if scan.delta else strength * value
            output = scores @ written
            outputs.append(output if states is None else output + (query * decayed.exp()) @ states)
            if count := len(key) if final else wave.continued:
                states = _after(_first(key, count), _first(written, count), _first(decayed, count), states)
                if final:
                    final.note(number, states.flatten(1, 2))
        output = torch.cat([each.movedim(-2, 1) for each in outputs]).flatten(2, 3).flatten(0, 1)
        return output.index_select(0, self._back).to(scan.value.dtype)

    def _chunked(self, tensor: Tensor) -> Tensor:
        """From (tokens, groups, heads, size) to (chunks, groups, heads, CHUNK, size)."""
        return tensor.index_select(0, self._places).unflatten(0, (-1, CHUNK)).movedim(1, -2).contiguous()


def _decay_between(decayed: Tensor) -> Tensor:
    """(…, i, j, 1 or key size): how much of what token j wrote is left at token i. It is 0 where j comes later."""
    causal = torch.ones(CHUNK, CHUNK, dtype=torch.bool, device=decayed.device).tril()[..., None]
    return (decayed[..., :, None, :] - decayed[..., None, :, :]).where(causal, 0).exp() * causal


def _scores(readers: Tensor, key: Tensor, between: Tensor) -> Tensor:
    if between.shape[-1] == 1:
        return readers @ key.mT * between[..., 0]
    return ((between * key[..., None, :, :]) @ readers[..., None])[..., 0]


def _after(key: Tensor, written: Tensor, decayed: Tensor, before: Tensor | None) -> Tensor:
    """The states at the ends of these chunks."""
    whole = decayed[..., -1:, :]
    added = (key * (whole - decayed).exp()).mT @ written
    return added if before is None else added.addcmul(_first(before, len(key)), whole.exp().mT)


def _first(tensor: Tensor, count: int) -> Tensor:
    """A slice of everything would cost a copy in backward."""
    return tensor if len(tensor) == count else tensor[:count]
