"""Cards' peak rates of dense matmuls, from their datasheets: the denominator of MFU."""

import re

_TERA = 1e12

# TFLOP/s in half precision with fp32 sums and no sparsity, then in fp32 without TF32, which `--precision fp32` leaves
# off. A card is known by words in its name, and the first row that has no other words is its own.
_PEAKS: dict[str, tuple[float, float | None]] = {
    "b200": (2250, None),
    "h200 nvl": (835, 60),
    "h200": (989, 67),
    "gh200": (989, 67),
    "h100 nvl": (835, 60),
    "h100 pcie": (756, 51.2),
    "h100": (989, 67),
    "h800 pcie": (756, 51.2),
    "h800": (989, 67),
    "h20": (148, None),
    "a100": (312, 19.5),
    "a800": (312, 19.5),
    "l40s": (362, 91.6),
    "l40": (181, 90.5),
    "l4": (121, 30.3),
    "a40": (149.7, 37.4),
    "a30": (165, 10.3),
    "a10": (125, 31.2),
    "rtx a6000": (154.8, 38.7),
    "rtx 5090": (209.5, 104.8),
    "rtx 4090": (165.2, 82.6),
    "rtx 3090": (71, 35.6),
    "v100 sxm2": (125, 15.7),
    "t4": (65, 8.1),
    "mi325x": (1307, 163.4),
    "mi300x": (1307, 163.4),
    "mi250x": (191.5, None),  # Each of its two dies is a device.
}
_OTHER_CARD = {"mig", "laptop", "ti", "d"}
"""Words that mark a slice of a card, or another card with the same number."""


def peak_flops(chip: str, precision: str) -> float | None:
    """The FLOP/s of one device of that model name, or None if they are not known."""
    words = set(re.findall(r"[a-z0-9]+", chip.lower()))
    half, single = next((peaks for card, peaks in _PEAKS.items() if set(card.split()) <= words), (None, None))
    peak = single if precision == "fp32" else half
    return None if peak is None or words & _OTHER_CARD else peak * _TERA
