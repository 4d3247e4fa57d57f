"""Finding a run's dataset, and preparing it in `data_dir` the first time that it is used."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from filelock import FileLock

from nanopoly.configurator import READING_FLAGS, Config
from nanopoly.data.choosing_files import walk
from nanopoly.data.dataset import Dataset, is_prepared, open_folder, read_tokens, sha256, short_hash
from nanopoly.data.plain_text import Splits
from nanopoly.data.reading import Reader
from nanopoly.data.recipes import RECIPES, recipe_splits
from nanopoly.data.tokenizer import END_OF_TEXT, Tokenizer
from nanopoly.data.vocabularies import choose_tokenizer, load_gpt2

# Raise this when the same files would be read or split differently, so that new runs prepare them
# again. A run that resumes or fine-tunes on unchanged files keeps the dataset that it had.
_RULES = 3


@dataclass
class DataCache:
    config: Config
    prepare: Callable[[Splits, Path, str | Tokenizer], None]  # prepare.py's function of that name

    def dataset(self, tokenizer: Tokenizer | None, earlier: dict[str, str] | None) -> Dataset:
        """The dataset that the config names, encoded again if other tokens are wanted."""
        wanted = tokenizer or choose_tokenizer(self.config.tokenizer, self.config.tokenizer_from)
        data = self._in_its_own_tokens(wanted, earlier)
        if isinstance(wanted, Tokenizer):
            # A fine-tuned run saves its tokenizer as extended. Extending it before it is hashed
            # lets that run find the same folder when it resumes.
            alphabet = data.tokenizer.tokens if data.tokenizer.kind == "char" else []
            ending = "" if data.tokenizer.end_of_text is None else END_OF_TEXT
            wanted = wanted.extended([b"".join(alphabet).decode(), ending])
        if wanted in ("auto", data.tokenizer.kind, data.tokenizer):
            return data

        def decoded() -> Splits:
            return {name: data.text(name) for name in data.splits}

        digest = short_hash(f"{data.fingerprint} {wanted}")
        return self._once(f"{data.folder.resolve().name}-{digest}", decoded, wanted)

    def _in_its_own_tokens(
        self, wanted: str | Tokenizer, earlier: dict[str, str] | None
    ) -> Dataset:
        name = self.config.dataset
        path = Path(name)
        if name in RECIPES:
            if path.exists() and path.resolve() != Path(self.config.data_dir, name).resolve():
                cause = f"{name} is both a recipe and a path here"
                raise ValueError(f"{cause}; give --dataset=./{name} for yours, or rename it")
            downloads = Path(self.config.data_dir) / "downloads"
            return self._once(name, lambda: recipe_splits(name, downloads), RECIPES[name].tokenizer)
        if is_prepared(path):
            return open_folder(path)
        if (path / "train.bin").exists():
            return open_nanogpt(path, wanted, vocabulary=self.config.tokenizer_from or path)
        if name and (path.is_file() or path.is_dir()):
            return self._own_text(path, earlier)
        recipes = ", ".join(RECIPES)
        raise ValueError(f"dataset {name!r} is not a file, a folder or a recipe ({recipes})")

    def _own_text(self, path: Path, earlier: dict[str, str] | None) -> Dataset:
        """The user's file or folder. Its folder is named by a hash, so an edit is never missed."""
        config = self.config
        for key in ("data_dir", "out_dir"):
            ours = getattr(config, key)
            if ours and Path(ours).resolve().is_relative_to(path.resolve()):
                cause = f"our own files would become a part of {config.dataset}"
                raise ValueError(f"{cause}; give another --{key}")
        reader = Reader(**{flag: getattr(config, flag) for flag in READING_FLAGS})
        name = f"text-{_hash_of_source(path, reader)}"

        # A run whose folder bears this hash began on these very files, under whatever rules.
        if earlier and Path(earlier["folder"]).name.startswith(name):
            kept = still_there(earlier, config.data_dir)
            if kept:
                return kept

        data = self._once(f"{name}-v{_RULES}", lambda: reader.splits({"train": [path]}, {}), "char")
        for line in reader.summary():
            print(f"  {line}")
        return data

    def _once(self, name: str, splits: Callable[[], Splits], tokenizer: str | Tokenizer) -> Dataset:
        """The dataset of this name in `data_dir`. The text is read only if it is not there yet."""
        folder = Path(self.config.data_dir) / name
        if not (folder / "meta.json").exists():
            folder.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(folder.parent / ".lock"):  # so that runs side by side prepare it once
                if not (folder / "meta.json").exists():
                    self.prepare(splits(), folder, tokenizer)
        return open_folder(folder)


def still_there(earlier: dict[str, str], data_dir: str) -> Dataset | None:
    """The dataset of a checkpoint, unless it has been deleted or prepared anew."""
    recorded = Path(earlier["folder"])
    for folder in filter(is_prepared, [Path(data_dir, recorded.name), recorded]):
        data = open_folder(folder)
        if data.fingerprint == earlier["fingerprint"]:
            return data
    return None


def _hash_of_source(path: Path, reader: Reader) -> str:
    """Of the files and the flags that read them. Checkpoints record it, so it must never change."""
    files = [file for file in walk(path) if file.is_file()]
    hashes = {file.relative_to(path).as_posix(): sha256(file) for file in files}
    flags = f"encoding={reader.encoding!a}, text_field={reader.text_field!a}, "
    flags += f"line_documents={reader.line_documents}, markers=True"
    if reader.separator or reader.all_text:  # the first hashes were made without these two
        flags += f", separator={reader.separator!a}, all_text={reader.all_text}"
    return short_hash(f"[{hashes!a}, {path.suffix!a}, Reader({flags})]")


# ---- The folders that nanoGPT prepares ----

_END_OF_TEXT_ID = 50256  # GPT-2's last


def open_nanogpt(folder: Path, wanted: str | Tokenizer, vocabulary: str | Path) -> Dataset:
    """GPT-2's ids in train.bin and val.bin, used where they lie.

    Unless the `wanted` tokenizer is GPT-2's, that is loaded, with `vocabulary` as its folder.
    """
    remedy = "give the text instead, as in --dataset=input.txt"
    if (folder / "meta.pkl").exists():
        cause = f"{folder} has its vocabulary in meta.pkl, and opening a pickle can run code"
        raise ValueError(f"{cause}; {remedy}")
    files = [folder / "train.bin", folder / "val.bin"]
    for file in files:
        if not _fits_the_vocabulary(file):
            raise ValueError(f"{file} does not hold GPT-2's ids in 16 bits; {remedy}")

    if isinstance(wanted, Tokenizer) and wanted.kind == "gpt2":
        tokenizer = wanted
    else:
        tokenizer = load_gpt2(vocabulary)
    first_ids = next(read_tokens(files[0], "<u2"))
    if _share_encoded_otherwise(first_ids[:20_000], tokenizer) > 0.03:
        raise ValueError(f"{files[0]} holds the ids of another tokenizer than GPT-2's; {remedy}")
    splits: dict[str, np.ndarray] = {file.stem: np.memmap(file, "<u2", mode="r") for file in files}
    has_documents = _END_OF_TEXT_ID in splits["train"][: 2**23]
    if has_documents:
        tokenizer = tokenizer.extended([END_OF_TEXT])
    hashes = " ".join(sha256(file) for file in files)
    return Dataset(folder, tokenizer, splits, short_hash(f"{hashes} {tokenizer.end_of_text}"))


def _fits_the_vocabulary(file: Path) -> bool:
    size = file.stat().st_size
    if size == 0 or size % 2 == 1:
        return False
    return all(ids.max() <= _END_OF_TEXT_ID for ids in read_tokens(file, "<u2"))


def _share_encoded_otherwise(ids: np.ndarray, tokenizer: Tokenizer) -> float:
    """Decoded and encoded again, GPT-2's own ids come back. Many of another tokenizer's do not.

    A few may differ even so, where texts that were encoded separately meet.
    """
    lost = 0
    for part in np.split(ids, np.flatnonzero(ids == _END_OF_TEXT_ID)):
        document = part[part != _END_OF_TEXT_ID].tolist()
        again = tokenizer.encode(tokenizer.decode(document)).tolist()
        lost += (Counter(document) - Counter(again)).total()
    return lost / len(ids)
