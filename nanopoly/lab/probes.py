"""The experiments of probe.py: disturb a trained model from outside, and measure what that costs.

`Subject.rise` does the disturbing. Each experiment yields the (label, value) rows of a table.
"""

import itertools
import random
import re
from argparse import Namespace
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property, partial
from statistics import mean
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from nanopoly import paired
from nanopoly.build import Model
from nanopoly.checkpoint import load_model
from nanopoly.configurator import model_file
from nanopoly.dataset import Dataset
from nanopoly.few_bits import round_to_grid, round_values, round_with_best_clip
from nanopoly.integer import IntegerGPT
from nanopoly.lab import counts
from nanopoly.lab.tables import plus_minus
from nanopoly.roles import parameters
from nanopoly.scoring import score, token_losses

_Rows = Iterator[tuple[str, str]]
_Change = Callable[[Tensor], Tensor]
_DRAWS = 3  # whatever is random is the mean of this many tries


@dataclass
class Subject:
    """A checkpoint's model, with the tokens that it is scored on."""

    checkpoint: dict[str, Any]
    model: Model
    data: Dataset
    tokens: np.ndarray

    @cached_property
    def baseline(self) -> float:
        return self.loss(self.model)

    def loss(self, model: Model) -> float:
        """In bits per character, the page's unit."""
        return score(model, self.tokens, model.config.block_size, self.data.tokenizer)["bpc"]

    def ffns(self, blocks: list[int] | None = None) -> dict[int, Any]:
        """The feed-forward layers by block, counted from 1 as the page does."""
        numbered = dict(enumerate((block.ffn for block in self.model.blocks), start=1))
        if stray := [number for number in blocks or [] if number not in numbered]:
            raise ValueError(f"there is no block {stray[0]}; they run from 1 to {len(numbered)}")
        return {n: numbered[n] for n in blocks or numbered if numbered[n] is not None}

    @torch.no_grad()
    def rise(
        self,
        values: Mapping[Tensor, Tensor] | None = None,
        inputs: Mapping[nn.Module, _Change] | None = None,
        outputs: Mapping[nn.Module, _Change] | None = None,
    ) -> float:
        """How far the loss rises with new values in some tensors, and with some modules' inputs
        or outputs changed. The model is put back afterwards."""
        baseline = self.baseline
        with ExitStack() as undo:
            for tensor, value in (values or {}).items():
                undo.callback(tensor.copy_, tensor.clone())
                tensor.copy_(value)
            for module, change in (inputs or {}).items():
                undo.enter_context(_before(module, change))
            for module, change in (outputs or {}).items():
                undo.enter_context(_after(module, change))
            return self.loss(self.model) - baseline

    def mean_squares(self, inputs: list[nn.Module], outputs: list[nn.Module]) -> list[Tensor]:
        """The mean square of each feature, at these modules' inputs and then at those outputs."""
        totals: list[Any] = [0.0] * (len(inputs) + len(outputs))

        def watch(index: int, x: Tensor) -> Tensor:
            totals[index] += x.reshape(-1, x.shape[-1]).square().sum(0)
            return x

        watchers = [partial(watch, index) for index in range(len(totals))]
        self.rise(None, dict(zip(inputs, watchers)), dict(zip(outputs, watchers[len(inputs) :])))
        return [total / (len(self.tokens) - 1) for total in totals]


def _before(module: nn.Module, change: _Change) -> Any:
    return module.register_forward_pre_hook(lambda _, args: change(args[0]))


def _after(module: nn.Module, change: _Change) -> Any:
    return module.register_forward_hook(lambda _, args, output: change(output))


def _zeroing(features: Tensor) -> _Change:
    """Switch off these entries of the last axis."""
    return lambda x: x.index_fill(-1, features.to(x.device), 0)


def _pmi(subject: Subject, options: Namespace) -> _Rows:
    """Nats by the PMI of (previous token, token), with 95% intervals over the text, not seeds."""
    first, block_size = options.first, subject.model.config.block_size
    if first.data.fingerprint != subject.data.fingerprint:
        raise ValueError("its dataset is not the first folder's, so their tokens do not pair up")
    tokens, table = first.tokens, subject.data.pmi()
    losses, bins = token_losses(subject.model, tokens, block_size), table.bins(tokens)
    windows = np.arange(len(losses)) // block_size
    edges = itertools.pairwise(f"{edge:.2f}" for edge in (-np.inf, *table.edges, np.inf))
    slices = {f"bin {n + 1}, PMI {low} to {high}": bins == n for n, (low, high) in enumerate(edges)}
    slices |= {"unseen pairs": bins < 0, "all": np.full(len(bins), True)}
    if subject is not first:
        gaps = losses - token_losses(first.model, tokens, first.model.config.block_size)

    def interval(values: np.ndarray, chosen: np.ndarray, sign: str) -> str:
        return plus_minus(*paired.grouped_mean_and_margin(values[chosen], windows[chosen]), sign)

    for name, chosen in slices.items():
        cell = interval(losses, chosen, sign="") if chosen.any() else "-"
        if chosen.any() and subject is not first:
            cell += f" ({interval(gaps, chosen, sign='+')} on the first)"
        yield f"{name}: {chosen.sum():,} tokens", cell


def _round(subject: Subject, options: Namespace) -> _Rows:
    """The rise in bits per character when weights or activations are rounded after training."""
    every, ffns = list(parameters(subject.model).values()), subject.ffns(options.blocks).values()

    def in_layers(*kinds: str) -> list[Tensor]:
        layers = [f"blocks.{n - 1}.ffn." for n in subject.ffns(options.blocks)]
        return [p for at in layers for p in parameters(subject.model, *kinds, within=at).values()]

    in_ffns, roles = in_layers(), {"input projections": in_layers("proj_in")}
    roles |= {"own weights": in_layers("weight"), "output projections": in_layers("proj_out")}

    def rounded_to(weight: Tensor, bits: int) -> Tensor:
        if options.clip == "max" and bits > 1:
            return round_to_grid(weight, bits, weight.abs().max())
        return round_with_best_clip(weight, bits)

    def cost(bits: dict[Tensor, int], among: list[Tensor], where: str) -> str:
        rise = subject.rise({w: rounded_to(w, b) for w, b in bits.items()})
        stored = sum(w.numel() * bits.get(w, 32) for w in among)
        return f"{rise:+.4f} ({stored:,} bits in {where})"

    for b in options.bits:
        yield f"{b} bits: all weights", cost(dict.fromkeys(every, b), every, "all")
        for role, chosen in ({"FFN weights": in_ffns} | roles).items():
            if chosen:
                yield f"{b} bits: {role}", cost(dict.fromkeys(chosen, b), in_ffns, "FFNs")
        if roles["input projections"] and b < 8:
            mixed = dict.fromkeys(in_ffns, b) | dict.fromkeys(roles["input projections"], 8)
            yield f"{b} bits: FFN weights, input projections at 8", cost(mixed, in_ffns, "FFNs")
        if b > 1:
            rounding = dict.fromkeys(_norms(subject), partial(round_values, bits=b))
            yield f"{b} bits: activations", f"{subject.rise(outputs=rounding):+.4f}"

    by_ring = {f.proj_out.weight: _by_weight(f, f.rings) for f in ffns if hasattr(f, "rings")}
    ringed = {weight: rings for weight, rings in by_ring.items() if rings is not None}
    for plan in [(3, 3, 3), (4, 3, 2), (2, 3, 4)] if ringed else []:
        rounded, stored = {}, 0
        for weight, rings in ringed.items():
            flat = weight.detach().flatten().clone()
            for third, b in zip(rings.flatten().argsort(stable=True).tensor_split(3), plan):
                flat[third], stored = rounded_to(flat[third], b), stored + b * len(third)
            rounded[weight] = flat.view_as(weight)
        label = "output projections, centre to edge in thirds: {}, {}, {} bits".format(*plan)
        yield label, f"{subject.rise(rounded):+.4f} ({stored:,} bits in them)"


def _norms(subject: Subject) -> list[nn.Module]:
    """Their outputs are what attention, the FFNs and the head read."""
    return [module for module in subject.model.modules() if isinstance(module, nn.LayerNorm)]


def _by_weight(ffn: Any, places: Tensor) -> Tensor | None:
    """From the ring or line of each of proj_out's inputs to that of each of its weights."""
    weight = ffn.proj_out.weight
    if weight.shape[1] == len(places):
        return places.expand_as(weight)
    by_cell = places.view(-1, weight.shape[1])  # the pyramid's hex layer has a small map a cell
    if len(weight) % len(by_cell):  # one map shared by all the cells belongs to no ring
        return None
    return by_cell.repeat_interleave(len(weight) // len(by_cell), dim=0)


def _noise(subject: Subject, options: Namespace) -> _Rows:
    """The rise in bits per character under noise."""
    every, size = parameters(subject.model).values(), options.weight_noise

    def noisy(x: Tensor) -> Tensor:
        return x + options.value_noise * x.std(-1, keepdim=True) * torch.randn_like(x)

    def dropped(x: Tensor) -> Tensor:
        gain = 1 / (1 - options.drop) if options.rescale and options.drop < 1 else 1
        return gain * x * (torch.rand_like(x) >= options.drop)

    def rise(change: _Change) -> str:
        changes = dict.fromkeys(_norms(subject), change)
        return f"{mean(subject.rise(outputs=changes) for _ in range(_DRAWS)):+.4f}"

    draws = ({w: w * (1 + size * torch.randn_like(w)) for w in every} for _ in range(_DRAWS))
    yield f"weights times 1 + {size:g} ε", f"{mean(map(subject.rise, draws)):+.4f}"
    yield f"values plus {options.value_noise:g} σ ε", rise(noisy)
    yield f"{options.drop:.0%} of values dropped", rise(dropped)


def _ablate(subject: Subject, options: Namespace) -> _Rows:
    """The rise in bits per character with parts switched off, then how loud each FFN is."""
    ffns = subject.ffns(options.blocks)
    if not ffns:
        raise ValueError("there is no FFN in these blocks")
    groups = [[n] for n in ffns] + [list(ffns)] * (len(ffns) > 1)
    for group in groups:
        rise = subject.rise(outputs={ffns[n]: torch.zeros_like for n in group})
        yield f"FFN off in block {', '.join(map(str, group))}", f"{rise:+.4f}"
    swept = [ffn for ffn in ffns.values() if getattr(ffn, "sweeps", 1) > 1]
    for s in range(max((ffn.sweeps for ffn in swept), default=0)):
        inputs = {ffn: torch.arange(ffn.proj_out.in_features) for ffn in swept}  # head, sweep, line
        off = {f.proj_out: _zeroing(at[at // f.side % f.sweeps == s]) for f, at in inputs.items()}
        yield f"sweep {s + 1} off", f"{subject.rise(inputs=off):+.4f}"
        louder = {ffn: partial(torch.mul, other=ffn.sweeps / (ffn.sweeps - 1)) for ffn in swept}
        yield f"the others make up for sweep {s + 1}", f"{subject.rise(None, off, louder):+.4f}"

    blocks = {n: subject.model.blocks[n - 1] for n in ffns}
    squares = subject.mean_squares([block.ffn_norm for block in blocks.values()], [*ffns.values()])
    for (n, block), stream, output in zip(blocks.items(), squares, squares[len(ffns) :]):
        gain = 1.0 if block.gain is None else block.gain
        if block.gain is not None and block.gain.dim():
            yield f"gains in block {n} (RMS)", f"{block.gain.square().mean().sqrt():.4f}"
        elif block.gain is not None:
            yield f"gain in block {n}", f"{block.gain.item():.4f}"
        size = ((gain**2 * output).mean() / stream.mean()).sqrt()
        yield f"FFN output / residual stream in block {n} (RMS)", f"{size:.4f}"


def _trim(subject: Subject, options: Namespace) -> _Rows:
    """The rise in bits per character with outputs dropped, then their size by ring or line."""
    ffns = subject.ffns(options.blocks).values()
    rings = {ffn: ffn.rings for ffn in ffns if hasattr(ffn, "rings")}
    fan_ins = {ffn: ffn.fan_in for ffn in ffns if ffn not in rings and hasattr(ffn, "fan_in")}
    lines = {ffn: length for ffn, length in fan_ins.items() if length.min() < length.max()}
    sizes = {ffn: len(places) for ffn, places in (rings | lines).items()}
    hidden = list(_trim_hidden_state(subject, options.blocks))
    if not rings and not lines and not hidden:
        raise ValueError("only hexagons have rings, and only open triangles long and short lines")

    def cost(dropped: dict[Any, Tensor]) -> float:
        return subject.rise(inputs={ffn.proj_out: _zeroing(at) for ffn, at in dropped.items()})

    def drawn_like(dropped: dict[Any, Tensor]) -> dict[Any, Tensor]:
        return {ffn: torch.randperm(sizes[ffn])[: len(at)] for ffn, at in dropped.items()}

    def against_random(dropped: dict[Any, Tensor]) -> str:
        by_lot = mean(cost(drawn_like(dropped)) for _ in range(_DRAWS))
        share = sum(map(len, dropped.values())) / sum(sizes[ffn] for ffn in dropped)
        return f"{cost(dropped):+.4f} (a random {share:.0%}: {by_lot:+.4f})"

    for depth in range(1, min([3, *(int(r.max()) for r in rings.values())]) + 1) if rings else []:
        outer = {ffn: (r > r.max() - depth).nonzero()[:, 0] for ffn, r in rings.items()}
        yield f"outer rings dropped: {depth}", against_random(outer)
    for share, longest in itertools.product((0.1, 0.2, 0.3), (True, False)) if lines else []:
        order = {ffn: x.argsort(descending=longest, stable=True) for ffn, x in lines.items()}
        ends = {ffn: order[ffn][: round(share * sizes[ffn])] for ffn in lines}
        yield f"{'longest' if longest else 'shortest'} {share:.0%} of lines", against_random(ends)

    quarters = {ffn: (length - 1) * 4 // length.max() + 1 for ffn, length in lines.items()}
    yield from _sizes(subject, rings, "ring {}")
    yield from _sizes(subject, quarters, "lines in length quarter {}")
    yield from hidden


def _trim_hidden_state(subject: Subject, chosen: list[int] | None) -> _Rows:
    """Zero the outer ring of what leaves each level of a pyramid, against as many random cells."""
    if not hasattr(subject.model.config, "levels"):
        return
    levels, n_layer = model_file("pyramid")._levels(subject.model.config), len(subject.model.blocks)
    ends = {i * len(levels) // n_layer: i + 1 for i in range(n_layer)}  # each level's last block
    for (radius, channels), n in zip(levels, ends.values()):
        if radius and (not chosen or n in chosen):
            cells = model_file("pyramid")._hexagon(radius)
            rim = torch.tensor([max(abs(q), abs(r), abs(q + r)) == radius for q, r in cells])
            block = subject.model.blocks[n - 1]
            masks = [rim, *(rim[torch.randperm(len(rim))] for _ in range(_DRAWS))]
            changes = [_zeroing(mask.repeat_interleave(channels).nonzero()[:, 0]) for mask in masks]
            outer, *others = (subject.rise(outputs={block: change}) for change in changes)
            cell = f"{outer:+.4f} (a random {rim.float().mean():.0%}: {mean(others):+.4f})"
            yield f"hidden state's outer ring, after block {n}", cell


def _sizes(subject: Subject, places: dict[Any, Tensor], label: str) -> _Rows:
    """The RMS of what proj_out reads, and of its weights, in each ring or class of lines."""
    if not places:
        return
    activations = torch.cat(subject.mean_squares([ffn.proj_out for ffn in places], []))
    by_input = torch.cat(list(places.values()))
    by_weight = [(ffn.proj_out.weight, _by_weight(ffn, at)) for ffn, at in places.items()]
    for place in by_input.unique().tolist():
        own = [weight[at == place] for weight, at in by_weight if at is not None]
        cell = f"activations {activations[by_input == place].mean().sqrt():.4f}"
        cell += f", weights {torch.cat(own).square().mean().sqrt():.4f}" if own else ""
        yield label.format(place) + " (RMS)", cell


def _states(subject: Subject, options: Namespace) -> _Rows:
    """The rise in bits per character in each state of training, and in states never seen."""
    ffns, stored = subject.ffns(options.blocks), subject.checkpoint["config"]
    specs = stored["model_args"]["ffn"]
    specs = specs if isinstance(specs, list) else [specs] * len(subject.model.blocks)
    specs = [{"kind": spec} if isinstance(spec, str) else spec for spec in specs]
    changing = {n: ffn.states for n, ffn in ffns.items() if getattr(ffn, "n_states", 1) > 1}
    shifting = [n for n in ffns if type(ffns[n]).__name__ in ("Matrix", "Local")]
    queens = [ffn.states for ffn in ffns.values() if type(ffn).__name__ == "Queens"]
    if not (changing or shifting or queens):
        raise ValueError("none of its layers changes with the step, or has offsets or queens")

    n_states = max((len(states.table) for states in changing.values()), default=0)
    for k in range(min(n_states, 4 if queens else 12)):  # a queens pool has hundreds
        state = {states.now: states.table[k % len(states.table)] for states in changing.values()}
        yield f"trained state {k + 1}", f"{subject.rise(state):+.4f}"

    # Shift the layers that were trained with shifts; if none was, the first two, as the page does.
    if not options.blocks:
        shifting = [n for n in shifting if n in changing] or shifting[:2]
    seen = [offset for n in shifting for offset in ffns[n].states.table.tolist()]
    unseen = [shift for shift in ([1, 0], [0, 1], [1, 1], [2, 2], [3, 1]) if shift not in seen]
    for x, y in unseen if shifting else []:
        shift = {"offsets": [[x, y]]}
        moved = [spec | shift if n in shifting else spec for n, spec in enumerate(specs, start=1)]
        config = stored | {"model_args": stored["model_args"] | {"ffn": moved}}
        checkpoint = subject.checkpoint | {"config": config}
        model, _ = load_model(checkpoint, options.device, options.ffn_file)
        label = f"unseen shift ({x}, {y}) in block {', '.join(map(str, shifting))}"
        yield label, f"{subject.loss(model) - subject.baseline:+.4f}"

    new = zip(*(_unseen_placements(states.table) for states in queens))
    for k, placements in enumerate(itertools.islice(new, 3), start=1):
        state = {states.now: placement for states, placement in zip(queens, placements)}
        yield f"unseen queens placement {k}", f"{subject.rise(state):+.4f}"


def _unseen_placements(pool: Tensor) -> Iterator[Tensor]:
    """Mirror images of a placement are placements too; these are the ones outside the pool."""
    seen = pool.tolist()
    for p in pool:
        for image in (p.flip(0), len(p) - 1 - p, p.argsort()):
            if image.tolist() not in seen:
                seen.append(image.tolist())
                yield image


def _arithmetic(subject: Subject, options: Namespace) -> _Rows:
    """Exact answers by greedy decoding, on problems that the training split does not hold."""
    tokenizer, problem = subject.data.tokenizer, re.compile(r"^(\d+[+*]\d+=)(\d+)\n", re.MULTILINE)
    answers = dict(problem.findall(tokenizer.decode(subject.tokens)))
    if answers:
        trained = dict(problem.findall(tokenizer.decode(subject.data.splits["train"])))
        answers = {question: answers[question] for question in answers if question not in trained}
    if not answers:
        raise ValueError("its text has no unseen lines such as 12+34=46; train on arithmetic_lite")

    def is_right(question: str) -> bool:
        prompt, wanted = tokenizer.encode("\n" + question).tolist(), answers[question] + "\n"
        return tokenizer.decode(_greedy(subject.model, prompt, len(wanted))).startswith(wanted)

    right = {question: is_right(question) for question in answers}
    for name, signs in [("addition", "+"), ("multiplication", "*"), ("all", "+*")]:
        if marks := [right[question] for question in right if set(signs) & set(question)]:
            yield name, f"{mean(marks):.1%} ({sum(marks)} of {len(marks)})"

    digits = max(len(n) for question in answers | trained for n in re.findall(r"\d+", question))
    dice = random.Random(0)
    pairs = [[dice.randrange(10**digits, 10 ** (digits + 1)) for _ in "ab"] for _ in range(100)]
    for name, sign in [("addition", "+"), ("multiplication", "*")]:
        larger = {f"{a}{sign}{b}=": str(a + b if sign == "+" else a * b) for a, b in pairs}
        answers |= larger
        marks = [not tokenizer.unknown(question) and is_right(question) for question in larger]
        yield f"{digits + 1}-digit {name}", f"{mean(marks):.1%} ({sum(marks)} of {len(marks)})"


def _greedy(model: Model, prompt: list[int], n_tokens: int) -> list[int]:
    ids = torch.tensor([prompt], device=model.head.weight.device)
    for _ in range(n_tokens):
        ids = torch.cat([ids, model(ids[:, -model.config.block_size :])[:, -1:].argmax(-1)], 1)
    return ids[0, len(prompt) :].tolist()


def _integer(subject: Subject, options: Namespace) -> _Rows:
    """The rise in bits per character when the forward pass has only whole numbers."""
    model = IntegerGPT(subject.model, subject.checkpoint["config"])
    yield "integers only", f"{subject.loss(model) - subject.baseline:+.4f}"


def _counts(subject: Subject, options: Namespace) -> _Rows:
    """The run's loss, beside that of a table of counts from its training text (Kneser-Ney)."""
    window, size = subject.model.config.block_size, len(subject.data.tokenizer.tokens)
    train = subject.data.splits["train"][: counts.MOST_TOKENS]
    context = counts.best_context(train, subject.data.splits["val"], size, window)
    table = counts.chances(train, subject.tokens, size, context)
    own = score(subject.model, subject.tokens, window, subject.data.tokenizer)
    for label, nats in {
        "the run": own["loss"],
        "counting, in the same windows": counts.loss(table, context, window),
        "counting, with no windows": counts.loss(table, context, len(subject.tokens)),
    }.items():
        yield label, f"{nats:.4f} nats, {nats * own['bpc'] / own['loss']:.4f} bits per character"
    yield "tokens of context", str(context)
    yield "tokens counted", f"the first {len(train):,} of {len(subject.data.splits['train']):,}"


_ALL = _counts, _pmi, _round, _noise, _ablate, _trim, _states, _arithmetic, _integer
PROBES = {probe.__name__.removeprefix("_"): probe for probe in _ALL}
