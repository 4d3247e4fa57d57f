"""Run the scripts as a user does: in this process where that is enough, else in a new one."""

import json
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

from nanopoly import prepare, train
from nanopoly.configurator import Config
from nanopoly.errors import run_command

ROOT = Path(__file__).parent.parent
TINY = [
    *("--n_layer=1", "--n_head=2", "--n_embd=16", "--block_size=16", "--batch_size=8"),
    *("--max_iters=6", "--eval_interval=3", "--learning_rate=1e-2", "--device=cpu", "--plot=false"),
]
SMALL_PYRAMID = ["--model=pyramid", "--levels=[(2, 2), (1, 4)]", "--n_embd=None", "--n_layer=2"]
posix_only = pytest.mark.skipif(os.name != "posix", reason="sends POSIX signals")


def run(script, *args):
    with mock.patch.object(sys, "argv", [script.__name__, *map(str, args)]):
        run_command(script.main)


def refusal(script, *args):
    """The message with which a script exits: one or two lines, and no traceback."""
    with pytest.raises(SystemExit) as stop:
        run(script, *args)
    message = stop.value.code
    assert isinstance(message, str) and len(message.splitlines()) <= 2, message
    return message


def run_inline(monkeypatch):
    """Make a study run train.py in this process. Returns the list of its commands so far."""
    commands = []

    class Inline:
        def __init__(self, command, **options):
            commands.append(dict(flag[2:].split("=", 1) for flag in command[2:]))
            try:
                run(train, *command[2:])
            except SystemExit as stop:
                options["stderr"].write(str(stop.code).encode())

        poll = terminate = wait = lambda self: 0

    monkeypatch.setattr(subprocess, "Popen", Inline)
    return commands


def start(*args, cwd=ROOT, env=None, **options):
    env = os.environ | {"OMP_NUM_THREADS": "1"} | (env or {})
    pipes = dict(stdout=subprocess.PIPE, stderr=subprocess.PIPE, encoding="utf-8")
    return subprocess.Popen([sys.executable, *map(str, args)], cwd=cwd, env=env, **pipes, **options)


def python(*args, **options):
    """The standard output of a new process, which must succeed."""
    process = start(*args, **options)
    out, err = process.communicate(timeout=600)
    assert process.returncode == 0, err
    return out


def load_dataset(dataset, data_dir="data", encoding="utf-8-sig"):
    return prepare.dataset_for(Config(str(dataset), encoding, str(data_dir)))


def weights_in(out_dir, name="ckpt.pt"):
    return torch.load(Path(out_dir) / name, weights_only=True)["model"]


def same_weights(a, b):
    a, b = weights_in(a), weights_in(b)
    return a.keys() == b.keys() and all(torch.equal(a[name], b[name]) for name in a)


def metrics_in(out_dir):
    return [json.loads(line) for line in (Path(out_dir) / "metrics.jsonl").read_text().splitlines()]
