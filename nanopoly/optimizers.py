"""What moves the weights, and how fast: AdamW or Muon, under one of three schedules."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from nanopoly.configurator import Config


def learning_rate_at(step: int, config: Config) -> float:
    """The rate of update number `step`, counted from 0."""
    peak = config.learning_rate
    if config.schedule == "one_cycle":
        rising, done = _one_cycle_phase(step, config)
        return _ease(peak / 25, peak, done) if rising else _ease(peak, peak / 25e4, done)
    warmup = config.warmup_iters or 0
    if step < warmup:
        return peak * (step + 1) / (warmup + 1)
    if config.schedule == "constant":
        return peak
    floor = peak / 10 if config.min_lr is None else config.min_lr
    return _ease(peak, floor, (step - warmup) / (config.max_iters - warmup))


def _beta1_at(step: int, config: Config) -> float:
    """Adam's momentum. PyTorch's one-cycle schedule moves it against the rate, so ours does."""
    if config.schedule != "one_cycle":
        return config.beta1
    rising, done = _one_cycle_phase(step, config)
    return _ease(0.95, 0.85, done) if rising else _ease(0.85, 0.95, done)


def _one_cycle_phase(step: int, config: Config) -> tuple[bool, float]:
    """Whether the rate is still rising, and how much of that phase is done."""
    warmup = config.max_iters / 10 if config.warmup_iters is None else config.warmup_iters
    top = max(warmup - 1, 0)
    if step < top:
        return True, step / top
    return False, (step - top) / max(config.max_iters - 1 - top, 1)


def _ease(start: float, end: float, done: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * done)) / 2


def weights(model: nn.Module) -> dict[str, Tensor]:
    """The parameters that are weights by role, and not norms, biases or gains.

    Counting dimensions would not do: a packed triangle has one, and a wrapped triangle two.
    """
    return {
        name: parameter
        for name, parameter in model.named_parameters()
        if name.endswith("weight")
        and "Norm" not in type(model.get_submodule(name.rpartition(".")[0])).__name__
    }


def build_optimizers(model: nn.Module, config: Config) -> list[torch.optim.Optimizer]:
    """AdamW, then Muon if it is asked for. Each step sets the rate of every group."""
    matrices: dict[str, Tensor] = {}
    stacks: dict[str, list[Tensor]] = {}  # a layer may write its proj_in as several Linears
    for name, module in model.get_submodule("blocks").named_modules(prefix="blocks"):
        if isinstance(module, nn.Linear) and config.optimizer == "muon":
            matrices[f"{name}.weight"] = module.weight
            stacks.setdefault(getattr(module, "stacked_in", name), []).append(module.weight)
    rest = {name: p for name, p in model.named_parameters() if name not in matrices}
    decayed = rest if config.decay_all else weights(model)
    groups = [
        dict(params=[p for name, p in rest.items() if name in decayed], decay=True),
        dict(params=[p for name, p in rest.items() if name not in decayed], decay=False),
    ]
    adamw = torch.optim.AdamW(groups, fused=True)
    return [adamw, Muon(matrices.values(), stacks.values())] if matrices else [adamw]


def set_hyperparameters(optimizers: list[torch.optim.Optimizer], step: int, config: Config) -> None:
    """From the config alone, so that a resumed run has no schedule state to restore."""
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            group["lr"] = learning_rate_at(step, config)
            group["weight_decay"] = config.weight_decay if group["decay"] else 0.0
            group["betas"] = _beta1_at(step, config), config.beta2


class Muon(torch.optim.Optimizer):
    """Momentum, with each matrix's update made nearly orthogonal (Jordan et al. 2024).

    The update is scaled to AdamW's size, so that one learning rate serves both. torch.optim.Muon
    does the same in bfloat16, which is several times slower on a CPU without instructions for it.
    Each of `stacks` lists matrices that count as one, above each other; by default each is alone.
    """

    def __init__(self, matrices: Iterable[Tensor], stacks: Iterable[list[Tensor]] = ()) -> None:
        super().__init__(matrices, dict(lr=0.0, weight_decay=0.0, betas=(0.9, None), decay=True))
        self.stacks = list(stacks) or [[weight] for weight in self.param_groups[0]["params"]]

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        rate, momentum = group["lr"], group["betas"][0]
        for stack in self.stacks:
            ahead = {}
            for weight, grad in ((w, w.grad) for w in stack if w.grad is not None):
                average = self.state[weight].setdefault("average", torch.zeros_like(weight))
                average.lerp_(grad, 1 - momentum)
                ahead[weight] = grad.lerp(average, momentum)  # Nesterov's look-ahead
            if ahead:
                update = _orthogonalize(torch.cat(list(ahead.values())))
                for weight, rows in zip(ahead, update.split([len(weight) for weight in ahead])):
                    weight.mul_(1 - rate * group["weight_decay"])
                    weight.sub_(rows, alpha=rate * 0.2 * math.sqrt(max(update.shape)))


def _orthogonalize(x: Tensor) -> Tensor:
    """Push every singular value towards 1, by five Newton-Schulz steps."""
    if x.shape[0] > x.shape[1]:
        return _orthogonalize(x.T).T  # so that x xᵀ is the smaller square
    x = x / x.norm().clamp(min=1e-7)
    for _ in range(5):
        gram = x @ x.T
        x = x.addmm(gram.addmm(gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x
