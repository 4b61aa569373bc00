"""fp16's loss scale. Every rank sees the same reduced gradient, so all keep the same scale without talking."""

from dataclasses import dataclass

_HIGHEST = 2.0**16
_STEPS_BEFORE_GROWTH = 200


@dataclass(frozen=True)
class LossScale:
    value: float = _HIGHEST
    good_steps: int = 0

    def lowered(self) -> "LossScale | None":
        """The scale to redo an overflowed step with, or None if scaling can't be what made it overflow."""
        return LossScale(max(1.0, self.value / 4)) if self.value > 1 else None

    def after_good_step(self) -> "LossScale":
        if self.good_steps + 1 < _STEPS_BEFORE_GROWTH:
            return LossScale(self.value, self.good_steps + 1)
        return LossScale(min(_HIGHEST, self.value * 2))
