"""study.py --enter, in a league of three tiny layers."""

import math
import os
import re
import shutil
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from commands import ROOT, posix_only, refusal, run
from torch.nn import functional as F

from nanopoly import prepare, study
from nanopoly.configurator import read_config_file
from nanopoly.files import load_json, save_json
from nanopoly.lab.study import league

RULES = """
n_layer, n_embd, block_size, batch_size, max_iters = 1, 24, 16, 8, 12
device, split, corrected, seeds = "cpu", "heldout", True, [1, 2]
tune = {"learning_rate": [0.02], "ffn.rescale": [1, 2]}
arms = {kind: dict(ffn=dict(kind=kind, rescale=1)) for kind in ("swiglu", "mlp", "triplu")}
"""
WILD = """
import model_triplu

class Wild(model_triplu.Product):
    def forward(self, x):
        y = super().forward(x)
        if y.requires_grad:
            y.register_hook(lambda gradient: gradient / 0)
        return y
"""
TWIN = f"--enter={dict(kind=f'{ROOT}/tests/guest_layers.py:Apart', hidden=64)}"


@pytest.fixture
def rules(text_file, tmp_path, tmp_path_factory, monkeypatch, launched):
    """The config of a league that has been run and stored."""
    if not (first := tmp_path_factory.getbasetemp() / "tiny league").exists():
        first.mkdir()
        monkeypatch.chdir(first)
        Path("heldout.txt").write_text("the owl sees the robot.\nthe cat likes the dog.\n" * 9)
        run(prepare, f"--input={text_file}", "--out_dir=tokens", "--heldout=heldout.txt")
        Path("league.py").write_text(f"dataset = 'tokens'{RULES}")
        run(study, "league.py", "--out_dir=results/league")
        launched.clear()
    monkeypatch.chdir(shutil.copytree(first, tmp_path, dirs_exist_ok=True))
    monkeypatch.setattr(league, "TOP", tmp_path)
    return "league.py"


def standings(capsys):
    """Each row's cells by its name, in order, and the remark under them."""
    _, table, remark = capsys.readouterr().out.rpartition("## The league")[2].split("\n\n")[:3]
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines()[2:]]
    return {row[0]: row[1:] for row in rows}, remark


def trained(launched):
    return [command["out_dir"].replace("\\", "/").rpartition("/")[2] for command in launched]


@pytest.mark.slow
def test_a_rewritten_swiglu_is_level_with_the_stored_one(rules, tmp_path, launched, capsys):
    before = (tmp_path / "results/league/study.json").read_bytes()
    run(study, rules, TWIN)
    rows, remark = standings(capsys)
    assert trained(launched) == [
        "swiglu-check-seed1",
        "new_Apart-learning_rate=0.02-seed0",
        "new_Apart-ffn.rescale=2-seed0",
        "new_Apart-seed1",
        "new_Apart-seed2",
    ]
    assert set(rows) == {"swiglu", "mlp", "triplu", "new_Apart"} and "stored ones" in remark
    assert re.fullmatch(r"[+-]0.0000 ± 0.000\d", rows["new_Apart"][1])
    assert rows["new_Apart"][-1] == "within noise"
    losses = [float(row[0]) for row in rows.values()]
    assert losses == sorted(losses)
    (folder,) = tmp_path.glob("out/league-Apart-*")
    assert load_json(folder / "study.json")["comparisons"] == 2
    assert "new_Apart" in (folder / "study.md").read_text(encoding="utf-8")

    run(study, rules, TWIN.replace("64", "65"))  # another entry of that name leaves it alone
    launched.clear()
    (folder / "new_Apart-seed2/result.json").unlink()  # as if it had been stopped
    run(study, rules, TWIN)
    assert trained(launched) == ["new_Apart-seed2"] and standings(capsys) == (rows, remark)
    assert "holds the study 'league'" in refusal(study, rules, TWIN, "--out_dir=results/league")
    assert (tmp_path / "results/league/study.json").read_bytes() == before


@pytest.mark.slow
@posix_only
def test_an_entry_can_be_trained_by_its_commands(rules, launched, capsys):
    rounds = []
    for _ in range(5):  # the check, each key's trials, the seeds, and then nothing
        with suppress(SystemExit):
            run(study, rules, TWIN, "--commands")
        rounds.append(len((commands := capsys.readouterr().out).splitlines()))
        assert os.system(commands) == 0
    launched.clear()
    run(study, rules, TWIN)
    rows, remark = standings(capsys)
    assert rounds == [1, 1, 1, 2, 0] and not launched
    assert rows["new_Apart"][-1] == "within noise" and "stored ones" in remark


def shift(path, key, by):
    stored = load_json(path)
    for record in stored["runs"]:
        record["best"][key] += by
    save_json(path, stored)


@pytest.mark.slow
def test_drift_is_no_win_and_too_much_of_it_retrains_the_baseline(rules, launched, capsys):
    stored = Path("results/league/study.json")
    shift(stored, "heldout_loss", 0.0015)
    run(study, rules, TWIN)
    before, remark = standings(capsys)
    assert before["new_Apart"][1].startswith("-0.0015 ± 0.000") and "0.0015" in remark
    assert before["new_Apart"][-1] == "within noise"

    shift(stored, "train_loss", 0.003)
    launched.clear()
    run(study, rules, TWIN)
    rows, remark = standings(capsys)
    assert "from elsewhere" in remark and trained(launched)[-2:] == ["swiglu-seed1", "swiglu-seed2"]
    assert re.fullmatch(r"[+-]0.0000 ± 0.000\d", rows["new_Apart"][1])
    twin, here, stored = (float(rows[arm][0]) for arm in ("new_Apart", "swiglu_here", "swiglu"))
    assert twin == pytest.approx(here, abs=1.5e-4)  # the table rounds to four decimals
    assert stored == pytest.approx(here + 0.0015, abs=1.5e-4)
    assert rows["mlp"] == before["mlp"]  # still against the stored SwiGLU
    launched.clear()
    run(study, rules, TWIN)
    assert not launched


@pytest.mark.slow
@pytest.mark.parametrize(
    "edit", ["eval_tokens = 1150", "seeds = [1, 3]", "tune['ffn.rescale'] = [1]"]
)
def test_edited_rules_are_not_paired_with_the_stored_runs(edit, rules, monkeypatch, capsys):
    monkeypatch.setattr(league, "MOST_DRIFT", 9)
    Path(rules).write_text(Path(rules).read_text() + edit)
    run(study, rules, "--enter=swiglu")
    rows, remark = standings(capsys)
    assert "from elsewhere" in remark and rows["new_swiglu"][-1] == "same settings as the baseline"


@pytest.mark.slow
def test_an_entry_that_diverges_comes_last(rules, capsys):
    Path("wild.py").write_text(WILD)
    run(study, rules, "--enter=wild.py:Wild")
    name, cells = standings(capsys)[0].popitem()
    assert (name, cells[-1]) == ("new_Wild", "diverged in 2 of 2 seeds")


@pytest.mark.parametrize(
    "flags, cause",
    [
        (["--enter={'kind': 'mlp', 'hidden': 404}"], "77,568 weights, +5.2% from the budget of 73"),
        (["--enter={'kind': 'mlp', 'hidden': 364}"], "69,888 weights, -5.2% from"),
        *(([f"--enter{x}"], "as in") for x in ["", "=", "=none", "={'hidden': 3}", "=['a', 'b']"]),
        (["--enter=absent.py:Layer"], "no layer file"),
        (["--enter=mlp", "--arms=cube"], "leave out --arms"),
        (["--enter=mlp", "--seeds=1"], "leave out --seeds"),
        (["--enter=mlp", "--learning_rate=1"], "leave out --learning_rate"),
    ],
)
def test_a_bad_entry_is_refused_before_any_work(flags, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert cause in refusal(study, "config/league.py", *flags) and not any(tmp_path.iterdir())


def test_only_the_league_takes_entries():
    assert "config/league.py" in refusal(study, "config/quickstart.py", "--enter=mlp")


def test_the_stored_league_is_that_of_its_config():
    stored, rules = league.stored(), read_config_file("config/league.py")
    assert {(r["arm"], r["seed"]) for r in stored["runs"]} == {
        (arm, seed) for arm in rules["arms"] for seed in rules["seeds"]
    }
    assert stored["runs"][0]["arm"] == league.BASELINE and list(stored["tuning"]) == [
        *rules["tune"]
    ]


# ---- The manual's two entrants ----


def polynorm(h):
    sizes = [math.sqrt(sum(v ** (2 * i) for v in h) / len(h) + 1e-6) for i in (1, 2, 3)]
    return [sum(v**i / size / 3 for i, size in enumerate(sizes, start=1)) for v in h]


def xielu(h):
    return [(0.8 * v * v if v > 0 else 0.8 * (math.exp(v) - 1 - v)) + v / 2 for v in h]


@pytest.mark.parametrize("name, formula", [("PolyNorm", polynorm), ("XIELU", xielu)])
def test_the_worked_examples_follow_their_formulas(name, formula):
    page = (ROOT / "docs/add_your_own_ffn.md").read_text(encoding="utf-8")
    exec(re.findall(r"(?s)```python\n(.*?)```", page)[-1], found := {})
    torch.manual_seed(0)
    layer, x = found[name](4), 3 * torch.randn(5, 4)
    hidden = torch.tensor([formula(h) for h in layer.proj_in(x).tolist()])
    torch.testing.assert_close(layer(x), F.linear(hidden, layer.proj_out.weight))
    layer(1e3 * x).sum().backward()  # the exponential of a large input must not leak in
    assert all(p.grad.isfinite().all() and p.grad.any() for p in layer.parameters())
