"""model_pyramid's flat GPT with no floats: from token ids to logits, every tensor is an integer.

A value x is held as round(x · 2^12) in an int64, so a product of two must be divided by 2^12. A
weight matrix is small whole numbers (±1 at one bit) and one multiplier. This is not a fast path.

Nothing can overflow. A value past ±2^23, which stands for ±2048, is refused, and so is a model with
a sum of over 2^14 terms, or a row of weights whose sizes add up to over 2^15. So:

    a sum of products of values, or of their differences    2^14 · 2^24 · 2^24 = 2^62
    a row of weights · its multiplier's 2^24 · values       2^15 · 2^24 · 2^23 = 2^62
    a sum of 8-bit weights · 16-bit values, times a clip    2^14 · 2^7 · 2^15 · 2^23 = 2^59
"""

import copy
import math
from typing import Any

import torch
from torch import Tensor, nn

from nanopoly.model_files import model_file

_ONE, _LIMIT = 2**12, 2**23  # of values
_FINE = 2**24  # what stands for 1 in a multiplier
_MOST_TERMS, _LARGEST_ROW = 2**14, 2**15
_TABLE_STEP = _ONE // 256  # a table has 4,096 entries, for the values from 0 to 16


class IntegerGPT(nn.Module):
    """`model` in whole numbers, on the CPU. `run` is the config in its checkpoint."""

    def __init__(self, model: Any, run: dict[str, Any]) -> None:
        """The only place that computes with floats: it turns them into integers, once."""
        super().__init__()
        _check(model)
        self.gpt, self.config = copy.deepcopy(model).cpu(), model.config
        self.steps = _steps(run["activation_bits"]) if run.get("activation_bits") else 0
        weight_steps = _steps(min(run["weight_bits"] or 8, 8))  # finer weights get 8 bits here
        for part in self.gpt.modules():
            if isinstance(part, nn.Linear | nn.Embedding):
                _make_whole(part, weight_steps)
                continue
            for name, p in list(part.named_parameters(recurse=False)):  # of norms, and gains
                setattr(part, name, nn.Parameter(_fixed(p), requires_grad=False))
            if isinstance(part, nn.LayerNorm):
                part.eps = round(part.eps * _ONE**2)
        x = torch.arange(4096) * _TABLE_STEP / _ONE
        self.exp_table = (_LIMIT * torch.exp(-x)).long()  # its scale cancels in the softmax
        self.gelu_table = _fixed(x * torch.special.ndtr(-x))

    def forward(self, idx: Tensor) -> Tensor:
        return self.logits(idx) / _ONE  # floats again, for the loss or for drawing a token

    def logits(self, idx: Tensor) -> Tensor:
        gpt, positions = self.gpt, torch.arange(idx.size(1))
        x = _embed(gpt.token_embedding, idx) + _embed(gpt.position_embedding, positions)
        for block in gpt.blocks:
            qkv = self.read(block.attn_norm, block.attn.qkv, x)
            x = _in_range(x + _linear(block.attn.proj, self.attend(qkv)))
            if block.ffn is not None:
                h = self.read(block.ffn_norm, block.ffn.proj_in, x)
                side = getattr(block.ffn, "side", None)  # an MLP has none
                h = _matrix_product(h, side) if side else self.gelu(h)
                y = _linear(block.ffn.proj_out, h)
                x = _in_range(x + (y if block.gain is None else _divide(block.gain * y, _ONE)))
        return self.read(gpt.norm, gpt.head, x)

    def read(self, norm: Any, linear: Any, x: Tensor) -> Tensor:
        """linear(norm(x)). Few-bit values go into the matrix multiply as small whole numbers."""
        x, width = _centred(_in_range(x)), x.size(-1)
        sigma = _square_root((x * x).sum(-1, keepdim=True) // width + norm.eps)
        x = _in_range(_divide(x * norm.weight, sigma) + norm.bias)
        if not self.steps:
            return _linear(linear, x)
        variance = _centred(x).square().sum(-1, keepdim=True) // max(width - 1, 1)
        clip = _in_range(3 * _square_root(variance)).clamp(min=1)  # (B, T, 1)
        small = _divide(x * self.steps, clip).clamp(-self.steps, self.steps)  # -7 to 7 at 4 bits
        return _scaled(linear, _divide(small @ linear.weight.long().T * clip, self.steps))

    def attend(self, qkv: Tensor) -> Tensor:
        heads = qkv.unflatten(-1, (3, self.config.n_head, -1))
        q, k, v = (part.transpose(1, 2) for part in heads.unbind(2))  # (B, head, T, head size)
        scores = _over_root((q @ k.mT).tril(), q.size(-1))
        later = torch.ones_like(scores, dtype=torch.bool).triu(1)
        best = scores.masked_fill(later, -_LIMIT).amax(-1, keepdim=True)
        shares = _look_up(self.exp_table, best - scores).masked_fill(later, 0)  # e^(score - best)
        return _divide(shares @ v, shares.sum(-1, keepdim=True)).transpose(1, 2).flatten(2)

    def gelu(self, x: Tensor) -> Tensor:
        """x Φ(x) = max(x, 0) - |x| Φ(-|x|), and the second part soon dies away."""
        return x.clamp(min=0) - _look_up(self.gelu_table, x.abs())


def _embed(table: Any, idx: Tensor) -> Tensor:
    return _scaled(table, table.weight[idx].long() * _ONE)


def _linear(layer: Any, x: Tensor) -> Tensor:
    return _scaled(layer, x @ layer.weight.long().T)


def _scaled(layer: Any, sums: Tensor) -> Tensor:
    return _in_range(_divide(sums * layer.multiplier, _FINE))


def _matrix_product(h: Tensor, side: int) -> Tensor:
    M = h.unflatten(-1, (side, side))
    return _over_root(M @ M, side).flatten(-2)  # the product itself is exact


def _over_root(products: Tensor, n: int) -> Tensor:
    return _in_range(_divide(products, math.isqrt(n * _ONE**2)))


def _centred(x: Tensor) -> Tensor:
    return x - _divide(x.sum(-1, keepdim=True), x.size(-1))


def _square_root(n: Tensor) -> Tensor:
    """Rounded down, for n below 2^50: from the top, keep each bit that leaves root² <= n."""
    root = torch.zeros_like(n)
    for bit in reversed(range(25)):
        trial = root + 2**bit
        root = torch.where(trial * trial <= n, trial, root)
    return root


def _look_up(table: Tensor, x: Tensor) -> Tensor:
    return table[_divide(x, _TABLE_STEP).clamp(0, len(table) - 1)]


def _divide(a: Tensor, b: Tensor | int) -> Tensor:
    return (a + b // 2) // b  # to the nearest


def _in_range(x: Tensor) -> Tensor:
    if x.abs().max() > _LIMIT:
        raise ValueError("a model's value passes ±2,048, which integers cannot hold; use floats")
    return x


# ---- From floats to integers ----


def _fixed(x: Tensor) -> Tensor:
    return _in_range((x * _ONE).round()).long()


def _steps(bits: float) -> int:
    """The largest whole number of a grid."""
    return max(2 ** (int(bits) - 1) - 1, 1)


def _make_whole(layer: Any, steps: int) -> None:
    """Few-bit weights lie on this grid already, with the largest at its end, so none moves."""
    spacing = layer.weight.abs().max().clamp(min=1e-12) / steps
    whole = (layer.weight / spacing).round().to(torch.int8)
    multiplier = (spacing * getattr(layer, "alpha", 1) * _FINE).round().item()  # alpha: of rescale
    rows = whole.abs().sum(1) if isinstance(layer, nn.Linear) else whole.abs()
    if not rows.max().item() * multiplier <= _LARGEST_ROW * _FINE:
        raise ValueError(f"integers could overflow: a row of weights adds up past {_LARGEST_ROW:,}")
    layer.weight, layer.multiplier = nn.Parameter(whole, requires_grad=False), int(multiplier)


def _check(model: Any) -> None:
    file = model_file("pyramid")
    ffns = [block.ffn for block in model.blocks if block.ffn is not None]
    others = [ffn for ffn in ffns if type(ffn) is not file.MLP]
    are_known = all(type(ffn) is file.Matrix and not ffn.shifts for ffn in others)
    if not (type(model) is file.GPT and model.config.n_embd and are_known):
        raise ValueError("integers need model='pyramid' with n_embd, and plain matrix or mlp FFNs")
    widths = [part.in_features for part in model.modules() if isinstance(part, nn.Linear)]
    if max(model.config.block_size, *widths) > _MOST_TERMS:
        raise ValueError(f"integers could overflow: a width or block_size is over {_MOST_TERMS:,}")
