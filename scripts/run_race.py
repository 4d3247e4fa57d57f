"""Search for the quickest recipe to 1.88 nats on Tiny Shakespeare, alike for TriPLU and SwiGLU.

    python -m scripts.run_race   # from the top folder, on an idle machine; flags go to study.py

1. Each layer tries every size below, in the sprint's recipe, for as many steps as take the time of
   200 of SwiGLU's at the first. Rate and scale are tuned on seed 0, and seed 1 picks the size.
2. That size runs for more and more steps. The fewest that reach 1.88 on seeds 1, 2 and 3 win.

The trials stay in results/race_*. The winners are the `dash` arms of config/shakespeare_char.py.
"""

from pathlib import Path
from typing import Any

import numpy as np

import bench
from nanopoly.configurator import load_config, parse_flags
from nanopoly.errors import run_command
from nanopoly.lab.report import best_arms, best_value
from scripts.run_league import run_and_store, write_config

_OUT = Path("out/race_stages")
_LAYERS = "swiglu", "triplu"
_TARGET = 1.88
_KEYS = "n_layer", "n_embd", "block_size", "batch_size"
_SIZES = [  # the first is the sprint's
    (2, 64, 64, 16),
    (2, 64, 32, 32),
    (2, 48, 32, 32),
    (1, 64, 32, 32),
    (1, 96, 32, 32),
    (1, 64, 32, 64),
]
_TUNE = {"learning_rate": [7e-3, 1.4e-2, 2.8e-2], "ffn.rescale": [0.5, 1, 2]}
_LADDER = 0.7, 0.8, 0.9, 1, 1.1, 1.2, 1.35, 1.5, 1.75, 2  # times the steps of round 1


def _config(name: str, **settings: Any) -> str:
    settings = dict(base="config/shakespeare_char.py") | settings
    return write_config(_OUT / f"{name}.py", settings)


def _run(name: str, flags: list[str], **settings: Any) -> dict[str, Any]:
    return run_and_store(_config(name, **settings), flags)


def _equally_long() -> dict[str, dict]:
    """Round 1's arms, from step times that are interleaved as in bench.py."""
    arms: dict[str, dict] = {
        "_".join(map(str, [layer, *size])): dict(zip(_KEYS, size), ffn=dict(kind=layer, rescale=1))
        for layer in _LAYERS
        for size in _SIZES
    }
    path = _config("race_times", arms=arms)
    configs = [load_config(path, name, dict(device="cpu")) for name in arms]
    seconds = np.median(bench.step_seconds(configs, rounds=21)[0], axis=1)
    steps = (200 * seconds[0] / seconds).round().astype(int).tolist()
    return {name: arms[name] | dict(max_iters=n) for name, n in zip(arms, steps)}


def _best_size(layer: str, arms: dict[str, dict], sizes: dict[str, Any]) -> dict[str, Any]:
    own = [arm for arm in best_arms(sizes) if arm.name.startswith(layer)]
    best = min(own, key=lambda arm: arm.best_losses("nats").get(1, np.inf))
    ffn = dict(kind=layer, rescale=best_value(sizes["tuning"]["ffn.rescale"][best.name]))
    return arms[best.name] | dict(ffn=ffn, learning_rate=best.learning_rate)


def _shortest(layer: str, recipe: dict[str, Any], flags: list[str]) -> dict[str, Any] | None:
    rungs = {}
    for share in _LADDER:
        steps = round(share * recipe["max_iters"])
        rungs[f"steps_{steps}"] = recipe | dict(max_iters=steps)
        losses = best_arms(_run(f"race_{layer}", flags, arms=rungs))[-1].best_losses("nats")
        if len(losses) == 3 and max(losses.values()) <= _TARGET:
            return rungs[f"steps_{steps}"]
    return None


def main(argv: list[str]) -> None:
    parse_flags(argv, __doc__)  # answers --help before anything is timed
    arms = _equally_long()
    sizes = _run("race_sizes", argv, arms=arms, tune=_TUNE, seeds=[1])
    winners = {layer: _shortest(layer, _best_size(layer, arms, sizes), argv) for layer in _LAYERS}
    for layer, recipe in winners.items():
        print(f"{layer}: {recipe or f'did not reach {_TARGET}'}")


if __name__ == "__main__":
    run_command(main)
