"""The log-probabilities under the model that a run starts as, in DPO and KTO: computed once, and kept in its folder."""

import time
import zlib
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save
from torch import Tensor

from instep.data.tokenized.dataset import Rows
from instep.distributed.rank_zero import on_rank_zero
from instep.errors import InstepError
from instep.ledger import Ledger
from instep.lm.hf.mapped_files import require_unchanged_files
from instep.lm.model import LanguageModel
from instep.notices import notice
from instep.recipes.harness.algorithm import Setup
from instep.recipes.preference.pairs import map_pairs, sides
from instep.text import counted

_PAIRS_AT_A_TIME = 256
_SECONDS_BETWEEN_SAVES = 60

_Tables = dict[str, np.ndarray]
"""`train` and `held_out`, each (rows, 2), with NaN for what has not been computed."""


def reply_log_probs(language_model: LanguageModel, rows: Rows, model: Any, items: list[int]) -> Tensor:
    """The log-probability of each side's reply: (2 * pairs,)."""
    return -language_model.forward.sequence_losses(model, language_model.forward.load(sides(rows, items)))


def reference_log_probs(setup: Setup[Any], unit: str = "pair") -> tuple[Tensor, Tensor]:
    """The reference's log-probabilities for the training rows that the run will draw, and for the held-out rows.

    Each is (rows, 2), on the host. In a run the policy computes them, since no checkpoint has been loaded yet.
    """
    reference, world = setup.reference or setup.policy, setup.world
    file = setup.run.reference if setup.run else None
    splits = {"train": setup.data.train, "held_out": setup.data.held_out}
    wanted = {"train": setup.planned_rows(), "held_out": np.arange(len(setup.data.held_out))}
    setup.open_folder()
    tables = on_rank_zero(world, lambda: _read(file, setup.identity)) if file else None
    tables = tables or {name: np.full((len(rows), 2), np.nan, np.float32) for name, rows in splits.items()}
    missing = {name: wanted[name][np.isnan(tables[name][wanted[name]]).any(1)] for name in splits}

    done, total = 0, sum(map(len, missing.values()))
    saved_at = time.monotonic()
    if file and total > _PAIRS_AT_A_TIME:
        notice(f"Computing the reference log-probabilities of {counted(total, unit)}, once for the whole run.")
    for name, rows in splits.items():
        for start in range(0, len(missing[name]), _PAIRS_AT_A_TIME):
            items = missing[name][start : start + _PAIRS_AT_A_TIME].tolist()
            tables[name][items] = map_pairs(reference, rows, items, partial(reply_log_probs, reference, rows)).numpy()
            require_unchanged_files(reference.model)  # the table outlives this attempt
            done += len(items)
            if file and world.broadcast_object(done == total or time.monotonic() - saved_at > _SECONDS_BETWEEN_SAVES):
                on_rank_zero(world, lambda: _write(file, setup.identity, tables))
                saved_at = time.monotonic()
                if done < total:
                    notice(f"The reference is computed for {done:,} of {total:,} {unit}s.")
    return torch.from_numpy(tables["train"]), torch.from_numpy(tables["held_out"])


def _read(file: Path, identity: str) -> _Tables | None:
    try:
        with safe_open(file, "np") as saved:
            tables = {name: saved.get_tensor(name) for name in ("train", "held_out")}
            return tables if saved.metadata() == _checksums(identity, tables) else None
    except (OSError, SafetensorError):  # It can always be computed again.
        return None


def _write(file: Path, identity: str, tables: _Tables) -> None:
    try:
        Ledger(file.parent).write(file.name, save(tables, _checksums(identity, tables)))
    except OSError as error:
        raise InstepError(f"Could not keep the reference log-probabilities in {file}: {error.strerror}.") from error


def _checksums(identity: str, tables: _Tables) -> dict[str, str]:
    """The file's metadata, by which a damaged file or that of another run is known."""
    return {"run": identity, **{name: str(zlib.crc32(table.tobytes())) for name, table in tables.items()}}
