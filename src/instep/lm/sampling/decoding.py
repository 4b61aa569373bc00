"""The fast decoder: continuous batching over instep's own paged KV cache."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial

import torch
from transformers import PreTrainedModel

from instep.distributed.world import World
from instep.lm.forward.logprobs import Forward
from instep.lm.sampling.kv_cache import KVCache
from instep.lm.sampling.next_token import TokenSampler
from instep.lm.sampling.passes import Passes, held_tensors
from instep.lm.sampling.scheduler import ContinuousBatch
from instep.lm.sampling.state import Batch, BatchLimits
from instep.lm.sampling.state_cache import StateCache


class CachedDecoder:
    """A `Decoder` over instep's own KV cache. The model must be set to packed attention."""

    def __init__(self, model: PreTrainedModel, world: World, forward: Forward) -> None:
        self._model, self._world, self._forward = model, world, forward
        self._kernels = world.accelerator.decoding()
        self._cache = KVCache(self._kernels)
        self._states = StateCache(partial(world.accelerator.send, device=world.device)) if forward.recurrence else None
        self.bytes_per_token = self.bytes_per_reply = 0
        """Known once something was decoded."""

    @contextmanager
    def batch(self, limits: BatchLimits, *, gathered: bool, after_pass: Callable[[], None]) -> Iterator[Batch]:
        model, world, kernels, cache = self._model, self._world, self._kernels, self._cache
        if world.accelerator.limits.fixed_shapes:
            size, tokens = (1 << (limit.bit_length() - 1) for limit in (limits.batch_size, limits.cache_tokens))
            limits = BatchLimits(size, limits.prefill_tokens, tokens)
        passes = Passes(model, world, self._forward, kernels, cache, self._states, limits.batch_size, gathered=gathered)
        try:
            with _inference_mode(model) if gathered and not kernels.replays else nullcontext():
                yield ContinuousBatch(passes, cache, TokenSampler(world, kernels), limits, after_pass)
        finally:
            self.bytes_per_token = sum(layer.bytes_per_token for layer in cache.layers)
            cache.release()
            if self._states:
                self.bytes_per_reply = self._states.bytes_per_reply
                self._states.release()
            kernels.rest()


@contextmanager
def _inference_mode(model: PreTrainedModel) -> Iterator[None]:
    """`torch.inference_mode`, which spares each small operation some time.

    Training can't use the tensors that it makes, so those that the model has kept are cloned afterwards.
    """
    try:
        with torch.inference_mode():
            yield
    finally:
        for module, name, tensor in held_tensors(model):  # such as RoPE frequencies that a long reply has changed
            if tensor.is_inference():
                setattr(module, name, tensor.clone())
