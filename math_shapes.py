"""Three meanings of "multiplying shapes", in exact arithmetic.

1. Closure: a shape marks a matrix's nonzeros. Does the product keep the shape?
2. Pick: a shape holds a polynomial's coefficients. How many multiplications does a product take?
3. Rings: k matrices stand around a polygon. How many products does trace(A₁A₂···A_k) take?

    python math_shapes.py closure|pick|ring|hex [--help]

The questions are from Simon Strandgaard's "Can square matrices be replaced by n-gons?".
"""

import math
import runpy
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from fractions import Fraction
from itertools import pairwise, product
from numbers import Integral
from typing import TypeVar

import numpy as np

MAX_CORNERS = 100
MAX_SPAN = 1_000  # the width and height of a polygon whose lattice points are listed
MAX_RING = 17  # 131,071 terms
MAX_DENSE_RING = 11  # 4^11 entries

Vertices = Iterable[Sequence[int | float | Fraction]]  # a user's corners, in order, either winding
Polygon = tuple[tuple[Fraction, Fraction], ...]  # anticlockwise, from the smallest corner
Cell = tuple[int, int]  # a lattice point
_Exact = TypeVar("_Exact", int, Fraction)
_Point = tuple[_Exact, _Exact]


# ---- Convex polygons


def polygon(vertices: Vertices) -> Polygon:
    """Check that the corners go once round a convex polygon, and put them in standard form."""
    try:
        # By way of str, so that 0.1 means 1/10 and not the nearest binary fraction.
        points = [(Fraction(str(x)), Fraction(str(y))) for x, y in vertices]
    except (TypeError, ValueError, ZeroDivisionError):
        raise ValueError("each corner must be a pair of finite numbers") from None
    if len(points) > MAX_CORNERS:
        raise ValueError(f"a polygon may have at most {MAX_CORNERS} corners, not {len(points)}")
    # Over a common denominator the checks run on integers, many times faster than on fractions.
    scale = math.lcm(*(value.denominator for point in points for value in point))
    path = [(int(x * scale), int(y * scale)) for x, y in points]
    corners = hull(path)
    if len(corners) < 3:
        raise ValueError("the polygon is degenerate: it needs 3 corners that are not on one line")
    # Convex: every edge has all the corners on the same side. Once round: the area is the hull's.
    sides = {turn > 0 for a, b in edges(path) for c in corners if (turn := _turn(a, b, c))}
    if len(sides) > 1 or area(path) != area(corners):
        raise ValueError("the polygon is not convex, or its corners are not in order around it")
    return tuple((Fraction(x, scale), Fraction(y, scale)) for x, y in corners)


def hull(points: Iterable[_Point[_Exact]]) -> tuple[_Point[_Exact], ...]:
    """The corners of the smallest convex set that holds the points (Andrew's monotone chain)."""
    ordered = sorted(set(points))
    corners: list[_Point[_Exact]] = []
    for sweep in (ordered, ordered[::-1]):
        chain: list[_Point[_Exact]] = []
        for point in sweep:
            while len(chain) > 1 and _turn(chain[-2], chain[-1], point) <= 0:
                chain.pop()
            chain.append(point)
        corners += chain[:-1]
    return tuple(corners or ordered)


def area(corners: Sequence[_Point[_Exact]]) -> Fraction:
    """The shoelace formula. In the unit square, area is density: the share of nonzero entries."""
    twice = Fraction(sum(a[0] * b[1] - a[1] * b[0] for a, b in edges(corners)))
    return abs(twice) / 2


def span(corners: Sequence[_Point[_Exact]]) -> _Exact:
    """The longer side of the bounding box."""
    return max(max(values) - min(values) for values in zip(*corners))


def _turn(a: _Point[_Exact], b: _Point[_Exact], c: _Point[_Exact]) -> _Exact:
    """Positive if c lies to the left of the line from a to b, zero if on it."""
    return (b[0] - a[0]) * (c[1] - a[1]) - (b[1] - a[1]) * (c[0] - a[0])


def edges(corners: Sequence[_Point[_Exact]]) -> list[tuple[_Point[_Exact], _Point[_Exact]]]:
    """Each corner with the next one."""
    return [(a, corners[(i + 1) % len(corners)]) for i, a in enumerate(corners)]


def cross_section(shape: Polygon, axis: int, at: Fraction) -> tuple[Fraction, Fraction]:
    """The least and greatest other coordinate among the shape's points with point[axis] == at."""
    other = 1 - axis
    hits = [corner[other] for corner in shape if corner[axis] == at]
    for a, b in edges(shape):
        if a[axis] < at < b[axis] or b[axis] < at < a[axis]:
            hits.append(a[other] + (b[other] - a[other]) * (at - a[axis]) / (b[axis] - a[axis]))
    return min(hits), max(hits)


# ---- 1. Closure: corners are (row, column) in the unit square, and a shape includes its boundary


def compose(first: Vertices, second: Vertices) -> Polygon:
    """R∘S, the shape of a product: all (x, z) with (x, y) in R and (y, z) in S for some y."""
    return _compose(_pattern(first), _pattern(second))


def powers(vertices: Vertices, count: int) -> list[Polygon]:
    """R, R∘R, R∘R∘R, ... A power may collapse to a segment, a point or nothing."""
    shapes = [_pattern(vertices)]
    while len(shapes) < count:
        shapes.append(_compose(shapes[-1], shapes[0]))
    return shapes[:count]


def is_stable(vertices: Vertices) -> bool:
    """Is R∘R = R, so that the product of two such matrices has exactly their shape?"""
    shape, squared = powers(vertices, 2)
    return squared == shape


def classify(vertices: Vertices) -> str:
    """Say what multiplication does to a shape.

    stable: R∘R = R.    shrinking: R∘R is a smaller part of R, but no power vanishes.
    nilpotent: some power vanishes.    growing: R∘R reaches outside R, and no power vanishes.
    """
    shape, squared = powers(vertices, 2)
    if squared == shape:
        return "stable"
    # A point (x, x) is in every power. Without one, every product moves further off the diagonal.
    if all(x < y for x, y in shape) or all(x > y for x, y in shape):
        return "nilpotent"
    return "shrinking" if hull(shape + squared) == shape else "growing"


def matmul_cost(vertices: Vertices) -> Fraction:
    """Multiplications in a product of two large N × N matrices of this shape, divided by N³."""
    shape = _pattern(vertices)

    def pairs(y: Fraction) -> Fraction:
        (top, bottom), (left, right) = cross_section(shape, 1, y), cross_section(shape, 0, y)
        return (bottom - top) * (right - left)  # all of column y meets all of row y

    # Between corners `pairs` is quadratic, which Simpson's rule integrates exactly.
    pieces = pairwise(_middle_indices(shape, shape))
    simpson = ((b - a) * (pairs(a) + 4 * pairs((a + b) / 2) + pairs(b)) / 6 for a, b in pieces)
    return sum(simpson, Fraction(0))


def _pattern(vertices: Vertices) -> Polygon:
    shape = polygon(vertices)
    if not all(0 <= x <= 1 and 0 <= y <= 1 for x, y in shape):
        raise ValueError("corners must lie in the unit square: (row, column), each from 0 to 1")
    return shape


def _compose(first: Polygon, second: Polygon) -> Polygon:
    # Each y contributes a box: first's column y times second's row y. Between corners the box's
    # sides move linearly, so the boxes at the corners span all the others.
    levels = _middle_indices(first, second)
    boxes = (product(cross_section(first, 1, y), cross_section(second, 0, y)) for y in levels)
    return hull(corner for box in boxes for corner in box)


def _middle_indices(first: Polygon, second: Polygon) -> list[Fraction]:
    """The corners' coordinates that are both a column of `first` and a row of `second`."""
    if not first:
        return []
    columns, rows = [y for _, y in first], [x for x, _ in second]
    low, high = max(min(columns), min(rows)), min(max(columns), max(rows))
    return sorted({y for y in columns + rows if low <= y <= high})


# ---- 2. Pick: corners are whole numbers. On the triangular lattice they count steps along two axes
# 60° apart; that changes the picture and none of the counts.


def lattice_polygon(vertices: Vertices) -> tuple[Cell, ...]:
    """Like `polygon`, for corners on the lattice."""
    shape = polygon(vertices)
    for x, y in shape:
        if x.denominator != 1 or y.denominator != 1:
            raise ValueError(f"corner ({x}, {y}) is off the lattice: use whole numbers")
    return tuple((int(x), int(y)) for x, y in shape)


def lattice_points(vertices: Vertices) -> set[Cell]:
    """The lattice points in the polygon or on its boundary."""
    corners = lattice_polygon(vertices)
    if span(corners) > MAX_SPAN:
        raise ValueError(f"too large to list: the polygon spans over {MAX_SPAN:,} lattice steps")
    shape, xs = polygon(corners), [x for x, _ in corners]
    rows = ((x, *cross_section(shape, 0, Fraction(x))) for x in range(min(xs), max(xs) + 1))
    return {(x, y) for x, low, high in rows for y in range(math.ceil(low), math.floor(high) + 1)}


def boundary_count(vertices: Vertices) -> int:
    """B, the number of lattice points on the boundary. An edge (dx, dy) adds gcd(dx, dy)."""
    return sum(math.gcd(b[0] - a[0], b[1] - a[1]) for a, b in edges(lattice_polygon(vertices)))


def point_count(vertices: Vertices) -> int:
    """|P|, the number of lattice points, by Pick's theorem: area = |P| − B/2 − 1."""
    corners = lattice_polygon(vertices)
    return int(area(corners) + Fraction(boundary_count(corners), 2) + 1)


def product_cost(vertices: Vertices) -> int:
    """The fewest multiplications that convolve two arrays of this shape: 4|P| − B − 3.

    It takes one for each point of P + P, which has 4 times P's area and twice its boundary points.
    """
    corners = lattice_polygon(vertices)
    return 4 * point_count(corners) - boundary_count(corners) - 3


def minkowski_sum(first: Vertices, second: Vertices) -> tuple[Cell, ...]:
    """The corners of P + Q, the shape of a convolution."""
    return hull(sumset(lattice_polygon(first), lattice_polygon(second)))


def sumset(first: Collection[Cell], second: Collection[Cell]) -> set[Cell]:
    """Every sum of a point from each set: the outputs that a convolution really has."""
    return {(a + c, b + d) for a, b in first for c, d in second}


# ---- 3. Rings: each 2 × 2 matrix is a row-major vector of 4 entries

# Strassen's seven products for trace(ABC): each row weighs the entries of A, of B and of C.
_STRASSEN = (
    ((1, 0, 0, 1), (1, 0, 0, 1), (1, 0, 0, 1)),
    ((0, 0, 1, 1), (1, 0, 0, 0), (0, 1, 0, -1)),
    ((1, 0, 0, 0), (0, 1, 0, -1), (0, 0, 1, 1)),
    ((0, 0, 0, 1), (-1, 0, 1, 0), (1, 1, 0, 0)),
    ((1, 1, 0, 0), (0, 0, 0, 1), (-1, 0, 1, 0)),
    ((-1, 0, 1, 0), (1, 1, 0, 0), (0, 0, 0, 1)),
    ((0, 1, 0, -1), (0, 0, 1, 1), (1, 0, 0, 0)),
)


def ring_tensor(k: int) -> np.ndarray:
    """T of shape (4,) * k, with trace(A₁···A_k) = Σ T[e₁, ..., e_k] · A₁[e₁] ··· A_k[e_k]."""
    entries = _ring_entries(k, MAX_DENSE_RING)
    tensor = np.zeros((4,) * k, dtype=np.int64)
    tensor[tuple(entries.T)] = 1
    return tensor


def ring_decomposition(k: int) -> list[np.ndarray]:
    """Integer arrays U₁, ..., U_k of shape (rank, 4) with trace(A₁···A_k) = Σ_r Π_i U_i[r] · A_i.

    The rank is 2^k for even k, which is optimal, and 2^k − 1 for odd k, the best known.
    """
    entries = _ring_entries(k, MAX_RING)
    if k % 2 == 0:
        terms = np.eye(4, dtype=np.int64)[entries]  # (rank, k, 4)
    else:
        terms = np.array(_STRASSEN, dtype=np.int64)
        while terms.shape[1] < k:
            terms = _surgery(terms)
    return [terms[:, i].copy() for i in range(k)]


def _surgery(terms: np.ndarray) -> np.ndarray:
    """Lengthen the ring by two, writing its first matrix as BCD (Christandl and Zuiddam).

    Term 0 takes that matrix's trace, and trace(BCD) costs Strassen's 7 products. Every other term
    weighs it by a rank-one u vᵀ, and uᵀBCDv = Σ_xy (uᵀB)[x] · C[x, y] · (Dv)[y] costs 4. The result
    has the same form again, and 7 + 4(2^k − 2) = 2^(k+2) − 1 terms.
    """
    weights = terms[1:, 0].reshape(-1, 2, 2)  # entries are −1, 0 or 1
    term = np.arange(len(weights))
    row, column = np.divmod(np.abs(terms[1:, 0]).argmax(axis=1), 2)  # a nonzero entry of each
    u = weights[term, :, column]
    v = weights[term, row, :] * weights[term, row, column, None]
    unit = np.eye(2, dtype=np.int64)
    blocks = [np.hstack([_STRASSEN, terms[[0] * 7, 1:]])]
    for x, y in product(unit[:, None], repeat=2):
        b, c, d = np.broadcast_arrays(np.kron(u, x), np.kron(x, y), np.kron(y, v))
        blocks.append(np.hstack([np.stack([b, c, d], axis=1), terms[1:, 1:]]))
    return np.vstack(blocks)


def is_ring_decomposition(factors: Sequence[np.ndarray], *, mod2: bool = False) -> bool:
    """Multiply every term out, and compare with the trace: over the integers, or over GF(2)."""
    wanted = _ring_entries(len(factors), MAX_RING) @ 4 ** np.arange(len(factors))
    stacked = np.array(factors)
    if stacked.ndim != 3 or stacked.shape[2] != 4 or stacked.dtype.kind not in "iu":
        raise ValueError("a decomposition is k integer arrays of one shape, (rank, 4)")
    # One slot for each monomial so far: its term, its entries as base-4 digits, its coefficient.
    term = np.arange(stacked.shape[1])
    digits, value = np.zeros_like(term), np.ones(len(term), dtype=object)  # Python ints never wrap
    for i, factor in enumerate(stacked):
        slot, entry = np.nonzero(factor[term])
        term, digits = term[slot], digits[slot] + entry * 4**i
        value = value[slot] * factor[term, entry]
    difference = Counter(wanted.tolist())
    for monomial, coefficient in zip(digits.tolist(), value):
        difference[monomial] -= coefficient
    return not any(left % 2 if mod2 else left for left in difference.values())


def flattening_rank(k: int, corners: Collection[int]) -> int:
    """The rank of T as a matrix, with these corners (from 0) as rows: a lower bound on T's rank."""
    entries = _ring_entries(k, MAX_RING)
    if not set(corners) <= set(range(k)):
        raise ValueError(f"the corners of this ring are numbered 0 to {k - 1}")
    digits, chosen = entries * 4 ** np.arange(k), np.isin(range(k), list(corners))
    rows, columns = digits[:, chosen].sum(axis=1), digits[:, ~chosen].sum(axis=1)
    return _rank((row, column, 1) for row, column in zip(rows.tolist(), columns.tolist()))


def grouped_ring(k: int) -> np.ndarray:
    """An odd ring as a 3-way tensor, with its corners grouped {1}, {2, 4, ...}, {3, 5, ...}.

    This is the ⟨2, 2, 2^(k−2)⟩ matrix product. Grouping cannot raise a rank, so whatever that
    product needs, the ring needs too.
    """
    tensor = ring_tensor(k)
    if k % 2 == 0:
        raise ValueError(f"this grouping is for odd rings, not k = {k}")
    return tensor.transpose(0, *range(1, k, 2), *range(2, k, 2)).reshape(4, 2 ** (k - 1), -1)


def matmul_tensor(a: int, b: int, c: int) -> np.ndarray:
    """⟨a, b, c⟩: the tensor of trace(XYZ) for row-major X (a × b), Y (b × c) and Z (c × a)."""
    i, j, k = np.indices((a, b, c))
    tensor = np.zeros((a * b, b * c, c * a), dtype=np.int64)
    tensor[i * b + j, j * c + k, k * a + i] = 1
    return tensor


def young_flattening_rank(tensor: np.ndarray) -> int:
    """The rank of the Young (Koszul) flattening of an integer tensor of shape (4, m, n).

    Taking the first matrix to be symmetric leaves three slices, which go into a block matrix. That
    is linear in the tensor and has rank at most 2 on a single product, so half its rank bounds the
    tensor's rank, and its border rank, from below.
    """
    x, y, z = tensor[0], tensor[1] + tensor[2], tensor[3]
    blocks = np.block([[0 * x, x, -y], [-x, 0 * x, z], [y, -z, 0 * x]])
    return _rank((i, j, int(blocks[i, j])) for i, j in np.argwhere(blocks).tolist())


def _ring_entries(k: int, limit: int) -> np.ndarray:
    """The trace's 2^k naive terms A₁[i₁, i₂] · A₂[i₂, i₃] ··· A_k[i_k, i₁], as (2^k, k) entries."""
    if not isinstance(k, Integral) or not 3 <= k <= limit:
        raise ValueError(f"k must be a whole number from 3 to {limit}, not {k!r}")
    rows = np.arange(2**k)[:, None] >> np.arange(k) & 1
    return 2 * rows + np.roll(rows, -1, axis=1)


def _rank(nonzeros: Iterable[tuple[int, int, int]]) -> int:
    """The exact rank of a sparse matrix of (row, column, value), by Gaussian elimination."""
    rows: dict[int, dict[int, Fraction]] = {}
    for i, j, value in nonzeros:
        rows.setdefault(i, {})[j] = Fraction(value)
    pivots: dict[int, dict[int, Fraction]] = {}
    for row in rows.values():
        while row and (lead := min(row)) in pivots:
            pivot, scale = pivots[lead], row[lead] / pivots[lead][lead]
            reduced = {j: row.get(j, 0) - scale * pivot.get(j, 0) for j in row | pivot}
            row = {j: value for j, value in reduced.items() if value}
        if row:
            pivots[min(row)] = row
    return len(pivots)


if __name__ == "__main__":  # nothing above needs the command line, so this file works copied alone
    runpy.run_module("nanopoly.lab.math_cli", run_name="__main__")
