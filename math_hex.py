"""Hexagonal grids: convolution with and without wrap-around, attention masks, and blurs.

A cell is written (q, r). It lies q steps along one axis and r steps along another, which is turned
60° from the first. These are the cells of the hexagon of radius 1:

       (-1, 1) (0, 1)
    (-1, 0) (0, 0) (1, 0)
       (0, -1) (1, -1)
"""

import math
from collections import Counter
from collections.abc import Collection
from fractions import Fraction
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

if TYPE_CHECKING:
    import torch

MAX_RADIUS = 40  # this hexagon has 4,921 cells, which already make 24 million pairs
MAX_BLUR_STEPS = 30

Cell = tuple[int, int]


def ring_of(cell: Cell) -> int:
    """The number of steps from the centre to this cell."""
    q, r = cell
    return max(abs(q), abs(r), abs(q + r))


def hexagon(radius: int) -> list[Cell]:
    """The 3R² + 3R + 1 cells within R steps of the centre, sorted. Masks use this order."""
    if not 1 <= radius <= MAX_RADIUS:
        raise ValueError(f"the radius must be from 1 to {MAX_RADIUS}, not {radius}")
    return _cells(radius)


def _cells(radius: int) -> list[Cell]:
    """Like `hexagon` without its limit, since a convolution's outputs reach twice as far."""
    steps = range(-radius, radius + 1)
    return [(q, r) for q in steps for r in steps if ring_of((q, r)) <= radius]


# ---- Convolution
#
# In the convolution y = a ∗ b, the product of a at one cell and b at another is added to the output
# at the sum of the two cells. With wrap-around, a sum that leaves the hexagon comes back in on the
# opposite side, as if copies of the hexagon tiled the plane.


def torus_index(cell: Cell, radius: int) -> int:
    """φ(q, r), which numbers the N cells of a wrapped hexagon from 0 to N − 1.

    Adding two cells adds their numbers modulo N. So a wrapped hexagonal convolution is an ordinary
    cyclic convolution of length N, which an FFT can compute.
    """
    q, r = cell
    cell_count = 3 * radius**2 + 3 * radius + 1
    return ((radius + 1) * q - radius * r) % cell_count


def products_per_output(radius: int, *, wrap: bool) -> dict[Cell, int]:
    """How many products land on each output when two hexagonal arrays are convolved."""
    outputs, destinations = _outputs_and_destinations(radius, wrap)
    counts = np.bincount(destinations.ravel())
    return dict(zip(outputs, counts.tolist()))


def _outputs_and_destinations(radius: int, wrap: bool) -> tuple[list[Cell], np.ndarray]:
    """The output cells, and an array whose entry (i, j) says which one receives a[i] · b[j]."""
    inputs = hexagon(radius)
    # No sum of two inputs leaves a hexagon of twice the radius. Wrapping around that larger hexagon
    # therefore changes nothing, and the same code serves both cases.
    output_radius = radius if wrap else 2 * radius
    outputs = sorted(_cells(output_radius), key=lambda cell: torus_index(cell, output_radius))
    numbers = np.array([torus_index(cell, output_radius) for cell in inputs])
    destinations = (numbers[:, None] + numbers) % len(outputs)  # (inputs, inputs)
    return outputs, destinations


class Learning(NamedTuple):
    """How one output of y = a ∗ b learns. Each field is a mean over seeds."""

    speed: float  # its entry on the neural tangent kernel's diagonal, before training
    error: float  # its squared error before training
    removed: float  # how much of that squared error the training removed


def learning_speeds(
    radius: int = 4, *, wrap: bool, seeds: int = 12, steps: int = 20, seed: int = 0
) -> dict[Cell, Learning]:
    """Train both factors of y = a ∗ b on random targets by gradient descent on ½ Σ (y − target)².

    The settings are our own choice: factors and targets are drawn uniformly from [−1, 1], and
    training takes 20 steps at a learning rate of 0.1 divided by the number of cells.
    """
    if seeds < 1 or steps < 0:
        raise ValueError("the experiment needs at least 1 seed, and 0 or more steps")
    outputs, destinations = _outputs_and_destinations(radius, wrap)
    input_count = len(destinations)
    learning_rate = 0.1 / input_count

    def sum_by_output(pairs: np.ndarray) -> np.ndarray:  # (inputs, inputs) -> (outputs,)
        return np.bincount(destinations.ravel(), weights=pairs.ravel())

    def convolve(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return sum_by_output(np.outer(a, b))

    runs = []
    for run in range(seeds):
        rng = np.random.default_rng([seed, run])
        a = rng.uniform(-1, 1, input_count)
        b = rng.uniform(-1, 1, input_count)
        target = rng.uniform(-1, 1, len(outputs))

        # An output's speed is |∂y/∂a|² + |∂y/∂b|². Each of its products adds a[i]² + b[j]².
        speed = sum_by_output(a[:, None] ** 2 + b**2)
        residual = convolve(a, b) - target
        initial_error = residual**2
        for _ in range(steps):
            # The loss's gradient for one product is the residual of the output that receives it.
            product_gradient = residual[destinations]  # (inputs, inputs)
            a_gradient = product_gradient @ b
            b_gradient = a @ product_gradient
            a = a - learning_rate * a_gradient
            b = b - learning_rate * b_gradient
            residual = convolve(a, b) - target
        removed = initial_error - residual**2
        runs.append([speed, initial_error, removed])

    means = np.mean(runs, axis=0).T  # (outputs, 3)
    return {cell: Learning(*row) for cell, row in zip(outputs, means.tolist())}


# ---- Attention masks


def links(radius: int, rings: Collection[int] = (1,), far: int = 0, seed: int = 0) -> np.ndarray:
    """A Boolean array of shape (cells, cells), whose entry (i, j) says if cell i attends to cell j.

    Each cell attends to itself, to the cells at the distances in `rings`, and to `far` random cells
    from beyond the last ring. A far link goes one way only.
    """
    # Small integers save memory in the arrays below, which have an entry for every pair of cells.
    q, r = np.array(hexagon(radius), dtype=np.int16).T
    if not all(1 <= ring <= 2 * radius for ring in rings):
        raise ValueError(f"on a map of radius {radius}, rings go from 1 to {2 * radius}")
    dq = q[:, None] - q
    dr = r[:, None] - r
    distance = (abs(dq) + abs(dr) + abs(dq + dr)) // 2  # (cells, cells)

    is_far = distance > max(rings, default=0)
    most_far_links = is_far.sum(axis=1).min()
    if not 0 <= far <= most_far_links:
        raise ValueError(
            f"this map has room for 0 to {most_far_links} far links per cell, not {far}"
        )

    mask = np.isin(distance, [0, *rings])
    rng = np.random.default_rng(seed)
    for cell in range(len(mask)):
        candidates = np.flatnonzero(is_far[cell])
        chosen = rng.choice(candidates, far, replace=False)
        mask[cell, chosen] = True
    return mask


def attention_mask(
    radius: int, rings: Collection[int] = (1,), far: int = 0, seed: int = 0
) -> "torch.Tensor":
    """`links` as a tensor, for the `attn_mask` argument of `scaled_dot_product_attention`.

    Give that function one token for each cell, in the order of `hexagon(radius)`.
    """
    import torch  # imported here because it loads slowly, and nothing else in this file needs it

    return torch.from_numpy(links(radius, rings, far, seed))


def layers_to_connect(mask: np.ndarray) -> int | None:
    """The number of attention layers after which every cell has information from every other.

    Returns None if no number of layers is enough.
    """
    attended = [np.flatnonzero(row).tolist() for row in np.asarray(mask)]
    cell_count = len(attended)

    # known[i] is the set of cells whose information has reached cell i. Each set is stored as the
    # bits of an integer, because `|` joins two of those much faster than two Python sets.
    known = [1 << cell for cell in range(cell_count)]
    all_cells = (1 << cell_count) - 1
    layers = 0
    while any(cells != all_cells for cells in known):
        known_after = known.copy()
        for cell in range(cell_count):
            for source in attended[cell]:
                known_after[cell] |= known[source]
        if known_after == known:
            return None
        known = known_after
        layers += 1
    return layers


# ---- Blurs
#
# One step of a blur replaces each cell by the mean of a few cells around it. A blur is round if
# repeating it spreads a single point equally far in every direction.


class Blur(NamedTuple):
    """A blur, and the lattice that it lives on."""

    cells: list[Cell]  # the cells that it averages, relative to the centre
    cosine: Fraction  # the cosine of the angle between the lattice's two axes


BLURS = {
    "hexagonal, 7 cells": Blur(hexagon(1), Fraction(1, 2)),
    "square, 5 cells": Blur([(0, 0), (1, 0), (0, 1), (-1, 0), (0, -1)], Fraction(0)),
    "square, 9 cells": Blur([(q, r) for q in (-1, 0, 1) for r in (-1, 0, 1)], Fraction(0)),
}


def moment_ratio(blur: Blur, steps: int, order: int = 4) -> Fraction:
    """Blur a point `steps` times, and measure how round the result is. A ratio of 1 means round.

    The ratio is the largest moment of this order along any direction, divided by the smallest.
    Twelve lattice directions are compared, exactly. They include the axes and diagonals, where a
    square blur has its extremes. A moment is a polynomial of degree `order` in the direction, so
    if it is the same along more than `order` directions, it is the same along all.
    """
    if not 1 <= steps <= MAX_BLUR_STEPS or order not in (2, 4, 6):
        raise ValueError(f"steps must be from 1 to {MAX_BLUR_STEPS}, and the order 2, 4 or 6")
    weights = _blurred_point(blur, steps)

    def dot(a: Cell, b: Cell) -> Fraction:
        """The dot product in the plane, where the lattice's axes need not be at right angles."""
        return a[0] * b[0] + a[1] * b[1] + blur.cosine * (a[0] * b[1] + a[1] * b[0])

    def moment(direction: Cell) -> Fraction:
        total = sum(weight * dot(cell, direction) ** order for cell, weight in weights.items())
        squared_length = dot(direction, direction)
        return total / squared_length ** (order // 2)

    directions = [(1, 0)] + [(q, 1) for q in range(-5, 6)]
    moments = [moment(direction) for direction in directions]
    return max(moments) / min(moments)


def _blurred_point(blur: Blur, steps: int) -> Counter[Cell]:
    """The weight on each cell after blurring. It sums in place of averaging, to stay exact."""
    weights = Counter({(0, 0): 1})
    for _ in range(steps):
        blurred: Counter[Cell] = Counter()
        for (q, r), weight in weights.items():
            for dq, dr in blur.cells:
                blurred[q + dq, r + dr] += weight
        weights = blurred
    return weights


def sampling_saving() -> float:
    """The share of samples that a hexagonal grid saves on a signal with a round spectrum.

    Sampling a signal tiles the frequency plane with copies of its spectrum, which must not overlap.
    The area of one tile is the density of the samples. So the saving comes from comparing the
    hexagon and the square that just enclose the unit circle.
    """
    # A regular n-gon around the unit circle has the area n · tan(π / n).
    hexagon_area = 6 * math.tan(math.pi / 6)
    square_area = 4 * math.tan(math.pi / 4)
    return 1 - hexagon_area / square_area
