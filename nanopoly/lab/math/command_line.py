"""The options of `python math_shapes.py closure|pick|ring|hex`, and their checks."""

import argparse
import re
from collections.abc import Callable
from fractions import Fraction
from pathlib import Path
from typing import NoReturn

from nanopoly.errors import run_command
from nanopoly.lab.math import tables
from nanopoly.lab.math.search_command import run_search
from nanopoly.lab.math_experiments import LATTICES

_COMMANDS = {
    "closure": tables.print_closure,
    "pick": tables.print_pick,
    "ring": tables.print_ring,
    "hex": tables.print_hex,
}

# Besides --k, these are the options that `ring` takes with each search, and without one.
_SEARCH_OPTIONS = {
    "random": {"rank", "tries", "steps", "seconds", "seed", "save", "plot"},
    "drop-one": {"tries", "steps", "seconds", "seed", "save", "plot"},
    "symmetric": {"rank", "orbits", "tries", "steps", "seconds", "seed", "save", "plot"},
    "sat": {"rank", "seconds", "seed", "save"},
}
_OPTIONS_WITHOUT_SEARCH = {"seed", "plot"}

_MAX_RADIUS = 16  # this keeps the learning experiment to a few seconds


def main(argv: list[str]) -> None:
    args = _parser().parse_args(argv)
    if args.command == "ring":
        _check_ring_options(args)
    if args.command == "pick" and args.lattice is not None and args.polygon is None:
        raise ValueError("--lattice needs --polygon")

    if args.command == "ring" and args.search is not None:
        run_search(args)
    else:
        _COMMANDS[args.command](args)


def _check_ring_options(args: argparse.Namespace) -> None:
    """Refuse an option that would have no effect, so that it is not silently ignored."""
    if args.search is None:
        allowed = _OPTIONS_WITHOUT_SEARCH
        reason = "needs --search"
    else:
        allowed = _SEARCH_OPTIONS[args.search]
        reason = f"does not apply to the {args.search} search"
    given = {name for name, value in vars(args).items() if value is not None}
    unused = sorted(given - allowed - {"command", "k", "search"})
    if unused:
        raise ValueError(f"--{unused[0]} {reason}")


# ---- The options


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """Report a mistake in one line. argparse would print the whole usage text before it."""
        raise ValueError(message)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="math_shapes.py", description='Three meanings of "multiplying shapes".')
    commands = parser.add_subparsers(dest="command", required=True)

    def add_command(name: str, question: str) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=question, description=question)
        command.add_argument(
            "--plot", type=_picture, metavar="FILE", help="save a picture as .png, .svg or .pdf"
        )
        command.add_argument(
            "--seed", type=_whole(0, 2**32), default=0, help="the random seed (default 0)"
        )
        return command

    closure = add_command("closure", "Which patterns of nonzeros survive a matrix product?")
    closure.add_argument(
        "--polygon",
        type=_polygon,
        help='your own shape: its corners as row,column from 0 to 1, as in "0,0 1,1 0,1"',
    )

    pick = add_command("pick", "How many multiplications does a shaped convolution take?")
    pick.add_argument(
        "--polygon",
        type=_polygon,
        help='your own shape: its corners in whole numbers, as in "0,0 4,0 0,4"',
    )
    pick.add_argument(
        "--lattice", choices=LATTICES, help="the lattice to draw your polygon on (default square)"
    )

    ring = add_command("ring", "How many products does the trace of k 2 × 2 matrices take?")
    ring.add_argument(
        "--k", type=int, help="the number of matrices, 3 to 17; a search takes 3 (its default) to 5"
    )
    ring.add_argument(
        "--search", choices=list(_SEARCH_OPTIONS), help="search for a short decomposition"
    )
    ring.add_argument(
        "--rank", type=int, help="the number of terms to search for (default 2^k − 1)"
    )
    ring.add_argument(
        "--orbits",
        type=int,
        help="in the symmetric search, how many groups of k terms are rotations of each other "
        "(default: as many as fit)",
    )
    ring.add_argument(
        "--tries", type=_whole(1, 10**6), help="the maximum number of restarts (default 100)"
    )
    ring.add_argument(
        "--steps",
        type=_whole(1, 10**9),
        help="the maximum number of steps in each stage of the border probe (default 300)",
    )
    ring.add_argument(
        "--seconds", type=_whole(1, 86_400), help="the search's time limit (default 20)"
    )
    ring.add_argument(
        "--save", type=_output, metavar="FILE", help="write the search's record as JSON"
    )

    hexagons = add_command("hex", "Hexagonal convolution, attention masks and blurs.")
    hexagons.add_argument(
        "--radius",
        type=_whole(1, _MAX_RADIUS),
        help=f"the hexagon's radius, 1 to {_MAX_RADIUS} (default 4, and 8 for the masks)",
    )
    hexagons.add_argument(
        "--rings", type=int, nargs="+", help="your own mask: the distances that a cell attends to"
    )
    hexagons.add_argument(
        "--far", type=int, help="your own mask: the number of random far links for each cell"
    )
    hexagons.add_argument(
        "--seeds",
        type=_whole(1, 10_000),
        default=12,
        help="the number of runs that the learning experiment averages (default 12)",
    )
    return parser


# ---- Reading an option's value

# A number may have only 15 digits, because exact arithmetic on huge numbers would never finish.
_FRACTION = r"\d{1,15}/\d{1,15}"
_DECIMAL = r"\d{0,15}\.\d{1,15}"
_WHOLE = r"\d{1,15}"
_NUMBER = f"-?(?:{_FRACTION}|{_DECIMAL}|{_WHOLE})"


def _polygon(text: str) -> list[tuple[Fraction, Fraction]]:
    # Spaces separate the corners, so those around a comma have to go first.
    words = re.sub(r"\s*,\s*", ",", text).split()
    corners = []
    for word in words:
        pair = re.fullmatch(f"({_NUMBER}),({_NUMBER})", word)
        divides_by_zero = re.search(r"/0+\b", word)
        if not pair or divides_by_zero:
            remedy = 'write corners as in "0,0 1,0.5 1/3,1", with numbers of up to 15 digits'
            raise argparse.ArgumentTypeError(f"cannot read the corner {word[:40]!r}; {remedy}")
        corners.append((Fraction(pair[1]), Fraction(pair[2])))
    return corners


def _whole(least: int, most: int) -> Callable[[str], int]:
    """Make a parser for whole numbers from `least` to `most`."""

    def parse(text: str) -> int:
        if not re.fullmatch(_WHOLE, text) or not least <= int(text) <= most:
            raise argparse.ArgumentTypeError(f"needs a whole number from {least} to {most}")
        return int(text)

    return parse


def _output(text: str) -> Path:
    """Refuse a file that cannot be written now, and not after a long search."""
    path = Path(text)
    if path.is_dir() or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"{text!r} must name a file in a folder that exists")
    return path


def _picture(text: str) -> Path:
    if Path(text).suffix.lower() not in (".png", ".svg", ".pdf"):
        raise argparse.ArgumentTypeError(f"{text!r} must end in .png, .svg or .pdf")
    return _output(text)


if __name__ == "__main__":
    run_command(main)
