"""nanopoly as an installed package: `from nanopoly.train import train`.

In a checkout, the files import one another by plain names, such as `tokenizer`, which a user's own
files may have too. So inside the package, those imports are read as `nanopoly.tokenizer`.
"""

import re
import sys
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType
from typing import Any

_OURS = "|".join(["lab", *(path.stem for path in Path(__file__).parent.glob("*.py"))])


class _Loader(SourceFileLoader):
    @staticmethod
    def find_spec(name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name.startswith(f"{__name__}.") else None
        if spec and spec.origin:
            spec.loader = _Loader(name, spec.origin)
        return spec

    def get_code(self, name: str) -> CodeType:
        source = Path(self.path).read_text(encoding="utf-8")
        source = re.sub(rf"(?m)^( *)from ({_OURS})\b", rf"\1from {__name__}.\2", source)
        source = re.sub(rf"(?m)^( *)import ({_OURS})\b", rf"\1from {__name__} import \2", source)
        return compile(source, self.path, "exec")


sys.meta_path.insert(0, _Loader)
