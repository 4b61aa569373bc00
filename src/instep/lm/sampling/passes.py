"""The fast decoder's forward passes: a prefill, a decode step, and more tokens after cached ones."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from instep.devices.ops.decoding import Decoding
from instep.devices.ops.paged_attention import PAGE, PageTable
from instep.distributed.world import World
from instep.lm.forward.attention import ModelAttention, RowAttention, packed_arguments, spans
from instep.lm.forward.logprobs import Forward
from instep.lm.forward.packing import pack
from instep.lm.forward.rope import RopeSwitch
from instep.lm.recurrent.row import RECURRENCE, Recurrence
from instep.lm.sampling.kv_cache import DecodeAttention, KVCache, PrefillAttention, pages_for
from instep.lm.sampling.state_cache import DecodeRecurrence, PrefillRecurrence, StateCache

_SMALLEST_COMPILED_BATCH = 64
"""Where each new shape is compiled, a decode step is padded to at least this. Fewer would be hardly faster."""


class Passes:
    """Runs the model over the KV cache, padded as the device needs. Each pass gives the logits of next tokens."""

    def __init__(
        self,
        model: PreTrainedModel,
        world: World,
        forward: Forward,
        kernels: Decoding,
        cache: KVCache,
        states: StateCache | None,
        batch_size: int,
        *,
        gathered: bool,
    ) -> None:
        self.model, self.accelerator, self._device = model, world.accelerator, world.device
        self.rotary = RopeSwitch.of(model.config.get_text_config())
        self._kernels, self._cache, self._batch_size = kernels, cache, batch_size
        self._forward, self._gathered = forward, gathered
        self.states = states
        """None unless the model has recurrent layers."""
        self.fixed_shapes = world.accelerator.limits.fixed_shapes

    @property
    def _replays(self) -> bool:
        return self._gathered and self._kernels.replays

    def padded_size(self, rows: int) -> int:
        """The rows of a decode step, with its padding. Graphs come in sizes of 1, 2, 4, 8, 16, 24, 32, 48, 64, 96…"""
        size = 1 << (rows - 1).bit_length()
        if self.fixed_shapes:
            return min(self._batch_size, max(_SMALLEST_COMPILED_BATCH, size))
        if self._replays:
            return size * 3 // 4 if 16 < rows <= size * 3 // 4 else size
        return rows

    def prefill(self, sequences: Sequence[tuple[int, ...]], pages: Sequence[list[int]], rows: np.ndarray) -> Tensor:
        """Run whole sequences as one packed row. Each list holds any pages that are filled already, and gets the rest.

        Sequences that hold the same tokens of the row share the pages that those fill. Any recurrent states are stored
        in `rows`.
        """
        round_size, cache = self.accelerator.round_size, self._cache
        distinct = list(dict.fromkeys(sequences))
        packed = pack(list(map(np.array, distinct)), share=self._forward.fast_paths.sharing, round_size=round_size)
        places_of = dict(zip(distinct, packed.places, strict=True))
        places = [places_of[sequence] for sequence in sequences]
        full_pages: dict[int, int] = {}  # by the place of their last token
        sources, cells = [np.zeros(1, np.int64)], [np.zeros(1, np.int64)]  # the padding's
        for own_places, own_pages in zip(places, pages, strict=True):
            for start in range(len(own_pages) * PAGE, len(own_places), PAGE):
                tokens = own_places[start : start + PAGE]
                if len(tokens) == PAGE and tokens[-1] in full_pages:
                    own_pages.append(full_pages[tokens[-1]])
                    cache.share(own_pages[-1:])
                    continue
                own_pages.append(cache.take())
                if len(tokens) == PAGE:
                    full_pages[tokens[-1]] = own_pages[-1]
                sources.append(tokens)
                cells.append(own_pages[-1] * PAGE + np.arange(len(tokens)))
        stores = np.stack([np.concatenate(sources), np.concatenate(cells)])
        stored = self._send(np.pad(stores, ((0, 0), (0, round_size(stores.shape[1]) - stores.shape[1]))))
        attention = RowAttention(packed.packing, partial(self.accelerator.attention, device=self._device))
        images = self._forward.images_in(packed)
        kernel = PrefillAttention(images.attention(attention) if images else attention, cache, *stored)
        ids, positions = self._send(np.stack([packed.ids.clip(min=0), packed.positions]))
        last_tokens, recurrence = [own[-1] for own in places], None
        if self.states and self._forward.recurrence:
            self.states.reserve(self.padded_size(int(rows.max()) + 1))
            row = self._forward.recurrence(packed.packing)
            recurrence = PrefillRecurrence(row, self.states, np.array(last_tokens), rows)
        with images.shown_to(self.model) if images else nullcontext():
            return self._logits_at(last_tokens, ids, positions, kernel, recurrence)

    def shift(self, prompt: Sequence[int]) -> int:
        """What RoPE adds to the positions after a prompt. Under M-RoPE, an image has fewer positions than tokens."""
        return self._forward.vision.shift(prompt) if self._forward.vision else 0

    def extend(self, sequences: Sequence[tuple[int, ...]], pages: Sequence[list[int]], size: int) -> Tensor:
        """Run sequences' tokens after their filled pages, as the rows of decode steps of up to `size` rows.

        Each list of pages gets the rest. Where shapes are fixed there is one sequence, and steps have the batch's size.
        """
        size = self._batch_size if self.fixed_shapes else max(size, self._batch_size)
        new = [np.arange(len(own) * PAGE, len(sequence)) for sequence, own in zip(sequences, pages, strict=True)]
        tables = np.zeros((len(sequences), pages_for(max(map(len, sequences)))), np.int64)
        for sequence, own, row in zip(sequences, pages, tables, strict=True):
            own.extend(self._cache.take() for _ in range(len(own), pages_for(len(sequence))))
            row[: len(own)] = own
        ids = np.concatenate([sequence[own[0] :] for sequence, own in zip(sequences, new, strict=True)])
        counts, positions = list(map(len, new)), np.concatenate(new)
        owners, lasts = np.repeat(np.arange(len(new)), counts), np.cumsum(counts) - 1
        found = []
        for start in range(0, len(ids), size):
            rows = slice(start, start + size)
            table = self._table(positions[rows], tables[owners[rows]])
            padded = self._send(np.pad(ids[rows], (0, len(table.entries) - len(ids[rows]))))
            ending = [last - start for last in lasts.tolist() if start <= last < start + size]
            logits = self._logits_at(ending or [0], padded, table.positions, DecodeAttention(table, self._cache))
            found += [logits] if ending else []
        return torch.cat(found)

    def decode(self, ids: Tensor, positions: np.ndarray, pages: np.ndarray, shifts: Sequence[int] = ()) -> Tensor:
        """Run one token of each row. ids: (padded size,), on the device. pages: (rows, enough for the longest).

        The rows are in the order of any recurrent states. Each may have a `shift`.
        """
        table = self._table(positions, pages)
        if any(shifts):  # as one input, whose shape tells a recorded step with shifts from one without
            ids = torch.stack([ids, self._send(np.pad(shifts, (0, len(ids) - len(shifts))))])
        if not self._replays:
            return self._step(ids, table)
        depends_on = self._model_state, *(layer.addresses() for layer in self._cache.layers)
        inputs = ids, table.entries
        if not self.states:
            return self._kernels.replay(self._replayable_step, depends_on, *inputs)
        depends_on += (tuple(layer.data_ptr() for layer in self.states.layers),)
        stay, advance = self._booleans
        return self._kernels.replay(self._replayable_step, depends_on, *inputs, advance, idle=(*inputs, stay))

    def _replayable_step(self, ids: Tensor, entries: Tensor, advance: Tensor | None = None) -> Tensor:
        return self._step(ids, PageTable(entries), advance)

    def _step(self, ids: Tensor, table: PageTable, advance: Tensor | None = None) -> Tensor:
        recurrence = DecodeRecurrence(self.states, advance) if self.states else None
        ids, positions = (ids[0], table.positions + ids[1]) if ids.dim() > 1 else (ids, table.positions)
        return self._logits(ids, positions, DecodeAttention(table, self._cache), recurrence)

    @cached_property
    def _booleans(self) -> Tensor:
        return self._send(np.array([False, True]))

    @cached_property
    def _model_state(self) -> tuple[object, ...]:
        """What a recorded step holds of the model. The probe shortens its spans."""
        tensors = [*self.model.parameters(), *(tensor for _, _, tensor in held_tensors(self.model))]
        return *(length for _, _, length in spans(self.model)), *(tensor.data_ptr() for tensor in tensors)

    def _table(self, positions: np.ndarray, pages: np.ndarray) -> PageTable:
        """Padding is at position 0 of page 0."""
        rows, width = len(positions), pages_for(int(positions.max()) + 1)
        entries = PageTable.entries_of(positions, pages[:, :width])
        if not (self.fixed_shapes or self._replays):
            return PageTable(self._send(entries), positions + 1)
        wider = max(1 << (width - 1).bit_length(), min((layer.least_width for layer in self._cache.layers), default=1))
        return PageTable(self._send(np.pad(entries, ((0, self.padded_size(rows) - rows), (0, wider - width)))))

    def _logits_at(
        self,
        places: Sequence[int],
        ids: Tensor,
        positions: Tensor,
        kernel: ModelAttention,
        recurrence: Recurrence | None = None,
    ) -> Tensor:
        padding = self.padded_size(len(places)) - len(places) if self.fixed_shapes else 0
        wanted = self._send(np.pad(places, (0, padding), mode="edge"))
        head = self.model.get_output_embeddings()
        with head.register_forward_pre_hook(lambda _, inputs: (inputs[0].index_select(1, wanted),)):
            return self._logits(ids, positions, kernel, recurrence)

    def _logits(self, ids: Tensor, positions: Tensor, kernel: ModelAttention, recurrence: Recurrence | None) -> Tensor:
        arguments = packed_arguments(positions[None], kernel) | ({RECURRENCE: recurrence} if recurrence else {})
        return self.model(input_ids=ids[None], use_cache=False, **arguments).logits[0]

    def _send(self, array: np.ndarray) -> Tensor:
        return self.accelerator.send(torch.from_numpy(array), self._device)


def held_tensors(model: nn.Module) -> Iterator[tuple[nn.Module, str, Tensor]]:
    """The model's tensors that are no parameters, each with its module and its name there."""
    for module in model.modules():
        for name, value in [*module.named_buffers(recurse=False, remove_duplicate=False), *vars(module).items()]:
            if isinstance(value, Tensor):
                yield module, name, value
