"""Check the GPU with the Python and torch that are at hand:  python -m scripts.check_gpu

It installs nothing and needs no network. First it checks that every layer is right, and that a
model trains. Compiling is slow, so the compiled layers and the timings then get what is left of
the 8 minutes. Whatever does not fit is listed as left out, which is no failure.
"""

import argparse
import copy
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

# The shapes come first, since they have the most code that only runs when compiled.
LAYERS = [
    f"{file} {kind}" for file in ("shapes", "pyramid", "triplu") for kind in model_file(file).FFNS
]
LEFT_OUT = "left out"


def compare(device: str, layer_name: str, compiled: bool) -> str:
    """A layer's output and gradients, against its formula's in float64 on the CPU."""
    torch.manual_seed(0)
    file, kind = layer_name.split()
    layer = model_file(file).FFNS[kind](56, **({"radius": 1} if kind == "hex" else {})).double()
    x, slope = torch.randn(2, 91, 56, dtype=torch.float64)
    call = partial(torch.func.functional_call, layer)  # under torch.func a layer runs its formula
    y, pull_back = torch.func.vjp(call, dict(layer.named_parameters()), x)[:2]
    by_weight, by_x = pull_back(slope)
    expected = [tensor.detach() for tensor in (y, by_x, *by_weight.values())]
    layer = copy.deepcopy(layer).float().to(device)
    if compiled:
        layer.compile(fullgraph=True, dynamic=False)
    x = x.float().to(device).requires_grad_()
    y = layer(x)
    actual = y, *torch.autograd.grad(y, [x, *layer.parameters()], slope.to(y))
    errors = [(a.detach().cpu() - b).norm() / b.norm() for a, b in zip(actual, expected)]
    error = torch.stack(errors).max()
    return f"relative error {error:.0e}  {'ok' if error < 1e-3 else 'FAILED'}"


class Report:
    """Each line is printed and added to the file as it comes, so that a crash loses none."""

    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self.path = path
        self.lines: list[str] = []

    def say(self, line: str) -> None:
        print(line)
        self.lines.append(line)
        with open(self.path, "a", encoding="utf-8") as file:
            print(line, file=file)

    def count(self, word: str) -> int:
        return sum(word in line for line in self.lines)


def check_layer(device: str, name: str, compiled: bool) -> str:
    try:
        return compare(device, name, compiled)
    except Exception as error:  # the other layers are still worth checking
        return f"FAILED: {error!r}"


def check_compiled_layers(report: Report, device: str, deadline: float) -> None:
    with multiprocessing.get_context("spawn").Pool(min(os.cpu_count() or 1, 12)) as pool:
        answers = {name: pool.apply_async(check_layer, [device, name, True]) for name in LAYERS}
        for name, answer in answers.items():
            answer.wait(max(deadline - time.monotonic(), 0))
            report.say(f"{name:22} {answer.get() if answer.ready() else LEFT_OUT}")


def run_script(report: Report, words: list[str], seconds: float | None = None) -> None:
    """With `seconds`, the script is stopped after that long. What it has printed is kept."""
    started = time.monotonic()
    command = [sys.executable, *words]
    with subprocess.Popen(command, cwd=TOP, stdout=subprocess.PIPE, encoding="utf-8") as process:
        timer = Timer(seconds or 0, process.kill)
        if seconds is not None:
            timer.start()
        for line in process.stdout or []:
            report.say(line.rstrip())
        timer.cancel()
    if process.returncode and seconds is not None and time.monotonic() - started >= seconds:
        report.say(f"the rest of {' '.join(words[:2])} was {LEFT_OUT}")
    elif process.returncode:
        report.say(f"{words[0]} FAILED")


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--report", type=Path, default="out/gpu.txt")
    parser.add_argument("--minutes", type=float, default=8)
    args = parser.parse_args(argv)
    device = choose_device(args.device)
    deadline = time.monotonic() + 60 * args.minutes
    report = Report(args.report)

    report.say(f"\n{time.asctime()}: {bench.describe(device)}\n\nLayers, not compiled")
    for name in LAYERS:
        report.say(f"{name:22} {check_layer(str(device), name, compiled=False)}")

    report.say("\nThe quickstart")
    with tempfile.TemporaryDirectory() as out:
        flags = f"--device={device}", f"--out_dir={out}/run", f"--data_dir={out}/data"
        run_script(report, ["train.py", "config/quickstart.py", "--plot=false", *flags])

    report.say("\nLayers, compiled")
    why_not = why_not_compile(Config(compile=True), device, 0)
    if why_not:
        report.say(f"{LEFT_OUT}: {why_not}")
    else:
        check_compiled_layers(report, str(device), deadline)

    for table in ("heads", "widths"):
        words = ["bench.py", table, "--rounds=5", f"--device={device}"]
        run_script(report, words, seconds=max(deadline - time.monotonic(), 0))

    if report.count("FAILED"):
        raise ValueError(f"{report.count('FAILED')} checks failed; see {args.report}")
    report.say(f"\nNothing failed. Checks and timings that did not run: {report.count(LEFT_OUT)}.")


if __name__ == "__main__":
    run_command(main)
