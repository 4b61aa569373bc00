"""The fast decoder: continuous batching over instep's own KV cache.

Prompts are prefilled as one packed row. Each decode step then adds a token to every running reply, and finished replies
give their slots to waiting ones.
"""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import groupby

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from instep.devices.ops.attention import Attention
from instep.devices.ops.decoding import CachePositions, DecodeStep
from instep.distributed.world import World
from instep.lm.forward.packing import pack
from instep.lm.forward.rope import RopeSwitch
from instep.lm.sampling.kv_cache import DecodeAttention, KVCache, PrefillAttention
from instep.lm.sampling.next_token import TokenSampler
from instep.lm.sampling.state import BatchLimits, ReplyState

_REFILL_FRACTION = 1 / 8
"""A prefill holds up all running replies, so it waits until this fraction of the slots is free."""
_FIRST_HEADROOM = 128
"""New tokens that the KV cache has room for at first. It then doubles: most replies end far below their limit."""
_ALIGNMENT = 16
"""Attention kernels take masks whose length is a multiple of this without copying them."""
_SMALLEST_PADDED_BATCH = 64
"""Where each new shape costs time, a decode step is padded to at least this. Fewer would be hardly faster."""


class CachedDecoder:
    """A `Decoder` over instep's own KV cache. The model must be set to packed attention."""

    def __init__(self, model: PreTrainedModel, world: World, *, sharing: bool) -> None:
        self.model, self.world, self.sharing = model, world, sharing
        self.kernels = world.accelerator.decoding()
        self.rotary = RopeSwitch.of(model.config.get_text_config())
        self.bytes_per_token = 0
        """The KV cache's size. Known once something was decoded."""

    def decode(
        self, states: Sequence[ReplyState], token_sampler: TokenSampler, limits: BatchLimits, *, gathered: bool
    ) -> None:
        """Run one batch for each set of RoPE frequencies.

        A reply that outgrows its batch's frequencies waits for a later batch, which prefills all its tokens anew.
        """
        with _inference_mode(self.model) if gathered and not self.kernels.replays else nullcontext():
            while unfinished := [state for state in states if not state.done]:
                frequencies = min(self.rotary.frequencies(state.length) for state in unfinished)
                alike = [state for state in unfinished if self.rotary.frequencies(state.length) == frequencies]
                if self.rotary.dynamic:
                    self.rotary.reset(self.model)
                _ContinuousBatch(self, alike, token_sampler, limits, replays=gathered and self.kernels.replays).run()


class _ContinuousBatch:
    """Replies that use the same RoPE frequencies, taking turns in the slots of one KV cache."""

    def __init__(
        self,
        decoder: CachedDecoder,
        states: Sequence[ReplyState],
        token_sampler: TokenSampler,
        limits: BatchLimits,
        *,
        replays: bool,
    ) -> None:
        self._decoder, self._model = decoder, decoder.model
        self._accelerator, self._device = decoder.world.accelerator, decoder.world.device
        self._token_sampler, self._limits = token_sampler, limits
        self._fixed_shapes = self._accelerator.limits.fixed_shapes
        self._frequencies = decoder.rotary.frequencies(states[0].length)
        self._replays = replays
        """Whether decode steps are captured as graphs and replayed."""
        self._graph: tuple[tuple[int, int], DecodeStep] | None = None
        """The shape of the latest decode step, and its recording."""
        self._longest = max(state.max_length for state in states)

        slots = min(limits.batch_size, len(states))
        if self._fixed_shapes:  # a power of two, within the limit
            slots = min(1 << (slots - 1).bit_length(), 1 << (limits.batch_size.bit_length() - 1))
        self._cache = KVCache(slots, decoder.kernels)
        groups = (list(group) for _, group in groupby(states, ReplyState.tokens))
        self._waiting = deque(group[at : at + slots] for group in groups for at in range(0, len(group), slots))
        """Replies to one prompt are admitted together, so that it is prefilled once."""
        self._running: list[ReplyState] = []
        """By slot. They stay in the first slots, so that a decode step covers no finished reply."""

    def run(self) -> None:
        while self._waiting or self._running:
            for newcomers in self._admissions():
                self._token_sampler.extend(newcomers, self._prefill(newcomers))
                self._running += newcomers
            self._retire()
            if self._running:
                self._token_sampler.extend(self._running, self._decode_step())
                self._retire()
        self._decoder.bytes_per_token = self._cache.bytes_per_token()

    def _admissions(self) -> Iterator[list[ReplyState]]:
        """The waiting replies to admit, one prefill's worth at a time, until the slots are full."""
        free = self._cache.slots - len(self._running)
        if free < _REFILL_FRACTION * self._cache.slots:
            return
        while self._waiting and len(self._waiting[0]) <= free:
            states: list[ReplyState] = []
            tokens = 0
            while self._waiting and len(self._waiting[0]) <= free:
                tokens += self._waiting[0][0].length
                if states and tokens > self._limits.prefill_tokens:
                    break
                free -= len(self._waiting[0])
                states += self._waiting.popleft()
            yield states

    def _prefill(self, states: list[ReplyState]) -> Tensor:
        """Put the replies' tokens so far into the next free slots. Gives the logits of each one's next token."""
        round_size = self._accelerator.round_size
        sequences = [state.tokens() for state in states]
        distinct = list(dict.fromkeys(sequences))
        packed = pack(list(map(np.array, distinct)), share=self._decoder.sharing, round_size=round_size)
        places_of = dict(zip(distinct, packed.places, strict=True))
        places = [places_of[sequence] for sequence in sequences]
        lengths = [state.length for state in states]
        self._reserve(max(lengths))

        slots = np.repeat(len(self._running) + np.arange(len(states)), lengths)
        stores = np.stack([np.concatenate(places), slots, np.concatenate([np.arange(length) for length in lengths])])
        stored = self._send(np.pad(stores, ((0, 0), (0, round_size(len(slots)) - len(slots))), mode="edge"))
        size = self._padded_size(len(states)) if self._fixed_shapes else len(states)
        last = self._send(np.pad([own[-1] for own in places], (0, size - len(states)), mode="edge"))
        kernel = self._accelerator.attention(packed.packing, self._device)
        ids, positions = self._send(np.stack([packed.ids, packed.positions]))
        head = self._model.get_output_embeddings()
        with head.register_forward_pre_hook(lambda _, inputs: (inputs[0].index_select(1, last),)):
            return _logits(self._model, ids, positions, PrefillAttention(kernel, self._cache, *stored))

    def _decode_step(self) -> Tensor:
        """Run each running reply's last token. Gives the logits of the next. Padding is token 0 at position 0."""
        running, cache = self._running, self._cache
        size = self._padded_size(len(running)) if self._replays or self._fixed_shapes else len(running)
        inputs = np.zeros((2, size), np.int64)
        origins = np.zeros((size, 2), np.int64)
        inputs[:, : len(running)] = [state.ids[-1] for state in running], [state.length - 1 for state in running]
        longest = int(inputs[1].max()) + 1
        self._reserve(longest)
        if self._replays:  # only the input may change between replays, so no reply reads its prompt from another's slot
            if self._graph is None or self._graph[0] != (size, cache.length):
                run = partial(_decode_logits, self._decoder, cache, cache.length, origins)
                self._graph = (size, cache.length), self._decoder.kernels.repeatable(run)
            return self._graph[1](self._send(inputs))
        first_slots: dict[int, int] = {}
        for slot, state in enumerate(running):
            origins[slot] = first_slots.setdefault(id(state.prompt), slot), len(state.prompt)
        span = cache.length if self._fixed_shapes else longest
        return _decode_logits(self._decoder, cache, span, origins, self._send(inputs))

    def _retire(self) -> None:
        """Drop replies that are done or have outgrown the frequencies. The last ones move into their slots."""
        running, rotary = self._running, self._decoder.rotary
        stays = [not state.done and rotary.frequencies(state.length) == self._frequencies for state in running]
        count = sum(stays)
        holes = [slot for slot in range(count) if not stays[slot]]
        movers = [slot for slot in range(count, len(running)) if stays[slot]]
        for source, target in zip(movers, holes, strict=True):
            self._cache.move(source, target, self._cache.length if self._fixed_shapes else running[source].length)
            running[target] = running[source]
        del running[count:]

    def _reserve(self, length: int) -> None:
        """Grow the KV cache, if need be, to hold `length` tokens in each slot."""
        if length > self._cache.length:
            wanted = max(length + _FIRST_HEADROOM, 2 * self._cache.length)
            wanted = math.ceil(min(wanted, self._longest) / _ALIGNMENT) * _ALIGNMENT
            self._cache.grow(self._accelerator.round_size(wanted))

    def _padded_size(self, count: int) -> int:
        return min(self._cache.slots, max(_SMALLEST_PADDED_BATCH, 1 << (count - 1).bit_length()))

    def _send(self, array: np.ndarray) -> Tensor:
        return self._accelerator.send(torch.from_numpy(array), self._device)


def _decode_logits(decoder: CachedDecoder, cache: KVCache, span: int, origins: np.ndarray, inputs: Tensor) -> Tensor:
    ids, positions = inputs
    kernel = decoder.kernels.attention(CachePositions(positions, span, origins))
    return _logits(decoder.model, ids, positions, DecodeAttention(kernel, cache))


def _logits(model: PreTrainedModel, ids: Tensor, positions: Tensor, kernel: Attention) -> Tensor:
    return model(input_ids=ids[None], position_ids=positions[None], packed_attention=kernel, use_cache=False).logits[0]


@contextmanager
def _inference_mode(model: PreTrainedModel) -> Iterator[None]:
    """`torch.inference_mode`, which spares each small operation some time.

    Training can't use the tensors that it makes, so those that the model has kept are cloned afterwards.
    """
    try:
        with torch.inference_mode():
            yield
    finally:
        for module in model.modules():  # such as RoPE frequencies that a long reply has changed
            for name, value in [*module.named_buffers(recurse=False, remove_duplicate=False), *vars(module).items()]:
                if isinstance(value, Tensor) and value.is_inference():
                    setattr(module, name, value.clone())
