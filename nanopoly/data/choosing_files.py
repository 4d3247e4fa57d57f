"""Which of a folder's files hold the user's text, and which split their names put them in."""

import codecs
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from nanopoly.configurator import ROW_FILES
from nanopoly.data.plain_text import NoText, refuse_other_formats

_HIDDEN = re.compile(r"\..*|__pycache__|Thumbs\.db|desktop\.ini")
_CLUTTER = re.compile(  # backups, pictures, sound, video, fonts and arrays
    r"(?i).*~|#.*#|~\$.*|.*\.(bak|backup|old|orig|rej|swp|tmp|png|jpe?g|gif|svg|webp|bmp|ico|tiff?"
    r"|heic|avif|eps|psd|mp[34]|m4a|wav|ogg|flac|mov|avi|mkv|webm|[ot]tf|woff2?|bin|np[yz]|pt|pyc)"
)
_JUDGED_BYTES = 1 << 20  # a binary file may begin with a long header of text
_NOTES = re.compile(r"(?i)readme|licen[cs]e|copying")
_DATA_FILES = (".txt", ".text", ".raw", ".tokens", *ROW_FILES)

# If a name has words of several splits, the first split here wins, so that a test never trains.
_SPLIT_WORDS = {
    "heldout": {"test", "testing", "heldout"},
    "val": {"val", "valid", "validation", "dev", "eval"},
    "train": {"train", "training"},
}
_UNMISTAKABLE_NAMES = {"test", "heldout", "val", "valid", "validation"}


def walk(path: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """The file itself, or the files in and below a folder, in one order on every system."""
    if not path.is_dir():
        yield path
        return
    real = path.resolve()
    if any(folder.is_relative_to(real) for folder in above):  # a link has led in a circle
        return
    for name in sorted(inner.name for inner in path.iterdir()):
        if not _HIDDEN.fullmatch(name):
            yield from walk(path / name, (*above, real))


def total_size(files: Iterable[Path]) -> int:
    return sum(file.stat().st_size for file in files)


# ---- Which files hold text ----


def text_files(
    files: list[Path], encoding: str, read_rows: Callable[[Path], Iterator[str]]
) -> list[Path]:
    """Those of a folder's files that we can read as text.

    A source tree may hold an archive or a package.json, which are skipped. But if such files are
    the bulk of the folder, they hold what the user meant, so the largest of them is refused.
    """
    readable = []
    refusals = {}
    for file in files:
        if _is_clutter(file):
            continue
        with open(file, "rb") as stream:
            first_bytes = stream.read(_JUDGED_BYTES)
        try:
            refuse_other_formats(file, first_bytes)
            if file.suffix.lower() in ROW_FILES:
                any(read_rows(file))  # this reads as far as the first row with text
        except NoText as error:
            refusals[file] = str(error)
            continue
        # A .txt that looks binary is more likely in another encoding, and is refused when read.
        if file.suffix.lower() in _DATA_FILES or not _is_binary(first_bytes, encoding):
            readable.append(file)
    others = [file for file in readable if not _NOTES.match(file.name)]
    if len(refusals) >= len(others) and total_size(refusals) > total_size(others):
        largest = max(refusals, key=lambda file: file.stat().st_size)
        raise ValueError(refusals[largest])
    return readable


def _is_clutter(file: Path) -> bool:
    is_our_meta = file.name == "meta.json" and file.with_name("train.bin").exists()
    return is_our_meta or not file.is_file() or bool(_CLUTTER.fullmatch(file.name))


def _is_binary(first_bytes: bytes, encoding: str) -> bool:
    """Text in the wrong encoding fails to decode too, but it has no control characters."""
    if first_bytes.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return False
    text = first_bytes.decode(encoding, "replace")
    if "\ufffd" in text:
        return bool(re.search("[\0-\6]", text))
    return "\0" in text


# ---- Which split a file's name puts it in ----


def splits_by_name(folder: Path, files: list[Path]) -> dict[Path, str]:
    """The split of each file that is named for one, such as valid.txt or test/0001.txt."""
    named = {}
    for file in files:
        split = _split_in_path(file.relative_to(folder))
        if split:
            named[file] = split
    comes_split = "train" in named.values() and total_size(named) > total_size(files) / 2
    if comes_split:
        return named
    # In any other folder the words mean something else, as in requirements-dev.txt.
    return {
        file: split
        for file, split in named.items()
        if file.parent == folder and file.stem.lower() in _UNMISTAKABLE_NAMES
    }


def _split_in_path(path: Path) -> str | None:
    """The outermost name decides, so train/the_test.txt trains. A train.py is no split."""
    names = list(path.parent.parts)
    suffix = path.suffix.lower()
    if suffix in _DATA_FILES or _split_in_name(suffix):  # as in names.train
        names.append(path.name)
    for name in names:
        split = _split_in_name(name)
        if split:
            return split
    return None


def _split_in_name(name: str) -> str | None:
    words = set(re.findall("[a-z]+", name.lower()))
    for split, split_words in _SPLIT_WORDS.items():
        if words & split_words:
            return split
    return None
