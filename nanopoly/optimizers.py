"""What moves the weights: AdamW, and Muon for the blocks' matrices."""

import math
import re
from typing import Any

import torch
from torch import Tensor, nn

from nanopoly import roles
from nanopoly.configurator import Config


def build_optimizers(model: nn.Module, config: Config) -> list[torch.optim.Optimizer]:
    """AdamW, then Muon if it is asked for. The loop sets their rates and momenta."""
    stacks = [stack for _, stack in roles.stacks(model)] if config.optimizer == "muon" else []
    matrices = [p for p in model.parameters() if any(p in stack.axes for stack in stacks)]
    rest = [p for p in model.parameters() if p not in set(matrices)]
    decayed = set(rest if config.decay_all else roles.parameters(model).values())
    with_decay: dict[str, Any] = {"params": [p for p in rest if p in decayed]}
    without = {"params": [p for p in rest if p not in decayed], "weight_decay": 0.0}
    adamw = torch.optim.AdamW([with_decay, without], weight_decay=config.weight_decay, fused=True)
    return [adamw, Muon(matrices, stacks, config.weight_decay)] if stacks else [adamw]


def describe_layers(model: Any, optimizers: list[torch.optim.Optimizer]) -> str:
    """How the FFNs' parameters are treated, as the optimizers themselves have it."""
    names, rows = {p: name for name, p in model.named_parameters() if ".ffn." in name}, set()
    for optimizer, group in ((each, group) for each in optimizers for group in each.param_groups):
        treatment = f"{type(optimizer).__name__:6} decay {group['weight_decay']:<5g}"
        for name in filter(None, map(names.get, group["params"])):
            short = re.sub(r"\d+(?=\.\w+\.)", "*", name.split(".", 2)[2])  # one row for all experts
            role = model.roles[name]
            rows.add(f"  {short:32} {role.kind:9} {treatment} start: {role.start}")
    return "\n".join(sorted(rows))


class Muon(torch.optim.Optimizer):
    """Momentum, with each matrix's update made nearly orthogonal (Jordan et al. 2024).

    The update is scaled to AdamW's size, so that one learning rate serves both. torch.optim.Muon
    does the same in bfloat16, which is several times slower on a CPU without instructions for it.
    """

    def __init__(self, matrices: list[Any], stacks: list[roles.Stack], weight_decay: float) -> None:
        super().__init__(matrices, dict(lr=0.0, weight_decay=weight_decay, betas=(0.9, None)))
        self.stacks = stacks

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        rate, momentum = group["lr"], group["betas"][0]
        for stack in self.stacks:
            ahead = {}
            for weight, grad in ((w, w.grad) for w in stack.axes if w.grad is not None):
                average = self.state[weight].setdefault("average", torch.zeros_like(weight))
                average.lerp_(grad, 1 - momentum)
                ahead[weight] = grad.lerp(average, momentum)  # Nesterov's look-ahead
            if ahead:
                update = _orthogonalize(stack.join(ahead))
                for weight, part in stack.split(update, ahead).items():
                    weight.mul_(1 - rate * group["weight_decay"])
                    weight.sub_(part, alpha=rate * 0.2 * math.sqrt(max(update.shape)))


def _orthogonalize(x: Tensor) -> Tensor:
    """Push every singular value towards 1, by five Newton-Schulz steps."""
    if x.shape[0] > x.shape[1]:
        return _orthogonalize(x.T).T  # so that x xᵀ is the smaller square
    x = x / x.norm().clamp(min=1e-7)
    for _ in range(5):
        gram = x @ x.T
        x = x.addmm(gram.addmm(gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x
