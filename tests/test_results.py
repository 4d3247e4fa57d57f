import math
import random
import re
import statistics

import pytest
from commands import ROOT

from nanopoly.configurator import read_config_file
from nanopoly.files import save_json
from nanopoly.lab.study.report import best_arms, format_study
from paired import mean_and_margin
from scripts.claims import Claim, load_claims
from scripts.evidence import (
    FAILS,
    HOLDS,
    NOISE,
    NOT_RUN,
    Score,
    Study,
    counting,
    level,
    lower,
    no_worse,
    step_cost,
)
from scripts.write_results import CLAIMS_PAGE, RESULTS_PAGE, _cell, _filled, _table, pages

CLAIMS = [claim for table in load_claims().values() for claim in table]
RESULTS_TEXT = RESULTS_PAGE.read_text(encoding="utf-8")


def score(*values):
    return Score("arm", dict(enumerate(values)))


def store(folder, **losses):
    """A study whose arms have these best losses at seeds 1, 2, ... A word is a run's bad ending."""
    runs = [
        dict(arm=arm, seed=seed, learning_rate=1e-3)
        | dict(status=loss if isinstance(loss, str) else "finished")
        | ({} if isinstance(loss, str) else dict(best=dict(val_loss=loss, heldout_loss=loss + 1)))
        | ({} if isinstance(loss, str) else dict(history=[dict(val_loss=loss + 2)]))
        for arm in losses
        for seed, loss in enumerate(losses[arm], start=1)
    ]
    folder.mkdir(exist_ok=True)
    save_json(folder / "study.json", dict(command=["mine.py", "--x=1"], unit="nats", runs=runs))
    return Study(folder)


@pytest.mark.parametrize(
    "gaps, is_lower, is_level",
    [
        ((-0.11, -0.10, -0.09), HOLDS, FAILS),  # the interval is ± 0.025
        ((0.11, 0.10, 0.09), FAILS, FAILS),
        ((-0.03, -0.02, -0.01), NOISE, HOLDS),  # lower in every seed, and yet not shown to be
        ((-0.1, 0.0, 0.1), NOISE, NOISE),  # a mean of zero does not show a match
        ((0, 0, 0), FAILS, HOLDS),
        ((-0.06,), HOLDS, FAILS),
        ((-0.04,), NOISE, HOLDS),
        ((0.06,), FAILS, FAILS),
    ],
)
def test_verdicts(gaps, is_lower, is_level):
    a, b = score(*gaps), score(*[0] * len(gaps))
    assert (lower(a, b).verdict, level(a, b).verdict) == (is_lower, is_level)


@pytest.mark.parametrize(
    "gaps, verdict",
    [((-0.3, -0.2, -0.25), HOLDS), ((0.04,), HOLDS), ((0, 0.1, 0), NOISE), ((0.06,), FAILS)],
)
def test_no_worse_allows_any_win_and_only_a_small_loss(gaps, verdict):
    assert no_worse(score(*gaps), score(*[0] * len(gaps))).verdict == verdict


def test_a_verdict_turns_over_with_its_claim_and_ignores_what_seeds_share():
    rng, opposite, seen = random.Random(0), {HOLDS: FAILS, FAILS: HOLDS, NOISE: NOISE}, set()
    for _ in range(40):
        a, b, shared = (
            score(*(rng.gauss(centre, 0.1) for _ in range(3)))
            for centre in (rng.uniform(-1, 1), 0, 5)
        )
        seen.add(verdict := lower(a, b).verdict)
        assert lower(b, a).verdict == opposite[verdict]
        assert lower(a + shared, b + shared).verdict == verdict
    assert seen == set(opposite)


def test_a_diverged_arm_loses_whatever_its_other_seeds_did(tmp_path):
    study = store(tmp_path, wild=[0.1, "diverged", 0.1], calm=[1, 1, 1])
    assert study["wild"].by_seed[2] == math.inf
    finding = lower(study["wild"], study["calm"])
    assert (finding.text, finding.verdict) == ("wild diverged in 1 of 3", FAILS)
    assert lower(study["calm"], study["wild"]).verdict == HOLDS


def test_scores_come_from_the_right_split_row_and_seed(tmp_path):
    study = store(tmp_path, a=[1, 2])
    assert study.loss("a", "heldout").by_seed == {1: 2, 2: 3}
    assert study.loss("a", final=True).by_seed == {1: 3, 2: 4}
    columns = {
        f"out/x/a-seed{n}": {"cut, more": "9.9", "cut": f"-0.{n} (a random 18%: +{n}.5)"}
        for n in (2, 1)
    }
    command = ["trim", "--out_dir", *columns, "--blocks=1", "--save=trim.json"]
    save_json(tmp_path / "trim.json", dict(probe="trim", command=command, columns=columns))
    assert study.probe("trim", "a", "cut").by_seed == {1: -0.1, 2: -0.2}
    assert study.probe("trim", "a", "cut", 1).by_seed == {1: 1.5, 2: 2.5}
    assert study.commands == ["study.py mine.py --x=1", "probe.py trim --blocks=1"]


def test_a_probe_of_more_blocks_is_not_taken_for_the_one_asked_for(tmp_path):
    study = store(tmp_path, a=[1])
    columns = {"out/x/a-seed1": {"FFN off in block 1, 2, 3": "+2.0"}}
    save_json(tmp_path / "ablate.json", dict(probe="ablate", command=[], columns=columns))
    with pytest.raises(ValueError, match="needs one row 'FFN off in block 1, 2'"):
        study.probe("ablate", "a", "FFN off in block 1, 2")


def test_at_equal_time_only_the_slower_arm_is_cut_short(tmp_path):
    study = store(tmp_path, transformer=[1], triangle_wrap=[1])
    for run in study.stored["runs"]:
        run["history"] = [dict(step=step, val_loss=9 - step / 50) for step in (50, 100, 200)]
    assert step_cost("transformer") == 1 < step_cost("triangle_wrap") < 2
    gap = 5 - (9 - 4 / step_cost("triangle_wrap"))
    both_ways = ["transformer < triangle_wrap", "triangle_wrap < transformer"]
    findings = Claim("", "", ["x"], compare=both_ways, equal_time=True).measure(study)
    assert [float(f.text) for f in findings] == pytest.approx([gap, -gap], abs=1e-3)


def test_a_claim_compares_the_rows_of_a_probe(tmp_path):
    study = store(tmp_path, a=[1], b=[1])
    columns = {"a-seed1": {"3 bits: all": "+2.0", "2 bits": "+7.0"}, "b-seed1": {"2 bits": "+3.0"}}
    save_json(tmp_path / "round.json", dict(probe="round", command=[], columns=columns))
    compare = ["a | round | 3 bits < b | round | 2 bits", "a | round | 2 bits < b | round | 2 bits"]
    findings = Claim("", "", ["x"], compare=compare, about=["mixed", "alike"]).measure(study)
    assert [(f.subject, f.text) for f in findings] == [("mixed", "-1.000"), ("alike", "+4.000")]
    with pytest.raises(ValueError, match="shorter"):  # or the comparison that fails would be lost
        Claim("", "", ["x"], compare=compare, about=["mixed"]).measure(study)


def test_each_text_gets_the_verdict_of_its_own_study(tmp_path, monkeypatch):
    monkeypatch.setattr("scripts.write_results.RESULTS", tmp_path)
    monkeypatch.setattr("scripts.evidence.STORIES", tmp_path / "stories")
    (tmp_path / "stories").mkdir()
    store(tmp_path / "x", a=[1], b=[2])
    store(tmp_path / "stories/x", a=[3], b=[1])
    store(tmp_path / "stories/y", a=[1], b=[1])
    claims = [Claim("", "", ["x"], on_stories=names, compare=["a < b"]) for names in ([], ["y"])]
    commands = {}
    *_, same_name, other_name = _table("stand_outs", claims, commands).splitlines()
    assert same_name.endswith(f"| [{HOLDS}](x)<br>-1.000 | [{FAILS}](stories/x)<br>+2.000 |")
    assert other_name.endswith(f"| [{HOLDS}](x)<br>-1.000 | [{NOISE}](stories/y)<br>+0.000 |")
    assert commands == {
        "study.py mine.py --x=1": "x",
        "study.py mine.py --x=1 --dataset=tinystories_2mb": "stories/y",
    }


def test_a_row_has_its_weakest_verdict_and_missing_evidence_is_not_run(tmp_path, monkeypatch):
    def verdict(*compare, name="x", **fields):
        cell = _cell(Claim("", "", [name], compare=compare, **fields), [name], {})
        return cell.removeprefix("[").partition("]")[0]

    monkeypatch.setattr("scripts.write_results.RESULTS", tmp_path)
    store(tmp_path / "x", a=[1], b=[2], wrap=[1], crashed=["failed"])
    assert verdict("a < b") == verdict("a <= b") == verdict("a = b", tolerance=1.5) == HOLDS
    assert verdict("a < b", "b < a") == verdict("a = b") == verdict("b <= a") == FAILS
    assert verdict("a < b", name="absent") == NOT_RUN
    assert verdict("a < absent") == verdict("a < crashed") == NOT_RUN
    assert verdict(function="rings_have_no_order") == NOT_RUN  # it needs a probe


def test_claims_name_arms_that_their_configs_have():
    class Configured:
        def __init__(self, name):
            config = {"pyramid_early": "pyramid_map"}.get(name, name)
            self.arms = read_config_file(ROOT / f"config/{config}.py")["arms"]

        def loss(self, arm, *args, **options):
            assert arm in self.arms
            return score(1.0, 1.0)

        __getitem__ = loss_after = loss

        def probe(self, name, arm, *args, **options):
            return self.loss(arm)

    for claim in CLAIMS:
        studies = [Configured(name) for name in claim.studies]
        assert claim.measure(*studies), claim.text


def test_the_pages_are_up_to_date_and_have_a_verdict_for_every_claim():
    fresh = pages()
    for path, text in fresh.items():
        assert text == path.read_text(encoding="utf-8"), "run python -m scripts.write_results"
    verdicts = re.findall(
        rf" \| \[?({HOLDS}|{FAILS}|{NOISE}|{NOT_RUN})(?=[] ])", fresh[CLAIMS_PAGE]
    )
    assert len(verdicts) == len(CLAIMS) + len(load_claims()["stand_outs"])  # which has two texts


@pytest.mark.parametrize(
    "folder",
    ["shakespeare_final", "shakespeare_base_parts"]
    + ["league_polynorm", "league_xielu", "league_rewritten"],
)
def test_the_tables_written_by_hand_hold_the_stored_figures(folder):
    baseline, *others = best_arms(Study(ROOT / "results" / folder).stored)
    for arm in others:
        loss = statistics.mean(arm.best_losses("nats").values())
        gap, margin = mean_and_margin(arm.differences(baseline, "nats"), arm.comparisons)
        if arm.name != "triplu":  # the study of 24 seeds speaks for it
            assert f"| {loss:.3f} | {gap:+.3f} ± {margin:.3f} |" in RESULTS_TEXT


@pytest.mark.parametrize("change", [dict(compiled=True), dict(dtype="bfloat16")])
def test_a_study_says_when_its_runs_were_not_trained_alike(change):
    study = Study(ROOT / "results/race").stored
    mixed = study | dict(runs=[study["runs"][0] | change, *study["runs"][1:]])
    assert "Only some runs" in format_study(mixed) and "Only some runs" not in format_study(study)


def test_the_races_table_holds_the_stored_figures():
    race = Study(ROOT / "results/race")
    for arm in best_arms(race.stored):
        loss = statistics.mean(arm.best_losses("nats").values())
        seconds = statistics.mean(run["process_seconds"] for run in arm.runs)
        assert re.search(rf"\| {arm.name} .*\| {loss:.3f} \| {seconds:.1f} ", RESULTS_TEXT)
    assert re.search(rf"\| counting .*\| {counting(race.folder):.3f} ", RESULTS_TEXT)


@pytest.mark.parametrize("folder", ["shakespeare_best", "shakespeare_long"])
def test_the_recipes_rows_hold_the_stored_figures(folder):
    arms = best_arms(Study(ROOT / "results" / folder).stored)
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    assert f"**{statistics.mean(arms[0].best_losses('nats').values()):.3f}**" in readme
    for arm in arms:
        if arm.name == "swiglu":
            gap, margin = mean_and_margin(arm.differences(arms[0], "nats"))
            assert all(f"{gap:.3f} ± {margin:.3f}" in text for text in (readme, RESULTS_TEXT))
            continue
        loss, margin = mean_and_margin(list(arm.best_losses("nats").values()))
        seconds = statistics.mean(run["process_seconds"] for run in arm.runs if run["solo"])
        assert f"| {loss:.3f} ± {margin:.3f} | {seconds:.0f} s |" in RESULTS_TEXT


def test_only_what_is_between_a_tables_markers_is_replaced(tmp_path):
    path = tmp_path / "page.md"
    path.write_text("Before\n<!-- a -->\nstale\n<!-- /a -->\nAfter\n<!-- b -->\nProse")
    expected = "Before\n<!-- a -->\n\nnew\n\n<!-- /a -->\nAfter\n<!-- b -->\nProse"
    assert _filled(path, dict(a="new")) == expected
    for unmarked in "bc":
        with pytest.raises(ValueError, match=f"<!-- /{unmarked} -->"):
            _filled(path, {unmarked: "new"})
