"""What it takes to open files that earlier releases stored. No other file knows old formats.

Checkpoint formats:
    1   the first
    2   adds `ffn_hashes`, and the best evaluation in `progress`
    3   adds `roles`, `code` and `reading`
    4   adds `precision` and `files_read`, marks few-bit weights, and moves one kind of multiplier
    5   adds `gradients`, `wandb_id` and `one_random_stream`, holds each role as one word, and moves
        `ffn_init` among the model's settings
"""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from nanopoly.configurator import Config
from nanopoly.model_files import model_file

CHECKPOINT_FORMAT = 5


def upgraded_checkpoint(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """The checkpoint, with every key that today's format has."""
    missing: dict[str, Any] = dict(ffn_hashes={}, roles={}, code={}, reading={}, files_read={})
    missing["gradients"] = {}
    checkpoint = missing | {"precision": checkpoint["config"]["dtype"]} | checkpoint
    progress = checkpoint.get("progress")
    if progress and progress["history"] and not progress.get("best"):
        progress["best"] = min(progress["history"], key=lambda line: line["val_loss"])
    if checkpoint["format"] < 4:  # a multiplier of an FFN's output now belongs to its block
        checkpoint["model"] = {
            re.sub(r"^(blocks\.\d+)\.ffn\.rescale$", r"\1.rescale", name): tensor
            for name, tensor in checkpoint["model"].items()
        }
    if checkpoint["format"] < 5:
        checkpoint["one_random_stream"] = True
        checkpoint["roles"] = {name: role["kind"] for name, role in checkpoint["roles"].items()}
        config = checkpoint["config"]
        if config.pop("ffn_init", None) == "model":
            config["model_args"]["ffn_init"] = "model"
    return checkpoint


@contextmanager
def one_random_stream(config: Config) -> Iterator[Config]:
    """Up to format 4, a whole model was built from one random stream, and so it must be again.

    A layer may draw something that a checkpoint does not hold, such as a fixed permutation.
    """
    # ffn_init would draw more numbers, only for weights that the checkpoint replaces.
    model_args = {key: value for key, value in config.model_args.items() if key != "ffn_init"}
    file = model_file(config.model)
    with mock.patch.object(file, "_own_random_stream", nullcontext, create=True):
        yield replace(config, model_args=model_args)


def match_old_multipliers(model: Any, weights: dict[str, Tensor]) -> None:
    """Change the model and a checkpoint's `weights`, so that they have the same multipliers.

    Up to format 3, a guest's multiplier for "rescale" could sit on any Linear, whatever its name.
    """
    modules = dict(model.named_modules())
    one = torch.ones((), device=next(model.parameters()).device)
    for key in weights.keys() - model.state_dict().keys():
        path, _, name = key.rpartition(".")
        if name == "rescale" and hasattr(modules.get(path), "rescale"):
            modules[path].rescale = one.clone()
        elif name == "alpha" and isinstance(modules.get(path), nn.Linear):
            modules[path].register_buffer("alpha", one.clone())
            modules[path].forward = partial(_with_alpha, modules[path])
    for key, _ in model.named_buffers():
        if re.fullmatch(r"blocks\.\d+\.(rescale|ffn\.proj_out\.alpha)", key):
            weights.setdefault(key, one)  # the checkpoint has the multiplier in another place


def _with_alpha(linear: Any, input: Tensor) -> Tensor:
    return type(linear).forward(linear, linear.alpha * input)


def runs_by_arm(study: dict[str, Any]) -> dict[str, list[dict[str, Any]]]:
    """A study's runs. One that had `learning_rates` gets a plain arm for each rate, best first."""
    groups: dict[str, dict[float, list]] = {}
    for run in study["runs"]:
        groups.setdefault(run["arm"], {}).setdefault(run["learning_rate"], []).append(run)

    def mean_loss(runs: list[dict[str, Any]]) -> float:
        return fmean(r["best"]["val_loss"] if r["status"] == "finished" else math.inf for r in runs)

    arms = {}
    for name, by_rate in groups.items():
        for runs in sorted(by_rate.values(), key=mean_loss):
            label = f"{name} at {runs[0]['learning_rate']:g}" if len(by_rate) > 1 else name
            arms[label] = runs
    return arms
