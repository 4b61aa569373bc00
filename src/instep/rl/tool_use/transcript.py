"""A finished episode, with its metrics and its rewards."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Self

import numpy as np

from instep.data.prompts import Prompt
from instep.data.schema.messages import Conversation, Message
from instep.data.tokenized.sequence import TokenSequence
from instep.lm.sampling import Reply
from instep.rl.rewards.calling import Completion, TrainerState
from instep.rl.rewards.combined import Rewards, Scores


@dataclass
class Transcript:
    """All that happened in one episode."""

    prompt: Conversation
    """As the model got it: with the tools, and what the environment's `reset` added."""
    turns: list[Message] = field(default_factory=list)
    """Those after the prompt: the policy's, the tools' and the user's."""
    sequences: list[TokenSequence] = field(default_factory=list)
    ids: list[int] = field(default_factory=list)
    """The policy's own tokens, of all its turns."""
    log_probs: list[float] = field(default_factory=list)
    text: str = ""
    """The policy's last turn as it wrote it, without the end token."""
    ended: bool = False
    """Whether that turn is whole, and calls no tool."""
    calls: int = 0
    failures: int = 0
    """Calls that were malformed, named no tool, raised or timed out."""
    timeouts: int = 0
    cut_results: int = 0
    tool_seconds: float = 0.0
    rewards: dict[str, float] = field(default_factory=dict)
    """By the class of each environment that gives one. NaN for all but this episode's."""
    environment: bytes | None = None
    """A pickled copy of the environment, if a reward function reads that."""
    problem: str | None = None
    """Why the episode can have no reward, as a sentence."""

    @classmethod
    def of_reply(cls, prompt: Prompt, prompt_ids: np.ndarray, reply: Reply, text: str) -> Self:
        """An episode without tools. Its one turn is left unparsed."""
        loss_mask = np.repeat(np.array([0, 1], np.float32), [len(prompt_ids), len(reply.ids)])
        sequence = TokenSequence(np.concatenate([prompt_ids, reply.ids]), loss_mask)
        return cls(prompt.conversation, [], [sequence], reply.ids, reply.log_probs, text, reply.ended)

    @property
    def replies(self) -> list[Message]:
        return [turn for turn in self.turns if turn["role"] == "assistant"]


def episode_metrics(transcripts: Sequence[Transcript]) -> dict[str, float]:
    """Means over the episodes."""
    return {
        "turns": fmean(len(one.replies) for one in transcripts),
        "tool_calls": fmean(one.calls for one in transcripts),
        "tool_failures": fmean(one.failures for one in transcripts),
        "tool_timeouts": fmean(one.timeouts for one in transcripts),
        "cut_tool_results": fmean(one.cut_results for one in transcripts),
    }


def tool_time(transcripts: Sequence[Transcript]) -> dict[str, float]:
    """The mean seconds that an episode's calls took. The decoder goes on meanwhile, so a step need not wait so long."""
    return {"seconds_in_tools": round(fmean(one.tool_seconds for one in transcripts), 4)}


def score_episodes(
    rewards: Rewards | None,
    prompts: Sequence[Prompt],
    groups: Sequence[Sequence[Transcript]],
    state: TrainerState | None,
) -> Scores:
    """The sum of the rewards and the environment's own. An episode with a problem gets none, and no reward sees it."""
    transcripts = [one for group in groups for one in group]
    is_sound = np.array([one.problem is None for one in transcripts])
    sound = {place: kept for place, group in enumerate(groups) if (kept := [t for t in group if not t.problem])}

    def spread(values: np.ndarray) -> np.ndarray:
        everywhere = np.full(len(transcripts), math.nan)
        everywhere[is_sound] = values
        return everywhere

    own = {name: np.array([one.rewards[name] for one in transcripts]) for name in transcripts[0].rewards}
    addends = list(own.values())
    scores = Scores(np.full(len(transcripts), math.nan), {}, 0, [], {}, {})
    is_skipped = ~is_sound
    if rewards and sound:
        completions = [list(map(_completion, group)) for group in sound.values()]
        asked = [_as_asked(prompts[place], group) for place, group in sound.items()]
        found = rewards.score(asked, completions, state)
        parts = {name: spread(values) for name, values in found.parts.items()}
        extras = {place: found.extras[n] for n, place in enumerate(sound) if n in found.extras}
        scores = replace(found, total=spread(found.total), parts=parts, extras=extras)
        is_skipped = is_skipped | (spread(found.failed) == 1)
    addends.append(scores.total)
    total = np.where(is_skipped | np.isnan(addends).all(axis=0), math.nan, np.nansum(addends, axis=0))
    gaps = [*scores.gaps, *[one.problem for one in transcripts if one.problem][:1]]
    if own and np.isnan(total[is_sound]).any():
        gaps.append("The environment's get_reward gave None or no finite number.")
    return replace(scores, total=total, parts=scores.parts | own, gaps=gaps)


def _as_asked(prompt: Prompt, group: Sequence[Transcript]) -> Prompt:
    """The prompt with what `reset` added, if that was the same throughout its group."""
    first = group[0].prompt
    return replace(prompt, conversation=first) if all(one.prompt == first for one in group) else prompt


def _completion(transcript: Transcript) -> Completion:
    return Completion(
        transcript.text,
        transcript.ids,
        transcript.replies[-1]["content"],
        prompt=transcript.prompt,
        turns=transcript.turns,
        environment=transcript.environment,
    )
