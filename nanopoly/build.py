"""Build the model that a run asks for.

The model is what its file builds. On top of that we do three things, so that runs compare fairly:

1. Default initialisations are seeded by name (seeding.py).
2. Each parameter gets a role (roles.py).
3. An FFN's ordinary nn.Linear layers get the model's initialisation (initialisation.py).

All three mean trying the model out, so we do them on a draft. Then we build the model again, and
give each module its final weights as it is made. Whatever an author derives from a module's
weights, such as a copy of the embedding, is then derived from the weights that will train.
"""

import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from nanopoly import guests, initialisation, seeding, sources
from nanopoly.configurator import Config
from nanopoly.few_bits import disturb_values
from nanopoly.hardware import choose_device
from nanopoly.models import model_file
from nanopoly.roles import Role, declared_roles, find_roles, stacks
from nanopoly.trial import require_same_shape, undone

Model = Any  # the GPT of any model file; they share an interface, and no base class
# Building patches classes and seeds the whole process, so two threads must not build at once.
_BUILDING = threading.RLock()


def build_model(
    config: Config,
    vocab_size: int,
    saved: dict[str, Any] | None = None,
    device: torch.device | str | None = None,
) -> Model:
    """A new model, or one that can take the weights of the checkpoint `saved`.

    It is on `device`, which is by default the one that the config names.
    """
    device = device or choose_device(config.device)
    with _BUILDING, sources.noting_files_read() as files_read:
        if saved:
            model = _model_for_checkpoint(config, vocab_size, saved).to(device)
        else:
            model = _new_model(config, vocab_size, device)
        _add_multipliers(model, config)
    model.files_read = files_read
    model.set_step(0)
    model.set_step(None)
    disturb_values(model, config.activation_bits, config.value_noise, config.value_dropout)
    return model


def aux_loss(model: nn.Module) -> Tensor | int:
    """The sum of what layers left in `self.aux_loss` in the last forward pass."""
    losses = [getattr(module, "aux_loss", None) for module in model.modules()]
    return sum(loss for loss in losses if isinstance(loss, Tensor))


def _new_model(config: Config, vocab_size: int, device: torch.device | str) -> Model:
    draft, record = _construct(config, vocab_size)
    _require_initialised(draft)
    origins = initialisation.seed_defaults(draft, record, config)
    names_by_reset = seeding.names_by_reset(draft, record)
    draft.to(device)
    with _at_the_last_step(draft, config):
        inputs = _try_layers(draft)
        roles = find_roles(draft, inputs)
    draft.roles = roles
    with _at_the_last_step(draft, config):
        ours = initialisation.chosen_by_us(draft, origins, inputs, config)

    presets = [
        {local_name: ours[name] for local_name, name in names.items() if name in ours}
        for names in names_by_reset
    ]
    model, _ = _construct(config, vocab_size, presets)
    model.load_state_dict(ours, strict=False)
    model.roles = roles
    return model.to(device)


def _model_for_checkpoint(config: Config, vocab_size: int, saved: dict[str, Any]) -> Model:
    """A trained model keeps its roles, since its optimizers and its rounding depend on them."""
    model, record = _construct(config, vocab_size)
    initialisation.seed_defaults(model, record, config)  # fine-tuning keeps new tokens' rows
    stored = {name: Role(**role) for name, role in saved["roles"].items()}
    model.roles = declared_roles(model) | stored
    return model


def _construct(
    config: Config, vocab_size: int, presets: list[dict[str, Tensor]] | None = None
) -> tuple[Model, seeding.Record]:
    file = model_file(config.model)
    settings = vars(config) | {"vocab_size": vocab_size}
    shared_keys = [key.name for key in fields(file.GPTConfig) if key.name in settings]
    shape = file.GPTConfig(**{key: settings[key] for key in shared_keys} | config.model_args)
    layers = guests.resolved(shape.ffn, file)
    # These seed whatever an author initialises.
    torch.manual_seed(config.seed)
    np.random.seed(config.seed % 2**32)
    random.seed(config.seed)
    try:
        with seeding.recording(presets or []) as record:
            model = file.GPT(replace(shape, ffn=layers))
    except AttributeError as error:
        if type(error.obj) is int and error.obj in _widths(shape):
            cause = f"a layer asked the number {error.obj} for .{error.name}"
            raise ValueError(f"{cause}; a layer is given n_embd, and not a config") from error
        raise
    model.config.ffn = shape.ffn  # the layers' names, since a checkpoint cannot hold classes
    return model, record


def _widths(shape: Any) -> list[int]:
    """The width of each block. Only a model whose blocks differ needs to list them."""
    return getattr(shape, "widths", None) or [shape.n_embd] * shape.n_layer


def _require_initialised(model: Model) -> None:
    for name, p in model.named_parameters():
        if p.isnan().any():
            remedy = "give it values, or call self.reset_parameters(), in the layer's __init__"
            raise ValueError(f"{name} was never initialised; {remedy}")


@contextmanager
def _at_the_last_step(model: Model, config: Config) -> Iterator[None]:
    """We try layers in that state, since one may fade in as training goes. It leaves no trace."""
    with undone(model):
        model.set_step(config.max_iters - 1)
        yield


def _try_layers(model: Model) -> dict[int, Tensor]:
    """Check that each FFN keeps its input's shape. Returns the random input of each, by block."""
    device = next(model.parameters()).device
    torch.manual_seed(0)  # so that no role depends on the run's seed
    inputs = {}
    for number, (block, width) in enumerate(zip(model.blocks, _widths(model.config))):
        if block.ffn is not None:
            x = torch.randn(64, 8, width).to(device)
            with undone(block.ffn), torch.no_grad():
                y = block.ffn.eval()(x[:2].clone())
            require_same_shape(f"the FFN {type(block.ffn).__name__}", x[:2], y)
            inputs[number] = x
    return inputs


def _add_multipliers(model: Model, config: Config) -> None:
    """The option "rescale". The model file's function does it, now that the weights are final."""
    file = model_file(config.model)
    specs = guests.specs_by_block(model.config.ffn, len(model.blocks))
    for number, (spec, width) in enumerate(zip(specs, _widths(model.config))):
        factor = spec.get("rescale", False)
        if factor is False:
            continue
        block = model.blocks[number]
        proj_out = dict(stacks(model)).get(f"blocks.{number}.ffn.proj_out")
        features = partial(initialisation.features_read, block.ffn, proj_out) if proj_out else None
        keys_before = block.state_dict().keys()
        with _at_the_last_step(model, config):
            seeding.seed_by_name(config.seed, "gelu")
            file.rescale_ffn(block, width, factor, features)
            multiplier = {key: x for key, x in block.state_dict().items() if key not in keys_before}
        # That trial has been undone. We add the multiplier for good, with the value that it found.
        file.rescale_ffn(block, width, factor)
        block.load_state_dict(multiplier, strict=False)
