"""A plain GPT whose feed-forward layer (FFN) multiplies its features together.

This file needs only torch, 2.10 or later. Copy it, and use the whole model or one layer:

    model = GPT(GPTConfig(vocab_size=65, block_size=64, ffn="triplu"))
    layer = FFNS["triplu"](384)  # (..., 384) -> (..., 384)

TriPLU comes first, then MLP and SwiGLU, then the transformer. Rarer variants and options follow.
"""

import inspect
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

_STD = 0.02  # the standard deviation of the initial weights, as in GPT-2


class TriPLU(nn.Module):
    """Three projections of the input, multiplied feature by feature (Zhang, arXiv:2608.20360).

        FFN(x) = W_out (α · W₁x ⊙ W₂x ⊙ W₃x)

    There is no activation function. A product of three small numbers is tiny, so the number α
    scales it back up.
    """

    def __init__(
        self,
        n_embd: int,
        hidden: int | None = None,
        alpha: float | None = None,
        learn_alpha: bool = False,
        out_std: float = _STD,
    ) -> None:
        super().__init__()
        hidden = _hidden_size(hidden, n_embd, factors=3)
        alpha = _alpha(alpha, n_embd, factors=3)
        self.proj_in = _Linear(n_embd, 3 * hidden)  # W₁, W₂ and W₃, stacked into one matrix
        self.proj_out = _Linear(hidden, n_embd, std=out_std)
        self.alpha = nn.Parameter(torch.tensor(alpha)) if learn_alpha else alpha
        # For study.py's report: how many multiplications a token needs outside the matrices.
        self.multiplications = 2 * hidden

    def forward(self, x: Tensor) -> Tensor:
        a, b, c = self.proj_in(x).chunk(3, dim=-1)  # each is (..., hidden)
        product = self.alpha * (a * b * c)
        return self.proj_out(product)


def _hidden_size(hidden: int | None, n_embd: int, factors: int) -> int:
    """By default, the size at which a layer has as many weights as nanoGPT's MLP: 8 · n_embd²."""
    if hidden is not None:
        return _positive_whole_number("hidden", hidden)
    matrices = factors + 1  # one for each factor, and W_out
    return 8 * n_embd // matrices


def _alpha(alpha: float | None, n_embd: int, factors: int) -> float:
    """By default, the α that makes a product about as large as a GELU's output at initialisation.

    If each factor has the standard deviation s, their product has the standard deviation
    s ** factors. A GELU roughly halves a small input, so we solve α · s ** factors = s / 2.
    This rule is ours. It gives 4.9 at width 256, where the TriPLU paper uses 5.
    """
    if alpha is not None:
        return _number("alpha", alpha)
    s = _STD * math.sqrt(n_embd)  # for an input that a LayerNorm has normalised
    return 0.5 * s ** (1 - factors)


class _Linear(nn.Linear):
    """A linear layer with no bias, whose initial weights come from a normal distribution."""

    def __init__(self, n_in: int, n_out: int, std: float = _STD) -> None:
        self.std = std  # set first, because nn.Linear's constructor calls reset_parameters
        super().__init__(n_in, n_out, bias=False)

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=self.std)


# ---- The usual layers, which TriPLU is compared with ----


class MLP(nn.Module):
    """W_out f(Wx). With GELU as the activation function f, this is nanoGPT's layer."""

    def __init__(
        self, activation: Callable, n_embd: int, hidden: int | None = None, out_std: float = _STD
    ) -> None:
        super().__init__()
        hidden = _hidden_size(hidden, n_embd, factors=1)
        self.activation = activation
        self.proj_in = _Linear(n_embd, hidden)
        self.proj_out = _Linear(hidden, n_embd, std=out_std)

    def forward(self, x: Tensor) -> Tensor:
        return self.proj_out(self.activation(self.proj_in(x)))


class Gated(nn.Module):
    """W_out (α · f(W₁x) ⊙ W₂x). With SiLU as f, this is Llama's layer, SwiGLU (Shazeer 2020).

    f(W₁x) is called the gate, because it sets how much of W₂x gets through.
    """

    def __init__(
        self,
        activation: Callable,
        n_embd: int,
        hidden: int | None = None,
        alpha: float | None = 1.0,
        out_std: float = _STD,
    ) -> None:
        super().__init__()
        hidden = _hidden_size(hidden, n_embd, factors=2)
        self.activation = activation
        self.alpha = _alpha(alpha, n_embd, factors=2)  # 1 by default; None asks for TriPLU's rule
        self.proj_in = _Linear(n_embd, 2 * hidden)
        self.proj_out = _Linear(hidden, n_embd, std=out_std)
        self.multiplications = hidden

    def forward(self, x: Tensor) -> Tensor:
        gate, value = self.proj_in(x).chunk(2, dim=-1)
        return self.proj_out(self.alpha * self.activation(gate) * value)


# ---- The transformer ----


@dataclass
class GPTConfig:
    vocab_size: int
    block_size: int = 128
    n_layer: int = 2
    n_head: int = 2
    n_embd: int = 96
    dropout: float = 0.0
    # The feed-forward layer. Give a name from FFNS below, or a class of your own. For options, give
    # a dict, such as {"kind": "triplu", "hidden": 128}. A list has one such entry for each block,
    # and None leaves a block without the layer. The dict of any layer can also hold "rezero" and
    # "rescale". These two options are explained below, at _rezero_gain and _rescale_ffn.
    ffn: str | dict | list | Callable | None = "triplu"
    attn_product: bool = False  # multiply inside attention too, a variant from the TriPLU paper
    # The remaining settings are not from the TriPLU paper.
    rotary: bool = False  # rotary positions (Su et al. 2021) in place of learned ones
    qk_norm: bool = False  # normalise queries and keys, which allows higher learning rates
    out_std: float = _STD  # the standard deviation of each proj_out's initial weights
    tie_weights: bool = False  # the head shares the embedding's matrix, as in nanoGPT
    seed: int = 0  # for layers that make a random choice at each step; see GPT.set_step
    look_back: int = 0  # mix this many earlier tokens into the inputs of attention and the FFN
    ffn_init: Literal["own", "model"] = "own"  # model: initialise the FFN's nn.Linear like ours

    def __post_init__(self) -> None:
        _check_config(self)


class _Attention(nn.Module):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.config = config
        self.qkv = _Linear(config.n_embd, 3 * config.n_embd)
        self.factor = _Linear(config.n_embd, config.n_embd) if config.attn_product else None
        self.proj_out = _Linear(config.n_embd, config.n_embd, std=config.out_std)
        # For study.py's report: a token's multiplications in q @ k and in att @ v.
        self.multiplications = 2 * config.block_size * config.n_embd

    def forward(self, x: Tensor) -> Tensor:
        B, T, C = x.shape
        heads = self.qkv(x).view(B, T, 3, self.config.n_head, -1)
        q, k, v = (part.transpose(1, 2) for part in heads.unbind(2))  # (B, n_head, T, head size)
        if self.config.qk_norm:
            q = F.rms_norm(q, q.shape[-1:], eps=1e-6).type_as(v)
            k = F.rms_norm(k, k.shape[-1:], eps=1e-6).type_as(v)
        if self.config.rotary:
            q = _rotate(q)
            k = _rotate(k)
        dropout = self.config.dropout if self.training else 0.0
        y = F.scaled_dot_product_attention(q, k, v, dropout_p=dropout, is_causal=True)
        y = y.transpose(1, 2).reshape(B, T, C)
        if self.factor is not None:
            # attn_product multiplies y by one more projection of x. We did not have the TriPLU
            # paper's formula for this, so we chose one.
            # We divide self.factor(x) by its initial standard deviation, so that y keeps its scale.
            factor_std = _STD * math.sqrt(C)
            y = y * self.factor(x) / factor_std
        return self.proj_out(y)


def _rotate(x: Tensor) -> Tensor:
    """Rotary positions: turn each pair of features by an angle that grows with the position."""
    T = x.size(-2)  # x is (B, n_head, T, head size)
    pairs = x.size(-1) // 2
    # How fast each pair turns, in radians per token: from 1 down to about 1/10,000.
    speeds = 10_000 ** -(torch.arange(pairs, device=x.device) / pairs)
    angles = torch.arange(T, device=x.device)[:, None] * speeds  # (T, pairs)
    cos = angles.cos().to(x.dtype)
    sin = angles.sin().to(x.dtype)
    a, b = x.chunk(2, dim=-1)  # feature i is paired with feature i + pairs
    return torch.cat([a * cos - b * sin, a * sin + b * cos], dim=-1)


class _Block(nn.Module):
    def __init__(self, config: GPTConfig, options: dict[str, Any] | None) -> None:
        super().__init__()
        self.dropout = nn.Dropout(config.dropout)
        self.attn_norm = nn.LayerNorm(config.n_embd, bias=False)
        self.attn_mix = _LookBack(config) if config.look_back else nn.Identity()
        self.attn = _Attention(config)
        if options is not None:
            self.ffn_norm = nn.LayerNorm(config.n_embd, bias=False)
            self.ffn_mix = _LookBack(config) if config.look_back else nn.Identity()
        with _own_random_stream():  # also without an FFN, so that later weights do not shift
            self.ffn: Any = None if options is None else _build_ffn(config, options)
        # Two optional numbers can multiply the FFN's output. Both are None by default.
        self.gain = _rezero_gain(options, config.n_embd)  # learned, for the option "rezero"
        self.rescale: Tensor | None  # this only declares the type, and the next line creates it
        self.register_buffer("rescale", None)  # fixed, for the option "rescale"

    def forward(self, x: Tensor) -> Tensor:
        y = self.attn(self.attn_mix(self.attn_norm(x)))
        x = x + self.dropout(y)
        if self.ffn is None:
            return x
        y = self.ffn(self.ffn_mix(self.ffn_norm(x)))
        y = self.dropout(y)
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


class _Embedding(nn.Embedding):
    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=_STD)


class GPT(nn.Module):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.config = config
        ffn_options = _ffn_options(config)  # one entry for each block
        self.tokens = _Embedding(config.vocab_size, config.n_embd)
        self.positions = None if config.rotary else _Embedding(config.block_size, config.n_embd)
        self.dropout = nn.Dropout(config.dropout)
        self.blocks = nn.ModuleList(_Block(config, options) for options in ffn_options)
        self.norm = nn.LayerNorm(config.n_embd, bias=False)
        self.head = _Linear(config.n_embd, config.vocab_size)
        if config.tie_weights:
            self.head.weight = self.tokens.weight
        for block, options in zip(self.blocks, ffn_options):
            if options is not None:
                _rescale_ffn(block, config.n_embd, options.get("rescale", False))

    def forward(self, idx: Tensor) -> Tensor:
        """Token ids (B, T) -> the logits of each next token, (B, T, vocab_size)."""
        T = idx.size(1)
        if self.config.block_size < T:
            raise ValueError(f"{T} tokens do not fit block_size={self.config.block_size}")
        x = self.tokens(idx)  # (B, T, n_embd)
        if self.positions is not None:
            x = x + self.positions(torch.arange(T, device=idx.device))
        x = self.dropout(x)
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


# ---- Variants of TriPLU ----


class Product(nn.Module):
    """W_out (α · W₁x ⊙ … ⊙ W_degree x): TriPLU with any number of factors.

    The TriPLU paper tries degrees 2 and 4, to see whether 3 is special. It also has a variant that
    normalises the product, to keep training stable at high learning rates. We chose how to do that:
    with `norm`, we divide the product by its root mean square. It then needs no scaling up, so α
    is 1 by default.
    """

    def __init__(
        self,
        n_embd: int,
        degree: int = 3,
        hidden: int | None = None,
        alpha: float | None = None,
        learn_alpha: bool = False,
        norm: bool = False,
        out_std: float = _STD,
    ) -> None:
        super().__init__()
        if not isinstance(degree, int) or not 2 <= degree <= 16:
            raise ValueError(f"degree must be a whole number from 2 to 16, not {degree!r}")
        if norm and alpha is None:
            alpha = 1.0
        hidden = _hidden_size(hidden, n_embd, factors=degree)
        alpha = _alpha(alpha, n_embd, factors=degree)
        self.degree = degree
        self.norm = norm
        self.proj_in = _Linear(n_embd, degree * hidden)
        self.proj_out = _Linear(hidden, n_embd, std=out_std)
        self.alpha = nn.Parameter(torch.tensor(alpha)) if learn_alpha else alpha
        self.multiplications = (degree - 1) * hidden

    def forward(self, x: Tensor) -> Tensor:
        factors = self.proj_in(x).chunk(self.degree, dim=-1)  # each is (..., hidden)
        product = reduce(torch.mul, factors)
        if self.norm:
            product = F.rms_norm(product, product.shape[-1:], eps=1e-8)
        return self.proj_out(self.alpha * product)


class GatedProduct(nn.Module):
    """W_out (α · SiLU(W₁x) ⊙ W₂x ⊙ W₃x): TriPLU with a gate, to show whether a gate matters.

    The TriPLU paper calls it `triple_swiglu`. We did not have its formula, so this form is ours.
    """

    def __init__(
        self,
        n_embd: int,
        hidden: int | None = None,
        alpha: float | None = None,
        out_std: float = _STD,
    ) -> None:
        super().__init__()
        hidden = _hidden_size(hidden, n_embd, factors=3)
        self.alpha = _alpha(alpha, n_embd, factors=3)
        self.proj_in = _Linear(n_embd, 3 * hidden)
        self.proj_out = _Linear(hidden, n_embd, std=out_std)
        self.multiplications = 2 * hidden

    def forward(self, x: Tensor) -> Tensor:
        gate, a, b = self.proj_in(x).chunk(3, dim=-1)
        return self.proj_out(self.alpha * F.silu(gate) * a * b)


class Power(nn.Module):
    """TriPLU in which each factor z is raised to a learned power p, one for each hidden feature.

    The TriPLU paper names three forms and finds them weaker. These definitions are ours:
        "log"        the product of |z| ** p, which loses the signs
        "hard_sign"  the same, times the product of the signs
        "integer"    the product of z ** round(p); gradients pass through the rounding unchanged
    """

    def __init__(
        self,
        n_embd: int,
        form: str = "log",
        hidden: int | None = None,
        alpha: float | None = None,
        out_std: float = _STD,
    ) -> None:
        super().__init__()
        if form not in ("log", "hard_sign", "integer"):
            raise ValueError(f"form must be log, hard_sign or integer, not {form!r}")
        hidden = _hidden_size(hidden, n_embd, factors=3)
        self.form = form
        self.alpha = _alpha(alpha, n_embd, factors=3)
        self.proj_in = _Linear(n_embd, 3 * hidden)
        self.proj_out = _Linear(hidden, n_embd, std=out_std)
        # We store p - 1, so that weight decay pulls each power towards 1.
        self.weight = nn.Parameter(torch.zeros(3, hidden))
        self.multiplications = 3 * hidden

    def forward(self, x: Tensor) -> Tensor:
        z = self.proj_in(x).unflatten(-1, (3, -1)).to(self.weight.dtype)  # (..., 3, hidden)
        sign = z.detach().sign()
        power = 1 + self.weight
        if self.form == "integer":
            # Rounding has no gradient. Adding this zero keeps the rounded value, but lets the
            # gradient through. That is the straight-through estimator.
            zero_with_gradient = power - power.detach()
            power = power.detach().round() + zero_with_gradient
            sign = torch.where(power % 2 == 0, 1.0, sign)  # an even power is never negative
        # The product of all |z| ** power is exp(Σ power · log |z|). The 1e-6 avoids log(0).
        logarithms = power * (z.abs() + 1e-6).log()
        product = logarithms.sum(-2).exp()  # (..., hidden)
        if self.form != "log":
            product = product * sign.prod(-2)
        return self.proj_out(self.alpha * product)


def _triplu(n_embd: int, norm: bool = False, **options: Any) -> nn.Module:
    """TriPLU, or with `norm` the variant that normalises its product."""
    if norm:
        return Product(n_embd, degree=3, norm=True, **options)
    return TriPLU(n_embd, **options)


def _relu_squared(x: Tensor) -> Tensor:
    """The activation function of So et al. 2021."""
    return F.relu(x).square()


# Every kind of layer, by name. Each takes n_embd, and then its options. Add your own here.
FFNS: dict[str, Callable[..., nn.Module]] = {
    "mlp": partial(MLP, F.gelu),
    "relu2": partial(MLP, _relu_squared),
    "swiglu": partial(Gated, F.silu),
    "geglu": partial(Gated, F.gelu),
    "triplu": _triplu,
    "bilinear": partial(Product, degree=2),
    "product": Product,
    "gated_product": GatedProduct,
    "power": Power,
}


# ---- Options that work with any layer ----


class _LookBack(nn.Module):
    """Mix earlier tokens into each token: x[t] + a · x[t-1] + b · x[t-2] + …

    The shares a, b, … are learned, and every feature has its own. Each token then sees the last few
    tokens directly, which leaves attention free for other work. The idea comes from Canon layers
    (Allen-Zhu 2025).
    """

    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.shares = nn.Parameter(torch.zeros(config.look_back, config.n_embd))  # oldest first
        self.multiplications = self.shares.numel()

    def forward(self, x: Tensor) -> Tensor:
        T = x.size(1)
        padded = F.pad(x, (0, 0, len(self.shares), 0))  # (B, look_back + T, n_embd)
        # Multiplying by 5 makes the shares learn 5 times as fast, because AdamW's step has the same
        # size whatever the gradient's scale. We did not tune the 5.
        shares = 5 * self.shares
        for start, share in enumerate(shares):
            earlier = padded[:, start : start + T]  # x, delayed by look_back - start tokens
            x = x.addcmul(share, earlier)  # x + share * earlier
        return x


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


# ==================================================================================================
# You can stop reading here. What follows sets initial scales, and checks the arguments.
# ==================================================================================================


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
    gelu_features = F.gelu(_Linear(n_embd, n_embd)(x))  # any hidden size gives the same answer
    wanted = relative_size * _root_mean_square([gelu_features])
    features, output = _run_once(block.ffn, x)
    measured = _root_mean_square(features or [output])
    # Values that are all zero have no size to match, so then we use relative_size itself.
    multiplier = torch.where(measured > 0, wanted / measured, float(relative_size))

    linears = {name for name, part in block.ffn.named_modules() if isinstance(part, nn.Linear)}
    has_usual_form = features and linears == {"proj_in", "proj_out"}
    if has_usual_form and type(block.ffn.proj_out) in (nn.Linear, _Linear):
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
    """A linear layer that first multiplies its input by `alpha`, which is not TriPLU's α."""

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

    weight = layer.proj_out.weight
    scaled = weight * (old_size / new_size)
    if not (0 < new_size < math.inf and scaled.isfinite().all()):
        sizes = f"the new layer's output has size {new_size:g}, and the old one's {old_size:g}"
        raise ValueError(f"cannot match the scales: {sizes}; use the new layer as it is")
    weight.copy_(scaled)
    return layer


# ---- Checking the arguments, and building each FFN from them ----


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
    kind = options.get("kind")
    own_options = {name: options[name] for name in options if name not in _BLOCK_OPTIONS}
    if callable(kind):
        make = kind
    elif isinstance(kind, str) and kind in FFNS:
        make = FFNS[kind]
        _check_options(kind, own_options)
    else:
        raise ValueError(f"unknown ffn kind {kind!r}; choose from {', '.join(FFNS)}")

    out_std = config.out_std
    if options.get("rezero") and out_std == 0:
        out_std = _STD  # if the gain and proj_out were both zero, neither would get a gradient
    if "out_std" in _argument_names(make):
        own_options.setdefault("out_std", out_std)
    layer = make(config.n_embd, **own_options)
    if not isinstance(layer, nn.Module):
        raise ValueError(f"an ffn must give an nn.Module, not {type(layer).__name__}")
    if config.ffn_init == "model":
        _initialise_like_ours(layer, out_std)
    return layer


def _initialise_like_ours(layer: nn.Module, out_std: float) -> None:
    """So that a layer from elsewhere does not win or lose just by its initialisation."""
    for name, part in layer.named_modules():
        if isinstance(part, nn.Linear):
            nn.init.normal_(part.weight, std=out_std if name.endswith("proj_out") else _STD)
            if part.bias is not None:
                nn.init.zeros_(part.bias)


def _argument_names(make: Callable) -> list[str]:
    if make is _triplu:
        return [*_argument_names(TriPLU), "norm"]
    already_given = getattr(make, "keywords", {})  # such as the bilinear layer's degree
    return [name for name in inspect.signature(make).parameters if name not in already_given]


def _check_options(kind: str, options: dict[str, Any]) -> None:
    known = [name for name in _argument_names(FFNS[kind]) if name not in ("n_embd", "out_std")]
    for name, value in options.items():
        if name not in known:
            raise ValueError(f"ffn {kind!r} has no option {name!r}; it has {', '.join(known)}")
        # Without this check, the text "false" would count as true.
        if name in ("learn_alpha", "norm") and value not in (True, False):
            raise ValueError(f"{name} must be True or False, not {value!r}")


def _check_config(config: GPTConfig) -> None:
    if min(config.vocab_size, config.block_size, config.n_layer, config.n_head, config.n_embd) < 1:
        raise ValueError("vocab_size, block_size, n_layer, n_head and n_embd must be positive")
    multiple = config.n_head
    if config.rotary:  # it turns each head's features in pairs
        multiple *= 2
    if config.n_embd % multiple:
        raise ValueError(
            f"n_embd={config.n_embd} must be a multiple of {multiple} for n_head={config.n_head}"
        )
    if isinstance(config.ffn, list | tuple) and len(config.ffn) != config.n_layer:
        raise ValueError(f"ffn lists {len(config.ffn)} layers, but n_layer is {config.n_layer}")
    if not (0 <= config.dropout <= 1 and config.out_std >= 0):
        raise ValueError("dropout must be from 0 to 1, and out_std cannot be negative")
    if config.ffn_init not in ("own", "model"):
        raise ValueError(f"ffn_init must be 'own' or 'model', not {config.ffn_init!r}")
    if not 0 <= config.look_back <= 16:
        raise ValueError(f"look_back must be from 0 to 16, not {config.look_back}")


def _positive_whole_number(name: str, value: Any) -> int:
    if not isinstance(value, int) or value < 1:
        raise ValueError(f"{name} must be a positive whole number, not {value!r}")
    return value


def _number(name: str, value: Any) -> float:
    if not isinstance(value, int | float):
        raise ValueError(f"{name} must be a number, not {value!r}")
    return float(value)
