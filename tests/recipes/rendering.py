"""A side of a pair, as transformers renders it."""

import torch

from tests.tiny import tiny_tokenizer


def turns(side, role):
    return [{"role": role, "content": side}] if isinstance(side, str) else side


def rendered(row, side):
    """The ids, and where the reply begins. The template's last token, a newline, follows the reply's end."""
    messages, tokenizer = turns(row.get("prompt", []), "user") + turns(row[side], "assistant"), tiny_tokenizer()
    prompt = tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True)["input_ids"]
    return torch.tensor(tokenizer.apply_chat_template(messages)["input_ids"]), len(prompt)
