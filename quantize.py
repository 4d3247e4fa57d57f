"""Few-bit weights, for any model and from outside it. Every scale is per tensor."""

import torch
from torch import Tensor, nn


def quantize(weight: Tensor, bits: float) -> Tensor:
    """The rounding that training uses: 1 bit, three values (1.58 bits), or 2 to 16 bits."""
    if bits == 1:
        return torch.where(weight < 0, -1.0, 1.0) * weight.abs().mean()
    if bits == 1.58:
        return _snap(weight, weight.abs().mean(), steps=1)
    # For bell-shaped weights the best clip is near 0.8 · bits · mean|w|. Stretching two bits out to
    # the largest weight would round nearly all the others to zero.
    return round_to_grid(weight, bits, weight.abs().max().minimum(0.8 * bits * weight.abs().mean()))


def round_to_grid(x: Tensor, bits: float, clip: Tensor) -> Tensor:
    """To the nearest of 2^bits - 1 evenly spaced values from -clip to clip."""
    return _snap(x, clip, steps=2 ** (bits - 1) - 1)


def round_with_best_clip(weight: Tensor, bits: float) -> Tensor:
    """Rounding after training: clip at the share of the largest weight that errs least."""
    if bits < 2:
        return quantize(weight, bits)
    clips = torch.linspace(0.15, 1.0, 18, device=weight.device) * weight.abs().max()
    candidates = (round_to_grid(weight, bits, clip) for clip in clips)
    return min(candidates, key=lambda rounded: (rounded - weight).square().sum().item())


def _snap(x: Tensor, clip: Tensor, steps: float) -> Tensor:
    spacing = clip.clamp(min=1e-12) / steps  # a matrix may start as all zeros
    return (x / spacing).round().clamp(-steps, steps) * spacing


def few_bit_weights(model: nn.Module, bits: float) -> dict[str, Tensor]:
    """Every Linear's and Embedding's weight, rounded, with the gradient of the unrounded one."""
    kinds = nn.Linear | nn.Embedding
    rounded = {id(module.weight) for module in model.modules() if isinstance(module, kinds)}
    return {
        name: quantize(weight.detach(), bits) + (weight - weight.detach())  # straight through
        for name, weight in model.named_parameters()
        if id(weight) in rounded
    }


class FewBit(nn.Module):
    """Runs `model` on rounded weights. The model keeps the precise ones, which are what learns."""

    def __init__(self, model: nn.Module, bits: float) -> None:
        super().__init__()
        self.model, self.bits = model, bits

    def forward(self, idx: Tensor) -> Tensor:
        return torch.func.functional_call(self.model, few_bit_weights(self.model, self.bits), idx)
