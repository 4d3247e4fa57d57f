"""The runs of a study: what is known of each, and how to start them, here or elsewhere."""

import json
import math
import os
import shlex
import signal
import subprocess
import sys
import time
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from filelock import FileLock

from nanopoly import TOP, code_hashes, files
from nanopoly.configurator import Config
from nanopoly.errors import warn
from nanopoly.hardware import choose_device
from nanopoly.run import RUN_FILES
from nanopoly.start import can_resume, stored_result

SCRIPT = TOP / "train.py"
# Installed, it is not run by its path, or our modules would hide the user's own of the same names.
_TRAIN = [str(SCRIPT)] if (TOP / "nanopoly").is_dir() else ["-Pm", "nanopoly.train"]
_FILES = [*RUN_FILES, "timing.json"]


@dataclass
class Job:
    config: Config
    facts: dict[str, Any]  # what is known of the run before it starts
    code: dict[str, str]  # the hashes of its files
    process: subprocess.Popen | None = None
    started: float | None = None  # moved back by the time of earlier sittings; None if unknown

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
        """The run, as study.json holds it."""
        result = self.result() or dict(status="failed", step=0, best={}, history=[])
        kept = {key: value for key, value in result.items() if key not in ("code", "files_read")}
        return self.facts | kept | self.timing()

    def command(self, device: str) -> list[str]:
        """train.py gets every setting as a flag, so editing the config changes no waiting run."""
        settings = asdict(replace(self.config, device=device, plot=False))
        settings |= settings.pop("model_args")
        settings["identity"] = self.facts["identity"]
        flags = [f"--{k}={v if isinstance(v, str) else json.dumps(v)}" for k, v in settings.items()]
        return [sys.executable, *_TRAIN, *flags]

    def take_back(self) -> None:
        """If this very run was once set aside, as after an edit that was undone, bring it back."""
        identity = self.facts["identity"]
        if self.result():
            return
        asides = sorted(self.folder.glob("previous-*"))
        # A result.json with no metrics beside it is what an extended run left behind.
        whole = [aside for aside in asides if (aside / "metrics.jsonl").exists()]
        matches = [aside for aside in whole if stored_result(aside, identity)]
        if not matches and not can_resume(self.folder, identity):
            matches = [aside for aside in asides if can_resume(aside, identity)]
        if not matches:
            return
        with files.locked(self.folder, "run"):
            files.set_aside(self.folder, _FILES)
            for path in [path for pattern in _FILES for path in matches[0].glob(pattern)]:
                path.rename(self.folder / path.name)
        if not any(matches[0].iterdir()):
            matches[0].rmdir()
        print(f"took the matching run back from {matches[0]}", file=sys.stderr)


def require_no_crash(jobs: list[Job]) -> None:
    failed = [job for job in jobs if not job.result()]
    if failed:
        log = failed[0].folder / "log.txt"
        print(*log.read_text("utf-8", "replace").splitlines()[-80:], sep="\n", file=sys.stderr)
        cause = f"{len(failed)} runs crashed, or their data or code changed under them"
        arm = failed[0].facts["arm"]
        raise ValueError(f"{cause}. Above is the end of {log}, of the arm {arm!r}")


def still_to_do(jobs: list[Job]) -> list[Job]:
    """The jobs that have no result. If an edit outdated one, the edited file is named."""
    for job in jobs:
        job.take_back()
    to_do = [job for job in jobs if not job.result()]
    for job in to_do:
        if (job.folder / "result.json").exists():
            old = files.load_json(job.folder / "result.json")
            edited = code_hashes.edited(old.get("code", {}), job.code)
            edited += code_hashes.changed_files(old.get("files_read", {}))
            if edited:
                names = ", ".join(edited) if len(edited) < 4 else "the code"
                warn(f"{names} changed, so the runs from before are set aside and trained again")
    return to_do


def print_commands(jobs: list[Job]) -> None:
    """Paths inside the current folder are relative, so that the folder can be copied elsewhere."""
    for job in jobs:
        (job.folder / "timing.json").unlink(missing_ok=True)  # no one will time this run
        device = choose_device().type if job.config.device == "auto" else job.config.device
        words = job.command(device)
        words[:2] = [word.replace(f"{Path.cwd()}{os.sep}", f".{os.sep}", 1) for word in words[:2]]
        folder = shlex.quote(str(job.folder))
        print(f"mkdir -p {folder} && {shlex.join(words)} >> {folder}/log.txt 2>&1")


class Runner:
    """Runs a study's jobs on this machine, some side by side, and says how far it has come."""

    def __init__(self, most_at_once: int | None) -> None:
        self.most_at_once = most_at_once
        self.done: dict[Path, float | None] = {}  # each finished run's seconds, if they are known

    def run(self, jobs: list[Job], later: int) -> None:
        """`later` is the number of runs that will follow these."""
        for job in jobs:
            job.folder.mkdir(parents=True, exist_ok=True)
            _wait_until_free(job.folder)
        # Going seed by seed, the two arms of a pair meet the machine under the same load.
        waiting = sorted(still_to_do(jobs), key=lambda job: job.config.seed)
        for job in jobs:
            if job not in waiting:
                self.done[job.folder] = job.timing()["process_seconds"]
        room = {"cuda": torch.cuda.device_count(), "mps": 1, "cpu": torch.get_num_threads()}
        most_at_once = self.most_at_once or room[choose_device(jobs[0].config.device).type]
        if waiting or not later:
            self._say_progress(len(waiting) + later, most_at_once)

        n_slots = min(most_at_once, len(waiting))
        running: dict[int, Job] = {}
        handler = signal.signal(signal.SIGTERM, signal.default_int_handler)  # it acts like Ctrl-C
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
                        self.done[job.folder] = job.timing()["process_seconds"]
                        self._say_progress(len(waiting) + len(running) + later, most_at_once)
        finally:
            for job in running.values():
                _stop(job)
            signal.signal(signal.SIGTERM, handler)

    def _say_progress(self, left: int, at_once: int) -> None:
        text = f"{len(self.done)} of {len(self.done) + left} runs are done, and {left} are left"
        seconds = [each for each in self.done.values() if each]
        if left and seconds:
            minutes = math.ceil(fmean(seconds) * left / min(at_once, left) / 60)
            duration = f"{minutes} min" if minutes < 120 else f"{minutes / 60:.1f} hours"
            text += f", which will take about {duration}"
        print(text, file=sys.stderr)


def _wait_until_free(folder: Path) -> None:
    """The run of a study that was killed can outlive it."""
    lock = FileLock(folder / ".lock")
    try:
        lock.acquire(blocking=False)
    except TimeoutError:
        print(f"waiting for the run that is using {folder}", file=sys.stderr)
        lock.acquire()
    lock.release()


def _start(job: Job, slot: int, n_slots: int) -> None:
    resume = can_resume(job.folder, job.facts["identity"])
    timing = job.timing()
    if not resume:
        if any(any(job.folder.glob(pattern)) for pattern in RUN_FILES):
            files.set_aside(job.folder, _FILES)  # here, so that an old run keeps its timing
        job.started = time.perf_counter()
    elif timing["process_seconds"]:
        job.started = time.perf_counter() - timing["process_seconds"]
    solo = n_slots == 1 and (timing["solo"] or not resume)
    # The time is unknown until _stop writes it, and stays so if the study is killed before that.
    files.save_json(job.folder / "timing.json", timing | dict(solo=solo, process_seconds=None))

    device = job.config.device
    if choose_device(device).type == "cuda" and ":" not in device:
        device = f"cuda:{slot % torch.cuda.device_count()}"
    threads = str(max(torch.get_num_threads() // n_slots, 1))
    env = os.environ | {"OMP_NUM_THREADS": threads, "MKL_NUM_THREADS": threads}
    print(f"{'resuming' if resume else 'training'} {job.folder}", file=sys.stderr)
    with open(job.folder / "log.txt", "ab") as log:
        job.process = subprocess.Popen(job.command(device), env=env, stdout=log, stderr=log)


def _stop(job: Job) -> None:
    """Wait for the run to end. If it is still going, SIGTERM makes it save first."""
    assert job.process is not None
    job.process.terminate()
    job.process.wait()
    if job.started is not None:
        seconds = time.perf_counter() - job.started
        files.save_json(job.folder / "timing.json", job.timing() | dict(process_seconds=seconds))
