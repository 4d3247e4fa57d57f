"""Build a model from a config, and keep it in a run folder.

ckpt.pt        the latest weights, and all that resuming needs
best.pt        the weights with the lowest validation loss
metrics.jsonl  a line for each evaluation
result.json    how the run ended
"""

import hashlib
import inspect
import io
import json
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, fields
from functools import cache
from itertools import count
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor, nn

from configurator import Config, model_file
from hardware import choose_device
from quantize import few_bit_weights
from tokenizer import Tokenizer

_FORMAT = 1
_RUN_FILES = ("ckpt.pt", "best.pt", "metrics.jsonl", "result.json", "loss.png")
Model = Any  # the GPT of any model file: they share an interface, not a base class


def build_model(config: Config, vocab_size: int) -> Model:
    """A new model. Each module is seeded by its name, so a change to one moves no other."""
    file = model_file(config.model)
    run_keys = asdict(config) | {"vocab_size": vocab_size}
    shared = {
        key.name: run_keys[key.name] for key in fields(file.GPTConfig) if key.name in run_keys
    }
    torch.manual_seed(config.seed)  # for what is not seeded by name below
    with _watching_ffns() as customised:
        model = file.GPT(file.GPTConfig(**shared | config.model_args))
    # Children go first, so that a layer's own reset_parameters can overrule theirs.
    for name, module in reversed(list(model.named_modules())):
        if hasattr(module, "reset_parameters") and module not in customised:
            torch.manual_seed(zlib.crc32(f"{config.seed} {name}".encode()))
            module.reset_parameters()
    return model


@contextmanager
def _watching_ffns() -> Iterator[set[nn.Module]]:
    """Collect the parts to which an FFN's __init__ gives starting values of its own choice.

    A user's layer may zero its proj_out, say. Seeding that again would silently undo the idea.
    """
    as_built: dict[nn.Module, list[Tensor]] = {}
    customised: set[nn.Module] = set()

    def on_assignment(parent: nn.Module, name: str, child: nn.Module | None) -> None:
        for part in child.modules() if child is not None else []:
            now = [p.detach() for p in part.parameters(recurse=False)]
            if part not in as_built:
                as_built[part] = [p.clone() for p in now]
            elif name == "ffn" and not all(map(torch.equal, now, as_built[part])):
                customised.add(part)

    with nn.modules.module.register_module_module_registration_hook(on_assignment):
        yield customised


def full_config(config: Config, model: Model) -> dict[str, Any]:
    """The config as plain data, with the model's defaults written out in case they ever change."""
    stored = asdict(config)
    model_args = {key: value for key, value in asdict(model.config).items() if key not in stored}
    del model_args["vocab_size"]
    return json.loads(json.dumps(stored | {"model_args": model_args}))


def run_identity(config: Config, data_fingerprint: str) -> str:
    """A hash of what decides a run's outcome: its settings, its data and its model file."""
    places = ("dataset", "encoding", "data_dir", "out_dir", "init_from", "plot")
    settings = {key: value for key, value in asdict(config).items() if key not in places}
    settings["device"] = choose_device(config.device).type  # one GPU is as good as the next
    return _digest(
        json.dumps([settings, data_fingerprint, model_hash(config.model)], sort_keys=True)
    )


@cache  # of the file as this process first saw it, which is what it runs
def model_hash(name: str) -> str:
    return _digest(Path(inspect.getfile(model_file(name))).read_text(encoding="utf-8"))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def load_model(
    checkpoint: dict[str, Any], device: str | torch.device = "cpu"
) -> tuple[Model, Tokenizer]:
    """A checkpoint's model, ready to evaluate, and its tokenizer."""
    config, tokenizer = Config(**checkpoint["config"]), Tokenizer.from_dict(checkpoint["tokenizer"])
    model = build_model(config, len(tokenizer.tokens))
    load_weights(model, checkpoint)
    if config.weight_bits:
        model.load_state_dict(few_bit_weights(model, config.weight_bits), strict=False)
    return model.to(device).eval(), tokenizer


def load_weights(model: Model, checkpoint: dict[str, Any]) -> None:
    try:
        model.load_state_dict(checkpoint["model"])
    except RuntimeError as error:
        cause = str(error).splitlines()[1].strip()
        raise ValueError(f"the model file has changed since this checkpoint: {cause}") from error


# ---- Files ----


@contextmanager
def write_atomically(path: Path) -> Iterator[BinaryIO]:
    """A crash at any moment leaves either the old file or the new one."""
    partial = path.with_name(path.name + ".partial")
    with open(partial, "wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def save_checkpoint(path: Path, **contents: Any) -> None:
    buffer = io.BytesIO()  # written by us, so that a full disk is reported as one
    torch.save({"format": _FORMAT, **contents}, buffer)
    with write_atomically(path) as file:
        file.write(buffer.getbuffer())


def load_checkpoint(path: str | Path) -> dict[str, Any]:
    """A checkpoint file, or a run folder's best one. Only plain data is read; no code runs."""
    path = Path(os.path.expanduser(path))
    if (path / "study.json").exists() and not (path / "ckpt.pt").exists():
        raise ValueError(f"{path} holds a study; name one of the run folders inside it")
    if path.is_dir():  # a run stopped before its first evaluation has only the latest
        path /= "best.pt" if (path / "best.pt").exists() else "ckpt.pt"
    if not path.exists():
        raise ValueError(f"no checkpoint at {path}; train first, or check --out_dir")
    try:
        with open(path, "rb") as file:
            checkpoint = torch.load(file, map_location="cpu", weights_only=True)
        version = dict(checkpoint)["format"]
    except Exception as error:  # a damaged file can fail in any of the unpickler's ways
        raise ValueError(
            f"{path} is truncated, holds code or is not a nanopoly checkpoint; "
            "use another copy, or train again"
        ) from error
    if version != _FORMAT:
        raise ValueError(f"{path} has format {version}, not {_FORMAT}; upgrade nanopoly")
    return checkpoint


def save_json(path: Path, contents: dict[str, Any]) -> None:
    with write_atomically(path) as file:
        file.write(json.dumps({"format": _FORMAT, **contents}, indent=1).encode() + b"\n")


def load_json(path: Path) -> dict[str, Any]:
    try:
        contents = json.loads(path.read_bytes())
        version = contents.pop("format")
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is damaged or is not nanopoly's; move it away") from error
    if version != _FORMAT:
        raise ValueError(f"{path} has format {version}, not {_FORMAT}; upgrade nanopoly")
    return contents


def set_aside(out_dir: Path) -> None:
    """Move an earlier run's files into a new subfolder."""
    if old := [out_dir / name for name in _RUN_FILES if (out_dir / name).exists()]:
        folder = next(path for n in count(1) if not (path := out_dir / f"previous-{n}").exists())
        folder.mkdir()
        for path in old:
            path.rename(folder / path.name)
        print(f"moved the earlier run to {folder}")
