"""Ways to disturb a trained model from outside, and to measure what that costs."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from checkpoint import Model
from evaluate import score
from prepare import Dataset

__all__: list[str] = []  # a part of the commands; it offers no names of its own

_Change = Callable[[Tensor], Tensor]


@dataclass
class Subject:
    """A checkpoint's model, with the tokens that it is scored on."""

    checkpoint: dict[str, Any]
    model: Model
    data: Dataset
    tokens: np.ndarray

    @cached_property
    def baseline(self) -> float:
        return self.loss(self.model)

    def loss(self, model: Model) -> float:
        """In bits per character, the page's unit."""
        return score(model, self.tokens, model.config.block_size, self.data.tokenizer)["bpc"]

    def ffns(self, blocks: list[int] | None = None) -> dict[int, Any]:
        """The feed-forward layers by block, counted from 1 as the page does."""
        numbered = dict(enumerate((block.ffn for block in self.model.blocks), start=1))
        if stray := [number for number in blocks or [] if number not in numbered]:
            raise ValueError(f"there is no block {stray[0]}; they run from 1 to {len(numbered)}")
        return {n: numbered[n] for n in blocks or numbered if numbered[n] is not None}

    @torch.no_grad()
    def rise(
        self,
        values: Mapping[Tensor, Tensor] | None = None,
        inputs: Mapping[nn.Module, _Change] | None = None,
        outputs: Mapping[nn.Module, _Change] | None = None,
    ) -> float:
        """How far the loss rises with new values in some tensors, and with some modules' inputs
        or outputs changed. The model is put back afterwards."""
        baseline = self.baseline
        with ExitStack() as undo:
            for tensor, value in (values or {}).items():
                undo.callback(tensor.copy_, tensor.clone())
                tensor.copy_(value)
            for module, change in (inputs or {}).items():
                undo.enter_context(module.register_forward_pre_hook(partial(_on_input, change)))
            for module, change in (outputs or {}).items():
                undo.enter_context(module.register_forward_hook(partial(_on_output, change)))
            return self.loss(self.model) - baseline

    def mean_squares(self, inputs: list[nn.Module], outputs: list[nn.Module]) -> list[Tensor]:
        """The mean square of each feature, at these modules' inputs and then at those outputs."""
        totals: list[Any] = [0.0] * (len(inputs) + len(outputs))

        def watch(index: int, x: Tensor) -> Tensor:
            totals[index] += x.reshape(-1, x.shape[-1]).square().sum(0)
            return x

        watchers = [partial(watch, index) for index in range(len(totals))]
        self.rise(None, dict(zip(inputs, watchers)), dict(zip(outputs, watchers[len(inputs) :])))
        return [total / (len(self.tokens) - 1) for total in totals]


def _on_input(change: _Change, module: nn.Module, args: tuple[Tensor]) -> Tensor:
    return change(args[0])


def _on_output(change: _Change, module: nn.Module, args: tuple[Tensor], output: Tensor) -> Tensor:
    return change(output)


def zeroing(features: Tensor | slice) -> _Change:
    """Switch off these entries of the last axis."""

    def change(x: Tensor) -> Tensor:
        x = x.clone()
        x[..., features] = 0
        return x

    return change
