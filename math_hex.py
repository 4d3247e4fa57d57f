"""Hexagonal grids: convolution with and without wrap-around, attention masks, and blurs.

A cell is (q, r): q steps along one axis and r along another, 60° from it. Radius 1 is

       (-1, 1) (0, 1)
    (-1, 0) (0, 0) (1, 0)
       (0, -1) (1, -1)
"""

import math
from collections import Counter
from collections.abc import Collection
from fractions import Fraction
from functools import reduce
from itertools import product
from operator import or_
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

if TYPE_CHECKING:
    import torch

MAX_RADIUS = 40  # 4,921 cells, so 24 million pairs of cells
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
    span = range(-radius, radius + 1)
    return [(q, r) for q in span for r in span if ring_of((q, r)) <= radius]


# ---- Convolution


def torus_index(cell: Cell, radius: int) -> int:
    """φ(q, r), the cell's number in Z_N when hexagons of this radius tile the plane.

    φ numbers the hexagon's N cells 0 to N − 1 and turns adding cells into adding numbers, so a
    wrapped hexagonal convolution is an ordinary cyclic one, and one FFT computes it.
    """
    q, r = cell
    return ((radius + 1) * q - radius * r) % (3 * radius**2 + 3 * radius + 1)


def products_per_output(radius: int, *, wrap: bool) -> dict[Cell, int]:
    """How many products land on each output when two hexagonal arrays are convolved."""
    outputs, landing = _landing(radius, wrap)
    return dict(zip(outputs, np.bincount(landing.ravel()).tolist()))


def _landing(radius: int, wrap: bool) -> tuple[list[Cell], np.ndarray]:
    """The output cells, and for each pair (i, j) the output that receives a[i] · b[j]."""
    inputs = hexagon(radius)
    reach = radius if wrap else 2 * radius  # a torus of twice the radius is too big to wrap
    outputs = sorted(_cells(reach), key=lambda cell: torus_index(cell, reach))
    index = np.array([torus_index(cell, reach) for cell in inputs])
    return outputs, (index[:, None] + index) % len(outputs)


class Learning(NamedTuple):
    """How one output of y = a ∗ b learns, as a mean over seeds."""

    speed: float  # its entry on the neural tangent kernel's diagonal, at the start
    error: float  # its squared error at the start
    removed: float  # how much of that the training removed


def learning_speeds(
    radius: int = 4, *, wrap: bool, seeds: int = 12, steps: int = 20, seed: int = 0
) -> dict[Cell, Learning]:
    """Train both factors of y = a ∗ b on random targets by gradient descent on ½ Σ (y − target)².

    Our choices: factors and targets uniform in [−1, 1], and 20 steps at rate 0.1 / cells.
    """
    if seeds < 1 or steps < 0:
        raise ValueError("the experiment needs at least 1 seed, and 0 or more steps")
    outputs, landing = _landing(radius, wrap)
    rate = 0.1 / len(landing)

    def collect(pairs: np.ndarray) -> np.ndarray:  # (inputs, inputs) -> (outputs,)
        return np.bincount(landing.ravel(), pairs.ravel())

    runs = []
    for run in range(seeds):
        rng = np.random.default_rng([seed, run])
        a, b = rng.uniform(-1, 1, (2, len(landing)))
        target = rng.uniform(-1, 1, len(outputs))
        speed = collect(a[:, None] ** 2 + b**2)  # |∂y/∂a|² + |∂y/∂b|²
        miss = first_miss = collect(np.outer(a, b)) - target
        for _ in range(steps):
            blame = miss[landing]  # ∂loss / ∂(a[i] · b[j])
            a, b = a - rate * (blame @ b), b - rate * (a @ blame)
            miss = collect(np.outer(a, b)) - target
        runs.append([speed, first_miss**2, first_miss**2 - miss**2])
    return {cell: Learning(*row) for cell, row in zip(outputs, np.mean(runs, axis=0).T.tolist())}


# ---- Attention masks


def links(radius: int, rings: Collection[int] = (1,), far: int = 0, seed: int = 0) -> np.ndarray:
    """A Boolean (cells, cells) array: may cell i read cell j?

    Each cell reads itself, the cells at the distances in `rings`, and `far` random cells from
    beyond the last ring. A far link goes one way only.
    """
    q, r = np.array(hexagon(radius), dtype=np.int16).T
    if not all(1 <= ring <= 2 * radius for ring in rings):
        raise ValueError(f"on a map of radius {radius}, rings go from 1 to {2 * radius}")
    dq, dr = q[:, None] - q, r[:, None] - r
    distance = (abs(dq) + abs(dr) + abs(dq + dr)) // 2
    beyond = distance > max(rings, default=0)
    most = beyond.sum(axis=1).min()
    if not 0 <= far <= most:
        raise ValueError(f"this map has room for 0 to {most} far links per cell, not {far}")
    mask = np.isin(distance, [0, *rings])
    rng = np.random.default_rng(seed)
    for row, candidates in zip(mask, beyond):
        row[rng.choice(np.flatnonzero(candidates), far, replace=False)] = True
    return mask


def attention_mask(
    radius: int, rings: Collection[int] = (1,), far: int = 0, seed: int = 0
) -> "torch.Tensor":
    """`links` as the `attn_mask` of `scaled_dot_product_attention`; tokens in `hexagon` order."""
    import torch  # here, so that the rest of the mathematics starts quickly and runs without it

    return torch.from_numpy(links(radius, rings, far, seed))


def layers_to_connect(mask: np.ndarray) -> int | None:
    """The attention layers it takes for every cell to hear from every other; None if never."""
    reads = [np.flatnonzero(row).tolist() for row in np.asarray(mask)]
    heard = [1 << cell for cell in range(len(reads))]  # sets of cells, as the bits of an integer
    everyone, layers = sum(heard), 0
    while any(known != everyone for known in heard):
        merged = [reduce(or_, (heard[j] for j in row), own) for row, own in zip(reads, heard)]
        if merged == heard:
            return None
        heard, layers = merged, layers + 1
    return layers


# ---- Blurs: each step averages over a few cells


class Blur(NamedTuple):
    cells: list[Cell]
    cosine: Fraction  # of the angle between the lattice's two axes


BLURS = {
    "hexagonal, 7 cells": Blur(hexagon(1), Fraction(1, 2)),
    "square, 5 cells": Blur([(0, 0), (1, 0), (0, 1), (-1, 0), (0, -1)], Fraction(0)),
    "square, 9 cells": Blur([(q, r) for q in (-1, 0, 1) for r in (-1, 0, 1)], Fraction(0)),
}


def moment_ratio(blur: Blur, steps: int, order: int = 4) -> Fraction:
    """Blur a point `steps` times; return its largest moment along a direction, over its smallest.

    Twelve lattice directions are compared, exactly. They include the axes and diagonals, where a
    square blur has its extremes. A moment is a polynomial of degree `order` in the direction, so
    if it is the same along more than `order` directions, it is the same along all.
    """
    if not 1 <= steps <= MAX_BLUR_STEPS or order not in (2, 4, 6):
        raise ValueError(f"steps must be from 1 to {MAX_BLUR_STEPS}, and the order 2, 4 or 6")
    spread = Counter({(0, 0): 1})  # walks that end at each cell
    for _ in range(steps):
        before, spread = spread, Counter()
        for ((q, r), walks), (dq, dr) in product(before.items(), blur.cells):
            spread[q + dq, r + dr] += walks

    def dot(a: Cell, b: Cell) -> Fraction:
        return a[0] * b[0] + a[1] * b[1] + blur.cosine * (a[0] * b[1] + a[1] * b[0])

    def moment(u: Cell) -> Fraction:
        total = sum(walks * dot(cell, u) ** order for cell, walks in spread.items())
        return total / dot(u, u) ** (order // 2)

    directions = [(1, 0), *((q, 1) for q in range(-5, 6))]
    moments = [moment(direction) for direction in directions]
    return max(moments) / min(moments)


def sampling_saving() -> float:
    """The share of samples that a hexagonal grid saves on a signal with a round spectrum.

    Sampling tiles the frequency plane with copies of the spectrum, one cell each, and a cell's
    area is the sampling density. So compare the hexagon and the square around the unit circle.
    """
    hexagon_area, square_area = (sides * math.tan(math.pi / sides) for sides in (6, 4))
    return 1 - hexagon_area / square_area
