"""A layer that reads later tokens would win every comparison, so it is refused."""

import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn


@torch.no_grad()
def refuse_reading_ahead(model: Any) -> None:
    """Change the later tokens, and see that nothing earlier moves. This spoils `model`."""
    config, device = model.config, model.head.weight.device
    dice, length = torch.Generator().manual_seed(0), config.block_size
    for p in model.parameters():  # a weight that starts at or near zero would hide what it reads
        p += 0.1 * torch.randn(p.shape, generator=dice).to(p)
    outputs: list[tuple[str, Tensor]] = []

    def note(name: str, part: nn.Module, inputs: tuple[Tensor], output: Any) -> None:
        if getattr(output, "shape", None) != inputs[0].shape:
            raise ValueError(f"{name} must return one tensor, of the same shape as its input")
        outputs.append((name, output.clone()))

    for n, block in enumerate(model.blocks, start=1):
        for name, part in {f"the FFN of block {n}": block.ffn, f"block {n}": block}.items():
            if part is not None:
                part.register_forward_hook(partial(note, name))
    buffers = {buffer: buffer.clone() for buffer in model.buffers()}

    def run(ids: Tensor) -> list[tuple[str, Tensor]]:
        outputs.clear()
        for buffer, values in buffers.items():  # a layer may keep running statistics
            buffer.copy_(values)
        with _same_dice(device):
            outputs.append(("the model", model(ids.to(device))))
        return list(outputs)

    ids = torch.randint(config.vocab_size, (2, length), generator=dice)
    for mode, step in [("training", 0), ("evaluation", None)]:
        model.train(step is not None).set_step(step)
        before = run(ids)
        for cut in sorted({1, length // 2 + 1, length - 1} & set(range(1, length))):
            later = (ids + (torch.arange(length) >= cut)) % config.vocab_size
            for (name, a), (_, b) in zip(before, run(later)):
                if (a - b)[:, :cut].abs().max() > 1e-4 * a.abs().max():
                    raise ValueError(
                        f"{name} reads ahead in {mode}: its output at one position depends on "
                        "later tokens, so the loss would mean nothing"
                    )


@contextmanager
def _same_dice(device: torch.device) -> Iterator[None]:
    """Every use draws the same random numbers, and leaves the streams as they were."""
    with ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        others = [] if device.type == "cpu" else [device]
        undo.enter_context(torch.random.fork_rng(others, device_type=device.type))
        yield
