"""The watch on whether a run's rewards teach it anything, so that learning nothing does not pass for success."""

from dataclasses import dataclass, replace

import numpy as np

from instep.errors import InputError
from instep.notices import notice
from instep.rl.rewards.combined import Scores
from instep.text import counted, printable

_LEAST_STEPS = 3
"""How many steps in a row must show a fault before it is more than chance."""
_UNSCORED_PROMPTS = 16
_UNSCORED_PROMPTS_ONCE_SCORED = 256
"""Rewards that have worked before may just apply to few of the rows."""
_TRIAL_STEPS = 20
"""A shorter run is taken for a trial of the set-up, which may be flat by chance."""


@dataclass(frozen=True)
class LearningWatch:
    """What the run's rollouts have shown so far. Every rank has all rewards, so all decide alike. It is saved."""

    steps: int = 0
    has_learned: bool = False
    flat_steps: int = 0
    unscored_steps: int = 0
    unscored_prompts: int = 0
    """These two count since the last reply that got a reward."""
    first_reward: float | None = None
    """PPO has no groups, so it is flat for as long as every reward equals this one."""
    cause: str = ""
    """Why the last step taught nothing."""

    @property
    def has_scored(self) -> bool:
        return self.first_reward is not None

    def after_scoring(self, scores: Scores, prompts: int) -> "LearningWatch":
        """The watch after a training rollout. Raises if nothing has been scored for too long."""
        if len(rewards := scores.total[~np.isnan(scores.total)]):
            first = float(rewards[0]) if self.first_reward is None else self.first_reward
            return replace(self, steps=self.steps + 1, first_reward=first, unscored_steps=0, unscored_prompts=0)
        steps, prompts = self.unscored_steps + 1, self.unscored_prompts + prompts
        cause = printable(" ".join(scores.gaps)) or "A reward model gave no finite score."
        limit = _UNSCORED_PROMPTS_ONCE_SCORED if self.has_scored and not scores.timed_out else _UNSCORED_PROMPTS
        if steps >= _LEAST_STEPS and prompts >= limit:
            raise InputError(
                f"No reply has got a reward for {counted(steps, 'step')} ({counted(prompts, 'prompt')}), so the run "
                f"stops with no export. {cause} Mend that, and run it again."
            )
        cause = self.cause if self.has_scored else cause
        return replace(self, steps=self.steps + 1, unscored_steps=steps, unscored_prompts=prompts, cause=cause)

    def after_learning(self, flat: str | None) -> "LearningWatch":
        """The watch after that rollout's updates. `flat` says why its rewards taught nothing, if they did not."""
        if self.unscored_steps or self.has_learned:
            return self
        if flat and self.flat_steps + 1 == _LEAST_STEPS:
            notice(f"The rewards have taught nothing so far: {flat}")
        return replace(self, has_learned=flat is None, flat_steps=self.flat_steps + bool(flat), cause=flat or "")

    def conclude(self) -> None:
        """Refuse to export a run that learned nothing."""
        steps = counted(self.steps, "step")
        if self.has_learned or not self.steps:
            return
        if not self.has_scored:
            raise InputError(
                f"No reply got a reward in the run's {steps}, so there is no model to export. {self.cause} "
                "Mend that, and pass --start-over."
            )
        if self.steps >= _TRIAL_STEPS:
            raise InputError(
                f"The rewards taught nothing in all {steps}, so the model is not exported: {self.cause} "
                "Pass --start-over with the change, or raise --steps to go on."
            )
        notice(f"This run learned nothing from its rewards in {steps}: {self.cause}")
