"""The recipes' optimizers: AdamW with moments in fp32 or in 8 bits, each updating in one sweep over memory."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from instep.devices.contract import Accelerator
from instep.devices.ops import quantized_moments
from instep.devices.ops.adamw import AdamWStep, Swept, zero_moments


class AdamW(Optimizer):
    """torch's AdamW, with the same name and state, whose step also clips the gradients and casts the working copies.

    The state's `step` stays on the host, so that an update never waits for the device.
    """

    def __init__(
        self, groups: list[dict[str, Any]], accelerator: Accelerator, *, lr: float, betas: tuple[float, float]
    ) -> None:
        super().__init__(groups, {"lr": lr, "betas": betas, "eps": 1e-8, "weight_decay": 0.0})
        self._kernels = accelerator.adamw_kernels(self._masters()[0].device)

    @staticmethod
    def quantizes(shape: tuple[int, ...]) -> bool:
        """Whether the moments of a weight with this shape are in 8 bits."""
        return False

    def state_bytes(self) -> int:
        """The size that the moments will have."""
        moments = (self._zero_moments(master.to("meta")) for master in self._masters())
        return sum(tensor.nbytes for own in moments for tensor in own.values())

    @torch.no_grad()
    def step(self, *, grad_factor: float = 1.0, working: Mapping[Tensor, Tensor] = {}) -> None:  # type: ignore[override]
        """Multiply the gradients by `grad_factor`, update their weights, and cast those to their `working` copies."""
        for group in self.param_groups:
            sweeps: dict[tuple[int, bool], list[Swept]] = defaultdict(list)
            for master in group["params"]:
                if master.grad is None:
                    continue
                if not (state := self.state[master]):
                    state.update(step=torch.tensor(0.0), **self._zero_moments(master))
                number = int(state["step"].add_(1))
                if master.numel():
                    moments = {key: value for key, value in state.items() if key != "step"}
                    swept = Swept(master, master.grad, moments, working.get(master))
                    sweeps[number, self.quantizes(master.shape)].append(swept)
            for (number, quantized), weights in sweeps.items():
                step = AdamWStep(number, group["lr"], group["betas"], group["eps"], group["weight_decay"], grad_factor)
                self._kernels.sweep(weights, step, quantized=quantized)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """As torch's, but each tensor keeps its dtype. torch would cast 8-bit codes to that of their weight."""
        super().load_state_dict({**state_dict, "state": {}})
        masters = self._masters()
        for index, saved in state_dict["state"].items():
            master = masters[index]
            self.state[master] = {key: t.to("cpu" if key == "step" else master.device) for key, t in saved.items()}

    def _masters(self) -> list[Tensor]:
        return [master for group in self.param_groups for master in group["params"]]

    def _zero_moments(self, master: Tensor) -> dict[str, Tensor]:
        return zero_moments(master, quantized=self.quantizes(master.shape))


class AdamW8bit(AdamW):
    """AdamW with the moments of matrices in 8 bits, as `devices/ops/quantized_moments.py` describes."""

    quantizes = staticmethod(quantized_moments.is_quantizable)


OPTIMIZERS: dict[str, type[AdamW]] = {"adamw": AdamW, "adamw-8bit": AdamW8bit}
"""By the value of `--optimizer`."""
