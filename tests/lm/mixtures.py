"""Tiny mixtures of experts, one for each way in which transformers lays experts and routers out."""

import torch
import transformers

from instep.lm.hf.nf4 import Quantizer
from instep.lm.lora.inject import add_adapters
from instep.lm.lora.targets import expert_weights
from tests.tiny import VOCABULARY, tiny_model

_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "pad_token_id": None,
}
_PLAIN = {**_SIZES, "head_dim": 8, "num_experts_per_tok": 2}
_SIGMOID = {"n_routed_experts": 6, "moe_intermediate_size": 16, "n_group": 1, "topk_group": 1}
MIXTURES = {
    "qwen3_moe": lambda: transformers.Qwen3MoeConfig(**_PLAIN, num_experts=6, moe_intermediate_size=16),
    "gpt_oss": lambda: transformers.GptOssConfig(**_PLAIN, num_local_experts=6),
    "llama4": lambda: transformers.Llama4TextConfig(**_PLAIN, num_local_experts=6, intermediate_size_mlp=48),
    "glm4_moe": lambda: transformers.Glm4MoeConfig(**_PLAIN, **_SIGMOID, first_k_dense_replace=1),
    "gemma4": lambda: transformers.Gemma4TextConfig(
        **_SIZES,
        head_dim=8,
        global_head_dim=8,
        hidden_size_per_layer_input=0,
        enable_moe_block=True,
        num_experts=6,
        top_k_experts=2,
        moe_intermediate_size=16,
    ),
    "nemotron_h": lambda: transformers.NemotronHConfig(
        **{name: size for name, size in _PLAIN.items() if name != "num_hidden_layers"},
        **_SIGMOID,
        layers_block_type=["attention", "moe"],
        moe_shared_expert_intermediate_size=16,
        moe_latent_size=24,
    ),
}


def mixture(family, method="full", *, config=None, rank=3):
    """Its own forward loops over the experts. Adapters are far from zero."""
    model = tiny_model(config=config or MIXTURES[family]())
    model.set_experts_implementation("eager")
    stacks = {}
    for name in expert_weights(model):
        owner, _, attribute = name.rpartition(".")
        stacks.setdefault(model.get_submodule(owner), []).append(attribute)
    if method != "full":
        add_adapters(model, rank, 5, (), seed=0)
        for parameter in filter(lambda parameter: parameter.requires_grad, model.parameters()):
            torch.nn.init.normal_(parameter, 0, 0.1)
    if method == "qlora":
        Quantizer(stacks, double=False).pack(model)
    return model


def scaled_mixture(family, method):
    """In the proportions of a real one, where the experts hold most weights and make most activations."""
    sizes = {"vocab_size": 256, "hidden_size": 64, "num_hidden_layers": 4, "num_attention_heads": 4, "head_dim": 16}
    sizes |= {"num_key_value_heads": 1, "num_local_experts": 32, "num_experts_per_tok": 4}
    config = {
        "qwen3_moe": lambda: transformers.Qwen3MoeConfig(**sizes, moe_intermediate_size=48),
        "gpt_oss": lambda: transformers.GptOssConfig(**sizes, intermediate_size=64),
        "glm4_moe": lambda: transformers.Glm4MoeConfig(**sizes, moe_intermediate_size=48, first_k_dense_replace=0),
    }[family]()
    return mixture(family, method, config=config, rank=2)
