"""Each parameter's role, which decides its start, its optimizer, its decay and its rounding.

    proj_in, proj_out   the matrices that read an FFN's input, and those that write its output
    matrix              any other: attention's, a router, a gate, the head
    embedding           a table of tokens or positions
    weight              a shape's own weights, or a convolution's
    gain                a norm's scale, a bias, or any other loose number

A layer declares proj_in and proj_out by those names. Where it does not, it is watched as it runs.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from graphlib import TopologicalSorter
from typing import Any

import torch
from torch import Tensor, nn

from nanopoly.causality import require_same_shape, same_dice
from nanopoly.scoring import evaluating

MATRICES = "proj_in", "proj_out", "matrix"


@dataclass
class Role:
    kind: str
    axis: int = 1  # of a matrix: the one that meets its input; of a proj_out, its output
    start: str = "its own"


def parameters(model: Any, *kinds: str, within: str = "") -> dict[str, Tensor]:
    """Those that have one of these roles. By default, all but the gains."""
    kinds = kinds or (*MATRICES, "embedding", "weight")
    chosen = ((name, p) for name, p in model.named_parameters() if name.startswith(within))
    return {name: p for name, p in chosen if model.roles[name].kind in kinds}


@dataclass
class Stack:
    """Tensors that count as one (outputs, inputs) matrix, as a SwiGLU's gate and value do."""

    axes: dict[Tensor, int]
    shared: int  # the axis that its parts have in common: 1 for inputs, 0 for a proj_out's outputs

    def join(self, values: dict[Tensor, Tensor]) -> Tensor:
        moved = [value.movedim(self.axes[p], -self.shared) for p, value in values.items()]
        flat = [part.flatten(0, -2) if self.shared else part.flatten(1) for part in moved]
        return torch.cat(flat, 1 - self.shared)

    def like(self, make: Callable[[int, int], Tensor]) -> dict[Tensor, Tensor]:
        """A value for each part, cut from one new matrix: make(outputs, inputs)."""
        return self.split(make(*self.join({p: p for p in self.axes}).shape), self.axes)

    def split(self, whole: Tensor, parts: Any) -> dict[Tensor, Tensor]:
        pieces = whole.split([p.numel() // whole.size(self.shared) for p in parts], 1 - self.shared)
        values = {}
        for p, piece in zip(parts, pieces):  # undo what join() did to each
            moved = p.movedim(self.axes[p], -self.shared)
            values[p] = piece.reshape(moved.shape).movedim(-self.shared, self.axes[p])
        return values


def stacks(model: Any) -> list[tuple[str, Stack]]:
    """The blocks' matrices, each with the name that seeds it."""
    found: dict[tuple[str, int], Stack] = {}
    for name, p in parameters(model, *MATRICES, within="blocks.").items():
        role, layer = model.roles[name], name.partition(".ffn.")[0]
        name = name.removesuffix(".weight") if role.kind == "matrix" else f"{layer}.ffn.{role.kind}"
        stack = found.setdefault((name, p.size(role.axis)), Stack({}, int(role.kind != "proj_out")))
        stack.axes[p] = role.axis
    return [(name, stack) for (name, _), stack in found.items()]


def declared_roles(model: nn.Module) -> dict[str, Role]:
    """What types and names say. A class's name says nothing."""
    roles = {}
    for name, _ in model.named_parameters():
        if is_linear(model, name):
            kind = _named(name) if ".ffn." in name else ""
            roles[name] = Role(kind or "matrix", axis=int(kind != "proj_out"))
        elif isinstance(_owner(model, name), nn.Embedding):
            roles[name] = Role("embedding")
        else:  # of one dimension, it may yet prove a gain: see build.py
            roles[name] = Role("weight" if name.endswith("weight") else "gain")
    return roles


def find_roles(model: Any) -> dict[str, Role]:
    roles = declared_roles(model)
    for number, block in enumerate(model.blocks):
        if block.ffn is not None and not _declares_all(block.ffn):
            with same_dice(torch.device("cpu")), evaluating(block.ffn):
                seen = _watch(block.ffn, block.ffn_norm.weight.numel())
            roles |= {f"blocks.{number}.ffn.{name}": role for name, role in seen.items()}
    return roles


def _declares_all(layer: nn.Module) -> bool:
    wide = {name for name, p in layer.named_parameters() if _is_wide(p)} - {"weight", "bias"}
    are_linear = all(isinstance(getattr(layer, end, None), nn.Linear) for end in MATRICES[:2])
    return are_linear and wide <= {"proj_in.weight", "proj_out.weight"}


def is_linear(module: nn.Module, name: str) -> bool:
    return name.rpartition(".")[2] == "weight" and isinstance(_owner(module, name), nn.Linear)


def _owner(module: nn.Module, name: str) -> nn.Module:
    return module.get_submodule(name.rpartition(".")[0])


def _named(name: str) -> str:
    match = re.search(r"(?:^|\.)(proj_in|proj_out)(?:\.\d+)?(?:\.weight)?$", name)
    return match[1] if match else ""


def _is_wide(p: Tensor) -> bool:
    return p.squeeze().dim() > 1


# ---- Watching a layer that has not declared its parts ----


class _Trial:
    """One pass of a layer, on random weights: those that start at zero would hide what they do."""

    def __init__(self, layer: nn.Module, width: int) -> None:
        torch.manual_seed(0)
        self.layer, self.x = layer, torch.randn(64, 8, width)
        self.values = {}
        for name, p in layer.named_parameters():
            if p.requires_grad:
                drawn = torch.randn_like(p) / width**0.5 if _is_wide(p) else torch.rand_like(p)
                self.values[name] = drawn * (not name.endswith("bias"))
        self.x[..., 0] = 0  # and below, no gradient for output 0: see axis()
        for leaf in (self.x, *self.values.values()):
            leaf.requires_grad_()
        with torch.enable_grad():
            self.y = self.output()
            require_same_shape(f"the FFN {type(layer).__name__}", self.x, self.y)
            self._follow_products()
            (self.x + self.y).backward(torch.randn_like(self.y) * (torch.arange(width) > 0))
        layer.zero_grad()  # a pass that is recomputed reaches the real weights

    def output(self, factor: float = 1, names: Collection[str] = ()) -> Tensor:
        scaled = {name: factor * self.values[name] for name in names}
        with same_dice(self.x.device):
            return torch.func.functional_call(self.layer, self.values | scaled, self.x)

    def _follow_products(self) -> None:
        """Walk autograd's graph from the input to the output, and note the matrices' order."""
        self.after: dict[str, set[str]] = {}  # each matrix, and the matrices that come before it
        self.entangled: set[str] = set()  # those used twice in a row, or normalised by a gain
        names = {p: name for name, p in self.values.items()} | {self.x: "the input"}
        leaves = defaultdict[Any, set](set)  # the names that a node is computed from
        applied = defaultdict[Any, set](set)  # the matrices that the input has met on its way there
        for node, sources in _graph(self.y):
            own = {names.get(getattr(node, "variable", None))} - {None}
            leaves[node] = own.union(*(leaves[source] for source in sources))
            before = set().union(*(applied[source] for source in sources))
            applied[node] = set(before)
            if "the input" not in leaves[node]:
                continue
            for name, has_gain in self._matrices_of(node, [leaves[source] for source in sources]):
                self.after[name] = self.after.get(name, set()) | before
                applied[node].add(name)
                if name in before or has_gain:
                    self.entangled.add(name)

    def _matrices_of(self, node: Any, operands: list[set[str]]) -> Iterator[tuple[str, bool]]:
        """Those that a node multiplies by, and whether a gain goes with each."""
        if not re.search("(?i)(mm|mv|convolution)Back", node.name()):  # also @, linear and einsum
            return
        is_window = "Convolution" in node.name()  # a matrix only if its window is 1 long
        for operand in operands[1:2] if is_window else operands[-2:]:  # without the bias
            for name in () if "the input" in operand else operand:
                p = self.values[name]
                if _is_wide(p) and not (is_window and p[0, 0].numel() > 1):
                    yield name, not all(_is_wide(self.values[other]) for other in operand)

    def is_linear_in(self, names: set[str]) -> bool:
        zero = self.output(0, names)
        errors = (self.output(k, names) - zero - k * (self.y - zero) for k in (2, -1))
        return all(map(self._is_small, errors)) and not torch.equal(self.y, zero)

    def needs(self, names: set[str]) -> bool:
        """Whether these are all the output matrices: without them only a constant is left."""
        used = {name for name, p in self.values.items() if p.grad is not None and p.grad.any()}
        idle = {self.values[name].shape for name in self.values.keys() - used - names}
        if any(self.values[name].shape in idle for name in names):  # an expert had no tokens
            return False
        zero = self.output(0, names)
        return self._is_small(zero - zero[0, 0]) and self.is_linear_in(names)

    def _is_small(self, error: Tensor) -> bool:
        return bool(error.norm() <= 1e-4 * self.y.norm())

    def axis(self, name: str) -> int | None:
        """The one that is as long as the layer is wide. Of two, the one whose slice 0 is idle."""
        p = self.values[name]
        axes = [axis for axis, size in enumerate(p.shape) if size == self.x.size(-1)]
        if len(axes) > 1 and p.grad is not None:
            axes = [axis for axis in axes if not p.grad.select(axis, 0).any()]
        return axes[0] if len(axes) == 1 else None


def _graph(y: Tensor) -> list[tuple[Any, list]]:
    """Each of autograd's nodes behind `y`, with those that it reads, which are listed before it."""
    graph, waiting = dict[Any, list](), [y.grad_fn]
    while waiting:
        if (node := waiting.pop()) and node not in graph:
            graph[node] = [source for source, _ in node.next_functions]
            waiting += graph[node]
    return [(node, graph[node]) for node in TopologicalSorter(graph).static_order() if node]


def _outputs(trial: _Trial, last: set[str], title: str) -> set[str]:
    """The matrices that write the output: those so named, and the `last` if a test bears it out."""
    named = {name for name, p in trial.values.items() if _named(name) == "proj_out" and _is_wide(p)}
    if early := named & (trial.after.keys() - last):
        cause = f"{min(early)} of {title} feeds another matrix"
        raise ValueError(f"{cause}; name only the last proj_out")
    likely = named | {name for name in last - trial.entangled if trial.is_linear_in({name})}
    # A custom autograd Function hides its products from the graph.
    unseen = (n for n in trial.values if n not in trial.after and is_linear(trial.layer, n))
    hidden = any(not torch.equal(trial.y, trial.output(0, [name])) for name in unseen)
    if likely and not hidden and trial.needs(likely):
        return likely
    if not named and (hidden or (last and not last & trial.entangled)):
        raise ValueError(
            f"cannot tell which matrices of {title} write its output; name each of them proj_out, "
            "also inside each expert, and end each bias's name in bias"
        )
    return named


def _watch(layer: nn.Module, width: int) -> dict[str, Role]:
    trial, title, roles = _Trial(layer, width), type(layer).__name__, {}
    feeding = {other for name, before in trial.after.items() for other in before - {name}}
    last = trial.after.keys() - feeding  # the matrices that feed no other
    outputs = _outputs(trial, last, title)
    for name, p in trial.values.items():
        is_first = trial.after.get(name) == set()
        is_input = _named(name) == "proj_in" or (is_first and name not in last)
        kind = "proj_out" if name in outputs else "proj_in" if is_input else "matrix"
        owner, axis = _owner(layer, name), trial.axis(name)
        # A module with a weight and no parts is a home-made Linear, unless it is one of torch's.
        is_leaf = owner is not layer and not list(owner.children())
        is_shape = not is_leaf or owner.__module__.startswith("torch.nn")
        if is_linear(layer, name) or name in trial.entangled - outputs:
            roles[name] = Role(kind, axis=int(kind != "proj_out"))
        elif not _is_wide(p) or name.endswith("bias"):
            continue
        elif kind != "matrix" and axis is not None:
            roles[name] = Role(kind, axis)
        elif kind == "matrix" and is_first and width in p.shape:  # a router or a gate
            roles[name] = Role(kind, p.shape.index(width))
        elif kind != "matrix" or not (name.endswith("weight") and is_shape):
            raise ValueError(
                f"cannot tell what {name} of {title} is; make it an nn.Linear, name it proj_in or "
                "proj_out, or end its name in bias, or in weight if it holds a shape's own weights"
            )
    return roles
