"""Prompts with the replies to other prompts, on which KTO estimates how far a policy is from its reference."""

from dataclasses import replace

import numpy as np

from instep.data.tokenized.dataset import Rows
from instep.data.tokenized.sequence import TokenSequence


class WithMismatched(Rows):
    """Rows of one sequence, each as two: itself, and its prompt with another row's reply.

    The other row depends on the data alone. So a reference's log-probabilities hold for all epochs and batch sizes.
    """

    def __init__(self, rows: Rows, max_length: int) -> None:
        super().__init__(rows._stores, rows._selection)
        self._max_length = max_length
        prompts = self.column("prompt_hash")
        order, most_alike = np.argsort(prompts, kind="stable"), np.unique(prompts, return_counts=True)[1].max(initial=1)
        self.partners = np.empty_like(order)
        """Whose reply each row gets. It is of another prompt, unless one prompt has over half of all rows."""
        self.partners[order] = np.roll(order, min(most_alike, len(order) // 2))

    def __getitem__(self, index: int) -> tuple[TokenSequence, ...]:
        [own], [other] = super().__getitem__(index), super().__getitem__(self.partners[index])
        end, start = (int(np.flatnonzero(sequence.weights)[0]) for sequence in (own, other))

        def joined(prompt: np.ndarray, reply: np.ndarray) -> np.ndarray:
            return np.concatenate([prompt[:end], reply[start:]])[: self._max_length]

        return own, replace(own, ids=joined(own.ids, other.ids), weights=joined(own.weights, other.weights))
