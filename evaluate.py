"""Score a model on any text. Nothing here is random, so a score can be had again exactly.

python evaluate.py --out_dir=out/quickstart --input my.txt
"""

import argparse
import math
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from nanopoly.checkpoint import load_checkpoint, load_model
from nanopoly.errors import run_command, warn
from nanopoly.hardware import choose_device, mean_over_processes, rank_and_world
from nanopoly.recipes import check_text_field, read_input
from nanopoly.tokenizer import END_OF_TEXT, Tokenizer

_BATCH_TOKENS = 2048
_BATCH_LOGITS = 2**22  # with a large vocabulary, the logits are what fills the memory


@torch.no_grad()
def token_losses(
    model: nn.Module, tokens: np.ndarray, block_size: int, batch_tokens: int | None = None
) -> np.ndarray:
    """The loss in nats of every token but the first, read in windows that do not overlap."""
    if batch_tokens is None:
        tables = [part.num_embeddings for part in model.modules() if isinstance(part, nn.Embedding)]
        batch_tokens = min(_BATCH_TOKENS, _BATCH_LOGITS // max(tables, default=1))
    ids = torch.from_numpy(tokens.astype(np.int64)).to(next(model.parameters()).device)
    whole = (len(ids) - 1) // block_size * block_size
    inputs, targets = ids[:whole].view(-1, block_size), ids[1 : whole + 1].view(-1, block_size)
    rows = max(batch_tokens // block_size, 1)
    batches = [*zip(inputs.split(rows), targets.split(rows))]
    batches.append((ids[None, whole:-1], ids[None, whole + 1 :]))  # the shorter last window
    model.eval()
    losses = [
        F.cross_entropy(model(x).flatten(0, 1), y.flatten(), reduction="none")
        for x, y in batches
        if x.numel()
    ]
    return torch.cat(losses).cpu().double().numpy()


def capped(tokens: np.ndarray, eval_tokens: int) -> np.ndarray:
    """The part of a split that is scored: `eval_tokens` targets (0: all) and the token before."""
    return tokens[: eval_tokens + 1] if eval_tokens else tokens


def score(
    model: nn.Module,
    tokens: np.ndarray,
    block_size: int,
    tokenizer: Tokenizer,
    batch_tokens: int | None = None,
    shared: bool = False,
) -> dict[str, float]:
    """Nats per token, bits per character and bits per byte. The last two suit any tokenizer.

    If it is `shared`, each of torchrun's processes takes some of the windows.
    """
    rank, world = rank_and_world() if shared else (0, 1)
    size = math.ceil((len(tokens) - 1) / block_size / world) * block_size
    mine = tokens[rank * size : (rank + 1) * size + 1]
    nats = (
        float(token_losses(model, mine, block_size, batch_tokens).sum()) if mine[1:].size else 0.0
    )
    if world > 1:
        total = torch.tensor(nats, dtype=torch.float64, device=next(model.parameters()).device)
        nats = world * mean_over_processes(total).item()
    bits = nats / math.log(2)
    characters, n_bytes = (max(size, 1) for size in tokenizer.measure(tokens[1:]))
    return {"loss": nats / (len(tokens) - 1), "bpc": bits / characters, "bpb": bits / n_bytes}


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
