"""The splits of a pipeline's data, written to files so that no prompt is in two of them."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from instep.data.chat.render import prompt_hash
from instep.data.prompts import Prompt
from instep.data.schema.raw_row import as_json
from instep.data.selection import divide, held_out_target, hold_out
from instep.errors import InputError
from instep.text import counted

HELD_OUT = "held-out"
_SHARE_OF_FEW_ROWS = 0.1


def default_held_out_share(rows: int) -> float | None:
    """A share to hold out of rows too few for the usual default, since a pipeline needs prompts for its comparison."""
    return None if held_out_target(rows, None) else _SHARE_OF_FEW_ROWS


def write_splits(
    read: Callable[[], Iterator[Prompt]],
    folder: Path,
    weights: Mapping[str, float],
    *,
    held_out_share: float | None,
    seed: int,
) -> dict[str, int]:
    """Write NAME.jsonl for each weight, and held-out.jsonl, with the rows as they were. Gives their counts."""
    hashes = np.fromiter((prompt_hash(prompt.messages) for prompt in read()), np.int64)
    share = default_held_out_share(len(hashes)) if held_out_share is None else held_out_share
    held = hold_out(hashes, held_out_target(len(hashes), share), seed)
    if (distinct := len(np.unique(hashes[~held]))) < len(weights):
        raise InputError(
            f"--data leaves {counted(distinct, 'distinct prompt')} to train on, which can't be divided among "
            f"{counted(len(weights), 'stage')}."
        )
    names = [*weights, HELD_OUT]
    splits = np.full(len(hashes), len(weights))
    splits[~held] = divide(hashes[~held], list(weights.values()), seed)
    with ExitStack() as stack:
        files = [stack.enter_context((folder / f"{name}.jsonl").open("w", encoding="ascii")) for name in names]
        for prompt, split in zip(read(), splits, strict=False):
            files[split].write(as_json(prompt.row) + "\n")
    return dict(zip(names, np.bincount(splits, minlength=len(names)).tolist(), strict=True))
