"""The picture of TriPLU against SwiGLU, and the answer that goes with it."""

import math
import re
import tomllib

import pytest
from commands import ROOT
from matplotlib.figure import Figure

from nanopoly.configurator import load_config, read_config_file
from nanopoly.files import load_json
from nanopoly.lab import answer
from paired import mean_and_margin
from scripts import run_league

each_setting = pytest.mark.parametrize(
    "setting", answer.SETTINGS, ids=lambda each: each.study + each.entry
)
TEXTS = {
    "python_source": ("Python code", "characters"),
    "tinystories": ("TinyStories", "characters"),
    "tinystories_bpe": ("TinyStories", "word pieces"),
    "shakespeare": ("Shakespeare", "characters"),
    "wikitext2_1mb": ("WikiText-2", "word pieces"),
}


def stored(setting):
    study = load_json(ROOT / f"results/{setting.study}/study.json")
    return study["across"][setting.entry] if setting.entry else study


def stored_runs(setting, arm):
    runs = stored(setting)["runs"]
    return sorted((run for run in runs if run["arm"] == arm), key=lambda run: run["seed"])


def best_is_inside(trials):
    losses = [loss for _, loss in sorted(trials)]
    return 0 < losses.index(min(losses)) < len(losses) - 1


@each_setting
def test_a_rows_labels_are_those_of_its_config(setting):
    stage = setting.study.removeprefix("league_")
    if stage in run_league._FINALS:
        config = load_config("league.py", "triplu", run_league._FINALS[stage])
    else:
        file = f"{setting.study}.py"
        entry = read_config_file(file)["across"][setting.entry] if setting.entry else {}
        config = load_config(file, "triplu", entry)
    labels = setting.labels()
    assert (labels["Text"], labels["Tokens"]) == TEXTS[config.dataset]
    assert labels["Width"] == str(config.model_args["n_embd"])
    assert labels["Steps"] == f"{config.max_iters:,}"
    assert labels["Optimizer"].lower() == config.optimizer
    assert (labels["Judged\non"] == "validation") == (setting.text == "Shakespeare")
    assert (labels["Scale\ntuned"] == "no") == (stage in [*run_league._FINALS, "code_ladder"])


@each_setting
def test_both_layers_were_tuned_and_no_best_learning_rate_was_at_an_edge(setting):
    study = stored(setting)
    for arm in ("swiglu", "triplu"):
        assert best_is_inside(study["tuning"]["learning_rate"][arm])
        assert study["tuning_seed"] not in [run["seed"] for run in stored_runs(setting, arm)]


@pytest.mark.parametrize("name", ["shakespeare_duel", "triplu_char_tuned", "triplu_bpe_tuned"])
def test_the_config_lists_the_scales_that_were_tried_and_no_best_one_was_at_an_edge(name):
    listed = read_config_file(f"{name}.py")["tune"]["ffn.rescale"]
    for trials in load_json(ROOT / f"results/{name}/study.json")["tuning"]["ffn.rescale"].values():
        assert [scale for scale, _ in trials] == listed == sorted(listed)
        assert best_is_inside(trials)


def test_no_layer_on_code_has_its_best_value_at_an_edge():
    tuning = load_json(ROOT / "results/code_duel/study.json")["tuning"]
    assert list(tuning) == list(read_config_file("code_duel.py")["tune"])
    for by_arm in tuning.values():
        for trials in by_arm.values():
            assert best_is_inside(trials)


def test_every_width_that_the_ladders_rules_name_has_a_row():
    shown = [setting.entry for setting in answer.SETTINGS if setting.study == "code_ladder"]
    assert shown == list(read_config_file("code_ladder.py")["across"])


@each_setting
def test_the_package_carries_each_study_for_the_lesson(setting):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
    carried = project["tool"]["hatch"]["build"]["targets"]["wheel"]["force-include"]
    assert f"results/{setting.study}/study.json" in carried


def test_each_dot_is_the_mean_difference_in_nats_per_character():
    figure = Figure()
    answer.draw(figure)
    bars = figure.axes[1].containers
    for setting, bar in zip(answer.SETTINGS, bars, strict=True):
        key = "val_bpc" if setting.text == "Shakespeare" else "heldout_bpc"
        pairs = zip(stored_runs(setting, "triplu"), stored_runs(setting, "swiglu"), strict=True)
        gaps = [(ours["best"][key] - theirs["best"][key]) * math.log(2) for ours, theirs in pairs]
        assert bar.lines[0].get_xdata()[0] == pytest.approx(sum(gaps) / len(gaps))


def test_three_pages_give_one_answer_and_it_follows_from_the_studies():
    answers = set()
    for page in ("README.md", "docs/results.md", "docs/lesson.md"):
        text = (ROOT / page).read_text(encoding="utf-8")
        paragraph = re.search(r"(?ms)^\*\*TriPLU .*?\n\n", text)[0]
        answers.add(" ".join(paragraph.split()))
    (sentences,) = answers

    leads = {}
    for setting in answer.SETTINGS:
        mean, margin = mean_and_margin(setting.differences())
        if setting.text == "Python code":
            is_said_to_win = setting.width == 48
        else:
            is_said_to_win = (setting.tokens, setting.optimizer) == ("characters", "Muon")
        assert (mean + margin < 0) == is_said_to_win
        assert mean - margin < 0  # SwiGLU wins nowhere
        if is_said_to_win:
            leads.setdefault((setting.width, setting.text), []).append(-mean)
        if setting.width >= 192:
            assert abs(mean) < 0.005
    named = (48, "Python code"), (48, "TinyStories"), (96, "Shakespeare"), (96, "TinyStories")
    figures = [f"{max(leads[row]):.3f}" for row in named]
    assert re.findall(r"\d\.\d+", sentences) == [*figures, "0.005"]
