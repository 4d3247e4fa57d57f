"""Examples and experiments for the geometry in `math_shapes`: real matrices, real convolutions."""

import math
import random
from collections.abc import Iterator
from fractions import Fraction
from itertools import product
from typing import NamedTuple

import numpy as np

from nanopoly import math_shapes as shapes

MAX_INTERPOLATION = 1_000  # points of P + Q


def random_polygons(count: int, grid: int, seed: int = 0) -> Iterator[tuple[shapes.Cell, ...]]:
    """Hulls of 3 to 8 random points with whole coordinates from 0 to `grid`."""
    rng = random.Random(seed)
    while count > 0:
        points = [(rng.randint(0, grid), rng.randint(0, grid)) for _ in range(rng.randint(3, 8))]
        if len(corners := shapes.hull(points)) >= 3:
            count -= 1
            yield corners


# ---- Closure

# Corners are (row x, column y).
PATTERNS: dict[str, list[tuple[float, float]]] = {
    "x ≤ y": [(0, 0), (1, 1), (0, 1)],
    "y ≥ x + 0.2": [(0, 0.2), (0.8, 1), (0, 1)],
    "x ≤ y, x ≤ 0.6": [(0, 0), (0.6, 0.6), (0.6, 1), (0, 1)],
    "x ≤ y, x ≤ 0.7, y ≥ 0.3": [(0, 0.3), (0.3, 0.3), (0.7, 0.7), (0.7, 1), (0, 1)],
    "|x − y| ≤ 0.15": [(0, 0), (0.15, 0), (1, 0.85), (1, 1), (0.85, 1), (0, 0.15)],
    "x + y ≤ 1": [(0, 0), (1, 0), (0, 1)],
    "centred diamond": [(0.1, 0.5), (0.5, 0.1), (0.9, 0.5), (0.5, 0.9)],
    "tilted band": [(0, 0.15), (1, 0.65), (1, 0.85), (0, 0.35)],
    "causal, y ≤ x": [(0, 0), (1, 0), (1, 1)],
    "causal window of 0.15": [(0, 0), (0.15, 0), (1, 0.85), (1, 1)],
}


def stable_polygon(corners: int) -> shapes.Polygon:
    """A stable convex shape with any number of corners.

    Row x holds the columns from g(x) to 1, where g(x) = x in the lower half of the matrix and g is
    any convex curve above ½ in the upper half. So every row points only into the lower half, a
    plain triangle, and multiplying by a triangle leaves "from g(x) onwards" as it is.
    """
    if not 3 <= corners <= shapes.MAX_CORNERS:
        raise ValueError(f"corners must be from 3 to {shapes.MAX_CORNERS}, not {corners}")
    half = Fraction(1, 2)
    rows = [half * i / (corners - 2) for i in range(corners - 1)]
    return shapes.polygon([*((x, half + 2 * (half - x) ** 2) for x in rows), (1, 1)])


def random_patterns(count: int, seed: int = 0) -> list[shapes.Polygon]:
    """Random convex shapes with corners at quarters: only on a coarse grid are some stable."""
    drawn = random_polygons(count, 4, seed)
    return [tuple((Fraction(x, 4), Fraction(y, 4)) for x, y in shape) for shape in drawn]


def has_slanted_edge(shape: shapes.Polygon) -> bool:
    """Is some edge neither horizontal, nor vertical, nor parallel to the main diagonal?"""
    steps = [(b[0] - a[0], b[1] - a[1]) for a, b in shapes.edges(shape)]
    return any(dx and dy and dx != dy for dx, dy in steps)


def pattern_matrix(shape: shapes.Polygon, size: int) -> np.ndarray:
    """A Boolean matrix whose entry (i, j) says if (i, j) / (size − 1) lies in the shape.

    The shape is one that `polygon`, `compose` or `powers` returned.
    """
    matrix = np.zeros((size, size), dtype=bool)
    if not shape:
        return matrix
    corners = tuple((x * (size - 1), y * (size - 1)) for x, y in shape)
    rows = [x for x, _ in corners]
    for i in range(math.ceil(min(rows)), math.floor(max(rows)) + 1):
        low, high = shapes.cross_section(corners, 0, Fraction(i))
        matrix[i, math.ceil(low) : math.floor(high) + 1] = True
    return matrix


def grid_disagreement(vertices: shapes.Vertices, size: int = 201) -> float:
    """The share of entries in which the Boolean product of two real masks differs from R∘R."""
    shape = shapes.polygon(vertices)
    mask, exact = pattern_matrix(shape, size), pattern_matrix(shapes.compose(shape, shape), size)
    return float(np.mean(mask @ mask != exact))


def receptive_fields(tokens: int, window: int, layers: int) -> list[int]:
    """How many tokens the last one hears after each layer of causal sliding-window attention.

    A token reads itself and the `window` tokens before it.
    """
    lag = np.subtract.outer(np.arange(tokens), np.arange(tokens))
    mask = (lag >= 0) & (lag <= window)
    heard, fields = lag[-1] == 0, []
    for _ in range(layers):
        heard = heard @ mask
        fields.append(int(heard.sum()))
    return fields


# ---- Pick

# name: (sides, the angle of one corner in degrees, lattice). The disk is a 360-gon.
REGULAR_SHAPES = {
    "triangle": (3, 90, "triangular"),
    "square": (4, 45, "square"),
    "hexagon": (6, 0, "triangular"),
    "pentagon": (5, 90, "square"),
    "octagon": (8, 22.5, "square"),
    "disk": (360, 0, "square"),
}

# Each lattice's two unit steps, in the plane.
LATTICES = {"square": ((1, 0), (0, 1)), "triangular": ((1, 0), (0.5, math.sqrt(3) / 2))}

_TRIANGLE = [(0, 0), (2, 0), (0, 2)]
_SQUARE = [(0, 0), (2, 0), (2, 2), (0, 2)]
_DIAMOND = [(1, 0), (0, 1), (-1, 0), (0, -1)]
_PENTAGON = [(0, 2), (-2, 1), (-1, -2), (1, -2), (2, 1)]

# name: (P, Q, lattice)
MINKOWSKI_PAIRS = {
    "triangle + reflected triangle": (_TRIANGLE, [(-x, -y) for x, y in _TRIANGLE], "triangular"),
    "square + diamond": (_SQUARE, _DIAMOND, "square"),
    "pentagon + reflected pentagon": (_PENTAGON, [(-x, -y) for x, y in _PENTAGON], "square"),
}


def regular_shape(name: str, points: int) -> tuple[shapes.Cell, ...]:
    """Grow a regular shape about a lattice point until it holds about this many lattice points.

    Returns the corners of those points' hull, in lattice steps. For a shape that does not fit its
    lattice, the hull has more corners than the name says.
    """
    sides, corner, lattice = REGULAR_SHAPES[name]
    reach = math.isqrt(points) + 3
    cells = np.array(list(product(range(-reach, reach + 1), repeat=2)))
    angles = np.radians(corner + (np.arange(sides) + 0.5) * 360 / sides)  # of the edges' normals
    # The size at which the shape reaches each cell; rounded, so that a whole edge arrives at once.
    size = (cells @ LATTICES[lattice] @ [np.cos(angles), np.sin(angles)]).max(axis=1).round(9)
    sizes, arrivals = np.unique(size, return_counts=True)
    best = sizes[np.abs(arrivals.cumsum() - points).argmin()]
    return shapes.hull((x, y) for x, y in cells[size <= best].tolist())


def gaps(first: shapes.Vertices, second: shapes.Vertices) -> set[shapes.Cell]:
    """The lattice points of P + Q that are no sum of a point of P and a point of Q."""
    p, q = shapes.polygon(first), shapes.polygon(second)
    sums = shapes.sumset(shapes.lattice_points(p), shapes.lattice_points(q))
    return shapes.lattice_points(shapes.minkowski_sum(p, q)) - sums


def reeve_gaps(height: int) -> list[tuple[int, ...]]:
    """The same gaps for twice the tetrahedron (0,0,0), (1,0,0), (0,1,0), (1,1,height)."""

    def points(scale: int) -> set[tuple[int, ...]]:
        box = product(range(scale + 1), range(scale + 1), range(scale * height + 1))
        return {(x, y, z) for x, y, z in box if x + y - scale <= Fraction(z, height) <= min(x, y)}

    sums = {tuple(map(sum, zip(a, b))) for a, b in product(points(1), repeat=2)}
    return sorted(points(2) - sums)


def regular_lattice_polygons() -> list[int]:
    """Every n for which a plane lattice holds a regular n-gon: the crystallographic restriction.

    The n-gon's edges span a lattice that a turn by 360°/n maps onto itself. On two neighbouring
    edges that turn is the integer matrix [[0, −1], [1, t]] with t = 2 cos(360°/n), so t is −1, 0
    or 1. It remains to count the turns that bring each of the three back to the identity.
    """
    orders = []
    for t in (-1, 0, 1):
        turn, n = np.array([[0, -1], [1, t]]), 1
        while not np.array_equal(np.linalg.matrix_power(turn, n), np.eye(2)):
            n += 1
        orders.append(n)
    return orders


class Interpolation(NamedTuple):
    """A convolution with one multiplication for each output: see `interpolation`."""

    outputs: list[shapes.Cell]
    evaluate_a: np.ndarray  # (outputs, |P|)
    evaluate_b: np.ndarray  # (outputs, |Q|)
    evaluate_product: np.ndarray  # (outputs, outputs)

    def multiply(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        """Convolve coefficients listed in the order of `sorted(lattice_points(...))`."""
        # The only place where a meets b. Everything else is a fixed linear map.
        values = (self.evaluate_a @ a) * (self.evaluate_b @ b)
        return np.linalg.solve(self.evaluate_product, values).real

    @property
    def condition(self) -> float:
        """By about this factor the interpolation magnifies rounding errors."""
        return float(np.linalg.cond(self.evaluate_product))


def interpolation(
    first: shapes.Vertices, second: shapes.Vertices, *, unit_circle: bool = False, seed: int = 0
) -> Interpolation:
    """Read two real arrays as polynomials in x and y; evaluate, multiply, and interpolate.

    The points are random in [−1, 1]², or with `unit_circle` complex and of modulus 1, as an FFT's
    are. Those are far better conditioned, but make every multiplication a complex one.
    """
    pair = shapes.polygon(first), shapes.polygon(second)
    if shapes.point_count(shapes.minkowski_sum(*pair)) > MAX_INTERPOLATION:
        raise ValueError(f"too large to interpolate: over {MAX_INTERPOLATION:,} outputs")
    # Exponents count from each shape's lowest row and column, so position does not matter.
    p, q = (np.array(sorted(shapes.lattice_points(shape))) for shape in pair)
    outputs = sorted(shapes.sumset(p.tolist(), q.tolist()))
    nodes = np.random.default_rng(seed).uniform(-1, 1, (len(outputs), 1, 2))
    points = np.exp(1j * np.pi * nodes) if unit_circle else nodes

    def monomials(cells: np.ndarray) -> np.ndarray:  # (cells, 2) -> (points, cells)
        return (points ** (cells - cells.min(axis=0))).prod(axis=2)

    return Interpolation(outputs, monomials(p), monomials(q), monomials(np.array(outputs)))


def interpolation_error(
    vertices: shapes.Vertices, *, unit_circle: bool = False, seed: int = 0
) -> tuple[float, float]:
    """The condition number for P times P, and the largest error on coefficients from −1 to 1."""
    shape = shapes.polygon(vertices)
    method = interpolation(shape, shape, unit_circle=unit_circle, seed=seed)
    cells = sorted(shapes.lattice_points(shape))
    a, b = np.random.default_rng(seed + 1).uniform(-1, 1, (2, len(cells)))
    direct = dict.fromkeys(method.outputs, 0.0)
    for (p, a_p), (q, b_q) in product(zip(cells, a), zip(cells, b)):
        direct[p[0] + q[0], p[1] + q[1]] += a_p * b_q
    try:
        error = np.abs(method.multiply(a, b) - list(direct.values())).max()
    except np.linalg.LinAlgError:  # high powers of a real point underflow to zero
        return math.inf, math.inf
    return method.condition, float(error)
