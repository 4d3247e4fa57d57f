"""A plain GPT whose feed-forward weights have a shape: triangle, cube, tetrahedron or hexagon.

The layers come from sections 4 and 5 of the n-gon article, which is Simon Strandgaard's "Can square
matrices be replaced by n-gons?" (github.com/neoneye/vibe-coding-lab). This file needs only torch.

    model = GPT(GPTConfig(vocab_size=65, block_size=64, ffn={"kind": "triangle", "layout": "wrap"}))
    layer = FFNS["cube"](384)  # (..., 384) -> (..., 384), with as many weights as a 4× MLP

Every layer projects its input x to h = Ax, multiplies features of h together, and projects the
result back with C. In the code, A is proj_in and C is proj_out. Each layer states its idea in a
method called `formula`. Training runs a faster form of the same sums, from the end of this file.
"""

import inspect
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import lru_cache, partial, reduce
from numbers import Integral
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

# ---- The shapes ----


class Triangle(nn.Module):
    """A triangle of weights. Each cell has three coordinates, with i + j + k = side - 1.

        i=3     o          h = Ax
        i=2    o o         y0[i] = sum W[i,j,k] h[j] h[k]
        i=1   o o o        y1[j] = sum W[i,j,k] h[i] h[k]
        i=0  o o o o       y2[k] = sum W[i,j,k] h[i] h[j]        y = C [y0 y1 y2]

    The cells that share a coordinate form a line, and a "sweep" adds up each line of one direction.
    The three sweeps are the gradients of sum W[i,j,k] h[i] h[j] h[k] by its three factors.

    layout="wrap" takes i + j + k modulo the side, so that all lines are equally long.
    sweeps=1 keeps only y0. `profile` scales each line by its length: see _PROFILES.
    `heads` is our addition. It cuts h into several small triangles that share W, to save work.
    """

    def __init__(
        self,
        n_embd: int,
        side: int | None = None,
        layout: str = "open",
        sweeps: int = 3,
        profile: str = "flat",
        heads: int = 1,
    ) -> None:
        super().__init__()
        wrap = _one_of("layout", layout, ("open", "wrap")) == "wrap"
        self.sweeps = _one_of("sweeps", sweeps, (1, 3))
        self.profile = _one_of("profile", profile, _PROFILES)
        self.heads = heads
        self.side = n = _side(side, n_embd, heads, sweeps, partial(_triangle_size, wrap=wrap))
        self.cells = _simplex(n, 3, wrap)  # (cell, 3)
        self.proj_in = nn.Linear(n_embd, heads * n, bias=False)
        self.weight = nn.Parameter(torch.empty((n, n) if wrap else (len(self.cells),)))
        self.sweep = _Polynomial(_simplex_terms, n, 3, wrap, sweeps)  # the fast form of `formula`
        self.proj_out = nn.Linear(heads * sweeps * n, n_embd, bias=False)
        line_lengths = self.cells[:, 0].bincount().repeat(sweeps)
        self.fan_in = line_lengths.repeat(heads)  # how many products each output adds up
        self.line_scale = _Table(_PROFILES[profile](line_lengths.double()).float())
        self.multiplications = 2 * heads * sweeps * len(self.cells)  # per token, for studies
        self.reset_parameters()

    def formula(self, h: Tensor) -> Tensor:
        """(..., side) -> (..., sweeps * side)"""
        i, j, k = self.cells.to(h.device).T  # the coordinates of each cell
        W = self.weight.flatten()  # the weight of each cell
        y0 = _sum_by(i, W * h[..., j] * h[..., k], self.side)
        y1 = _sum_by(j, W * h[..., i] * h[..., k], self.side)
        y2 = _sum_by(k, W * h[..., i] * h[..., j], self.side)
        return torch.cat([y0, y1, y2][: self.sweeps], -1)

    def forward(self, x: Tensor) -> Tensor:
        h = self.proj_in(x).unflatten(-1, (self.heads, self.side))
        y = self.formula(h) if _needs_formula(h) else self.sweep(h, self.weight)
        if self.profile != "flat":
            y = y * self.line_scale(y).to(y.dtype)
        return self.proj_out(y.flatten(-2))

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=1 / self.side)


def _sum_by(line: Tensor, products: Tensor, lines: int) -> Tensor:
    """(..., cells) -> (..., lines): add up the products of the cells that lie on each line."""
    sums = products.new_zeros(*products.shape[:-1], lines)
    return sums.index_add(-1, line, products)


def _simplex(side: int, corners: int, wrap: bool = False) -> Tensor:
    """The cells whose coordinates add up to side - 1, in sorted order: (cell, corners).

    Three corners give a triangle, and four a tetrahedron.
    """
    axis = torch.arange(side, device="cpu")
    free = torch.cartesian_prod(*[axis] * (corners - 1))  # all coordinates but the last
    last = side - 1 - free.sum(1)
    cells = torch.column_stack([free, last % side])
    return cells if wrap else cells[last >= 0]


def _triangle_size(side: int, wrap: bool) -> int:
    return side * side if wrap else side * (side + 1) // 2


# A line that collects more products has a larger sum. The n-gon article tries scaling each line's
# output by one of these functions of f, the number of its products.
_PROFILES: dict[str, Callable[[Tensor], Tensor]] = {
    "flat": torch.ones_like,
    "lowered": lambda f: f**-0.5,
    "lowered_mean1": lambda f: f**-0.5 / (f**-0.5).mean(),
    "reversed": lambda f: (f / f.max()) ** 0.5,
    "reversed_mean1": lambda f: f**0.5 / (f**0.5).mean(),
}


class Cube(nn.Module):
    """A full cube of weights, swept along its three axes. The triangle is a diagonal slice of it.

      o o o      h = Ax
    o o o o      y0[i] = sum W[i,j,k] h[j] h[k], and likewise y1[j] and y2[k]
    o o o o      y = C [y0 y1 y2]
    o o o
    """

    sweeps = 3

    def __init__(self, n_embd: int, side: int | None = None, heads: int = 1) -> None:
        super().__init__()
        self.heads = heads
        self.side = n = _side(side, n_embd, heads, 3, lambda n: n**3)
        self.proj_in = nn.Linear(n_embd, heads * n, bias=False)
        self.weight = nn.Parameter(torch.empty(n, n, n))
        self.sweep = _CubeSweeps(n)
        self.proj_out = nn.Linear(heads * 3 * n, n_embd, bias=False)
        self.multiplications = 6 * heads * n**3
        self.reset_parameters()

    def formula(self, h: Tensor) -> Tensor:
        """(..., side) -> (..., 3 * side)"""
        W = self.weight.flatten(0, 1)  # (i and j, k)
        hi = h[..., :, None]
        hj = h[..., None, :]
        W_hk = F.linear(h, W).unflatten(-1, (self.side, self.side))  # (..., i, j), summed over k
        y0 = (W_hk * hj).sum(-1)
        y1 = (W_hk * hi).sum(-2)
        y2 = (hi * hj).flatten(-2) @ W
        return torch.cat([y0, y1, y2], -1)

    def forward(self, x: Tensor) -> Tensor:
        h = self.proj_in(x).unflatten(-1, (self.heads, self.side))
        # The fast form first rearranges all the weights, which does not pay for a few tokens.
        use_formula = _needs_formula(h) or h.numel() <= 64 * self.side
        y = self.formula(h) if use_formula else self.sweep(h, self.weight)
        return self.proj_out(y.flatten(-2))

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=self.side**-1.5)


class Tetrahedron(nn.Module):
    """The triangle in one more dimension: cells with i + j + k + l = side - 1, and four sweeps.

                  o       h = Ax
          o      o o      y0[i] = sum W[i,j,k,l] h[j] h[k] h[l], and likewise y1, y2 and y3
     o   o o    o o o     y = C [y0 y1 y2 y3]
    i=2  i=1     i=0
    """

    sweeps = 4

    def __init__(self, n_embd: int, side: int | None = None, heads: int = 1) -> None:
        super().__init__()
        self.heads = heads
        self.side = n = _side(side, n_embd, heads, 4, lambda n: math.comb(n + 2, 3))
        self.cells = _simplex(n, 4)  # (cell, 4)
        self.proj_in = nn.Linear(n_embd, heads * n, bias=False)
        self.weight = nn.Parameter(torch.empty(len(self.cells)))
        self.sweep = _Polynomial(_simplex_terms, n, 4, False, 4)
        self.proj_out = nn.Linear(heads * 4 * n, n_embd, bias=False)
        self.multiplications = 12 * heads * len(self.cells)
        self.reset_parameters()

    def formula(self, h: Tensor) -> Tensor:
        """(..., side) -> (..., 4 * side)"""
        i, j, k, l = self.cells.to(h.device).T  # noqa: E741
        hi, hj, hk, hl = h[..., i], h[..., j], h[..., k], h[..., l]
        W = self.weight
        y0 = _sum_by(i, W * hj * hk * hl, self.side)
        y1 = _sum_by(j, W * hi * hk * hl, self.side)
        y2 = _sum_by(k, W * hi * hj * hl, self.side)
        y3 = _sum_by(l, W * hi * hj * hk, self.side)
        return torch.cat([y0, y1, y2, y3], -1)

    def forward(self, x: Tensor) -> Tensor:
        h = self.proj_in(x).unflatten(-1, (self.heads, self.side))
        y = self.formula(h) if _needs_formula(h) else self.sweep(h, self.weight)
        return self.proj_out(y.flatten(-2))

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=self.side**-2)


class HexConv(nn.Module):
    """Two hexagons of features, multiplied as polynomials are: y = C (Ax conv Bx).

                               o o o
         o o        o o       o o o o       (a conv b)[s] = sum over cells p of a[p] b[s - p]
        o o o conv o o o  =  o o o o o
         o o        o o       o o o o       The result has twice the radius. Its centre collects
                               o o o        a product from every cell, and a corner only one.

    With wrap=True, what leaves the hexagon comes back in on the other side. The result then keeps
    the radius, and every cell collects equally many products.
    `fan_in_power` divides each output by the number of its products, raised to that power.
    `ring_dropout` is our form of a proposal in the n-gon article. In training, this share of the
    tokens loses the rings beyond a random one, so that the outer rings can be trimmed later.
    """

    def __init__(
        self,
        n_embd: int,
        radius: int | None = None,
        wrap: bool = False,
        fan_in_power: float = 0.0,
        ring_dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self.wrap = _one_of("wrap", wrap, (False, True))
        self.fan_in_power = _fraction("fan_in_power", fan_in_power)
        self.ring_dropout = _fraction("ring_dropout", ring_dropout)
        growth = 1 if wrap else 2  # of the radius, from the factors to the result
        self.radius = _radius(radius, n_embd, growth)
        self._lay_out(outer_ring=growth * self.radius)
        self.proj_in = nn.Linear(n_embd, 2 * _hexagon_size(self.radius), bias=False)
        self.proj_out = nn.Linear(len(self.rings), n_embd, bias=False)

    def formula(self, h: Tensor) -> Tensor:
        """(..., the cells of a and then those of b) -> (..., the cells of the result)"""
        a, b = h.chunk(2, dim=-1)
        products = a[..., :, None] * b[..., None, :]  # every cell of a with every cell of b
        # Each cell has a place on a circle, chosen so that adding two cells adds their places.
        place = self.places_in(h)
        target = (place[:, None] + place[None, :]) % self.length
        circle = _sum_by(target.flatten(), products.flatten(-2), self.length)
        return circle[..., self.places_out(h)]

    def forward(self, x: Tensor) -> Tensor:
        h = self.proj_in(x)
        y = self.formula(h) if _needs_formula(h) else self._convolve(h)
        if self.fan_in_power:
            y = y * self.collected(y).to(y.dtype) ** -self.fan_in_power
        if self.training and self.ring_dropout:
            one_per_token = (*y.shape[:-1], 1)
            spared = torch.rand(one_per_token, device=y.device) >= self.ring_dropout
            last_ring = torch.randint(self.outer_ring, one_per_token, device=y.device)
            y = y * (spared | (self.ring(y) <= last_ring))
        return self.proj_out(y)

    def trim(self, rings: int) -> "HexConv":
        """Drop the result's outer rings for good. That shrinks proj_out, and maybe the FFTs."""
        _whole("rings", rings, most=self.outer_ring - 1)
        kept = self.proj_out.weight[:, self.rings <= self.outer_ring - rings]
        self.proj_out.weight = nn.Parameter(kept)
        self.proj_out.in_features = kept.size(1)
        self._lay_out(self.outer_ring - rings)
        return self.to(kept.device)

    def _convolve(self, h: Tensor) -> Tensor:
        """The fast form of `formula`. On the circle it is a cyclic convolution, for an FFT."""
        a, b = _wide(h).reshape(-1, h.size(-1)).chunk(2, dim=1)
        y = _Convolve.apply(a, b, self.places_in(h), self.places_out(h), self.length)
        return y.view(*h.shape[:-1], -1).type_as(h)

    def _lay_out(self, outer_ring: int) -> None:
        self.outer_ring = outer_ring
        self.length, places_in, places_out = _circle(self.radius, self.wrap, outer_ring)
        self.places_in = _Table(places_in)
        self.places_out = _Table(places_out)
        # Convolving two hexagons of ones counts the products that each output collects.
        ones = _spectrum(torch.ones_like(places_in).double(), places_in, self.length)
        self.fan_in = _cells(ones * ones, places_out, self.length).round().long()
        self.collected = _Table(self.fan_in)
        _, _, self.rings = _hexagon(outer_ring)
        self.ring = _Table(self.rings)
        self.multiplications = int(self.fan_in.sum())


def _hexagon(radius: int) -> tuple[Tensor, Tensor, Tensor]:
    """The coordinates q and r of each cell of a hexagon, and its ring, sorted by q and then r."""
    axis = torch.arange(-radius, radius + 1, device="cpu")
    q, r = torch.cartesian_prod(axis, axis).T
    ring = (q.abs() + r.abs() + (q + r).abs()) // 2  # the distance from the centre
    inside = ring <= radius
    return q[inside], r[inside], ring[inside]


def _hexagon_size(radius: int) -> int:
    return 3 * radius * (radius + 1) + 1


# ---- The usual layers, which the shapes are compared with ----


class MLP(nn.Module):
    """The usual layer, as in nanoGPT: y = C gelu(Ax)."""

    def __init__(self, n_embd: int, hidden: int | None = None) -> None:
        super().__init__()
        hidden = 4 * n_embd if hidden is None else _whole("hidden", hidden)
        self.proj_in = nn.Linear(n_embd, hidden, bias=False)
        self.proj_out = nn.Linear(hidden, n_embd, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.proj_out(F.gelu(self.proj_in(x)))


class Bilinear(nn.Module):
    """y = C (Ax * Bx), multiplied feature by feature. proj_in holds both A and B."""

    def __init__(self, n_embd: int, hidden: int | None = None) -> None:
        super().__init__()
        hidden = round(8 * n_embd / 3) if hidden is None else _whole("hidden", hidden)
        self.proj_in = nn.Linear(n_embd, 2 * hidden, bias=False)
        self.proj_out = nn.Linear(hidden, n_embd, bias=False)
        self.multiplications = hidden

    def forward(self, x: Tensor) -> Tensor:
        a, b = self.proj_in(x).chunk(2, dim=-1)
        return self.proj_out(a * b)


class SwiGLU(Bilinear):
    """Llama's layer: y = C (silu(Ax) * Bx)."""

    def forward(self, x: Tensor) -> Tensor:
        a, b = self.proj_in(x).chunk(2, dim=-1)
        return self.proj_out(F.silu(a) * b)


# Every kind of layer, by name. Each takes n_embd, and then its options. Add your own here.
FFNS: dict[str, Callable[..., nn.Module]] = {
    "mlp": MLP,
    "swiglu": SwiGLU,
    "bilinear": Bilinear,
    "triangle": Triangle,
    "cube": Cube,
    "tetrahedron": Tetrahedron,
    "hexconv": HexConv,
}


# ---- The transformer ----


@dataclass
class GPTConfig:
    """The defaults are those of the n-gon article's tiny model."""

    vocab_size: int
    block_size: int
    n_layer: int = 2
    n_head: int = 4
    n_embd: int = 64
    dropout: float = 0.0
    # The feed-forward layer. Give a name from FFNS below, or a class of your own. For options, give
    # a dict, such as {"kind": "triangle", "side": 50}. A list has one such entry for each block,
    # and None leaves a block without the layer. Every layer accepts two options: "rezero" gives it
    # a learned gain that starts at zero, and "rescale" sets the size at which its features start.
    ffn: str | dict | list | Callable | None = "triangle"
    seed: int = 0  # the run's seed, passed on to FFNs that make random choices as they train
    ffn_init: Literal["own", "model"] = "own"  # model: initialise the FFN's nn.Linear like ours

    def __post_init__(self) -> None:
        _check_config(self)


class _Attention(nn.Module):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.n_head = config.n_head
        self.dropout = config.dropout
        self.qkv = nn.Linear(config.n_embd, 3 * config.n_embd, bias=False)
        self.proj = nn.Linear(config.n_embd, config.n_embd, bias=False)
        self.multiplications = 2 * config.block_size * config.n_embd

    def forward(self, x: Tensor) -> Tensor:
        heads = self.qkv(x).unflatten(-1, (3, self.n_head, -1))
        q, k, v = (part.transpose(1, 2) for part in heads.unbind(2))  # (B, n_head, T, head size)
        dropout = self.dropout if self.training else 0.0
        y = F.scaled_dot_product_attention(q, k, v, dropout_p=dropout, is_causal=True)
        return self.proj(y.transpose(1, 2).flatten(2))


class _Block(nn.Module):
    def __init__(self, config: GPTConfig, options: dict[str, Any] | None) -> None:
        super().__init__()
        self.drop = nn.Dropout(config.dropout)
        self.attn_norm = nn.LayerNorm(config.n_embd)
        self.attn = _Attention(config)
        with _own_random_stream():  # also without an FFN, so that later weights do not shift
            self.ffn: Any = None if options is None else _build_ffn(config, options)
        if options is not None:
            self.ffn_norm = nn.LayerNorm(config.n_embd)
        # Two optional numbers can multiply the FFN's output. Both are None by default.
        self.gain = _rezero_gain(options, config.n_embd)  # learned, for the option "rezero"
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


class GPT(nn.Module):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.config = config
        ffn_options = _ffn_options(config)  # one entry for each block
        self.token_embedding = nn.Embedding(config.vocab_size, config.n_embd)
        self.position_embedding = nn.Embedding(config.block_size, config.n_embd)
        self.drop = nn.Dropout(config.dropout)
        self.blocks = nn.ModuleList(_Block(config, options) for options in ffn_options)
        self.norm = nn.LayerNorm(config.n_embd)
        self.head = nn.Linear(config.n_embd, config.vocab_size, bias=False)
        for block, options in zip(self.blocks, ffn_options):
            if options is not None:
                _rescale_ffn(block, config.n_embd, options.get("rescale", False))

    def forward(self, idx: Tensor) -> Tensor:
        """Token ids (B, T) -> the logits of each next token, (B, T, vocab_size)."""
        if idx.size(1) > self.config.block_size:
            raise ValueError(f"{idx.size(1)} tokens exceed block_size {self.config.block_size}")
        positions = torch.arange(idx.size(1), device=idx.device)
        x = self.drop(self.token_embedding(idx) + self.position_embedding(positions))
        for block in self.blocks:
            x = block(x)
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
    if has_usual_form and type(block.ffn.proj_out) is nn.Linear:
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


def _simplex_terms(side: int, corners: int, wrap: bool, sweeps: int) -> Tensor:
    """For _Polynomial, a row for each sweep and cell: (weight, sweep, line, other coordinates)."""
    cells = _simplex(side, corners, wrap)
    index = torch.arange(len(cells))
    rows = [[index, torch.full_like(index, s), cells.roll(-s, 1)] for s in range(sweeps)]
    return torch.cat([torch.column_stack(columns) for columns in rows])


class _CubeSweeps(nn.Module):
    """Every output reads every pair h[j] h[k], so all three sweeps are one matrix multiply.

    Folding the weights of (k, j) onto those of (j, k) halves it.
    """

    def __init__(self, n: int) -> None:
        super().__init__()
        with torch.device("cpu"):
            j, k = torch.triu_indices(n, n)
            pairs, pair_of = torch.arange(len(j)), torch.empty(n, n, dtype=torch.long)
            pair_of[j, k] = pair_of[k, j] = pairs
            fold = _gather_tables(torch.arange(n * n), pair_of.flatten(), n * n, len(pairs))
        self.left, self.right = (_Gather(*_gather_tables(f, pairs, n, len(pairs))) for f in (j, k))
        self.fold = _Gather(*fold)

    def multiply(self, h: Tensor, folded: Tensor) -> Tensor:
        return (self.left(h) * self.right(h)).T @ folded  # (token, pair) @ (pair, 3n)

    def forward(self, h: Tensor, weight: Tensor) -> Tensor:
        slices = torch.cat([weight.movedim(axis, 2) for axis in range(3)], 2)  # (n, n, 3n)
        inputs = _stored(h.reshape(-1, len(weight)).T), self.fold(slices.flatten(0, 1))
        y = checkpoint(self.multiply, *inputs, use_reentrant=False)  # redo the pairs, not keep them
        return y.view(*h.shape[:-1], y.size(1))


def _circle(radius: int, wrap: bool, outer_ring: int) -> tuple[int, Tensor, Tensor]:
    """Lay hexagons out on a circle, so that adding two cells adds their places on it.

    Returns the circle's length, the places of a factor's cells, and those of the result's cells.
    """
    if wrap:  # a hexagonal torus is exactly such a circle
        length = _hexagon_size(radius)
        step_q, step_r = radius + 1, -radius
    else:  # the rows follow one another, with enough room between them for the result
        step_q, step_r = 2 * radius + outer_ring + 1, 1
        quick_for_ffts = sorted(odd * 2**power for odd in (1, 3, 5, 7) for power in range(18))
        length = next(n for n in quick_for_ffts if n > (step_q - 1) * step_q)

    def places(hexagon_radius: int) -> Tensor:
        q, r, _ = _hexagon(hexagon_radius)
        return (step_q * q + step_r * r) % length

    return length, places(radius), places(outer_ring)


def _spectrum(x: Tensor, places: Tensor, length: int) -> Tensor:
    circle = x.new_zeros(*x.shape[:-1], length).scatter_(-1, places.expand_as(x), x)
    return torch.fft.rfft(circle)


def _cells(spectrum: Tensor, places: Tensor, length: int) -> Tensor:
    return torch.fft.irfft(spectrum, length).gather(-1, places.expand(*spectrum.shape[:-1], -1))


def _dot(x: Tensor, y: Tensor, places: Tensor, wanted: Tensor, length: int) -> Tensor:
    """out[s] = sum over p of x[p] times the y that lies at wanted[s, p] on the circle, if any."""
    cell_at = torch.full((length,), len(places)).scatter(0, places, torch.arange(len(places)))
    index = _stored(cell_at[wanted % length])
    parts = zip(_to_blocks(x, 2).chunk(2, 2), _to_blocks(F.pad(y, (0, 1)), 2).chunk(2, 2))
    return _from_blocks([[(u[:, None] * _look_up(v, index)).sum(2)] for u, v in parts], len(x))


class _Convolve(torch.autograd.Function):
    """Cyclic convolution of a and b, given at some places on a circle and read out at others.

    Its gradients are correlations. Written out they take real FFTs; autograd's take complex ones.
    Compiled for a CPU, a small one is quicker as plain sums, taken as the fused sweep takes them.
    """

    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, given: Tensor, read: Tensor, length: int) -> Tensor:
        small = len(given) * len(read) < 80 * length
        ctx.length, ctx.by_sums = length, small and a.is_cpu and torch.compiler.is_compiling()
        spectra = [] if ctx.by_sums else [_spectrum(x, given, length) for x in (a, b)]
        ctx.save_for_backward(a, b, given, read, *spectra)
        if ctx.by_sums:
            return _dot(a, b, given, read[:, None] - given, length)
        return _cells(_product(spectra), read, length)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None, None, None]:
        a, b, given, read, *spectra = ctx.saved_tensors
        if ctx.by_sums:  # a list, as torch 2.10 cannot trace _stored in a generator here
            d_b, d_a = [_dot(x, grad, read, given[:, None] + given, ctx.length) for x in (a, b)]
            return d_a, d_b, None, None, None
        if torch.is_grad_enabled():  # for a second derivative, autograd must see how they arose
            spectra = [_spectrum(x, given, ctx.length) for x in (a, b)]
        G = _spectrum(grad, read, ctx.length)
        d_b, d_a = (_cells(G * other.conj(), given, ctx.length) for other in spectra)
        return d_a, d_b, None, None, None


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

_MAX_CELLS = 2**23  # in one shape; beyond it the index tables alone take gigabytes


def _side(
    side: int | None, n_embd: int, heads: int, sweeps: int, cells: Callable[[int], int]
) -> int:
    """Check a shape's side. If none is given, choose the one with about a 4× MLP's weights."""

    def weights(n: int) -> int:
        proj_in = n_embd * heads * n
        return proj_in + cells(n) + sweeps * proj_in

    _whole("heads", heads, most=4 * n_embd)
    if side is None:
        side = _largest_size(n_embd, weights)
    if cells(_whole("side", side)) > _MAX_CELLS:
        raise ValueError(f"side {side} gives {cells(side):,} cells; the limit is {_MAX_CELLS:,}")
    return side


def _radius(radius: int | None, n_embd: int, growth: int) -> int:
    """Likewise for a HexConv, whose result has `growth` times the radius of its two factors."""

    def weights(r: int) -> int:
        return n_embd * (2 * _hexagon_size(r) + _hexagon_size(growth * r))

    if radius is None:
        radius = _largest_size(n_embd, weights)
    return _whole("radius", radius, most=64)


def _largest_size(n_embd: int, weights: Callable[[int], int]) -> int:
    """The largest size with at most a 4× MLP's weights, or 0.5% more.

    That allowance gives exactly the sizes that the n-gon article uses.
    """
    budget = 1.005 * 8 * n_embd**2
    return next(n for n in itertools.count(1) if weights(n + 1) > budget)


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


def _build_ffn(config: GPTConfig, options: dict[str, Any]) -> nn.Module:
    make: Any = options.get("kind")
    own_options = {name: options[name] for name in options if name not in _BLOCK_OPTIONS}
    if not callable(make):
        _check_kind(make, own_options)
        make = FFNS[make]
    layer = make(config.n_embd, **own_options)
    if not isinstance(layer, nn.Module):
        raise ValueError(f"an ffn must give an nn.Module, not {type(layer).__name__}")
    if config.ffn_init == "model":
        for part in layer.modules():
            if isinstance(part, nn.Linear):
                nn.Linear.reset_parameters(part)  # this model uses torch's default
    return layer


def _check_kind(kind: Any, options: dict[str, Any]) -> None:
    _one_of("the ffn's kind", kind, FFNS)
    _, *own_options = inspect.signature(FFNS[kind]).parameters  # the first is n_embd
    for name in options:
        _one_of(f"an option of {kind}", name, [*own_options, "rezero", "rescale"])


def _check_config(config: GPTConfig) -> None:
    for name in ("vocab_size", "block_size", "n_layer", "n_head", "n_embd"):
        _whole(name, getattr(config, name))
    _fraction("dropout", config.dropout)
    if config.n_embd % config.n_head:
        raise ValueError(f"n_head ({config.n_head}) must divide n_embd ({config.n_embd})")
    _one_of("ffn_init", config.ffn_init, ("own", "model"))
    if isinstance(config.ffn, list | tuple) and len(config.ffn) != config.n_layer:
        raise ValueError(f"ffn lists {len(config.ffn)} layers for {config.n_layer} blocks")


def _whole(name: str, value: Any, least: int = 1, most: float = math.inf) -> int:
    if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}")
    if int(value) > most:
        raise ValueError(f"{name} must be at most {most}, not {value}; give a smaller number")
    return int(value)


def _fraction(name: str, value: Any) -> float:
    if type(value) not in (int, float) or not 0 <= value <= 1:
        raise ValueError(f"{name} must be a number from 0 to 1, not {value!r}")
    return value


def _one_of(name: str, value: Any, choices: Collection) -> Any:
    # The types are compared too, because Python takes True and 1 to be equal.
    if not any(type(value) is type(choice) and value == choice for choice in choices):
        raise ValueError(f"{name} must be one of {', '.join(map(str, choices))}, not {value!r}")
    return value
