"""Choose the device, the precision and whether to compile, and say what was chosen."""

import importlib.util
import os
import shutil
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from configurator import Config

__all__: list[str] = []  # a part of the commands; it offers no names of its own

# Past either of these, a CPU run lasts the minutes that it takes to earn back compiling.
_MANY_TOKENS = 2e6
_MANY_PARAMETER_TOKENS = 1.5e12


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


def choose_dtype(name: str, device: torch.device, compiled: bool) -> torch.dtype:
    """By default bfloat16 only where the hardware multiplies it; elsewhere it is slower."""
    if name != "auto":
        return getattr(torch, name)
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:  # on a CPU it takes AMX, and a compiler to fuse the casts
        native = device.type == "cpu" and compiled and torch.cpu._is_amx_tile_supported()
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
