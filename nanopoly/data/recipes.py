"""The named datasets: where each one's text comes from, and how it is split."""

import hashlib
import http.client
import io
import random
import sysconfig
import urllib.request
import zipfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

from tqdm import tqdm

from nanopoly.data.plain_text import Splits, byte_prefix, read_text
from nanopoly.files import write_atomically

_BLOCK = 1 << 20  # bytes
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
        if self.prefix:
            name = f"first-{self.prefix}-{name}"
        path = folder / name
        if not path.exists():
            folder.mkdir(parents=True, exist_ok=True)
            data = self._read(self.prefix or self.size)
            if self.prefix:  # it may end in the middle of a character
                data = data.decode(errors="ignore").encode()
            with write_atomically(path) as file:
                file.write(data)
        return path

    def _read(self, n_bytes: int) -> bytes:
        request = urllib.request.Request(self.url, headers={"Range": f"bytes=0-{n_bytes - 1}"})
        with (
            urllib.request.urlopen(request, timeout=_TIMEOUT) as reply,
            tqdm.wrapattr(reply, "read", n_bytes, desc="download", disable=None) as watched,
        ):
            # The size of the whole file ends either header: "bytes 0-99/1234", or "1234".
            header = reply.headers["Content-Range"] or reply.headers["Content-Length"] or ""
            size = header.rpartition("/")[2]
            if size and size != str(self.size):
                raise OSError(f"it has {size} bytes, not {self.size}")
            # A server may ignore the range and send everything, so we stop reading by ourselves.
            sizes = [min(_BLOCK, n_bytes - done) for done in range(0, n_bytes, _BLOCK)]
            data = b"".join(map(watched.read, sizes))
        if len(data) < n_bytes:
            raise OSError(f"it was cut off after {len(data)} of {n_bytes} bytes")
        if self.sha256 and hashlib.sha256(data).hexdigest() != self.sha256:
            raise OSError("its SHA-256 is wrong")
        return data


_STORIES = (
    "https://huggingface.co/datasets/roneneldan/TinyStories/resolve/"
    "f54c09fd23315a6f9c86f9dc80f725de7d8f9c64/"
)
_STORIES_TRAIN = Download(_STORIES + "TinyStories-train.txt", 1_924_281_556, prefix=2**21)
_STORIES_TRAIN_50MB = replace(_STORIES_TRAIN, prefix=50_000_004)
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


# ---- From downloaded files to splits. If a recipe gives no "val", its last tenth validates. ----


def _python_docs() -> Splits:
    """Python's language reference. Its topics overlap, so each paragraph is kept only once."""
    paragraphs: dict[str, str] = {}
    for name in sorted(topics):
        for paragraph in topics[name].strip("\n").split("\n\n"):
            words = " ".join(paragraph.split())
            paragraphs.setdefault(words, paragraph)
    return {"train": ["\n\n".join(paragraphs.values()) + "\n"]}


def _python_source() -> Splits:
    """The first 2 MiB of the standard library's top-level files, and later files, whole."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"), key=lambda file: file.name)
    # The settings that Python was built with differ between machines.
    texts = ("".join(read_text([file])) for file in files if "_sysconfigdata" not in file.name)
    splits: Splits = {"train": list(byte_prefix(texts, 2**21))}
    for name in ("val", "heldout"):
        text = ""
        while len(text) < 180_000:  # with the rest of the last file, that makes about 200 kB
            text += next(texts)
        splits[name] = [text]
    return splits


def _shakespeare(path: Path) -> Splits:
    return {"train": read_text([path])}


def _stories(n_training_bytes: int, path: Path) -> Splits:
    return _cut_stories(path, train=n_training_bytes, val=200_000, heldout=200_000)


def _stories_2mb(path: Path) -> Splits:
    return {"train": byte_prefix(read_text([path]), 2**21)}


def _stories_50mb(train_path: Path, valid_path: Path) -> Splits:
    training = _cut_stories(train_path, train=50_000_000)
    scored = _cut_stories(valid_path, val=1_000_000, heldout=1_000_000)
    return training | scored


def _cut_stories(path: Path, **sizes: int) -> Splits:
    """Consecutive splits with the given numbers of bytes. Each begins with a new story."""
    spare = 50_000  # bytes, for the ends of the stories that are skipped between splits
    rest = "".join(byte_prefix(read_text([path]), sum(sizes.values()) + spare))
    splits: Splits = {}
    for name, size in sizes.items():
        available = len(rest.encode())
        if available < size:
            raise ValueError(f"{path} has {available:,} bytes for {name}, not {size:,}")
        text = "".join(byte_prefix([rest], size))
        splits[name] = [text]
        _, _, rest = rest[len(text) :].partition("<|endoftext|>\n")
    return splits


def _wikitext(path: Path) -> Splits:
    members = {"train": "wiki.train.raw", "val": "wiki.valid.raw", "heldout": "wiki.test.raw"}
    splits: Splits = {}
    try:
        with zipfile.ZipFile(path) as archive:
            for name, member in members.items():
                file = archive.open(f"wikitext-2-raw/{member}")
                splits[name] = [io.TextIOWrapper(file, encoding="utf-8-sig").read()]
    except (zipfile.BadZipFile, KeyError) as error:
        remedy = "for unpacked files use --input, --val and --heldout"
        raise ValueError(f"{path} is not WikiText-2's zip; {remedy}") from error
    return splits


def _wikitext_1mb(path: Path) -> Splits:
    """The beginning of each split, without the blank lines around WikiText's headings."""
    sizes = {"train": 1_000_000, "val": 200_000, "heldout": 200_000}
    splits: Splits = {}
    for name, chunks in _wikitext(path).items():
        lines = [line for line in io.StringIO("".join(chunks)) if line.strip()]
        splits[name] = byte_prefix(lines, sizes[name])
    return splits


def _arithmetic_lite() -> Splits:
    """Ours: lines such as 12+34=46 and 7*8=56, for numbers below 100, split 80 / 10 / 10."""
    rng = random.Random(0)
    problems = [(a, sign, b) for a in range(100) for b in range(a + 1) for sign in "+*"]
    rng.shuffle(problems)

    def shuffled_lines(problems: list[tuple[int, str, int]]) -> str:
        lines = []
        for a, sign, b in problems:
            answer = a + b if sign == "+" else a * b
            # Both orders share a split, since 3+5 in training would give 5+3 away.
            for x, y in sorted({(a, b), (b, a)}):
                lines.append(f"{x}{sign}{y}={answer}\n")
        return "".join(rng.sample(lines, len(lines)))

    tenth = len(problems) // 10
    return {
        # The training problems come in eight different orders, so that no order can be learned.
        "train": [shuffled_lines(problems[2 * tenth :]) for _ in range(8)],
        "val": [shuffled_lines(problems[:tenth])],
        "heldout": [shuffled_lines(problems[tenth : 2 * tenth])],
    }


@dataclass(frozen=True)
class Recipe:
    split: Callable[..., Splits]  # takes one path for each download
    downloads: tuple[Download, ...] = ()
    tokenizer: str = "char"


RECIPES = {
    "python_docs": Recipe(_python_docs),
    "python_source": Recipe(_python_source),
    "shakespeare": Recipe(_shakespeare, (_SHAKESPEARE,)),
    "tinystories": Recipe(partial(_stories, 1_000_000), (_STORIES_TRAIN,)),
    "tinystories_2mb": Recipe(_stories_2mb, (_STORIES_TRAIN,)),
    "tinystories_bpe": Recipe(partial(_stories, 1_600_000), (_STORIES_TRAIN,), "bpe"),
    "tinystories_bpe_50mb": Recipe(_stories_50mb, (_STORIES_TRAIN_50MB, _STORIES_VALID), "bpe"),
    "wikitext2": Recipe(_wikitext, (_WIKITEXT,), "bpe"),
    "wikitext2_1mb": Recipe(_wikitext_1mb, (_WIKITEXT,), "bpe"),
    "arithmetic_lite": Recipe(_arithmetic_lite),
}


def recipe_splits(name: str, download_dir: Path, sources: Sequence[str | Path] = ()) -> Splits:
    """A recipe's text. `sources` are local files that stand in, unchecked, for its downloads."""
    recipe = RECIPES[name]
    n_files = len(recipe.downloads)
    if sources and len(sources) != n_files:
        raise ValueError(f"{name} takes {n_files} --source files, not {len(sources)}")
    try:
        paths = sources or [download.fetch(download_dir) for download in recipe.downloads]
    except (OSError, http.client.HTTPException) as error:
        urls = " and ".join(download.url for download in recipe.downloads)
        placeholders = " ".join("FILE" for _ in recipe.downloads)
        raise OSError(
            f"cannot download {urls}: {error}\n"
            f"To use a local file instead: python prepare.py {name} --source {placeholders}"
        ) from error
    return recipe.split(*map(Path, paths))
