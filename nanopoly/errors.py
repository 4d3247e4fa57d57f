"""How a command fails. A mistake that we check for gets one line, and a bug its traceback."""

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
    """Whether one of our own `raise` lines made the error, or a file that we opened caused it.

    The error's type cannot tell us. A bug is often a ValueError too, and a model file cannot import
    an error class of ours.
    """
    frames = traceback.extract_tb(error.__traceback__)
    was_raised_by_us = (frames[-1].line or "").startswith("raise ") and is_ours(frames[-1].filename)
    if was_raised_by_us:
        return isinstance(error, ValueError | OSError | FloatingPointError)
    # The loop and the model files open nothing themselves, so there it is the user's own edit.
    callers = [frame.filename for frame in frames]
    callers = [file for file in callers if is_ours(file) or not is_library(file)]
    caller = callers[-1] if callers else ""
    is_plumbing = is_ours(caller) and not Path(caller).name.startswith(("train", "model_"))
    return isinstance(error, OSError) and is_plumbing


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
