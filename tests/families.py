"""Checks each family of models from packing to export, and writes the manual's table: python -m tests.families

A family is a tiny random model in the form that its publisher saves. A result that is wrong raises. A fast path that a
family does not take is a "no" in the table.
"""

import re
import sys
import tempfile
import traceback
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors import safe_open

import instep
from instep.data.tokenized.sequence import TokenSequence
from instep.engine.blocks import Stage, has_transform
from instep.lm.forward.tileable import is_mlp
from instep.lm.model import make_language_model
from instep.lm.sampling import Sampling, make_sampler
from tests import tiny
from tests.agreement import gradient_error
from tests.hearing import notices
from tests.lm.sampled import WARM, assert_log_probs, ids_of, requests
from tests.lm.steps import assert_agrees, plain_steps, sequences, tuned_steps
from tests.recipes.export import kit
from tests.recipes.runs import Runs, attempt

PAGE = Path(__file__).parent.parent / "docs/models.md"
COLUMNS = ("packed rows", "shared prompts", "fused layers", "decoder", "LoRA", "export")
_TABLE = re.compile(r"^\| family \|.*\n(?:\|.*\n)*", re.M)

_LLAMA3_ROPE = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}


def _with_towers(wrapper, text):
    """A multimodal config of `kit`'s around another language model."""
    return lambda: transformers.AutoConfig.for_model(**wrapper().to_dict() | {"text_config": text().to_dict()})


def _qwen3_5_moe():
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    return transformers.Qwen3_5MoeConfig(text_config=tiny.HYBRIDS["qwen3_5_moe"]().to_dict(), vision_config=vision)


def _gemma4():
    """As in E2B, the last layers use the keys and values of earlier ones."""
    layers = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
    per_layer = {"vocab_size_per_layer_input": tiny.VOCABULARY, "hidden_size_per_layer_input": 8}
    # Its scores are not scaled, so with larger heads a random model's own rounding passes 1e-5.
    heads = {"hidden_size": 32, "head_dim": 4, "global_head_dim": 8, "sliding_window": tiny.WINDOW}
    text = kit.TEXT | layers | per_layer | heads | {"num_kv_shared_layers": 2, "final_logit_softcapping": 3.0}
    return transformers.Gemma4Config(text_config=text | {"pad_token_id": 2})


def _phi4():
    """Phi-4-mini's longrope turns three quarters of a head. `test_same_step` has rows that switch its frequencies."""
    factors = {"short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5], "long_factor": [4.0] * 6}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "partial_rotary_factor": 0.75, **factors}
    return transformers.Phi3Config(**kit.TEXT, max_position_embeddings=8192, rope_parameters=rope)


FAMILIES = {
    "Llama 3": lambda: transformers.LlamaConfig(
        **kit.TEXT, rope_parameters={"rope_type": "llama3", "rope_theta": 5e5, **_LLAMA3_ROPE}
    ),
    "Llama 4": _with_towers(kit.CONFIGS["llama4"], tiny.OTHER_ATTENTION["llama4"]),
    "Qwen3": tiny.ARCHITECTURES["qwen3"],
    "Qwen3-MoE": lambda: transformers.Qwen3MoeConfig(
        **kit.TEXT, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=16
    ),
    "Qwen3-Next": tiny.HYBRIDS["qwen3_next"],
    "Qwen3.5": kit.CONFIGS["qwen3_5"],
    "Qwen3.5-MoE": _qwen3_5_moe,
    "Gemma 2": tiny.ARCHITECTURES["gemma2"],
    "Gemma 3": tiny.ARCHITECTURES["gemma3"],
    "Gemma 4": _gemma4,
    "gpt-oss": tiny.OTHER_ATTENTION["gpt_oss"],
    "DeepSeek-V3": tiny.OTHER_ATTENTION["deepseek_v3"],
    "GLM-4-MoE": lambda: transformers.Glm4MoeConfig(
        **kit.TEXT, n_routed_experts=4, num_experts_per_tok=2, moe_intermediate_size=16
    ),
    "Mistral": tiny.ARCHITECTURES["mistral"],
    "Mistral 3": kit.CONFIGS["mistral3"],
    "Phi-4": _phi4,
    "SmolLM3": lambda: transformers.SmolLM3Config(**kit.TEXT, no_rope_layers=[1, 0]),
    "LFM2": tiny.HYBRIDS["lfm2"],
    "Nemotron-H": tiny.HYBRIDS["nemotron_h"],
    "Granite 3": tiny.ARCHITECTURES["granite"],
    "Granite 4 H": tiny.HYBRIDS["granitemoehybrid"],
    "Falcon-H1": tiny.HYBRIDS["falcon_h1"],
    "Kimi Linear": tiny.HYBRIDS["kimi_linear"],
    "OLMo Hybrid": tiny.HYBRIDS["olmo_hybrid"],
    "Mamba-2": tiny.HYBRIDS["mamba2"],
    "Mamba": kit.CONFIGS["mamba"],
    "Qwen2-MoE": tiny.ARCHITECTURES["qwen2_moe"],
    "GPT-2": tiny.ARCHITECTURES["gpt2"],
    "GPT-NeoX": tiny.ARCHITECTURES["gpt_neox"],
    "OPT": tiny.ARCHITECTURES["opt"],
}


def model_of(family):
    config = FAMILIES[family]()
    is_multimodal = "text_config" in config.sub_configs
    auto = transformers.AutoModelForImageTextToText if is_multimodal else transformers.AutoModelForCausalLM
    return tiny.tiny_model(config=config, auto=auto)


def check(world, family, folder):
    """The family's cells in the table, by column."""
    make = partial(model_of, family)
    result = tuned_steps(world, make, 400)
    assert_agrees([result], make)
    assert gradient_error(result[0][0][1], plain_steps(make, shift=1)[0][1]) > 0.1

    policy = make_language_model(make(), None, world)
    fast_paths = policy.forward.fast_paths
    assert fast_paths == result[1] and fast_paths.chunked_head
    _edit_one_row(policy)
    packing = ["yes" if taken else "no" for taken in (fast_paths.packing, fast_paths.sharing)]
    cells = *packing, _fused(policy.model), _sample(policy, make()), _train_and_export(world, make(), folder), "yes"
    return dict(zip(COLUMNS, cells, strict=True))


@torch.no_grad()
def _edit_one_row(policy):
    """One of the two edited rows shares a prefix with three others."""
    batch = sequences(0)
    edited = list(batch)
    edited[1] = TokenSequence(np.array([4, 5, 6]), batch[1].weights)
    edited[4] = TokenSequence(np.r_[batch[4].ids[:14], 7, 8, 9], batch[4].weights)
    before, after = (policy.forward.log_probs(policy.model, policy.forward.load(rows)) for rows in (batch, edited))
    moved = [not torch.allclose(a, b, rtol=0, atol=1e-5) for a, b in zip(before, after, strict=True)]
    assert moved == [False, True, False, False, True, False, False]


def _fused(model):
    fused = [layer for layer in model.get_decoder().modules() if has_transform(layer, Stage.KERNELS)]
    kinds = {
        "linear": lambda layer: isinstance(layer, torch.nn.Linear),
        "MLP": is_mlp,
        "experts": lambda layer: type(layer).__name__.endswith("Experts"),
        "norms": lambda layer: type(layer).__name__.endswith("Norm"),
    }
    return ", ".join(name for name, is_one in kinds.items() if any(map(is_one, fused))) or "no"


def _sample(policy, plain):
    with notices() as said:
        sampler = make_sampler(policy)
    asked = requests((3, 29, 45), (1, 2, 1))
    settings = transformers.GenerationConfig(max_new_tokens=8, pad_token_id=0, eos_token_id=[tiny.VOCABULARY])
    prompts = [torch.tensor([request.prompt_ids]) for request in asked]
    greedy = [plain.generate(ids, generation_config=settings)[0, -8:].tolist() for ids in prompts]
    expected = [[ids] * request.count for ids, request in zip(greedy, asked, strict=True)]
    assert ids_of(sampler.sample(asked, Sampling(temperature=0, max_new_tokens=8))) == expected
    assert_log_probs(plain, asked, sampler.sample(asked, WARM), WARM.temperature, tolerance=1e-4)
    return "`generate`" if said else "fast"


def _train_and_export(world, model, folder):
    """A LoRA run's merged model and its adapter, each loaded as its card says, must give its held-out loss."""
    source, run = folder / "source", folder / "run"
    model.save_pretrained(source)
    tiny.tiny_tokenizer().save_pretrained(source)
    lora = {"model": str(source), "out": run, "lora_rank": 4, "lr": 0.02, "steps": 2, "warmup": 0}
    if error := attempt(world, Runs(folder, None).settings | lora).error:
        raise error
    first, *_, last = tiny.read_metrics(run)
    assert abs(first["eval_start_loss"] - last["eval_loss"]) > 1e-3
    for part in ("adapter", "model"):
        assert kit.held_out_loss(*kit.follow_card(run / part)) == pytest.approx(last["eval_loss"], rel=1e-5), part
    with safe_open(run / "adapter/adapter_model.safetensors", "pt") as adapter:
        names = adapter.keys()
    return "yes, experts too" if any(".experts." in name for name in names) else "yes"


def read_table():
    _, _, *rows = (line.strip("| ").split(" | ") for line in _TABLE.search(PAGE.read_text())[0].splitlines())
    return {family: dict(zip(COLUMNS, cells, strict=True)) for family, *cells in rows}


def write_table(table):
    rows = [("family", *COLUMNS), *((family, *cells.values()) for family, cells in table.items())]
    head, *lines = (f"| {' | '.join(row)} |\n" for row in rows)
    PAGE.write_text(_TABLE.sub(lambda _: head + "|---" * len(rows[0]) + "|\n" + "".join(lines), PAGE.read_text()))


def main():
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    table, failed = read_table(), []
    with instep.start("cpu") as world, tempfile.TemporaryDirectory() as scratch, pytest.MonkeyPatch.context() as patch:
        if not world.accelerator.layer_kernels().fuses:
            sys.exit("The table is that of the CPU's compiled kernels, which are not built here.")
        patch.setenv("INSTEP_CACHE", f"{scratch}/cache")
        for family in sys.argv[1:] or FAMILIES:
            try:
                with notices(), redirect_stdout(None):  # a card's code prints a reply
                    table[family] = check(world, family, Path(scratch, family))
                print(family, *table[family].values(), sep=" | ", flush=True)
            except Exception:
                failed.append(family)
                table.pop(family, None)
                print(family, "FAILED", traceback.format_exc(limit=-4), flush=True)
    write_table({family: table[family] for family in FAMILIES if family in table})
    sys.exit(f"Failed, and left out of the table: {', '.join(failed)}." if failed else 0)


if __name__ == "__main__":
    main()
