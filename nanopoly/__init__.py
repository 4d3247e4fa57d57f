"""What the commands lean on. Installed, it holds them too: `from nanopoly import train`."""

from pathlib import Path
from typing import TYPE_CHECKING

# Where train.py, the model files and config/ are: in here once installed, and above in a checkout.
TOP = Path(__file__).resolve().parent
if not (TOP / "train.py").exists():
    TOP = TOP.parent
    __path__.append(str(TOP))

if TYPE_CHECKING:  # mypy and editors do not follow __path__
    import bench, math_hex, math_shapes, paired, prepare, train  # noqa: E401, F401, I001
