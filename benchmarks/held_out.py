"""A saved model's results on held-out rows, by transformers' own forward pass, so that all trainers have one judge."""

from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

DPO_BETA = 0.1
Row = dict[str, list[dict[str, str]]]


def token_losses(folder: Any, rows: list[Row]) -> list[float]:
    """Each completion's loss, scaled so that the mean over the rows is the mean over their tokens."""
    found = _log_probs(folder, [(row["prompt"], row["completion"]) for row in rows])
    length = np.mean([len(each) for each in found])
    return [-float(each.sum()) / length for each in found]


def log_prob_margins(folder: Any, rows: list[Row]) -> list[float]:
    found = _log_probs(folder, [(row["prompt"], row[side]) for row in rows for side in ("chosen", "rejected")])
    return [float(chosen.sum() - rejected.sum()) for chosen, rejected in zip(found[::2], found[1::2], strict=True)]


@torch.no_grad()
def score_margins(folder: Any, rows: list[Row]) -> np.ndarray:
    model = AutoModelForSequenceClassification.from_pretrained(folder, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(folder)

    def score(turns: list[dict[str, str]]) -> float:
        return float(model(**tokenizer.apply_chat_template(turns, return_tensors="pt")).logits)

    return np.array([score(row["prompt"] + row["chosen"]) - score(row["prompt"] + row["rejected"]) for row in rows])


def ranking(margins: np.ndarray) -> dict[str, list[float]]:
    """Each pair's Bradley-Terry loss, and whether it is ranked rightly. A tie counts half."""
    return {"loss": np.logaddexp(0, -margins).tolist(), "right": ((1 + np.sign(margins)) / 2).tolist()}


@torch.no_grad()
def _log_probs(folder: Any, conversations: list[tuple[list, list]]) -> list[torch.Tensor]:
    """Of each reply's tokens, up to its stop token. Trainers differ on what follows that, and no user ever sees it."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    found = []
    for prompt, reply in conversations:
        start = len(tokenizer.apply_chat_template(prompt, add_generation_prompt=True)["input_ids"])
        ids = tokenizer.apply_chat_template(prompt + reply)["input_ids"]
        ids = torch.tensor(ids[: ids.index(tokenizer.eos_token_id, start) + 1])
        logits = model(ids[None, :-1], logits_to_keep=len(ids) - start).logits[0]
        found.append(logits.log_softmax(1).gather(1, ids[start:, None]))
    return found
