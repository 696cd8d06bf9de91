"""Intervals and paired tests, by the half-sample bootstrap.

Drawing with replacement would repeat stories, and so lower every distinct score. Each draw here
keeps a random half instead: the mean of a half varies over the draws as much as the mean of the
whole varies over test sets. A metric takes a `Resamples`, and gives a value for each of its rows.
"""

import math
from statistics import NormalDist
from typing import TypeAlias

import numpy as np
from jaxtyping import Float

Resamples: TypeAlias = Float[np.ndarray, "R stories"]  # 1 where a row counts a story, and else 0.
Values: TypeAlias = Float[np.ndarray, " R"]

DRAWS = 200
FEWEST_TITLES = 10


def halves(count: int) -> Resamples:
    """A row that keeps everything, then the draws if there is enough to draw from.

    They depend on the count alone, so systems that were scored apart can be paired.
    """
    rng = np.random.RandomState(0)
    draws = [rng.permutation(count) < count // 2 for _ in range(DRAWS * (count >= FEWEST_TITLES))]
    return np.array([np.ones(count), *draws])


def ratio(
    kept: Resamples, part: Float[np.ndarray, " stories"], whole: Float[np.ndarray, "..."]
) -> Values:
    """One sum over another. A share of nothing is 0."""
    totals = kept @ np.broadcast_to(whole, len(part))
    return kept @ part / np.where(totals, totals, 1)


def margin(draws: Values) -> float:
    """Half the width of the 95% interval."""
    return NormalDist().inv_cdf(0.975) * float(np.std(draws, ddof=1))


def p_value(difference: float, draws: Values) -> float:
    """Two-sided, for a difference between two systems and its value in each draw."""
    if not (error := float(np.std(draws, ddof=1))):
        return float(difference == 0)
    return math.erfc(abs(difference) / error / math.sqrt(2))
