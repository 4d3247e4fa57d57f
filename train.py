"""Train a model.

    python train.py config/quickstart.py
    python train.py config/triplu_char.py --arm=swiglu --dataset=my.txt --max_iters=2000
    python train.py config/quickstart.py --init_from=resume
    python train.py config/quickstart.py --init_from=out/quickstart --dataset=my.txt --out_dir=mine
    torchrun --standalone --nproc_per_node=2 train.py config/triplu_bpe.py

A step's batch, dropout and learning rate depend only on the seed and the step's number.
So two runs with one seed can be compared fairly, and a resumed run continues exactly.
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

from nanopoly import hardware, prepare
from nanopoly.build import aux_loss, build_model
from nanopoly.command_line import parse_flags
from nanopoly.configurator import Config, load_config
from nanopoly.errors import run_command
from nanopoly.few_bits import with_few_bits
from nanopoly.optimizers import build_optimizers
from nanopoly.run import open_run
from nanopoly.start import can_resume, starting_point, stored_result


def train(config: Config) -> dict[str, Any]:
    """Run `config` to its end, and return what result.json holds."""
    this_file = inspect.getfile(train)  # a run records a hash of its code
    start = starting_point(config, this_file)  # loads a checkpoint, if one is named
    config = start.config
    data = prepare.dataset_for(config, start.tokenizer, start.earlier_data)
    model = build_model(config, len(data.tokenizer.tokens), start.saved)
    machine = hardware.choose_machine(config, model, start.saved)  # device, precision, compiler
    forward = machine.speed_up(with_few_bits(model, config))  # the model, as training calls it
    optimizers = build_optimizers(model, config)  # AdamW, and maybe Muon

    # This refuses a model that reads ahead. However the loop ends, it saves the last finished step.
    with open_run(start, data, model, optimizers, machine) as run:
        for step in range(run.step, config.max_iters):
            # Each step has a seed of its own, so that a resumed run draws the same dropout.
            step_seed = zlib.crc32(f"{config.seed} {step} {machine.rank}".encode())
            torch.manual_seed(step_seed)
            model.set_step(step)  # some layers change as training goes
            x, y = get_batch(data.splits["train"], step, config)
            x, y = machine.take_rows(x), machine.take_rows(y)  # this process's rows, on its device
            window = config.block_size
            if step < config.short_windows * config.max_iters:
                window //= 4  # the same tokens, in four times as many rows: attention costs less

            learning_rate = learning_rate_at(step, config)
            for optimizer in optimizers:
                for group in optimizer.param_groups:
                    group["lr"] = learning_rate
                    group["betas"] = beta1_at(step, config), config.beta2

            # This inner loop runs once, unless gradient_accumulation_steps is above 1.
            mean_loss = torch.zeros((), device=machine.device)
            for first_row in range(0, len(x), config.batch_size):
                rows = slice(first_row, first_row + config.batch_size)
                # Under torchrun, the processes exchange gradients only after the last rows.
                forward.require_backward_grad_sync = rows.stop >= len(x)
                with machine.autocast():
                    logits = forward(x[rows].view(-1, window))  # (B, window, vocab_size)
                loss = F.cross_entropy(logits.flatten(0, 1).float(), y[rows].flatten())
                share = len(x[rows]) / len(x)  # of the step's rows
                mean_loss += share * loss.detach()  # what is reported
                loss = loss + aux_loss(model)  # a layer may add a loss of its own
                (share * loss).backward()

            norm = torch.nn.utils.clip_grad_norm_(model.parameters(), config.grad_clip or math.inf)
            with run.update(step):  # when this block ends, the step counts as done
                for optimizer in optimizers:
                    optimizer.step()
                    optimizer.zero_grad()

            run.log(step, mean_loss, norm)
            if (step + 1) % config.eval_interval == 0:  # `run` also evaluates after the last step
                run.evaluate()  # which saves, and returns the scores
            run.exit_if_asked()  # by Ctrl-C, or by a cluster's scheduler
    return run.result


def get_batch(tokens: np.ndarray, step: int, config: Config) -> tuple[Tensor, Tensor]:
    """All the inputs and targets of a step. Each is (rows, block_size)."""
    rows = config.batch_size * config.gradient_accumulation_steps
    places = len(tokens) - config.block_size  # at which a window can start
    if config.even_batches:
        # Random windows clump. If each starts a golden ratio of the text after the last, wrapping
        # around, they cover the text evenly however many there are.
        window_numbers = step * rows + np.arange(rows)
        offset = np.random.default_rng(config.seed).random()
        fractions = (offset + window_numbers * (math.sqrt(5) - 1) / 2) % 1
        starts = (fractions * places).astype(int)
    else:
        starts = np.random.default_rng([config.seed, step]).integers(places, size=rows)
    indices = starts[:, None] + np.arange(config.block_size + 1)
    windows = torch.from_numpy(tokens[indices].astype(np.int64))
    return windows[:, :-1], windows[:, 1:]


def learning_rate_at(step: int, config: Config) -> float:
    """The learning rate of this step. Steps count from 0."""
    peak = config.learning_rate
    if config.schedule == "one_cycle":  # its first and last values are PyTorch's defaults
        is_rising, done = _one_cycle_phase(step, config)
        return _cosine(peak / 25, peak, done) if is_rising else _cosine(peak, peak / 25e4, done)
    warmup = config.warmup_iters or 0
    if step < warmup:
        return peak * (step + 1) / (warmup + 1)
    if config.schedule == "constant":
        return peak
    floor = peak / 10 if config.min_lr is None else config.min_lr
    done = (step - warmup) / (config.max_iters - warmup)
    if config.schedule == "linear":
        return peak + (floor - peak) * done
    return _cosine(peak, floor, done)


def beta1_at(step: int, config: Config) -> float:
    """Adam's momentum. In a one-cycle schedule, it falls while the learning rate rises."""
    if config.schedule != "one_cycle":
        return config.beta1
    is_rising, done = _one_cycle_phase(step, config)
    return _cosine(0.95, 0.85, done) if is_rising else _cosine(0.85, 0.95, done)


def _one_cycle_phase(step: int, config: Config) -> tuple[bool, float]:
    """Whether the learning rate is still rising, and what share of that phase is done."""
    warmup = config.max_iters / 10 if config.warmup_iters is None else config.warmup_iters
    peak_step = max(warmup - 1, 0)
    if step < peak_step:
        return True, step / peak_step
    falling_steps = max(config.max_iters - 1 - peak_step, 1)
    return False, (step - peak_step) / falling_steps


def _cosine(first: float, last: float, done: float) -> float:
    """Move from `first` to `last` along half a cosine wave, as `done` goes from 0 to 1."""
    return last + (first - last) * (1 + math.cos(math.pi * done)) / 2


def main(argv: list[str]) -> None:
    path, flags = parse_flags(argv, __doc__)
    arm = flags.pop("arm", None)
    # A study passes each run's hash, so that its command is safe to repeat on a cluster.
    identity = flags.pop("identity", None)
    config = load_config(path, arm, flags)
    if stored_result(Path(config.out_dir), identity):
        print(f"{config.out_dir} is done already")
        return
    if can_resume(Path(config.out_dir), identity):
        config.init_from = "resume"
    with hardware.joined(hardware.choose_device(config.device)):
        train(config)


if __name__ == "__main__":
    run_command(main)
