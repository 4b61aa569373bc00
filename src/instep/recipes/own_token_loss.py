"""A supervised loss of the user's own. It is called for one sequence at a time, so no micro-batch can change it."""

import inspect
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from instep.data.tokenized.sequence import TokenSequence
from instep.distributed.world import World
from instep.errors import InputError
from instep.recipes.own_loss import load_loss, shape_in_words
from instep.rl.rewards import worker
from instep.text import printable


class OwnTokenLoss:
    """A function from the `log_probs` of one sequence's trained tokens to a loss for each. All are (tokens,).

    One that has a parameter `token_ids` gets those tokens too. A trial finds a faulty one before the run begins.
    """

    def __init__(self, given: str, world: World) -> None:
        self._given, self._function, self._world = given, load_loss(given), world
        log_probs = torch.linspace(-2, -1, 3).to(world.device).requires_grad_()
        try:
            self._takes_ids = "token_ids" in _parameters(self._function)
            losses = self._call(log_probs, self._send(np.zeros(3, np.int64)))
        except Exception as error:
            call = f"Called with the log_probs of one sequence, --loss {given}"
            raise InputError(printable(f"{call} {worker.described(error)}.")) from error
        if not self._checked(losses, 3).requires_grad:
            raise InputError(f"No gradient flows through --loss {given}. Compute it from log_probs, with torch.")

    def sums(self, log_probs: Tensor, sequences: Sequence[TokenSequence]) -> dict[str, Tensor]:
        """The loss and the cross-entropy, summed over the sequences' trained tokens, whose `log_probs` these are."""
        trained = [np.flatnonzero(sequence.weights) for sequence in sequences]
        ids = self._send(np.concatenate([one.ids[at] for one, at in zip(sequences, trained, strict=True)]))
        weights = self._send(np.concatenate([one.weights[at] for one, at in zip(sequences, trained, strict=True)]))
        parts = zip(*(tokens.split(list(map(len, trained))) for tokens in (log_probs, ids)), strict=True)
        losses = torch.cat([self._checked(self._call(own, own_ids), len(own)) for own, own_ids in parts])
        # A function may give a constant for some sequences, and a micro-batch of only those still needs a graph.
        loss = ((losses + 0 * log_probs) * weights).sum()
        return {"loss": loss, "cross_entropy": -(log_probs.detach() * weights).sum()}

    def _call(self, log_probs: Tensor, ids: Tensor) -> object:
        return self._function(log_probs, token_ids=ids) if self._takes_ids else self._function(log_probs)

    def _checked(self, losses: object, tokens: int) -> Tensor:
        if not isinstance(losses, Tensor) or losses.shape != (tokens,):
            raise InputError(
                f"--loss {self._given} must give a loss for each token, of which instep takes the mean over the global "
                f"batch. For {tokens} tokens it gave {shape_in_words(losses)}."
            )
        return losses

    def _send(self, array: np.ndarray) -> Tensor:
        return self._world.accelerator.send(torch.from_numpy(array), self._world.device)


def _parameters(function: object) -> list[str]:
    try:
        return list(inspect.signature(getattr(function, "forward", function)).parameters)  # type: ignore[arg-type]
    except ValueError:  # torch's own functions have no signature
        return []
