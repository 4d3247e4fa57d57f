"""What moves the weights: AdamW, and Muon for the blocks' matrices."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from nanopoly.configurator import Config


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
    """AdamW, then Muon if it is asked for. The loop sets their rates and momenta."""
    matrices: dict[str, Tensor] = {}
    stacks: dict[str, list[Tensor]] = {}  # a layer may write its proj_in as several Linears
    for name, module in model.get_submodule("blocks").named_modules(prefix="blocks"):
        if isinstance(module, nn.Linear) and config.optimizer == "muon":
            matrices[f"{name}.weight"] = module.weight
            stacks.setdefault(getattr(module, "stacked_in", name), []).append(module.weight)
    rest = {name: p for name, p in model.named_parameters() if name not in matrices}
    decayed = rest if config.decay_all else weights(model)
    groups: list[dict[str, Any]] = [
        dict(params=[p for name, p in rest.items() if name in decayed]),
        dict(params=[p for name, p in rest.items() if name not in decayed], weight_decay=0.0),
    ]
    adamw = torch.optim.AdamW(groups, weight_decay=config.weight_decay, fused=True)
    return [adamw, Muon(list(stacks.values()), config.weight_decay)] if matrices else [adamw]


class Muon(torch.optim.Optimizer):
    """Momentum, with each matrix's update made nearly orthogonal (Jordan et al. 2024).

    The update is scaled to AdamW's size, so that one learning rate serves both. torch.optim.Muon
    does the same in bfloat16, which is several times slower on a CPU without instructions for it.
    Each of `stacks` lists matrices that count as one, above each other.
    """

    def __init__(self, stacks: list[list[Tensor]], weight_decay: float) -> None:
        matrices = [weight for stack in stacks for weight in stack]
        super().__init__(matrices, dict(lr=0.0, weight_decay=weight_decay, betas=(0.9, None)))
        self.stacks = stacks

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
