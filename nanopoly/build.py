"""Build the model that a run asks for.

The model is what its file builds. On top of that we do three things, so that runs compare fairly:

1. Default initialisations are seeded by name (seeding.py).
2. Each parameter gets a role (roles.py).
3. An FFN's ordinary nn.Linear layers, whose initialisation nobody chose, get the model's.
"""

from collections.abc import Callable
from dataclasses import fields, replace
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from nanopoly import guests, seeding, sources
from nanopoly.configurator import Config
from nanopoly.few_bits import disturb_values
from nanopoly.hardware import choose_device
from nanopoly.models import model_file
from nanopoly.roles import Role, Stack, declared_roles, find_roles, is_linear, stacks
from nanopoly.trial import require_same_shape, undone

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
    file = model_file(config.model)
    with sources.noting_files_read() as files_read:
        model, record = _construct(file, config, vocab_size)
        if not saved:
            _require_initialised(model)
        origins = _seed_defaults(model, record, file, config)
        model.to(device or choose_device(config.device))

        model.set_step(config.max_iters - 1)  # while we try the layers out, since one may fade in
        inputs = _try_layers(model)
        model.roles = _roles(model, inputs, saved)
        _initialise_like_the_model(model, origins, inputs, file, config)
        _rescale_ffns(model, file, config.seed)
    model.files_read = files_read
    model.set_step(0)
    model.set_step(None)
    disturb_values(model, config.activation_bits, config.value_noise, config.value_dropout)
    return model


def aux_loss(model: nn.Module) -> Tensor | int:
    """The sum of what layers left in `self.aux_loss` in the last forward pass."""
    losses = [getattr(module, "aux_loss", None) for module in model.modules()]
    return sum(loss for loss in losses if isinstance(loss, Tensor))


def _widths(shape: Any) -> list[int]:
    """The width of each block. Only a model whose blocks differ needs to list them."""
    return getattr(shape, "widths", None) or [shape.n_embd] * shape.n_layer


def _construct(file: ModuleType, config: Config, vocab_size: int) -> tuple[Model, seeding.Record]:
    settings = vars(config) | {"vocab_size": vocab_size}
    from_run = {
        key.name: settings[key.name] for key in fields(file.GPTConfig) if key.name in settings
    }
    shape = file.GPTConfig(**from_run | config.model_args)
    layers = guests.resolved(shape.ffn, file)
    torch.manual_seed(config.seed)  # for whatever an author initialises
    try:
        with seeding.recording() as record:
            model = file.GPT(replace(shape, ffn=layers))
    except AttributeError as error:
        if type(error.obj) is int and error.obj in _widths(shape):
            cause = f"a layer asked the number {error.obj} for .{error.name}"
            raise ValueError(f"{cause}; a layer is given n_embd, and not a config") from error
        raise
    model.config.ffn = shape.ffn  # the layers' names, since a checkpoint cannot hold classes
    return model, record


def _require_initialised(model: Model) -> None:
    for name, p in model.named_parameters():
        if p.isnan().any():
            remedy = "give it values, or call self.reset_parameters(), in the layer's __init__"
            raise ValueError(f"{name} was never initialised; {remedy}")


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


def _roles(
    model: Model, inputs: dict[int, Tensor], saved: dict[str, Any] | None
) -> dict[str, Role]:
    """A trained model keeps its roles, since its optimizers and its rounding depend on them."""
    if not saved:
        return find_roles(model, inputs)
    stored = {name: Role(**role) for name, role in saved["roles"].items()}
    return declared_roles(model) | stored


# ---- Initialisation ----


@torch.no_grad()
def _seed_defaults(
    model: Model, record: seeding.Record, file: ModuleType, config: Config
) -> dict[str, str]:
    """Seed the default initialisations by name. Returns where each parameter's values came from:

    "linear"    it is the matrix of an ordinary Linear in an FFN, as that drew it
    "default"   some other reset_parameters drew it
    "layer"     an FFN's constructor wrote it
    "model"     the rest of the model file wrote it
    """
    new_values = seeding.new_defaults(model, record, config.seed)
    torch_linears = seeding.drawn_like(record, nn.Linear)
    file_linears = seeding.drawn_like(record, _linear_class(file))
    specs = guests.specs_by_block(model.config.ffn, len(model.blocks))

    origins = {}
    for name, p in model.named_parameters():
        spec = specs[int(name.split(".")[1])] if ".ffn." in name else {}
        # The file's own layers say what they want. But a guest may use the file's Linear without
        # knowing of out_std, and with rezero the file leaves out_std aside.
        is_open = guests.is_guest(spec) or spec.get("rezero")
        if spec and (p in torch_linears or (p in file_linears and is_open)):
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


def _linear_class(file: ModuleType) -> Callable[[int, int], Any]:
    return getattr(file, "_Linear", nn.Linear)


def _models_matrix(
    file: ModuleType, shape: Any, seed: int, name: str, n_out: int, n_in: int
) -> Tensor:
    """The initial weights that the model would give to a matrix of its own, with this name."""
    linear = _linear_class(file)(n_in, n_out)
    if name.endswith("proj_out") and hasattr(shape, "out_std"):
        linear.std = shape.out_std
    seeding.seed_by_name(seed, name)
    linear.reset_parameters()
    return linear.weight.detach()


@torch.no_grad()
def _initialise_like_the_model(
    model: Model,
    origins: dict[str, str],
    inputs: dict[int, Tensor],
    file: ModuleType,
    config: Config,
) -> None:
    """Give the FFNs' ordinary Linears the model's initialisation, and note who has which."""
    names = {p: name for name, p in model.named_parameters()}
    for name, origin in origins.items():
        is_layers_choice = ".ffn." in name and origin != "model"
        model.roles[name].start = "its own" if is_layers_choice else "the model's"

    def initialise(stack: Stack, seed_name: str) -> None:
        matrix = partial(_models_matrix, file, model.config, config.seed, seed_name)
        for p, values in stack.like(matrix).items():
            if origins[names[p]] == "linear" or config.ffn_init == "model":
                p.copy_(values)
            if torch.equal(p.cpu(), values):
                model.roles[names[p]].start = "the model's"

    ffn_stacks = [(name, stack) for name, stack in stacks(model) if ".ffn." in name]
    for name, stack in ffn_stacks:
        initialise(stack, name)
    if hasattr(file, "_Linear"):  # such a model has no biases, so a default one starts at zero
        for name in origins:
            is_default_bias = name.endswith(".bias") and origins[name] == "default"
            weight_name = name.removesuffix("bias") + "weight"
            if ".ffn." in name and is_default_bias and is_linear(model, weight_name):
                model.get_parameter(name).zero_()
    for name, stack in ffn_stacks:
        number = int(name.split(".")[1])
        if name.endswith("proj_out") and _cannot_learn(model.blocks[number], stack, inputs[number]):
            initialise(stack, f"{name} behind a gain")  # under this name, out_std does not apply


def _cannot_learn(block: nn.Module, proj_out: Stack, x: Tensor) -> bool:
    """A proj_out of zeros never gets a gradient if a gain that multiplies it is zero too."""
    if any(p.any() for p in proj_out.axes):
        return False
    gain = getattr(block, "gain", None)
    layer: Any = block.ffn
    with undone(block), torch.enable_grad():
        x = x.clone().requires_grad_()
        y = layer.eval()(x.clone())
        if gain is not None:
            y = gain * y
        (x + y).backward(torch.randn_like(y))
    has_gradient = any(p.grad is not None and p.grad.any() for p in proj_out.axes)
    block.zero_grad()
    return not has_gradient


@torch.no_grad()
def _rescale_ffns(model: Model, file: ModuleType, seed: int) -> None:
    """The option "rescale". The model file's function does it, now that the weights are final."""
    specs = guests.specs_by_block(model.config.ffn, len(model.blocks))
    for number, (spec, width) in enumerate(zip(specs, _widths(model.config))):
        factor = spec.get("rescale", False)
        if factor is False:
            continue
        block = model.blocks[number]
        proj_out = dict(stacks(model)).get(f"blocks.{number}.ffn.proj_out")
        features = partial(_features_read, block.ffn, proj_out) if proj_out else None
        seeding.seed_by_name(seed, "gelu")
        file.rescale_ffn(block, width, factor, features)


def _features_read(layer: nn.Module, proj_out: Stack, x: Tensor) -> Tensor:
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
