"""A GPT whose hidden state is a shrinking hexagon, its flat baseline, and their layers.

This is section 6 of Simon Strandgaard's "Can square matrices be replaced by n-gons?"
(github.com/neoneye/vibe-coding-lab). The file reads: layers, the fused sweep behind the triangle
and the square (which you can skip), then the transformer. It needs only torch.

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
from functools import cache, reduce
from numbers import Integral
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# The page's levels, as (radius, channels), and the sizes of its layers on each.
_LEVELS = {
    (12, 2): dict(triangle=50, square=41, matrix=10, hex=4),
    (6, 6): dict(triangle=65, square=53, matrix=11, hex=3),
    (3, 16): dict(triangle=85, square=67, matrix=13, hex=2),
}


def _whole(name: str, value: Any, least: int = 1) -> int:
    if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}")
    return int(value)


def _fraction(name: str, value: Any) -> float:
    if type(value) not in (int, float) or not 0 <= value <= 1:
        raise ValueError(f"{name} must be a number from 0 to 1, not {value!r}")
    return value


def _one_of(name: str, value: Any, choices: Collection) -> None:
    if not any(type(value) is type(choice) and value == choice for choice in choices):
        raise ValueError(f"{name} must be one of {', '.join(map(str, choices))}, not {value!r}")


def _rows(name: str, value: Any, form: str, types: tuple = (int,)) -> Tensor:
    """Check a list of tuples of numbers that look like `form`, such as "(x, y)"."""
    try:
        width = form.count(",") + 1
        if all(len(row) == width and all(type(v) in types for v in row) for row in value):
            table = torch.tensor(value)
            if len(table) and table.isfinite().all():
                return table
    except (TypeError, ValueError, RuntimeError):
        pass
    raise ValueError(f"{name} must be a list of one or more {form}, not {value!r}")


def _side(side: int | None, n_embd: int, weights: Callable[[int], int], most: int) -> int:
    """Check a side, or take the largest that has a 4x MLP's weights, or 0.5% more."""
    if side is None:
        side = next(n for n in itertools.count(1) if weights(n + 1) > 1.005 * 8 * n_embd**2)
    if _whole("side", side) > most:
        raise ValueError(f"side must be at most {most}, not {side}; give a smaller one")
    return side


def _refuse_second_derivative() -> None:
    """Autograd would leave a hand-written backward pass out of one, and say nothing."""
    if torch.is_grad_enabled() and not torch.compiler.is_compiling():
        raise RuntimeError("this layer has no second derivative, so create_graph=True cannot work")


def _wide(x: Tensor) -> Tensor:
    """At least float32: long sums of products need it, and so do FFTs."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


class _States(nn.Module):
    """Whatever changes with the step: a table with a row for each state, and the row now in use.

    That row is a tensor, so a new step never recompiles. It depends on nothing but the arguments
    of set_step, so evaluating, accumulating or resuming cannot shift it.
    """

    def __init__(self, table: Tensor, order: str = "cycle", resting: Tensor | None = None) -> None:
        super().__init__()
        self.order = order
        self.table = nn.Buffer(table, persistent=False)
        self.resting = nn.Buffer(table[0] if resting is None else resting, persistent=False)
        self.now = nn.Buffer(self.resting.clone(), persistent=False)
        self.set_step(None)

    def set_step(self, step: int | None, seed: int = 0, block: int = 0) -> None:
        if self.order == "random_per_block":  # evaluation, as step None, gets a draw of its own
            row = self.table[random.Random(f"{seed} {block} {step}").randrange(len(self.table))]
        elif step is None:
            row = self.resting
        elif self.order == "random":
            row = self.table[random.Random(f"{seed} {step}").randrange(len(self.table))]
        else:
            row = self.table[step % len(self.table)]
        self.now.copy_(row)


class MLP(nn.Module):
    """y = C gelu(Ax)"""

    def __init__(self, n_embd: int, hidden: int | None = None) -> None:
        super().__init__()
        hidden = 4 * n_embd if hidden is None else _whole("hidden", hidden)
        self.proj_in = nn.Linear(n_embd, hidden, bias=False)
        self.proj_out = nn.Linear(hidden, n_embd, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.proj_out(F.gelu(self.proj_in(x)))


# ---------------------------------------------------------------------------------- hexagons


def _hexagon(radius: int) -> dict[tuple[int, int], int]:
    """The cells (q, r) of a hexagon, numbered by q and then r. A cell's channels lie together."""
    span = range(-radius, radius + 1)
    cells = [(q, r) for q in span for r in span if abs(q + r) <= radius]
    return {cell: number for number, cell in enumerate(cells)}


def _hexagon_size(radius: int) -> int:
    return 3 * radius * (radius + 1) + 1


def _read_cells(cells: dict[tuple[int, int], int], wanted: list[tuple[int, int]]) -> "_Gather":
    """A module that lists the wanted cells of a hexagon, with zeros for those outside it."""
    found = [(cells[cell], place) for place, cell in enumerate(wanted) if cell in cells]
    source, target = torch.tensor(found).T
    return _Gather(source, target, len(cells), len(wanted))


class _Transpose(torch.autograd.Function):
    """x.T, really stored so, in both passes. Work on cells is quickest with the tokens last."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return _copy(_stored(x.T))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return _stored(_stored(grad).T)


class _CellLinear(nn.Linear):
    """A small linear map in each cell: (token, cells * n_in) -> (token, cells * n_out)."""

    def __init__(self, cells: int, n_in: int, n_out: int, shared: bool) -> None:
        super().__init__(n_in, n_out if shared else cells * n_out, bias=False)
        self.cells, self.n_out = cells, n_out

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight.unflatten(0, (-1, self.n_out)).expand(self.cells, -1, -1)
        return (weight @ x.T.unflatten(0, (self.cells, -1))).flatten(0, 1).T


class Hex(nn.Module):
    """A SwiGLU in every cell, which reads the cell and its six neighbours (zero outside).

         o o        a, b = A[cell] (the 7 cells' channels) + bias[cell]
        o x o       y[cell] = C[cell] (silu(a) * b)
         o o        a and b each have multiplier x channels features.

    shared=True uses one A and C for all cells. normalize=True makes up for the neighbours that a
    cell on the rim lacks, scaling its input by sqrt(7 / cells present).
    """

    def __init__(
        self,
        n_embd: int,
        radius: int | None = None,
        multiplier: int = 4,
        shared: bool = False,
        normalize: bool = False,
    ) -> None:
        super().__init__()
        _one_of("shared", shared, (False, True))
        _one_of("normalize", normalize, (False, True))
        if radius is None:
            radius = next((r for r, c in _LEVELS if _hexagon_size(r) * c == n_embd), None)
        if radius is None or n_embd % _hexagon_size(_whole("radius", radius)):
            raise ValueError(f"hex needs a level of a pyramid; width {n_embd} is not a hexagon")
        cells = _hexagon(radius)
        channels = n_embd // len(cells)
        hidden = _whole("multiplier", multiplier) * channels
        self.radius, self.normalize = radius, normalize
        steps = [(0, 0), (1, 0), (0, 1), (-1, 1), (-1, 0), (0, -1), (1, -1)]
        near = [(q + a, r + b) for q, r in cells for a, b in steps]
        present = torch.tensor([cell in cells for cell in near]).view(-1, 7).sum(1)
        rings = torch.tensor([max(abs(q), abs(r), abs(q + r)) for q, r in cells])
        self.neighbours = _read_cells(cells, near)
        self.proj_in = _CellLinear(len(cells), 7 * channels, 2 * hidden, shared)
        self.bias = nn.Parameter(torch.empty(len(cells), 2 * hidden))
        self.proj_out = _CellLinear(len(cells), hidden, channels, shared)
        self.rings = nn.Buffer(rings.repeat_interleave(hidden), persistent=False)
        self.present = nn.Buffer(present, persistent=False)
        repeats = (len(cells) - 1) * 15 * channels * hidden if shared else 0  # of A and C
        self.multiplications = len(cells) * hidden + repeats
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.bias)

    def forward(self, x: Tensor) -> Tensor:
        # Tokens lie last in memory throughout, so each cell's product is a plain matrix multiply.
        cells = len(self.bias)
        near = self.neighbours(
            _Transpose.apply(x.reshape(-1, x.size(-1))).unflatten(0, (cells, -1))
        )
        h = self.proj_in(near.flatten(0, 1).T).T.unflatten(0, (cells, -1))  # (cell, a and b, token)
        if self.normalize:
            h = h * (7 / self.present.to(h.dtype)).sqrt()[:, None, None]
        a, b = (h + self.bias[..., None].to(h.dtype)).chunk(2, dim=1)
        y = self.proj_out((F.silu(a) * b).flatten(0, 1).T)
        return _Transpose.apply(y.T).view(x.shape).clone()  # so that `y += x` is allowed


# ------------------------------------------------------------------------------ swept shapes

# How loud each line of a triangle is, given the number of products f that it collects.
_PROFILES: dict[str, Callable[[Tensor], Tensor]] = {
    "flat": torch.ones_like,
    "lowered": lambda f: f**-0.5,
    "lowered_mean1": lambda f: f**-0.5 / (f**-0.5).mean(),
    "reversed": lambda f: (f / f.max()) ** 0.5,
    "reversed_mean1": lambda f: f**0.5 / (f**0.5).mean(),
}


def _torus(side: int) -> Tensor:
    """The cells (i, j, k) with i + j + k = side - 1 (mod side), one a row, in sorted order."""
    i, j = torch.cartesian_prod(torch.arange(side), torch.arange(side)).T
    return torch.stack([i, j, (side - 1 - i - j) % side], 1)


def _triangle_masks(side: int, layout: str) -> Tensor:
    """(sweep, cell of the torus): whether that sweep collects that cell."""
    cells = _torus(side).T
    if layout == "window":  # j - i, k - j and i - k, in turn, must be near zero
        window = side // 2 + 1
        return (cells.roll(-1, 0) - cells + (window - 1) // 2) % side < window
    return ((cells.sum(0) == side - 1) | (layout == "wrap")).expand(3, -1)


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
            return 4 * n_embd * n + own[layout]

        side = _side(side, n_embd, weights, most=2048)
        self.side, self.profile, self.n_states = side, profile, len(table)

        masks = _triangle_masks(side, layout)
        used = masks.any(0)  # only these cells have a weight
        cells, masks = _torus(side)[used], masks[:, used]
        index = torch.arange(len(cells))
        terms = [  # for sweep s, a row (weight, s, line, the two other coordinates) for each cell
            torch.column_stack([index, torch.full_like(index, s), cells.roll(-s, 1)])[masks[s]]
            for s in range(3)
        ]
        self.proj_in = nn.Linear(n_embd, side, bias=False)
        self.weight = nn.Parameter(torch.empty((side, side) if layout == "wrap" else (len(cells),)))
        self.sweep = _Polynomial(torch.cat(terms))
        self.states = _States(table, order, resting=torch.ones(3))
        self.proj_out = nn.Linear(3 * side, n_embd, bias=False)
        self.fan_in = nn.Buffer(terms[0][:, 2].bincount().repeat(3), persistent=False)
        self.multiplications = 2 * int(masks.sum())
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=1 / self.side)

    def forward(self, x: Tensor) -> Tensor:
        y = self.sweep(self.proj_in(x), self.weight)  # (..., 3 * side)
        strengths = self.states.now.to(y.dtype).repeat_interleave(self.side)
        return self.proj_out(y * (strengths * _PROFILES[self.profile](self.fan_in.to(y.dtype))))


class Square(nn.Module):
    """The wrapped triangle plus the other diagonal: cell (i, j) also lies on l = i - j (mod n).

        \\ | /      y0[i] = sum W[i,j] h[j] h[k] h[l], and so for j, k and l
        - o -
        / | \\      product="pairs" has (h[j] h[k] + h[j] h[l] + h[k] h[l]) / sqrt(3) instead.

    The side is odd, so that two lines of different directions cross in exactly one cell.
    """

    sweeps = 4

    def __init__(self, n_embd: int, side: int | None = None, product: str = "triple") -> None:
        super().__init__()
        _one_of("product", product, ("triple", "pairs"))
        n = _side(side, n_embd, lambda n: 5 * n_embd * n + n * n, most=1023)
        if side is not None and side % 2 == 0:
            raise ValueError(f"a square's side must be odd, not {side}")
        self.side = n = n if n % 2 else n - 1
        self.scale = 1.0 if product == "triple" else 3**-0.5
        i, j, k = _torus(n).T
        lines, index = [i, j, k, (i - j) % n], torch.arange(n * n)
        # No two directions share a product, so they go in as one sweep of 4n lines.
        terms = [
            torch.stack([index, torch.zeros_like(index), s * n + lines[s], *factors], 1)
            for s in range(4)
            for factors in itertools.combinations(
                lines[:s] + lines[s + 1 :], 3 if product == "triple" else 2
            )
        ]
        self.proj_in = nn.Linear(n_embd, n, bias=False)
        self.weight = nn.Parameter(torch.empty(n, n))
        self.sweep = _Polynomial(torch.cat(terms))
        self.proj_out = nn.Linear(4 * n, n_embd, bias=False)
        self.multiplications = (12 if product == "triple" else 16) * n * n
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=1 / self.side)

    def forward(self, x: Tensor) -> Tensor:
        return self.proj_out(self.sweep(self.proj_in(x), self.scale * self.weight))


# --------------------------------------------------------------------------- matrix products


def _projections(
    n_embd: int, side: int | None, most: int = 256
) -> tuple[int, nn.Linear, nn.Linear]:
    """The side of a token's matrix M, and the maps into and out of it, row by row."""
    m = _side(side, n_embd, lambda m: 2 * n_embd * m * m, most)
    return m, nn.Linear(n_embd, m * m, bias=False), nn.Linear(m * m, n_embd, bias=False)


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
        self.side, self.proj_in, self.proj_out = _projections(n_embd, side)
        self.states = _States(_rows("offsets", offsets, "(x, y)"))
        self.n_states, self.shifts = len(offsets), bool(self.states.table.any())
        self.multiplications = self.side**3

    def forward(self, tokens: Tensor) -> Tensor:
        M = self.proj_in(tokens).unflatten(-1, (self.side, self.side))
        out = M @ M
        if self.shifts:
            (y, x), (dx, dy) = _grid(M), self.states.now
            out = _read(out, y + dy, x + dx)
        return self.proj_out(out.flatten(-2) * self.side**-0.5)


class Staircase(nn.Module):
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
        super().__init__()
        _one_of("anchor", anchor, ("edge", "cell"))
        if not isinstance(tilts, list | tuple) or not tilts:
            raise ValueError(f"tilts must be a list of one or more of -1, 0 and 1, not {tilts!r}")
        for tilt in tilts:
            _one_of("a tilt", tilt, (-1, 0, 1))
        self.run, self.rise, self.anchor = _whole("run", run), _whole("rise", rise), anchor
        self.side, self.proj_in, self.proj_out = _projections(n_embd, side)
        self.states, self.n_states = _States(torch.tensor(tilts)), len(tilts)
        self.multiplications = self.side**3

    def forward(self, tokens: Tensor) -> Tensor:
        M = self.proj_in(tokens).unflatten(-1, (self.side, self.side))
        y, x = _grid(M)
        fy, fx = (self.states.now * self.rise * (k // self.run) for k in (y, x))
        out = _read(M, y + fx, x) @ _read(M, y, x - fy)  # with the stairs straightened
        if self.anchor == "cell":
            out = _read(out, y - fx, x + fy)
        return self.proj_out(out.flatten(-2) * self.side**-0.5)


class Local(nn.Module):
    """A matrix product cut down to a cross, about a third of the side long.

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
    ) -> None:
        super().__init__()
        _one_of("move", move, ("result", "arms"))
        self.side, self.proj_in, self.proj_out = _projections(n_embd, side)
        self.states = _States(_rows("offsets", offsets, "(x, y)"))
        self.n_states, self.move = len(offsets), move
        self.reach = round((self.side / 3 - 1) / 2)
        self.multiplications = self.side**2 * (2 * self.reach + 1)

    def forward(self, tokens: Tensor) -> Tensor:
        M = self.proj_in(tokens).unflatten(-1, (self.side, self.side))
        (y, x), (dx, dy) = _grid(M), self.states.now
        if self.move == "arms":
            rows, columns = _read(M, y + dy, x), _read(M, y, x + dx)
        else:
            rows = columns = _read(M, y + dy, x + dx)
        window = range(-self.reach, self.reach + 1)
        out = reduce(torch.add, (rows.roll(-d, -1) * columns.roll(-d, -2) for d in window))
        return self.proj_out(out.flatten(-2) * len(window) ** -0.5)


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


class Queens(nn.Module):
    """A matrix product that keeps only the cells (y, p[y]) of queens that do not attack each other.

    . Q . .      sides=1 masks the left factor:   out[y][x] = M[y][p[y]] M[p[y]][x]
    . . . Q      sides=2 masks both, which leaves only x = p[p[y]].
    Q . . .
    . . Q .      Each block draws p from a pool at every step, unless placement fixes the entry.
    """

    def __init__(
        self, n_embd: int, side: int | None = None, sides: int = 1, placement: int | None = None
    ) -> None:
        super().__init__()
        _one_of("sides", sides, (1, 2))
        self.side, self.proj_in, self.proj_out = _projections(n_embd, side, most=64)
        pool = _queens_pool(_whole("a queens mask's side", self.side, least=4))
        if placement is not None:
            if _whole("placement", placement, least=0) >= len(pool):
                raise ValueError(f"placement must be below {len(pool)}, the size of this pool")
            pool = [pool[placement]]
        self.states = _States(torch.tensor(pool), "random_per_block")
        self.n_states, self.sides = len(pool), sides
        self.multiplications = self.side**2 if sides == 1 else self.side

    def forward(self, tokens: Tensor) -> Tensor:
        M = self.proj_in(tokens).unflatten(-1, (self.side, self.side))
        (y, x), p = _grid(M), self.states.now
        out = _read(M, y, p[y]) * _read(M, p[y], x)
        if self.sides == 2:
            out = out * (x == p[p[y]])
        return self.proj_out(out.flatten(-2))


# To add a layer, write a module that takes n_embd, and name it here.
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


# --------------------------------------------------------------------------- the fused sweep


def _product(factors: Iterable[Tensor]) -> Tensor:
    return reduce(torch.mul, factors)


def _stored(x: Tensor) -> Tensor:
    """x, row by row in memory. Without as_strided the compiler would optimise the copy away."""
    x = x.contiguous()
    return x.as_strided(x.shape, x.stride())


def _copy(x: Tensor) -> Tensor:
    """What a Function returns. contiguous() may copy nothing, and torch 2.11 compiles a Function
    that returns an alias of its own intermediate to a gradient of zero (pytorch issue 180642)."""
    return x.clone(memory_format=torch.contiguous_format)


def _group(keys: Tensor, values: Tensor, n_keys: int, padding: int | Tensor) -> Tensor:
    """A table whose row k lists the values that have key k, and then padding."""
    keys, order = keys.sort(stable=True)
    column = torch.arange(len(keys)) - torch.searchsorted(keys, keys)
    table = torch.empty(n_keys, int(column.max()) + 1, *values.shape[1:], dtype=torch.int32)
    table[:] = padding
    table[keys, column] = values[order].int()
    return table


def _add_rows(x: Tensor, table: Tensor) -> Tensor:
    """The sum of x[index] over the rows of a table. The padding len(x) reads zeros."""
    x = F.pad(x, (0, 0) * (x.dim() - 1) + (0, 1))
    return reduce(torch.add, (x.index_select(0, index) for index in table))


class _AddRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, table: Tensor, inverse: Tensor) -> Tensor:
        ctx.save_for_backward(inverse)
        return _add_rows(x, table)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _add_rows(grad, *ctx.saved_tensors), None, None


class _Gather(nn.Module):
    """y[target] += x[source], along the first axis.

    Both passes read from a table. Autograd's own backward pass would scatter, which compiles to
    slow atomic additions in no fixed order.
    """

    def __init__(self, source: Tensor, target: Tensor, n_in: int, n_out: int) -> None:
        super().__init__()
        table, inverse = _group(target, source, n_out, n_in), _group(source, target, n_in, n_out)
        self.table = nn.Buffer(table.T.contiguous(), persistent=False)
        self.inverse = nn.Buffer(inverse.T.contiguous(), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        return _AddRows.apply(x, self.table, self.inverse)


_Bands = list[tuple[int, int, int]]


def _bands(lengths: list[int], rows: int) -> _Bands:
    """Cut a padded table into (first row, end row, columns in use), to skip most of the padding."""
    return [(a, a + rows, max(lengths[a : a + rows])) for a in range(0, len(lengths), rows)]


def _few_bands(lengths: list[int]) -> _Bands:
    """Each band is one more loop to compile, so cut only where that saves real work."""
    ragged = max(lengths) * len(lengths) > 1.5 * sum(lengths) > 500
    return _bands(lengths, math.ceil(len(lengths) / (3 if ragged else 1)))


class _Polynomial(nn.Module):
    """Adds up terms (w, sweep, line, j, k, ...):  y[sweep, line] += weight[w] h[j] h[k] ...

    Done literally, that gathers and scatters tensors of tokens x terms. Three changes make it fast:

    1. Fold. h[j] h[k] is h[k] h[j], and the sweeps of a simplex need the same products on the same
       line. So each line lists its distinct products once, with one summed coefficient a sweep.
    2. Tokens last. One index then fetches a whole vector of tokens.
    3. Never scatter. The backward pass has its own table, of the products that each h[j] is in.
       Every pass is then "look up, multiply, sum", which torch.compile fuses into one loop, and
       only h is kept between the passes.
    """

    def __init__(self, terms: Tensor) -> None:
        super().__init__()
        weight, sweep, line = terms[:, :3].T
        factors = terms[:, 3:].sort().values
        n_weights, self.sweeps, lines = (int(column.max()) + 1 for column in (weight, sweep, line))
        side, degree = int(factors.max()) + 1, factors.size(1)

        key = reduce(lambda key, factor: key * side + factor, factors.T, line)
        product = key.unique(return_inverse=True)[1]  # of each term, numbered line by line
        example = torch.empty(int(product.max()) + 1, dtype=torch.long)
        example[product] = torch.arange(len(terms))
        line, factors = line[example], factors[example]  # from here on, one row a product

        # (line, product, factor). Padding may read any h, as its coefficient is zero. The factors
        # lie innermost, or the compiler would vectorise over products instead of tokens.
        self.factors = nn.Buffer(_group(line, factors, lines, 0), persistent=False)
        self.lengths = line.bincount().tolist()
        slots = lines * max(self.lengths)
        slot = line * max(self.lengths) + torch.arange(len(line)) - torch.searchsorted(line, line)
        coefficient = slot[product] * self.sweeps + sweep
        self.fold = _Gather(weight, coefficient, n_weights, slots * self.sweeps)

        # (j, use of h[j], [the product's slot, its line, its other factors ...])
        j = factors.T.flatten()
        uses = [torch.column_stack([slot, line, factors.roll(-f, 1)[:, 1:]]) for f in range(degree)]
        padding = torch.tensor([slots] + [0] * degree)
        self.uses = nn.Buffer(_group(j, torch.cat(uses), side, padding), persistent=False)
        self.bands, self.use_bands = _few_bands(self.lengths), _few_bands(j.bincount().tolist())

    def forward(self, h: Tensor, weight: Tensor) -> Tensor:
        """(..., side) -> (..., sweeps * lines)"""
        tokens = _wide(h).reshape(-1, h.size(-1))
        with torch.autocast(h.device.type, enabled=False):
            folded = _stored(self.fold(weight.flatten().to(tokens.dtype)))
            folded = folded.view(*self.factors.shape[:2], self.sweeps)  # (line, product, sweep)
            if torch.compiler.is_compiling():
                tables = self.factors, self.bands, self.uses, self.use_bands
                y = _Fused.apply(tokens, folded, *tables)
            else:  # as many lines at a time as the cache holds, or as keep a GPU busy
                rows = (2**18 if h.is_cpu else 2**26) // (1 + folded.size(1) * len(tokens))
                y = _Banded.apply(tokens, folded, self.factors, _bands(self.lengths, max(rows, 1)))
        return y.view(*h.shape[:-1], y.size(-1)).to(h.dtype)


def _to_blocks(x: Tensor, parts: int) -> Tensor:
    """(token, feature) -> (block, feature, 16 * parts tokens): a block stays in the cache."""
    size = 16 * parts
    return _stored(F.pad(x, (0, 0, 0, -len(x) % size)).unflatten(0, (-1, size)).mT)


def _from_blocks(parts: list[list[Tensor]], tokens: int) -> Tensor:
    """Join the runs of features within each part, then the parts, and undo _to_blocks."""
    x = torch.cat([torch.cat(runs, 1) for runs in parts], 2)
    return _copy(x.mT.flatten(0, 1)[:tokens])


def _times(x: Tensor, h: Tensor, factors: Tensor) -> Tensor:
    """x h[j] h[k] ..., as (block, line, product, token).

    The compiler would store a product of three factors that several sums share. Two it does not.
    """
    values = [h[:, j] for j in factors.unbind(2)]
    return _product([x, *values[2:], _product(values[:2])])


class _Fused(torch.autograd.Function):
    """For torch.compile, which keeps the products in registers and never stores them.

    Sums that share their indices become one loop. With a single sweep there is one sum, so the
    tokens are cut into two parts to share the cost of each look-up.
    """

    @staticmethod
    def forward(
        ctx: Any,
        h: Tensor,
        folded: Tensor,
        factors: Tensor,
        bands: _Bands,
        uses: Tensor,
        use_bands: _Bands,
    ) -> Tensor:
        ctx.bands, ctx.use_bands, ctx.parts = bands, use_bands, 2 if folded.size(2) == 1 else 1
        blocks = _to_blocks(h, ctx.parts)
        ctx.save_for_backward(blocks, folded, factors, uses)
        y = [
            [
                _times(w[a:b, :n, None], part, factors[a:b, :n]).sum(2)
                for w in folded.unbind(2)
                for a, b, n in bands
            ]
            for part in blocks.chunk(ctx.parts, 2)
        ]
        return _from_blocks(y, len(h))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        h, folded, factors, uses = ctx.saved_tensors
        g = _to_blocks(grad, ctx.parts).chunk(folded.size(2), 1)  # one for each sweep
        weights = _stored(F.pad(folded.flatten(0, 1), (0, 0, 0, 1))[uses[..., 0]])

        def d_folded(a: int, b: int, n: int) -> Tensor:
            sums = [_times(gs[:, a:b, None], h, factors[a:b, :n]).sum((0, 3)) for gs in g]
            return F.pad(torch.stack(sums, 2), (0, 0, 0, folded.size(1) - n))

        def d_h(part: slice, a: int, b: int, n: int) -> Tensor:
            line, others = uses[a:b, :n, 1], uses[a:b, :n, 2:]
            sums = [
                _times(w[..., None] * gs[:, line, part], h[..., part], others).sum(2)
                for w, gs in zip(weights[a:b, :n].unbind(2), g)
            ]
            return reduce(torch.add, sums)

        parts = [slice(start, start + 16) for start in range(0, h.size(2), 16)]
        return (
            _from_blocks([[d_h(p, *band) for band in ctx.use_bands] for p in parts], len(grad)),
            torch.cat([d_folded(*band) for band in ctx.bands]),
            *[None] * 4,
        )


class _Banded(torch.autograd.Function):
    """Uncompiled, the products must be stored: so take a few lines at a time, and use bmm."""

    @staticmethod
    def forward(ctx: Any, h: Tensor, folded: Tensor, factors: Tensor, bands: _Bands) -> Tensor:
        h, ctx.bands = h.T.contiguous(), bands  # (feature, token)
        ctx.save_for_backward(h, folded, factors)
        y = [
            folded[a:b, :n].mT @ _product(F.embedding(j, h) for j in factors[a:b, :n].unbind(2))
            for a, b, n in bands
        ]
        return _copy(torch.cat(y).transpose(0, 1).flatten(0, 1).T)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None, None]:
        _refuse_second_derivative()
        h, folded, factors = ctx.saved_tensors
        g = grad.T.contiguous().unflatten(0, (folded.size(2), -1)).transpose(0, 1)
        d_h, d_folded = torch.zeros_like(h), torch.zeros_like(folded)
        for a, b, n in ctx.bands:
            indices = factors[a:b, :n].unbind(2)
            values = [F.embedding(j, h) for j in indices]  # each (line, product, token)
            d_folded[a:b, :n] = _product(values) @ g[a:b].mT
            d_products = folded[a:b, :n] @ g[a:b]
            for f, j in enumerate(indices):
                d_factor = _product([d_products, *values[:f], *values[f + 1 :]])
                d_h.index_add_(0, j.flatten(), d_factor.flatten(0, 1))
        return d_h.T, d_folded, None, None


# --------------------------------------------------------------------------- the transformer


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
    # A kind from FFNS, or a dict of "kind", its options and "rezero", or a list with one of these
    # for each block, in which None removes the layer.
    ffn: str | dict | list | None = "triangle"
    seed: int = 0  # of the states that are drawn by lot

    def __post_init__(self) -> None:
        for name in ("vocab_size", "block_size", "n_layer", "n_head"):
            _whole(name, getattr(self, name))
        _fraction("dropout", self.dropout)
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


def _build_ffn(spec: Any, level: tuple[int, int]) -> tuple[nn.Module | None, bool]:
    """The layer that one entry of GPTConfig.ffn asks for, and whether it has a gain."""
    if spec is None:
        return None, False
    options = dict(spec) if isinstance(spec, dict) else {"kind": spec}
    kind, rezero = options.pop("kind", None), options.pop("rezero", False)
    _one_of("the ffn's kind", kind, FFNS)
    _one_of("rezero", rezero, (False, True))
    known = [*inspect.signature(FFNS[kind]).parameters, "rezero"][1:]
    for name in options:
        _one_of(f"an option of {kind}", name, known)
    if kind == "hex" and level[0] > 0:
        options.setdefault("radius", level[0])
    sized_as = "matrix" if kind in ("staircase", "queens", "local") else kind
    if size := _LEVELS.get(level, {}).get(sized_as):
        options.setdefault("multiplier" if kind == "hex" else "side", size)
    return FFNS[kind](_width(level), **options), rezero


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
        self.gain = nn.Parameter(torch.empty(())) if rezero else None
        self.drop = nn.Dropout(config.dropout)
        self.reset_parameters()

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
        corners = [(0, 0), (1, 0), (0, 1)]
        self.triangles = _read_cells(cells, [(q + a, r + b) for q, r in bases for a, b in corners])
        self.merge = _CellLinear(len(bases), 3 * self.channels, coarse[1], shared=True)
        self.bias = nn.Parameter(torch.empty(len(bases), coarse[1]))
        self.norm = nn.LayerNorm(_width(coarse))
        self.multiplications = (len(bases) - 1) * self.merge.weight.numel()  # merge's repeats
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.bias)

    def forward(self, x: Tensor) -> Tensor:
        cells = _Transpose.apply(x.flatten(0, 1)).unflatten(0, (-1, self.channels))
        merged = self.merge(self.triangles(cells).flatten(0, 1).T)  # (token, coarse features)
        return self.norm(_Transpose.apply(merged.T).unflatten(0, x.shape[:2]) + self.bias.flatten())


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
                if isinstance(module, _States):
                    module.set_step(step, self.config.seed, number)

    def forward(self, idx: Tensor) -> Tensor:
        if idx.size(1) > self.config.block_size:
            raise ValueError(f"{idx.size(1)} tokens exceed block_size {self.config.block_size}")
        positions = torch.arange(idx.size(1), device=idx.device)
        x = self.drop(self.token_embedding(idx) + self.position_embedding(positions))
        for block, bottleneck in zip(self.blocks, self.bottlenecks):
            x = bottleneck(block(x))
        return self.head(self.norm(x))
