"""Means and proportions with their 95% confidence intervals."""

import math
from dataclasses import dataclass

import numpy as np

_Z = 1.959964
# Student's t at 97.5% for 1 to 4 degrees of freedom, where the series below is too coarse.
_FIRST_QUANTILES = (12.7062, 4.3027, 3.1824, 2.7764)


@dataclass(frozen=True)
class Interval:
    """An estimate with its 95% confidence interval."""

    value: float
    low: float | None
    high: float | None
    """The bounds are None where a single value gives no idea of the spread."""

    def __format__(self, style: str) -> str:
        bounds = "" if self.low is None else f" ({self.low:{style}} to {self.high:{style}})"
        return f"{self.value:{style}}{bounds}"


def mean_of(values: np.ndarray) -> Interval:
    """The mean, with Student's interval."""
    mean, count = float(values.mean()), len(values)
    if count == 1:
        return Interval(mean, None, None)
    margin = _t_quantile(count - 1) * float(values.std(ddof=1)) / math.sqrt(count)
    return Interval(mean, mean - margin, mean + margin)


def share_of(outcomes: np.ndarray) -> Interval:
    """The proportion, with Wilson's interval. That is too wide for outcomes between 0 and 1, such as ties."""
    share, count = float(outcomes.mean()), len(outcomes)
    centre = (count * share + _Z**2 / 2) / (count + _Z**2)
    margin = _Z * math.sqrt(count * share * (1 - share) + _Z**2 / 4) / (count + _Z**2)
    return Interval(share, max(0.0, centre - margin), min(1.0, centre + margin))


def _t_quantile(degrees: int) -> float:
    """Student's t at 97.5% for those degrees of freedom, by Fisher's expansion around the normal quantile."""
    if degrees <= len(_FIRST_QUANTILES):
        return _FIRST_QUANTILES[degrees - 1]
    terms = (
        _Z,
        (_Z**3 + _Z) / 4,
        (5 * _Z**5 + 16 * _Z**3 + 3 * _Z) / 96,
        (3 * _Z**7 + 19 * _Z**5 + 17 * _Z**3 - 15 * _Z) / 384,
        (79 * _Z**9 + 776 * _Z**7 + 1482 * _Z**5 - 1920 * _Z**3 - 945 * _Z) / 92160,
    )
    return sum(term / degrees**power for power, term in enumerate(terms))
