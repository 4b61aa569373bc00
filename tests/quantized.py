"""Tiny models in the forms that publishers store them quantized, each with the plain model that it stands for."""

import json
import shutil
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.tiny import VOCABULARY, save_tiny_model

_WIDE = {
    "vocab_size": VOCABULARY, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 16,
    "num_attention_heads": 4, "num_key_value_heads": 2, "bos_token_id": None, "eos_token_id": 0, "pad_token_id": None,
}  # fmt: skip
CONFIGS = {
    "llama": lambda: transformers.LlamaConfig(**_WIDE),
    # More than ten experts, so that their names do not sort as their numbers do.
    "qwen3_moe": lambda: transformers.Qwen3MoeConfig(
        **_WIDE, num_experts=11, num_experts_per_tok=2, moe_intermediate_size=64
    ),
    "gpt_oss": lambda: transformers.GptOssConfig(**_WIDE, num_local_experts=3, num_experts_per_tok=2),
}
SKIPPED = "model.layers.1.self_attn"


def save_wide(folder, family="llama", dtype=torch.float32):
    return save_tiny_model(folder, config=CONFIGS[family](), dtype=dtype)


def store(plain, folder, encode, settings):
    """Write `plain` quantized to `folder`/stored, and what that means to `folder`/decoded. Gives both.

    `encode(name, tensor)` gives the stored tensors by what their names add, and their meaning; or None.
    """
    stored, decoded = {}, {}
    for name, tensor in load_file(f"{plain}/model.safetensors").items():
        is_matrix = "_proj" in name and not name.endswith("bias") and not name.startswith(SKIPPED)
        parts, decoded[name] = (is_matrix and encode(name, tensor)) or ({"": tensor}, tensor)
        stored |= {name + ending: part for ending, part in parts.items()}
    for kind, tensors in (("stored", stored), ("decoded", decoded)):
        shutil.copytree(plain, folder / kind)
        copies = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}
        save_file(copies, folder / kind / "model.safetensors", {"format": "pt"})
    declare(folder / "stored", settings)
    return str(folder / "stored"), str(folder / "decoded")


def declare(folder, settings):
    config = Path(folder, "config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"quantization_config": settings}))


def in_bitsandbytes(double=True, kind="nf4"):
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    def encode(name, tensor):
        packed, state = quantize_4bit(tensor, quant_type=kind, compress_statistics=double)
        parts = {f".{key}": value for key, value in state.as_dict(packed=True).items()}
        return {"": packed, **parts}, dequantize_4bit(packed, state)

    settings = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type=kind,
        bnb_4bit_use_double_quant=double,
        llm_int8_skip_modules=["lm_head", SKIPPED],
    )
    return encode, settings.to_dict()


def in_fp8(rows, columns, ending, settings):
    """With a scale for each block of so many rows and columns."""

    def encode(name, tensor):
        starts = [range(0, size, step) for size, step in zip(tensor.shape, (rows, columns), strict=True)]
        scales, codes, meant = torch.empty(*map(len, starts)), torch.empty_like(tensor.float()), tensor.clone()
        for i, row in enumerate(starts[0]):
            for j, column in enumerate(starts[1]):
                block = slice(row, row + rows), slice(column, column + columns)
                scales[i, j] = tensor[block].float().abs().max() / 448
                codes[block] = (tensor[block].float() / scales[i, j]).to(torch.float8_e4m3fn).float()
                meant[block] = codes[block] * scales[i, j]
        parts = {"": codes.to(torch.float8_e4m3fn), ending: scales.squeeze() if scales.numel() == 1 else scales}
        return parts | ({"_input_scale": torch.ones(())} if scales.numel() == 1 else {}), meant

    return encode, settings


def in_mxfp4():
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    def encode(name, tensor):
        if ".experts." not in name:
            return None
        experts, inputs, outputs = tensor.shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(121, 125, blocks.shape[:3], dtype=torch.uint8)
        return {"_blocks": blocks, "_scales": scales}, convert_moe_packed_tensors(blocks, scales, dtype=tensor.dtype)

    return encode, {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}
