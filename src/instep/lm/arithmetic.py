"""The FLOPs that a model's results need, however they are computed: the numerator of MFU.

Only matmuls count. Padding, recomputation, retries and masked attention scores do not, so that waste lowers MFU.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from torch import nn
from transformers import PreTrainedModel

from instep.data.tokenized.sequence import TokenSequence
from instep.engine.parallel.placement import is_quantized
from instep.lm.experts.stacks import CHOICES
from instep.lm.forward.packing import pack
from instep.lm.hf.loading import repeated_blocks
from instep.lm.hf.score_head import is_scorer

_PASSES_OF_ATTENTION = 3
"""In training: forward, and a gradient for each of a matmul's two operands."""


class Arithmetic:
    """One model's necessary FLOPs for any batch, and a running total. It is made before the model is sharded.

    A prefix that sequences share counts once, and a token meets only the keys that it sees and the experts that it
    uses. Where nothing is read, the head does not count, and nor does the last layer beyond its keys and values.
    """

    def __init__(self, model: PreTrainedModel) -> None:
        self.total = 0
        """The FLOPs of all that `add` was given."""
        config, blocks = model.config.get_text_config(), repeated_blocks(model)
        head = model.score if is_scorer(model) else model.get_output_embeddings()
        lookups = set(model.get_input_embeddings().modules())
        decoder = [module for module in model.get_decoder().modules() if module not in lookups]
        active = _active_share(decoder, config)
        experts = {module for owner in decoder for module in _experts_of(owner)}

        def multiply_adds(modules: Iterable[nn.Module]) -> np.ndarray:
            """For one token: in a forward pass, and in training, where a frozen weight gets no gradient."""
            sums = np.zeros(2)
            for module in modules:
                for size, trained in _matrices(module):
                    sums += (active if module in experts else 1) * size * np.array([1, 3 if trained else 2])
            return sums

        self._scores = [_scores(block, index, config) for index, block in enumerate(blocks)]
        """For each layer, the multiply-adds of a query with one key and its value, and the window."""
        self._per_read = multiply_adds(head.modules() if head else ())
        self._per_token = multiply_adds(module for module in decoder if module is not head)
        if blocks and self._scores[-1][0]:
            last = multiply_adds(blocks[-1].modules())
            groups = getattr(_attention_of(blocks[-1]), "num_key_value_groups", 1)
            keys_and_values = config.hidden_size * self._scores[-1][0] / groups
            only_where_read = last * max(0.0, 1 - keys_and_values / last[0])
            self._per_read += only_where_read
            self._per_token -= only_where_read

    def add(self, sequences: Iterable[TokenSequence], *, trains: bool) -> None:
        """Count a pass that is read where the sequences' trained tokens are predicted."""
        self.total += self.flops([(each.ids, np.flatnonzero(each.weights) - 1) for each in sequences], trains=trains)

    def add_whole(self, sequences: Iterable[np.ndarray], *, trains: bool) -> None:
        """Count a pass that is read at the last token of each sequence of ids."""
        self.total += self.flops([(ids, np.array([len(ids) - 1])) for ids in sequences], trains=trains)

    def flops(self, rows: Sequence[tuple[np.ndarray, np.ndarray]], *, trains: bool) -> int:
        """Of a forward pass, and of backward if it `trains`. A row is its ids and the positions that are read."""
        if not (rows := [(ids[: read[-1] + 1], read) for ids, read in rows if len(read)]):
            return 0
        row = pack([ids for ids, _ in rows], share=True, round_size=int)
        is_read = np.zeros(len(row.ids), bool)
        for places, (_, read) in zip(row.places, rows, strict=True):
            is_read[places[read]] = True
        seen = row.positions + 1

        def attention(keys: np.ndarray, width: int, window: int | None) -> int:
            return width * int((np.minimum(keys, window) if window else keys).sum())

        scores = sum(layers * attention(seen, *kind) for kind, layers in Counter(self._scores[:-1]).items())
        scores += sum(attention(seen[is_read], *kind) for kind in self._scores[-1:])
        weights = len(seen) * self._per_token + is_read.sum() * self._per_read
        return round(2 * (weights[1] + _PASSES_OF_ATTENTION * scores if trains else weights[0] + scores))


def _matrices(module: nn.Module) -> Iterator[tuple[int, bool]]:
    """The elements of each of the module's own weights that a token is multiplied by, and whether it trains."""
    if isinstance(module, nn.Embedding):
        return
    if packed := [weight.nbytes for weight in module.parameters(recurse=False) if is_quantized(weight)]:
        size = getattr(module, "in_features", 0) * getattr(module, "out_features", 0)
        yield size or 2 * max(packed), False  # two to a byte; the smaller tensors are scales
        return
    for name, weight in module.named_parameters(recurse=False):
        if weight.dim() > 1 and not name.endswith("bias"):
            yield weight.numel(), weight.requires_grad


def _experts_of(module: nn.Module) -> Iterable[nn.Module]:
    """The module's routed experts, with their adapters."""
    experts = getattr(module, "experts", None)
    return experts.modules() if isinstance(experts, nn.Module) else ()


def _active_share(modules: Iterable[nn.Module], config: Any) -> float:
    """The share of the routed experts that one token uses."""
    counts = (getattr(module, "num_experts", None) for owner in modules for module in _experts_of(owner))
    count = next(filter(None, counts), None)
    used = _first(config, *CHOICES)
    return used / count if count and used else 1.0


def _attention_of(block: nn.Module) -> nn.Module | None:
    return next((module for module in block.modules() if "Attention" in type(module).__name__), None)


def _scores(block: nn.Module, index: int, config: Any) -> tuple[int, int | None]:
    """A recurrent layer has none."""
    kinds = getattr(config, "layer_types", None)
    kind = kinds[index] if kinds and index < len(kinds) else "sliding_attention"
    attention, heads = _attention_of(block), _first(config, "num_attention_heads")
    if attention is None or not heads or kind == "linear_attention":
        return 0, None
    key_dim = _first(attention, "qk_head_dim", "head_dim", "head_size") or config.hidden_size // heads
    window = _first(config, "sliding_window") if kind == "sliding_attention" else None
    return heads * (key_dim + (_first(attention, "v_head_dim") or key_dim)), window


def _first(owner: object, *names: str) -> int | None:
    """The first of these attributes that is a positive number. Families have different names for one size."""
    sizes = (getattr(owner, name, None) for name in names)
    return next((size for size in sizes if isinstance(size, int) and size > 0), None)
