"""Reading a prepared dataset: a folder that prepare.py made, or one of nanoGPT's."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from nanopoly.configurator import Config
from nanopoly.errors import warn
from nanopoly.pmi import PMITable, count_pmi
from nanopoly.tokenizer import END_OF_TEXT, Tokenizer, load_gpt2

FORMAT = 2
_BLOCK = 8 << 20
_PASSAGE = 64  # bytes; shorter ones recur by chance


@dataclass
class Dataset:
    folder: Path
    tokenizer: Tokenizer
    splits: dict[str, np.ndarray]  # token ids, mapped from disk
    fingerprint: str  # changes with any token of any split, and with the vocabulary

    def require_block(self, block_size: int) -> None:
        for name, tokens in self.splits.items():
            if len(tokens) <= block_size:
                needs = f"block_size={block_size} needs {block_size + 1}"
                cause = f"the {name} split has {len(tokens)} tokens, but {needs}"
                raise ValueError(f"{cause}; give more text or a smaller --block_size")

    def pmi(self) -> PMITable:
        if not (self.folder / "meta.json").exists():  # nanoGPT's folders store none
            return count_pmi(read_tokens(self.folder / "train.bin", "<u2"))
        path = self.folder / "pmi.npz"
        with _reporting_damage(path), open(path, "rb") as file:
            return PMITable(**np.load(file))


def open_folder(folder: Path) -> Dataset:
    with _reporting_damage(folder / "meta.json"):
        meta = json.loads((folder / "meta.json").read_bytes())
        is_newer = meta["format"] > FORMAT
    if is_newer:
        raise ValueError(f"{folder} has format {meta['format']}, not {FORMAT}; upgrade nanopoly")
    with _reporting_damage(folder / "meta.json"):
        tokenizer, dtype = Tokenizer.from_dict(meta["tokenizer"]), np.dtype(meta["dtype"])
        names = dict.fromkeys(["train", "val", *meta["splits"]])
        hashes = {name: meta["splits"][name]["sha256"] for name in names}
        if dtype != ("<u2" if len(tokenizer.tokens) <= 2**16 else "<u4"):
            raise ValueError
    splits: dict[str, np.ndarray] = {}
    for name in names:
        path = folder / f"{name}.bin"
        with _reporting_damage(path, "has changed since it was made"):
            if sha256(path) != hashes[name]:
                raise ValueError
            splits[name] = np.memmap(path, dtype, mode="r")
    for name, share in meta.get("overlap", {}).items():
        if share > 0.1:
            warn(f"{share:.0%} of the {name} text also trains, so it scores too well; cut repeats")
    content = json.dumps([meta["splits"], meta["tokenizer"]], sort_keys=True)
    return Dataset(folder, tokenizer, splits, short_hash(content))


@contextmanager
def _reporting_damage(path: Path, how: str = "is damaged") -> Iterator[None]:
    try:
        yield
    except PermissionError:
        raise
    except Exception as error:  # a damaged file can fail in any of its parser's ways
        remedy = f"run prepare.py again or, if training made it, delete {path.parent}"
        raise ValueError(f"{path} {how if path.exists() else 'is missing'}; {remedy}") from error


def open_nanogpt(config: Config, wanted: str | Tokenizer) -> Dataset:
    """GPT-2's ids in train.bin and val.bin, used where they lie."""
    folder = Path(config.dataset)
    if (folder / "meta.pkl").exists():
        cause = f"{folder} has its vocabulary in meta.pkl, and opening a pickle can run code"
        raise ValueError(f"{cause}; give the text instead, as in --dataset=input.txt")
    files = [folder / "train.bin", folder / "val.bin"]
    for file in files:
        size = file.stat().st_size
        if not size or size % 2 or (max(map(np.max, read_tokens(file, "<u2"))) > 50256):
            raise ValueError(f"{file} does not hold GPT-2's ids in 16 bits; give the text instead")
    tokenizer = wanted if isinstance(wanted, Tokenizer) and wanted.kind == "gpt2" else None
    tokenizer = tokenizer or load_gpt2(config.tokenizer_from or folder)
    splits: dict[str, np.ndarray] = {file.stem: np.memmap(file, "<u2", mode="r") for file in files}
    if 50256 in splits["train"][:_BLOCK]:  # it is made of documents
        tokenizer = tokenizer.extended([END_OF_TEXT])
    fingerprint = short_hash(f"{' '.join(map(sha256, files))} {tokenizer.end_of_text}")
    return Dataset(folder, tokenizer, splits, fingerprint)


def read_with(folder: str | Path) -> dict[str, Any]:
    """The flags with which prepare.py read its text, if it made this folder and it is there."""
    path = Path(folder) / "meta.json"
    is_ours = path.exists() and path.with_name("pmi.npz").exists()
    return json.loads(path.read_bytes()).get("reading", {}) if is_ours else {}


def overlap(scored: Path, train: Path) -> float:
    """The share of a text that is in `train` word for word, judged at 1,000 places.

    `train` is cut into passages. Around a place that was copied, one of them is sure to be found.
    """
    text = scored.read_bytes()
    starts = np.linspace(0, max(len(text) - 2 * _PASSAGE, 0), 1000, dtype=int)
    places = [{text[n : n + _PASSAGE] for n in range(start, start + _PASSAGE)} for start in starts]
    with open(train, "rb") as file:
        found = set.union(*places).intersection(iter(partial(file.read, _PASSAGE), b""))
    return sum(not found.isdisjoint(place) for place in places) / len(places)


def read_tokens(path: Path, dtype: str | np.dtype) -> Iterator[np.ndarray]:
    with open(path, "rb") as file:
        while block := file.read(_BLOCK):
            yield np.frombuffer(block, dtype)


def sha256(path: Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def short_hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
