"""Print text from a checkpoint, token by token.

python sample.py --out_dir=out/quickstart --start="The class"
"""

import argparse
import codecs
import math
import os
import re
import sys
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain, islice, takewhile

import torch
from torch import Tensor

from nanopoly.build import Model
from nanopoly.checkpoint import load_checkpoint, load_model
from nanopoly.data import prompts
from nanopoly.data.plain_text import read_text
from nanopoly.data.tokenizer import Tokenizer
from nanopoly.errors import run_command
from nanopoly.hardware import choose_device
from nanopoly.integer import IntegerGPT
from nanopoly.scoring import evaluating

_ESCAPES = {r"\n": "\n", r"\t": "\t", "\\\\": "\\"}  # a shell passes these on as they are typed


def generate(
    model: Model,
    prompt: list[int],
    max_new_tokens: int,
    temperature: float = 1.0,
    top_k: int = 0,
    top_p: float = 1.0,
    n_tokens: int | None = None,  # of the tokenizer, since a model may pad its vocabulary
) -> Iterator[int]:
    """Yield the tokens that follow `prompt`. Unlike GPT.generate, it gives each one as it comes."""
    ids = list(prompt)
    for _ in range(max_new_tokens):
        logits = _next_logits(model, ids)[:n_tokens]
        token = _pick(logits, temperature, top_k, top_p)
        ids.append(token)
        yield token


def _next_logits(model: Model, ids: Sequence[int]) -> Tensor:
    device = next(model.parameters()).device
    context = torch.tensor([ids[-model.config.block_size :]], device=device)  # (1, T)
    # We switch modes for each token, so that a model is not left switched while `generate` waits.
    with evaluating(model):
        return model(context)[0, -1].cpu().double()  # (vocab_size,)


def _pick(logits: Tensor, temperature: float, top_k: int, top_p: float) -> int:
    """Draw one token. Temperature 0 takes the likeliest, and top_k 0 allows them all."""
    if temperature == 0:
        return int(logits.argmax())
    choices = min(top_k or len(logits), len(logits))
    logits, ids = logits.topk(choices)  # the likeliest token comes first
    logits = logits - logits[0]  # so that a tiny temperature cannot overflow
    probabilities = (logits / temperature).softmax(0)
    if top_p < 1:  # keep the fewest tokens whose probabilities add up to top_p
        not_enough = int((probabilities.cumsum(0) < top_p).sum())
        probabilities = probabilities[: not_enough + 1]
    return int(ids[probabilities.multinomial(1)])


def generate_text(
    model: Model,
    tokenizer: Tokenizer,
    prompt: str = "",
    max_new_tokens: int = 500,
    temperature: float = 0.8,
    top_k: int = 0,
    top_p: float = 1.0,
    stop: str | Sequence[str] = (),
) -> Iterator[str]:
    """Yield the text that follows `prompt`, up to the end of the document or a `stop` text."""
    prompt = prompts.usable_part(prompt, tokenizer, model.config.block_size)
    spellings = prompts.spellings(prompt, tokenizer)
    spelling = spellings[0]
    if prompt and tokenizer.kind != "char":  # word pieces can spell one prompt in many ways
        scores = prompts.log_probabilities(spellings, partial(_next_logits, model))
        spelling = spellings[_pick(scores, temperature, top_k, top_p)]

    n_tokens = len(tokenizer.tokens)
    tokens = generate(model, spelling.ids, max_new_tokens, temperature, top_k, top_p, n_tokens)
    tokens = takewhile(lambda token: token != tokenizer.end_of_text, tokens)
    pieces: Iterator[bytes] = (tokenizer.tokens[token] for token in tokens)
    if spelling.beyond:  # this counts as the first new token
        pieces = islice(chain([spelling.beyond], pieces), max_new_tokens)
    # One character can span several tokens. The decoder holds its bytes back until it is whole.
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    stops = [stop] if isinstance(stop, str) else stop
    return _until(map(decoder.decode, pieces), [text for text in stops if text])


def _until(texts: Iterator[str], stops: list[str]) -> Iterator[str]:
    """Pass the texts on, up to the first of the `stops`."""
    longest = max(map(len, stops), default=1)
    held = ""  # the end of the text so far, which may turn out to be the beginning of a stop
    for text in texts:
        held += text
        places = [held.find(stop) for stop in stops if stop in held]
        if places:
            held = held[: min(places)]
            break
        n_safe = max(len(held) - longest + 1, 0)
        yield held[:n_safe]
        held = held[n_safe:]
    yield held


def _as_meant(flag: str) -> str:
    # Under an ASCII locale, Python hands over a flag's other bytes still escaped.
    text = flag.encode(errors="surrogateescape").decode(errors="replace")
    return re.sub(r"\\[nt\\]", lambda at: _ESCAPES[at[0]], text)


def main(argv: list[str]) -> None:
    args = _parse(argv)
    saved = load_checkpoint(args.out_dir)
    model, tokenizer = load_model(saved, choose_device(args.device), args.ffn_file)
    if args.integer:
        model = IntegerGPT(model, saved["config"])

    prompt = _as_meant(args.start)
    if prompt.startswith("FILE:"):
        path = os.path.expanduser(args.start.removeprefix("FILE:"))
        prompt = "".join(read_text([path], args.encoding))
    stops = [_as_meant(stop) for stop in args.stop]
    unknown = tokenizer.unknown(prompt + "".join(stops))
    if unknown:
        print(f"the model never saw, and will not read or write: {unknown}", file=sys.stderr)

    torch.manual_seed(args.seed % 2**64)
    settings = args.max_new_tokens, args.temperature, args.top_k, args.top_p, stops
    for number in range(args.num_samples):
        if number > 0:
            print("-" * 40)
        print(prompt, end="", flush=True)
        for text in generate_text(model, tokenizer, prompt, *settings):
            print(text, end="", flush=True)
        print()


def _parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--out_dir", default="out/quickstart", help="a run folder (its best.pt), or a .pt file")
    add("--start", default="", help="the prompt, or FILE:path to read it from a file")
    add("--encoding", default="utf-8-sig", help="of that file")
    add("--stop", action="append", default=[], help="end a sample just before this text")
    add("--max_new_tokens", type=int, default=500)
    add("--num_samples", type=int, default=1)
    add("--temperature", type=float, default=0.8, help="0 is greedy (default: 0.8)")
    add("--top_k", type=int, default=0, help="draw from the k likeliest tokens (default: all)")
    add("--top_p", type=float, default=1.0, help="or from the fewest that add up to this")
    add("--seed", type=int, default=1)
    add("--ffn_file", action="append", default=[], help="the code of the model's own layer, if any")
    add("--device", default="auto")
    add("--integer", action="store_true", help="compute the logits in whole numbers, on the CPU")
    args = parser.parse_args(argv)
    for flag in ("max_new_tokens", "num_samples", "temperature", "top_k"):
        if not 0 <= getattr(args, flag) < math.inf:
            raise ValueError(f"--{flag} must be finite and not negative, not {getattr(args, flag)}")
    if not 0 <= args.top_p <= 1:
        raise ValueError(f"--top_p must be from 0 to 1, not {args.top_p}")
    return args


if __name__ == "__main__":
    run_command(main)
