"""Turn text into a dataset: token ids for each split, and the PMI table of the training split.

    python prepare.py tinystories
    python prepare.py --input my.txt --out_dir data/mine --tokenizer bpe
    python prepare.py --input stories.jsonl --out_dir data/stories --tokenizer gpt2

The text streams through in chunks, and the folder is filled only once everything has worked.
"""

import argparse
import os
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import IO, Any

import numpy as np
from tqdm import tqdm

from nanopoly.configurator import READING_FLAGS, Config
from nanopoly.data import dataset, plain_text
from nanopoly.data.data_cache import DataCache, still_there
from nanopoly.data.dataset import Dataset, id_type, open_folder, read_tokens, sha256, write_meta
from nanopoly.data.overlap import overlap
from nanopoly.data.plain_text import Splits
from nanopoly.data.pmi import count_pmi
from nanopoly.data.reading import Reader, add_reading_flags
from nanopoly.data.recipes import RECIPES, recipe_splits
from nanopoly.data.splitting import hold_out_a_tenth
from nanopoly.data.tokenizer import Tokenizer
from nanopoly.data.vocabularies import choose_tokenizer, load_gpt2, train_bpe
from nanopoly.errors import run_command, warn

_SPLIT_NAMES = ["train", "val", "heldout"]
_MOST_BPE_TOKENS = 2**18


def prepare(
    splits: Splits,
    out_dir: str | Path,
    tokenizer: str | Tokenizer = "char",
    vocab_size: int = 512,  # for the "bpe" tokenizer
    reading: dict[str, Any] | None = None,  # the flags that the text was read with, for evaluate.py
) -> None:
    """Write a dataset to `out_dir`."""
    with dataset.staging(Path(out_dir)) as stage:
        # 1. The text: `splits` gives it in chunks, from a recipe or from the user's files.
        # 2. The split: unless validation text was given, a tenth of the training text becomes it.
        if "val" not in splits:
            splits = splits | hold_out_a_tenth(splits["train"], stage)
        texts = {name: stage / name for name in _SPLIT_NAMES if name in splits}
        for name, text in texts.items():
            n_characters = _save_text(splits[name], text)
            _require_two(n_characters, "characters", name)
        seen = {
            name: overlap(_load_text(text, "read"), _load_text(texts["train"], "compare"))
            for name, text in texts.items()
            if name != "train"
        }

        # 3. The tokens: choose a vocabulary, and write each split as a row of its ids.
        tokenizer = _vocabulary(tokenizer, vocab_size, texts)
        sizes = {name: _write_ids(text, tokenizer) for name, text in texts.items()}

        # 4. The PMI: count which tokens follow which in the training split.
        table = count_pmi(read_tokens(stage / "train.bin", id_type(tokenizer)))
        np.savez(stage / "pmi.npz", **vars(table))
        write_meta(stage, tokenizer, sizes, seen, reading or {})
    _print_summary(open_folder(Path(out_dir)), sizes)


def _save_text(chunks: Iterable[str], path: Path) -> int:
    """Keep a split's text on disk, since it is read several times. Returns its characters."""
    with _open(path, "w") as file:
        return sum(map(file.write, chunks))


def _load_text(path: Path, task: str) -> Iterator[str]:
    """What _save_text wrote, in chunks. A slow task shows its progress."""
    bar = tqdm(desc=f"{task} {path.name}", total=path.stat().st_size, unit_scale=True, delay=2)
    with bar, _open(path, "r") as file:
        for chunk in iter(partial(file.read, plain_text.CHUNK), ""):
            bar.update(len(chunk.encode(errors="replace")))
            yield chunk


def _open(path: Path, mode: str) -> IO[str]:
    """The text is clean already, so line ends are left alone. END_OF_TEXT becomes the byte FF."""
    return open(path, mode, encoding="utf-8", errors="surrogateescape", newline="")


def _vocabulary(tokenizer: str | Tokenizer, vocab_size: int, texts: dict[str, Path]) -> Tokenizer:
    """BPE learns only from the training split, but every split's characters need a token."""
    if tokenizer == "bpe":
        tokenizer = train_bpe(_load_text(texts["train"], "learn"), vocab_size)
    elif tokenizer == "gpt2":
        tokenizer = load_gpt2()
    elif isinstance(tokenizer, str):
        tokenizer = Tokenizer("char", tokens=[])
    all_text = chain.from_iterable(_load_text(text, "scan") for text in texts.values())
    return tokenizer.extended(all_text)


def _write_ids(text: Path, tokenizer: Tokenizer) -> dict[str, Any]:
    """Encode one split into a .bin file beside its text. Returns what meta.json says of it."""
    path = text.with_suffix(".bin")
    sizes = {"tokens": 0, "characters": 0, "bytes": 0}
    with open(path, "wb") as file:
        for ids in tokenizer.encode_chunks(_load_text(text, "encode")):
            file.write(ids.astype(id_type(tokenizer)).data)
            n_characters, n_bytes = tokenizer.measure(ids)
            sizes["tokens"] += len(ids)
            sizes["characters"] += n_characters
            sizes["bytes"] += n_bytes
    _require_two(sizes["tokens"], "tokens", text.name)
    return {**sizes, "sha256": sha256(path)}


def _require_two(size: int, unit: str, name: str) -> None:
    """A loss needs one token to read and one to predict."""
    if size < 2:
        raise ValueError(f"the {name} split has {size} {unit} but needs 2; give more text")


def _print_summary(data: Dataset, sizes: dict[str, dict[str, Any]]) -> None:
    print(f"  {data.tokenizer.kind} vocabulary of {len(data.tokenizer.tokens):,}")
    end_of_text = data.tokenizer.end_of_text
    for name, size in sizes.items():
        line = f"  {name:8}{size['tokens']:12,} tokens for {size['bytes']:,} bytes of text"
        if end_of_text is not None:
            n_documents = sum((ids == end_of_text).sum() for ids in data.blocks(name))
            line += f" and the ends of {n_documents:,} documents"
        print(line)
    for name, share in data.overlap.items():
        print(f"  {share:.1%} of the {name} text is in training, word for word")
        _warn_if_seen(name, share)


def _warn_if_seen(name: str, share: float) -> None:
    if share > 0.1:
        cause = f"{share:.0%} of the {name} text is also in training"
        remedy = "keep one copy of any text that you have twice, or give prepare.py a new --val"
        warn(f"{cause}, so its loss is misleadingly low; {remedy}")


def dataset_for(
    config: Config, tokenizer: Tokenizer | None = None, earlier: dict[str, str] | None = None
) -> Dataset:
    """A run's dataset, which is prepared the first time that it is used.

    If a `tokenizer` is given, the dataset is in those tokens, with any that it lacks appended.
    `earlier` is the folder and fingerprint of the dataset that the run's checkpoint had.
    """
    data = DataCache(config, prepare).dataset(tokenizer, earlier)
    for name, share in data.overlap.items():
        _warn_if_seen(name, share)
    if not earlier or earlier["fingerprint"] == data.fingerprint or config.init_from == "resume":
        return data

    # A model that is fine-tuned has also trained on the text of the run that it starts from.
    before = still_there(earlier, config.data_dir)
    for name in data.splits:
        if before and name != "train":
            share = overlap(data.text(name), before.text("train"))
            print(f"  {share:.1%} of the {name} text trained in the earlier run")
            _warn_if_seen(name, share)
    return data


# ---- The command line ----


def main(argv: list[str]) -> None:
    args = _parse(argv)
    if args.vocab_size is not None and args.tokenizer_from:
        raise ValueError("--vocab_size does not apply to the tokens of --tokenizer_from")
    if args.recipe:
        _prepare_recipe(args)
    elif args.input and args.out_dir and not args.source:
        _prepare_files(args)
    else:
        raise ValueError("give a recipe's name, or --input FILE and --out_dir DIR; see --help")


def _prepare_recipe(args: argparse.Namespace) -> None:
    for flag in ("input", "val", "heldout", *READING_FLAGS, "max_bytes", "max_eval_bytes"):
        if getattr(args, flag) is not None:
            raise ValueError(f"--{flag} does not apply to a recipe; its files go in --source")
    if not args.out_dir and (args.tokenizer or args.tokenizer_from or args.vocab_size):
        raise ValueError(f"configs expect data/{args.recipe}'s usual tokens; give an --out_dir")
    tokenizer, vocab_size = _tokens_asked_for(args, usual=RECIPES[args.recipe].tokenizer)
    out_dir = args.out_dir or Path("data") / args.recipe
    # Downloads go beside the dataset, where other recipes find them, unless that is read-only.
    downloads = out_dir.parent / "downloads"
    if out_dir.parent.exists() and not os.access(out_dir.parent, os.W_OK):
        downloads = out_dir / "downloads"
    prepare(recipe_splits(args.recipe, downloads, args.source), out_dir, tokenizer, vocab_size)


def _prepare_files(args: argparse.Namespace) -> None:
    limits = {"train": args.max_bytes, "val": args.max_eval_bytes, "heldout": args.max_eval_bytes}
    if any(limit is not None and limit < 1 for limit in limits.values()):
        raise ValueError("--max_bytes and --max_eval_bytes must be above 0")
    given = {"train": args.input, "val": args.val, "heldout": args.heldout}
    paths = {name: files for name, files in given.items() if files}
    tokenizer, vocab_size = _tokens_asked_for(args, usual="char")
    reading = {flag: getattr(args, flag) for flag in READING_FLAGS if getattr(args, flag)}
    reader = Reader(**reading)
    prepare(reader.splits(paths, limits), args.out_dir, tokenizer, vocab_size, reading)
    for line in reader.summary():
        print(f"  {line}")


def _tokens_asked_for(args: argparse.Namespace, usual: str) -> tuple[str | Tokenizer, int]:
    tokenizer = choose_tokenizer(args.tokenizer or "auto", args.tokenizer_from)
    if tokenizer == "auto":
        tokenizer = usual
    if args.vocab_size is None:
        return tokenizer, 512
    if tokenizer != "bpe":
        raise ValueError("--vocab_size applies only to --tokenizer bpe")
    if not 256 <= args.vocab_size <= _MOST_BPE_TOKENS:
        limits = f"from 256 to {_MOST_BPE_TOKENS}"
        raise ValueError(f"--vocab_size must be {limits}, not {args.vocab_size}")
    return tokenizer, args.vocab_size


def _parse(argv: list[str]) -> argparse.Namespace:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter)
    add = parser.add_argument
    add_paths = partial(add, nargs="+", action="extend", type=_path)
    add("recipe", nargs="?", choices=RECIPES, metavar="NAME", help=", ".join(RECIPES))
    add_paths("--source", default=[], help="local files in place of a recipe's downloads")
    add_paths("--input", help="text files, joined in this order; or JSON, CSV or folders")
    add_paths("--val", help="validation text (default: a tenth of the input)")
    add_paths("--heldout", help="text that is scored once, at the best checkpoint")
    add_reading_flags(parser)
    add("--max_bytes", type=int, help="use only this many bytes of the input")
    add("--max_eval_bytes", type=int, help="use only this many bytes of --val and of --heldout")
    add("--tokenizer", choices=["char", "bpe", "gpt2"], help="default: the recipe's, or char")
    add("--tokenizer_from", type=_path, help="a run, or a folder with GPT-2's vocab.json")
    add("--vocab_size", type=int, help="for bpe (default: 512)")
    add("--out_dir", type=_path, help="default for a recipe: data/NAME")
    return parser.parse_args(argv)


def _path(text: str) -> Path:
    return Path(os.path.expanduser(text))  # a shell leaves the ~ in --key=~/x alone


if __name__ == "__main__":
    run_command(main)
