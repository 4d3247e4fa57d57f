"""Build the model that a run asks for: set the seed, and call its file's GPT, once."""

import re
import traceback
from dataclasses import fields
from typing import Any

import torch
from torch import Tensor, nn

from nanopoly import code_hashes, hardware, model_files, old_formats
from nanopoly.configurator import Config
from nanopoly.few_bits import disturb_values
from nanopoly.roles import role_of

Model = Any  # the GPT of any model file; they share an interface, and no base class


def build_model(
    config: Config,
    vocab_size: int,
    saved: dict[str, Any] | None = None,
    device: torch.device | str | None = None,
) -> Model:
    """A new model, or one that can take the weights of the checkpoint `saved`.

    It is on `device`, which is by default the one that the config names.
    """
    cpu = torch.device("cpu")  # so that a seed gives the same weights on every device
    with (
        hardware.seeded(config.seed, cpu),
        # Torch fills empty tensors only in its repeatable mode. _check looks for those NaNs.
        hardware.repeatable(cpu, empty_tensors_hold_nan=True),
        code_hashes.noting_files_read() as files_read,
    ):
        if saved and saved["one_random_stream"]:
            with old_formats.one_random_stream(config) as old_config:
                model = _construct(old_config, vocab_size)
        else:
            model = _construct(config, vocab_size)
    _check(model)
    model.files_read = files_read
    model.roles = {name: role_of(model, name) for name, _ in model.named_parameters()}
    if saved:  # a trained model keeps its roles, since its optimizers and rounding depend on them
        model.roles |= saved["roles"]
    disturb_values(model, config.activation_bits, config.value_noise, config.value_dropout)
    return model.to(device or hardware.choose_device(config.device))


def _construct(config: Config, vocab_size: int) -> Model:
    file = model_files.model_file(config.model)
    # GPTConfig also gets the settings of the run that it has fields for: block_size and seed.
    keys = [key.name for key in fields(file.GPTConfig) if key.init]
    settings = {key: value for key, value in vars(config).items() if key in keys}
    settings |= config.model_args
    settings["ffn"] = model_files.with_classes(config.ffn, file)
    try:
        return file.GPT(file.GPTConfig(vocab_size=vocab_size, **settings))
    except (AttributeError, TypeError) as error:
        asks_an_int = re.match("'int' object (has no attribute|is not subscriptable)", str(error))
        if not (asks_an_int and model_files.has_guest(config.ffn)):
            raise
        line = traceback.extract_tb(error.__traceback__)[-1]
        cause = f"{error}, in line {line.lineno} of {line.filename}"
        raise ValueError(f"{cause}; a layer is given n_embd, and not a config") from error


def _check(model: Model) -> None:
    for name, p in model.named_parameters():
        if nn.parameter.is_lazy(p):
            raise ValueError("a layer cannot use lazy modules; give each one its sizes")
        if p.isnan().any():
            remedy = "give it values, or call self.reset_parameters(), in the layer's __init__"
            raise ValueError(f"{name} was never initialised; {remedy}")


def aux_loss(model: nn.Module) -> Tensor | int:
    """The sum of what layers left in `self.aux_loss` in the last forward pass."""
    losses = [getattr(module, "aux_loss", None) for module in model.modules()]
    return sum(loss for loss in losses if isinstance(loss, Tensor))
