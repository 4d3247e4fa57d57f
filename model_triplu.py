"""A plain GPT whose feed-forward layer (FFN) can multiply its features together.

TriPLU (He Zhang, arXiv:2608.20360) has no activation function. Three projections are multiplied:

    FFN(x) = W_out (α · W₁x ⊙ W₂x ⊙ W₃x)

This file needs only torch: copy it, and use the whole model or one layer.

    model = GPT(GPTConfig(vocab_size=65, block_size=64, ffn="triplu"))
    layer = FFNS["triplu"](384)  # (..., 384) -> (..., 384)

Without a `hidden` size, every layer takes the 8 · n_embd² weights of a 4× MLP.
"""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

_STD = 0.02  # weights start as N(0, 0.02²)


# ---- Feed-forward layers. `multiplications` counts those per token outside the projections. ----


class Product(nn.Module):
    """W_out (α · W₁x ⊙ … ⊙ W_degree x). Degree 3 is TriPLU; 2 and 4 are the paper's controls.

    `norm` divides the product by its RMS over the branch (our reading of the paper's normalised
    branch). The product then has size 1 already, so α defaults to 1.
    """

    def __init__(
        self,
        n_embd: int,
        degree: int = 3,
        hidden: int | None = None,
        alpha: float | None = None,
        learn_alpha: bool = False,
        norm: bool = False,
    ) -> None:
        super().__init__()
        if not isinstance(degree, int) or not 2 <= degree <= 16:
            raise ValueError(f"degree must be a whole number from 2 to 16, not {degree!r}")
        hidden = _hidden_size(hidden, n_embd, streams=degree)
        self.degree, self.norm = degree, _switch("norm", norm)
        self.proj_in = _Linear(n_embd, degree * hidden)  # every stream in one matrix multiply
        self.proj_out = _Linear(hidden, n_embd)
        self.start = 1.0 if norm and alpha is None else _scale(alpha, n_embd, degree)
        learned = _switch("learn_alpha", learn_alpha)
        self.alpha = nn.Parameter(torch.tensor(self.start)) if learned else self.start
        self.multiplications = (degree - 1) * hidden

    def forward(self, x: Tensor) -> Tensor:
        streams = self.proj_in(x).chunk(self.degree, dim=-1)  # degree × (..., hidden)
        product = reduce(torch.mul, streams)  # TriPLU: a * b * c
        if self.norm:
            product = F.rms_norm(product, product.shape[-1:], eps=1e-8)
        return self.proj_out(self.alpha * product)

    def reset_parameters(self) -> None:
        if isinstance(self.alpha, Tensor):
            nn.init.constant_(self.alpha, self.start)


def _scale(alpha: float | None, n_embd: int, degree: int) -> float:
    """The α asked for, or (our rule) the one that starts a product as large as a GELU's output.

    Each stream starts at size s = 0.02 √n_embd, their product at s^degree, and GELU(s) near s / 2.
    At width 256 this gives TriPLU 4.9, where the paper uses 5.
    """
    if alpha is None:
        return 0.5 * (_STD * math.sqrt(n_embd)) ** (1 - degree)
    if not isinstance(alpha, int | float):
        raise ValueError(f"alpha must be a number, not {alpha!r}")
    return float(alpha)


def _hidden_size(hidden: int | None, n_embd: int, streams: int) -> int:
    """The size asked for, or the one at which all the projections hold 8 · n_embd² weights."""
    if hidden is None:
        return 8 * n_embd // (streams + 1)
    if not isinstance(hidden, int) or hidden < 1:
        raise ValueError(f"hidden must be a positive whole number, not {hidden!r}")
    return hidden


class MLP(nn.Module):
    """W_out f(Wx): the usual layer, with GELU or a squared ReLU (So et al. 2021) as f."""

    def __init__(
        self, activation: Callable[[Tensor], Tensor], n_embd: int, hidden: int | None = None
    ) -> None:
        super().__init__()
        hidden = _hidden_size(hidden, n_embd, streams=1)
        self.activation = activation
        self.proj_in = _Linear(n_embd, hidden)
        self.proj_out = _Linear(hidden, n_embd)

    def forward(self, x: Tensor) -> Tensor:
        return self.proj_out(self.activation(self.proj_in(x)))


def _relu_squared(x: Tensor) -> Tensor:
    return F.relu(x).square()


class Gated(nn.Module):
    """W_out (α · f(W₁x) ⊙ W₂x): SwiGLU when f is SiLU, GEGLU when it is GELU (Shazeer 2020)."""

    def __init__(
        self,
        activation: Callable[[Tensor], Tensor],
        n_embd: int,
        hidden: int | None = None,
        alpha: float = 1.0,
    ) -> None:
        super().__init__()
        hidden = _hidden_size(hidden, n_embd, streams=2)
        self.activation, self.alpha = activation, _scale(alpha, n_embd, degree=2)
        self.proj_in = _Linear(n_embd, 2 * hidden)
        self.proj_out = _Linear(hidden, n_embd)
        self.multiplications = hidden

    def forward(self, x: Tensor) -> Tensor:
        gate, value = self.proj_in(x).chunk(2, dim=-1)
        return self.proj_out(self.alpha * self.activation(gate) * value)


class GatedProduct(nn.Module):
    """W_out (α · SiLU(W₁x) ⊙ W₂x ⊙ W₃x): our reading of the paper's `triple_swiglu`.

    α defaults to TriPLU's; alpha=1 is the unscaled form.
    """

    def __init__(self, n_embd: int, hidden: int | None = None, alpha: float | None = None) -> None:
        super().__init__()
        hidden = _hidden_size(hidden, n_embd, streams=3)
        self.alpha = _scale(alpha, n_embd, degree=3)
        self.proj_in = _Linear(n_embd, 3 * hidden)
        self.proj_out = _Linear(hidden, n_embd)
        self.multiplications = 2 * hidden

    def forward(self, x: Tensor) -> Tensor:
        gate, a, b = self.proj_in(x).chunk(3, dim=-1)
        return self.proj_out(self.alpha * F.silu(gate) * a * b)


class Power(nn.Module):
    """W_out (α · Π_s |W_s x|^p_s) over three streams, with a learned power p per stream and unit.

    Our reading of three ablations that the paper names, finds weaker, and does not define:
        "log"        exp(Σ p log|z|), which loses the signs
        "hard_sign"  the same, times the product of the signs
        "integer"    z^round(p), with the gradient passed straight through the rounding
    """

    def __init__(
        self, n_embd: int, form: str = "log", hidden: int | None = None, alpha: float | None = None
    ) -> None:
        super().__init__()
        if form not in ("log", "hard_sign", "integer"):
            raise ValueError(f"form must be log, hard_sign or integer, not {form!r}")
        hidden = _hidden_size(hidden, n_embd, streams=3)
        self.form, self.alpha = form, _scale(alpha, n_embd, degree=3)
        self.proj_in = _Linear(n_embd, 3 * hidden)
        self.proj_out = _Linear(hidden, n_embd)
        self.weight = nn.Parameter(torch.zeros(3, hidden))  # p - 1, so decay pulls p towards 1
        self.multiplications = 3 * hidden

    def forward(self, x: Tensor) -> Tensor:
        z = self.proj_in(x).unflatten(-1, (3, -1)).to(self.weight.dtype)  # (..., 3, hidden)
        power, sign = 1 + self.weight, z.detach().sign()
        if self.form == "integer":
            power = power.detach().round() + (power - power.detach())
            sign = torch.where(power % 2 == 0, 1.0, sign)
        product = (power * (z.abs() + 1e-6).log()).sum(-2).exp()  # (..., hidden)
        if self.form != "log":
            product = product * sign.prod(-2)
        return self.proj_out(self.alpha * product)

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.weight)


FFNS: dict[str, Callable[..., nn.Module]] = {
    "mlp": partial(MLP, F.gelu),
    "relu2": partial(MLP, _relu_squared),
    "swiglu": partial(Gated, F.silu),
    "geglu": partial(Gated, F.gelu),
    "triplu": partial(Product, degree=3),
    "bilinear": partial(Product, degree=2),
    "product": Product,
    "gated_product": GatedProduct,
    "power": Power,
}


@torch.no_grad()
def match_scale(layer: Any, host_ffn: nn.Module, n_embd: int, x: Tensor | None = None) -> nn.Module:
    """Rescale a new layer, so that on a typical token of x it is as loud as the one it replaces."""
    layer.to(next(host_ffn.parameters()))  # its device and precision
    weight = layer.proj_out.weight
    x = (torch.randn(1, 64, n_embd) if x is None else x).to(weight)  # as from a fresh LayerNorm
    was_training = host_ffn.training
    theirs, ours = host_ffn.eval()(x).std(-1), layer(x).std(-1)  # dropout would inflate theirs
    weight *= theirs.median() / ours.median()  # a few tokens can be far louder than the rest
    host_ffn.train(was_training)
    return layer


# ---- The transformer around them ----


@dataclass
class GPTConfig:
    vocab_size: int
    block_size: int = 128
    n_layer: int = 2
    n_head: int = 2
    n_embd: int = 96
    dropout: float = 0.0
    # A kind (a name in FFNS, or your own class); {"kind": ..., its options}; or a list, one per
    # block, None for no layer. "rezero": True adds a gain from zero (Bachlechner et al. 2020).
    ffn: str | dict | list | Callable | None = "triplu"
    attn_product: bool = False  # our reading of the paper's attention-side product
    # The rest is not from the paper, and is off by default.
    rotary: bool = False  # rotary positions (Su et al. 2021) in place of learned ones
    qk_norm: bool = False  # RMS-normalise queries and keys, which allows higher learning rates
    out_std: float = _STD  # starting size of the projections that write to the residual stream
    tie_weights: bool = False  # the head shares the embedding's matrix, as in nanoGPT
    seed: int = 0  # for a layer that draws its state by lot at each step; none in this file does
    look_back: int = 0  # attention and the FFN also read a learned share of so many earlier tokens

    def __post_init__(self) -> None:
        if min(self.vocab_size, self.block_size, self.n_layer, self.n_head, self.n_embd) < 1:
            raise ValueError("vocab_size, block_size, n_layer, n_head and n_embd must be positive")
        multiple = self.n_head * (2 if self.rotary else 1)  # rotary turns features in pairs
        if self.n_embd % multiple:
            raise ValueError(
                f"n_embd={self.n_embd} must be a multiple of {multiple} for n_head={self.n_head}"
            )
        if isinstance(self.ffn, list) and len(self.ffn) != self.n_layer:
            raise ValueError(f"ffn lists {len(self.ffn)} layers, but n_layer is {self.n_layer}")
        if not (0 <= self.dropout <= 1 and self.out_std >= 0):
            raise ValueError("dropout must be from 0 to 1, and out_std cannot be negative")
        if not 0 <= self.look_back <= 16:
            raise ValueError(f"look_back must be from 0 to 16, not {self.look_back}")


class _Linear(nn.Linear):
    def __init__(self, n_in: int, n_out: int) -> None:
        self.std = _STD
        super().__init__(n_in, n_out, bias=False)

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=self.std)


class _Embedding(nn.Embedding):
    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=_STD)


def _rotate(x: Tensor) -> Tensor:
    """Turn each pair of features by an angle that grows with the token's position."""
    T, half = x.shape[-2], x.shape[-1] // 2  # x is (B, heads, T, head size)
    speeds = 10_000 ** -(torch.arange(half, device=x.device) / half)
    angles = torch.arange(T, device=x.device)[:, None] * speeds  # (T, half)
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    a, b = x.chunk(2, dim=-1)
    return torch.cat([a * cos - b * sin, a * sin + b * cos], dim=-1)


class _Attention(nn.Module):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.config = config
        self.qkv = _Linear(config.n_embd, 3 * config.n_embd)
        self.factor = _Linear(config.n_embd, config.n_embd) if config.attn_product else None
        self.proj_out = _Linear(config.n_embd, config.n_embd)
        self.multiplications = 2 * config.block_size * config.n_embd

    def forward(self, x: Tensor) -> Tensor:
        B, T, C = x.shape
        heads = self.qkv(x).view(B, T, 3, self.config.n_head, -1)
        q, k, v = (part.transpose(1, 2) for part in heads.unbind(2))  # (B, heads, T, head size)
        if self.config.qk_norm:
            q, k = (F.rms_norm(part, part.shape[-1:], eps=1e-6).type_as(v) for part in (q, k))
        if self.config.rotary:
            q, k = _rotate(q), _rotate(k)
        dropout = self.config.dropout if self.training else 0.0
        y = F.scaled_dot_product_attention(q, k, v, dropout_p=dropout, is_causal=True)
        y = y.transpose(1, 2).reshape(B, T, C)
        if self.factor is not None:  # what a token read, times a projection of the token itself
            y = y * self.factor(x) / (_STD * math.sqrt(C))
        return self.proj_out(y)


class _LookBack(nn.Module):
    """A short causal convolution of each feature, as in Canon layers (Allen-Zhu 2025)."""

    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.shares = nn.Parameter(torch.zeros(config.look_back, config.n_embd))
        self.multiplications = self.shares.numel()

    def forward(self, x: Tensor) -> Tensor:
        padded = F.pad(x, (0, 0, len(self.shares), 0))  # (B, look_back + T, n_embd)
        for start, share in enumerate(5 * self.shares):  # oldest token first; 5 is untuned
            x = x.addcmul(share, padded[:, start : start + x.shape[1]])
        return x

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.shares)


class _Block(nn.Module):
    def __init__(self, config: GPTConfig, ffn: Any) -> None:
        super().__init__()
        self.dropout = nn.Dropout(config.dropout)
        self.attn_norm = nn.LayerNorm(config.n_embd, bias=False)
        self.attn_mix = _LookBack(config) if config.look_back else nn.Identity()
        self.attn = _Attention(config)
        self.ffn, self.gain = None, None
        if ffn is not None:
            options: dict[str, Any] = dict(ffn) if isinstance(ffn, dict) else {"kind": ffn}
            if (rezero := options.pop("rezero", False)) == "channel" or _switch("rezero", rezero):
                self.gain = nn.Parameter(torch.zeros(config.n_embd if rezero == "channel" else ()))
            self.ffn_norm = nn.LayerNorm(config.n_embd, bias=False)
            self.ffn_mix = _LookBack(config) if config.look_back else nn.Identity()
            self.ffn = _build_ffn(config.n_embd, options)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.dropout(self.attn(self.attn_mix(self.attn_norm(x))))
        if self.ffn is None:
            return x
        y = self.dropout(self.ffn(self.ffn_mix(self.ffn_norm(x))))
        return x + (y if self.gain is None else self.gain * y)

    def reset_parameters(self) -> None:
        if self.gain is not None:
            nn.init.zeros_(self.gain)


class GPT(nn.Module):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.config = config
        ffns = config.ffn if isinstance(config.ffn, list) else [config.ffn] * config.n_layer
        self.tokens = _Embedding(config.vocab_size, config.n_embd)
        self.positions = None if config.rotary else _Embedding(config.block_size, config.n_embd)
        self.dropout = nn.Dropout(config.dropout)
        self.blocks = nn.ModuleList(_Block(config, ffn) for ffn in ffns)
        self.norm = nn.LayerNorm(config.n_embd, bias=False)
        self.head = _Linear(config.n_embd, config.vocab_size)
        if config.tie_weights:
            self.head.weight = self.tokens.weight
        for name, module in self.named_modules():
            if name.endswith("proj_out") and isinstance(module, _Linear) and config.out_std != _STD:
                module.std = config.out_std
                module.reset_parameters()

    def forward(self, idx: Tensor) -> Tensor:
        """Token ids (B, T) -> logits (B, T, vocab_size) for the token after each."""
        T = idx.shape[1]
        if self.config.block_size < T:
            raise ValueError(f"{T} tokens do not fit block_size={self.config.block_size}")
        x = self.tokens(idx)  # (B, T, n_embd)
        if self.positions is not None:
            x = x + self.positions(torch.arange(T, device=idx.device))
        x = self.dropout(x)
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))

    def set_step(self, step: int | None) -> None:
        """Put every layer in its state for that training step, or, with None, for evaluation."""
        for number, block in enumerate(self.blocks):
            for module in block.modules():
                if set_step := getattr(module, "set_step", None):
                    set_step(step, self.config.seed, number)


# ==================================================================================================
# You can stop reading here. What follows only checks arguments.
# ==================================================================================================


def _build_ffn(n_embd: int, options: dict[str, Any]) -> nn.Module:
    kind = options.pop("kind", None)
    if callable(kind):
        return kind(n_embd, **options)
    if not isinstance(kind, str) or kind not in FFNS:
        raise ValueError(f"unknown ffn kind {kind!r}; choose from {', '.join(FFNS)}")
    fixed = ["n_embd", *getattr(FFNS[kind], "keywords", ())]  # such as TriPLU's degree
    known = [name for name in inspect.signature(FFNS[kind]).parameters if name not in fixed]
    if unknown := [name for name in options if name not in known]:
        raise ValueError(f"ffn {kind!r} has no option {unknown[0]!r}; it has {', '.join(known)}")
    return FFNS[kind](n_embd, **options)


def _switch(name: str, value: bool) -> bool:
    if value not in (True, False):  # the text "false" would count as true
        raise ValueError(f"{name} must be True or False, not {value!r}")
    return value
