"""Which code made a run, so that a study can tell when a stored run is out of date.

That code is the training script, the files of the model and its layers, and all that those import,
apart from libraries. Comments, docstrings and layout do not count.
"""

import ast
import hashlib
import importlib.util
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from nanopoly import TOP
from nanopoly.errors import is_library, is_ours

_PACKAGE = Path(__file__).resolve().parent
# These files of ours cannot change a run's weights unnoticed, so they are left out. The data has
# a fingerprint of its own, and the settings are hashed as values.
_DATA = "data/__init__", "data/dataset", "data/tokenizer", "data/plain_text"
_SETTINGS_AND_MESSAGES = "configurator", "command_line", "errors", "reporting"
_BOOKKEEPING = "__init__", "files", "code_hashes", "causality"
_LEFT_OUT = {_PACKAGE / f"{name}.py" for name in (*_DATA, *_SETTINGS_AND_MESSAGES, *_BOOKKEEPING)}
_LEFT_OUT.add(TOP / "prepare.py")


def hashes(files: Iterable[Path]) -> dict[str, str]:
    """The hash of these files and of all that they import, by a short name for each."""
    found: dict[str, str] = {}
    for file in sorted(imported(files)):
        name = file.name if file.parent in (TOP, Path.cwd()) else f"{file.parent.name}/{file.name}"
        while name in found:
            name += "'"
        found[name], _ = _read(file.read_bytes(), file)
    return found


def edited(before: dict[str, str], now: dict[str, str]) -> list[str]:
    """The files of today that hold other code than any file did before. Moving one is no edit."""
    return [name for name, digest in now.items() if digest not in before.values()]


def imported(files: Iterable[Path]) -> set[Path]:
    """We read the files' text, so that the answer does not depend on what this process has run."""
    found: set[Path] = set()
    # Each file goes with its home: the folder of the first file in its chain of imports.
    waiting = [(file.resolve(), file.resolve().parent) for file in files]
    root_of = cache(_root)  # cached for this call alone, as files come and go
    while waiting:
        file, home = waiting.pop()
        if file in found or file in _LEFT_OUT or file.suffix != ".py" or not file.is_file():
            continue
        found.add(file)
        _, imports = _read(file.read_bytes(), file)
        for dots, words in imports:
            root = file.parents[dots - 1] if dots else root_of(words[0], home)
            if root:
                waiting += [(other.resolve(), home) for other in _candidates(root, words)]
    return found


class _WithoutDocstrings(ast.NodeTransformer):
    def visit_Expr(self, node: ast.Expr) -> ast.Expr | None:
        return None if isinstance(node.value, ast.Constant) else node


@cache
def _read(source: bytes, file: Path) -> tuple[str, list[tuple[int, list[str]]]]:
    """A file's hash, and its imports: how many dots each starts with, and the words that follow."""
    tree = _WithoutDocstrings().visit(ast.parse(source, file))
    imports = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            imports += [(0, alias.name.split(".")) for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            package = node.module.split(".") if node.module else []
            imports += [(node.level, [*package, alias.name]) for alias in node.names]
    return hashlib.sha256(ast.unparse(tree).encode()).hexdigest()[:16], imports


def _root(top: str, home: Path) -> Path | None:
    """The folder in which Python finds this module or package, unless it is a library."""
    if top == "nanopoly":
        return _PACKAGE.parent
    is_neighbour = (home / f"{top}.py").exists() or any(home.glob(f"{top}/*.py"))
    if is_neighbour and not is_library(home):
        return home
    if top in ("torch", "__main__"):  # torch may be built from source, outside site-packages
        return None
    spec = importlib.util.find_spec(top)
    if spec is None:
        return None
    place = Path(next(iter(spec.submodule_search_locations or []), spec.origin or ""))
    # `pip install --target` puts a library in any folder, and leaves a .dist-info beside it.
    is_installed = is_library(place) or any(place.parent.glob("*.dist-info"))
    if place.is_absolute() and (home.is_relative_to(place) or not is_installed):
        return place.parent
    return None


def _candidates(root: Path, words: list[str]) -> Iterator[Path]:
    """The files that `import a.b.c` may run."""
    paths = [root.joinpath(*words[:n]) for n in range(1, len(words) + 1)]
    if words[0] == "nanopoly" and len(words) > 1:  # in a checkout, the commands are one folder up
        paths.append(TOP / words[1])
    for path in paths:
        yield Path(f"{path}.py")
        yield path / "__init__.py"


# ---- What a layer opens as it runs: a data file, or a module that it imports by name ----

_listeners: list[set[Path]] = []


@contextmanager
def noting_files_read() -> Iterator[dict[str, str]]:
    """After the block, the dict has a hash of each of the user's files that was opened in it."""
    _install_hook()
    found: dict[str, str] = {}
    _listeners.append(set())
    try:
        yield found
    finally:
        files = _listeners.pop()
    found |= _hashes_by_path(files)


@cache  # Python cannot remove an audit hook, so we add ours only once
def _install_hook() -> None:
    def hook(event: str, args: tuple[Any, ...]) -> None:
        if event == "open" and _listeners and not isinstance(args[0], int):
            path, _, flags = args
            if not flags & (os.O_WRONLY | os.O_RDWR):
                _listeners[-1].add(Path(os.fsdecode(path)).absolute())

    sys.addaudithook(hook)


def _hashes_by_path(files: Iterable[Path]) -> dict[str, str]:
    found = {}
    for file in files:
        if file.parent.name == "__pycache__":  # Python read this in place of the source
            file = file.parent.parent / f"{file.name.partition('.')[0]}.py"
        is_system = is_library(file) or file.parts[1:2] in [("proc",), ("sys",), ("dev",)]
        if file.is_file() and not is_system and not is_ours(file):
            # A relative path still holds when the whole folder is copied to a cluster.
            path = file.relative_to(Path.cwd()) if file.is_relative_to(Path.cwd()) else file
            found[str(path)] = file_hash(file)
    return found


def changed_files(before: dict[str, str]) -> list[str]:
    """Those of the noted files that have other contents now, or are gone."""
    return [p for p in before if not Path(p).is_file() or file_hash(Path(p)) != before[p]]


def file_hash(file: Path) -> str:
    if file.suffix == ".py":
        digest, _ = _read(file.read_bytes(), file)
        return digest
    with open(file, "rb") as contents:
        return hashlib.file_digest(contents, "sha256").hexdigest()[:16]
