"""Which device a launcher has given to this process."""

import os

from instep.devices.contract import Accelerator


def first_card(accelerator: Accelerator) -> str | None:
    """An id of this process's first visible device, unique on its host. None if no device is hidden from it."""
    listed = [os.environ[name] for name in accelerator.visibility_variables if name in os.environ]
    if not listed:
        return None
    # Where Slurm hides cards with cgroups, every task's own is number 0. Other vendors' calls would open the card.
    if accelerator.name in ("cuda", "rocm") and (uuid := getattr(_properties(accelerator), "uuid", None)):
        return str(uuid)
    return " ".join(cards.split(",")[0] for cards in [*listed, os.environ.get("SLURM_STEP_GPUS", "")])


def _properties(accelerator: Accelerator) -> object:
    try:
        return accelerator.module.get_device_properties(0)
    except (RuntimeError, AssertionError):  # selecting the device will say what is wrong with it
        return None
