"""The fallback decoder, for any model: transformers' `generate` and KV cache, with instep sampling the tokens."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, PreTrainedModel, StoppingCriteriaList

from instep.devices.ops.decoding import Decoding
from instep.distributed.world import World
from instep.errors import InputError
from instep.lm.forward.attention import PACKED, current_attention, set_attention
from instep.lm.forward.rope import RopeSwitch
from instep.lm.sampling.next_token import TokenSampler
from instep.lm.sampling.state import Batch, BatchLimits, ReplyState


class GenerateDecoder:
    """A `Decoder` that calls the model's own `generate`, on padded batches or else on one reply at a time."""

    def __init__(self, model: PreTrainedModel, world: World, *, batched: bool) -> None:
        self._model, self._world = model, world
        self._batched = batched
        config = model.config.get_text_config()
        layers = getattr(config, "num_hidden_layers", 1)
        self.bytes_per_token = 2 * layers * model.get_input_embeddings().embedding_dim * model.dtype.itemsize
        """An upper estimate, as if each layer had a key and a value for every head."""
        self.bytes_per_reply = 0

    @contextmanager
    def batch(self, limits: BatchLimits, *, gathered: bool, after_pass: Callable[[], None]) -> Iterator[Batch]:
        with _unpacked(self._model):
            limits = limits if self._batched else replace(limits, batch_size=1)
            yield _GenerateBatch(self._model, self._world, limits, after_pass)


class _GenerateBatch:
    """A `Batch` whose step is a whole call of `generate`."""

    def __init__(
        self, model: PreTrainedModel, world: World, limits: BatchLimits, after_pass: Callable[[], None]
    ) -> None:
        self._model, self._world, self._limits, self._after_pass = model, world, limits, after_pass
        self._rotary = RopeSwitch.of(model.config.get_text_config())
        self._tokens = TokenSampler(world, Decoding())
        self._waiting: list[ReplyState] = []

    def __len__(self) -> int:
        return len(self._waiting)

    def add(self, states: Sequence[ReplyState]) -> None:
        if any(min(state.prompt) < 0 for state in states):
            raise InputError("This model can't be given images while it samples through its own KV cache.")
        self._waiting += states

    def abort(self, state: ReplyState) -> None:
        self._waiting = [other for other in self._waiting if other is not state]

    def step(self) -> list[ReplyState]:
        """Batch replies of like length, padded on the left. One that may change RoPE frequencies goes alone."""
        if not self._waiting:
            return []
        longest = self._world.accelerator.round_size(max(state.max_length for state in self._waiting))
        size = max(1, min(self._limits.batch_size, self._limits.cache_tokens // longest))
        batch = sorted(self._waiting, key=lambda state: state.length)[:size]
        self._generate([state for state in batch if state.max_length <= self._rotary.length] or batch[:1])
        self._waiting = [state for state in self._waiting if not state.done]
        return [state for state in batch if state.done]

    def _generate(self, states: list[ReplyState]) -> None:
        """One call of `generate`, with each token forced to be the token sampler's.

        A finished reply's positions go on counting. So the call ends before any reply passes its limit, and the
        unfinished ones start anew.
        """
        accelerator, device = self._world.accelerator, self._world.device
        slots = self._tokens.join(states)

        def send(values: Sequence[Any]) -> Tensor:
            return accelerator.send(torch.tensor(values), device)

        def choose(_: Tensor, logits: Tensor) -> Tensor:
            self._tokens.draw(slots, logits)
            self._tokens.read(everything=True)
            self._after_pass()
            return torch.full_like(logits, float("-inf")).scatter_(1, send([state.ids[-1:] for state in states]), 0.0)

        width = accelerator.round_size(max(state.length for state in states))
        steps = min(state.max_new_tokens - len(state.ids) for state in states)
        settings: dict[str, Any] = {}
        if accelerator.limits.fixed_shapes:
            length = accelerator.round_size(width + steps)
            settings = {"cache_implementation": "static", "max_cache_len": length, "disable_compile": True}
        if self._rotary.dynamic:
            self._rotary.reset(self._model)
        self._model.generate(
            input_ids=send([(0,) * (width - state.length) + state.tokens() for state in states]),
            attention_mask=send([[0] * (width - state.length) + [1] * state.length for state in states]),
            max_new_tokens=steps,
            logits_processor=LogitsProcessorList([choose]),
            stopping_criteria=StoppingCriteriaList([lambda *_, **__: send([state.done for state in states])]),
            synced_gpus=False,
            **settings,
        )
        for slot in slots:
            self._tokens.leave(slot)


@contextmanager
def _unpacked(model: PreTrainedModel) -> Iterator[None]:
    """Switch to attention that takes a mask, and turn the publisher's sampling settings off."""
    published = model.generation_config
    packed = current_attention(model) == PACKED
    model.generation_config = GenerationConfig(pad_token_id=0, use_cache=True)
    if packed:
        set_attention(model, "eager")
    try:
        yield
    finally:
        model.generation_config = published
        if packed:
            set_attention(model, PACKED)
