import runpy
import sys

import pytest
from commands import ROOT, refusal, run

from nanopoly.build import build_model
from nanopoly.configurator import load_config
from nanopoly.files import save_json
from scripts import run_league
from scripts.standings import League

RULES = runpy.run_path(str(ROOT / "config/league.py"))
# Heldout losses at three seeds. Validation would rank them the other way round.
LOSSES = {name: [1.5 + place / 100] * 3 for place, name in enumerate(RULES["arms"])} | {
    "swiglu": [1.30, 1.40, 1.50],
    "matrix": [1.199, 1.300, 1.401],
    "cube": [1.0, 1.0, None],  # the best, but for the seed that diverged
}


def store(folder, losses):
    runs = [
        dict(arm=arm, seed=seed, learning_rate=0.02, parameters=1000, identity=arm)
        | dict(status="finished" if loss else "diverged")
        | dict(best=dict(heldout_loss=loss, val_loss=-loss) if loss else {})
        for arm in losses
        for seed, loss in enumerate(losses[arm], start=1)
    ]
    tuning = {
        "learning_rate": {arm: [[0.01, 2.0], [0.02, 1.0], [0.04, None]] for arm in losses},
        "ffn.rescale": {arm: [[0.5, 1.0], [1, 2.0]] for arm in losses},
    }
    folder.mkdir()
    study = dict(unit="nats", split="heldout", comparisons=13, tuning=tuning, runs=runs)
    save_json(folder / "study.json", study)


@pytest.fixture
def results(tmp_path, monkeypatch):
    store(tmp_path / "league", LOSSES)
    steps = {arm: dict(uncompiled=40, compiled=50) for arm in LOSSES}
    steps["matrix"] = dict(uncompiled=200, compiled=80)
    save_json(tmp_path / "league/step_ms.json", dict(steps=steps))
    monkeypatch.setattr(run_league, "_RESULTS", tmp_path)
    monkeypatch.chdir(ROOT)
    return tmp_path


def cells(table):
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines()[2:]]


@pytest.mark.parametrize("width, slack", [(48, 0.07), (96, 0.04), (192, 0.03)])
def test_the_entrants_are_of_one_size(width, slack):
    def size(ffn):
        config = load_config("config/league.py", None, dict(ffn=ffn, n_embd=width))
        return sum(p.numel() for p in build_model(config, 80).parameters())

    sizes = {name: size(ffn) for name, ffn in RULES["entrants"](width).items()}
    assert sizes == pytest.approx(dict.fromkeys(sizes, sizes["mlp"]), rel=slack)


def test_equal_seconds_count_each_entrants_quicker_mode(results):
    settings = run_league._settings("seconds")
    assert settings["tune"] == {} and settings["arms"]["swiglu"]["max_iters"] == 700
    ffn = RULES["arms"]["matrix"]["ffn"] | dict(rescale=0.5)
    expected = dict(ffn=ffn, ffn_init="model", learning_rate=0.02, max_iters=350)
    assert settings["arms"]["matrix"] == expected


def test_the_finalists_are_swiglu_and_the_best_five_that_never_diverged(results):
    settings = run_league._settings("twice")
    assert list(settings["arms"]) == ["swiglu", "matrix", "mlp", "relu2", "bilinear", "triplu"]
    ffn = RULES["entrants"](192)["matrix"] | dict(rescale=0.5)
    assert settings["arms"]["matrix"] == dict(ffn=ffn, ffn_init="model")
    assert list(settings["tune"]) == ["learning_rate"]


def test_a_stage_stores_the_study_that_it_has_just_run(results, monkeypatch):
    def study(argv):
        assert runpy.run_path(argv[0])["n_embd"] == 48
        store(results / "out/league_half", LOSSES)
        (results / "out/league_half/study.md").write_text(" ".join(argv[1:]))

    monkeypatch.setattr(run_league.study, "main", study)
    monkeypatch.setattr(run_league, "_RULES", str(ROOT / "config/league.py"))
    monkeypatch.chdir(results)
    for flag in ("--out_dir=elsewhere", "--enter=mlp"):
        assert "leave out --out_dir and --enter" in refusal(run_league, "half", flag)
    assert not (results / "league_half").exists()
    run(run_league, "half", "--jobs=4")
    assert (results / "league_half/study.md").read_text() == "--jobs=4"
    assert (results / "league_half/study.json").exists()


def test_help_comes_before_any_timing(results, monkeypatch, capsys):
    monkeypatch.setattr(run_league.bench, "step_seconds", lambda *args, **_: sys.exit("timing"))
    assert refusal(run_league, "times") == "timing"
    with pytest.raises(SystemExit) as stop:
        run(run_league, "times", "--help")
    assert stop.value.code == 0 and "python -m scripts.run_league" in capsys.readouterr().out


def test_the_table_ranks_by_heldout_loss_with_corrected_intervals(results):
    store(results / "league_seconds", dict(swiglu=[1.3, 1.4, 1.5], matrix=[1.5, 1.6, 1.7]))
    league = League(results)
    first, second, *_, last = cells(league.headline())
    # With 2 degrees of freedom, t = p √(2 / (1 - p²)): 16.1 for 13 comparisons.
    assert first == ["Matrix product", "1.300", "-0.100 ± 0.009", "+0.200 ± 0.000", "2.00×"]
    assert second == ["SwiGLU", "1.400", "0", "0", "1.00×"]
    assert last[:3] == ["Cube", "inf", "diverged in 1 of 3 seeds"]
    steps, seconds = league.figure().axes
    assert (len(steps.containers), len(seconds.containers)) == (13, 2)


@pytest.mark.parametrize("has_seconds, panels", [(False, 1), (True, 2)])
def test_each_stored_final_is_a_row_and_leaves_the_front_table_alone(results, has_seconds, panels):
    if has_seconds:
        store(results / "league_seconds", LOSSES)
    before = League(results).headline()
    store(results / "league_long", dict(swiglu=[1.0, 1.1, 1.2], matrix=[1.05, 1.15, 1.25]))
    store(results / "league_half", dict(swiglu=[2.0, 2.1, 2.2], matrix=[1.9, None, 2.1]))
    league = League(results)
    assert cells(league.finals()) == [
        ["Width 48", "2.100", "diverged in 1 of 3 seeds"],
        ["2,800 steps", "1.100", "+0.050 ± 0.000"],
    ]
    assert league.headline() == before and len(league.figure().axes) == panels
