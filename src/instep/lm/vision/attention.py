"""Attention in which an image's tokens all see each other, as Gemma 3's do. Everything else stays causal."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from instep.devices.ops.attention import additive_mask, attend


class WithinImages:
    """A packed row's attention, around its causal one. The rows of images' queries are computed again."""

    def __init__(
        self,
        causal: Callable[..., Tensor],
        images: Sequence[tuple[np.ndarray, int]],
        send: Callable[[np.ndarray], Tensor],
    ) -> None:
        """For each image: where in the row its sequence lies up to its last token, and how many tokens it has."""
        self._causal = causal
        self._images = [(send(context), count) for context, count in images]
        self._queries = send(np.concatenate([context[-count:] for context, count in images]))

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        window, groups = options["window"], query.shape[1] // key.shape[1]
        outputs = []
        for context, count in self._images:
            seen = context[-(count + window - 1) :] if window else context
            keys, values = (each.index_select(2, seen).repeat_interleave(groups, 1) for each in (key, value))
            positions = torch.arange(len(seen), device=seen.device)
            visible = positions[-count:, None] - positions < (window or len(seen))
            mask = additive_mask(visible, query.dtype)
            queries = query.index_select(2, context[-count:])
            outputs.append(
                attend(queries, keys, values, mask=mask, scale=options["scale"], soft_cap=options["soft_cap"])
            )
        return self._causal(query, key, value, **options).index_copy(1, self._queries, torch.cat(outputs, 1))
