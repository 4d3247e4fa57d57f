"""The processes that torchrun starts, and the signals that ask a run to stop."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout

import torch
import torch.distributed as dist


@contextmanager
def joined(device: torch.device) -> Iterator[None]:
    """Join the other processes, if torchrun started this one. Only the first of them prints."""
    with ExitStack() as stack:
        if "RANK" in os.environ:
            if device.type == "cuda":
                torch.cuda.set_device(device)
            dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
            stack.callback(dist.destroy_process_group)
            if dist.get_rank() > 0:
                nowhere = stack.enter_context(open(os.devnull, "w"))
                stack.enter_context(redirect_stdout(nowhere))
        yield


def rank_and_world() -> tuple[int, int]:
    """This process's number, and how many processes there are."""
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def mean_over_processes(values: torch.Tensor) -> torch.Tensor:
    if not dist.is_initialized():
        return values
    dist.all_reduce(values)
    return values / dist.get_world_size()


@contextmanager
def deferred_signals() -> Iterator[list[int]]:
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
