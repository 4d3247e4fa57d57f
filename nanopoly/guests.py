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

from nanopoly.configurator import Config, model_file
from nanopoly.errors import warn

_OURS = ("model_triplu", "model_shapes", "model_pyramid")


def specs_of(ffn: Any) -> list[dict[str, Any]]:
    """The entries of an `ffn` setting, as dicts."""
    entries = ffn if isinstance(ffn, list | tuple) else [ffn]
    return [entry if isinstance(entry, dict) else {"kind": entry} for entry in entries]


def _place(spec: dict[str, Any]) -> str:
    """Where a kind comes from; nothing for one of the host's own."""
    return spec["kind"].rpartition(":")[0] if isinstance(spec.get("kind"), str) else ""


def changed(ffn: Any, change: Callable[[dict[str, Any]], dict[str, Any]]) -> Any:
    """An `ffn` setting in the same form, with each entry changed as a dict."""
    if isinstance(ffn, list | tuple):
        return [changed(entry, change) for entry in ffn]
    return change(ffn) if isinstance(ffn, dict) else change({"kind": ffn})["kind"]


def with_option(config: Config, option: str, value: Any) -> Any:
    """A run's `ffn` setting, with one option changed in every layer."""
    ffn = config.model_args.get("ffn", model_file(config.model).GPTConfig.ffn)
    specs = [None if spec.get("kind") is None else spec | {option: value} for spec in specs_of(ffn)]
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
    if not place.endswith(".py"):
        if not importlib.util.find_spec(place.partition(".")[0] or "?"):
            hint = f"; for the file, write {place}.py:NAME" if Path(f"{place}.py").exists() else ""
            raise ValueError(f"there is no module {place}{hint}")
        return importlib.import_module(place)
    if (name := f"guest_{_hash(path)}") not in sys.modules:  # so an edit is never missed
        _run_file(path, name)
    sys.modules[name].__file__ = str(path)
    return sys.modules[name]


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


def resolved(spec: dict[str, Any]) -> dict[str, Any]:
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
            inspect.signature(found[name]).bind(n_embd, **options)
        except TypeError as error:
            raise ValueError(f"{spec['kind']} must take n_embd and its options: {error}") from error
        if not isinstance(layer := found[name](n_embd, **options), nn.Module):
            raise ValueError(f"{spec['kind']} must give an nn.Module, not {type(layer).__name__}")
        return layer

    return spec | {"kind": make}


def hashes(config: Config) -> dict[str, str]:
    """A hash of each file, other than the host's, in which a run's layers are written."""
    found, host = {}, model_file(config.model)
    for spec in specs_of(config.model_args.get("ffn")):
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
    needed = {place for spec in specs_of(ffn) if (place := _place(spec)) and not _is_ours(place)}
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

    model_args = config["model_args"] | {"ffn": changed(ffn, relocated)}
    return checkpoint | {"config": config | {"model_args": model_args}}
