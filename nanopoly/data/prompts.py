"""Turning a prompt into tokens, which takes some care when tokens are word pieces.

A model may know " time" as one token. It has then never seen "a", " " go on to "time". So if a
prompt ends in "a ", we must let its last token be any that starts with a space.
"""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from nanopoly.data.tokenizer import Tokenizer

_LONGEST_CUT = 32  # a prompt's last token may start this many characters, or tokens, before its end


@dataclass
class Spelling:
    """One way to write a prompt in tokens."""

    ids: list[int]
    beyond: bytes = b""  # the part of the last token that runs past the end of the prompt


def usable_part(prompt: str, tokenizer: Tokenizer, block_size: int) -> str:
    """Drop the characters that have no token, and the beginning that the model cannot see."""
    unknown = dict.fromkeys(map(ord, tokenizer.unknown(prompt)))
    prompt = prompt.translate(unknown)
    n_tokens = block_size + 8 * _LONGEST_CUT  # with room for the cuts that spellings() makes
    longest_token = max(map(len, tokenizer.tokens))
    ids = tokenizer.encode(prompt[-n_tokens * longest_token :])
    if len(ids) < n_tokens:
        return prompt
    n_characters, _ = tokenizer.measure(ids[-n_tokens:])
    return prompt[-n_characters:]


def spellings(prompt: str, tokenizer: Tokenizer) -> list[Spelling]:
    """Every way to write the prompt in which only the last token may run past its end."""
    ids = tokenizer.encode(prompt).tolist()
    if not prompt or tokenizer.kind == "char":
        return [Spelling(_opening(tokenizer, is_needed=not ids) + ids)]

    cuts = range(1, _LONGEST_CUT + 1)
    heads = {tuple(ids[:-n]) for n in cuts}
    heads |= {tuple(tokenizer.encode(prompt[:-n]).tolist()) for n in cuts}
    found = []
    for head in sorted(heads):
        head_size = sum(len(tokenizer.tokens[i]) for i in head)
        rest = prompt.encode()[head_size:]
        for last, token in enumerate(tokenizer.tokens):
            if token.startswith(rest):
                found.append(Spelling([*head, last], token[len(rest) :]))
    # To give a first token a probability, the model needs one before it.
    opening = _opening(tokenizer, is_needed=any(len(one.ids) == 1 for one in found))
    return [Spelling(opening + one.ids, one.beyond) for one in found]


def _opening(tokenizer: Tokenizer, is_needed: bool) -> list[int]:
    """What goes before the prompt. A document starts where the last one ended."""
    if tokenizer.end_of_text is not None:
        return [tokenizer.end_of_text]
    if not is_needed:
        return []
    return [0] if tokenizer.unknown("\n") else tokenizer.encode("\n").tolist()


def log_probabilities(
    options: list[Spelling], next_logits: Callable[[Sequence[int]], Tensor]
) -> Tensor:
    """How likely the model finds each spelling, leaving out the tokens that they all share."""

    @cache
    def after(*context: int) -> list[float]:
        return next_logits(context).log_softmax(0).tolist()

    n_shared = len(os.path.commonprefix([one.ids[:-1] for one in options]))  # type: ignore[type-var]
    totals = []
    for one in options:
        places = range(n_shared, len(one.ids))
        totals.append(sum(after(*one.ids[:n])[one.ids[n]] for n in places))
    return torch.tensor(totals, dtype=torch.float64)
