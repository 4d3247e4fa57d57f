"""A probe of how much a model relies on each FFN, and on each sweep of a shaped one."""

from argparse import Namespace
from functools import partial
from typing import Any

import torch

from nanopoly.lab.probes.subject import Rows, Subject, listed, zeroing


def _ablate(subject: Subject, options: Namespace) -> Rows:
    """The rise in bits per character with parts switched off, then each FFN's output scale."""
    ffns = subject.ffns(options.blocks)
    if not ffns:
        raise ValueError("there is no FFN in these blocks")
    groups = [[number] for number in ffns]
    if len(ffns) > 1:
        groups.append(list(ffns))
    for group in groups:
        rise = subject.rise(outputs={ffns[number]: torch.zeros_like for number in group})
        yield f"FFN off in block {listed(group)}", f"{rise:+.4f}"
    yield from _without_each_sweep(subject, ffns)
    yield from _output_scales(subject, ffns)


def _without_each_sweep(subject: Subject, ffns: dict[int, Any]) -> Rows:
    swept = [ffn for ffn in ffns.values() if getattr(ffn, "sweeps", 1) > 1]
    most_sweeps = max((ffn.sweeps for ffn in swept), default=0)
    for sweep in range(most_sweeps):
        switched_off = {}
        scaled_up = {}
        for ffn in swept:
            inputs = torch.arange(ffn.proj_out.in_features)  # ordered by head, sweep and line
            sweep_of_input = inputs // ffn.side % ffn.sweeps
            switched_off[ffn.proj_out] = zeroing(inputs[sweep_of_input == sweep])
            scaled_up[ffn] = partial(torch.mul, other=ffn.sweeps / (ffn.sweeps - 1))
        rise = subject.rise(inputs=switched_off)
        yield f"sweep {sweep + 1} off", f"{rise:+.4f}"
        rise = subject.rise(inputs=switched_off, outputs=scaled_up)
        yield f"the others make up for sweep {sweep + 1}", f"{rise:+.4f}"


def _output_scales(subject: Subject, ffns: dict[int, Any]) -> Rows:
    """Each block's gain, and what its FFN adds as a share of the residual stream that it joins."""
    blocks = [subject.model.blocks[number - 1] for number in ffns]
    norms = [block.ffn_norm for block in blocks]  # their inputs are the residual stream
    streams, outputs = subject.mean_squares(inputs=norms, outputs=list(ffns.values()))
    for number, block, stream, output in zip(ffns, blocks, streams, outputs):
        if block.gain is not None:
            output = block.gain**2 * output
            if block.gain.dim() == 0:
                yield f"gain in block {number}", f"{block.gain.item():.4f}"
            else:
                yield f"gains in block {number} (RMS)", f"{block.gain.square().mean().sqrt():.4f}"
        ratio = (output.mean() / stream.mean()).sqrt()
        yield f"FFN output / residual stream in block {number} (RMS)", f"{ratio:.4f}"


PROBES = {"ablate": _ablate}
