"""Each parameter's role, which decides its optimizer, its weight decay and its rounding.

    proj_in, proj_out   the matrices that read an FFN's input, and those that write its output
    matrix              any other matrix: attention's, a router, a gate, the head
    embedding           a table of tokens or positions
    weight              a shape's own weights, or a convolution's
    gain                a norm's scale, a bias, or any other loose number
    unknown             a tensor of several dimensions that is none of these

Types and names give most roles. For the rest, tracing.py runs the layer and watches.
"""

import math
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from nanopoly import tracing

MATRICES = "proj_in", "proj_out", "matrix"


@dataclass
class Role:
    kind: str
    axis: int = 1  # of a matrix, the axis that meets its input; of a proj_out, its output
    start: str = "its own"  # whose initialisation it has: "its own" or "the model's"


def parameters(model: Any, *kinds: str, within: str = "") -> dict[str, Tensor]:
    """The parameters that have one of these roles. By default, all but the gains."""
    kinds = kinds or (*MATRICES, "embedding", "weight", "unknown")
    return {
        name: p
        for name, p in model.named_parameters()
        if name.startswith(within) and model.roles[name].kind in kinds
    }


def ffn_block(name: str) -> int | None:
    """The number of the block whose FFN holds this parameter or module, if any does."""
    match = re.match(r"blocks\.(\d+)\.ffn\.", name)
    return int(match[1]) if match else None


def is_linear(module: nn.Module, name: str) -> bool:
    """Whether this parameter is the matrix of an nn.Linear."""
    return name.rpartition(".")[2] == "weight" and isinstance(_owner(module, name), nn.Linear)


# ---- Finding the roles ----


def declared_roles(model: nn.Module) -> dict[str, Role]:
    """What types and names say."""
    return {name: _declared_role(model, name) for name, _ in model.named_parameters()}


def _declared_role(model: nn.Module, name: str) -> Role:
    owner = _owner(model, name)
    if is_linear(model, name):
        kind = None if ffn_block(name) is None else _named_projection(name)
        return Role(kind or "matrix", axis=0 if kind == "proj_out" else 1)
    if isinstance(owner, nn.Embedding | nn.EmbeddingBag):
        return Role("embedding")
    # A norm's scale is called weight too. A shape's own weights lie beside its projections.
    is_shape = hasattr(owner, "proj_out")
    if name.endswith("weight") and (is_shape or model.get_parameter(name).dim() > 1):
        return Role("weight")
    return Role("gain")


def find_roles(model: Any, inputs: dict[int, Tensor]) -> dict[str, Role]:
    """`inputs` has a random input for each block that has an FFN."""
    roles = declared_roles(model)
    for name, p in model.named_parameters():
        is_named_gain = name.endswith(("bias", "gain", "shares"))  # look_back's shares are gains
        is_matrix_like = p.requires_grad and tracing.is_matrix_like(p)
        if roles[name].kind == "gain" and is_matrix_like and not is_named_gain:
            roles[name] = Role("unknown")
    for number, x in inputs.items():
        prefix = f"blocks.{number}.ffn."
        own = {name.removeprefix(prefix): roles[name] for name in roles if name.startswith(prefix)}
        for name, role in _traced_roles(model.blocks[number].ffn, own, x).items():
            roles[prefix + name] = role
    return roles


def _traced_roles(layer: nn.Module, declared: dict[str, Role], x: Tensor) -> dict[str, Role]:
    """The roles of the layer's matrices that their names leave open."""
    undecided = {
        name: layer.get_parameter(name)
        for name, role in declared.items()
        if role.kind in ("matrix", "unknown") or _may_be_a_matrix(layer, name, role)
    }
    if not undecided:
        return {}
    trace = tracing.trace(layer, x)
    # A gate both reads and writes, so it is neither projection.
    readers = (undecided.keys() & trace.reads.keys()) - trace.writes.keys()
    writers = (undecided.keys() & trace.writes.keys()) - trace.reads.keys()

    named_outputs = {name for name in declared if _named_projection(name) == "proj_out"}
    if not (writers and tracing.is_linear_in(layer, writers | named_outputs, x)):
        writers = set()  # as in a product of two branches, which could not both start at zero
    if not (writers or named_outputs):
        readers = set()
    # A router reads the input too, but is far smaller than the matrices that make the features.
    largest = max((layer.get_parameter(name).numel() for name in trace.reads), default=0)
    readers = {name for name in readers if 2 * undecided[name].numel() >= largest}

    roles = {}
    for name, p in undecided.items():
        named = _named_projection(name)
        if name in writers:
            roles[name] = Role("proj_out", trace.writes[name])
        elif name in readers:
            roles[name] = Role("proj_in", trace.reads[name])
        elif named and x.size(-1) in p.shape:
            roles[name] = Role(named, p.shape.index(x.size(-1)))
        elif name in trace.unused:
            roles[name] = Role("unknown")
        elif is_linear(layer, name) or ".parametrizations.weight." in f".{name}":
            roles[name] = Role("matrix")
        elif name in trace.reads and trace.writes.get(name, trace.reads[name]) != trace.reads[name]:
            roles[name] = Role("matrix", trace.reads[name])  # a gate
        elif not isinstance(_owner(layer, name), nn.Conv1d):
            roles[name] = Role("unknown")
    return roles


def _may_be_a_matrix(layer: nn.Module, name: str, role: Role) -> bool:
    """A tensor called weight may be a shape's or a convolution's, but also a hand-made matrix."""
    owner, p = _owner(layer, name), layer.get_parameter(name)
    is_shape = hasattr(owner, "proj_in") and hasattr(owner, "proj_out")
    has_window = math.prod(p.shape[2:]) > 1  # a convolution over one token is a plain matrix
    is_convolution = isinstance(owner, nn.Conv1d | nn.Conv2d) and has_window
    return role.kind == "weight" and tracing.is_matrix_like(p) and not (is_shape or is_convolution)


def _owner(module: nn.Module, name: str) -> nn.Module:
    return module.get_submodule(name.rpartition(".")[0])


def _named_projection(name: str) -> str | None:
    """From a name such as proj_in, proj_in.weight, or experts.0.proj_out.weight."""
    match = re.search(r"(?:^|\.)(proj_in|proj_out)(?:\.\d+)?(?:\.weight)?$", name)
    return match[1] if match else None


# ---- Treating several tensors as one matrix ----


@dataclass
class Stack:
    """Tensors that count as one (outputs, inputs) matrix, as a SwiGLU's gate and value do.

    Initialising and optimising them together makes a layer train alike however it is written.
    """

    axes: dict[Tensor, int]  # each tensor, and its Role's axis
    shared: int  # the whole matrix's axis that all parts share: 1, or 0 for a proj_out

    @property
    def shape(self) -> torch.Size:
        return self.join({p: p for p in self.axes}).shape

    def join(self, values: dict[Tensor, Tensor]) -> Tensor:
        """One matrix, from a value (such as a gradient) for each part."""
        if self.shared == 1:
            rows = [value.movedim(self.axes[p], -1).flatten(0, -2) for p, value in values.items()]
            return torch.cat(rows, dim=0)
        columns = [value.movedim(self.axes[p], 0).flatten(1) for p, value in values.items()]
        return torch.cat(columns, dim=1)

    def split(self, whole: Tensor, parts: Iterable[Tensor]) -> dict[Tensor, Tensor]:
        """The inverse of join."""
        sizes = [p.numel() // whole.size(self.shared) for p in parts]
        pieces = whole.split(sizes, dim=1 - self.shared)
        moved_to = -1 if self.shared == 1 else 0
        values = {}
        for p, piece in zip(parts, pieces):
            moved_shape = p.movedim(self.axes[p], moved_to).shape
            values[p] = piece.reshape(moved_shape).movedim(moved_to, self.axes[p])
        return values

    def like(self, make: Callable[[int, int], Tensor]) -> dict[Tensor, Tensor]:
        """A value for each part, cut from the one new matrix make(outputs, inputs)."""
        return self.split(make(*self.shape), self.axes)


def stacks(model: Any) -> list[tuple[str, Stack]]:
    """The blocks' matrices, each with a name. An FFN's proj_in are one, as are its proj_out."""
    found: dict[tuple[str, int], Stack] = {}
    for name, p in parameters(model, *MATRICES, within="blocks.").items():
        role = model.roles[name]
        if role.kind == "matrix":
            stack_name = name.removesuffix(".weight")
        else:
            stack_name = f"blocks.{ffn_block(name)}.ffn.{role.kind}"
        shared = 0 if role.kind == "proj_out" else 1
        stack = found.setdefault((stack_name, p.size(role.axis)), Stack({}, shared))
        stack.axes[p] = role.axis
    return [(name, stack) for (name, _), stack in found.items()]
