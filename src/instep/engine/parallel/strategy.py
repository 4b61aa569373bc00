"""The ways to lay weights out over the ranks. Importable without torch."""

from typing import Literal, get_args

Strategy = Literal["replicate", "shard-optimizer", "shard"]
STRATEGIES: tuple[Strategy, ...] = get_args(Strategy)
"""The fastest first."""
