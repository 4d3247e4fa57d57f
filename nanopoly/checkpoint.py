"""Storing a model, and loading it again."""

import io
import zipfile
from collections.abc import Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import torch

from nanopoly import model_code, old_formats
from nanopoly.build import Model, build_model
from nanopoly.configurator import Config
from nanopoly.data.tokenizer import Tokenizer
from nanopoly.errors import warn
from nanopoly.few_bits import few_bit_weights, unpack
from nanopoly.files import write_atomically
from nanopoly.model_files import model_file

# A model file alone rounds nothing, so it would load a few-bit run as a different model. With this
# key among the weights, load_state_dict refuses, and its message shows the key.
_FEW_BITS = "this model rounds to few bits; load it with nanopoly.checkpoint.load_model"


def save_checkpoint(path: Path, **contents: Any) -> None:
    if contents["config"]["weight_bits"] or contents["config"]["activation_bits"]:
        contents["model"] = contents["model"] | {_FEW_BITS: torch.zeros(0)}
    buffer = io.BytesIO()  # we write the file ourselves, so that a full disk is reported as one
    torch.save({"format": old_formats.CHECKPOINT_FORMAT, **contents}, buffer)
    with write_atomically(path) as file:
        file.write(buffer.getbuffer())


def load_checkpoint(path: str | Path) -> dict[str, Any]:
    """A checkpoint file, or a run folder's best one. Only plain data is read, and no code runs."""
    path = _checkpoint_file(Path(path).expanduser())
    try:
        with zipfile.ZipFile(path) as archive:  # torch itself does not look at the checksums
            if archive.testzip():
                raise zipfile.BadZipFile
        with open(path, "rb") as file:
            checkpoint = torch.load(file, map_location="cpu", weights_only=True)
        version = dict(checkpoint)["format"]
        if version in range(1, old_formats.CHECKPOINT_FORMAT + 1):
            checkpoint["model"].pop(_FEW_BITS, None)
            return old_formats.upgraded_checkpoint(checkpoint) | {"folder": str(path.parent)}
    except Exception as error:  # a damaged file can fail in any of the unpickler's ways
        cause = f"{path} is damaged, holds code or is not a nanopoly checkpoint"
        raise ValueError(f"{cause}; use another copy, or train again") from error
    raise ValueError(f"{path} has format {version}, which is too new; upgrade nanopoly")


def _checkpoint_file(path: Path) -> Path:
    if (path / "study.json").exists() and not (path / "ckpt.pt").exists():
        raise ValueError(f"{path} holds a study; name one of the run folders inside it")
    if path.is_dir():  # a run that stopped before its first evaluation has no best.pt
        found = [name for name in ("best.pt", "ckpt.pt", "packed.pt") if (path / name).exists()]
        path /= found[0] if found else "ckpt.pt"
    if not path.exists():
        raise ValueError(f"no checkpoint at {path}; train first, or check --out_dir")
    return path


def load_model(
    checkpoint: dict[str, Any], device: str | torch.device = "cpu", ffn_file: Sequence[str] = ()
) -> tuple[Model, Tokenizer]:
    """A checkpoint's model, ready to evaluate, and its tokenizer.

    The code of a layer from another file is run only if `ffn_file` names that file.
    """
    config = config_of(checkpoint, ffn_file)
    model_code.warn_of_edits(checkpoint, config)
    tokenizer = Tokenizer.from_dict(checkpoint["tokenizer"])
    model = build_model(config, len(tokenizer.tokens), checkpoint, device)
    load_weights(model, checkpoint)
    if config.weight_bits and "packed" not in checkpoint:  # packed weights are rounded already
        model.load_state_dict(few_bit_weights(model, config.weight_bits), strict=False)
    return model.eval(), tokenizer


def config_of(
    checkpoint: dict[str, Any], ffn_file: str | Sequence[str] = (), named_model: str = ""
) -> Config:
    """A checkpoint's settings, without any that have since been taken out of the code.

    A checkpoint may come from anyone, so we never import a file just because it names one. The
    user must have named it too, in `ffn_file` or as the model of a run.
    """

    def known(settings: dict[str, Any], config_class: Any) -> dict[str, Any]:
        names = {key.name for key in fields(config_class)}
        for key in settings.keys() - names:
            warn(f"ignoring the checkpoint's {key}={settings[key]!r}, which is no longer a setting")
        return {key: value for key, value in settings.items() if key in names}

    config = Config(**known(checkpoint["config"], Config))
    config = model_code.with_named_files(config, ffn_file, checkpoint["ffn_hashes"], named_model)
    return replace(config, model_args=known(config.model_args, model_file(config.model).GPTConfig))


def load_weights(model: Model, checkpoint: dict[str, Any]) -> None:
    weights = dict(checkpoint["model"])
    for name, packed in checkpoint.get("packed", {}).items():
        weights[name] = unpack(packed, checkpoint["config"]["weight_bits"])
    old_formats.match_old_multipliers(model, weights)
    try:
        model.load_state_dict(weights)
    except RuntimeError as error:
        cause = str(error).splitlines()[1].strip()
        cause = f"the model file has changed since this checkpoint: {cause.rstrip('.')}"
        raise ValueError(cause + model_code.advice_on_copy(checkpoint)) from error
    # A layer that follows a schedule may keep, in evaluation, the state of its last training step.
    model.set_step(max(checkpoint["step"] - 1, 0))
    model.set_step(None)
