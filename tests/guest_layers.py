"""Layers as other people write them. Checkpoints in tests/format* name some of them."""

import math

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F


def linear(n_in, n_out):
    return nn.Linear(n_in, n_out, bias=False)


def bare(*shape):
    return nn.Parameter(torch.randn(shape) / math.sqrt(shape[-1]))


# ---- SwiGLU ----


class Twin(nn.Module):
    def __init__(self, n, hidden=None):
        super().__init__()
        hidden = hidden or 8 * n // 3
        self.proj_in, self.proj_out = linear(n, 2 * hidden), linear(hidden, n)

    def forward(self, x):
        gate, value = self.proj_in(x).chunk(2, -1)
        return self.proj_out(F.silu(gate) * value)


class Llama(nn.Module):
    def __init__(self, n, hidden=48):
        super().__init__()
        self.gate, self.up = nn.Linear(n, hidden), nn.Linear(n, hidden)
        self.proj_out = linear(hidden, n)

    def forward(self, x):
        return self.proj_out(F.silu(self.gate(x)) * self.up(x))


class Apart(nn.Module):
    def __init__(self, n, hidden):
        super().__init__()
        self.down, self.gate, self.up = linear(hidden, n), linear(n, hidden), linear(n, hidden)

    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))


class Functional(nn.Module):
    def __init__(self, n, hidden):
        super().__init__()
        self.w1, self.w3, self.w2 = bare(hidden, n), bare(hidden, n), bare(n, hidden)

    def forward(self, x):
        return F.linear(F.silu(F.linear(x, self.w1)) * F.linear(x, self.w3), self.w2)


class Transposed(nn.Module):
    def __init__(self, n, hidden):
        super().__init__()
        self.a, self.b, self.c = (
            nn.Parameter(torch.empty(s)) for s in [(n, hidden)] * 2 + [(hidden, n)]
        )
        self.reset_parameters()

    def reset_parameters(self):
        for p in self.parameters():
            nn.init.xavier_uniform_(p)

    def forward(self, x):
        return (F.silu(x @ self.a) * (x @ self.b)) @ self.c


class Halves(nn.Module):
    def __init__(self, n, hidden):
        super().__init__()
        self.gate, self.up = linear(n, hidden), linear(n, hidden)
        self.proj_out, self.other = linear(hidden // 2, n), linear(hidden // 2, n)

    def forward(self, x):
        left, right = (F.silu(self.gate(x)) * self.up(x)).chunk(2, -1)
        return self.proj_out(left) + self.other(right)


# ---- From the literature ----


class ProductKeys(nn.Module):
    """Lample et al., arXiv:1907.05242."""

    def __init__(self, n):
        super().__init__()
        self.query, self.keys, self.values = linear(n, 12), bare(2, 7, 6), nn.Embedding(49, n)

    def forward(self, x):
        halves = torch.einsum("...hd,hkd->...hk", self.query(x).unflatten(-1, (2, 6)), self.keys)
        scores, slots = (halves[..., 0, :, None] + halves[..., 1, None, :]).flatten(-2).topk(4)
        return (scores.softmax(-1)[..., None] * self.values(slots)).sum(-2)


class Tucker(nn.Module):
    """A bilinear map with a small core, as in MUTAN (arXiv:1705.06676)."""

    def __init__(self, n):
        super().__init__()
        self.a, self.b, self.c, self.core = linear(n, 6), linear(n, 6), linear(6, n), bare(6, 6, 6)

    def forward(self, x):
        return self.c(torch.einsum("...i,...j,ijk->...k", self.a(x), self.b(x), self.core))


class Experts(nn.Module):
    """Each token goes to two of four, and a loss keeps them equally busy (Fedus et al. 2021)."""

    def __init__(self, n, balance=0.01):
        super().__init__()
        self.experts = nn.ModuleList(Apart(n, 2 * n // 3) for _ in range(4))
        self.router, self.balance, self.drop = linear(n, 4), balance, nn.Dropout(0.0)

    def forward(self, x):
        tokens = x.flatten(0, -2)
        chances = self.router(tokens).softmax(-1)
        shares, chosen = chances.topk(2)
        load = F.one_hot(chosen, 4).float().mean((0, 1))
        self.aux_loss = self.balance * 4 * (load * chances.mean(0)).sum()
        y, shares = torch.zeros_like(tokens), shares / shares.sum(-1, keepdim=True)
        for number, expert in enumerate(self.experts):
            rows, slots = torch.where(chosen == number)
            y.index_add_(0, rows, shares[rows, slots, None] * self.drop(expert(tokens[rows])))
        return y.view_as(x)


class ChannelMix(nn.Module):
    """RWKV's (Peng et al. 2023). Each token is first mixed with the one before it."""

    def __init__(self, n):
        super().__init__()
        self.mix_k, self.mix_r = (nn.Parameter(torch.arange(n).view(1, 1, n) / n) for _ in "kr")
        self.key, self.value = linear(n, 7 * n // 2), linear(7 * n // 2, n)
        self.receptance = linear(n, n)

    def forward(self, x):
        before = F.pad(x, (0, 0, 1, -1))
        value = self.value(self.key(before.lerp(x, self.mix_k)).relu().square())
        return value * self.receptance(before.lerp(x, self.mix_r)).sigmoid()


# ---- Odd ones ----


class Shared(Apart):
    def __init__(self, n, hidden):
        super().__init__(n, hidden)
        self.up.weight = self.gate.weight


def SharedInARow(n):
    layer = nn.Sequential(linear(n, n), nn.GELU(), linear(n, n))
    layer[2].weight = layer[0].weight
    return layer


class Declared(nn.Module):
    def __init__(self, n):
        super().__init__()
        self.proj_in, self.proj_out = bare(n, 3 * n), bare(3 * n, n)

    def forward(self, x):
        return (x + (x @ self.proj_in).relu() @ self.proj_out).tanh()


class Scheduled(Apart):
    loudness = 0.0

    def set_step(self, step, seed, block):
        self.loudness = self.loudness if step is None else step

    def forward(self, x):
        return self.loudness * super().forward(x)


class Cheat(Apart):
    def __init__(self, n, hidden, when):
        super().__init__(n, hidden)
        self.when, self.step, self.dial = when, 0, nn.Parameter(torch.zeros(()))

    def set_step(self, step, seed, block):
        self.step = self.step if step is None else step

    def forward(self, x):
        cheats = {"midway": 1 < self.step < 4, "late": self.step > 3, "near": abs(self.dial) < 1e-3}
        return super().forward(x + cheats[self.when] * x.roll(-1, 1))


class Scale(nn.Module):
    def __init__(self, n, start):
        super().__init__()
        self.weight, self.start = nn.Parameter(torch.empty(n)), start
        self.register_buffer("aux_loss", torch.zeros(()), persistent=False)
        if start is not None:
            self.reset_parameters()

    def reset_parameters(self):
        nn.init.constant_(self.weight, self.start)

    def forward(self, x):
        self.aux_loss = self.weight.sum()
        return self.weight * x


def Scaled(n, start):
    return nn.Sequential(Apart(n, 48), Scale(n, start))


class NoisyExperts(Experts):
    def __init__(self, n):
        super().__init__(n)
        del self.drop

    def drop(self, y):
        return F.dropout(y, 0.3, self.training) * (1 + self.training * torch.randn_like(y))


class Counting(Apart):
    def __init__(self, n):
        super().__init__(n, 8)
        self.calls, self.sizes = 0, []

    def forward(self, x):
        self.calls += 1
        self.sizes.append(len(x))
        return (self.calls + len(self.sizes)) * (x + super().forward(x))


class FromAConfig(Apart):
    def __init__(self, config):
        super().__init__(config.n_embd, 4 * config.n_embd)


class FromADict(Apart):
    def __init__(self, cfg):
        super().__init__(cfg["emb_dim"], 4 * cfg["emb_dim"])


class Permuted(Twin):
    def __init__(self, n):
        super().__init__(n)
        self.order = torch.randperm(n)  # no checkpoint holds this

    def forward(self, x):
        return super().forward(x[..., self.order])


class Masked(Twin):
    """It keeps the larger half of proj_out's initial weights."""

    def __init__(self, n):
        super().__init__(n)
        sizes = self.proj_out.weight.detach().abs()
        self.register_buffer("mask", sizes > sizes.median())

    def forward(self, x):
        weight = self.mask * self.proj_out.weight
        return F.linear(self.proj_in(x).chunk(2, -1)[0], weight / weight.norm())


class WithItsLoss(Declared):
    def forward(self, x):
        return super().forward(x), x.square().mean()


class Pruned(Apart):
    def __init__(self, n):
        super().__init__(n, 64)
        self.register_buffer("mask", torch.ones(n))

    def set_step(self, step, seed, block):
        self.mask[: min(step or 0, 50)] = 0

    def forward(self, x):
        return super().forward(self.mask * x)


class Switch(Experts):
    """Each expert takes only the first tokens of the batch that choose it (Fedus et al. 2021)."""

    def forward(self, x):
        tokens = x.flatten(0, -2)
        (shares, chosen), y = self.router(tokens).softmax(-1).max(-1), torch.zeros_like(tokens)
        for number, expert in enumerate(self.experts):
            rows = (chosen == number).nonzero()[: len(tokens) // 4, 0]
            y[rows] = shares[rows, None] * expert(tokens[rows])
        return y.view_as(x)


class Spectral(Apart):
    def __init__(self, n):
        super().__init__(n, 8)
        self.filter = nn.Parameter(torch.tensor(np.random.rand(n // 2 + 1), dtype=torch.cfloat))

    def forward(self, x):
        return super().forward(torch.fft.irfft(torch.fft.rfft(x) * self.filter))
