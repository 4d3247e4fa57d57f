"""Score a model on any text. Nothing here is random, so a score can be had again exactly.

python evaluate.py --out_dir=out/quickstart --input my.txt
"""

import argparse
import os
import sys
from pathlib import Path

import numpy as np

from nanopoly.checkpoint import load_checkpoint, load_model
from nanopoly.errors import run_command, warn
from nanopoly.hardware import choose_device
from nanopoly.scoring import score
from nanopoly.texts import Reader, check_text_field
from nanopoly.tokenizer import END_OF_TEXT, Tokenizer

_CHUNK = 1 << 18


def _encode(text: str, tokenizer: Tokenizer) -> np.ndarray:
    """Its ids. A few characters that have no token are named and left out."""
    if tokenizer.end_of_text is None:  # the model knows no documents
        text = text.replace(END_OF_TEXT, "\n")
    if unknown := tokenizer.unknown(text):
        size, text = len(text), text.translate(dict.fromkeys(map(ord, unknown)))
        lost = f"{size - len(text):,} of {size:,} characters have no token, such as {unknown[:20]}"
        if size - len(text) > size / 100:
            raise ValueError(f"{lost}; past 1%, a score needs a model with --tokenizer=bpe")
        warn(f"{lost}; they are left out")
    chunks = (text[start : start + _CHUNK] for start in range(0, len(text) + 1, _CHUNK))
    return np.concatenate([ids.astype(np.int32) for ids in tokenizer.encode_chunks(chunks)])


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--out_dir", default="out/quickstart", help="a run folder (its best.pt), or a .pt file")
    add("--input", nargs="+", action="extend", required=True, help="text, JSON, CSV or folders")
    add("--encoding", help="by default, this and the next two are as in training")
    add("--text_field", action="append", help="a row's field or column; repeatable")
    add("--line_documents", action=argparse.BooleanOptionalAction, help="each line is a document")
    add("--ffn_file", action="append", default=[], help="the code of the model's own layer, if any")
    add("--device", default="auto")
    args = parser.parse_args(argv)

    saved, device = load_checkpoint(args.out_dir), choose_device(args.device)
    model, tokenizer = load_model(saved, device, args.ffn_file)
    paths = [Path(os.path.expanduser(path)) for path in args.input]
    check_text_field(paths, bool(args.text_field))
    # Later wins: the run's settings, those that its dataset was prepared with, then the flags.
    given = {flag: value for flag, value in vars(args).items() if value is not None}
    how = vars(Reader()) | saved["config"] | saved.get("reading", {}) | given
    has_documents = tokenizer.end_of_text is not None
    reader = Reader(how["encoding"], how["text_field"], how["line_documents"], has_documents)
    tokens = _encode("".join(reader.splits({"input": paths})["input"]), tokenizer)
    print(reader.summary(), file=sys.stderr)
    if len(tokens) < 2:
        raise ValueError(f"the text has {len(tokens)} tokens, but a score needs 2")
    scores = score(model, tokens, model.config.block_size, tokenizer)
    print(f"tokens scored       {len(tokens) - 1:,}")
    print(f"nats per token      {scores['loss']:.4f}")
    print(f"perplexity          {np.exp(scores['loss']):.2f}")
    print(f"bits per character  {scores['bpc']:.4f}")
    print(f"bits per byte       {scores['bpb']:.4f}")


if __name__ == "__main__":
    run_command(main)
