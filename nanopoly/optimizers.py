"""What moves the weights: AdamW, and Muon for the blocks' matrices."""

import math
import re
from typing import Any

import torch
from torch import Tensor, nn

from nanopoly import guests, roles
from nanopoly.configurator import Config
from nanopoly.models import BUILT_IN


def build_optimizers(model: nn.Module, config: Config) -> list[torch.optim.Optimizer]:
    """AdamW, and then Muon if it is asked for. The loop sets their learning rates and momenta."""
    stacks = [stack for _, stack in roles.stacks(model)] if config.optimizer == "muon" else []
    in_stacks = {p for stack in stacks for p in stack.axes}
    for_muon = [p for p in model.parameters() if p in in_stacks]
    for_adamw = [p for p in model.parameters() if p not in in_stacks]

    decayed = set(for_adamw if config.decay_all else roles.parameters(model).values())
    groups: list[dict[str, Any]] = [
        {"params": [p for p in for_adamw if p in decayed]},
        {"params": [p for p in for_adamw if p not in decayed], "weight_decay": 0.0},
    ]
    fused = not any(p.is_complex() for p in for_adamw)  # the fast kernel takes only real numbers
    adamw = torch.optim.AdamW(groups, weight_decay=config.weight_decay, fused=fused)
    return [adamw, Muon(for_muon, stacks, config.weight_decay)] if stacks else [adamw]


def describe_layers(model: Any, optimizers: list, config: Config) -> list[str]:
    """How each of an FFN's parameters is treated, and any other whose role is unknown.

    The built-in layers of a built-in model need no such list.
    """
    has_guest = any(map(guests.is_guest, guests.specs_of(model.config.ffn)))
    unknown = roles.parameters(model, "unknown")
    if config.model in BUILT_IN and not (has_guest or unknown):
        return []
    names = {p: name for name, p in model.named_parameters() if ".ffn." in name or name in unknown}
    rows = set()
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            treatment = f"{type(optimizer).__name__:6} decay {group['weight_decay']:<5g}"
            for name in [names[p] for p in group["params"] if p in names]:
                role = model.roles[name]
                # One row stands for all the blocks, and for all the experts in a layer.
                short = re.sub(r"^blocks\.\d+\.", "", name)
                short = re.sub(r"\d+(?=\.\w+\.)", "*", short)
                rows.add(f"  {short:32} {role.kind:9} {treatment} initialisation: {role.start}")
    return sorted(rows)


class Muon(torch.optim.Optimizer):
    """Momentum, with each matrix's update made nearly orthogonal (Jordan et al. 2024).

    The update is scaled to the size of AdamW's, so that one learning rate serves both. Torch's own
    Muon does the same in bfloat16, which is several times slower on many CPUs.
    """

    def __init__(self, matrices: list[Any], stacks: list[roles.Stack], weight_decay: float) -> None:
        super().__init__(matrices, dict(lr=0.0, weight_decay=weight_decay, betas=(0.9, None)))
        self.stacks = stacks

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        learning_rate = group["lr"]
        momentum, _ = group["betas"]
        for stack in self.stacks:
            directions = {}
            for weight in stack.axes:
                if weight.grad is None:  # as for an expert that got no tokens
                    continue
                average = self.state[weight].setdefault("average", torch.zeros_like(weight))
                average.lerp_(weight.grad, 1 - momentum)
                directions[weight] = weight.grad.lerp(average, momentum)  # Nesterov's look-ahead
            if not directions:
                continue
            update = _orthogonalize(stack.join(directions))
            step_size = learning_rate * 0.2 * math.sqrt(max(update.shape))
            for weight, part in stack.split(update, directions).items():
                weight.mul_(1 - learning_rate * group["weight_decay"])
                weight.sub_(part, alpha=step_size)


def _orthogonalize(x: Tensor) -> Tensor:
    """Push every singular value towards 1, by five Newton-Schulz steps."""
    if x.shape[0] > x.shape[1]:
        return _orthogonalize(x.T).T  # so that x xᵀ is the smaller of the two squares
    a, b, c = 3.4445, -4.775, 2.0315  # each step maps a singular value s to a s + b s³ + c s⁵
    x = x / x.norm().clamp(min=1e-7)
    for _ in range(5):
        gram = x @ x.T
        polynomial = torch.addmm(gram, gram, gram, beta=b, alpha=c)  # b gram + c gram²
        x = torch.addmm(x, polynomial, x, beta=a)  # a x + polynomial x
    return x
