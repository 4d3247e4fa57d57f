"""Probes that leave the model alone, and ask which parts of the text it predicts well."""

import itertools
import random
import re
from argparse import Namespace
from statistics import mean

import numpy as np
import torch

from nanopoly import paired
from nanopoly.build import Model
from nanopoly.lab.probes import counts
from nanopoly.lab.probes.subject import Rows, Subject
from nanopoly.lab.tables import plus_minus
from nanopoly.scoring import score, token_losses

_PROBLEM = re.compile(r"^(\d+[+*]\d+=)(\d+)\n", re.MULTILINE)  # a question, and its answer
_OPERATIONS = {"addition": "+", "multiplication": "*"}


def _counts(subject: Subject, options: Namespace) -> Rows:
    """The run's loss, beside that of a table of counts from its training text (Kneser-Ney)."""
    window = subject.model.config.block_size
    size = len(subject.data.tokenizer.tokens)
    train = subject.data.splits["train"][: counts.MOST_TOKENS]
    context = counts.best_context(train, subject.data.splits["val"], size, window)
    table = counts.chances(train, subject.tokens, size, context)
    own = score(subject.model, subject.tokens, window, subject.data.tokenizer)
    losses = {
        "the run": own["loss"],
        "counting, in the same windows": counts.loss(table, context, window),
        "counting, with no windows": counts.loss(table, context, len(subject.tokens)),
    }
    for label, nats in losses.items():
        yield label, f"{nats:.4f} nats, {nats * own['bpc'] / own['loss']:.4f} bits per character"
    yield "tokens of context", str(context)
    yield "tokens counted", f"the first {len(train):,} of {len(subject.data.splits['train']):,}"


def _pmi(subject: Subject, options: Namespace) -> Rows:
    """Nats by the PMI of (previous token, token), with 95% intervals over the text, not seeds."""
    first = options.first  # the first folder's subject, with which the others are compared
    if first.data.fingerprint != subject.data.fingerprint:
        raise ValueError("its dataset is not the first folder's, so their tokens do not pair up")
    block_size = subject.model.config.block_size
    losses = token_losses(subject.model, first.tokens, block_size)
    if subject is not first:
        gaps = losses - token_losses(first.model, first.tokens, first.model.config.block_size)
    windows = np.arange(len(losses)) // block_size

    def interval(values: np.ndarray, chosen: np.ndarray, sign: str) -> str:
        average, margin = paired.grouped_mean_and_margin(values[chosen], windows[chosen])
        return plus_minus(average, margin, sign)

    for name, chosen in _pmi_slices(subject, first.tokens).items():
        label = f"{name}: {chosen.sum():,} tokens"
        if not chosen.any():
            yield label, "-"
            continue
        cell = interval(losses, chosen, sign="")
        if subject is not first:
            cell += f" ({interval(gaps, chosen, sign='+')} on the first)"
        yield label, cell


def _pmi_slices(subject: Subject, tokens: np.ndarray) -> dict[str, np.ndarray]:
    """For each row of the table, a mask of the tokens that it covers."""
    table = subject.data.pmi()
    bins = table.bins(tokens)
    edges = [-np.inf, *table.edges, np.inf]
    slices = {}
    for n, (low, high) in enumerate(itertools.pairwise(edges)):
        slices[f"bin {n + 1}, PMI {low:.2f} to {high:.2f}"] = bins == n
    slices["unseen pairs"] = bins < 0
    slices["all"] = np.full(len(bins), True)
    return slices


def _arithmetic(subject: Subject, options: Namespace) -> Rows:
    """Exact answers by greedy decoding, on problems that the training split does not hold."""
    tokenizer = subject.data.tokenizer
    asked = dict(_PROBLEM.findall(tokenizer.decode(subject.tokens)))
    trained = {}
    if asked:  # otherwise there is no need to decode the whole training text
        trained = dict(_PROBLEM.findall(tokenizer.decode(subject.data.splits["train"])))
    unseen = {question: answer for question, answer in asked.items() if question not in trained}
    if not unseen:
        raise ValueError("its text has no unseen lines such as 12+34=46; train on arithmetic_lite")

    marks = {question: _is_right(subject, question, answer) for question, answer in unseen.items()}
    for name, sign in _OPERATIONS.items():
        own_marks = [mark for question, mark in marks.items() if sign in question]
        if own_marks:
            yield name, _share_right(own_marks)
    yield "all", _share_right(list(marks.values()))

    numbers = re.findall(r"\d+", " ".join([*unseen, *trained]))
    digits = max(map(len, numbers)) + 1
    for name, sign in _OPERATIONS.items():
        problems = _problems(sign, digits).items()
        own_marks = [_is_right(subject, question, answer) for question, answer in problems]
        yield f"{digits}-digit {name}", _share_right(own_marks)


def _problems(sign: str, digits: int) -> dict[str, str]:
    """Up to 100 questions with their answers. They are the same for every model."""
    generator = random.Random(0)
    problems = {}
    for _ in range(100):
        a = generator.randrange(10 ** (digits - 1), 10**digits)
        b = generator.randrange(10 ** (digits - 1), 10**digits)
        problems[f"{a}{sign}{b}="] = str(a + b if sign == "+" else a * b)
    return problems


def _is_right(subject: Subject, question: str, answer: str) -> bool:
    tokenizer = subject.data.tokenizer
    if tokenizer.unknown(question):
        return False
    prompt = tokenizer.encode("\n" + question).tolist()
    wanted = answer + "\n"  # the model must also stop in the right place
    reply = _greedy(subject.model, prompt, len(wanted))
    return tokenizer.decode(reply).startswith(wanted)


def _greedy(model: Model, prompt: list[int], n_tokens: int) -> list[int]:
    ids = torch.tensor([prompt], device=next(model.parameters()).device)
    for _ in range(n_tokens):
        logits = model(ids[:, -model.config.block_size :])
        likeliest = logits[:, -1:].argmax(-1)
        ids = torch.cat([ids, likeliest], dim=1)
    return ids[0, len(prompt) :].tolist()


def _share_right(marks: list[bool]) -> str:
    return f"{mean(marks):.1%} ({sum(marks)} of {len(marks)})"


PROBES = {"counts": _counts, "pmi": _pmi, "arithmetic": _arithmetic}
