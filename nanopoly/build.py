"""A new model from a run's settings, with every layer started as the host starts its own."""

import inspect
import math
import zlib
from collections.abc import Callable
from dataclasses import fields, replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from nanopoly import guests
from nanopoly.configurator import Config, model_file
from nanopoly.few_bits import disturb_values
from nanopoly.roles import Role, Stack, declared_roles, find_roles, is_linear, stacks
from nanopoly.scoring import evaluating

Model = Any  # the GPT of any model file: they share an interface, not a base class


def build_model(config: Config, vocab_size: int, saved: dict[str, Any] | None = None) -> Model:
    """A new model, or one that can take the weights of the checkpoint `saved`."""
    file, keys = model_file(config.model), vars(config) | {"vocab_size": vocab_size}
    shared = {key.name: keys[key.name] for key in fields(file.GPTConfig) if key.name in keys}
    shape = file.GPTConfig(**shared | config.model_args)
    torch.manual_seed(config.seed)  # for what is not seeded by name
    model = file.GPT(replace(shape, ffn=guests.resolved(shape.ffn, file)))
    model.config.ffn = shape.ffn  # as names, which a checkpoint can hold
    model.set_step(config.max_iters - 1)  # while it is watched and measured: a layer may fade in
    model.roles = declared_roles(model) if saved else find_roles(model)
    model.roles |= {name: Role(**role) for name, role in (saved or {}).get("roles", {}).items()}
    hosts = partial(_hosts_weight, file, shape, config.seed)
    _start(model, config.seed, hosts, zero_biases=hasattr(file, "_Linear"))
    if saved:
        for name in saved["model"].keys() - model.state_dict().keys():
            module, _, multiplier = name.rpartition(".")
            if multiplier in ("alpha", "rescale") and module in dict(model.named_modules()):
                _add_multiplier(model.get_submodule(module), multiplier, torch.ones(()))
    else:
        specs = guests.specs_of(shape.ffn) * shape.n_layer  # a single entry stands for every block
        for number, spec in enumerate(specs[: shape.n_layer]):
            _revive(model, number, hosts)
            if spec.get("rescale", False) is not False:
                _rescale(model, number, spec["rescale"], hosts)
    model.set_step(0)
    model.set_step(None)
    disturb_values(model, config.activation_bits, config.value_noise, config.value_dropout)
    return model


def aux_loss(model: nn.Module) -> Tensor | int:
    """The sum of what layers left in `self.aux_loss` in the last forward pass."""
    return sum(filter(torch.is_tensor, (getattr(m, "aux_loss", 0) for m in model.modules())))


def _reset(module: Any, seed: int, name: str) -> Any:
    """Each module is seeded by its name, so a change to one moves no other."""
    torch.manual_seed(zlib.crc32(f"{seed} {name}".encode()))
    module.reset_parameters()
    return module


def _hosts_weight(file: Any, shape: Any, seed: int, name: str, n_out: int, n_in: int) -> Tensor:
    """What the host would give to a Linear of its own."""
    linear = getattr(file, "_Linear", nn.Linear)(n_in, n_out)
    if name.endswith("proj_out") and hasattr(shape, "out_std"):
        linear.std = shape.out_std
    return _reset(linear, seed, name).weight.detach()


@torch.no_grad()
def _start(model: Model, seed: int, hosts: Callable[..., Tensor], zero_biases: bool) -> None:
    """An FFN's matrices get the host's start, unless the layer has plainly chosen another."""
    starts: dict[Tensor, Tensor] = {}
    for name, stack in stacks(model):
        if ".ffn." in name:
            starts |= stack.like(partial(hosts, name))
    # Children go first, so that a layer's own reset_parameters can overrule theirs.
    for name, module in reversed(list(model.named_modules())):
        if not hasattr(module, "reset_parameters"):
            continue
        is_started = ".ffn." in name and _starts_itself(module)  # or it holds only placeholders
        built = {p: p.clone() for p in module.parameters(recurse=False) if is_started}
        _reset(module, seed, name)
        chosen = {p: values for p, values in built.items() if not _are_alike(values, p)}
        for p, values in chosen.items():  # such as a proj_out that the layer zeroed
            p.copy_(values)
        if isinstance(module, nn.Linear) and (weight := module.weight) in starts:
            usual = nn.Linear(*weight.T.shape).weight, hosts("any", *weight.shape), starts[weight]
            if any(_are_alike(weight, other) for other in usual):
                weight.copy_(starts[weight])
            if zero_biases and module.bias is not None and module.bias not in chosen:
                module.bias.zero_()
    for name, p in model.named_parameters():
        # A bare Parameter has no default, so only a pattern such as zeros shows a choice.
        if p in starts and not is_linear(model, name) and not _is_pattern(p):
            p.copy_(starts[p])
        if p in starts and torch.equal(p, starts[p]):
            model.roles[name].start = "the host's"
        if model.roles[name].kind == "weight" and p.dim() < 2 and _is_pattern(p):
            model.roles[name].kind = "gain"  # a norm's scale; a packed triangle starts at random


def _starts_itself(module: nn.Module) -> bool:
    constructors = filter(inspect.isfunction, (vars(c).get("__init__") for c in type(module).mro()))
    return any("reset_parameters" in function.__code__.co_names for function in constructors)


def _revive(model: Model, number: int, hosts: Callable[..., Tensor]) -> None:
    """Behind a gain that starts at zero, a proj_out of zeros would never get a gradient."""
    block, name = model.blocks[number], f"blocks.{number}.ffn.proj_out"
    if (proj_out := dict(stacks(model)).get(name)) and not any(p.any() for p in proj_out.axes):
        with evaluating(block), torch.enable_grad():
            y = block.ffn(torch.randn(2, 8, block.ffn_norm.weight.numel()))
            (y if block.gain is None else block.gain * y).sum().backward()
        if not any(p.grad is not None and p.grad.any() for p in proj_out.axes):
            for p, values in proj_out.like(partial(hosts, f"{name} behind a gain")).items():
                p.data.copy_(values)
        block.zero_grad()


def _is_pattern(values: Tensor) -> bool:
    return bool(((values == values.min()) | (values == values.max())).all())


def _are_alike(a: Tensor, b: Tensor) -> bool:
    """Could they be two draws of one kind? Sorted, such draws differ by about 1.5 σ / √n."""
    if _is_pattern(a):
        return torch.equal(a, b)
    a, b = (x.flatten()[:: max(x.numel() // 20_011, 1)].sort().values for x in (a, b))
    return bool((a - b).abs().mean() < 10 * b.std() / len(a) ** 0.5)


# ---- The `rescale` option ----


def _rescale(model: Model, number: int, factor: Any, hosts: Callable[..., Tensor]) -> None:
    """TriPLU's α rule, measured: what proj_out reads starts `factor` times as large as a GELU's."""
    if not isinstance(factor, int | float) or not 0 < factor < math.inf:
        raise ValueError(f"rescale must be True, False or a number above 0, not {factor!r}")
    layer, width = model.blocks[number].ffn, model.blocks[number].ffn_norm.weight.numel()
    gelu_weight, x = hosts("gelu", width, width), torch.randn(32, 8, width)
    wanted = factor * F.gelu(F.linear(x, gelu_weight)).square().mean().sqrt()
    proj_out = dict(stacks(model)).get(f"blocks.{number}.ffn.proj_out", Stack({}, 0))
    linears = [m for m in layer.modules() if isinstance(m, nn.Linear) and m.weight in proj_out.axes]
    reads: list[Tensor] = []
    with evaluating(layer):
        if len(linears) == len(proj_out.axes) == 1:
            with linears[0].register_forward_pre_hook(
                lambda _, args, named: reads.extend([*args, *named.values()]), with_kwargs=True
            ):
                layer(x)
        place, read = (linears[0], reads[0]) if reads else (layer, _read_by(proj_out, layer, x))
    if not (size := read.norm() / read.numel() ** 0.5) > 0:
        raise ValueError("rescale needs a layer with a proj_out, which reads more than zeros")
    _add_multiplier(place, "alpha" if reads else "rescale", wanted / size)


def _read_by(proj_out: Stack, layer: nn.Module, x: Tensor) -> Tensor:
    """Something as large as what several matrices read: a random one keeps its input's size."""
    if not proj_out.axes:
        return torch.zeros(1)
    drawn = proj_out.like(lambda n_out, n_in: torch.randn(n_out, n_in) / n_in**0.5)
    values = {name: drawn[p] for name, p in layer.named_parameters() if p in drawn}
    return torch.func.functional_call(layer, values, x)


def _add_multiplier(module: Any, name: str, value: Tensor) -> None:
    """Through a subclass: torch.compile overlooks hooks, and would reuse a plain layer's graph."""
    module.register_buffer(name, value)  # a checkpoint keeps it
    module.__class__ = _multiplied(module.__class__, name)


@cache
def _multiplied(base: Any, name: str) -> type[nn.Module]:
    class Rescaled(base):
        def forward(self, input: Tensor) -> Tensor:
            if name == "alpha":
                return super().forward(self.alpha * input)
            return self.rescale * super().forward(input)

    return Rescaled
