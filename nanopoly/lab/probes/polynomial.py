"""A layer of degree two is one tensor B, with y[o] = x @ B[o] @ x. docs/lesson2.md explains it.

Everything here uses only a layer's outputs, so it works however the layer is written. A layer is
any function from (tokens, width) to (tokens, outputs).
"""

from collections.abc import Callable

import torch
from torch import Tensor

Layer = Callable[[Tensor], Tensor]


@torch.no_grad()
def tensor_of(layer: Layer, width: int) -> Tensor:
    """The symmetric B, of shape (outputs, width, width), with layer(x)[o] = x @ B[o] @ x."""
    basis = torch.eye(width)
    alone = layer(basis)  # (width, outputs): the outputs when one feature is 1, and the rest 0
    B = torch.zeros(alone.shape[1], width, width)
    for i in range(width):  # feature i, paired with itself and with each later feature
        together = layer(basis[i] + basis[i:])
        interaction = together - alone[i] - alone[i:]  # as in (p + q)² − p² − q² = 2pq
        B[:, i, i:] = B[:, i:, i] = interaction.T / 2
    return B


def with_constant(layer: Layer, width: int) -> Layer:
    """The layer as a function of one more feature, t, which is 1 for every real input.

    Biases add a linear term and a constant term, which x @ B[o] @ x cannot hold. Multiplied by t
    and by t², they are of degree two like the rest.
    """
    basis = torch.eye(width)
    constant = layer(torch.zeros(1, width))
    linear = (layer(basis) - layer(-basis)) / 2

    def extended(features: Tensor) -> Tensor:
        x, t = features.split([width, 1], dim=-1)
        return layer(x) + (t - 1) * (x @ linear) + (t**2 - 1) * constant

    return extended


def has_degree_two(layer: Layer, x: Tensor, y: Tensor) -> bool:
    """Whether the outputs y, at the inputs x, are those of a polynomial of degree two.

    Along any line such a layer is a parabola, so three points in equal steps predict the fourth.
    """
    step = torch.randn_like(x) * x.std()
    first, second, third = (layer(x - n * step) for n in (3, 2, 1))
    tolerance = 1e-4 * first.norm()  # rounding in float32 stays far below this
    is_parabola = (first - 3 * second + 3 * third - y).norm() <= tolerance
    is_straight = (first - 2 * second + third).norm() <= tolerance
    return bool(is_parabola and not is_straight)


def directions_of(matrix: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The `count` eigenvalues of largest magnitude, and their eigenvectors, one in each row."""
    values, vectors = torch.linalg.eigh(matrix)
    largest = values.abs().argsort(descending=True)[:count]
    return values[largest], vectors.T[largest]


def terms(x: Tensor, values: Tensor, vectors: Tensor) -> Tensor:
    """What each direction v adds to x @ matrix @ x: its eigenvalue times (v · x)²."""
    return values * (x @ vectors.T).square()
