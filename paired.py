"""Is a difference more than noise? Means with 95% intervals."""

import math
from collections.abc import Sequence

import numpy as np


def mean_and_margin(values: Sequence[float]) -> tuple[float, float | None]:
    """The mean, and half the width of its Student's t interval. One value gives no interval."""
    n, mean = len(values), float(np.mean(values))
    return mean, _t95(n - 1) * float(np.std(values, ddof=1)) / math.sqrt(n) if n > 1 else None


def grouped_mean_and_margin(values: np.ndarray, groups: np.ndarray) -> tuple[float, float | None]:
    """The same when only whole groups are independent, as tokens that share a window are not."""
    mean, (names, group) = float(values.mean()), np.unique(groups, return_inverse=True)
    if (n := len(names)) < 2:
        return mean, None
    residuals = np.bincount(group, values - mean)  # one sum for each group
    return mean, _t95(n - 1) * math.sqrt(n / (n - 1) * (residuals**2).sum()) / len(values)


def _t95(degrees: int) -> float:
    """The t that 95% of Student's distribution lies within.

    With t = √degrees · tan θ, its density is cos θ to the power degrees - 1: easy to add up.
    """
    edges = np.linspace(0, math.pi / 2, 100_001)
    mass = np.cumsum(np.cos((edges[:-1] + edges[1:]) / 2) ** (degrees - 1))
    return math.sqrt(degrees) * math.tan(np.interp(0.95 * mass[-1], mass, edges[1:]))
