"""Train a model.

    python train.py config/quickstart.py
    python train.py config/triplu_char.py --arm=swiglu --dataset=my.txt --max_iters=2000
    python train.py config/quickstart.py --init_from=resume
    torchrun --standalone --nproc_per_node=2 train.py config/triplu_bpe.py

Batches, dropout and the learning rate are functions of the seed and the step alone. That is what
pairs two arms of a study, and what makes resuming exact.
"""

import json
import math
import os
import signal
import sys
import time
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, redirect_stdout
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from filelock import FileLock, Timeout
from torch import Tensor
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel
from tqdm import tqdm

import checkpoint as ckpt
from configurator import Config, load_config, parse_flags, run_command
from evaluate import capped, score
from hardware import choose_device, choose_dtype, repeatable, why_not_compile
from optimizers import build_optimizers, set_hyperparameters
from prepare import Dataset, load_dataset
from quantize import FewBit


def get_batch(tokens: np.ndarray, step: int, config: Config) -> tuple[Tensor, Tensor]:
    """All the inputs and targets of a step, each (batch_size × accumulation, block_size)."""
    rng = np.random.default_rng([config.seed, step])
    rows = config.batch_size * config.gradient_accumulation_steps
    starts = rng.integers(len(tokens) - config.block_size, size=(rows, 1))
    windows = torch.from_numpy(tokens[starts + np.arange(config.block_size + 1)].astype(np.int64))
    return windows[:, :-1], windows[:, 1:]


class Trainer:
    """A model on its device, with its optimizers: what one update needs."""

    def __init__(self, config: Config, vocab_size: int) -> None:
        self.config, self.device = config, choose_device(config.device)
        self.model = ckpt.build_model(config, vocab_size).to(self.device)
        self.optimizers = build_optimizers(self.model, config)
        self.n_parameters = sum(p.numel() for p in self.model.parameters())
        self.why_uncompiled = why_not_compile(config, self.device, self.n_parameters)
        self.dtype = choose_dtype(config.dtype, self.device, compiled=not self.why_uncompiled)
        # `network` is the model as it is evaluated, and `_forward` as it is trained.
        self.network = FewBit(self.model, config.weight_bits) if config.weight_bits else self.model
        self._forward: Any = self.network
        if not self.why_uncompiled:
            self._forward = torch.compile(self._forward, dynamic=False)
        if dist.is_initialized():
            self._forward = DistributedDataParallel(self._forward)

    def step(self, x: Tensor, y: Tensor, step: int) -> float:
        """One update from a whole step's batch. Returns its mean loss."""
        config, (rank, world) = self.config, _rank_and_world()
        torch.manual_seed(zlib.crc32(f"{config.seed} {step} {rank}".encode()))  # for dropout
        self.network.train()
        self.model.set_step(step)
        x, y = x[rank::world].to(self.device), y[rank::world].to(self.device)
        parts = list(zip(x.split(config.batch_size), y.split(config.batch_size)))
        total = torch.zeros((), device=self.device)
        for number, (inputs, targets) in enumerate(parts, start=1):
            wait = world > 1 and number < len(parts)  # processes share gradients once a step
            with self._forward.no_sync() if wait else nullcontext():
                with torch.autocast(self.device.type, torch.bfloat16, self.dtype == torch.bfloat16):
                    logits = self._forward(inputs)  # (batch_size, block_size, vocab_size)
                loss = F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())
                loss = loss * len(inputs) / len(x)
                loss.backward()
            total += loss.detach()
        if config.grad_clip:
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), config.grad_clip)
        set_hyperparameters(self.optimizers, step, config)
        for optimizer in self.optimizers:
            optimizer.step()
            optimizer.zero_grad()
        return _sum_over_processes(total) / world

    def evaluate(self, data: Dataset, split: str) -> dict[str, float]:
        """In float32 and uncompiled, so that a score does not depend on how the run was sped up."""
        self.model.set_step(None)
        tokens = capped(data.splits[split], self.config.eval_tokens)
        scores = score(self.network, tokens, self.config.block_size, data.tokenizer)
        return {f"{split}_{unit}": value for unit, value in scores.items()}


@dataclass
class _Progress:
    identity: str | None  # None once the settings, data or model file have changed midway
    step: int = 0  # updates done
    seconds: float = 0.0  # spent in them, apart from compiling
    compile_seconds: float = 0.0
    recent_losses: list[float] = field(default_factory=list)  # since the last evaluation
    history: list[dict[str, float]] = field(default_factory=list)  # the lines of metrics.jsonl


def _loop(trainer: Trainer, data: Dataset, progress: _Progress, signals: list[int]) -> None:
    config, first = trainer.config, progress.step
    hidden = True if _rank_and_world()[0] else None  # None: shown on a terminal only
    steps = range(first, config.max_iters)
    with tqdm(steps, total=config.max_iters, initial=first, disable=hidden, leave=False) as bar:
        for step in bar:
            started = time.perf_counter()
            loss = trainer.step(*get_batch(data.splits["train"], step, config), step)
            if step == first and not trainer.why_uncompiled:
                progress.compile_seconds += time.perf_counter() - started
            else:
                progress.seconds += time.perf_counter() - started
            progress.step = step + 1
            _require_finite(loss)
            progress.recent_losses.append(loss)
            bar.set_postfix_str(f"loss {loss:.3f}", refresh=False)

            if progress.step % config.eval_interval == 0 or progress.step == config.max_iters:
                _evaluate_and_save(trainer, data, progress)
            if _sum_over_processes(torch.tensor(len(signals), device=trainer.device)):
                _save(trainer, data, progress)
                return


def _evaluate_and_save(trainer: Trainer, data: Dataset, progress: _Progress) -> None:
    line = {"step": progress.step, "train_loss": float(np.mean(progress.recent_losses))}
    line |= trainer.evaluate(data, "val") | {"seconds": progress.seconds}
    _require_finite(line["val_loss"])
    is_best = all(line["val_loss"] < earlier["val_loss"] for earlier in progress.history)
    progress.history.append(line)
    progress.recent_losses = []
    _save(trainer, data, progress, is_best)
    tqdm.write(
        f"step {progress.step:>6}  train {line['train_loss']:.4f}  val {line['val_loss']:.4f}  "
        f"{line['val_bpc']:.4f} bits/char  {line['val_bpb']:.4f} bits/byte  {line['seconds']:.0f} s"
    )


def _require_finite(value: float) -> None:
    if not math.isfinite(value):
        raise FloatingPointError(value)


# ---- Around the loop: starting, saving, resuming and finishing ----


def train(config: Config) -> dict[str, Any]:
    """Run `config` to its end, and return what result.json holds."""
    out_dir, (rank, world) = Path(config.out_dir), _rank_and_world()
    data = load_dataset(config.dataset, config.data_dir, config.encoding)
    data.require_block(config.block_size)
    if config.batch_size * config.gradient_accumulation_steps % world:
        raise ValueError(f"batch_size × gradient_accumulation_steps must be a multiple of {world}")
    trainer = Trainer(config, len(data.tokenizer.tokens))
    compiling = f"uncompiled ({trainer.why_uncompiled})" if trainer.why_uncompiled else "compiled"
    precision = str(trainer.dtype).removeprefix("torch.")
    print(f"{trainer.n_parameters:,} parameters on {trainer.device}, {precision}, {compiling}")

    with _own_folder(out_dir) if rank == 0 else nullcontext(), repeatable(trainer.device):
        progress = _Progress(ckpt.run_identity(config, data.fingerprint))
        if config.init_from == "resume":
            progress = _resume(trainer, data, progress.identity)
        elif rank == 0:
            ckpt.set_aside(out_dir)
        try:
            with _deferred_signals() as signals:
                _loop(trainer, data, progress, signals)
        except FloatingPointError as error:
            _finish(trainer, data, progress, "diverged")
            kept = "the last good checkpoint is kept" if progress.history else "nothing was saved"
            raise FloatingPointError(
                f"the loss became {error} at step {progress.step}, and {kept}; "
                "try a lower --learning_rate"
            ) from None
        if progress.step < config.max_iters:
            print(f"stopped and saved at step {progress.step}; add --init_from=resume to go on")
            sys.exit(128 + max(signals, default=0))
        return _finish(trainer, data, progress, "finished")


def _save(trainer: Trainer, data: Dataset, progress: _Progress, is_best: bool = False) -> None:
    _require_finite(sum(p.sum().item() for p in trainer.model.parameters()))
    if _rank_and_world()[0]:
        return
    out_dir = Path(trainer.config.out_dir)
    contents = dict(
        model=trainer.model.state_dict(),
        config=ckpt.full_config(trainer.config, trainer.model),
        tokenizer=data.tokenizer.to_dict(),
        data=dict(folder=str(data.folder.resolve()), fingerprint=data.fingerprint),
        model_hash=ckpt.model_hash(trainer.config.model),
        step=progress.step,
    )
    (out_dir / "result.json").unlink(missing_ok=True)  # of a run that is now being extended
    if is_best:  # first: after a crash in between, resuming writes it again
        ckpt.save_checkpoint(out_dir / "best.pt", **contents)
    states = [optimizer.state_dict() for optimizer in trainer.optimizers]
    ckpt.save_checkpoint(
        out_dir / "ckpt.pt", **contents, optimizers=states, progress=asdict(progress)
    )
    _write_metrics(out_dir, progress)


def _write_metrics(out_dir: Path, progress: _Progress) -> None:
    with ckpt.write_atomically(out_dir / "metrics.jsonl") as file:
        file.writelines(json.dumps(line).encode() + b"\n" for line in progress.history)


def _resume(trainer: Trainer, data: Dataset, identity: str | None) -> _Progress:
    config = trainer.config
    saved = ckpt.load_checkpoint(Path(config.out_dir) / "ckpt.pt")
    if "progress" not in saved:
        raise ValueError("cannot resume: this ckpt.pt holds weights only, as a best.pt does")
    if saved["data"]["fingerprint"] != data.fingerprint:
        raise ValueError(
            f"cannot resume: the dataset has changed ({config.dataset} does not hold the text or "
            f"tokens that {saved['config']['dataset']} did); restore it, or train from scratch"
        )
    fixed = {"model", "seed", "block_size", "optimizer", "decay_all", "weight_bits"}
    fixed |= saved["config"]["model_args"].keys()
    before, now = (
        settings["model_args"] | settings
        for settings in (saved["config"], ckpt.full_config(config, trainer.model))
    )
    changes = {
        key: f"{key} was {before[key]!r} and is now {now[key]!r}"
        for key in now
        if before.get(key, now[key]) != now[key] and key not in ("model_args", "init_from")
    }
    if refused := [change for key, change in changes.items() if key in fixed]:
        raise ValueError(f"cannot resume: {'; '.join(refused)}. Repeat the run's own settings")
    if saved["step"] > config.max_iters:
        raise ValueError(f"cannot resume: it is at step {saved['step']}; raise --max_iters")
    ckpt.load_weights(trainer.model, saved)
    for optimizer, state in zip(trainer.optimizers, saved["optimizers"]):
        optimizer.load_state_dict(state)
    if saved["model_hash"] != ckpt.model_hash(config.model):
        changes["file"] = f"model_{config.model}.py has been edited since"
    print(f"resuming from step {saved['step']}", *changes.values(), sep="; ")
    progress = _Progress(**saved["progress"])
    if progress.identity != identity:
        progress.identity = None
    if progress.step == config.max_iters and progress.recent_losses:  # cut short to end here
        _evaluate_and_save(trainer, data, progress)
    return progress


def _finish(trainer: Trainer, data: Dataset, progress: _Progress, status: str) -> dict[str, Any]:
    if _rank_and_world()[0]:
        return {}
    out_dir = Path(trainer.config.out_dir)
    best = dict(min(progress.history, key=lambda line: line["val_loss"], default={}))
    if best and "heldout" in data.splits and (out_dir / "best.pt").exists():
        ckpt.load_weights(trainer.model, ckpt.load_checkpoint(out_dir / "best.pt"))
        best |= trainer.evaluate(data, "heldout")
    result = dict(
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
    _write_metrics(out_dir, progress)
    ckpt.save_json(out_dir / "result.json", result)
    if best:
        heldout = f", heldout {best['heldout_loss']:.4f}" if "heldout_loss" in best else ""
        print(f"best: val {best['val_loss']:.4f}{heldout} at step {best['step']}, in {out_dir}")
    if best and trainer.config.plot:
        from lab.plots import plot_run  # here, since importing matplotlib takes a second

        plot_run(progress.history, out_dir / "loss.png")
    return result


# ---- Processes ----


def _rank_and_world() -> tuple[int, int]:
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def _sum_over_processes(value: Tensor) -> float:
    if dist.is_initialized():
        dist.all_reduce(value)
    return value.item()


@contextmanager
def _own_folder(out_dir: Path) -> Iterator[None]:
    out_dir.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(out_dir / ".lock", blocking=False):
            yield
    except Timeout:
        raise ValueError(f"another run is using {out_dir}; choose another --out_dir") from None


@contextmanager
def _deferred_signals() -> Iterator[list[int]]:
    """Note Ctrl-C and SIGTERM, so that the loop can end its step and save. Twice stops at once."""
    received: list[int] = []

    def note(number: int, frame: object) -> None:
        if number in received:
            raise KeyboardInterrupt
        received.append(number)

    with ExitStack() as restore:
        for number in (signal.SIGINT, signal.SIGTERM):
            restore.callback(signal.signal, number, signal.signal(number, note))
        yield received


def main(argv: list[str]) -> None:
    path, flags = parse_flags(argv, __doc__)
    config = load_config(path, flags.pop("arm", None), flags)
    with ExitStack() as stack:
        if "RANK" in os.environ:  # started by torchrun
            device = choose_device(config.device)
            if device.type == "cuda":
                torch.cuda.set_device(device)
            dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
            stack.callback(dist.destroy_process_group)
            if dist.get_rank():
                stack.enter_context(redirect_stdout(stack.enter_context(open(os.devnull, "w"))))
        train(config)


if __name__ == "__main__":
    run_command(main)
