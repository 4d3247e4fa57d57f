"""The settings of a run. Later wins: the defaults below, a config file, its arm, then the flags."""

import ast
import difflib
import importlib
import inspect
import io
import json
import math
import os
import re
import runpy
import sys
import typing
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from pathlib import Path
from types import ModuleType, UnionType
from typing import Any, Literal

_HERE = Path(__file__).parent


@dataclass
class Config:
    dataset: str = "python_docs"  # a recipe's name, a prepared folder or a text file
    encoding: str = "utf-8-sig"  # of a text file
    data_dir: str = "data"  # where recipes and text files are prepared
    out_dir: str = ""  # by default out/CONFIG, or out/CONFIG-ARM
    init_from: Literal["scratch", "resume"] = "scratch"
    model: str = "triplu"  # triplu, shapes or pyramid: the file model_NAME.py
    seed: int = 1  # fixes the weights, the batches and dropout
    max_iters: int = 5000
    batch_size: int = 32
    block_size: int = 128
    gradient_accumulation_steps: int = 1  # a step sees this many batches, over all processes
    optimizer: Literal["adamw", "muon"] = "adamw"  # muon: for the blocks' matrices only
    learning_rate: float = 3e-4
    schedule: Literal["constant", "cosine", "one_cycle"] = "constant"
    warmup_iters: int | None = None  # by default none, or a tenth of a one_cycle run
    min_lr: float | None = None  # where cosine ends; by default a tenth of learning_rate
    beta1: float = 0.9  # one_cycle moves it between 0.95 and 0.85 instead
    beta2: float = 0.999
    weight_decay: float = 0.1
    decay_all: bool = False  # also decay norms, biases and gains
    grad_clip: float = 1.0  # 0: off
    weight_bits: float = 0.0  # few-bit weights: 1, 1.58 (three values), 2 to 16; 0: off
    eval_interval: int = 500
    eval_tokens: int = 250_000  # evaluation covers a split up to this many tokens; 0: all
    device: str = "auto"  # cuda, else mps, else cpu
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    compile: bool | Literal["auto"] = "auto"  # on CUDA, and for long runs on a CPU
    plot: bool = True  # draw loss.png
    model_args: dict[str, Any] = field(default_factory=dict)  # every other key: for GPTConfig

    def __post_init__(self) -> None:
        for key in ("dataset", "data_dir", "out_dir"):  # a shell leaves the ~ in --key=~/x alone
            setattr(self, key, os.path.expanduser(getattr(self, key)))
        for key, value in vars(self).items():
            if isinstance(value, int | float) and not 0 <= value < math.inf:
                raise ValueError(f"{key} must be finite and not negative, not {value}")
        positive = "max_iters batch_size block_size gradient_accumulation_steps eval_interval"
        for key in [*positive.split(), "learning_rate"]:
            if getattr(self, key) == 0:
                raise ValueError(f"{key} must be above 0")
        if max(self.beta1, self.beta2) >= 1:
            raise ValueError(f"beta1 and beta2 must be below 1, not {self.beta1} and {self.beta2}")
        if self.weight_bits not in (1.58, *range(17)):
            raise ValueError("weight_bits must be 0 (off), 1, 1.58 (three values) or 2 to 16")


# What a config file may say to study.py. A single run passes over these.
STUDY_KEYS: dict[str, Any] = {
    "arms": dict,
    "seeds": list,
    "learning_rates": list,
    "unit": Literal["nats", "bpc", "bpb"],
    "target_loss": float,
}


def load_config(
    path: str | Path | None = None, arm: str | None = None, overrides: dict[str, Any] | None = None
) -> Config:
    settings = read_config_file(path) if path else {}
    arms = settings.get("arms", {})
    if arm is not None and arm not in arms:
        raise ValueError(f"no arm {arm!r} in {path}; it has {', '.join(arms) or 'none'}")
    settings = {key: value for key, value in settings.items() if key not in STUDY_KEYS}
    settings = _overlay(settings, arms.get(arm, {}) | (overrides or {}))

    training_keys = _training_keys()
    keys = training_keys | _model_keys(settings.get("model", Config.model))
    for key in settings.keys() - keys.keys():
        nearest = difflib.get_close_matches(str(key), [*keys, *STUDY_KEYS, "arm"], 1, cutoff=0)[0]
        if nearest == key:
            raise ValueError(f"{key!r} is not a key of one run; see study.py --help")
        raise ValueError(
            f"unknown key {key!r}; did you mean {nearest!r}? "
            "(--help lists the keys; a config's own variables start with _)"
        )
    settings = {key: convert(key, value, keys[key]) for key, value in settings.items()}
    config = Config(
        **{key: value for key, value in settings.items() if key in training_keys},
        model_args={key: value for key, value in settings.items() if key not in training_keys},
    )
    name = Path(path or "run").stem
    config.out_dir = config.out_dir or f"out/{name}" + (f"-{arm}" if arm else "")
    return config


def _overlay(earlier: dict[str, Any], later: dict[str, Any]) -> dict[str, Any]:
    """Later wins. If it names another model, what only the old one understands is dropped."""
    old = earlier.get("model", Config.model)
    if later.get("model", old) != old:
        dropped = {"ffn", *(_model_keys(old).keys() - _model_keys(later["model"]).keys())}
        earlier = {key: value for key, value in earlier.items() if key not in dropped}
    return earlier | later


def read_config_file(path: str | Path, _children: tuple[Path, ...] = ()) -> dict[str, Any]:
    """Run a config and return its assignments, on top of those of its `base`, if it names one."""
    # The configs that come with nanopoly are found from any folder.
    folder = _children[-1].parent if _children else Path()
    places = [folder / os.path.expanduser(path), _HERE / path, _HERE / "config" / path]
    file = next((place.resolve() for place in places if place.is_file()), None)
    if file is None:
        raise ValueError(f"no config file {path}; the built-in ones are in {_HERE / 'config'}")
    if file in _children:
        raise ValueError(f"{path} is its own base")
    try:
        names = runpy.run_path(str(file))
    except Exception as error:  # it is the user's own code, so anything can go wrong in it
        raise ValueError(f"cannot run {path}: {type(error).__name__}: {error}") from error
    if callable(names.get("ffn")):
        raise ValueError("ffn names a kind; add your class to FFNS in the model file, and name it")
    settings = {
        name: convert(name, value, STUDY_KEYS[name]) if name in STUDY_KEYS else value
        for name, value in names.items()
        if not (name.startswith("_") or callable(value) or inspect.ismodule(value))
    }
    if not all(isinstance(arm, dict) for arm in settings.get("arms", {}).values()):
        raise ValueError(f"arms in {path} must map each name to a dict of overrides")
    if "base" in settings:
        base = convert("base", settings.pop("base"), str)
        settings = _overlay(read_config_file(base, (*_children, file)), settings)
    return settings


def model_file(name: str) -> ModuleType:
    models = sorted(path.stem.removeprefix("model_") for path in _HERE.glob("model_*.py"))
    if name not in models:
        raise ValueError(f"unknown model {name!r}; choose from {', '.join(models)}")
    return importlib.import_module(f"model_{name}")


def _training_keys() -> dict[str, Any]:
    return {key.name: key.type for key in fields(Config) if key.name != "model_args"}


def _model_keys(name: str) -> dict[str, Any]:
    hints = typing.get_type_hints(model_file(name).GPTConfig)
    taken = {"vocab_size", *_training_keys()}  # the dataset and the run fill these in
    return {key: hint for key, hint in hints.items() if key not in taken}


# ---- The command line ----


def convert(key: str, value: Any, hint: Any) -> Any:
    """`value` as plain data of the key's type. Text, as flags give it, is parsed if need be."""
    if isinstance(value, Path | range):
        value = str(value) if isinstance(value, Path) else list(value)
    if isinstance(value, str) and hint is not str:
        value = _parse(value)
    try:
        value = json.loads(json.dumps(value))  # a checkpoint must be able to hold it
    except TypeError as error:
        raise ValueError(f"{key} must be plain numbers, text, lists or dicts: {error}") from error
    is_union = typing.get_origin(hint) in (typing.Union, UnionType)
    for option in typing.get_args(hint) if is_union else [hint]:
        kind = typing.get_origin(option) or option
        if kind is Any or kind is type(value):
            return value
        if kind is Literal and value in typing.get_args(option):
            return value
        if kind is float and type(value) is int:
            return float(value)
        if kind is int and type(value) is float and value.is_integer():  # --max_iters=1e3
            return int(value)
        if kind is bool and value in (0, 1):
            return bool(value)
        if getattr(kind, "__name__", "") in ("tuple", "Sequence") and type(value) is list:
            return value
    expected = getattr(hint, "__name__", "") if type(hint) is type else str(hint)
    expected = expected.replace("typing.", "").replace("Literal", "one of ")
    raise ValueError(f"{key} must be {expected}, not {value!r}")


def _parse(text: str) -> Any:
    word = text.lower() if text.lower() in ("true", "false") else text
    for parser in (json.loads, ast.literal_eval):
        try:
            return parser(word)
        except (ValueError, SyntaxError, TypeError):
            continue
    return None if text.lower() == "none" else text


def parse_flags(argv: list[str], usage: str | None) -> tuple[str | None, dict[str, Any]]:
    """Split `CONFIG --a=1 --b 2 --c` into the config's path and {"a": "1", "b": "2", "c": True}."""
    path, flags, waiting = None, dict[str, Any](), None
    for word in argv:
        if word in ("-h", "--help"):
            # Config's fields and their comments are the help, so the two cannot drift apart.
            lines = inspect.getsource(Config).partition("    model_args")[0].splitlines()[2:]
            print(usage, "Training keys:", *lines, sep="\n")
            print("Model keys: each field of GPTConfig in model_NAME.py, such as ffn and n_layer.")
            sys.exit(0)
        if word.startswith("--"):
            key, equals, value = word[2:].partition("=")
            flags[key], waiting = (value, None) if equals else (True, key)
        elif waiting and (path or not word.endswith(".py")):
            flags[waiting], waiting = word, None
        elif path is None:
            path, waiting = word, None
        else:
            raise ValueError(f"unexpected {word!r}; give one config file, then --key=value flags")
    return path, flags


def run_command(main: Callable[[list[str]], None]) -> None:
    """Run a script's main, so that a user's mistake ends in a line and not in a traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace", line_buffering=True)  # for ASCII terminals
    try:
        main(sys.argv[1:])
    except (ValueError, OSError, FloatingPointError) as error:
        sys.exit(f"error: {error}")
    except (MemoryError, RuntimeError) as error:  # torch runs out of memory with a RuntimeError
        if isinstance(error, RuntimeError) and not re.search(
            "(out of|allocate) memory", str(error)
        ):
            raise
        sys.exit("error: out of memory; use a smaller --batch_size, --block_size or model")
    except KeyboardInterrupt:
        sys.exit(130)
