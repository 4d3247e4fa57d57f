"""The machine under a run: its device, precision and compiler, its processes, and its signals."""

import importlib.util
import os
import re
import shutil
import signal
import sys
import sysconfig
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from nanopoly.configurator import Config

# Past either of these, a CPU run lasts the minutes that it takes to earn back compiling.
_MANY_TOKENS = 2e6
_MANY_PARAMETER_TOKENS = 1.5e12


@dataclass
class Machine:
    """What a run chose, and this process's place among those that torchrun started."""

    device: torch.device
    dtype: torch.dtype
    why_uncompiled: str | None
    by_block: bool  # blocks of one shape then share their code: a quicker start, but slower steps
    rank: int
    world: int

    def speed_up(self, network: torch.nn.Module) -> Any:
        """The network as it is trained: compiled if it can be, and shared among the processes."""
        forward: Any = network
        if self.by_block and not self.why_uncompiled:
            parts = r"(blocks|bottlenecks)\.\d+"
            if self.device.type == "cpu":  # a kernel takes a second to build; the rest gain little
                parts = r"blocks\.\d+\.ffn"
            for name, part in network.named_modules():
                if re.fullmatch(parts, name.removeprefix("model.")):
                    part.compile(dynamic=False)
        elif not self.why_uncompiled:
            forward = torch.compile(network, dynamic=False)
        return DistributedDataParallel(forward) if dist.is_initialized() else forward

    def take_rows(self, batch: torch.Tensor) -> torch.Tensor:
        """This process's share of a batch, on its device."""
        # On Apple's GPUs, torch 2.10 to 2.12 corrupt a copy that is not waited for.
        rows = batch[self.rank :: self.world].contiguous()
        return rows.to(self.device, non_blocking=self.device.type == "cuda")

    def autocast(self) -> torch.autocast | nullcontext:
        is_on = self.dtype == torch.bfloat16
        return torch.autocast(self.device.type, torch.bfloat16) if is_on else nullcontext()

    def __str__(self) -> str:
        compiling = f"uncompiled ({self.why_uncompiled})" if self.why_uncompiled else "compiled"
        return f"{self.device}, {str(self.dtype).removeprefix('torch.')}, {compiling}"


def choose_machine(config: Config, model: Any) -> Machine:
    device, (rank, world) = choose_device(config.device), rank_and_world()
    if config.batch_size * config.gradient_accumulation_steps % world:
        raise ValueError(f"batch_size × gradient_accumulation_steps must be a multiple of {world}")
    why_not = why_not_compile(config, device, sum(p.numel() for p in model.parameters()))
    narrow = bool(model.config.n_embd) and model.config.n_embd < 32 * model.config.n_head
    dtype = choose_dtype(config.dtype, device, compiled=not why_not, narrow=narrow)
    return Machine(device, dtype, why_not, config.compile == "blocks", rank, world)


def choose_device(name: str = "auto") -> torch.device:
    found = {"cuda": torch.cuda.is_available(), "mps": torch.mps.is_available(), "cpu": True}
    kinds = [kind for kind in found if found[kind]]
    kind, _, index = (kinds[0] if name == "auto" else name).partition(":")
    if kind not in kinds:
        raise ValueError(f"device {name!r} is not available; choose from {', '.join(kinds)}")
    if kind != "cuda":
        return torch.device(kind)
    index = index or os.environ.get("LOCAL_RANK", "0")  # torchrun gives each process its own GPU
    if not index.isdigit() or int(index) >= torch.cuda.device_count():
        raise ValueError(f"no GPU {index}; this machine has {torch.cuda.device_count()}")
    return torch.device(kind, int(index))


def why_not_compile(config: Config, device: torch.device, n_parameters: int) -> str | None:
    """The reason to run uncompiled, or None to compile."""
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
    rows = config.max_iters * config.gradient_accumulation_steps * config.batch_size
    tokens = rows * config.block_size
    short = tokens < _MANY_TOKENS and n_parameters * tokens < _MANY_PARAMETER_TOKENS
    if config.compile == "auto" and device.type == "cpu" and short:
        return "this run is too short to repay it"
    return None


def choose_dtype(name: str, device: torch.device, compiled: bool, narrow: bool) -> torch.dtype:
    """By default bfloat16 only where the hardware multiplies it; elsewhere it is slower."""
    if name != "auto":
        return getattr(torch, name)
    if device.type == "cuda":
        native = torch.cuda.get_device_capability(device) >= (8, 0)
    else:  # short runs are uncompiled, and gain little. Without AMX, `narrow` models are slower
        avx = torch.cpu._is_avx512_bf16_supported() and not narrow
        native = device.type == "cpu" and compiled and (avx or torch.cpu._is_amx_tile_supported())
    return torch.bfloat16 if native else torch.float32


@contextmanager
def repeatable(device: torch.device) -> Iterator[None]:
    """CPU threads would otherwise add up an embedding's gradient in any order, once compiled."""
    before = torch.get_deterministic_debug_mode()
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    torch.set_deterministic_debug_mode("warn" if device.type == "cpu" else before)
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(before)


@contextmanager
def tf32(device: torch.device, allowed: bool) -> Iterator[None]:
    """Let a GPU's float32 matrix multiplies keep only 10 bits of each factor's mantissa."""
    with ExitStack() as restore:
        if device.type == "cuda":
            matmul = torch.backends.cuda.matmul
            # Only the newer setting can always be read, and only the older one sets them both.
            restore.callback(setattr, matmul, "fp32_precision", matmul.fp32_precision)
            restore.callback(setattr, matmul, "allow_tf32", matmul.fp32_precision == "tf32")
            matmul.allow_tf32 = allowed
        yield


# ---- Processes and signals ----


@contextmanager
def processes(device_name: str) -> Iterator[None]:
    """Join the other processes, if torchrun started this one. Only the first of them prints."""
    with ExitStack() as stack:
        if "RANK" in os.environ:
            device = choose_device(device_name)
            if device.type == "cuda":
                torch.cuda.set_device(device)
            dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
            stack.callback(dist.destroy_process_group)
            if dist.get_rank():
                stack.enter_context(redirect_stdout(stack.enter_context(open(os.devnull, "w"))))
        yield


def rank_and_world() -> tuple[int, int]:
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def mean_over_processes(values: torch.Tensor) -> torch.Tensor:
    if dist.is_initialized():
        dist.all_reduce(values)
    return values / rank_and_world()[1]


@contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Note Ctrl-C, SIGTERM and a closed terminal, so that the loop can end its step and save.

    Only a second Ctrl-C stops at once: a scheduler's SIGTERM reaches torchrun's workers twice.
    """
    received: list[int] = []

    def note(number: int, frame: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    numbers = [signal.SIGINT, signal.SIGTERM]
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup
        numbers.append(signal.SIGHUP)
    with ExitStack() as restore:
        for number in numbers if threading.current_thread() is threading.main_thread() else []:
            restore.callback(signal.signal, number, signal.signal(number, note))
        yield received
