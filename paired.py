"""Is a difference more than noise? Means with 95% intervals."""

import math
from collections.abc import Sequence
from statistics import NormalDist

import numpy as np


def mean_and_margin(values: Sequence[float], comparisons: int = 1) -> tuple[float, float | None]:
    """The mean, and half the width of its Student's t interval. One value gives no interval.

    With several `comparisons` it is widened, so that 95% holds for all at once (Bonferroni).
    """
    n, mean = len(values), float(np.mean(values))
    if n < 2:
        return mean, None
    return mean, _t(n - 1, 1 - 0.05 / comparisons) * float(np.std(values, ddof=1)) / math.sqrt(n)


def seeds_needed(values: Sequence[float], comparisons: int = 1) -> float:
    """About how many would show a gap of this size and spread, in four studies out of five."""
    mean, spread = float(np.mean(values)), float(np.std(values, ddof=1))
    clear, likely = map(NormalDist().inv_cdf, (1 - 0.025 / comparisons, 0.8))
    # The last term is what Student's t costs over a normal distribution.
    return math.ceil(((clear + likely) * spread / mean) ** 2 + clear**2 / 2) if mean else math.inf


def grouped_mean_and_margin(values: np.ndarray, groups: np.ndarray) -> tuple[float, float | None]:
    """The same when only whole groups are independent, as tokens that share a window are not."""
    mean, (names, group) = float(values.mean()), np.unique(groups, return_inverse=True)
    if (n := len(names)) < 2:
        return mean, None
    residuals = np.bincount(group, values - mean)  # one sum for each group
    return mean, _t(n - 1, 0.95) * math.sqrt(n / (n - 1) * (residuals**2).sum()) / len(values)


def _t(degrees: int, share: float) -> float:
    """The t that this share of Student's distribution lies within.

    With t = √degrees · tan θ, its density is cos θ to the power degrees - 1: easy to add up.
    """
    edges = np.linspace(0, math.pi / 2, 100_001)
    mass = np.cumsum(np.cos((edges[:-1] + edges[1:]) / 2) ** (degrees - 1))
    return math.sqrt(degrees) * math.tan(np.interp(share * mass[-1], mass, edges[1:]))
