"""Writing files so that neither a crash nor a second process spoils them."""

import json
import os
import sys
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from itertools import count
from pathlib import Path
from typing import Any, BinaryIO

from filelock import FileLock, Timeout

from nanopoly.errors import warn

_JSON_FORMAT = 1


def locked(folder: Path, user: str) -> AbstractContextManager:
    """Keep any other run, or any other study, out of a folder."""
    folder.mkdir(parents=True, exist_ok=True)
    name = ".lock" if user == "run" else f".{user}.lock"
    try:
        return FileLock(folder / name, blocking=False).acquire()
    except Timeout:
        raise ValueError(f"another {user} is using {folder}; choose another --out_dir") from None


@contextmanager
def write_atomically(path: Path) -> Iterator[BinaryIO]:
    """A crash at any moment leaves either the old file or the new one."""
    partial = path.with_name(path.name + ".partial")
    try:
        with open(partial, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        if partial.is_file():
            partial.unlink()
        error.filename = error.filename or str(path)  # a full disk's error names no file
        raise
    while True:
        try:
            partial.replace(path)
            return
        except PermissionError:  # Windows replaces no file that is open, if only for a virus scan
            if sys.platform != "win32":
                raise
            warn(f"waiting for another program to close {path}")
            time.sleep(0.5)


def save_json(path: Path, contents: dict[str, Any]) -> None:
    with write_atomically(path) as file:
        file.write(json.dumps({"format": _JSON_FORMAT, **contents}, indent=1).encode() + b"\n")


def load_json(path: Path, *keys: str) -> dict[str, Any]:
    """What save_json stored, which must include `keys`."""
    try:
        contents = json.loads(path.read_bytes())
        version = contents.pop("format")
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{path} is damaged or is not nanopoly's; move it away") from error
    if version != _JSON_FORMAT:
        raise ValueError(f"{path} has format {version}, not {_JSON_FORMAT}; upgrade nanopoly")
    missing = [key for key in keys if key not in contents]
    if missing:
        raise ValueError(f"{path} is damaged, as it lacks {missing[0]!r}; move it away")
    return contents


def set_aside(folder: Path, patterns: list[str]) -> None:
    """Move the files that match, if there are any, into a new subfolder."""
    old = [path for pattern in patterns for path in folder.glob(pattern)]
    if not old:
        return
    candidates = (folder / f"previous-{n}" for n in count(1))
    aside = next(path for path in candidates if not path.exists())
    aside.mkdir()
    for path in old:
        path.rename(aside / path.name)
    print(f"moved the earlier files to {aside}")
