"""Checks for the lessons' tasks. Each compares a student's function with nanopoly's own code."""

import math
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from nanopoly import math_shapes, model_shapes, model_triplu, paired
from nanopoly.lab.probes import polynomial


@dataclass
class Case:
    about: str  # as the student reads it
    arguments: tuple
    expected: Any
    mistakes: dict[str, Any]  # for each hint, the result of the mistake that earns it


def check(task: str, function: Callable) -> None:
    """Say that the function is right, or what is off."""
    print(f"{task}: {fault(task, function) or 'correct.'}")


def fault(task: str, function: Callable) -> str | None:
    """What is off in the first case that the function gets wrong. Its own errors pass through."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(0)
        for case in TASKS[task]():
            result = function(*case.arguments)
            if result is None:
                return "not done yet, since the function returns nothing."
            if not _is_close(result, case.expected):
                hints = [hint for hint, wrong in case.mistakes.items() if _is_close(result, wrong)]
                return " ".join([f"for {case.about},", _difference(result, case.expected), *hints])
    return None


def _numbers(value: Any) -> torch.Tensor | None:
    try:
        return torch.as_tensor(value, dtype=torch.float64)
    except (TypeError, ValueError, RuntimeError):
        return None


def _is_close(result: Any, expected: Any) -> bool:
    found = _numbers(result)
    wanted = torch.as_tensor(expected, dtype=torch.float64)
    if found is None or found.shape != wanted.shape:
        return False
    return bool((found - wanted).norm() <= 1e-3 * wanted.norm())


def _difference(result: Any, expected: Any) -> str:
    found = _numbers(result)
    wanted = torch.as_tensor(expected, dtype=torch.float64)
    shape = tuple(wanted.shape)
    if found is None or found.shape != shape:
        parts = result if isinstance(result, tuple | list) else [result]
        kinds = ", ".join(dict.fromkeys(type(part).__name__ for part in parts))
        given = f"something of type {kinds}" if found is None else f"shape {tuple(found.shape)}"
        needed = f"numbers of shape {shape}" if shape else "one number"
        return f"the result should be {needed}, but you return {given}."
    worst = torch.unravel_index((found - wanted).abs().argmax(), shape) if shape else ()
    name = f"result{[int(index) for index in worst]}" if shape else "the result"
    return f"{name} should be {wanted[worst]:.4g}, but yours is {found[worst]:.4g}."


# ---- The first lesson ----


def _triplu() -> Iterator[Case]:
    layer = model_triplu.TriPLU(8, alpha=50)
    x = torch.randn(5, 8)
    a, b, c = layer.proj_in(x).chunk(3, dim=-1)
    mistakes = {
        "You left out α.": layer(x) / layer.alpha,
        "α multiplies the product once, and not each factor.": layer(x) * layer.alpha**2,
        "Multiply the three projections. Do not add them.": layer.proj_out(50 * (a + b + c)),
        "These are the hidden units. Project them back with W_out.": layer.alpha * a * b * c,
        "Do not add x. The block does that, outside the layer.": x + layer(x),
    }
    arguments = x, layer.proj_in.weight, layer.proj_out.weight, layer.alpha
    yield Case("5 tokens of width 8", arguments, layer(x), mistakes)


def _alpha() -> Iterator[Case]:
    for width, factors in (96, 4), (256, 3), (64, 2):
        alpha = model_triplu.Product(width, factors, hidden=1).alpha
        s = 0.02 * math.sqrt(width)
        mistakes = {
            "A GELU halves its input, so aim for s / 2.": 2 * alpha,
            "The product should have the scale s / 2, and not 1 / 2.": alpha / s,
            "That is the α for three factors.": model_triplu.TriPLU(width).alpha,
            "s grows with the square root of the width.": 0.5 * (0.02 * width) ** (1 - factors),
        }
        yield Case(f"width {width} and {factors} factors", (width, factors), alpha, mistakes)


def _sweep() -> Iterator[Case]:
    for side in 3, 5:
        layer = model_shapes.Triangle(n_embd=8, side=side)
        layer.weight.copy_(torch.arange(1, len(layer.cells) + 1))
        h = torch.arange(1.0, side + 1)
        y0, y1, y2 = layer.formula(h).view(3, side)
        i, j, k = layer.cells.T
        terms = layer.weight * h[i] * h[k]
        last_terms = list(dict(zip(j.tolist(), terms)).values())
        mistakes = {
            "That is y0. The lines of y1 are those of equal j.": y0,
            "That is y2. The lines of y1 are those of equal j.": y2,
            "Leave out h[j]. A cell uses only its other two coordinates.": y1 * h,
            "Add up all the cells of a line. A later cell has replaced an earlier one.": last_terms,
            "Multiply by the cell's weight too.": torch.zeros(side).index_add(0, j, h[i] * h[k]),
            "A cell of line j multiplies h[i] and h[k].": torch.zeros(side).index_add(
                0, j, layer.weight * h[j] * h[k]
            ),
        }
        arguments = layer.cells, layer.weight, h
        yield Case(f"side {side} and h = {h.tolist()}", arguments, y1, mistakes)


def _interval() -> Iterator[Case]:
    for seeds, t in (3, 4.303), (6, 2.571):  # from a table of Student's distribution
        theirs = (1.5 + 0.05 * torch.randn(seeds)).tolist()
        differences = (0.01 * torch.randn(seeds) - 0.01).tolist()
        ours = [loss + difference for loss, difference in zip(theirs, differences)]
        mean, margin = paired.mean_and_margin(differences)
        assert margin is not None
        unpaired = t * math.hypot(statistics.stdev(ours), statistics.stdev(theirs)) / seeds**0.5
        too_narrow = margin * math.sqrt(1 - 1 / seeds)
        mistakes = {
            "Subtract theirs from ours, and keep the sign.": (-mean, margin),
            "Divide by √n, since a mean varies less than one seed.": (mean, margin * seeds**0.5),
            "Use the standard deviation of a sample, which divides by n − 1.": (mean, too_narrow),
            "Subtract seed by seed first, and take the spread of that.": (mean, unpaired),
            "Multiply the margin by t.": (mean, margin / t),
            "Return the mean and the margin, and not the two ends.": (mean - margin, mean + margin),
        }
        yield Case(f"{seeds} seeds", (ours, theirs, t), (mean, margin), mistakes)


# ---- The second lesson ----


def _degree() -> Iterator[Case]:
    bilinear = model_triplu.Product(24, degree=2)
    layers = {
        "TriPLU": (model_triplu.TriPLU(24), 3),
        "the bilinear layer": (bilinear, 2),
        "two bilinear layers in a row": (nn.Sequential(bilinear, bilinear), 4),
    }
    for about, (layer, degree) in layers.items():
        mistakes = {
            "That is how much the output grows. Which power of 2 is it?": 2**degree,
            "The input was doubled, so take the logarithm in base 2.": degree * math.log(2),
        }
        yield Case(about, (layer, torch.randn(5, 24)), degree, mistakes)


def _tensor() -> Iterator[Case]:
    layer = model_shapes.Triangle(n_embd=4, side=3)
    layer.proj_out = nn.Linear(9, 2, bias=False)  # so that outputs and inputs cannot be confused
    B = polynomial.tensor_of(layer, 4)
    diagonal = B * torch.eye(4)
    halve = "B splits a product's weight between [i, j] and [j, i], so halve it."
    mistakes = {
        halve: 2 * B,
        "B is symmetric, so fill in both [i, j] and [j, i].": B.triu(),
        "The squares are missing. Pair each feature with itself too.": B - diagonal,
        "Only the diagonal is off. For i = j, the input is 2 at feature i.": B - 1.5 * diagonal,
        "The output's index comes first.": B.permute(1, 2, 0),
    }
    yield Case("a triangle layer with 4 inputs and 2 outputs", (layer, 4), B, mistakes)


def _strongest() -> Iterator[Case]:
    rotation = torch.linalg.qr(torch.randn(5, 5)).Q
    Q = rotation @ torch.tensor([-4.0, -1, 0.5, 2, 3]).diag() @ rotation.T
    ascending, columns = torch.linalg.eigh(Q)
    for k in 2, 4:
        values, vectors = polynomial.directions_of(Q, k)
        highest = columns[:, -k:] @ ascending[-k:].diag() @ columns[:, -k:].T
        largest = ascending.abs().topk(k).indices
        smallest = ascending.abs().argsort()[:k]
        weakest = columns[:, smallest] @ ascending[smallest].diag() @ columns[:, smallest].T
        from_rows = columns[largest].T @ values.diag() @ columns[largest]
        mistakes = {
            "A negative eigenvalue counts too, so rank them by |λ|.": highest,
            "Rank them by |λ|, but keep each sign.": vectors.T @ values.abs().diag() @ vectors,
            "eigh returns the eigenvectors as columns, and not as rows.": from_rows,
            "Those are the weakest. argsort puts the smallest first.": weakest,
            "Multiply each term by its λ.": vectors.T @ vectors,
        }
        yield Case(f"k = {k}", (Q, k), vectors.T @ values.diag() @ vectors, mistakes)


def _cost() -> Iterator[Case]:
    polygons = {
        "the hexagon of 7 points": [(1, 0), (0, 1), (-1, 1), (-1, 0), (0, -1), (1, -1)],
        "a triangle of 6 points": [(0, 0), (2, 0), (0, 2)],
    }
    for about, corners in polygons.items():
        points = sorted(math_shapes.lattice_points(corners))
        n = len(points)
        cost = math_shapes.product_cost(corners)
        mistakes = {
            "That counts pairs, and not distinct sums. Mind that + only joins two tuples.": n * n,
            "Different pairs can land on the same point. Count it once.": n * (n + 1) // 2,
            "A point can also be added to itself.": cost - len(corners),
        }
        yield Case(about, (points,), cost, mistakes)


TASKS: dict[str, Callable[[], Iterator[Case]]] = {
    "triplu": _triplu,
    "alpha_for": _alpha,
    "sweep_j": _sweep,
    "paired_interval": _interval,
    "degree_of": _degree,
    "tensor_of": _tensor,
    "keep_strongest": _strongest,
    "multiplications": _cost,
}
