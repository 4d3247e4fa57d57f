"""Finding a run's dataset, and preparing it in `data_dir` the first time that it is used."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from nanopoly.configurator import Config
from nanopoly.data.dataset import Dataset, is_prepared, open_folder, sha256, short_hash
from nanopoly.data.folders import walk
from nanopoly.data.gpt2 import load_gpt2, open_nanogpt
from nanopoly.data.reader import Reader, require_rows
from nanopoly.data.recipes import RECIPES, recipe_splits
from nanopoly.data.texts import Splits
from nanopoly.data.tokenizer import END_OF_TEXT, Tokenizer

# Raise this when the same files would be read or split differently, so that new runs prepare them
# again. Runs that resume keep the dataset that they had.
_RULES = 2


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
            return {name: data.tokenizer.decode_chunks(data.blocks(name)) for name in data.splits}

        digest = short_hash(f"{data.fingerprint} {wanted}")
        return self._once(f"{data.folder.resolve().name}-{digest}", decoded, wanted)

    def _in_its_own_tokens(
        self, wanted: str | Tokenizer, earlier: dict[str, str] | None
    ) -> Dataset:
        name = self.config.dataset
        path = Path(name)
        if name in RECIPES:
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
        reader = Reader(config.encoding, config.text_field, config.line_documents)
        name = f"text-{_hash_of_source(path, reader)}"

        # A run whose folder bears this hash began on these very files, under whatever rules.
        if earlier and Path(earlier["folder"]).name.startswith(name):
            recorded = Path(earlier["folder"])
            moved = Path(config.data_dir) / recorded.name
            for folder in (moved, recorded):
                if is_prepared(folder):
                    return open_folder(folder)

        if config.text_field != Config.text_field:
            require_rows([path])
        data = self._once(f"{name}-v{_RULES}", lambda: reader.splits({"train": [path]}), "char")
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


def _hash_of_source(path: Path, reader: Reader) -> str:
    """Of the files and the flags that read them. Checkpoints record it, so it must never change."""
    files = [file for file in walk(path) if file.is_file()]
    hashes = {file.relative_to(path).as_posix(): sha256(file) for file in files}
    return short_hash(ascii([hashes, path.suffix, reader]))


def choose_tokenizer(kind: str, source: str | Path | None) -> str | Tokenizer:
    """What --tokenizer and --tokenizer_from ask for: a tokenizer, or the kind of one to make."""
    if not source:
        return load_gpt2() if kind == "gpt2" else kind
    path = Path(source)
    if (path / "vocab.json").exists():
        tokenizer = load_gpt2(path)
    elif path.is_file() or any(path.glob("*.pt")):
        from nanopoly.checkpoint import load_checkpoint  # only here, since importing torch is slow

        tokenizer = Tokenizer.from_dict(load_checkpoint(path)["tokenizer"])
    else:
        raise ValueError(f"--tokenizer_from={source} holds no checkpoint, nor GPT-2's vocab.json")
    if kind not in ("auto", tokenizer.kind):
        raise ValueError(f"--tokenizer is {kind}, but that of {source} is {tokenizer.kind}")
    return tokenizer
