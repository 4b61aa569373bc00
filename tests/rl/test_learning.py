"""PPO and GRPO learn: all the way with settings for a tiny model, and measurably on their defaults."""

import pytest
import torch
import transformers

from tests.tiny import ARCHITECTURES, save_tiny_model, tiny_tokenizer, write_rows

TEMPLATE = "{% for m in messages %}{{ m.content }}{% if m.role == 'assistant' %}<|end|>{% endif %}{% endfor %}"
REWARD = """
def right_kind(prompts, replies, rows):
    return [sum(letter in row["wanted"] for letter in reply[:2]) / 2 for reply, row in zip(replies, rows)]
"""


@pytest.mark.parametrize("seed", [0, 1, 2])
def test_the_held_out_reward_nears_its_known_optimum(runs, seed):
    """Digits are wanted after a question mark, and letters after an exclamation mark. Ignoring the prompt earns 0.5."""
    kinds = {"?": "0123456789", "!": "abcdefghij"}
    rows = [{"prompt": f"{number}{mark}", "wanted": kinds[mark]} for number in range(160) for mark in kinds]
    (runs.folder / "task.py").write_text(REWARD)
    runs.settings = {
        "model": save_tiny_model(runs.folder / "model", template=TEMPLATE, seed=seed),
        "data": write_rows(runs.folder / "rows.jsonl", rows),
        "reward": f"{runs.folder / 'task.py'}:right_kind",
        "eval_share": 0.2,
        "eval_replies": 2,
        "max_new_tokens": 2,
        "batch_size": 128,
        "steps": 22,
        "lr": 0.01,
        "seed": seed,
        "precision": "fp32",
        "schedule": "constant",
        **({"kl_weight": 0.002, "unended_penalty": 0} if runs.command == "ppo" else {}),
    }
    lines = runs.finish("run")
    assert lines[0]["eval_start_reward"] < 0.15 and lines[-1]["eval_reward"] > 0.9
    assert runs.command == "grpo" or max(line["explained_variance"] for line in lines) > 0.1


def test_the_held_out_reward_rises_with_every_setting_of_the_algorithm_at_its_default(runs):
    """The default rate suits a pretrained model, whose logits are large. So this one's final norm is scaled up."""
    config = ARCHITECTURES["llama"]()
    config.hidden_size, config.head_dim, config.tie_word_embeddings = 64, 16, False
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(config)
    model.model.norm.weight.data *= 8
    for part in (model, tiny_tokenizer(TEMPLATE)):
        part.save_pretrained(runs.folder / "model")
    runs.settings = {
        "model": runs.folder / "model",
        "data": write_rows(runs.folder / "rows.jsonl", [{"prompt": f"{number}?"} for number in range(400)]),
        "reward": "regex:^[a-zA-Z]",
        "eval_share": 0.25,
        "eval_replies": 4,
        "max_new_tokens": 1,
        "steps": 30,
    }
    first, *_, last = runs.finish("run")
    assert last["eval_reward"] - first["eval_start_reward"] > {"grpo": 0.13, "ppo": 0.07}[runs.command]
