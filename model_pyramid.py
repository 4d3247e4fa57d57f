"""A GPT whose hidden state is a shrinking hexagon, its flat baseline, and their layers.

This is section 6 of Simon Strandgaard's "Can square matrices be replaced by n-gons?"
(github.com/neoneye/vibe-coding-lab), called "the page" below. A layer with a fast path states its
idea in `formula`, as plain autograd. The file needs only torch.

    pyramid = GPT(GPTConfig(vocab_size=65, block_size=64, ffn=[None, None] + ["matrix"] * 4))
    baseline = GPT(GPTConfig(vocab_size=65, block_size=64, n_embd=184, attn_width=128, ffn="mlp"))
    layer = FFNS["matrix"](384)  # (..., 384) -> (..., 384), with as many weights as a 4x MLP
"""

import inspect
import itertools
import math
import random
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache, reduce
from numbers import Integral
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# --------------------------------------------------------------------------------- matrix products


class Matrix(nn.Module):
    """The token as a matrix M = Ax, multiplied by itself:  y = C (M @ M) / sqrt(side).

        . . | .
        - - o -      out[y][x] = row (y + dy) . column (x + dx)
        . . | .

    Training takes (dx, dy) from offsets in turn; evaluation takes the first.
    """

    def __init__(
        self, n_embd: int, side: int | None = None, offsets: Sequence[Sequence[int]] = ((0, 0),)
    ) -> None:
        super().__init__()
        self.side = m = _matrix_side(side, n_embd)
        self.proj_in = nn.Linear(n_embd, m * m, bias=False)
        self.proj_out = nn.Linear(m * m, n_embd, bias=False)
        self.states = _States(_rows("offsets", offsets, "(x, y)"))
        self.shifts, self.multiplications = bool(self.states.table.any()), m**3

    def forward(self, tokens: Tensor) -> Tensor:
        M = self.proj_in(tokens).unflatten(-1, (self.side, self.side))
        out = M @ M
        if self.shifts:
            (y, x), (dx, dy) = _grid(M), self.states(M)
            out = _read(out, y + dy, x + dx)
        return self.proj_out(out.flatten(-2) * self.side**-0.5)

    @property
    def n_states(self) -> int:
        return len(self.states.table)


def _grid(M: Tensor) -> tuple[Tensor, Tensor]:
    """The row y and the column x of every cell."""
    x = torch.arange(M.size(-1), device=M.device)
    return x[:, None], x[None, :]


def _read(M: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """M[..., rows, columns], wrapping at the edges. gather has the quickest backward pass."""
    m = M.size(-1)
    index = rows % m * m + columns % m
    picked = M.flatten(-2).gather(-1, index.flatten().expand(*M.shape[:-2], -1))
    return picked.unflatten(-1, index.shape)


class Staircase(Matrix):
    """A matrix product whose rows and columns are stairs: run cells along, then rise across.

        o o . . . .      f(k) = tilt * rise * (k // run)
        . . o o . .      out[y][x] = sum over k of M[y + f(k)][k] M[k][x - f(k)] / sqrt(side)
        . . . . o o

    anchor="cell" slides both paths until they pass through the cell that they compute.
    Training takes the tilt from tilts in turn; evaluation takes the first.
    """

    def __init__(
        self,
        n_embd: int,
        side: int | None = None,
        run: int = 2,
        rise: int = 1,
        tilts: Sequence[int] = (1, -1),
        anchor: str = "edge",
    ) -> None:
        super().__init__(n_embd, side)
        _one_of("anchor", anchor, ("edge", "cell"))
        if not isinstance(tilts, list | tuple) or not tilts:
            raise ValueError(f"tilts must be a list of one or more of -1, 0 and 1, not {tilts!r}")
        for tilt in tilts:
            _one_of("a tilt", tilt, (-1, 0, 1))
        self.run, self.rise, self.anchor = _whole("run", run), _whole("rise", rise), anchor
        self.states = _States(torch.tensor(tilts, device="cpu"))

    def forward(self, tokens: Tensor) -> Tensor:
        M = self.proj_in(tokens).unflatten(-1, (self.side, self.side))
        y, x = _grid(M)
        fy, fx = (self.states(M) * self.rise * (k // self.run) for k in (y, x))
        out = _read(M, y + fx, x) @ _read(M, y, x - fy)  # with the stairs straightened
        if self.anchor == "cell":
            out = _read(out, y - fx, x + fy)
        return self.proj_out(out.flatten(-2) * self.side**-0.5)


class Local(Matrix):
    """A matrix product cut down to a cross, by default about a third of the side long.

        . | . .      out[y][x] = sum over |d| <= reach of M[y][x + d] M[y + d][x]
        - o - .                  / sqrt(2 reach + 1)
        . | . .

    An offset (dx, dy) moves the whole cross (move="result"), or takes the two arms from row y + dy
    and column x + dx (move="arms"). Training takes the offsets in turn; evaluation takes the first.
    """

    def __init__(
        self,
        n_embd: int,
        side: int | None = None,
        offsets: Sequence[Sequence[int]] = ((0, 0),),
        move: str = "result",
        reach: int | None = None,
    ) -> None:
        super().__init__(n_embd, side, offsets)
        _one_of("move", move, ("result", "arms"))
        self.move, self.reach = move, round((self.side / 3 - 1) / 2) if reach is None else reach
        if 2 * _whole("reach", self.reach, least=0) >= self.side:
            raise ValueError(f"reach must be below half of the side, {self.side}, not {reach}")
        self.multiplications = self.side**2 * (2 * self.reach + 1)

    def forward(self, tokens: Tensor) -> Tensor:
        M = self.proj_in(tokens).unflatten(-1, (self.side, self.side))
        (y, x), (dx, dy) = _grid(M), self.states(M)
        if self.move == "arms":
            rows, columns = map(_tokens_last, (_read(M, y + dy, x), _read(M, y, x + dx)))
        else:
            rows = columns = _tokens_last(_read(M, y + dy, x + dx) if self.shifts else M)
        window = range(-self.reach, self.reach + 1)
        out = reduce(torch.add, (rows.roll(-d, 1) * columns.roll(-d, 0) for d in window))
        return self.proj_out((out * len(window) ** -0.5).flatten(0, 1).T).view(tokens.shape)


class Queens(Matrix):
    """A matrix product that keeps only the cells (y, p[y]) of queens that do not attack each other.

    . Q . .      sides=1 masks the left factor:   out[y][x] = M[y][p[y]] M[p[y]][x]
    . . . Q      sides=2 masks both, which leaves only x = p[p[y]].
    Q . . .
    . . Q .      Each block draws p from a pool at every step, unless placement fixes the entry.
    """

    def __init__(
        self, n_embd: int, side: int | None = None, sides: int = 1, placement: int | None = None
    ) -> None:
        side = _matrix_side(side, n_embd, most=64)
        super().__init__(n_embd, side)
        _one_of("sides", sides, (1, 2))
        pool = _queens_pool(_whole("a queens mask's side", side, least=4))
        if placement is not None:
            pool = [pool[_whole("placement", placement, least=0, most=len(pool) - 1)]]
        self.states = _States(torch.tensor(pool, device="cpu"), "random_per_block")
        self.sides, self.multiplications = sides, side**2 if sides == 1 else side

    def forward(self, tokens: Tensor) -> Tensor:
        M = self.proj_in(tokens).unflatten(-1, (self.side, self.side))
        (y, x), p = _grid(M), self.states(M)
        out = _read(M, y, p[y]) * _read(M, p[y], x)
        if self.sides == 2:
            out = out * (x == p[p[y]])
        return self.proj_out(out.flatten(-2))


@cache
def _queens_pool(side: int) -> list[tuple[int, ...]]:
    """At least 200 placements that cover every cell between them; below side 9, all there are."""
    if side < 9:
        return [
            p
            for p in itertools.permutations(range(side))
            if all(len({x + slope * y for y, x in enumerate(p)}) == side for slope in (1, -1))
        ]
    rng, pool = random.Random(side), set[tuple[int, ...]]()
    bare = set(itertools.product(range(side), repeat=2))
    while bare or len(pool) < 200:
        y, x = min(bare) if bare else (rng.randrange(side), rng.randrange(side))
        if placement := _try_queens(side, y, x, rng):
            pool.add(placement)
            bare -= set(enumerate(placement))
    return rng.sample(sorted(pool), len(pool))


def _try_queens(side: int, y: int, x: int, rng: random.Random) -> tuple[int, ...] | None:
    """Put a queen on (y, x), then fill the most hemmed-in row at random. None at a dead end."""
    free, columns = {row: set(range(side)) for row in range(side)}, [0] * side
    while True:
        columns[y] = x
        del free[y]
        if not free:
            return tuple(columns)
        for row, cells in free.items():
            cells -= {x, x + row - y, x - row + y}
        y = min(free, key=lambda row: len(free[row]))
        if not free[y]:
            return None
        x = rng.choice(sorted(free[y]))


# ------------------------------------------------------------------------------------ swept shapes


class Triangle(nn.Module):
    """A weight on each cell i + j + k = n - 1, swept along the lines of three directions.

        i=3     o          h = Ax
        i=2    o o         y0[i] = sum W[i,j,k] h[j] h[k]
        i=1   o o o        y1[j] = sum W[i,j,k] h[i] h[k]
        i=0  o o o o       y2[k] = sum W[i,j,k] h[i] h[j]        y = C [y0 y1 y2]

    layout="wrap" takes the sum of the coordinates mod n, so every line has n cells; "window" wraps
    too, but each line collects only the n // 2 + 1 cells nearest its own index. A profile makes the
    long lines quieter or louder than the short ones. Each training step scales the three sweeps by
    one entry of strengths, taken in turn or (order="random") by lot; evaluation does not.
    heads (ours) cuts h into that many small shapes, which share W: far less work at large widths.
    """

    sweeps = 3

    def __init__(
        self,
        n_embd: int,
        side: int | None = None,
        layout: str = "open",
        profile: str = "flat",
        strengths: Sequence[Sequence[float]] = ((1, 1, 1),),
        order: str = "cycle",
        heads: int = 1,
    ) -> None:
        super().__init__()
        _one_of("layout", layout, ("open", "wrap", "window"))
        _one_of("profile", profile, _PROFILES)
        table = _rows("strengths", strengths, "(a, b, c)", (int, float)).float()
        _one_of("order", order, ("cycle", "random"))
        if order == "random" and len(table) == 1:
            raise ValueError("order='random' needs several strengths to choose from")

        def weights(n: int) -> int:  # the window leaves about one cell in 16 unused
            own = {"open": n * (n + 1) // 2, "wrap": n * n, "window": 15 * n * n // 16}
            return 4 * n_embd * heads * n + own[layout]

        self.heads, self.n_states = _whole("heads", heads, most=4 * n_embd), len(table)
        self.side = n = _side(side, n_embd, weights, most=2048)
        self.cells, self.masks = _triangle(n, layout)
        self.proj_in = nn.Linear(n_embd, heads * n, bias=False)
        self.weight = nn.Parameter(torch.empty((n, n) if layout == "wrap" else (len(self.cells),)))
        self.sweep = _Polynomial(_triangle_terms, n, layout)
        self.proj_out = nn.Linear(heads * 3 * n, n_embd, bias=False)
        fan_in = self.cells[self.masks[0], 0].bincount().repeat(3)  # products that a line collects
        self.fan_in = fan_in.repeat(heads)
        loudness = _PROFILES[profile](fan_in.double())
        by_state = table.repeat_interleave(n, 1) * loudness  # (state, sweep and line)
        self.states = _States(by_state.float(), order, resting=loudness.float())
        self.multiplications = 2 * heads * int(self.masks.sum())
        self.reset_parameters()

    def formula(self, h: Tensor) -> Tensor:
        """(..., side) -> (..., 3 * side)"""
        i, j, k = self.cells.to(h.device).T  # the coordinates of each cell
        W = self.weight.flatten() * self.masks.to(h.device)  # its weight, in each sweep that has it
        y0 = _sum_by(i, W[0] * h[..., j] * h[..., k], self.side)
        y1 = _sum_by(j, W[1] * h[..., i] * h[..., k], self.side)
        y2 = _sum_by(k, W[2] * h[..., i] * h[..., j], self.side)
        return torch.cat([y0, y1, y2], -1)

    def forward(self, x: Tensor) -> Tensor:
        h = self.proj_in(x).unflatten(-1, (self.heads, self.side))
        y = self.formula(h) if _needs_formula(h) else self.sweep(h, self.weight)  # the same, fast
        return self.proj_out((y * self.states(y).to(y.dtype)).flatten(-2))

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=1 / self.side)


def _sum_by(line: Tensor, products: Tensor, lines: int) -> Tensor:
    """(..., cells) -> (..., lines): add up the products of the cells that lie on each line."""
    return products.new_zeros(*products.shape[:-1], lines).index_add(-1, line, products)


def _triangle(side: int, layout: str) -> tuple[Tensor, Tensor]:
    """The cells (i, j, k) that have a weight, in sorted order, and which each sweep collects."""
    i, j = torch.cartesian_prod(*[torch.arange(side, device="cpu")] * 2).T
    cells = torch.stack([i, j, (side - 1 - i - j) % side])  # the whole torus
    if layout == "window":  # j - i, k - j and i - k, in turn, must be near zero
        window = side // 2 + 1
        masks = (cells.roll(-1, 0) - cells + (window - 1) // 2) % side < window
    else:
        masks = ((cells.sum(0) == side - 1) | (layout == "wrap")).expand(3, -1)
    return cells.T[masks.any(0)], masks[:, masks.any(0)]  # (cell, 3) and (sweep, cell)


# How loud each line of a triangle is, given the number of products f that it collects.
_PROFILES: dict[str, Callable[[Tensor], Tensor]] = {
    "flat": torch.ones_like,
    "lowered": lambda f: f**-0.5,
    "lowered_mean1": lambda f: f**-0.5 / (f**-0.5).mean(),
    "reversed": lambda f: (f / f.max()) ** 0.5,
    "reversed_mean1": lambda f: f**0.5 / (f**0.5).mean(),
}


class Square(nn.Module):
    """The wrapped triangle plus the other diagonal: cell (i, j) also lies on l = i - j (mod n).

        \\ | /      y0[i] = sum W[i,j] h[j] h[k] h[l], and so for j, k and l
        - o -
        / | \\      product="pairs" has (h[j] h[k] + h[j] h[l] + h[k] h[l]) / sqrt(3) instead.

    The side is odd, so that two lines of different directions cross in exactly one cell.
    """

    sweeps = 4

    def __init__(
        self, n_embd: int, side: int | None = None, product: str = "triple", heads: int = 1
    ) -> None:
        super().__init__()
        _one_of("product", product, ("triple", "pairs"))
        self.heads, self.product = _whole("heads", heads, most=4 * n_embd), product
        n = _side(side, n_embd, lambda n: 5 * n_embd * heads * n + n * n, most=1023)
        if side is not None and side % 2 == 0:
            raise ValueError(f"a square's side must be odd, not {side}")
        self.side = n = n if n % 2 else n - 1
        self.scale, self.cells = 1.0 if product == "triple" else 3**-0.5, _square(n)
        self.proj_in = nn.Linear(n_embd, heads * n, bias=False)
        self.weight = nn.Parameter(torch.empty(n, n))
        self.sweep = _Polynomial(_square_terms, n, 3 if product == "triple" else 2)
        self.proj_out = nn.Linear(heads * 4 * n, n_embd, bias=False)
        self.multiplications = (12 if product == "triple" else 16) * heads * n * n
        self.reset_parameters()

    def formula(self, h: Tensor) -> Tensor:
        """(..., side) -> (..., 4 * side)"""
        W, lines, y = self.scale * self.weight.flatten(), self.cells.to(h.device).unbind(1), []
        for s, line in enumerate(lines):  # i, j, k and l of each cell
            a, b, c = (h[..., other] for other in lines[:s] + lines[s + 1 :])
            products = a * b * c if self.product == "triple" else a * b + a * c + b * c
            y.append(_sum_by(line, W * products, self.side))
        return torch.cat(y, -1)

    def forward(self, x: Tensor) -> Tensor:
        h = self.proj_in(x).unflatten(-1, (self.heads, self.side))
        y = self.formula(h) if _needs_formula(h) else self.sweep(h, self.scale * self.weight)
        return self.proj_out(y.flatten(-2))

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=1 / self.side)


def _square(side: int) -> Tensor:
    """The cells (i, j, k, l), one a row."""
    cells, _ = _triangle(side, "wrap")
    return torch.column_stack([cells, (cells[:, 0] - cells[:, 1]) % side])


# ---------------------------------------------------------------------------------------- hexagons


class Hex(nn.Module):
    """A SwiGLU in every cell, which reads the cell and its six neighbours (zero outside).

         o o        a, b = A[cell] (the 7 cells' channels) + bias[cell]
        o x o       y[cell] = C[cell] (silu(a) * b)
         o o        a and b each have multiplier x channels features.

    shared=True uses one A and C for all cells. normalize=True makes up for the neighbours that a
    cell on the rim lacks, scaling its input by sqrt(7 / cells present). The page's own layer has
    start="normal", which is N(0, 1 / fan-in), and bias="after", which is added to y instead.
    """

    def __init__(
        self,
        n_embd: int,
        radius: int | None = None,
        multiplier: int = 4,
        shared: bool = False,
        normalize: bool = False,
        start: str = "uniform",
        bias: str = "before",
    ) -> None:
        super().__init__()
        _one_of("shared", shared, (False, True))
        _one_of("normalize", normalize, (False, True))
        _one_of("start", start, ("uniform", "normal"))
        _one_of("bias", bias, ("before", "after"))
        cells = _hexagon(_radius(radius, n_embd))
        channels = n_embd // len(cells)
        hidden = _whole("multiplier", multiplier) * channels
        self.normalize, self.start, self.bias_first = normalize, start, bias == "before"
        steps = [(0, 0), (1, 0), (0, 1), (-1, 1), (-1, 0), (0, -1), (1, -1)]
        self.near = _numbers(cells, [[(q + a, r + b) for a, b in steps] for q, r in cells])
        self.neighbours = _cell_reader(self.near, len(cells))
        self.proj_in = _CellLinear(len(cells), 7 * channels, 2 * hidden, shared)
        biases = 2 * hidden if self.bias_first else channels
        self.bias = nn.Parameter(torch.empty(len(cells), biases))
        self.proj_out = _CellLinear(len(cells), hidden, channels, shared)
        rings = torch.tensor([max(abs(q), abs(r), abs(q + r)) for q, r in cells], device="cpu")
        self.rings, present = rings.repeat_interleave(hidden), (self.near < len(cells)).sum(1)
        loudness = (7 / present[:, None].double()) ** (0.5 if normalize else 0)
        self.loudness = _Table(loudness.float())
        repeats = (len(cells) - 1) * 15 * channels * hidden if shared else 0  # of A and C
        self.multiplications = len(cells) * hidden + repeats
        self.reset_parameters()

    def formula(self, x: Tensor) -> Tensor:
        near = _read_cells(x, self.near, len(self.bias))  # (..., cell, 7 * channels)
        h = torch.einsum("coi,...ci->...co", self.proj_in.by_cell(), near)  # each cell's own A
        h = h * self.loudness(h).to(h.dtype)
        a, b = (h + self.bias if self.bias_first else h).chunk(2, dim=-1)
        return self.proj_out((F.silu(a) * b).reshape(-1, len(self.rings))).reshape(x.shape)

    def forward(self, x: Tensor) -> Tensor:
        y = self.formula(x) if _needs_formula(x) else _hex_with_tokens_last(self, x)
        return y if self.bias_first else y + self.bias.flatten().to(y.dtype)

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.bias)
        for proj in (self.proj_in, self.proj_out) if self.start == "normal" else ():
            nn.init.normal_(proj.weight, std=proj.in_features**-0.5)


def _hexagon(radius: int) -> dict[tuple[int, int], int]:
    """The cells (q, r) of a hexagon, numbered by q and then r. A cell's channels lie together."""
    span = range(-radius, radius + 1)
    cells = [(q, r) for q in span for r in span if abs(q + r) <= radius]
    return {cell: number for number, cell in enumerate(cells)}


def _hexagon_size(radius: int) -> int:
    return 3 * radius * (radius + 1) + 1


def _numbers(cells: dict[tuple[int, int], int], groups: list[list[tuple[int, int]]]) -> Tensor:
    """The numbers of the cells in each group. One outside the hexagon gets len(cells)."""
    return torch.tensor([[cells.get(c, len(cells)) for c in row] for row in groups], device="cpu")


def _read_cells(x: Tensor, numbers: Tensor, cells: int) -> Tensor:
    """(..., cells * channels) -> (..., group, the channels of its cells), with zeros outside."""
    x = F.pad(x.unflatten(-1, (cells, x.size(-1) // cells)), (0, 0, 0, 1))
    return x[..., numbers.to(x.device), :].flatten(-2)


class _CellLinear(nn.Linear):
    """A small linear map in each cell: (token, cells * n_in) -> (token, cells * n_out)."""

    def __init__(self, cells: int, n_in: int, n_out: int, shared: bool) -> None:
        super().__init__(n_in, n_out if shared else cells * n_out, bias=False)
        self.cells, self.n_out = cells, n_out

    def by_cell(self) -> Tensor:
        """(cell, n_out, n_in)"""
        return self.weight.unflatten(0, (-1, self.n_out)).expand(self.cells, -1, -1)

    def forward(self, x: Tensor) -> Tensor:
        if _needs_formula(x):
            by_cell = x.unflatten(1, (self.cells, self.in_features))
            return torch.einsum("coi,tci->tco", self.by_cell(), by_cell).flatten(1)
        return (self.by_cell() @ x.T.unflatten(0, (self.cells, self.in_features))).flatten(0, 1).T


# -------------------------------------------------------------------- the baseline, and every kind


class MLP(nn.Module):
    """y = C gelu(Ax)"""

    def __init__(self, n_embd: int, hidden: int | None = None) -> None:
        super().__init__()
        hidden = 4 * n_embd if hidden is None else _whole("hidden", hidden)
        self.proj_in = nn.Linear(n_embd, hidden, bias=False)
        self.proj_out = nn.Linear(hidden, n_embd, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.proj_out(F.gelu(self.proj_in(x)))


FFNS: dict[str, Callable[..., nn.Module]] = {
    "mlp": MLP,
    "hex": Hex,
    "triangle": Triangle,
    "square": Square,
    "matrix": Matrix,
    "staircase": Staircase,
    "queens": Queens,
    "local": Local,
}


@torch.no_grad()
def match_scale(layer: Any, host_ffn: nn.Module, n_embd: int, x: Tensor | None = None) -> nn.Module:
    """Rescale a new layer, so that on a typical token of x it is as loud as the one it replaces."""
    layer.to(next(host_ffn.parameters()))  # its device and precision
    weight = getattr(layer, "weight", layer.proj_out.weight)  # the output is linear in either
    x = (torch.randn(1, 64, n_embd) if x is None else x).to(weight)  # as from a fresh LayerNorm
    was_training = host_ffn.training
    theirs, ours = host_ffn.eval()(x).std(-1), layer(x).std(-1)  # dropout would inflate theirs
    weight *= theirs.median() / ours.median()  # a few tokens can be far louder than the rest
    host_ffn.train(was_training)
    return layer


def set_step(model: nn.Module, step: int | None, seed: int = 0) -> None:
    """Put the layers inside any model in their state for a training step; None is evaluation."""
    for number, states in enumerate(m for m in model.modules() if isinstance(m, _States)):
        states.set_step(step, seed, number)


class _States(nn.Module):
    """Whatever changes with the step: a table with a row for each state, and the row now in use.

    That row is a tensor, so a new step never recompiles. It depends on nothing but the arguments
    of set_step, so evaluating, accumulating or resuming cannot shift it.
    """

    def __init__(self, table: Tensor, order: str = "cycle", resting: Tensor | None = None) -> None:
        super().__init__()
        self.table, self.order = table, order
        self.resting = table[0] if resting is None else resting
        self.row = _Table(self.resting.clone())
        self.set_step(None)

    @property
    def now(self) -> Tensor:
        return self.row.values

    def forward(self, x: Tensor) -> Tensor:
        return self.row(x)

    def set_step(self, step: int | None, seed: int = 0, block: int = 0) -> None:
        if self.order == "random_per_block":  # evaluation, as step None, gets a draw of its own
            row = self.table[random.Random(f"{seed} {block} {step}").randrange(len(self.table))]
        elif step is None:
            row = self.resting
        elif self.order == "random":
            row = self.table[random.Random(f"{seed} {step}").randrange(len(self.table))]
        else:
            row = self.table[step % len(self.table)]
        self.now.copy_(row, non_blocking=True)  # safe on Apple's GPUs only as rows are contiguous


# --------------------------------------------------------------------------------- the transformer

# The page's levels, as (radius, channels), and the sizes of its layers on each.
_LEVELS = {
    (12, 2): dict(triangle=50, square=41, matrix=10, hex=4),
    (6, 6): dict(triangle=65, square=53, matrix=11, hex=3),
    (3, 16): dict(triangle=85, square=67, matrix=13, hex=2),
}


@dataclass
class GPTConfig:
    """The defaults are the page's pyramid. Giving n_embd makes the model flat instead."""

    vocab_size: int
    block_size: int
    n_layer: int = 6  # shared out evenly among the levels
    n_head: int = 4
    n_embd: int | None = None
    levels: list | None = None  # (radius, channels) of each; by default (12, 2), (6, 6), (3, 16)
    attn_width: int | None = None  # of all heads together; by default 48, or n_embd if flat
    dropout: float = 0.0
    # A kind (a name in FFNS, or your own class); or a dict of "kind", its options and "rezero"; or
    # a list with one of these for each block, in which None removes the layer.
    ffn: str | dict | list | Callable | None = "triangle"
    seed: int = 0  # of the states that are drawn by lot

    def __post_init__(self) -> None:
        for name in ("vocab_size", "block_size", "n_layer", "n_head"):
            _whole(name, getattr(self, name))
        if type(self.dropout) not in (int, float) or not 0 <= self.dropout <= 1:
            raise ValueError(f"dropout must be a number from 0 to 1, not {self.dropout!r}")
        if self.n_embd is not None and self.levels is not None:
            raise ValueError("give n_embd for a flat model or levels for a pyramid, not both")
        if len(_levels(self)) > self.n_layer:
            raise ValueError(
                f"n_layer ({self.n_layer}) is below the number of levels; n_embd makes a flat model"
            )
        if _attn_width(self) % self.n_head:
            raise ValueError(f"n_head ({self.n_head}) must divide attn_width ({_attn_width(self)})")
        if isinstance(self.ffn, list | tuple) and len(self.ffn) != self.n_layer:
            raise ValueError(f"ffn lists {len(self.ffn)} layers for {self.n_layer} blocks")


class _Attention(nn.Module):
    def __init__(self, config: GPTConfig, width: int) -> None:
        super().__init__()
        self.n_head, self.dropout = config.n_head, config.dropout
        self.qkv = nn.Linear(width, 3 * _attn_width(config), bias=False)
        self.proj = nn.Linear(_attn_width(config), width, bias=False)
        self.multiplications = 2 * config.block_size * _attn_width(config)

    def forward(self, x: Tensor) -> Tensor:
        heads = self.qkv(x).unflatten(-1, (3, self.n_head, -1))
        q, k, v = (part.transpose(1, 2) for part in heads.unbind(2))  # (B, head, T, head size)
        dropout = self.dropout if self.training else 0.0
        y = F.scaled_dot_product_attention(q, k, v, dropout_p=dropout, is_causal=True)
        return self.proj(y.transpose(1, 2).flatten(2))


class _Block(nn.Module):
    def __init__(self, config: GPTConfig, level: tuple[int, int], spec: Any) -> None:
        super().__init__()
        self.attn_norm = nn.LayerNorm(_width(level))
        self.attn = _Attention(config, _width(level))
        self.ffn, rezero = _build_ffn(spec, level)
        self.ffn_norm = nn.Identity() if self.ffn is None else nn.LayerNorm(_width(level))
        gains = (_width(level),) if rezero == "channel" else ()
        self.gain = nn.Parameter(torch.zeros(gains)) if rezero else None
        self.drop = nn.Dropout(config.dropout)

    def reset_parameters(self) -> None:
        if self.gain is not None:  # ReZero (Bachlechner et al. 2020): the layer starts switched off
            nn.init.zeros_(self.gain)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.drop(self.attn(self.attn_norm(x)))
        if self.ffn is None:
            return x
        y = self.drop(self.ffn(self.ffn_norm(x)))
        return x + (y if self.gain is None else self.gain * y)


class _Bottleneck(nn.Module):
    """Three cells become one: the triangles (q, r), (q + 1, r), (q, r + 1) with 3 | q - r.

    They tile the grid, and form a coarser one. What lies beyond the new radius is dropped, and a
    cell asked for beyond the old radius counts as zero.
    """

    def __init__(self, fine: tuple[int, int], coarse: tuple[int, int]) -> None:
        super().__init__()
        cells, self.channels = _hexagon(fine[0]), fine[1]
        # With c = (q - r) / 3, base cell (q, r) becomes (u, v) = (r + 2c, -c); here, the inverse.
        bases = [(u - v, u + 2 * v) for u, v in _hexagon(coarse[0])]
        self.corners = _numbers(cells, [[(q, r), (q + 1, r), (q, r + 1)] for q, r in bases])
        self.triangles = _cell_reader(self.corners, len(cells))
        self.merge = _CellLinear(len(bases), 3 * self.channels, coarse[1], shared=True)
        self.bias = nn.Parameter(torch.zeros(len(bases), coarse[1]))
        self.norm = nn.LayerNorm(_width(coarse))
        self.multiplications = (len(bases) - 1) * self.merge.weight.numel()  # merge's repeats

    def formula(self, x: Tensor) -> Tensor:
        three = _read_cells(x, self.corners, x.size(-1) // self.channels)
        return F.linear(three, self.merge.weight).flatten(-2)

    def forward(self, x: Tensor) -> Tensor:
        merged = self.formula(x) if _needs_formula(x) else _merge_with_tokens_last(self, x)
        return self.norm(merged + self.bias.flatten())

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.bias)


class GPT(nn.Module):
    """Token ids (B, T) -> logits (B, T, vocab_size)."""

    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.config = config
        levels, n_layer = _levels(config), config.n_layer
        specs = config.ffn if isinstance(config.ffn, list | tuple) else [config.ffn] * n_layer
        shapes = [levels[i * len(levels) // n_layer] for i in range(n_layer)]
        self.token_embedding = nn.Embedding(config.vocab_size, _width(shapes[0]))
        self.position_embedding = nn.Embedding(config.block_size, _width(shapes[0]))
        self.drop = nn.Dropout(config.dropout)
        self.blocks = nn.ModuleList(_Block(config, *pair) for pair in zip(shapes, specs))
        self.bottlenecks = nn.ModuleList(  # one after each block
            nn.Identity() if fine == coarse else _Bottleneck(fine, coarse)
            for fine, coarse in zip(shapes, shapes[1:] + shapes[-1:])
        )
        self.norm = nn.LayerNorm(_width(shapes[-1]))
        self.head = nn.Linear(_width(shapes[-1]), config.vocab_size, bias=False)
        self.set_step(None)

    def set_step(self, step: int | None) -> None:
        """Put every layer in its state for that training step, or, with None, for evaluation."""
        for number, block in enumerate(self.blocks):
            for module in block.modules():
                if set_step := getattr(module, "set_step", None):
                    set_step(step, self.config.seed, number)

    def forward(self, idx: Tensor) -> Tensor:
        if idx.size(1) > self.config.block_size:
            raise ValueError(f"{idx.size(1)} tokens exceed block_size {self.config.block_size}")
        positions = torch.arange(idx.size(1), device=idx.device)
        x = self.drop(self.token_embedding(idx) + self.position_embedding(positions))
        for block, bottleneck in zip(self.blocks, self.bottlenecks):
            x = bottleneck(block(x))
        return self.head(self.norm(x))


def _levels(config: GPTConfig) -> list[tuple[int, int]]:
    if config.n_embd is not None:  # flat: one level of one cell
        return [(0, _whole("n_embd", config.n_embd))]
    if config.levels is None:
        return list(_LEVELS)
    rows = _rows("levels", config.levels, "(radius, channels)").tolist()
    if max(radius for radius, _ in rows) > 64:
        raise ValueError(f"levels are (radius, channels), with radii up to 64, not {config.levels}")
    return [(_whole("a radius", r, least=0), _whole("channels", c)) for r, c in rows]


def _attn_width(config: GPTConfig) -> int:
    if config.attn_width is None:
        return config.n_embd or 48
    return _whole("attn_width", config.attn_width)


def _width(level: tuple[int, int]) -> int:
    return _hexagon_size(level[0]) * level[1]


def _build_ffn(spec: Any, level: tuple[int, int]) -> tuple[nn.Module | None, bool | str]:
    """The layer that one entry of GPTConfig.ffn asks for, and whether it has a gain."""
    if spec is None:
        return None, False
    options = dict(spec) if isinstance(spec, dict) else {"kind": spec}
    kind, rezero = options.pop("kind", None), options.pop("rezero", False)
    _one_of("rezero", rezero, (False, True, "channel"))
    if not callable(kind):
        _one_of("the ffn's kind", kind, FFNS)
        known = [*inspect.signature(FFNS[kind]).parameters, "rezero"][1:]
        for name in options:
            _one_of(f"an option of {kind}", name, known)
    if kind == "hex" and level[0] > 0:
        options.setdefault("radius", level[0])
    sized_as = "matrix" if kind in ("staircase", "queens", "local") else kind
    if (size := _LEVELS.get(level, {}).get(sized_as)) and options.get("heads", 1) == 1:
        options.setdefault("multiplier" if kind == "hex" else "side", size)
    make = kind if callable(kind) else FFNS[kind]
    return make(_width(level), **options), rezero


# ==================================================================================================
# You can stop reading here. What follows computes the same formulas faster, and checks arguments.
# ==================================================================================================


def _triangle_terms(side: int, layout: str) -> Tensor:
    """For _Polynomial, a row for each sweep and cell: (weight, sweep, line, other coordinates)."""
    cells, masks = _triangle(side, layout)
    index = torch.arange(len(cells))
    rows = [[index, torch.full_like(index, s), cells.roll(-s, 1)] for s in range(3)]
    return torch.cat([torch.column_stack(columns)[mask] for columns, mask in zip(rows, masks)])


def _square_terms(side: int, degree: int) -> Tensor:
    """No two directions share a product, so they go in as one sweep of 4 * side lines."""
    lines, index = _square(side).unbind(1), torch.arange(side * side)
    terms = [
        torch.stack([index, torch.zeros_like(index), s * side + lines[s], *factors], 1)
        for s in range(4)
        for factors in itertools.combinations(lines[:s] + lines[s + 1 :], degree)
    ]
    return torch.cat(terms)


def _hex_with_tokens_last(layer: Hex, x: Tensor) -> Tensor:
    """With the tokens last in memory, each cell's product is a plain matrix multiply."""
    cells = len(layer.bias)
    near = layer.neighbours(_tokens_last(x.unflatten(-1, (cells, -1))))
    h = layer.proj_in(near.flatten(0, 1).T).T.unflatten(0, (cells, -1))  # (cell, a and b, token)
    if layer.normalize:
        h = h * layer.loudness(h).to(h.dtype)[..., None]
    a, b = (h + layer.bias[..., None].to(h.dtype) if layer.bias_first else h).chunk(2, dim=1)
    y = layer.proj_out((F.silu(a) * b).flatten(0, 1).T)
    return _Transpose.apply(y.T).view(x.shape)


def _merge_with_tokens_last(layer: _Bottleneck, x: Tensor) -> Tensor:
    cells = _tokens_last(x.unflatten(-1, (-1, layer.channels)))
    merged = layer.merge(layer.triangles(cells).flatten(0, 1).T)  # (token, coarse features)
    return _Transpose.apply(merged.T).unflatten(0, x.shape[:2])


def _cell_reader(numbers: Tensor, cells: int) -> "_Gather":
    """_read_cells, for cells that lie along the first axis."""
    (inside,) = (numbers.flatten() < cells).nonzero().T
    return _Gather(*_gather_tables(numbers.flatten()[inside], inside, cells, numbers.numel()))


def _tokens_last(x: Tensor) -> Tensor:
    """(..., a, b) -> (a, b, token), stored so: one index then moves a whole vector of tokens."""
    flat = x.reshape(-1, x.size(-2) * x.size(-1))
    return (flat.T if _needs_formula(x) else _Transpose.apply(flat)).unflatten(0, x.shape[-2:])


class _Transpose(torch.autograd.Function):
    """x.T, really stored so, in both passes."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return _copy(_stored(x.T))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return _stored(_stored(grad).T)


# --------------------------------------------------------------------- fast paths: the fused sweep


class _Polynomial(nn.Module):
    """Adds up terms (w, sweep, line, j, k, ...):  y[sweep, line] += weight[w] h[j] h[k] ...

    The formula gathers and scatters tensors of tokens x terms. Three changes make it fast:

    1. Fold. h[j] h[k] is h[k] h[j], and the sweeps of a simplex need the same products on the same
       line. So each line lists its distinct products once, with one summed coefficient a sweep.
    2. Tokens last. One index then fetches a whole vector of tokens.
    3. Never scatter. The backward pass has its own table, of the products that each h[j] is in.
       Every pass is then "look up, multiply, sum", which torch.compile fuses into one loop, and
       only h is kept between the passes.
    """

    def __init__(self, list_terms: Callable[..., Tensor], *shape: Any) -> None:
        super().__init__()
        fold, factors, self.lengths, uses, self.use_lengths = _sweep_tables(list_terms, *shape)
        self.fold, self.factors, self.uses = _Gather(*fold), _Table(factors), _Table(uses)
        self.kept: tuple[Tensor, list] | None = None  # see decode

    def forward(self, h: Tensor, weight: Tensor) -> Tensor:
        """(..., side) -> (..., sweeps * lines)"""
        tokens, factors = _wide(h).reshape(-1, h.size(-1)), self.factors(h)
        weight = weight.flatten().to(tokens.dtype)
        with torch.autocast(h.device.type, enabled=False):
            if torch.compiler.is_compiling():
                bands = [_few_bands(n, tokens) for n in (self.lengths, self.use_lengths)]
                y = _Fused.apply(tokens, self.folded(weight), factors, self.uses(h), bands)
            elif len(tokens) == 1 and h.is_cpu and not torch.is_grad_enabled():
                y = self.decode(tokens[0], weight)
            else:  # as many lines at a time as the cache holds, or as keep a GPU busy
                rows = max((2**18 if h.is_cpu else 2**26) // (factors.size(1) * len(tokens)), 1)
                y = _Banded.apply(tokens, self.folded(weight), factors, _bands(self.lengths, rows))
        return y.view(*h.shape[:-1], y.size(-1)).to(h.dtype)

    def folded(self, weight: Tensor) -> Tensor:
        """The coefficients, as (line, product, sweep)."""
        return _stored(self.fold(weight)).view(len(self.lengths), max(self.lengths), -1)

    def decode(self, h: Tensor, weight: Tensor) -> Tensor:
        """For one token, folding is most of the work: so it is kept until a weight changes."""
        if self.kept is None or self.kept[0].dtype != h.dtype or not self.kept[0].equal(weight):
            w, j = self.folded(weight).mT, self.factors(h).permute(2, 0, 1)  # products last
            bands = _few_bands(self.lengths, h)
            tables = [(_copy(w[a:b, :, :n]), _copy(j[:, a:b, :n])) for a, b, n in bands]
            self.kept = weight.clone(), tables
        y = [
            _product(h.index_select(0, j) for j in factors.flatten(1)).view(len(w), 1, -1) @ w.mT
            for w, factors in self.kept[1]
        ]
        return torch.cat(y)[:, 0].T.flatten()


@lru_cache(maxsize=8)  # so that layers of one shape share them
def _sweep_tables(list_terms: Callable[..., Tensor], *shape: Any) -> tuple:
    with torch.device("cpu"), torch.inference_mode(False):
        terms = list_terms(*shape)
        product, line, factors = _distinct_products(terms)
        # (line, product, factor). Padding may read any h, as its coefficient is zero. The factors
        # lie innermost, or the compiler would vectorise over products instead of tokens.
        table = _group(line, factors, int(line.max()) + 1, 0)
        slots = table.size(0) * table.size(1)
        slot = line * table.size(1) + _place_in_run(line)  # where each product lies in that table
        fold, uses = _fold(terms, slot[product], slots), _uses(slot, line, factors, slots)
        return fold, table, line.bincount().tolist(), uses, factors.flatten().bincount().tolist()


def _distinct_products(terms: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Which product each term needs; and the line and the factors of each, line after line."""
    line, factors = terms[:, 2], terms[:, 3:].sort().values
    side = int(factors.max()) + 1
    key = reduce(lambda key, factor: key * side + factor, factors.T, line)
    keys, product = key.unique(return_inverse=True)
    example = torch.empty_like(keys)
    example[product] = torch.arange(len(terms))
    return product, line[example], factors[example]


def _fold(terms: Tensor, slot: Tensor, slots: int) -> list[Tensor]:
    """Tables that add each term's weight to the coefficient of its (product's slot, sweep)."""
    weight, sweep = terms[:, :2].T
    sweeps = int(sweep.max()) + 1
    return _gather_tables(weight, slot * sweeps + sweep, int(weight.max()) + 1, slots * sweeps)


def _uses(slot: Tensor, line: Tensor, factors: Tensor, slots: int) -> Tensor:
    """(j, use of h[j], [the product's slot, its line, its other factors ...])"""
    j, degree = factors.T.flatten(), factors.size(1)
    uses = [torch.column_stack([slot, line, factors.roll(-f, 1)[:, 1:]]) for f in range(degree)]
    return _group(j, torch.cat(uses), int(j.max()) + 1, torch.tensor([slots] + [0] * degree))


_Bands = list[tuple[int, int, int]]


def _bands(lengths: list[int], rows: int) -> _Bands:
    """Cut a padded table into (first row, end row, columns in use), to skip most of the padding."""
    return [(a, a + rows, max(lengths[a : a + rows])) for a in range(0, len(lengths), rows)]


def _few_bands(lengths: list[int], tokens: Tensor) -> _Bands:
    """Each band is one more loop to compile, so cut only where that saves real work."""
    padded = max(lengths) * len(lengths)
    count = 3 if padded > 1.5 * sum(lengths) > 500 else 1
    if not tokens.is_cpu:  # a GPU kernel with 2^31 products or more would count them in 64 bits
        count = max(count, padded * len(tokens) // 2**30)
    return _bands(lengths, math.ceil(len(lengths) / count))


class _Fused(torch.autograd.Function):
    """For torch.compile, which keeps the products in registers and never stores them.

    Sums that share their indices become one loop. With a single sweep there is one sum, so the
    tokens are cut into two parts to share the cost of each look-up.
    """

    @staticmethod
    def forward(
        ctx: Any, h: Tensor, folded: Tensor, factors: Tensor, uses: Tensor, bands: list[_Bands]
    ) -> Tensor:
        ctx.bands, ctx.use_bands = bands
        ctx.parts = 2 if folded.size(2) == 1 else 1
        blocks = _to_blocks(h, ctx.parts)
        ctx.save_for_backward(blocks, folded, factors, uses)
        y = [
            [
                _times(w[a:b, :n, None], part, factors[a:b, :n]).sum(2)
                for w in folded.unbind(2)
                for a, b, n in ctx.bands
            ]
            for part in blocks.chunk(ctx.parts, 2)
        ]
        return _from_blocks(y, len(h))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        h, folded, factors, uses = ctx.saved_tensors
        g = _to_blocks(grad, ctx.parts).chunk(folded.size(2), 1)  # one for each sweep
        weights = _stored(F.pad(folded.flatten(0, 1), (0, 0, 0, 1))[uses[..., 0]])
        run = len(h) if len(h) % 16 else 16  # blocks summed at a time, while the cache holds them

        def d_folded(a: int, b: int, n: int) -> Tensor:
            terms = [_times(gs[:, a:b, None], h, factors[a:b, :n]) for gs in g]
            sums = [t.unflatten(0, (-1, run)).sum((1, 4)).sum(0) for t in terms]
            return F.pad(torch.stack(sums, 2), (0, 0, 0, folded.size(1) - n))

        def d_h(part: slice, a: int, b: int, n: int) -> Tensor:
            line, others = uses[a:b, :n, 1], uses[a:b, :n, 2:]
            sums = [
                _times(w[..., None] * _look_up(gs[..., part], line), h[..., part], others).sum(2)
                for w, gs in zip(weights[a:b, :n].unbind(2), g)
            ]
            return reduce(torch.add, sums)

        size = h.size(2) // ctx.parts
        parts = [slice(start, start + size) for start in range(0, h.size(2), size)]
        d_blocks = [[d_h(part, *band) for band in ctx.use_bands] for part in parts]
        d_weights = torch.cat([d_folded(*band) for band in ctx.bands])
        return _from_blocks(d_blocks, len(grad)), d_weights, None, None, None


def _to_blocks(x: Tensor, parts: int) -> Tensor:
    """(token, feature) -> (block, feature, token of the block): a block stays in the cache."""
    size = parts * (16 if x.is_cpu else 32)
    return _stored(F.pad(x, (0, 0, 0, -len(x) % size)).unflatten(0, (-1, size)).mT)


def _from_blocks(parts: list[list[Tensor]], tokens: int) -> Tensor:
    """Join the runs of features within each part, then the parts, and undo _to_blocks."""
    x = torch.cat([torch.cat(runs, 1) for runs in parts], 2)
    return _copy(x.mT.flatten(0, 1)[:tokens])


def _look_up(blocks: Tensor, index: Tensor) -> Tensor:
    """blocks[:, index]. Our tables stay in bounds, so no product need pay for a check."""
    return torch.ops.aten._unsafe_index(blocks, [None, index])


def _times(x: Tensor, h: Tensor, factors: Tensor) -> Tensor:
    """x h[j] h[k] ..., as (block, line, product, token).

    The compiler would store a product of three factors that several sums share. Two it does not.
    """
    values = [_look_up(h, j) for j in factors.unbind(2)]
    return _product([x, *values[2:], _product(values[:2])])


def _product(factors: Iterable[Tensor]) -> Tensor:
    return reduce(torch.mul, factors)


class _Banded(torch.autograd.Function):
    """Uncompiled, the products must be stored: so take a few lines at a time, and use bmm.

    The backward pass starts from the inputs, so autograd can differentiate it in its turn.
    """

    @staticmethod
    def forward(ctx: Any, h: Tensor, folded: Tensor, factors: Tensor, bands: _Bands) -> Tensor:
        ctx.save_for_backward(h, folded, factors)
        h, ctx.bands = h.T.contiguous(), bands  # (feature, token)
        y = [
            folded[a:b, :n].mT @ _product(F.embedding(j, h) for j in factors[a:b, :n].unbind(2))
            for a, b, n in bands
        ]
        return _copy(torch.cat(y).transpose(0, 1).flatten(0, 1).T)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None, None]:
        h, folded, factors = ctx.saved_tensors
        g = grad.T.contiguous().view(folded.size(2), -1, len(h)).transpose(0, 1)
        h = h.T.contiguous()
        d_h, d_folded = grad.new_zeros(h.shape), grad.new_zeros(folded.shape)
        for a, b, n in ctx.bands:
            indices = factors[a:b, :n].unbind(2)
            values = [F.embedding(j, h) for j in indices]  # each (line, product, token)
            d_folded[a:b, :n] = _product(values) @ g[a:b].mT
            d_products = folded[a:b, :n] @ g[a:b]
            for f, j in enumerate(indices):
                d_factor = _product([d_products, *values[:f], *values[f + 1 :]])
                d_h.index_add_(0, j.flatten(), d_factor.reshape(-1, h.size(1)))
        return d_h.T, d_folded, None, None


# ------------------------------------------------------------------------ fast paths: their tables


def _needs_formula(x: Tensor) -> bool:
    """The fast paths are plain forward and backward passes, over a known number of real tokens."""
    transformed = torch._C._are_functorch_transforms_active()  # torch.func's grad, vmap, jvp ...
    # In torch 2.10 and 2.11, is_exporting() is true under torch.compile too, and its flag is not.
    exporting = getattr(torch.compiler, "_is_exporting_flag", torch.compiler.is_exporting())
    return transformed or exporting or x.is_meta or x.numel() == 0


class _Table(nn.Module):
    """A tensor that follows from a layer's arguments. table(x) gives it on x's device.

    It is made on the CPU, and is no buffer: loaders that build a model on the meta device, as
    from_pretrained does, would leave a buffer as uninitialised memory. It is never float64, which
    Apple's GPUs lack.
    """

    def __init__(self, values: Tensor) -> None:
        super().__init__()
        self.values = values

    def _apply(self, move: Callable, recurse: bool = True) -> Any:  # torch's .to() and .to_empty()
        self(move(torch.empty(1, device=self.values.device)))
        return self

    def forward(self, x: Tensor) -> Tensor:
        if self.values.device == x.device:
            return self.values
        if torch.compiler.is_compiling() or _needs_formula(x):  # such a copy must not be kept
            return self.values.to(x.device)
        self.values = _moved(self.values, x.device)
        return self.values


@lru_cache(maxsize=64)  # so that layers which share a table on the CPU share it on a GPU too
def _moved(table: Tensor, device: torch.device) -> Tensor:
    with torch.inference_mode(False):  # or training could not use it
        return table.to(device)


def _group(keys: Tensor, values: Tensor, n_keys: int, padding: int | Tensor) -> Tensor:
    """A table whose row k lists the values that have key k, and then padding."""
    keys, order = keys.sort(stable=True)
    column = _place_in_run(keys)
    table = values.new_empty(n_keys, int(column.max()) + 1, *values.shape[1:], dtype=torch.int32)
    table[:] = padding
    table[keys, column] = values[order].int()
    return table


def _place_in_run(keys: Tensor) -> Tensor:
    """For sorted keys, how many equal ones come before each: 4 4 4 7 7 -> 0 1 2 0 1."""
    counts = keys.bincount()
    return torch.arange(len(keys), device="cpu") - (counts.cumsum(0) - counts)[keys]


def _gather_tables(source: Tensor, target: Tensor, n_in: int, n_out: int) -> list[Tensor]:
    """For _Gather: the sources of each target, and the targets of each source."""
    tables = _group(target, source, n_out, n_in), _group(source, target, n_in, n_out)
    return [table.T.contiguous() for table in tables]


class _Gather(nn.Module):
    """y[target] += x[source], along the first axis.

    Both passes read from a table. Autograd's own backward pass would scatter, which compiles to
    slow atomic additions in no fixed order.
    """

    def __init__(self, table: Tensor, inverse: Tensor) -> None:
        super().__init__()
        self.table, self.inverse = _Table(table), _Table(inverse)

    def forward(self, x: Tensor) -> Tensor:
        return _AddRows.apply(x, self.table(x), self.inverse(x))


class _AddRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, table: Tensor, inverse: Tensor) -> Tensor:
        """The sum of x[index] over the rows of a table. The padding len(x) reads zeros."""
        ctx.save_for_backward(inverse, table)
        x = F.pad(x, (0, 0) * (x.dim() - 1) + (0, 1))
        return reduce(torch.add, (x.index_select(0, index) for index in table))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _AddRows.apply(grad, *ctx.saved_tensors), None, None


def _stored(x: Tensor) -> Tensor:
    """x, row by row in memory. Without as_strided the compiler would optimise the copy away."""
    x = x.contiguous()
    return x.as_strided(x.shape, x.stride())


def _copy(x: Tensor) -> Tensor:
    """What a Function returns. contiguous() may copy nothing, and torch 2.11 compiles a Function
    that returns an alias of its own intermediate to a gradient of zero (pytorch issue 180642)."""
    return x.clone(memory_format=torch.contiguous_format)


def _wide(x: Tensor) -> Tensor:
    """At least float32: long sums of products need it, and so do FFTs."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


# ------------------------------------------------------------------------------------------ checks


def _side(side: int | None, n_embd: int, weights: Callable[[int], int], most: int) -> int:
    """Check a side, or take the largest that has a 4x MLP's weights, or 0.5% more."""
    if side is None:
        side = next(n for n in itertools.count(1) if weights(n + 1) > 1.005 * 8 * n_embd**2)
    return _whole("side", side, most=most)


def _matrix_side(side: int | None, n_embd: int, most: int = 256) -> int:
    return _side(side, n_embd, lambda m: 2 * n_embd * m * m, most)


def _radius(radius: int | None, n_embd: int) -> int:
    """Check the radius of a hexagon of this width, or take that of the page's level."""
    if radius is None:
        radius = next((r for r, c in _LEVELS if _hexagon_size(r) * c == n_embd), None)
    if radius is None or n_embd % _hexagon_size(_whole("radius", radius)):
        raise ValueError(f"hex needs a level of a pyramid; width {n_embd} is not a hexagon")
    return radius


def _rows(name: str, value: Any, form: str, types: tuple = (int,)) -> Tensor:
    """Check a list of tuples of numbers that look like `form`, such as "(x, y)"."""
    try:
        width = form.count(",") + 1
        if all(len(row) == width and all(type(v) in types for v in row) for row in value):
            table = torch.tensor(value, device="cpu")
            if len(table) and table.isfinite().all():
                return table
    except (TypeError, ValueError, RuntimeError):
        pass
    raise ValueError(f"{name} must be a list of one or more {form}, not {value!r}")


def _whole(name: str, value: Any, least: int = 1, most: float = math.inf) -> int:
    if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}")
    if int(value) > most:
        raise ValueError(f"{name} must be at most {most}, not {value}; give a smaller number")
    return int(value)


def _one_of(name: str, value: Any, choices: Collection) -> None:
    if not any(type(value) is type(choice) and value == choice for choice in choices):
        raise ValueError(f"{name} must be one of {', '.join(map(str, choices))}, not {value!r}")
