"""Turn text into a dataset: token ids for each split, and the PMI table of the training split.

    python prepare.py tinystories
    python prepare.py --input my.txt --out_dir data/mine --tokenizer bpe

The text streams through in chunks, and the folder is filled only once everything has worked.
"""

import argparse
import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from tqdm import tqdm

from configurator import run_command
from pmi import PMITable, count_pmi
from recipes import RECIPES, Splits, byte_prefix, read_text, recipe_splits
from tokenizer import Tokenizer, train_bpe, train_char

_FORMAT = 1
_FILES = ("train.bin", "val.bin", "heldout.bin", "pmi.npz", "meta.json")
_CHUNK = 1 << 20
_MOST_BPE_TOKENS = 2**18


def prepare(
    splits: Splits, out_dir: str | Path, tokenizer: str = "char", vocab_size: int = 512
) -> None:
    """Write `splits` to `out_dir` as tokens. `vocab_size` is for the "bpe" tokenizer."""
    out_dir = Path(out_dir)
    if tokenizer == "bpe" and not 256 <= vocab_size <= _MOST_BPE_TOKENS:
        raise ValueError(f"--vocab_size must be from 256 to {_MOST_BPE_TOKENS}, not {vocab_size}")
    taken = [name for name in _FILES if (out_dir / name).exists()]
    if taken and "pmi.npz" not in taken:
        raise ValueError(f"{out_dir} holds a {taken[0]} that is not ours; choose another --out_dir")
    out_dir.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out_dir.parent, prefix=".preparing-") as temporary:
        stage = Path(temporary)
        sizes = {name: _spool(chunks, stage / name) for name, chunks in splits.items()}
        if "val" not in sizes:
            whole = sizes["train"]
            sizes["train"], sizes["val"] = _split_off_tenth(stage / "train", stage / "val", whole)
        _require_two_each(sizes, "characters")

        def chunks(name: str, doing: str) -> Iterator[str]:
            # The spooled text is clean already, so it is read back with no translation.
            bar = tqdm(desc=f"{doing} {name}", total=sizes[name], unit_scale=True, delay=2)
            with bar, open(stage / name, encoding="utf-8", newline="") as file:
                while chunk := file.read(_CHUNK):
                    bar.update(len(chunk))
                    yield chunk

        if tokenizer == "bpe":
            vocabulary = train_bpe(chunks("train", "scan"), vocab_size)
        else:
            vocabulary = train_char(chunk for name in sizes for chunk in chunks(name, "scan"))
        dtype = "<u2" if len(vocabulary.tokens) <= 2**16 else "<u4"
        summary: dict[str, dict[str, Any]] = {
            name: {
                "tokens": _write_tokens(chunks(name, "encode"), vocabulary, dtype, stage, name),
                "characters": size,
                "bytes": (stage / name).stat().st_size,
                "sha256": _sha256(stage / f"{name}.bin"),
            }
            for name, size in sizes.items()
        }
        _require_two_each({name: split["tokens"] for name, split in summary.items()}, "tokens")
        table = count_pmi(_read_tokens(stage / "train.bin", dtype))
        np.savez(stage / "pmi.npz", **vars(table))
        meta = dict(format=_FORMAT, dtype=dtype, splits=summary, tokenizer=vocabulary.to_dict())
        (stage / "meta.json").write_text(json.dumps(meta, indent=1))

        out_dir.mkdir(exist_ok=True)
        for name in _FILES:  # meta.json goes last: it marks the folder as whole
            if (stage / name).exists():
                (stage / name).replace(out_dir / name)
            else:
                (out_dir / name).unlink(missing_ok=True)
    print(f"{'replaced' if taken else 'prepared'} {out_dir}")
    print(_describe(load_dataset(out_dir)))


def _spool(chunks: Iterable[str], path: Path) -> int:
    with open(path, "w", encoding="utf-8", newline="") as file:
        return sum(file.write(chunk) for chunk in chunks)


def _split_off_tenth(source: Path, target: Path, characters: int) -> tuple[int, int]:
    """Move the last tenth of the characters to another file. Returns the two lengths."""
    kept = characters * 9 // 10
    with open(source, encoding="utf-8", newline="") as file:
        steps = (min(_CHUNK, kept - done) for done in range(0, kept, _CHUNK))
        kept_bytes = sum(len(file.read(step).encode()) for step in steps)
    with open(source, "r+b") as head, open(target, "wb") as tail:
        head.seek(kept_bytes)
        shutil.copyfileobj(head, tail)
        head.truncate(kept_bytes)
    return kept, characters - kept


def _require_two_each(sizes: dict[str, int], unit: str) -> None:
    for name, size in sizes.items():
        if size < 2:
            raise ValueError(f"the {name} split has {size} {unit} but needs 2; give more text")


def _write_tokens(
    chunks: Iterable[str], tokenizer: Tokenizer, dtype: str, folder: Path, name: str
) -> int:
    with open(folder / f"{name}.bin", "wb") as file:
        written = sum(file.write(tokenizer.encode(text).astype(dtype).data) for text in chunks)
    return written // np.dtype(dtype).itemsize


def _read_tokens(path: Path, dtype: str) -> Iterator[np.ndarray]:
    with open(path, "rb") as file:
        while block := file.read(8 * _CHUNK):
            yield np.frombuffer(block, dtype)


def _sha256(path: Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


# ---- Reading a dataset back ----


@dataclass
class Dataset:
    folder: Path
    tokenizer: Tokenizer
    splits: dict[str, np.ndarray]  # token ids, mapped from disk
    fingerprint: str  # changes with any token of any split, and with the vocabulary

    def require_block(self, block_size: int) -> None:
        for name, tokens in self.splits.items():
            if len(tokens) <= block_size:
                raise ValueError(
                    f"the {name} split has {len(tokens)} tokens, but block_size={block_size} "
                    f"needs {block_size + 1}; give more text or a smaller --block_size"
                )

    def pmi(self) -> PMITable:
        with np.load(self.folder / "pmi.npz") as stored:
            return PMITable(**stored)


def load_dataset(
    dataset: str | Path, data_dir: str | Path = "data", encoding: str = "utf-8-sig"
) -> Dataset:
    """Open a recipe's name, a prepared folder or a text file, preparing it first if need be."""
    folder = _path(str(dataset))
    if dataset in RECIPES:
        folder = Path(data_dir) / dataset
    elif folder.is_file():  # named by its content, so an edited file is never served stale
        key = hashlib.sha256(f"{_sha256(folder)} {encoding}".encode()).hexdigest()
        folder = Path(data_dir) / f"text-{key[:16]}"
    elif not (folder / "meta.json").exists():
        raise ValueError(
            f"dataset {str(dataset)!r} is not a text file, a folder made by prepare.py "
            f"or a recipe ({', '.join(RECIPES)})"
        )
    if not (folder / "meta.json").exists():
        Path(data_dir).mkdir(parents=True, exist_ok=True)
        with FileLock(Path(data_dir) / ".lock"):  # runs side by side prepare it once
            missing = not (folder / "meta.json").exists()
            if missing and dataset in RECIPES:
                splits = recipe_splits(str(dataset), Path(data_dir) / "downloads")
                prepare(splits, folder, RECIPES[str(dataset)].tokenizer)
            elif missing:
                prepare({"train": read_text([_path(str(dataset))], encoding)}, folder)
    return _open_folder(folder)


def _open_folder(folder: Path) -> Dataset:
    try:
        meta = json.loads((folder / "meta.json").read_bytes())
        version = meta["format"]
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{folder / 'meta.json'} is damaged; prepare the dataset again") from error
    if version != _FORMAT:
        raise ValueError(f"{folder} has format {version}, not {_FORMAT}; upgrade nanopoly")
    splits: dict[str, np.ndarray] = {}
    for name, split in meta["splits"].items():
        path = folder / f"{name}.bin"
        if _sha256(path) != split["sha256"]:
            raise ValueError(f"the data in {path} has changed since it was made; prepare it again")
        splits[name] = np.memmap(path, dtype=meta["dtype"], mode="r")
    content = json.dumps([meta["splits"], meta["tokenizer"]], sort_keys=True)
    fingerprint = hashlib.sha256(content.encode()).hexdigest()[:16]
    return Dataset(folder, Tokenizer.from_dict(meta["tokenizer"]), splits, fingerprint)


def _describe(data: Dataset) -> str:
    lines = [f"  {data.tokenizer.kind} vocabulary of {len(data.tokenizer.tokens):,}"]
    for name, split in json.loads((data.folder / "meta.json").read_bytes())["splits"].items():
        tokens, size = split["tokens"], split["bytes"]
        lines.append(f"  {name:8}{tokens:12,} tokens, {size / tokens:.2f} bytes per token")
    table = data.pmi()
    unseen = (table.bins(data.splits["val"][:_CHUNK]) < 0).mean()
    edges = ", ".join(f"{edge:.2f}" for edge in table.edges)
    lines.append(f"  PMI: {len(table.pairs):,} training pairs, bin edges at {edges} bits")
    lines.append(f"  {unseen:.2%} of validation pairs are unseen in training")
    return "\n".join(lines)


def _path(text: str) -> Path:
    return Path(os.path.expanduser(text))  # a shell leaves the ~ in --key=~/x alone


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("recipe", nargs="?", choices=RECIPES, metavar="NAME", help=", ".join(RECIPES))
    add(
        "--source",
        nargs="+",
        type=_path,
        default=[],
        help="local files in place of a recipe's downloads",
    )
    add("--input", nargs="+", type=_path, help="text files, joined in this order")
    add("--val", type=_path, help="validation text (default: the last 10%% of the input)")
    add("--heldout", type=_path, help="text that is scored once, at the best checkpoint")
    add("--encoding", help="of those three (default: utf-8-sig)")
    add("--max_bytes", type=int, help="use only this prefix of the input")
    add("--max_eval_bytes", type=int, help="use only this prefix of --val and of --heldout")
    add("--tokenizer", choices=["char", "bpe"], help="default: the recipe's, or char")
    add("--vocab_size", type=int, help="for bpe (default: 512)")
    add("--out_dir", type=_path, help="default for a recipe: data/NAME")
    args = parser.parse_args(argv)

    file_flags = ("input", "val", "heldout", "encoding", "max_bytes", "max_eval_bytes")
    if args.recipe:
        if stray := [flag for flag in file_flags if getattr(args, flag) is not None]:
            raise ValueError(f"--{stray[0]} does not apply to a recipe; its files go in --source")
        if not args.out_dir and (args.tokenizer or args.vocab_size):
            raise ValueError(f"configs expect data/{args.recipe}'s usual tokens; give an --out_dir")
        out_dir = args.out_dir or Path("data") / args.recipe
        tokenizer = args.tokenizer or RECIPES[args.recipe].tokenizer
        splits = recipe_splits(args.recipe, out_dir.parent / "downloads", args.source)
    elif args.input and args.out_dir and not args.source:
        if any(size is not None and size < 1 for size in (args.max_bytes, args.max_eval_bytes)):
            raise ValueError("--max_bytes and --max_eval_bytes must be above 0")
        out_dir, tokenizer = args.out_dir, args.tokenizer or "char"
        encoding = args.encoding or "utf-8-sig"
        splits = {"train": byte_prefix(read_text(args.input, encoding), args.max_bytes)}
        for name in ("val", "heldout"):
            if path := getattr(args, name):
                splits[name] = byte_prefix(read_text([path], encoding), args.max_eval_bytes)
    else:
        raise ValueError("give a recipe's name, or --input FILE and --out_dir DIR; see --help")
    if args.vocab_size is not None and tokenizer != "bpe":
        raise ValueError("--vocab_size applies only to --tokenizer bpe")
    prepare(splits, out_dir, tokenizer, 512 if args.vocab_size is None else args.vocab_size)


if __name__ == "__main__":
    run_command(main)
