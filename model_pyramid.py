"""A GPT whose hidden state is a hexagon that shrinks with depth, like the floors of a pyramid.

         o o o o
        o o o o o          o o o
       o o o o o o        o o o o          o o
      o o o o o o o  ->  o o o o o   ->   o o o
       o o o o o o        o o o o          o o
        o o o o o          o o o
         o o o o
        469 cells        127 cells       37 cells     (far fewer are drawn)
      of 2 channels    of 6 channels  of 16 channels
      blocks 1 and 2   blocks 3 and 4  blocks 5 and 6

A token's features are the channels of all the cells. Between two levels, a bottleneck merges every
three cells into one. Attention is as usual, and the feed-forward layers multiply.

This is section 6 of the n-gon article, which is Simon Strandgaard's "Can square matrices be
replaced by n-gons?" (github.com/neoneye/vibe-coding-lab). The file needs only torch.

    pyramid = GPT(GPTConfig(vocab_size=65, block_size=64, ffn=[None, None] + ["matrix"] * 4))
    flat = GPT(GPTConfig(vocab_size=65, block_size=64, n_embd=184, attn_width=128, ffn="mlp"))
    layer = FFNS["matrix"](384)  # (..., 384) -> (..., 384), with as many weights as a 4× MLP

Where a class has a method called `formula`, that method states its idea. Training runs a faster
form of the same sums, from the end of this file.
"""

import inspect
import itertools
import math
import random
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, lru_cache, reduce
from numbers import Integral
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# ---- The pyramid ----


class Level(NamedTuple):
    """One floor of the pyramid: a hexagon with so many channels in each cell."""

    radius: int
    channels: int

    @property
    def width(self) -> int:
        return _hexagon_size(self.radius) * self.channels


# The n-gon article's three levels, and the size that it gives each family of layers there.
_LEVELS = {
    Level(radius=12, channels=2): dict(triangle=50, square=41, matrix=10, hex=4),
    Level(radius=6, channels=6): dict(triangle=65, square=53, matrix=11, hex=3),
    Level(radius=3, channels=16): dict(triangle=85, square=67, matrix=13, hex=2),
}


class _Bottleneck(nn.Module):
    """Merge every three cells of the fine hexagon into one cell of the coarse hexagon.

         o           The three are (q, r), (q + 1, r) and (q, r + 1), where 3 divides q - r.
        o o  ->  O   Such triangles tile the grid, and form a coarser grid of the same kind.

    One small linear map serves all the triangles. Fine cells that no coarse cell reads are dropped,
    and a cell that is read outside the fine hexagon counts as zero.
    """

    def __init__(self, fine: Level, coarse: Level) -> None:
        super().__init__()
        fine_cells = _hexagon(fine.radius)
        # The triangle at (q, r) becomes the coarse cell (u, v). This is the way back.
        bases = [(u - v, u + 2 * v) for u, v in _hexagon(coarse.radius)]
        triangles = [[(q, r), (q + 1, r), (q, r + 1)] for q, r in bases]
        self.channels = fine.channels
        self.corners = _numbers(fine_cells, triangles)  # (coarse cell, 3)
        self.triangles = _cell_reader(self.corners, len(fine_cells))  # for the fast form
        self.merge = _CellLinear(len(bases), 3 * fine.channels, coarse.channels, shared=True)
        self.bias = nn.Parameter(torch.zeros(len(bases), coarse.channels))
        self.norm = nn.LayerNorm(coarse.width)
        # Studies count each matrix once, but this one is used for every coarse cell.
        self.multiplications = (len(bases) - 1) * self.merge.weight.numel()

    def formula(self, x: Tensor) -> Tensor:
        """(..., fine width) -> (..., coarse width)"""
        n_cells = x.size(-1) // self.channels
        three_cells = _read_cells(x, self.corners, n_cells)  # (..., coarse cell, 3 * channels)
        return F.linear(three_cells, self.merge.weight).flatten(-2)

    def forward(self, x: Tensor) -> Tensor:
        merged = self.formula(x) if _needs_formula(x) else _merge_with_tokens_last(self, x)
        return self.norm(merged + self.bias.flatten())


def _hexagon(radius: int) -> dict[tuple[int, int], int]:
    """Number the cells (q, r) of a hexagon, by q and then r. A hidden state has this order."""
    axis = range(-radius, radius + 1)
    cells = [(q, r) for q in axis for r in axis if abs(q + r) <= radius]
    return {cell: number for number, cell in enumerate(cells)}


def _hexagon_size(radius: int) -> int:
    return 3 * radius * (radius + 1) + 1


def _numbers(cells: dict[tuple[int, int], int], groups: list[list[tuple[int, int]]]) -> Tensor:
    """The numbers of the cells in each group. A cell outside the hexagon gets len(cells)."""
    outside = len(cells)
    numbers = [[cells.get(cell, outside) for cell in group] for group in groups]
    return torch.tensor(numbers, device="cpu")


def _read_cells(x: Tensor, numbers: Tensor, cells: int) -> Tensor:
    """(..., cells * channels) -> (..., group, the channels of the group's cells)"""
    x = x.unflatten(-1, (cells, x.size(-1) // cells))
    x = F.pad(x, (0, 0, 0, 1))  # one more cell, of zeros, stands for all that are outside
    return x[..., numbers.to(x.device), :].flatten(-2)


@dataclass
class GPTConfig:
    """The defaults are the n-gon article's pyramid. Giving n_embd makes the model flat instead."""

    vocab_size: int
    block_size: int
    n_layer: int = 6  # the blocks are shared evenly among the levels
    n_head: int = 4
    n_embd: int | None = None
    levels: list | None = None  # (radius, channels) of each; by default those of _LEVELS
    attn_width: int | None = None  # of all heads together; by default 48, or n_embd if flat
    dropout: float = 0.0
    # The feed-forward layer. Give a name from FFNS below, or a class of your own. For options, give
    # a dict, such as {"kind": "triangle", "side": 50}. A list has one such entry for each block,
    # and None leaves a block without the layer. Every layer accepts two options: "rezero" gives it
    # a learned gain that starts at zero, and "rescale" sets the size at which its features start.
    ffn: str | dict | list | Callable | None = "triangle"
    seed: int = 0  # for the layers that draw a random state at each step
    ffn_init: Literal["own", "model"] = "own"  # model: initialise the FFN's nn.Linear like ours

    def __post_init__(self) -> None:
        _check_config(self)

    @property
    def block_levels(self) -> list[Level]:
        levels = _levels(self)
        return [levels[block * len(levels) // self.n_layer] for block in range(self.n_layer)]


class GPT(nn.Module):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.config = config
        levels = config.block_levels
        next_levels = levels[1:] + levels[-1:]
        ffn_options = _ffn_options(config)  # one entry for each block
        self.token_embedding = nn.Embedding(config.vocab_size, levels[0].width)
        self.position_embedding = nn.Embedding(config.block_size, levels[0].width)
        self.drop = nn.Dropout(config.dropout)
        self.blocks = nn.ModuleList(
            _Block(config, level, options) for level, options in zip(levels, ffn_options)
        )
        self.bottlenecks = nn.ModuleList(  # one follows each block, but most do nothing
            nn.Identity() if fine == coarse else _Bottleneck(fine, coarse)
            for fine, coarse in zip(levels, next_levels)
        )
        self.norm = nn.LayerNorm(levels[-1].width)
        self.head = nn.Linear(levels[-1].width, config.vocab_size, bias=False)
        self.set_step(None)
        for block, level, options in zip(self.blocks, levels, ffn_options):
            if options is not None:
                _rescale_ffn(block, level.width, options.get("rescale", False))

    def forward(self, idx: Tensor) -> Tensor:
        """Token ids (B, T) -> the logits of each next token, (B, T, vocab_size)."""
        if idx.size(1) > self.config.block_size:
            raise ValueError(f"{idx.size(1)} tokens exceed block_size {self.config.block_size}")
        positions = torch.arange(idx.size(1), device=idx.device)
        x = self.drop(self.token_embedding(idx) + self.position_embedding(positions))
        for block, bottleneck in zip(self.blocks, self.bottlenecks):
            x = bottleneck(block(x))
        return self.head(self.norm(x))

    @torch.no_grad()
    def generate(
        self, idx: Tensor, max_new_tokens: int, temperature: float = 1.0, top_k: int | None = None
    ) -> Tensor:
        """Extend the token ids (B, T). Call model.eval() first. Temperature 0 is greedy."""
        if temperature < 0:
            raise ValueError(f"temperature cannot be negative, but is {temperature}")
        for _ in range(max_new_tokens):
            context = idx[:, -self.config.block_size :]
            logits = self(context)[:, -1].float()  # (B, vocab_size)
            k = logits.size(1)
            if top_k:
                k = min(top_k, k)
            logits, ids = logits.topk(k)  # the likeliest token comes first
            # Make the top logit 0, so that dividing cannot give +inf. At temperature 0, all the
            # other logits become hugely negative, so the likeliest token is drawn.
            logits = logits - logits[:, :1]
            probabilities = F.softmax(logits / max(temperature, 1e-30), dim=-1)
            next_ids = ids.gather(1, probabilities.multinomial(1))  # (B, 1)
            idx = torch.cat([idx, next_ids], dim=1)
        return idx

    def set_step(self, step: int | None) -> None:
        """Pass the step number to every layer that has a set_step method. None means evaluation."""
        for number, block in enumerate(self.blocks):
            for module in block.modules():
                set_step = getattr(module, "set_step", None)
                if set_step is not None:
                    set_step(step, self.config.seed, number)


class _Block(nn.Module):
    def __init__(self, config: GPTConfig, level: Level, options: dict[str, Any] | None) -> None:
        super().__init__()
        self.drop = nn.Dropout(config.dropout)
        self.attn_norm = nn.LayerNorm(level.width)
        self.attn = _Attention(config, level.width)
        with _own_random_stream():  # also without an FFN, so that later weights do not shift
            self.ffn: Any = None if options is None else _build_ffn(config, level, options)
        if options is not None:
            self.ffn_norm = nn.LayerNorm(level.width)
        # Two optional numbers can multiply the FFN's output. Both are None by default.
        self.gain = _rezero_gain(options, level.width)  # learned, for the option "rezero"
        self.rescale: Tensor | None  # this only declares the type, and the next line creates it
        self.register_buffer("rescale", None)  # fixed, for the option "rescale"

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.drop(self.attn(self.attn_norm(x)))
        if self.ffn is None:
            return x
        y = self.drop(self.ffn(self.ffn_norm(x)))
        if self.gain is not None:
            y = self.gain * y
        if self.rescale is not None:
            y = self.rescale * y
        return x + y


@contextmanager
def _own_random_stream() -> Iterator[None]:
    """However much is drawn inside this block, the main random stream moves on by one number.

    Each FFN is built in one. So two models that differ only in their FFNs start with all their
    other weights the same, and comparing them is less noisy.
    """
    seed = int(torch.randint(2**31, (), device="cpu"))
    with torch.random.fork_rng(devices=[]):  # this restores the main stream afterwards
        torch.default_generator.manual_seed(seed)
        yield


class _Attention(nn.Module):
    """Attention works at a small width of its own, or it would hold nearly all the weights."""

    def __init__(self, config: GPTConfig, width: int) -> None:
        super().__init__()
        inner_width = _attn_width(config)
        self.n_head = config.n_head
        self.dropout = config.dropout
        self.qkv = nn.Linear(width, 3 * inner_width, bias=False)
        self.proj = nn.Linear(inner_width, width, bias=False)
        self.multiplications = 2 * config.block_size * inner_width

    def forward(self, x: Tensor) -> Tensor:
        heads = self.qkv(x).unflatten(-1, (3, self.n_head, -1))
        q, k, v = (part.transpose(1, 2) for part in heads.unbind(2))  # (B, n_head, T, head size)
        dropout = self.dropout if self.training else 0.0
        y = F.scaled_dot_product_attention(q, k, v, dropout_p=dropout, is_causal=True)
        return self.proj(y.transpose(1, 2).flatten(2))


# ---- The main feed-forward layers. In their formulas, A is proj_in and C is proj_out. ----


class MLP(nn.Module):
    """The usual layer, as in nanoGPT: y = C gelu(Ax)."""

    def __init__(self, n_embd: int, hidden: int | None = None) -> None:
        super().__init__()
        hidden = 4 * n_embd if hidden is None else _whole("hidden", hidden)
        self.proj_in = nn.Linear(n_embd, hidden, bias=False)
        self.proj_out = nn.Linear(hidden, n_embd, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.proj_out(F.gelu(self.proj_in(x)))


class Triangle(nn.Module):
    """A triangle of weights. Each cell has three coordinates, with i + j + k = side - 1.

        i=3     o          h = Ax
        i=2    o o         y0[i] = sum W[i,j,k] h[j] h[k]
        i=1   o o o        y1[j] = sum W[i,j,k] h[i] h[k]
        i=0  o o o o       y2[k] = sum W[i,j,k] h[i] h[j]        y = C [y0 y1 y2]

    The cells that share a coordinate form a line, and a "sweep" adds up each line of one direction.

    layout="wrap" takes i + j + k modulo the side, so that all lines are equally long.
    layout="window" wraps too, but each line adds up only about half of its cells.
    `profile` scales each line by its length: see _PROFILES.
    `strengths` lists scales for the three sweeps. Each training step takes the next entry, or with
    order="random" a random one. Evaluation scales no sweep.
    `heads` is our addition. It cuts h into several small triangles that share W, to save work.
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
        self.heads = _whole("heads", heads, most=4 * n_embd)
        self.side = n = _triangle_side(side, n_embd, layout, heads)
        self.cells, self.masks = _triangle(n, layout)
        self.proj_in = nn.Linear(n_embd, heads * n, bias=False)
        self.weight = nn.Parameter(torch.empty((n, n) if layout == "wrap" else (len(self.cells),)))
        self.sweep = _Polynomial(_triangle_terms, n, layout)  # the fast form of `formula`
        self.proj_out = nn.Linear(heads * 3 * n, n_embd, bias=False)

        line_lengths = self.cells[self.masks[0], 0].bincount().repeat(3)
        self.fan_in = line_lengths.repeat(heads)  # how many products each output adds up
        line_scale = _PROFILES[_one_of("profile", profile, _PROFILES)](line_lengths.double())
        sweep_scale = _strengths(strengths, order).repeat_interleave(n, 1)  # (state, 3 * side)
        self.states = _States((sweep_scale * line_scale).float(), order, line_scale.float())
        self.n_states = len(sweep_scale)
        self.multiplications = 2 * heads * int(self.masks.sum())  # per token, for studies
        self.reset_parameters()

    def formula(self, h: Tensor) -> Tensor:
        """(..., side) -> (..., 3 * side)"""
        i, j, k = self.cells.to(h.device).T  # the coordinates of each cell
        W = self.weight.flatten() * self.masks.to(h.device)  # (sweep, cell); 0 outside a window
        y0 = _sum_by(i, W[0] * h[..., j] * h[..., k], self.side)
        y1 = _sum_by(j, W[1] * h[..., i] * h[..., k], self.side)
        y2 = _sum_by(k, W[2] * h[..., i] * h[..., j], self.side)
        return torch.cat([y0, y1, y2], -1)

    def forward(self, x: Tensor) -> Tensor:
        h = self.proj_in(x).unflatten(-1, (self.heads, self.side))
        y = self.formula(h) if _needs_formula(h) else self.sweep(h, self.weight)
        y = y * self.states(y).to(y.dtype)  # the profile, and this step's strengths
        return self.proj_out(y.flatten(-2))

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=1 / self.side)


def _sum_by(line: Tensor, products: Tensor, lines: int) -> Tensor:
    """(..., cells) -> (..., lines): add up the products of the cells that lie on each line."""
    sums = products.new_zeros(*products.shape[:-1], lines)
    return sums.index_add(-1, line, products)


def _triangle(side: int, layout: str) -> tuple[Tensor, Tensor]:
    """The cells that have a weight, as (cell, 3), and which ones each sweep adds: (sweep, cell)."""
    axis = torch.arange(side, device="cpu")
    i, j = torch.cartesian_prod(axis, axis).T
    k = (side - 1 - i - j) % side
    cells = torch.stack([i, j, k])  # those of the wrapped triangle
    if layout == "window":
        window = side // 2 + 1
        distances = torch.stack([j - i, k - j, i - k])  # each sweep keeps those near zero
        masks = (distances + (window - 1) // 2) % side < window
    elif layout == "wrap":
        masks = torch.ones_like(cells, dtype=torch.bool)
    else:
        masks = (i + j + k == side - 1).expand(3, -1)
    used = masks.any(0)
    return cells.T[used], masks[:, used]


# A line that collects more products has a larger sum. The n-gon article tries scaling each line's
# output by one of these functions of f, the number of its products.
_PROFILES: dict[str, Callable[[Tensor], Tensor]] = {
    "flat": torch.ones_like,
    "lowered": lambda f: f**-0.5,
    "lowered_mean1": lambda f: f**-0.5 / (f**-0.5).mean(),
    "reversed": lambda f: (f / f.max()) ** 0.5,
    "reversed_mean1": lambda f: f**0.5 / (f**0.5).mean(),
}


class Matrix(nn.Module):
    """Read Ax as a square matrix M, and multiply it by itself: y = C (M @ M) / sqrt(side).

        . . | .
        - - o -      out[y][x] = row y of M, times column x of M
        . . | .

    An offset (dx, dy) takes row y + dy and column x + dx instead. Each training step takes the next
    entry of `offsets`, and evaluation takes the first.
    """

    def __init__(
        self, n_embd: int, side: int | None = None, offsets: Sequence[Sequence[int]] = ((0, 0),)
    ) -> None:
        super().__init__()
        self.side = m = _matrix_side(side, n_embd)
        self.proj_in = nn.Linear(n_embd, m * m, bias=False)
        self.proj_out = nn.Linear(m * m, n_embd, bias=False)
        self.states = _States(_rows("offsets", offsets, "(x, y)"))
        self.shifts = bool(self.states.table.any())
        self.multiplications = m**3

    def forward(self, tokens: Tensor) -> Tensor:
        M = self.proj_in(tokens).unflatten(-1, (self.side, self.side))
        out = M @ M
        if self.shifts:
            y, x = _grid(M)
            dx, dy = self.states(M)
            out = _read(out, y + dy, x + dx)
        return self.proj_out(out.flatten(-2) * self.side**-0.5)

    @property
    def n_states(self) -> int:
        return len(self.states.table)


def _grid(M: Tensor) -> tuple[Tensor, Tensor]:
    """The row y and the column x of every cell."""
    axis = torch.arange(M.size(-1), device=M.device)
    return axis[:, None], axis[None, :]


def _read(M: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """M[..., rows, columns], wrapping at the edges. We use gather for its quick backward pass."""
    m = M.size(-1)
    index = (rows % m) * m + columns % m
    picked = M.flatten(-2).gather(-1, index.flatten().expand(*M.shape[:-2], -1))
    return picked.unflatten(-1, index.shape)


# ---- Variants of the matrix product ----


class Staircase(Matrix):
    """A matrix product whose rows and columns are stairs, to see whether their direction matters.

        o o . . . .      f(k) = tilt * rise * (k // run)
        . . o o . .      out[y][x] = sum over k of M[y + f(k)][k] M[k][x - f(k)] / sqrt(side)
        . . . . o o

    anchor="cell" slides both paths until they pass through the cell that they compute.
    Each training step takes the next entry of `tilts`, and evaluation takes the first.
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
        if not isinstance(tilts, list | tuple) or not tilts:
            raise ValueError(f"tilts must be a list of one or more of -1, 0 and 1, not {tilts!r}")
        for tilt in tilts:
            _one_of("a tilt", tilt, (-1, 0, 1))
        self.run = _whole("run", run)
        self.rise = _whole("rise", rise)
        self.anchor = _one_of("anchor", anchor, ("edge", "cell"))
        self.states = _States(torch.tensor(tilts, device="cpu"))

    def forward(self, tokens: Tensor) -> Tensor:
        M = self.proj_in(tokens).unflatten(-1, (self.side, self.side))
        y, x = _grid(M)
        tilt = self.states(M)
        fy = tilt * self.rise * (y // self.run)
        fx = tilt * self.rise * (x // self.run)
        out = _read(M, y + fx, x) @ _read(M, y, x - fy)  # reading M so straightens the stairs
        if self.anchor == "cell":
            out = _read(out, y - fx, x + fy)
        return self.proj_out(out.flatten(-2) * self.side**-0.5)


class Local(Matrix):
    """A matrix product cut down to a short cross, to see whether the far cells are needed.

        . | . .      out[y][x] = sum over |d| <= reach of M[y][x + d] M[y + d][x]
        - o - .                  / sqrt(2 reach + 1)
        . | . .

    By default the cross is about a third as long as the side. An offset (dx, dy) moves the whole
    cross. With move="arms" it takes the two arms from row y + dy and column x + dx instead.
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
        if reach is None:
            reach = round((self.side / 3 - 1) / 2)
        self.move = _one_of("move", move, ("result", "arms"))
        self.reach = _whole("reach", reach, least=0)
        if 2 * reach >= self.side:
            raise ValueError(f"reach must be below half of the side, {self.side}, not {reach}")
        self.multiplications = self.side**2 * (2 * reach + 1)

    def formula(self, M: Tensor) -> Tensor:
        """(..., side, side) -> (..., side * side)"""
        y, x = _grid(M)
        dx, dy = self.states(M)
        window = range(-self.reach, self.reach + 1)
        out = torch.zeros_like(M)
        for d in window:
            if self.move == "arms":
                out = out + _read(M, y + dy, x + d) * _read(M, y + d, x + dx)
            else:
                out = out + _read(M, y + dy, x + dx + d) * _read(M, y + dy + d, x + dx)
        return out.flatten(-2) / math.sqrt(len(window))

    def forward(self, tokens: Tensor) -> Tensor:
        M = self.proj_in(tokens).unflatten(-1, (self.side, self.side))
        out = self.formula(M) if _needs_formula(M) else _cross_with_tokens_last(self, M)
        return self.proj_out(out).view(tokens.shape)


class Queens(Matrix):
    """A matrix product with one cell left in each row and column, to see how sparse it can be.

        . Q . .      The cells (y, p[y]) are those of chess queens that do not attack each other.
        . . . Q
        Q . . .      sides=1 masks the left factor:   out[y][x] = M[y][p[y]] M[p[y]][x]
        . . Q .      sides=2 masks both factors, which leaves only x = p[p[y]].

    At every step, each block draws p from a pool of placements. `placement` fixes one of them.
    """

    def __init__(
        self, n_embd: int, side: int | None = None, sides: int = 1, placement: int | None = None
    ) -> None:
        side = _matrix_side(side, n_embd, most=64)
        super().__init__(n_embd, side)
        self.sides = _one_of("sides", sides, (1, 2))
        pool = _queens_pool(_whole("a queens mask's side", side, least=4))
        if placement is not None:
            _whole("placement", placement, least=0, most=len(pool) - 1)
            pool = [pool[placement]]
        self.states = _States(torch.tensor(pool, device="cpu"), "random_per_block")
        self.multiplications = side**2 if sides == 1 else side

    def forward(self, tokens: Tensor) -> Tensor:
        M = self.proj_in(tokens).unflatten(-1, (self.side, self.side))
        y, x = _grid(M)
        p = self.states(M)
        out = _read(M, y, p[y]) * _read(M, p[y], x)
        if self.sides == 2:
            out = out * (x == p[p[y]])
        return self.proj_out(out.flatten(-2))


@cache
def _queens_pool(side: int) -> list[tuple[int, ...]]:
    """At least 200 placements that together cover every cell. Below side 9, all that there are.

    Checkpoints do not store the pool, so this search must always give the same one.
    """
    if side < 9:
        return [p for p in itertools.permutations(range(side)) if _shares_no_diagonal(p)]
    rng = random.Random(side)
    pool: set[tuple[int, ...]] = set()
    uncovered = set(itertools.product(range(side), repeat=2))
    while uncovered or len(pool) < 200:
        y, x = min(uncovered) if uncovered else (rng.randrange(side), rng.randrange(side))
        placement = _try_queens(side, y, x, rng)
        if placement:
            pool.add(placement)
            uncovered -= set(enumerate(placement))
    return rng.sample(sorted(pool), len(pool))


def _shares_no_diagonal(columns: tuple[int, ...]) -> bool:
    rising = {x + y for y, x in enumerate(columns)}
    falling = {x - y for y, x in enumerate(columns)}
    return len(rising) == len(falling) == len(columns)


def _try_queens(side: int, y: int, x: int, rng: random.Random) -> tuple[int, ...] | None:
    """Put a queen on (y, x), and the others on random free cells. Returns None at a dead end."""
    free = {row: set(range(side)) for row in range(side)}
    columns = [0] * side
    while True:
        columns[y] = x
        del free[y]
        if not free:
            return tuple(columns)
        for row, cells in free.items():
            cells -= {x, x + row - y, x - row + y}  # those that the new queen attacks
        y = min(free, key=lambda row: len(free[row]))  # the row with the fewest choices is next
        if not free[y]:
            return None
        x = rng.choice(sorted(free[y]))


# ---- Two more shapes ----


class Square(nn.Module):
    """The wrapped triangle with a fourth direction, l = i - j (mod side), to see if more is better.

        \\ | /      y0[i] = sum W[i,j] h[j] h[k] h[l], and likewise y1[j], y2[k] and y3[l]
        - o -
        / | \\      product="pairs" has (h[j] h[k] + h[j] h[l] + h[k] h[l]) / sqrt(3) instead.

    The side is odd, so that two lines of different directions cross in exactly one cell.
    """

    sweeps = 4

    def __init__(
        self, n_embd: int, side: int | None = None, product: str = "triple", heads: int = 1
    ) -> None:
        super().__init__()
        self.product = _one_of("product", product, ("triple", "pairs"))
        self.heads = _whole("heads", heads, most=4 * n_embd)
        self.side = n = _square_side(side, n_embd, heads)
        self.scale = 1.0 if product == "triple" else 3**-0.5
        self.cells = _square(n)
        self.proj_in = nn.Linear(n_embd, heads * n, bias=False)
        self.weight = nn.Parameter(torch.empty(n, n))
        self.sweep = _Polynomial(_square_terms, n, 3 if product == "triple" else 2)
        self.proj_out = nn.Linear(heads * 4 * n, n_embd, bias=False)
        self.multiplications = (12 if product == "triple" else 16) * heads * n * n
        self.reset_parameters()

    def formula(self, h: Tensor) -> Tensor:
        """(..., side) -> (..., 4 * side)"""
        W = self.scale * self.weight.flatten()
        lines = self.cells.to(h.device).unbind(1)  # i, j, k and l of each cell
        y = []
        for sweep, line in enumerate(lines):
            other_lines = lines[:sweep] + lines[sweep + 1 :]
            a, b, c = (h[..., other] for other in other_lines)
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
    """The coordinates i, j, k and l of each cell: (cell, 4)."""
    cells, _ = _triangle(side, "wrap")
    i, j, _ = cells.T
    return torch.column_stack([cells, (i - j) % side])


class Hex(nn.Module):
    """A small SwiGLU in every cell. It is the only layer that uses the hexagon's geometry.

         o o        a, b = A[cell] (the channels of the cell and its 6 neighbours) + bias[cell]
        o x o       y[cell] = C[cell] (silu(a) * b)
         o o        a and b each have multiplier × channels features.

    shared=True uses one A and one C for all the cells.
    normalize=True makes up for the neighbours that a cell on the rim lacks.
    The n-gon article's own layer has start="normal", which initialises A and C as N(0, 1 / fan-in),
    and bias="after", which adds the bias to y instead.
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
        self.normalize = _one_of("normalize", normalize, (False, True))
        self.start = _one_of("start", start, ("uniform", "normal"))
        self.bias_first = _one_of("bias", bias, ("before", "after")) == "before"
        cells = _hexagon(_radius(radius, n_embd))
        channels = n_embd // len(cells)
        hidden = _whole("multiplier", multiplier) * channels
        self._lay_out(cells, hidden)
        self.proj_in = _CellLinear(len(cells), 7 * channels, 2 * hidden, shared)
        self.bias = nn.Parameter(
            torch.empty(len(cells), 2 * hidden if self.bias_first else channels)
        )
        self.proj_out = _CellLinear(len(cells), hidden, channels, shared)
        self.multiplications = len(cells) * hidden
        if shared:  # studies count each matrix once, but A and C are then used for every cell
            self.multiplications += (len(cells) - 1) * 15 * channels * hidden
        self.reset_parameters()

    def formula(self, x: Tensor) -> Tensor:
        near = _read_cells(x, self.near, len(self.bias))  # (..., cell, 7 * channels)
        h = torch.einsum("coi,...ci->...co", self.proj_in.by_cell(), near)  # each cell's own A
        h = h * self.rim_scale(h).to(h.dtype)
        if self.bias_first:
            h = h + self.bias
        a, b = h.chunk(2, dim=-1)
        gated = (F.silu(a) * b).reshape(-1, len(self.rings))  # (token, cell and feature)
        return self.proj_out(gated).reshape(x.shape)

    def forward(self, x: Tensor) -> Tensor:
        y = self.formula(x) if _needs_formula(x) else _hex_with_tokens_last(self, x)
        return y if self.bias_first else y + self.bias.flatten().to(y.dtype)

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.bias)
        if self.start == "normal":
            for projection in (self.proj_in, self.proj_out):
                nn.init.normal_(projection.weight, std=projection.in_features**-0.5)

    def _lay_out(self, cells: dict[tuple[int, int], int], hidden: int) -> None:
        moves = [(0, 0), (1, 0), (0, 1), (-1, 1), (-1, 0), (0, -1), (1, -1)]
        neighbourhoods = [[(q + dq, r + dr) for dq, dr in moves] for q, r in cells]
        self.near = _numbers(cells, neighbourhoods)  # (cell, 7)
        self.neighbours = _cell_reader(self.near, len(cells))  # for the fast form
        rings = torch.tensor([max(abs(q), abs(r), abs(q + r)) for q, r in cells], device="cpu")
        self.rings = rings.repeat_interleave(hidden)  # the ring of each feature that C reads
        present = (self.near < len(cells)).sum(1, keepdim=True)  # 7, but fewer on the rim
        scale = (7 / present.double()) ** 0.5 if self.normalize else torch.ones_like(present)
        self.rim_scale = _Table(scale.float())


class _CellLinear(nn.Linear):
    """A small linear map in each cell: (token, cells * n_in) -> (token, cells * n_out)."""

    def __init__(self, cells: int, n_in: int, n_out: int, shared: bool) -> None:
        _one_of("shared", shared, (False, True))
        super().__init__(n_in, n_out if shared else cells * n_out, bias=False)
        self.cells = cells
        self.n_out = n_out
        self.alpha: Tensor | None
        self.register_buffer("alpha", None)  # fixed, for the option "rescale"

    def by_cell(self) -> Tensor:
        """(cell, n_out, n_in)"""
        return self.weight.unflatten(0, (-1, self.n_out)).expand(self.cells, -1, -1)

    def forward(self, x: Tensor) -> Tensor:
        if self.alpha is not None:
            x = self.alpha * x
        if _needs_formula(x):
            inputs = x.unflatten(1, (self.cells, self.in_features))
            return torch.einsum("coi,tci->tco", self.by_cell(), inputs).flatten(1)
        inputs = x.T.unflatten(0, (self.cells, self.in_features))  # (cell, n_in, token)
        return (self.by_cell() @ inputs).flatten(0, 1).T


# Every kind of layer, by name. Each takes n_embd, and then its options. Add your own here.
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


# ---- Layers that change with the training step ----


class _States(nn.Module):
    """A table with a row for each state that a layer can be in, and the row that is now in use.

    That row is a tensor, so that a new step never makes torch.compile start again. It depends only
    on the arguments of set_step, so that evaluating or resuming cannot change the order of states.
    """

    def __init__(self, table: Tensor, order: str = "cycle", resting: Tensor | None = None) -> None:
        super().__init__()
        self.table = table
        self.order = order
        self.resting = table[0] if resting is None else resting  # the row for evaluation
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
        # On Apple's GPUs, a copy that is not waited for is safe only if the row is contiguous.
        self.now.copy_(row, non_blocking=True)


def set_step(model: nn.Module, step: int | None, seed: int = 0) -> None:
    """What GPT.set_step does, for these layers inside a model of your own."""
    all_states = [module for module in model.modules() if isinstance(module, _States)]
    for number, states in enumerate(all_states):
        states.set_step(step, seed, number)


# ---- Options that work with any layer ----


def _rezero_gain(options: dict[str, Any] | None, n_embd: int) -> nn.Parameter | None:
    """The option "rezero": a learned gain that starts at zero (Bachlechner et al. 2020).

    The FFN is then switched off at first, and the model can learn how much of it to use.
    """
    rezero = options.get("rezero", False) if options else False
    if rezero == "channel":
        return nn.Parameter(torch.zeros(n_embd))
    if rezero not in (True, False):
        raise ValueError(f"rezero must be True, False or 'channel', not {rezero!r}")
    return nn.Parameter(torch.zeros(())) if rezero else None


@torch.no_grad()
def _rescale_ffn(block: Any, n_embd: int, relative_size: float) -> None:
    """The option "rescale": give a block's FFN a fixed multiplier, which a checkpoint stores.

    A layer's initial scale can move its loss as much as its formula does. So we run the layer on
    random input, and measure the size of its hidden features, which are what proj_out reads. The
    multiplier makes them as large as a GELU's output, times `relative_size`.
    """
    if relative_size is False:  # False turns the option off, and True counts as 1
        return
    if not isinstance(relative_size, int | float) or not 0 < relative_size < math.inf:
        raise ValueError(f"rescale must be True, False or a number above 0, not {relative_size!r}")
    x = torch.randn(32, 8, n_embd)
    gelu_features = F.gelu(nn.Linear(n_embd, n_embd)(x))  # any hidden size gives the same answer
    wanted = relative_size * _root_mean_square([gelu_features])
    features, output = _run_once(block.ffn, x)
    measured = _root_mean_square(features or [output])
    # Values that are all zero have no size to match, so then we use relative_size itself.
    multiplier = torch.where(measured > 0, wanted / measured, float(relative_size))

    linears = {name for name, part in block.ffn.named_modules() if isinstance(part, nn.Linear)}
    has_usual_form = features and linears == {"proj_in", "proj_out"}
    if has_usual_form and type(block.ffn.proj_out) is _CellLinear:
        block.ffn.proj_out.alpha = nn.Buffer(multiplier)
    elif has_usual_form and type(block.ffn.proj_out) is nn.Linear:
        block.ffn.proj_out = _Rescaled(block.ffn.proj_out, multiplier)
    else:  # the block will multiply the layer's output
        block.rescale = nn.Buffer(multiplier)


def _run_once(layer: nn.Module, x: Tensor) -> tuple[list[Tensor], Tensor]:
    """Return the input of each part that is named proj_out, and the layer's output."""
    inputs: list[Tensor] = []
    with ExitStack() as hooks:  # they are removed when this block ends
        for name, part in layer.named_modules():
            if name.endswith("proj_out"):
                hook = part.register_forward_pre_hook(lambda _, args: inputs.extend(args))
                hooks.enter_context(hook)
        output = layer.eval()(x)
    layer.train()
    return inputs, output


def _root_mean_square(tensors: list[Tensor]) -> Tensor:
    values = torch.cat([tensor.flatten() for tensor in tensors])
    return values.abs().square().mean().sqrt()


class _Rescaled(nn.Linear):
    """A linear layer whose input is first multiplied by the fixed number `alpha`."""

    def __init__(self, linear: nn.Linear, alpha: Tensor) -> None:
        # device="meta" makes placeholder weights, which we then replace with those of `linear`.
        super().__init__(linear.in_features, linear.out_features, device="meta")
        self.weight = linear.weight
        self.bias = linear.bias
        self.alpha = nn.Buffer(alpha)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(self.alpha * x)


@torch.no_grad()
def match_scale(layer: Any, host_ffn: nn.Module, n_embd: int, x: Tensor | None = None) -> nn.Module:
    """Prepare one of our layers to replace `host_ffn`, the FFN of another model.

    We scale the new layer's weights, so that its output is as large as the old FFN's. Both are
    measured on `x`, which by default is standard normal, like an untrained LayerNorm's output.
    """
    old_weight = next(host_ffn.parameters())
    layer.to(old_weight)  # the same device and precision
    if old_weight.is_meta:  # meta weights have no values, so there is nothing to measure
        return layer
    if x is None:
        x = torch.randn(1, 64, n_embd)
    was_training = host_ffn.training
    host_ffn.eval()  # dropout would make its output look larger
    # We take the median over the tokens, because a few can be far larger than the rest.
    old_size = host_ffn(x.to(old_weight)).std(-1).median()
    new_size = layer(x.to(old_weight)).std(-1).median()
    host_ffn.train(was_training)

    # The output is linear in proj_out, and also in a shape's own weights. Those are what we scale,
    # unless the old layer starts at zero: then proj_out is zeroed, as it is in the old layer.
    weight = layer.proj_out.weight
    if hasattr(layer, "weight") and old_size > 0:
        weight = layer.weight
    scaled = weight * (old_size / new_size)
    if not (0 < new_size < math.inf and scaled.isfinite().all()):
        sizes = f"the new layer's output has size {new_size:g}, and the old one's {old_size:g}"
        raise ValueError(f"cannot match the scales: {sizes}; use the new layer as it is")
    weight.copy_(scaled)
    return layer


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
        h = h * layer.rim_scale(h).to(h.dtype)[..., None]
    if layer.bias_first:
        h = h + layer.bias[..., None].to(h.dtype)
    a, b = h.chunk(2, dim=1)
    y = layer.proj_out((F.silu(a) * b).flatten(0, 1).T)
    return _Transpose.apply(y.T).view(x.shape)


def _cross_with_tokens_last(layer: Local, M: Tensor) -> Tensor:
    """With the tokens last in memory, each step along the cross is one roll of whole vectors."""
    y, x = _grid(M)
    dx, dy = layer.states(M)
    if layer.move == "arms":
        shifted = _read(M, y + dy, x), _read(M, y, x + dx)
        rows, columns = map(_tokens_last, shifted)
    elif layer.shifts:
        rows = columns = _tokens_last(_read(M, y + dy, x + dx))
    else:
        rows = columns = _tokens_last(M)
    window = range(-layer.reach, layer.reach + 1)
    out = reduce(torch.add, (rows.roll(-d, 1) * columns.roll(-d, 0) for d in window))
    return (out * len(window) ** -0.5).flatten(0, 1).T  # (token, side * side)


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
    return _Transpose.apply(flat).unflatten(0, x.shape[-2:])


class _Transpose(torch.autograd.Function):
    """x.T, really stored so, in both passes."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return _copy(_stored(x.T))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return _stored(_stored(grad).T)


# ---- The fast form of a sweep ----


class _Polynomial(nn.Module):
    """Any sweep, from a list of its terms. The term (w, sweep, line, j, k, ...) stands for

        y[sweep, line] += weight[w] h[j] h[k] ...

    The plain formula builds tensors with an entry for every token and term. We save that in 3 ways:

    1. Folding. h[j] h[k] equals h[k] h[j], and a shape's sweeps need the same products on the same
       line. So each line lists its distinct products once, with one coefficient for each sweep.
    2. Tokens go last in memory, so that one index fetches a whole vector of tokens.
    3. Nothing is scattered. The backward pass has its own table, of the products that use each
       h[j]. So every pass only looks up, multiplies and sums, which torch.compile makes one loop.
    """

    def __init__(self, list_terms: Callable[..., Tensor], *shape: Any) -> None:
        super().__init__()
        fold, factors, self.lengths, uses, self.use_lengths = _sweep_tables(list_terms, *shape)
        self.fold = _Gather(*fold)
        self.factors = _Table(factors)
        self.uses = _Table(uses)
        self.kept: tuple[Tensor, list] | None = None  # decode's last weights, and their tables

    def forward(self, h: Tensor, weight: Tensor) -> Tensor:
        """(..., side) -> (..., sweeps * lines)"""
        tokens = _wide(h).reshape(-1, h.size(-1))
        weight = weight.flatten().to(tokens.dtype)
        factors = self.factors(h)
        with torch.autocast(h.device.type, enabled=False):
            if torch.compiler.is_compiling():
                bands = [_few_bands(n, tokens) for n in (self.lengths, self.use_lengths)]
                y = _Fused.apply(tokens, self.folded(weight), factors, self.uses(h), bands)
            elif len(tokens) == 1 and h.is_cpu and not torch.is_grad_enabled():
                y = self.decode(tokens[0], weight)
            else:
                # Take as many lines at a time as a CPU's cache holds, or as keep a GPU busy.
                most_products = 2**18 if h.is_cpu else 2**26
                rows = max(most_products // (factors.size(1) * len(tokens)), 1)
                y = _Banded.apply(tokens, self.folded(weight), factors, _bands(self.lengths, rows))
        return y.view(*h.shape[:-1], y.size(-1)).to(h.dtype)

    def folded(self, weight: Tensor) -> Tensor:
        """The coefficients, as (line, product, sweep)."""
        return _stored(self.fold(weight)).view(len(self.lengths), max(self.lengths), -1)

    def decode(self, h: Tensor, weight: Tensor) -> Tensor:
        """One token. Folding would be most of the work, so we keep it until a weight changes."""
        if self.kept is None or self.kept[0].dtype != h.dtype or not self.kept[0].equal(weight):
            folded = self.folded(weight).mT  # (line, sweep, product)
            factors = self.factors(h).permute(2, 0, 1)  # (factor, line, product)
            bands = _few_bands(self.lengths, h)
            tables = [(_copy(folded[a:b, :, :n]), _copy(factors[:, a:b, :n])) for a, b, n in bands]
            self.kept = weight.clone(), tables
        y = []
        for folded, factors in self.kept[1]:
            products = _product(h.index_select(0, j) for j in factors.flatten(1))
            y.append(products.view(len(folded), 1, -1) @ folded.mT)  # (line, 1, sweep)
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
        fold = _fold(terms, slot[product], slots)
        uses = _uses(slot, line, factors, slots)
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
    """Cut a padded table into bands of rows, so that most of its padding can be skipped.

    Each band is (a, b, n): it runs from row a to row b, and its longest row has n entries.
    """
    return [(a, a + rows, max(lengths[a : a + rows])) for a in range(0, len(lengths), rows)]


def _few_bands(lengths: list[int], tokens: Tensor) -> _Bands:
    """Each band is one more loop to compile, so cut only where that saves real work."""
    padded = max(lengths) * len(lengths)
    is_mostly_padding = padded > 1.5 * sum(lengths)
    is_large = 1.5 * sum(lengths) > 500
    count = 3 if is_mostly_padding and is_large else 1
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
        y = []
        for part in blocks.chunk(ctx.parts, 2):
            sums = []
            for w in folded.unbind(2):  # the coefficients of one sweep
                for a, b, n in ctx.bands:
                    sums.append(_times(w[a:b, :n, None], part, factors[a:b, :n]).sum(2))
            y.append(sums)
        return _from_blocks(y, len(h))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        h, folded, factors, uses = ctx.saved_tensors
        g = _to_blocks(grad, ctx.parts).chunk(folded.size(2), 1)  # one for each sweep
        weights = _stored(F.pad(folded.flatten(0, 1), (0, 0, 0, 1))[uses[..., 0]])
        # We sum 16 blocks at a time where that divides evenly, so that they stay in the cache.
        run = len(h) if len(h) % 16 else 16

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
        ctx.bands = bands
        h = h.T.contiguous()  # (feature, token)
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


# ---- The tables that the fast forms look things up in ----


def _needs_formula(x: Tensor) -> bool:
    """Whether the fast forms cannot run. They need an ordinary pass over some real tokens."""
    transformed = torch._C._are_functorch_transforms_active()  # torch.func's grad, vmap, jvp ...
    # In torch 2.10 and 2.11, is_exporting() is true under torch.compile too, and its flag is not.
    exporting = getattr(torch.compiler, "_is_exporting_flag", torch.compiler.is_exporting())
    return transformed or exporting or x.is_meta or x.numel() == 0


class _Table(nn.Module):
    """A tensor that follows from a layer's arguments. Calling table(x) gives it on x's device.

    It is not a buffer, because a loader that builds a model on the meta device, as from_pretrained
    does, would leave a buffer uninitialised. It is never float64, which Apple's GPUs lack.
    """

    def __init__(self, values: Tensor) -> None:
        super().__init__()
        self.values = values

    def _apply(self, move: Callable, recurse: bool = True) -> Any:
        """Torch calls this in .to(). We follow to the new device, but keep our own dtype."""
        moved = move(torch.empty(1, device=self.values.device))
        self(moved)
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
    """x, stored row by row. Without as_strided, the compiler would optimise this copy away."""
    x = x.contiguous()
    return x.as_strided(x.shape, x.stride())


def _copy(x: Tensor) -> Tensor:
    """A real copy, for an autograd Function to return. contiguous() may copy nothing.

    If a Function returns an alias of one of its own intermediates, torch 2.11 compiles its gradient
    to zero.
    """
    return x.clone(memory_format=torch.contiguous_format)


def _wide(x: Tensor) -> Tensor:
    """x in at least float32. Long sums of products need that precision, and so do FFTs."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


# ---- Reading and checking arguments ----


_BLOCK_OPTIONS = "kind", "rezero", "rescale"  # any other option is passed on to the layer


def _ffn_options(config: GPTConfig) -> list[dict[str, Any] | None]:
    """config.ffn in one form: for each block, a dict of its layer's options, or None."""
    entries: Any = config.ffn
    if not isinstance(entries, list | tuple):
        entries = [entries] * config.n_layer
    options = []
    for entry in entries:
        if entry is None or isinstance(entry, dict):
            options.append(entry)
        else:
            options.append({"kind": entry})
    return options


def _build_ffn(config: GPTConfig, level: Level, options: dict[str, Any]) -> nn.Module:
    make: Any = options.get("kind")
    own_options = {name: options[name] for name in options if name not in _BLOCK_OPTIONS}
    if not callable(make):
        _check_kind(make, own_options)
        own_options = _default_sizes(make, level, own_options.get("heads", 1)) | own_options
        make = FFNS[make]
    layer = make(level.width, **own_options)
    if not isinstance(layer, nn.Module):
        raise ValueError(f"an ffn must give an nn.Module, not {type(layer).__name__}")
    if config.ffn_init == "model":
        for part in layer.modules():
            if isinstance(part, nn.Linear):
                nn.Linear.reset_parameters(part)  # this model uses torch's default
    return layer


def _default_sizes(kind: str, level: Level, heads: int) -> dict[str, int]:
    """On the n-gon article's own levels, a layer's size defaults to the one in the article."""
    sizes = {}
    if kind == "hex" and level.radius > 0:
        sizes["radius"] = level.radius
    family = "matrix" if kind in ("staircase", "queens", "local") else kind
    size = _LEVELS.get(level, {}).get(family)
    if size and heads == 1:
        sizes["multiplier" if kind == "hex" else "side"] = size
    return sizes


def _check_kind(kind: Any, options: dict[str, Any]) -> None:
    _one_of("the ffn's kind", kind, FFNS)
    _, *own_options = inspect.signature(FFNS[kind]).parameters  # the first is n_embd
    for name in options:
        _one_of(f"an option of {kind}", name, [*own_options, "rezero", "rescale"])


def _levels(config: GPTConfig) -> list[Level]:
    if config.n_embd is not None:  # a flat model has one level, of one cell
        return [Level(0, _whole("n_embd", config.n_embd))]
    if config.levels is None:
        return list(_LEVELS)
    rows = _rows("levels", config.levels, "(radius, channels)").tolist()
    if max(radius for radius, _ in rows) > 64:
        raise ValueError(f"levels are (radius, channels), with radii up to 64, not {config.levels}")
    return [Level(_whole("a radius", r, least=0), _whole("channels", c)) for r, c in rows]


def _attn_width(config: GPTConfig) -> int:
    if config.attn_width is None:
        return config.n_embd or 48
    return _whole("attn_width", config.attn_width)


def _check_config(config: GPTConfig) -> None:
    for name in ("vocab_size", "block_size", "n_layer", "n_head"):
        _whole(name, getattr(config, name))
    if type(config.dropout) not in (int, float) or not 0 <= config.dropout <= 1:
        raise ValueError(f"dropout must be a number from 0 to 1, not {config.dropout!r}")
    if config.n_embd is not None and config.levels is not None:
        raise ValueError("give n_embd for a flat model or levels for a pyramid, not both")
    if len(_levels(config)) > config.n_layer:
        raise ValueError(
            f"n_layer ({config.n_layer}) is below the number of levels; n_embd makes a flat model"
        )
    if _attn_width(config) % config.n_head:
        raise ValueError(f"n_head ({config.n_head}) must divide attn_width ({_attn_width(config)})")
    _one_of("ffn_init", config.ffn_init, ("own", "model"))
    if isinstance(config.ffn, list | tuple) and len(config.ffn) != config.n_layer:
        raise ValueError(f"ffn lists {len(config.ffn)} layers for {config.n_layer} blocks")


def _triangle_side(side: int | None, n_embd: int, layout: str, heads: int) -> int:
    def weights(n: int) -> int:
        # The window leaves about one cell in 16 unused.
        cells = {"open": n * (n + 1) // 2, "wrap": n * n, "window": 15 * n * n // 16}
        return 4 * n_embd * heads * n + cells[layout]

    _one_of("layout", layout, ("open", "wrap", "window"))
    return _side(side, n_embd, weights, most=2048)


def _strengths(strengths: Any, order: str) -> Tensor:
    table = _rows("strengths", strengths, "(a, b, c)", (int, float)).float()
    _one_of("order", order, ("cycle", "random"))
    if order == "random" and len(table) == 1:
        raise ValueError("order='random' needs several strengths to choose from")
    return table


def _square_side(side: int | None, n_embd: int, heads: int) -> int:
    n = _side(side, n_embd, lambda n: 5 * n_embd * heads * n + n * n, most=1023)
    if side is not None and side % 2 == 0:
        raise ValueError(f"a square's side must be odd, not {side}")
    return n if n % 2 else n - 1


def _side(side: int | None, n_embd: int, weights: Callable[[int], int], most: int) -> int:
    """Check a side. If none is given, take the largest with a 4× MLP's weights, or 0.5% more."""
    if side is None:
        side = next(n for n in itertools.count(1) if weights(n + 1) > 1.005 * 8 * n_embd**2)
    return _whole("side", side, most=most)


def _matrix_side(side: int | None, n_embd: int, most: int = 256) -> int:
    return _side(side, n_embd, lambda m: 2 * n_embd * m * m, most)


def _radius(radius: int | None, n_embd: int) -> int:
    """Check the radius of a hexagon of this width. If none is given, take the n-gon article's."""
    if radius is None:
        radius = next((level.radius for level in _LEVELS if level.width == n_embd), None)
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


def _one_of(name: str, value: Any, choices: Collection) -> Any:
    # The types are compared too, because Python takes True and 1 to be equal.
    if not any(type(value) is type(choice) and value == choice for choice in choices):
        raise ValueError(f"{name} must be one of {', '.join(map(str, choices))}, not {value!r}")
    return value
