"""Stream text from a checkpoint, which needs no other file.

python sample.py --out_dir=out/quickstart --start="The class"
"""

import argparse
import codecs
import math
import os
import re
import sys
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import chain, islice, takewhile

import torch
from torch import Tensor

from nanopoly.build import Model
from nanopoly.checkpoint import load_checkpoint, load_model
from nanopoly.errors import run_command
from nanopoly.hardware import choose_device
from nanopoly.integer import IntegerGPT
from nanopoly.scoring import evaluating
from nanopoly.texts import read_text
from nanopoly.tokenizer import Tokenizer

_REDRAWN = 32  # a prompt's last token may start this many characters, or tokens, before its end
_ESCAPES = {r"\n": "\n", r"\t": "\t", "\\\\": "\\"}  # which a shell passes on as they are typed


def generate(
    model: Model,
    prompt: list[int],
    max_new_tokens: int,
    temperature: float = 1.0,
    top_k: int = 0,
    top_p: float = 1.0,
) -> Iterator[int]:
    """Yield the tokens that follow `prompt`. Temperature 0 is greedy; top_k 0 allows any token."""
    ids = list(prompt)
    for _ in range(max_new_tokens):
        ids.append(_pick(_next_logits(model, ids), temperature, top_k, top_p))
        yield ids[-1]


def _next_logits(model: Model, ids: Sequence[int]) -> Tensor:
    device = next(model.parameters()).device
    context = torch.tensor([ids[-model.config.block_size :]], device=device)  # (1, T)
    with evaluating(model):  # here, so that nothing stays changed while a generator waits
        return model(context)[0, -1].cpu().double()  # (vocab_size,)


def _pick(logits: Tensor, temperature: float, top_k: int, top_p: float) -> int:
    if temperature == 0:
        return int(logits.argmax())
    logits, ids = logits.topk(min(top_k or len(logits), len(logits)))
    # With the largest logit at 0, no temperature is small enough to overflow.
    chances = ((logits - logits[0]) / temperature).softmax(0)
    if top_p < 1:  # keep the fewest tokens whose chances add up to top_p
        chances = chances[: 1 + int((chances.cumsum(0) < top_p).sum())]
    return int(ids[chances.multinomial(1)])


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
    end = tokenizer.end_of_text
    prompt = prompt.translate(dict.fromkeys(map(ord, tokenizer.unknown(prompt))))
    prompt = _tail(prompt, tokenizer, model.config.block_size + 8 * _REDRAWN)
    newline = [0] if tokenizer.unknown("\n") else tokenizer.encode("\n").tolist()
    opening = [] if end is None else [end]  # a document starts where the last one ended
    ids, beyond = opening + tokenizer.encode(prompt).tolist() or newline, b""
    if prompt and tokenizer.kind != "char":
        endings, log_chances = _endings(model, tokenizer, prompt, opening, newline)
        ids, beyond = endings[_pick(log_chances, temperature, top_k, top_p)]
    tokens = generate(model, ids, max_new_tokens, temperature, top_k, top_p)
    pieces = (tokenizer.tokens[token] for token in takewhile(lambda token: token != end, tokens))
    # A character can span BPE tokens; the decoder holds its bytes until it is whole.
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    texts = map(decoder.decode, islice(chain([beyond] if beyond else [], pieces), max_new_tokens))
    return _until(texts, list(filter(None, [stop] if isinstance(stop, str) else stop)))


def _tail(text: str, tokenizer: Tokenizer, n_tokens: int) -> str:
    """The end of a text, about `n_tokens` long: the model can see no further back."""
    ids = tokenizer.encode(text[-n_tokens * max(map(len, tokenizer.tokens)) :])
    return text if len(ids) < n_tokens else text[-tokenizer.measure(ids[-n_tokens:])[0] :]


def _until(texts: Iterator[str], stops: list[str]) -> Iterator[str]:
    held, longest = "", max(map(len, stops), default=1)  # held back: it may be a stop's start
    for text in texts:
        held += text
        if places := [held.find(stop) for stop in stops if stop in held]:
            held = held[: min(places)]
            break
        safe = max(len(held) - longest + 1, 0)
        yield held[:safe]
        held = held[safe:]
    yield held


def _endings(
    model: Model, tokenizer: Tokenizer, prompt: str, opening: list[int], newline: list[int]
) -> tuple[list[tuple[list[int], bytes]], Tensor]:
    """Each way to write the prompt in tokens, the bytes by which it runs over, and its log chance.

    The model knows " time" as one token, so it has never seen "a", " " go on to "time". A prompt
    that ends in "a " must therefore be allowed to end in any token that starts with the space.
    """
    ids, cuts = tokenizer.encode(prompt).tolist(), range(1, _REDRAWN + 1)
    heads = {tuple(ids[:-n]) for n in cuts}
    heads |= {tuple(tokenizer.encode(prompt[:-n]).tolist()) for n in cuts}
    endings = []
    for head in sorted(heads):
        rest = prompt.encode()[sum(len(tokenizer.tokens[i]) for i in head) :]
        for last, token in enumerate(tokenizer.tokens):
            if token.startswith(rest):
                endings.append(([*head, last], token[len(rest) :]))
    if any(len(ending) == 1 for ending, _ in endings):  # the model needs a token to start from
        opening = opening or newline
    endings = [(opening + ending, beyond) for ending, beyond in endings]

    @cache
    def log_chances(*context: int) -> list[float]:
        return _next_logits(model, context).log_softmax(0).tolist()

    ways = [way for way, _ in endings]
    shared = len(os.path.commonprefix([way[:-1] for way in ways]))  # type: ignore[type-var]
    totals = [sum(log_chances(*way[:n])[way[n]] for n in range(shared, len(way))) for way in ways]
    return endings, torch.tensor(totals, dtype=torch.float64)


def _as_meant(flag: str) -> str:
    # Under an ASCII locale, Python hands over a flag's other bytes still escaped.
    text = flag.encode(errors="surrogateescape").decode(errors="replace")
    return re.sub(r"\\[nt\\]", lambda at: _ESCAPES[at[0]], text)


def main(argv: list[str]) -> None:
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
    add("--top_p", type=float, default=1.0, help="or from the fewest that have this chance in all")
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

    saved, device = load_checkpoint(args.out_dir), choose_device(args.device)
    model, tokenizer = load_model(saved, device, args.ffn_file)
    if args.integer:
        model = IntegerGPT(model, saved["config"])
    start, *stop = map(_as_meant, [args.start, *args.stop])
    if start.startswith("FILE:"):
        start = "".join(read_text([os.path.expanduser(args.start[5:])], args.encoding))
    if unknown := tokenizer.unknown(start + "".join(stop)):
        print(f"the model never saw, and will not read or write: {unknown}", file=sys.stderr)

    torch.manual_seed(args.seed % 2**64)
    how = args.max_new_tokens, args.temperature, args.top_k, args.top_p, stop
    for number in range(args.num_samples):
        print("-" * 40 + "\n" if number else "", start, sep="", end="", flush=True)
        for text in generate_text(model, tokenizer, start, *how):
            print(text, end="", flush=True)
        print()


if __name__ == "__main__":
    run_command(main)
