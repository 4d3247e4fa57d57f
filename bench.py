"""Measure speed and memory, as ratios from interleaved runs on whichever device is found.

    python bench.py                            # the main tables; about 15 minutes on two CPU cores
    python bench.py heads decode               # or sweeps, tiny, pyramid, triplu, widths, trim
    python bench.py config/pyramid_queens.py   # a training step of every arm of a config

A figure is a median, with the 10% and 90% quantiles in brackets. A ratio is taken within each
round, so a machine that slows down for a while affects both of its sides. Compiling is timed apart.
"""

import argparse
import itertools
import json
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, redirect_stdout
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor, nn

from nanopoly import train
from nanopoly.configurator import Config, load_config, read_config_file
from nanopoly.errors import run_command
from nanopoly.hardware import choose_device, choose_dtype, repeatable, tf32, why_not_compile
from nanopoly.lab.tables import format_table
from nanopoly.model_files import model_file

_Job = Callable[[], object]
_Rows = Iterator[dict[str, str]]

# Whole training steps, as (config, arms). The first arm of a table is its baseline.
_STEPS = {
    "tiny": [("shapes.py", "mlp triangle triangle_wrap cube tetrahedron hexconv hexconv_wrap")],
    "pyramid": [
        ("pyramid.py", "transformer triangle_wrap triangle_open matrix_late matrix_narrow"),
        ("pyramid_map.py", "square hex"),
    ],
    "triplu": [("triplu_char.py", "swiglu triplu")],
}
# Single layers, as (model file, kind, options).
_WRAP = dict(layout="wrap")
_SWEEPS: list[tuple[str, str, dict[str, Any]]] = [
    ("shapes", "triangle", dict(side=85)),
    ("shapes", "triangle", dict(_WRAP, side=85)),
    ("pyramid", "square", dict(side=53)),
    ("shapes", "cube", dict(side=29)),
    ("shapes", "tetrahedron", dict(side=46)),
]
_KINDS = {
    "triplu": "relu2 swiglu geglu triplu gated_product power",
    "shapes": "bilinear triangle cube tetrahedron hexconv",
    "pyramid": "square matrix staircase local queens",
}


# ---- Measuring ----


@dataclass
class _Bench:
    device: torch.device
    dtype: str
    rounds: int
    modes: list[bool | str]  # whether to compile, for each way of running

    def race(self, jobs: list[_Job], calls: int = 1) -> np.ndarray:
        """Seconds a call, as (job, round)."""
        with repeatable(self.device):  # as in train.py, since it changes what the compiler writes
            times = [[self.seconds(job, calls) for job in jobs] for _ in range(self.rounds + 2)]
        return np.array(times[2:]).T  # one round compiled, and one warmed up

    def seconds(self, job: _Job, calls: int) -> float:
        started = _now(self.device)
        for _ in range(calls):
            job()
        return (_now(self.device) - started) / calls

    def layer(self, model: str, kind: str, width: int, options: dict[str, Any]) -> Any:
        return model_file(model).FFNS[kind](width, **options).to(self.device)


def describe(device: torch.device) -> str:
    card = torch.cuda.get_device_name(device) if device.type == "cuda" else device
    return f"torch {torch.__version__} on {card}, {torch.get_num_threads()} CPU threads"


def _now(device: torch.device) -> float:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter()


def _peak_bytes(job: _Job) -> int:
    """The most tensor memory that a job holds at once, beyond what existed before it."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler logs every start and stop
    activities = [torch.profiler.ProfilerActivity.CPU]  # this records a GPU's allocations too
    with torch.profiler.profile(activities=activities, profile_memory=True) as profile:
        job()
    with tempfile.TemporaryDirectory() as folder:
        profile.export_chrome_trace(f"{folder}/trace.json")
        events = json.loads(Path(folder, "trace.json").read_bytes())["traceEvents"]
    changes = sorted((e["ts"], e["args"]["Bytes"]) for e in events if e["name"] == "[memory]")
    return max(itertools.accumulate((size for _, size in changes), initial=0))


def _spread(values: np.ndarray, unit: str) -> str:
    low, median, high = np.quantile(values, [0.1, 0.5, 0.9])
    digits = 0 if median >= 20 else 1 if median >= 5 else 2
    return f"{median:.{digits}f}{unit} ({low:.{digits}f}-{high:.{digits}f})"


def _label(kind: str, options: dict[str, Any]) -> str:
    return ", ".join([kind, *(f"{key} {value}" for key, value in options.items())])


def _both_ways(function: Callable, inputs: list, dtype: torch.dtype) -> tuple[Tensor, ...]:
    with torch.autocast(inputs[0].device.type, torch.bfloat16, dtype == torch.bfloat16):
        y = function(inputs[0])
    return torch.autograd.grad(y, inputs, y.detach())


# ---- The tables. Each docstring is a title. ----


def _sweeps(bench: _Bench) -> _Rows:
    """A sweep of 1,024 tokens, forward and backward: times faster than its plain formula"""
    for model, kind, options in _SWEEPS:
        layer = bench.layer(model, kind, 1, options)
        layer.proj_in = layer.proj_out = nn.Identity()
        inputs = [torch.randn(1024, layer.side, device=bench.device).requires_grad_(), layer.weight]
        versions = [layer.formula, *(_compiled(layer, mode) for mode in bench.modes)]
        jobs: list[_Job] = [partial(_both_ways, f, inputs, torch.float32) for f in versions]
        times = bench.race(jobs)
        row = {"Sweep": _label(kind, options), "Formula": f"{np.median(times[0]) * 1e3:.1f} ms"}
        for i, compiled in enumerate(bench.modes, start=1):
            torch.testing.assert_close(jobs[i](), jobs[0](), rtol=1e-3, atol=1e-2)  # the same sums
            row["Compiled" if compiled else "Uncompiled"] = _spread(times[0] / times[i], "x")
        peaks = (f"{_peak_bytes(job) / 1e6:.0f}" for job in jobs)
        yield row | {"Peak MB, in that order": " / ".join(peaks)}


def _compiled(layer: nn.Module, compiled: bool | str) -> Callable:
    torch.compiler.config.recompile_limit = 256  # many layers share one forward()
    return torch.compile(layer, dynamic=False) if compiled else layer


def _heads(bench: _Bench) -> _Rows:
    """Shapes with heads of side about 32, forward and backward, against a 4x MLP"""
    shapes = [("shapes", "triangle", _WRAP, 16), ("shapes", "tetrahedron", {}, 20)]
    return _against_the_mlp(bench, [*shapes, ("pyramid", "square", {}, 20)])


def _widths(bench: _Bench) -> _Rows:
    """Each kind at its default size, forward and backward, against a 4x MLP"""
    kinds = [(model, kind) for model in _KINDS for kind in _KINDS[model].split()]
    return _against_the_mlp(bench, [(*pair, {}, 0) for pair in kinds])


def _against_the_mlp(bench: _Bench, layers: list[tuple[str, str, dict, int]]) -> _Rows:
    """Of (model file, kind, options, width for each head), in the quickest mode."""
    tokens, compiled = 1024 if bench.device.type == "cpu" else 16384, bench.modes[-1]
    dtype = choose_dtype(bench.dtype, bench.device)
    for model, kind, options, per_head in layers:
        row = {"Layer": _label(kind, options) + f", a head for each {per_head}" * bool(per_head)}
        for width in (384, 768):
            heads = dict(heads=width // per_head) if per_head else {}
            pair = [bench.layer("shapes", "mlp", width, {})]
            pair.append(bench.layer(model, kind, width, options | heads))
            x = torch.randn(tokens, width, device=bench.device, requires_grad=True)
            runs = [(_compiled(layer, compiled), [x, *layer.parameters()]) for layer in pair]
            jobs: list[_Job] = [partial(_both_ways, f, inputs, dtype) for f, inputs in runs]
            mlp, ours = bench.race(jobs, calls=1 if x.is_cpu else 5)
            row[f"Width {width}"] = _spread(ours / mlp, "x")
        yield row


def _decode(bench: _Bench) -> _Rows:
    """One token through one layer of width 384, uncompiled, against a 4x MLP"""
    kinds: list[tuple[str, dict[str, Any]]] = [("mlp", {}), ("triangle", {}), ("cube", {})]
    kinds += [("tetrahedron", {}), ("triangle", dict(_WRAP, heads=24))]
    layers = [bench.layer("shapes", kind, 384, options).eval() for kind, options in kinds]
    x = torch.randn(1, 384, device=bench.device)
    with torch.no_grad():
        times = bench.race([partial(layer, x) for layer in layers], calls=10)
    for (kind, options), layer, seconds in zip(kinds, layers, times):
        weights = sum(p.numel() for p in layer.parameters())
        linear = sum(p.numel() for name, p in layer.named_parameters() if "proj" in name)
        reuse = (linear + getattr(layer, "multiplications", 0)) / weights
        yield {
            "Layer": _label(kind, options),
            "Multiplications a weight": f"{reuse:.1f}",
            "Time": _spread(seconds * 1e6, " us"),
            "Against the MLP": _spread(seconds / times[0], "x"),
        }


def _trim(bench: _Bench) -> _Rows:
    """An open hexconv without its outer rings, forward, uncompiled, against the whole layer"""
    for width, rings in [(64, 1), (64, 3), (384, 2), (384, 8)]:
        whole, trimmed = (bench.layer("shapes", "hexconv", width, {}) for _ in range(2))
        x = torch.randn(1024, width, device=bench.device)
        with torch.no_grad():
            times = bench.race([partial(f, x) for f in (whole, trimmed.trim(rings))])
        yield {
            "Layer": f"width {width}, less {rings} of {whole.outer_ring} rings",
            "Outputs kept": f"{len(trimmed.rings) / len(whole.rings):.0%}",
            "Time": _spread(times[1] / times[0], "x"),
        }


def step_seconds(configs: list[Config], rounds: int) -> tuple[np.ndarray, np.ndarray]:
    """Seconds a training step, as (config, round), and those of each first step, which compiles.

    In each round every config starts train.py's own loop afresh, on random text, for four steps.
    """
    torch.compiler.config.recompile_limit = 256  # past it, torch quietly stops compiling
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(None):
        letters = np.random.default_rng(0).integers(0x100, 0x100 + 105, 100_000)
        Path(folder, "random.txt").write_text("".join(map(chr, letters)), encoding="utf-8")
        text: dict[str, Any] = dict(dataset=f"{folder}/random.txt", data_dir=folder)
        text |= dict(encoding="utf-8", text_field="text", line_documents=False, tokenizer="char")
        configs = [replace(c, **text, max_iters=4, eval_interval=5) for c in configs]
        times = np.array([[_time_the_loop(c) for c in configs] for _ in range(rounds + 1)])
    return times[1:, :, 2:].mean(2).T, times[0, :, 0]  # a round, and two steps of each, warm up


def _time_the_loop(config: Config) -> np.ndarray:
    """The seconds of each step, with a stopwatch in place of the run's folder."""
    device, stamps = choose_device(config.device), []

    def log(*numbers: Any) -> None:
        stamps.append(_now(device))

    @contextmanager
    def stopwatch(*parts: Any) -> Iterator[Any]:
        with repeatable(device), tf32(device, allowed=True):
            log()
            yield SimpleNamespace(
                step=0, update=nullcontext, log=log, exit_if_asked=lambda: None, result={}
            )

    with mock.patch.object(train, "open_run", stopwatch):
        train.train(config)
    return np.diff(stamps)


def _steps(arms: list[tuple[str, str | None]], bench: _Bench) -> _Rows:
    how = dict(device=str(bench.device)) | ({} if bench.dtype == "auto" else {"dtype": bench.dtype})
    modes = [how | dict[str, Any](compile=mode) for mode in bench.modes]
    configs = [load_config(path, arm, mode) for path, arm in arms for mode in modes]
    times, first = step_seconds(configs, bench.rounds)
    for number, (path, arm) in enumerate(arms):
        row = {"Arm": arm or path}
        for mode, compiled in enumerate(bench.modes):
            i, name = number * len(bench.modes) + mode, "Compiled" if compiled else "Uncompiled"
            row[name] = f"{np.median(times[i]) * 1e3:.1f} ms"
            row[f"{name} ratio"] = _spread(times[i] / times[mode], "x")  # to the first arm
            row |= {"Compiling": f"{first[i]:.0f} s"} if compiled else {}
        yield row


_TABLES = dict(sweeps=_sweeps, decode=_decode, heads=_heads, widths=_widths, trim=_trim)


def _arms(name: str, chosen: str | None = None) -> list[tuple[str, str | None]]:
    if name in _STEPS:
        arms: list = [(path, arm) for path, arms in _STEPS[name] for arm in arms.split()]
    elif name.endswith(".py"):
        arms = [(name, arm) for arm in read_config_file(name).get("arms") or [None]]
    else:
        known = ", ".join([*_TABLES, *_STEPS])
        raise ValueError(f"no benchmark {name!r}; choose from {known}, or give a config file")
    paths = {arm: path for path, arm in arms}
    if not chosen:
        return arms
    for arm in chosen.split(","):
        if arm not in paths:
            raise ValueError(f"{name} has no arm {arm!r}")
    return [(paths[arm], arm) for arm in chosen.split(",")]


def main(argv: list[str]) -> None:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter)
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", default=["sweeps", *_STEPS, "decode", "heads"])
    add("--arms", help="only these, baseline first, in tables of training steps: A,B")
    add("--rounds", type=int, default=11, help="timings of each job (default 11)")
    add("--device", default="auto")
    add("--dtype", default="auto", choices=["auto", "float32", "bfloat16"])
    add("--compile", default="true", choices=["true", "false", "blocks"], type=str.lower)
    args = parser.parse_args(argv)
    if args.rounds < 1:
        raise ValueError(f"--rounds must be at least 1, not {args.rounds}")
    tables = {n: _TABLES.get(n) or partial(_steps, _arms(n, args.arms)) for n in args.names}
    device = choose_device(args.device)
    why_not = why_not_compile(load_config(overrides=dict(compile=args.compile)), device, 0)
    how: bool | str = "blocks" if args.compile == "blocks" else True
    bench = _Bench(device, args.dtype, args.rounds, [False] if why_not else [False, how])
    print(describe(device) + (f", uncompiled only ({why_not})" if why_not else ""))

    for name, rows in tables.items():
        title = rows.__doc__ if name in _TABLES else f"Training steps: {name}"
        print(f"\n{title}\n")
        done: list[dict[str, str]] = []
        for row in rows(bench):  # each as it comes, since a table can take many minutes
            done.append(row)
            print(format_table(done).split("\n", 0 if len(done) == 1 else len(done) + 1)[-1])


if __name__ == "__main__":
    run_command(main)
