"""A probe of whether a shape's centre matters more than its edge.

A hexagon's outputs lie in rings, and an open triangle's come from lines of different lengths. Some
of them are dropped, and the cost is compared with that of dropping as many at random.
"""

from argparse import Namespace
from statistics import mean
from typing import Any

import torch
from torch import Tensor

from nanopoly.lab.probes.subject import DRAWS, Rows, Subject, groups_of_weights, zeroing
from nanopoly.model_files import model_file

_ByLayer = dict[Any, Tensor]  # for each FFN, a value for each of its proj_out's inputs


def _trim(subject: Subject, options: Namespace) -> Rows:
    """The rise in bits per character with outputs dropped, then their scale by ring or line."""
    rings: _ByLayer = {}
    line_lengths: _ByLayer = {}
    for ffn in subject.ffns(options.blocks).values():
        if hasattr(ffn, "rings"):
            rings[ffn] = ffn.rings
        elif hasattr(ffn, "fan_in") and ffn.fan_in.min() < ffn.fan_in.max():
            line_lengths[ffn] = ffn.fan_in
    hidden_state_rows = list(_trim_hidden_state(subject, options.blocks))
    if not (rings or line_lengths or hidden_state_rows):
        raise ValueError("only hexagons have rings, and only open triangles long and short lines")

    if rings:
        yield from _trim_rings(subject, rings)
    if line_lengths:
        yield from _trim_lines(subject, line_lengths)
    if rings:
        yield from _scales(subject, rings, "ring")
    if line_lengths:
        quarters = {ffn: (n - 1) * 4 // n.max() + 1 for ffn, n in line_lengths.items()}
        yield from _scales(subject, quarters, "lines in length quarter")
    yield from hidden_state_rows


def _trim_rings(subject: Subject, rings: _ByLayer) -> Rows:
    smallest_radius = min(int(ring.max()) for ring in rings.values())
    for depth in range(1, min(3, smallest_radius) + 1):
        dropped = {ffn: ring > ring.max() - depth for ffn, ring in rings.items()}
        yield f"outer rings dropped: {depth}", _against_random(subject, dropped)


def _trim_lines(subject: Subject, line_lengths: _ByLayer) -> Rows:
    for share in (0.1, 0.2, 0.3):
        for end in ("longest", "shortest"):
            dropped = {}
            for ffn, lengths in line_lengths.items():
                order = lengths.argsort(descending=end == "longest", stable=True)
                place_in_order = order.argsort()
                dropped[ffn] = place_in_order < round(share * len(lengths))
            yield f"{end} {share:.0%} of lines", _against_random(subject, dropped)


def _against_random(subject: Subject, dropped: _ByLayer) -> str:
    """The cost of dropping the inputs of proj_out that are marked True, and of as many others."""

    def cost(indices: dict[Any, Tensor]) -> float:
        return subject.rise(inputs={ffn.proj_out: zeroing(at) for ffn, at in indices.items()})

    def at_random() -> dict[Any, Tensor]:
        return {ffn: torch.randperm(len(mask))[: mask.sum()] for ffn, mask in dropped.items()}

    random_rise = mean(cost(at_random()) for _ in range(DRAWS))
    rise = cost({ffn: mask.nonzero()[:, 0] for ffn, mask in dropped.items()})
    masks = torch.cat(list(dropped.values()))
    share = int(masks.sum()) / len(masks)
    return f"{rise:+.4f} (a random {share:.0%}: {random_rise:+.4f})"


def _trim_hidden_state(subject: Subject, blocks: list[int] | None) -> Rows:
    """Zero the outer ring of what leaves each level of a pyramid, against as many random cells."""
    if not hasattr(subject.model.config, "levels"):
        return
    pyramid = model_file("pyramid")
    levels = pyramid._levels(subject.model.config)
    n_layer = len(subject.model.blocks)
    # A later block replaces an earlier one of its level, which leaves each level's last.
    last_blocks = {i * len(levels) // n_layer: i + 1 for i in range(n_layer)}
    for (radius, channels), number in zip(levels, last_blocks.values()):
        is_chosen = not blocks or number in blocks
        if radius == 0 or not is_chosen:  # a flat model is one cell, of radius 0
            continue
        cells = pyramid._hexagon(radius)
        rim = torch.tensor([max(abs(q), abs(r), abs(q + r)) == radius for q, r in cells])
        shuffled = [rim[torch.randperm(len(rim))] for _ in range(DRAWS)]
        block = subject.model.blocks[number - 1]
        rises = []
        for mask in [rim, *shuffled]:
            features = mask.repeat_interleave(channels).nonzero()[:, 0]
            rises.append(subject.rise(outputs={block: zeroing(features)}))
        cell = f"{rises[0]:+.4f} (a random {rim.float().mean():.0%}: {mean(rises[1:]):+.4f})"
        yield f"hidden state's outer ring, after block {number}", cell


def _scales(subject: Subject, groups: _ByLayer, name: str) -> Rows:
    """The RMS of what proj_out reads, and of its weights, in each ring or class of lines."""
    by_layer, _ = subject.mean_squares(inputs=[ffn.proj_out for ffn in groups], outputs=[])
    mean_squares = torch.cat(by_layer)
    group_of_input = torch.cat(list(groups.values()))
    for group in group_of_input.unique().tolist():
        cell = f"activations {mean_squares[group_of_input == group].mean().sqrt():.4f}"
        weights = []
        for ffn in groups:
            group_of_weight = groups_of_weights(ffn, groups[ffn])
            if group_of_weight is not None:
                weights.append(ffn.proj_out.weight[group_of_weight == group])
        if weights:
            cell += f", weights {torch.cat(weights).square().mean().sqrt():.4f}"
        yield f"{name} {group} (RMS)", cell


PROBES = {"trim": _trim}
