"""Read claims.toml, and retest the claims that take more than comparing two arms' losses."""

import re
import tomllib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from scripts.evidence import (
    ARTICLE_NOISE,
    FAILS,
    HOLDS,
    NOT_RUN,
    Finding,
    Score,
    Study,
    level,
    lower,
    no_worse,
    step_cost,
)


@dataclass(frozen=True)
class Claim:
    """An entry of claims.toml, which explains the fields."""

    text: str
    reported: str
    studies: Sequence[str]
    on_stories: Sequence[str] = ()
    compare: Sequence[str] = ()
    about: Sequence[str] = ()
    equal_time: bool = False
    function: str = ""
    tolerance: float = ARTICLE_NOISE

    def measure(self, *studies: Study) -> list[Finding]:
        if self.function:
            return globals()[self.function](*studies)

        def score(side: str, rival: str) -> Score:
            place, *probed = side.split(" | ")
            name, _, arm = place.rpartition("/")
            study = studies[self.studies.index(name) if name else 0]
            if probed:
                probe, row = probed
                return study.probe(probe, arm, row)
            if self.equal_time:  # the slower arm is cut short, before its schedule has ended
                return study.loss_after(arm, min(step_cost(rival) / step_cost(arm), 1))
            return study[arm]

        is_level = partial(level, tolerance=self.tolerance)
        tests: dict[str, Callable[..., Finding]] = {"<": lower, "=": is_level, "<=": no_worse}
        parsed = (re.split(" (<|=|<=) ", line) for line in self.compare)
        findings = [tests[sign](score(a, b), score(b, a)) for a, sign, b in parsed]
        subjects = self.about or [finding.subject for finding in findings]
        return [finding.about(name) for finding, name in zip(findings, subjects, strict=True)]


def _read() -> dict[str, Any]:
    return tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))


def load_claims() -> dict[str, list[Claim]]:
    tables = _read()
    del tables["names"]
    return {name: [Claim(**entry) for entry in entries] for name, entries in tables.items()}


def in_words(subject: str) -> str:
    """Replace the arms' short names by ones that a reader can understand."""
    names = _read()["names"]
    return re.sub(r"\w+", lambda word: names.get(word[0], word[0]), subject)


# ---- TriPLU, section 5 ----

_DEGREES = ["swiglu", "degree2", "triplu", "degree4"]


def on_both_splits(study: Study) -> list[Finding]:
    return [
        lower(study.loss("triplu", split), study.loss("swiglu", split)).about(split)
        for split in ("val", "heldout")
    ]


def gains_on_likely_pairs(study: Study) -> list[Finding]:
    def gap(label: str, name: str) -> Score:
        ours, theirs = (study.probe("pmi", arm, label) for arm in ("triplu", "swiglu"))
        return (ours - theirs).named(name)

    top = gap("bin 5", "highest")
    return [lower(top, gap("unseen", "unseen")), lower(top, gap("bin 1", "lowest"))]


def degrades(study: Study) -> list[Finding]:
    pairs = [
        (study[arm].named(f"{arm} best"), study.loss(arm, final=True).named("final"))
        for arm in ("triplu", "triplu_normed")
    ]
    if all(best.by_seed == final.by_seed for best, final in pairs):
        return [Finding("Every run was still improving", NOT_RUN)]
    return [lower(*pair) for pair in pairs]


def alone_at_the_target(study: Study) -> list[Finding]:
    losses = {arm: study[arm].by_seed.values() for arm in _DEGREES}
    lowest = min(min(by_seed) for by_seed in losses.values())
    if lowest > 1.08:
        return [Finding(f"No run got below {lowest:.3f}", NOT_RUN)]
    always = [arm for arm in losses if max(losses[arm]) <= 1.08]
    text = f"In every seed: {', '.join(always) or 'none'}"
    return [Finding(text, HOLDS if always == ["triplu"] else FAILS)]


def most_right_answers(study: Study) -> list[Finding]:
    def wrong(arm: str) -> Score:
        right = study.probe("arithmetic", arm, "all").by_seed
        return Score(arm, {seed: 1 - right[seed] / 100 for seed in right})

    return [lower(wrong("degree4"), wrong(arm)) for arm in _DEGREES if arm != "degree4"]


# ---- The n-gon article's tiny model ----


def mixed_precision(study: Study) -> list[Finding]:
    mixed = study.probe("round", "cube", "3 bits: FFN weights, input projections at 8")
    uniform = study.probe("round", "swiglu", "3 bits: FFN weights")
    return [lower(study["cube"] + mixed, study["swiglu"] + uniform)]


def uniform_precision(study: Study) -> list[Finding]:
    def cost(plan: str) -> Score:
        label = f"output projections, centre to edge in thirds: {plan}"
        return study.probe("round", "hexconv", label).named(plan.replace(", ", "/"))

    return [no_worse(cost("3, 3, 3"), cost(plan)) for plan in ("4, 3, 2", "2, 3, 4")]


def _outer_and_random(study: Study, arm: str) -> tuple[Score, Score]:
    label = "outer rings dropped: 1"
    return study.probe("trim", arm, label), study.probe("trim", arm, label, number=1)


def outer_ring_is_cheap(study: Study) -> list[Finding]:
    return [lower(*_outer_and_random(study, "hexconv"))]


def rings_have_no_order(study: Study) -> list[Finding]:
    return [level(*_outer_and_random(study, "wrap"))]


def ring_dropout_helps(study: Study) -> list[Finding]:
    def trimmed(arm: str, rings: int) -> Score:
        return study[arm] + study.probe("trim", arm, f"outer rings dropped: {rings}")

    findings = [
        lower(trimmed("ring_dropout", n), trimmed("hexconv", n)).about(f"trimmed by {n}")
        for n in (1, 2, 3)
    ]
    return [*findings, no_worse(study["ring_dropout"], study["hexconv"]).about("whole")]


# ---- The n-gon article's twelve lessons ----


def tricks_switch_off(study: Study) -> list[Finding]:
    def cost(arm: str) -> Score:
        return study.probe("ablate", arm, "FFN off in block 1, 2").named(f"rise of {arm}")

    return [
        finding
        for arm in ("offset", "staircase")
        for finding in (lower(cost(arm), cost("matrix")), lower(study["matrix_late"], study[arm]))
    ]


def gains_stay_small(study: Study) -> list[Finding]:
    gains = [study.probe("ablate", "gain", f"gain in block {n}") for n in (1, 2)]
    largest = max(abs(gain) for score in gains for gain in score.by_seed.values())
    return [Finding(f"The largest gain is {largest:.3f}", HOLDS if largest <= 0.11 else FAILS)]


def ignored_and_worse(local: Study, probed: Study) -> list[Finding]:
    whole = probed["arms_four_states"]
    rise = probed.probe("ablate", "arms_four_states", "FFN off in block 1, 2")
    ignored = no_worse(whole + rise, whole).about("early FFNs off")
    return [ignored, lower(local["local_late"], local["arms_four_states"])]


def one_bit(study: Study) -> list[Finding]:
    rises = [study[f"{arm}_one_bit"] - study[arm] for arm in ("matrix_late", "transformer")]
    matches = no_worse(study["matrix_late_one_bit"], study["transformer"])
    return [matches.about("loss"), lower(*rises).about("rise")]
