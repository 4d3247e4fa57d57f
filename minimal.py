"""The quickstart, with nothing but torch and the model file: python minimal.py FILE"""

import math
import sys
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional as F

from model_triplu import GPT, GPTConfig

STEPS = 700
BATCH_SIZE = 16
BLOCK_SIZE = 64
LEARNING_RATE = 5e-3
MOMENTUM = 0.8
WEIGHT_DECAY = 0.1


def orthogonalize(x: Tensor) -> Tensor:
    """Push every singular value of the matrix towards 1, by five Newton-Schulz steps."""
    if x.size(0) > x.size(1):
        return orthogonalize(x.T).T  # so that x xᵀ is the smaller of the two squares
    x = x / (x.norm() + 1e-7)
    for _ in range(5):
        gram = x @ x.T
        x = 3.4445 * x + (-4.775 * gram + 2.0315 * gram @ gram) @ x
    return x


@torch.no_grad()
def muon_step(weight: Tensor, average: Tensor, learning_rate: float) -> None:
    """Muon (Jordan et al. 2024) is momentum, with the update made nearly orthogonal."""
    assert weight.grad is not None
    average.lerp_(weight.grad, 1 - MOMENTUM)
    update = orthogonalize(weight.grad.lerp(average, MOMENTUM))
    update *= 0.2 * math.sqrt(max(weight.shape))  # as large as an update of AdamW
    weight -= learning_rate * (update + WEIGHT_DECAY * weight)


def loss_on(model: GPT, windows: Tensor) -> Tensor:
    logits = model(windows[:, :-1])  # (rows, BLOCK_SIZE, vocab_size)
    return F.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())


def main(path: str) -> None:
    text = Path(path).read_text(encoding="utf-8-sig")
    characters = sorted(set(text))
    id_of = {character: i for i, character in enumerate(characters)}
    ids = torch.tensor([id_of[character] for character in text])
    cut = len(ids) * 9 // 10  # the last tenth is for validation
    train_windows = ids[:cut].unfold(0, BLOCK_SIZE + 1, 1)  # one starts at every character
    val_windows = ids[cut:].unfold(0, BLOCK_SIZE + 1, BLOCK_SIZE)  # these follow one another

    torch.manual_seed(1)
    model = GPT(GPTConfig(len(characters), BLOCK_SIZE, rotary=True, qk_norm=True, out_std=0))
    # Muon trains the blocks' matrices, and AdamW the rest. The norms get no weight decay.
    matrices = [p for p in model.blocks.parameters() if p.dim() == 2]
    averages = [torch.zeros_like(p) for p in matrices]  # of their gradients
    tables = {"params": [model.tokens.weight, model.head.weight], "weight_decay": WEIGHT_DECAY}
    norms = {"params": [p for p in model.parameters() if p.dim() == 1], "weight_decay": 0}
    adamw = torch.optim.AdamW([tables, norms], betas=(MOMENTUM, 0.95))

    for step in range(STEPS):
        rows = torch.randint(len(train_windows), (BATCH_SIZE,))
        loss = loss_on(model, train_windows[rows])
        model.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)

        learning_rate = LEARNING_RATE * (1 + math.cos(math.pi * step / STEPS)) / 2
        for group in adamw.param_groups:
            group["lr"] = learning_rate
        adamw.step()
        for weight, average in zip(matrices, averages):
            muon_step(weight, average, learning_rate)
        if step % 100 == 0:
            print(f"step {step}: training loss {loss.item():.4f}")

    model.eval()
    with torch.no_grad():
        total = sum(loss_on(model, rows).item() * len(rows) for rows in val_windows.split(64))
    print(f"validation loss {total / len(val_windows):.4f}")
    sample = model.generate(ids[None, :1], max_new_tokens=500, temperature=0.8)
    print("".join(characters[i] for i in sample[0]))


if __name__ == "__main__":
    main(sys.argv[1])
