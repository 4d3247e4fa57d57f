"""Score a model on any text. Nothing here is random, so the same text gives the same score.

The text is read as in training, unless a flag says otherwise.

python evaluate.py --out_dir=out/quickstart --input my.txt
"""

import argparse
import os
import sys
from pathlib import Path
from typing import Any

import numpy as np

from nanopoly.checkpoint import load_checkpoint, load_model
from nanopoly.configurator import READING_FLAGS
from nanopoly.data.reading import Reader, add_reading_flags, require_rows
from nanopoly.data.tokenizer import END_OF_TEXT, Tokenizer
from nanopoly.errors import run_command, warn
from nanopoly.hardware import choose_device
from nanopoly.scoring import score

_CHUNK = 1 << 18  # characters


def main(argv: list[str]) -> None:
    args = _parse(argv)
    saved = load_checkpoint(args.out_dir)
    model, tokenizer = load_model(saved, choose_device(args.device), args.ffn_file)

    paths = [Path(os.path.expanduser(path)) for path in args.input]
    if args.text_field:
        require_rows(paths)
    reader = _reader(saved, args, tokenizer)
    tokens = _encode("".join(reader.text(paths)), tokenizer)
    print("\n".join(reader.summary()), file=sys.stderr)
    if len(tokens) < 2:
        raise ValueError("the text is too short, as a score needs 2 tokens; give more text")

    scores = score(model, tokens, model.config.block_size, tokenizer)
    print(f"tokens scored       {len(tokens) - 1:,}")
    print(f"nats per token      {scores['loss']:.4f}")
    print(f"perplexity          {np.exp(scores['loss']):.2f}")
    print(f"bits per character  {scores['bpc']:.4f}")
    print(f"bits per byte       {scores['bpb']:.4f}")


def _reader(saved: dict[str, Any], args: argparse.Namespace, tokenizer: Tokenizer) -> Reader:
    """The text is read as the training text was, unless a flag says otherwise."""
    flags = {flag: value for flag, value in vars(args).items() if value is not None}
    if args.separator or args.line_documents:  # either replaces the run's way of dividing text
        flags = {"separator": "", "line_documents": False} | flags
    prepared_with = saved.get("reading", {})
    settings = vars(Reader()) | saved["config"] | prepared_with | flags  # a later one wins
    reading = {flag: settings[flag] for flag in READING_FLAGS}
    return Reader(**reading, markers=tokenizer.end_of_text is not None)


def _encode(text: str, tokenizer: Tokenizer) -> np.ndarray:
    """The ids that the model reads. The first is only read, and all the others are scored."""
    if tokenizer.end_of_text is None:  # the model knows no documents, so they become lines
        text = _without_unknown(text.replace(END_OF_TEXT, "\n"), tokenizer)
    else:  # as in training and sampling, a document begins where another has ended
        text = END_OF_TEXT + _without_unknown(text, tokenizer)
    chunks = (text[first : first + _CHUNK] for first in range(0, len(text) + 1, _CHUNK))
    return np.concatenate([ids.astype(np.int32) for ids in tokenizer.encode_chunks(chunks)])


def _without_unknown(text: str, tokenizer: Tokenizer) -> str:
    """A few characters that have no token can be left out, but many would flatter the score."""
    unknown = tokenizer.unknown(text)
    if not unknown:
        return text
    kept = text.translate({ord(char): None for char in unknown})
    n_lost = len(text) - len(kept)
    cause = f"{n_lost:,} of {len(text):,} characters have no token, such as {unknown[:20]}"
    if n_lost > len(text) / 100:
        raise ValueError(f"{cause}; past 1%, a score needs a model with --tokenizer=bpe")
    warn(f"{cause}; they are left out")
    return kept


def _parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--out_dir", default="out/quickstart", help="a run folder (its best.pt), or a .pt file")
    add("--input", nargs="+", action="extend", required=True, help="text, JSON, CSV or folders")
    add_reading_flags(parser)
    add("--ffn_file", action="append", default=[], help="the code of the model's own layer, if any")
    add("--device", default="auto")
    return parser.parse_args(argv)


if __name__ == "__main__":
    run_command(main)
