"""Finding the layers that a run takes from other files than its model's. We call them guests.

A kind such as "mine.py:MyLayer" or "some.module:MyLayer" has two parts: a place, and a name in it.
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

from nanopoly import TOP, sources
from nanopoly.configurator import Config
from nanopoly.errors import is_ours
from nanopoly.models import BUILT_IN, model_file, model_path
from nanopoly.values import GIVEN_LAYERS

Spec = dict[str, Any]  # one entry of an `ffn` setting: its "kind", and its options


# ---- Reading an `ffn` setting ----


def specs_of(ffn: Any) -> list[Spec]:
    entries = ffn if isinstance(ffn, list | tuple) else [ffn]
    return [entry if isinstance(entry, dict) else {"kind": entry} for entry in entries]


def specs_by_block(ffn: Any, n_layer: int) -> list[Spec]:
    return specs_of(ffn) if isinstance(ffn, list | tuple) else specs_of(ffn) * n_layer


def is_guest(spec: Spec) -> bool:
    return ":" in str(spec.get("kind"))


def with_option(config: Config, option: str, value: Any) -> Any:
    """A run's `ffn` setting, with one option changed in every layer."""
    ffn = config.model_args.get("ffn", model_file(config.model).GPTConfig.ffn)
    specs = [None if spec.get("kind") is None else spec | {option: value} for spec in specs_of(ffn)]
    return specs if isinstance(ffn, list | tuple) else specs[0]


def _changed(ffn: Any, change: Callable[[Spec], Spec]) -> Any:
    """An `ffn` setting in the same form, with each entry changed."""
    if isinstance(ffn, list | tuple):
        return [_changed(entry, change) for entry in ffn]
    if isinstance(ffn, dict):
        return change(ffn)
    return change({"kind": ffn})["kind"]


def _place(spec: Spec) -> str:
    """The file or module of a guest. Empty for the model's own layers, and for a given class."""
    kind = spec.get("kind")
    if not isinstance(kind, str) or _given(kind):
        return ""
    return kind.rpartition(":")[0]


def _given(kind: Any) -> Callable | None:
    """The class behind this name, if it was given as a class, as it is from a notebook."""
    # After a restart, a class that was defined several times has its plain name again.
    return GIVEN_LAYERS.get(str(kind)) or GIVEN_LAYERS.get(str(kind).rstrip("'"))


def _is_built_in(place: str) -> bool:
    return place.removeprefix("nanopoly.") in [f"model_{name}" for name in BUILT_IN]


# ---- Importing a guest ----


def resolved(ffn: Any, model: ModuleType) -> Any:
    """An `ffn` setting as the model file takes it: with a function in place of each guest."""
    for spec in specs_of(ffn):
        kind = spec.get("kind")
        if isinstance(kind, str) and not is_guest(spec) and kind not in model.FFNS:
            choices = f"{', '.join(model.FFNS)}, or name a file and its layer"
            examples = "mine.py:MyLayer or model_shapes:Triangle"
            raise ValueError(f"unknown ffn kind {kind!r}; choose from {choices}, as in {examples}")
    return _changed(ffn, _resolved)


def _resolved(spec: Spec) -> Spec:
    # build.py applies "rescale" later, once the weights are final and on their device.
    spec = {key: value for key, value in spec.items() if key != "rescale"}
    kind = spec.get("kind")
    if not is_guest(spec):
        return spec
    constructor = _given(kind) or _find(_place(spec), spec["kind"].rpartition(":")[2].rstrip("'"))

    def make(n_embd: int, **options: Any) -> nn.Module:
        try:
            inspect.signature(constructor).bind(n_embd, **options)
        except TypeError as error:
            raise ValueError(f"{kind} must take n_embd and its options: {error}") from error
        layer = constructor(n_embd, **options)
        if not isinstance(layer, nn.Module):
            raise ValueError(f"{kind} must give an nn.Module, not {type(layer).__name__}")
        return layer

    return spec | {"kind": make}


def _find(place: str, name: str) -> Callable:
    module = _import(place)
    found = vars(module).get(name)
    if _is_built_in(place):  # any checkpoint may name these files, so they offer only their layers
        is_layer = inspect.isclass(found) and issubclass(found, nn.Module) and name != "GPT"
        found = found if is_layer and not name.startswith("_") else module.FFNS.get(name)
    if not callable(found):
        raise ValueError(f"{place} has no layer {name!r}")
    return found


def _import(place: str) -> ModuleType:
    if _is_built_in(place):
        return model_file(place.rpartition("_")[2])
    if not place.endswith(".py"):
        top = place.partition(".")[0]
        if not top or not importlib.util.find_spec(top):
            hint = f"; for the file, write {place}.py:NAME" if Path(f"{place}.py").exists() else ""
            raise ValueError(f"there is no module {place}{hint}")
        return importlib.import_module(place)
    path = Path(place).expanduser().resolve()
    if not path.is_file():
        raise ValueError(f"there is no layer file {path}")
    # The module is named by its code, so that an edited file is never taken for the old one.
    name = f"guest_{''.join(sources.hashes([path]).values())}"
    if name not in sys.modules:
        _run_file(path, name)
    sys.modules[name].__file__ = str(path)
    return sys.modules[name]


def _run_file(path: Path, name: str) -> None:
    modules_before = set(sys.modules)
    module = ModuleType(name)
    module.__file__ = str(path)
    sys.modules[name] = module
    sys.path.insert(0, str(path.parent))  # it may import its neighbours
    try:
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
    except BaseException:
        del sys.modules[name]
        raise
    finally:
        sys.path.remove(str(path.parent))
        # We forget those neighbours, since another guest may have others of the same names.
        neighbours = {str(file) for file in sources.imported([path]) if not is_ours(file)}
        for other in set(sys.modules) - modules_before - {name}:
            if vars(sys.modules[other]).get("__file__") in neighbours:
                del sys.modules[other]


# ---- Which code a run used, and which code a checkpoint may run ----


def files_of(config: Config) -> list[Path]:
    """The files in which a run's model and its layers are written."""
    model = model_file(config.model)
    modules: list[Any] = [model]
    for spec in specs_of(config.model_args.get("ffn")):
        if _place(spec):
            modules.append(_import(_place(spec)))
        else:  # a user may have added a layer from elsewhere to FFNS
            layer = _given(spec.get("kind")) or model.FFNS.get(str(spec.get("kind")))
            modules.append(inspect.getmodule(getattr(layer, "func", layer)))
    return [Path(module.__file__) for module in modules if getattr(module, "__file__", None)]


def hashes(config: Config) -> dict[str, str]:
    """A hash of each place that the run names. By it, vouched_for knows a file that has moved."""
    places = [_place(spec) for spec in specs_of(config.model_args.get("ffn"))]
    return {place: _hash(place) for place in places if place}


def _hash(place: str) -> str:
    source = Path(inspect.getfile(_import(place))).read_bytes()
    source = source.replace(b"\r\n", b"\n")  # so that a file may travel between systems
    return hashlib.sha256(source).hexdigest()[:16]


def vouched_for(
    checkpoint: dict[str, Any], files: str | Sequence[str], named_model: str = ""
) -> dict[str, Any]:
    """The checkpoint, with its guests taken from `files`, which the user has named.

    A checkpoint may come from anyone, so we never import a file just because it names one.
    """
    files = [files] if isinstance(files, str) else [str(file) for file in files]
    files = [file for file in files if file]
    config = checkpoint["config"]
    model = model_path(config["model"])
    is_named = config["model"] == named_model or model in [Path(file).resolve() for file in files]
    if model.parent != TOP and not is_named:
        cause = f"this model is code in {model.name}, which a checkpoint never runs"
        raise ValueError(f"{cause}; if you trust that file, add --ffn_file={model.name}")

    ffn = config["model_args"].get("ffn")
    places = {_place(spec) for spec in specs_of(ffn)}
    needed = sorted(place for place in places if place and not _is_built_in(place))
    if not needed:
        return checkpoint
    files = [file for file in files if Path(file).resolve() != model or file in needed]
    new_places = {}
    for place in needed:
        same_code = [file for file in files if _hash(file) == checkpoint["ffn_hashes"].get(place)]
        same_name = [file for file in files if Path(file).name == Path(place).name]
        only_choice = files if len(files) == len(needed) == 1 else []
        found = same_code or same_name or only_choice
        if not found:
            cause = f"this model's layer is code in {place!r}, which a checkpoint never runs"
            raise ValueError(f"{cause}; if you trust that file, name it with --ffn_file")
        new_places[place] = found[0]

    def relocated(spec: Spec) -> Spec:
        place = _place(spec)
        if place not in new_places:
            return spec
        return spec | {"kind": new_places[place] + spec["kind"].removeprefix(place)}

    model_args = config["model_args"] | {"ffn": _changed(ffn, relocated)}
    return checkpoint | {"config": config | {"model_args": model_args}}
