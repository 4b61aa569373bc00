"""The trials of a GPU's layer kernels: each runs on the device, forward and backward, beside torch's operators."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from instep.devices.ops.layers import ACTIVATIONS, LayerKernels, plain_rope
from instep.devices.trial import passes_trial, relative_error
from instep.devices.triton.layers import TritonLayers

_LIMITS = {torch.float32: 1e-4, torch.float16: 2e-3, torch.bfloat16: 2e-2}
_ROWS = 37


def tried_layers(device: torch.device, half: torch.dtype) -> TritonLayers:
    """The kernels that pass in fp32 and in this half precision. Each of the others is named in a notice."""
    passed = {}
    for switch, name, errors in _TRIALS:
        kernels = TritonLayers(device, **{switch: True})
        passed[switch] = all(
            passes_trial(
                name,
                device,
                partial(_worst, errors, _Trial(kernels, dtype)),
                limit=_LIMITS[dtype],
                instead="torch's own operators do its work, which is slower",
            )
            for dtype in (half, torch.float32)
        )
    return TritonLayers(device, **passed)


class _Trial:
    """Random inputs on the host, with values that the dtype holds, and their comparison on the device."""

    def __init__(self, kernels: TritonLayers, dtype: torch.dtype) -> None:
        self.kernels, self.dtype = kernels, dtype
        self._generator = torch.Generator().manual_seed(0)

    def random(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator).to(self.dtype).float()

    def send(self, tensor: Tensor) -> Tensor:
        return tensor.detach().to(self.kernels.device, self.dtype, copy=True)

    def error(self, fused: Callable[..., Any], plain: Callable[..., Any], *inputs: Tensor) -> float:
        """The error of a kernel's outputs and gradients."""
        on_device = [self.send(tensor).requires_grad_() for tensor in inputs]
        on_host = [tensor.clone().requires_grad_() for tensor in inputs]
        actual, expected = fused(*on_device), plain(*on_host)
        upstream = [self.random(*output.shape) for output in expected]
        actual = *actual, *torch.autograd.grad(actual, on_device, [self.send(each) for each in upstream])
        return relative_error(actual, (*expected, *torch.autograd.grad(expected, on_host, upstream)))


def _worst(errors: Callable[[_Trial], Iterator[float]], trial: _Trial) -> float:
    return max(errors(trial))


def _matmul_errors(trial: _Trial) -> Iterator[float]:
    """In the layouts of an LM head's logits and of a weight's gradient."""
    x, weight, upstream, total = (trial.random(*shape) for shape in [(_ROWS, 64), (96, 64), (_ROWS, 96), (96, 64)])
    logits = trial.kernels.matmul(trial.send(x), trial.send(weight).T, in_fp32=True)
    summed = trial.send(total).float()
    trial.kernels.add_matmul(summed, trial.send(upstream).T, trial.send(x))
    yield relative_error([logits, summed], [x @ weight.T, total + upstream.T @ x])


def _loss_errors(trial: _Trial) -> Iterator[float]:
    logits, targets = 4 * trial.random(3, 9008), torch.tensor([0, 4321, 9007])
    for soft_cap, dtype in ((None, trial.dtype), (5.0, torch.float32)):  # over the logits, and beside them
        read: Any = partial(LayerKernels().read_logits, entropy=True, grad_dtype=torch.float32)
        arguments = trial.send(logits).to(dtype), targets.to(trial.kernels.device), 0.7, soft_cap
        actual: Any = trial.kernels.read_logits(*arguments, entropy=True, grad_dtype=trial.dtype)
        expected = read(logits.clone(), targets, 0.7, soft_cap)
        # The targets' gradients are far the largest, and would hide the others.
        others = actual[2].clamp(min=0), expected[2].clamp(min=0)
        yield relative_error([*actual, others[0]], [*expected, others[1]])


def _gate_errors(trial: _Trial) -> Iterator[float]:
    for name, activation in ACTIVATIONS.items():
        gate, up, upstream = (2 * trial.random(3, 1200) for _ in range(3))
        inputs = trial.send(gate), trial.send(up)
        gradients = torch.empty_like(inputs[0]), torch.empty_like(inputs[1])
        again = trial.kernels.gate_backward(*inputs, name, trial.send(upstream), *gradients)
        output = activation(gate.requires_grad_()) * up.requires_grad_()
        expected = output, output, *torch.autograd.grad(output, (gate, up), upstream)
        yield relative_error([trial.kernels.gate(*inputs, name), again, *gradients], expected)


def _norm_errors(trial: _Trial) -> Iterator[float]:
    yield trial.error(
        lambda x, weight: [trial.kernels.rms_norm(x, weight, 0.1, 1)],
        lambda x, weight: [F.rms_norm(x, weight.shape, weight + 1, 0.1)],
        trial.random(_ROWS, 96),
        trial.random(96),
    )
    yield trial.error(
        lambda x, branch, weight: trial.kernels.add_rms_norm(x, branch, weight, 0.1, 0),
        lambda x, branch, weight: [F.rms_norm(x + branch, weight.shape, weight, 0.1), x + branch],
        *trial.random(2, 3, 1200),
        trial.random(1200),
    )


def _rope_errors(trial: _Trial) -> Iterator[float]:
    angles = trial.random(2, 1, 3, 96)
    yield trial.error(
        lambda query, key: trial.kernels.rotate_both(query, key, *map(trial.send, angles)),
        lambda *both: [plain_rope(x, *angles) for x in both],
        trial.random(1, 3, 6, 96).transpose(1, 2),
        trial.random(1, 2, 3, 96),
    )


_TRIALS: Sequence[tuple[str, str, Callable[[_Trial], Iterator[float]]]] = (
    ("has_matmul", "mixed-precision matmul", _matmul_errors),
    ("has_loss", "cross-entropy", _loss_errors),
    ("has_gate", "gated activation", _gate_errors),
    ("has_norm", "RMS norm", _norm_errors),
    ("has_rope", "RoPE", _rope_errors),
)
