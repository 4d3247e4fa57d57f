"""A probe that reads a layer of degree two from its weights, and then checks the reading.

What such a layer adds to one token's logit is x @ Q @ x, for a symmetric matrix Q. That is a sum
over Q's eigenvectors v of eigenvalue · (v · x)², so a few directions may explain most of it. The
method is from Pearce, Dooms, Rigg, Oramas and Sharkey, "Bilinear MLPs enable weight-based
mechanistic interpretability" (arXiv:2410.08417).
"""

from argparse import Namespace
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties, findfont, fontManager, get_font
from torch import Tensor, nn
from torch.nn import functional as F

from nanopoly.data.tokenizer import Tokenizer
from nanopoly.lab.probes import polynomial
from nanopoly.lab.probes.subject import Rows, Subject
from nanopoly.lab.study.plots import COLOURS, tidy
from nanopoly.scoring import capped, score

EVAL_TOKENS = 5_000  # by default the losses cover little text, as each takes a pass of its own
_SEARCHED = 30_000  # the search for a direction's places takes one pass, so it covers at least this
_BATCH_TOKENS = 256  # few, as each token is projected onto 64 directions of every output
_WIDEST = 1024  # B has width³ numbers, which at this width take 4.3 GB
_KEPT = (1, 4, 16, 64)  # the numbers of directions with which the reading is checked
_PLACES = 4  # the places shown for each direction
_CONTEXT = 24  # the characters shown at each place
_TOP_PLACES = 50  # the places at which the real next token is compared with the chosen one


def _eigen(subject: Subject, options: Namespace) -> Rows:
    """What an FFN of degree two adds to one token's logit. Losses are in bits per character."""
    token = _token_id(subject.data.tokenizer, options.token)
    number = _block_number(subject, options.blocks)
    ffn = subject.model.blocks[number - 1].ffn
    x, y, readout = _trace(subject, number, token)
    B = _tensor(ffn, x, y)
    Q = torch.tensordot(readout, B, dims=1)
    values, vectors = polynomial.directions_of(Q, len(Q))
    counts = [count for count in _KEPT if count < x.shape[-1]]
    shown = values[: options.directions].tolist()
    yield "block", str(number)
    yield "left out", "later blocks, and the norm's changes of scale"
    yield "largest eigenvalues", " ".join(f"{value:+.3g}" for value in shown)

    n_searched = max(_SEARCHED, len(subject.tokens) - 1)
    longer = replace(subject, tokens=capped(subject.data.splits[options.split], n_searched))
    top_terms = []  # what each of the shown directions adds, at each place
    errors = []  # what the FFN really adds, minus what its top 0, 1, 4 ... directions add

    def record(ffn: nn.Module, args: tuple[Tensor], output: Tensor) -> None:
        terms = polynomial.terms(_with_one(args[0].cpu()), values, vectors)  # (place, direction)
        top_terms.append(terms[:, : len(shown)].clone())
        added = output.cpu().flatten(0, -2) @ readout
        estimates = [terms[:, :count].sum(1) for count in [0, *counts, len(values)]]
        errors.append(added - torch.stack(estimates))

    with ffn.register_forward_hook(record):
        _loss(longer)
    is_next = torch.from_numpy(longer.tokens[1:] == token)
    usually = f"at {is_next.float().mean():.1%} of {len(is_next):,} places"
    yield f"{_quoted(options.token)} comes next", usually
    for n, term in enumerate(torch.cat(top_terms).T, start=1):
        yield from _describe(longer, f"direction {n}", term, is_next)
    variance, *left_over = torch.cat(errors, dim=1).var(1, correction=0)
    names = [f"the top {count}" for count in counts] + ["all"]
    for name, rest in zip(names, left_over):
        yield f"variance explained by {name}", f"{1 - rest / variance:.1%}"

    losses = _losses_with_few_directions(subject, number, B, counts)
    for count, loss in losses.items():
        yield f"loss with the top {count} for each output", f"{loss:.4f}"
    if options.plot:
        title = f"Block {number}'s FFN, and the next token {options.token!r}"
        _plot(options.plot, title, values, losses, subject.baseline)


def _token_id(tokenizer: Tokenizer, text: str) -> int:
    if tokenizer.unknown(text):
        raise ValueError(f"{text!r} is not in its vocabulary")
    ids = tokenizer.encode(text).tolist()
    if len(ids) != 1:
        first = tokenizer.decode(ids[:1])
        raise ValueError(f"--token needs one token, and {text!r} is {len(ids)}; try {first!r}")
    return ids[0]


def _block_number(subject: Subject, blocks: list[int] | None) -> int:
    """The one that was asked for, or the last that has an FFN."""
    ffns = subject.ffns(blocks)
    if not ffns:
        raise ValueError("there is no FFN in these blocks")
    return max(ffns)


def _trace(subject: Subject, number: int, token: int) -> tuple[Tensor, Tensor, Tensor]:
    """The FFN's inputs and outputs in the first window, and its readout: how much each of its
    outputs raises the token's logit above the mean logit, without the help of later blocks.

    The readout is a mean gradient. So it takes in whatever lies between the FFN and the head, such
    as a gain, a pyramid's merging of cells, and any kind of norm.
    """
    model = subject.model
    seen = []

    def record(ffn: nn.Module, args: tuple[Tensor], output: Tensor) -> Tensor:
        output = output.detach().requires_grad_()
        seen.append((args[0], output))
        return output

    window = subject.tokens[:-1][: model.config.block_size].astype(np.int64)
    ids = torch.from_numpy(window).to(next(model.parameters()).device)
    with ExitStack() as hooks:
        hooks.enter_context(model.blocks[number - 1].ffn.register_forward_hook(record))
        for later in model.blocks[number:]:  # each hands on its input as it is
            hooks.enter_context(later.register_forward_hook(lambda _, args, output: args[0]))
        logits = model(ids[None])[0]  # (place, token)
    if len(seen) != 1:
        raise ValueError(f"the model must run this FFN once for a token, not {len(seen)} times")
    x, y = seen[0]
    lead = logits[:, token] - logits.mean(-1)  # raising every logit alike changes no probability
    (gradient,) = torch.autograd.grad(lead.mean(), y)
    return x[0].cpu(), y[0].detach().cpu(), gradient[0].sum(0).cpu()


def _tensor(ffn: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    """B, over the FFN's inputs and a constant 1. It is refused unless x and y show degree two."""
    device = next(ffn.parameters()).device

    def layer(tokens: Tensor) -> Tensor:
        # Each token is a sequence of its own, so a layer that reads its neighbours fails the test.
        return ffn(tokens[:, None].to(device))[:, 0].cpu()

    width = x.shape[-1]
    if not polynomial.has_degree_two(layer, x, y):
        raise ValueError("its FFN is not a polynomial of degree two in a token's own features")
    if width > _WIDEST:
        raise ValueError(f"its FFN is {width:,} wide, and the limit is {_WIDEST:,}")
    return polynomial.tensor_of(polynomial.with_constant(layer, width), width + 1)


def _with_one(x: Tensor) -> Tensor:
    """(..., width) -> (tokens, width + 1), as B reads them."""
    return F.pad(x.flatten(0, -2), (0, 1), value=1.0)


def _loss(subject: Subject) -> float:
    window = subject.model.config.block_size
    scores = score(subject.model, subject.tokens, window, subject.data.tokenizer, _BATCH_TOKENS)
    return scores["bpc"]


def _describe(subject: Subject, name: str, term: Tensor, is_next: Tensor) -> Rows:
    """The places where one direction's term is largest, and whether the token follows there."""
    strongest = term.abs().argsort(descending=True, stable=True)[:_TOP_PLACES]
    hits = f"at {int(is_next[strongest].sum())} of its top {len(strongest)} places"
    yield f"{name}: the token comes next", hits
    tokenizer = subject.data.tokenizer
    for n, place in enumerate(strongest[:_PLACES].tolist(), start=1):
        start = max(place + 1 - _CONTEXT, 0)
        before = tokenizer.decode(subject.tokens[start : place + 1])[-_CONTEXT:]
        after = tokenizer.decode([subject.tokens[place + 1]])
        yield f"{name}, place {n}", f"{term[place]:+.2f} at {_quoted(before)} → {_quoted(after)}"


def _quoted(text: str) -> str:
    return '"' + text.replace("\n", "↵") + '"'


class _FewDirections(nn.Module):
    """Stands in for an FFN. Each output is the sum of the terms of its first `count` directions."""

    def __init__(self, by_output: list[tuple[Tensor, Tensor]], count: int) -> None:
        super().__init__()
        self.count = count
        self.values = nn.Buffer(torch.cat([values[:count] for values, _ in by_output]))
        self.vectors = nn.Buffer(torch.cat([vectors[:count] for _, vectors in by_output]))

    def forward(self, x: Tensor) -> Tensor:
        terms = polynomial.terms(_with_one(x), self.values, self.vectors)
        return terms.view(*x.shape, self.count).sum(-1)


def _losses_with_few_directions(
    subject: Subject, number: int, B: Tensor, counts: list[int]
) -> dict[int, float]:
    """The whole model's loss, when each output's matrix B[o] keeps only so many directions."""
    by_output = [polynomial.directions_of(matrix, max(_KEPT)) for matrix in B]
    block = subject.model.blocks[number - 1]
    ffn = block.ffn
    device = next(ffn.parameters()).device
    losses = {}
    for count in [0, *counts]:
        block.ffn = _FewDirections(by_output, count).to(device)
        losses[count] = _loss(subject)
    block.ffn = ffn
    return losses


def _plot(path: Path, title: str, values: Tensor, losses: dict[int, float], full: float) -> None:
    figure = Figure(figsize=(8, 3.2), layout="constrained")
    font = _font_with(title)
    if font is None:  # an escape says more than an empty box
        title = title.encode("ascii", "backslashreplace").decode()
    figure.suptitle(title, parse_math=False, fontproperties=font, fontsize="large")
    spectrum, check = figure.subplots(1, 2)
    shown = values[:32].numpy()
    colours = np.where(shown > 0, COLOURS[2], COLOURS[1])
    spectrum.bar(range(1, len(shown) + 1), shown, color=colours)
    spectrum.set_title("Above zero, a direction raises the logit", fontsize=10)
    tidy(spectrum, "direction", "eigenvalue")
    check.plot([str(count) for count in losses], list(losses.values()), "o-", color=COLOURS[0])
    check.axhline(full, color="0.5", linestyle="--", label="with all directions")
    check.legend()
    check.set_title("The model's loss with fewer directions", fontsize=10)
    tidy(check, "directions kept for each output", "bits per character")
    figure.savefig(path, dpi=130)


def _font_with(text: str) -> FontProperties | None:
    """The usual font if it has every character of `text`, or else any other that has."""
    # The Last Resort font, which comes with matplotlib, draws every character as a box.
    others = [font.fname for font in fontManager.ttflist if "Last Resort" not in font.name]
    for path in [findfont(FontProperties()), *others]:
        if all(get_font(path).get_char_index(ord(character)) for character in text):
            return FontProperties(fname=path)
    return None


PROBES = {"eigen": _eigen}
