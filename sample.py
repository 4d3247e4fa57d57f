"""Stream text from a checkpoint, which needs no other file.

python sample.py --out_dir=out/quickstart --start="The class"
"""

import argparse
import codecs
import math
import sys
from collections.abc import Iterator

import torch
from torch import Tensor

from checkpoint import Model, load_checkpoint, load_model
from configurator import run_command
from hardware import choose_device


@torch.no_grad()
def generate(
    model: Model, prompt: list[int], max_new_tokens: int, temperature: float = 1.0, top_k: int = 0
) -> Iterator[int]:
    """Yield the tokens that follow `prompt`. Temperature 0 is greedy; top_k 0 allows any token."""
    ids, device = list(prompt), next(model.parameters()).device
    for _ in range(max_new_tokens):
        context = torch.tensor([ids[-model.config.block_size :]], device=device)  # (1, T)
        ids.append(_pick(model(context)[0, -1].cpu().double(), temperature, top_k))
        yield ids[-1]


def _pick(logits: Tensor, temperature: float, top_k: int) -> int:
    if temperature == 0:
        return int(logits.argmax())
    logits, ids = logits.topk(min(top_k or len(logits), len(logits)))
    # With the largest logit at 0, no temperature is small enough to overflow.
    return int(ids[((logits - logits[0]) / temperature).softmax(0).multinomial(1)])


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--out_dir", default="out/quickstart", help="a run folder (its best.pt), or a .pt file")
    add("--start", default="", help="the prompt")
    add("--max_new_tokens", type=int, default=500)
    add("--num_samples", type=int, default=1)
    add("--temperature", type=float, default=0.8, help="0 is greedy (default: 0.8)")
    add("--top_k", type=int, default=0, help="draw from the k likeliest tokens (default: all)")
    add("--seed", type=int, default=1)
    add("--device", default="auto")
    args = parser.parse_args(argv)
    for flag in ("max_new_tokens", "num_samples", "temperature", "top_k"):
        if not 0 <= getattr(args, flag) < math.inf:
            raise ValueError(f"--{flag} must be finite and not negative, not {getattr(args, flag)}")

    model, tokenizer = load_model(load_checkpoint(args.out_dir), choose_device(args.device))
    # Under an ASCII locale, Python hands over the prompt's other bytes still escaped.
    start = args.start.encode(errors="surrogateescape").decode(errors="replace")
    if unknown := tokenizer.unknown(start):
        print(f"the model never saw, and will not read: {unknown}", file=sys.stderr)
    known = "".join(char for char in start if char not in unknown)
    newline = [0] if tokenizer.unknown("\n") else tokenizer.encode("\n").tolist()
    prompt = tokenizer.encode(known).tolist() or newline  # the model needs a token to start from

    torch.manual_seed(args.seed % 2**64)
    for number in range(args.num_samples):
        print("-" * 40 + "\n" if number else "", start, sep="", end="", flush=True)
        # A character can span BPE tokens; the decoder holds its bytes until it is whole.
        decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        for token in generate(model, prompt, args.max_new_tokens, args.temperature, args.top_k):
            print(decoder.decode(tokenizer.tokens[token]), end="", flush=True)
        print()


if __name__ == "__main__":
    run_command(main)
