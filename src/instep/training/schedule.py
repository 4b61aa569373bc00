"""The learning rate schedule, as a function of the step alone."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Schedule:
    """A linear warm-up, followed by a cosine or linear decay, or by none."""

    shape: str
    warmup: float
    """A fraction of the run if below 1, and otherwise steps."""
    steps: int

    def factor(self, step: int) -> float:
        """The fraction of the peak learning rate at a step, counted from 1. It is never 0, so every step trains."""
        warmup = math.ceil(round(self.warmup * self.steps, 6) if self.warmup < 1 else self.warmup)
        if step <= warmup:
            return step / warmup
        progress = (step - 1 - warmup) / max(1, self.steps - warmup)
        return {"cosine": (1 + math.cos(math.pi * progress)) / 2, "linear": 1 - progress, "constant": 1.0}[self.shape]
