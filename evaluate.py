"""Score a model on a split. Nothing here is random, so a score can be had again exactly."""

import math

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from tokenizer import Tokenizer

_BATCH_TOKENS = 2048


@torch.no_grad()
def token_losses(model: nn.Module, tokens: np.ndarray, block_size: int) -> np.ndarray:
    """The loss in nats of every token but the first, read in windows that do not overlap."""
    ids = torch.from_numpy(tokens.astype(np.int64)).to(next(model.parameters()).device)
    whole = (len(ids) - 1) // block_size * block_size
    inputs, targets = ids[:whole].view(-1, block_size), ids[1 : whole + 1].view(-1, block_size)
    rows = max(_BATCH_TOKENS // block_size, 1)
    batches = [*zip(inputs.split(rows), targets.split(rows))]
    batches.append((ids[None, whole:-1], ids[None, whole + 1 :]))  # the shorter last window
    model.eval()
    losses = [
        F.cross_entropy(model(x).flatten(0, 1), y.flatten(), reduction="none")
        for x, y in batches
        if x.numel()
    ]
    return torch.cat(losses).cpu().double().numpy()


def capped(tokens: np.ndarray, eval_tokens: int) -> np.ndarray:
    """The part of a split that is scored: `eval_tokens` targets (0: all) and the token before."""
    return tokens[: eval_tokens + 1] if eval_tokens else tokens


def score(
    model: nn.Module, tokens: np.ndarray, block_size: int, tokenizer: Tokenizer
) -> dict[str, float]:
    """Nats per token, bits per character and bits per byte. The last two suit any tokenizer."""
    losses = token_losses(model, tokens, block_size)
    bits = float(losses.sum()) / math.log(2)
    characters, n_bytes = tokenizer.measure(tokens[1:])
    return {"loss": float(losses.mean()), "bpc": bits / max(characters, 1), "bpb": bits / n_bytes}
