"""Layers from other files: find them, start them as the host starts its own, and check them.

A kind such as "mine.py:MyLayer" or "some.module:MyLayer" is a place and a name in it.
"""

import hashlib
import importlib
import inspect
import math
import random
import sys
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from nanopoly.configurator import Config, model_file
from nanopoly.errors import warn

_OURS = ("model_triplu", "model_shapes", "model_pyramid")


# ---- Finding a layer ----


def _specs(ffn: Any) -> list[dict[str, Any]]:
    """The entries of an `ffn` setting, as dicts."""
    entries = ffn if isinstance(ffn, list | tuple) else [ffn]
    return [entry if isinstance(entry, dict) else {"kind": entry} for entry in entries]


def _place(spec: dict[str, Any]) -> str:
    """Where a kind comes from; nothing for one of the host's own."""
    return spec["kind"].rpartition(":")[0] if isinstance(spec.get("kind"), str) else ""


def _changed(ffn: Any, change: Callable[[dict[str, Any]], dict[str, Any]]) -> Any:
    """An `ffn` setting in the same form, with each entry changed as a dict."""
    if isinstance(ffn, list | tuple):
        return [_changed(entry, change) for entry in ffn]
    return change(ffn) if isinstance(ffn, dict) else change({"kind": ffn})["kind"]


def with_option(config: Config, option: str, value: Any) -> Any:
    """A run's `ffn` setting, with one option changed in every layer."""
    ffn = config.model_args.get("ffn", model_file(config.model).GPTConfig.ffn)
    specs = [None if spec.get("kind") is None else spec | {option: value} for spec in _specs(ffn)]
    return specs if isinstance(ffn, list | tuple) else specs[0]


def _is_ours(place: str) -> bool:
    return place.removeprefix("nanopoly.") in _OURS


def _hash(path: str | Path) -> str:
    """Line ends do not count, so that a file may travel between systems."""
    return hashlib.sha256(Path(path).read_bytes().replace(b"\r\n", b"\n")).hexdigest()[:16]


def _import(place: str) -> ModuleType:
    if _is_ours(place):
        return model_file(place.rpartition("_")[2])
    path = Path(place).expanduser().resolve()
    if place.endswith(".py") and not path.is_file():
        raise ValueError(f"there is no layer file {path}")
    try:
        if not place.endswith(".py"):
            return importlib.import_module(place)
        if (name := f"guest_{_hash(path)}") not in sys.modules:  # so an edit is never missed
            _run_file(path, name)
        sys.modules[name].__file__ = str(path)
        return sys.modules[name]
    except Exception as error:  # it is the user's own code, so anything can go wrong in it
        hint = f"; for the file, write {place}.py:NAME" if Path(f"{place}.py").exists() else ""
        raise ValueError(f"cannot import {place}: {type(error).__name__}: {error}{hint}") from error


def _run_file(path: Path, name: str) -> None:
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(path)
    sys.path.append(str(path.parent))  # it may import its neighbours
    try:
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
    except BaseException:
        del sys.modules[name]
        raise
    finally:
        sys.path.remove(str(path.parent))


def _resolved(spec: dict[str, Any]) -> dict[str, Any]:
    """An entry as a model file takes it."""
    spec = {key: value for key, value in spec.items() if key != "rescale"}
    if not (place := _place(spec)):
        return spec
    module, name = _import(place), spec["kind"].rpartition(":")[2]
    found = vars(module)
    if _is_ours(place):  # a checkpoint may name these, so they are layers and nothing else
        found = module.FFNS | {k: v for k, v in found.items() if v in list(module.FFNS.values())}
    if not callable(found.get(name)):
        raise ValueError(f"{place} has no layer {name!r}")

    def make(n_embd: int, **options: Any) -> nn.Module:
        try:
            layer = found[name](n_embd, **options)
        except TypeError as error:
            raise ValueError(f"{spec['kind']} must take n_embd and its options: {error}") from error
        if not isinstance(layer, nn.Module):
            raise ValueError(f"{spec['kind']} must give an nn.Module, not {type(layer).__name__}")
        return layer

    return spec | {"kind": make}


def hashes(config: Config) -> dict[str, str]:
    """A hash of each file, other than the host's, in which a run's layers are written."""
    found, host = {}, model_file(config.model)
    for spec in _specs(config.model_args.get("ffn")):
        if callable(kind := spec.get("kind")):
            raise ValueError("a checkpoint cannot hold a class; name it, as in 'mine.py:MyLayer'")
        if place := _place(spec):
            source = _import(place)
            found[place] = _hash(inspect.getfile(source))
            layer = getattr(source, str(kind).rpartition(":")[2], None)
        else:
            source, layer = host, host.FFNS.get(str(kind))
        # A package may import it from another file, and a user may have added it to FFNS.
        home = inspect.getmodule(getattr(layer, "func", layer))
        if home is not source and (file := getattr(home, "__file__", None)):
            found[str(kind)] = _hash(file)
    return found


def vouched_for(checkpoint: dict[str, Any], files: str | Sequence[str]) -> dict[str, Any]:
    """The checkpoint, with its layers taken from `files`. No place that it names is imported."""
    files = [file for file in ([files] if isinstance(files, str) else map(str, files)) if file]
    config, stored = checkpoint["config"], checkpoint.get("ffn_hashes", {})
    ffn = config["model_args"].get("ffn")
    needed = {place for spec in _specs(ffn) if (place := _place(spec)) and not _is_ours(place)}
    if not needed:
        return checkpoint
    given, moved = {file: _hash(inspect.getfile(_import(file))) for file in files}, {}
    for place in sorted(needed):
        same = [file for file in files if given[file] == stored.get(place)]
        alike = [file for file in files if Path(file).name == Path(place).name]
        if not (found := same or alike or (files if len(files) == len(needed) == 1 else [])):
            raise ValueError(
                f"this model's layer is code in {place!r}, which a checkpoint never runs; "
                "if you trust that file, name it with --ffn_file"
            )
        if not same:
            warn(f"{found[0]} is not the file that this model was trained with; it has been edited")
        moved[place] = found[0]

    def relocated(spec: dict[str, Any]) -> dict[str, Any]:
        if (place := _place(spec)) not in moved:
            return spec
        return spec | {"kind": moved[place] + spec["kind"].removeprefix(place)}

    model_args = config["model_args"] | {"ffn": _changed(ffn, relocated)}
    return checkpoint | {"config": config | {"model_args": model_args}}


# ---- Starting it ----


def build(file: ModuleType, config: Any, seed: int) -> Any:
    """The file's GPT, with every module seeded by its name."""
    for spec in _specs(config.ffn):
        if isinstance(kind := spec.get("kind"), str) and ":" not in kind and kind not in file.FFNS:
            raise ValueError(
                f"unknown ffn kind {kind!r}; choose from {', '.join(file.FFNS)}, or name a file "
                "and its layer, as in mine.py:MyLayer or model_shapes:Triangle"
            )
    with _watching_ffns() as chosen:
        model = file.GPT(replace(config, ffn=_changed(config.ffn, _resolved)))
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

    specs = _specs(config.ffn) * config.n_layer  # a single entry stands for every block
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


# ---- Checking it ----


@torch.no_grad()
def refuse_reading_ahead(model: Any) -> None:
    """Change the later tokens, and see that nothing earlier moves. This spoils `model`."""
    config, device = model.config, model.head.weight.device
    dice, length = torch.Generator().manual_seed(0), config.block_size
    for p in model.parameters():  # a weight that starts at or near zero would hide what it reads
        p += 0.1 * torch.randn(p.shape, generator=dice).to(p)
    outputs: list[tuple[str, Tensor]] = []

    def note(name: str, part: nn.Module, inputs: tuple[Tensor], output: Any) -> None:
        if getattr(output, "shape", None) != inputs[0].shape:
            raise ValueError(f"{name} must return one tensor, of the same shape as its input")
        outputs.append((name, output.clone()))

    for n, block in enumerate(model.blocks, start=1):
        for name, part in {f"the FFN of block {n}": block.ffn, f"block {n}": block}.items():
            if part is not None:
                part.register_forward_hook(partial(note, name))
    buffers = {buffer: buffer.clone() for buffer in model.buffers()}

    def run(ids: Tensor) -> list[tuple[str, Tensor]]:
        outputs.clear()
        for buffer, values in buffers.items():  # a layer may keep running statistics
            buffer.copy_(values)
        with _same_dice(device):
            outputs.append(("the model", model(ids.to(device))))
        return list(outputs)

    ids = torch.randint(config.vocab_size, (2, length), generator=dice)
    for mode, step in [("training", 0), ("evaluation", None)]:
        model.train(step is not None).set_step(step)
        before = run(ids)
        for cut in sorted({1, length // 2 + 1, length - 1} & set(range(1, length))):
            later = (ids + (torch.arange(length) >= cut)) % config.vocab_size
            for (name, a), (_, b) in zip(before, run(later)):
                if (a - b)[:, :cut].abs().max() > 1e-4 * a.abs().max():
                    raise ValueError(
                        f"{name} reads ahead in {mode}: its output at one position depends on "
                        "later tokens, so the loss would mean nothing"
                    )


@contextmanager
def _same_dice(device: torch.device) -> Iterator[None]:
    """Every use draws the same random numbers, and leaves the streams as they were."""
    with ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        others = [] if device.type == "cpu" else [device]
        undo.enter_context(torch.random.fork_rng(others, device_type=device.type))
        yield
