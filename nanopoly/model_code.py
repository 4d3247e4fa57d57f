"""The code of a checkpoint's model: the copy that its run keeps, and which files it may run."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from nanopoly import TOP, code_hashes, model_files
from nanopoly.configurator import Config
from nanopoly.errors import is_ours, warn
from nanopoly.files import set_aside, write_atomically
from nanopoly.model_files import Spec, place_hash, place_of

FOLDER = "model_code"  # beside the checkpoints


def read(config: Config) -> dict[Path, bytes]:
    """The files of the model and its layers, with the user's own files that those import."""
    code = {}
    for top in map(Path.resolve, model_files.files_of(config.model, config.ffn)):
        # We keep a file's place below the current folder, since two files may have one name.
        keeps_place = top.is_relative_to(Path.cwd()) and FOLDER not in top.parts
        home = Path.cwd() if keeps_place else top.parent
        for file in code_hashes.imported([top]):
            if file == top or (file.is_relative_to(top.parent) and not is_ours(file)):
                code[file.relative_to(home)] = file.read_bytes()
    return code


def save_copy(code: dict[Path, bytes], run_folder: Path) -> None:
    copies = {run_folder / FOLDER / name: text for name, text in code.items()}
    if any(path.exists() and path.read_bytes() != text for path, text in copies.items()):
        set_aside(run_folder, [FOLDER])  # best.pt may be from before the edit
    for path, text in copies.items():
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            with write_atomically(path) as file:
                file.write(text)


def warn_of_edits(checkpoint: dict[str, Any], config: Config) -> None:
    code = code_hashes.hashes(model_files.files_of(config.model, config.ffn))
    edited = code_hashes.edited(checkpoint["code"], code) if checkpoint["code"] else []
    if edited:
        cause = f"{', '.join(edited)} changed after this model was trained"
        warn(f"{cause}, so it may score otherwise{advice_on_copy(checkpoint)}")
    for path in code_hashes.changed_files(checkpoint["files_read"]):
        if Path(path).exists():  # from another folder, a relative path leads nowhere
            warn(f"{path} changed after this model was trained, so it may score otherwise")


def advice_on_copy(checkpoint: dict[str, Any]) -> str:
    """The end of a message, which names the copy. Resuming after an edit sets that aside."""
    folder = Path(checkpoint.get("folder", ""))
    for copy in [folder / FOLDER, *folder.glob(f"previous-*/{FOLDER}")]:
        paths = sorted(copy.rglob("*.py"))
        hashes = {code_hashes.file_hash(path) for path in paths}
        if paths and hashes <= set(checkpoint["code"].values()):
            flags = " ".join(f"--ffn_file={path}" for path in paths)
            return f"; to use the code that it was trained with, add {flags}"
    return ""


# ---- Which code a checkpoint may run ----


def with_named_files(
    config: Config, files: str | Sequence[str], ffn_hashes: dict[str, str], named_model: str
) -> Config:
    """The config, with its model file and its guests taken from `files`. Others are refused."""
    files = [files] if isinstance(files, str) else [str(file) for file in files]
    files = [file for file in files if file]
    model = _named_model(config.model, files, named_model)
    layer_files = [file for file in files if Path(file).name != _file_name(config.model)]

    def relocated(spec: Spec) -> Any:
        place = place_of(spec)
        if not place or model_files.is_built_in(place):
            return spec.get("kind")
        stored_hash = ffn_hashes.get(place)
        same_code = [file for file in files if place_hash(file) == stored_hash]
        same_name = [file for file in files if Path(file).name == Path(place).name]
        only_choice = layer_files if len(layer_files) == 1 else []
        found = same_code or same_name or only_choice
        if not found:
            cause = f"this model's layer is code in {place!r}, which a checkpoint never runs"
            raise ValueError(f"{cause}; if you trust that file, name it with --ffn_file")
        return found[0] + spec["kind"].removeprefix(place)

    model_args = dict(config.model_args)
    if "ffn" in model_args:
        model_args["ffn"] = model_files.with_kinds(model_args["ffn"], relocated)
    return replace(config, model=model, model_args=model_args)


def _file_name(model: str) -> str:
    return f"model_{model_files.model_name(model)}.py"


def _named_model(model: str, files: list[str], named_model: str) -> str:
    """The setting `model`, or the path of a file that the user gave in its place."""
    given = [file for file in files if Path(file).name == _file_name(model)]
    ours = [str(path) for path in TOP.glob("model_*.py") if path.stem == f"model_{model}"]
    if given and ours and place_hash(given[0]) == place_hash(ours[0]):
        return model  # unlike a path, the name needs no flag later
    if given:
        return given[0]
    if ours or model == named_model:
        return model
    cause = f"this model is code in {_file_name(model)}, which a checkpoint never runs"
    raise ValueError(f"{cause}; if you trust that file, add --ffn_file={_file_name(model)}")
