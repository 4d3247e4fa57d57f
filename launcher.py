"""The installed command: `nanopoly train ...` runs train.py, and so on, from any folder."""

import runpy
import sys
from pathlib import Path

_SCRIPTS = (
    *("prepare", "train", "sample", "evaluate", "quantize"),
    *("study", "probe", "bench", "math_shapes"),
)


def main() -> None:
    if len(sys.argv) < 2 or sys.argv[1] not in _SCRIPTS:
        print(f"usage: nanopoly {'|'.join(_SCRIPTS)} ...  (each takes --help)")
        sys.exit(0 if sys.argv[1:] in (["-h"], ["--help"]) else 2)
    here = Path(__file__).parent
    sys.path.insert(0, str(here))  # the scripts import one another by their plain names
    runpy.run_path(str(here / f"{sys.argv.pop(1)}.py"), run_name="__main__")
