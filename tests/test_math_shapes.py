"""Closure, Pick and rings: the n-gon article's figures, and properties against brute force."""

import math
import random
import re
import subprocess
import sys
from fractions import Fraction as F
from functools import reduce
from itertools import product
from pathlib import Path

import numpy as np
import pytest

import math_shapes as shapes
from nanopoly.lab import math_experiments as experiments
from nanopoly.lab.math_experiments import PATTERNS

UNIT_SQUARE = shapes.polygon([(0, 0), (1, 0), (1, 1), (0, 1)])


def inside(corners, x, y):
    """On the same side of every edge. Shares no code with the module; takes arrays too."""
    turns = np.array(
        [
            (bx - ax) * (y - ay) - (by - ay) * (x - ax)
            for (ax, ay), (bx, by) in zip(corners, [*corners[1:], corners[0]])
        ]
    )
    return (turns >= 0).all(axis=0) | (turns <= 0).all(axis=0)


def brute_points(corners):
    xs, ys = zip(*corners)
    box = product(range(min(xs), max(xs) + 1), range(min(ys), max(ys) + 1))
    return {(x, y) for x, y in box if inside(corners, x, y)}


def convolve(a, b):
    out = {}
    for (p, a_p), (q, b_q) in product(a.items(), b.items()):
        cell = (p[0] + q[0], p[1] + q[1])
        out[cell] = out.get(cell, 0) + a_p * b_q
    return out


# ---- Polygons


def test_winding_starting_corner_and_redundant_corners_do_not_matter():
    assert shapes.polygon([(1, 1), (1, 0), (0, 0), (0, 1)]) == UNIT_SQUARE
    assert shapes.polygon([(0, 0), (0.5, 0), (1, 0), (1, 1), (0, 1), (0, 0)]) == UNIT_SQUARE
    assert shapes.polygon(np.array([(0, 0), (1, 0), (1, 1), (0, 1)])) == UNIT_SQUARE
    assert (F(1, 10), 1) in shapes.polygon([(0, 0), (1, 0), (0.1, 1)])


@pytest.mark.parametrize("function", [shapes.is_stable, shapes.product_cost])
@pytest.mark.parametrize(
    "corners, reason",
    [
        ([], "degenerate"),
        ([(0, 0), (1, 1)], "degenerate"),
        ([(0, 0), (1, 1), (2, 2)], "degenerate"),
        ([(0, 0), (4, 0), (1, 1), (0, 4)], "not convex"),
        ([(0, 0), (1, 1), (1, 0), (0, 1)], "not convex"),  # a bow tie
        ([(0, 2), (-1, -2), (2, 1), (-2, 1), (1, -2)], "not convex"),  # a star turns one way only
        ([(0, 0), (1, 0), (0, 1)] * 2, "not convex"),  # twice round
        ([(0, 0), (1, 0), (0, math.nan)], "finite"),
        ([(0, 0), (1, 0), (0, math.inf)], "finite"),
        ([(0, 0, 0), (1, 0, 0), (0, 1, 0)], "pair"),
        ([1, 2, 3], "pair"),
        ([(x, x * x) for x in range(101)], "at most 100"),
    ],
)
def test_bad_polygons_are_refused(function, corners, reason):
    with pytest.raises(ValueError, match=reason):
        function(corners)


def test_corners_outside_the_square_or_off_the_lattice_are_refused():
    with pytest.raises(ValueError, match="unit square"):
        shapes.is_stable([(0, 0), (2, 0), (0, 1)])
    with pytest.raises(ValueError, match="off the lattice"):
        shapes.product_cost([(0, 0), (2.5, 0), (0, 1)])


def test_math_shapes_needs_neither_torch_nor_its_siblings(tmp_path):
    package = tmp_path / "package"
    package.mkdir()
    (package / "math_shapes.py").write_bytes(Path(shapes.__file__).read_bytes())
    code = (
        "import sys; from package.math_shapes import is_stable, product_cost, ring_decomposition;"
        "corners = [(0, 0), (1, 1), (0, 1)];"
        "print(is_stable(corners), product_cost(corners), len(ring_decomposition(5)[0]),"
        "'torch' in sys.modules)"
    )
    result = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True)
    assert result.stdout.split() == [b"True", b"6", b"31", b"False"]


# ---- Closure


@pytest.mark.parametrize(
    "name, density, kind, cost",
    [
        ("x ≤ y", 0.5, "stable", 0.167),
        ("y ≥ x + 0.2", 0.32, "nilpotent", 0.036),
        ("x ≤ y, x ≤ 0.6", 0.42, "stable", 0.108),
        ("x ≤ y, x ≤ 0.7, y ≥ 0.3", 0.41, "stable", 0.095),
        ("|x − y| ≤ 0.15", 0.28, "growing", 0.079),
        ("x + y ≤ 1", 0.5, "growing", 0.333),
    ],
)
def test_the_articles_table_of_shapes(name, density, kind, cost):
    corners = PATTERNS[name]
    assert float(round(shapes.area(shapes.polygon(corners)), 2)) == density
    assert shapes.classify(corners) == kind
    assert shapes.is_stable(corners[::-1]) == (kind == "stable")
    assert float(round(shapes.matmul_cost(corners), 3)) == cost


def test_powers_fill_the_box_or_vanish():
    band = shapes.powers(PATTERNS["|x − y| ≤ 0.15"], 7)
    assert [float(round(shapes.area(p), 2)) for p in band[1:5]] == [0.51, 0.70, 0.84, 0.94]
    assert band[5] != band[6] == UNIT_SQUARE  # ⌈1 / 0.15⌉ = 7
    assert shapes.powers(PATTERNS["x + y ≤ 1"], 2)[1] == UNIT_SQUARE
    box = shapes.polygon([(0.1, 0.1), (0.9, 0.1), (0.9, 0.9), (0.1, 0.9)])
    assert shapes.powers(PATTERNS["centred diamond"], 2)[1] == box
    assert shapes.powers(PATTERNS["y ≥ x + 0.2"], 7)[4:] == [((0, 1),), (), ()]
    assert shapes.compose(PATTERNS["x ≤ y"], PATTERNS["causal, y ≤ x"]) == UNIT_SQUARE


def test_a_shape_across_the_diagonal_need_not_reach_its_bounding_box():
    last = shapes.powers(PATTERNS["tilted band"], 20)[-1]
    columns = [float(y) for _, y in last]  # the band itself spans 0.15 to 0.85
    assert (min(columns), max(columns)) == pytest.approx((0.3, 0.7), abs=1e-5)


def test_a_shape_can_shrink_for_ever_without_vanishing():
    assert shapes.classify([(0, 0), (0.5, 1), (0, 1)]) == "shrinking"  # y ≥ 2x, then y ≥ 4x


def test_overlapping_boxes_are_stable_whole_or_cut_by_the_diagonal():
    rng = random.Random(0)
    for _ in range(30):
        (top, left), (bottom, right) = (
            [F(rng.randint(low, low + 4), 10) for _ in "xy"] for low in (0, 6)
        )
        box = list(product((top, bottom), (left, right)))
        on_diagonal = [(max(top, left),) * 2, (min(bottom, right),) * 2]
        assert shapes.is_stable(shapes.hull(box))
        assert shapes.is_stable(shapes.hull([(x, y) for x, y in box if x <= y] + on_diagonal))
        assert shapes.is_stable(shapes.hull([(x, y) for x, y in box if x >= y] + on_diagonal))


@pytest.mark.parametrize("corners", [3, 6, 10])
def test_stable_convex_shapes_can_have_more_than_five_corners(corners):
    shape = experiments.stable_polygon(corners)
    assert len(shape) == corners and shapes.is_stable(shape)
    assert experiments.has_slanted_edge(shape)
    # And with real matrices, drawn by this file's own test of what is inside.
    mask = inside([(int(128 * x), int(128 * y)) for x, y in shape], *np.indices((129, 129)))
    a, b = np.random.default_rng(0).uniform(1, 2, (2, 129, 129)) * mask
    assert np.array_equal(a @ b != 0, mask)


def test_a_block_triangular_staircase_is_stable():
    staircase = np.kron(np.triu(np.ones((4, 4))), np.ones((3, 3))) > 0
    assert np.array_equal(staircase @ staircase, staircase)


def test_the_random_search_finds_stable_shapes_with_and_without_slanted_edges():
    stable = [shape for shape in experiments.random_patterns(250) if shapes.is_stable(shape)]
    assert {experiments.has_slanted_edge(shape) for shape in stable} == {False, True}


@pytest.mark.slow
def test_composition_equals_the_boolean_product():
    # Rows and columns come in 24ths. Edges have slopes p/q with p, q ≤ 4, so they cross those
    # lines at 288ths, and a middle index in 288ths misses nothing: equality is exact.
    coarse, fine = np.arange(0, 289, 12), np.arange(289)
    sample = list(experiments.random_polygons(300, 4, seed=1))
    for r, s in [*zip(sample, sample[1:150]), *zip(sample[150:], sample[150:])]:
        left = inside([(72 * x, 72 * y) for x, y in r], *np.meshgrid(coarse, fine, indexing="ij"))
        right = inside([(72 * x, 72 * y) for x, y in s], *np.meshgrid(fine, coarse, indexing="ij"))
        exact = shapes.compose(*([(F(x, 4), F(y, 4)) for x, y in shape] for shape in (r, s)))
        assert np.array_equal(experiments.pattern_matrix(exact, 25), left @ right), (r, s)


@pytest.mark.slow
def test_kind_and_cost_agree_with_real_matrices():
    for shape in experiments.random_patterns(60, seed=2):
        mask = inside([(int(240 * x), int(240 * y)) for x, y in shape], *np.indices((241, 241)))
        multiplications = mask.sum(axis=0) @ mask.sum(axis=1)
        assert multiplications / 241**3 == pytest.approx(shapes.matmul_cost(shape), abs=0.006)
        assert (shapes.classify(shape) == "nilpotent") == (shapes.powers(shape, 5)[-1] == ())


def test_grid_disagreement_is_only_the_rounding_of_edges():
    assert experiments.grid_disagreement(PATTERNS["|x − y| ≤ 0.15"]) == 0
    assert 0 < experiments.grid_disagreement([(0, 0.13), (0.91, 0.37), (0.55, 0.97)]) < 0.02


def test_causal_masks_stay_causal_and_windows_widen():
    assert shapes.is_stable(PATTERNS["causal, y ≤ x"])
    assert shapes.powers(PATTERNS["causal window of 0.15"], 3)[2] == shapes.polygon(
        [(0, 0), (0.45, 0), (1, 0.55), (1, 1)]
    )
    assert experiments.receptive_fields(30, 8, 5) == [9, 17, 25, 30, 30]


# ---- Pick


@pytest.mark.slow
def test_picks_formula_and_no_gaps_in_300_random_polygons():
    for i, shape in enumerate(experiments.random_polygons(300, 7, seed=3)):
        corners = [(x - 3, y - 5) for x, y in shape][:: 1 if i % 2 else -1]
        points = brute_points(corners)
        sums = {(a + c, b + d) for a, b in points for c, d in points}
        assert shapes.lattice_points(corners) == points
        assert shapes.point_count(corners) == len(points)
        assert shapes.product_cost(corners) == len(sums)
        assert shapes.boundary_count(corners) == 4 * len(points) - 3 - len(sums)
        assert not experiments.gaps(corners, corners)


def test_the_cost_of_a_huge_polygon_is_exact_and_listing_it_is_refused():
    n = 10**18
    square = np.array([(0, 0), (n, 0), (n, n), (0, n)])
    assert shapes.product_cost(square) == (2 * n + 1) ** 2
    with pytest.raises(ValueError, match="too large"):
        shapes.lattice_points(square)
    with pytest.raises(ValueError, match="too large"):
        experiments.interpolation(square, square)


def test_two_different_polygons_can_leave_gaps():
    assert experiments.gaps([(0, 0), (1, 0), (0, 1)], [(0, 0), (2, 1), (3, 2)])


def test_minkowski_sums_make_a_hexagon_an_octagon_and_a_decagon():
    sums = [shapes.minkowski_sum(p, q) for p, q, _ in experiments.MINKOWSKI_PAIRS.values()]
    assert [len(corners) for corners in sums] == [6, 8, 10]


@pytest.mark.parametrize("unit_circle", [False, True])
def test_interpolation_convolves_with_the_least_number_of_multiplications(unit_circle):
    rng = np.random.default_rng(0)
    sample = list(experiments.random_polygons(12, 3, seed=4))
    for p, q in [*zip(sample, sample), *zip(sample, sample[1:])]:
        q = [(x - 50, y + 50) for x, y in q]
        a, b = ({cell: rng.normal() for cell in sorted(brute_points(s))} for s in (p, q))
        expected = convolve(a, b)
        method = experiments.interpolation(p, q, unit_circle=unit_circle)
        result = method.multiply(np.array([*a.values()]), np.array([*b.values()]))
        assert dict(zip(method.outputs, result)) == pytest.approx(expected, abs=1e-7)
        assert len(method.evaluate_a) == len(method.evaluate_b) == len(expected)


def test_real_interpolation_is_badly_conditioned_at_15_to_25_points():
    for name in ("square", "hexagon", "pentagon", "octagon"):
        shape = experiments.regular_shape(name, 20)
        assert 15 <= shapes.point_count(shape) <= 25
        condition, error = experiments.interpolation_error(shape)
        assert 1e6 < condition < 1e10 and error < 1e-5
        assert experiments.interpolation_error(shape, unit_circle=True)[0] < condition / 1e3


def test_shapes_that_fit_no_lattice_cost_about_four_percent_more():
    def cost(*names):
        grown = [experiments.regular_shape(name, 60) for name in names]
        return np.mean([shapes.product_cost(p) / shapes.point_count(p) for p in grown])

    ratio = cost("pentagon", "octagon", "disk") / cost("triangle", "square", "hexagon")
    assert 1.03 < ratio < 1.06


@pytest.mark.parametrize("name, sides", [("triangle", 3), ("square", 4), ("hexagon", 6)])
def test_the_shapes_that_fit_a_lattice_come_out_regular(name, sides):
    basis = np.array(experiments.LATTICES[experiments.REGULAR_SHAPES[name][2]])
    corners = np.array(experiments.regular_shape(name, 250)) @ basis
    lengths = np.linalg.norm(corners - np.roll(corners, 1, axis=0), axis=1)
    assert lengths == pytest.approx([lengths[0]] * sides)


def test_reeve_and_the_crystallographic_restriction():
    assert experiments.reeve_gaps(1) == []
    assert experiments.reeve_gaps(2) == [(1, 1, 1)]
    assert experiments.reeve_gaps(3) == [(1, 1, 1), (1, 1, 2)]
    assert experiments.regular_lattice_polygons() == [3, 4, 6]


# ---- Rings


@pytest.mark.parametrize("k", [3, 4, 5, 6, 7, 8, 9, 13])
def test_decompositions_compute_the_trace(k):
    factors = shapes.ring_decomposition(k)
    assert [(f.shape, f.dtype.kind) for f in factors] == [((2**k - k % 2, 4), "i")] * k
    assert shapes.is_ring_decomposition(factors)
    for matrices in np.random.default_rng(k).integers(-3, 4, (5, k, 2, 2)):
        products = np.prod([f @ m.ravel() for f, m in zip(factors, matrices)], axis=0)
        assert products.sum() == np.trace(reduce(np.matmul, matrices))


def test_the_ring_tensor_is_the_trace():
    tensor, units = shapes.ring_tensor(5), np.eye(4, dtype=int).reshape(4, 2, 2)
    for entries in product(range(4), repeat=5):
        assert tensor[entries] == np.trace(reduce(np.matmul, units[list(entries)]))


def test_the_exact_check_notices_one_wrong_coefficient():
    for term in range(31):
        factors = shapes.ring_decomposition(5)
        factors[term % 5][term, term % 4] += 2
        assert not shapes.is_ring_decomposition(factors)
        assert shapes.is_ring_decomposition(factors, mod2=True)
        factors[term % 5][term, term % 4] += 1
        assert not shapes.is_ring_decomposition(factors, mod2=True)


def test_flattenings():
    alternate = [shapes.flattening_rank(k, range(0, k, 2)) for k in range(3, 9)]
    assert alternate == [4, 16, 16, 64, 64, 256]
    for mask in product((False, True), repeat=5):
        rows = [i for i in range(5) if mask[i]]
        matrix = np.moveaxis(shapes.ring_tensor(5), rows, range(len(rows)))
        expected = np.linalg.matrix_rank(matrix.reshape(4 ** len(rows), -1))
        assert shapes.flattening_rank(5, rows) == expected


def test_the_young_flattening_proves_24_for_the_pentagon():
    assert shapes.young_flattening_rank(shapes.grouped_ring(3)) == 12
    assert shapes.young_flattening_rank(shapes.grouped_ring(5)) == 48
    rng = np.random.default_rng(0)
    for terms in (1, 2, 5):  # each product adds 2
        a, b, c = (rng.integers(1, 30, (terms, size)) for size in (4, 16, 16))
        assert shapes.young_flattening_rank(np.einsum("ri,rj,rk->ijk", a, b, c)) == 2 * terms


def test_the_grouped_pentagon_is_the_2_2_8_matrix_product():
    rng = np.random.default_rng(0)
    x, y, z = (rng.integers(-9, 10, shape) for shape in ((2, 2), (2, 8), (8, 2)))
    value = np.einsum("ijk,i,j,k", shapes.grouped_ring(5), x.ravel(), y.ravel(), z.ravel())
    assert value == np.trace(x @ y @ z)
    assert np.array_equal(shapes.grouped_ring(5), shapes.matmul_tensor(2, 2, 8))


@pytest.mark.parametrize("k", [-1, 0, 2, 18, 10**9, 3.5, "5"])
def test_bad_rings_are_refused(k):
    with pytest.raises(ValueError, match="from 3 to 17"):
        shapes.ring_decomposition(k)


# ---- The manual


def test_the_manuals_examples_print_what_their_comments_say(capsys):
    page = (Path(__file__).parents[1] / "docs/mathematics.md").read_text(encoding="utf-8")
    for example in re.findall(r"(?s)```python\n(.*?)```", page):
        exec(example, {})
    promised = re.findall(r"(?m)^print\(.*\)  # (.*)", page)
    assert promised and capsys.readouterr().out.splitlines() == promised
