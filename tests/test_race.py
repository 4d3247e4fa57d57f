import sys

import pytest
from commands import ROOT, refusal, run

from nanopoly.configurator import load_config
from nanopoly.files import load_json
from scripts import run_league, run_race


def study_of(losses):
    """From {arm: its loss by seed}. A run that diverged has none."""
    runs = [
        dict(arm=arm, seed=seed, learning_rate=0.01, best=dict(val_loss=loss))
        | dict(status="finished" if loss else "diverged")
        for arm in losses
        for seed, loss in enumerate(losses[arm], start=1)
    ]
    return dict(unit="nats", runs=runs)


@pytest.mark.parametrize("enough, found", [(90, 90), (95, 100), (201, None)])
def test_the_search_stops_at_the_first_length_where_every_seed_arrives(monkeypatch, enough, found):
    def losses(steps):
        return [1.8, 1.8, 1.88 if steps >= enough else 1.881 if steps > 70 else None]

    def stage(name, flags, arms):
        return study_of({arm: losses(arms[arm]["max_iters"]) for arm in arms})

    monkeypatch.setattr(run_race, "_run", stage)
    recipe = run_race._shortest("triplu", dict(max_iters=100), [])
    assert (recipe and recipe["max_iters"]) == found


@pytest.mark.parametrize("layer, arm", [("triplu", "dash"), ("swiglu", "dash_swiglu")])
def test_the_dash_arms_are_what_the_stored_search_found(layer, arm):
    sizes = load_json(ROOT / "results/race_sizes/study.json")
    arms = {
        "_".join(map(str, [layer, *size])): dict(zip(run_race._KEYS, size))
        for size in run_race._SIZES
    }
    steps = load_json(ROOT / f"results/race_{layer}/study.json")["runs"][-1]["step"]
    found = run_race._best_size(layer, arms, sizes) | dict(max_iters=steps)
    path = str(ROOT / "config/shakespeare_char.py")
    assert load_config(path, arm, {}) == load_config(path, arm, found)


@pytest.mark.parametrize("script, words", [(run_race, []), (run_league, ["times"])])
def test_help_comes_before_any_timing(monkeypatch, capsys, tmp_path, script, words):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "config").symlink_to(ROOT / "config")
    monkeypatch.setattr(script.bench, "step_seconds", lambda *args, **_: sys.exit("timing"))
    assert refusal(script, *words) == "timing"
    with pytest.raises(SystemExit) as stop:
        run(script, *words, "--help")
    assert stop.value.code == 0 and f"python -m {script.__name__}" in capsys.readouterr().out
