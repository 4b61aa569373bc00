"""The best evaluation so far."""

import math
from dataclasses import dataclass, replace

_LOWER_IS_BETTER = ("loss", "perplexity")


@dataclass(frozen=True)
class Best:
    metric: str
    value: float | None = None
    step: int | None = None
    evaluations_since: int = 0

    def after(self, step: int, value: float) -> "Best":
        sign = -1 if self.metric.endswith(_LOWER_IS_BETTER) else 1
        if math.isfinite(value) and (self.value is None or sign * value > sign * self.value):
            return Best(self.metric, value, step)
        return replace(self, evaluations_since=self.evaluations_since + 1)
