"""Probes of how precise a model's numbers must be: rounding, noise, and whole numbers only."""

from argparse import Namespace
from functools import partial
from statistics import mean

import torch
from torch import Tensor

from nanopoly.few_bits import norms, round_to_grid, round_values, round_with_best_clip
from nanopoly.integer import IntegerGPT
from nanopoly.lab.probes.subject import DRAWS, Change, Rows, Subject, groups_of_weights
from nanopoly.roles import parameters


def _round(subject: Subject, options: Namespace) -> Rows:
    """The rise in bits per character when weights or activations are rounded after training."""
    all_weights = list(parameters(subject.model).values())
    ffn_weights = _ffn_weights(subject, options.blocks)
    input_projections = _ffn_weights(subject, options.blocks, "proj_in")
    groups = {
        "FFN weights": ffn_weights,
        "input projections": input_projections,
        "own weights": _ffn_weights(subject, options.blocks, "weight"),
        "output projections": _ffn_weights(subject, options.blocks, "proj_out"),
    }

    def cost(plan: dict[Tensor, int], counted: list[Tensor], where: str) -> str:
        """The plan gives some weights a number of bits. The others stay at 32."""
        rounded = {weight: _rounded(weight, bits, options.clip) for weight, bits in plan.items()}
        stored = sum(weight.numel() * plan.get(weight, 32) for weight in counted)
        return f"{subject.rise(rounded):+.4f} ({stored:,} bits in {where})"

    for bits in options.bits:
        plan = dict.fromkeys(all_weights, bits)
        yield f"{bits} bits: all weights", cost(plan, all_weights, "all")
        for name, weights in groups.items():
            if weights:
                plan = dict.fromkeys(weights, bits)
                yield f"{bits} bits: {name}", cost(plan, ffn_weights, "FFNs")
        if input_projections and bits < 8:
            plan = dict.fromkeys(ffn_weights, bits) | dict.fromkeys(input_projections, 8)
            label = f"{bits} bits: FFN weights, input projections at 8"
            yield label, cost(plan, ffn_weights, "FFNs")
        if bits > 1:
            rounding = dict.fromkeys(norms(subject.model), partial(round_values, bits=bits))
            yield f"{bits} bits: activations", f"{subject.rise(outputs=rounding):+.4f}"
    yield from _round_by_ring(subject, options)


def _ffn_weights(subject: Subject, blocks: list[int] | None, *roles: str) -> list[Tensor]:
    weights: list[Tensor] = []
    for number in subject.ffns(blocks):
        weights += parameters(subject.model, *roles, within=f"blocks.{number - 1}.ffn.").values()
    return weights


def _rounded(weight: Tensor, bits: int, clip: str) -> Tensor:
    if clip == "max" and bits > 1:
        return round_to_grid(weight, bits, weight.abs().max())
    return round_with_best_clip(weight, bits)


def _round_by_ring(subject: Subject, options: Namespace) -> Rows:
    """Does the centre of a hexagon deserve more bits than its edge?"""
    thirds = {}  # for each output projection, the indices of its inner, middle and outer weights
    for ffn in subject.ffns(options.blocks).values():
        rings = groups_of_weights(ffn, ffn.rings) if hasattr(ffn, "rings") else None
        if rings is not None:
            centre_first = rings.flatten().argsort(stable=True)
            thirds[ffn.proj_out.weight] = centre_first.tensor_split(3)
    if not thirds:
        return
    for plan in [(3, 3, 3), (4, 3, 2), (2, 3, 4)]:
        rounded = {}
        stored = 0
        for weight, parts in thirds.items():
            flat = weight.detach().flatten().clone()
            for part, bits in zip(parts, plan):
                flat[part] = _rounded(flat[part], bits, options.clip)
                stored += bits * len(part)
            rounded[weight] = flat.view_as(weight)
        label = "output projections, centre to edge in thirds: {}, {}, {} bits".format(*plan)
        yield label, f"{subject.rise(rounded):+.4f} ({stored:,} bits in them)"


def _noise(subject: Subject, options: Namespace) -> Rows:
    """The rise in bits per character under noise."""

    def noisy_weights() -> dict[Tensor, Tensor]:
        weights = parameters(subject.model).values()
        return {w: w * (1 + options.weight_noise * torch.randn_like(w)) for w in weights}

    def add_noise(x: Tensor) -> Tensor:
        return x + options.value_noise * x.std(-1, keepdim=True) * torch.randn_like(x)

    def drop_some(x: Tensor) -> Tensor:
        kept = torch.rand_like(x) >= options.drop
        gain = 1 / (1 - options.drop) if options.rescale and options.drop < 1 else 1
        return gain * x * kept

    def cost(change: Change) -> str:
        changes = dict.fromkeys(norms(subject.model), change)
        rises = [subject.rise(outputs=changes) for _ in range(DRAWS)]
        return f"{mean(rises):+.4f}"

    rises = [subject.rise(noisy_weights()) for _ in range(DRAWS)]
    yield f"weights times 1 + {options.weight_noise:g} ε", f"{mean(rises):+.4f}"
    yield f"values plus {options.value_noise:g} σ ε", cost(add_noise)
    yield f"{options.drop:.0%} of values dropped", cost(drop_some)


def _integer(subject: Subject, options: Namespace) -> Rows:
    """The rise in bits per character when the forward pass has only whole numbers."""
    model = IntegerGPT(subject.model, subject.checkpoint["config"])
    yield "integers only", f"{subject.loss(model) - subject.baseline:+.4f}"


PROBES = {"round": _round, "noise": _noise, "integer": _integer}
