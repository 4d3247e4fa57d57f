"""The pictures behind `python math_shapes.py ... --plot FILE`."""

from collections.abc import Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatter

from nanopoly import math_hex as hexes
from nanopoly import math_shapes as shapes
from nanopoly.lab.math_experiments import LATTICES

# Blue and orange are from Okabe and Ito's palette, so colour-blind readers can tell them apart.
_BLUE = "#0072B2"
_ORANGE = "#D55E00"
_PALE_BLUE = "#A9D3EC"
_GREY = "#E8E8E8"

_MAX_DOTS = 60  # a polygon that spans more lattice steps than this is drawn without its points
_MAX_TERMS = 128  # of a longer decomposition, only this many terms are drawn


def _save(figure: Figure, path: Path) -> None:
    figure.savefig(path, dpi=120, bbox_inches="tight")
    print(f"Wrote {path}")


# ---- closure


def closure(named: Mapping[str, shapes.Polygon], path: Path) -> None:
    """Draw each shape R and three of its powers in a column, or in a row if there is only one."""
    exponents = (1, 2, 3, 8)
    if len(named) == 1:
        rows, columns = 1, len(exponents)
    else:
        rows, columns = len(exponents), len(named)
    figure = Figure((1.6 * columns, 1.65 * rows + 0.5), layout="constrained")
    grid = np.reshape(figure.subplots(rows, columns), (len(exponents), len(named)))
    for panels, (name, shape) in zip(grid.T, named.items()):
        powers = shapes.powers(shape, max(exponents))
        for axes, exponent in zip(panels, exponents):
            _draw_power(axes, shape, powers[exponent - 1], exponent)
        kind = shapes.classify(shape)
        panels[0].set_title(f"{name}\n{kind}, {len(shape)} corners", fontsize=9)
    _save(figure, path)


def _draw_power(axes: Axes, shape: shapes.Polygon, power: shapes.Polygon, exponent: int) -> None:
    axes.plot([0, 1], [0, 1], color="0.75", linewidth=0.6, zorder=0)  # the matrix's diagonal
    if power:
        rows, columns = np.array(power, float).T
        axes.fill(columns, rows, facecolor=_PALE_BLUE, edgecolor=_BLUE)
    rows, columns = np.array(shape, float).T
    if exponent == 1:  # without these dots, a polygon with blunt corners looks round
        axes.scatter(columns, rows, s=22, color=_ORANGE, zorder=3, clip_on=False)
    else:
        axes.fill(columns, rows, fill=False, edgecolor=_ORANGE, linestyle="--", clip_on=False)
    # The vertical axis is reversed, because a matrix's rows run downwards.
    axes.set(xlim=(0, 1), ylim=(1, 0), xticks=[], yticks=[], aspect="equal")
    symbol = f"$R^{exponent}$" if exponent > 1 else "$R$"
    density = float(shapes.area(power))
    axes.set_xlabel(f"{symbol}, density {density:.2f}", fontsize=9)


# ---- pick


def pick(pairs: Sequence[tuple[shapes.Vertices, shapes.Vertices, str]], path: Path) -> None:
    """For each (P, Q, lattice), draw a row with P, Q and P + Q at the same scale."""
    figure = Figure((7.5, 2.3 * len(pairs)), layout="constrained")
    grid = figure.subplots(len(pairs), 3, squeeze=False)
    for panels, (p, q, lattice) in zip(grid, pairs):
        total = shapes.minkowski_sum(p, q)
        named = {"P": shapes.lattice_polygon(p), "Q": shapes.lattice_polygon(q), "P + Q": total}
        for axes, (name, corners) in zip(panels, named.items()):
            _draw_lattice_polygon(axes, corners, total, lattice)
            points = shapes.point_count(corners)
            boundary = shapes.boundary_count(corners)
            counts = f"{points:.6g} points, {boundary:.6g} on the boundary"
            axes.set_title(f"{name}: {len(corners)} corners\n{counts}", fontsize=9)
    _save(figure, path)


def _draw_lattice_polygon(
    axes: Axes, corners: Sequence[shapes.Cell], largest: Sequence[shapes.Cell], lattice: str
) -> None:
    """Draw a polygon in the middle of a panel that is just wide enough for `largest`."""
    # Floats would round the coordinates of a polygon that lies far away, so move it to the origin.
    x0, y0 = corners[0]
    corners = [(x - x0, y - y0) for x, y in corners]
    basis = np.array(LATTICES[lattice], float)
    outline = np.array(corners, float) @ basis
    axes.fill(*outline.T, facecolor=_PALE_BLUE, edgecolor=_BLUE)
    span = shapes.span(largest)
    if span <= _MAX_DOTS:
        _draw_lattice_points(axes, corners, span, basis)

    largest_extent = np.ptp(np.array(largest) @ basis, axis=0).max()
    reach = 0.58 * largest_extent  # a little over half, which leaves a margin
    x, y = (outline.min(axis=0) + outline.max(axis=0)) / 2
    axes.set(xlim=(x - reach, x + reach), ylim=(y - reach, y + reach), aspect="equal")
    axes.set_axis_off()


def _draw_lattice_points(
    axes: Axes, corners: Sequence[shapes.Cell], span: int, basis: np.ndarray
) -> None:
    """Draw the lattice in grey, the polygon's boundary points in orange, and its others in blue."""
    dot_size = min(16, 3_000 / span**2)
    steps = range(-3 * span, 3 * span + 1)  # enough to fill the panel on either lattice
    background = np.array(list(product(steps, repeat=2)))
    x, y = (background @ basis).T
    axes.scatter(x, y, s=dot_size / 2, color="0.75", linewidths=0)

    points = np.array(sorted(shapes.lattice_points(corners)))
    is_on_boundary = np.zeros(len(points), dtype=bool)
    for a, b in shapes.edges(corners):
        normal = (b[1] - a[1], a[0] - b[0])
        is_on_edge = (points - a) @ normal == 0
        is_on_boundary |= is_on_edge
    colours = np.where(is_on_boundary, _ORANGE, _BLUE).tolist()
    x, y = (points @ basis).T
    axes.scatter(x, y, s=dot_size, c=colours, linewidths=0, zorder=3)


# ---- ring


def ring(k: int, path: Path) -> None:
    """Draw the reason for a ring's lower bound, and beside it the ring's decomposition."""
    figure = Figure((9.5, max(3.2, 0.45 * k)), layout="constrained")
    left, right = figure.subplots(1, 2, width_ratios=(1, 2))
    _draw_split_ring(left, k)
    _draw_decomposition(right, k)
    _save(figure, path)


def _matrix_label(i: int) -> str:
    return f"$A_{{{i + 1}}}$"


def _draw_split_ring(axes: Axes, k: int) -> None:
    """Colour the matrices alternately, and dot each edge that joins two different colours."""
    angles = 2 * np.pi * np.arange(k) / k
    positions = np.stack([np.sin(angles), np.cos(angles)], axis=1)
    colours = [_BLUE if i % 2 == 0 else _ORANGE for i in range(k)]
    for i, (x, y) in enumerate(positions):
        following = (i + 1) % k
        edge_x, edge_y = positions[[i, following]].T
        if colours[i] == colours[following]:
            axes.plot(edge_x, edge_y, color="0.25", linestyle="-", linewidth=3)
        else:
            axes.plot(edge_x, edge_y, color="0.25", linestyle=":", linewidth=1.5)
        axes.scatter(x, y, s=min(650, 5_500 / k), color=colours[i], zorder=3)
        axes.text(x, y, _matrix_label(i), color="white", ha="center", va="center", fontsize=9)

    lower_bound = shapes.flattening_rank(k, range(0, k, 2))
    title = f"Each dotted edge doubles a lower\nbound: at least {lower_bound} products"
    axes.set_title(title, fontsize=10)
    axes.set(xlim=(-1.25, 1.25), ylim=(-1.25, 1.25), aspect="equal")
    axes.set_axis_off()


def _draw_decomposition(axes: Axes, k: int) -> None:
    """Draw a column for each product, and in it four rows for the entries of each matrix."""
    weights = np.hstack(shapes.ring_decomposition(k)).T  # (4k, rank)
    rank = weights.shape[1]
    shown = weights[:, :_MAX_TERMS]
    colours = ListedColormap([_ORANGE, "white", _BLUE])
    axes.pcolormesh(shown, cmap=colours, vmin=-1, vmax=1, edgecolors=_GREY, linewidth=0.3)
    axes.hlines(range(4, 4 * k, 4), 0, shown.shape[1], color="0.25", linewidth=0.8)
    axes.set_yticks(range(2, 4 * k, 4), [_matrix_label(i) for i in range(k)])
    axes.tick_params(left=False)
    axes.invert_yaxis()
    axes.set_xlabel("product" if rank <= _MAX_TERMS else f"the first {_MAX_TERMS} products")
    title = (
        f"{rank} products are enough. Each column is one product, and weighs\n"
        "the four entries of each matrix by +1 (blue), −1 (orange) or 0"
    )
    axes.set_title(title, fontsize=10)


def search(record: Mapping[str, Any], path: Path) -> None:
    """Draw a numerical search's record: each restart's error, and the probe from the best one."""
    figure = Figure((9, 3.2), layout="constrained")
    restarts, probe = figure.subplots(1, 2)

    restart_errors = np.sqrt(record["restart_errors"])  # the record holds squared errors
    places = range(1, len(restart_errors) + 1)
    restarts.plot(places, restart_errors, ".", color=_BLUE)
    restarts.set(xlabel="restarts, sorted from best to worst", ylabel="error")
    restarts.xaxis.get_major_locator().set_params(integer=True)
    title = f"The {record['search']} search for k = {record['k']} and {record['rank']} terms"
    restarts.set_title(title, fontsize=10)

    norms = [fit["norm"] for fit in record["path"]]
    probe_errors = np.sqrt([fit["error"] for fit in record["path"]])
    probe.loglog(norms, probe_errors, "o-", color=_BLUE, markersize=4)
    probe.set(xlabel="norm of the coefficients", ylabel="error")
    probe.xaxis.set_major_formatter(LogFormatter())
    probe.xaxis.set_minor_formatter(LogFormatter())
    if norms[-1] > 2 * norms[0]:  # over a shorter range, a slope would say little
        slope, _ = np.polyfit(np.log(norms), np.log(probe_errors), 1)
        probe.legend([f"slope {slope:.1f}".replace("-", "−")], frameon=False)
    probe.set_title("Border probe: letting the best fit's terms grow", fontsize=10)

    for axes in (restarts, probe):
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(color=_GREY)
    _save(figure, path)


# ---- hex


def hexagons(
    convolution_radius: int, mask_radius: int, masks: Mapping[str, np.ndarray], path: Path
) -> None:
    """Draw the products on each output above, and what the centre cell attends to below."""
    figure = Figure((9, 6), layout="constrained")
    above, below = figure.subfigures(2, 1, squeeze=False, height_ratios=(5, 4)).flat

    panels = above.subplots(1, 2, sharex=True, sharey=True)
    for axes, wrap in zip(panels, (False, True)):
        products = hexes.products_per_output(convolution_radius, wrap=wrap)
        counts = list(products.values())
        tiles = _draw_tiles(axes, list(products), array=counts, cmap="viridis")
        tiles.set_clim(1, max(counts))
        wrapping = "with wrap-around" if wrap else "no wrap-around"
        axes.set_title(f"Radius {convolution_radius}, {wrapping}", fontsize=10)
    above.colorbar(tiles, ax=panels, label="products on the output", shrink=0.8)

    cells = hexes.hexagon(mask_radius)
    centre = cells.index((0, 0))
    panels = below.subplots(1, len(masks), squeeze=False)[0]
    for axes, (name, mask) in zip(panels, masks.items()):
        colours = np.where(mask[centre], _BLUE, _GREY)
        colours[centre] = _ORANGE
        _draw_tiles(axes, cells, facecolors=colours.tolist())
        layers = hexes.layers_to_connect(mask)
        axes.set_title(f"{name}\nlayers to connect: {layers or 'never'}", fontsize=10)
    _save(figure, path)


def _draw_tiles(axes: Axes, cells: list[shapes.Cell], **style: Any) -> PolyCollection:
    """Draw a small hexagon on each cell, just large enough to touch its neighbours."""
    angles = np.radians(np.arange(30, 390, 60))
    tile = np.stack([np.cos(angles), np.sin(angles)], axis=1) / np.sqrt(3)  # (6, 2)
    centres = np.array(cells) @ LATTICES["triangular"]  # (cells, 2)
    outlines = centres[:, None] + tile  # (cells, 6, 2)
    tiles = PolyCollection(outlines, edgecolors="white", linewidths=0.3, **style)
    axes.add_collection(tiles)
    axes.autoscale_view()
    axes.set_aspect("equal")
    axes.set_axis_off()
    return tiles
