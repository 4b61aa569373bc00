"""A reward model's scores for given replies, or for a file of pairs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from instep.data.chat.tokenizer import load_tokenizer
from instep.data.config import DataConfig
from instep.data.prepare import prepare
from instep.data.prompts import Prompt
from instep.notices import notice
from instep.recipes.preference.pairs import longer_wins, sides, wins
from instep.rl.rewards.model import RewardModel
from instep.text import composed


@dataclass(frozen=True)
class ScoredPair:
    """The scores of the two sides of a pair."""

    origin: str
    chosen: float
    rejected: float


@dataclass(frozen=True)
class ScoredPairs:
    """All pairs' scores, with their accuracy, their mean margin and the accuracy of preferring the longer side."""

    pairs: list[ScoredPair]
    accuracy: float
    margin: float
    longer_wins: float


def score_replies(model: RewardModel, prompt: str, replies: Sequence[str]) -> list[float]:
    return model.score([Prompt.of_text(prompt).with_reply(composed(reply)) for reply in replies])


def score_pairs(model: RewardModel, config: DataConfig) -> ScoredPairs:
    """Score both sides of each pair. The pairs are read exactly as `instep reward` reads them."""
    prompting = model.prompting
    config = replace(config, system_prompt=prompting.system_prompt, template_args=prompting.template_args)
    tokenizer = load_tokenizer(model.source, config, date=prompting.date)
    data = prepare(config, tokenizer, seed=0, kind="pairs")
    for text in data.notices:
        notice(text)
    rows = data.train
    scores = torch.tensor(model.score_ids([side.ids for side in sides(rows, range(len(rows)))])).view(-1, 2)
    pairs = [ScoredPair(rows.origin(index), *both) for index, both in enumerate(scores.tolist())]
    margins = scores[:, 0] - scores[:, 1]
    return ScoredPairs(pairs, float(wins(margins).mean()), float(margins.mean()), longer_wins(rows, tokenizer))
