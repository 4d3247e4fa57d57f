"""Run the five rules of config/league.py, and keep each stage's study in results/.

    python -m scripts.run_league                   # from the top folder; every stage in turn
    python -m scripts.run_league half --jobs=4     # only some; flags go to study.py

A stage that is stopped goes on where it was. Each replaces its study in results/league*.
Equal seconds use the step times in results/league; the stage `times`, if named, takes them again.
"""

import runpy
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import torch

import bench
import study
from nanopoly import TOP
from nanopoly.command_line import parse_flags
from nanopoly.configurator import load_config
from nanopoly.errors import run_command
from nanopoly.files import load_json, save_json
from nanopoly.lab.study.report import best_arms, best_value

_RESULTS = TOP / "results"
_RULES = "config/league.py"
_OUT = Path("out/league_stages")
_FINALS: dict[str, dict[str, Any]] = {  # rule 5
    "half": dict(n_embd=48, n_head=1),
    "twice": dict(n_embd=192, n_head=4),
    "long": dict(max_iters=2800),
    "wikitext": dict(dataset="wikitext2_1mb"),
    "wide": dict(n_embd=384, n_head=8),
    "paper": dict(dataset="wikitext2_1mb", n_layer=8, n_head=4, n_embd=256, block_size=128),
}
_FOR_A_GPU = "wide", "paper"


def _time_steps() -> None:
    """Interleaved, as in bench.py, so that a machine which slows down does so for all."""
    names, modes = list(runpy.run_path(_RULES)["arms"]), (False, True)
    configs = [load_config(_RULES, n, dict(device="cpu", compile=m)) for n in names for m in modes]
    medians = 1e3 * np.median(bench.step_seconds(configs, rounds=31)[0], axis=1).reshape(-1, 2)
    steps = {name: dict(uncompiled=a, compiled=b) for name, (a, b) in zip(names, medians.round(2))}
    machine = dict(torch=torch.__version__, threads=torch.get_num_threads())
    (_RESULTS / "league").mkdir(exist_ok=True)
    save_json(_RESULTS / "league/step_ms.json", machine | dict(steps=steps))


def _settings(stage: str) -> dict[str, Any]:
    """What a later stage changes in league.py, given how rules 2 and 3 came out."""
    first, rules = load_json(_RESULTS / "league/study.json"), runpy.run_path(_RULES)
    rate, scale = ({arm: best_value(t[arm]) for arm in t} for t in first["tuning"].values())
    settings = dict(base=_RULES, seeds=[1, 2, 3, 4, 5]) | _FINALS.get(stage, {})
    ffns = rules["entrants"](settings.get("n_embd", 96))
    arms = {arm: dict(ffn=ffns[arm] | dict(rescale=scale[arm]), ffn_init="model") for arm in ffns}
    if stage == "seconds":
        timed = load_json(_RESULTS / "league/step_ms.json")["steps"]
        ms = {arm: min(by_mode.values()) for arm, by_mode in timed.items()}
        for arm in arms:
            steps = round(700 * ms["swiglu"] / ms[arm])
            arms[arm] |= dict(learning_rate=rate[arm], max_iters=steps)
        return settings | dict(arms=arms, tune={})
    baseline, *others = best_arms(first)
    whole = [arm for arm in others if arm.differences(baseline, "nats")]
    whole.sort(key=lambda arm: sum(arm.differences(baseline, "nats")))
    finalists = {arm.name: arms[arm.name] for arm in [baseline, *whole[:5]]}
    return settings | dict(arms=finalists, tune=dict(learning_rate=rules["tune"]["learning_rate"]))


def main(argv: list[str]) -> None:
    known = ["times", "steps", "seconds", *_FINALS]
    affordable = [name for name in known[1:] if name not in _FOR_A_GPU or torch.cuda.is_available()]
    flags = [word for word in argv if word.startswith("-")]
    parse_flags(flags, __doc__)  # answers --help before anything is run
    stages = [word for word in argv if word not in flags] or affordable
    unknown = set(stages) - set(known)
    if unknown:
        raise ValueError(f"no stage {unknown.pop()!r}; choose from {', '.join(known)}")
    if any(flag.startswith(("--out_dir", "--enter")) for flag in flags):
        raise ValueError("a stage replaces its stored study, so leave out --out_dir and --enter")
    for stage in stages:
        if stage == "times":
            _time_steps()
            continue
        config = Path(_RULES) if stage == "steps" else _OUT / f"league_{stage}.py"
        if stage != "steps":
            _OUT.mkdir(parents=True, exist_ok=True)
            config.write_text("".join(f"{k} = {v!r}\n" for k, v in _settings(stage).items()))
        study.main([str(config), *flags])
        (_RESULTS / config.stem).mkdir(exist_ok=True)
        for file in ("study.json", "study.md"):
            shutil.copy(Path("out", config.stem, file), _RESULTS / config.stem)


if __name__ == "__main__":
    run_command(main)
