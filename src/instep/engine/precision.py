"""Mixed precision: the choice of one for all ranks, and fp16's loss scale."""

from dataclasses import dataclass

from instep.devices.contract import Precision
from instep.distributed.world import World
from instep.errors import InputError

_HIGHEST = 2.0**16
_STEPS_BEFORE_GROWTH = 200


@dataclass(frozen=True)
class LossScale:
    """A dynamic loss scale: it falls after an overflow, and grows again after a run of good steps.

    Every rank sees the same reduced gradient, so all keep the same scale without a collective.
    """

    value: float = _HIGHEST
    good_steps: int = 0

    def lowered(self) -> "LossScale":
        """The scale to redo an overflowed step with."""
        return LossScale(max(1.0, self.value / 4))

    def after_good_step(self) -> "LossScale":
        if self.good_steps + 1 < _STEPS_BEFORE_GROWTH:
            return LossScale(self.value, self.good_steps + 1)
        return LossScale(min(_HIGHEST, self.value * 2))


def choose_precision(world: World, asked: str) -> Precision:
    """One precision for all ranks, even where their chips differ."""
    accelerator = world.accelerator
    offers = world.all_gather_object((accelerator.fastest_precision(), accelerator.precisions()))
    if asked == "auto":
        return offers[0][0] if all(fastest == offers[0][0] for fastest, _ in offers) else "fp32"
    common = [precision for precision in offers[0][1] if all(precision in works for _, works in offers)]
    if asked not in common:
        raise InputError(
            f"Precision {asked!r} does not work on this {accelerator.name} device. Use {', '.join(common)}."
        )
    return common[common.index(asked)]
