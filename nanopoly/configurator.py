"""The settings of a run. Later wins: the defaults below, a config file, its arm, then the flags."""

import ast
import difflib
import importlib.machinery
import inspect
import itertools
import json
import math
import os
import runpy
import sys
import typing
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from pathlib import Path
from types import ModuleType, UnionType
from typing import Any, Literal

from nanopoly import TOP
from nanopoly.errors import warn

TABLES = (".csv", ".tsv")
ROW_FILES = (".jsonl", ".ndjson", ".jl", ".json", *TABLES)  # the endings of files that hold rows


@dataclass
class Config:
    dataset: str = "python_docs"  # a recipe, a text, JSON or CSV file, or a folder: docs/data.md
    encoding: str = "utf-8-sig"  # of text files
    data_dir: str = "data"  # where recipes and text files are prepared
    out_dir: str = ""  # by default out/CONFIG, or out/CONFIG-ARM
    init_from: str = "scratch"  # or "resume", or a run folder or checkpoint to fine-tune
    model: str = "triplu"  # triplu, shapes or pyramid: the file model_NAME.py
    seed: int = 1  # fixes the weights, the batches and dropout
    max_iters: int = 5000
    batch_size: int = 32
    block_size: int = 128
    gradient_accumulation_steps: int = 1  # a step sees this many batches, over all processes
    optimizer: Literal["adamw", "muon"] = "adamw"  # muon: for the blocks' matrices only
    learning_rate: float = 3e-4
    schedule: Literal["constant", "cosine", "linear", "one_cycle"] = "constant"
    warmup_iters: int | None = None  # by default none, or a tenth of a one_cycle run
    min_lr: float | None = None  # where cosine or linear ends; by default learning_rate / 10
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
    compile: bool | Literal["auto", "blocks"] = "auto"  # on CUDA, and for long runs on a CPU
    plot: bool = True  # draw loss.png
    model_args: dict[str, Any] = field(default_factory=dict)  # every other key: for GPTConfig
    text_field: str | list[str] = "text"  # the field or column that holds a row's text; or several
    line_documents: bool = False  # each line is a document, as in a list of names
    tokenizer: Literal["auto", "char", "bpe", "gpt2"] = "auto"  # auto: the dataset's own, or char
    tokenizer_from: str = ""  # a run whose tokenizer to use, or a folder with GPT-2's vocab.json
    log_interval: int = 0  # print loss, rate, gradient norm and speed every so many steps; 0: off
    wandb_log: bool = False  # also log to Weights & Biases
    wandb_project: str = "nanopoly"
    wandb_run_name: str = ""  # by default the name of out_dir
    ffn_file: str | list[str] = ""  # the code of a checkpoint's own layer, to fine-tune it
    activation_bits: int = 0  # round the values, that is each LayerNorm's output: 2 to 16; 0: off
    value_noise: float = 0.0  # in training, add noise of this many σ to the values
    value_dropout: float = 0.0  # in training, drop this share of the values
    weight_noise: float = 0.0  # in training, multiply every weight by 1 + this × ε
    even_batches: bool = False  # read all of the text equally often, and not at random

    def __post_init__(self) -> None:
        for key in ("dataset", "data_dir", "out_dir", "init_from", "tokenizer_from"):
            setattr(self, key, os.path.expanduser(getattr(self, key)))  # shells leave --key=~/x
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
        if self.activation_bits not in (0, *range(2, 17)):
            raise ValueError("activation_bits must be 0 (off) or 2 to 16")
        if self.value_dropout >= 1:
            raise ValueError(f"value_dropout must be below 1, not {self.value_dropout}")


# What a config file may say to study.py. A single run passes over these.
STUDY_KEYS: dict[str, Any] = {
    "arms": dict,
    "seeds": list,
    "learning_rates": list,
    "tune": dict,
    "tuning_seed": int,
    "unit": Literal["nats", "bpc", "bpb"],
    "target_loss": float,
    "split": Literal["val", "heldout"],
    "corrected": bool,
}

# Past these, a number overflows, or the model takes for ever to build.
_LIMITS = {
    **dict.fromkeys(["n_embd", "n_head", "attn_width"], 16_384),
    **dict.fromkeys(["batch_size", "block_size", "gradient_accumulation_steps"], 10**6),
    **dict.fromkeys(["max_iters", "warmup_iters"], 10**15),
    **dict.fromkeys(["learning_rate", "min_lr", "grad_clip", "value_noise", "weight_noise"], 1e30),
    **dict(n_layer=1000, weight_decay=10**6, seed=2**64 - 1),
}

_INSTEAD_OF_NANOGPTS = {
    "eval_iters": "set eval_tokens, to eval_iters × batch_size × block_size",
    "eval_only": "run evaluate.py",
    "always_save_checkpoint": "ckpt.pt is always the latest, and best.pt the best",
    "bias": "it has no counterpart, as each model file fixes its own biases",
    "decay_lr": "set schedule to 'cosine' or 'constant'",
    "lr_decay_iters": "schedule='cosine' decays until max_iters",
    "backend": "it follows device: nccl on CUDA, else gloo",
}


# Layers that were given as classes, as from a notebook, by the names that stand for them.
GIVEN_LAYERS: dict[str, Callable] = {}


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
    if unknown := [key for key in settings if key not in keys]:
        raise ValueError(_explain_unknown(unknown, list(keys)))
    settings = {key: convert(key, value, keys[key]) for key, value in settings.items()}
    for key, limit in _LIMITS.items():
        if isinstance(value := settings.get(key), int | float) and value > limit:
            raise ValueError(f"{key} must be at most {limit:,}, not {value:,}")
    if (size := _largest_size([settings.get("ffn"), settings.get("levels")])) > 10**6:
        raise ValueError(f"sizes in ffn and levels must be at most 1,000,000, not {size:,}")
    model_args = {key: settings.pop(key) for key in list(settings) if key not in training_keys}
    config = Config(**settings, model_args=model_args)
    name = Path(path or "run").stem
    config.out_dir = config.out_dir or f"out/{name}" + (f"-{arm}" if arm else "")
    if config.init_from not in ("scratch", "resume") and not os.path.exists(config.init_from):
        rule = "init_from must be scratch, resume, or a run folder or checkpoint"
        hint = "\nGPT-2's weights do not fit these models" if "gpt2" in config.init_from else ""
        raise ValueError(f"{rule}; there is no {config.init_from!r}{hint}")
    _warn_of_idle_keys(config)
    return config


def _largest_size(value: Any) -> int:
    if isinstance(value, dict):
        value = [value.get(key) for key in ("hidden", "multiplier", "run", "rise")]
    if isinstance(value, list):
        return max(map(_largest_size, value), default=0)
    return value if isinstance(value, int) else 0


def _explain_unknown(unknown: list[str], keys: list[str]) -> str:
    if theirs := [key for key in unknown if key in _INSTEAD_OF_NANOGPTS]:
        advice = "; ".join(f"{key} ({_INSTEAD_OF_NANOGPTS[key]})" for key in theirs)
        return f"leave out nanoGPT's {advice}"
    key = unknown[0]
    if key == "vocab_size":
        return "vocab_size comes from the dataset; see prepare.py --tokenizer bpe --vocab_size N"
    nearest = difflib.get_close_matches(str(key), [*keys, *STUDY_KEYS, "arm"], 1, cutoff=0)[0]
    if nearest == key:
        return f"{key!r} is not a key of one run; see study.py --help"
    return (
        f"unknown key {key!r}; did you mean {nearest!r}? (--help lists the keys)\n"
        f"A new setting is a field of Config, in {__file__}; a config's own variables start with _"
    )


def _warn_of_idle_keys(config: Config) -> None:
    """A key left at its default counts as not given, since a study spells out every key."""
    path = Path(config.dataset)
    is_tokens = os.path.exists(path / "train.bin")
    is_text = os.path.exists(path) and not is_tokens
    has_rows = os.path.isfile(path) and path.suffix.lower() in ROW_FILES
    fine_tuning = config.init_from not in ("scratch", "resume")
    dataset, schedule = f"dataset={config.dataset!r}", f"schedule={config.schedule!r}"
    for keys, is_idle, cause in [
        ("min_lr", config.schedule not in ("cosine", "linear"), schedule),
        ("beta1", config.schedule == "one_cycle", schedule),
        ("decay_all", not config.weight_decay, "weight_decay=0"),
        ("wandb_project wandb_run_name", not config.wandb_log, "wandb_log=False"),
        ("encoding text_field line_documents", not is_text, dataset),
        ("line_documents", has_rows, dataset),
        ("tokenizer", fine_tuning, "a run as init_from"),
        ("tokenizer_from", fine_tuning and not is_tokens, "a run as init_from"),
    ]:
        for key in keys.split():
            if is_idle and getattr(config, key) != getattr(Config, key):
                warn(f"{key} has no effect with {cause}")


def _overlay(earlier: dict[str, Any], later: dict[str, Any]) -> dict[str, Any]:
    """Later wins. If it names another model, what only the old one understands is dropped."""
    old = earlier.get("model", Config.model)
    if later.get("model", old) != old:
        dropped = {"ffn", *(_model_keys(old).keys() - _model_keys(later["model"]).keys())}
        if lost := [key for key in earlier if key in dropped and key not in later]:
            warn(f"model={later['model']!r} drops the config's {', '.join(lost)}")
        earlier = {key: value for key, value in earlier.items() if key not in dropped}
    return earlier | later


def read_config_file(path: str | Path, _children: tuple[Path, ...] = ()) -> dict[str, Any]:
    """Run a config and return its assignments, on top of those of its `base`, if it names one."""
    # The configs that come with nanopoly are found from any folder.
    folder = _children[-1].parent if _children else Path()
    places = [folder / os.path.expanduser(path), TOP / path, TOP / "config" / path]
    file = next((place.resolve() for place in places if place.is_file()), None)
    if file is None:
        raise ValueError(f"no config file {path}; the built-in ones are in {TOP / 'config'}")
    if file in _children:
        raise ValueError(f"{path} is its own base")
    if file.suffix != ".py":
        raise ValueError(f"{path} is not a config: that is a Python file, as in `max_iters = 3`")
    names = runpy.run_path(str(file))
    if callable(names.get("ffn")):  # a study's runs could not import it
        raise ValueError("ffn takes a name, so write your class as in 'mine.py:MyLayer'")
    settings = {}
    for name, value in names.items():
        if not (name.startswith("_") or callable(value) or inspect.ismodule(value)):
            settings[name] = convert(name, value, STUDY_KEYS[name]) if name in STUDY_KEYS else value
    if not settings or names.get("__annotations__", {}).keys() - names.keys():  # `key: value`
        raise ValueError(f"{path} must assign its keys at its top level, as in `max_iters = 3`")
    if not all(isinstance(arm, dict) for arm in settings.get("arms", {}).values()):
        raise ValueError(f"arms in {path} must map each name to a dict of overrides")
    if "base" in settings:
        base = convert("base", settings.pop("base"), str)
        inherited = read_config_file(base, (*_children, file))
        # Later wins here too: the base does not tune a key that this file, or an arm of it, sets.
        for key in itertools.chain(settings, *settings.get("arms", {}).values()):
            inherited.get("tune", {}).pop(key.replace("learning_rates", "learning_rate"), None)
        settings = _overlay(inherited, settings)
    return settings


def model_file(name: str) -> ModuleType:
    models = sorted(path.stem.removeprefix("model_") for path in TOP.glob("model_*.py"))
    if name not in models:
        raise ValueError(f"unknown model {name!r}; choose from {', '.join(models)}")
    # A checkout has two names for it. Both must give one module, or isinstance() would say no.
    plain = importlib.machinery.PathFinder.find_spec(f"model_{name}")
    is_ours = plain and Path(str(plain.origin)).resolve().parent == TOP
    names = [f"nanopoly.model_{name}", *[f"model_{name}"] * bool(is_ours)]
    module = importlib.import_module(next(filter(sys.modules.get, names), names[0]))
    for other in names:
        sys.modules.setdefault(other, module)
    return module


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
    is_name = key == "text_field" and not str(value).startswith("[")  # a column may be called 2024
    if isinstance(value, str) and hint is not str and not is_name:
        value = _parse(value)
    try:  # a checkpoint must be able to hold it
        value = json.loads(json.dumps(value, default=_name_of if key == "ffn" else None))
    except TypeError as error:
        raise ValueError(f"{key} must be plain numbers, text, lists or dicts: {error}") from error
    is_union = typing.get_origin(hint) in (typing.Union, UnionType)
    for option in typing.get_args(hint) if is_union else [hint]:
        kind = typing.get_origin(option) or option
        if kind is Any or kind is type(value):
            return value
        if kind is Literal and value in typing.get_args(option):
            return value
        if kind is float and type(value) is int and abs(value) <= sys.float_info.max:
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


def _name_of(layer: Any) -> str:
    """A class that is defined again gets a new name, so that earlier configs keep the old one."""
    if not callable(layer):
        raise TypeError(f"{layer!r} is no layer")
    inner = getattr(layer, "func", layer)
    names = (f"{inner.__module__}:{inner.__name__}" + "'" * n for n in itertools.count())
    return next(name for name in names if GIVEN_LAYERS.setdefault(name, layer) is layer)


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
    path, flags, words = None, dict[str, Any](), list(argv)
    while words:
        word = words.pop(0)
        if word in ("-h", "--help"):
            # Config's fields and their comments are the help, so the two cannot drift apart.
            lines = inspect.getsource(Config).partition("\n\n")[0].splitlines()[2:]
            print(usage, "Training keys:", *(x for x in lines if "model_args" not in x), sep="\n")
            print("Model keys: each field of GPTConfig in model_NAME.py, such as ffn and n_layer.")
            sys.exit(0)
        elif word.startswith("--"):
            key, equals, text = word[2:].partition("=")
            value: Any = text if equals else True
            if not equals and words and not words[0].startswith("--") and words[0] != "-h":
                # `--dataset corpus.py` is one flag; `--decay_all my.py` is a flag and the config.
                takes_py = path or _training_keys().get(key) is str
                value = words.pop(0) if takes_py or not words[0].endswith(".py") else True
            is_list = STUDY_KEYS.get(key) in (list, dict)
            if key in ("ffn_file", "text_field") and key in flags:
                value = [*(flags[key] if isinstance(flags[key], list) else [flags[key]]), value]
            flags[key] = f"{flags[key]},{value}" if is_list and key in flags else value
        elif path is None:
            path = word
        else:
            raise ValueError(f"unexpected {word!r}; give one config file, then --key=value flags")
    return path, flags
