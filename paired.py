"""Is a difference more than noise? Means with 95% intervals."""

import math
from collections.abc import Sequence
from statistics import NormalDist

import numpy as np


def mean_and_margin(values: Sequence[float], comparisons: int = 1) -> tuple[float, float | None]:
    """The mean, and half the width of its Student's t interval. One value gives no interval.

    With several `comparisons` it is widened, so that 95% holds for all at once (Bonferroni).
    """
    n = len(values)
    mean = float(np.mean(values))
    if n < 2:
        return mean, None
    standard_error = float(np.std(values, ddof=1)) / math.sqrt(n)
    return mean, _t(n - 1, 1 - 0.05 / comparisons) * standard_error


def seeds_needed(values: Sequence[float], comparisons: int = 1) -> float:
    """About how many seeds would show a gap of this size and spread, in four studies of five."""
    mean = float(np.mean(values))
    if mean == 0:
        return math.inf
    spread = float(np.std(values, ddof=1))
    z_interval = NormalDist().inv_cdf(1 - 0.025 / comparisons)
    z_power = NormalDist().inv_cdf(0.8)
    if_normal = ((z_interval + z_power) * spread / mean) ** 2
    return math.ceil(if_normal + z_interval**2 / 2)  # Student's t needs a few more


def grouped_mean_and_margin(values: np.ndarray, groups: np.ndarray) -> tuple[float, float | None]:
    """Like mean_and_margin, where only whole groups are independent, such as windows of tokens."""
    mean = float(values.mean())
    names, group = np.unique(groups, return_inverse=True)
    n = len(names)
    if n < 2:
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
