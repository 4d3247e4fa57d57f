"""The named datasets, and their downloads."""

import hashlib
import http.client
import io
import random
import urllib.request
import zipfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from pydoc_data.topics import topics

from tqdm import tqdm

from nanopoly.files import write_atomically
from nanopoly.texts import Splits, byte_prefix, read_text

_CHUNK = 1 << 20
_TIMEOUT = 30  # seconds in which nothing arrives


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
        if not path.exists():
            folder.mkdir(parents=True, exist_ok=True)
            data = self._read(self.prefix or self.size)
            with write_atomically(path) as file:
                file.write(data.decode(errors="ignore").encode() if self.prefix else data)
        return path

    def _read(self, wanted: int) -> bytes:
        request = urllib.request.Request(self.url, headers={"Range": f"bytes=0-{wanted - 1}"})
        with (
            urllib.request.urlopen(request, timeout=_TIMEOUT) as reply,
            tqdm.wrapattr(reply, "read", wanted, desc="download", disable=None) as watched,
        ):
            whole = reply.headers["Content-Range"] or reply.headers["Content-Length"]
            if whole and whole.split("/")[-1] != str(self.size):
                raise OSError(f"it has {whole.split('/')[-1]} bytes, not {self.size}")
            # A server may ignore the range and send everything, so we do the stopping.
            data = b"".join(watched.read(min(_CHUNK, wanted - n)) for n in range(0, wanted, _CHUNK))
        if len(data) < wanted:
            raise OSError(f"it was cut off after {len(data)} of {wanted} bytes")
        if self.sha256 and hashlib.sha256(data).hexdigest() != self.sha256:
            raise OSError("its SHA-256 is wrong")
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


def _stories(path: Path, train: int = 1_000_000) -> Splits:
    return _cut_stories(path, train=train, val=200_000, heldout=200_000)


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
        remedy = "for unpacked files use --input, --val and --heldout"
        raise ValueError(f"{path} is not WikiText-2's zip; {remedy}") from error


def _wikitext_1mb(path: Path) -> Splits:
    """The start of each split, without the blank lines around WikiText's headings."""
    sizes = dict(train=1_000_000, val=200_000, heldout=200_000)
    lines = {name: io.StringIO(text) for name, (text,) in _wikitext(path).items()}
    return {name: byte_prefix(filter(str.strip, lines[name]), sizes[name]) for name in lines}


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
    "tinystories": Recipe(_stories, (_STORIES_TRAIN,)),
    "tinystories_2mb": Recipe(
        lambda path: {"train": byte_prefix(read_text([path]), 2**21)}, (_STORIES_TRAIN,)
    ),
    "tinystories_bpe": Recipe(lambda path: _stories(path, 1_600_000), (_STORIES_TRAIN,), "bpe"),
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
    except (OSError, http.client.HTTPException) as error:
        urls = " and ".join(download.url for download in recipe.downloads)
        remedy = f"python prepare.py {name} --source{' FILE' * len(recipe.downloads)}"
        cause = f"cannot download {urls}: {error}"
        raise OSError(f"{cause}\nTo use a local file instead: {remedy}") from error
    return recipe.split(*map(Path, paths))
