"""The fast way to sample: many rows a pass over instep's own cache, with finished rows replaced by waiting ones."""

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
from instep.devices.ops.decoding import Layer, Places
from instep.distributed.world import World
from instep.lm.forward.packing import pack
from instep.lm.forward.rope import RotarySwitch
from instep.lm.sampling.kv_cache import Cache, PromptAttention, TokenAttention
from instep.lm.sampling.next_token import Chooser
from instep.lm.sampling.state import Room, Row

# A pass over prompts holds up all the rows, so it waits until this share of the slots is free.
_REFILL_SHARE = 1 / 8
# The cache starts with room for this many tokens of a reply, and doubles. Most replies end far below their limit.
_FIRST_ROOM = 128
# Attention kernels take masks whose width is a multiple of this without copying them.
_ALIGNMENT = 16
# Where each new shape costs time, a pass holds no fewer rows than this. Fewer would be hardly faster.
_FEWEST_STEADY_ROWS = 64


class CachedDecoder:
    """The model must be set to packed attention."""

    def __init__(self, model: PreTrainedModel, world: World, *, sharing: bool) -> None:
        self.model, self.world, self.sharing = model, world, sharing
        self.kernels = world.accelerator.decoding()
        self.rotary = RotarySwitch.of(model.config.get_text_config())
        self.bytes_per_token = 0
        """What the cache takes. Known once something was decoded."""

    def decode(self, rows: Sequence[Row], chooser: Chooser, room: Room, *, whole: bool) -> None:
        """A row that outgrows its rotary frequencies waits for a later batch, which computes all its keys anew."""
        with _without_bookkeeping(self.model) if whole and not self.kernels.replays else nullcontext():
            while unfinished := [row for row in rows if not row.done]:
                frequencies = min(self.rotary.frequencies(row.length) for row in unfinished)
                alike = [row for row in unfinished if self.rotary.frequencies(row.length) == frequencies]
                if self.rotary.dynamic:
                    self.rotary.forget(self.model)
                _Batch(self, alike, chooser, room, replays=whole).run()


class _Batch:
    def __init__(
        self, decoder: CachedDecoder, rows: Sequence[Row], chooser: Chooser, room: Room, *, replays: bool
    ) -> None:
        self._decoder, self._model, self._chooser, self._room = decoder, decoder.model, chooser, room
        self._accelerator, self._device = decoder.world.accelerator, decoder.world.device
        self._fixed_shapes, self._frequencies = (
            self._accelerator.limits.fixed_shapes,
            decoder.rotary.frequencies(rows[0].length),
        )
        self._kernels, self._may_replay = decoder.kernels, replays
        self._repeated: tuple[tuple[int, int], Layer] | None = None
        """The shape of the latest pass, and the way to run another like it."""
        self._longest = max(row.longest for row in rows)

        slots = min(room.rows, len(rows))
        if self._fixed_shapes:
            slots = min(1 << (slots - 1).bit_length(), 1 << room.rows.bit_length() - 1)
        self._cache = Cache(slots, decoder.kernels)
        groups = (list(group) for _, group in groupby(rows, Row.tokens))
        self._waiting = deque(group[at : at + slots] for group in groups for at in range(0, len(group), slots))
        """Rows with the same prompt come in together, so that it is computed once."""
        self._live: list[Row] = []
        """By slot. They stay in the first slots, so that a pass covers no finished row."""

    def run(self) -> None:
        while self._waiting or self._live:
            for newcomers in self._admissions():
                self._chooser.extend(newcomers, self._first_logits(newcomers))
                self._live += newcomers
            self._retire()
            if self._live:
                self._chooser.extend(self._live, self._next_logits())
                self._retire()
        self._decoder.bytes_per_token = self._cache.bytes_per_token()

    def _admissions(self) -> Iterator[list[Row]]:
        """The rows for each pass over prompts, until the slots are full."""
        free, waiting = self._cache.slots - len(self._live), self._waiting
        if free < _REFILL_SHARE * self._cache.slots:
            return
        while waiting and len(waiting[0]) <= free:
            rows, tokens = list[Row](), 0
            while waiting and len(waiting[0]) <= free:
                tokens += waiting[0][0].length
                if rows and tokens > self._room.prompt_tokens:
                    break
                free -= len(waiting[0])
                rows += waiting.popleft()
            yield rows

    def _first_logits(self, rows: list[Row]) -> Tensor:
        accelerator, sequences = self._accelerator, [row.tokens() for row in rows]
        distinct = list(dict.fromkeys(sequences))
        packed = pack(list(map(np.array, distinct)), share=self._decoder.sharing, round_size=accelerator.round_size)
        places_of = dict(zip(distinct, packed.places, strict=True))
        places, lengths = [places_of[sequence] for sequence in sequences], [row.length for row in rows]
        self._reserve(max(lengths))

        slots = np.repeat(len(self._live) + np.arange(len(rows)), lengths)
        stores = np.stack([np.concatenate(places), slots, np.concatenate([np.arange(length) for length in lengths])])
        stores = np.pad(stores, ((0, 0), (0, accelerator.round_size(len(slots)) - len(slots))), mode="edge")
        ends = np.array([own[-1] for own in places])
        last = self._send(
            np.pad(ends, (0, (self._height(len(rows)) if self._fixed_shapes else len(rows)) - len(rows)), mode="edge")
        )
        kernel = PromptAttention(accelerator.attention(packed.packing, self._device), self._cache, *self._send(stores))
        ids, positions = self._send(np.stack([packed.ids, packed.positions]))
        head = self._model.get_output_embeddings()
        with head.register_forward_pre_hook(lambda _, inputs: (inputs[0].index_select(1, last),)):
            return _logits(self._model, ids, positions, kernel)

    def _next_logits(self) -> Tensor:
        """Slots without a row run token 0 at position 0."""
        live, cache, replays = self._live, self._cache, self._may_replay and self._kernels.replays
        height = self._height(len(live)) if replays or self._fixed_shapes else len(live)
        inputs, origins = np.zeros((2, height), np.int64), np.zeros((height, 2), np.int64)
        inputs[:, : len(live)] = [row.ids[-1] for row in live], [row.length - 1 for row in live]
        longest = int(inputs[1].max()) + 1
        self._reserve(longest)
        if replays:  # only the input may change from pass to pass, so no row names another's slot
            if self._repeated is None or self._repeated[0] != (height, cache.length):
                run = partial(_token_logits, self._decoder, cache, cache.length, origins)
                self._repeated = (height, cache.length), self._kernels.repeatable(run)
            return self._repeated[1](self._send(inputs))
        firsts: dict[int, int] = {}
        origins[: len(live)] = [(firsts.setdefault(id(row.prompt), n), len(row.prompt)) for n, row in enumerate(live)]
        span = cache.length if self._fixed_shapes else longest
        return _token_logits(self._decoder, cache, span, origins, self._send(inputs))

    def _retire(self) -> None:
        """The last rows move into the slots that are given up."""
        live, frequencies = self._live, self._decoder.rotary.frequencies
        stays = [not row.done and frequencies(row.length) == self._frequencies for row in live]
        count = sum(stays)
        holes = [slot for slot in range(count) if not stays[slot]]
        moves = list(zip((slot for slot in range(count, len(live)) if stays[slot]), holes, strict=True))
        whole = self._cache.length
        self._cache.move([(at, to, whole if self._fixed_shapes else live[at].length) for at, to in moves])
        for source, target in moves:
            live[target] = live[source]
        del live[count:]

    def _reserve(self, length: int) -> None:
        if length > self._cache.length:
            wanted = max(length + _FIRST_ROOM, 2 * self._cache.length)
            wanted = -(-min(wanted, self._longest) // _ALIGNMENT) * _ALIGNMENT
            self._cache.grow(self._accelerator.round_size(wanted))

    def _height(self, rows: int) -> int:
        return min(self._cache.slots, max(_FEWEST_STEADY_ROWS, 1 << (rows - 1).bit_length()))

    def _send(self, array: np.ndarray) -> Tensor:
        return self._accelerator.send(torch.from_numpy(array), self._device)


def _token_logits(decoder: CachedDecoder, cache: Cache, span: int, origins: np.ndarray, inputs: Tensor) -> Tensor:
    ids, positions = inputs
    kernel = decoder.kernels.attention(Places(positions, span, origins))
    return _logits(decoder.model, ids, positions, TokenAttention(kernel, cache))


def _logits(model: PreTrainedModel, ids: Tensor, positions: Tensor, kernel: Attention) -> Tensor:
    return model(input_ids=ids[None], position_ids=positions[None], packed_attention=kernel, use_cache=False).logits[0]


@contextmanager
def _without_bookkeeping(model: PreTrainedModel) -> Iterator[None]:
    """Inference mode, which spares each small operation some time. Training can't use the tensors that it makes."""
    try:
        with torch.inference_mode():
            yield
    finally:
        for module in model.modules():  # such as rotary frequencies that a long row has changed
            for name, value in [*module.named_buffers(recurse=False, remove_duplicate=False), *vars(module).items()]:
                if isinstance(value, Tensor) and value.is_inference():
                    setattr(module, name, value.clone())
