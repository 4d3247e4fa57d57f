"""What surrounds train.py's loop: a run's folder, its log, and the signals that stop it.

ckpt.pt        the latest weights, and all that resuming needs
best.pt        the weights with the lowest validation loss
metrics.jsonl  a line for each evaluation
result.json    how the run ended
packed.pt      best.pt in few bits, if quantize.py has been run
"""

import copy
import json
import math
import sys
import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from tqdm import tqdm

from nanopoly import guests, hardware
from nanopoly.build import Model, build_model
from nanopoly.causality import check_before_training, refuse_reading_ahead
from nanopoly.checkpoint import load_checkpoint, load_weights, save_checkpoint
from nanopoly.configurator import Config
from nanopoly.dataset import Dataset, read_with
from nanopoly.few_bits import with_few_bits
from nanopoly.files import locked, save_json, set_aside, write_atomically
from nanopoly.hardware import Machine
from nanopoly.optimizers import describe_layers
from nanopoly.scoring import capped, score
from nanopoly.start import Start, changes_since, code_of, full_config

_FILES = ["ckpt.pt", "best.pt", "metrics.jsonl", "result.json", "loss.png", "*packed.pt"]


@contextmanager
def open_run(
    start: Start, data: Dataset, model: Model, optimizers: list[Optimizer], machine: Machine
) -> Iterator["Run"]:
    """Take the folder, and resume if asked. However the block is left, no finished step is lost."""
    config, run = start.config, Run(start, data, model, optimizers, machine)
    data.require_block(config.block_size)
    print(f"{run.n_parameters:,} parameters on {machine}")
    if any(":" in str(spec.get("kind")) for spec in guests.specs_of(model.config.ffn)):
        print(describe_layers(model, optimizers))
    spare = build_model(config, len(data.tokenizer.tokens), start.saved)
    check_before_training(spare.to(machine.device), config.max_iters)
    del spare  # so that its memory is freed
    with ExitStack() as stack:
        if machine.rank == 0:
            stack.enter_context(locked(run.folder, "run"))
            run.wandb = config.wandb_log and stack.enter_context(_wandb_run(config))
        stack.enter_context(hardware.repeatable(machine.device))
        stack.enter_context(hardware.tf32(machine.device, allowed=True))
        (run.resume if config.init_from == "resume" else run.begin)(start.saved or {})
        start.saved = None  # so that its memory is freed
        try:
            with hardware.deferred_signals() as run.signals, run.progress_bar():
                yield run
                run.count_unlogged_step()
                run.evaluate()
        except _Diverged as value:
            run.finish("diverged")
            kept = "the last good checkpoint is kept" if run.progress.best else "none was saved"
            cause = f"the loss became {value} at step {run.step}, and {kept}"
            raise FloatingPointError(f"{cause}; try a lower --learning_rate") from None
        except BaseException:  # a signal, a bug in the loop, an evaluation that runs out of memory
            with suppress(_Diverged):
                run.rescue()
            raise
        run.finish("finished")


class _Diverged(Exception):
    pass


@dataclass
class _Progress:
    identity: str | None  # None once the settings, data or code have changed midway
    step: int = 0  # updates done
    seconds: float = 0.0  # spent in them, apart from compiling
    compile_seconds: float = 0.0
    recent_losses: list[float] = field(default_factory=list)  # since the last evaluation
    history: list[dict[str, Any]] = field(default_factory=list)  # the lines of metrics.jsonl
    best: dict[str, Any] = field(default_factory=dict)  # the line of best.pt
    origin: str = ""  # as in Start
    is_evaluating: bool = False  # if it is saved so, the evaluation failed, and is still owed


class Run:
    """The loop uses `step`, `log`, `evaluate` and `exit_if_asked`, and open_run the rest."""

    def __init__(
        self, start: Start, data: Dataset, model: Model, optimizers: list, machine: Machine
    ) -> None:
        self.config, self.data, self.machine = start.config, data, machine
        self.model, self.optimizers = model, optimizers
        self.n_parameters = sum(p.numel() for p in model.parameters())
        self.folder = Path(self.config.out_dir)
        # Hashed now, since a file may be edited meanwhile.
        self.code, self.ffn_hashes = code_of(self.config), guests.hashes(self.config)
        self.progress = _Progress(start.identity(data, self.code), origin=start.origin)
        self.result: dict[str, Any] = {}
        self.unread: dict[int, Tensor] = {}  # losses that are still on the device, by step
        self.step_times = deque[float](maxlen=self.config.log_interval)  # the latest
        self.is_compiling, self.saved_step = not machine.why_uncompiled, 0
        self.signals: list[int] = []
        self.is_asked_to_stop = False
        self.wandb: Any = None
        # The loop may be left between an update and its log(), or even halfway through an update.
        self.updates: list[str] = []
        for optimizer in optimizers:
            optimizer.register_step_pre_hook(lambda *_: self.updates.append("begun"))
            optimizer.register_step_post_hook(lambda *_: self.updates.append("done"))

    @property
    def step(self) -> int:
        return self.progress.step

    def log(self, step: int, loss: Tensor, gradient_norm: Tensor) -> None:
        """Count a step. Reading a GPU's numbers waits for it, so that is done every tenth step."""
        self.progress.step, self.unread[step + 1], self.updates = step + 1, loss.detach(), []
        is_printed = self.config.log_interval and self.step % self.config.log_interval == 0
        if loss.is_cpu or self.step % 10 == 0 or is_printed or self.is_compiling:
            self._read_losses()
        if self.is_compiling:
            self.progress.compile_seconds += self._lap()
            self.is_compiling = False
        else:
            self.step_times.append(seconds := self._lap())
            self.progress.seconds += seconds
        self.bar.update()
        if is_printed:
            config, rate = self.config, self.optimizers[0].param_groups[0]["lr"]
            tokens = config.batch_size * config.gradient_accumulation_steps * config.block_size
            speed = tokens / fmean(self.step_times or [math.inf])
            last, norm = self.progress.recent_losses[-1], float(gradient_norm)
            text = f"loss {last:.4f}  rate {rate:.2e}  gradient norm {norm:.3f}"
            line = dict(loss=last, learning_rate=rate, gradient_norm=norm, tokens_per_second=speed)
            self._report(f"{text}  {speed:,.0f} tokens/s", line)

    def evaluate(self) -> dict[str, Any]:
        """Score the validation text, once a step, and save. Returns the line of metrics.jsonl."""
        progress = self.progress
        if progress.history and progress.history[-1]["step"] == self.step:
            return progress.history[-1]
        if self.unread:
            self._read_losses()
            progress.seconds += self._lap()
        progress.is_evaluating = True
        scores = self._score("val", self.step, shared=True)
        if not math.isfinite(scores["val_loss"]):
            raise _Diverged(scores["val_loss"])
        train_loss = fmean(progress.recent_losses) if progress.recent_losses else None
        line = dict(step=self.step, train_loss=train_loss, **scores, seconds=progress.seconds)
        progress.history.append(line)
        progress.recent_losses, progress.is_evaluating = [], False
        if scores["val_loss"] < progress.best.get("val_loss", math.inf):
            progress.best = line
        self._save()
        text = "" if train_loss is None else f"train {train_loss:.4f}  "
        text += "val {val_loss:.4f}  {val_bpc:.4f} bits/char  {val_bpb:.4f} bits/byte"
        self._report(f"{text.format(**line)}  {progress.seconds:.0f} s", line)
        self._lap()
        return line

    def exit_if_asked(self) -> None:
        if self.is_asked_to_stop and self.step < self.config.max_iters:
            sys.exit(128 + max(self.signals, default=0))

    # ---- How it starts ----

    def begin(self, source: dict[str, Any]) -> None:
        if source:  # new characters keep their fresh rows in the embedding and the head
            weights, known = dict(source["model"]), len(source["tokenizer"]["tokens"])
            for name, fresh in self.model.state_dict().items():
                if name in ("tokens.weight", "token_embedding.weight", "head.weight"):
                    weights[name] = torch.cat([weights[name], fresh[known:].cpu()])
            load_weights(self.model, source | {"model": weights})
            new = self.model.config.vocab_size - known
            print(f"fine-tuning {self.config.init_from}, in its own shape, with {new} new tokens")
            self.progress.is_evaluating = True  # the starting weights may stay the best
        if self.machine.rank == 0:
            set_aside(self.folder, _FILES)

    def resume(self, saved: dict[str, Any]) -> None:
        changes = changes_since(saved, self.config, self.data, self.model)
        print(f"resuming from step {saved['step']}", *changes.values(), sep="; ")
        load_weights(self.model, saved)
        for optimizer, state in zip(self.optimizers, saved["optimizers"]):
            groups = optimizer.state_dict()["param_groups"]  # the settings are today's
            if [g["params"] for g in groups] == [g["params"] for g in state["param_groups"]]:
                optimizer.load_state_dict(state | {"param_groups": groups})
            else:
                print(f"{type(optimizer).__name__} starts afresh: its parameters' roles changed")
        identity, self.progress = self.progress.identity, _Progress(**saved["progress"])
        progress, self.saved_step = self.progress, saved["step"]
        if progress.identity != identity:
            progress.identity = None
        if progress.history and not progress.best:  # format 1 did not store it
            progress.best = min(progress.history, key=lambda line: line["val_loss"])
        if "eval_tokens" in changes:  # only scores of the same text can be compared
            scores = self._score_best("val")
            progress.best = scores and progress.best | scores

    @contextmanager
    def progress_bar(self) -> Iterator[None]:
        hidden = True if self.machine.rank else None  # None: shown on a terminal only
        total, self.clock = self.config.max_iters, time.perf_counter()
        with tqdm(total=total, initial=self.step, leave=False, disable=hidden) as self.bar:
            if self.progress.is_evaluating:
                self.evaluate()
            yield

    # ---- How it ends ----

    def count_unlogged_step(self) -> None:
        if self.updates:
            self.progress.step, self.updates = self.step + 1, []

    def rescue(self) -> None:
        """Save after an exception, which may have struck this process alone."""
        if self.updates and self.updates.count("done") < len(self.optimizers):
            print(f"stopped halfway through an update; the last save is of step {self.saved_step}")
            return
        self.count_unlogged_step()
        self.progress.recent_losses += [loss.item() for loss in self.unread.values()]
        if self.step > self.saved_step:
            self._save()
        if self.step:
            tqdm.write(f"stopped and saved at step {self.step}; add --init_from=resume to go on")

    def finish(self, status: str) -> None:
        if self.machine.rank:
            return
        progress, best = self.progress, dict(self.progress.best)
        if "heldout" in self.data.splits:
            best |= self._score_best("heldout")
        self.result = dict(
            status=status,
            identity=progress.identity,
            code=self.code,
            step=self.step,
            parameters=self.n_parameters,
            device=str(self.machine.device),
            dtype=str(self.machine.dtype).removeprefix("torch."),
            compiled=not self.machine.why_uncompiled,
            seconds=progress.seconds,
            compile_seconds=progress.compile_seconds,
            best=best,
            history=progress.history,
        )
        self._write_metrics()
        save_json(self.folder / "result.json", self.result)
        if status == "finished" and self.step < self.config.max_iters:
            print(f"stopped early, after {self.step} of {self.config.max_iters} steps")
        if best:
            heldout = f", heldout {best['heldout_loss']:.4f}" if "heldout_loss" in best else ""
            where = f"at step {best['step']}, in {self.folder}"
            print(f"best: val {best['val_loss']:.4f}{heldout} {where}")
        if best and self.config.plot:
            _plot(progress.history, self.folder / "loss.png")

    # ---- The parts ----

    def _lap(self) -> float:
        before, self.clock = self.clock, time.perf_counter()
        return self.clock - before

    def _read_losses(self) -> None:
        """The processes agree on the signals too, so that they all stop at one step."""
        steps, losses, self.unread = list(self.unread), list(self.unread.values()), {}
        numbers = torch.stack([*losses, torch.full_like(losses[0], len(self.signals))])
        *values, signals = hardware.mean_over_processes(numbers).tolist()
        self.is_asked_to_stop = signals > 0
        for step, value in zip(steps, values):
            if not math.isfinite(value):
                self.progress.step = step
                raise _Diverged(value)
        self.progress.recent_losses += values
        self.bar.set_postfix_str(f"loss {values[-1]:.3f}", refresh=False)

    def _report(self, text: str, numbers: dict[str, Any]) -> None:
        tqdm.write(f"step {self.step:>6}  {text}")
        if self.wandb:
            self.wandb.log(numbers, step=self.step)

    def _score(self, split: str, step: int, shared: bool = False) -> dict[str, float]:
        """In float32 and uncompiled, so that a score does not depend on how the run was sped up."""
        config, network = self.config, with_few_bits(self.model, self.config)
        tokens, block = capped(self.data.splits[split], config.eval_tokens), config.block_size
        batch_tokens = config.batch_size * block  # so it fits wherever training does
        with torch.compiler.set_stance("force_eager"), hardware.tf32(self.machine.device, False):
            refuse_reading_ahead(self.model, max(step - 1, 0))  # it ends in set_step(None)
            scores = score(network, tokens, block, self.data.tokenizer, batch_tokens, shared)
        return {f"{split}_{unit}": value for unit, value in scores.items()}

    def _score_best(self, split: str) -> dict[str, float]:
        if not (self.progress.best and (self.folder / "best.pt").exists()):
            return {}
        latest = dict(model=copy.deepcopy(self.model.state_dict()), step=self.step)
        load_weights(self.model, load_checkpoint(self.folder / "best.pt"))
        scores = self._score(split, self.progress.best["step"])
        load_weights(self.model, latest)
        return scores

    def _save(self) -> None:
        total = torch.stack([p.sum() for p in self.model.parameters()]).sum().item()
        if not math.isfinite(total):
            raise _Diverged(total)
        if self.machine.rank:
            return
        contents = dict(
            model=self.model.state_dict(),
            config=full_config(self.config, self.model),
            tokenizer=self.data.tokenizer.to_dict(),
            data=dict(folder=str(self.data.folder.resolve()), fingerprint=self.data.fingerprint),
            model_hash=self.code.get(f"model_{self.config.model}.py"),
            reading=read_with(self.config.dataset),  # for evaluate.py
            code=self.code,
            roles={name: vars(role) for name, role in self.model.roles.items()},
            ffn_hashes=self.ffn_hashes,
            step=self.step,
        )
        (self.folder / "result.json").unlink(missing_ok=True)  # of a run that is now being extended
        if self.progress.best.get("step") == self.step:  # first: after a crash it is written again
            save_checkpoint(self.folder / "best.pt", **contents)
            set_aside(self.folder, ["packed.pt"])  # it holds the weights that were best before
        contents |= dict(optimizers=[optimizer.state_dict() for optimizer in self.optimizers])
        save_checkpoint(self.folder / "ckpt.pt", **contents, progress=asdict(self.progress))
        self.saved_step = self.step
        self._write_metrics()

    def _write_metrics(self) -> None:
        with write_atomically(self.folder / "metrics.jsonl") as file:
            file.writelines(json.dumps(line).encode() + b"\n" for line in self.progress.history)


def _plot(history: list[dict[str, Any]], path: Path) -> None:
    from matplotlib.figure import Figure  # here, since importing matplotlib takes a second

    figure = Figure(figsize=(6, 3.8), layout="constrained")
    axes, steps = figure.subplots(), [line["step"] for line in history]
    labels = dict(train_loss="training, since the last point", val_loss="validation")
    for key, label in labels.items():
        axes.plot(steps, [line[key] for line in history], marker="o", markersize=4, label=label)
    axes.set(xlabel="step", ylabel="loss (nats per token)")
    axes.legend(frameon=False)
    figure.savefig(path, dpi=150)


def _wandb_run(config: Config) -> Any:
    try:
        import wandb
    except ImportError as error:
        raise ValueError("wandb_log needs the wandb package: pip install wandb") from error
    folder = config.out_dir
    name = config.wandb_run_name or Path(folder).name
    try:
        return wandb.init(None, config.wandb_project, folder, name=name, config=vars(config))
    except wandb.Error as error:
        raise ValueError(f"wandb: {error}\nWANDB_MODE=offline needs no account") from error
