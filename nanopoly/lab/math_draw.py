"""The pictures behind `python math_shapes.py ... --plot FILE`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure

from nanopoly import math_hex as hexes
from nanopoly import math_shapes as shapes
from nanopoly.lab.math_experiments import LATTICES

# From Okabe and Ito's palette, which colour-blind readers can tell apart.
_BLUE, _ORANGE, _PALE_BLUE, _GREY = "#0072B2", "#D55E00", "#A9D3EC", "#E8E8E8"
_MAX_DOTS = 60  # a polygon that spans more lattice steps is drawn without its points
_MAX_TERMS = 128  # a longer decomposition is cut off


def _save(figure: Figure, path: Path) -> None:
    figure.savefig(path, dpi=120, bbox_inches="tight")
    print(f"Wrote {path}")


def closure(named: Mapping[str, shapes.Polygon], path: Path) -> None:
    """A column for each shape, and in it R and three of its powers; one shape gets a row."""
    exponents = (1, 2, 3, 8)
    rows, columns = (1, 4) if len(named) == 1 else (4, len(named))
    figure = Figure((1.6 * columns, 1.65 * rows + 0.5), layout="constrained")
    grid = np.reshape(figure.subplots(rows, columns), (4, len(named)))
    for column, (name, shape) in zip(grid.T, named.items()):
        powers = shapes.powers(shape, exponents[-1])
        for axes, exponent in zip(column, exponents):
            power = powers[exponent - 1]
            axes.plot([0, 1], [0, 1], color="0.75", linewidth=0.6, zorder=0)
            if power:  # columns run to the right, and rows downwards
                axes.fill(*np.array(power, float).T[::-1], facecolor=_PALE_BLUE, edgecolor=_BLUE)
            if exponent > 1:
                outline = np.array(shape, float).T[::-1]
                axes.fill(*outline, fill=False, edgecolor=_ORANGE, linestyle="--", clip_on=False)
            axes.set(xlim=(0, 1), ylim=(1, 0), xticks=[], yticks=[], aspect="equal")
            symbol = f"$R^{exponent}$" if exponent > 1 else "$R$"
            axes.set_xlabel(f"{symbol}, density {float(shapes.area(power)):.2f}", fontsize=9)
        column[0].set_title(f"{name}\n{shapes.classify(shape)}", fontsize=9)
    _save(figure, path)


def pick(pairs: Sequence[tuple[shapes.Vertices, shapes.Vertices, str]], path: Path) -> None:
    """For each (P, Q, lattice), a row with P, Q and P + Q on one scale."""
    figure = Figure((7.5, 2.3 * len(pairs)), layout="constrained")
    for row, (p, q, lattice) in zip(figure.subplots(len(pairs), 3, squeeze=False), pairs):
        trio = [shapes.lattice_polygon(p), shapes.lattice_polygon(q), shapes.minkowski_sum(p, q)]
        for axes, name, corners in zip(row, ("P", "Q", "P + Q"), trio):
            _lattice_polygon(axes, corners, trio[2], lattice)
            points, boundary = shapes.point_count(corners), shapes.boundary_count(corners)
            counts = f"{points:.6g} points, {boundary:.6g} on the boundary"
            axes.set_title(f"{name}: {len(corners)} corners\n{counts}", fontsize=9)
    _save(figure, path)


def _lattice_polygon(axes: Axes, corners: Sequence, largest: Sequence, lattice: str) -> None:
    x0, y0 = corners[0]
    corners = [(x - x0, y - y0) for x, y in corners]  # near the origin, floats stay exact
    basis = np.array(LATTICES[lattice], float)
    outline = np.array(corners, float) @ basis
    width, half = shapes.span(largest), 0.58 * np.ptp(np.array(largest) @ basis, axis=0).max()
    axes.fill(*outline.T, facecolor=_PALE_BLUE, edgecolor=_BLUE)
    if width <= _MAX_DOTS:
        size = min(16, 3_000 / width**2)
        around = np.indices((6 * width + 1,) * 2).reshape(2, -1).T - 3 * width
        x, y = (around @ basis).T
        axes.scatter(x, y, s=size / 2, color="0.75", linewidths=0)
        inside = np.array(sorted(shapes.lattice_points(corners)))
        on_edge = np.zeros(len(inside), dtype=bool)
        for (ax, ay), (bx, by) in shapes.edges(corners):
            on_edge |= (inside - (ax, ay)) @ (by - ay, ax - bx) == 0
        colours = np.where(on_edge, _ORANGE, _BLUE).tolist()
        x, y = (inside @ basis).T
        axes.scatter(x, y, s=size, c=colours, linewidths=0, zorder=3)
    x, y = (outline.min(axis=0) + outline.max(axis=0)) / 2
    axes.set(xlim=(x - half, x + half), ylim=(y - half, y + half), aspect="equal")
    axes.set_axis_off()


def ring(k: int, path: Path) -> None:
    """The ring split into alternate corners, and the coefficients of its decomposition."""
    figure = Figure((9.5, max(3.2, 0.45 * k)), layout="constrained")
    wheel, table = figure.subplots(1, 2, width_ratios=(1, 2))
    angles = 2 * np.pi * np.arange(k) / k
    spots = np.stack([np.sin(angles), np.cos(angles)], axis=1)
    for i, spot in enumerate(spots):
        cut = i % 2 != (i + 1) % k % 2
        edge = spots[[i, (i + 1) % k]].T
        wheel.plot(*edge, color="0.25", linestyle=":" if cut else "-", linewidth=1.5 if cut else 3)
        wheel.scatter(*spot, s=min(650, 5_500 / k), color=_ORANGE if i % 2 else _BLUE, zorder=3)
        wheel.text(*spot, f"$A_{{{i + 1}}}$", color="white", ha="center", va="center", fontsize=9)
    rank = shapes.flattening_rank(k, range(0, k, 2))
    title = f"Blue against orange cuts the dotted\nedges: at least {rank} products"
    wheel.set_title(title, fontsize=10)
    wheel.set(xlim=(-1.25, 1.25), ylim=(-1.25, 1.25), aspect="equal")
    wheel.set_axis_off()

    coefficients = np.hstack(shapes.ring_decomposition(k)).T  # (4k, rank)
    shown = coefficients[:, :_MAX_TERMS]
    colours = ListedColormap([_ORANGE, "white", _BLUE])
    table.pcolormesh(shown, cmap=colours, vmin=-1, vmax=1, edgecolors=_GREY, linewidth=0.3)
    table.hlines(range(4, 4 * k, 4), 0, shown.shape[1], color="0.25", linewidth=0.8)
    table.set_yticks(range(2, 4 * k, 4), [f"$A_{{{i + 1}}}$" for i in range(k)])
    table.tick_params(left=False)
    table.invert_yaxis()
    is_whole = shown.size == coefficients.size
    table.set_xlabel("product" if is_whole else f"the first {_MAX_TERMS} products")
    title = f"{coefficients.shape[1]} products suffice: weights +1 (blue) and −1 (orange)"
    table.set_title(f"{title}\non the four entries of each matrix", fontsize=10)
    _save(figure, path)


def search(record: Mapping[str, Any], path: Path) -> None:
    """A numerical search's record: where the restarts ended, and the probe from the best one."""
    figure = Figure((9, 3.2), layout="constrained")
    restarts, probe = figure.subplots(1, 2)
    errors = record["restart_errors"]
    restarts.semilogy(range(1, len(errors) + 1), errors, ".", color=_BLUE)
    restarts.set(xlabel="restart, best first", ylabel="squared error")
    restarts.xaxis.get_major_locator().set_params(integer=True)
    restarts.set_title("k = {k}, {rank} terms, {search}".format(**record), fontsize=10)
    terms, errors = zip(*((fit["largest_term"], fit["error"]) for fit in record["path"]))
    probe.loglog(terms, errors, "o-", color=_BLUE, markersize=4)
    probe.set(xlabel="norm of the largest term", ylabel="squared error")
    probe.set_title("Border probe from the best fit", fontsize=10)
    for axes in (restarts, probe):
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(color=_GREY)
    _save(figure, path)


def hexagons(small: int, large: int, masks: Mapping[str, np.ndarray], path: Path) -> None:
    """Above, the products on each output at radius `small`. Below, masks at radius `large`."""
    figure = Figure((9, 6), layout="constrained")
    above, below = figure.subfigures(2, 1, squeeze=False, height_ratios=(5, 4)).flat
    pair = above.subplots(1, 2, sharex=True, sharey=True)
    for axes, wrap in zip(pair, (False, True)):
        counts = hexes.products_per_output(small, wrap=wrap)
        tiles = _tiles(axes, list(counts), array=list(counts.values()), cmap="viridis")
        tiles.set_clim(1, max(counts.values()))
        axes.set_title(f"Radius {small}, {'with' if wrap else 'no'} wrap-around", fontsize=10)
    above.colorbar(tiles, ax=pair, label="products on the output", shrink=0.8)

    cells = hexes.hexagon(large)
    centre = cells.index((0, 0))
    for axes, (name, mask) in zip(below.subplots(1, len(masks), squeeze=False)[0], masks.items()):
        colours = np.where(mask[centre], _BLUE, _GREY)
        colours[centre] = _ORANGE
        _tiles(axes, cells, facecolors=colours.tolist())
        layers = hexes.layers_to_connect(mask)
        axes.set_title(f"{name}\nlayers to connect: {layers or 'never'}", fontsize=10)
    _save(figure, path)


def _tiles(axes: Axes, cells: list[shapes.Cell], **style: Any) -> PolyCollection:
    angles = np.radians(np.arange(30, 390, 60))
    tile = np.stack([np.cos(angles), np.sin(angles)], axis=1) / np.sqrt(3)
    centres = np.array(cells) @ LATTICES["triangular"]
    tiles = PolyCollection(centres[:, None] + tile, edgecolors="white", linewidths=0.3, **style)
    axes.add_collection(tiles)
    axes.autoscale_view()
    axes.set_aspect("equal")
    axes.set_axis_off()
    return tiles
