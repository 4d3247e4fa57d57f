"""Score a model on any text. Nothing here is random, so a score can be had again exactly.

python evaluate.py --out_dir=out/quickstart --input my.txt
"""

import argparse
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from nanopoly.checkpoint import load_checkpoint, load_model
from nanopoly.errors import run_command, warn
from nanopoly.hardware import choose_device
from nanopoly.recipes import check_text_field, read_input
from nanopoly.scoring import score
from nanopoly.tokenizer import END_OF_TEXT, Tokenizer


def _readable(chunks: Iterable[str], tokenizer: Tokenizer) -> Iterator[str]:
    """The text without the characters that have no token. Those are named at the end."""
    skipped: Counter[str] = Counter()
    for chunk in chunks:
        if tokenizer.end_of_text is None:  # the model knows no documents
            chunk = chunk.replace(END_OF_TEXT, "\n")
        for char in tokenizer.unknown(chunk):
            skipped[char] += chunk.count(char)
            chunk = chunk.replace(char, "")
        yield chunk
    if names := [char for char, _ in skipped.most_common()]:
        more = f" and {len(names) - 50} more" if len(names) > 50 else ""
        warn(f"left out {skipped.total():,} characters that have no token: {names[:50]}{more}")


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--out_dir", default="out/quickstart", help="a run folder (its best.pt), or a .pt file")
    add("--input", nargs="+", action="extend", required=True, help="text, JSON Lines or folders")
    add("--encoding", default="utf-8-sig")
    add("--text_field", help="the field of a JSON Lines row that holds its text (default: text)")
    add("--line_documents", action="store_true", help="each line is a document")
    add("--ffn_file", action="append", default=[], help="the code of the model's own layer, if any")
    add("--device", default="auto")
    args = parser.parse_args(argv)

    saved, device = load_checkpoint(args.out_dir), choose_device(args.device)
    model, tokenizer = load_model(saved, device, args.ffn_file)
    paths = [Path(os.path.expanduser(path)) for path in args.input]
    check_text_field(paths, args.text_field)
    text = read_input(paths, args.encoding, args.text_field or "text", args.line_documents)
    tokens = tokenizer.encode("".join(_readable(text, tokenizer)))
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
