"""Storing a model, and loading it again."""

import io
import os
import zipfile
from collections.abc import Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import torch

from nanopoly import guests, sources
from nanopoly.build import Model, build_model
from nanopoly.configurator import Config, model_file
from nanopoly.errors import warn
from nanopoly.few_bits import few_bit_weights, unpack
from nanopoly.files import write_atomically
from nanopoly.tokenizer import Tokenizer

_FORMAT = 3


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
        found = [name for name in ("best.pt", "ckpt.pt", "packed.pt") if (path / name).exists()]
        path /= found[0] if found else "ckpt.pt"
    if not path.exists():
        raise ValueError(f"no checkpoint at {path}; train first, or check --out_dir")
    try:
        with zipfile.ZipFile(path) as archive:  # torch itself does not look at the checksums
            if archive.testzip():
                raise zipfile.BadZipFile
        with open(path, "rb") as file:
            checkpoint = torch.load(file, map_location="cpu", weights_only=True)
        version = dict(checkpoint)["format"]
    except Exception as error:  # a damaged file can fail in any of the unpickler's ways
        cause = f"{path} is damaged, holds code or is not a nanopoly checkpoint"
        raise ValueError(f"{cause}; use another copy, or train again") from error
    if version not in range(1, _FORMAT + 1):
        raise ValueError(f"{path} has format {version}, which is too new; upgrade nanopoly")
    return checkpoint


def load_model(
    checkpoint: dict[str, Any], device: str | torch.device = "cpu", ffn_file: Sequence[str] = ()
) -> tuple[Model, Tokenizer]:
    """A checkpoint's model, ready to evaluate, and its tokenizer.

    The code of a layer from another file is run only if `ffn_file` names that file.
    """
    config = config_of(guests.vouched_for(checkpoint, ffn_file))
    tokenizer = Tokenizer.from_dict(checkpoint["tokenizer"])
    model = build_model(config, len(tokenizer.tokens), checkpoint)
    before, now = checkpoint.get("code"), sources.hashes(guests.files_of(config))
    if not before:  # an older format, which has only a hash of each layer's own file
        before, now = checkpoint.get("ffn_hashes", {}), guests.hashes(config)
    if edited := sources.edited(before, now):
        warn(f"{', '.join(edited)} changed after this model was trained, so it may score otherwise")
    load_weights(model, checkpoint)
    if config.weight_bits and "packed" not in checkpoint:  # rounding twice would change them
        model.load_state_dict(few_bit_weights(model, config.weight_bits), strict=False)
    return model.to(device).eval(), tokenizer


def config_of(checkpoint: dict[str, Any]) -> Config:
    """Its settings, without any that have since been taken out of the code."""

    def known(settings: dict[str, Any], keys: Any) -> dict[str, Any]:
        names = {key.name for key in fields(keys)}
        for key in settings.keys() - names:
            warn(f"ignoring the checkpoint's {key}={settings[key]!r}, which is no longer a setting")
        return {key: value for key, value in settings.items() if key in names}

    config = Config(**known(checkpoint["config"], Config))
    return replace(config, model_args=known(config.model_args, model_file(config.model).GPTConfig))


def load_weights(model: Model, checkpoint: dict[str, Any]) -> None:
    packed = checkpoint.get("packed", {})
    rounded = {name: unpack(packed[name], checkpoint["config"]["weight_bits"]) for name in packed}
    try:
        model.load_state_dict(checkpoint["model"] | rounded)
    except RuntimeError as error:
        cause = str(error).splitlines()[1].strip()
        raise ValueError(f"the model file has changed since this checkpoint: {cause}") from error
    model.set_step(max(checkpoint["step"] - 1, 0))  # a layer's schedule may stay where it ended
    model.set_step(None)
