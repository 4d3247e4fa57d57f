"""What the commands lean on. Installed, it holds them too: `from nanopoly import train`."""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any


class _ModelFileAlias:
    """In a checkout, make `nanopoly.model_triplu` the very same module as `model_triplu`.

    Python would otherwise run the file twice, and a change to one copy would miss the other.
    """

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if not name.startswith("nanopoly.model_"):
            return None
        plain = PathFinder.find_spec(name.removeprefix("nanopoly."))
        if plain is None or Path(str(plain.origin)).resolve().parent != TOP:
            return None
        return ModuleSpec(name, self, origin=plain.origin)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None  # Python then makes an empty module, which exec_module replaces

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(module.__name__.removeprefix("nanopoly."))


# The folder of train.py, the model files and config/. Installed, they are in this package.
TOP = Path(__file__).resolve().parent
if not (TOP / "train.py").exists():  # in a checkout, they are one folder up
    TOP = TOP.parent
    __path__.append(str(TOP))
    sys.meta_path.insert(0, _ModelFileAlias())  # type: ignore[arg-type]

if TYPE_CHECKING:  # mypy and editors do not follow __path__
    import bench, math_hex, math_shapes, paired, prepare, train  # noqa: E401, F401, I001
    import model_shapes, model_triplu  # noqa: E401, F401
