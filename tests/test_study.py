import json
import os
import re
import shutil
import signal
import time
from unittest import mock

import matplotlib
import numpy as np
import pytest
from commands import ROOT, metrics_in, posix_only, python, refusal, run, same_weights, start
from matplotlib.figure import Figure

import prepare
import study
import train
from checkpoint import build_model, load_json, save_json
from configurator import load_config
from lab.plots import plot_study
from lab.report import best_arms, format_study, verdict
from lab.tables import format_table
from paired import grouped_mean_and_margin, mean_and_margin

# ---- Statistics and the report, on runs with known answers ----


@pytest.mark.parametrize("n, t", [(2, 12.706), (3, 4.303), (10, 2.262), (121, 1.980)])
def test_intervals_use_the_published_t_values(n, t):
    values = np.arange(n) ** 2.0
    expected = (values.mean(), t * values.std(ddof=1) / n**0.5)
    assert mean_and_margin(values) == pytest.approx(expected, rel=3e-4)
    # Copies of a value within its group add no evidence.
    assert grouped_mean_and_margin(values.repeat(5), np.arange(n).repeat(5)) == pytest.approx(
        expected, rel=3e-4
    )


def test_one_value_has_no_interval():
    assert mean_and_margin([2.0]) == (2.0, None)


def made_up(arms, solo=True, target=None):
    """A study from {(arm, rate): each seed's best loss, or None where it diverged}."""
    runs = []
    for (arm, rate), losses in arms.items():
        for seed, loss in enumerate(losses, start=1):
            curve = [] if loss is None else [loss + 1, loss, loss + 0.5]
            history = [
                dict(step=10 * n, val_loss=y, seconds=2.0 * n) for n, y in enumerate(curve, 1)
            ]
            best = history[1] | dict(heldout_loss=loss + 0.1) if history else {}
            runs.append(
                dict(arm=arm, seed=seed, learning_rate=rate, history=history, best=best, solo=solo)
                | dict(status="finished" if history else "diverged", step=30 if history else 7)
                | dict(identity=(arm, rate), seconds=6.0, process_seconds=9.0, tokens_per_step=100)
                | dict(parameters=1000, multiplications=2000)
            )
    return dict(name="made up", unit="nats", target_loss=target, runs=runs)


def rows_of(text, arm):
    cells = [[cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines()]
    return [row[1:] for row in cells if row[:1] == [arm]]


def test_pairing_sees_a_gap_far_smaller_than_the_seeds_spread():
    text = format_study(
        made_up(
            {
                ("base", 1): [1.0, 2.0, 3.0],
                ("good", 1): [0.991, 1.990, 2.989],
                ("bad", 1): [1.1, 2.11, 3.12],
                ("unclear", 1): [0.9, 2.05, 2.9],
                ("unstable", 1): [0.5, None, 2.5],
            },
            target=3.0,
        )
    )
    assert rows_of(text, "good") == [
        [
            "0.9910 1.9900 2.9890",
            "1.4910 2.4900 3.4890",
            "2.0900",
            "-0.0100 ± 0.0025",
            "3 of 3",
            "better",
        ],
        ["1,000", "2,000", "200.0", "9.0", "1,333", "2.7"],
    ]
    assert rows_of(text, "bad")[0][-2:] == ["0 of 3", "worse"]
    assert rows_of(text, "bad")[1][-2:] == ["reached in 2 of 3", "-"]
    assert rows_of(text, "unclear")[0][-2:] == ["2 of 3", "within noise"]
    assert rows_of(text, "unstable")[0][-1] == "diverged in 1 of 3 seeds"
    assert rows_of(text, "unstable")[0][-3] == "-"
    assert "diverged@7" in rows_of(text, "unstable")[0][1]


def test_one_seed_gets_no_verdict_and_shared_runs_no_times():
    text = format_study(made_up({("base", 1): [2.0], ("new", 1): [1.0]}, solo=False))
    losses, costs = rows_of(text, "new")
    assert losses[-1] == "one seed: noise unknown"
    assert costs[2] == costs[3] == costs[5] == "shared"


def test_each_arm_is_compared_at_its_own_best_rate():
    sweep = made_up(
        {
            ("base", 1): [2.0, 2.0],
            ("base", 2): [1.0, 1.0],
            ("base", 3): [1.5, 1.5],
            ("new", 1): [1.2, 1.2],
            ("new", 2): [1.4, 1.4],
            ("new", 3): [0.1, None],
        }
    )
    base, new = best_arms(sweep)
    assert (base.learning_rate, new.learning_rate, verdict(new, base, "nats")) == (2, 1, "worse")
    expected = ["1.2000", "1.4000", "diverged in 1 of 2 seeds", "1, an end of the range"]
    assert rows_of(format_study(sweep), "new")[2] == expected


def drawn(study, folder):
    """The panels of the figure that is saved."""
    with mock.patch.object(Figure, "savefig", autospec=True, side_effect=Figure.savefig) as save:
        plot_study(study, folder / "a.png")
    assert (folder / "a.png").read_bytes().startswith(b"\x89PNG")
    return save.call_args.args[0].axes


def test_the_figure_shows_the_curves_and_the_paired_differences(tmp_path):
    two = made_up({("base", 1): [1.0, 3.0], ("new", 1): [0.5, 2.4]})
    by_step, by_second, gaps = drawn(two, tmp_path)
    assert by_step.lines[0].get_xydata().tolist() == [[10, 3], [20, 2], [30, 2.5]]
    assert by_second.lines[1].get_xydata() == pytest.approx(np.c_[[2, 4, 6], [2.45, 1.45, 1.95]])
    ((mean, _, (bar,)),) = gaps.containers
    assert mean.get_xydata()[0] == pytest.approx([-0.55, 1])
    assert bar.get_segments()[0][:, 0] == pytest.approx([-0.55 - 0.6353, -0.55 + 0.6353], abs=1e-4)
    assert [text.get_text() for text in gaps.texts] == ["baseline", "within noise"]


def test_names_stay_text(tmp_path):
    name = "_a|b $\\frac{$ <i>\n"
    assert format_table([{"arm": name}]).splitlines()[2] == r"| \_a\|b \$\\frac{\$ \<i>  |"
    gaps = drawn(made_up({(name, 1): [1.0, 2.0], ("$x^2$", 1): [None, None]}), tmp_path)[-1]
    labels = [
        (label.get_text().strip(), label.get_parse_math()) for label in gaps.get_yticklabels()
    ]
    assert labels == [(name.strip(), False), ("$x^2$", False)]


@pytest.mark.filterwarnings("error")  # matplotlib warns of boxes, and of panels left with no room
def test_the_figure_shortens_a_long_name_and_says_when_it_lacks_a_font(tmp_path):
    names = ["naïve α", "三重積" * 12, "long " * 60 + "one"]
    with matplotlib.rc_context({"font.family": "DejaVu Sans"}):
        gaps = drawn(made_up({(name, 1): [1.0] for name in names}, solo=False), tmp_path)[-1]
    assert [label.get_text() for label in gaps.get_yticklabels()] == [
        "naïve α",
        "arm 2 (no font for its name)",
        "long long long…long long one",
    ]


@pytest.mark.parametrize("arm, count", [("transformer", 2.31e6), ("matrix_late", 1.77e6)])
def test_multiplications_are_counted_as_the_page_counts_them(arm, count):
    model = build_model(load_config("config/pyramid.py", arm), vocab_size=105)
    assert study.multiplications_per_token(model) == pytest.approx(count, rel=0.01)


# ---- Running ----


@pytest.fixture
def launched(monkeypatch):
    """Run train.py in this process, which spares each run the seconds that importing takes."""
    commands = []

    class Inline:
        def __init__(self, command, **options):
            commands.append(dict(flag[2:].split("=", 1) for flag in command[2:]))
            try:
                run(train, *command[2:])
            except SystemExit as stop:
                options["stderr"].write(str(stop.code).encode())

        poll = terminate = wait = lambda self: 0

    monkeypatch.setattr(study.subprocess, "Popen", Inline)
    return commands


@pytest.fixture
def config(tmp_path):
    path = tmp_path / "my question.py"
    path.write_text(
        "seeds = [1, 2]\n"
        "arms = {'mlp': dict(ffn='mlp'), '../a b': dict(ffn=[dict(kind='triplu', norm=True)]),"
        " 'hot': dict(ffn=dict(kind='triplu', alpha=1e39))}"
    )
    return path


@pytest.mark.slow
def test_a_study_runs_everything_once_and_never_reuses_a_different_run(
    config, tiny, text_file, tmp_path, launched, capsys
):
    out_dir, text = tmp_path / "out", tmp_path / "text.txt"
    shutil.copy(text_file, text)
    flags = [config, *tiny, f"--dataset={text}", f"--out_dir={out_dir}"]
    run(study, *flags, "--jobs=2")
    table = (out_dir / "study.md").read_text(encoding="utf-8")
    assert len(launched) == 6 and table in capsys.readouterr().out
    assert rows_of(table, "hot")[0][-1] == "diverged in 2 of 2 seeds"
    assert rows_of(table, "mlp")[1][2] == "shared"
    assert f"{metrics_in(out_dir / '..%2Fa%20b-seed2')[-1]['val_loss']:.4f}" in table
    run(train, *flags, "--arm=../a b", "--seed=2", f"--out_dir={tmp_path / 'by hand'}")
    assert same_weights(tmp_path / "by hand", out_dir / "..%2Fa%20b-seed2")

    run(study, *flags)
    assert len(launched) == 6 and (out_dir / "study.md").read_text(encoding="utf-8") == table
    one = [*flags, "--arms=mlp", "--seeds=1", "--solo"]
    run(study, *one, "--weight_decay=0")
    text.write_bytes(text.read_bytes() + b"the end")
    run(study, *one, "--weight_decay=0")
    assert [command["init_from"] for command in launched[6:]] == ["scratch", "scratch"]
    assert (out_dir / "mlp-seed1/previous-2/ckpt.pt").exists()
    assert float(rows_of((out_dir / "study.md").read_text(encoding="utf-8"), "mlp")[1][2]) > 0


@pytest.mark.slow
def test_a_sweep_takes_one_line(config, tiny, tmp_path, launched):
    config.write_text(config.read_text() + "\nlearning_rates = [1e-5, 1e-2]")
    no_rate = [flag for flag in tiny if "learning_rate" not in flag]
    run(study, config, *no_rate, "--arms=mlp", f"--out_dir={tmp_path}")
    assert len(launched) == 4
    assert best_arms(load_json(tmp_path / "study.json"))[0].learning_rate == 1e-2


@pytest.mark.parametrize(
    "flag, cause",
    [
        ("--arms=mlp,typo", "no arm 'typo'"),
        ("--seeds=1,x", "seeds must be int"),
        ("--n_layer=2", "n_layer is 2"),
        ("--jobs=0", "above 0"),
        ("--learning_rates=0,1", "above 0"),
        ("--max_itres=3", "max_iters"),
    ],
)
def test_mistakes_show_before_any_training(config, tiny, tmp_path, launched, flag, cause):
    assert cause in refusal(study, config, *tiny, flag, f"--out_dir={tmp_path}")
    assert not launched


def test_a_crashed_run_is_a_row_and_an_error(config, tiny, tmp_path, launched, monkeypatch):
    monkeypatch.setattr(train, "get_batch", lambda *args: (tmp_path / "nowhere").read_text())
    assert "log.txt" in refusal(study, config, *tiny, "--arms=mlp", f"--out_dir={tmp_path}")
    assert "failed in 2 of 2 seeds" in (tmp_path / "study.md").read_text(encoding="utf-8")


def test_arms_that_a_flag_makes_alike_get_no_verdict(config, tiny, tmp_path, launched, capsys):
    run(study, config, *tiny, "--arms=mlp,hot", "--ffn=geglu", "--seeds=1", f"--out_dir={tmp_path}")
    out, err = capsys.readouterr()
    assert rows_of(out, "hot")[0][-1] == "same settings as the baseline" and "mlp and hot" in err


@pytest.mark.slow
def test_two_tokenizers_meet_in_bits_per_byte(config, tiny, text_file, tmp_path, launched):
    bpe = ("--tokenizer=bpe", "--vocab_size=270", "--out_dir", tmp_path / "bpe")
    run(prepare, "--input", text_file, *bpe)
    arms = dict(char=dict(dataset=str(text_file)), bpe=dict(dataset=str(tmp_path / "bpe")))
    config.write_text(f"seed = 7\narms = {arms}")
    flags = [config, *(flag for flag in tiny if "dataset" not in flag), f"--out_dir={tmp_path}"]
    assert "different text" in refusal(study, *flags, "--eval_tokens=100")
    run(study, *flags)
    bits = min(line["val_bpb"] for line in metrics_in(tmp_path / "bpe-seed9"))
    assert f"{bits:.4f}" in (tmp_path / "study.md").read_text(encoding="utf-8")


@pytest.mark.slow
def test_long_names_get_folders_of_their_own(config, tiny, tmp_path, launched, capsys):
    fits = "積" * 27 + "abcdef"  # with -seed1, the longest folder name that there can be
    names = [fits, fits + "g", fits + "h"]
    arms = {name: dict(weight_decay=n) for n, name in enumerate(names)}
    config.write_text(f"arms = {arms}", encoding="utf-8")
    for _ in range(2):
        run(study, config, *tiny, "--seeds=1", f"--out_dir={tmp_path}")
    assert len({command["out_dir"] for command in launched}) == len(launched) == 3
    assert (tmp_path / f"{'%E7%A9%8D' * 27}abcdef-seed1/result.json").exists()
    assert rows_of(capsys.readouterr().out, names[2])[0][-1] == "one seed: noise unknown"


@pytest.mark.slow
@pytest.mark.parametrize("stored, shown", [(1000.0, r"1\d\d\d\.\d"), (0.0, "unknown")])
def test_a_resumed_run_adds_to_its_time_if_that_is_known(
    config, tiny, tmp_path, launched, capsys, stored, shown
):
    flags = [config, *tiny, "--arms=mlp", "--seeds=1", f"--out_dir={tmp_path}"]
    run(study, *flags)
    (tmp_path / "mlp-seed1/result.json").unlink()
    timing = tmp_path / "mlp-seed1/timing.json"
    save_json(timing, load_json(timing) | dict(process_seconds=stored))
    run(study, *flags)
    assert launched[1]["init_from"] == "resume"
    assert re.fullmatch(shown, rows_of(capsys.readouterr().out, "mlp")[-1][3])


@posix_only
@pytest.mark.slow
@pytest.mark.parametrize("with_its_run", [True, False])
def test_a_killed_study_carries_on(config, tiny, tmp_path, request, capsys, with_its_run):
    flags = [config, *tiny, "--arms=mlp", "--seeds=1", "--max_iters=200", "--eval_interval=20"]
    victim = start("study.py", *flags, f"--out_dir={tmp_path}", start_new_session=True)
    run(train, *flags[:-4], *flags[-2:], "--arm=mlp", f"--out_dir={tmp_path / 'whole'}")
    while not (tmp_path / "mlp-seed1/ckpt.pt").exists():
        assert victim.poll() is None, victim.communicate()
        time.sleep(0.005)
    (os.killpg if with_its_run else os.kill)(victim.pid, signal.SIGKILL)
    victim.communicate()

    launched = request.getfixturevalue("launched")
    run(study, *flags, f"--out_dir={tmp_path}")
    assert [command["init_from"] for command in launched] == ["resume"] * with_its_run
    assert rows_of(capsys.readouterr().out, "mlp")[1][3] == "unknown"  # process s
    assert same_weights(tmp_path / "mlp-seed1", tmp_path / "whole")


@pytest.mark.slow
def test_add_your_own_ffn(tiny, tmp_path):
    page = (ROOT / "docs/add_your_own_ffn.md").read_text(encoding="utf-8")
    layer, entry, question = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    for path in ROOT.glob("*.py"):
        shutil.copy(path, tmp_path)
    for folder in ("config", "lab"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    (tmp_path / "squashed.py").write_text(question, encoding="utf-8")
    model = tmp_path / "model_triplu.py"
    above, line, below = re.split(r"(?m)(^FFNS.*\n)", model.read_text(encoding="utf-8"))
    model.write_text(above + layer + line + entry.splitlines()[1] + below, encoding="utf-8")

    run(train, "quickstart.py", *tiny, "--arm=swiglu", f"--out_dir={tmp_path / 'unedited'}")
    out = python("study.py", "squashed.py", *tiny, "--seeds=1", "--jobs=2", cwd=tmp_path)
    assert re.fullmatch(r"[+-]0\.\d{4}", rows_of(out, "squashed")[0][3])
    # The baseline trains as it did before the edit, yet the new model file makes it another run.
    folders = tmp_path / "unedited", tmp_path / "out/squashed/swiglu-seed1"
    assert same_weights(*folders)
    assert len({json.loads((f / "result.json").read_text())["identity"] for f in folders}) == 2
