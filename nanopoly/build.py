"""A new model from a run's settings, with every layer started as the host starts its own."""

import math
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import fields, replace
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from nanopoly.configurator import Config, model_file
from nanopoly.few_bits import disturb_values
from nanopoly.guests import changed, resolved, specs_of

Model = Any  # the GPT of any model file: they share an interface, not a base class


def build_model(config: Config, vocab_size: int) -> Model:
    """A new model. Each module is seeded by its name, so a change to one moves no other."""
    file, keys = model_file(config.model), vars(config) | {"vocab_size": vocab_size}
    shared = {key.name: keys[key.name] for key in fields(file.GPTConfig) if key.name in keys}
    torch.manual_seed(config.seed)  # for what is not seeded by name
    model = _build(file, file.GPTConfig(**shared | config.model_args), config.seed)
    disturb_values(model, config.activation_bits, config.value_noise, config.value_dropout)
    return model


def _build(file: ModuleType, config: Any, seed: int) -> Model:
    for spec in specs_of(config.ffn):
        if isinstance(kind := spec.get("kind"), str) and ":" not in kind and kind not in file.FFNS:
            raise ValueError(
                f"unknown ffn kind {kind!r}; choose from {', '.join(file.FFNS)}, or name a file "
                "and its layer, as in mine.py:MyLayer or model_shapes:Triangle"
            )
    with _watching_ffns() as chosen:
        model = file.GPT(replace(config, ffn=changed(config.ffn, resolved)))
    model.config.ffn = config.ffn  # as names, which a checkpoint can hold

    def seeded(name: str, module: Any) -> Any:
        torch.manual_seed(zlib.crc32(f"{seed} {name}".encode()))
        module.reset_parameters()
        return module

    def hosts(name: str, n_in: int, n_out: int) -> Tensor:
        """The weight that the host would give to a Linear of its own."""
        linear = getattr(file, "_Linear", nn.Linear)(n_in, n_out)
        if name.endswith("proj_out") and hasattr(config, "out_std"):
            linear.std = config.out_std
        return seeded(name, linear).weight.detach()

    blocks = {f"blocks.{n}.ffn": b for n, b in enumerate(model.blocks) if b.ffn is not None}
    starts: dict[nn.Module, Tensor] = {}
    for prefix, block in blocks.items():
        for name, linears in _roles(block).items():
            sizes = [linear.out_features for linear in linears]
            whole = hosts(f"{prefix}.{name}", linears[0].in_features, sum(sizes))
            for linear, weight in zip(linears, whole.split(sizes)):
                linear.stacked_in = f"{prefix}.{name}"  # type: ignore[assignment]  # for Muon
                starts |= {linear: weight} if _is_plain(linear) else {}
    # Children go first, so that a layer's own reset_parameters can overrule theirs.
    for name, module in reversed(list(model.named_modules())):
        if hasattr(module, "reset_parameters"):
            seeded(name, module)
            if module in starts:
                module.weight.data.copy_(starts[module])
                if module.bias is not None and hasattr(file, "_Linear"):
                    nn.init.zeros_(module.bias)
            for parameter in module.parameters(recurse=False):
                parameter.data.copy_(chosen.get(parameter, parameter.data))

    specs = specs_of(config.ffn) * config.n_layer  # a single entry stands for every block
    for block, spec in zip(model.blocks, specs):
        if (factor := spec.get("rescale", False)) is not False:
            width = block.ffn_norm.weight.numel()
            _rescale(block, factor, hosts("gelu", width, width))
    return model


def _is_plain(module: nn.Module) -> bool:
    """A Linear, or a subclass that has no start of its own."""
    return getattr(type(module), "reset_parameters", None) is nn.Linear.reset_parameters


@contextmanager
def _watching_ffns() -> Iterator[dict[Tensor, Tensor]]:
    """Collect the parameters of an FFN's parts to which it gives starting values of its own.

    A user's layer may zero its proj_out, say. Seeding that again would silently undo the idea.
    """
    as_built: dict[Tensor, Tensor] = {}
    chosen: dict[Tensor, Tensor] = {}
    seen: set[nn.Module] = set()

    def on_assignment(parent: nn.Module, name: str, child: nn.Module | None) -> None:
        for part in child.modules() if child is not None else []:
            for p in part.parameters(recurse=False):
                if part not in seen:
                    as_built[p] = p.detach().clone()
                is_changed = p not in as_built or not p.equal(as_built[p])
                is_rewritten = _is_plain(part) and p._version != 1  # torch writes it once
                if name == "ffn" and (is_changed or is_rewritten):
                    chosen[p] = p.detach().clone()
            seen.add(part)

    with nn.modules.module.register_module_module_registration_hook(on_assignment):
        yield chosen


def _roles(block: Any) -> dict[str, list[nn.Linear]]:
    """A layer's Linears, by the names that seed them.

    Whatever a layer calls them, those that read its input are its proj_in, one above the other,
    and the last that it runs is its proj_out.
    """
    named = {name: m for name, m in block.ffn.named_modules() if isinstance(m, nn.Linear)}
    if not named or ("proj_in" in named and "proj_out" in named):
        return {name: [linear] for name, linear in named.items()}
    x = torch.randn(1, 8, block.ffn_norm.weight.numel())
    calls = _inputs_of(list(named.values()), block.ffn, x)
    last = [*calls][-1:]
    first = [m for m, read in calls.items() if read.data_ptr() == x.data_ptr() and m not in last]
    roles = {name: [linear] for name, linear in named.items() if linear not in first + last}
    both = {"proj_in": first, "proj_out": last}
    return roles | {name: linears for name, linears in both.items() if linears}


@torch.no_grad()
def _inputs_of(linears: list[nn.Linear], layer: nn.Module, x: Tensor) -> dict[Any, Tensor]:
    """What each Linear reads when the layer is evaluated on x, in the order of their turns."""
    calls: dict[Any, Tensor] = {}

    def note(linear: nn.Module, args: tuple, keywords: dict[str, Tensor]) -> None:
        calls[linear] = [*args, *keywords.values()][0]

    with ExitStack() as undo:
        for linear in linears:
            undo.enter_context(linear.register_forward_pre_hook(note, with_kwargs=True))
        undo.callback(layer.train)
        layer.eval()(x)
    return calls


def _rescale(block: Any, factor: Any, gelu_weight: Tensor) -> None:
    """TriPLU's α rule, measured: what proj_out reads starts `factor` times as large as a GELU's."""
    if not isinstance(factor, int | float) or not 0 < factor < math.inf:
        raise ValueError(f"rescale must be True, False or a number above 0, not {factor!r}")
    x, proj_out = torch.randn(32, 8, len(gelu_weight)), _roles(block).get("proj_out", [])
    sizes = [
        read.norm() / read.numel() ** 0.5 for read in _inputs_of(proj_out, block.ffn, x).values()
    ]
    if not sizes or not sizes[0] > 0:
        raise ValueError("rescale needs a layer that ends in a Linear, which reads more than zeros")
    wanted = factor * F.gelu(F.linear(x, gelu_weight)).square().mean().sqrt()
    proj_out[0].register_buffer("alpha", wanted / sizes[0])  # a checkpoint keeps it
    # Not a hook: torch.compile overlooks those, and would reuse the graph of a model without one.
    proj_out[0].forward = partial(_times_alpha, proj_out[0])  # type: ignore[method-assign]


def _times_alpha(proj_out: Any, input: Tensor) -> Tensor:
    return type(proj_out).forward(proj_out, proj_out.alpha * input)
