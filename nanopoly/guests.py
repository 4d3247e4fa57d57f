"""Finding the layers that a run names in other files, which we call guests.

A kind such as "mine.py:MyLayer" or "some.module:MyLayer" is a place and a name in it.
"""

import hashlib
import importlib.util
import inspect
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn

from nanopoly import sources
from nanopoly.configurator import GIVEN_LAYERS, Config, model_file
from nanopoly.errors import is_ours


def specs_of(ffn: Any) -> list[dict[str, Any]]:
    """The entries of an `ffn` setting, as dicts."""
    entries = ffn if isinstance(ffn, list | tuple) else [ffn]
    return [entry if isinstance(entry, dict) else {"kind": entry} for entry in entries]


def _place(spec: dict[str, Any]) -> str:
    """Where a kind comes from; nothing for the host's own, and for a class given as such."""
    kind = spec.get("kind")
    return kind.rpartition(":")[0] if isinstance(kind, str) and not _given(kind) else ""


def _given(kind: Any) -> Callable | None:
    """After a restart, a class that was defined several times has its plain name again."""
    return GIVEN_LAYERS.get(str(kind)) or GIVEN_LAYERS.get(str(kind).rstrip("'"))


def _changed(ffn: Any, change: Callable[[dict[str, Any]], dict[str, Any]]) -> Any:
    """An `ffn` setting in the same form, with each entry changed as a dict."""
    if isinstance(ffn, list | tuple):
        return [_changed(entry, change) for entry in ffn]
    return change(ffn) if isinstance(ffn, dict) else change({"kind": ffn})["kind"]


def with_option(config: Config, option: str, value: Any) -> Any:
    """A run's `ffn` setting, with one option changed in every layer."""
    ffn = config.model_args.get("ffn", model_file(config.model).GPTConfig.ffn)
    specs = [None if spec.get("kind") is None else spec | {option: value} for spec in specs_of(ffn)]
    return specs if isinstance(ffn, list | tuple) else specs[0]


def _is_model_file(place: str) -> bool:
    return place.removeprefix("nanopoly.") in ("model_triplu", "model_shapes", "model_pyramid")


def _hash(place: str) -> str:
    """Of its file. Line ends do not count, so that a file may travel between systems."""
    source = Path(inspect.getfile(_import(place))).read_bytes()
    return hashlib.sha256(source.replace(b"\r\n", b"\n")).hexdigest()[:16]


def _import(place: str) -> ModuleType:
    if _is_model_file(place):
        return model_file(place.rpartition("_")[2])
    if not place.endswith(".py"):
        if not importlib.util.find_spec(place.partition(".")[0] or "?"):
            hint = f"; for the file, write {place}.py:NAME" if Path(f"{place}.py").exists() else ""
            raise ValueError(f"there is no module {place}{hint}")
        return importlib.import_module(place)
    path = Path(place).expanduser().resolve()
    if not path.is_file():
        raise ValueError(f"there is no layer file {path}")
    name = f"guest_{''.join(sources.hashes([path]).values())}"  # so an edit is never missed
    if name not in sys.modules:
        _run_file(path, name)
    sys.modules[name].__file__ = str(path)
    return sys.modules[name]


def _run_file(path: Path, name: str) -> None:
    before, module = set(sys.modules), ModuleType(name)
    sys.modules[name], module.__file__ = module, str(path)
    sys.path.insert(0, str(path.parent))  # it may import its neighbours
    try:
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
    except BaseException:
        del sys.modules[name]
        raise
    finally:
        sys.path.remove(str(path.parent))
        # They are forgotten, since another guest may have other neighbours of the same names.
        neighbours = {str(file) for file in sources.imported([path]) if not is_ours(file)}
        for other in set(sys.modules) - before - {name}:
            if vars(sys.modules[other]).get("__file__") in neighbours:
                del sys.modules[other]


def resolved(ffn: Any, host: ModuleType) -> Any:
    """An `ffn` setting as the host's file takes it."""
    for spec in specs_of(ffn):
        if isinstance(kind := spec.get("kind"), str) and ":" not in kind and kind not in host.FFNS:
            choices = f"{', '.join(host.FFNS)}, or name a file and its layer"
            examples = "mine.py:MyLayer or model_shapes:Triangle"
            raise ValueError(f"unknown ffn kind {kind!r}; choose from {choices}, as in {examples}")
    return _changed(ffn, _resolved)


def _resolved(spec: dict[str, Any]) -> dict[str, Any]:
    spec = {key: value for key, value in spec.items() if key != "rescale"}
    if not (place := _place(spec)):
        return spec | {"kind": _given(spec.get("kind")) or spec.get("kind")}
    module, name = _import(place), spec["kind"].rpartition(":")[2].rstrip("'")
    found = vars(module)
    if _is_model_file(place):  # a checkpoint may name these, so they are layers and nothing else
        found = module.FFNS | {k: v for k, v in found.items() if v in list(module.FFNS.values())}
    if not callable(found.get(name)):
        raise ValueError(f"{place} has no layer {name!r}")

    def make(n_embd: int, **options: Any) -> nn.Module:
        try:
            inspect.signature(found[name]).bind(n_embd, **options)
        except TypeError as error:
            raise ValueError(f"{spec['kind']} must take n_embd and its options: {error}") from error
        if not isinstance(layer := found[name](n_embd, **options), nn.Module):
            raise ValueError(f"{spec['kind']} must give an nn.Module, not {type(layer).__name__}")
        return layer

    return spec | {"kind": make}


def files_of(config: Config) -> list[Path]:
    """Those in which a run's model and its layers are written."""
    host = model_file(config.model)
    modules: list[Any] = [host]
    for spec in specs_of(config.model_args.get("ffn")):
        layer = _given(kind := spec.get("kind")) or host.FFNS.get(str(kind))  # users add to FFNS
        home = inspect.getmodule(getattr(layer, "func", layer))
        modules.append(_import(place) if (place := _place(spec)) else home)
    return [Path(file) for module in modules if (file := getattr(module, "__file__", None))]


def hashes(config: Config) -> dict[str, str]:
    """Of each place that the run names, by which vouched_for knows a file that has moved."""
    places = filter(None, map(_place, specs_of(config.model_args.get("ffn"))))
    return {place: _hash(place) for place in places}


def vouched_for(checkpoint: dict[str, Any], files: str | Sequence[str]) -> dict[str, Any]:
    """The checkpoint, with its layers taken from `files`. No place that it names is imported."""
    files = [file for file in ([files] if isinstance(files, str) else map(str, files)) if file]
    config, stored = checkpoint["config"], checkpoint.get("ffn_hashes", {})
    ffn = config["model_args"].get("ffn")
    needed = {place for place in map(_place, specs_of(ffn)) if place and not _is_model_file(place)}
    if not needed:
        return checkpoint
    given, moved = {file: _hash(file) for file in files}, {}
    for place in sorted(needed):
        same = [file for file in files if given[file] == stored.get(place)]
        alike = [file for file in files if Path(file).name == Path(place).name]
        if not (found := same or alike or (files if len(files) == len(needed) == 1 else [])):
            cause = f"this model's layer is code in {place!r}, which a checkpoint never runs"
            raise ValueError(f"{cause}; if you trust that file, name it with --ffn_file")
        moved[place] = found[0]

    def relocated(spec: dict[str, Any]) -> dict[str, Any]:
        if (place := _place(spec)) not in moved:
            return spec
        return spec | {"kind": moved[place] + spec["kind"].removeprefix(place)}

    model_args = config["model_args"] | {"ffn": _changed(ffn, relocated)}
    return checkpoint | {"config": config | {"model_args": model_args}}
