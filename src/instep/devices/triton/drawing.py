"""Draws one token from each row of logits in one launch, with the noise and the results of `ops.drawing`.

A program reads its row once for the softmax and once for the draw, and once more for each check of top-p. It writes
nothing but its result.
"""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from instep.devices.ops import drawing
from instep.devices.ops.attention import Send

_BLOCK = tl.constexpr(drawing.BLOCK)
_TILE = tl.constexpr(drawing.BLOCK**2)
_LOWEST = tl.constexpr(-3e38)


def draw(logits: Tensor, scores: Tensor, draws: np.ndarray, send: Send) -> Tensor:
    """See `ops.drawing.draw`."""
    rows, vocabulary = logits.shape
    floors = drawing.top_k_floors(scores, draws, send)
    wholes = send(torch.from_numpy(np.column_stack([draws["seed"], draws["number"]])))
    reals = send(torch.from_numpy(np.column_stack([draws["temperature"], draws["top_p"]])))
    out = logits.new_empty((rows, 2), dtype=torch.float32)
    _draw[(rows,)](
        *(logits.contiguous(), None if scores is logits else scores.contiguous()),
        *(reals if floors is None else floors.float().contiguous(), wholes, reals, out, int(floors is not None)),
        *(vocabulary, triton.next_power_of_2(triton.cdiv(vocabulary, drawing.BLOCK**3))),
        num_warps=8,
    )
    return out


@triton.jit
def _splitmix64(bits):
    bits += 0x9E3779B97F4A7C15
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
    return bits ^ (bits >> 31)


@triton.jit
def _gumbel_max(mass, stream, level: tl.constexpr):
    """An index drawn in proportion to `mass`, with that level's noise."""
    bits = _splitmix64(stream + _splitmix64((tl.arange(0, mass.shape[0]) + level * _BLOCK).to(tl.uint64)))
    uniform = ((bits >> 12).to(tl.float64) + 0.5) / 4503599627370496.0
    return tl.argmax(mass / -tl.log(uniform).to(tl.float32), 0)


@triton.jit
def _part(matrix, index):
    return tl.sum(tl.where(tl.arange(0, matrix.shape[0])[:, None] == index, matrix, 0.0), 0)


@triton.jit
def _softmax_terms(row, temperature, VOCABULARY: tl.constexpr):
    """The row's highest value, the first token that has it, and the sum of the masses that are relative to it."""
    peaks, totals = tl.full([_TILE], _LOWEST, tl.float32), tl.zeros([_TILE], tl.float32)
    starts, lanes = tl.zeros([_TILE], tl.int32), tl.arange(0, _TILE)
    for start in tl.range(0, VOCABULARY, _TILE, num_stages=3):
        values = tl.load(row + start + lanes, start + lanes < VOCABULARY, float("-inf")).to(tl.float32)
        higher, lesser = values > peaks, tl.exp(-tl.abs(values - peaks) * (1 / temperature))
        totals = tl.where(higher, totals * lesser + 1, totals + lesser)
        peaks, starts = tl.where(higher, values, peaks), tl.where(higher, start, starts)
    peak = tl.max(peaks, 0)
    token = tl.min(tl.where(peaks == peak, starts + lanes, VOCABULARY - 1), 0)
    # An infinite peak gives NaN, as a NaN does.
    return peak, token, tl.sum(totals * tl.exp((peaks - peak) / temperature), 0)


@triton.jit
def _masses(row, tile, peak, temperature, floor, above, VOCABULARY: tl.constexpr):
    """(blocks, tokens in a block): the masses of one tile's tokens that are candidates."""
    tokens = tile * _TILE + tl.arange(0, _BLOCK)[:, None] * _BLOCK + tl.arange(0, _BLOCK)[None, :]
    values = tl.load(row + tokens, tokens < VOCABULARY, float("-inf")).to(tl.float32)
    return tl.where((values >= floor) & (values > above), tl.exp((values - peak) * (1 / temperature)), 0.0)


@triton.jit(do_not_specialize=["has_floors"])
def _draw(logits, scores, floors, wholes, reals, out, has_floors, VOCABULARY: tl.constexpr, GROUPS: tl.constexpr):
    """A token is drawn in four levels: a group of tiles, a tile of blocks, a block, and a token."""
    index = tl.program_id(0).to(tl.int64)
    setting, top_p = tl.load(reals + 2 * index), tl.load(reals + 2 * index + 1)
    temperature = tl.where(setting == 0, 1.0, setting)
    logits += index * VOCABULARY
    peak, token, total = _softmax_terms(logits, temperature, VOCABULARY)
    if scores is None:
        row, top = logits, peak
    else:
        row = scores + index * VOCABULARY
        top, token, _ = _softmax_terms(row, temperature, VOCABULARY)

    floor = tl.load(floors + index, has_floors != 0, float("-inf"))
    seed, number = tl.load(wholes + 2 * index).to(tl.uint64), tl.load(wholes + 2 * index + 1)
    tiles = tl.arange(0, GROUPS)[:, None] * _BLOCK + tl.arange(0, _BLOCK)[None, :]
    above, nucleus = tl.full([], float("-inf"), tl.float32), tl.zeros([], tl.float32)
    attempt, again = tl.zeros([], tl.int64), setting != 0
    while again:
        sums = tl.zeros([GROUPS, _BLOCK], tl.float32)
        for tile in tl.range(0, (VOCABULARY + _TILE - 1) // _TILE, num_stages=3):
            masses = _masses(row, tile, top, temperature, floor, above, VOCABULARY)
            sums = tl.where(tiles == tile, tl.sum(tl.sum(masses, 1), 0), sums)
        left = tl.sum(tl.sum(sums, 1), 0)
        nucleus = tl.where(attempt == 0, left * top_p, nucleus)
        # The last token was outside the nucleus if the likelier ones, which are the candidates now, fill it.
        again = (left >= nucleus) & (left > 0)
        if again:
            stream = _splitmix64(seed ^ _splitmix64((number << 32 | attempt).to(tl.uint64)))
            group = _gumbel_max(tl.sum(sums, 1), stream, 3)
            chosen = group * _BLOCK + _gumbel_max(_part(sums, group), stream, 2)
            candidates = _masses(row, chosen, top, temperature, floor, above, VOCABULARY)
            block = _gumbel_max(tl.sum(candidates, 1), stream, 1)
            token = (chosen * _BLOCK + block) * _BLOCK + _gumbel_max(_part(candidates, block), stream, 0)
            token = tl.minimum(token, VOCABULARY - 1)
            above = tl.load(row + token).to(tl.float32)
        again = again & (top_p < 1) & (attempt < VOCABULARY)
        attempt += 1

    tl.store(out + 2 * index, token.to(tl.float32))
    tl.store(out + 2 * index + 1, (tl.load(logits + token).to(tl.float32) - peak) / temperature - tl.log(total))
