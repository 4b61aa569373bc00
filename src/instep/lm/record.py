"""What the record of a language model's run holds, beyond what every run's does."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

from instep.model_source import ModelSource
from instep.training.run.folder import record_behind


@dataclass(frozen=True, kw_only=True)
class ModelFindings:
    """What a run found out about its model when it began. The fields' names are stored, and new ones need a default."""

    model: str
    """The source: its name on the Hub, or its absolute path."""
    revision: str | None
    """Its commit on the Hub."""
    head: Literal["lm", "score"] = "lm"
    date: str
    """What a chat template gets as today."""
    stop_ids: tuple[int, ...]
    vocabulary: int
    """The embedding rows that added tokens need."""
    trained_tokens: tuple[int, ...] = ()
    """Under LoRA, the tokens whose embedding rows train too."""
    pad_token_id: int | None = None
    """Of a model with a score head."""
    model_files: tuple[dict[str, Any], ...] = ()
    """For each model folder that the run reads, the model's own first: its `fingerprint`, and its `files`' digests."""


@dataclass(frozen=True)
class Prompting:
    """How a model was prompted in the run that made it. Empty for any other model."""

    system_prompt: str | None = None
    template_args: dict[str, Any] = field(default_factory=dict)
    date: str | None = None

    @classmethod
    def of(cls, source: ModelSource) -> "Prompting":
        record = record_behind(source)
        return replace(record.settings_as(cls), date=record.findings_as(cls).date) if record else cls()
