"""What a sampler is asked and what it gives: requests, settings and replies."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from instep.lm.sampling.text import Detokenizer


@dataclass(frozen=True)
class Sampling:
    """The settings that all replies of one call are sampled with."""

    temperature: float = 1.0
    """0 always takes the likeliest token."""
    top_p: float = 1.0
    """Keep the likeliest tokens that together hold this share of what `top_k` left."""
    repetition_penalty: float = 1.0
    """Above 1, tokens that the reply has used become less likely. The prompt's do not count."""
    top_k: int = 0
    """Keep this many of the likeliest tokens. 0 keeps all."""
    max_new_tokens: int = 256
    stop_ids: Sequence[int] = ()
    detokenizer: Callable[[], Detokenizer] | None = None
    """Makes one for each reply, which then also ends at that one's stop strings."""


@dataclass(frozen=True, eq=False)
class Request:
    """One prompt, and the replies that are wanted for it."""

    prompt_ids: Sequence[int] | np.ndarray
    count: int = 1
    """How many replies to sample."""
    key: tuple[int | str, ...] = ()
    """The request's seed. With a reply's number and a token's position, it decides that token's random numbers."""
    max_new_tokens: int | None = None
    """A lower limit for this prompt, such as the positions that the model has left."""


@dataclass(frozen=True)
class Reply:
    """The tokens that were sampled for one reply."""

    ids: list[int]
    """At least one. The token that ended the reply is among them."""
    log_probs: list[float]
    """Each token's, at the temperature (at 1 if that is 0), before the penalty, top-k and top-p."""
    ended: bool
    """Whether it ended with a stop token or a stop string, and not at its length limit."""
