"""AdamW's sweep over memory: clip the gradients, update the moments and master weights, and cast the working copies."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from instep.devices.ops import quantized_moments
from instep.devices.ops.quantized_moments import in_blocks, in_rows

VECTOR = 8
"""A device's own kernel may leave to the plain path what is not a multiple of this many elements long."""
# The elements whose moments are in fp32 at once. On the host they then stay in the cache; a device wants few launches.
_PIECE_ON_HOST, _PIECE_ON_DEVICE = 1 << 17, 1 << 21


@dataclass(frozen=True)
class AdamWStep:
    """The numbers of one update, which all weights in a sweep share."""

    number: int
    """How many updates these weights will have had after this one."""
    lr: float
    betas: tuple[float, float]
    eps: float
    weight_decay: float
    grad_factor: float
    """The clipping factor over the loss scale. The sweep leaves the gradients multiplied by it."""

    @property
    def decay(self) -> float:
        return 1 - self.lr * self.weight_decay

    @property
    def size(self) -> float:
        """The learning rate over the first moment's bias correction."""
        return self.lr / (1 - self.betas[0] ** self.number)

    @property
    def root_correction(self) -> float:
        """The factor that corrects the bias of the second moment's square root."""
        return (1 - self.betas[1] ** self.number) ** -0.5


class Swept(NamedTuple):
    """The tensors of one weight in a sweep."""

    master: Tensor
    gradient: Tensor
    moments: dict[str, Tensor]
    """By the names that they have in the optimizer's state."""
    working: Tensor | None
    """Where the new weight goes in the precision of the computation, if anywhere."""


def zero_moments(master: Tensor, *, quantized: bool) -> dict[str, Tensor]:
    if quantized:
        return quantized_moments.zeros_for(master)
    return {"exp_avg": torch.zeros_like(master), "exp_avg_sq": torch.zeros_like(master)}


class AdamWKernels:
    """AdamW's sweeps in plain torch. They change their tensors in place, and must be called without gradients."""

    def __init__(self, send: Callable[[Tensor], Tensor], *, fused: bool) -> None:
        """`send` copies a host tensor to where the weights are. `fused` is whether torch's fused AdamW runs there."""
        self._send, self._fused = send, fused

    def sweep(self, weights: Sequence[Swept], step: AdamWStep, *, quantized: bool) -> None:
        """Update these weights, none of them empty. Their moments are all in 8 bits if `quantized`, or none is."""
        if quantized:
            self._sweep_quantized(weights, step)
            return
        # Unfused, torch makes a temporary as large as all the weights that it is given.
        for batch in [weights] if self._fused else _batches(weights, _PIECE_ON_DEVICE):
            self._sweep_exact(batch, step)

    def _sweep_exact(self, weights: Sequence[Swept], step: AdamWStep) -> None:
        gradients, fused = [weight.gradient for weight in weights], self._fused
        device = gradients[0].device if fused else None
        divisor = None
        if step.grad_factor != 1 and fused:
            divisor = torch.full((), 1 / step.grad_factor, device=device)
        elif step.grad_factor != 1:
            torch._foreach_mul_(gradients, step.grad_factor)
        adamw(
            [weight.master for weight in weights],
            gradients,
            [weight.moments["exp_avg"] for weight in weights],
            [weight.moments["exp_avg_sq"] for weight in weights],
            [],
            list(torch.full((len(weights),), step.number - 1.0, device=device)),
            fused=fused or None,  # False would also turn `foreach` off
            grad_scale=divisor,
            amsgrad=False,
            beta1=step.betas[0],
            beta2=step.betas[1],
            lr=step.lr,
            weight_decay=step.weight_decay,
            eps=step.eps,
            maximize=False,
        )
        for weight in weights:
            if weight.working is not None:
                weight.working.copy_(weight.master)

    def _sweep_quantized(self, weights: Sequence[Swept], step: AdamWStep) -> None:
        """The update itself uses the new moments before their rounding."""
        noise = self._send(quantized_moments.rounding_noise(step.number))
        beta1, beta2 = step.betas
        for weight in weights:
            limit = _PIECE_ON_HOST if weight.master.is_cpu else _PIECE_ON_DEVICE
            for master, gradient, moments, working in _pieces(weight, limit):
                blocks = in_blocks(gradient.mul_(step.grad_factor)).float()
                first, second = quantized_moments.decode(moments)
                first.lerp_(blocks, 1 - beta1)
                second.mul_(beta2).addcmul_(blocks, blocks, value=1 - beta2)
                divisor = second.sqrt().mul_(step.root_correction).add_(step.eps)
                length = master.shape[-1]
                master.mul_(step.decay).addcdiv_(in_rows(first, length), in_rows(divisor, length), value=-step.size)
                quantized_moments.encode(first, second, noise, moments)
                if working is not None:
                    working.copy_(master)


def _batches(weights: Sequence[Swept], limit: int) -> Iterator[list[Swept]]:
    """Runs of weights, with at most `limit` elements unless one weight has more."""
    batch: list[Swept] = []
    size = 0
    for weight in weights:
        if batch and size + weight.master.numel() > limit:
            yield batch
            batch, size = [], 0
        batch.append(weight)
        size += weight.master.numel()
    yield batch


def _pieces(weight: Swept, limit: int) -> Iterator[Swept]:
    """Views of whole rows, with at most `limit` elements unless one row has more."""
    master, gradient, moments, working = weight
    if master.numel() <= limit or master.dim() == 1:
        yield weight
        return
    count = limit // master[0].numel()
    for start in range(0, len(master), count or 1):
        part = slice(start, start + count) if count else start
        own = {key: moment[part] for key, moment in moments.items()}
        yield from _pieces(Swept(master[part], gradient[part], own, None if working is None else working[part]), limit)
