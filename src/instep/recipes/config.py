"""Each recipe's settings. They stand apart from the recipes so that the help loads no torch."""

from dataclasses import dataclass

from instep.data.config import DataConfig
from instep.training.config import LoopConfig


@dataclass(frozen=True, kw_only=True)
class RecipeConfig(DataConfig, LoopConfig):
    """A recipe."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "model", str(self.model))
        DataConfig.__post_init__(self)
        LoopConfig.__post_init__(self)


@dataclass(frozen=True, kw_only=True)
class SftConfig(RecipeConfig):
    """Fine-tune a model on conversations or text. Run again, the same command resumes."""
