"""Which code made a run: some files, and all that they import, apart from libraries."""

import ast
import hashlib
import importlib.util
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

from nanopoly import TOP
from nanopoly.errors import is_library


def hashes(files: Iterable[Path]) -> dict[str, str]:
    """By a short name for each file. Comments and layout do not count."""
    found: dict[str, str] = {}
    for file in sorted(imported(files)):
        name = file.name if file.parent in (TOP, Path.cwd()) else f"{file.parent.name}/{file.name}"
        found[name + "'" * (name in found)] = _read(file.read_bytes(), file)[0]
    return found


def edited(before: dict[str, str], now: dict[str, str]) -> list[str]:
    """The files of today that hold other code than any did before. Moving one is no edit."""
    return [name for name, digest in now.items() if digest not in before.values()]


def imported(files: Iterable[Path]) -> set[Path]:
    """From the files' text, so that it does not depend on what this process happens to have run."""
    found, waiting = set[Path](), [(file.resolve(), file.resolve().parent) for file in files]
    root_of = cache(_root)  # for this call alone, as files come and go
    while waiting:
        file, home = waiting.pop()
        # Our __init__.py names every command, but only for mypy.
        if file in found or file.suffix != ".py" or file == Path(__file__).with_name("__init__.py"):
            continue
        found.add(file)
        for level, words in _read(file.read_bytes(), file)[1]:
            if root := file.parents[level - 1] if level else root_of(words[0], home):
                waiting += [(other.resolve(), home) for other in _files(root, words)]
    return found


@cache
def _read(source: bytes, file: Path) -> tuple[str, list[tuple[int, list[str]]]]:
    """Its hash, and its imports: how many dots each starts with, and the words that follow."""
    tree, imports = ast.parse(source, file), []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            level, package = getattr(node, "level", 0), getattr(node, "module", None) or ""
            imports += [(level, f"{package}.{x.name}".strip(".").split(".")) for x in node.names]
    return hashlib.sha256(ast.unparse(tree).encode()).hexdigest()[:16], imports


def _root(top: str, home: Path) -> Path | None:
    """The folder in which Python finds this module or package, unless it is another's library."""
    if top == "nanopoly":
        return Path(__file__).parent.parent
    if not is_library(home) and ((home / f"{top}.py").exists() or any(home.glob(f"{top}/*.py"))):
        return home
    with suppress(ValueError):  # __main__ has no spec
        if top != "torch" and (spec := importlib.util.find_spec(top)):  # it may be a source build
            place = Path(next(iter(spec.submodule_search_locations or []), spec.origin or ""))
            is_theirs = is_library(place) or any(place.parent.glob("*.dist-info"))  # pip --target
            if place.is_absolute() and (home.is_relative_to(place) or not is_theirs):
                return place.parent
    return None


def _files(root: Path, words: list[str]) -> Iterator[Path]:
    paths = [root.joinpath(*words[:n]) for n in range(1, len(words) + 1)]
    paths += [TOP / words[1]] if words[0] == "nanopoly" and words[1:] else []
    files = (file for path in paths for file in (Path(f"{path}.py"), path / "__init__.py"))
    return filter(Path.is_file, files)
