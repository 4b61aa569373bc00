"""The settings of a comparison. Needs no torch."""

from dataclasses import dataclass

from instep.config.checks import at_least
from instep.errors import InputError
from instep.workflows.answering_config import AnsweringConfig, as_texts


@dataclass(frozen=True, kw_only=True)
class CompareConfig(AnsweringConfig):
    """Put models' answers to the same prompts side by side. With --reward, say which model wins and how surely."""

    models: tuple[str, ...]
    """Two or more: run folders, transformers folders, adapters or models on the Hugging Face Hub."""
    prompt: tuple[str, ...] = ()
    """Prompts to answer. With neither this nor --data, a few everyday ones."""
    out: str | None = None
    """Write every reply to this file, as JSON Lines."""
    show: int | None = None
    """How many prompts to print with their replies. By default all, or 5 with --out or --reward."""
    json: bool = False
    """Print the figures as one JSON object instead."""

    def __post_init__(self) -> None:
        for name in ("models", "prompt"):
            object.__setattr__(self, name, as_texts(getattr(self, name)))
        if len(self.models) < 2:
            raise InputError("A comparison takes two models or more, as in: instep compare runs/sft runs/dpo")
        if not all(text.strip() for text in self.prompt):
            raise InputError("One --prompt is empty, so the models have nothing to answer.")
        at_least(self, 0, "show")
        super().__post_init__()
