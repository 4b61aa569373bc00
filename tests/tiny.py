"""Tiny random models, a byte tokenizer and rows to train them on."""

import json
import random

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

VOCABULARY = 260
POSITIONS = 512
WINDOW = 6
TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
_SMALL = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": POSITIONS,
    "bos_token_id": None,
    "eos_token_id": 0,
    "pad_token_id": None,
}
_GROUPED = {**_SMALL, "num_key_value_heads": 2}
_MIXED = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_DELTA = {
    "head_dim": 16,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_LATENT = {"num_key_value_heads": 4, "kv_lora_rank": 12, "qk_nope_head_dim": 8, "qk_rope_head_dim": 4, "v_head_dim": 8}

ARCHITECTURES = {
    "llama": lambda: transformers.LlamaConfig(**_GROUPED, tie_word_embeddings=True),
    "qwen3": lambda: transformers.Qwen3Config(**_GROUPED, head_dim=8),
    "mistral": lambda: transformers.MistralConfig(**_GROUPED, sliding_window=WINDOW),
    "qwen2_moe": lambda: transformers.Qwen2MoeConfig(
        **_GROUPED,
        **_MIXED,
        use_sliding_window=True,
        num_experts=4,
        num_experts_per_tok=2,
        moe_intermediate_size=16,
        shared_expert_intermediate_size=16,
    ),
    "gemma2": lambda: transformers.Gemma2Config(
        **_GROUPED,
        **_MIXED,
        head_dim=8,
        query_pre_attn_scalar=8,
        attn_logit_softcapping=1.5,
        final_logit_softcapping=2.0,
    ),
    "granite": lambda: transformers.GraniteConfig(
        **_GROUPED, logits_scaling=3.0, attention_multiplier=0.5, embedding_multiplier=2.0, residual_multiplier=0.7
    ),
    "phi3": lambda: transformers.Phi3Config(
        **_GROUPED,
        original_max_position_embeddings=40,
        rope_parameters={
            "rope_type": "longrope",
            "rope_theta": 10000.0,
            "short_factor": [1.0, 1.1, 1.2, 1.3],
            "long_factor": [2.0, 4.0, 6.0, 8.0],
            "original_max_position_embeddings": 40,
        },
    ),
    "gpt2": lambda: transformers.GPT2Config(
        vocab_size=VOCABULARY, n_embd=32, n_layer=2, n_head=4, n_positions=POSITIONS, bos_token_id=0, eos_token_id=0
    ),
    "gpt_neox": lambda: transformers.GPTNeoXConfig(**_SMALL),
    "opt": lambda: transformers.OPTConfig(**_SMALL, ffn_dim=48, word_embed_proj_dim=16),
    "qwen3_5": lambda: transformers.Qwen3_5TextConfig(**_GROUPED, **_DELTA),
    "gemma3": lambda: transformers.Gemma3Config(
        text_config={**_GROUPED, **_MIXED, "head_dim": 8, "query_pre_attn_scalar": 8},
        vision_config={**_VISION, "image_size": 8, "patch_size": 4},
        mm_tokens_per_image=4,
        image_token_index=VOCABULARY + 10,
    ),
}

_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
# Sinks, chunks with a temperature that rises with the position, and latent attention.
OTHER_ATTENTION = {
    "gpt_oss": lambda: transformers.GptOssConfig(
        **_GROUPED, **_MIXED, **_EXPERTS, head_dim=8, rope_parameters={"rope_type": "default", "rope_theta": 10000.0}
    ),
    "llama4": lambda: transformers.Llama4TextConfig(
        **_GROUPED,
        **_EXPERTS,
        head_dim=8,
        intermediate_size_mlp=48,
        no_rope_layers=[1, 0],
        attention_chunk_size=16,
        floor_scale=7,
        attn_scale=0.5,
    ),
    "deepseek_v3": lambda: transformers.DeepseekV3Config(
        **_SMALL,
        **_LATENT,
        q_lora_rank=16,
        first_k_dense_replace=1,
        moe_intermediate_size=16,
        n_routed_experts=4,
        num_experts_per_tok=2,
        n_group=1,
        topk_group=1,
    ),
}

_MAMBA = {"mamba_n_heads": 4, "mamba_n_groups": 2, "mamba_d_state": 6, "mamba_chunk_size": 8}
_ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
_DELTA_WITH_EXPERTS = {**_GROUPED, **_DELTA, **_ROUTED, "num_experts": 4, "shared_expert_intermediate_size": 16}
# Besides Qwen3.5: the gated delta rule, Kimi's with a decay for each channel, Mamba-2, and convolutions alone.
HYBRIDS = {
    "qwen3_5_moe": lambda: transformers.Qwen3_5MoeTextConfig(**_DELTA_WITH_EXPERTS),
    "qwen3_next": lambda: transformers.Qwen3NextConfig(**_DELTA_WITH_EXPERTS),
    "olmo_hybrid": lambda: transformers.OlmoHybridConfig(**_GROUPED, layer_types=_DELTA["layer_types"]),
    "kimi_linear": lambda: transformers.KimiLinearConfig(
        **_SMALL,
        **_ROUTED,
        **_LATENT,
        num_local_experts=4,
        layer_types=_DELTA["layer_types"],
        mlp_layer_types=["dense", "sparse"],
        linear_head_dim=8,
        linear_num_heads=2,
    ),
    "lfm2": lambda: transformers.Lfm2Config(
        **_GROUPED, layer_types=["conv", "full_attention"], conv_bias=True, block_auto_adjust_ff_dim=False
    ),
    "nemotron_h": lambda: transformers.NemotronHConfig(
        **_GROUPED | {"num_hidden_layers": 4},
        **_ROUTED,
        layers_block_type=["linear_attention", "moe", "full_attention", "mlp"],
        head_dim=8,
        ssm_state_size=6,
        mamba_num_heads=4,
        mamba_head_dim=8,
        n_groups=2,
        chunk_size=8,
        n_routed_experts=4,
        moe_shared_expert_intermediate_size=16,
    ),
    "falcon_h1": lambda: transformers.FalconH1Config(**_GROUPED, **_MAMBA, mamba_d_ssm=32),
    "granitemoehybrid": lambda: transformers.GraniteMoeHybridConfig(
        **_GROUPED, **_MAMBA, **_EXPERTS, layer_types=_DELTA["layer_types"], shared_intermediate_size=16
    ),
    "mamba2": lambda: transformers.Mamba2Config(
        vocab_size=VOCABULARY, hidden_size=16, num_hidden_layers=2, num_heads=4, head_dim=8, state_size=6, n_groups=2
    ),
}


def gemma4_config():
    """The shape of Gemma 4 E2B's language model, which has a second embedding for its layers."""
    per_layer = {"vocab_size_per_layer_input": VOCABULARY, "hidden_size_per_layer_input": 8}
    return transformers.Gemma4TextConfig(**_GROUPED, **_MIXED, **per_layer, head_dim=8, global_head_dim=8)


def tiny_model(architecture="llama", seed=0, config=None, auto=transformers.AutoModelForCausalLM):
    """Attention matters, a recurrent state lasts, and the norms and biases are not at their defaults."""
    torch.manual_seed(seed)
    config = config or (ARCHITECTURES | OTHER_ATTENTION | HYBRIDS)[architecture]()
    model = auto.from_config(config, attn_implementation="eager")
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("A_log"):
                parameter.uniform_(-4, -1)
            elif name.endswith("dt_bias"):
                parameter.uniform_(-1, 1)
            elif parameter.dim() > 1:
                parameter.normal_(0, 0.2)
            else:
                parameter.add_(0.1 * torch.randn_like(parameter))
    return model.eval()


def tiny_tokenizer(template=TEMPLATE):
    """One token a byte, after <|end|> (0), <|start|> (1) and two spare ones."""
    specials = ["<|end|>", "<|start|>", "<|spare1|>", "<|spare2|>"]
    vocabulary = {token: index for index, token in enumerate(specials + sorted(pre_tokenizers.ByteLevel.alphabet()))}
    core = Tokenizer(models.BPE(vocabulary, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(specials)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|end|>", chat_template=template)


def save_tiny_model(folder, architecture="llama", *, template=TEMPLATE, dtype=torch.float32, seed=0, config=None):
    transformers.logging.disable_progress_bar()
    tiny_model(architecture, seed, config).to(dtype).save_pretrained(folder)
    tiny_tokenizer(template).save_pretrained(folder)
    return str(folder)


def save_tiny_reward_model(folder, *, template=TEMPLATE):
    save_tiny_model(folder, template=template)
    scorer = transformers.LlamaForSequenceClassification.from_pretrained(folder, num_labels=1, pad_token_id=2)
    scorer.score.weight.data.normal_()
    scorer.save_pretrained(folder)
    return str(folder)


def conversations(count, seed=0):
    """Rows of very unequal length, some with two exchanges or a system turn. No two share a prompt."""
    generator = random.Random(seed)
    words = ["red", "green", "blue", "one", "two", "three", "cat", "dog", "sun", "rain"]

    def text():
        return " ".join(generator.choices(words, k=generator.choice([1, 1, 2, 3, 14])))

    rows = []
    for number in range(count):
        turns = [("system", "Answer in plain words.")] * (number % 3 == 0)
        turns += [("user", f"{number} {text()}"), ("assistant", text())]
        turns += [("user", text()), ("assistant", text())] * (number % 4 == 1)
        rows.append({"messages": [{"role": role, "content": content} for role, content in turns]})
    return rows


def pairs(count, seed=0):
    """In turn with a prompt as text, with a prompt as messages, and as two whole conversations."""
    rows, others = [], conversations(count, seed + 1000)
    for number, row in enumerate(conversations(count, seed)):
        *prompt, chosen = row["messages"]
        rejected = {"role": "assistant", "content": others[number]["messages"][-1]["content"] + " no"}
        if len(prompt) == 1:
            rows.append({"prompt": prompt[0]["content"], "chosen": chosen["content"], "rejected": rejected["content"]})
        elif number % 2:
            rows.append({"prompt": prompt, "chosen": [chosen], "rejected": [rejected]})
        else:
            rows.append({"chosen": [*prompt, chosen], "rejected": [*prompt, rejected]})
    return rows


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def read_metrics(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
