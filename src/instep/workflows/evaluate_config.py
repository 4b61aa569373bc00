"""The settings of `instep eval`. Needs no torch."""

from dataclasses import dataclass, field
from typing import Any, Literal

from instep.workflows.inference_hardware import InferenceHardware

_NOT_SETTINGS = ("model", "json", "device", "processes", "max_memory")


@dataclass(frozen=True, kw_only=True)
class EvalConfig(InferenceHardware):
    """Measure a saved model. A run's settings and held-out rows are the defaults."""

    model: str
    """A run folder, a transformers folder or a model on the Hugging Face Hub."""
    recipe: str | None = None
    """The training command whose metrics to give. By default the run's own; otherwise reward for a reward
    model, and sft for others."""
    data: tuple[str, ...] = ()
    """Rows to measure, all of them, in place of those that the run held out."""
    columns: dict[str, str] = field(default_factory=dict)
    """Where the fields are, if their names are the file's own, as in: prompt=dialogue completion=notes"""
    encoding: str | None = None
    """The encoding of text files, such as cp1251 or shift_jis. By default Unicode and Windows-1252 are detected."""
    skip_bad_rows: bool | None = None
    """Skip and count malformed rows instead of stopping at the first."""
    max_length: int | None = None
    """The most tokens in a sequence."""
    overlong: Literal["cut", "drop", "split"] | None = None
    """What happens to a longer row, as in training."""
    system_prompt: str | None = None
    """A system turn for the conversations that have none."""
    template_args: dict[str, Any] = field(default_factory=dict)
    """Arguments for the chat template, on top of those that the run trained with, as in: enable_thinking=false"""
    reference: str | None = None
    """For dpo, kto, ppo and grpo, the model to compare with. By default the one that the run began as."""
    teacher: str | None = None
    """For distill, as in training."""
    beta: float | None = None
    """For dpo and kto, as in training."""
    reward: tuple[str, ...] = ()
    """For ppo and grpo, as in training."""
    tools: tuple[str, ...] = ()
    """For ppo and grpo, as in training."""
    environment: tuple[str, ...] = ()
    """For ppo and grpo, as in training."""
    eval_reward: tuple[str, ...] = ()
    """For sft, dpo, kto and distill, as in training."""
    max_new_tokens: int | None = None
    """For ppo, grpo and distill, the longest reply."""
    context_parallel: int | None = None
    """Context parallelism: divide each row among this many processes, for rows too long for one."""
    json: bool = False
    """Print the metrics as one JSON object."""

    def changes(self) -> dict[str, Any]:
        """The settings that were given, as the keywords of `evaluate`."""
        settings = {name: value for name, value in vars(self).items() if name not in _NOT_SETTINGS}
        return {name: value for name, value in settings.items() if value not in (None, (), {})}
