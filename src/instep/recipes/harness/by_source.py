"""The held-out loss of each source, where a run has several."""

from collections.abc import Callable, Iterable
from pathlib import PurePath

import numpy as np
from numpy.typing import NDArray

from instep.data.config import DataConfig
from instep.data.tokenized.dataset import Rows


def source_metrics(config: DataConfig, held_out: Rows) -> dict[str, NDArray[np.int64]]:
    """For each source with held-out rows, the name of its metric and those rows. Empty if there is only one source."""
    given = config.eval_data or config.data
    if len(given) < 2:
        return {}
    names: Iterable[str] = given
    if len(set(stems := [PurePath(name).stem for name in given])) == len(given):
        names = stems
    elif len(set(given)) < len(given):
        names = (f"{stem}_{number}" for number, stem in enumerate(stems, 1))
    sources = held_out.sources()
    rows = {f"eval_loss/{name}": np.flatnonzero(sources == number) for number, name in enumerate(names)}
    return {metric: own for metric, own in rows.items() if len(own)}


def losses_by_source(
    config: DataConfig, held_out: Rows, loss: Callable[[NDArray[np.int64]], float]
) -> dict[str, float]:
    """Each source's metric. `loss` gives the mean loss of some held-out rows, by their numbers."""
    return {metric: loss(rows) for metric, rows in source_metrics(config, held_out).items()}
