"""Finding and importing the code that a run names: its model file, and its layers.

--model=mine stands for model_mine.py. A layer from another file than the model's is a guest. Its
kind, such as "mine.py:MyLayer" or "some.module:MyLayer", has two parts: a place, and a name in it.
"""

import hashlib
import importlib.util
import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from nanopoly import TOP, code_hashes
from nanopoly.errors import is_ours

BUILT_IN = "triplu", "shapes", "pyramid"
Spec = dict[str, Any]  # one entry of an `ffn` setting: its "kind", and its options

# Layers that were given as classes, as from a notebook, by the names that stand for them.
_GIVEN_LAYERS: dict[str, Callable] = {}
# For each module that was imported here, the hashes of the files that it read on the way.
_READ_ON_IMPORT: dict[str, dict[str, str]] = {}


# ---- The model file ----


def model_path(name: str) -> Path:
    """The file beside train.py, or the one in the folder that the command runs in."""
    if Path(name).match("model_*.py"):  # a path, as of the copy in a run's folder
        if not Path(name).is_file():
            raise ValueError(f"there is no model file {name}")
        return Path(name).resolve()
    paths = [*TOP.glob("model_*.py"), *Path.cwd().glob("model_*.py")]
    found = [path for path in paths if path.stem == f"model_{name}"]
    if not found:
        choices = ", ".join(sorted({path.stem.removeprefix("model_") for path in paths}))
        raise ValueError(
            f"unknown model {name!r}, as there is no model_{name}.py; choose from {choices}"
        )
    if len({code_hashes.file_hash(path) for path in found}) > 1:
        remedy = "rename yours, as to model_other.py, and choose it with --model=other"
        raise ValueError(f"{found[1]} differs from {found[0]}, which has its name; {remedy}")
    return found[0]


def model_name(model: str) -> str:
    """The name "mine", also for a path to a model_mine.py."""
    return Path(model).stem.removeprefix("model_") if model.endswith(".py") else model


def model_file(name: str) -> ModuleType:
    path = model_path(name)
    if path.parent == TOP:
        return _import_module(f"nanopoly.{path.stem}")
    # A notebook may have imported it already, and changed it since.
    module = sys.modules.get(path.stem)
    if module is not None and Path(str(module.__file__)).resolve() == path.resolve():
        return module
    return _import_file(path)


# ---- Reading an `ffn` setting ----


def specs_of(ffn: Any) -> list[Spec]:
    entries = ffn if isinstance(ffn, list | tuple) else [ffn]
    return [entry if isinstance(entry, dict) else {"kind": entry} for entry in entries]


def has_guest(ffn: Any) -> bool:
    return any(":" in str(spec.get("kind")) for spec in specs_of(ffn))


def with_option(ffn: Any, option: str, value: Any) -> Any:
    """An `ffn` setting, with one option changed in every layer."""
    specs = [None if spec.get("kind") is None else spec | {option: value} for spec in specs_of(ffn)]
    return specs if isinstance(ffn, list | tuple) else specs[0]


def with_kinds(ffn: Any, new_kind: Callable[[Spec], Any]) -> Any:
    """An `ffn` setting in the same form, with a new kind for each entry."""
    if isinstance(ffn, list | tuple):
        return [with_kinds(entry, new_kind) for entry in ffn]
    if isinstance(ffn, dict):
        return ffn | {"kind": new_kind(ffn)}
    return new_kind({"kind": ffn})


def place_of(spec: Spec) -> str:
    """The file or module of a guest. Empty for the model's own layers, and for a given class."""
    kind = spec.get("kind")
    if not isinstance(kind, str) or _given(kind):
        return ""
    return kind.rpartition(":")[0]


def is_built_in(place: str) -> bool:
    return place.removeprefix("nanopoly.") in [f"model_{name}" for name in BUILT_IN]


def name_of(layer: Any) -> str:
    """A class that is defined again gets a new name, so that earlier configs keep the old class."""
    if not callable(layer):
        raise TypeError(f"{layer!r} is no layer")
    inner = getattr(layer, "func", layer)  # the class inside a functools.partial
    name = f"{inner.__module__}:{inner.__name__}"
    while _GIVEN_LAYERS.setdefault(name, layer) is not layer:
        name += "'"
    return name


def _given(kind: Any) -> Callable | None:
    """The class behind this name, if it was given as a class, as it is from a notebook."""
    # After a restart, a class that was defined several times has its plain name again.
    return _GIVEN_LAYERS.get(str(kind)) or _GIVEN_LAYERS.get(str(kind).rstrip("'"))


# ---- Importing a guest ----


def with_classes(ffn: Any, model: ModuleType) -> Any:
    """An `ffn` setting as the model file takes it: with each guest's class in place of its name."""

    def kind_or_class(spec: Spec) -> Any:
        kind = spec.get("kind")
        if not isinstance(kind, str) or kind in model.FFNS:
            return kind
        if ":" not in kind:
            choices = f"{', '.join(model.FFNS)}, or name a file and its layer"
            examples = "mine.py:MyLayer or model_shapes:Triangle"
            raise ValueError(f"unknown ffn kind {kind!r}; choose from {choices}, as in {examples}")
        place, _, name = kind.rstrip("'").rpartition(":")
        layer = _given(kind) or _find(place, name)
        options = {key: spec[key] for key in spec if key not in ("kind", "rezero", "rescale")}
        try:
            inspect.signature(layer).bind("n_embd", **options)
        except TypeError as error:
            raise ValueError(f"{kind} must take n_embd and its options: {error}") from error
        return layer

    return with_kinds(ffn, kind_or_class)


def _find(place: str, name: str) -> Callable:
    module = _import(place)
    found = vars(module).get(name)
    if is_built_in(place):  # any checkpoint may name these files, so they offer only their layers
        is_layer = inspect.isclass(found) and issubclass(found, module.nn.Module)
        if not is_layer or name == "GPT" or name.startswith("_"):
            found = module.FFNS.get(name)
    if not callable(found):
        raise ValueError(f"{place} has no layer {name!r}")
    return found


def _import(place: str) -> ModuleType:
    if is_built_in(place):
        return model_file(place.rpartition("_")[2])
    if place.endswith(".py"):
        return _import_file(_layer_file(place))
    top = place.partition(".")[0]
    if not top or not importlib.util.find_spec(top):
        hint = f"; for the file, write {place}.py:NAME" if Path(f"{place}.py").exists() else ""
        raise ValueError(f"there is no module {place}{hint}")
    return _import_module(place)


def _layer_file(place: str) -> Path:
    path = Path(place).expanduser().resolve()
    if not path.is_file():
        raise ValueError(f"there is no layer file {path}")
    return path


def _import_module(name: str) -> ModuleType:
    with code_hashes.noting_files_read() as files_read:
        module = importlib.import_module(name)
    _READ_ON_IMPORT.setdefault(module.__name__, files_read)
    return module


def _import_file(path: Path) -> ModuleType:
    # The module is named by its code, so that an edited file is never taken for the old one.
    name = f"{path.stem.replace('.', '_')}_{''.join(code_hashes.hashes([path]).values())}"
    if name not in _READ_ON_IMPORT or code_hashes.changed_files(_READ_ON_IMPORT[name]):
        with code_hashes.noting_files_read() as files_read:
            _run_file(path, name)
        _READ_ON_IMPORT[name] = files_read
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
    finally:
        sys.path.remove(str(path.parent))
        # We forget those neighbours, since another guest may have others of the same names.
        neighbours = {str(file) for file in code_hashes.imported([path]) if not is_ours(file)}
        for other in set(sys.modules) - modules_before - {name}:
            if vars(sys.modules[other]).get("__file__") in neighbours:
                del sys.modules[other]


# ---- Which files a run's model comes from ----


def files_of(model: str, ffn: Any) -> list[Path]:
    """The files in which a model and its layers are written."""
    return [Path(module.__file__) for module in _modules(model, ffn)]


def files_read_on_import(model: str, ffn: Any) -> dict[str, str]:
    """The hashes of what those files opened as they were imported, such as a table of settings."""
    found: dict[str, str] = {}
    for module in _modules(model, ffn):
        found |= _READ_ON_IMPORT.get(module.__name__, {})
    return found


def _modules(model: str, ffn: Any) -> list[Any]:
    file = model_file(model)
    modules: list[Any] = [file]
    for spec in specs_of(ffn):
        if place_of(spec):
            modules.append(_import(place_of(spec)))
        else:  # a user may have added a layer from elsewhere to FFNS
            layer = _given(spec.get("kind")) or file.FFNS.get(str(spec.get("kind")))
            modules.append(inspect.getmodule(getattr(layer, "func", layer)))
    return [module for module in modules if getattr(module, "__file__", None)]


def place_hashes(ffn: Any) -> dict[str, str]:
    """A hash of each place that the setting names, by which a file is known after it has moved."""
    places = [place_of(spec) for spec in specs_of(ffn)]
    return {place: place_hash(place) for place in places if place}


def place_hash(place: str) -> str:
    path = _layer_file(place) if place.endswith(".py") else Path(inspect.getfile(_import(place)))
    source = path.read_bytes().replace(b"\r\n", b"\n")  # so that a file may travel between systems
    return hashlib.sha256(source).hexdigest()[:16]
