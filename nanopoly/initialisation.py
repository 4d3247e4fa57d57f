"""Which initial weights are ours to choose, and which are an author's.

An ordinary nn.Linear in an FFN has an initialisation that nobody chose. It gets the one that the
model gives to its own layers, so that a layer's loss does not depend on how it is written.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from nanopoly import guests, seeding
from nanopoly.configurator import Config
from nanopoly.models import model_file
from nanopoly.roles import Stack, ffn_block, stacks
from nanopoly.trial import undone


@torch.no_grad()
def seed_defaults(model: Any, record: seeding.Record, config: Config) -> dict[str, str]:
    """Seed the default initialisations by name. Returns where each parameter's values came from:

    "linear"    an ordinary Linear in an FFN drew it
    "default"   some other reset_parameters drew it
    "layer"     an FFN's constructor wrote it
    "model"     the rest of the model file wrote it
    """
    new_values = seeding.new_defaults(model, record, config.seed)
    torch_linears = seeding.drawn_like(record, nn.Linear)
    file_linears = seeding.drawn_like(record, _linear_class(config))
    specs = guests.specs_by_block(model.config.ffn, len(model.blocks))

    def is_ordinary_linear(name: str, p: Tensor) -> bool:
        block = ffn_block(name)
        if block is None:
            return False
        # The file's own layers say what they want of its Linear. But a guest may use that class
        # without knowing of out_std, and with rezero the file leaves out_std aside.
        is_left_open = guests.is_guest(specs[block]) or specs[block].get("rezero", False)
        return p in torch_linears or (p in file_linears and is_left_open)

    origins = {}
    for name, p in model.named_parameters():
        if is_ordinary_linear(name, p):
            origins[name] = "linear"
        elif p in new_values:
            origins[name] = "default"
        elif p in record.from_layer and torch.equal(p, record.from_layer[p]):
            origins[name] = "layer"
        else:
            origins[name] = "model"
    for p, values in new_values.items():
        p.copy_(values)
    return origins


@torch.no_grad()
def chosen_by_us(
    model: Any, origins: dict[str, str], inputs: dict[int, Tensor], config: Config
) -> dict[str, Tensor]:
    """Give the ordinary Linears the model's initialisation, and note in each role whose it has.

    Returns the values of every parameter that we chose, and of none that an author did.
    """
    names = {p: name for name, p in model.named_parameters()}
    ours = {name for name in origins if origins[name] in ("linear", "default")}
    for name, origin in origins.items():
        is_layers_choice = ffn_block(name) is not None and origin != "model"
        model.roles[name].start = "its own" if is_layers_choice else "the model's"

    def initialise(stack: Stack, seed_name: str) -> None:
        for p, values in stack.like(partial(_models_matrix, model, config, seed_name)).items():
            if origins[names[p]] == "linear" or config.ffn_init == "model":
                p.copy_(values)
                ours.add(names[p])
            if torch.equal(p.cpu(), values):
                model.roles[names[p]].start = "the model's"

    ffn_stacks = [(name, stack) for name, stack in stacks(model) if ffn_block(name) is not None]
    for name, stack in ffn_stacks:
        initialise(stack, name)
    for p, name in names.items():
        if origins[name] == "linear" and name.endswith(".bias"):
            model.roles[name].start = "the model's"
            if _linear_class(config) is not nn.Linear:  # model_triplu.py's Linear has no bias
                p.zero_()
    for number, x in inputs.items():
        name = f"blocks.{number}.ffn.proj_out"
        proj_out = dict(ffn_stacks).get(name)
        if proj_out and _cannot_learn(model.blocks[number], proj_out, x):
            initialise(proj_out, f"{name} behind a gain")  # under this name, out_std does not apply
    return {name: p.to("cpu", copy=True) for p, name in names.items() if name in ours}


def _linear_class(config: Config) -> Callable[[int, int], Any]:
    return getattr(model_file(config.model), "_Linear", nn.Linear)


def _models_matrix(model: Any, config: Config, name: str, n_out: int, n_in: int) -> Tensor:
    """The initial weights that the model would give to a matrix of its own, with this name."""
    linear = _linear_class(config)(n_in, n_out)
    if name.endswith("proj_out") and hasattr(model.config, "out_std"):
        linear.std = model.config.out_std
    seeding.seed_by_name(config.seed, name)
    linear.reset_parameters()
    return linear.weight.detach()


def _cannot_learn(block: Any, proj_out: Stack, x: Tensor) -> bool:
    """A proj_out of zeros never gets a gradient if a gain that multiplies it is zero too."""
    if any(p.any() for p in proj_out.axes):
        return False
    gain = getattr(block, "gain", None)
    with undone(block), torch.enable_grad():
        x = x.clone().requires_grad_()
        y = block.ffn.eval()(x.clone())
        if gain is not None:
            y = gain * y
        (x + y).backward(torch.randn_like(y))
    has_gradient = any(p.grad is not None and p.grad.any() for p in proj_out.axes)
    block.zero_grad()
    return not has_gradient


@torch.no_grad()
def features_read(layer: nn.Module, proj_out: Stack, x: Tensor) -> Tensor:
    """What proj_out reads, however it is written. We make it copy a few features at a time."""
    n_out, n_in = proj_out.shape

    def output_with(matrix: Tensor) -> Tensor:
        with undone(layer):
            for p, values in proj_out.split(matrix, proj_out.axes).items():
                p.copy_(values)
            return layer.eval()(x.clone())

    without = output_with(torch.zeros(n_out, n_in))  # such as a bias
    parts = []
    for first in range(0, n_in, n_out):
        copying = torch.eye(n_out, n_in).roll(first, dims=1)  # output i is feature first + i
        parts.append(output_with(copying) - without)
    return torch.cat(parts, dim=-1)[..., :n_in]
