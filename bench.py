"""Measure speed and memory, as ratios from interleaved runs on whichever device is found.

    python bench.py                            # everything; about 20 minutes on two CPU cores
    python bench.py sweeps decode              # some of: sweeps, tiny, pyramid, triplu, decode
    python bench.py config/pyramid_queens.py   # a training step of every arm of a config

A figure is a median, with the 10% and 90% quantiles in brackets. A ratio is taken within each
round, so a machine that slows down for a while affects both of its sides. Compiling is timed apart.
"""

import argparse
import itertools
import math
import os
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import model_pyramid
import model_shapes
from configurator import load_config, read_config_file, run_command
from hardware import choose_device, repeatable, why_not_compile
from train import Trainer

_Job = Callable[[], object]

# Whole training steps, as (config, arms). The first arm of a table is its baseline.
_STEPS = {
    "tiny": [("shapes.py", "mlp triangle triangle_wrap cube tetrahedron hexconv hexconv_wrap")],
    "pyramid": [
        ("pyramid.py", "transformer triangle_wrap triangle_open matrix_late matrix_narrow"),
        ("pyramid_map.py", "square hex"),
    ],
    "triplu": [("triplu_char.py", "swiglu triplu")],
}
_SWEEPS = [("open", 50), ("open", 85), ("wrap", 50), ("wrap", 85)]
_SWEEPS += [("square", 53), ("cube", 29), ("tetrahedron", 46)]


# ---- Measuring ----


def _seconds(job: _Job) -> float:
    wait = torch.accelerator.synchronize if torch.accelerator.is_available() else lambda: None
    wait()
    started = time.perf_counter()
    job()
    wait()
    return time.perf_counter() - started


def _race(jobs: list[_Job], rounds: int, calls: int = 1) -> tuple[np.ndarray, list[float]]:
    """Seconds a call, as (job, round), and those of each job's first call, which compiles."""
    first = [_seconds(job) for job in jobs]
    times = [
        [_seconds(partial(_repeat, job, calls)) / calls for job in jobs] for _ in range(rounds + 1)
    ]
    return np.array(times[1:]).T, first  # the extra round warmed up


def _repeat(job: _Job, calls: int) -> None:
    for _ in range(calls):
        job()


def _peak_bytes(job: _Job) -> int:
    """The most tensor memory that a job holds at once, beyond what existed before it."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler logs every start and stop
    activities = [torch.profiler.ProfilerActivity.CPU]  # this records a GPU's allocations too
    with torch.profiler.profile(activities=activities, profile_memory=True) as profile:
        job()
    events = profile.profiler.kineto_results.events()  # type: ignore[union-attr]
    changes = sorted((e.start_ns(), e.nbytes()) for e in events if e.name() == "[memory]")
    return max(itertools.accumulate((size for _, size in changes), initial=0))


def _spread(values: np.ndarray, unit: str) -> str:
    low, median, high = np.quantile(values, [0.1, 0.5, 0.9])
    digits = 0 if median >= 20 else 1 if median >= 5 else 2
    return f"{median:.{digits}f}{unit} ({low:.{digits}f}-{high:.{digits}f})"


def _table(title: str, header: str, rows: Iterator[list[str]]) -> None:
    print(f"\n{title}\n\n| {header} |\n|{'---|' * (header.count('|') + 1)}")
    for row in rows:
        print("|", " | ".join(row), "|")


# ---- A sweep against the obvious code ----


def _gather_sweeps(h: Tensor, weight: Tensor, cells: Tensor) -> Tensor:
    """The obvious code: gather h at every cell, multiply, and add the products up by line."""
    at = [h.index_select(1, coordinate) for coordinate in cells]  # each (token, cell)
    sweeps = []
    for s, line in enumerate(cells):
        products = math.prod(at[:s] + at[s + 1 :], start=weight.flatten())
        sweeps.append(torch.zeros_like(h).index_add(1, line, products))
    return torch.cat(sweeps, 1)


def _bare_sweep(shape: str, n: int, device: torch.device) -> tuple[Any, Tensor]:
    """A layer without its projections, and its cells as (coordinate, cell)."""
    grid = torch.cartesian_prod(*[torch.arange(n)] * (3 if shape in ("cube", "tetrahedron") else 2))
    last = n - 1 - grid.sum(1)
    cells = torch.column_stack([grid, last % n])
    if shape == "square":
        layer = model_pyramid.FFNS[shape](1, side=n)
        cells = torch.column_stack([cells, (grid[:, 0] - grid[:, 1]) % n])
    elif shape in ("open", "wrap"):
        layer = model_shapes.FFNS["triangle"](1, side=n, layout=shape)
        cells = cells if shape == "wrap" else cells[last >= 0]
    else:
        layer = model_shapes.FFNS[shape](1, side=n)
        cells = grid if shape == "cube" else cells[last >= 0]
    layer.proj_in = layer.proj_out = nn.Identity()
    return layer.to(device), cells.T.contiguous().to(device)


def _forward(function: Callable, x: Tensor) -> Tensor:
    with torch.no_grad():
        return function(x)


def _both_ways(function: Callable, inputs: list, grad: Tensor) -> tuple[Tensor, ...]:
    return torch.autograd.grad(function(inputs[0]), inputs, grad)


def _sweep_rows(device: torch.device, rounds: int, modes: list[bool]) -> Iterator[list[str]]:
    for shape, side in _SWEEPS:
        layer, cells = _bare_sweep(shape, side, device)
        h = torch.randn(1024, side, device=device, requires_grad=True)
        grad = torch.randn(1024, len(cells) * side, device=device)
        versions: list[Callable] = [partial(_gather_sweeps, weight=layer.weight, cells=cells)]
        versions += [torch.compile(layer, dynamic=False) if mode else layer for mode in modes]
        forward, compile_forward = _race([partial(_forward, f, h) for f in versions], rounds)
        jobs: list[_Job] = [partial(_both_ways, f, [h, layer.weight], grad) for f in versions]
        both, compile_both = _race(jobs, rounds)
        peaks = [_peak_bytes(job) for job in jobs]
        for i, compiled in enumerate(modes, start=1):
            torch.testing.assert_close(jobs[i](), jobs[0](), rtol=1e-3, atol=1e-2)  # the same sums
            yield [
                f"{shape}{' triangle' * (shape in ('open', 'wrap'))}, side {side}",
                f"in {compile_forward[i] + compile_both[i]:.0f} s" if compiled else "no",
                _spread(forward[0] / forward[i], "x"),
                _spread(both[0] / both[i], "x"),
                f"{np.median(both[i]) * 1e3:.1f} / {np.median(both[0]) * 1e3:.1f}",
                f"{peaks[i] / 1e6:.1f} / {peaks[0] / 1e6:.1f} = 1/{peaks[0] / peaks[i]:.0f}",
            ]


# ---- Whole training steps ----


def _step_job(path: str, arm: str | None, device: torch.device, compiled: bool) -> _Job:
    """train.py's own update, with the config's own settings, on random tokens."""
    config = load_config(path, arm, dict(device=str(device), compile=compiled))
    trainer, steps = Trainer(config, vocab_size=105), itertools.count()
    rows = config.batch_size * config.gradient_accumulation_steps
    x, y = torch.randint(105, (2, rows, config.block_size))
    return lambda: trainer.step(x, y, next(steps) % config.max_iters)


def _step_rows(
    arms: list[tuple[str, str | None]], device: torch.device, rounds: int, modes: list[bool]
) -> Iterator[list[str]]:
    jobs = [_step_job(path, arm, device, mode) for path, arm in arms for mode in modes]
    with repeatable(device):  # as in train.py, since it changes what the compiler writes
        times, first = _race(jobs, rounds)
    for i, ((path, arm), compiled) in enumerate(itertools.product(arms, modes)):
        yield [
            arm or path,
            f"in {first[i]:.0f} s" if compiled else "no",
            _spread(times[i] * 1e3, " ms"),
            _spread(times[i] / times[i % len(modes)], "x"),  # the baseline, run in the same way
        ]


# ---- One token at a time ----


def _decode_rows(device: torch.device, rounds: int, modes: list[bool]) -> Iterator[list[str]]:
    for width in (64, 384):
        kinds = ["mlp", "triangle", "cube", "tetrahedron"]
        layers = [model_shapes.FFNS[kind](width).to(device).eval() for kind in kinds]
        x = torch.randn(1, width, device=device)
        compiled = modes[-1]
        versions = [torch.compile(layer, dynamic=False) if compiled else layer for layer in layers]
        times, first = _race([partial(_forward, f, x) for f in versions], rounds, calls=10)
        for i, (kind, layer) in enumerate(zip(kinds, layers)):
            weights = sum(p.numel() for p in layer.parameters())
            linear = sum(p.numel() for name, p in layer.named_parameters() if "proj" in name)
            yield [
                f"{kind}, width {width}",
                f"in {first[i]:.0f} s" if compiled else "no",
                f"{weights:,}",
                f"{(linear + getattr(layer, 'multiplications', 0)) / weights:.1f}",
                _spread(times[i] * 1e6, " us"),
                _spread(times[i] / times[0], "x"),
            ]


def _arms(name: str) -> list[tuple[str, str | None]]:
    if name in _STEPS:
        return [(path, arm) for path, arms in _STEPS[name] for arm in arms.split()]
    if not name.endswith(".py"):
        known = ", ".join(["sweeps", *_STEPS, "decode"])
        raise ValueError(f"no benchmark {name!r}; choose from {known}, or give a config file")
    return [(name, arm) for arm in read_config_file(name).get("arms") or [None]]


def main(argv: list[str]) -> None:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter)
    parser.add_argument("names", nargs="*", metavar="NAME", default=["sweeps", *_STEPS, "decode"])
    parser.add_argument("--rounds", type=int, default=11, help="timings of each job (default 11)")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--compile", default="true", choices=["true", "false"], type=str.lower)
    args = parser.parse_args(argv)
    if args.rounds < 1:
        raise ValueError(f"--rounds must be at least 1, not {args.rounds}")
    steps = {name: _arms(name) for name in args.names if name not in ("sweeps", "decode")}
    device = choose_device(args.device)
    why_not = why_not_compile(load_config(overrides=dict(compile=args.compile)), device, 0)
    settings = device, args.rounds, [False] if why_not else [False, True]
    print(f"torch {torch.__version__} on {device}, {torch.get_num_threads()} CPU threads", end="")
    print(f", uncompiled only ({why_not})" if why_not else "")

    # Many models share one forward(). Past this limit torch would quietly stop compiling them.
    with torch._dynamo.config.patch(recompile_limit=256):
        for name in args.names:
            if name == "sweeps":
                title = "Sweeps of 1,024 tokens: how many times faster than gather and index_add"
                header = "Forward | Forward and backward | ms, ours / gathers | Peak MB"
                _table(title, f"Sweep | Compiled | {header}", _sweep_rows(*settings))
            elif name == "decode":
                title = "One token through one layer, against an MLP with as many weights"
                header = (
                    "Layer | Compiled | Weights | Multiplications a weight | Time | Against MLP"
                )
                _table(title, header, _decode_rows(*settings))
            else:
                header = "Arm | Compiled | Step | Against the first arm"
                _table(f"Training steps: {name}", header, _step_rows(steps[name], *settings))


if __name__ == "__main__":
    run_command(main)
