"""A layer that reads later tokens would win every comparison, so it is refused."""

import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from nanopoly.scoring import evaluating


def refuse_reading_ahead(model: Any, step: int) -> None:
    """Change the later tokens, and see that nothing earlier moves. The model is left as it was."""
    config, device = model.config, model.head.weight.device
    dice, length = torch.Generator().manual_seed(0), config.block_size
    ids = torch.randint(config.vocab_size, (2, length), generator=dice)
    outputs: list[tuple[str, Tensor]] = []

    def note(name: str, part: nn.Module, inputs: tuple[Tensor], output: Any) -> None:
        require_same_shape(name, inputs[0], output)
        outputs.append((name, output.detach().clone()))

    def run(ids: Tensor) -> list[tuple[str, Tensor]]:
        outputs.clear()
        buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
        # With gradients in training, as Apple's GPUs have no dropout in attention without them.
        with same_dice(device), torch.set_grad_enabled(model.training):
            outputs.append(("the model", model(ids.to(device)).detach()))
        for name, values in buffers.items():  # a layer may keep running statistics
            model.get_buffer(name).copy_(values)
        return list(outputs)

    with evaluating(model), ExitStack() as hooks:
        for n, block in enumerate(model.blocks, start=1):
            for name, part in {f"the FFN of block {n}": block.ffn, f"block {n}": block}.items():
                if part is not None:
                    hooks.enter_context(part.register_forward_hook(partial(note, name)))
        for mode in ("training", "evaluation"):
            for part in model.modules():  # an expert's dropout mask would shift with the routing
                part.training = mode == "training" and not isinstance(part, nn.Dropout)
            model.set_step(step if mode == "training" else None)
            before = run(ids)
            for cut in sorted({1, length // 2 + 1, length - 1} & set(range(1, length))):
                later = (ids + (torch.arange(length) >= cut)) % config.vocab_size
                for (name, a), (_, b) in zip(before, run(later)):
                    if (a - b)[:, :cut].abs().max() > 1e-4 * a.abs().max():
                        raise ValueError(
                            f"{name} reads ahead in {mode}: its output at one position depends on "
                            "later tokens, so the loss would mean nothing"
                        )


def check_before_training(spare: Any, max_iters: int) -> None:
    """At the starting weights, and at others: one near zero hides what it reads. Spoils `spare`."""
    refuse_reading_ahead(spare, 0)
    dice = torch.Generator().manual_seed(0)
    for p in spare.parameters():
        p.data += 0.1 * torch.randn(p.shape, generator=dice).to(p)
    refuse_reading_ahead(spare, max_iters - 1)


def require_same_shape(name: str, x: Tensor, y: Any) -> None:
    if getattr(y, "shape", None) != x.shape:
        rule = f"{name} must return one tensor, of the same shape as its input"
        raise ValueError(f"{rule}; a loss of its own goes in self.aux_loss")


@contextmanager
def same_dice(device: torch.device) -> Iterator[None]:
    """Every use draws the same random numbers, and leaves the streams as they were."""
    with ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        others = [] if device.type == "cpu" else [device]
        undo.enter_context(torch.random.fork_rng(others, device_type=device.type))
        yield
