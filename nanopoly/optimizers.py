"""What moves the weights: AdamW, and Muon for the blocks' matrices."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from nanopoly import roles
from nanopoly.configurator import Config


def build_optimizers(model: nn.Module, config: Config) -> list[torch.optim.Optimizer]:
    """AdamW, and then Muon if it is asked for. The loop sets their learning rates and momenta."""
    for_muon = {}  # each matrix, and the number of parts in which it is updated
    if config.optimizer == "muon":
        matrices = roles.parameters(model, *roles.MATRICES, within="blocks.")
        for name, matrix in matrices.items():
            for_muon[matrix] = _parts(name, matrices) if config.muon_in_parts else 1
    for_adamw = [p for p in model.parameters() if p not in for_muon]

    decayed = set(for_adamw if config.decay_all else roles.parameters(model).values())
    groups: list[dict[str, Any]] = [
        {"params": [p for p in for_adamw if p in decayed]},
        {"params": [p for p in for_adamw if p not in decayed], "weight_decay": 0.0},
    ]
    fused = not any(p.is_complex() for p in for_adamw)  # the fast kernel takes only real numbers
    adamw = torch.optim.AdamW(groups, weight_decay=config.weight_decay, fused=fused)
    return [adamw, Muon(for_muon, config.weight_decay)] if for_muon else [adamw]


def _parts(name: str, matrices: dict[str, Tensor]) -> int:
    """How many projections are stacked in this matrix: q, k and v, or the factors of a product."""
    rows = len(matrices[name])
    parts = 1
    if name.endswith("qkv.weight"):
        parts = 3
    proj_out = matrices.get(name.replace("proj_in", "proj_out"))
    if name.endswith("proj_in.weight") and proj_out is not None:
        parts = max(rows // proj_out.size(1), 1)  # each factor has a row for each hidden feature
    return parts if rows % parts == 0 else 1


class Muon(torch.optim.Optimizer):
    """Momentum, with each matrix's update made nearly orthogonal (Jordan et al. 2024).

    The update is scaled to the size of AdamW's, so that one learning rate serves both (Liu et al.,
    arXiv:2502.16982). Torch's own Muon works in bfloat16, which is much slower on many CPUs.
    """

    def __init__(self, parts: dict[Any, int], weight_decay: float) -> None:
        """`parts` has each matrix, and the number of equal parts into which its rows are cut."""
        super().__init__(list(parts), dict(lr=0.0, weight_decay=weight_decay, betas=(0.9, None)))
        self.parts = parts

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            learning_rate = group["lr"]
            momentum, _ = group["betas"]
            # Matrices of one shape go through as one batch, which takes far fewer operations.
            batches: dict[tuple, list[Tensor]] = {}
            for weight in group["params"]:
                if weight.grad is not None:  # an expert that got no tokens has none
                    key = weight.shape, self.parts.get(weight, 1)
                    batches.setdefault(key, []).append(weight)

            for (shape, parts), weights in batches.items():
                directions = torch.stack([self._direction(w, momentum) for w in weights])
                pieces = directions.view(len(weights) * parts, shape[0] // parts, -1)
                updates = _orthogonalize(pieces).reshape(directions.shape)
                step_size = learning_rate * 0.2 * math.sqrt(max(pieces.shape[1:]))
                for weight, update in zip(weights, updates):
                    weight.mul_(1 - learning_rate * group["weight_decay"])
                    weight.sub_(update, alpha=step_size)

    def _direction(self, weight: Any, momentum: float) -> Tensor:
        state = self.state[weight]
        if not state:
            state["average"] = torch.zeros_like(weight)
        state["average"].lerp_(weight.grad, 1 - momentum)
        return weight.grad.lerp(state["average"], momentum)  # Nesterov's look-ahead


def _orthogonalize(x: Tensor) -> Tensor:
    """Push every singular value of each matrix towards 1, by five Newton-Schulz steps."""
    if x.size(1) > x.size(2):
        return _orthogonalize(x.mT).mT  # so that x xᵀ is the smaller of the two squares
    a, b, c = 3.4445, -4.775, 2.0315  # each step maps a singular value s to a s + b s³ + c s⁵
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for _ in range(5):
        gram = x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)  # b gram + c gram²
        x = torch.baddbmm(x, polynomial, x, beta=a)  # a x + polynomial x
    return x
