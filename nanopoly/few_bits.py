"""Rounding a model to few bits, and adding noise to it. No model file needs to know of this."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from nanopoly import roles
from nanopoly.configurator import Config


def quantize(weight: Tensor, bits: float) -> Tensor:
    """The rounding that training uses: 1 bit, three values (1.58 bits), or 2 to 16 bits."""
    whole, spacing = _whole_numbers(weight, bits)
    return whole * spacing


def _whole_numbers(weight: Tensor, bits: float) -> tuple[Tensor, Tensor]:
    """A rounded weight is a whole number, times one spacing that the whole tensor shares."""
    mean_size = weight.abs().mean()
    if bits == 1:
        return torch.where(weight < 0, -1.0, 1.0), mean_size
    if bits == 1.58:
        return _snap(weight, mean_size, bits=2)
    # A grid of two bits that reached the largest weight would round nearly all the others to zero.
    # For bell-shaped weights, the best end for the grid is near 0.8 · bits · mean|w|.
    clip = torch.minimum(weight.abs().max(), 0.8 * bits * mean_size)
    return _snap(weight, clip, bits)


def round_to_grid(x: Tensor, bits: float, clip: Tensor) -> Tensor:
    """Round to the nearest of 2^bits - 1 evenly spaced values from -clip to clip."""
    whole, spacing = _snap(x, clip, bits)
    return whole * spacing


def round_values(x: Tensor, bits: int) -> Tensor:
    """Each token gets a grid of its own, since a shared grid would leak later tokens."""
    return round_to_grid(x, bits, clip=3 * x.std(-1, keepdim=True))


def round_with_best_clip(weight: Tensor, bits: float) -> Tensor:
    """Rounding after training: try several ends for the grid, and keep the smallest error."""
    if bits < 2:
        return quantize(weight, bits)
    clips = torch.linspace(0.15, 1.0, 18, device=weight.device) * weight.abs().max()
    candidates = (round_to_grid(weight, bits, clip) for clip in clips)
    return min(candidates, key=lambda rounded: (rounded - weight).square().sum().item())


def _snap(x: Tensor, clip: Tensor, bits: float) -> tuple[Tensor, Tensor]:
    largest = 2 ** (bits - 1) - 1
    spacing = clip.clamp(min=1e-12) / largest  # a matrix may be all zeros
    return (x / spacing).round().clamp(-largest, largest), spacing


# ---- Training with them ----


def few_bit_weights(model: nn.Module, bits: float) -> dict[str, Tensor]:
    """Every matrix and embedding, rounded."""
    weights = to_round(model)
    return {name: _straight_through(w, quantize(w.detach(), bits)) for name, w in weights.items()}


def _straight_through(precise: Tensor, rounded: Tensor) -> Tensor:
    """The rounded values, with the gradient of the precise ones, since rounding has none."""
    return rounded + (precise - precise.detach())


def to_round(model: nn.Module) -> dict[str, Tensor]:
    return roles.parameters(model, *roles.MATRICES, "embedding")


class FewBit(nn.Module):
    """Runs `model` on rounded weights. The model keeps the precise ones, which are what learns.

    In training, every weight is then multiplied by 1 + noise · ε.
    """

    def __init__(self, model: nn.Module, bits: float, noise: float = 0.0) -> None:
        super().__init__()
        self.model = model
        self.bits = bits
        self.noise = noise
        self.noisy = list(roles.parameters(model)) if noise else []

    def forward(self, idx: Tensor) -> Tensor:
        used = few_bit_weights(self.model, self.bits) if self.bits else {}
        if self.model.training:
            precise = dict(self.model.named_parameters())
            for name in self.noisy:
                weight = used.get(name, precise[name])
                used[name] = weight * (1 + self.noise * torch.randn_like(weight))
        return torch.func.functional_call(self.model, used, idx)


def with_few_bits(model: nn.Module, config: Config) -> nn.Module:
    """The model itself, unless the run rounds its weights or adds noise to them."""
    is_plain = not (config.weight_bits or config.weight_noise)
    return model if is_plain else FewBit(model, config.weight_bits, config.weight_noise)


def disturb_values(model: nn.Module, bits: int, noise: float = 0.0, dropout: float = 0.0) -> None:
    """Round the norms' outputs, or add noise to them."""
    if not (bits or noise or dropout):
        return
    for norm in norms(model):
        # A hook would not do: torch.compile overlooks those, and could reuse another model's graph.
        norm.forward = partial(_disturbed, norm, bits, noise, dropout)  # type: ignore[method-assign]


def norms(model: Any) -> list[nn.Module]:
    """The norms, whose outputs are the values that attention, the FFNs and the head read."""
    outside_ffns = {name: part for name, part in model.named_modules() if ".ffn." not in name}
    # A class of the user's own is a norm if any one of them is named as a norm.
    named = (type(part) for name, part in outside_ffns.items() if name.endswith("norm"))
    classes: Any = nn.RMSNorm, *(cls for cls in named if cls is not nn.Identity)
    found = {
        name: part
        for name, part in model.named_modules()
        if isinstance(part, nn.LayerNorm) or (name in outside_ffns and isinstance(part, classes))
    }
    for number in range(len(model.blocks)):
        if not any(name.startswith(f"blocks.{number}.") for name in found):
            cause = f"blocks.{number} has no norm whose output could be rounded or disturbed"
            raise ValueError(f"{cause}; give your own a name that ends in norm, such as ffn_norm")
    return list(found.values())


def _disturbed(norm: nn.Module, bits: int, noise: float, dropout: float, x: Tensor) -> Tensor:
    x = type(norm).forward(norm, x)
    if bits:
        x = _straight_through(x, round_values(x.detach(), bits))
    if noise and norm.training:
        x = x + noise * x.std(-1, keepdim=True) * torch.randn_like(x)
    return F.dropout(x, dropout, norm.training)


# ---- Packing them ----


def _code(bits: float) -> tuple[Tensor, Tensor]:
    """The whole numbers that a weight can be, and the place values of a byte in that base.

    For three values, a byte holds five digits in base 3, because 3⁵ is at most 256.
    """
    largest = max(2 ** (int(bits) - 1) - 1, 1)
    numbers = torch.arange(-largest, largest + 1, 2 if bits == 1 else 1)  # one bit has no zero
    digits_per_byte = int(8 / math.log2(len(numbers)))
    return numbers, len(numbers) ** torch.arange(digits_per_byte)


def pack(weight: Tensor, bits: float) -> dict[str, Any]:
    whole, spacing = _whole_numbers(weight.detach(), bits)
    numbers, places = _code(bits)
    digits = torch.searchsorted(numbers, whole.flatten().long())
    digits = F.pad(digits, (0, -len(digits) % len(places)))  # fill up the last byte
    packed_bytes = (digits.view(-1, len(places)) @ places).byte()
    return dict(shape=list(weight.shape), spacing=spacing.item(), bytes=packed_bytes)


def unpack(packed: dict[str, Any], bits: float) -> Tensor:
    """Exactly what quantize() gave for the weight that was packed."""
    numbers, places = _code(bits)
    digits = packed["bytes"][:, None] // places % len(numbers)  # (byte, digit)
    digits = digits.flatten()[: math.prod(packed["shape"])]
    return numbers[digits].view(packed["shape"]) * packed["spacing"]
