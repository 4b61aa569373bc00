"""The images in a packed row: which features each token takes, and the positions and attention that they bring."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from instep.data.images.processor import ImageProcessor
from instep.distributed.world import World
from instep.lm.vision.attention import WithinImages
from instep.lm.vision.tower import Tower

Share = Callable[[np.ndarray, int], np.ndarray]
"""From a value for each token of a row, and one for padding, to the values of the tokens that this rank computes."""


class Vision:
    """All that a model needs to be given sequences in which an image's tokens are its id, a negative number."""

    def __init__(self, model: PreTrainedModel, world: World, images: ImageProcessor) -> None:
        self._world, self._images, self._family = world, images, images.family
        self.tower = Tower(model, world, images)

    def in_row(self, ids: np.ndarray, places: Sequence[np.ndarray], share: Share | None = None) -> "RowImages":
        """The images of a packed row. `places` says where each sequence's tokens are."""
        share = share or (lambda values, padding: values)
        distinct = list(dict.fromkeys(ids[ids < 0].tolist()))
        counts = [self._images.layout_of(image_id).tokens for image_id in distinct]
        sources = np.full(len(ids), -1)
        contexts: dict[int, tuple[np.ndarray, int]] = {}  # by an image's first place, so that a shared one counts once
        for own in places:
            sequence = ids[own]
            for image_id, first, count in zip(distinct, np.cumsum([0, *counts]), counts, strict=False):
                at = own[sequence == image_id]
                sources[at] = first + np.arange(len(at)) % count  # a conversation may show an image twice
            if self._family.attends_both_ways:
                contexts |= {own[start]: (own[:end], end - start) for start, end in _runs(sequence)}
        sources = share(sources, -1)
        filled, positions = np.flatnonzero(sources >= 0), None
        if self._family.has_grid_positions:
            axes = np.zeros((3, len(ids)), np.int64)
            for own in places:
                axes[:, own] = self._positions(ids[own])
            positions = self._send(np.stack([share(axis, 0) for axis in axes])[:, None])
        mask, at, picked = map(self._send, (sources[None] >= 0, filled, sources[filled]))
        return RowImages(self.tower, distinct, mask, at, picked, positions, list(contexts.values()), self._send)

    def shift(self, sequence: Sequence[int]) -> int:
        """What RoPE adds to the position of each token that follows these."""
        if not self._family.has_grid_positions or min(sequence) >= 0:
            return 0
        return int(self._positions(np.array([*sequence, 0]))[0, -1]) - len(sequence)

    def _positions(self, sequence: np.ndarray) -> np.ndarray:
        """M-RoPE's time, row and column: (3, tokens). An image takes as many positions as its longer side has."""
        positions = np.tile(np.arange(len(sequence)), (3, 1))
        for start, end in _runs(sequence):
            grid = self._images.layout_of(int(sequence[start])).grid
            assert grid is not None
            row, column = np.divmod(np.arange(end - start), grid[1])
            positions[:, start:end] = positions[0, start] + np.stack([0 * row, row, column])
            positions[:, end:] += max(grid) - (end - start)
        return positions

    def _send(self, array: np.ndarray) -> Tensor:
        return self._world.accelerator.send(torch.from_numpy(array), self._world.device)


@dataclass(frozen=True)
class RowImages:
    """The images of one call of the model, ready on the device but for their pixels."""

    tower: Tower
    image_ids: list[int]
    mask: Tensor
    """(1, tokens): which are an image's."""
    places: Tensor
    sources: Tensor
    """For each of those `places`, its row among the images' features."""
    positions: Tensor | None
    """(3, 1, tokens), under M-RoPE."""
    contexts: list[tuple[np.ndarray, int]]
    """See `WithinImages`. Empty where attention is causal throughout."""
    send: Callable[[np.ndarray], Tensor]

    def attention(self, causal: Callable[..., Tensor]) -> Callable[..., Tensor]:
        return WithinImages(causal, self.contexts, self.send) if self.contexts else causal

    def unpacked_arguments(self) -> dict[str, Tensor]:
        """What tells the model's own attention of the images."""
        return {"token_type_ids": self.mask.long()} if self.contexts else {}

    @contextmanager
    def shown_to(self, model: PreTrainedModel) -> Iterator[None]:
        """Inside, the language model gets the images' features in place of the embeddings of their tokens."""
        embeddings, *deeper = self.tower.features(model, self.image_ids).index_select(0, self.sources).unbind(1)

        def fill(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
            text = kwargs["inputs_embeds"]
            changes = {"inputs_embeds": text.index_copy(1, self.places, embeddings[None].to(text.dtype))}
            if self.positions is not None:
                changes["position_ids"] = self.positions
            if deeper:
                changes |= {"visual_pos_masks": self.mask, "deepstack_visual_embeds": deeper}
            return args, kwargs | changes

        with model.get_decoder().register_forward_pre_hook(fill, with_kwargs=True):
            yield


def _runs(sequence: np.ndarray) -> Iterator[tuple[int, int]]:
    """The start and end of each stretch of one image's tokens."""
    edges = [0, *(np.flatnonzero(np.diff(sequence.clip(max=0))) + 1).tolist(), len(sequence)]
    return ((start, end) for start, end in pairwise(edges) if sequence[start] < 0)
