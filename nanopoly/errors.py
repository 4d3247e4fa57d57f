"""How a command fails: a mistake that we check for in a line, anything else with its traceback."""

import io
import os
import re
import sys
import sysconfig
import traceback
from collections.abc import Callable
from functools import cache
from pathlib import Path

from nanopoly import TOP

COMMANDS = "prepare train sample evaluate quantize study probe bench math_shapes"
_OURS = re.compile(rf"({COMMANDS.replace(' ', '|')}|math_hex|model_\w+|scripts/\w+)\.py")


@cache
def warn(message: str) -> None:
    """Say it on standard error, once."""
    print(f"warning: {message}", file=sys.stderr)


def is_refusal(error: BaseException) -> bool:
    """Whether one of our own `raise` lines made it, or a file could not be read or written for us.

    The type cannot tell: a bug is often a ValueError, and a model file can import no type of ours.
    """
    frames = traceback.extract_tb(error.__traceback__)
    if (frames[-1].line or "").startswith("raise ") and is_ours(frames[-1].filename):
        return isinstance(error, ValueError | OSError | FloatingPointError)
    files = (frame.filename for frame in reversed(frames))
    last = next((file for file in files if is_ours(file) or not is_library(file)), "")
    opens_files = is_ours(last) and not Path(last).name.startswith(("train", "model_"))
    return isinstance(error, OSError) and opens_files


def is_ours(file: str | Path) -> bool:
    path = Path(file).resolve()
    if path.is_relative_to(Path(__file__).resolve().parent):
        return "config" not in path.relative_to(TOP).parts
    return path.is_relative_to(TOP) and bool(_OURS.fullmatch(path.relative_to(TOP).as_posix()))


def is_library(path: str | Path) -> bool:
    """Python's own, or what pip installed: into any environment that this one can see."""
    is_installed = {"site-packages", "dist-packages"} & set(Path(path).parts)
    return bool(is_installed) or str(path).startswith(("<frozen", sysconfig.get_path("stdlib")))


def run_command(main: Callable[[list[str]], None]) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a pipe on Windows would be in cp1252
        sys.stdout.reconfigure(encoding="utf-8", errors="replace", line_buffering=True)
    try:
        try:
            main(sys.argv[1:])
        finally:
            print(end="", flush=True)  # argparse hides a failed write, which would surface at exit
    except BrokenPipeError:  # the reader has left, as `head` does
        for stream in (sys.stdout, sys.stderr):  # or Python would complain as it flushes at exit
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        sys.exit(141)
    except KeyboardInterrupt:
        sys.exit(130)
    except Exception as error:
        is_full = re.search("(out of|allocate) memory", str(error))  # as torch puts it
        if isinstance(error, MemoryError) or is_full:
            sys.exit("error: out of memory; use a smaller --batch_size, --block_size or model")
        if is_refusal(error):
            sys.exit(" ".join(["error:", str(error), *getattr(error, "__notes__", [])]))
        raise
