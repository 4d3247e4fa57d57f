"""Example shapes, and experiments that test `math_shapes` on actual matrices and convolutions."""

import math
import random
from collections.abc import Iterator
from fractions import Fraction
from itertools import product
from typing import NamedTuple

import numpy as np

from nanopoly import math_shapes as shapes

MAX_INTERPOLATION = 1_000  # the most lattice points that P + Q may have


def random_polygons(count: int, grid: int, seed: int = 0) -> Iterator[tuple[shapes.Cell, ...]]:
    """Convex polygons, each the hull of 3 to 8 random points with coordinates from 0 to `grid`."""
    rng = random.Random(seed)
    made = 0
    while made < count:
        point_count = rng.randint(3, 8)
        points = [(rng.randint(0, grid), rng.randint(0, grid)) for _ in range(point_count)]
        corners = shapes.hull(points)
        if len(corners) >= 3:  # points that all lie on one line make no polygon
            made += 1
            yield corners


# ---- Shapes inside a matrix

# Each corner is (row x, column y).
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

    Row x is nonzero from some column g(x) to the end. In the lower half of the matrix g(x) = x,
    which is a plain upper triangle. In the upper half, g can be any convex curve that stays above
    ½. In a product, each row therefore combines only rows of that plain triangle, and the result
    is again nonzero from column g(x) to the end.
    """
    if not 3 <= corners <= shapes.MAX_CORNERS:
        raise ValueError(f"corners must be from 3 to {shapes.MAX_CORNERS}, not {corners}")
    half = Fraction(1, 2)
    rows = [half * i / (corners - 2) for i in range(corners - 1)]
    parabola = [(x, half + 2 * (half - x) ** 2) for x in rows]  # from (0, 1) to (½, ½)
    return shapes.polygon([*parabola, (1, 1)])


def random_patterns(count: int, seed: int = 0) -> list[shapes.Polygon]:
    """Random convex shapes with corners at multiples of ¼. On a fine grid few would be stable."""
    drawn = random_polygons(count, grid=4, seed=seed)
    return [tuple((Fraction(x, 4), Fraction(y, 4)) for x, y in shape) for shape in drawn]


def has_slanted_edge(shape: shapes.Polygon) -> bool:
    """Is some edge neither horizontal, nor vertical, nor parallel to the main diagonal?"""
    steps = [(b[0] - a[0], b[1] - a[1]) for a, b in shapes.edges(shape)]
    return any(dx != 0 and dy != 0 and dx != dy for dx, dy in steps)


def pattern_matrix(shape: shapes.Polygon, size: int) -> np.ndarray:
    """A Boolean matrix whose entry (i, j) says if (i, j) / (size − 1) lies in the shape.

    The shape must be one that `polygon`, `compose` or `powers` returned.
    """
    matrix = np.zeros((size, size), dtype=bool)
    if not shape:
        return matrix
    corners = tuple((x * (size - 1), y * (size - 1)) for x, y in shape)
    rows = [x for x, _ in corners]
    for i in range(math.ceil(min(rows)), math.floor(max(rows)) + 1):
        low, high = shapes.cross_section(corners, axis=0, at=Fraction(i))
        matrix[i, math.ceil(low) : math.floor(high) + 1] = True
    return matrix


def grid_disagreement(vertices: shapes.Vertices, size: int = 201) -> float:
    """The share of entries in which the product of two Boolean matrices differs from R∘R."""
    shape = shapes.polygon(vertices)
    mask = pattern_matrix(shape, size)
    measured = mask @ mask
    predicted = pattern_matrix(shapes.compose(shape, shape), size)
    return float(np.mean(measured != predicted))


def receptive_fields(tokens: int, window: int, layers: int) -> list[int]:
    """How many tokens can influence the last one, after each layer of sliding-window attention.

    A token attends to itself and to the `window` tokens before it.
    """
    positions = np.arange(tokens)
    lag = positions[:, None] - positions  # (tokens, tokens)
    mask = (lag >= 0) & (lag <= window)
    has_influence = positions == tokens - 1  # before any attention, only the last token does
    fields = []
    for _ in range(layers):
        has_influence = has_influence @ mask
        fields.append(int(has_influence.sum()))
    return fields


# ---- Shapes as polynomials

# Each shape has a number of sides, the direction of one corner in degrees, and a lattice.
REGULAR_SHAPES = {
    "triangle": (3, 90, "triangular"),
    "square": (4, 45, "square"),
    "hexagon": (6, 0, "triangular"),
    "pentagon": (5, 90, "square"),
    "octagon": (8, 22.5, "square"),
    "disk": (360, 0, "square"),  # a 360-gon is round enough
}

# A lattice is given by its two unit steps, as vectors in the plane.
LATTICES = {"square": ((1, 0), (0, 1)), "triangular": ((1, 0), (0.5, math.sqrt(3) / 2))}

_TRIANGLE = [(0, 0), (2, 0), (0, 2)]
_SQUARE = [(0, 0), (2, 0), (2, 2), (0, 2)]
_DIAMOND = [(1, 0), (0, 1), (-1, 0), (0, -1)]
_PENTAGON = [(0, 2), (-2, 1), (-1, -2), (1, -2), (2, 1)]

# Each example holds P, Q, and the lattice that they are drawn on.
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
    sides, corner_angle, lattice = REGULAR_SHAPES[name]
    reach = math.isqrt(points) + 3  # the shape cannot grow further than this from the origin
    cells = np.array(list(product(range(-reach, reach + 1), repeat=2)))
    positions = cells @ LATTICES[lattice]  # (cells, 2)

    # Each edge faces the direction halfway between two corners.
    angles = np.radians(corner_angle + (np.arange(sides) + 0.5) * 360 / sides)
    normals = np.array([np.cos(angles), np.sin(angles)])  # (2, sides)
    # The growing shape takes in a cell once all its edges have passed it. Rounding makes the cells
    # along one edge join at exactly the same size.
    joining_size = (positions @ normals).max(axis=1).round(9)

    sizes, cells_joining = np.unique(joining_size, return_counts=True)
    cells_held = cells_joining.cumsum()
    best_size = sizes[np.abs(cells_held - points).argmin()]
    inside = cells[joining_size <= best_size]
    return shapes.hull((x, y) for x, y in inside.tolist())


def gaps(first: shapes.Vertices, second: shapes.Vertices) -> set[shapes.Cell]:
    """The lattice points of P + Q that are not the sum of a lattice point of P and one of Q."""
    p = shapes.polygon(first)
    q = shapes.polygon(second)
    sums = shapes.sumset(shapes.lattice_points(p), shapes.lattice_points(q))
    return shapes.lattice_points(shapes.minkowski_sum(p, q)) - sums


def reeve_gaps(height: int) -> list[tuple[int, ...]]:
    """The gaps of P + P, where P is the tetrahedron (0,0,0), (1,0,0), (0,1,0), (1,1,height)."""

    def lattice_points(scale: int) -> set[tuple[int, ...]]:
        """The lattice points of the tetrahedron, enlarged `scale` times."""
        box = product(range(scale + 1), range(scale + 1), range(scale * height + 1))
        return {(x, y, z) for x, y, z in box if x + y - scale <= Fraction(z, height) <= min(x, y)}

    points = lattice_points(scale=1)
    sums = {(a[0] + b[0], a[1] + b[1], a[2] + b[2]) for a in points for b in points}
    return sorted(lattice_points(scale=2) - sums)


def regular_lattice_polygons() -> list[int]:
    """Every n for which a plane lattice holds a regular n-gon: the crystallographic restriction.

    The n-gon's edges span a lattice that a rotation by 360°/n maps onto itself. With two
    neighbouring edges as the basis, that rotation is the matrix [[0, −1], [1, t]], where
    t = 2 cos(360°/n). Its entries must be integers, so t is −1, 0 or 1. For each of these, n is the
    number of rotations that lead back to the identity.
    """
    side_counts = []
    for t in (-1, 0, 1):
        rotation = np.array([[0, -1], [1, t]])
        n = 1
        while not np.array_equal(np.linalg.matrix_power(rotation, n), np.eye(2)):
            n += 1
        side_counts.append(n)
    return side_counts


class Interpolation(NamedTuple):
    """A convolution that takes one multiplication for each output. `interpolation` builds it."""

    outputs: list[shapes.Cell]
    evaluate_a: np.ndarray  # (outputs, |P|)
    evaluate_b: np.ndarray  # (outputs, |Q|)
    evaluate_product: np.ndarray  # (outputs, outputs)

    def multiply(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        """Convolve coefficients listed in the order of `sorted(lattice_points(...))`."""
        # Only this `*` multiplies a by b. Everything else is a fixed linear map.
        values = (self.evaluate_a @ a) * (self.evaluate_b @ b)
        return np.linalg.solve(self.evaluate_product, values).real

    @property
    def condition(self) -> float:
        """The condition number, which says how much interpolating can magnify rounding errors."""
        return float(np.linalg.cond(self.evaluate_product))


def interpolation(
    first: shapes.Vertices, second: shapes.Vertices, *, unit_circle: bool = False, seed: int = 0
) -> Interpolation:
    """Prepare to multiply two real polynomials in x and y through their values at random points.

    The points lie in [−1, 1]². With `unit_circle`, their coordinates are complex numbers of modulus
    1, as in an FFT. That is far better conditioned, but every multiplication becomes a complex one.
    """
    p = shapes.polygon(first)
    q = shapes.polygon(second)
    if shapes.point_count(shapes.minkowski_sum(p, q)) > MAX_INTERPOLATION:
        raise ValueError(f"too large to interpolate: over {MAX_INTERPOLATION:,} outputs")
    p_cells = sorted(shapes.lattice_points(p))
    q_cells = sorted(shapes.lattice_points(q))
    outputs = sorted(shapes.sumset(p_cells, q_cells))

    draws = np.random.default_rng(seed).uniform(-1, 1, (len(outputs), 1, 2))
    points = np.exp(1j * np.pi * draws) if unit_circle else draws

    def monomials(cells: list[shapes.Cell]) -> np.ndarray:
        """The value of each cell's xⁱyʲ at each point, in an array of shape (points, cells)."""
        # The exponents count from the shape's lowest row and column, so its position has no effect.
        exponents = np.array(cells) - np.min(cells, axis=0)  # (cells, 2)
        return (points**exponents).prod(axis=2)

    return Interpolation(outputs, monomials(p_cells), monomials(q_cells), monomials(outputs))


def interpolation_error(
    vertices: shapes.Vertices, *, unit_circle: bool = False, seed: int = 0
) -> tuple[float, float]:
    """Convolve two arrays of this shape by interpolation, with random coefficients from −1 to 1.

    Returns the condition number, and the largest difference from the direct convolution.
    """
    shape = shapes.polygon(vertices)
    method = interpolation(shape, shape, unit_circle=unit_circle, seed=seed)
    cells = sorted(shapes.lattice_points(shape))
    a, b = np.random.default_rng(seed + 1).uniform(-1, 1, (2, len(cells)))

    direct = dict.fromkeys(method.outputs, 0.0)
    for (x1, y1), a_value in zip(cells, a):
        for (x2, y2), b_value in zip(cells, b):
            direct[x1 + x2, y1 + y2] += a_value * b_value

    try:
        interpolated = method.multiply(a, b)
    except np.linalg.LinAlgError:  # high powers of a real point can underflow to zero
        return math.inf, math.inf
    errors = np.abs(interpolated - list(direct.values()))
    return method.condition, float(errors.max())
