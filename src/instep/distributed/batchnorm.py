"""SyncBatchNorm: batch normalisation over the local batches of all ranks, on any device."""

from copy import deepcopy
from functools import lru_cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from instep.devices.contract import Limits
from instep.distributed import internals
from instep.distributed.collectives.adoption import adopt
from instep.distributed.collectives.api import Collectives
from instep.distributed.startup import DEFAULT_TIMEOUT
from instep.distributed.world import World, live_world
from instep.notices import notice

_TORCH_LAYERS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


class SyncBatchNorm(internals.BatchNorm):
    """BatchNorm whose statistics are over the rows of all ranks.

    It takes the arguments and the state dict of torch's BatchNorm, and input of shape (rows, channels, ...). In
    training, every rank must run each forward and backward pass, with any number of rows or none.
    """

    world: World | None = None
    """The ranks to synchronise with. None means the live world, or else torch's default group."""

    def forward(self, input: Tensor) -> Tensor:
        if not self.training or (collectives := self._collectives(input.device.type)) is None:
            return super().forward(input)
        self._check_input_dim(input)
        dummy = isinstance(collectives, World) and collectives.filling
        if collectives.size == 1 and input.numel() and not dummy:
            return super().forward(input)
        count, mean, variance = _statistics(input.detach()[:0] if dummy else input.detach(), collectives)
        if count.is_cpu and count == 1:  # Elsewhere, reading the count would stall the device.
            raise ValueError("SyncBatchNorm got one value per channel on all ranks together. Training needs more.")
        self._update_running_stats(count, mean, variance)
        scale = torch.rsqrt(variance + self.eps)
        return _Normalize.apply(input, self.weight, self.bias, count, mean, scale, collectives, dummy)

    @classmethod
    def convert(cls, module: nn.Module, world: World | None = None) -> nn.Module:
        """Replace torch's BatchNorm layers, keeping their parameters and buffers, so an optimizer stays valid."""
        converted: dict[nn.Module, nn.Module] = {}

        def visit(path: str, old: nn.Module) -> nn.Module:
            if isinstance(old, _TORCH_LAYERS) and type(old).forward in {kind.forward for kind in _TORCH_LAYERS}:
                new = cls(old.num_features, old.eps, old.momentum, old.affine, old.track_running_stats)
                for name in ("weight", "bias", "running_mean", "running_var", "num_batches_tracked"):
                    setattr(new, name, getattr(old, name))
                new.world = world
                return new.train(old.training)
            if isinstance(old, internals.BatchNorm) and not isinstance(old, cls):
                name = path or "The model"
                notice(f"{name} is a {type(old).__name__}, not a plain BatchNorm, and stays unsynchronised.")
            return old

        for path, old in list(module.named_modules(remove_duplicate=False)):
            if old not in converted:
                converted[old] = visit(path, old)
            if path and converted[old] is not old:
                module.set_submodule(path, converted[old])
        return converted[module]

    def _collectives(self, device_type: str) -> Collectives | None:
        if world := self.world or live_world():
            return world
        return _collectives_on(dist.group.WORLD, device_type) if dist.is_available() and dist.is_initialized() else None

    def _check_input_dim(self, input: Tensor) -> None:
        if input.dim() < 2 or input.shape[1] != self.num_features:
            raise ValueError(f"SyncBatchNorm needs (rows, {self.num_features}, ...) and got {tuple(input.shape)}.")

    def _update_running_stats(self, count: Tensor, mean: Tensor, variance: Tensor) -> None:
        if not self.track_running_stats or self.running_mean is None or self.running_var is None:
            return
        assert self.num_batches_tracked is not None
        counted = count > 1
        self.num_batches_tracked.add_(counted)
        momentum = 1 / self.num_batches_tracked.clamp(min=1).to(mean.dtype) if self.momentum is None else self.momentum
        unbiased = variance * count / (count - 1).clamp(min=1)
        for running, value in ((self.running_mean, mean), (self.running_var, unbiased)):
            running.copy_(running.to(value.dtype).lerp(value, counted.to(value.dtype) * momentum))

    def __getstate__(self) -> dict[str, Any]:
        """The state without the world: a saved module joins whichever world is live when it runs again."""
        return {**super().__getstate__(), "world": None}

    def __deepcopy__(self, memo: dict[int, Any]) -> "SyncBatchNorm":
        """A copy that stays in the same world."""
        copy = memo[id(self)] = type(self).__new__(type(self))
        copy.__setstate__({**deepcopy(self.__getstate__(), memo), "world": self.world})
        return copy


@lru_cache(maxsize=1)
def _collectives_on(process_group: dist.ProcessGroup, device_type: str) -> Collectives:
    return Collectives(adopt(process_group, device_type, Limits(), DEFAULT_TIMEOUT))


def _other_dims(tensor: Tensor) -> list[int]:
    return [0, *range(2, tensor.dim())]


def _statistics(input: Tensor, collectives: Collectives) -> tuple[Tensor, Tensor, Tensor]:
    """The count, mean and biased variance of each channel, from each rank's own. No large sums are subtracted."""
    channels = input.shape[1]
    values = input.to(torch.promote_types(input.dtype, torch.float32))
    if input.numel():
        moments = torch.var_mean(values, _other_dims(input), correction=0)
        own = torch.cat([*moments, values.new_full((1,), input.numel() // channels)])
    else:
        own = values.new_zeros(2 * channels + 1)
    variances, means, counts = collectives.all_gather(own).split([channels, channels, 1], dim=1)
    count = counts.sum()
    weights = counts / count.clamp(min=1)
    mean = (weights * means).sum(0)
    variance = (weights * (variances + (means - mean).square())).sum(0)
    return count, mean, variance + (count == 0)  # If all ranks have dummies, a variance of 1 keeps values in range.


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        count: Tensor,
        mean: Tensor,
        scale: Tensor,
        collectives: Collectives,
        dummy: bool,
    ) -> Tensor:
        gain = scale if weight is None else scale * weight
        ctx.save_for_backward(input, count, mean, scale, gain)
        ctx.collectives, ctx.dummy = collectives, dummy
        output = (input - _expand(mean, input)).mul_(_expand(gain, input))
        return (output if bias is None else output.add_(_expand(bias, input))).to(input.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        input, count, mean, scale, gain = ctx.saved_tensors
        if ctx.dummy:
            ctx.collectives.all_reduce(mean.new_zeros(2, len(mean)))
            gradients = torch.zeros_like(input), torch.zeros_like(mean), torch.zeros_like(mean)
        else:
            gradient = gradient.to(mean.dtype)
            normalized = (input - _expand(mean, input)).mul_(_expand(scale, input))
            # The parameters' gradients are this rank's own. Whoever sums gradients over the ranks completes them.
            grad_weight, grad_bias = (gradient * normalized).sum(_other_dims(input)), gradient.sum(_other_dims(input))
            slope, shift = ctx.collectives.all_reduce(torch.stack([grad_weight, grad_bias])) / count.clamp(min=1)
            grad_input = normalized.mul_(_expand(-slope, input)).add_(gradient).sub_(_expand(shift, input))
            gradients = grad_input.mul_(_expand(gain, input)), grad_weight, grad_bias
        wanted = [each if needed else None for each, needed in zip(gradients, ctx.needs_input_grad, strict=False)]
        return *wanted, None, None, None, None, None


def _expand(per_channel: Tensor, input: Tensor) -> Tensor:
    return per_channel.view(-1, *[1] * (input.dim() - 2))
