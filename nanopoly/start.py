"""Where a run starts, and whether it is the same run as one that is stored."""

import json
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from nanopoly import TOP, guests, hardware, sources
from nanopoly.build import Model
from nanopoly.checkpoint import config_of, load_checkpoint
from nanopoly.configurator import Config
from nanopoly.dataset import Dataset, short_hash
from nanopoly.errors import warn
from nanopoly.files import load_json
from nanopoly.tokenizer import Tokenizer

# The keys that change no outcome, or only through the data and the weights, which are hashed.
_IDLE = """dataset encoding text_field line_documents tokenizer tokenizer_from data_dir out_dir
    init_from ffn_file plot log_interval wandb_log wandb_project wandb_run_name"""


@dataclass
class Start:
    config: Config  # when fine-tuning, with the shape of the model that it starts from
    saved: dict[str, Any] | None = None  # the checkpoint to resume or to fine-tune
    tokenizer: Tokenizer | None = None  # of that checkpoint, if the data must be put in its tokens
    origin: str = ""  # a hash of the weights that fine-tuning began with
    earlier_data: dict[str, str] | None = None  # the folder and fingerprint of a run that resumes

    def identity(self, data: Dataset, code: dict[str, str]) -> str:
        """A hash of what decides a run's outcome: its settings, its data and its code."""
        settings = {key: x for key, x in vars(self.config).items() if key not in _IDLE.split()}
        kind = self.config.device.partition(":")[0]  # any GPU is as good as another
        settings["device"] = hardware.choose_device().type if self.config.device == "auto" else kind
        parts = [settings, data.fingerprint, self.origin, sorted(code.values())]
        return short_hash(json.dumps(parts, sort_keys=True))


def code_of(config: Config) -> dict[str, str]:
    return sources.hashes([TOP / "train.py", *guests.files_of(config)])


def starting_point(config: Config) -> Start:
    saved, origin, tokenizer = None, "", None
    if config.init_from == "resume":
        saved = load_checkpoint(Path(config.out_dir) / "ckpt.pt")
        if "progress" not in saved:
            raise ValueError("cannot resume: this ckpt.pt holds weights only, as a best.pt does")
        origin = saved["progress"].get("origin", "")
        if saved["tokenizer"]["kind"] != "char":  # BPE, if prepared again, may learn other merges
            tokenizer = Tokenizer.from_dict(saved["tokenizer"])
        if config.ffn_file and not origin:  # the layer's file may have moved
            saved = guests.vouched_for(saved, config.ffn_file)
    elif config.init_from != "scratch":
        saved, source = load_checkpoint(config.init_from), Path(config.init_from).resolve()
        if Path(config.out_dir).resolve() == (source if source.is_dir() else source.parent):
            cause = f"fine-tuning would replace {config.init_from}"
            raise ValueError(f"{cause}; give another --out_dir")
        if "packed" in saved:
            raise ValueError("fine-tuning needs the precise weights of best.pt, not packed ones")
        origin = short_hash(str([w.double().sum().item() for w in saved["model"].values()]))
    if saved and origin:  # the shape is the source's, and only dropout is the config's
        old = vars(config_of(guests.vouched_for(saved, config.ffn_file)))
        shape = old["model_args"] | {"dropout": config.model_args.get("dropout", 0.0)}
        asked = config.model_args | dict(model=config.model, block_size=config.block_size)
        if lost := [key for key in asked if (old | shape).get(key) != asked[key]]:
            warn(f"fine-tuning keeps its model's shape, so {', '.join(lost)} will have no effect")
        config = replace(config, model=old["model"], block_size=old["block_size"], model_args=shape)
        config.weight_bits = config.weight_bits or old["weight_bits"]
        config.activation_bits = config.activation_bits or old["activation_bits"]
        saved, tokenizer = saved | {"config": old}, Tokenizer.from_dict(saved["tokenizer"])
    earlier_data = saved["data"] if saved and config.init_from == "resume" else None
    return Start(config, saved, tokenizer, origin, earlier_data)


def changes_since(saved: dict, config: Config, data: Dataset, model: Model) -> dict[str, str]:
    """What differs from the checkpoint, in words. What a run cannot survive is refused."""
    if saved["data"]["fingerprint"] != data.fingerprint:
        raise ValueError(
            f"cannot resume: the dataset has changed ({config.dataset} does not hold the text or "
            f"tokens that {saved['config']['dataset']} did); restore it, or train from scratch"
        )
    fixed = {"model", "seed", "block_size", "optimizer", "decay_all", "weight_bits"}
    fixed |= {"activation_bits", *vars(model.config)}
    # A key that is newer than the run was at its default. A dataclass keeps those on its class.
    defaults = {k: x for k, x in vars(type(model.config)).items() if isinstance(x, int | float)}
    old = vars(Config()) | saved["config"]
    before, now = (s["model_args"] | s for s in (old, full_config(config, model)))
    before = defaults | before
    if "'" in json.dumps([before["ffn"], now["ffn"]]):  # a notebook's class, defined again
        before["ffn"], now["ffn"] = (json.dumps(s["ffn"]).replace("'", "") for s in (before, now))
    keys = [key for key in now if key in before and key not in ("model_args", "init_from")]
    changed = [key for key in keys if before[key] != now[key]]
    changes = {key: f"{key} was {before[key]!r} and is now {now[key]!r}" for key in changed}
    if refused := [change for key, change in changes.items() if key in fixed]:
        raise ValueError(f"cannot resume: {'; '.join(refused)}. Repeat the run's own settings")
    if saved["step"] > config.max_iters:
        raise ValueError(f"cannot resume: it is at step {saved['step']}; raise --max_iters")
    if edited := sources.edited(saved.get("code", {}), code_of(config)):
        names = ", ".join(edited)
        changes["code"] = f"{names} changed since" if "code" in saved else "the code is newer"
    return changes


def full_config(config: Config, model: Model) -> dict[str, Any]:
    """The config as plain data, with the model's defaults written out in case they ever change."""
    stored = asdict(config)
    model_args = {key: value for key, value in asdict(model.config).items() if key not in stored}
    del model_args["vocab_size"]
    return json.loads(json.dumps(stored | {"model_args": model_args}))


def stored_result(folder: Path, identity: str | None) -> dict[str, Any] | None:
    """The folder's result.json, if it is from this very run."""
    if not (identity and (folder / "result.json").exists()):
        return None
    result = load_json(folder / "result.json", "identity", "status", "best", "history")
    return result if result["identity"] == identity else None


def can_resume(folder: Path, identity: str | None) -> bool:
    with suppress(ValueError, KeyError):  # missing or damaged; a new run sets it aside
        if identity:
            return load_checkpoint(folder / "ckpt.pt")["progress"]["identity"] == identity
    return False
