"""The installed command: `nanopoly train ...` runs train.py, and so on, from any folder."""

import runpy
import sys

from nanopoly.errors import COMMANDS


def main() -> None:
    if len(sys.argv) < 2 or sys.argv[1] not in COMMANDS.split():
        print(f"usage: nanopoly {COMMANDS.replace(' ', '|')} ...  (each takes --help)")
        sys.exit(0 if sys.argv[1:] in (["-h"], ["--help"]) else 2)
    runpy.run_module(f"nanopoly.{sys.argv.pop(1)}", run_name="__main__", alter_sys=True)
