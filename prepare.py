"""Turn text into a dataset: token ids for each split, and the PMI table of the training split.

    python prepare.py tinystories
    python prepare.py --input my.txt --out_dir data/mine --tokenizer bpe
    python prepare.py --input stories.jsonl --out_dir data/stories --tokenizer gpt2

The text streams through in chunks, and the folder is filled only once everything has worked.
"""

import argparse
import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
from filelock import FileLock, Timeout
from tqdm import tqdm

from nanopoly import dataset
from nanopoly.configurator import Config
from nanopoly.dataset import Dataset, open_folder, overlap, read_tokens, sha256, short_hash
from nanopoly.errors import run_command
from nanopoly.pmi import count_pmi
from nanopoly.recipes import RECIPES, recipe_splits
from nanopoly.texts import Reader, Splits, check_text_field, walk
from nanopoly.tokenizer import END_OF_TEXT, Tokenizer, load_gpt2, train_bpe

_FILES = ("pmi.npz", "train.bin", "val.bin", "heldout.bin", "meta.json")  # in the order of writing
_CHUNK = 1 << 20
_MOST_BPE_TOKENS = 2**18


def prepare(
    splits: Splits,
    out_dir: str | Path,
    tokenizer: str | Tokenizer = "char",
    vocab_size: int = 512,
    reading: dict[str, Any] | None = None,  # the flags that the text was read with, for evaluate.py
) -> None:
    """Write `splits` to `out_dir` as tokens. `vocab_size` is for the "bpe" tokenizer."""
    if tokenizer == "bpe" and not 256 <= vocab_size <= _MOST_BPE_TOKENS:
        raise ValueError(f"--vocab_size must be from 256 to {_MOST_BPE_TOKENS}, not {vocab_size}")
    with _staging(Path(out_dir)) as stage:
        # 1. Copy the text to disk. Unless there is a validation split, the last tenth becomes one.
        names = _spool(splits, stage)
        copied = {name: overlap(stage / name, stage / "train") for name in names if name != "train"}

        # 2. Choose the tokens: BPE's merges, or none, and then whatever characters are left.
        if tokenizer == "bpe":
            tokenizer = train_bpe(_text(stage / "train", "learn"), vocab_size)
        elif isinstance(tokenizer, str):
            tokenizer = load_gpt2() if tokenizer == "gpt2" else Tokenizer("char", [])
        tokenizer = tokenizer.extended(c for name in names for c in _text(stage / name, "scan"))

        # 3. Write each split as a row of ids, and count which pairs go together.
        dtype = "<u2" if len(tokenizer.tokens) <= 2**16 else "<u4"
        summary = {name: _write_tokens(stage / name, tokenizer, dtype) for name in names}
        np.savez(stage / "pmi.npz", **vars(count_pmi(read_tokens(stage / "train.bin", dtype))))
        version = dataset.FORMAT if tokenizer.pattern or tokenizer.end_of_text is not None else 1
        meta: dict[str, Any] = dict(format=version, dtype=dtype, splits=summary, overlap=copied)
        meta |= dict(reading=reading or {}, tokenizer=tokenizer.to_dict())
        (stage / "meta.json").write_text(json.dumps(meta, indent=1))
    print(_describe(open_folder(Path(out_dir)), meta))


def _write_tokens(text: Path, tokenizer: Tokenizer, dtype: str) -> dict[str, Any]:
    sizes, path = np.zeros(3, np.int64), text.with_suffix(".bin")
    with open(path, "wb") as file:
        for ids in tokenizer.encode_chunks(_text(text, "encode")):
            file.write(ids.astype(dtype).data)
            sizes += len(ids), *tokenizer.measure(ids)
    _require_two(text.name, sizes[0], "tokens")
    return dict(zip(["tokens", "characters", "bytes"], sizes.tolist()), sha256=sha256(path))


# ---- That is the idea. The rest handles files: making them safely, and only once ----


@contextmanager
def _staging(out_dir: Path) -> Iterator[Path]:
    """A folder to work in, inside `out_dir`. If all goes well, its files replace the dataset."""
    taken = [name for name in _FILES if (out_dir / name).exists()]
    is_ours = "meta.json" in taken and b'"splits": {' in (out_dir / "meta.json").read_bytes()
    if taken and not (is_ours or "pmi.npz" in taken):
        raise ValueError(f"{out_dir} holds a {taken[0]} that is not ours; choose another --out_dir")
    stage, is_new = out_dir / ".preparing", not out_dir.exists()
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
    print(f"{'replaced' if taken else 'prepared'} {out_dir}")


def _spool(splits: Splits, stage: Path) -> list[str]:
    """Write each split's text to a file of its name. Returns the names."""
    sizes = {}  # in characters
    for name, chunks in splits.items():
        with _open_spool(stage / name, "w") as file:
            sizes[name] = sum(map(file.write, chunks))
    if "val" not in sizes:
        kept = sizes["train"] * 9 // 10
        sizes["train"], sizes["val"] = kept, sizes["train"] - kept
        with _open_spool(stage / "train", "r") as head, _open_spool(stage / "val", "w") as tail:
            for done in range(0, kept, _CHUNK):
                head.read(min(_CHUNK, kept - done))
            shutil.copyfileobj(head, tail)
        os.truncate(head.name, os.path.getsize(head.name) - os.path.getsize(tail.name))
    for name, size in sizes.items():
        _require_two(name, size, "characters")
    return list(sizes)


def _open_spool(path: Path, mode: str) -> IO[str]:
    """The text is clean already, so line ends are left alone; END_OF_TEXT takes one byte."""
    return open(path, mode, encoding="utf-8", errors="surrogateescape", newline="")


def _text(path: Path, doing: str) -> Iterator[str]:
    bar = tqdm(desc=f"{doing} {path.name}", total=path.stat().st_size, unit_scale=True, delay=2)
    with bar, _open_spool(path, "r") as file:
        while chunk := file.read(_CHUNK):
            bar.update(len(chunk.encode(errors="replace")))
            yield chunk


def _require_two(name: str, size: int, unit: str) -> None:
    if size < 2:
        raise ValueError(f"the {name} split has {size} {unit} but needs 2; give more text")


# ---- Preparing on first use, for train.py ----


def dataset_for(
    config: Config, tokenizer: Tokenizer | None = None, earlier: dict[str, str] | None = None
) -> Dataset:
    """A run's dataset. If a `tokenizer` is given, it is in those tokens, extended as need be.

    `earlier` is the folder and fingerprint of the dataset that a resuming run had.
    """
    wanted = tokenizer or _choose_tokenizer(config.tokenizer, config.tokenizer_from)
    data = _as_it_comes(config, wanted, earlier)
    if isinstance(wanted, Tokenizer):
        # Extending it now lets a fine-tuned run, when it resumes, find the folder that it had.
        alphabet = data.tokenizer.tokens if data.tokenizer.kind == "char" else []
        ending = "" if data.tokenizer.end_of_text is None else END_OF_TEXT
        wanted = wanted.extended([b"".join(alphabet).decode(), ending])
    if wanted in ("auto", data.tokenizer.kind, data.tokenizer):
        return data
    splits: Splits = {
        name: data.tokenizer.decode_chunks(read_tokens(data.folder / f"{name}.bin", ids.dtype))
        for name, ids in data.splits.items()
    }
    name = f"{data.folder.resolve().name}-{short_hash(f'{data.fingerprint} {wanted}')}"
    return _cached(Path(config.data_dir) / name, lambda: splits, wanted)


def _choose_tokenizer(kind: str, source: str | Path | None) -> str | Tokenizer:
    if not source:
        return load_gpt2() if kind == "gpt2" else kind
    if (Path(source) / "vocab.json").exists():
        tokenizer = load_gpt2(source)
    elif Path(source).is_file() or any(Path(source).glob("*.pt")):
        from nanopoly.checkpoint import load_checkpoint  # here, since importing torch is slow

        tokenizer = Tokenizer.from_dict(load_checkpoint(source)["tokenizer"])
    else:
        raise ValueError(f"--tokenizer_from={source} holds no checkpoint, nor GPT-2's vocab.json")
    if kind not in ("auto", tokenizer.kind):
        raise ValueError(f"--tokenizer is {kind}, but that of {source} is {tokenizer.kind}")
    return tokenizer


def _as_it_comes(config: Config, wanted: str | Tokenizer, earlier: dict | None) -> Dataset:
    """In the dataset's own tokens, which for the user's text are characters."""
    name, path, cache = config.dataset, Path(config.dataset), Path(config.data_dir)
    if name in RECIPES:
        download = partial(recipe_splits, name, cache / "downloads")
        return _cached(cache / name, download, RECIPES[name].tokenizer)
    if (path / "pmi.npz").exists() or all((path / f).exists() for f in ("meta.json", "train.bin")):
        return open_folder(path)
    if (path / "train.bin").exists():
        return dataset.open_nanogpt(config, wanted)
    if not name or not (path.is_file() or path.is_dir()):
        recipes = ", ".join(RECIPES)
        raise ValueError(f"dataset {name!r} is not a file, a folder or a recipe ({recipes})")
    for key in ("data_dir", "out_dir"):
        folder = getattr(config, key)
        if folder and Path(folder).resolve().is_relative_to(path.resolve()):
            raise ValueError(f"our own files would become a part of {name}; give another --{key}")
    reader = Reader(config.encoding, config.text_field, config.line_documents)
    files = {file.relative_to(path): sha256(file) for file in walk(path) if file.is_file()}
    # Splits could once share documents. Such a cache serves only the runs that began on it.
    old = cache / _old_name(path, files, reader)
    if earlier and old.exists() and Path(earlier["folder"]).name.startswith((old.name, "encoded-")):
        return open_folder(old)
    check_text_field([path], config.text_field != Config.text_field)
    # Named by its content, so an edited file is never served stale.
    content = ascii([{file.as_posix(): files[file] for file in files}, path.suffix, reader])
    folder = cache / f"text-{short_hash(content)}"
    data = _cached(folder, lambda: reader.splits({"train": [path]}), "char")
    if reader.counts:
        print(" ", reader.summary())
    return data


def _old_name(path: Path, hashes: dict[Path, str], reader: Reader) -> str:
    files = [f for f in hashes if not any((path / up).is_symlink() for up in f.parents[:-1])]
    content = f"{' '.join(hashes[file] for file in files)} {reader.encoding}"
    is_json = path.suffix.lower() in (".jsonl", ".ndjson", ".json")
    if reader.line_documents or path.is_dir() or is_json:
        suffixes = [(path / file).suffix for file in files]
        content += ascii([reader.fields[-1], reader.line_documents, suffixes])
    return f"text-{short_hash(content)}"


def _cached(folder: Path, splits: Callable[[], Splits], tokenizer: str | Tokenizer) -> Dataset:
    if not (folder / "meta.json").exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.parent / ".lock"):  # runs side by side prepare it once
            if not (folder / "meta.json").exists():
                prepare(splits(), folder, tokenizer)
    return open_folder(folder)


# ---- The command ----


def _describe(data: Dataset, meta: dict[str, Any]) -> str:
    lines = [f"  {data.tokenizer.kind} vocabulary of {len(data.tokenizer.tokens):,}"]
    for name, split in meta["splits"].items():
        tokens, size, end = split["tokens"], split["bytes"], data.tokenizer.end_of_text
        lines.append(f"  {name:8}{tokens:12,} tokens, {size / tokens:.2f} bytes per token")
        if end is not None:
            blocks = read_tokens(data.folder / f"{name}.bin", data.splits[name].dtype)
            lines[-1] += f", {sum((ids == end).sum() for ids in blocks):,} documents"
    for name, share in meta["overlap"].items():
        lines.append(f"  {share:.1%} of the {name} text is in training, word for word")
    return "\n".join(lines)


def _path(text: str) -> Path:
    return Path(os.path.expanduser(text))  # a shell leaves the ~ in --key=~/x alone


def main(argv: list[str]) -> None:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter)
    add = parser.add_argument
    add_paths = partial(add, nargs="+", action="extend", type=_path)
    add("recipe", nargs="?", choices=RECIPES, metavar="NAME", help=", ".join(RECIPES))
    add_paths("--source", default=[], help="local files in place of a recipe's downloads")
    add_paths("--input", help="text files, joined in this order; or JSON, CSV or folders")
    add_paths("--val", help="validation text (default: the last 10%% of the input)")
    add_paths("--heldout", help="text that is scored once, at the best checkpoint")
    add("--encoding", help="of those three (default: utf-8-sig)")
    add("--text_field", action="append", help="a row's field or column (default: text); repeatable")
    add("--line_documents", action="store_const", const=True, help="each line is a document")
    add("--max_bytes", type=int, help="use only this prefix of the input")
    add("--max_eval_bytes", type=int, help="use only this prefix of --val and of --heldout")
    add("--tokenizer", choices=["char", "bpe", "gpt2"], help="default: the recipe's, or char")
    add("--tokenizer_from", type=_path, help="a run, or a folder with GPT-2's vocab.json")
    add("--vocab_size", type=int, help="for bpe (default: 512)")
    add("--out_dir", type=_path, help="default for a recipe: data/NAME")
    args = parser.parse_args(argv)

    if args.vocab_size is not None and args.tokenizer_from:
        raise ValueError("--vocab_size does not apply to the tokens of --tokenizer_from")
    flags = ("encoding", "text_field", "line_documents")
    reading = {flag: getattr(args, flag) for flag in flags if getattr(args, flag)}
    reader = Reader(**reading)
    if args.recipe:
        file_flags = ("input", "val", "heldout", *flags, "max_bytes", "max_eval_bytes")
        if stray := [flag for flag in file_flags if getattr(args, flag) is not None]:
            raise ValueError(f"--{stray[0]} does not apply to a recipe; its files go in --source")
        if not args.out_dir and (args.tokenizer or args.tokenizer_from or args.vocab_size):
            raise ValueError(f"configs expect data/{args.recipe}'s usual tokens; give an --out_dir")
        out_dir, usual = args.out_dir or Path("data") / args.recipe, RECIPES[args.recipe].tokenizer
        home = out_dir.parent
        home = out_dir if home.exists() and not os.access(home, os.W_OK) else home
        splits = recipe_splits(args.recipe, home / "downloads", args.source)
    elif args.input and args.out_dir and not args.source:
        if any(size is not None and size < 1 for size in (args.max_bytes, args.max_eval_bytes)):
            raise ValueError("--max_bytes and --max_eval_bytes must be above 0")
        out_dir, usual = args.out_dir, "char"
        given = dict(train=args.input, val=args.val, heldout=args.heldout)
        paths = {name: given[name] for name in given if given[name]}
        check_text_field(sum(paths.values(), []), bool(args.text_field))
        limits = dict(train=args.max_bytes, val=args.max_eval_bytes, heldout=args.max_eval_bytes)
        splits = reader.splits(paths, limits)
    else:
        raise ValueError("give a recipe's name, or --input FILE and --out_dir DIR; see --help")
    tokenizer = _choose_tokenizer(args.tokenizer or "auto", args.tokenizer_from)
    tokenizer = usual if tokenizer == "auto" else tokenizer
    if args.vocab_size is not None and tokenizer != "bpe":
        raise ValueError("--vocab_size applies only to --tokenizer bpe")
    vocab_size = 512 if args.vocab_size is None else args.vocab_size
    prepare(splits, out_dir, tokenizer, vocab_size, reading)
    if reader.counts:
        print(" ", reader.summary())


if __name__ == "__main__":
    run_command(main)
