"""Build a model from a config, and keep a run in its folder.

ckpt.pt        the latest weights, and all that resuming needs
best.pt        the weights with the lowest validation loss
metrics.jsonl  a line for each evaluation
result.json    how the run ended
packed.pt      best.pt in few bits, if quantize.py has been run
"""

import hashlib
import inspect
import io
import json
import math
import os
import sys
import time
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field, fields, replace
from functools import cache
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from nanopoly import guests, hardware
from nanopoly.configurator import Config, model_file
from nanopoly.errors import warn
from nanopoly.files import locked, save_json, write_atomically
from nanopoly.tokenizer import Tokenizer
from prepare import Dataset, dataset_for
from quantize import disturb_values, few_bit_weights, unpack

_CHECKPOINT_FORMAT = 2
_RUN_FILES = ("ckpt.pt", "best.pt", "metrics.jsonl", "result.json", "loss.png", "packed.pt")
Model = Any  # the GPT of any model file: they share an interface, not a base class


def build_model(config: Config, vocab_size: int) -> Model:
    """A new model. Each module is seeded by its name, so a change to one moves no other."""
    file = model_file(config.model)
    run_keys = asdict(config) | {"vocab_size": vocab_size}
    shared = {
        key.name: run_keys[key.name] for key in fields(file.GPTConfig) if key.name in run_keys
    }
    torch.manual_seed(config.seed)  # for what is not seeded by name
    return guests.build(file, file.GPTConfig(**shared | config.model_args), config.seed)


def full_config(config: Config, model: Model) -> dict[str, Any]:
    """The config as plain data, with the model's defaults written out in case they ever change."""
    stored = asdict(config)
    model_args = {key: value for key, value in asdict(model.config).items() if key not in stored}
    del model_args["vocab_size"]
    return json.loads(json.dumps(stored | {"model_args": model_args}))


def run_identity(config: Config, data_fingerprint: str) -> str:
    """A hash of what decides a run's outcome: its settings, its data and its layers' code."""
    idle = "dataset encoding text_field line_documents tokenizer tokenizer_from data_dir out_dir "
    idle += "init_from ffn_file plot log_interval wandb_log wandb_project wandb_run_name"
    settings = {key: value for key, value in asdict(config).items() if key not in idle.split()}
    device = hardware.choose_device().type if config.device == "auto" else config.device
    settings["device"] = device.partition(":")[0]  # any GPU is as good as another
    code = model_hash(config.model), guests.hashes(config)
    return _digest(json.dumps([settings, data_fingerprint, code], sort_keys=True))


@cache  # of the file as this process first saw it, which is what it runs
def model_hash(name: str) -> str:
    return _digest(Path(inspect.getfile(model_file(name))).read_text(encoding="utf-8"))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def load_model(
    checkpoint: dict[str, Any], device: str | torch.device = "cpu", ffn_file: Sequence[str] = ()
) -> tuple[Model, Tokenizer]:
    """A checkpoint's model, ready to evaluate, and its tokenizer.

    The code of a layer from another file is run only if `ffn_file` names that file.
    """
    config = Config(**guests.vouched_for(checkpoint, ffn_file)["config"])
    tokenizer = Tokenizer.from_dict(checkpoint["tokenizer"])
    model = build_model(config, len(tokenizer.tokens))
    load_weights(model, checkpoint)
    if config.weight_bits and "packed" not in checkpoint:  # rounding twice would change them
        model.load_state_dict(few_bit_weights(model, config.weight_bits), strict=False)
    disturb_values(model, config.activation_bits)
    return model.to(device).eval(), tokenizer


def load_weights(model: Model, checkpoint: dict[str, Any]) -> None:
    packed = checkpoint.get("packed", {})
    rounded = {name: unpack(packed[name], checkpoint["config"]["weight_bits"]) for name in packed}
    try:
        model.load_state_dict(checkpoint["model"] | rounded)
    except RuntimeError as error:
        cause = str(error).splitlines()[1].strip()
        raise ValueError(f"the model file has changed since this checkpoint: {cause}") from error


# ---- Where a run starts ----


@dataclass
class Start:
    config: Config  # when fine-tuning, with the shape of the model that it starts from
    data: Dataset
    saved: dict[str, Any] | None = None  # the checkpoint to resume or to fine-tune
    origin: str = ""  # a hash of the weights that fine-tuning began with

    @property
    def identity(self) -> str:
        return run_identity(self.config, self.data.fingerprint + self.origin)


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
            raise ValueError(
                f"fine-tuning would replace {config.init_from}; give another --out_dir"
            )
        if "packed" in saved:
            raise ValueError("fine-tuning needs the precise weights of best.pt, not packed ones")
        origin = _digest(str([weight.double().sum().item() for weight in saved["model"].values()]))
    if saved and origin:  # the shape is the source's, and only dropout is the config's
        old = guests.vouched_for(saved, config.ffn_file)["config"]
        shape = old["model_args"] | {"dropout": config.model_args.get("dropout", 0.0)}
        asked = config.model_args | dict(model=config.model, block_size=config.block_size)
        if lost := [key for key in asked if (old | shape).get(key) != asked[key]]:
            warn(f"fine-tuning keeps its model's shape, so {', '.join(lost)} will have no effect")
        config = replace(config, model=old["model"], block_size=old["block_size"], model_args=shape)
        config.weight_bits = config.weight_bits or old["weight_bits"]
        config.activation_bits = config.activation_bits or old.get("activation_bits", 0)
        saved, tokenizer = saved | {"config": old}, Tokenizer.from_dict(saved["tokenizer"])
    with hardware.first_process_first() as is_first:
        data = dataset_for(config, tokenizer, check=is_first)
    data.require_block(config.block_size)
    world = hardware.rank_and_world()[1]
    if config.batch_size * config.gradient_accumulation_steps % world:
        raise ValueError(f"batch_size × gradient_accumulation_steps must be a multiple of {world}")
    return Start(config, data, saved, origin)


def _changes_since(start: Start, saved: dict[str, Any], model: Model) -> dict[str, str]:
    """What differs from the checkpoint, in words. What a run cannot survive is refused."""
    config = start.config
    if saved["data"]["fingerprint"] != start.data.fingerprint:
        raise ValueError(
            f"cannot resume: the dataset has changed ({config.dataset} does not hold the text or "
            f"tokens that {saved['config']['dataset']} did); restore it, or train from scratch"
        )
    fixed = {"model", "seed", "block_size", "optimizer", "decay_all", "weight_bits"}
    fixed |= {"activation_bits", *saved["config"]["model_args"]}
    old = vars(Config()) | saved["config"]  # a key that is newer than the run was at its default
    before, now = (s["model_args"] | s for s in (old, full_config(config, model)))
    changes = {
        key: f"{key} was {before[key]!r} and is now {now[key]!r}"
        for key in now
        if before.get(key, now[key]) != now[key] and key not in ("model_args", "init_from")
    }
    if refused := [change for key, change in changes.items() if key in fixed]:
        raise ValueError(f"cannot resume: {'; '.join(refused)}. Repeat the run's own settings")
    if saved["step"] > config.max_iters:
        raise ValueError(f"cannot resume: it is at step {saved['step']}; raise --max_iters")
    if saved["model_hash"] != model_hash(config.model):
        changes["file"] = f"model_{config.model}.py has been edited since"
    if saved.get("ffn_hashes", {}) != guests.hashes(config):
        changes["layer"] = "the layer's file has been edited since"
    return changes


# ---- A run's bookkeeping ----


@dataclass
class _Progress:
    identity: str | None  # None once the settings, data or model file have changed midway
    step: int = 0  # updates done
    seconds: float = 0.0  # spent in them, apart from compiling
    compile_seconds: float = 0.0
    recent_losses: list[float] = field(default_factory=list)  # since the last evaluation
    history: list[dict[str, float]] = field(default_factory=list)  # the lines of metrics.jsonl
    best: dict[str, float] = field(default_factory=dict)  # the line of best.pt
    origin: str = ""  # as in Start


class Run:
    """All that surrounds train.py's loop: the folder's lock, resuming, logs, saves and results."""

    def __init__(self, trainer: Any, start: Start) -> None:
        self.trainer, self.start, self.config = trainer, start, start.config
        self.folder, self.is_first = Path(self.config.out_dir), hardware.rank_and_world()[0] == 0
        self.progress = _Progress(start.identity, origin=start.origin)
        self.result: dict[str, Any] = {}
        self.unread: list[Tensor] = []  # losses that are still on the device
        self.stopping = self.unsaved = False  # unsaved: a whole step that no checkpoint has yet
        self.ffn_hashes = guests.hashes(self.config)  # now, since a file may be edited meanwhile
        self.wandb: Any = None

    @contextmanager
    def opened(self) -> Iterator["Run"]:
        trainer, config = self.trainer, self.config
        why, dtype = trainer.why_uncompiled, str(trainer.dtype).removeprefix("torch.")
        compiling = f"uncompiled ({why})" if why else "compiled"
        print(f"{trainer.n_parameters:,} parameters on {trainer.device}, {dtype}, {compiling}")
        spare = build_model(config, len(self.start.data.tokenizer.tokens))
        guests.refuse_reading_ahead(spare.to(trainer.device))
        del spare
        with ExitStack() as stack:
            if self.is_first:
                stack.enter_context(locked(self.folder, "run"))
                self.wandb = config.wandb_log and stack.enter_context(_wandb_run(config))
            stack.enter_context(hardware.repeatable(trainer.device))
            self._begin()
            try:
                with hardware.deferred_signals() as self.signals:
                    yield self
            except FloatingPointError as error:
                self._finish("diverged")
                kept = (
                    "the last good checkpoint is kept" if self.progress.best else "none was saved"
                )
                raise FloatingPointError(
                    f"the loss became {error} at step {self.progress.step}, and {kept}; "
                    "try a lower --learning_rate"
                ) from None
            except Exception:  # such as an evaluation that runs out of memory
                if self.unsaved:
                    self.save()
                raise
            if (step := self.progress.step) < config.max_iters:
                print(f"stopped and saved at step {step}; add --init_from=resume to go on")
                sys.exit(128 + max(self.signals, default=0))
            self._finish("finished")

    def steps(self) -> Iterator[int]:
        first, last = self.progress.step, self.config.max_iters
        self.first_step, self.logged = first, (first, self.progress.seconds)
        hidden = None if self.is_first else True  # None: shown on a terminal only
        with tqdm(range(first, last), None, last, False, initial=first, disable=hidden) as self.bar:
            for step in self.bar:
                self.started, self.unsaved = time.perf_counter(), False
                yield step
                if self.stopping:
                    self.save()
                    return

    def log(self, loss: Tensor, gradient_norm: Tensor) -> None:
        """Count a step. Reading a GPU's numbers waits for it, so that is done every tenth step."""
        progress, interval = self.progress, self.config.log_interval
        self.unread.append(loss)
        progress.step += 1
        is_logged = interval and progress.step % interval == 0
        compiled_now = progress.step == self.first_step + 1 and not self.trainer.why_uncompiled
        is_tenth = progress.step % 10 == 0
        if loss.is_cpu or is_tenth or is_logged or compiled_now or self.is_time_to_evaluate():
            numbers = [*self.unread, gradient_norm, torch.full_like(loss, len(self.signals))]
            *losses, norm, signals = hardware.mean_over_processes(torch.stack(numbers)).tolist()
            self.unread, self.stopping = [], signals > 0
            for later, value in zip(range(len(losses) - 1, -1, -1), losses):
                if not math.isfinite(value):
                    progress.step -= later
                    raise FloatingPointError(value)
            progress.recent_losses += losses
            self.unsaved = True
            self.bar.set_postfix_str(f"loss {losses[-1]:.3f}", refresh=False)
        if compiled_now:
            progress.compile_seconds += time.perf_counter() - self.started
        else:
            progress.seconds += time.perf_counter() - self.started
        if is_logged:
            self._print_step(losses[-1], norm)

    def _print_step(self, loss: float, norm: float) -> None:
        config, step, seconds = self.config, self.progress.step, self.progress.seconds
        tokens = config.batch_size * config.gradient_accumulation_steps * config.block_size
        timed = step - max(self.logged[0], self.first_step + (not self.trainer.why_uncompiled))
        speed = tokens * timed / (seconds - self.logged[1]) if timed else 0.0
        rate, self.logged = self.trainer.optimizers[0].param_groups[0]["lr"], (step, seconds)
        self._report(
            f"loss {loss:.4f}  rate {rate:.2e}  gradient norm {norm:.3f}  {speed:,.0f} tokens/s",
            dict(loss=loss, learning_rate=rate, gradient_norm=norm, tokens_per_second=speed),
        )

    def _report(self, text: str, numbers: dict[str, float]) -> None:
        tqdm.write(f"step {self.progress.step:>6}  {text}")
        if self.wandb:
            self.wandb.log(numbers, step=self.progress.step)

    def is_time_to_evaluate(self) -> bool:
        step = self.progress.step
        return step % self.config.eval_interval == 0 or step == self.config.max_iters

    def save(self, scores: dict[str, float] | None = None) -> None:
        """Write the checkpoints, after noting an evaluation's scores, if there was one."""
        trainer, progress, self.unsaved = self.trainer, self.progress, False
        total = torch.stack([p.sum() for p in trainer.model.parameters()]).sum().item()
        for value in [total, *(scores or {}).values()]:
            if not math.isfinite(value):
                raise FloatingPointError(value)
        line = {}
        if scores:
            line = {"step": progress.step, "train_loss": float(np.mean(progress.recent_losses))}
            line |= scores | {"seconds": progress.seconds}
            progress.history, progress.recent_losses = [*progress.history, line], []
            if line["val_loss"] < progress.best.get("val_loss", math.inf):
                progress.best = line
        if not self.is_first:
            return
        data = self.start.data
        contents = dict(
            model=trainer.model.state_dict(),
            config=full_config(self.config, trainer.model),
            tokenizer=data.tokenizer.to_dict(),
            data=dict(folder=str(data.folder.resolve()), fingerprint=data.fingerprint),
            model_hash=model_hash(self.config.model),
            ffn_hashes=self.ffn_hashes,
            step=progress.step,
        )
        (self.folder / "result.json").unlink(missing_ok=True)  # of a run that is now being extended
        if progress.best is line:  # first: after a crash in between, resuming writes it again
            save_checkpoint(self.folder / "best.pt", **contents)
            if (self.folder / "packed.pt").exists():
                warn(f"{self.folder / 'packed.pt'} is now out of date; run quantize.py again")
        contents |= dict(optimizers=[optimizer.state_dict() for optimizer in trainer.optimizers])
        save_checkpoint(self.folder / "ckpt.pt", **contents, progress=asdict(progress))
        self._write_metrics()
        if line:
            text = "train {train_loss:.4f}  val {val_loss:.4f}  {val_bpc:.4f} bits/char  "
            self._report((text + "{val_bpb:.4f} bits/byte  {seconds:.0f} s").format(**line), line)

    def _write_metrics(self) -> None:
        with write_atomically(self.folder / "metrics.jsonl") as file:
            file.writelines(json.dumps(line).encode() + b"\n" for line in self.progress.history)

    def _begin(self) -> None:
        model, saved, self.start.saved = self.trainer.model, self.start.saved, None
        if saved and self.config.init_from == "resume":
            self._resume(saved)
            return
        if saved:  # new characters keep their fresh rows in the embedding and the head
            weights, known = dict(saved["model"]), len(saved["tokenizer"]["tokens"])
            for name, fresh in model.state_dict().items():
                if name in ("tokens.weight", "token_embedding.weight", "head.weight"):
                    weights[name] = torch.cat([weights[name], fresh[known:].cpu()])
            load_weights(model, {"model": weights})
            new = model.config.vocab_size - known
            print(f"fine-tuning {self.config.init_from}, in its own shape, with {new} new tokens")
        if self.is_first:
            set_aside(self.folder)

    def _resume(self, saved: dict[str, Any]) -> None:
        trainer, data = self.trainer, self.start.data
        changes = _changes_since(self.start, saved, trainer.model)
        print(f"resuming from step {saved['step']}", *changes.values(), sep="; ")
        self.progress = progress = _Progress(**saved["progress"])
        if progress.identity != self.start.identity:
            progress.identity = None
        if progress.history and not progress.best:  # format 1 did not store it
            progress.best = min(progress.history, key=lambda line: line["val_loss"])
        if "eval_tokens" in changes:  # only scores of the same text can be compared
            progress.best = progress.best | self._score_best("val") if self._has_best() else {}
        load_weights(trainer.model, saved)
        for optimizer, state in zip(trainer.optimizers, saved["optimizers"]):
            optimizer.load_state_dict(state)
        if progress.recent_losses and self.is_time_to_evaluate():  # it stopped just before that
            self.save(trainer.evaluate(data, "val", shared=True))

    def _has_best(self) -> bool:
        return bool(self.progress.best) and (self.folder / "best.pt").exists()

    def _score_best(self, split: str) -> dict[str, float]:
        load_weights(self.trainer.model, load_checkpoint(self.folder / "best.pt"))
        return self.trainer.evaluate(self.start.data, split)

    def _finish(self, status: str) -> None:
        if not self.is_first:
            return
        trainer, progress, best = self.trainer, self.progress, dict(self.progress.best)
        if "heldout" in self.start.data.splits and self._has_best():
            best |= self._score_best("heldout")
        self.result = dict(
            status=status,
            identity=progress.identity,
            step=progress.step,
            parameters=trainer.n_parameters,
            device=str(trainer.device),
            dtype=str(trainer.dtype).removeprefix("torch."),
            compiled=not trainer.why_uncompiled,
            seconds=progress.seconds,
            compile_seconds=progress.compile_seconds,
            best=best,
            history=progress.history,
        )
        self._write_metrics()
        save_json(self.folder / "result.json", self.result)
        if best:
            heldout = f", heldout {best['heldout_loss']:.4f}" if "heldout_loss" in best else ""
            where = f"at step {best['step']}, in {self.folder}"
            print(f"best: val {best['val_loss']:.4f}{heldout} {where}")
        if best and self.config.plot:
            from nanopoly.lab.plots import (
                plot_run,  # here, since importing matplotlib takes a second
            )

            plot_run(progress.history, self.folder / "loss.png")


def _wandb_run(config: Config) -> Any:
    try:
        import wandb
    except ImportError as error:
        raise ValueError("wandb_log needs the wandb package: pip install wandb") from error
    name = config.wandb_run_name or Path(config.out_dir).name
    try:
        return wandb.init(
            None, config.wandb_project, config.out_dir, name=name, config=vars(config)
        )
    except wandb.Error as error:
        raise ValueError(f"wandb: {error}\nWANDB_MODE=offline needs no account") from error


# ---- Files ----


def save_checkpoint(path: Path, **contents: Any) -> None:
    buffer = io.BytesIO()  # written by us, so that a full disk is reported as one
    torch.save({"format": _CHECKPOINT_FORMAT, **contents}, buffer)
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
        raise ValueError(
            f"{path} is damaged, holds code or is not a nanopoly checkpoint; "
            "use another copy, or train again"
        ) from error
    if version not in range(1, _CHECKPOINT_FORMAT + 1):
        raise ValueError(f"{path} has format {version}, which is too new; upgrade nanopoly")
    return checkpoint


def set_aside(out_dir: Path) -> None:
    """Move an earlier run's files into a new subfolder."""
    if old := [out_dir / name for name in _RUN_FILES if (out_dir / name).exists()]:
        folder = next(path for n in count(1) if not (path := out_dir / f"previous-{n}").exists())
        folder.mkdir()
        for path in old:
            path.rename(folder / path.name)
        print(f"moved the earlier run to {folder}")
