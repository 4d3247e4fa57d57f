"""`python math_shapes.py closure|pick|ring|hex`: the tables that each prints, then the options.

Every heading says how far to trust what follows:
    proved      computed here in exact arithmetic
    numerical   floating point, or a random sample
    cited       someone else's theorem, not checked here
    no result   past a limit of time or size
"""

import argparse
import json
import re
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from fractions import Fraction
from pathlib import Path
from statistics import fmean
from typing import NoReturn

import numpy as np

from nanopoly import math_hex as hexes
from nanopoly import math_shapes as shapes
from nanopoly.errors import run_command
from nanopoly.lab import math_draw
from nanopoly.lab import math_experiments as experiments
from nanopoly.lab import math_search as searches
from nanopoly.lab.tables import format_table

_RANDOM_PATTERNS = 4_171  # as many as the page tried
_MAX_BRUTE_FORCE = 1_000  # points of P


def _table(status: str, title: str, header: str, rows: Iterable[Sequence[object]]) -> None:
    def cells(row: Sequence[object]) -> list[str]:
        return [_text(cell).replace("|", "∣") for cell in row]  # or |P| would print as \|P\|

    table = format_table([dict(zip(cells(header.split(" | ")), cells(row))) for row in rows])
    _fact(status, f"{title}\n{table}")


def _fact(status: str, text: str) -> None:
    print(f"[{status}] {text}\n", flush=True)


def _text(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, Fraction) and value.denominator > 10**6:  # too long to read
        return f"≈{float(value):.6g}"
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def _corners(shape: shapes.Vertices) -> str:
    return " ".join(f"{_text(x)},{_text(y)}" for x, y in shape) or "nothing"


def print_closure(args: argparse.Namespace) -> None:
    """What matrix products do to the given shape, or to the standard examples."""
    polygon = args.polygon
    if polygon is None:
        named = {name: shapes.polygon(corners) for name, corners in experiments.PATTERNS.items()}
        named["stable hexagon"] = experiments.stable_polygon(6)
    else:
        named = {"your polygon": shapes.polygon(polygon)}
    powers = {name: shapes.powers(shape, 8) for name, shape in named.items()}
    rows = []
    for name, shape in named.items():
        kind = shapes.classify(shape)
        is_inside = shapes.hull(shape + powers[name][1]) == shape
        cost = float(shapes.matmul_cost(shape))
        densities = " ".join(f"{float(shapes.area(power)):.3f}" for power in powers[name][:5])
        rows.append([name, len(shape), kind, is_inside, cost, densities, _fills_box(powers[name])])
    header = "shape | corners | kind | R∘R in R | cost/N³ | density of R, R², ... R⁵ | bounding box"
    _table("proved", "Shapes of nonzeros, with row x and column y", header, rows)
    worst = max(experiments.grid_disagreement(shape) for shape in named.values())
    _fact("numerical", f"Boolean 201 × 201 products miss R∘R by at most {worst:.2%} of entries.")
    if polygon is None:
        _closure_facts(args.seed)
    else:
        shape, squared, *_ = powers["your polygon"]
        _fact("proved", f"R∘R has the corners: {_corners(squared)}")
        density, work = _text(shapes.area(shape)), _text(shapes.matmul_cost(shape))
        _fact("proved", f"R has density {density}, and a product costs {work} · N³.")
    if args.plot:
        shown = ["x ≤ y, x ≤ 0.7, y ≥ 0.3", "stable hexagon", "y ≥ x + 0.2", "|x − y| ≤ 0.15"]
        shown += ["centred diamond", "tilted band"]
        math_draw.closure(named if polygon else {name: named[name] for name in shown}, args.plot)


def _fills_box(powers: list[shapes.Polygon]) -> str:
    xs, ys = zip(*powers[0])
    box = shapes.hull((x, y) for x in (min(xs), max(xs)) for y in (min(ys), max(ys)))
    return f"at power {powers.index(box) + 1}" if box in powers else f"not by power {len(powers)}"


def _closure_facts(seed: int) -> None:
    upper, lower = experiments.PATTERNS["x ≤ y"], experiments.PATTERNS["causal, y ≤ x"]
    _fact("proved", f"Upper × lower has density {shapes.area(shapes.compose(upper, lower))}.")

    sample = set(experiments.random_patterns(_RANDOM_PATTERNS, seed=seed))
    stable = [shape for shape in sample if shapes.is_stable(shape)]
    counts = [Counter(map(len, group)) for group in (sample, stable)]
    counts.append(Counter(len(shape) for shape in stable if experiments.has_slanted_edge(shape)))
    rows = [[n, *(count[n] for count in counts)] for n in sorted(counts[0])]
    title = f"{_RANDOM_PATTERNS:,} random polygons with corners at quarters; {len(sample):,} differ"
    _table("numerical", title, "corners | polygons | stable | stable, with a slanted edge", rows)
    built = [str(n) for n in range(3, 13) if shapes.is_stable(experiments.stable_polygon(n))]
    _fact("proved", f"Stable convex polygons were built with {', '.join(built)} corners.")

    windows = {"causal": 63, "window of 4": 4, "window of 16": 16}
    fields = [[name, *experiments.receptive_fields(64, w, 5)] for name, w in windows.items()]
    title = "Tokens that the last of 64 hears, after each layer of attention"
    _table("proved", title, "mask | 1 | 2 | 3 | 4 | 5", fields)

    a, b = (m + m.T for m in np.random.default_rng(seed).integers(-9, 10, (2, 6, 6)))
    products = {"AB": a @ b, "(AB + BA)/2": (a @ b + b @ a) / 2, "A³": a @ a @ a}
    symmetric = [[name, np.array_equal(m, m.T)] for name, m in products.items()]
    _table("numerical", "Products of random symmetric matrices", "product | symmetric", symmetric)


def print_pick(args: argparse.Namespace) -> None:
    """The cost of convolving two arrays of the given shape, or of the standard examples."""
    polygon = args.polygon
    if polygon is None:
        named = {name: experiments.regular_shape(name, 20) for name in experiments.REGULAR_SHAPES}
    else:
        named = {"your polygon": shapes.lattice_polygon(polygon)}
    rows, errors = [], []
    for name, shape in named.items():
        points, cost = shapes.point_count(shape), shapes.product_cost(shape)
        counted: object = "too large"
        if points <= _MAX_BRUTE_FORCE and shapes.span(shape) <= shapes.MAX_SPAN:
            cells = shapes.lattice_points(shape)
            counted = len(shapes.sumset(cells, cells))
            if cost <= experiments.MAX_INTERPOLATION:
                real = experiments.interpolation_error(shape, seed=args.seed)
                circle = experiments.interpolation_error(shape, unit_circle=True, seed=args.seed)
                errors.append([name, cost, *(f"{value:.0e}" for value in real + circle)])
        rows.append([name, points, shapes.boundary_count(shape), points**2, cost, counted])
    header = "shape | |P| | B | naive | 4|P| − B − 3 | |P + P| by brute force"
    _table("proved", "Multiplications to convolve two P-shaped arrays", header, rows)
    if errors:
        header = "shape | multiplications | real: condition | real: error"
        header += " | complex: condition | complex: error"
        _table("numerical", "Evaluate at random points, multiply, interpolate", header, errors)
    else:
        _fact("no result", "This polygon is too large to evaluate and interpolate.")
    if polygon is None:
        _pick_facts(args.seed)
    if args.plot:
        examples = list(experiments.MINKOWSKI_PAIRS.values())
        own = [(shape, shape, args.lattice or "square")]
        math_draw.pick(examples if polygon is None else own, args.plot)


def _pick_facts(seed: int) -> None:
    rows = []
    for name, (_, _, lattice) in experiments.REGULAR_SHAPES.items():
        row = [name, lattice]
        for points in (60, 250, 1_000):
            shape = experiments.regular_shape(name, points)
            count = shapes.point_count(shape)
            row.append(f"{shapes.product_cost(shape) / count:.3f} ({count})")
        rows.append(row)
    header = "shape | lattice | small | medium | large"
    _table("proved", "Multiplications per coefficient (and |P|)", header, rows)

    pairs = experiments.MINKOWSKI_PAIRS.items()
    sums = [[name, len(shapes.minkowski_sum(p, q))] for name, (p, q, _) in pairs]
    _table("proved", "Minkowski sums", "P + Q | corners", sums)

    sample = experiments.random_polygons(300, 8, seed)
    failures = sum(bool(experiments.gaps(shape, shape)) for shape in sample)
    _fact("numerical", f"P + P has gaps for {failures} of 300 random polygons.")
    gaps = [[h, " ".join(map(str, experiments.reeve_gaps(h))) or "none"] for h in (1, 2, 3)]
    _table("proved", "Gaps in twice the Reeve tetrahedron", "height | points that are no sum", gaps)
    regular = ", ".join(map(str, experiments.regular_lattice_polygons()))
    _fact("proved", f"A plane lattice holds a regular n-gon only for n = {regular}.")


def print_ring(args: argparse.Namespace) -> None:
    """Bounds on the rank of the given ring, or of the rings from 3 to 8."""
    k = args.k
    rows = []
    rings = range(3, 9) if k is None else [k]
    odd = [n for n in rings if n % 2 and n <= shapes.MAX_DENSE_RING]
    for n in rings:
        factors = shapes.ring_decomposition(n)
        flattening = shapes.flattening_rank(n, range(0, n, 2))
        young = shapes.young_flattening_rank(shapes.grouped_ring(n)) // 2 if n in odd else 0
        lower = max(flattening, young)
        rank, exact = len(factors[0]), shapes.is_ring_decomposition(factors)
        bounds = rank if lower == rank else f"{lower} to {rank}"
        rows.append([n, 2**n, flattening, young or "–", rank, exact, bounds])
    header = "k | naive | flattening | Young bound | decomposition | verified | rank"
    _table("proved", "Products for the trace of k 2 × 2 matrices", header, rows)

    if odd:
        _grouping_tables(odd)
    if 5 in rings:
        _fact("cited", "The pentagon's border rank is at least 25 (Buhrman, Christandl, Zuiddam).")
    if k is None:
        found = []
        for name, orbits in (("free", None), ("2 orbits + 1 fixed", 2)):
            fits = searches.random_restarts(3, 7, orbits=orbits, seed=args.seed)
            found.append([name, len(fits), f"{fits[0].error:.0e}", fits[0].norm])
        header = "terms | restarts | squared error | coefficient norm"
        _table("numerical", "Strassen's 7 from random starts; --search has more", header, found)
    if args.plot:
        math_draw.ring(k or 5, args.plot)


def _grouping_tables(rings: Sequence[int]) -> None:
    grouped, cited = [], []
    for k in rings:
        n = 2 ** (k - 2)
        same = np.array_equal(shapes.grouped_ring(k), shapes.matmul_tensor(2, 2, n))
        grouped.append([k, f"⟨2, 2, {n}⟩", same])
        cited.append([k, 7 * n // 2])
    title = "Corners grouped {1}, {2, 4, ...}, {3, 5, ...}"
    _table("proved", title, "k | matrix product | equal", grouped)
    title = "⟨2, 2, n⟩ needs ⌈7n/2⌉ products over GF(2) (Hopcroft and Kerr), and so does its ring"
    _table("cited", title, "k | rank over GF(2), at least", cited)


def print_hex(args: argparse.Namespace) -> None:
    """Convolution, masks and blurs. --rings or --far puts the user's mask in the table."""
    small, large = args.radius or 4, args.radius or 8
    if args.seeds > (most := 10**8 // len(hexes.hexagon(small)) ** 2):  # about a minute's work
        raise ValueError(f"at radius {small}, --seeds can be at most {most}")
    if args.rings is None and args.far is None:
        # A map of radius 1 has no ring 3, and no far cells.
        designs = [((1,), 0), ((1, 2), 0), ((1, 3), 0), ((1,), 3)][: 4 if large > 1 else 2]
    else:
        designs = [(tuple(sorted(set(args.rings or [1]))), args.far or 0)]
    masks = {_mask_name(*design): hexes.links(large, *design, args.seed) for design in designs}

    cells = hexes.hexagon(small)
    onto = sorted(hexes.torus_index(cell, small) for cell in cells) == list(range(len(cells)))
    _fact("proved", f"Radius {small}: φ is one to one onto Z_{len(cells)}: {_text(onto)}")
    _learning_table(small, args.seeds, args.seed)

    rows = [
        [name, f"{mask.sum(axis=1).mean():.2f}", hexes.layers_to_connect(mask) or "never"]
        for name, mask in masks.items()
    ]
    title = f"Attention on a map of radius {large}; a cell reads itself too"
    title += f"; far links: seed {args.seed}"
    status = "numerical" if any(far for _, far in designs) else "proved"
    _table(status, title, "mask | links per cell | layers to connect", rows)

    cases = [(2, 2), (1, 4), (2, 4), (10, 4), (2, 6)]
    blurs = [
        [name, *(f"{float(hexes.moment_ratio(blur, *case)):.3f}" for case in cases)]
        for name, blur in hexes.BLURS.items()
    ]
    header = "blur | 2nd, 2 steps | 4th, 1 step | 4th, 2 steps | 4th, 10 steps | 6th, 2 steps"
    _table("proved", "A blur's largest moment over its smallest, across directions", header, blurs)
    saving = hexes.sampling_saving()
    _fact("numerical", f"A round spectrum needs {saving:.1%} fewer samples on a hexagonal grid.")
    if args.plot:
        math_draw.hexagons(small, large, masks, args.plot)


def _mask_name(rings: Sequence[int], far: int) -> str:
    name = ("rings " if len(rings) > 1 else "ring ") + ", ".join(map(str, rings))
    return f"{name} + {far} far cells" if far else name


def _learning_table(radius: int, seeds: int, seed: int) -> None:
    counts, learning = [], []
    for wrap in (False, True):
        products = hexes.products_per_output(radius, wrap=wrap)
        speeds = hexes.learning_speeds(radius, wrap=wrap, seeds=seeds, seed=seed)
        edge = max(map(hexes.ring_of, products))
        outer = [cell for cell in products if hexes.ring_of(cell) == edge]
        corners = [(q, r) for q, r in outer if q * r * (q + r) == 0]
        groups = {"centre": [(0, 0)], "outer ring": outer, "corners": corners}
        means = [fmean(products[cell] for cell in group) for group in groups.values()]
        counts.append([wrap, len(products), *means])
        for name, group in groups.items():
            learning.append([wrap, name, *np.mean([speeds[c] for c in group], axis=0).tolist()])
    header = "wrapped | outputs | centre | outer ring, mean | corners"
    _table("proved", "Products that land on an output", header, counts)
    header = "wrapped | output | learning speed | squared error at first | error removed"
    _table("numerical", f"Training y = a ∗ b for 20 steps; mean of {seeds} seeds", header, learning)


def print_search(args: argparse.Namespace) -> None:
    """Run one search. A numerical one that ends short of an exact fit gets the border probe."""
    k = 3 if args.k is None else args.k
    searches.check_search(k)
    best_known = len(shapes.ring_decomposition(k)[0])
    usual_rank = best_known - 1 if args.search == "drop-one" else 2**k - 1
    rank = usual_rank if args.rank is None else args.rank
    seconds = args.seconds or 20
    record: dict[str, object] = dict(search=args.search, k=k, rank=rank, seed=args.seed)
    started, cut_short = time.monotonic(), False
    if args.search == "sat":
        record |= _sat(k, rank, seconds, args.seed)
    else:
        orbits = rank // k if args.search == "symmetric" and args.orbits is None else args.orbits
        steps = args.steps or 300
        # The restarts may take half of the time; the probe gets what they leave.
        limits = dict(tries=args.tries or 100, seconds=seconds / 2, seed=args.seed)
        if args.search == "drop-one":
            fits = searches.drop_one_restarts(k, **limits)
        else:
            fits = searches.random_restarts(k, rank, orbits=orbits, **limits)
        cut_short = time.monotonic() - started > seconds / 2
        title = f"k = {k}, {rank} terms, {args.search}: the best of {len(fits)} restarts"
        _fit_table(title, fits[:5])
        path = fits[:1]
        if fits[0].error < searches.EXACT:
            _fact("numerical", f"Found {rank} terms that are exact to rounding.")
        else:
            left = max(started + seconds - time.monotonic(), seconds / 2)
            path = searches.border_probe(fits[0], orbits=orbits, steps=steps, seconds=left)
            _fit_table("Border probe: the penalty on the norm falls tenfold a row", path)
            _fact("numerical", "No exact fit. A falling error is no proof, and nor is a stuck one.")
        record |= dict(
            orbits=orbits,
            steps=steps,
            restart_errors=[float(f"{fit.error:.4g}") for fit in fits],
            path=[dict(error=f.error, norm=f.norm, largest_term=f.largest_term) for f in path],
            factors=path[-1].factors.tolist(),
        )
    record["seconds"] = round(time.monotonic() - started, 1)
    if cut_short or time.monotonic() - started > seconds:
        print(f"Stopped for time: the limit was {seconds:g} s, and --seconds raises it.")
    if args.save:
        lines = (f" {json.dumps(key)}: {json.dumps(value)}" for key, value in record.items())
        args.save.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")
    if args.plot:
        math_draw.search(record, args.plot)


def _fit_table(title: str, fits: Sequence[searches.Fit]) -> None:
    rows = [[fit.error, fit.norm, fit.largest_term] for fit in fits]
    _table("numerical", title, "squared error | coefficient norm | largest term", rows)


def _sat(k: int, rank: int, seconds: float, seed: int) -> dict[str, object]:
    answer, factors = searches.sat_search(k, rank, seconds=seconds, seed=seed)
    question = f"k = {k}, at most {rank} terms over GF(2)"
    if factors is not None:
        exact = shapes.is_ring_decomposition(factors, mod2=True)
        _fact("proved", f"{question}: found. Multiplied out, it equals the trace: {_text(exact)}.")
    elif answer == "refuted":
        _fact("proved", f"{question}: refuted, on the solver's word.")
    else:
        _fact("no result", f"{question}: timed out.")
    return dict(answer=answer, factors=factors and np.array(factors).tolist())


# ---- The options ----

_MAX_RADIUS = 16  # keeps the learning experiment to a few seconds
_NUMBER = r"-?(?:\d{1,15}/\d{1,15}|\d{0,15}\.\d{1,15}|\d{1,15})"
_SEARCH_OPTIONS = {
    "random": {"rank", "tries", "steps", "seconds", "seed", "save", "plot"},
    "drop-one": {"tries", "steps", "seconds", "seed", "save", "plot"},
    "symmetric": {"rank", "orbits", "tries", "steps", "seconds", "seed", "save", "plot"},
    "sat": {"rank", "seconds", "seed", "save"},
    None: {"seed", "plot"},
}
_COMMANDS = dict(closure=print_closure, pick=print_pick, ring=print_ring, hex=print_hex)


def _polygon(text: str) -> list[tuple[Fraction, Fraction]]:
    corners = []
    for word in re.sub(r"\s*,\s*", ",", text).split():
        pair = re.fullmatch(f"({_NUMBER}),({_NUMBER})", word)
        if not pair or re.search(r"/0+\b", word):
            remedy = 'write corners as in "0,0 1,0.5 1/3,1", with numbers of up to 15 digits'
            raise argparse.ArgumentTypeError(f"cannot read the corner {word[:40]!r}; {remedy}")
        corners.append((Fraction(pair[1]), Fraction(pair[2])))
    return corners


def _whole(least: int, most: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not re.fullmatch(r"\d{1,15}", text) or not least <= int(text) <= most:
            raise argparse.ArgumentTypeError(f"needs a whole number from {least} to {most}")
        return int(text)

    return parse


def _output(text: str) -> Path:
    """Refuse now, rather than after a long search, a file that could not be written."""
    path = Path(text)
    if path.is_dir() or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"{text!r} must name a file in a folder that exists")
    return path


def _picture(text: str) -> Path:
    if Path(text).suffix.lower() not in (".png", ".svg", ".pdf"):
        raise argparse.ArgumentTypeError(f"{text!r} must end in .png, .svg or .pdf")
    return _output(text)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:  # one line, without the usage text
        raise ValueError(message)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="math_shapes.py", description='Three meanings of "multiplying shapes".')
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, question: str) -> Callable[..., argparse.Action]:
        add = commands.add_parser(name, help=question, description=question).add_argument
        add("--plot", type=_picture, metavar="FILE", help="draw to .png, .svg or .pdf")
        add("--seed", type=_whole(0, 2**32), default=0, help="for everything random (default 0)")
        return add

    add = command("closure", "Which patterns of nonzeros survive a matrix product?")
    add("--polygon", type=_polygon, help='row,column corners from 0 to 1, as in "0,0 1,1 0,1"')

    add = command("pick", "How many multiplications does a shaped convolution take?")
    add("--polygon", type=_polygon, help='whole-number corners, as in "0,0 4,0 0,4"')
    add("--lattice", choices=experiments.LATTICES, help="how to draw your polygon (default square)")

    add = command("ring", "How many products does the trace of k 2 × 2 matrices take?")
    add("--k", type=int, help="how many matrices: 3 to 17, or in a search 3 (the default) to 5")
    add("--search", choices=[name for name in _SEARCH_OPTIONS if name], help="look for fewer terms")
    add("--rank", type=int, help="the number of terms to try (default 2^k − 1)")
    add("--orbits", type=int, help="symmetric search: groups of k rotated terms (default: most)")
    add("--tries", type=_whole(1, 10**6), help="the most restarts (default 100)")
    add("--steps", type=_whole(1, 10**9), help="the most in each border probe stage (default 300)")
    add("--seconds", type=_whole(1, 86_400), help="the time limit (default 20)")
    add("--save", type=_output, metavar="FILE", help="write the search's record as JSON")

    add = command("hex", "Hexagonal convolution, attention masks and blurs.")
    add("--radius", type=_whole(1, _MAX_RADIUS), help="1 to 16 (default 4, and 8 for the masks)")
    add("--rings", type=int, nargs="+", help="your own mask: the distances that a cell reads")
    add("--far", type=int, help="your own mask: random far links per cell")
    add("--seeds", type=_whole(1, 10_000), default=12, help="learning runs to average (default 12)")
    return parser


def main(argv: list[str]) -> None:
    args = _parser().parse_args(argv)
    given = {name for name, value in vars(args).items() if value is not None}
    if args.command == "ring":
        for name in sorted(given - _SEARCH_OPTIONS[args.search] - {"command", "k", "search"}):
            fault = f"does not apply to {args.search}" if args.search else "needs --search"
            raise ValueError(f"--{name} {fault}")
    if "lattice" in given and "polygon" not in given:
        raise ValueError("--lattice needs --polygon")
    command = print_search if "search" in given else _COMMANDS[args.command]
    command(args)


if __name__ == "__main__":
    run_command(main)
