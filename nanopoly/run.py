"""What surrounds train.py's loop: counting its steps, evaluating, saving, and stopping.

A run's folder holds:
    ckpt.pt        the latest weights, and all that resuming needs
    best.pt        the weights with the lowest validation loss
    metrics.jsonl  a line for each evaluation
    result.json    how the run ended
    packed.pt      best.pt in few bits, if quantize.py has been run
    model_code/    a copy of the model file and of any layer's file, as they were trained
"""

import copy
import json
import math
import signal
import sys
import threading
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

from nanopoly import code_hashes, hardware, model_code, model_files, reporting
from nanopoly.build import Model
from nanopoly.causality import check_before_training, refuse_reading_ahead, undone
from nanopoly.checkpoint import load_checkpoint, load_weights, save_checkpoint
from nanopoly.data.dataset import Dataset, read_with
from nanopoly.few_bits import with_few_bits
from nanopoly.files import locked, save_json, set_aside, write_atomically
from nanopoly.hardware import Machine
from nanopoly.scoring import capped, score
from nanopoly.start import Start, changes_since, full_config

RUN_FILES = [
    "ckpt.pt",
    "best.pt",
    "metrics.jsonl",
    "result.json",
    "loss.png",
    "*packed.pt",
    model_code.FOLDER,
]
_MOST_COMPILING_STEPS = 8  # a model that needs more will probably need one at every step
_GPU_READ_INTERVAL = 10  # reading a number from a GPU waits for it, so we do that only this often


@contextmanager
def open_run(
    start: Start, data: Dataset, model: Model, optimizers: list[Optimizer], machine: Machine
) -> Iterator["Run"]:
    """Check the model, take the folder, and resume if asked.

    However the block is left, no finished step is lost.
    """
    config = start.config
    data.require_block(config.block_size)
    run = Run(start, data, model, optimizers, machine)
    print(f"{run.n_parameters:,} parameters on {machine}")
    for line in reporting.describe_parameters(model, optimizers, config):
        print(line)
    run.check_model()
    hardware.keep_freed_memory()

    with ExitStack() as stack:
        if machine.rank == 0:
            stack.enter_context(locked(run.folder, "run"))
            if config.wandb_log:
                run.wandb = stack.enter_context(reporting.wandb_run(config, start.saved))
        stack.enter_context(hardware.seeded(config.seed, machine.device))
        stack.enter_context(hardware.repeatable(machine.device))
        stack.enter_context(hardware.tf32(machine.device, allowed=True))
        if not machine.why_uncompiled:
            stack.enter_context(hardware.fresh_compiler())
        if config.init_from == "resume":
            run.resume(start.saved or {})
        else:
            run.begin(start.saved)
        start.saved = None  # so that its memory is freed

        try:
            with run.watching_the_loop():
                yield run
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
    step: int = 0  # how many steps are done
    seconds: float = 0.0  # spent in them, apart from compiling
    compile_seconds: float = 0.0
    recent_losses: list[float] = field(default_factory=list)  # since the last evaluation
    history: list[dict[str, Any]] = field(default_factory=list)  # the lines of metrics.jsonl
    best: dict[str, Any] = field(default_factory=dict)  # the line that belongs to best.pt
    origin: str = ""  # as in Start
    is_evaluating: bool = False  # if this is saved as True, an evaluation failed and is still owed


class Run:
    """The loop uses `step`, `update`, `log`, `evaluate` and `exit_if_asked`."""

    def __init__(
        self, start: Start, data: Dataset, model: Model, optimizers: list, machine: Machine
    ) -> None:
        self.config = start.config
        self.data = data
        self.model = model
        self.optimizers = optimizers
        self.machine = machine
        self.folder = Path(self.config.out_dir)
        self.n_parameters = sum(p.numel() for p in model.parameters())
        # The code is hashed now, since a file may be edited while the run goes on.
        self.code = start.code()
        self.ffn_hashes = model_files.place_hashes(self.config.ffn)
        self.model_code = model_code.read(self.config)
        self.files_read: dict[str, str] = {}
        self.one_random_stream = bool(start.saved and start.saved["one_random_stream"])
        self.progress = _Progress(start.identity(data, self.code), origin=start.origin)
        self.result: dict[str, Any] = {}
        self.saved_step = 0
        self.wandb: Any = None

        self.is_updating = False  # while it is, the weights belong to no step
        self.gradients: dict[str, Tensor] = {}  # any that the last step left for a later one
        self.unread: dict[int, Tensor] = {}  # the losses that are still on the device, by step
        self.step_times = deque[float](maxlen=self.config.log_interval)  # the latest ones
        self.compiling_steps = 0

    @property
    def step(self) -> int:
        """How many steps are done."""
        return self.progress.step

    @contextmanager
    def update(self, step: int) -> Iterator[None]:
        """The loop changes the weights inside this block. When it ends, the step is done."""
        self.is_updating = True
        yield
        # A loop that updates only at some steps leaves gradients behind, which resuming needs.
        parameters = self.model.named_parameters()
        self.gradients = {name: p.grad.clone() for name, p in parameters if p.grad is not None}
        self._count_step(step)
        self.is_updating = False

    def log(self, step: int, loss: Tensor, gradient_norm: Tensor) -> None:
        """Keep a step's loss for `train_loss`, and print it every `log_interval` steps."""
        if self.step != step + 1:  # or nothing would ever be saved
            raise ValueError("the loop must pass through `with run.update(step):` at every step")
        self.unread[step + 1] = loss.detach()
        interval = self.config.log_interval
        is_printed = interval > 0 and (step + 1) % interval == 0
        if loss.is_cpu or is_printed or len(self.unread) >= _GPU_READ_INTERVAL:
            self._read_losses()
        if not is_printed:
            return
        rows = self.config.batch_size * self.config.gradient_accumulation_steps
        line = dict(
            loss=self.progress.recent_losses[-1],
            learning_rate=self.optimizers[0].param_groups[0]["lr"],
            gradient_norm=float(gradient_norm),
            tokens_per_second=rows * self.config.block_size / fmean(self.step_times or [math.inf]),
        )
        text = "loss {loss:.4f}  learning rate {learning_rate:.2e}  "
        text += "gradient norm {gradient_norm:.3f}  {tokens_per_second:,.0f} tokens/s"
        self._report(text.format(**line), line)

    def evaluate(self) -> dict[str, Any]:
        """Score the validation text, at most once a step, and save. Returns the scores."""
        progress = self.progress
        if progress.history and progress.history[-1]["step"] == self.step:
            return progress.history[-1]
        if self.unread:
            self._read_losses()
            progress.seconds += self._lap()  # a GPU was still busy with the last steps
        progress.is_evaluating = True
        scores = self._score("val", self.step, shared=True)
        if not math.isfinite(scores["val_loss"]):
            raise _Diverged(scores["val_loss"])
        progress.is_evaluating = False

        train_loss = fmean(progress.recent_losses) if progress.recent_losses else None
        line = dict(step=self.step, train_loss=train_loss, **scores, seconds=progress.seconds)
        progress.history.append(line)
        progress.recent_losses = []
        if scores["val_loss"] < progress.best.get("val_loss", math.inf):
            progress.best = line
        self._save()

        text = "" if train_loss is None else f"train {train_loss:.4f}  "
        text += (
            "val {val_loss:.4f}  {val_bpc:.4f} bits/char  {val_bpb:.4f} bits/byte  {seconds:.0f} s"
        )
        self._report(text.format(**line), line)
        self._lap()  # evaluating does not count as training time
        return line

    def exit_if_asked(self) -> None:
        """Leave the loop if a signal has come. Under torchrun, all processes leave together."""
        is_asked = bool(self.signals)
        if self.machine.world > 1:
            if self.machine.device.type != "cpu" and self.step % _GPU_READ_INTERVAL:
                return
            votes = torch.tensor(float(is_asked), device=self.machine.device)
            is_asked = hardware.mean_over_processes(votes).item() > 0
        if is_asked and self.step < self.config.max_iters:
            sys.exit(128 + max(self.signals, default=0))

    # ---- How a run starts ----

    def check_model(self) -> None:
        """Try the model, and note the files that its layers have read."""
        config = self.config
        with code_hashes.noting_files_read() as read, torch.compiler.set_stance("force_eager"):
            check_before_training(self.model, config.max_iters)
        read |= self.model.files_read | model_files.files_read_on_import(config.model, config.ffn)
        self.files_read = {path: h for path, h in read.items() if h not in self.code.values()}

    def begin(self, source: dict[str, Any] | None) -> None:
        """Start afresh, or fine-tune the checkpoint `source`."""
        if source:
            self._load_to_fine_tune(source)
            self.progress.is_evaluating = True  # the starting weights may stay the best
        if self.machine.rank == 0:
            set_aside(self.folder, RUN_FILES)

    def _load_to_fine_tune(self, source: dict[str, Any]) -> None:
        n_new = len(self.data.tokenizer.tokens) - len(source["tokenizer"]["tokens"])
        block_sizes = source["config"]["block_size"], self.config.block_size
        weights = dict(source["model"])
        for name, fresh in self.model.state_dict().items():
            if name not in weights or fresh.dim() == 0:
                continue
            old = weights[name]
            if (len(old), len(fresh)) == block_sizes:  # the positions of a shorter window
                weights[name] = old[: len(fresh)]
            if n_new and len(fresh) == self.model.config.vocab_size:
                # In the embedding and the head, new tokens keep their newly initialised rows.
                weights[name] = torch.cat([weights[name], fresh[len(weights[name]) :].cpu()])
        load_weights(self.model, source | {"model": weights})
        print(f"fine-tuning {self.config.init_from}, in its own shape, with {n_new} new tokens")

    def resume(self, saved: dict[str, Any]) -> None:
        changes = changes_since(saved, self.config, self.data, self.code)
        print(f"resuming from step {saved['step']}", *changes.values(), sep="; ")
        load_weights(self.model, saved)
        for optimizer, state in zip(self.optimizers, saved["optimizers"]):
            groups = optimizer.state_dict()["param_groups"]  # with today's settings
            if [g["params"] for g in groups] == [g["params"] for g in state["param_groups"]]:
                optimizer.load_state_dict(state | {"param_groups": groups})
            else:
                print(f"{type(optimizer).__name__} starts afresh: its parameters' roles changed")
        self.gradients = saved["gradients"]
        for name, gradient in self.gradients.items():
            self.model.get_parameter(name).grad = gradient.to(self.machine.device, copy=True)

        identity = self.progress.identity
        self.progress = _Progress(**saved["progress"])
        self.saved_step = saved["step"]
        if self.progress.identity != identity or code_hashes.changed_files(saved["files_read"]):
            self.progress.identity = None
        if "eval_tokens" in changes:  # only scores of the same text can be compared
            scores = self._score_best("val")
            self.progress.best = self.progress.best | scores if scores else {}

    @contextmanager
    def watching_the_loop(self) -> Iterator[None]:
        with ExitStack() as self.until_loop_ends:
            enter = self.until_loop_ends.enter_context
            self.signals = enter(_deferred_signals())
            hidden = True if self.machine.rank > 0 else None  # None shows it on a terminal only
            total = self.config.max_iters
            self.bar = enter(tqdm(total=total, initial=self.step, leave=False, disable=hidden))
            self.graphs = hardware.graphs_compiled()
            self.clock = time.perf_counter()
            if self.progress.is_evaluating:
                self.evaluate()
            yield

    # ---- Counting steps ----

    def _count_step(self, step: int) -> None:
        self.bar.update(step + 1 - self.step)
        self.progress.step = step + 1
        seconds = self._lap()
        if hardware.graphs_compiled() == self.graphs:
            self.progress.seconds += seconds
            self.step_times.append(seconds)
            return
        self.graphs = hardware.graphs_compiled()
        self.progress.compile_seconds += seconds
        self.compiling_steps += 1
        if self.compiling_steps == _MOST_COMPILING_STEPS and not self.machine.why_uncompiled:
            self.machine.why_uncompiled = "the model changes too often; keep its state in tensors"
            self.until_loop_ends.enter_context(torch.compiler.set_stance("force_eager"))
            tqdm.write(f"going on with {self.machine}")

    def _lap(self) -> float:
        """The seconds since the last call."""
        before = self.clock
        self.clock = time.perf_counter()
        return self.clock - before

    def _read_losses(self) -> None:
        unread, self.unread = self.unread, {}
        values = hardware.mean_over_processes(torch.stack(list(unread.values()))).tolist()
        for step, value in zip(unread, values):
            if not math.isfinite(value):
                self.progress.step = step
                raise _Diverged(value)
        self.progress.recent_losses += values
        self.bar.set_postfix_str(f"loss {values[-1]:.3f}", refresh=False)

    def _report(self, text: str, numbers: dict[str, Any]) -> None:
        tqdm.write(f"step {self.step:>6}  {text}")
        if self.wandb:
            self.wandb.log(numbers, step=self.step)

    # ---- Scoring and saving ----

    def _score(self, split: str, step: int, shared: bool = False) -> dict[str, float]:
        """In float32 and not compiled, so that no way of speeding a run up changes a score."""
        config = self.config
        network = with_few_bits(self.model, config)
        tokens = capped(self.data.splits[split], config.eval_tokens)
        batch_tokens = config.batch_size * config.block_size  # this fits wherever training does
        with torch.compiler.set_stance("force_eager"), hardware.tf32(self.machine.device, False):
            refuse_reading_ahead(self.model, max(step - 1, 0))  # it ends in set_step(None)
            with undone(self.model):
                scores = score(
                    network, tokens, config.block_size, self.data.tokenizer, batch_tokens, shared
                )
        return {f"{split}_{unit}": value for unit, value in scores.items()}

    def _score_best(self, split: str) -> dict[str, float]:
        if not (self.progress.best and (self.folder / "best.pt").exists()):
            return {}
        latest = dict(model=copy.deepcopy(self.model.state_dict()), step=self.step)
        best = load_checkpoint(self.folder / "best.pt")
        load_weights(self.model, best)
        scores = self._score(split, self.progress.best["step"])
        load_weights(self.model, latest)
        return scores

    def _save(self) -> None:
        total = torch.stack([p.sum().abs() for p in self.model.parameters()]).sum().item()
        if not math.isfinite(total):
            raise _Diverged(total)
        if self.machine.rank > 0:
            return
        contents = dict(
            model=self.model.state_dict(),
            config=full_config(self.config),
            tokenizer=self.data.tokenizer.to_dict(),
            data=dict(folder=str(self.data.folder.resolve()), fingerprint=self.data.fingerprint),
            reading=read_with(self.config.dataset),  # for evaluate.py
            precision=self.machine.precision,
            code=self.code,
            files_read=self.files_read,
            ffn_hashes=self.ffn_hashes,
            roles=self.model.roles,
            one_random_stream=self.one_random_stream,
            step=self.step,
        )
        model_code.save_copy(self.model_code, self.folder)
        # best.pt goes first. After a crash between the two files, resuming writes it again.
        if self.progress.best.get("step") == self.step:
            save_checkpoint(self.folder / "best.pt", **contents)
            set_aside(self.folder, ["packed.pt"])  # it holds the weights that were best before
        to_resume = dict(
            optimizers=[optimizer.state_dict() for optimizer in self.optimizers],
            gradients=self.gradients,
            progress=asdict(self.progress),
            wandb_id=self.wandb.id if self.wandb else None,
        )
        save_checkpoint(self.folder / "ckpt.pt", **contents, **to_resume)
        self.saved_step = self.step
        set_aside(self.folder, ["result.json"])  # it is there if a finished run is being extended
        self._write_metrics()

    def _write_metrics(self) -> None:
        with write_atomically(self.folder / "metrics.jsonl") as file:
            file.writelines(json.dumps(line).encode() + b"\n" for line in self.progress.history)

    # ---- How a run ends ----

    def rescue(self) -> None:
        """Save after an exception. Under torchrun, it may have struck this process alone."""
        if self.is_updating:
            print(f"stopped halfway through an update; the last save is of step {self.saved_step}")
            return
        self.progress.recent_losses += [loss.item() for loss in self.unread.values()]
        if self.step > self.saved_step:
            self._save()
        if self.step > 0:
            tqdm.write(f"stopped and saved at step {self.step}; add --init_from=resume to go on")

    def finish(self, status: str) -> None:
        if self.machine.rank > 0:
            return
        progress = self.progress
        best = dict(progress.best)
        if "heldout" in self.data.splits:
            best |= self._score_best("heldout")
        self.result = dict(
            status=status,
            identity=progress.identity,
            code=self.code,
            files_read=self.files_read,
            step=self.step,
            parameters=self.n_parameters,
            device=str(self.machine.device),
            dtype=self.machine.precision,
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
        if not best:
            return
        heldout = f", heldout {best['heldout_loss']:.4f}" if "heldout_loss" in best else ""
        print(f"best: val {best['val_loss']:.4f}{heldout} at step {best['step']}, in {self.folder}")
        advice = reporting.overfitting_advice(best, progress.history[-1])
        if advice:
            print(advice)
        if self.config.plot:
            reporting.plot_losses(progress.history, self.folder / "loss.png")


@contextmanager
def _deferred_signals() -> Iterator[list[int]]:
    """Collect Ctrl-C, SIGTERM and a closed terminal, so that the loop can end its step and save.

    A second Ctrl-C stops at once. A second SIGTERM does not, because a scheduler's single SIGTERM
    reaches torchrun's workers twice.
    """
    received: list[int] = []

    def note(number: int, frame: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    numbers = [signal.SIGINT, signal.SIGTERM]
    # Under nohup, a closed terminal is ignored, and must stay so.
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        numbers.append(signal.SIGHUP)
    with ExitStack() as restore:
        if threading.current_thread() is threading.main_thread():  # no other may handle signals
            for number in numbers:
                earlier_handler = signal.signal(number, note)
                restore.callback(signal.signal, number, earlier_handler)
        yield received
