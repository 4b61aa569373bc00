"""The slower way to sample, for any model: its own `generate` and cache, with instep choosing the tokens."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, PreTrainedModel, StoppingCriteriaList

from instep.distributed.world import World
from instep.lm.forward.attention import PACKED, current_attention
from instep.lm.forward.rope import RotarySwitch
from instep.lm.sampling.next_token import Chooser
from instep.lm.sampling.state import Room, Row


class GeneratingDecoder:
    def __init__(self, model: PreTrainedModel, world: World, *, batched: bool) -> None:
        self._model, self._world, self._batched = model, world, batched
        config = model.config.get_text_config()
        self._rotary = RotarySwitch.of(config)
        # An upper estimate, as if each layer had a key and a value for every head.
        width, depth = model.get_input_embeddings().embedding_dim, getattr(config, "num_hidden_layers", 1)
        self.bytes_per_token = 2 * depth * width * model.dtype.itemsize

    def decode(self, rows: Sequence[Row], chooser: Chooser, room: Room, *, whole: bool) -> None:
        """Rows of like length go together, padded on the left. One that may change rotary frequencies goes alone."""
        with _unpacked(self._model):
            while waiting := sorted((row for row in rows if not row.done), key=lambda row: row.length):
                batch = waiting[: room.rows if self._batched else 1]
                self._generate([row for row in batch if row.longest <= self._rotary.length] or batch[:1], chooser)

    def _generate(self, rows: list[Row], chooser: Chooser) -> None:
        accelerator, device = self._world.accelerator, self._world.device

        def send(values: Sequence[Any]) -> Tensor:
            return accelerator.send(torch.tensor(values), device)

        def choose(_: Tensor, logits: Tensor) -> Tensor:
            chooser.extend(rows, logits)
            return torch.full_like(logits, float("-inf")).scatter_(1, send([row.ids[-1:] for row in rows]), 0.0)

        width = accelerator.round_size(max(row.length for row in rows))
        # A finished row's positions go on counting. All stop before one passes its limit, and the rest start anew.
        steps = min(row.limit - len(row.ids) for row in rows)
        settings: dict[str, Any] = {}
        if accelerator.limits.fixed_shapes:
            length = accelerator.round_size(width + steps)
            settings = {"cache_implementation": "static", "max_cache_len": length, "disable_compile": True}
        if self._rotary.dynamic:
            self._rotary.forget(self._model)
        self._model.generate(
            input_ids=send([(0,) * (width - row.length) + row.tokens() for row in rows]),
            attention_mask=send([[0] * (width - row.length) + [1] * row.length for row in rows]),
            max_new_tokens=steps,
            logits_processor=LogitsProcessorList([choose]),
            stopping_criteria=StoppingCriteriaList([lambda *_, **__: send([row.done for row in rows])]),
            synced_gpus=False,
            **settings,
        )


@contextmanager
def _unpacked(model: PreTrainedModel) -> Iterator[None]:
    """With attention that takes a mask, and without the publisher's sampling settings on top of those asked for."""
    published, packed = model.generation_config, current_attention(model) == PACKED
    model.generation_config = GenerationConfig(pad_token_id=0, use_cache=True)
    if packed:
        model.set_attn_implementation("eager")
    try:
        yield
    finally:
        model.generation_config = published
        if packed:
            model.set_attn_implementation(PACKED)
