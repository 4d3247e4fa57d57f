"""Draw the pictures of the layers into docs/img:  python -m scripts.draw_layers

The triangles, squares, hexagons and matrices are not sketches: each asks the real layer which
weights or inputs one output depends on.
"""

import itertools
import math
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import torch
from matplotlib.colors import ListedColormap
from torch import Tensor, nn

import model_pyramid
import model_shapes

_COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7"]
_GREY = "#d9d9d9"


def _panels(titles: list[str], height: float = 2.9, **options: Any) -> Any:
    size = (2.8 * len(titles), height)
    _, axes = plt.subplots(1, len(titles), figsize=size, layout="constrained", subplot_kw=options)
    for ax, title in zip(axes, titles):
        ax.set_title(title, fontsize=10)
        ax.set_aspect("equal")
        ax.axis("off")
    return axes


def _save(name: str) -> None:
    plt.savefig(Path(__file__).parent.parent / "docs/img" / f"layer_{name}.png", dpi=100)
    plt.close()


def _bare(layer: Any) -> Any:
    layer.proj_in = layer.proj_out = nn.Identity()
    return layer


def _weights_of(layer: Any, output: int) -> Tensor:
    """Which of a swept layer's weights one output collects."""
    y = _bare(layer)(torch.ones(layer.side))
    return torch.autograd.grad(y[output], layer.weight)[0].flatten() != 0


def _draw_lines(ax: Any, layer: Any, points: Tensor, lines: list[int]) -> None:
    ax.scatter(*points.T, s=75, color=_GREY)
    for sweep, line in enumerate(lines):  # ever smaller dots, so that crossings show
        on_line = _weights_of(layer, sweep * layer.side + line)
        ax.scatter(*points[on_line].T, s=(85, 55, 32, 15)[sweep], color=_COLOURS[sweep])
    ax.margins(0.07)


def _triangle_points(layer: Any) -> Tensor:
    row, column, _ = layer.cells.T
    return torch.stack([column + row / 2, row * math.sqrt(3) / 2], 1)


def _draw_crossing(ax: Any, points: Tensor, lines: list[Tensor], shared: Tensor) -> None:
    """Draw a stroke along each line of weights, and mark the weight that they share."""
    ax.scatter(*points.T, s=85, color=_GREY)
    for on_line, colour in zip(lines, _COLOURS):
        ax.plot(*points[on_line].T, "o-", color=colour, linewidth=3, markersize=9)
    x, y = points[shared][0]
    circle = dict(boxstyle="circle,pad=0.2", facecolor="white", linewidth=1.5)
    ax.text(x, y, "w", ha="center", va="center", style="italic", bbox=circle)
    ax.margins(0.07)


def _reuse() -> None:
    """The README's picture: a weight lies on one line of a matrix, and on three of a triangle."""
    left, right = _panels(["A matrix uses each weight once", "A triangle uses it three times"], 2.6)
    row, column = torch.cartesian_prod(torch.arange(7), torch.arange(7)).T
    _draw_crossing(left, torch.stack([column, row], 1), [row == 2], (row == 2) & (column == 3))

    layer = model_pyramid.Triangle(1, 9, "open")
    lines = [_weights_of(layer, sweep * layer.side + line) for sweep, line in enumerate([2, 3, 3])]
    _draw_crossing(right, _triangle_points(layer), lines, torch.stack(lines).all(0))
    _save("reuse")


def _sweeps(n: int = 9) -> None:
    axes = _panels(["triangle, open", "triangle, wrap", "triangle, window", "square"], 2.6)
    for ax, layout in zip(axes, ["open", "wrap", "window"]):
        layer = model_pyramid.Triangle(1, n, layout)
        _draw_lines(ax, layer, _triangle_points(layer), [2, 3, 3])
    i, j = torch.cartesian_prod(torch.arange(n), torch.arange(n)).T
    _draw_lines(axes[3], model_pyramid.FFNS["square"](1, n), torch.stack([j, i], 1), [4, 4, 0, 0])
    _save("sweeps")


def _solids(n: int = 5) -> None:
    titles = ["cube: y0[2]", "cube: y1[2]", "tetrahedron: y0[1]", "tetrahedron: y3[1]"]
    axes = _panels(titles, projection="3d")
    cube = torch.tensor(list(itertools.product(range(n), repeat=3)))[:, [1, 2, 0]].float()
    corners = torch.tensor([[0, 0, 1.4], [1, 0, 0], [-0.5, 0.87, 0], [-0.5, -0.87, 0]])
    tetrahedron = model_shapes._simplex(n + 1, 4).float() @ corners
    cases = [("cube", cube, n, s, 2) for s in (0, 1)]
    cases += [("tetrahedron", tetrahedron, n + 1, s, 1) for s in (0, 3)]
    for ax, (kind, points, side, sweep, line) in zip(axes, cases):
        collected = _weights_of(model_shapes.FFNS[kind](1, side), sweep * side + line)
        colours = [_COLOURS[sweep] if hit else "#bbbbbb" for hit in collected]
        ax.scatter(*points.T, c=colours, s=14 + 40 * collected, depthshade=False)
        ax.set_box_aspect((1, 1, 0.9), zoom=1.2)
        ax.view_init(14, -72)
    _save("solids")


def _draw_hexagon(ax: Any, radius: int, span: int, colours: Any, **options: Any) -> None:
    q, r = torch.tensor(list(model_pyramid._hexagon(radius))).T
    x, y = q + r / 2, r * math.sqrt(3) / 2
    ax.scatter(x, y, c=colours, marker="h", s=(205 / (2 * span + 1.2)) ** 2, lw=0, **options)
    ax.set(xlim=(-span - 0.6, span + 0.6), ylim=(-span - 0.6, span + 0.6))


def _hexconv(radius: int = 2) -> None:
    titles = ["each projection of x", "products collected, open", "products collected, wrap"]
    axes = _panels(titles, 3.1)
    _draw_hexagon(axes[0], radius, 2 * radius, _GREY)
    for ax, wrap in zip(axes[1:], (False, True)):
        layer: Any = model_shapes.FFNS["hexconv"](1, radius, wrap)
        shade = dict(cmap="Blues", vmin=-4, vmax=2 * layer.fan_in.max())
        _draw_hexagon(ax, layer.outer_ring, 2 * radius, layer.fan_in, **shade)
        for (q, r), count in zip(model_pyramid._hexagon(layer.outer_ring), layer.fan_in.tolist()):
            ax.text(q + r / 2, r * math.sqrt(3) / 2, count, ha="center", va="center", fontsize=8)
    _save("hexconv")


def _pyramid() -> None:
    titles = ["blocks 1-2: 469 cells x 2", "blocks 3-4: 127 cells x 6", "blocks 5-6: 37 cells x 16"]
    axes = _panels(titles, 3.1)
    for ax, (fine, coarse) in zip(axes, [(12, 6), (6, 3)]):
        bottleneck = model_pyramid._Bottleneck(
            model_pyramid.Level(fine, 1), model_pyramid.Level(coarse, 1)
        )
        cells, merged = model_pyramid._hexagon(fine), list(model_pyramid._hexagon(coarse))
        colours = [_GREY] * len(cells)
        reads = bottleneck.triangles(torch.arange(1, len(cells) + 1)).view(-1, 3) - 1
        for (q, r), three in zip(merged, reads):
            for cell in three[three >= 0]:
                colours[cell] = _COLOURS[(q - r) % 3]
        _draw_hexagon(ax, fine, fine, colours)
    _draw_hexagon(axes[2], 3, 3, "#6baed6")  # nothing merges after the last level
    _save("pyramid")


def _matrices(name: str, cases: dict[str, dict], m: int = 10, y: int = 4, x: int = 6) -> None:
    for ax, options in zip(_panels(list(cases)), cases.values()):
        layer = _bare(model_pyramid.FFNS[options.pop("kind")](1, side=m, **options))
        M = (1 + torch.rand(m * m)).requires_grad_()
        out = layer(M)
        whole = isinstance(layer, model_pyramid.Queens)  # there, show the mask too
        read = torch.autograd.grad(out[y * m + x], M)[0].view(m, m) != 0
        ax.pcolormesh(read, cmap=ListedColormap([_GREY, "#6baed6"]), ec="w")
        ax.add_patch(plt.Rectangle((x, y), 1, 1, fill=False, ec=_COLOURS[1], lw=2.5))
        for row, column in enumerate(layer.states.now.tolist() if whole else []):
            ax.text(column + 0.5, row + 0.55, "Q", ha="center", va="center")
        ax.invert_yaxis()
    _save(name)


if __name__ == "__main__":
    _reuse()
    _sweeps()
    _solids()
    _hexconv()
    _pyramid()
    dense: dict[str, dict] = {
        "matrix": dict(kind="matrix"),
        "matrix, offset (2, 1)": dict(kind="matrix", offsets=[(2, 1)]),
        "staircase, from the edge": dict(kind="staircase"),
        "staircase, through the cell": dict(kind="staircase", anchor="cell"),
    }
    sparse: dict[str, dict] = {
        "local": dict(kind="local"),
        "local, cross moved by (2, 1)": dict(kind="local", offsets=[(2, 1)]),
        "local, arms moved by (2, 1)": dict(kind="local", offsets=[(2, 1)], move="arms"),
        "queens, one side": dict(kind="queens", placement=1),
    }
    _matrices("matrices", dense)
    _matrices("sparse", sparse)
