"""Turn text into a dataset: token ids for each split, and the PMI table of the training split.

    python prepare.py tinystories
    python prepare.py --input my.txt --out_dir data/mine --tokenizer bpe
    python prepare.py --input stories.jsonl --out_dir data/stories --tokenizer gpt2

The text streams through in chunks, and the folder is filled only once everything has worked.
"""

import argparse
import os
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from nanopoly.configurator import Config
from nanopoly.data.data_cache import DataCache
from nanopoly.data.dataset import (
    Dataset,
    id_type,
    load_text,
    open_folder,
    read_tokens,
    save_text,
    sha256,
    staging,
    write_meta,
)
from nanopoly.data.overlap import overlap
from nanopoly.data.plain_text import Splits
from nanopoly.data.pmi import count_pmi
from nanopoly.data.reading import Reader, require_rows
from nanopoly.data.recipes import RECIPES, recipe_splits
from nanopoly.data.splitting import hold_out_a_tenth
from nanopoly.data.tokenizer import Tokenizer
from nanopoly.data.vocabularies import choose_tokenizer, load_gpt2, train_bpe
from nanopoly.errors import run_command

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
    with staging(Path(out_dir)) as stage:
        # 1. The text: `splits` gives it in chunks, from a recipe or from the user's files.
        # 2. The split: unless validation text was given, a tenth of the training text becomes it.
        if "val" not in splits:
            splits = splits | hold_out_a_tenth(splits["train"], stage)
        texts = {name: stage / name for name in _SPLIT_NAMES if name in splits}
        for name, text in texts.items():
            n_characters = save_text(splits[name], text)
            _require_two(n_characters, "characters", name)
        seen = {name: overlap(texts[name], texts["train"]) for name in texts if name != "train"}

        # 3. The tokens: choose a vocabulary, and write each split as a row of its ids.
        tokenizer = _vocabulary(tokenizer, vocab_size, texts)
        sizes = {name: _write_ids(text, tokenizer) for name, text in texts.items()}

        # 4. The PMI: count which tokens follow which in the training split.
        table = count_pmi(read_tokens(stage / "train.bin", id_type(tokenizer)))
        np.savez(stage / "pmi.npz", **vars(table))
        write_meta(stage, tokenizer, sizes, seen, reading or {})
    _print_summary(open_folder(Path(out_dir)), sizes, seen)


def _vocabulary(tokenizer: str | Tokenizer, vocab_size: int, texts: dict[str, Path]) -> Tokenizer:
    """BPE learns only from the training split, but every split's characters need a token."""
    if tokenizer == "bpe":
        tokenizer = train_bpe(load_text(texts["train"], "learn"), vocab_size)
    elif tokenizer == "gpt2":
        tokenizer = load_gpt2()
    elif isinstance(tokenizer, str):
        tokenizer = Tokenizer("char", tokens=[])
    all_text = chain.from_iterable(load_text(text, "scan") for text in texts.values())
    return tokenizer.extended(all_text)


def _write_ids(text: Path, tokenizer: Tokenizer) -> dict[str, Any]:
    """Encode one split into a .bin file beside its text. Returns what meta.json says of it."""
    path = text.with_suffix(".bin")
    sizes = {"tokens": 0, "characters": 0, "bytes": 0}
    with open(path, "wb") as file:
        for ids in tokenizer.encode_chunks(load_text(text, "encode")):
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


def _print_summary(data: Dataset, sizes: dict[str, dict[str, Any]], seen: dict[str, float]) -> None:
    print(f"  {data.tokenizer.kind} vocabulary of {len(data.tokenizer.tokens):,}")
    end_of_text = data.tokenizer.end_of_text
    for name, size in sizes.items():
        line = f"  {name:8}{size['tokens']:12,} tokens for {size['bytes']:,} bytes of text"
        if end_of_text is not None:
            n_documents = sum((ids == end_of_text).sum() for ids in data.blocks(name))
            line += f" and the ends of {n_documents:,} documents"
        print(line)
    for name, share in seen.items():
        print(f"  {share:.1%} of the {name} text is in training, word for word")


def dataset_for(
    config: Config, tokenizer: Tokenizer | None = None, earlier: dict[str, str] | None = None
) -> Dataset:
    """A run's dataset, which is prepared the first time that it is used.

    If a `tokenizer` is given, the dataset is in those tokens, with any that it lacks appended.
    `earlier` is the folder and fingerprint of the dataset that a resuming run had.
    """
    return DataCache(config, prepare).dataset(tokenizer, earlier)


# ---- The command line ----

_READING_FLAGS = ("encoding", "text_field", "line_documents")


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
    for flag in ("input", "val", "heldout", *_READING_FLAGS, "max_bytes", "max_eval_bytes"):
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
    if args.text_field:
        require_rows(chain.from_iterable(paths.values()))
    tokenizer, vocab_size = _tokens_asked_for(args, usual="char")
    reading = {flag: getattr(args, flag) for flag in _READING_FLAGS if getattr(args, flag)}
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
    add("--encoding", help="of --input, --val and --heldout (default: UTF-8)")
    add(
        "--text_field",
        action="append",
        help="a row's column or field, such as messages.content (default: text); repeatable",
    )
    add("--line_documents", action="store_const", const=True, help="each line is a document")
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
