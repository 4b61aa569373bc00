"""The metrics of a step on dataset rows, its throughput, and the error for a row that does not fit in memory."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from instep.data.tokenized.dataset import Rows
from instep.devices.peaks import peak_flops
from instep.engine.report import ItemTooLargeError, StepReport
from instep.errors import InputError
from instep.lm.model import LanguageModel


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


class Throughput:
    """The loop's meter for a recipe: `tokens_per_second`, and `mfu` where the device's peak is known.

    MFU is the necessary arithmetic of all the run's models, over what all its devices could do in the step's time.
    """

    def __init__(self, models: Sequence[LanguageModel]) -> None:
        self._models, self._flops_before = models, 0
        engine = models[0].engine
        self._peak = (peak_flops(engine.world.accelerator.chip(), engine.precision) or 0) * engine.world.size

    def start(self) -> None:
        self._flops_before = self._flops()

    def rates(self, measured: Mapping[str, Any], seconds: float) -> dict[str, float]:
        rates = {"tokens_per_second": round(measured["tokens"] / seconds, 1)} if "tokens" in measured else {}
        if self._peak and (flops := self._flops() - self._flops_before):
            rates["mfu"] = float(f"{flops / seconds / self._peak:.4g}")
        return rates

    def _flops(self) -> int:
        return sum(model.arithmetic.total for model in self._models)


@contextmanager
def naming_the_row(rows: Rows, items: Sequence[int]) -> Iterator[None]:
    """Report a row that is too large by its file and line. The engine knows only its place in the batch."""
    try:
        yield
    except ItemTooLargeError as error:
        row = items[error.index]
        raise InputError(
            f"{rows.origin(row)}: this row of {rows.lengths[row]:,} tokens does not fit in memory, even alone and with "
            "activation checkpointing. Give each process more memory (--max-memory, fewer --processes on CPU), "
            "divide rows among more processes (--context-parallel), or lower --max-length, in a new run or in a "
            "branch of this one (--from)."
        ) from None
