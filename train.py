"""Train a model.

    python train.py config/quickstart.py
    python train.py config/triplu_char.py --arm=swiglu --dataset=my.txt --max_iters=2000
    python train.py config/quickstart.py --init_from=resume
    python train.py config/quickstart.py --init_from=out/quickstart --dataset=my.txt --out_dir=mine
    torchrun --standalone --nproc_per_node=2 train.py config/triplu_bpe.py

Batches, dropout and the learning rate are functions of the seed and the step alone. That is what
pairs two arms of a study, and what makes resuming exact.
"""

import inspect
import math
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from nanopoly import hardware, prepare, processes
from nanopoly.build import aux_loss, build_model
from nanopoly.configurator import Config, load_config
from nanopoly.errors import run_command
from nanopoly.few_bits import with_few_bits
from nanopoly.flags import parse_flags
from nanopoly.optimizers import build_optimizers
from nanopoly.run import open_run
from nanopoly.start import can_resume, starting_point, stored_result


def train(config: Config) -> dict[str, Any]:
    """Run `config` to its end, and return what result.json holds."""
    start = starting_point(config, inspect.getfile(train))  # loads any checkpoint to go on from
    config = start.config
    data = prepare.dataset_for(config, start.tokenizer, start.earlier_data)
    model = build_model(config, len(data.tokenizer.tokens), start.saved)
    machine = hardware.choose_machine(config, model, start.saved)  # device, precision, compiler
    forward = machine.speed_up(with_few_bits(model, config))
    optimizers = build_optimizers(model, config)  # AdamW, and maybe Muon

    # However the loop is left, its last finished step is saved. A `break` is an early stop.
    with open_run(start, data, model, optimizers, machine) as run:
        for step in run.counted(range(run.step, config.max_iters)):
            # Seeded by the step, so that dropout is the same in a run that was resumed.
            torch.manual_seed(zlib.crc32(f"{config.seed} {step} {machine.rank}".encode()))
            model.set_step(step)  # for layers that change as training goes
            x, y = map(machine.take_rows, get_batch(data.splits["train"], step, config))

            learning_rate = learning_rate_at(step, config)
            for optimizer in optimizers:
                for group in optimizer.param_groups:
                    group["lr"] = learning_rate
                    group["betas"] = beta1_at(step, config), config.beta2

            mean_loss = torch.zeros((), device=machine.device)
            for row in range(0, len(x), config.batch_size):  # once, unless gradients accumulate
                rows = slice(row, row + config.batch_size)
                forward.require_backward_grad_sync = rows.stop >= len(x)  # torchrun: once a step
                with machine.autocast():
                    logits = forward(x[rows])  # (batch_size, block_size, vocab_size)
                loss = F.cross_entropy(logits.flatten(0, 1).float(), y[rows].flatten())
                share = len(logits) / len(x)
                mean_loss += share * loss.detach()  # what is reported
                (share * (loss + aux_loss(model))).backward()  # what is trained

            norm = torch.nn.utils.clip_grad_norm_(model.parameters(), config.grad_clip or math.inf)
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()

            run.log(step, mean_loss, norm)
            if (step + 1) % config.eval_interval == 0:  # and always once the loop has ended
                run.evaluate()  # which saves, and returns the scores
            run.exit_if_asked()  # by Ctrl-C, or by a cluster's scheduler
    return run.result


def get_batch(tokens: np.ndarray, step: int, config: Config) -> tuple[Tensor, Tensor]:
    """All the inputs and targets of a step, each (batch_size × accumulation, block_size)."""
    rows = config.batch_size * config.gradient_accumulation_steps
    places = len(tokens) - config.block_size
    if config.even_batches:  # strides of the golden ratio spread out, where random draws clump
        strides = (step * rows + np.arange(rows)[:, None]) * (math.sqrt(5) - 1) / 2
        starts = ((np.random.default_rng(config.seed).random() + strides) % 1 * places).astype(int)
    else:
        starts = np.random.default_rng([config.seed, step]).integers(places, size=(rows, 1))
    windows = torch.from_numpy(tokens[starts + np.arange(config.block_size + 1)].astype(np.int64))
    return windows[:, :-1], windows[:, 1:]


def learning_rate_at(step: int, config: Config) -> float:
    """The rate of update number `step`, counted from 0."""
    peak = config.learning_rate
    if config.schedule == "one_cycle":
        rising, done = _one_cycle_phase(step, config)
        return _ease(peak / 25, peak, done) if rising else _ease(peak, peak / 25e4, done)
    warmup = config.warmup_iters or 0
    if step < warmup:
        return peak * (step + 1) / (warmup + 1)
    if config.schedule == "constant":
        return peak
    floor = peak / 10 if config.min_lr is None else config.min_lr
    done = (step - warmup) / (config.max_iters - warmup)
    return peak + (floor - peak) * done if config.schedule == "linear" else _ease(peak, floor, done)


def beta1_at(step: int, config: Config) -> float:
    """Adam's momentum. PyTorch's one-cycle schedule moves it against the rate, so ours does."""
    if config.schedule != "one_cycle":
        return config.beta1
    rising, done = _one_cycle_phase(step, config)
    return _ease(0.95, 0.85, done) if rising else _ease(0.85, 0.95, done)


def _one_cycle_phase(step: int, config: Config) -> tuple[bool, float]:
    """Whether the rate is still rising, and how much of that phase is done."""
    warmup = config.max_iters / 10 if config.warmup_iters is None else config.warmup_iters
    top = max(warmup - 1, 0)
    if step < top:
        return True, step / top
    return False, (step - top) / max(config.max_iters - 1 - top, 1)


def _ease(start: float, end: float, done: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * done)) / 2


def main(argv: list[str]) -> None:
    path, flags = parse_flags(argv, __doc__)
    identity = flags.pop("identity", None)  # a study gives it, so that a command can be run again
    config = load_config(path, flags.pop("arm", None), flags)
    if stored_result(Path(config.out_dir), identity):
        return print(f"{config.out_dir} is done already")
    if can_resume(Path(config.out_dir), identity):
        config.init_from = "resume"
    with processes.joined(hardware.choose_device(config.device)):
        train(config)


if __name__ == "__main__":
    run_command(main)
