"""Train every arm of a config at every seed, and compare each arm with the first.

    python study.py config/quickstart.py
    python study.py config/shapes.py --arms=mlp,cube --seeds=1,2 --max_iters=500 --solo

Run it again at any time: finished runs are kept and broken ones resume, as long as their settings,
data and model file are the same. It leaves study.md, study.png and study.json in --out_dir.

Study keys (the first five can also be set in the config):
    --arms=A,B              which arms, baseline first (default: all)
    --seeds=1,2,3
    --learning_rates=A,B    train every arm at each rate, and compare each at its own best
    --unit=nats|bpc|bpb     per token, or bits per character or per byte
    --target_loss=LOSS      count the tokens and seconds that it takes to get there
    --jobs=N                runs side by side (default: one for each core, or each GPU)
    --solo                  one run at a time, so that the times count
"""

import itertools
import json
import os
import signal
import subprocess
import sys
import time
import zlib
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any
from urllib.parse import quote

import torch
from filelock import FileLock
from torch import nn

import checkpoint as ckpt
from configurator import (
    STUDY_KEYS,
    Config,
    convert,
    load_config,
    parse_flags,
    read_config_file,
    run_command,
)
from evaluate import capped
from hardware import choose_device, why_not_compile
from lab.plots import plot_study
from lab.report import format_study
from prepare import load_dataset


def multiplications_per_token(model: nn.Module) -> int:
    """Of one forward pass: each Linear's weights, and what other modules say that they add."""
    return sum(
        module.weight.numel()
        if isinstance(module, nn.Linear)
        else getattr(module, "multiplications", 0)
        for module in model.modules()
    )


@dataclass
class _Job:
    config: Config
    facts: dict[str, Any]  # what is known of the run before it starts
    process: subprocess.Popen | None = None
    started: float | None = None  # less the time of earlier sittings; None if that is unknown

    @property
    def folder(self) -> Path:
        return Path(self.config.out_dir)

    def result(self) -> dict[str, Any] | None:
        """The folder's result.json, if it is from this very run."""
        if not (self.folder / "result.json").exists():
            return None
        result = ckpt.load_json(self.folder / "result.json")
        return result if result["identity"] == self.facts["identity"] else None

    def can_resume(self) -> bool:
        try:
            saved = ckpt.load_checkpoint(self.folder / "ckpt.pt")
        except ValueError:  # missing or damaged; train.py sets aside whatever is there
            return False
        return saved["progress"]["identity"] == self.facts["identity"]

    def timing(self) -> dict[str, Any]:
        unknown = dict(identity=self.facts["identity"], solo=False, process_seconds=None)
        path = self.folder / "timing.json"
        timing = ckpt.load_json(path) if path.exists() else unknown
        return timing if timing["identity"] == self.facts["identity"] else unknown

    def record(self) -> dict[str, Any]:
        failed = dict(status="failed", step=0, best={}, history=[])
        return self.facts | (self.result() or failed) | self.timing()


def _plan(
    path: str, arms: list[str | None], seeds: list[int], rates: list[float], flags: dict[str, Any]
) -> list[_Job]:
    """Every run of the study. Each arm is built here, so a mistake shows before any training."""
    out_dir, jobs = Path(load_config(path, None, flags).out_dir), []
    configs = {
        Path(path).stem if arm is None else arm: load_config(path, arm, flags) for arm in arms
    }
    facts = {arm: _describe(config) for arm, config in configs.items()}
    if len({arm["scored_text"] for arm in facts.values()}) > 1:
        raise ValueError(
            "the arms would be scored on different text; give them one validation text, "
            "and --eval_tokens=0 if their tokenizers differ"
        )
    # If one arm is worth compiling, all are compiled, or their times could not be compared.
    compile_all = any(
        not why_not_compile(config, choose_device(config.device), facts[arm]["parameters"])
        for arm, config in configs.items()
    )
    for arm, config in configs.items():
        if compile_all and config.compile == "auto":
            config.compile = True
        if (twin := next(name for name in configs if _alike(configs[name], config))) != arm:
            print(f"note: arms {twin} and {arm} have the same settings", file=sys.stderr)
        for rate, seed in itertools.product(rates or [config.learning_rate], seeds):
            name = _folder_name(arm, (f"-lr{rate}" if rates else "") + f"-seed{seed}")
            run = replace(config, seed=seed, learning_rate=rate, out_dir=str(out_dir / name))
            identity = ckpt.run_identity(run, facts[arm]["data"])
            own = dict(arm=arm, seed=seed, learning_rate=rate, identity=identity)
            jobs.append(_Job(run, own | facts[arm]))
    return jobs


def _folder_name(arm: str, ending: str) -> str:
    """File systems allow 255 bytes, and a Japanese character takes 9 once it is quoted."""
    if len(name := quote(arm, safe="") + ending) <= 255:
        return name
    return f"{quote(arm[:8], safe='')}-{zlib.crc32(arm.encode()):08x}{ending}"


def _describe(config: Config) -> dict[str, Any]:
    data = load_dataset(config.dataset, config.data_dir, config.encoding)
    data.require_block(config.block_size)
    model = ckpt.build_model(config, len(data.tokenizer.tokens))
    scored = data.tokenizer.decode(capped(data.splits["val"], config.eval_tokens))
    return dict(
        data=data.fingerprint,
        scored_text=zlib.crc32(scored.encode()),
        parameters=sum(p.numel() for p in model.parameters()),
        multiplications=multiplications_per_token(model),
        tokens_per_step=config.batch_size * config.gradient_accumulation_steps * config.block_size,
        max_iters=config.max_iters,
    )


def _alike(a: Config, b: Config) -> bool:
    return replace(a, out_dir=b.out_dir, seed=b.seed) == b


def _start(job: _Job, slot: int, n_slots: int) -> None:
    resume = job.can_resume()
    timing = job.timing()
    solo = n_slots == 1 and (timing["solo"] or not resume)
    # The time is unknown until _stop writes it, and stays so if the study is killed before that.
    ckpt.save_json(job.folder / "timing.json", timing | dict(solo=solo, process_seconds=None))
    if not resume:
        job.started = time.perf_counter()
    elif timing["process_seconds"]:
        job.started = time.perf_counter() - timing["process_seconds"]

    # train.py gets every setting as a flag, so editing the config cannot change a waiting run.
    settings = asdict(replace(job.config, init_from="resume" if resume else "scratch", plot=False))
    settings |= settings.pop("model_args")
    if choose_device(job.config.device).type == "cuda" and ":" not in job.config.device:
        settings["device"] = f"cuda:{slot % torch.cuda.device_count()}"
    flags = [f"--{k}={v if isinstance(v, str) else json.dumps(v)}" for k, v in settings.items()]
    threads = max(torch.get_num_threads() // n_slots, 1)
    print(f"{'resuming' if resume else 'training'} {job.folder}", file=sys.stderr)
    with open(job.folder / "log.txt", "ab") as log:
        job.process = subprocess.Popen(
            [sys.executable, Path(__file__).with_name("train.py"), *flags],
            env=os.environ | {"OMP_NUM_THREADS": str(threads), "MKL_NUM_THREADS": str(threads)},
            stdout=log,
            stderr=log,
        )


def _stop(job: _Job) -> None:
    """Wait for the run to end. If it is still going, it saves and ends at SIGTERM."""
    assert job.process is not None
    job.process.terminate()
    job.process.wait()
    if job.started is not None:
        seconds = time.perf_counter() - job.started
        ckpt.save_json(job.folder / "timing.json", job.timing() | dict(process_seconds=seconds))


def _run_all(jobs: list[_Job], most_at_once: int) -> None:
    print("checking the run folders, and waiting for any that is in use", file=sys.stderr)
    for job in jobs:
        job.folder.mkdir(parents=True, exist_ok=True)
        with FileLock(job.folder / ".lock"):  # a killed study's run can outlive it: wait for it
            pass
    # Seed by seed, so that the arms of a pair meet the machine in the same mood.
    waiting = sorted((job for job in jobs if not job.result()), key=lambda job: job.config.seed)
    print(f"{len(jobs) - len(waiting)} of {len(jobs)} runs are done already", file=sys.stderr)
    n_slots, running = min(most_at_once, len(waiting)), dict[int, _Job]()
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


def _numbers(key: str, value: Any, kind: type) -> list:
    """A list from a config, or from a flag such as 1,2,3 or [1, 2, 3]. Repeats count once."""
    items = value.strip("[]()").split(",") if isinstance(value, str) else value
    if not isinstance(items, list):
        raise ValueError(f"--{key} needs a value, such as --{key}=1,2")
    return list(dict.fromkeys(convert(key, item, kind) for item in items))


def _chosen_arms(choice: Any, arms: dict[str, Any]) -> list[str | None]:
    if choice is None:
        return list(arms) or [None]
    if choice in arms:  # whatever its name holds
        return [choice]
    names = (name.strip(" '\"") for name in str(choice).strip("[]").split(","))
    return list(dict.fromkeys(names))


def main(argv: list[str]) -> None:
    path, flags = parse_flags(argv, __doc__)
    if path is None:
        raise ValueError("give a config file: python study.py config/quickstart.py")
    file = read_config_file(path)
    for one, several in [("arm", "arms"), ("seed", "seeds")]:
        if one in flags:
            flags[several] = flags.pop(one)
    if "learning_rate" in flags:  # later wins: one rate on the command line ends the file's sweep
        file.pop("learning_rates", None)
    if "unit" in flags and flags["unit"] != file.get("unit", "nats"):
        file.pop("target_loss", None)  # it is in the file's unit
    arms = _chosen_arms(flags.pop("arms", None), file.get("arms", {}))
    asked = {key: flags.pop(key, file.get(key)) for key in STUDY_KEYS}
    first = convert("seed", file.get("seed", 1), int)
    seeds = _numbers("seeds", asked["seeds"] or [first, first + 1, first + 2], int)
    rates = _numbers("learning_rates", asked["learning_rates"] or [], float)
    target = convert("target_loss", asked["target_loss"], float | None)
    unit = convert("unit", asked["unit"] or "nats", STUDY_KEYS["unit"])
    solo = convert("solo", flags.pop("solo", False), bool)
    most_at_once = convert("jobs", flags.pop("jobs", None), int | None)
    if most_at_once is not None and most_at_once < 1:
        raise ValueError("jobs must be above 0")

    jobs = _plan(path, arms, seeds, rates, flags)
    if len({job.facts["data"] for job in jobs}) > 1 and unit == "nats":
        print("the arms' tokens differ, so losses are in bits per byte", file=sys.stderr)
        unit, target = "bpb", None
    if most_at_once is None:
        room = {"cuda": torch.cuda.device_count(), "mps": 1, "cpu": torch.get_num_threads()}
        most_at_once = room[choose_device(jobs[0].config.device).type]
    _run_all(jobs, 1 if solo else most_at_once)

    runs, out_dir = [job.record() for job in jobs], jobs[0].folder.parent
    study = dict(name=Path(path).stem, command=argv, unit=unit, target_loss=target, runs=runs)
    ckpt.save_json(out_dir / "study.json", study)
    (out_dir / "study.md").write_text(format_study(study), encoding="utf-8")
    plot_study(study, out_dir / "study.png")
    print(format_study(study))
    print(f"saved study.md, study.png and study.json in {out_dir}")
    if failed := [job for job, run in zip(jobs, runs) if run["status"] == "failed"]:
        raise ValueError(
            f"{len(failed)} runs crashed, or their data or model file changed under them; "
            f"see {failed[0].folder / 'log.txt'}"
        )


if __name__ == "__main__":
    run_command(main)
