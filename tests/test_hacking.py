"""The loop is the user's: an edit takes effect, and a bug shows the user's own line."""

import re
import shutil
from pathlib import Path
from types import ModuleType

import pytest
from commands import (
    ROOT,
    SMALL_PYRAMID,
    metrics_in,
    posix_only,
    python,
    refusal,
    run,
    run_inline,
    same_weights,
    start,
)

from nanopoly import study, train
from nanopoly.checkpoint import load_checkpoint
from nanopoly.files import load_json

PAGE = (ROOT / "docs/training.md").read_text(encoding="utf-8")
NORM, SAMPLE, STOP, SCHEDULE, GROUP, FACTOR, OPTIMIZER, TERM, SETTING = (
    tuple("".join(x[1:] for x in diff.splitlines(True) if x[0] != left_out) for left_out in "+-")
    for diff in re.findall(r"(?s)```diff\n(.*?)```", PAGE)
)


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def without_comments(code):
    return re.sub(r"(?m)  # .*$", "", code)


def changed(file, *olds_and_news):
    source = without_comments((ROOT / file).read_text(encoding="utf-8"))
    for old, new in zip(olds_and_news[::2], olds_and_news[1::2]):
        assert source.count(without_comments(old)) == 1
        source = source.replace(without_comments(old), new)
    return source


def edited(*olds_and_news):
    module = ModuleType("edited")
    Path("train.py").write_text(source := changed("train.py", *olds_and_news), encoding="utf-8")
    exec(compile(source, "train.py", "exec"), vars(module))
    return module


def with_line(line, before):
    indent = re.search(rf"(?m)^ *(?={re.escape(before)})", changed("train.py", before, before))[0]
    return edited(before, f"{line}\n{indent}{before}")


def checkout(file, old, new):
    for name in ("nanopoly", "config"):
        shutil.copytree(ROOT / name, name, ignore=shutil.ignore_patterns("__pycache__"))
    for path in ROOT.glob("*.py"):
        shutil.copy(path, ".")
    Path(file).write_text(changed(file, old, new), encoding="utf-8")


def test_printing_the_norm(tiny, capsys):
    run(edited(*NORM), *tiny, "--log_interval=1")
    norms = re.findall(r"gradient norm (\S+)", capsys.readouterr().out)
    assert len(set(norms)) == 6 and norms[::2] == norms[1::2]


@pytest.mark.parametrize("model", [["--dropout=0.1"], [*SMALL_PYRAMID, "--ffn=queens"]])
def test_printing_a_sample_leaves_the_weights_unchanged(tiny, capsys, model):
    run(train, *tiny, *model, "--out_dir=plain")
    plain = capsys.readouterr().out
    run(edited(*SAMPLE), *tiny, *model, "--out_dir=sampled")
    assert len(capsys.readouterr().out) > len(plain) + 2 * 200 and same_weights("plain", "sampled")


def test_stopping_early(tiny, capsys):
    run(edited(*STOP), *tiny, "--max_iters=99")
    *before, last = metrics_in("out/run")
    assert last["val_loss"] < 2.5 <= before[-1]["val_loss"]
    assert f"stopped early, after {last['step']} of 99" in capsys.readouterr().out


def test_another_schedule(tiny, capsys):
    run(edited(*SCHEDULE), *tiny, "--log_interval=1", "--max_iters=4", "--optimizer=muon")
    rates = [float(rate) for rate in re.findall(r"rate (\S+)", capsys.readouterr().out)]
    assert rates == [0.01, 0.00707, 0.00577, 0.005]
    for optimizer in load_checkpoint("out/run/ckpt.pt")["optimizers"]:
        assert {group["lr"] for group in optimizer["param_groups"]} == {0.005}


def test_a_group_with_a_learning_rate_of_its_own(tiny):
    def movement(factor):
        loop = edited(GROUP[0], GROUP[1].replace("0.3", factor), *FACTOR)
        run(loop, *tiny, "--max_iters=1", "--weight_decay=0")
        saved = load_checkpoint("out/run")
        start = train.build_model(train.Config(**saved["config"]), 20).state_dict()
        return [(saved["model"][key] - start[key]).abs().max().item() for key in KEYS]

    KEYS = "tokens.weight", "head.weight"
    assert movement("0.3") == pytest.approx([0.003, 0.01], rel=1e-3)
    assert movement("0.0") == pytest.approx([0, 0.01], rel=1e-3)


UPDATE = "optimizer.step()\n                    optimizer.zero_grad()"
BY_HAND = "[p.data.sub_(p.grad, alpha=0.1) for p in model.parameters()], model.zero_grad()"
EVERY_OTHER_STEP = "if step % 2: optimizer.step(), optimizer.zero_grad()"


@posix_only
@pytest.mark.parametrize("edit", [OPTIMIZER, (UPDATE, BY_HAND), (UPDATE, EVERY_OTHER_STEP)])
@pytest.mark.parametrize("stop", ["__import__('signal').raise_signal(15)", "1 / 0"])
def test_any_update_is_counted_and_resumes_exactly(tiny, edit, stop):
    run(edited(*edit), *tiny, "--max_iters=7", "--out_dir=whole")
    assert [line["step"] for line in metrics_in("whole")] == [3, 6, 7]
    last_step = 4 if "signal" in stop else 5  # either way, five steps are done
    stopping = "norm = torch", f"if step == {last_step}: {stop}\n            norm = torch"
    with pytest.raises((SystemExit, ZeroDivisionError)):
        run(edited(*edit, *stopping), *tiny, "--max_iters=7")
    assert load_checkpoint("out/run/ckpt.pt")["step"] == 5
    run(edited(*edit), *tiny, "--max_iters=7", "--init_from=resume")
    assert same_weights("out/run", "whole")
    run(train, *tiny, "--max_iters=7", "--out_dir=plain")
    assert not same_weights("plain", "whole")


def test_a_loop_that_never_says_that_a_step_is_done_is_stopped_at_once(tiny):
    with pytest.raises((SystemExit, ValueError), match="run.update"):
        run(edited("with run.update(step):", "if True:"), *tiny)


def test_a_term_in_the_loss_trains_and_is_not_reported(tiny):
    run(edited(*TERM), *tiny, "--max_iters=1", "--out_dir=with")
    run(train, *tiny, "--max_iters=1", "--out_dir=without")
    assert not same_weights("with", "without")
    assert metrics_in("with")[0]["train_loss"] == metrics_in("without")[0]["train_loss"]


@pytest.mark.slow
def test_a_new_setting(tiny):
    checkout("nanopoly/configurator.py", *SETTING)
    edited(TERM[0], TERM[1].replace("1e-2", "config.z_loss"))
    python("train.py", *tiny, "--z_loss=0.01", "--out_dir=flag", cwd=".")
    run(edited(*TERM), *tiny, "--out_dir=fixed")
    assert same_weights("flag", "fixed")


PLACES = [("model.set_step(", 4), ("norm = torch", 4), ("run.log(", 5), ("run.exit_if_asked(", 5)]


@pytest.mark.parametrize("place, steps", PLACES)
def test_a_break_anywhere_is_an_early_stop(tiny, place, steps):
    run(with_line("if step == 4: break", place), *tiny, "--out_dir=broken")
    run(train, *tiny, f"--max_iters={steps}", "--out_dir=short")
    result = load_json(Path("broken/result.json"))
    assert (result["status"], result["step"]) == ("finished", steps)
    assert result["best"]["val_loss"] == metrics_in("short")[-1]["val_loss"]
    assert same_weights("broken", "short")


@pytest.mark.parametrize(
    "line, place",
    [
        ("if step % 4: continue", "run.log("),
        ("run.evaluate()", "run.log("),
        ("continue", "run.log("),
        ("if step in (2, 8): continue", "learning_rate = learning_rate_at("),  # skips its update
    ],
)
def test_the_count_of_steps_does_not_depend_on_logging(tiny, capsys, line, place):
    loop = with_line(line, place)
    run(loop, *tiny, "--max_iters=10")
    assert "stopped early" not in capsys.readouterr().out
    assert load_json(Path("out/run/result.json"))["step"] == metrics_in("out/run")[-1]["step"] == 10
    run(loop, *tiny, "--max_iters=13", "--init_from=resume")
    run(loop, *tiny, "--max_iters=13", "--out_dir=whole")
    assert same_weights("out/run", "whole")


@pytest.mark.slow
def test_the_script_that_ran_is_what_is_hashed(tiny):
    Path("my_train.py").write_text(changed("train.py", *SCHEDULE), encoding="utf-8")
    python("my_train.py", *tiny, "--out_dir=mine", cwd=".", env={"PYTHONPATH": str(ROOT)})
    run(train, *tiny, "--out_dir=theirs")
    mine, theirs = (load_json(Path(name, "result.json")) for name in ("mine", "theirs"))
    assert mine["code"].keys() ^ theirs["code"].keys() == {"my_train.py", "train.py"}
    assert mine["identity"] != theirs["identity"]
    for_data = {"prepare.py", "data/recipes.py", "data/dataset.py"}
    assert "nanopoly/optimizers.py" in mine["code"] and not for_data & mine["code"].keys()


def test_a_break_before_any_update_scores_the_starting_weights(tiny):
    run(with_line("break", "model.set_step("), *tiny, "--plot")
    (line,) = metrics_in("out/run")
    assert (line["step"], line["train_loss"]) == (0, None) and line["val_loss"] > 2.5


@pytest.mark.parametrize("place, steps", [*PLACES, ("optimizer.zero_grad(", 3)])
def test_a_bug_saves_the_last_finished_step_and_no_half_of_one(tiny, capsys, place, steps):
    flags = [*tiny, "--optimizer=muon"]
    with pytest.raises(ValueError, match="too many values"):
        run(with_line("if step == 4: a, b = 1, 2, 3", place), *flags)
    assert load_checkpoint("out/run/ckpt.pt")["step"] == steps
    assert f" step {steps}" in capsys.readouterr().out.splitlines()[-1]
    assert not Path("out/run/result.json").exists()
    run(train, *flags, "--init_from=resume")
    run(train, *flags, "--out_dir=whole")
    assert same_weights("out/run", "whole")


def test_resuming_applies_a_new_weight_decay(tiny):
    run(train, *tiny)
    run(train, *tiny, "--init_from=resume", "--max_iters=7", "--weight_decay=0.5")
    groups = load_checkpoint("out/run/ckpt.pt")["optimizers"][0]["param_groups"]
    assert [group["weight_decay"] for group in groups] == [0.5, 0]


def test_a_study_accepts_runs_that_stop_at_different_steps(tiny, launched, monkeypatch):
    loop = with_line("if step == 3 * config.seed: break", "run.log(")
    monkeypatch.setattr(train, "train", loop.train)
    monkeypatch.setattr(
        loop, "starting_point", lambda c, _: train.starting_point(c, train.__file__)
    )
    run(study, "quickstart.py", *tiny, "--max_iters=9", "--arms=swiglu", "--seeds=1,2")
    runs = load_json(Path("out/quickstart/study.json"))["runs"]
    assert [(run["status"], run["step"]) for run in runs] == [("finished", 4), ("finished", 7)]


@pytest.mark.slow
def test_an_edit_to_our_code_retrains_a_study_and_is_named_when_scoring(tiny):
    def printed(*words):
        process = start(*words, cwd=".")
        err = process.communicate()[1]
        assert process.returncode == 0, err
        return err

    command = "study.py", "quickstart.py", *tiny, "--arms=swiglu", "--seeds=1"
    checkout("nanopoly/optimizers.py", "import math", "import math  # another comment")
    with pytest.MonkeyPatch.context() as patch:
        run_inline(patch)
        run(study, *command[1:])
    Path("nanopoly/optimizers.py").write_text(
        changed("nanopoly/optimizers.py", "0.2 *", "0.1 *"), "utf-8"
    )
    assert "nanopoly/optimizers.py changed" in printed(*command)
    old, new = (metrics_in(f"out/quickstart/swiglu-seed1/{name}") for name in ("previous-1", ""))
    assert old[-1]["val_loss"] != new[-1]["val_loss"]
    Path("model_triplu.py").write_text(changed("model_triplu.py", "10_000", "100"), "utf-8")
    assert "model_triplu.py changed" in printed(
        "sample.py", "--out_dir=out/quickstart/swiglu-seed1"
    )


# ---- Errors ----

LAYER = """
from torch import nn
{}
class Mine(nn.Sequential):
    def __init__(self, n_embd):
        super().__init__(nn.Linear(n_embd, n_embd{}))
    def forward(self, x):
        {}
        return super().forward(x)
"""


@pytest.mark.parametrize(
    "parts, error",
    [
        (("1 / 0", "", ""), ZeroDivisionError),
        (("import no_such_module", "", ""), ImportError),
        (("", ", bais=False", ""), TypeError),
        (("", "", "a, b = x.shape"), ValueError),
        (("", "", "raise ValueError('mine')"), ValueError),
        (("", "", "open('no such file')"), OSError),
    ],
)
def test_a_bug_in_a_layer_keeps_its_traceback(tiny, parts, error):
    Path("mine.py").write_text(LAYER.format(*parts))
    Path("arms.py").write_text("arms = dict(theirs=dict(ffn='mine.py:Mine'))")
    for command in [(train, "--ffn=mine.py:Mine"), (study, "arms.py")]:
        with pytest.raises(error) as caught:
            run(*command, *tiny)
        assert "mine.py" in [entry.path.name for entry in caught.traceback]
    assert "'theirs'" in caught.value.__notes__[0]


@pytest.mark.parametrize("source, error", [("a, b = 1, 2, 3", ValueError), ("a = (", SyntaxError)])
def test_a_bug_in_a_config_keeps_its_traceback(source, error):
    Path("my.py").write_text(source)
    with pytest.raises(error):
        run(train, "my.py")


@pytest.mark.slow
def test_a_bug_in_a_model_file_keeps_its_traceback(tiny):
    checkout("model_triplu.py", "B, T, C = x.shape", "B, T = x.shape")
    _, err = start("train.py", *tiny, cwd=".").communicate()
    assert "Traceback" in err and "B, T = x.shape" in err


@pytest.mark.slow
def test_a_bug_midway_through_a_studys_run_shows_its_line_and_its_arm(tiny, capsys):
    Path("mine.py").write_text(LAYER.format("", "", "if len(x) == 7: a, b = x.shape"))
    Path("arms.py").write_text("arms = dict(theirs=dict(ffn='mine.py:Mine'))")
    assert "'theirs'" in refusal(
        study, "arms.py", *tiny, "--seeds=1", "--batch_size=7", "--ffn_init=own"
    )
    assert 'mine.py", line 8' in capsys.readouterr().err
