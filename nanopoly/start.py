"""Where a run starts, and whether it is the same run as one that is stored."""

import json
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

from nanopoly import TOP, code_hashes, hardware, model_files
from nanopoly.checkpoint import config_of, load_checkpoint
from nanopoly.configurator import READING_FLAGS, Config
from nanopoly.data.dataset import Dataset, short_hash
from nanopoly.data.tokenizer import Tokenizer
from nanopoly.errors import warn
from nanopoly.files import load_json
from nanopoly.model_code import with_named_files
from nanopoly.model_files import model_name

# These keys change no outcome, or change it only through the data or weights, which are hashed.
_NOT_IN_IDENTITY = {
    *("dataset", *READING_FLAGS, "tokenizer", "tokenizer_from"),
    *("data_dir", "out_dir", "init_from", "ffn_file"),
    *("plot", "log_interval", "wandb_log", "wandb_project", "wandb_run_name"),
}
# A run cannot be resumed with a change to these, or to the model's own settings.
_FIXED = {"model", "seed", "block_size", "optimizer", "decay_all", "weight_bits", "activation_bits"}


@dataclass
class Start:
    config: Config  # when fine-tuning, with the shape of the model that it starts from
    script: Path  # the file that holds the training loop
    saved: dict[str, Any] | None = None  # the checkpoint to resume or to fine-tune
    tokenizer: Tokenizer | None = None  # of that checkpoint, if the data must be put in its tokens
    origin: str = ""  # a hash of the weights that fine-tuning began with
    earlier_data: dict[str, str] | None = None  # the folder and fingerprint of that one's data

    def code(self) -> dict[str, str]:
        return code_of(self.config, self.script)

    def identity(self, data: Dataset, code: dict[str, str]) -> str:
        """A hash of all that decides a run's outcome: its settings, its data and its code."""
        settings = {k: x for k, x in vars(self.config).items() if k not in _NOT_IN_IDENTITY}
        if self.config.device == "auto":
            settings["device"] = hardware.choose_device().type
        else:  # any GPU is as good as another
            settings["device"] = self.config.device.partition(":")[0]
        parts = [settings, data.fingerprint, self.origin, sorted(code.values())]
        return short_hash(json.dumps(parts, sort_keys=True))


def code_of(config: Config, script: Path = TOP / "train.py") -> dict[str, str]:
    return code_hashes.hashes([script, *model_files.files_of(config.model, config.ffn)])


def starting_point(config: Config, script: str | Path) -> Start:
    """`script` is the file of the loop that will run, such as train.py or a copy of it."""
    start = Start(config, Path(script))
    if config.init_from == "resume":
        _load_to_resume(start)
    elif config.init_from != "scratch":
        _load_to_fine_tune(start)
    if start.saved:
        start.config = _read_as_before(start.config, start.saved["config"])
    if start.origin:  # also when a fine-tuning run is resumed
        _take_shape_from_checkpoint(start)
    return start


def _load_to_resume(start: Start) -> None:
    config = start.config
    saved = load_checkpoint(Path(config.out_dir) / "ckpt.pt")
    if "progress" not in saved:
        raise ValueError("cannot resume: this ckpt.pt holds weights only, as a best.pt does")
    start.origin = saved["progress"].get("origin", "")
    start.earlier_data = saved["data"]
    if saved["tokenizer"]["kind"] != "char":  # BPE, if prepared again, may learn other merges
        start.tokenizer = Tokenizer.from_dict(saved["tokenizer"])
    if config.ffn_file and not start.origin:  # the code may have moved, or be the run's own copy
        start.config = with_named_files(config, config.ffn_file, saved["ffn_hashes"], config.model)
        saved["config"] = vars(config_of(saved, config.ffn_file, config.model))
    start.saved = saved


def _load_to_fine_tune(start: Start) -> None:
    source = Path(start.config.init_from)
    saved = load_checkpoint(source)
    source_folder = source if source.is_dir() else source.parent
    if Path(start.config.out_dir).resolve() == source_folder.resolve():
        raise ValueError(f"fine-tuning would replace {source}; give another --out_dir")
    if "packed" in saved:
        raise ValueError("fine-tuning needs the precise weights of best.pt, not packed ones")
    sums = [weight.double().sum().item() for weight in saved["model"].values()]
    start.origin = short_hash(str(sums))
    start.earlier_data = saved["data"]
    start.saved = saved


def _read_as_before(config: Config, earlier: dict[str, Any]) -> Config:
    """Files that are divided in another way get another split, and trained text would validate."""
    has_own_flags = any(getattr(config, flag) != getattr(Config, flag) for flag in READING_FLAGS)
    if has_own_flags or Path(config.dataset).resolve() != Path(earlier["dataset"]).resolve():
        return config
    return replace(config, **{flag: earlier[flag] for flag in READING_FLAGS if flag in earlier})


def _take_shape_from_checkpoint(start: Start) -> None:
    """A fine-tuned model keeps its settings, but for dropout and, where it can, block_size."""
    assert start.saved is not None
    config = start.config
    old = config_of(start.saved, config.ffn_file, config.model)
    model_args = old.model_args | {"dropout": config.model_args.get("dropout", 0.0)}
    block_size = old.block_size
    # Learned positions can be cut short, but there are none for later places.
    can_resize = config.block_size < old.block_size or old.model_args.get("rotary")
    if can_resize and config.init_from != "resume":
        block_size = config.block_size
    kept = (
        _model_defaults(old) | model_args | dict(model=model_name(old.model), block_size=block_size)
    )
    asked = config.model_args | dict(model=model_name(config.model), block_size=config.block_size)
    overruled = [key for key in asked if kept.get(key) != asked[key]]
    if overruled:
        warn(f"fine-tuning keeps its model's shape, so {', '.join(overruled)} will have no effect")
    start.config = replace(
        config,
        model=old.model,
        block_size=block_size,
        model_args=model_args,
        weight_bits=config.weight_bits or old.weight_bits,
        activation_bits=config.activation_bits or old.activation_bits,
    )
    start.saved = start.saved | {"config": vars(old)}
    start.tokenizer = Tokenizer.from_dict(start.saved["tokenizer"])


def changes_since(
    saved: dict[str, Any], config: Config, data: Dataset, code: dict[str, str]
) -> dict[str, str]:
    """What differs from the checkpoint, in words. A change that a run cannot survive is refused."""
    if saved["data"]["fingerprint"] != data.fingerprint:
        raise ValueError(
            f"cannot resume: the dataset has changed ({config.dataset} does not hold the text or "
            f"tokens that {saved['config']['dataset']} did); restore it, or give "
            f"--dataset={saved['data']['folder']}"
        )
    # A setting that is newer than the run was at its default.
    before = _model_defaults(config) | _flat(vars(Config()) | saved["config"])
    now = _flat(full_config(config))
    changes = {
        key: f"{key} was {before[key]!r} and is now {now[key]!r}"
        for key in now
        if key in before and key != "init_from" and before[key] != now[key]
    }
    model_keys = [key.name for key in fields(model_files.model_file(config.model).GPTConfig)]
    refused = [changes[key] for key in changes if key in _FIXED or key in model_keys]
    if refused:
        raise ValueError(f"cannot resume: {'; '.join(refused)}. Repeat the run's own settings")
    rows = before["batch_size"] * before["gradient_accumulation_steps"]
    if config.even_batches and rows != config.batch_size * config.gradient_accumulation_steps:
        cause = "cannot resume: with even_batches, a step of another size would lose its place"
        raise ValueError(f"{cause}; keep batch_size × gradient_accumulation_steps at {rows}")
    if saved["step"] > config.max_iters:
        raise ValueError(f"cannot resume: it is at step {saved['step']}; raise --max_iters")
    edited = code_hashes.edited(saved["code"], code) + code_hashes.changed_files(
        saved["files_read"]
    )
    if edited:
        changes["code"] = f"{', '.join(edited)} changed since"
    return changes


def _flat(stored: dict[str, Any]) -> dict[str, Any]:
    """A run's settings and its model's, in one dict."""
    settings = stored["model_args"] | stored
    del settings["model_args"]
    settings["model"] = model_name(settings["model"])
    # A notebook's class gets a ' after its name each time that it is defined again.
    settings["ffn"] = json.loads(json.dumps(settings.get("ffn")).replace("'", ""))
    return settings


def full_config(config: Config) -> dict[str, Any]:
    """The settings as they were given. The model's defaults are added, in case they ever change."""
    model_args = _model_defaults(config) | config.model_args
    return json.loads(json.dumps(asdict(config) | {"model_args": model_args}))


def _model_defaults(config: Config) -> dict[str, Any]:
    """Those that a checkpoint can hold, so not a default that is a function."""
    defaults = {}
    for key in fields(model_files.model_file(config.model).GPTConfig):
        is_plain = isinstance(key.default, int | float | str | None)
        if key.init and is_plain and key.name not in ("vocab_size", *vars(config)):
            defaults[key.name] = key.default
    return defaults


def stored_result(folder: Path, identity: str | None) -> dict[str, Any] | None:
    """The folder's result.json, if it is from this very run."""
    if not (identity and (folder / "result.json").exists()):
        return None
    result = load_json(folder / "result.json", "identity", "status", "best", "history")
    if result["identity"] != identity or code_hashes.changed_files(result["files_read"]):
        return None
    return result


def can_resume(folder: Path, identity: str | None) -> bool:
    """Whether the folder's ckpt.pt is from this very run."""
    if not identity:
        return False
    try:
        saved = load_checkpoint(folder / "ckpt.pt")
    except ValueError:  # it is missing or damaged, and a new run will set it aside
        return False
    is_same = saved.get("progress", {}).get("identity") == identity
    return is_same and not code_hashes.changed_files(saved["files_read"])
