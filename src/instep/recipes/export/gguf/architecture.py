"""A dense Llama, Mistral, Qwen or Gemma as llama.cpp describes it: the settings, and its tensors' names and layout."""

import re
from typing import Any

import torch
from torch import Tensor

from instep.errors import InputError

_NAMES = {"llama": "llama", "mistral": "llama", "qwen2": "qwen2", "qwen3": "qwen3"}
_NAMES |= {"gemma": "gemma", "gemma2": "gemma2", "gemma3_text": "gemma3"}
_WITH_TOWERS = ("gemma3", "mistral3")
_GLOBAL_EVERY = {"gemma2": 2, "gemma3": 6}
_LAYERS_OF_27B = {"gemma2": 46, "gemma3": 62}
"""llama.cpp knows these models by their depth, and scales their attention by hidden size / heads."""
_ROPE_KEYS = {"rope_type", "type", "rope_theta", "factor", "original_max_position_embeddings"}

_PARAMETER = re.compile(r"(?:model\.|language_model\.)*(?:layers\.(\d+)\.)?(.+)\.(weight|bias)")
_OUTSIDE_BLOCKS = {"embed_tokens": "token_embd", "norm": "output_norm", "lm_head": "output"}
_IN_BLOCKS = {
    "input_layernorm": "attn_norm",
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"},
    **{f"self_attn.{part}_norm": f"attn_{part}_norm" for part in "qk"},
    "self_attn.o_proj": "attn_output",
    "post_attention_layernorm": "ffn_norm",
    **{f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
}
_SANDWICH_NORMS = {
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}


class UnsupportedError(InputError):
    """instep can't write this model so that llama.cpp computes what transformers does. The message names the cause."""


class Architecture:
    """The language model of a transformers config. Refuses settings that llama.cpp would ignore."""

    def __init__(self, config: Any) -> None:
        self.config = text = config.get_text_config()
        self.has_towers = text is not config
        if text.model_type not in _NAMES or (self.has_towers and config.model_type not in _WITH_TOWERS):
            raise UnsupportedError(f"its type, {config.model_type}")
        self.name = _NAMES[text.model_type]
        self._is_gemma = self.name.startswith("gemma")
        self._head_size = getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
        self._rope = text.rope_parameters.get("full_attention") or text.rope_parameters
        self.is_tied = bool(config.tie_word_embeddings)
        self.context_length = text.max_position_embeddings
        if self._rope["rope_type"] == "yarn":
            stretched = self._rope["original_max_position_embeddings"] * self._rope["factor"]
            self.context_length = max(self.context_length, int(stretched))
        self.ignored_window = None
        """The sliding window of a Mistral. llama.cpp attends past it, so the context ends there."""
        if text.model_type == "mistral" and (text.sliding_window or self.context_length) < self.context_length:
            self.context_length = self.ignored_window = text.sliding_window
        if unsupported := [name for name, fits in self._requirements().items() if not fits]:
            raise UnsupportedError(f"its {unsupported[0]}")

    def _requirements(self) -> dict[str, bool]:
        text, rope = self.config, self._rope
        activation = getattr(text, "hidden_activation", None) or text.hidden_act
        every, layers = _GLOBAL_EVERY.get(self.name, 1), range(1, text.num_hidden_layers + 1)
        kinds = ["sliding_attention" if layer % every else "full_attention" for layer in layers]
        width = text.hidden_size // text.num_attention_heads
        scalar = width if text.num_hidden_layers == _LAYERS_OF_27B.get(self.name) else self._head_size
        is_plain_rope = rope["rope_type"] in ("default", "linear", "yarn") and rope.keys() <= _ROPE_KEYS
        return {
            "activation": activation in (("gelu_pytorch_tanh", "gelu") if self._is_gemma else ("silu",)),
            "layer_types": (getattr(text, "layer_types", None) or kinds) == kinds,
            "query_pre_attn_scalar": getattr(text, "query_pre_attn_scalar", scalar) == scalar,
            "head_dim": self.name != "qwen2" or self._head_size == width,
            "attention_bias": self.name == "llama" or not getattr(text, "attention_bias", False),
            "bidirectional attention": not getattr(text, "use_bidirectional_attention", False),
            "attn_logit_softcapping": (self.name == "gemma2") == bool(getattr(text, "attn_logit_softcapping", None)),
            "final_logit_softcapping": self.name != "gemma2" or bool(text.final_logit_softcapping),
            "untied LM head": self.is_tied or not self._is_gemma,
            "rope_parameters": is_plain_rope or (rope["rope_type"], self.name) == ("llama3", "llama"),
            "local rope_parameters": self._local_rope().get("rope_type", "default") == "default",
        }

    def _local_rope(self) -> dict[str, Any]:
        return self.config.rope_parameters.get("sliding_attention") or {}

    def metadata(self) -> dict[str, Any]:
        text, rope = self.config, self._rope
        settings = {
            "vocab_size": text.vocab_size,
            "context_length": self.context_length,
            "embedding_length": text.hidden_size,
            "feed_forward_length": text.intermediate_size,
            "block_count": text.num_hidden_layers,
            "attention.head_count": text.num_attention_heads,
            "attention.head_count_kv": text.num_key_value_heads,
            "attention.key_length": self._head_size,
            "attention.value_length": self._head_size,
            "attention.layer_norm_rms_epsilon": float(text.rms_norm_eps),
            "rope.dimension_count": self._head_size,
            "rope.freq_base": float(rope["rope_theta"]),
        }
        if rope["rope_type"] in ("linear", "yarn"):
            settings |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": float(rope["factor"])}
        if rope["rope_type"] == "yarn":
            settings["rope.scaling.original_context_length"] = rope["original_max_position_embeddings"]
        if self.name in _GLOBAL_EVERY:
            settings["attention.sliding_window"] = text.sliding_window
        if local := self._local_rope():
            settings["rope.freq_base_swa"] = float(local["rope_theta"])
        for cap in ("attn_logit_softcapping", "final_logit_softcapping"):
            if value := getattr(text, cap, None):
                settings[cap] = float(value)
        return {f"{self.name}.{key}": value for key, value in settings.items()}

    def computed_tensors(self) -> dict[str, Tensor]:
        """What llama.cpp reads from the file and transformers works out: the divisors of Llama 3's frequencies."""
        if self._rope["rope_type"] != "llama3":
            return {}
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

        plain = self._rope["rope_theta"] ** -(torch.arange(0, self._head_size, 2) / self._head_size)
        return {"rope_freqs.weight": plain / ROPE_INIT_FUNCTIONS["llama3"](self.config)[0]}

    def tensor_name(self, name: str) -> str | None:
        """llama.cpp's name for one of transformers'. None for what text does not use, such as a vision tower."""
        if (found := _PARAMETER.fullmatch(name)) is None:
            return None
        layer, module, kind = found.groups()
        if layer is None:
            part = _OUTSIDE_BLOCKS.get("embed_tokens" if module == "lm_head" and self.is_tied else module)
            return part and f"{part}.{kind}"
        part = (_IN_BLOCKS | (_SANDWICH_NORMS if self.name in _GLOBAL_EVERY else {})).get(module)
        return f"blk.{layer}.{part}.{kind}" if part and int(layer) < self.config.num_hidden_layers else None

    def rearranged(self, name: str, tensor: Tensor, *, back: bool = False) -> Tensor:
        """The fp32 tensor that has this name in llama.cpp, in its layout, or `back` in transformers'."""
        if self._is_gemma and name.endswith("norm.weight"):  # transformers adds the 1 when it runs
            return tensor + (-1 if back else 1)
        if self.name == "llama" and (".attn_q." in name or ".attn_k." in name):
            # llama.cpp rotates neighbouring pairs of a head, and transformers its two halves.
            halves = (self._head_size // 2, 2) if back else (2, self._head_size // 2)
            return tensor.unflatten(0, (-1, *halves)).transpose(1, 2).reshape(tensor.shape)
        return tensor
