"""Which matrices of a layer read its input, and which write its output? Its gradients tell.

If input feature 0 is zero for every token, the weights that read it get a gradient of exactly zero.
If the loss ignores output feature 1, so do the weights that write it. So we look for a zero slice
in each gradient. That works however the layer is written: with Linear, @, einsum or a GPU kernel.
"""

from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from nanopoly.trial import undone


@dataclass
class Trace:
    reads: dict[str, int]  # the name of each matrix that reads the input, and along which axis
    writes: dict[str, int]  # likewise for those that write the output
    unused: set[str]  # the matrices that got no gradient at all, such as an idle expert's


def is_matrix_like(p: Tensor) -> bool:
    return p.squeeze().dim() > 1


def trace(layer: nn.Module, x: Tensor) -> Trace:
    """`x` is a random input, of the layer's width and on its device."""
    x = x.clone()
    x[..., 0] = 0
    output_gradient = torch.randn_like(x)
    output_gradient[..., 1:2] = 0
    with undone(layer), torch.enable_grad():
        _randomise(layer, x.size(-1))
        # Adding x gives the sum a gradient even if the layer has nothing to learn.
        (x.requires_grad_() + layer.eval()(x)).backward(output_gradient)

    found = Trace({}, {}, set())
    for name, p in layer.named_parameters():
        if not (p.requires_grad and is_matrix_like(p)):
            continue
        if p.grad is None or not p.grad.any():
            found.unused.add(name)
            continue
        gradient = p.grad.to_dense()
        for axis in range(p.dim()):
            if p.size(axis) == x.size(-1) and not gradient.select(axis, 0).any():
                found.reads[name] = axis
            if p.size(axis) == x.size(-1) and not gradient.select(axis, 1).any():
                found.writes[name] = axis
    layer.zero_grad()
    return found


@torch.no_grad()
def is_linear_in(layer: nn.Module, names: Collection[str], x: Tensor) -> bool:
    """Whether the output is a linear function of these matrices together, as of one proj_out."""

    def output(factor: float) -> Tensor:
        with undone(layer):  # so that every call draws the same random weights
            _randomise(layer, x.size(-1))
            for name in names:
                layer.get_parameter(name).mul_(factor)
            return layer.eval()(x.clone())

    without = output(0)
    their_part = output(1) - without
    errors = [output(factor) - without - factor * their_part for factor in (2, -1)]
    return all(error.norm() < 1e-3 * their_part.norm() for error in errors)


@torch.no_grad()
def _randomise(layer: nn.Module, width: int) -> None:
    """Weights that are initialised to zero would hide what the others do."""
    for p in layer.parameters():
        if p.requires_grad and is_matrix_like(p):
            p.copy_(torch.randn_like(p) / width**0.5)
        elif p.requires_grad:
            p.copy_(torch.rand_like(p))
