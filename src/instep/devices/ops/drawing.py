"""Draws one token from each row of logits, on any device and without sorting.

Tokens are drawn by the Gumbel-max trick, in its exponential form: argmax(p / E) with E ~ Exp(1) is argmax(log p + G)
with the Gumbel noise G = -log E. Rounding changes the result only in a near tie. One uniform number along the
cumulative distribution would be cheaper, but there rounding shifts the edges of all the unlikely tokens, and replies
would depend on who shares the batch.
"""

import math
from itertools import count

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from instep.devices.ops.attention import Send

BLOCK = 64
"""A block of tokens is drawn first, then a token in it. So 192 random numbers serve a vocabulary of 262,144."""

DRAW = np.dtype([("seed", "i8"), ("number", "i8"), ("top_k", "i8"), ("temperature", "f4"), ("top_p", "f4")])
"""How one row is drawn. The seed and the draw's number decide its noise. Temperature 0 takes the highest score."""


def draw(logits: Tensor, scores: Tensor, draws: np.ndarray, send: Send) -> Tensor:
    """(rows, 2): a token drawn by `scores`, and its log-probability by `logits`. fp32 holds any token id exactly.

    `scores` may be `logits` itself. `draws` has a `DRAW` for each row. Logits that are not finite give NaN.
    """
    greedy = draws["temperature"] == 0
    temperatures = np.where(greedy, np.float32(1), draws["temperature"])
    divisors = None if (temperatures == 1).all() else _column(temperatures, send)

    def tempered(values: Tensor) -> Tensor:
        return (values.float() if divisors is None else values.float() / divisors).log_softmax(1)

    log_probs = tempered(logits)
    weights = log_probs if scores is logits else tempered(scores)
    if greedy.all():
        tokens = weights.argmax(1, keepdim=True)
    else:
        tokens = _random_tokens(weights, draws, send)
        if greedy.any():
            tokens = torch.where(_column(greedy, send), weights.argmax(1, keepdim=True), tokens)
    return torch.cat([tokens.float(), log_probs.gather(1, tokens)], dim=1)


def top_k_floors(scores: Tensor, draws: np.ndarray, send: Send) -> Tensor | None:
    """(rows, 1): the lowest score that each row's top-k keeps. None if all rows keep everything."""
    counts = np.where(draws["top_k"] < scores.shape[1], draws["top_k"], 0)
    if not counts.any():
        return None
    highest = scores.topk(int(counts.max())).values
    if (counts == counts[0]).all():
        return highest[:, -1:]
    return F.pad(highest, (1, 0), value=-math.inf).gather(1, _column(counts, send))


def _random_tokens(log_probs: Tensor, draws: np.ndarray, send: Send) -> Tensor:
    """One token for each row, under top-k and top-p. (rows, vocabulary) gives (rows, 1).

    Top-p is rejection sampling. A token is outside the nucleus if likelier ones fill it. Those then hold the whole
    nucleus, so drawing again among them is exact, and about halves what is left outside.
    """
    vocabulary = log_probs.shape[1]
    mass = log_probs.exp()
    if (floors := top_k_floors(log_probs, draws, send)) is not None:
        mass.mul_(log_probs >= floors)

    def attempt(number: int) -> Tensor:
        noise = send(torch.from_numpy(_noise(draws, _levels(vocabulary), number)))
        return _gumbel_max(mass, noise).clamp_(max=vocabulary - 1)

    tokens = attempt(0)
    if (draws["top_p"] == 1).all():
        return tokens
    shares = _column(np.where(draws["top_p"] == 1, np.float32("inf"), draws["top_p"]), send)
    nucleus = (mass.sum(1, keepdim=True) * shares).clamp(min=torch.finfo(torch.float32).tiny)
    for number in count(1):
        mass.mul_(mass > mass.gather(1, tokens))
        outside = mass.sum(1, keepdim=True) >= nucleus
        if not outside.any():
            break
        tokens = torch.where(outside, attempt(number), tokens)
    return tokens


def _column(values: np.ndarray, send: Send) -> Tensor:
    return send(torch.from_numpy(values[:, None]))


def _levels(vocabulary: int) -> int:
    """How many draws among `BLOCK` candidates it takes to reach one token."""
    return 1 if vocabulary <= BLOCK else 1 + _levels(math.ceil(vocabulary / BLOCK))


def _gumbel_max(mass: Tensor, noise: Tensor) -> Tensor:
    """An index drawn in proportion to `mass`. (rows, candidates) and (rows, levels, BLOCK) give (rows, 1)."""
    if mass.shape[1] <= BLOCK:
        return (mass / noise[:, 0, : mass.shape[1]]).argmax(1, keepdim=True)
    padding = -mass.shape[1] % BLOCK
    blocks = (F.pad(mass, (0, padding)) if padding else mass).unflatten(1, (-1, BLOCK))
    block = _gumbel_max(blocks.sum(2), noise[:, 1:])
    return block * BLOCK + _gumbel_max(blocks.gather(1, block[:, :, None].expand(-1, 1, BLOCK))[:, 0], noise)


def _noise(draws: np.ndarray, levels: int, attempt: int) -> np.ndarray:
    """The Gumbel noise, as Exp(1) numbers. They are a hash of seed and number, and so the same on every device."""
    seeds, numbers = draws["seed"].astype(np.uint64), (draws["number"] << 32 | attempt).astype(np.uint64)
    streams = _splitmix64(seeds ^ _splitmix64(numbers))
    bits = _splitmix64(streams[:, None] + _splitmix64(np.arange(levels * BLOCK, dtype=np.uint64)))
    uniform = ((bits >> np.uint64(12)).astype(np.float64) + 0.5) / 2**52
    return -np.log(uniform).astype(np.float32).reshape(len(draws), levels, BLOCK)


def _splitmix64(bits: np.ndarray) -> np.ndarray:
    """SplitMix64's step: a one-to-one map after which neighbouring numbers look unrelated."""
    bits = bits + np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))
