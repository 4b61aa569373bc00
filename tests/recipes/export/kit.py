"""Tiny models of the families whose exports are hard to load, and the losses that a run on them must report."""

import json
import re

import torch
import torch.nn.functional as F
import transformers

from tests.recipes.rendering import rendered
from tests.tiny import ARCHITECTURES, VOCABULARY, conversations, pairs, save_tiny_model, tiny_tokenizer

TEXT = {
    "vocab_size": VOCABULARY, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 16,
    "num_attention_heads": 4, "num_key_value_heads": 2, "bos_token_id": None, "eos_token_id": 0, "pad_token_id": None,
}  # fmt: skip
_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_PATCHES = {**_VISION, "image_size": 8, "patch_size": 4}
CONFIGS = {
    "qwen3_5": lambda: transformers.Qwen3_5Config(
        text_config=ARCHITECTURES["qwen3_5"]().to_dict(),
        vision_config={"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32},
    ),
    "llama4": lambda: transformers.Llama4Config(
        text_config={**TEXT, "intermediate_size_mlp": 64, "num_local_experts": 2},
        vision_config={**_PATCHES, "vision_output_dim": 16, "projector_input_dim": 16, "projector_output_dim": 16},
    ),
    "llama4 text": lambda: transformers.Llama4TextConfig(**TEXT, intermediate_size_mlp=64, num_local_experts=2),
    "mistral3": lambda: transformers.Mistral3Config(
        text_config={**TEXT, "model_type": "mistral"},
        vision_config={**_PATCHES, "model_type": "pixtral", "head_dim": 8},
        image_token_index=VOCABULARY + 10,
    ),
    "llava": lambda: transformers.LlavaConfig(
        text_config={**TEXT, "model_type": "llama"}, vision_config=_PATCHES, image_token_index=VOCABULARY + 10
    ),
    "glm4_moe": lambda: transformers.Glm4MoeConfig(
        **TEXT, n_routed_experts=2, num_experts_per_tok=1, moe_intermediate_size=16, num_nextn_predict_layers=1
    ),
    "wide llama": lambda: transformers.LlamaConfig(**TEXT),
    "mamba": lambda: transformers.MambaConfig(vocab_size=VOCABULARY, hidden_size=16, num_hidden_layers=1, state_size=4),
}


def save_source(folder, family, dtype=torch.float32):
    """A model with all its towers, as its publisher saves it."""
    if family not in CONFIGS:
        return save_tiny_model(folder, family, dtype=dtype)
    torch.manual_seed(0)
    config = CONFIGS[family]()
    auto = transformers.AutoModelForImageTextToText if config.sub_configs else transformers.AutoModelForCausalLM
    model = auto.from_config(config)
    for parameter in model.parameters():
        if parameter.dim() > 1:
            torch.nn.init.normal_(parameter, 0, 0.2)
    model.to(dtype).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return str(folder)


def change_json(path, **settings):
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


def python_blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S)


def follow_card(folder, block=0):
    """Run a snippet of an export's card, and give the model and the tokenizer that it has loaded."""
    names = {"__name__": __name__}
    code = python_blocks(folder / "README.md")[block]
    exec(code.replace("PATH", str(folder)).replace("max_new_tokens=64", "max_new_tokens=2"), names)
    return names["model"], names["tokenizer"]


@torch.no_grad()
def held_out_loss(model, tokenizer):
    """What `sft` reports on the held-out rows of `Runs`: the mean over the replies and their end tokens."""
    losses = []
    for row in conversations(29, seed=1)[22:]:
        for turn, message in enumerate(row["messages"]):
            if message["role"] == "assistant":
                prompt = tokenizer.apply_chat_template(row["messages"][:turn], add_generation_prompt=True)["input_ids"]
                reply = tokenizer.encode(message["content"] + "<|end|>")
                logits = model(input_ids=torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1]
                losses.append(F.cross_entropy(logits.float(), torch.tensor(reply), reduction="none"))
    return torch.cat(losses).mean().item()


@torch.no_grad()
def held_out_pair_loss(model, tokenizer):
    """What `reward` reports."""
    sides = [rendered(row, side)[0] for row in pairs(29, seed=1)[22:] for side in ("chosen", "rejected")]
    chosen, rejected = torch.cat([model(input_ids=ids[None]).logits for ids in sides]).view(-1, 2).unbind(1)
    return -F.logsigmoid(chosen - rejected).mean().item()
