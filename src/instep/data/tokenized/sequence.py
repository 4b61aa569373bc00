"""Token ids with their loss mask."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, eq=False)
class TokenSequence:
    """One sequence of token ids, with its loss mask as a weight for each token."""

    ids: NDArray[np.int64]
    weights: NDArray[np.float32]
    """Above 0 where the token is a trained target. Nothing predicts the first token, so its weight is 0."""
