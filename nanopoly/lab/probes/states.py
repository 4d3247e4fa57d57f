"""A probe of the layers that change with the training step: offsets, tilts and queens."""

import itertools
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from nanopoly.checkpoint import load_model
from nanopoly.lab.probes.subject import Rows, Subject, listed

_SHIFTS = [[1, 0], [0, 1], [1, 1], [2, 2], [3, 1]]


def _states(subject: Subject, options: Namespace) -> Rows:
    """The rise in bits per character in each state of training, and in states never seen."""
    ffns = subject.ffns(options.blocks)
    changing = {n: ffn.states for n, ffn in ffns.items() if getattr(ffn, "n_states", 1) > 1}
    shiftable = [n for n, ffn in ffns.items() if type(ffn).__name__ in ("Matrix", "Local")]
    queens = [ffn.states for ffn in ffns.values() if type(ffn).__name__ == "Queens"]
    if not (changing or shiftable or queens):
        raise ValueError("none of its layers changes with the step, or has offsets or queens")

    n_states = max((len(states.table) for states in changing.values()), default=0)
    most_shown = 4 if queens else 12  # a pool of queens has hundreds of states
    for k in range(min(n_states, most_shown)):
        values = {states.now: states.table[k % len(states.table)] for states in changing.values()}
        yield f"trained state {k + 1}", f"{subject.rise(values):+.4f}"

    if shiftable:
        # Unless the user names the blocks, shift those that were trained with shifts. If none
        # was, shift the first two, as the n-gon article does.
        if not options.blocks:
            shiftable = [n for n in shiftable if n in changing] or shiftable[:2]
        yield from _unseen_shifts(subject, options, shiftable)

    unseen = zip(*(_unseen_placements(states.table) for states in queens))
    for k, placements in enumerate(itertools.islice(unseen, 3), start=1):
        values = {states.now: placement for states, placement in zip(queens, placements)}
        yield f"unseen queens placement {k}", f"{subject.rise(values):+.4f}"


def _unseen_shifts(subject: Subject, options: Namespace, blocks: list[int]) -> Rows:
    seen = []
    for ffn in subject.ffns(blocks).values():
        seen += ffn.states.table.tolist()
    for x, y in _SHIFTS:
        if [x, y] not in seen:
            # A layer that was built without offsets skips the shifting, so it is built again.
            checkpoint = _with_offset(subject, blocks, [x, y])
            model, _ = load_model(checkpoint, options.device, options.ffn_file)
            rise = subject.loss(model) - subject.baseline
            yield f"unseen shift ({x}, {y}) in block {listed(blocks)}", f"{rise:+.4f}"


def _with_offset(subject: Subject, blocks: list[int], offset: list[int]) -> dict[str, Any]:
    """A copy of the checkpoint, whose settings give these blocks' layers this one offset."""
    config = subject.checkpoint["config"]
    stored = config["model_args"]["ffn"]
    layers = list(stored) if isinstance(stored, list) else [stored] * len(subject.model.blocks)
    for number in blocks:
        layer = layers[number - 1]
        if isinstance(layer, str):
            layer = {"kind": layer}
        layers[number - 1] = layer | {"offsets": [offset]}
    model_args = config["model_args"] | {"ffn": layers}
    return subject.checkpoint | {"config": config | {"model_args": model_args}}


def _unseen_placements(pool: Tensor) -> Iterator[Tensor]:
    """Mirror images of a placement are placements too; these are the ones outside the pool."""
    seen = pool.tolist()
    for columns in pool:
        top_to_bottom = columns.flip(0)
        left_to_right = len(columns) - 1 - columns
        across_the_diagonal = columns.argsort()
        for image in (top_to_bottom, left_to_right, across_the_diagonal):
            if image.tolist() not in seen:
                seen.append(image.tolist())
                yield image


PROBES = {"states": _states}
