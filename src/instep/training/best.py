"""The best evaluation so far."""

import math
from dataclasses import dataclass, replace

_LOWER_IS_BETTER = ("loss", "perplexity")


@dataclass(frozen=True)
class Best:
    """The best value that a metric has had, and its step. Checkpoints store it by these field names."""

    metric: str
    value: float | None = None
    step: int | None = None
    evaluations_since: int = 0
    lower_is_better: bool | None = None
    """By default the metric's name decides."""

    def after(self, step: int, value: float) -> "Best":
        """The best so far, after an evaluation that measured `value`."""
        is_loss = self.metric.endswith(_LOWER_IS_BETTER) or self.metric.startswith("eval_loss/")
        lower = is_loss if self.lower_is_better is None else self.lower_is_better
        sign = -1 if lower else 1
        if math.isfinite(value) and (self.value is None or sign * value > sign * self.value):
            return replace(self, value=value, step=step, evaluations_since=0)
        return replace(self, evaluations_since=self.evaluations_since + 1)
