"""Finding a model's file: --model=mine stands for model_mine.py."""

import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType

from nanopoly import TOP

BUILT_IN = "triplu", "shapes", "pyramid"


def model_path(name: str) -> Path:
    """The file beside train.py, or else the one in the folder that the command runs in."""
    paths = [*Path.cwd().glob("model_*.py"), *TOP.glob("model_*.py")]
    by_name = {path.stem.removeprefix("model_"): path for path in paths}
    if name not in by_name:
        choices = ", ".join(sorted(by_name))
        raise ValueError(
            f"unknown model {name!r}, as there is no model_{name}.py; choose from {choices}"
        )
    return by_name[name]


def model_file(name: str) -> ModuleType:
    path = model_path(name)
    if path.parent == TOP:
        return importlib.import_module(f"nanopoly.{path.stem}")
    # A notebook may have imported it already, and changed it since.
    module = sys.modules.get(path.stem)
    if module is not None and Path(str(module.__file__)).resolve() == path.resolve():
        return module
    spec = importlib.util.spec_from_file_location(path.stem, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[path.stem] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[path.stem]
        raise
    return module
