"""The small language model of the checks."""

from typing import TYPE_CHECKING

import torch
from torch import nn

if TYPE_CHECKING:
    from transformers import PreTrainedModel

VOCABULARY, HEADS = 100, 4


def small_llama(layers: int = 1) -> "PreTrainedModel":
    """The same model each time, with weights so large that attention matters."""
    from transformers import LlamaConfig, LlamaForCausalLM

    shape = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": HEADS, "num_key_value_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=layers, **shape))
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=1 if parameter.dim() == 1 else 0.15, generator=generator)
    return model.eval()
