"""study.py --enter, in a league of three tiny layers."""

import json
import math
import re
import shlex
import shutil
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from commands import ROOT, posix_only, refusal, run
from test_study import spare_the_cpu  # noqa: F401 (it applies to every test)
from torch.nn import functional as F

from nanopoly import prepare, study, train
from nanopoly.configurator import read_config_file
from nanopoly.files import load_json, save_json
from nanopoly.lab.study import league

RULES = """
n_layer, n_embd, block_size, batch_size, max_iters = 1, 24, 16, 8, 2
eval_tokens = 64
device, split, corrected, seeds = "cpu", "heldout", True, [1]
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
TWIN = f"--enter={dict(kind=f'{ROOT}/tests/guest_layers.py:Twin', hidden=64)}"


@pytest.fixture
def rules(text_file, tmp_path, tmp_path_factory, monkeypatch, launched):
    """The config of a league that has been run and stored."""
    if not (first := tmp_path_factory.getbasetemp() / "tiny league").exists():
        first.mkdir()
        monkeypatch.chdir(first)
        Path("heldout.txt").write_text("the owl sees the robot.\nthe cat likes the dog.\n" * 9)
        run(prepare, f"--input={text_file}", "--out_dir=tokens", "--heldout=heldout.txt")
        Path("league.py").write_text(f"dataset = 'tokens'{RULES}")
        tune = "--tune={'learning_rate': [0.02], 'ffn.rescale': [1]}"
        run(study, "league.py", tune, "--out_dir=results/league")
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
def test_an_entry_is_paired_with_a_swiglu_that_is_trained_once(rules, tmp_path, launched, capsys):
    stored = load_json(tmp_path / "results/league/study.json")
    for record in stored["runs"]:  # as if they were from another machine
        record["best"]["heldout_loss"] += 0.1
    stored["tuning"]["ffn.rescale"]["swiglu"] = [[1, 9.0], [3, 0.1]]
    save_json(tmp_path / "results/league/study.json", stored)
    before = (tmp_path / "results/league/study.json").read_bytes()
    run(study, rules, TWIN)
    rows, remark = standings(capsys)
    assert trained(launched) == [
        "swiglu-seed1",
        "new_Twin-ffn_init=own-seed0",
        "new_Twin-ffn_init=model-seed0",
        "new_Twin-learning_rate=0.02-seed0",
        "new_Twin-ffn.rescale=2-seed0",  # and no more: the stored layers had no wider list
        "new_Twin-seed1",
    ]
    assert json.loads(launched[0]["ffn"])["rescale"] == 3 and launched[0]["learning_rate"] == "0.02"
    assert set(rows) == {"swiglu", "swiglu_here", "mlp", "triplu", "new_Twin"}
    gap = float(rows["new_Twin"][0]) - float(rows["swiglu_here"][0])
    assert float(rows["new_Twin"][1].split()[0]) == pytest.approx(gap, abs=1.5e-4)
    gaps = [0 if row[1] == "-" else float(row[1].split()[0]) for row in rows.values()]
    assert gaps == sorted(gaps)
    (out_dir,) = tmp_path.glob("out/league-Twin-*")
    assert load_json(out_dir / "study.json")["comparisons"] == 2
    assert "new_Twin" in (out_dir / "study.md").read_text(encoding="utf-8")

    with pytest.raises(SystemExit):  # another entrant of that name leaves it, and SwiGLU, alone
        run(study, rules, TWIN.replace("64", "65"), "--commands")
    commands = capsys.readouterr().out
    assert "new_Twin" in commands and "swiglu" not in commands and out_dir.name not in commands
    launched.clear()
    (out_dir / "new_Twin-seed1/result.json").unlink()  # as if it had been stopped
    run(study, rules, TWIN)
    assert trained(launched) == ["new_Twin-seed1"] and standings(capsys) == (rows, remark)
    assert "holds the study 'league'" in refusal(study, rules, TWIN, "--out_dir=results/league")
    assert (tmp_path / "results/league/study.json").read_bytes() == before


@pytest.mark.slow
@posix_only
def test_an_entry_can_be_trained_by_its_commands(rules, launched, capsys):
    rounds = []
    for _ in range(5):  # the baseline, each key's trials, the seeds, and then nothing
        with suppress(SystemExit):
            run(study, rules, "--enter=geglu", "--commands")
        commands = capsys.readouterr().out.splitlines()
        rounds.append(len(commands))
        for command in commands:
            run(train, *[word for word in shlex.split(command) if word.startswith("--")])
        capsys.readouterr()
    run(study, rules, "--enter=geglu")
    assert rounds == [1, 1, 1, 1, 0] and not launched and "new_geglu" in standings(capsys)[0]


@pytest.mark.slow
def test_an_entry_that_diverges_comes_last(rules, capsys):
    Path("wild.py").write_text(WILD)
    run(study, rules, "--enter=wild.py:Wild")
    name, cells = standings(capsys)[0].popitem()
    assert (name, cells[-1]) == ("new_Wild", "diverged in 1 of 1 seeds")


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
