"""A prepared dataset: a folder with the token ids of each split, a PMI table and a meta.json."""

import hashlib
import json
import platform
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout

from nanopoly.data.pmi import PMITable, count_pmi
from nanopoly.data.tokenizer import Tokenizer

FORMAT = 2
_BLOCK = 4 << 20  # bytes


@dataclass
class Dataset:
    folder: Path
    tokenizer: Tokenizer
    splits: dict[str, np.ndarray]  # token ids, mapped from disk
    fingerprint: str  # changes with any token of any split, and with the vocabulary
    overlap: dict[str, float] = field(default_factory=dict)  # of each scored split with training

    def require_block(self, block_size: int) -> None:
        for name, tokens in self.splits.items():
            if len(tokens) <= block_size:
                needs = f"block_size={block_size} needs {block_size + 1}"
                cause = f"the {name} split has {len(tokens)} tokens, but {needs}"
                raise ValueError(f"{cause}; give more text or a smaller --block_size")

    def blocks(self, name: str) -> Iterator[np.ndarray]:
        """A split's ids, a block at a time. Unlike the mapped ids, these do not stay in memory."""
        return read_tokens(self.folder / f"{name}.bin", self.splits[name].dtype)

    def text(self, name: str) -> Iterator[str]:
        """A split's text, in chunks, with END_OF_TEXT after each document."""
        parts = (part for ids in self.blocks(name) for part in np.array_split(ids, 8))
        return self.tokenizer.decode_chunks(parts)  # decoding takes a hundred bytes for each id

    def pmi(self) -> PMITable:
        if not (self.folder / "meta.json").exists():  # nanoGPT's folders store no table
            return count_pmi(self.blocks("train"))
        path = self.folder / "pmi.npz"
        with _reporting_damage(path), open(path, "rb") as file:
            return PMITable(**np.load(file))


def id_type(tokenizer: Tokenizer) -> str:
    """How the ids are stored: little-endian, in 16 bits if they fit."""
    return "<u2" if len(tokenizer.tokens) <= 2**16 else "<u4"


def write_meta(
    folder: Path,
    tokenizer: Tokenizer,
    splits: dict[str, dict[str, Any]],
    overlap: dict[str, float],
    reading: dict[str, Any],
) -> None:
    # The oldest format that can hold the tokenizer is used, so that older code can open it too.
    needs_format_2 = tokenizer.pattern is not None or tokenizer.end_of_text is not None
    meta = {
        "format": 2 if needs_format_2 else 1,
        "dtype": id_type(tokenizer),
        "splits": splits,
        "overlap": overlap,
        "reading": reading,
        "python": platform.python_version(),  # two recipes take their text from Python itself
        "tokenizer": tokenizer.to_dict(),
    }
    (folder / "meta.json").write_text(json.dumps(meta, indent=1))


def is_prepared(folder: Path) -> bool:
    """Whether prepare.py made this folder, even if it has since lost a file."""
    has_tokens = (folder / "meta.json").exists() and (folder / "train.bin").exists()
    return has_tokens or (folder / "pmi.npz").exists()


def open_folder(folder: Path) -> Dataset:
    """The dataset that prepare.py made in `folder`, once its files are checked."""
    with _reporting_damage(folder / "meta.json"):
        meta = json.loads((folder / "meta.json").read_bytes())
        is_newer = meta["format"] > FORMAT
    if is_newer:
        raise ValueError(f"{folder} has format {meta['format']}, not {FORMAT}; upgrade nanopoly")
    with _reporting_damage(folder / "meta.json"):
        tokenizer = Tokenizer.from_dict(meta["tokenizer"])
        names = ["train", "val", *meta["splits"]]  # the first two must be there
        hashes = {name: meta["splits"][name]["sha256"] for name in names}
        if np.dtype(meta["dtype"]) != id_type(tokenizer):
            raise ValueError("the type of the ids does not suit the vocabulary")

    splits: dict[str, np.ndarray] = {}
    for name, stored_hash in hashes.items():
        path = folder / f"{name}.bin"
        with _reporting_damage(path, "has changed since it was made"):
            if sha256(path) != stored_hash:
                raise ValueError("its SHA-256 differs")
            splits[name] = np.memmap(path, meta["dtype"], mode="r")
    content = json.dumps([meta["splits"], meta["tokenizer"]], sort_keys=True)
    return Dataset(folder, tokenizer, splits, short_hash(content), meta.get("overlap", {}))


@contextmanager
def _reporting_damage(path: Path, how: str = "is damaged") -> Iterator[None]:
    try:
        yield
    except PermissionError:
        raise
    except Exception as error:  # a damaged file can fail in any of its parser's ways
        cause = f"{path} {how}" if path.exists() else f"{path} is missing"
        remedy = f"run prepare.py again or, if training made it, delete {path.parent}"
        raise ValueError(f"{cause}; {remedy}") from error


def read_with(folder: str | Path) -> dict[str, Any]:
    """The flags with which prepare.py read its text, if it made this folder and it is there."""
    meta = Path(folder) / "meta.json"
    if meta.exists() and meta.with_name("pmi.npz").exists():
        return json.loads(meta.read_bytes()).get("reading", {})
    return {}


def read_tokens(path: Path, dtype: str | np.dtype) -> Iterator[np.ndarray]:
    with open(path, "rb") as file:
        for block in iter(partial(file.read, _BLOCK), b""):
            yield np.frombuffer(block, dtype)


def sha256(path: Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def short_hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


# ---- Writing one, so that a failure never leaves half of it ----

# meta.json is moved last, because it is what marks a dataset as whole.
_FILES = ("pmi.npz", "train.bin", "val.bin", "heldout.bin", "meta.json")


@contextmanager
def staging(out_dir: Path) -> Iterator[Path]:
    """A folder to work in, inside `out_dir`. If all goes well, its files replace the dataset."""
    old_files = [name for name in _FILES if (out_dir / name).exists()]
    if old_files and not _is_ours(out_dir):
        cause = f"{out_dir} holds a {old_files[0]} that is not ours"
        raise ValueError(f"{cause}; choose another --out_dir")
    is_new = not out_dir.exists()
    stage = out_dir / ".preparing"
    stage.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(stage / "lock", blocking=False).acquire()
    except Timeout:
        raise ValueError(f"another prepare.py is writing to {out_dir}") from None
    try:
        with lock:
            for path in set(stage.iterdir()) - {stage / "lock"}:  # what a killed run left
                path.unlink()
            yield stage
            for name in _FILES:
                if (stage / name).exists():
                    (stage / name).replace(out_dir / name)
                else:
                    (out_dir / name).unlink(missing_ok=True)
    finally:
        shutil.rmtree(stage, ignore_errors=True)
        if is_new and not any(out_dir.iterdir()):
            out_dir.rmdir()
    print(f"replaced {out_dir}" if old_files else f"prepared {out_dir}")


def _is_ours(folder: Path) -> bool:
    """Either file will do, so that a dataset that has lost the other can be prepared again."""
    meta = folder / "meta.json"
    has_our_meta = meta.exists() and b'"splits": {' in meta.read_bytes()
    return has_our_meta or (folder / "pmi.npz").exists()
