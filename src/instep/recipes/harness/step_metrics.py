"""The metrics of a step on dataset rows, and the error for a row that does not fit in memory."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from instep.data.tokenized.dataset import Rows
from instep.engine.report import ItemTooLargeError, StepReport
from instep.errors import InputError


def step_metrics(report: StepReport, rows: Rows, items: list[int]) -> dict[str, Any]:
    return {
        "loss": report.loss,
        **report.metrics,
        "grad_norm": report.grad_norm,
        "tokens": int(rows.lengths[items].sum()),
        "trained_tokens": int(rows.trained_counts[items].sum()),
        "retries": report.retries,
        "skipped": int(report.skipped),
    }


@contextmanager
def naming_the_row(rows: Rows, items: Sequence[int]) -> Iterator[None]:
    """Report a row that is too large by its file and line. The engine knows only its place in the batch."""
    try:
        yield
    except ItemTooLargeError as error:
        row = items[error.index]
        raise InputError(
            f"{rows.origin(row)}: this row of {rows.lengths[row]:,} tokens does not fit in memory, even alone and with "
            "activation checkpointing. Give each process more memory (--max-memory, fewer --processes on CPU), or "
            "lower --max-length, in a new run or in a branch of this one (--from)."
        ) from None
