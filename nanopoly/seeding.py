"""Seed each module's default initialisation by the module's name, and touch nothing else.

With one global seed, changing an FFN would shift the random numbers of every later module, and two
arms of a study would differ in more than their FFN. So we draw the weights again, module by module.

What an author wrote must survive that. While the model is built, we record each call of a
reset_parameters method, with the state of the random number generator. Repeating the call from that
state shows exactly what it wrote. Only a tensor that still holds those values is drawn again.
"""

import inspect
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial, wraps
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from nanopoly.trial import undone


def seed_by_name(seed: int, name: str) -> None:
    torch.manual_seed(zlib.crc32(f"{seed} {name}".encode()))


@dataclass
class Reset:
    """One call of a module's reset_parameters."""

    module: nn.Module
    repeat: Callable[[], Any]
    random_state: Tensor  # when the call began


@dataclass
class Record:
    """What happened while a model was built."""

    resets: list[Reset] = field(default_factory=list)
    # Each FFN's parameters as its constructor left them, before the rest of the GPT saw them.
    from_layer: dict[Tensor, Tensor] = field(default_factory=dict)


@contextmanager
def recording(presets: list[dict[str, Tensor]]) -> Iterator[Record]:
    """Build the model inside this block.

    When it is built a second time, `presets` has the values that each reset should leave behind.
    """
    record = Record()

    def recorded(method: Callable) -> Callable:
        @wraps(method)
        def reset_parameters(module: nn.Module, *args: Any, **kwargs: Any) -> None:
            call = partial(method, module, *args, **kwargs)
            number = len(record.resets)
            record.resets.append(Reset(module, call, torch.get_rng_state()))
            call()
            preset = presets[number] if number < len(presets) else {}
            for name, p in module.named_parameters():
                if name in preset and preset[name].shape == p.shape:
                    p.data.copy_(preset[name])

        return reset_parameters

    def note_ffn(block: nn.Module, name: str, layer: nn.Module | None) -> None:
        if name == "ffn" and layer is not None:
            for p in layer.parameters():
                if nn.parameter.is_lazy(p):
                    raise ValueError("a layer cannot use lazy modules; give each one its sizes")
                record.from_layer.setdefault(p, p.detach().clone())

    with ExitStack() as undo:
        for cls in set(_subclasses(nn.Module)):
            method = vars(cls).get("reset_parameters")
            if inspect.isfunction(method):
                undo.enter_context(mock.patch.object(cls, "reset_parameters", recorded(method)))
        undo.enter_context(nn.modules.module.register_module_module_registration_hook(note_ffn))
        undo.enter_context(_empty_tensors_hold_nan())
        yield record


def _subclasses(cls: Any) -> Iterator[type]:
    for subclass in cls.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)


@contextmanager
def _empty_tensors_hold_nan() -> Iterator[None]:
    """A parameter that nothing initialises can then be found, and does not train on garbage."""
    mode = torch.get_deterministic_debug_mode()
    settings: Any = torch.utils.deterministic
    fills = settings.fill_uninitialized_memory
    torch.set_deterministic_debug_mode("warn")  # only in this mode does torch fill them
    settings.fill_uninitialized_memory = True
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(mode)
        settings.fill_uninitialized_memory = fills


def names_by_reset(model: nn.Module, record: Record) -> list[dict[str, str]]:
    """For each reset, the name of each parameter in its module, and that in the whole model."""
    names = {p: name for name, p in model.named_parameters()}
    return [
        {local: names[p] for local, p in reset.module.named_parameters() if p in names}
        for reset in record.resets
    ]


def new_defaults(model: nn.Module, record: Record, seed: int) -> dict[Tensor, Tensor]:
    """New values, seeded by name, for each parameter that still holds what a reset gave it."""
    names = {module: name for name, module in model.named_modules()}
    new_values: dict[Tensor, Tensor] = {}
    for reset in record.resets:
        if reset.module not in names:  # it was built, and then left out of the model
            continue
        torch.set_rng_state(reset.random_state)
        first_draw = _result_of(reset)
        seed_by_name(seed, names[reset.module])
        new_draw = _result_of(reset)
        for p in reset.module.parameters():
            if torch.equal(p, first_draw[p]) and not torch.equal(p, new_draw[p]):
                new_values[p] = new_draw[p]
    return new_values


@torch.no_grad()
def _result_of(reset: Reset) -> dict[Tensor, Tensor]:
    """What each parameter would hold if the call were repeated now."""
    parameters = list(reset.module.parameters())
    with undone(reset.module):
        reset.repeat()
        return {p: p.clone() for p in parameters}


def drawn_like(record: Record, linear: Callable[[int, int], nn.Linear]) -> set[Tensor]:
    """The parameters that hold exactly what a plain linear(n_in, n_out) would have drawn."""
    found: set[Tensor] = set()
    for reset in record.resets:
        own = dict(reset.module.named_parameters(recurse=False))
        if "weight" not in own or not isinstance(reset.module, nn.Linear | nn.Conv1d):
            continue
        n_out, n_in = own["weight"].flatten(1).shape
        torch.set_rng_state(reset.random_state)
        for name, plain in linear(n_in, n_out).named_parameters():
            if name in own and torch.equal(own[name].flatten(), plain.flatten()):
                found.add(own[name])
    return found
