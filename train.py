"""Train a model.

    python train.py config/quickstart.py
    python train.py config/triplu_char.py --arm=swiglu --dataset=my.txt --max_iters=2000
    python train.py config/quickstart.py --init_from=resume
    python train.py config/quickstart.py --init_from=out/quickstart --dataset=my.txt --out_dir=mine
    torchrun --standalone --nproc_per_node=2 train.py config/triplu_bpe.py

Batches, dropout and the learning rate are functions of the seed and the step alone. That is what
pairs two arms of a study, and what makes resuming exact.
"""

import math
import zlib
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from evaluate import capped, score
from nanopoly import hardware
from nanopoly.checkpoint import Run, build_model, starting_point
from nanopoly.configurator import Config, load_config, parse_flags
from nanopoly.errors import run_command
from nanopoly.optimizers import build_optimizers, set_hyperparameters
from prepare import Dataset
from quantize import as_configured


def train(config: Config) -> dict[str, Any]:
    """Run `config` to its end, and return what result.json holds."""
    start = starting_point(config)  # the data, and any checkpoint to resume or fine-tune
    config, data = start.config, start.data
    trainer = Trainer(config, len(data.tokenizer.tokens))
    with Run(trainer, start).opened() as run:
        for step in run.steps():  # until max_iters, or Ctrl-C
            x, y = get_batch(data.splits["train"], step, config)
            loss, gradient_norm = _update(trainer, x, y, step)
            run.log(loss, gradient_norm)
            if run.is_time_to_evaluate():
                run.save(trainer.evaluate(data, "val", shared=True))
    return run.result


def _update(trainer: "Trainer", x: Tensor, y: Tensor, step: int) -> tuple[Tensor, Tensor]:
    """Forward, loss, backward, clip, step."""
    config, model, device = trainer.config, trainer.model, trainer.device
    micro_batches, total = trainer._begin(x, y, step), torch.zeros((), device=device)
    with hardware.tf32(device):
        for inputs, targets, share, keep_gradients_local in micro_batches:
            with keep_gradients_local:
                with torch.autocast(device.type, torch.bfloat16, trainer.dtype == torch.bfloat16):
                    logits = trainer._forward(inputs)  # (batch_size, block_size, vocab_size)
                loss = share * F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())
                loss.backward()
            total += loss.detach()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), config.grad_clip or math.inf)
        for optimizer in trainer.optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return total, norm  # still on the device: reading them would make the loop wait for it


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
        self.config, self.device = config, hardware.choose_device(config.device)
        self.model = build_model(config, vocab_size).to(self.device)
        self.optimizers = build_optimizers(self.model, config)
        self.n_parameters = sum(p.numel() for p in self.model.parameters())
        self.why_uncompiled = hardware.why_not_compile(config, self.device, self.n_parameters)
        self.dtype = hardware.choose_dtype(config.dtype, self.device, not self.why_uncompiled)
        # `network` is the model as it is evaluated, and `_forward` as it is trained.
        self.network = as_configured(self.model, config)
        self._forward: Any = self.network
        if not self.why_uncompiled:
            self._forward = hardware.compiled(self.network, by_block=config.compile == "blocks")
        if torch.distributed.is_initialized():
            self._forward = torch.nn.parallel.DistributedDataParallel(self._forward)

    def step(self, x: Tensor, y: Tensor, step: int) -> float:
        """One update from a whole step's batch, for a loop of your own. Returns its mean loss."""
        return hardware.mean_over_processes(_update(self, x, y, step)[0]).item()

    def evaluate(self, data: Dataset, split: str, shared: bool = False) -> dict[str, float]:
        """In float32 and uncompiled, so that a score does not depend on how the run was sped up.

        `shared` splits the work among torchrun's processes, which must then all call this.
        """
        self.model.set_step(None)
        tokens, block = capped(data.splits[split], self.config.eval_tokens), self.config.block_size
        batch_tokens = self.config.batch_size * block  # so it fits wherever training does
        with torch.compiler.set_stance("force_eager"):
            scores = score(self.network, tokens, block, data.tokenizer, batch_tokens, shared)
        return {f"{split}_{unit}": value for unit, value in scores.items()}

    def _begin(self, x: Tensor, y: Tensor, step: int) -> list[tuple[Tensor, Tensor, float, Any]]:
        """Set whatever follows from the step, and cut this process's rows into micro-batches."""
        config, (rank, world) = self.config, hardware.rank_and_world()
        torch.manual_seed(zlib.crc32(f"{config.seed} {step} {rank}".encode()))  # for dropout
        set_hyperparameters(self.optimizers, step, config)
        self.network.train()
        self.model.set_step(step)
        x, y = (rows[rank::world].to(self.device, non_blocking=True) for rows in (x, y))
        parts = list(zip(x.split(config.batch_size), y.split(config.batch_size)))
        # Processes share their gradients once a step, in the last micro-batch.
        local = [self._forward.no_sync() if world > 1 else nullcontext() for _ in parts[1:]]
        return [
            (*part, len(part[0]) / len(x), c) for part, c in zip(parts, [*local, nullcontext()])
        ]


def main(argv: list[str]) -> None:
    path, flags = parse_flags(argv, __doc__)
    config = load_config(path, flags.pop("arm", None), flags)
    with hardware.processes(config.device):
        train(config)


if __name__ == "__main__":
    run_command(main)
