"""A task whose best reward is 1: digits after a question mark, and lower-case letters after an exclamation mark.

A policy that ignores its prompt can't get more than 0.5.
"""

import pytest

from tests.tiny import save_tiny_model, write_rows

TEMPLATE = "{% for m in messages %}{{ m.content }}{% if m.role == 'assistant' %}<|end|>{% endif %}{% endfor %}"
REWARD = """
def right_kind(prompts, replies, rows):
    return [sum(letter in row["wanted"] for letter in reply[:2]) / 2 for reply, row in zip(replies, rows)]
"""


@pytest.mark.parametrize("seed", [0, 1, 2])
def test_the_held_out_reward_nears_its_known_optimum(runs, seed):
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
