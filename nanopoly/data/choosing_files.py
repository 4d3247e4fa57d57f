"""Which of the user's files hold text to learn from, and which split their names put them in."""

import codecs
import os
import re
import shlex
from collections.abc import Iterable, Iterator
from itertools import pairwise
from pathlib import Path
from statistics import fmean

from nanopoly.configurator import ROW_FILES
from nanopoly.data.plain_text import NoText, open_text, refuse_other_formats
from nanopoly.data.rows import read_rows

_HIDDEN = re.compile(r"\..*|__pycache__|Thumbs\.db|desktop\.ini")
_CLUTTER = re.compile(  # backups, pictures, sound, video, fonts and arrays
    r"(?i).*~|#.*#|~\$.*|.*\.(bak|backup|old|orig|rej|swp|tmp|png|jpe?g|gif|svg|webp|bmp|ico|tiff?"
    r"|heic|avif|eps|psd|mp[34]|m4a|wav|ogg|flac|mov|avi|mkv|webm|[ot]tf|woff2?|bin|np[yz]|pt|pyc)"
)
_NOTES = re.compile(r"(?i)readme.*|(licen[cs]e|copying|citation|data(set)?.?(card|sheet))(\..*)?")
_BUILD_FILES = re.compile(
    r"pyproject\.toml|setup\.py|package\.json|Cargo\.toml|go\.mod|CMakeLists\.txt|configure\.ac"
    r"|pom\.xml|build\.gradle.*|Gemfile|composer\.json|.*\.(cabal|csproj)"
)
_CODE = re.compile(
    r"(?i)\.(pyi?|ipynb|[ch](pp)?|cc|cu|cs|java|kt|scala|[jt]sx?|go|rs|rb|php|swift|sh|lua|r|hs)"
)
_DATA_FILES = (".txt", ".text", ".raw", ".tokens", *ROW_FILES)
_JUDGED_BYTES = 1 << 20  # a binary file may begin with a long header of text

_SPLIT_OF_WORD = {  # Hugging Face's words, and our own name for the test split
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["validation", "valid", "val", "dev"], "val"),
    **dict.fromkeys(["test", "testing", "eval", "evaluation", "heldout"], "heldout"),
}
_SPLIT_OF_GUESS = _SPLIT_OF_WORD | dict(trn="train", vld="val", tst="heldout", tests="heldout")
_WORD_START = r"(?:(?<![a-z])|(?-i:(?<=[a-z])(?=[A-Z])))"  # also as in StoriesTrain
_MAY_MEAN_A_SPLIT = re.compile(
    rf"(?i){_WORD_START}({'|'.join(_SPLIT_OF_GUESS)}|h[eo]ld.?out)(sets?|data|split)?(?![a-z])"
)
_FLAG_OF_SPLIT = {"train": "--input", "val": "--val", "heldout": "--heldout"}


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


def _total_size(files: Iterable[Path]) -> int:
    return sum(file.stat().st_size for file in files)


def _without_notes(files: list[Path]) -> list[Path]:
    return [file for file in files if not _NOTES.fullmatch(file.name)]


def _is_checkout(files: list[Path]) -> bool:
    """Source code comes with tests and with files that hold no text, and neither is a mistake."""
    code = [file for file in files if _CODE.fullmatch(file.suffix)]
    has_build_file = any(_BUILD_FILES.fullmatch(file.name) for file in files)
    return has_build_file or _total_size(code) > _total_size(_without_notes(files)) / 2


# ---- Which files hold text ----


def text_files(files: list[Path], encoding: str, fields: list[str], all_text: bool) -> list[Path]:
    """Those of a folder's files that hold the user's text."""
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
                any(read_rows(file, encoding, fields, set()))  # as far as the first row with text
        except NoText as error:
            refusals[file] = str(error)
            continue
        # A .txt that looks binary is more likely in another encoding, and is refused when read.
        if file.suffix.lower() in _DATA_FILES or not _is_binary(first_bytes, encoding):
            readable.append(file)
    if all_text or _is_checkout([*readable, *refusals]):
        return readable

    texts = _without_notes(readable)
    if _total_size(refusals) > _total_size(texts):
        largest = max(refusals, key=lambda file: file.stat().st_size)
        cause = "most of the folder cannot be read, and only --all_text would skip that"
        raise ValueError(f"{cause}: {refusals[largest]}")
    has_rows = any(file.suffix.lower() in ROW_FILES for file in texts)
    return texts if has_rows else readable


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


def refuse_sorted_lists(files: list[Path], encoding: str) -> None:
    """The last tenth of a sorted list is no fair sample, and the rest teaches the alphabet."""
    half = _total_size(files) / 2
    for file in files:
        if file.stat().st_size > half and _is_sorted_list(file, encoding):
            cause = f"{file} is a sorted list, so as one text it would teach its order"
            raise ValueError(f"{cause}; add --line_documents, which shuffles the lines")


def _is_sorted_list(file: Path, encoding: str) -> bool:
    """Whether it begins with many short lines, nearly all in alphabetical order or the reverse."""
    if file.suffix.lower() in ROW_FILES or not file.is_file():  # a pipe can be read only once
        return False
    with open_text(file, encoding) as text:
        beginning = text.read(100_000)
    # Times put the lines of a log in order too, but there the order is meant.
    letters = re.sub(r"\d", "", beginning).casefold()
    lines = [line.strip() for line in letters.splitlines() if line.strip()]
    if len(set(lines)) < 100:
        return False
    share_rising = fmean(a < b for a, b in pairwise(lines) if a != b)
    return fmean(map(len, lines)) <= 30 and not 0.1 <= share_rising <= 0.9


# ---- Which split a file's name puts it in ----


def splits_by_name(folder: Path, files: list[Path], flags: list[str]) -> dict[Path, str]:
    """The split of each file, if their names are unmistakable. Of plain text, this is empty.

    If the names only may mean splits, the error gives a command, which repeats the user's `flags`.
    """
    texts = _without_notes(files)
    if not texts:
        return {}
    # A subfolder that holds all the files, such as training_data, does not tell them apart.
    top = Path(os.path.commonpath([file.parent for file in texts]))
    names = {file: file.relative_to(top) for file in texts}
    named = {file: _splits_named_in(name) for file, name in names.items()}
    if {"train"} in named.values() and all(len(splits) == 1 for splits in named.values()):
        return {file: splits.pop() for file, splits in named.items()}

    guesses = dict(_guess(name) for name in names.values() if _MAY_MEAN_A_SPLIT.search(str(name)))
    if not guesses or _is_checkout(files):
        return {}
    out_dir = f"data/{folder.resolve().name}-split"
    command = ["python", "prepare.py", *_flags_for(guesses, top), *flags, "--out_dir", out_dir]
    raise ValueError(
        f"names such as {top / next(iter(guesses))} may mean splits. If all of it is just text, "
        f"add --all_text. If not, check this command, run it, and train with --dataset={out_dir}\n"
        f"{shlex.join(command)}"
    )


def _splits_named_in(name: Path) -> set[str]:
    """A space does not end a word here, since a name with spaces is more likely a title."""
    words = re.split(r"[-._/\d]", name.as_posix().lower())
    return {_SPLIT_OF_WORD[word] for word in words if word in _SPLIT_OF_WORD}


def _guess(name: Path) -> tuple[Path, str]:
    """The file or subfolder that may be a split, and which. It is only offered to the user."""
    for part in reversed(name.parents):
        if part.name.lower() in _SPLIT_OF_WORD:
            return part, _SPLIT_OF_WORD[part.name.lower()]
    part = next(part for part in [name, *name.parents] if _MAY_MEAN_A_SPLIT.search(part.name))
    word, _ = _MAY_MEAN_A_SPLIT.findall(part.name)[-1]
    return part, _SPLIT_OF_GUESS.get(word.lower(), "heldout")


def _flags_for(guesses: dict[Path, str], top: Path) -> list[str]:
    paths = {split: list[Path]() for split in _FLAG_OF_SPLIT}
    for name, split in guesses.items():
        paths[split].append(top / name)
    flags = []
    if any(path.is_dir() for path in paths["train"]):  # or its own names could be asked about
        flags.append("--all_text")
    if not paths["train"]:  # then whatever is not scored trains
        paths["train"].append(top)
    for split, flag in _FLAG_OF_SPLIT.items():
        if paths[split]:
            flags += [flag, *(path.as_posix() for path in paths[split])]
    return flags
