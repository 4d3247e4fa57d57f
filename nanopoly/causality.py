"""A model that reads later tokens would win every comparison, so it is refused."""

import copy
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from nanopoly.hardware import seeded

_ROWS = 2  # of the batch that we try


def check_before_training(model: Any, max_iters: int) -> None:
    """Check the initial weights, and then disturbed ones, since a weight of zero hides a leak."""
    with undone(model):
        refuse_reading_ahead(model, 0)
        for p in model.parameters():
            if p.is_floating_point():
                p.data += 0.1 * torch.randn(p.shape).to(p)
        refuse_reading_ahead(model, max_iters - 1)


def refuse_reading_ahead(model: Any, step: int) -> None:
    """Change the later tokens, and see that no earlier output moves. Ends in set_step(None)."""
    vocab_size, length = model.config.vocab_size, model.config.block_size
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(vocab_size, (_ROWS, length), generator=generator)
    cuts = [cut for cut in sorted({1, length // 2 + 1, length - 1}) if 0 < cut < length]
    watched = {"": model}
    for number, block in enumerate(model.blocks):
        # Behind a gain of zero, a leak in an FFN does not reach the logits, so we watch it too.
        if block.ffn is not None:
            watched[f"blocks.{number}.ffn"] = block.ffn

    for mode in ("training", "evaluation"):
        model.set_step(step if mode == "training" else None)
        before = _calls(model, ids, mode, watched)
        for cut in cuts:
            changed_ids = ids.clone()
            # We change the last row alone. Experts with a limited capacity take the tokens row
            # by row, so one row's late tokens can fairly crowd out the next row's early ones.
            changed_ids[-1, cut:] = (ids[-1, cut:] + 1) % vocab_size
            after = _calls(model, changed_ids, mode, watched)
            if any(_moved(before[name][1], after[name][1], cut) for name in before):
                part = _part_at_fault(model, ids, changed_ids, mode, cut)
                raise ValueError(
                    f"{part} reads ahead in {mode}: its output at one position depends on "
                    "later tokens, so the loss would mean nothing"
                )


def _calls(
    model: Any, ids: Tensor, mode: str, watched: dict[str, nn.Module]
) -> dict[str, tuple[Any, Any]]:
    """Run the model. Returns the input and output of each watched part, in the order of ending."""
    calls = {}

    def note(name: str, part: nn.Module, inputs: tuple, output: Any) -> None:
        x = inputs[0] if inputs else None
        if name.endswith(".ffn") and x is not None and getattr(output, "shape", None) != x.shape:
            rule = f"the FFN {type(part).__name__} must return one tensor, in its input's shape"
            raise ValueError(f"{rule}; a loss of its own goes in self.aux_loss")
        if name == "" and not isinstance(output, Tensor):
            raise ValueError("GPT.forward must return the logits alone; train.py computes the loss")
        calls[name] = _copy(x), _copy(output)

    with ExitStack() as context:
        for name, part in watched.items():
            context.enter_context(part.register_forward_hook(partial(note, name)))
        context.enter_context(undone(model))  # so that every pass starts from the same state
        context.enter_context(_WithoutNoise())
        # Apple's GPUs have no dropout inside attention unless gradients are on.
        context.enter_context(torch.set_grad_enabled(mode == "training"))
        model.train(mode == "training")
        model(ids.to(next(model.parameters()).device))
    return calls


def _copy(value: Any) -> Tensor | None:
    return value.detach().to(torch.float32, copy=True) if isinstance(value, Tensor) else None


class _WithoutNoise(TorchFunctionMode):
    """Switch off dropout and added noise, however a layer calls them.

    In a mixture of experts, later tokens change how many rows each expert gets. That shifts the
    random numbers of the earlier tokens, which tells them nothing but would look like a leak.
    """

    def __torch_function__(
        self, function: Callable, types: Any, args: tuple = (), kwargs: Any = None
    ) -> Any:
        if function in (F.dropout, torch.dropout) and args:
            return args[0]
        result = function(*args, **(kwargs or {}))
        if function in (torch.rand, torch.rand_like, torch.randn, torch.randn_like):
            return torch.full_like(result, 0.5)
        return result


def _moved(before: Tensor, after: Tensor, cut: int, axis: int = 1) -> bool:
    """Whether the two differ before position `cut`."""
    earlier = (after - before).narrow(axis, 0, cut)
    return bool(earlier.abs().max() > 1e-4 * before.abs().max())


def _moved_inside(before: Tensor | None, after: Tensor | None, cut: int, length: int) -> bool:
    """The same for a tensor inside a layer, where the positions may lie along any axis."""
    if before is None or after is None or before.shape != after.shape:
        return False
    if before.shape[:1] == (_ROWS * length,):  # the tokens of all rows, one after another
        before = before.unflatten(0, (_ROWS, length))
        after = after.unflatten(0, (_ROWS, length))
    axes = [axis for axis in range(1, before.dim()) if before.size(axis) == length]
    return bool(axes) and all(_moved(before, after, cut, axis) for axis in axes)


def _part_at_fault(model: Any, ids: Tensor, changed_ids: Tensor, mode: str, cut: int) -> str:
    """The first module whose earlier outputs move although its earlier inputs do not."""
    modules = dict(model.named_modules())
    before = _calls(model, ids, mode, modules)
    after = _calls(model, changed_ids, mode, modules)
    for name in before:
        if name and name in after:
            pairs = zip(before[name], after[name])
            input_moved, output_moved = (_moved_inside(*pair, cut, ids.size(1)) for pair in pairs)
            if output_moved and not input_moved:
                return f"{name} ({type(modules[name]).__name__})"
    return "the model"


# ---- Trying a model out without leaving a trace on it ----


@contextmanager
def undone(model: nn.Module) -> Iterator[None]:
    """Afterwards, the model and the random number generators are exactly as they were.

    That covers weights and buffers, and also plain attributes, since a layer may count its calls.
    """
    tensors = [*model.parameters(), *model.buffers()]
    with ExitStack() as undo:
        undo.enter_context(seeded(0, tensors[0].device))
        for tensor in tensors:
            undo.callback(_restore_values, tensor, tensor.detach().clone())
        for module in model.modules():
            for container in [vars(module), *vars(module).values()]:
                if type(container) in (dict, set, list, deque):
                    undo.callback(_restore_contents, container, copy.copy(container))
        yield


def _restore_values(tensor: Tensor, values: Tensor) -> None:
    if tensor.shape == values.shape:
        tensor.data.copy_(values)
    else:  # a buffer that the layer resized, such as a cache
        tensor.data = values


def _restore_contents(container: Any, contents: Any) -> None:
    container.clear()
    if isinstance(container, list | deque):
        container.extend(contents)
    else:
        container.update(contents)
