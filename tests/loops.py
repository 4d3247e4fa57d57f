"""The page's formulas as plain loops. Slow on purpose: every fast path is held to these.

Each takes h as (features, tokens), so h[i] is one feature of every token, and returns a list with
one such row for each input feature of proj_out.
"""

import itertools
import math
from unittest import mock

import torch


def through(layer, formula, x):
    """proj_out(formula(proj_in(x)))"""
    h = layer.proj_in(x).flatten(0, -2).T
    return layer.proj_out(torch.stack(formula(h), 1)).unflatten(0, x.shape[:-1])


def assert_matches(layer, formula, x):
    """By the fast path, by the layer's own plain formula, and for one token with no gradient."""
    assert_same(layer(x), through(layer, formula, x), [x, *layer.parameters()])
    with formulas_only(layer):
        assert_same(layer(x), through(layer, formula, x), [x, *layer.parameters()])
    with torch.no_grad():
        torch.testing.assert_close(layer(x.flatten(0, -2)[0]), layer(x).flatten(0, -2)[0])


def formulas_only(layer):
    return mock.patch(f"{type(layer).__module__}._needs_formula", lambda x: True)


def assert_compiled_matches(cases, backend, count):
    """Compile the (layer, formula) cases as one graph, without projections, as that is quickest."""
    layers, formulas = zip(*cases)
    xs = [torch.randn(count, f.proj_in.out_features).double().requires_grad_() for f in layers]
    for layer in layers:
        layer.proj_in = layer.proj_out = torch.nn.Identity()

    @torch.compile(backend=backend, fullgraph=True, dynamic=False)
    def compiled(xs):
        return [layer(x) for layer, x in zip(layers, xs)]

    expected = [through(*case) for case in zip(layers, formulas, xs)]
    weights = [p for layer in layers for p in layer.parameters()]
    assert_same(torch.cat(compiled(xs), 1), torch.cat(expected, 1), xs + weights)


def assert_same(actual, expected, inputs):
    """Equal outputs, and equal gradients for all the inputs."""
    torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-11)
    assert expected.abs().max() > 1e-6
    probe = torch.randn_like(expected)
    torch.testing.assert_close(
        torch.autograd.grad(actual, inputs, probe),
        torch.autograd.grad(expected, inputs, probe),
        rtol=1e-9,
        atol=1e-11,
    )


def sweep(h, cells, weight, direction, combine=math.prod):
    y = [0] * len(h)
    for cell, w in zip(cells, weight.flatten(), strict=True):
        others = [h[c] for axis, c in enumerate(cell) if axis != direction]
        y[cell[direction]] = y[cell[direction]] + w * combine(others)
    return y


def simplex_cells(n, corners):
    return [c for c in itertools.product(range(n), repeat=corners) if sum(c) == n - 1]


def torus_cells(n):
    return [(i, j, (n - 1 - i - j) % n) for i in range(n) for j in range(n)]


def as_float32(scale):
    """The layers keep their tables of scales in float32, also in a float64 model."""
    return torch.tensor(scale, dtype=torch.float32).item()


def profile_scales(name, counts):
    scales = [1.0] * len(counts)
    if name.startswith("lowered"):
        scales = [f**-0.5 for f in counts]
    if name.startswith("reversed"):
        scales = [(f / max(counts)) ** 0.5 for f in counts]
    mean = sum(scales) / len(scales) if name.endswith("mean1") else 1
    return [scale / mean for scale in scales]


def triangle(h, weight, layout="open", profile="flat", strengths=(1, 1, 1)):
    n = len(h)
    d = n // 2 + 1
    window = {k % n for k in range(-math.floor((d - 1) / 2), math.ceil((d - 1) / 2) + 1)}

    def collects(direction, i, j, k):
        return layout != "window" or (j - i, k - j, i - k)[direction] % n in window

    cells = simplex_cells(n, 3) if layout == "open" else torus_cells(n)
    cells = [cell for cell in cells if any(collects(s, *cell) for s in range(3))]
    out = []
    for s, strength in enumerate(strengths):
        kept = [collects(s, *cell) for cell in cells]
        counts = [sum(c[s] == a for c in itertools.compress(cells, kept)) for a in range(n)]
        y = sweep(h, cells, weight.flatten() * torch.tensor(kept), s)
        scales = [as_float32(strength * scale) for scale in profile_scales(profile, counts)]
        out += [scale * v for scale, v in zip(scales, y)]
    return out


def tetrahedron(h, weight):
    return [v for s in range(4) for v in sweep(h, simplex_cells(len(h), 4), weight, s)]


def cube(h, weight):
    cells = list(itertools.product(range(len(h)), repeat=3))
    return [v for s in range(3) for v in sweep(h, cells, weight, s)]


def square(h, weight, product="triple"):
    def pairs(f):
        return (f[0] * f[1] + f[0] * f[2] + f[1] * f[2]) / math.sqrt(3)

    cells = [(i, j, k, (i - j) % len(h)) for i, j, k in torus_cells(len(h))]
    combine = math.prod if product == "triple" else pairs
    return [v for s in range(4) for v in sweep(h, cells, weight, s, combine)]


def ring(q, r):
    return max(abs(q), abs(r), abs(q + r))


def hexagon(radius):
    span = range(-radius, radius + 1)
    return [(q, r) for q in span for r in span if ring(q, r) <= radius]


def hexconv(h, radius, wrap=False, fan_in_power=0):
    """Wrapping moves a sum back into the hexagon by one of the six steps that tile the plane."""
    cells, R = hexagon(radius), radius
    tiles = [(0, 0)]
    if wrap:
        tiles += [
            (s * q, s * r)
            for q, r in [(R, R + 1), (2 * R + 1, -R), (R + 1, -2 * R - 1)]
            for s in (1, -1)
        ]
    products = {cell: [] for cell in hexagon(R if wrap else 2 * R)}
    for (q1, r1), a in zip(cells, h[: len(cells)]):
        for (q2, r2), b in zip(cells, h[len(cells) :]):
            (cell,) = {(q1 + q2 + q, r1 + r2 + r) for q, r in tiles} & products.keys()
            products[cell].append(a * b)
    return [sum(p) * len(p) ** -fan_in_power for p in products.values()]


def _each_cell(h, formula):
    m = math.isqrt(len(h))
    return [formula(lambda y, x: h[y % m * m + x % m], m, x, y) for y in range(m) for x in range(m)]


def matrix(h, dx=0, dy=0):
    return _each_cell(
        h, lambda M, m, x, y: sum(M(y + dy, k) * M(k, x + dx) for k in range(m)) / math.sqrt(m)
    )


def staircase(h, s, run, rise, anchor):
    def f(k):
        return rise * (k // run)

    def cell(M, m, x, y):
        fx, fy = (f(x), f(y)) if anchor == "cell" else (0, 0)
        terms = [M(y + s * (f(k) - fx), k) * M(k, x - s * (f(k) - fy)) for k in range(m)]
        return sum(terms) / math.sqrt(m)

    return _each_cell(h, cell)


def local(h, dx, dy, move, reach=None):
    def cell(M, m, x, y):
        half = round((m / 3 - 1) / 2) if reach is None else reach
        cx, cy = (x + dx, y + dy) if move == "result" else (x, y)
        terms = [M(y + dy, cx + d) * M(cy + d, x + dx) for d in range(-half, half + 1)]
        return sum(terms) / math.sqrt(len(terms))

    return _each_cell(h, cell)


def queens(h, p, sides):
    """A full matrix product, of a masked matrix and a full or a masked one."""

    def cell(M, m, x, y):
        return sum((p[y] == k) * M(y, k) * (sides == 1 or p[k] == x) * M(k, x) for k in range(m))

    return _each_cell(h, cell)
