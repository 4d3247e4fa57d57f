"""What the experiments of probe.py share: a trained model, and a way to disturb it from outside.

A probe is a function of a `Subject` and the command's options. It yields the (label, value) rows
of a table, and its docstring is that table's heading. The probes are in the files beside this.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from nanopoly.build import Model
from nanopoly.data.dataset import Dataset
from nanopoly.scoring import score

Rows = Iterator[tuple[str, str]]
Change = Callable[[Tensor], Tensor]
DRAWS = 3  # a row that depends on random numbers is the mean of this many tries


@dataclass
class Subject:
    """A checkpoint's model, with the tokens that it is scored on."""

    checkpoint: dict[str, Any]
    model: Model
    data: Dataset
    tokens: np.ndarray

    @cached_property
    def baseline(self) -> float:
        """The loss of the model as it was trained."""
        return self.loss(self.model)

    def loss(self, model: Model) -> float:
        """In bits per character, which is the n-gon article's unit."""
        return score(model, self.tokens, model.config.block_size, self.data.tokenizer)["bpc"]

    def ffns(self, blocks: list[int] | None = None) -> dict[int, Any]:
        """The FFNs of these blocks, or of all, by the block's number. The first block is 1."""
        numbered = {n: block.ffn for n, block in enumerate(self.model.blocks, start=1)}
        chosen = blocks or list(numbered)
        for number in chosen:
            if number not in numbered:
                raise ValueError(f"there is no block {number}; they run from 1 to {len(numbered)}")
        return {n: numbered[n] for n in chosen if numbered[n] is not None}

    @torch.no_grad()
    def rise(
        self,
        values: Mapping[Tensor, Tensor] | None = None,
        inputs: Mapping[nn.Module, Change] | None = None,
        outputs: Mapping[nn.Module, Change] | None = None,
    ) -> float:
        """How far the loss rises with new values in some tensors, and with some modules' inputs
        or outputs changed. The model is put back afterwards."""
        baseline = self.baseline  # measured now, before anything is changed
        with ExitStack() as undo:
            for tensor, value in (values or {}).items():
                undo.callback(tensor.copy_, tensor.clone())
                tensor.copy_(value)
            for module, change in (inputs or {}).items():
                undo.enter_context(_change_input(module, change))
            for module, change in (outputs or {}).items():
                undo.enter_context(_change_output(module, change))
            return self.loss(self.model) - baseline

    def mean_squares(
        self, inputs: list[nn.Module], outputs: list[nn.Module]
    ) -> tuple[list[Tensor], list[Tensor]]:
        """The mean square of each feature, at these modules' inputs and at those ones' outputs."""
        input_sums: list[Any] = [0.0] * len(inputs)
        output_sums: list[Any] = [0.0] * len(outputs)

        def watch(sums: list[Any], index: int, x: Tensor) -> Tensor:
            sums[index] += x.reshape(-1, x.shape[-1]).square().sum(0)
            return x

        self.rise(
            inputs={module: partial(watch, input_sums, i) for i, module in enumerate(inputs)},
            outputs={module: partial(watch, output_sums, i) for i, module in enumerate(outputs)},
        )
        n_tokens = len(self.tokens) - 1
        return [s / n_tokens for s in input_sums], [s / n_tokens for s in output_sums]


def _change_input(module: nn.Module, change: Change) -> RemovableHandle:
    return module.register_forward_pre_hook(lambda _, args: change(args[0]))


def _change_output(module: nn.Module, change: Change) -> RemovableHandle:
    return module.register_forward_hook(lambda _, args, output: change(output))


def zeroing(features: Tensor) -> Change:
    """A change that sets these entries of the last axis to zero."""
    return lambda x: x.index_fill(-1, features.to(x.device), 0)


def groups_of_weights(ffn: Any, groups: Tensor) -> Tensor | None:
    """Given the group (a ring, say) of each of proj_out's inputs, the group of each of its weights.

    It is None where the weights are shared between the groups.
    """
    weight = ffn.proj_out.weight
    n_rows, n_columns = weight.shape
    if n_columns == len(groups):
        return groups.expand_as(weight)
    # The pyramid's hex layer has a small matrix for each cell, and stacks their rows.
    by_cell = groups.view(-1, n_columns)
    n_cells = len(by_cell)
    if n_rows % n_cells:  # all the cells share one matrix
        return None
    return by_cell.repeat_interleave(n_rows // n_cells, dim=0)


def listed(blocks: list[int]) -> str:
    return ", ".join(map(str, blocks))
