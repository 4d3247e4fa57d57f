"""The machine under a run: its device and precision, compiling, torch's settings, and torchrun."""

import gc
import importlib.util
import os
import random
import re
import shutil
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import (
    AbstractContextManager,
    ExitStack,
    contextmanager,
    nullcontext,
    redirect_stdout,
)
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from nanopoly.configurator import Config
from nanopoly.model_files import has_guest

# Compiling takes up to a minute, so only a run of several minutes earns that back. On a CPU, the
# shaped layers gain so much that it pays sooner. A GPU spends at least some milliseconds on any
# batch, however small. Its two numbers are estimates, which we have not measured.
_MANY_PARAMETER_TOKENS = {"cpu": 1.5e12, "cuda": 5e13}
_MANY_TOKENS_FOR_SHAPES = 2e6
_MANY_GPU_BATCHES = 10_000


@dataclass
class Machine:
    """What a run chose, and this process's place among those that torchrun started."""

    device: torch.device
    dtype: torch.dtype
    why_uncompiled: str | None
    by_block: bool  # compiling blocks one by one starts sooner, but gives slower steps
    rank: int
    world: int

    def speed_up(self, network: torch.nn.Module) -> Any:
        """The network as it is trained: compiled if it can be, and shared among the processes."""
        forward: Any = network
        if not self.why_uncompiled and self.by_block:
            self._compile_blocks(network)
        elif not self.why_uncompiled:
            forward = torch.compile(network, dynamic=False)
        return DistributedDataParallel(forward) if dist.is_initialized() else forward

    def _compile_blocks(self, network: torch.nn.Module) -> None:
        pattern = r"(blocks|bottlenecks)\.\d+"
        if self.device.type == "cpu":  # each kernel takes a second to build, and FFNs gain most
            pattern = r"blocks\.\d+\.ffn"
        for name, part in network.named_modules():
            if re.fullmatch(pattern, name.removeprefix("model.")):
                part.compile(dynamic=False)

    def take_rows(self, batch: torch.Tensor) -> torch.Tensor:
        """This process's share of a batch, on its device."""
        rows = batch[self.rank :: self.world].contiguous()
        # On Apple's GPUs, torch 2.10 to 2.12 corrupt a copy that is not waited for.
        return rows.to(self.device, non_blocking=self.device.type == "cuda")

    def autocast(self) -> AbstractContextManager:
        if self.dtype == torch.bfloat16:
            return torch.autocast(self.device.type, torch.bfloat16)
        return nullcontext()

    @property
    def precision(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    def __str__(self) -> str:
        compiling = f"not compiled ({self.why_uncompiled})" if self.why_uncompiled else "compiled"
        return f"{self.device}, {self.precision}, {compiling}"


def choose_machine(config: Config, model: Any, saved: dict[str, Any] | None = None) -> Machine:
    """`saved` is the checkpoint that the run starts from, if there is one."""
    device = choose_device(config.device)
    rank, world = rank_and_world()
    if config.batch_size * config.gradient_accumulation_steps % world:
        raise ValueError(f"batch_size × gradient_accumulation_steps must be a multiple of {world}")
    precision = config.dtype
    if precision == "auto" and saved and config.init_from == "resume":
        precision = saved["precision"]
    n_parameters = sum(p.numel() for p in model.parameters())
    why_not = why_not_compile(config, device, n_parameters)
    by_block = config.compile == "blocks"
    return Machine(device, choose_dtype(precision, device), why_not, by_block, rank, world)


def choose_device(name: str = "auto") -> torch.device:
    """For "auto", the device that NANOPOLY_DEVICE names, or else the best one that there is."""
    present = {"cuda": torch.cuda.is_available(), "mps": torch.mps.is_available(), "cpu": True}
    kinds = [kind for kind in present if present[kind]]
    if name == "auto":
        name = os.environ.get("NANOPOLY_DEVICE", kinds[0])
    kind, _, index = name.partition(":")
    if kind not in kinds:
        raise ValueError(f"device {name!r} is not available; choose from {', '.join(kinds)}")
    if kind != "cuda":
        return torch.device(kind)
    index = index or os.environ.get("LOCAL_RANK", "0")  # torchrun gives each process its own GPU
    if not index.isdigit() or int(index) >= torch.cuda.device_count():
        raise ValueError(f"no GPU {index}; this machine has {torch.cuda.device_count()}")
    return torch.device(kind, int(index))


def choose_dtype(name: str, device: torch.device) -> torch.dtype:
    """For "auto", bfloat16 on a GPU that has instructions for it, and float32 everywhere else."""
    if name != "auto":
        return getattr(torch, name)
    is_native = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
    return torch.bfloat16 if is_native else torch.float32


def why_not_compile(config: Config, device: torch.device, n_parameters: int) -> str | None:
    """The reason not to compile, or None if there is none."""
    if config.compile is False:
        return "as asked"
    if device.type == "mps" or sys.platform == "win32":
        return "nanopoly does not compile on MPS or Windows"
    if device.type == "cuda" and not importlib.util.find_spec("triton"):
        return "Triton is not installed"
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (7, 0):
        return "this GPU is too old for Triton"
    if not shutil.which(os.environ.get("CXX", "g++")):
        return "no C++ compiler was found"
    if not (Path(sysconfig.get_path("include")) / "Python.h").exists():
        return "Python's C headers are not installed"
    if config.compile == "auto" and not _is_long(config, device, n_parameters):
        return "compiling would take longer than it saves"
    return None


def _is_long(config: Config, device: torch.device, n_parameters: int) -> bool:
    batches = config.max_iters * config.gradient_accumulation_steps
    tokens = batches * config.batch_size * config.block_size
    if n_parameters * tokens >= _MANY_PARAMETER_TOKENS[device.type]:
        return True
    if device.type == "cuda":
        return batches >= _MANY_GPU_BATCHES
    may_have_shapes = config.model != "triplu" or has_guest(config.ffn)
    return may_have_shapes and tokens >= _MANY_TOKENS_FOR_SHAPES


def graphs_compiled() -> int:
    """How many graphs torch.compile has built in this process so far."""
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


@contextmanager
def fresh_compiler() -> Iterator[None]:
    """Torch silently stops compiling a function after 8 versions of it, earlier models' included.

    So we forget those, and raise the limit. run.py decides when to give up, and says so.
    """
    torch.compiler.reset()
    with torch._dynamo.config.patch(recompile_limit=256):
        yield


def keep_freed_memory() -> None:
    """Let each step reuse the memory of the step before, which saves page faults.

    glibc's malloc returns free memory to the system once it exceeds a threshold. Freeing a block
    of under 32 MB raises that threshold to twice the block's size. So we make one and free it.
    """
    torch.empty(30 * 2**20, dtype=torch.uint8)


# ---- Torch's settings and the random generators, which we leave as we found them ----


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed the CPU's random generators. After the block, restore them and the device's."""
    with ExitStack() as restore:
        restore.callback(random.setstate, random.getstate())
        restore.callback(np.random.set_state, np.random.get_state())
        restore.callback(torch.set_rng_state, torch.get_rng_state())
        random.seed(seed)
        np.random.seed(seed % 2**32)
        torch.default_generator.manual_seed(seed)  # the CPU's part of torch.manual_seed
        if device.type != "cpu":
            restore.enter_context(torch.random.fork_rng([device], device_type=device.type))
        yield


@contextmanager
def repeatable(device: torch.device, empty_tensors_hold_nan: bool = False) -> Iterator[None]:
    """Without this, a compiled model's CPU threads add up an embedding's gradient in any order."""
    settings: Any = torch.utils.deterministic
    mode = torch.get_deterministic_debug_mode()
    fills = settings.fill_uninitialized_memory
    torch.set_deterministic_debug_mode("warn" if device.type == "cpu" else mode)
    settings.fill_uninitialized_memory = empty_tensors_hold_nan
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(mode)
        settings.fill_uninitialized_memory = fills


@contextmanager
def tf32(device: torch.device, allowed: bool) -> Iterator[None]:
    """Whether a GPU may speed up float32 matrix multiplies and convolutions by rounding."""
    backends: Any = torch.backends
    with ExitStack() as restore:
        if device.type == "cuda":
            # Torch has two settings for this. Only fp32_precision can always be read, and only
            # allow_tf32 sets them both.
            for switch, parts in [
                (backends.cuda.matmul, [backends.cuda.matmul]),
                (backends.cudnn, [backends.cudnn.conv, backends.cudnn.rnn]),
            ]:
                for part in parts:
                    restore.callback(setattr, part, "fp32_precision", part.fp32_precision)
                restore.callback(setattr, switch, "allow_tf32", parts[0].fp32_precision == "tf32")
                switch.allow_tf32 = allowed
        yield


# ---- The processes that torchrun starts ----


@contextmanager
def joined(device: torch.device) -> Iterator[None]:
    """Join the other processes, if torchrun started this one. Only the first of them prints."""
    if "RANK" not in os.environ:
        yield
        return
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    with ExitStack() as stack:
        stack.callback(dist.destroy_process_group)
        if dist.get_rank() > 0:
            nowhere = stack.enter_context(open(os.devnull, "w"))
            stack.enter_context(redirect_stdout(nowhere))
        try:
            yield
        except (SystemExit, FloatingPointError):  # these stop all the processes at the same step
            _wait_for_the_others()
            raise
        _wait_for_the_others()


def _wait_for_the_others() -> None:
    """Torchrun kills every process once one has failed, and the first may still be saving."""
    gc.collect()  # frees DistributedDataParallel, whose threads must not outlive the group
    dist.barrier()


def rank_and_world() -> tuple[int, int]:
    """This process's number, and how many processes there are."""
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def mean_over_processes(values: torch.Tensor) -> torch.Tensor:
    if not dist.is_initialized():
        return values
    dist.all_reduce(values)
    return values / dist.get_world_size()
