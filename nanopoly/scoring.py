"""A model's loss on some tokens. Nothing here is random, so a score can be had again exactly."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from nanopoly.data.tokenizer import Tokenizer
from nanopoly.hardware import rank_and_world

_BATCH_TOKENS = 2048
_BATCH_LOGITS = 2**22  # with a large vocabulary, the logits are what fills the memory


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Without dropout or gradients. Afterwards every part is in the mode that it had."""
    modes = {part: part.training for part in model.modules()}
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for part, mode in modes.items():
            part.training = mode


def token_losses(
    model: nn.Module, tokens: np.ndarray, block_size: int, batch_tokens: int | None = None
) -> np.ndarray:
    """The loss in nats of every token but the first, read in windows that do not overlap."""
    if batch_tokens is None:
        tables = [part.num_embeddings for part in model.modules() if isinstance(part, nn.Embedding)]
        batch_tokens = min(_BATCH_TOKENS, _BATCH_LOGITS // max(tables, default=1))
    device = next(model.parameters()).device
    batch_tokens = max(batch_tokens // block_size, 1) * block_size  # a whole number of windows
    # We fill one array, because many small results between the batches would fragment the memory.
    losses = np.zeros(max(len(tokens) - 1, 0))
    in_whole_windows = len(losses) // block_size * block_size  # a shorter last window may follow
    boundaries = {*range(0, in_whole_windows, batch_tokens), in_whole_windows, len(losses)}
    with evaluating(model):
        for first, end in pairwise(sorted(boundaries)):
            ids = torch.from_numpy(tokens[first : end + 1].astype(np.int64)).to(device)
            windows = ids[:-1].view(-1, min(block_size, end - first))
            logits = model(windows).flatten(0, 1)
            losses[first:end] = F.cross_entropy(logits, ids[1:], reduction="none").cpu().numpy()
    return losses


def capped(tokens: np.ndarray, eval_tokens: int) -> np.ndarray:
    """The part of a split that is scored: `eval_tokens` targets (0: all) and the token before."""
    return tokens[: eval_tokens + 1] if eval_tokens else tokens


def score(
    model: nn.Module,
    tokens: np.ndarray,
    block_size: int,
    tokenizer: Tokenizer,
    batch_tokens: int | None = None,
    shared: bool = False,
) -> dict[str, float]:
    """Nats per token, bits per character and bits per byte. The last two suit any tokenizer.

    If it is `shared`, each of torchrun's processes takes some of the windows.
    """
    rank, world = rank_and_world() if shared else (0, 1)
    n_targets = len(tokens) - 1
    share = math.ceil(n_targets / block_size / world) * block_size  # of each process
    mine = tokens[rank * share : (rank + 1) * share + 1]
    nats = float(token_losses(model, mine, block_size, batch_tokens).sum())
    if world > 1:  # we gather Python's floats, since Apple's GPUs have no float64
        by_process = [0.0] * world
        torch.distributed.all_gather_object(by_process, nats)
        nats = sum(by_process)
    bits = nats / math.log(2)
    n_characters, n_bytes = tokenizer.measure(tokens[1:])
    return {
        "loss": nats / n_targets,
        "bpc": bits / max(n_characters, 1),
        "bpb": bits / max(n_bytes, 1),
    }
