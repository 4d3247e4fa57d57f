import csv
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import threading
import time
from functools import cache
from types import SimpleNamespace
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest
from commands import metrics_in, posix_only, refusal, run, same_weights, start
from filelock import FileLock

from nanopoly import code_hashes, prepare, study, train
from nanopoly.build import build_model
from nanopoly.configurator import load_config
from nanopoly.files import load_json, save_json
from nanopoly.lab.study import folder
from nanopoly.lab.study.plan import multiplications_per_token, next_value
from nanopoly.lab.study.plots import figure_of, plot_study
from nanopoly.lab.study.report import best_arms, format_study, verdict
from nanopoly.lab.tables import format_table
from paired import grouped_mean_and_margin, mean_and_margin


@pytest.fixture(autouse=True)
def spare_the_cpu(monkeypatch):
    """Each of these takes longer than a tiny run does, and has tests of its own."""
    monkeypatch.setattr(folder, "plot_study", lambda *args: None)
    for module in ("causality", "run"):
        monkeypatch.setattr(f"nanopoly.{module}.refuse_reading_ahead", lambda *args: None)
    imported = cache(code_hashes.imported)  # the files that it finds are still hashed each time
    monkeypatch.setattr(code_hashes, "imported", lambda files: imported(tuple(files)))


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


def made_up(arms, solo=True, target=None, parameters=1000, data="text"):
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
                | dict(parameters=parameters, multiplications=2000, data=data)
            )
    return dict(name="made up", unit="nats", target_loss=target, tuning={}, runs=runs)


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


def test_the_table_names_an_arm_with_a_start_of_its_own():
    stored = made_up({("base", 1): [2.0], ("new", 1): [1.0]})
    before = format_study(stored)
    stored["runs"][1]["own_start"] = True
    (remark,) = set(format_study(stored).splitlines()) - set(before.splitlines())
    assert remark.startswith("new ") and "own" in remark


def test_a_gap_of_rounding_errors_is_no_verdict():
    base, twin = best_arms(made_up({("base", 1): [2.0, 3.0], ("twin", 1): [2 - 1e-7, 3 - 1e-7]}))
    assert verdict(twin, base, "nats") == "within noise"


def test_one_seed_gets_no_verdict_and_shared_runs_no_times():
    text = format_study(made_up({("base", 1): [2.0], ("new", 1): [1.0]}, solo=False))
    losses, costs = rows_of(text, "new")
    assert losses[-1] == "one seed: noise unknown"
    assert costs[2] == costs[3] == costs[5] == "shared"


def test_a_stored_sweep_of_learning_rates_keeps_every_run():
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
    arms = best_arms(sweep)
    names = ["base at 2", "base at 3", "base at 1", "new at 1", "new at 2", "new at 3"]
    assert [arm.name for arm in arms] == names and verdict(arms[3], arms[0], "nats") == "worse"
    assert rows_of(format_study(sweep), "new at 3")[0][-1] == "diverged in 1 of 2 seeds"


def test_arms_with_the_very_same_losses_are_called_identical():
    text = format_study(made_up({("base", 1): [2.0, 3.0], ("twin", 1): [2.0, 3.0]}))
    assert rows_of(text, "twin")[0][-1] == "identical to the baseline" and "settle" not in text


def test_the_figure_shows_the_curves_and_the_paired_differences():
    two = made_up({("base", 1): [1.0, 3.0], ("new", 1): [0.5, 2.4]})
    by_step, by_second, gaps = figure_of(two).axes
    assert by_step.lines[0].get_xydata().tolist() == [[10, 3], [20, 2], [30, 2.5]]
    assert by_second.lines[1].get_xydata() == pytest.approx(np.c_[[2, 4, 6], [2.45, 1.45, 1.95]])
    ((mean, _, (bar,)),) = gaps.containers
    assert mean.get_xydata()[0] == pytest.approx([-0.55, 1])
    assert bar.get_segments()[0][:, 0] == pytest.approx([-0.55 - 0.6353, -0.55 + 0.6353], abs=1e-4)
    assert [text.get_text() for text in gaps.texts] == ["baseline", "within noise"]


def texts_of(labels):
    return [label.get_text() for label in labels]


def csv_in(out_dir):
    """Quoted cells come back as text, and the others as numbers."""
    with open(out_dir / "study.csv", encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file, quoting=csv.QUOTE_NONNUMERIC))


def test_the_spreadsheet_holds_numbers_and_no_formulas(tmp_path):
    losses = {"=A1": [1.0, 3.0], 'é, "b"\n': [0.5, 2.4], "\t@c": [None, 1.0], "-d": [1.0, 3.0]}
    folder.save(made_up({(name, 1): values for name, values in losses.items()}), tmp_path)
    base, new, broken, _ = rows = csv_in(tmp_path)
    assert [row["arm"] for row in rows] == ["'=A1", 'é, "b" ', "' @c", "'-d"]
    assert [new[key] for key in ("loss", "difference", "margin", "wins")] == pytest.approx(
        [1.45, -0.55, 0.6353, 2], abs=1e-4
    )
    assert base["difference"] == broken["loss"] == broken["difference"] == ""
    assert new["verdict"] == "within noise" and "entry" not in new


@pytest.mark.slow
def test_names_stay_text(tmp_path):
    name = "_a|b $\\frac{$ <i>--"  # as mathtext, it would fail to draw
    assert format_table([{"arm": f"{name}\n"}]).splitlines()[2] == r"| \_a\|b \$\\frac{\$ \<i>--  |"
    part = made_up({("$x^2$", 1): [None, None], (name, 1): [1.0, 2.0]}, solo=False)
    for stored in (part, dict(across={name: part})):
        plot_study(stored, tmp_path / "a.svg")
        assert ElementTree.parse(tmp_path / "a.svg").getroot().tag.endswith("svg")
        assert "a|b $\\frac{$" in (tmp_path / "a.svg").read_text(encoding="utf-8")


def ladder(*entries):
    """From each entry's name, parameters, data, and the losses of the arm that is not the base."""
    across = {}
    for name, parameters, data, losses in entries:
        arms = {("base", 1): [1.0, 3.0], ("new", 1): losses}
        across[name] = made_up(arms, parameters=parameters, data=data)
    return dict(name="ladder", across=across)


def test_sizes_are_drawn_against_their_parameters():
    stored = ladder(
        ("large", 9000, "text", [0.5, 2.4]),
        ("small", 1000, "text", [1.2, 3.21]),
        ("middle", 2000, "text", [None, 1.0]),
    )
    (axes,) = figure_of(stored).axes
    expected = np.array([[1000, 0.205], [2000, np.nan], [9000, -0.55]])
    assert axes.lines[-1].get_xydata() == pytest.approx(expected, nan_ok=True)
    assert axes.get_xscale() == "log" and texts_of(axes.texts) == ["diverged in 1 of 2 seeds"]
    (unclear, _, (bar,)), (clear, _, _) = axes.containers
    assert bar.get_segments()[0] == pytest.approx(np.c_[[9000, 9000], [-1.1853, 0.0853]], abs=1e-4)
    assert unclear.get_markerfacecolor() == "white" != clear.get_markerfacecolor()
    assert axes.get_ylim()[0] < -1.1853 and axes.get_ylim()[1] > 0.2685


@pytest.mark.parametrize("parameters, data", [(1000, "text"), (1100, "other text")])
def test_entries_that_are_not_sizes_are_drawn_by_name(parameters, data):
    stored = ladder(("b", parameters, data, [0.5, 2.5]), ("a", 1000, "text", [1.0, 3.5]))
    (axes,) = figure_of(stored).axes
    assert texts_of(axes.get_xticklabels()) == ["b", "a"]
    assert axes.lines[-1].get_xydata().tolist() == [[0, -0.5], [1, 0.25]]


@pytest.mark.filterwarnings("error")  # matplotlib warns of boxes, and of panels left with no room
def test_the_figure_shortens_a_long_name_and_says_when_it_lacks_a_font():
    names = ["naïve α", "三重積" * 12, "long " * 60 + "one"]
    with matplotlib.rc_context({"font.family": "DejaVu Sans"}):
        figure = figure_of(made_up({(name, 1): [1.0] for name in names}, solo=False))
        figure.draw_without_rendering()
    assert texts_of(figure.axes[-1].get_yticklabels()) == [
        "naïve α",
        "arm 2 (no font for its name)",
        "long long long…long long one",
    ]


@pytest.mark.parametrize("arm, count", [("transformer", 2.31e6), ("matrix_late", 1.77e6)])
def test_multiplications_are_counted_as_the_page_counts_them(arm, count):
    model = build_model(load_config("config/pyramid.py", arm), vocab_size=105)
    assert multiplications_per_token(model) == pytest.approx(count, rel=0.01)


@pytest.mark.parametrize(
    "values, best, expected",
    [
        ([2, 0.5, 1], 2, [4]),
        ([0.1, 0.3, 1], 0.1, [0.0333333]),
        ([0.5, 1, 2], 1, []),
        ([1], 1, []),
        ([0, 0.1], 0, []),
        ([0, 0.1], 0.1, [0.2]),
        ([0, 0.1, 1], 0.1, []),
        ([False, True], True, []),
        ([False, True, 2], False, []),
        ([False, True, 2], True, [0.5]),
        ([4, 2], None, [1]),  # every run diverged
    ],
)
def test_a_list_is_widened_beyond_its_best_end(values, best, expected):
    assert next_value([[value, 1.0 if value == best else None] for value in values]) == expected


# ---- Running ----


@pytest.fixture
def brief(tiny):
    """The flags of a run of two steps."""
    return [*tiny, "--max_iters=2", "--eval_tokens=64"]


def without(flags, *keys):
    return [flag for flag in flags if flag[2:].partition("=")[0] not in keys]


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
    config, brief, text_file, tmp_path, launched, capsys
):
    out_dir, text = tmp_path / "out", tmp_path / "text.txt"
    shutil.copy(text_file, text)
    flags = [config, *brief, f"--dataset={text}", f"--out_dir={out_dir}"]
    run(study, *flags, "--seeds=2", "--jobs=2")
    table = (out_dir / "study.md").read_text(encoding="utf-8")
    assert len(launched) == 3 and table in capsys.readouterr().out
    assert rows_of(table, "hot")[0][-1] == "diverged in 1 of 1 seeds"
    assert rows_of(table, "mlp")[1][2] == "shared"
    assert f"{metrics_in(out_dir / '..%2Fa%20b-seed2')[-1]['val_loss']:.4f}" in table
    run(train, *flags, "--arm=../a b", "--seed=2", f"--out_dir={tmp_path / 'by hand'}")
    assert same_weights(tmp_path / "by hand", out_dir / "..%2Fa%20b-seed2")

    run(study, *flags, "--seeds=2")
    assert len(launched) == 3 and (out_dir / "study.md").read_text(encoding="utf-8") == table
    one = [*flags, "--arms=mlp", "--seeds=2", "--solo"]
    run(study, *one, "--weight_decay=0")
    text.write_bytes(text.read_bytes() + b"the end")
    run(study, *one, "--weight_decay=0")
    assert [command["init_from"] for command in launched[3:]] == ["scratch", "scratch"]
    assert (out_dir / "mlp-seed2/previous-2/ckpt.pt").exists()
    assert float(rows_of((out_dir / "study.md").read_text(encoding="utf-8"), "mlp")[1][2]) > 0


def test_learning_rates_is_refused_with_its_replacement(config, brief, tmp_path, launched):
    config.write_text(config.read_text() + "\nlearning_rates = [1e-5, 1e-2]")
    assert "tune = {'learning_rate': [" in refusal(study, config, *brief, f"--out_dir={tmp_path}")


@pytest.mark.parametrize(
    "flag, cause",
    [
        ("--arms=mlp,typo", "no arm 'typo'"),
        ("--seeds=1,x", "seeds must be int"),
        ("--n_layer=2", "n_layer is 2"),
        ("--jobs=0", "above 0"),
        ("--tune={'learning_rate': [0, 1]}", "above 0"),
        ("--max_itres=3", "max_iters"),
        ("--tune={'betta2': [0.5]}", "did you mean"),
        ("--tuning_seed=1", "cannot also judge"),
        ("--split=heldout", "no heldout"),
        ("--across=48,96", "across must map"),
        ("--across={'a': 48}", "across must map"),
        ("--across={'': {}}", "across must map"),
        ("--across={'a': {'out_dir': 'b'}}", "'a' sets out_dir"),
        ("--across={'a': {'ffn': 'mlp'}}", "'mlp' sets ffn, which across"),
        ("--across={'a': {'n_emdb': 8}}", "(at the entry 'a')"),
    ],
)
def test_mistakes_show_before_any_training(config, brief, tmp_path, launched, flag, cause):
    assert cause in refusal(study, config, *brief, flag, f"--out_dir={tmp_path}")
    assert not launched


@pytest.mark.slow
def test_a_crashed_run_is_a_row_and_an_error(config, brief, tmp_path, launched, monkeypatch):
    monkeypatch.setattr(train, "get_batch", lambda *args: sys.exit("killed"))
    assert "log.txt" in refusal(study, config, *brief, "--arms=mlp", f"--out_dir={tmp_path}")
    assert "failed in 2 of 2 seeds" in (tmp_path / "study.md").read_text(encoding="utf-8")


@pytest.mark.slow
def test_arms_that_a_flag_makes_alike_get_no_verdict(config, brief, tmp_path, launched, capsys):
    run(
        study, config, *brief, "--arms=mlp,hot", "--ffn=geglu", "--seeds=1", f"--out_dir={tmp_path}"
    )
    out, err = capsys.readouterr()
    assert rows_of(out, "hot")[0][-1] == "same settings as the baseline" and "mlp and hot" in err


@pytest.mark.slow
def test_two_tokenizers_meet_in_bits_per_byte(config, brief, text_file, tmp_path, launched):
    bpe = ("--tokenizer=bpe", "--vocab_size=270", "--out_dir", tmp_path / "bpe")
    run(prepare, "--input", text_file, *bpe)
    arms = dict(char=dict(dataset=str(text_file)), bpe=dict(dataset=str(tmp_path / "bpe")))
    config.write_text(f"arms = {arms}")
    flags = [config, *without(brief, "dataset"), "--seeds=1", f"--out_dir={tmp_path}"]
    assert "different text" in refusal(study, *flags)
    for settings in (f"arms = {arms}", f"across = {arms}"):
        config.write_text(settings)
        run(study, *flags, "--eval_tokens=0")
        assert [row["unit"] for row in csv_in(tmp_path)] == ["bpb", "bpb"]
        assert csv_in(tmp_path)[1]["loss"] == metrics_in(launched[-1]["out_dir"])[-1]["val_bpb"]


@pytest.mark.slow
def test_long_names_get_folders_of_their_own(config, brief, tmp_path, launched, capsys):
    fits = "積" * 27 + "abcdef"  # with -seed1, the longest folder name that there can be
    names = [fits, fits + "g", fits + "h"]
    arms = {name: dict(weight_decay=n) for n, name in enumerate(names)}
    config.write_text(f"arms = {arms}", encoding="utf-8")
    run(study, config, *brief, "--seeds=1", f"--out_dir={tmp_path}")
    assert len({command["out_dir"] for command in launched}) == len(launched) == 3
    assert (tmp_path / f"{'%E7%A9%8D' * 27}abcdef-seed1/result.json").exists()
    assert rows_of(capsys.readouterr().out, names[2])[0][-1] == "one seed: noise unknown"


@pytest.mark.slow
def test_a_resumed_run_adds_to_its_time_if_that_is_known(config, brief, tmp_path, launched, capsys):
    flags = [config, *brief, "--arms=mlp", "--seeds=1", f"--out_dir={tmp_path}"]
    run(study, *flags)
    timing = tmp_path / "mlp-seed1/timing.json"
    for stored, shown in [(1000.0, r"1\d\d\d\.\d"), (0.0, "unknown")]:
        (tmp_path / "mlp-seed1/result.json").unlink()
        save_json(timing, load_json(timing) | dict(process_seconds=stored))
        run(study, *flags)
        out = capsys.readouterr().out
        assert "resuming from step 2" in out and re.fullmatch(shown, rows_of(out, "mlp")[-1][3])


@posix_only
@pytest.mark.slow
def test_a_killed_study_carries_on(config, brief, tmp_path, request, capsys):
    flags = [config, *brief, "--max_iters=60", "--eval_interval=20", "--arm=mlp", "--seed=1"]
    victim = start("study.py", *flags, f"--out_dir={tmp_path}", start_new_session=True)
    run(train, *flags, f"--out_dir={tmp_path / 'whole'}")
    while not (tmp_path / "mlp-seed1/ckpt.pt").exists():
        assert victim.poll() is None, victim.communicate()
        time.sleep(0.005)
    os.killpg(victim.pid, signal.SIGKILL)
    victim.communicate()

    launched = request.getfixturevalue("launched")
    run(study, *flags, f"--out_dir={tmp_path}")
    out = capsys.readouterr().out
    assert len(launched) == out.count("resuming from step") == 1
    assert rows_of(out, "mlp")[1][3] == "unknown"  # process s
    assert same_weights(tmp_path / "mlp-seed1", tmp_path / "whole")


def test_a_study_waits_for_a_run_that_outlived_the_last_one(
    config, brief, tmp_path, launched, monkeypatch
):
    flags = [config, *brief, "--arms=mlp", "--seeds=1", f"--out_dir={tmp_path}"]
    run(study, *flags)
    unfinished = (tmp_path / "mlp-seed1/result.json").rename(tmp_path / "unfinished")
    has_lock = threading.Event()

    def finish():
        with FileLock(tmp_path / "mlp-seed1/.lock"):
            has_lock.set()
            time.sleep(0.2)
            unfinished.rename(tmp_path / "mlp-seed1/result.json")

    def run_while_it_finishes(*args):
        threading.Thread(target=finish).start()
        has_lock.wait()
        real(*args)

    real = study.Runner.run
    monkeypatch.setattr(study.Runner, "run", run_while_it_finishes)
    run(study, *flags)
    assert len(launched) == 1


@pytest.mark.slow
def test_tuning_has_a_seed_of_its_own_and_widens_the_rates(brief, tmp_path, launched, capsys):
    tune = {"learning_rate": [1e-4, 2e-4], "beta1": [0.5, 0.9]}
    (tmp_path / "a.py").write_text(f"tune = {tune}\nseeds = [1]")
    flags = [*without(brief, "learning_rate"), "--solo", f"--out_dir={tmp_path}"]
    run(study, tmp_path / "a.py", *flags)
    runs = [(c["seed"], float(c["learning_rate"]), float(c["beta1"])) for c in launched]
    rates = [("0", 1e-4 * 2**n, 0.9) for n in range(6)]  # each is better than the last
    stored = load_json(tmp_path / "study.json")
    losses = dict(stored["tuning"]["beta1"]["a"])
    assert runs == [*rates, ("0", 32e-4, 0.5), ("1", 32e-4, min(losses, key=losses.get))]
    assert [run["seed"] for run in stored["runs"]] == [1]
    out, err = capsys.readouterr()
    assert rows_of(out, "a")[2][-1] == "0.0032, an end of the range"
    progress = [re.findall(r"\d+", line) for line in err.splitlines() if re.match(r"\d+ of", line)]
    assert progress[:2] == [["0", "5", "5"], ["1", "5", "4", "1"]]  # done, all, left and minutes
    assert progress[-1] == ["8", "8", "0"]


@pytest.mark.slow
@pytest.mark.parametrize("key", ["ffn.rescale", "weight_decay"])
def test_scales_and_decays_are_widened_too(key, brief, tmp_path, launched, monkeypatch):
    monkeypatch.setattr("nanopoly.lab.study.plan._MOST_WIDENINGS", 1)
    (tmp_path / "a.py").write_text(f"tune = { {key: [1, 2]} }\nseeds = [1]")
    run(study, tmp_path / "a.py", *brief, f"--out_dir={tmp_path}")
    (_, at_1), (_, at_2), (third, _) = load_json(tmp_path / "study.json")["tuning"][key]["a"]
    assert third == (0.5 if at_1 < at_2 else 4)
    if key == "ffn.rescale":
        assert json.loads(launched[2]["ffn"])["rescale"] == third


def test_a_gap_within_noise_says_how_many_seeds_would_settle_it():
    gaps, rng = [-0.03, -0.01, 0.01], np.random.default_rng(0)
    text = format_study(made_up({("base", 1): [2, 2, 2], ("new", 1): [2 + gap for gap in gaps]}))
    n = int(re.search(r"new about (\d+)", text)[1])
    studies = rng.normal(np.mean(gaps), np.std(gaps, ddof=1), (2000, n))
    margin_per_spread = mean_and_margin(studies[0])[1] / studies[0].std()
    assert 0.75 < np.mean(studies.mean(1) + margin_per_spread * studies.std(1) < 0) < 0.87


def test_a_study_can_judge_on_heldout_text_with_corrected_intervals():
    stored = made_up({("base", 1): [2.0, 2.0, 2.0], ("new", 1): [2.1, 2.1, 2.1]})
    for run_, gap in zip(stored["runs"][3:], (-0.08, -0.1, -0.12)):
        run_["best"]["heldout_loss"] = 2.1 + gap
    rules = [{}, dict(split="heldout"), dict(split="heldout", comparisons=5)]
    verdicts = [rows_of(format_study(stored | rule), "new")[0][-1] for rule in rules]
    assert verdicts == ["worse", "better", "within noise"]


def test_several_comparisons_widen_an_interval():
    values = np.arange(5.0)  # Student's t with 4 degrees has 99% within 4.604
    assert mean_and_margin(values, 5)[1] == pytest.approx(4.604 * 0.5**0.5, rel=1e-3)


def test_a_run_is_the_same_whichever_arms_are_listed(brief, tmp_path, capsys):
    config = tmp_path / "two.py"
    config.write_text("seed = 7\narms = dict(short=dict(max_iters=3), long=dict(max_iters=10**6))")
    flags = [config, *without(brief, "max_iters"), f"--out_dir={tmp_path}"]
    printed = []
    for arms in ("short", "short,long"):
        with pytest.raises(SystemExit):
            run(study, *flags, f"--arms={arms}", "--commands")
        printed.append(capsys.readouterr().out.splitlines())
    assert len(printed[1]) == 6 and set(printed[0]) < set(printed[1])
    assert re.findall(r"--seed=(\d+)", " ".join(printed[0])) == ["7", "8", "9"]


@pytest.mark.slow
@posix_only
def test_xargs_runs_the_commands_in_a_copied_folder(config, brief, tmp_path, monkeypatch, capsys):
    for name in ("here", "there"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "here")
    flags = [config, *brief, "--arms=../a b", "--seeds=1", "--out_dir=it's $HOME"]
    with pytest.raises(SystemExit):
        run(study, *flags, "--commands", "--data_dir=data")
    commands = capsys.readouterr().out
    assert len(commands.splitlines()) == 1 and not list(tmp_path.rglob("*.pt"))
    monkeypatch.chdir(tmp_path / "there")
    xargs = "tr '\\n' '\\0' | OMP_NUM_THREADS=1 xargs -0 -n 1 -P 2 sh -c"
    subprocess.run(xargs, shell=True, input=commands, text=True, check=True)
    run(study, *flags, "--commands")
    assert not capsys.readouterr().out
    run(study, *flags)
    assert rows_of(capsys.readouterr().out, "../a b")[1][2] == "shared"  # it was not run again


@pytest.mark.slow
def test_a_second_study_in_one_folder_is_refused(config, brief, tmp_path, launched):
    flags = [*brief, "--arms=mlp", "--seeds=1", f"--out_dir={tmp_path}"]
    with FileLock(tmp_path / ".study.lock"):
        assert "another study is using" in refusal(study, config, *flags)
    run(study, config, *flags)
    other = shutil.copy(config, tmp_path / "other.py")
    (tmp_path / "study.json").unlink()  # as while its runs are still on a cluster
    assert "holds the study 'my question'" in refusal(study, other, *flags)
    assert len(launched) == 1


@pytest.mark.parametrize("damage", ["null", '{"format": 1, "identity": null}'])
def test_a_damaged_result_is_named(config, brief, tmp_path, launched, damage):
    (tmp_path / "mlp-seed1").mkdir()
    (tmp_path / "mlp-seed1/result.json").write_text(damage)
    message = refusal(study, config, *brief, "--arms=mlp", f"--out_dir={tmp_path}")
    assert "result.json is damaged" in message and "move it away" in message


@pytest.mark.slow
def test_a_study_can_fine_tune(config, brief, trained, tmp_path, launched):
    config.write_text("seeds = [1]\narms = dict(slow=dict(beta1=0.5))")
    for _ in range(2):
        run(study, config, *brief, f"--init_from={trained}", f"--out_dir={tmp_path}")
    assert len(launched) == 1 and metrics_in(tmp_path / "slow-seed1")[-1]["train_loss"] < 1
    inside = f"--init_from={tmp_path / 'slow-seed1'}"
    assert "its own init_from" in refusal(study, config, *brief, inside, f"--out_dir={tmp_path}")
    assert len(launched) == 1


def test_a_requeued_command_resumes_and_leaves_a_finished_run(
    config, brief, tmp_path, capsys, monkeypatch
):
    flags = [*brief, "--max_iters=6", "--arms=mlp", "--seeds=1", f"--out_dir={tmp_path}"]
    with pytest.raises(SystemExit):
        run(study, config, *flags, "--commands")
    words = [word for word in shlex.split(capsys.readouterr().out) if word.startswith("--")]
    steps, real = [], train.get_batch

    def get_batch(tokens, step, config):
        steps.append(step)
        return sys.exit("preempted") if steps == [0, 1, 2, 3, 4] else real(tokens, step, config)

    monkeypatch.setattr(train, "get_batch", get_batch)
    refusal(train, *words)
    run(train, *words), run(train, *words)
    assert steps == [0, 1, 2, 3, 4, 4, 5] and not list(tmp_path.rglob("previous-*"))


@pytest.mark.slow
def test_a_table_keeps_every_finished_arm_or_is_set_aside(brief, tmp_path, launched):
    def arms(out_dir):
        return [(r["arm"], r["seed"]) for r in load_json(out_dir / "study.json")["runs"]]

    config = tmp_path / "three.py"
    settings = {name: dict(beta1=beta) for name, beta in zip("abc", (0.5, 0.6, 0.7))}
    config.write_text(f"seeds = [1]\narms = {settings}\ntune = dict(beta2=[0.9])")
    flags = [config, *brief, f"--out_dir={tmp_path}"]
    run(study, *flags, "--arms=a,b")
    table = (tmp_path / "study.md").read_bytes()
    run(study, *flags, "--arms=b")
    assert (tmp_path / "study.md").read_bytes() == table and len(launched) == 4
    run(study, *flags, "--arms=c")
    assert arms(tmp_path) == [("a", 1), ("b", 1), ("c", 1)]
    run(study, *flags, "--arms=b", "--seeds=2")
    assert arms(tmp_path) == [("b", 2)] and len(arms(tmp_path / "previous-1")) == 3
    assert len(csv_in(tmp_path / "previous-1")) == 3


def test_an_edit_in_the_middle_of_a_study_stops_it(brief, tmp_path, launched, monkeypatch):
    layer, real = tmp_path / "layer.py", study.Runner.run
    layer.write_text("from model_triplu import Product")
    (tmp_path / "q.py").write_text(f"ffn = {f'{layer}:Product'!r}\ntune = dict(beta2=[0.9])")
    monkeypatch.setattr(
        study.Runner,
        "run",
        lambda *a: (real(*a), layer.write_text("from model_triplu import Power as Product")),
    )
    message = refusal(study, tmp_path / "q.py", *brief, "--ffn_init=own", f"--out_dir={tmp_path}")
    assert "layer.py changed while" in message and len(launched) == 1


@pytest.mark.slow
def test_tuning_compares_tokenizers_in_a_unit_that_they_share(brief, tmp_path, launched):
    words = np.random.default_rng(0).integers(0, 10**6, 300).astype(str)
    text = " ".join(np.random.default_rng(1).choice(words, 1000))
    (tmp_path / "text.txt").write_text(text)
    (tmp_path / "q.py").write_text("seeds = [1]\ntune = dict(tokenizer=['char', 'bpe'])")
    flags = f"--dataset={tmp_path / 'text.txt'}", f"--out_dir={tmp_path / 'out'}"
    run(study, tmp_path / "q.py", *brief, *flags, "--eval_tokens=0")
    stored = load_json(tmp_path / "out/study.json")
    assert stored["unit"] == "bpb"
    for tokenizer, loss in stored["tuning"]["tokenizer"]["q"]:
        assert loss == metrics_in(tmp_path / f"out/q-tokenizer={tokenizer}-seed0")[-1]["val_bpb"]


SCALED = """
"A docstring."
import importlib, pathlib, model_triplu
HERE = pathlib.Path(__file__).parent
def make(n):
    alpha = float((HERE / "alpha.txt").read_text())
    return model_triplu.Product(n, alpha=alpha, degree=importlib.import_module("by_name").DEGREE)
"""


@pytest.mark.slow
def test_only_a_real_change_retrains_and_undoing_it_brings_the_runs_back(
    brief, tmp_path, launched, monkeypatch
):
    def trains(file, text):
        """Whether the study trains anything once the file holds this text."""
        (tmp_path / file).write_text(text)
        launched.clear()
        monkeypatch.delitem(sys.modules, "by_name", raising=False)
        run(study, tmp_path / "q.py", *brief, "--ffn_init=own", f"--out_dir={tmp_path / 'out'}")
        return bool(launched)

    def forget_the_module(*args):  # a real study's runs are new processes
        monkeypatch.delitem(sys.modules, "by_name", raising=False)
        return real(*args)

    real = train.starting_point
    monkeypatch.setattr(train, "starting_point", forget_the_module)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    files = {"layer.py": SCALED, "alpha.txt": "1", "by_name.py": "DEGREE = 2"}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    assert trains("q.py", f"seeds = [1]\nffn = {str(tmp_path / 'layer.py:make')!r}")
    table = (tmp_path / "out/study.md").read_bytes()
    assert not trains("layer.py", SCALED.replace("A docstring", "Another docstring"))
    edits = {"layer.py": SCALED.replace("=alpha", "=2 * alpha"), "alpha.txt": "3"}
    for name, text in (edits | {"by_name.py": "DEGREE = 3"}).items():
        assert trains(name, text) and (tmp_path / "out/study.md").read_bytes() != table
        assert not trains(name, files[name]) and (tmp_path / "out/study.md").read_bytes() == table


# ---- Across entries ----

WIDTHS = """
seeds = [1]
arms = dict(mlp=dict(ffn="mlp"), triplu=dict(ffn="triplu"))
across = {8: dict(n_embd=8), "..": dict(n_embd=16)}
"""


@pytest.fixture
def widths(brief, tmp_path):
    """The words of a study of two arms at two widths."""
    (tmp_path / "widths.py").write_text(WIDTHS)
    return [tmp_path / "widths.py", *without(brief, "n_embd"), f"--out_dir={tmp_path / 'out'}"]


@pytest.mark.slow
def test_each_arm_meets_the_baseline_at_its_own_entry(widths, tmp_path, launched, monkeypatch):
    out_dir = tmp_path / "out"
    run(study, *widths, "--solo", "--corrected")
    assert [command["n_embd"] for command in launched] == ["8", "8", "16", "16"]
    rows = csv_in(out_dir)
    table = (out_dir / "study.md").read_text(encoding="utf-8")
    assert format_study(load_json(out_dir / "study.json")) == table
    for entry, row in [("8", rows[1]), ("..", rows[3])]:
        own = out_dir / f"at-{entry}"
        base, new = (metrics_in(own / f"{arm}-seed1")[-1]["val_loss"] for arm in ("mlp", "triplu"))
        assert (row["entry"], row["arm"], row["difference"]) == (entry, "triplu", new - base)
        assert f"{new - base:+.4f}" in rows_of(table, entry)[1]
        part = load_json(own / "study.json")
        assert part["comparisons"] == 2 and all(run["solo"] for run in part["runs"])

    def draw_the_summary(stored, *paths):
        if "across" in stored:
            plot_study(stored, *paths)

    monkeypatch.setattr(folder, "plot_study", draw_the_summary)
    (out_dir / "at-8/triplu-seed1/result.json").unlink()  # as if it had been stopped
    run(study, *widths, "--arms=triplu", "--corrected")
    assert len(launched) == 5 and (out_dir / "study.md").read_text(encoding="utf-8") == table
    assert (out_dir / "study.png").read_bytes().startswith(b"\x89PNG")
    assert b"<svg" in (out_dir / "study.svg").read_bytes()

    monkeypatch.setattr(folder, "plot_study", lambda *args: None)
    run(study, *widths, "--across={'8': {'n_embd': 8}}")
    assert len(launched) == 5 and len(csv_in(out_dir)) == 2
    assert csv_in(out_dir / "previous-1") == rows


@pytest.mark.slow
def test_commands_tune_each_entry_by_itself(widths, tmp_path, launched, capsys):
    flags = [*widths, "--arms=mlp", "--tune={'beta1': [0.5, 0.6]}"]

    def run_a_round():
        with pytest.raises(SystemExit):
            run(study, *flags, "--commands")
        commands = capsys.readouterr().out.splitlines()
        for command in commands:
            run(train, *[word for word in shlex.split(command) if word.startswith("--")])
        capsys.readouterr()
        return commands

    assert len(run_a_round()) == 4
    for winner in ("at-8/mlp-beta1=0.5-seed0", "at-../mlp-beta1=0.6-seed0"):
        result = load_json(path := tmp_path / "out" / winner / "result.json")
        save_json(path, result | dict(best=result["best"] | dict(val_loss=0.1)))
    narrow, wide = run_a_round()
    assert "--beta1=0.5" in narrow and "--beta1=0.6" in wide
    run(study, *flags)
    table = capsys.readouterr().out
    assert [rows_of(table, entry)[0][-1][:3] for entry in ("8", "..")] == ["0.5", "0.6"]
    assert not launched


def test_an_entry_that_needs_more_rounds_gets_them():
    one = SimpleNamespace(rounds=lambda: [(["a1"], 1), (["a2"], 0)])
    other = SimpleNamespace(rounds=lambda: [(["b1"], 2), (["b2"], 2), (["b3"], 0)])
    rounds = []
    study.complete([one, other], lambda *jobs_and_later: rounds.append(jobs_and_later))
    assert rounds == [(["a1", "b1"], 3), (["a2", "b2"], 2), (["b3"], 0)]


def test_a_mistake_in_the_last_entry_shows_before_any_training(widths, launched):
    assert "(at the entry 'b')" in refusal(study, *widths, "--across={'a': {}, 'b': {'n_embd': 7}}")
    assert "'8' sets n_embd, which tune" in refusal(study, *widths, "--tune={'n_embd': [8]}")
    assert not launched


def test_a_flag_overrides_the_entries_and_the_study_says_so(widths, capsys):
    with pytest.raises(SystemExit):
        run(study, *widths, "--arms=mlp", "--n_embd=12", "--commands")
    out, err = capsys.readouterr()
    assert out.count("--n_embd=12") == 2 and "mlp at 8 and mlp at .." in err
