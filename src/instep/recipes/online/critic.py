"""The choice of the model that PPO's critic starts from. It reads the policy's tokens, so needs the same tokenizer."""

from dataclasses import replace

from instep.data.chat.tokenizer import ChatTokenizer, open_tokenizer
from instep.errors import InputError
from instep.lm.building import ModelSpec
from instep.lm.fingerprint import fingerprint
from instep.lm.hf.loading import load_config
from instep.model_source import ModelSource, find_model
from instep.notices import notice
from instep.recipes.online.base import require_outside_the_run
from instep.recipes.online.config import PpoConfig
from instep.rl.rewards.sources import reward_models

_HEAD_NORM = 0.05
"""A new critic's first values are near zero, so that they add no noise to the first advantages."""


def critic_spec(config: PpoConfig, policy: ModelSpec, tokenizer: ChatTokenizer, vocabulary: int) -> ModelSpec:
    """The critic: --critic, or else the first reward model if it has the policy's tokenizer, or else the policy.

    `vocabulary` counts the policy's embeddings: it can sample those that pad them out, too.
    """
    source = _candidate(config)
    if source and (problem := _mismatch(open_tokenizer(source), tokenizer)):
        if config.critic:
            raise InputError(f"--critic {config.critic} can't read the policy's replies: it has {problem}.")
        notice(f"The critic starts from the policy, with a new head, because {source.name} has {problem}.")
        source = None
    return replace(_scorer(policy, source), vocabulary=vocabulary)


def likely_critic_spec(config: PpoConfig, policy: ModelSpec) -> ModelSpec:
    """A guess at `critic_spec` from the models' configs alone, which is close enough to estimate memory."""
    source = _candidate(config)
    if source and not config.critic and _vocabulary(source) != _vocabulary(policy.source):
        source = None
    return _scorer(policy, source)


def critic_digest(config: PpoConfig) -> str:
    """The digest of --critic, which is part of what defines the run. Empty if it is not given."""
    if not config.critic:
        return ""
    source = find_model(config.critic)
    require_outside_the_run(source, "--critic", config)
    return fingerprint(source)


def _candidate(config: PpoConfig) -> ModelSource | None:
    return find_model(config.critic) if config.critic else next(reward_models(config), None)


def _scorer(policy: ModelSpec, source: ModelSource | None) -> ModelSpec:
    """`source`, or else the policy's model, with a score head and the policy's LoRA and quantization."""
    scorer = replace(policy, head="score", trained_tokens=(), head_norm=_HEAD_NORM)
    return scorer if source is None else replace(scorer, source=source)


def _mismatch(own: ChatTokenizer, policy: ChatTokenizer) -> str | None:
    """Why a model with the tokenizer `own` can't read the policy's tokens, or None if it can."""
    if not policy.tokenizer.get_vocab().items() <= own.tokenizer.get_vocab().items():
        return "another tokenizer"
    if own.position_limit and own.position_limit < policy.max_length:
        return f"only {own.position_limit:,} positions, while --max-length is {policy.max_length:,}"
    return None


def _vocabulary(source: ModelSource) -> int:
    return load_config(source).get_text_config().vocab_size
