"""`RecurrentSizes`: the memory of a hybrid's recurrent layers, in training and for a reply that is being sampled."""

from dataclasses import dataclass

from torch import nn
from transformers import PreTrainedModel

from instep.lm.hf.loading import repeated_blocks
from instep.lm.recurrent.chunked import CHUNK
from instep.lm.recurrent.patch import mixers

_FP32 = 4
# A layer's names for its heads, key size and value size: in Gated DeltaNet, in Mamba-2 and in Kimi's delta attention.
_SCAN_SIZES = (
    ("num_v_heads", "head_k_dim", "head_v_dim"),
    ("num_heads", "ssm_state_size", "head_dim"),
    ("num_heads", "head_dim", "head_dim"),
)


@dataclass(frozen=True)
class RecurrentSizes:
    """The sizes of a model's recurrent layers. Its methods take the bytes of a number in the compute precision."""

    layers: int = 0
    without_attention: int = 0
    """The blocks that have no keys and values."""
    channels: int = 0
    """Of the convolution, which is `width` tokens wide."""
    width: int = 1
    heads: int = 0
    key_size: int = 0
    value_size: int = 0

    @classmethod
    def of(cls, model: PreTrainedModel) -> "RecurrentSizes":
        blocks = repeated_blocks(model)
        if not (layers := [layer for block in blocks for layer in mixers(block)]):
            return cls()
        convolution = next(child for child in layers[0].children() if isinstance(child, nn.Conv1d))
        found = ([getattr(layers[0], name, 0) for name in names] for names in _SCAN_SIZES)
        others = [[layer for layer in block.modules() if layer not in layers] for block in blocks]
        attending = sum(any(type(layer).__name__.endswith("Attention") for layer in each) for each in others)
        sizes = convolution.out_channels, convolution.kernel_size[0], *next(filter(all, found), ())
        return cls(len(layers), len(blocks) - attending, *sizes)

    def of_reply(self, compute: int) -> int:
        """The states of all layers."""
        return self.layers * (compute * self.channels * (self.width - 1) + _FP32 * self._state)

    def kept(self, compute: int) -> int:
        """What a layer keeps of a token for backward, on the portable scan. flash-linear-attention keeps less."""
        if not self.heads:  # a convolution between two gates
            return compute * 6 * self.channels
        keys, values = self.heads * self.key_size, self.heads * self.value_size
        queries_and_keys = self.channels - values  # as they come, before heads share them
        in_scan = 2 * (queries_and_keys + keys + values) + 6 * self.heads * CHUNK + self._state // CHUNK
        return compute * (3 * self.channels + 2 * values) + _FP32 * (in_scan + 3 * values)

    @property
    def _state(self) -> int:
        return self.heads * self.key_size * self.value_size
