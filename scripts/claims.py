"""Read claims.toml, and retest the claims that take more than comparing two arms' losses."""

import tomllib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from scripts.evidence import (
    FAILS,
    HOLDS,
    NOT_RUN,
    PAGE_NOISE,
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
    compare: Sequence[str] = ()
    function: str = ""
    tolerance: float = PAGE_NOISE

    def measure(self, *studies: Study) -> list[Finding]:
        if self.function:
            return globals()[self.function](*studies)
        (study,) = studies
        is_level = partial(level, tolerance=self.tolerance)
        tests: dict[str, Callable[..., Finding]] = {"<": lower, "=": is_level, "<=": no_worse}
        return [tests[sign](study[a], study[b]) for a, sign, b in map(str.split, self.compare)]


def load_claims() -> dict[str, list[Claim]]:
    tables = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
    return {name: [Claim(**entry) for entry in entries] for name, entries in tables.items()}


# ---- TriPLU, section 5 ----

_DEGREES = ["swiglu", "degree2", "triplu", "degree4"]


def on_both_splits(study: Study) -> list[Finding]:
    heldout = [study.loss(arm, "heldout").named(f"heldout {arm}") for arm in ("triplu", "swiglu")]
    return [lower(study["triplu"], study["swiglu"]), lower(*heldout)]


def at_the_better_rate(*studies: Study) -> list[Finding]:
    def best(arm: str) -> Score:
        return min((study[arm] for study in studies), key=lambda s: sum(s.by_seed.values()))

    return [lower(best("triplu"), best("swiglu"))]


def gains_on_likely_pairs(study: Study) -> list[Finding]:
    def gap(label: str, name: str) -> Score:
        ours, theirs = (study.probe("pmi", arm, label) for arm in ("triplu", "swiglu"))
        return (ours - theirs).named(name)

    top = gap("bin 5", "gap in the top bin")
    return [lower(top, gap("unseen", "on unseen")), lower(top, gap("bin 1", "in the lowest"))]


def degrades(study: Study) -> list[Finding]:
    pairs = [
        (study[arm].named(f"{arm} best"), study.loss(arm, final=True).named("final"))
        for arm in ("triplu", "triplu_normed")
    ]
    if all(best.by_seed == final.by_seed for best, final in pairs):
        return [Finding("Too short to tell: every run was still improving", NOT_RUN)]
    return [lower(*pair) for pair in pairs]


def alone_at_the_target(study: Study) -> list[Finding]:
    losses = {arm: study[arm].by_seed.values() for arm in _DEGREES}
    if (lowest := min(map(min, losses.values()))) > 1.08:
        return [Finding(f"Too short to tell: the lowest loss of any run is {lowest:.3f}", NOT_RUN)]
    always = [arm for arm in losses if max(losses[arm]) <= 1.08]
    text = f"In every seed: {', '.join(always) or 'none'}"
    return [Finding(text, HOLDS if always == ["triplu"] else FAILS)]


def most_right_answers(study: Study) -> list[Finding]:
    def wrong(arm: str) -> Score:
        right = study.probe("arithmetic", arm, "all").by_seed
        return Score(f"{arm} wrong", {seed: 1 - right[seed] / 100 for seed in right})

    return [lower(wrong("degree4"), wrong(arm)) for arm in _DEGREES if arm != "degree4"]


# ---- The page's tiny model ----


def _rounding(study: Study, arm: str, how: str = "3 bits: FFN weights") -> Score:
    return study.probe("round", arm, how)


def rounds_better(study: Study) -> list[Finding]:
    swiglu = _rounding(study, "swiglu")
    return [lower(swiglu, _rounding(study, arm)) for arm in ("triangle", "cube")]


def input_projection_is_weak(study: Study) -> list[Finding]:
    parts = "own weights", "input projections"
    return [lower(*(_rounding(study, "cube", f"3 bits: {part}").named(part) for part in parts))]


def mixed_precision(study: Study) -> list[Finding]:
    mixed = _rounding(study, "cube", "3 bits: FFN weights, input projections at 8")
    return [lower(study["cube"] + mixed, study["swiglu"] + _rounding(study, "swiglu"))]


def uniform_precision(study: Study) -> list[Finding]:
    def cost(plan: str) -> Score:
        label = f"output projections, centre to edge in thirds: {plan}"
        return _rounding(study, "hexconv", label).named(f"{plan} bits")

    return [no_worse(cost("3, 3, 3"), cost(plan)) for plan in ("4, 3, 2", "2, 3, 4")]


def _outer_and_random(study: Study, arm: str) -> tuple[Score, Score]:
    outer, random = (study.probe("trim", arm, "outer rings dropped: 1", n) for n in (0, 1))
    return outer.named("outer ring"), random.named("as many at random")


def outer_ring_is_cheap(study: Study) -> list[Finding]:
    return [lower(*_outer_and_random(study, "hexconv"))]


def rings_have_no_order(study: Study) -> list[Finding]:
    return [level(*_outer_and_random(study, "wrap"))]


def ring_dropout_helps(study: Study) -> list[Finding]:
    def trimmed(arm: str, rings: int) -> Score:
        loss = study[arm] + study.probe("trim", arm, f"outer rings dropped: {rings}")
        return loss.named(f"{arm} less {rings} of 10 rings")

    findings = [lower(trimmed("ring_dropout", n), trimmed("hexconv", n)) for n in (1, 2, 3)]
    return [*findings, no_worse(study["ring_dropout"], study["hexconv"])]


# ---- The page's twelve stand-outs ----


def tricks_switch_off(study: Study) -> list[Finding]:
    def cost(arm: str) -> Score:
        return study.probe("ablate", arm, "FFN off in block 1, 2").named(f"{arm}'s early FFNs off")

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
    whole = probed["arms_four_states"].named("with them")
    rise = probed.probe("ablate", "arms_four_states", "FFN off in block 1, 2")
    ignored = no_worse((whole + rise).named("arms_four_states without its early FFNs"), whole)
    return [ignored, lower(local["local_late"], local["arms_four_states"])]


def _disturbed(study: Study, *arms: str) -> list[Finding]:
    rows = [("noise", "20% of values", "dropped values"), ("round", "3 bits: all", "3-bit weights")]
    return [
        lower(first.named(f"rise with {name}: {first.name}"), second)
        for probe, label, name in rows
        for first, second in [[study.probe(probe, arm, label) for arm in arms]]
    ]


def sturdier_than_transformer(study: Study) -> list[Finding]:
    return _disturbed(study, "triangle_open", "transformer")


def sturdier_than_gelu(study: Study) -> list[Finding]:
    return _disturbed(study, "triangle_open", "gelu_late")


def short_run_misleads(short: Study, long: Study) -> list[Finding]:
    return [
        lower(short["triangle_open"], short["triangle_wrap"]),
        lower(long["triangle_wrap"], long["triangle_open"]),
    ]


def narrow_needs_the_product(study: Study, control: Study) -> list[Finding]:
    return [lower(study[arm], control["mlp_narrow"]) for arm in ("matrix_narrow", "transformer")]


def one_bit(study: Study) -> list[Finding]:
    costs = [
        (study[f"{arm}_one_bit"] - study[arm]).named(f"{arm}'s rise")
        for arm in ("matrix_late", "transformer")
    ]
    return [no_worse(study["matrix_late_one_bit"], study["transformer"]), lower(*costs)]


def _at_equal_time(study: Study, *arms: str) -> list[Score]:
    """When the quickest arm ends. The others are cut short, before their rate has fully decayed."""
    quickest = min(map(step_cost, arms))
    return [study.loss_after(arm, quickest / step_cost(arm)) for arm in arms]


def behind_per_second(study: Study) -> list[Finding]:
    return [lower(*_at_equal_time(study, "transformer", "matrix_late"))]


def ahead_per_second(study: Study) -> list[Finding]:
    return [lower(*_at_equal_time(study, "matrix_late", "transformer"))]


def triangle_keeps_up(study: Study) -> list[Finding]:
    return [no_worse(*_at_equal_time(study, "triangle_wrap", "transformer"))]
