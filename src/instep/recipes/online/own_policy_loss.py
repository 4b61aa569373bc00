"""A policy loss of the user's own. It is called for one reply at a time, so it can't depend on the micro-batch."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from instep.distributed.world import World
from instep.errors import InputError
from instep.recipes.own_loss import load_loss, shape_in_words
from instep.rl.rewards import worker
from instep.text import printable

_TRIAL_TOKENS = 3


class OwnPolicyLoss:
    """A function of one reply's `(log_probs, old_log_probs, advantages)`, each (tokens,).

    It gives a loss for each token, or one number for the reply. A trial finds out which, before anything is sampled.
    """

    def __init__(self, given: str, world: World) -> None:
        self._given, self._function = given, load_loss(given)
        numbers = partial(torch.linspace, steps=_TRIAL_TOKENS)
        log_probs, old, ones = (numbers(*ends).to(world.device) for ends in ((-2, -1), (-2.1, -0.9), (1, 1)))
        log_probs.requires_grad_()
        try:  # with either sign, since a loss may learn only from the worse replies, or only from the better
            trials = self._function(log_probs, old, ones), self._function(log_probs, old, -ones)
        except Exception as error:
            call = f"Called with one reply's (log_probs, old_log_probs, advantages), --loss {given}"
            raise InputError(printable(f"{call} {worker.described(error)}.")) from error
        self.by_reply = isinstance(trials[0], Tensor) and not trials[0].dim()
        if not torch.cat([self._checked(losses, _TRIAL_TOKENS) for losses in trials]).requires_grad:
            raise InputError(f"--loss {given} has no gradient. Compute it from log_probs, its first argument.")

    def __call__(
        self, log_probs: Tensor, old_log_probs: Tensor, advantages: Tensor, lengths: Sequence[int]
    ) -> tuple[Tensor, Tensor]:
        """The loss for each token, and that no clip is known to act."""
        replies = zip(*(tokens.split(list(lengths)) for tokens in (log_probs, old_log_probs, advantages)), strict=True)
        losses = torch.cat([self._checked(self._function(*reply), len(reply[0])) for reply in replies])
        # A function may give a constant for some replies, and a micro-batch of only those still needs a graph.
        return losses + 0 * log_probs, torch.zeros_like(log_probs)

    def _checked(self, losses: object, tokens: int) -> Tensor:
        if not isinstance(losses, Tensor) or losses.shape != (() if self.by_reply else (tokens,)):
            raise InputError(
                f"--loss {self._given} must always give a tensor with a loss for each token, or always one of shape "
                f"() for the reply. For {tokens} tokens it gave {shape_in_words(losses)}."
            )
        return losses.expand(tokens)
