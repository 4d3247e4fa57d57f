"""Check the GPU with the Python and torch that are at hand:  python -m scripts.check_gpu

It installs nothing and needs no network. Each result is added to the report as it comes, and a
stage that outlasts its share of the 8 minutes is cut short, and says so.
"""

import argparse
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from threading import Timer

import torch

from nanopoly import TOP, bench
from nanopoly.configurator import Config
from nanopoly.errors import run_command
from nanopoly.hardware import choose_device, why_not_compile
from nanopoly.model_files import model_file


def compare(device: str, layer_name: str) -> str:
    """A layer's output and gradients, against its formula's in float64 on the CPU."""
    torch.manual_seed(0)
    file, kind = layer_name.split()
    layer = model_file(file).FFNS[kind](56, **({"radius": 1} if kind == "hex" else {})).double()
    x, slope = torch.randn(2, 91, 56, dtype=torch.float64)
    call = partial(torch.func.functional_call, layer)  # under torch.func a layer runs its formula
    y, pull_back = torch.func.vjp(call, dict(layer.named_parameters()), x)[:2]
    by_weight, by_x = pull_back(slope)
    expected = [tensor.detach() for tensor in (y, by_x, *by_weight.values())]
    layer.float().to(device)
    if not why_not_compile(Config(compile=True), torch.device(device), 0):  # as train.py decides
        layer.compile(fullgraph=True, dynamic=False)
    x = x.float().to(device).requires_grad_()
    y = layer(x)
    actual = y, *torch.autograd.grad(y, [x, *layer.parameters()], slope.to(y))
    errors = [(a.detach().cpu() - b).norm() / b.norm() for a, b in zip(actual, expected)]
    error = torch.stack(errors).max()
    return f"{layer_name:22} relative error {error:.0e}  {'ok' if error < 1e-3 else 'FAILED'}"


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--report", type=Path, default="out/gpu.txt")
    parser.add_argument("--minutes", type=float, default=8)
    args = parser.parse_args(argv)
    device, seconds, lines = choose_device(args.device), 60 * args.minutes, []
    args.report.parent.mkdir(parents=True, exist_ok=True)

    def say(line: str) -> None:
        print(line)
        lines.append(line)
        with open(args.report, "a", encoding="utf-8") as report:
            print(line, file=report)

    def command(share: float, *words: str) -> None:
        words = sys.executable, *words, f"--device={device}"
        pipe = subprocess.PIPE
        with subprocess.Popen(words, cwd=TOP, stdout=pipe, encoding="utf-8") as process:
            late = time.monotonic() + share * seconds
            timer = Timer(share * seconds, process.kill)
            timer.start()
            for line in process.stdout or []:
                say(line.rstrip())
            timer.cancel()
        if process.returncode:
            say(f"{words[1]}: {'out of time' if time.monotonic() >= late else 'FAILED'}")

    say(f"\n{time.asctime()}: {bench.describe(device)}")
    names = [f"{f} {k}" for f in ("shapes", "pyramid", "triplu") for k in model_file(f).FFNS]
    with multiprocessing.get_context("spawn").Pool(min(os.cpu_count() or 1, 12)) as pool:
        answers = {name: pool.apply_async(compare, [str(device), name]) for name in names}
        deadline = time.monotonic() + 0.35 * seconds
        for name, answer in answers.items():
            try:
                say(answer.get(max(deadline - time.monotonic(), 0)))
            except multiprocessing.TimeoutError:
                say(f"{name:22} out of time")
            except Exception as error:  # the other layers are still worth checking
                say(f"{name:22} FAILED: {error!r}")
    with tempfile.TemporaryDirectory() as out:
        folders = f"--out_dir={out}/run", f"--data_dir={out}/data"
        command(0.2, "train.py", "config/quickstart.py", "--plot=false", *folders)
    command(0.42, "bench.py", "heads", "widths", "--rounds=5")
    unfinished = [line for line in lines if "FAILED" in line or "out of time" in line]
    if unfinished:
        raise ValueError(f"{len(unfinished)} checks failed or ran out of time; see {args.report}")


if __name__ == "__main__":
    run_command(main)
