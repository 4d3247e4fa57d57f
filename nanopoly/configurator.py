"""The settings of a run.

They come from four places, and a later one overrides an earlier one: the defaults below, a config
file, one of that file's arms, and the flags.
"""

import ast
import difflib
import inspect
import json
import math
import os
import runpy
import sys
import typing
from dataclasses import dataclass, field, fields
from pathlib import Path
from types import UnionType
from typing import Any, Literal

from nanopoly import TOP
from nanopoly.errors import warn
from nanopoly.model_files import BUILT_IN, model_file, name_of

TABLES = (".csv", ".tsv")
ROW_FILES = (".jsonl", ".ndjson", ".jl", ".json", *TABLES)  # the endings of files that hold rows
READING_FLAGS = "encoding", "text_field", "line_documents", "separator", "all_text"


@dataclass
class Config:
    # The data (docs/data.md)
    dataset: str = "python_docs"  # a named dataset, a text, JSON or CSV file, or a folder
    encoding: str = "utf-8-sig"  # of text files
    data_dir: str = "data"  # where datasets are prepared
    text_field: str | list[str] = "text"  # the field or column that holds a row's text, or several
    line_documents: bool = False  # each line is a document, as in a list of names
    separator: str = ""  # the text that divides documents, such as \n\n for blank lines
    all_text: bool = False  # every file of a folder is text to train on, whatever its name
    tokenizer: Literal["auto", "char", "bpe", "gpt2"] = "auto"  # auto: the dataset's own, or char
    tokenizer_from: str = ""  # a run whose tokenizer to use, or a folder with GPT-2's vocab.json

    # The model
    model: str = "triplu"  # the file model_NAME.py: triplu, shapes, pyramid, or a copy of your own
    init_from: str = "scratch"  # or "resume", or a run folder or checkpoint to fine-tune
    seed: int = 1  # fixes the initial weights, the batches and dropout
    ffn_file: str | list[str] = ""  # the code of a checkpoint's own layer, to fine-tune it
    model_args: dict[str, Any] = field(default_factory=dict)  # every other key goes to GPTConfig

    # The batches
    max_iters: int = 5000  # the number of steps
    batch_size: int = 32
    block_size: int = 128
    gradient_accumulation_steps: int = 1  # a step sees this many batches, over all processes
    even_batches: bool = False  # read all of the text equally often, and not at random
    short_windows: float = 0.0  # in this first share of the steps, cut each window into four

    # The optimizer
    optimizer: Literal["adamw", "muon"] = "adamw"  # Muon takes only the blocks' matrices
    muon_in_parts: bool = False  # update q, k and v apart, and so the factors in proj_in
    learning_rate: float = 3e-4
    schedule: Literal["constant", "cosine", "linear", "one_cycle"] = "constant"
    warmup_iters: int | None = None  # by default none, or a tenth of a one_cycle run
    min_lr: float | None = None  # where cosine or linear ends; by default learning_rate / 10
    beta1: float = 0.9  # one_cycle moves it between 0.95 and 0.85 instead
    beta2: float = 0.999
    weight_decay: float = 0.1
    decay_all: bool = False  # also decay norms, biases and gains
    grad_clip: float = 1.0  # 0: off

    # Few bits and noise (docs/few_bits.md). "Values" are the outputs of the model's norms.
    weight_bits: float = 0.0  # round the weights: 1, 1.58 (three values), or 2 to 16; 0: off
    activation_bits: int = 0  # round the values: 2 to 16; 0: off
    value_noise: float = 0.0  # in training, add this many standard deviations of noise to them
    value_dropout: float = 0.0  # in training, drop this share of the values
    weight_noise: float = 0.0  # in training, multiply each weight by 1 + this × a normal draw

    # The machine
    device: str = "auto"  # cuda, else mps, else cpu
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"  # auto: bfloat16 only on a recent GPU
    compile: bool | Literal["auto", "blocks"] = "auto"  # auto: only runs that repay it

    # Evaluation and output
    out_dir: str = ""  # by default out/CONFIG, or out/CONFIG-ARM
    eval_interval: int = 500
    eval_tokens: int = 250_000  # evaluation covers a split up to this many tokens; 0: all
    log_interval: int = 0  # print the loss, gradient norm and speed every so many steps; 0: off
    plot: bool = True  # draw loss.png
    wandb_log: bool = False  # also log to Weights & Biases
    wandb_project: str = "nanopoly"
    wandb_run_name: str = ""  # by default the name of out_dir

    def __post_init__(self) -> None:
        for key in ("dataset", "data_dir", "out_dir", "init_from", "tokenizer_from"):
            setattr(self, key, os.path.expanduser(getattr(self, key)))  # a shell leaves --key=~/x
        for key, value in vars(self).items():
            if isinstance(value, int | float) and not 0 <= value < math.inf:
                raise ValueError(f"{key} must be finite and not negative, not {value}")
        counts = "max_iters", "batch_size", "block_size", "gradient_accumulation_steps"
        for key in (*counts, "eval_interval", "learning_rate"):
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
        if self.short_windows > 1:
            raise ValueError(f"short_windows must be from 0 to 1, not {self.short_windows}")
        if self.short_windows and self.block_size % 4:
            raise ValueError("short_windows cuts a window into four, so 4 must divide block_size")

    @property
    def ffn(self) -> Any:
        """The model's `ffn` setting, whether it was given or not."""
        return self.model_args.get("ffn", model_file(self.model).GPTConfig.ffn)


# What a config file may say to study.py. A single run passes over these.
STUDY_KEYS: dict[str, Any] = {
    "arms": dict,
    "across": dict,
    "seeds": list,
    "tune": dict,
    "tuning_seed": int,
    "unit": Literal["nats", "bpc", "bpb"],
    "target_loss": float | None,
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


def load_config(
    path: str | Path | None = None, arm: str | None = None, overrides: dict[str, Any] | None = None
) -> Config:
    settings = read_config_file(path) if path else {}
    arms = settings.get("arms", {})
    if arm is not None and arm not in arms:
        raise ValueError(f"no arm {arm!r} in {path}; it has {', '.join(arms) or 'none'}")
    settings = {key: value for key, value in settings.items() if key not in STUDY_KEYS}
    settings = _overlay(settings, arms.get(arm, {}) | (overrides or {}))

    types = training_keys() | _model_keys(settings.get("model", Config.model))
    unknown = [key for key in settings if key not in types]
    if unknown:
        raise ValueError(_explain_unknown(unknown, list(types)))
    settings = {key: convert(key, value, types[key]) for key, value in settings.items()}
    _check_limits(settings)
    for_run = {key: value for key, value in settings.items() if key in training_keys()}
    for_model = {key: value for key, value in settings.items() if key not in for_run}
    config = Config(**for_run, model_args=for_model)

    if not config.out_dir:
        name = Path(path or "run").stem
        config.out_dir = f"out/{name}-{arm}" if arm else f"out/{name}"
    if config.init_from not in ("scratch", "resume") and not os.path.exists(config.init_from):
        rule = "init_from must be scratch, resume, or a run folder or checkpoint"
        hint = "\nGPT-2's weights do not fit these models" if "gpt2" in config.init_from else ""
        raise ValueError(f"{rule}; there is no {config.init_from!r}{hint}")
    _warn_of_idle_keys(config)
    return config


def training_keys() -> dict[str, Any]:
    """The type of each key of Config."""
    return {key.name: key.type for key in fields(Config) if key.name != "model_args"}


def _model_keys(model: str) -> dict[str, Any]:
    """The type of each key of that model's GPTConfig, but for those that the run fills in."""
    config_class = model_file(model).GPTConfig
    types = typing.get_type_hints(config_class)
    keys = [key.name for key in fields(config_class) if key.init]
    return {key: types[key] for key in keys if key not in ("vocab_size", *training_keys())}


def _overlay(earlier: dict[str, Any], later: dict[str, Any]) -> dict[str, Any]:
    """Later settings win. If they name another model, those that it cannot take are dropped."""
    old = earlier.get("model", Config.model)
    new = later.get("model", old)
    if new == old:
        return earlier | later
    dropped = _model_keys(old).keys() - _model_keys(new).keys()
    # Each built-in model has its own layers. A user's copy of the old file has the same ones.
    if new in BUILT_IN or model_file(old).GPTConfig.ffn not in model_file(new).FFNS:
        dropped.add("ffn")
    lost = [key for key in earlier if key in dropped and key not in later]
    if lost:
        warn(f"model={new!r} drops the config's {', '.join(lost)}")
    return {key: value for key, value in earlier.items() if key not in dropped} | later


# ---- Config files ----


def read_config_file(path: str | Path, _children: tuple[Path, ...] = ()) -> dict[str, Any]:
    """Run a config and return its assignments, on top of those of its `base`, if it names one."""
    folder = _children[-1].parent if _children else Path()
    # The configs that come with nanopoly are found from any folder.
    places = [folder / os.path.expanduser(path), TOP / path, TOP / "config" / path]
    file = next((place.resolve() for place in places if place.is_file()), None)
    if file is None:
        raise ValueError(f"no config file {path}; the built-in ones are in {TOP / 'config'}")
    if file in _children:
        raise ValueError(f"{path} is its own base")
    if file.suffix != ".py":
        raise ValueError(f"{path} is not a config: that is a Python file, as in `max_iters = 3`")
    names = runpy.run_path(str(file))
    settings = _settings_among(names)
    # YAML's `key: value` is valid Python too, but it only annotates a name and assigns nothing.
    only_annotated = names.get("__annotations__", {}).keys() - names.keys()
    if not settings or only_annotated:
        raise ValueError(f"{path} must assign its keys at its top level, as in `max_iters = 3`")
    if not all(isinstance(arm, dict) for arm in settings.get("arms", {}).values()):
        raise ValueError(f"arms in {path} must map each name to a dict of overrides")
    if "base" not in settings:
        return settings

    base = convert("base", settings.pop("base"), str)
    inherited = read_config_file(base, (*_children, file))
    # The base no longer tunes a key that this file sets, at its top or in an arm.
    for assignments in [settings, *settings.get("arms", {}).values()]:
        for key in assignments:
            inherited.get("tune", {}).pop(key, None)
    return _overlay(inherited, settings)


def _settings_among(names: dict[str, Any]) -> dict[str, Any]:
    """A config's variables, without its modules, its functions and names that start with _."""
    model = names.get("model")
    keys = training_keys() | STUDY_KEYS | _model_keys(model if type(model) is str else Config.model)
    settings = {}
    for name, value in names.items():
        if name == "ffn" and callable(value):  # a study's runs could not import it
            raise ValueError("ffn takes a name, so write your class as in 'mine.py:MyLayer'")
        if name in keys and callable(value):
            remedy = "to compute it at each step, edit the loop in train.py"
            raise ValueError(f"{name} takes a plain value, and not a function; {remedy}")
        if name.startswith("_") or callable(value) or inspect.ismodule(value):
            continue
        settings[name] = convert(name, value, STUDY_KEYS[name]) if name in STUDY_KEYS else value
    return settings


# ---- Values ----


def convert(key: str, value: Any, hint: Any) -> Any:
    """`value` as plain data of the type `hint`. A flag's text is parsed if need be."""
    if isinstance(value, Path):
        value = str(value)
    if isinstance(value, range):
        value = list(value)
    is_name = key == "text_field" and not str(value).startswith("[")  # a column may be called 2024
    if isinstance(value, str) and hint is not str and not is_name:
        value = _parse(value)
    try:  # what survives JSON can be stored in a checkpoint
        value = json.loads(json.dumps(value, default=name_of if key == "ffn" else None))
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


def _parse(text: str) -> Any:
    word = text.lower() if text.lower() in ("true", "false") else text
    for parser in (json.loads, ast.literal_eval):
        try:
            return parser(word)
        except (ValueError, SyntaxError, TypeError):
            continue
    return None if text.lower() == "none" else text


# ---- Mistakes ----


def _check_limits(settings: dict[str, Any]) -> None:
    for key, limit in _LIMITS.items():
        value = settings.get(key)
        if isinstance(value, int | float) and value > limit:
            raise ValueError(f"{key} must be at most {limit:,}, not {value:,}")
    size = _largest_size([settings.get("ffn"), settings.get("levels")])
    if size > 10**6:
        raise ValueError(f"sizes in ffn and levels must be at most 1,000,000, not {size:,}")


def _largest_size(value: Any) -> int:
    if isinstance(value, dict):
        value = [value.get(key) for key in ("hidden", "multiplier", "run", "rise")]
    if isinstance(value, list):
        return max(map(_largest_size, value), default=0)
    return value if isinstance(value, int) else 0


def _explain_unknown(unknown: list[str], keys: list[str]) -> str:
    theirs = [key for key in unknown if key in _INSTEAD_OF_NANOGPTS]
    if theirs:
        advice = "; ".join(f"{key} ({_INSTEAD_OF_NANOGPTS[key]})" for key in theirs)
        return f"leave out nanoGPT's {advice}"
    key = unknown[0]
    if key == "learning_rates":
        return "in place of learning_rates, write tune = {'learning_rate': [1e-3, 2e-3, 4e-3]}"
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
    """Warn of keys that have no effect with the other settings.

    A key at its default counts as not given, since a study spells out every key.
    """
    path = Path(config.dataset)
    is_tokens = os.path.exists(path / "train.bin")
    is_text = os.path.exists(path) and not is_tokens
    has_rows = os.path.isfile(path) and path.suffix.lower() in ROW_FILES
    fine_tuning = config.init_from not in ("scratch", "resume")
    dataset, schedule = f"dataset={config.dataset!r}", f"schedule={config.schedule!r}"
    for keys, is_idle, cause in [
        ("min_lr", config.schedule not in ("cosine", "linear"), schedule),
        ("beta1", config.schedule == "one_cycle", schedule),
        ("muon_in_parts", config.optimizer != "muon", f"optimizer={config.optimizer!r}"),
        ("decay_all", not config.weight_decay, "weight_decay=0"),
        ("wandb_project wandb_run_name", not config.wandb_log, "wandb_log=False"),
        (" ".join(READING_FLAGS), not is_text, dataset),
        ("line_documents separator", has_rows, dataset),
        ("tokenizer", fine_tuning, "a run as init_from"),
        ("tokenizer_from", fine_tuning and not is_tokens, "a run as init_from"),
    ]:
        for key in keys.split():
            if is_idle and getattr(config, key) != getattr(Config, key):
                warn(f"{key} has no effect with {cause}")
