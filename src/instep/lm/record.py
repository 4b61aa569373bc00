"""What the record of a language model's run holds, beyond what every run's does."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from instep.data.chat.tokenizer import ChatTokenizer, open_tokenizer
from instep.model_source import ModelSource
from instep.training.run.folder import RunFolder, record_behind
from instep.training.run.record import RunRecord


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
        record = record_behind(source) or _record_behind_export(source)
        return replace(record.settings_as(cls), date=record.findings_as(cls).date) if record else cls()

    def changed(self, system_prompt: str | None, template_args: Mapping[str, Any] | None) -> "Prompting":
        """With the user's choices on top. An empty system prompt stands for none."""
        system_prompt = self.system_prompt if system_prompt is None else system_prompt
        return replace(self, system_prompt=system_prompt, template_args={**self.template_args, **(template_args or {})})

    def open(self, source: ModelSource, image_size: int | None = None) -> ChatTokenizer:
        """The model's tokenizer, set up to prompt it in this way."""
        return open_tokenizer(
            source,
            system_prompt=self.system_prompt,
            template_args=self.template_args,
            date=self.date,
            image_size=image_size,
        )


def _record_behind_export(source: ModelSource) -> RunRecord | None:
    """The record of the run in whose `exports` folder the model lies, perhaps as the adapter of a merged one."""
    folders = Path(source.location).resolve().parents[:2] if source.revision is None else ()
    return next((RunFolder(folder.parent).read_record() for folder in folders if folder.name == "exports"), None)
