"""Ray's names for devices. Imports no torch, which the driver of a Ray job does without."""

from collections.abc import Mapping, Sequence

RAY_RESOURCES = {"cuda": "GPU", "rocm": "GPU", "xpu": "GPU", "hpu": "HPU", "npu": "NPU", "mlu": "MLU"}
"""What Ray calls each kind of device that it counts."""

CARD_VARIABLES = (
    *("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ZE_AFFINITY_MASK"),
    *("HABANA_VISIBLE_MODULES", "ASCEND_RT_VISIBLE_DEVICES", "CN_VISIBLE_DEVICES"),
)
"""The variables with which Ray shows a worker only its own card."""


def shared_cards(workers: Sequence[Mapping[str, str]]) -> dict[str, str]:
    """The values under which each of a host's workers sees the cards of all, which direct transfers need."""
    shared = {}
    for name in CARD_VARIABLES:
        if cards := {card for worker in workers for card in worker.get(name, "").split(",") if card}:
            shared[name] = ",".join(sorted(cards, key=lambda card: (len(card), card)))  # Ascend takes only this order.
    return shared
