"""Where text comes from: the user's files, and the named datasets with their downloads."""

import codecs
import http.client
import io
import json
import random
import re
import sys
import tempfile
import urllib.request
import zipfile
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from pydoc_data.topics import topics
from typing import TextIO

import numpy as np
from tqdm import tqdm

from nanopoly.configurator import JSON_LINES
from nanopoly.errors import warn
from nanopoly.tokenizer import END_OF_TEXT

_CHUNK = 1 << 20

Splits = dict[str, Iterable[str]]  # "train", and maybe "val" and "heldout": the text, in chunks

_NOT_TEXT = {  # by their first bytes
    rb"\x1f\x8b|BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf": "compressed; unpack it",
    rb"PK\x03\x04": "a zip, as a .docx is; unpack it, or export it as text",
    rb"%PDF-|\{\\rtf|\xd0\xcf\x11\xe0": "a PDF or a word processor's file; export it as text",
    rb"PAR1\x15": "Parquet; export it as JSON Lines",
    rb"\x89PNG|\xff\xd8\xff": "an image; move it away",
}
_HIDDEN = re.compile(r"\..*|__pycache__|Thumbs\.db|desktop\.ini")


@contextmanager
def _open_text(path: str | Path, encoding: str) -> Iterator[TextIO]:
    try:
        "".encode(encoding)  # fails for any other name
    except LookupError as error:
        raise ValueError(f"--encoding={encoding} is not a text encoding") from error
    with open(path, "rb") as file:
        start = file.peek()
        for signature, what in _NOT_TEXT.items():
            if re.match(signature, start):
                raise ValueError(f"{path} is not plain text: it is {what}")
        try:
            text = start.decode(encoding, "ignore")
            if text.count("\0") > max(len(text) / 20, 4):
                warn(
                    f"{text.count(chr(0)) / len(text):.0%} of the start of {path} is NULs. Is it "
                    "UTF-16 (--encoding=utf-16-le), or token ids (give their folder)?"
                )
            reader = io.TextIOWrapper(file, encoding)
            reader.read(text.startswith("\ufeff"))  # a byte-order mark that this encoding keeps
            yield reader
        except UnicodeError as error:
            remedy = "name its encoding with --encoding, such as cp1252 or utf-16"
            if Path(path).suffix == ".bin":
                remedy = "if it holds token ids, give its folder as the --dataset"
            reason = getattr(error, "reason", error)
            raise ValueError(f"{path} is not {encoding} text ({reason}); {remedy}") from error


def read_text(paths: Sequence[str | Path], encoding: str = "utf-8-sig") -> Iterator[str]:
    """The files one after another, in chunks, with every kind of line end as a newline."""
    for path in paths:
        with _open_text(path, encoding) as file:
            while chunk := file.read(_CHUNK):
                yield chunk


def byte_prefix(chunks: Iterable[str], n_bytes: int | None) -> Iterator[str]:
    """The first `n_bytes` of the text as UTF-8, backing up to a whole character. None: all."""
    for chunk in chunks:
        if n_bytes is not None:
            data = chunk.encode()
            if len(data) >= n_bytes:
                yield data[:n_bytes].decode(errors="ignore")
                return
            n_bytes -= len(data)
        yield chunk


# ---- Documents ----


def read_input(
    paths: Sequence[Path],
    encoding: str = "utf-8-sig",
    text_field: str = "text",
    line_documents: bool = False,
    max_bytes: int | None = None,
) -> Iterator[str]:
    """Plain files as one text; anything else as shuffled documents, each ending in END_OF_TEXT."""
    if not (line_documents or _hold_documents(paths)):
        return byte_prefix(read_text(paths, encoding), max_bytes)

    def documents() -> Iterator[Iterable[str]]:
        for path in chain.from_iterable(map(input_files, paths)):
            if (is_json := path.suffix.lower() in JSON_LINES) or line_documents:
                with _open_text(path, encoding) as file:
                    for n, line in enumerate(file, start=1):
                        if line.strip() and is_json:
                            yield [_json_text(line, text_field, f"line {n} of {path}")]
                        elif line.strip():
                            yield [line.removesuffix("\n")]
            else:
                yield read_text([path], encoding)

    return _shuffled(documents(), max_bytes)


def _hold_documents(paths: Sequence[Path]) -> bool:
    return any(path.is_dir() or path.suffix.lower() in JSON_LINES for path in paths)


def check_text_field(paths: Sequence[Path], text_field: str | None) -> None:
    if text_field and not _hold_documents(paths):
        raise ValueError(
            "--text_field is for JSON Lines, and such a file's name must end in .jsonl"
        )


def input_files(path: Path) -> list[Path]:
    """The file itself, or those in and below a folder, in one order on every system."""
    if not path.is_dir():
        return [path]
    names = sorted(found.relative_to(path).parts for found in path.rglob("*"))
    shown = [path.joinpath(*name) for name in names if not any(map(_HIDDEN.fullmatch, name))]
    for link in (found for found in shown if found.is_symlink() and found.is_dir()):
        warn(f"{link} is a link to a folder, and is left out; give it to prepare.py --input")
    if files := [found for found in shown if found.is_file()]:
        return files
    raise ValueError(f"the folder {path} holds no files")


def _json_text(line: str, field: str, where: str) -> str:
    try:
        row = json.loads(line, strict=False)
    except (ValueError, RecursionError):
        row = None
    if not isinstance(row, dict):
        raise ValueError(
            f"{where} is not a whole JSON object: {line.strip()[:40]!r}\n"
            "JSON Lines has one on each line. To read the file as it stands, rename it to .txt"
        )
    if row and field not in row:
        raise ValueError(f"{where} has no {field!r}; choose a --text_field from {list(row)[:9]}")
    text = "" if row.get(field) is None else row[field]
    if not isinstance(text, str):
        raise ValueError(f"{where} has {type(text).__name__}, not text, in its field {field!r}")
    if half := re.search("[\ud800-\udfff]", text):
        raise ValueError(f"{where} holds half a character, {half[0]!a}; remove it")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _shuffled(documents: Iterable[Iterable[str]], max_bytes: int | None) -> Iterator[str]:
    """Or a sorted list would teach its order. They wait on disk, and empty ones are dropped."""
    with tempfile.TemporaryFile() as spool:
        ends = array("q", [0])
        for chunks in documents:
            end = ends[-1] + sum(spool.write(chunk.encode()) for chunk in chunks)
            if max_bytes is not None and end > max_bytes:
                break
            if end > ends[-1]:
                ends.append(end)
        for n in np.random.RandomState(0).permutation(len(ends) - 1):  # NumPy never changes it
            start, end = spool.seek(ends[n]), ends[n + 1]
            blocks = (spool.read(min(_CHUNK, end - at)) for at in range(start, end, _CHUNK))
            yield from codecs.iterdecode(blocks, "utf-8")
            yield END_OF_TEXT


# ---- Downloads ----


@dataclass(frozen=True)
class Download:
    url: str
    size: int  # of the whole file
    sha256: str | None = None
    prefix: int | None = None  # fetch only this many bytes; a pinned URL and `size` vouch for them

    def fetch(self, folder: Path) -> Path:
        """The file in `folder`, downloaded if need be. It appears there only once it is checked."""
        name = self.url.rsplit("/", 1)[1]
        path = folder / (f"first-{self.prefix}-{name}" if self.prefix else name)
        if path.exists():
            return path
        folder.mkdir(parents=True, exist_ok=True)
        if self.sha256 and not self.prefix:
            from torch.hub import download_url_to_file  # here, since importing torch is slow

            download_url_to_file(self.url, str(path), self.sha256, progress=sys.stderr.isatty())
        else:
            data, partial = self._read(self.prefix or self.size), Path(f"{path}.partial")
            partial.write_bytes(data.decode(errors="ignore").encode() if self.prefix else data)
            partial.replace(path)
        return path

    def _read(self, wanted: int) -> bytes:
        request = urllib.request.Request(self.url, headers={"Range": f"bytes=0-{wanted - 1}"})
        with (
            urllib.request.urlopen(request, timeout=30) as reply,
            tqdm.wrapattr(reply, "read", wanted, desc="download", disable=None) as watched,
        ):
            whole = reply.headers["Content-Range"] or reply.headers["Content-Length"]
            if whole and whole.split("/")[-1] != str(self.size):
                raise OSError(f"it has {whole.split('/')[-1]} bytes, not {self.size}")
            # A server may ignore the range and send everything, so we do the stopping.
            data = b"".join(watched.read(min(_CHUNK, wanted - n)) for n in range(0, wanted, _CHUNK))
        if len(data) < wanted:
            raise OSError(f"it was cut off after {len(data)} of {wanted} bytes")
        return data


_STORIES = (
    "https://huggingface.co/datasets/roneneldan/TinyStories/resolve/"
    "f54c09fd23315a6f9c86f9dc80f725de7d8f9c64/"
)
_STORIES_TRAIN = Download(_STORIES + "TinyStories-train.txt", 1_924_281_556, prefix=2**21)
_STORIES_VALID = Download(
    _STORIES + "TinyStories-valid.txt",
    19_447_282,
    "94e431816c4cce81ff71e4408ff8d3bda9a42e8d2663986697c3954288cb38b4",
)
_WIKITEXT = Download(
    "https://huggingface.co/datasets/ggml-org/ci/resolve/"
    "927b3642933080f1b0e811e2f916e14c292992f9/wikitext-2-raw-v1.zip",
    4_721_645,
    "ef7edb566e3e2b2d31b29c1fdb0c89a4cc683597484c3dc2517919c615435a11",
)
_SHAKESPEARE = Download(
    "https://raw.githubusercontent.com/karpathy/char-rnn/"
    "6f9487a6fe5b420b7ca9afb0d7c078e37c1d1b4e/data/tinyshakespeare/input.txt",
    1_115_394,
    "86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed",
)


# ---- Recipes: downloaded files -> splits. With no "val", the last 10% validates. ----


def _python_docs() -> Splits:
    """Python's language reference. Its topics overlap, which would leak into validation."""
    paragraphs: dict[str, str] = {}
    for name in sorted(topics):
        for paragraph in topics[name].strip("\n").split("\n\n"):
            paragraphs.setdefault(" ".join(paragraph.split()), paragraph)
    return {"train": ["\n\n".join(paragraphs.values()) + "\n"]}


def _cut_stories(path: Path, **sizes: int) -> Splits:
    """Consecutive splits of the given bytes, each starting at a new story."""
    end_of_story = "<|endoftext|>\n"
    rest = "".join(byte_prefix(read_text([path]), sum(sizes.values()) + 50_000))
    splits: Splits = {}
    for name, size in sizes.items():
        if len(rest.encode()) < size:
            raise ValueError(f"{path} has {len(rest.encode()):,} bytes for {name}, not {size:,}")
        text = "".join(byte_prefix([rest], size))
        splits[name], rest = [text], rest[len(text) :].partition(end_of_story)[2]
    return splits


def _stories_50mb(train: Path, valid: Path) -> Splits:
    return _cut_stories(train, train=50_000_000) | _cut_stories(valid, val=10**6, heldout=10**6)


def _wikitext(path: Path) -> Splits:
    def member(name: str) -> list[str]:
        with zipfile.ZipFile(path) as archive:
            file = archive.open(f"wikitext-2-raw/wiki.{name}.raw")
            return [io.TextIOWrapper(file, encoding="utf-8-sig").read()]

    try:
        return {"train": member("train"), "val": member("valid"), "heldout": member("test")}
    except (zipfile.BadZipFile, KeyError) as error:
        raise ValueError(
            f"{path} is not WikiText-2's zip; for unpacked files use --input, --val and --heldout"
        ) from error


def _wikitext_1mb(path: Path) -> Splits:
    """The start of each split, without the blank lines around WikiText's headings."""
    sizes = dict(train=1_000_000, val=200_000, heldout=200_000)
    return {
        name: byte_prefix(filter(str.strip, io.StringIO("".join(text))), sizes[name])
        for name, text in _wikitext(path).items()
    }


def _arithmetic_lite() -> Splits:
    """Ours: lines such as 12+34=46 and 7*8=56, for numbers below 100, split 80 / 10 / 10."""
    rng = random.Random(0)
    problems = [(a, sign, b) for a in range(100) for b in range(a + 1) for sign in "+*"]
    rng.shuffle(problems)

    def text(problems: list[tuple[int, str, int]]) -> str:
        lines = [
            f"{x}{sign}{y}={x + y if sign == '+' else x * y}\n"
            for a, sign, b in problems
            for x, y in sorted({(a, b), (b, a)})  # 3+5 in training would give 5+3 away
        ]
        return "".join(rng.sample(lines, len(lines)))

    tenth = len(problems) // 10
    return {
        "train": [text(problems[2 * tenth :]) for _ in range(8)],  # so the order is no clue
        "val": [text(problems[:tenth])],
        "heldout": [text(problems[tenth : 2 * tenth])],
    }


@dataclass(frozen=True)
class Recipe:
    split: Callable[..., Splits]  # takes one path for each download
    downloads: tuple[Download, ...] = ()
    tokenizer: str = "char"


RECIPES = {
    "python_docs": Recipe(_python_docs),
    "shakespeare": Recipe(lambda path: {"train": read_text([path])}, (_SHAKESPEARE,)),
    "tinystories": Recipe(
        lambda path: _cut_stories(path, train=1_000_000, val=200_000, heldout=200_000),
        (_STORIES_TRAIN,),
    ),
    "tinystories_2mb": Recipe(
        lambda path: {"train": byte_prefix(read_text([path]), 2**21)}, (_STORIES_TRAIN,)
    ),
    "tinystories_bpe": Recipe(
        lambda path: _cut_stories(path, train=1_600_000, val=200_000, heldout=200_000),
        (_STORIES_TRAIN,),
        "bpe",
    ),
    "tinystories_bpe_50mb": Recipe(
        _stories_50mb, (replace(_STORIES_TRAIN, prefix=50_000_004), _STORIES_VALID), "bpe"
    ),
    "wikitext2": Recipe(_wikitext, (_WIKITEXT,), "bpe"),
    "wikitext2_1mb": Recipe(_wikitext_1mb, (_WIKITEXT,), "bpe"),
    "arithmetic_lite": Recipe(_arithmetic_lite),
}


def recipe_splits(name: str, download_dir: Path, sources: Sequence[str | Path] = ()) -> Splits:
    """A recipe's text. `sources` are local files that stand in, unchecked, for its downloads."""
    recipe = RECIPES[name]
    if sources and len(sources) != len(recipe.downloads):
        raise ValueError(f"{name} takes {len(recipe.downloads)} --source files, not {len(sources)}")
    try:
        paths = sources or [download.fetch(download_dir) for download in recipe.downloads]
    except (OSError, http.client.HTTPException, RuntimeError) as error:  # the last: a wrong hash
        urls = " and ".join(download.url for download in recipe.downloads)
        raise OSError(
            f"cannot download {urls}: {error}\nTo use a local file instead: "
            f"python prepare.py {name} --source{' FILE' * len(recipe.downloads)}"
        ) from error
    return recipe.split(*map(Path, paths))
