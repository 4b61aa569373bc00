"""The held-out split and the mixing of sources. Both depend on the rows' contents and the seed alone."""

import hashlib

import numpy as np
from numpy.typing import NDArray

from instep.errors import InputError

_DEFAULT_SHARE = 0.05
_DEFAULT_MOST_ROWS = 256
_DEFAULT_FROM_ROWS = 100
_MOST_REPEATS = 1000

Indices = NDArray[np.int64]


def held_out_target(rows: int, share: float | None) -> int:
    """How many rows to hold out, for a value of --eval-share."""
    if share is None:
        return min(int(rows * _DEFAULT_SHARE), _DEFAULT_MOST_ROWS) if rows >= _DEFAULT_FROM_ROWS else 0
    return max(1, round(rows * share)) if share else 0


def hold_out(prompt_hashes: Indices, target: int, seed: int) -> NDArray[np.bool_]:
    """Mark about `target` rows. All rows of one prompt fall on one side, and some are always left to train on."""
    target = min(target, len(prompt_hashes) - 1)
    if target <= 0:
        return np.zeros(len(prompt_hashes), bool)
    draws = _draws(prompt_hashes, seed)
    prompts, sizes = np.unique(draws, return_counts=True)
    chosen = []
    room = target
    for index in np.flatnonzero(sizes <= target):
        if sizes[index] <= room:
            chosen.append(index)
            room -= sizes[index]
        if not room:
            break
    if not chosen and len(prompts) > 1:
        chosen.append(sizes.argmin())
    return np.isin(draws, prompts[chosen])


def divide(prompt_hashes: Indices, weights: list[float], seed: int) -> Indices:
    """Each row's split. The distinct prompts are divided in the ratio of the weights, with at least one in each."""
    prompts, places = np.unique(_draws(prompt_hashes, seed), return_inverse=True)
    ends = [0]
    for number, fraction in enumerate(np.cumsum(weights) / sum(weights), 1):
        later_splits = len(weights) - number
        ends.append(min(max(round(fraction * len(prompts)), ends[-1] + 1), len(prompts) - later_splits))
    return np.searchsorted(ends[1:], places, side="right")


def mix(sources: list[Indices], weights: tuple[float, ...], content_hashes: Indices, seed: int) -> list[Indices]:
    """Repeat rows until the sources stand in the ratio of their weights. No row is left out."""
    rows_per_weight = max(len(rows) / weight for rows, weight in zip(sources, weights, strict=True))
    mixed = []
    for number, (rows, weight) in enumerate(zip(sources, weights, strict=True), 1):
        if not len(rows):
            raise InputError(f"Every row of source {number} is held out, so --mix can't be met. Pass --eval-data.")
        if rows_per_weight * weight > _MOST_REPEATS * len(rows):
            raise InputError(
                f"--mix would repeat the {len(rows):,} training rows of source {number} more than "
                f"{_MOST_REPEATS:,} times in an epoch. Lower its weight."
            )
        repeats, rest = divmod(round(rows_per_weight * weight), len(rows))
        once_more = np.argsort(_draws(content_hashes[rows], seed), kind="stable")[:rest]
        mixed.append(np.concatenate([np.tile(rows, repeats), rows[np.sort(once_more)]]))
    return mixed


def _draws(hashes: Indices, seed: int) -> NDArray[np.uint64]:
    """A number for each hash that looks random, by SplitMix64's finaliser: the same in every version of numpy."""
    values = hashes.astype(np.uint64) ^ np.uint64(int.from_bytes(hashlib.sha256(str(seed).encode()).digest()[:8]))
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))
