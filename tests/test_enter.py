"""study.py --enter, in a league of three tiny layers."""

import math
import re
import shutil

import pytest
import torch
from commands import ROOT, refusal, run
from torch.nn import functional as F

from nanopoly import prepare, study
from nanopoly.configurator import read_config_file
from nanopoly.files import load_json, save_json
from nanopoly.lab import league

RULES = """
n_layer, n_embd, block_size, batch_size, max_iters = 1, 24, 16, 8, 12
device, split, corrected, seeds = "cpu", "heldout", True, [1, 2]
tune = {"learning_rate": [0.02], "ffn.rescale": [1, 2]}
arms = {kind: dict(ffn=dict(kind=kind, rescale=1)) for kind in ("swiglu", "mlp", "triplu")}
"""
TWIN = f"--enter={dict(kind=f'{ROOT}/tests/guest_layers.py:Apart', hidden=64)}"


@pytest.fixture
def rules(text_file, tmp_path, monkeypatch, launched):
    """The config of a league that has been run and stored."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(league, "TOP", tmp_path)
    (tmp_path / "heldout.txt").write_text("the owl sees the robot.\nthe cat likes the dog.\n" * 9)
    run(prepare, f"--input={text_file}", "--out_dir=tokens", "--heldout=heldout.txt")
    (tmp_path / "league.py").write_text(f"dataset = 'tokens'{RULES}")
    run(study, "league.py")
    (tmp_path / "results/league").mkdir(parents=True)
    shutil.copy("out/league/study.json", "results/league")
    launched.clear()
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
        "entry-learning_rate=0.02-seed0",
        "entry-ffn.rescale=2-seed0",
        "entry-seed1",
        "entry-seed2",
    ]
    assert set(rows) == {"swiglu", "mlp", "triplu", "Apart (new)"} and "agreed" in remark
    assert re.fullmatch(r"[+-]0.0000 ± 0.000\d", rows["Apart (new)"][1])
    assert rows["Apart (new)"][-1] == "within noise"
    losses = [float(row[0]) for row in rows.values()]
    assert losses == sorted(losses)
    assert load_json(tmp_path / "out/league-Apart/study.json")["comparisons"] == 2
    assert "Apart (new)" in (tmp_path / "out/league-Apart/study.md").read_text(encoding="utf-8")

    (tmp_path / "out/league-Apart/entry-seed2/result.json").unlink()  # as if it had been stopped
    run(study, rules, TWIN)
    assert trained(launched)[5:] == ["entry-seed2"] and standings(capsys) == (rows, remark)
    assert "holds the study 'league'" in refusal(study, rules, TWIN, "--out_dir=results/league")
    assert (tmp_path / "results/league/study.json").read_bytes() == before


@pytest.mark.slow
@pytest.mark.parametrize("change", ["loss", "data", "--max_iters=30", "--seeds=1,3"])
def test_stored_runs_that_do_not_repeat_are_not_paired(change, rules, tmp_path, launched, capsys):
    stored = load_json(path := tmp_path / "results/league/study.json")
    for record in stored["runs"]:
        record["best"]["heldout_loss"] += 0.003 * (change == "loss")
        record["data"] += "?" * (change == "data")
    save_json(path, stored)
    run(study, rules, "--enter=swiglu", "--seeds=1,2")  # under the baseline's own name
    own, _ = standings(capsys)
    flags = [change] * change.startswith("--")
    run(study, rules, TWIN, *flags)
    rows, remark = standings(capsys)
    assert "from elsewhere" in remark and "swiglu-seed1" in trained(launched)
    assert re.fullmatch(r"[+-]0.0000 ± 0.000\d", rows["Apart (new)"][1])
    assert rows["mlp"] == own["mlp"]  # still against the stored SwiGLU
    launched.clear()
    run(study, rules, TWIN, *flags)
    assert not launched


@pytest.mark.slow
def test_an_entry_that_diverges_comes_last(rules, capsys):
    run(study, rules, "--enter={'kind': 'triplu', 'alpha': 1e39, 'rescale': False}", "--tune={}")
    name, cells = standings(capsys)[0].popitem()
    assert (name, cells[-1]) == ("triplu (new)", "diverged in 2 of 2 seeds")


@pytest.mark.parametrize(
    "flags, cause",
    [
        (["--enter={'kind': 'mlp', 'hidden': 404}"], "77,568 weights, +5.2% from the budget of 73"),
        (["--enter={'kind': 'mlp', 'hidden': 364}"], "69,888 weights, -5.2% from"),
        (["--enter"], "needs a layer"),
        (["--enter="], "needs a layer"),
        (["--enter={'hidden': 3}"], "needs a layer"),
        (["--enter=absent.py:Layer"], "no layer file"),
        (["--enter=mlp", "--arms=cube"], "leave out --arms"),
        (["--enter=mlp", "--ffn=mlp"], "leave out --arms and --ffn"),
    ],
)
def test_a_bad_entry_is_refused_before_any_run(flags, cause, text_file, tmp_path, launched):
    here = f"--dataset={text_file}", f"--data_dir={tmp_path}", f"--out_dir={tmp_path / 'out'}"
    assert cause in refusal(study, "config/league.py", *flags, *here) and not launched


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
