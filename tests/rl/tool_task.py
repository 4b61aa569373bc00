"""A task that can't be solved without its tool: name the letter in a safe. Guessing is right one time in four.

`settings(folder, save_start(folder))` are those of a GRPO run whose `eval_reward` goes from below 0.65 to above 0.85.
"""

import random

import torch
import torch.nn.functional as F
import transformers

from tests.tiny import ARCHITECTURES, tiny_tokenizer, write_rows

LETTERS = "WXYZ"
TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }};{% endfor %}"
    "{% for m in messages %}<|start|>{{ m.role[0] }}{{ m.content }}"
    "{% for c in m.tool_calls or [] %}call:{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}"
    "<|end|>{% endfor %}{% if add_generation_prompt %}<|start|>a{% endif %}"
)
SAFE = '''
class Safe:
    def reset(self, answer, **row):
        self.letter = answer

    def peek(self) -> str:
        """Look into the safe."""
        return self.letter
'''
_STEPS = 90
_CALL = {"type": "function", "function": {"name": "peek", "arguments": {}}}


def rows(count, seed=0):
    generator = random.Random(seed)
    return [{"prompt": f"{number:03}", "answer": generator.choice(LETTERS)} for number in range(count)]


def save_start(folder):
    """A model that knows how a call is written. It makes one a third of the time, and otherwise guesses."""
    generator, tokenizer = random.Random(0), tiny_tokenizer(TEMPLATE)
    torch.manual_seed(0)
    config = ARCHITECTURES["llama"]()
    config.initializer_range = 0.2
    model = transformers.LlamaForCausalLM(config)

    def examples(calls):
        """Their tokens, and each one's weight. All that is not the last letter is easy to learn."""
        texts = []
        for _ in range(256):
            turns, letter = [{"role": "user", "content": f"{generator.randrange(1000):03}"}], generator.choice(LETTERS)
            turns += [
                {"role": "assistant", "content": "", "tool_calls": [_CALL]},
                {"role": "tool", "content": letter},
            ] * calls
            turns.append({"role": "assistant", "content": letter})
            texts.append(tokenizer.apply_chat_template(turns, [_CALL], tokenize=False))
        ids = torch.tensor(tokenizer(texts).input_ids)
        weights = (torch.arange(ids.shape[1]) >= len("peek;.u000..a")).float()
        if calls:
            weights[-2], weights[-7:-4] = 5, 0  # the result is not for the model to write
        return ids, weights

    kinds = [examples(0), examples(1)]
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), fused=True)
    for step in range(_STEPS):
        for (ids, weights), share in zip(kinds, (2, 1), strict=True):
            batch = ids[step * 8 % len(ids) :][:8]
            losses = F.cross_entropy(model(batch[:, :-1]).logits.mT, batch[:, 1:], reduction="none")
            (share * (losses @ weights[1:]).mean()).backward()
        optimizer.param_groups[0]["lr"] = 0.01 * min(1, 3 * (1 - step / _STEPS))
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder / "start")
    tokenizer.save_pretrained(folder / "start")
    return str(folder / "start")


def settings(folder, model, seed=0):
    (folder / "safe.py").write_text(SAFE)
    return {
        "model": model,
        "data": write_rows(folder / "safes.jsonl", rows(300)),
        "environment": f"{folder / 'safe.py'}:Safe",
        "reward": "exact",
        "eval_share": 0.2,
        "max_new_tokens": 16,
        "max_turns": 2,
        "tool_workers": 16,
        "batch_size": 32,
        "steps": 10,
        "lr": 0.0015,
        "schedule": "constant",
        "seed": seed,
        "precision": "fp32",
    }
