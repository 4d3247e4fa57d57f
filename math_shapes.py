"""Three meanings of "multiplying shapes", computed in exact arithmetic.

1. A shape marks where a matrix may be nonzero. Does the product of two such matrices keep it?
2. A shape holds a polynomial's coefficients. How many multiplications does a product take?
3. k matrices stand around a polygon. How many products does trace(A₁A₂···A_k) take?

    python math_shapes.py closure|pick|ring|hex [--help]

The questions are from the n-gon article, Simon Strandgaard's "Can square matrices be replaced by
n-gons?". docs/mathematics.md explains each one with a picture and an example. This file has a
section for each, after the geometry that the first two share.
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
MAX_SPAN = 1_000  # the width and height of the largest polygon whose lattice points are listed
MAX_RING = 17  # the decomposition of this ring already has 131,071 terms
MAX_DENSE_RING = 11  # the tensor of this ring already has 4^11 entries

# A polygon as a user gives it: its corners in order, clockwise or anticlockwise.
Vertices = Iterable[Sequence[int | float | Fraction]]
# A polygon in standard form, so that equal shapes compare equal: its corners as exact fractions,
# anticlockwise from the smallest one.
Polygon = tuple[tuple[Fraction, Fraction], ...]
# A lattice point, which is a point whose coordinates are whole numbers.
Cell = tuple[int, int]

_Exact = TypeVar("_Exact", int, Fraction)
_Point = tuple[_Exact, _Exact]


# ---- Convex polygons


def polygon(vertices: Vertices) -> Polygon:
    """Check that the corners go once round a convex polygon, and put them in standard form."""
    try:
        # Going through str makes 0.1 mean exactly 1/10, and not the nearest binary fraction.
        points = [(Fraction(str(x)), Fraction(str(y))) for x, y in vertices]
    except (TypeError, ValueError, ZeroDivisionError):
        raise ValueError("each corner must be a pair of finite numbers") from None
    if len(points) > MAX_CORNERS:
        raise ValueError(f"a polygon may have at most {MAX_CORNERS} corners, not {len(points)}")

    # Integers are many times faster than fractions, so the checks run on an enlarged copy whose
    # coordinates are all whole.
    denominators = [value.denominator for point in points for value in point]
    scale = math.lcm(*denominators)
    path = [(int(x * scale), int(y * scale)) for x, y in points]
    corners = hull(path)
    if len(corners) < 3:
        raise ValueError("the polygon is degenerate: it needs 3 corners that are not on one line")

    # In a convex polygon, the corners lie on the same side of every edge. A path that goes round
    # twice passes that test too, but it encloses twice the area.
    turns = [_turn(a, b, corner) for a, b in edges(path) for corner in corners]
    turns_both_ways = min(turns) < 0 < max(turns)
    if turns_both_ways or area(path) != area(corners):
        raise ValueError("the polygon is not convex, or its corners are not in order around it")
    return tuple((Fraction(x, scale), Fraction(y, scale)) for x, y in corners)


def hull(points: Iterable[_Point[_Exact]]) -> tuple[_Point[_Exact], ...]:
    """The corners of the smallest convex set that holds the points (Andrew's monotone chain)."""
    ordered = sorted(set(points))
    if len(ordered) < 2:
        return tuple(ordered)
    lower = _left_turning_chain(ordered)
    upper = _left_turning_chain(reversed(ordered))
    # Each chain ends on the point where the other begins, so its last point is left out.
    return tuple(lower[:-1] + upper[:-1])


def _left_turning_chain(points: Iterable[_Point[_Exact]]) -> list[_Point[_Exact]]:
    """Walk through the points, and drop each one at which the walk does not turn left."""
    chain: list[_Point[_Exact]] = []
    for point in points:
        while len(chain) > 1 and _turn(chain[-2], chain[-1], point) <= 0:
            chain.pop()
        chain.append(point)
    return chain


def _turn(a: _Point[_Exact], b: _Point[_Exact], c: _Point[_Exact]) -> _Exact:
    """Positive if c lies to the left of the line from a to b, and zero if it lies on that line."""
    return (b[0] - a[0]) * (c[1] - a[1]) - (b[1] - a[1]) * (c[0] - a[0])


def edges(corners: Sequence[_Point[_Exact]]) -> list[tuple[_Point[_Exact], _Point[_Exact]]]:
    """Pair each corner with the next one, and the last corner with the first."""
    count = len(corners)
    return [(corners[i], corners[(i + 1) % count]) for i in range(count)]


def area(corners: Sequence[_Point[_Exact]]) -> Fraction:
    """The polygon's area, by the shoelace formula.

    For a shape in the unit square this is its density: the share of a matrix's entries in it.
    """
    twice_signed_area = Fraction(sum(a[0] * b[1] - a[1] * b[0] for a, b in edges(corners)))
    return abs(twice_signed_area) / 2


def span(corners: Sequence[_Point[_Exact]]) -> _Exact:
    """The longer side of the polygon's bounding box."""
    xs = [x for x, _ in corners]
    ys = [y for _, y in corners]
    return max(max(xs) - min(xs), max(ys) - min(ys))


def cross_section(shape: Polygon, axis: int, at: Fraction) -> tuple[Fraction, Fraction]:
    """Cut the shape along the line point[axis] == at, and return where the cut begins and ends."""
    other = 1 - axis
    crossings = [corner[other] for corner in shape if corner[axis] == at]
    for a, b in edges(shape):
        if a[axis] < at < b[axis] or b[axis] < at < a[axis]:
            share_of_edge = (at - a[axis]) / (b[axis] - a[axis])
            crossings.append(a[other] + share_of_edge * (b[other] - a[other]))
    return min(crossings), max(crossings)


# ---- 1. Shapes inside a matrix (the `closure` command)
#
# A large matrix is drawn as the unit square, so a corner is (row, column), each from 0 to 1. The
# matrix may be nonzero inside the shape R and on its boundary.


def compose(first: Vertices, second: Vertices) -> Polygon:
    """R∘S, the shape of a product: all (x, z) with (x, y) in R and (y, z) in S for some y."""
    return _compose(_pattern(first), _pattern(second))


def powers(vertices: Vertices, count: int) -> list[Polygon]:
    """The first `count` of R, R∘R, R∘R∘R, ... A power may be a segment, a point or empty."""
    shape = _pattern(vertices)
    shapes = [shape]
    while len(shapes) < count:
        shapes.append(_compose(shapes[-1], shape))
    return shapes[:count]


def is_stable(vertices: Vertices) -> bool:
    """Is R∘R = R, so that the product of two such matrices has exactly their shape?"""
    shape, squared = powers(vertices, 2)
    return squared == shape


def classify(vertices: Vertices) -> str:
    """Say what multiplication does to a shape.

    stable      R∘R = R.
    nilpotent   Some power of R is empty.
    shrinking   R∘R is a smaller part of R, but no power is empty.
    growing     R∘R reaches outside R, and no power is empty.
    """
    shape, squared = powers(vertices, 2)
    if squared == shape:
        return "stable"

    # A point (x, x) on the diagonal stays in every power. If the shape has no such point, each
    # product moves it further from the diagonal, until it has left the square.
    is_above_diagonal = all(x < y for x, y in shape)
    is_below_diagonal = all(x > y for x, y in shape)
    if is_above_diagonal or is_below_diagonal:
        return "nilpotent"

    # R∘R lies inside R exactly when adding its corners leaves R's hull as it was.
    if hull(shape + squared) == shape:
        return "shrinking"
    return "growing"


def matmul_cost(vertices: Vertices) -> Fraction:
    """Multiplications in a product of two large N × N matrices of this shape, divided by N³."""
    shape = _pattern(vertices)

    def cost_at(y: Fraction) -> Fraction:
        """Every entry in column y of one matrix multiplies every entry in row y of the other."""
        top, bottom = cross_section(shape, axis=1, at=y)
        left, right = cross_section(shape, axis=0, at=y)
        return (bottom - top) * (right - left)

    # The total is the integral of cost_at over y. From one corner to the next, that function is a
    # quadratic, which Simpson's rule integrates exactly.
    total = Fraction(0)
    for low, high in pairwise(_middle_indices(shape, shape)):
        middle = (low + high) / 2
        mean_cost = (cost_at(low) + 4 * cost_at(middle) + cost_at(high)) / 6
        total += (high - low) * mean_cost
    return total


def _pattern(vertices: Vertices) -> Polygon:
    """Like `polygon`, but the shape must also fit inside the unit square."""
    shape = polygon(vertices)
    if not all(0 <= x <= 1 and 0 <= y <= 1 for x, y in shape):
        raise ValueError("corners must lie in the unit square: (row, column), each from 0 to 1")
    return shape


def _compose(first: Polygon, second: Polygon) -> Polygon:
    # Column y of `first` times row y of `second` fills a box of the product. As y moves from one
    # corner to the next, the sides of that box move linearly. So the hull of the boxes at the
    # corners holds all the other boxes.
    box_corners: list[tuple[Fraction, Fraction]] = []
    for y in _middle_indices(first, second):
        top, bottom = cross_section(first, axis=1, at=y)
        left, right = cross_section(second, axis=0, at=y)
        box_corners += [(top, left), (top, right), (bottom, left), (bottom, right)]
    return hull(box_corners)


def _middle_indices(first: Polygon, second: Polygon) -> list[Fraction]:
    """Every y at which `first` has a column, `second` has a row, and one of them has a corner."""
    if not first:
        return []
    columns = [column for _, column in first]
    rows = [row for row, _ in second]
    low = max(min(columns), min(rows))
    high = min(max(columns), max(rows))
    return sorted({y for y in columns + rows if low <= y <= high})


# ---- 2. Shapes as polynomials (the `pick` command)
#
# The lattice point (i, j) holds the coefficient of xⁱyʲ, so a polygon's corners are whole numbers.
# On the triangular lattice they count steps along two axes that are 60° apart. That changes the
# picture, but none of the counts.


def lattice_polygon(vertices: Vertices) -> tuple[Cell, ...]:
    """Like `polygon`, but the corners must be whole numbers, and are returned as integers."""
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
    shape = polygon(corners)
    xs = [x for x, _ in corners]
    points = set()
    for x in range(min(xs), max(xs) + 1):
        low, high = cross_section(shape, axis=0, at=Fraction(x))
        for y in range(math.ceil(low), math.floor(high) + 1):
            points.add((x, y))
    return points


def boundary_count(vertices: Vertices) -> int:
    """B, the number of lattice points on the boundary. An edge (dx, dy) adds gcd(dx, dy)."""
    corners = lattice_polygon(vertices)
    return sum(math.gcd(b[0] - a[0], b[1] - a[1]) for a, b in edges(corners))


def point_count(vertices: Vertices) -> int:
    """|P|, the number of lattice points, by Pick's theorem: area = |P| − B/2 − 1."""
    corners = lattice_polygon(vertices)
    half_boundary = Fraction(boundary_count(corners), 2)
    return int(area(corners) + half_boundary + 1)


def product_cost(vertices: Vertices) -> int:
    """The fewest multiplications that convolve two arrays of this shape: 4|P| − B − 3.

    The product takes one multiplication for each lattice point of P + P. That polygon has four
    times the area of P and twice its boundary points, so Pick's theorem gives the count.
    """
    corners = lattice_polygon(vertices)
    return 4 * point_count(corners) - boundary_count(corners) - 3


def minkowski_sum(first: Vertices, second: Vertices) -> tuple[Cell, ...]:
    """The corners of P + Q, which is the shape of the product of two polynomials."""
    corner_sums = sumset(lattice_polygon(first), lattice_polygon(second))
    return hull(corner_sums)


def sumset(first: Collection[Cell], second: Collection[Cell]) -> set[Cell]:
    """Every sum of a point from each set. These are the outputs that a convolution reaches."""
    return {(x1 + x2, y1 + y2) for x1, y1 in first for x2, y2 in second}


# ---- 3. A polygon of matrices (the `ring` command)
#
# A ring is k matrices of size 2 × 2, and its value is trace(A₁A₂···A_k). Each matrix is flattened
# row by row, so entry (i, j) is number 2i + j of its 4. A decomposition writes the trace as a sum
# of terms, and a term is a product of k factors, each a weighted sum of one matrix's entries. The
# ring's rank is the least number of terms that will do.

# Strassen's seven terms for trace(ABC). A row holds the weights on the entries of A, B and C, so
# the first row means (A₁₁ + A₂₂) · (B₁₁ + B₂₂) · (C₁₁ + C₂₂).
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


def _ring_entries(k: int, limit: int) -> np.ndarray:
    """Which entry of each matrix the trace's 2^k naive terms read, as an array of shape (2^k, k).

    A naive term is A₁[i₁, i₂] · A₂[i₂, i₃] ··· A_k[i_k, i₁], where each index is 0 or 1.
    """
    if not isinstance(k, Integral) or not 3 <= k <= limit:
        raise ValueError(f"k must be a whole number from 3 to {limit}, not {k!r}")
    # The k bits of a term's number are its indices i₁ to i_k.
    term_numbers = np.arange(2**k)[:, None]
    rows = (term_numbers >> np.arange(k)) & 1  # (2^k, k)
    # Each matrix's column index is the next matrix's row index.
    columns = np.roll(rows, -1, axis=1)
    return 2 * rows + columns


def ring_decomposition(k: int) -> list[np.ndarray]:
    """Integer arrays U₁, ..., U_k of shape (rank, 4) with trace(A₁···A_k) = Σ_r Π_i U_i[r] · A_i.

    An even ring gets the 2^k naive terms, which is optimal. An odd ring gets 2^k − 1 terms, which
    is the best known.
    """
    entries = _ring_entries(k, MAX_RING)
    if k % 2 == 0:
        one_hot = np.eye(4, dtype=np.int64)
        terms = one_hot[entries]  # (rank, k, 4)
    else:
        terms = np.array(_STRASSEN, dtype=np.int64)  # (7, 3, 4)
        while terms.shape[1] < k:
            terms = _surgery(terms)
    return [terms[:, i].copy() for i in range(k)]


def _surgery(terms: np.ndarray) -> np.ndarray:
    """Lengthen a ring by two matrices, by Christandl and Zuiddam's tensor surgery.

    `terms` has shape (2^k − 1, k, 4). The ring's first matrix is replaced by a product BCD, so the
    first factor of every term has to be rewritten in B, C and D. The result has the same form as
    the input, with 7 + 4(2^k − 2) = 2^(k+2) − 1 terms, so it can be lengthened again.
    """
    # Term 0 takes the trace of the first matrix, and trace(BCD) costs Strassen's 7 terms.
    other_factors = np.repeat(terms[:1, 1:], 7, axis=0)  # (7, k − 1, 4)
    new_terms = [np.concatenate([_STRASSEN, other_factors], axis=1)]

    # Every other term weighs the first matrix by an outer product u vᵀ. Its factor then becomes
    # uᵀBCDv = Σ (uᵀB)[x] · C[x, y] · (Dv)[y], which costs one term for each of the 4 pairs (x, y).
    u, v = _split_outer_products(terms[1:, 0])
    other_factors = terms[1:, 1:]  # (2^k − 2, k − 1, 4)
    one_hot = np.eye(2, dtype=np.int64)
    for x, y in product(range(2), repeat=2):
        b_weights = np.kron(u, one_hot[x])  # (2^k − 2, 4)
        c_weights = np.kron(one_hot[x], one_hot[y])  # (4,)
        d_weights = np.kron(one_hot[y], v)  # (2^k − 2, 4)
        c_weights = np.broadcast_to(c_weights, b_weights.shape)
        new_factors = np.stack([b_weights, c_weights, d_weights], axis=1)  # (2^k − 2, 3, 4)
        new_terms.append(np.concatenate([new_factors, other_factors], axis=1))
    return np.concatenate(new_terms)


def _split_outer_products(weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Write n flattened 2 × 2 matrices of rank one as u vᵀ. Both u and v have shape (n, 2)."""
    # Such a matrix is the column through any nonzero entry, times the row through it, divided by
    # that entry. Here the entry is 1 or −1, so multiplying by it does the same as dividing.
    nonzero_entry = np.abs(weights).argmax(axis=1)
    row, column = np.divmod(nonzero_entry, 2)
    matrices = weights.reshape(-1, 2, 2)
    each = np.arange(len(matrices))
    sign = matrices[each, row, column]
    u = matrices[each, :, column]
    v = matrices[each, row, :] * sign[:, None]
    return u, v


def is_ring_decomposition(factors: Sequence[np.ndarray], *, mod2: bool = False) -> bool:
    """Multiply every term out, and compare the sum with the trace, exactly or modulo 2."""
    k = len(factors)
    naive_terms = _ring_entries(k, MAX_RING)
    weights = np.array(factors)  # (k, rank, 4)
    are_integers = weights.dtype.kind in "iu"
    if weights.ndim != 3 or weights.shape[2] != 4 or not are_integers:
        raise ValueError("a decomposition is k integer arrays of one shape, (rank, 4)")

    # The trace holds each naive term once. Taking the decomposition away must leave nothing.
    remainder = Counter(_as_numbers(naive_terms))
    for monomial, coefficient in _multiply_out(weights):
        remainder[monomial] -= coefficient
    if mod2:
        return all(coefficient % 2 == 0 for coefficient in remainder.values())
    return all(coefficient == 0 for coefficient in remainder.values())


def _as_numbers(entries: np.ndarray) -> list[int]:
    """Give each row of entries one number, by reading the entries as digits in base 4."""
    place_values = 4 ** np.arange(entries.shape[1])
    return (entries @ place_values).tolist()


def _multiply_out(weights: np.ndarray) -> Iterable[tuple[int, int]]:
    """Expand a decomposition into pairs of (monomial, coefficient).

    A monomial is a product of one entry from each matrix, numbered as `_as_numbers` does it.
    """
    # These three arrays describe the monomials so far. At first, each term is just the number 1.
    rank = weights.shape[1]
    term = np.arange(rank)
    monomial = np.zeros_like(term)
    coefficient = np.ones(rank, dtype=object)  # Python's own integers cannot overflow

    for i, factor in enumerate(weights):
        # Each monomial branches into one for every entry of matrix i that its term reads.
        parent, entry = np.nonzero(factor[term])
        term = term[parent]
        monomial = monomial[parent] + entry * 4**i
        coefficient = coefficient[parent] * factor[term, entry]
    return zip(monomial.tolist(), coefficient)


# A decomposition shows that the rank is at most its length. The rest of this file gives lower
# bounds, which show that no decomposition can be shorter than some length.


def flattening_rank(k: int, corners: Collection[int]) -> int:
    """Flatten the ring's tensor into a matrix, and return that matrix's rank.

    The matrices at `corners`, counted from 0, index the rows, and the others index the columns.
    One term flattens to a matrix of rank one, so the ring needs at least this many terms.
    """
    entries = _ring_entries(k, MAX_RING)
    if not set(corners) <= set(range(k)):
        raise ValueError(f"the corners of this ring are numbered 0 to {k - 1}")
    is_chosen = np.isin(range(k), list(corners))
    rows = _as_numbers(entries[:, is_chosen])
    columns = _as_numbers(entries[:, ~is_chosen])
    return _rank((row, column, 1) for row, column in zip(rows, columns))


def grouped_ring(k: int) -> np.ndarray:
    """An odd ring as a 3-way tensor, with its corners grouped {1}, {2, 4, ...}, {3, 5, ...}.

    The result equals `matmul_tensor(2, 2, 2 ** (k - 2))`. Grouping cannot raise a rank, so the
    ring needs at least as many terms as that matrix product does.
    """
    tensor = ring_tensor(k)
    if k % 2 == 0:
        raise ValueError(f"this grouping is for odd rings, not k = {k}")
    second_group = range(1, k, 2)
    third_group = range(2, k, 2)
    group_size = 4 ** len(second_group)
    reordered = tensor.transpose(0, *second_group, *third_group)
    return reordered.reshape(4, group_size, group_size)


def matmul_tensor(a: int, b: int, c: int) -> np.ndarray:
    """⟨a, b, c⟩: the tensor of trace(XYZ) for row-major X (a × b), Y (b × c) and Z (c × a)."""
    i, j, k = np.indices((a, b, c))
    tensor = np.zeros((a * b, b * c, c * a), dtype=np.int64)
    tensor[i * b + j, j * c + k, k * a + i] = 1
    return tensor


def young_flattening_rank(tensor: np.ndarray) -> int:
    """The rank of the Young (Koszul) flattening of an integer tensor of shape (4, m, n).

    This flattening is linear in the tensor, and turns one term into a matrix of rank at most 2. So
    half of its rank is a lower bound on the tensor's rank. The bound also holds for the border
    rank, which is the least number of terms that can come arbitrarily close to the tensor.
    """
    # The construction takes three slices. Making the first matrix symmetric merges two of the four.
    x = tensor[0]
    y = tensor[1] + tensor[2]
    z = tensor[3]
    zero = np.zeros_like(x)
    flattening = np.block(
        [
            [zero, x, -y],
            [-x, zero, z],
            [y, -z, zero],
        ]
    )
    positions = np.argwhere(flattening).tolist()
    return _rank((i, j, int(flattening[i, j])) for i, j in positions)


def _rank(nonzeros: Iterable[tuple[int, int, int]]) -> int:
    """The exact rank of a sparse matrix given as (row, column, value), by Gaussian elimination."""
    rows: dict[int, dict[int, Fraction]] = {}  # each row maps its nonzero columns to their values
    for i, j, value in nonzeros:
        rows.setdefault(i, {})[j] = Fraction(value)

    # A pivot is a row that is independent of the earlier ones. It is filed under its first nonzero
    # column, and clears that column in later rows. A row that is cleared entirely adds no rank.
    pivots: dict[int, dict[int, Fraction]] = {}
    for row in rows.values():
        while row:
            first = min(row)
            if first not in pivots:
                pivots[first] = row
                break
            pivot = pivots[first]
            multiple = row[first] / pivot[first]
            columns = row.keys() | pivot.keys()
            reduced = {j: row.get(j, 0) - multiple * pivot.get(j, 0) for j in columns}
            row = {j: value for j, value in reduced.items() if value != 0}
    return len(pivots)


if __name__ == "__main__":
    # The command line is loaded only here, so a copy of this file can be imported on its own.
    runpy.run_module("nanopoly.lab.math.command_line", run_name="__main__")
