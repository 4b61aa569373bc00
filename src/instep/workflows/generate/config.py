"""The settings of `generate`. Needs no torch."""

import math
from dataclasses import dataclass
from typing import Literal

from instep.config.checks import require
from instep.data.config import check_image_size
from instep.errors import InputError
from instep.rl.tool_use.config import ToolsConfig
from instep.workflows.answering_config import AnsweringConfig, as_texts


@dataclass(frozen=True, kw_only=True)
class GenerateConfig(AnsweringConfig, ToolsConfig):
    """Write a model's replies to a file of prompts, and with --reward say how good they are. Run again, the same
    command resumes."""

    model: str
    """A run folder, a transformers folder, an adapter or a model on the Hugging Face Hub."""
    out: str
    """The file for the replies, as JSON Lines. The training commands read it as it is."""
    stop: tuple[str, ...] = ()
    """Strings that end a reply. They are left out of it."""
    keep: Literal["all", "best"] = "all"
    """Write all samples, or only each prompt's best by --reward. The figures count all."""
    pass_reward: float | None = None
    """The least reward with which a reply passes: it counts in pass@k, and its label lets it be trained on. By default
    any above 0."""
    image_size: int | None = None
    """The size in pixels that the model's processor scales images to. By default the one that it was trained with."""
    fetch_images: bool = False
    """Download the images that are given as http or https addresses."""
    start_over: bool = False
    """Replace the replies that --out already holds."""
    json: bool = False
    """Print the figures as one JSON object."""

    def __post_init__(self) -> None:
        for name in ("model", "out"):
            object.__setattr__(self, name, str(getattr(self, name)))
        object.__setattr__(self, "stop", as_texts(self.stop))
        AnsweringConfig.__post_init__(self)
        ToolsConfig.__post_init__(self)
        check_image_size(self.image_size)
        if not self.data and not (self.environment and self.limit):
            other = " If the environment gives them, say how many with --limit." if self.environment else ""
            raise InputError(f"instep generate needs prompts to answer. Name their file with --data.{other}")
        if not self.data:
            self.require_one_environment()
        require(self, "out", bool(self.out), "a file's name")
        require(self, "keep", self.keep in ("all", "best"), "all or best")
        require(self, "pass_reward", math.isfinite(self.pass_reward or 0), "a number")
        if "" in self.stop:
            raise InputError("One --stop is empty, and would end every reply before it begins.")
        if self.stop and self.has_tools:
            raise InputError("--stop would end a turn without its end token, after which no tool can answer. Drop it.")
        if self.keep == "best" and not ((self.reward or self.environment) and self.samples > 1):
            raise InputError("--keep best needs a --reward to choose by, and --samples of 2 or more to choose from.")
        if self.pass_reward is not None and not (self.reward or self.environment):
            raise InputError("--pass-reward has no reward to apply to. Add --reward.")

    def passes(self, reward: float | None) -> bool:
        return reward is not None and (reward > 0 if self.pass_reward is None else reward >= self.pass_reward)
