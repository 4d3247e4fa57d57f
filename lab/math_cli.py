"""The options of `python math_shapes.py closure|pick|ring|hex`."""

import argparse
import io
import re
import sys
from collections.abc import Callable, Sequence
from fractions import Fraction
from pathlib import Path
from typing import NoReturn

from lab import math_report
from math_experiments import LATTICES
from math_search import MAX_SECONDS

__all__: list[str] = []  # a part of the commands; it offers no names of its own

_MAX_RADIUS = 16  # keeps the learning experiment to a few seconds
_NUMBER = r"-?(?:\d{1,15}/\d{1,15}|\d{0,15}\.\d{1,15}|\d{1,15})"
_SEARCH_OPTIONS = {
    "random": {"rank", "tries", "steps", "seconds", "seed", "save", "plot"},
    "drop-one": {"tries", "steps", "seconds", "seed", "save", "plot"},
    "symmetric": {"rank", "orbits", "tries", "steps", "seconds", "seed", "save", "plot"},
    "sat": {"rank", "seconds", "seed", "save"},
    None: {"seed", "plot"},
}


def _corners(text: str) -> list[tuple[Fraction, Fraction]]:
    corners = []
    for word in re.sub(r"\s*,\s*", ",", text).split():
        pair = re.fullmatch(f"({_NUMBER}),({_NUMBER})", word)
        if not pair or re.search(r"/0+\b", word):
            raise argparse.ArgumentTypeError(
                f"cannot read the corner {word[:40]!r}; write corners as in "
                '"0,0 1,0.5 1/3,1", with numbers of up to 15 digits'
            )
        corners.append((Fraction(pair[1]), Fraction(pair[2])))
    return corners


def _whole(least: int, most: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not re.fullmatch(r"\d{1,15}", text) or not least <= int(text) <= most:
            raise argparse.ArgumentTypeError(f"needs a whole number from {least} to {most}")
        return int(text)

    return parse


def _output(text: str) -> Path:
    """Refuse now, rather than after a long search, a file that could not be written."""
    path = Path(text)
    if path.is_dir() or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"{text!r} must name a file in a folder that exists")
    return path


def _picture(text: str) -> Path:
    if Path(text).suffix.lower() not in (".png", ".svg", ".pdf"):
        raise argparse.ArgumentTypeError(f"{text!r} must end in .png, .svg or .pdf")
    return _output(text)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:  # one line, without the usage text
        self.exit(2, f"{self.prog}: {message}\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="math_shapes.py", description='Three meanings of "multiplying shapes".')
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, question: str) -> Callable[..., argparse.Action]:
        # An option that is not given is left out, so the report functions' defaults apply.
        sub = commands.add_parser(
            name, help=question, description=question, argument_default=argparse.SUPPRESS
        )
        sub.add_argument("--plot", type=_picture, metavar="FILE", help="draw to .png, .svg or .pdf")
        sub.add_argument("--seed", type=_whole(0, 2**32), help="for everything random (default 0)")
        return sub.add_argument

    add = command("closure", "Which patterns of nonzeros survive a matrix product?")
    add("--polygon", type=_corners, help='row,column corners from 0 to 1, as in "0,0 1,1 0,1"')

    add = command("pick", "How many multiplications does a shaped convolution take?")
    add("--polygon", type=_corners, help='whole-number corners, as in "0,0 4,0 0,4"')
    add("--lattice", choices=LATTICES, help="how to draw your polygon (default square)")

    add = command("ring", "How many products does the trace of k 2 × 2 matrices take?")
    add("--k", type=int, help="how many matrices: 3 to 17, or in a search 3 (the default) to 5")
    add("--search", choices=[name for name in _SEARCH_OPTIONS if name], help="look for fewer terms")
    add("--rank", type=int, help="the number of terms to try (default 2^k − 1)")
    add("--orbits", type=int, help="symmetric search: groups of k rotated terms (default: most)")
    add("--tries", type=_whole(1, 10**6), help="the most restarts (default 100)")
    add(
        "--steps",
        type=_whole(1, 10**9),
        help="the most steps in each stage of the border probe (default 300)",
    )
    add("--seconds", type=_whole(1, MAX_SECONDS), help="the time limit (default 20)")
    add("--save", type=_output, metavar="FILE", help="write the search's record as JSON")

    add = command("hex", "Hexagonal convolution, attention masks and blurs.")
    add(
        "--radius",
        type=_whole(1, _MAX_RADIUS),
        help="1 to 16 (default 4 for the convolution, 8 for the masks)",
    )
    add("--rings", type=int, nargs="+", help="your own mask: the distances that a cell reads")
    add("--far", type=int, help="your own mask: random far links per cell")
    add("--seeds", type=_whole(1, 10_000), help="runs of the learning experiment (default 12)")
    return parser


def run(arguments: Sequence[str] | None = None) -> None:
    """Run one command. A mistake ends in one line on standard error and a non-zero exit."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # a pipe on Windows could not carry ∘ or ≤
    parser = _parser()
    options = vars(parser.parse_args(arguments))
    command = options.pop("command")
    if command == "ring":
        search = options.get("search")
        for name in sorted(options.keys() - _SEARCH_OPTIONS[search] - {"k", "search"}):
            parser.error(
                f"--{name} " + (f"does not apply to {search}" if search else "needs --search")
            )
        command = "search" if search else "ring"
    if "lattice" in options and "polygon" not in options:
        parser.error("--lattice needs --polygon")
    try:
        getattr(math_report, f"print_{command}")(**options)
    except (KeyboardInterrupt, BrokenPipeError):  # Ctrl-C, or `| head`: no message is wanted
        sys.exit(1)
    except (ValueError, ImportError, OSError) as error:
        parser.error(str(error))
