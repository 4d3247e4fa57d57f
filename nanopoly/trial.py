"""Trying a model out without leaving a trace on it."""

import copy
import random
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn


@contextmanager
def undone(model: nn.Module) -> Iterator[None]:
    """Afterwards, the model and the random number generators are exactly as they were.

    That covers weights and buffers, and also plain attributes, since a layer may count its calls.
    """
    tensors = [*model.parameters(), *model.buffers()]
    with ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        undo.callback(torch.set_rng_state, torch.get_rng_state())
        for device in {tensor.device for tensor in tensors if not tensor.is_cpu}:
            undo.enter_context(torch.random.fork_rng([device], device_type=device.type))
        for tensor in tensors:
            undo.callback(_restore_values, tensor, tensor.detach().clone())
        for module in model.modules():
            for container in [vars(module), *vars(module).values()]:
                if type(container) in (dict, set, list, deque):
                    undo.callback(_restore_contents, container, copy.copy(container))
        yield


def _restore_values(tensor: Tensor, values: Tensor) -> None:
    if tensor.shape == values.shape:
        tensor.data.copy_(values)
    else:  # a buffer that the layer resized, such as a cache
        tensor.data = values


def _restore_contents(container: Any, contents: Any) -> None:
    container.clear()
    if isinstance(container, list | deque):
        container.extend(contents)
    else:
        container.update(contents)


def require_same_shape(name: str, x: Tensor, y: Any) -> None:
    if getattr(y, "shape", None) != x.shape:
        rule = f"{name} must return one tensor, of the same shape as its input"
        raise ValueError(f"{rule}; a loss of its own goes in self.aux_loss")
