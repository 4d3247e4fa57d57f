"""The runs of a study: what is known of each, and how to start them, here or elsewhere."""

import json
import os
import shlex
import signal
import subprocess
import sys
import time
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock

from nanopoly import TOP, files, sources
from nanopoly.configurator import Config
from nanopoly.errors import warn
from nanopoly.hardware import choose_device
from nanopoly.start import can_resume, stored_result

# Installed, it is not run by its path, or our modules would hide the user's own of the same names.
_TRAIN = [str(TOP / "train.py")] if (TOP / "nanopoly").is_dir() else ["-Pm", "nanopoly.train"]


@dataclass
class Job:
    config: Config
    facts: dict[str, Any]  # what is known of the run before it starts
    code: dict[str, str]  # the hashes of its files
    process: subprocess.Popen | None = None
    started: float | None = None  # less the time of earlier sittings; None if that is unknown

    @property
    def folder(self) -> Path:
        return Path(self.config.out_dir)

    def result(self) -> dict[str, Any] | None:
        return stored_result(self.folder, self.facts["identity"])

    def timing(self) -> dict[str, Any]:
        unknown = dict(identity=self.facts["identity"], solo=False, process_seconds=None)
        path = self.folder / "timing.json"
        timing = files.load_json(path, *unknown) if path.exists() else unknown
        return timing if timing["identity"] == self.facts["identity"] else unknown

    def record(self) -> dict[str, Any]:
        failed = dict(status="failed", step=0, best={}, history=[])
        result = {key: value for key, value in (self.result() or failed).items() if key != "code"}
        return self.facts | result | self.timing()

    def command(self, device: str) -> list[str]:
        """train.py gets every setting as a flag, so editing the config changes no waiting run."""
        settings = asdict(replace(self.config, device=device, plot=False))
        settings |= settings.pop("model_args") | dict(identity=self.facts["identity"])
        flags = [f"--{k}={v if isinstance(v, str) else json.dumps(v)}" for k, v in settings.items()]
        return [sys.executable, *_TRAIN, *flags]


def name_edits(jobs: list[Job]) -> None:
    for job in jobs:
        if not job.result() and (job.folder / "result.json").exists():
            before = files.load_json(job.folder / "result.json").get("code", {})
            if edited := sources.edited(before, job.code):
                cause = ", ".join(edited) if before else "nanopoly"
                warn(f"{cause} changed, so the runs from before are set aside and trained again")


def print_commands(jobs: list[Job]) -> None:
    """With paths from this folder wherever they lie in it, so that it can be copied elsewhere."""
    for job in jobs:
        (job.folder / "timing.json").unlink(missing_ok=True)  # no one will time this run
        name = job.config.device
        words = job.command(choose_device().type if name == "auto" else name)
        words[:2] = (word.replace(f"{Path.cwd()}{os.sep}", f".{os.sep}", 1) for word in words[:2])
        folder = shlex.quote(str(job.folder))
        print(f"mkdir -p {folder} && {shlex.join(words)} >> {folder}/log.txt 2>&1")


def _start(job: Job, slot: int, n_slots: int) -> None:
    resume, timing = can_resume(job.folder, job.facts["identity"]), job.timing()
    solo = n_slots == 1 and (timing["solo"] or not resume)
    # The time is unknown until _stop writes it, and stays so if the study is killed before that.
    files.save_json(job.folder / "timing.json", timing | dict(solo=solo, process_seconds=None))
    if not resume:
        job.started = time.perf_counter()
    elif timing["process_seconds"]:
        job.started = time.perf_counter() - timing["process_seconds"]

    device = job.config.device
    if choose_device(device).type == "cuda" and ":" not in device:
        device = f"cuda:{slot % torch.cuda.device_count()}"
    threads = str(max(torch.get_num_threads() // n_slots, 1))
    env = os.environ | {"OMP_NUM_THREADS": threads, "MKL_NUM_THREADS": threads}
    print(f"{'resuming' if resume else 'training'} {job.folder}", file=sys.stderr)
    with open(job.folder / "log.txt", "ab") as log:
        job.process = subprocess.Popen(job.command(device), env=env, stdout=log, stderr=log)


def _stop(job: Job) -> None:
    """Wait for the run to end. If it is still going, it saves and ends at SIGTERM."""
    assert job.process is not None
    job.process.terminate()
    job.process.wait()
    if job.started is not None:
        seconds = time.perf_counter() - job.started
        files.save_json(job.folder / "timing.json", job.timing() | dict(process_seconds=seconds))


def run_all(jobs: list[Job], most_at_once: int | None) -> None:
    room = {"cuda": torch.cuda.device_count(), "mps": 1, "cpu": torch.get_num_threads()}
    most_at_once = most_at_once or room[choose_device(jobs[0].config.device).type]
    print("checking the run folders, and waiting for any that is in use", file=sys.stderr)
    for job in jobs:
        job.folder.mkdir(parents=True, exist_ok=True)
        with FileLock(job.folder / ".lock"):  # a killed study's run can outlive it: wait for it
            pass
    # Seed by seed, so that the arms of a pair meet the machine in the same mood.
    waiting = sorted((job for job in jobs if not job.result()), key=lambda job: job.config.seed)
    print(f"{len(jobs) - len(waiting)} of {len(jobs)} runs are done already", file=sys.stderr)
    n_slots, running = min(most_at_once, len(waiting)), dict[int, Job]()
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)  # the same as Ctrl-C
    try:
        while waiting or running:
            for slot in range(n_slots):
                if slot not in running and waiting:
                    _start(waiting[0], slot, n_slots)
                    running[slot] = waiting.pop(0)
            time.sleep(0.05)
            for slot, job in list(running.items()):
                if job.process and job.process.poll() is not None:
                    _stop(running.pop(slot))
    finally:
        for job in running.values():
            _stop(job)
        signal.signal(signal.SIGTERM, before)
