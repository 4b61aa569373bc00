"""The names of the data-parallel strategies. Importable without torch."""

from typing import Literal, get_args

Strategy = Literal["replicate", "shard-optimizer", "shard"]
"""DDP, ZeRO-1 and FSDP (ZeRO-3)."""
STRATEGIES: tuple[Strategy, ...] = get_args(Strategy)
"""All strategies, the fastest first."""
