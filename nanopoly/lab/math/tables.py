"""What `python math_shapes.py closure|pick|ring|hex` prints, with a section for each command."""

import argparse
from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import fmean

import numpy as np

from nanopoly import math_hex as hexes
from nanopoly import math_shapes as shapes
from nanopoly.lab import math_experiments as experiments
from nanopoly.lab import math_search as searches
from nanopoly.lab.math import pictures
from nanopoly.lab.math.printing import format_value, print_fact, print_table

# ---- closure

_RANDOM_PATTERNS = 4_171  # as many as the n-gon article tried
_DRAWN_PATTERNS = (
    "x ≤ y, x ≤ 0.7, y ≥ 0.3",
    "stable hexagon",
    "y ≥ x + 0.2",
    "|x − y| ≤ 0.15",
    "centred diamond",
    "tilted band",
)


def print_closure(args: argparse.Namespace) -> None:
    """What matrix products do to the user's shape, or to the standard examples."""
    if args.polygon is None:
        named = {name: shapes.polygon(corners) for name, corners in experiments.PATTERNS.items()}
        named["stable hexagon"] = experiments.stable_polygon(6)
        _print_powers(named)
        _print_upper_times_lower()
        _print_stable_shapes(args.seed)
        _print_receptive_fields()
        _print_symmetric_products(args.seed)
        drawn = {name: named[name] for name in _DRAWN_PATTERNS}
    else:
        shape = shapes.polygon(args.polygon)
        drawn = {"your polygon": shape}
        _print_powers(drawn)
        _print_exact_product(shape)
    if args.plot:
        pictures.closure(drawn, args.plot)


def _print_powers(named: Mapping[str, shapes.Polygon]) -> None:
    rows = []
    for name, shape in named.items():
        powers = shapes.powers(shape, 8)
        squared = powers[1]
        kind = shapes.classify(shape)
        stays_inside = shapes.hull(shape + squared) == shape
        cost = float(shapes.matmul_cost(shape))
        densities = " ".join(f"{float(shapes.area(power)):.3f}" for power in powers[:5])
        rows.append([name, len(shape), kind, stays_inside, cost, densities, _fills_box(powers)])
    header = [
        "shape",
        "corners",
        "kind",
        "R∘R in R",
        "cost/N³",
        "density of R, R², ... R⁵",
        "fills its box",
    ]
    title = "Products of matrices that are nonzero only in a shape R, with row x and column y"
    print_table("proved", title, header, rows)

    worst = max(experiments.grid_disagreement(shape) for shape in named.values())
    print_fact(
        "numerical",
        f"Products of 201 × 201 matrices differ from R∘R in at most {worst:.2%} of their entries.",
    )


def _fills_box(powers: list[shapes.Polygon]) -> str:
    """Say which power is the first to equal the shape's bounding box."""
    xs, ys = zip(*powers[0])
    box = shapes.hull((x, y) for x in (min(xs), max(xs)) for y in (min(ys), max(ys)))
    if box in powers:
        return f"at power {powers.index(box) + 1}"
    return f"not by power {len(powers)}"


def _print_exact_product(shape: shapes.Polygon) -> None:
    squared = shapes.compose(shape, shape)
    corners = " ".join(f"{format_value(x)},{format_value(y)}" for x, y in squared)
    print_fact("proved", f"R∘R has the corners: {corners or 'nothing'}")
    density = format_value(shapes.area(shape))
    cost = format_value(shapes.matmul_cost(shape))
    print_fact("proved", f"R has density {density}, and a product costs {cost} · N³.")


def _print_upper_times_lower() -> None:
    upper = experiments.PATTERNS["x ≤ y"]
    lower = experiments.PATTERNS["causal, y ≤ x"]
    density = shapes.area(shapes.compose(upper, lower))
    print_fact("proved", f"An upper triangle times a lower triangle has density {density}.")


def _print_stable_shapes(seed: int) -> None:
    distinct = set(experiments.random_patterns(_RANDOM_PATTERNS, seed=seed))
    stable = [shape for shape in distinct if shapes.is_stable(shape)]
    slanted = [shape for shape in stable if experiments.has_slanted_edge(shape)]
    all_counts = Counter(len(shape) for shape in distinct)
    stable_counts = Counter(len(shape) for shape in stable)
    slanted_counts = Counter(len(shape) for shape in slanted)
    rows = [[n, all_counts[n], stable_counts[n], slanted_counts[n]] for n in sorted(all_counts)]
    title = (
        f"{_RANDOM_PATTERNS:,} random polygons with corners at multiples of ¼, "
        f"of which {len(distinct):,} are distinct"
    )
    header = ["corners", "polygons", "stable", "stable, with a slanted edge"]
    print_table("numerical", title, header, rows)

    built = [str(n) for n in range(3, 13) if shapes.is_stable(experiments.stable_polygon(n))]
    print_fact("proved", f"Stable convex polygons were built with {', '.join(built)} corners.")


def _print_receptive_fields() -> None:
    windows = {"causal": 63, "window of 4": 4, "window of 16": 16}
    rows = []
    for name, window in windows.items():
        fields = experiments.receptive_fields(tokens=64, window=window, layers=5)
        rows.append([name, *fields])
    title = "How many of 64 tokens can influence the last one, after each layer of attention"
    print_table("proved", title, ["mask", "1", "2", "3", "4", "5"], rows)


def _print_symmetric_products(seed: int) -> None:
    a, b = np.random.default_rng(seed).integers(-9, 10, (2, 6, 6))
    # Adding its transpose makes any matrix symmetric.
    a = a + a.T
    b = b + b.T
    products = {"AB": a @ b, "(AB + BA)/2": (a @ b + b @ a) / 2, "A³": a @ a @ a}
    rows = [[name, np.array_equal(matrix, matrix.T)] for name, matrix in products.items()]
    title = "Products of random symmetric matrices"
    print_table("numerical", title, ["product", "symmetric"], rows)


# ---- pick

_MAX_BRUTE_FORCE = 1_000  # the most points of P for which every pair is added up as a check

_LatticePolygon = tuple[shapes.Cell, ...]


def print_pick(args: argparse.Namespace) -> None:
    """The cost of convolving two arrays of the user's shape, or of the standard examples."""
    if args.polygon is None:
        named = {name: experiments.regular_shape(name, 20) for name in experiments.REGULAR_SHAPES}
        _print_convolution_costs(named)
        _print_interpolation_errors(named, args.seed)
        _print_costs_per_coefficient()
        _print_minkowski_sums()
        _print_gaps(args.seed)
        _print_regular_polygons()
        if args.plot:
            pictures.pick(list(experiments.MINKOWSKI_PAIRS.values()), args.plot)
    else:
        shape = shapes.lattice_polygon(args.polygon)
        named = {"your polygon": shape}
        _print_convolution_costs(named)
        _print_interpolation_errors(named, args.seed)
        if args.plot:
            lattice = args.lattice or "square"
            pictures.pick([(shape, shape, lattice)], args.plot)


def _can_list_points(shape: _LatticePolygon) -> bool:
    has_few_points = shapes.point_count(shape) <= _MAX_BRUTE_FORCE
    return has_few_points and shapes.span(shape) <= shapes.MAX_SPAN


def _print_convolution_costs(named: Mapping[str, _LatticePolygon]) -> None:
    rows = []
    for name, shape in named.items():
        points = shapes.point_count(shape)
        boundary = shapes.boundary_count(shape)
        counted: int | str = "too large"
        if _can_list_points(shape):
            cells = shapes.lattice_points(shape)
            counted = len(shapes.sumset(cells, cells))
        rows.append([name, points, boundary, points**2, shapes.product_cost(shape), counted])
    title = "Multiplications to convolve two arrays of shape P, with B points on its boundary"
    header = ["shape", "|P|", "B", "naive", "4|P| − B − 3", "|P + P| by brute force"]
    print_table("proved", title, header, rows)


def _print_interpolation_errors(named: Mapping[str, _LatticePolygon], seed: int) -> None:
    rows = []
    for name, shape in named.items():
        cost = shapes.product_cost(shape)
        if not _can_list_points(shape) or cost > experiments.MAX_INTERPOLATION:
            continue
        row = [name, cost]
        for unit_circle in (False, True):
            condition, error = experiments.interpolation_error(
                shape, unit_circle=unit_circle, seed=seed
            )
            row += [f"{condition:.0e}", f"{error:.0e}"]
        rows.append(row)
    if not rows:
        print_fact("no result", "This polygon is too large to evaluate and interpolate.")
        return
    title = "Convolving by evaluating at random points, multiplying, and interpolating"
    header = [
        "shape",
        "multiplications",
        "real: condition",
        "real: error",
        "complex: condition",
        "complex: error",
    ]
    print_table("numerical", title, header, rows)


def _print_costs_per_coefficient() -> None:
    rows = []
    for name, (_, _, lattice) in experiments.REGULAR_SHAPES.items():
        row = [name, lattice]
        for wanted_points in (60, 250, 1_000):
            shape = experiments.regular_shape(name, wanted_points)
            points = shapes.point_count(shape)
            cost_per_point = shapes.product_cost(shape) / points
            row.append(f"{cost_per_point:.3f} ({points})")
        rows.append(row)
    title = "Multiplications per coefficient, with the number of coefficients in brackets"
    print_table("proved", title, ["shape", "lattice", "small", "medium", "large"], rows)


def _print_minkowski_sums() -> None:
    rows = []
    for name, (first, second, _) in experiments.MINKOWSKI_PAIRS.items():
        corners = shapes.minkowski_sum(first, second)
        rows.append([name, len(corners)])
    print_table("proved", "Minkowski sums", ["P + Q", "corners"], rows)


def _print_gaps(seed: int) -> None:
    sample = experiments.random_polygons(count=300, grid=8, seed=seed)
    with_gaps = [shape for shape in sample if experiments.gaps(shape, shape)]
    print_fact("cited", "P + P has no gaps, for any lattice polygon P.")
    print_fact("numerical", f"As a check, it has gaps for {len(with_gaps)} of 300 random polygons.")

    rows = []
    for height in (1, 2, 3):
        gaps = " ".join(str(point) for point in experiments.reeve_gaps(height))
        rows.append([height, gaps or "none"])
    title = "Gaps in P + P, where P is the Reeve tetrahedron"
    print_table("proved", title, ["height", "points that no product reaches"], rows)


def _print_regular_polygons() -> None:
    sides = ", ".join(str(n) for n in experiments.regular_lattice_polygons())
    print_fact("proved", f"A plane lattice holds a regular n-gon only for n = {sides}.")


# ---- ring


def print_ring(args: argparse.Namespace) -> None:
    """Bounds on the rank of the user's ring, or of the rings of 3 to 8 matrices."""
    rings = range(3, 9) if args.k is None else [args.k]
    _print_rank_bounds(rings)
    groupable = [k for k in rings if _can_group(k)]
    if groupable:
        _print_groupings(groupable)
    if 5 in rings:
        print_fact(
            "cited", "The pentagon's border rank is at least 25 (Buhrman, Christandl, Zuiddam)."
        )
    if args.k is None:
        _print_strassen_searches(args.seed)
    if args.plot:
        pictures.ring(args.k or 5, args.plot)


def _can_group(k: int) -> bool:
    return k % 2 == 1 and k <= shapes.MAX_DENSE_RING


def _print_rank_bounds(rings: Sequence[int]) -> None:
    rows = []
    for k in rings:
        factors = shapes.ring_decomposition(k)
        upper_bound = len(factors[0])
        is_verified = shapes.is_ring_decomposition(factors)

        alternate_corners = range(0, k, 2)
        flattening = shapes.flattening_rank(k, alternate_corners)
        young = 0
        if _can_group(k):
            young = shapes.young_flattening_rank(shapes.grouped_ring(k)) // 2
        lower_bound = max(flattening, young)

        rank = upper_bound if lower_bound == upper_bound else f"{lower_bound} to {upper_bound}"
        rows.append([k, 2**k, flattening, young or "–", upper_bound, is_verified, rank])
    title = "Products needed for the trace of k matrices of size 2 × 2"
    header = ["k", "naive", "flattening", "Young bound", "decomposition", "verified", "rank"]
    print_table("proved", title, header, rows)


def _print_groupings(rings: Sequence[int]) -> None:
    proved_rows = []
    cited_rows = []
    for k in rings:
        n = 2 ** (k - 2)
        is_equal = np.array_equal(shapes.grouped_ring(k), shapes.matmul_tensor(2, 2, n))
        proved_rows.append([k, f"⟨2, 2, {n}⟩", is_equal])
        cited_rows.append([k, 7 * n // 2])
    title = "Grouping the corners as {1}, {2, 4, ...}, {3, 5, ...} gives a matrix product"
    print_table("proved", title, ["k", "matrix product", "equal"], proved_rows)
    title = "⟨2, 2, n⟩ needs ⌈7n/2⌉ products modulo 2 (Hopcroft and Kerr), and so does its ring"
    print_table("cited", title, ["k", "rank modulo 2, at least"], cited_rows)


def _print_strassen_searches(seed: int) -> None:
    rows = []
    for symmetry, orbits in (("none", None), ("2 orbits + 1 fixed", 2)):
        fits = searches.random_restarts(k=3, rank=7, orbits=orbits, seed=seed)
        best = fits[0]
        rows.append([symmetry, len(fits), f"{best.error:.0e}", best.norm])
    title = "Finding Strassen's 7 products from random initial values (see --search for more)"
    header = ["symmetry", "restarts", "squared error", "coefficient norm"]
    print_table("numerical", title, header, rows)


# ---- hex

_MAX_LEARNING_WORK = 10**8  # pairs of cells times seeds; this much takes about a minute

_MaskDesign = tuple[tuple[int, ...], int]  # the rings that a cell attends to, and its far links


def print_hex(args: argparse.Namespace) -> None:
    """Hexagonal convolution, attention masks and blurs."""
    convolution_radius = args.radius or 4
    mask_radius = args.radius or 8

    # Check the seeds and build the masks first, so that a mistake is refused before any output.
    cell_count = len(hexes.hexagon(convolution_radius))
    most_seeds = _MAX_LEARNING_WORK // cell_count**2
    if args.seeds > most_seeds:
        raise ValueError(f"at radius {convolution_radius}, --seeds can be at most {most_seeds}")
    designs = _mask_designs(args, mask_radius)
    masks = {}
    for rings, far in designs:
        masks[_mask_name(rings, far)] = hexes.links(mask_radius, rings, far, args.seed)

    _print_torus_check(convolution_radius)
    _print_products_per_output(convolution_radius)
    _print_learning(convolution_radius, args.seeds, args.seed)
    has_far_links = any(far > 0 for _, far in designs)
    _print_masks(masks, mask_radius, args.seed, is_random=has_far_links)
    _print_blurs()
    if args.plot:
        pictures.hexagons(convolution_radius, mask_radius, masks, args.plot)


def _mask_designs(args: argparse.Namespace, radius: int) -> list[_MaskDesign]:
    """The user's mask if --rings or --far was given, and otherwise the standard examples."""
    if args.rings is not None or args.far is not None:
        rings = sorted(set(args.rings or [1]))
        return [(tuple(rings), args.far or 0)]
    designs: list[_MaskDesign] = [((1,), 0), ((1, 2), 0)]
    if radius > 1:  # a map of radius 1 has no ring 3 and no far cells
        designs += [((1, 3), 0), ((1,), 3)]
    return designs


def _mask_name(rings: Sequence[int], far: int) -> str:
    noun = "rings" if len(rings) > 1 else "ring"
    numbers = ", ".join(str(ring) for ring in rings)
    if far == 0:
        return f"{noun} {numbers}"
    return f"{noun} {numbers} + {far} far cells"


def _print_torus_check(radius: int) -> None:
    cells = hexes.hexagon(radius)
    numbers = sorted(hexes.torus_index(cell, radius) for cell in cells)
    is_one_to_one = numbers == list(range(len(cells)))
    claim = f"At radius {radius}, φ gives each of the {len(cells)} cells its own number"
    print_fact("proved", f"{claim}: {format_value(is_one_to_one)}")


def _output_groups(outputs: Sequence[hexes.Cell]) -> dict[str, list[hexes.Cell]]:
    radius = max(hexes.ring_of(cell) for cell in outputs)
    outer_ring = [cell for cell in outputs if hexes.ring_of(cell) == radius]
    # The corners lie on the three lines q = 0, r = 0 and q + r = 0.
    corners = [(q, r) for q, r in outer_ring if 0 in (q, r, q + r)]
    return {"centre": [(0, 0)], "outer ring": outer_ring, "corners": corners}


def _print_products_per_output(radius: int) -> None:
    rows = []
    for wrap in (False, True):
        products = hexes.products_per_output(radius, wrap=wrap)
        row: list[object] = [wrap, len(products)]
        for group in _output_groups(list(products)).values():
            row.append(fmean(products[cell] for cell in group))
        rows.append(row)
    header = ["wrapped", "outputs", "centre", "outer ring, mean", "corners"]
    print_table("proved", "Products that land on an output", header, rows)


def _print_learning(radius: int, seeds: int, seed: int) -> None:
    rows = []
    for wrap in (False, True):
        learning = hexes.learning_speeds(radius, wrap=wrap, seeds=seeds, seed=seed)
        for name, group in _output_groups(list(learning)).items():
            means = np.mean([learning[cell] for cell in group], axis=0)
            rows.append([wrap, name, *means.tolist()])
    title = f"Training y = a ∗ b for 20 steps, as a mean of {seeds} seeds"
    header = ["wrapped", "output", "learning speed", "initial squared error", "error removed"]
    print_table("numerical", title, header, rows)


def _print_masks(masks: Mapping[str, np.ndarray], radius: int, seed: int, is_random: bool) -> None:
    rows = []
    for name, mask in masks.items():
        links_per_cell = mask.sum(axis=1).mean()
        layers = hexes.layers_to_connect(mask)
        rows.append([name, f"{links_per_cell:.2f}", layers or "never"])
    status = "numerical" if is_random else "proved"
    title = (
        f"Attention on a map of radius {radius}. "
        f"A cell also attends to itself, and far links use seed {seed}"
    )
    print_table(status, title, ["mask", "links per cell", "layers to connect"], rows)


def _print_blurs() -> None:
    orders_and_steps = {
        "2nd, 2 steps": (2, 2),
        "4th, 1 step": (4, 1),
        "4th, 2 steps": (4, 2),
        "4th, 10 steps": (4, 10),
        "6th, 2 steps": (6, 2),
    }
    rows = []
    for name, blur in hexes.BLURS.items():
        row = [name]
        for order, steps in orders_and_steps.values():
            ratio = hexes.moment_ratio(blur, steps, order)
            row.append(f"{float(ratio):.3f}")
        rows.append(row)
    title = "A blur's largest moment in any direction, divided by its smallest"
    print_table("proved", title, ["blur", *orders_and_steps], rows)

    saving = hexes.sampling_saving()
    print_fact(
        "numerical",
        f"A signal with a round spectrum needs {saving:.1%} fewer samples on a hexagonal grid.",
    )
