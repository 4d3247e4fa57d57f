"""What the two sources claim, what they report, and the comparisons that retest each claim."""

from collections.abc import Callable
from dataclasses import dataclass

from evidence import FAILS, HOLDS, NOT_RUN, Finding, Score, Study, level, lower, no_worse, step_cost


@dataclass(frozen=True)
class Claim:
    text: str
    reported: str
    studies: str  # folders of results/, each named after its config
    measure: Callable[..., list[Finding]]  # takes those studies


# ---- TriPLU, section 5 ----

_PAPER_TIE = 0.02  # nats. Ours: half of the paper's main effect


def _on_both_splits(study: Study) -> list[Finding]:
    heldout = [study.loss(arm, "heldout").named(f"heldout {arm}") for arm in ("triplu", "swiglu")]
    return [lower(study["triplu"], study["swiglu"]), lower(*heldout)]


def _at_the_better_rate(*studies: Study) -> list[Finding]:
    def best(arm: str) -> Score:
        return min((study[arm] for study in studies), key=lambda s: sum(s.by_seed.values()))

    return [lower(best("triplu"), best("swiglu"))]


def _gains_on_likely_pairs(study: Study) -> list[Finding]:
    def gap(label: str, name: str) -> Score:
        ours, theirs = (study.probe("pmi", arm, label) for arm in ("triplu", "swiglu"))
        return (ours - theirs).named(name)

    top = gap("bin 5", "gap in the top bin")
    return [lower(top, gap("unseen", "on unseen")), lower(top, gap("bin 1", "in the lowest"))]


def _degrades(study: Study) -> list[Finding]:
    pairs = [
        (study[arm].named(f"{arm} best"), study.loss(arm, final=True).named("final"))
        for arm in ("triplu", "triplu_normed")
    ]
    if all(best.by_seed == final.by_seed for best, final in pairs):
        return [Finding("Too short to tell: every run was still improving", NOT_RUN)]
    return [lower(*pair) for pair in pairs]


def _alone_at_the_target(study: Study) -> list[Finding]:
    losses = {arm: study[arm].by_seed.values() for arm in _DEGREES}
    if (lowest := min(map(min, losses.values()))) > 1.08:
        return [Finding(f"Too short to tell: the lowest loss of any run is {lowest:.3f}", NOT_RUN)]
    always = [arm for arm in losses if max(losses[arm]) <= 1.08]
    text = f"In every seed: {', '.join(always) or 'none'}"
    return [Finding(text, HOLDS if always == ["triplu"] else FAILS)]


def _most_right_answers(study: Study) -> list[Finding]:
    def wrong(arm: str) -> Score:
        right = study.probe("arithmetic", arm, "all").by_seed
        return Score(f"{arm} wrong", {seed: 1 - right[seed] / 100 for seed in right})

    return [lower(wrong("degree4"), wrong(arm)) for arm in _DEGREES if arm != "degree4"]


_DEGREES = ["swiglu", "degree2", "triplu", "degree4"]
_OTHER_PRODUCTS = ["log_power", "hard_sign", "integer_power", "attention_product"]
_PAPER = [
    Claim(
        "5.1 TriPLU beats SwiGLU by characters",
        "1.0637 vs 1.1017, lower in 3 of 3",
        "triplu_char",
        lambda s: [lower(s["triplu"], s["swiglu"])],
    ),
    Claim(
        "Our control: by characters, it still does with each layer at the best of five rates",
        "Not tested",
        "triplu_best_rates",
        lambda s: [lower(s["triplu"], s["swiglu"]), lower(s["triplu"], s["swiglu_scaled"])],
    ),
    Claim(
        "5.3 With Byte-BPE it lowers validation and heldout bits per byte on TinyStories",
        "A modest gain",
        "triplu_bpe_cpu",
        _on_both_splits,
    ),
    Claim("5.3 The same on WikiText-2", "A modest gain", "triplu_wikitext_cpu", _on_both_splits),
    Claim(
        "Our control: with Byte-BPE on TinyStories, it wins with each at the better of two rates",
        "Not tested",
        "triplu_bpe_cpu triplu_norm_cpu",
        _at_the_better_rate,
    ),
    Claim(
        "5.4 It gains more on high-PMI pairs than on unseen or low-PMI ones: TinyStories, in nats",
        "A direction only",
        "triplu_bpe_cpu",
        _gains_on_likely_pairs,
    ),
    Claim(
        "5.4 The same on WikiText-2",
        "A direction only",
        "triplu_wikitext_cpu",
        _gains_on_likely_pairs,
    ),
    Claim(
        "5.5 At a hot rate the normalised product has the best checkpoint (ours was barely hot)",
        "Best of all arms",
        "triplu_norm_cpu",
        lambda s: [lower(s["triplu_normed"], s[arm]) for arm in ("triplu", "swiglu")],
    ),
    Claim(
        "5.5 At a hot rate the final score is worse than the best",
        "Final 2.0337 to 2.1363",
        "triplu_norm_cpu",
        _degrades,
    ),
    Claim(
        "5.6 TriPLU leads at every depth from 1 to 8",
        "By a gap with no steady trend",
        "triplu_depth",
        lambda s: [lower(s[f"triplu_{n}"], s[f"swiglu_{n}"]) for n in range(1, 9)],
    ),
    Claim(
        "5.6 Only TriPLU reaches 1.08 in every seed",
        "After an unstated number of steps",
        "triplu_char",
        _alone_at_the_target,
    ),
    Claim(
        "5.6 A scaled gated product beats SwiGLU, and is level with TriPLU",
        "TriPLU ahead by about the seed noise",
        "triplu_gated",
        lambda s: [
            lower(s["triple_swiglu_scaled"], s["swiglu"]),
            level(s["triple_swiglu_scaled"], s["triplu"], _PAPER_TIE),
        ],
    ),
    Claim(
        "5.6 On arithmetic, degree 4 has the lowest loss, then TriPLU",
        "That order, TriPLU among the pure products",
        "triplu_arithmetic",
        lambda s: [
            lower(s["degree4"], s["swiglu"]),
            lower(s["degree4"], s["triplu"]),
            lower(s["triplu"], s["degree2"]),
        ],
    ),
    Claim(
        "5.6 On arithmetic, degree 4 has the best exact match",
        "Best of all arms",
        "triplu_arithmetic",
        _most_right_answers,
    ),
    Claim(
        "5.6 Degree 3 beats degree 4",
        "1.0637 vs 1.0780",
        "triplu_char",
        lambda s: [lower(s["triplu"], s["degree4"])],
    ),
    Claim(
        "5.6 Degree 2 is level with SwiGLU",
        "1.1026 vs 1.1017",
        "triplu_char",
        lambda s: [level(s["degree2"], s["swiglu"], _PAPER_TIE)],
    ),
    Claim(
        "From section 3: power units and a product in attention do worse than TriPLU",
        "Weaker, and harder to optimise",
        "triplu_negative",
        lambda s: [lower(s["triplu"], s[arm]) for arm in _OTHER_PRODUCTS],
    ),
]


# ---- The page's tiny model ----


def _beats_the_mlp(layer: str, arm: str, reported: str) -> Claim:
    return Claim(f"{layer} beats the MLP", reported, "shapes", lambda s: [lower(s[arm], s["mlp"])])


def _rounding(study: Study, arm: str, how: str = "3 bits: FFN weights") -> Score:
    return study.probe("round", arm, how)


def _part_rounded(study: Study, part: str) -> Score:
    return _rounding(study, "cube", f"3 bits: {part}").named(part)


def _mixed_precision(study: Study) -> list[Finding]:
    mixed = _rounding(study, "cube", "3 bits: FFN weights, input projections at 8")
    return [lower(study["cube"] + mixed, study["swiglu"] + _rounding(study, "swiglu"))]


def _uniform_precision(study: Study) -> list[Finding]:
    def cost(plan: str) -> Score:
        label = f"output projections, centre to edge in thirds: {plan}"
        return _rounding(study, "hexconv", label).named(f"{plan} bits")

    return [no_worse(cost("3, 3, 3"), cost(plan)) for plan in ("4, 3, 2", "2, 3, 4")]


def _outer_and_random(study: Study, arm: str) -> tuple[Score, Score]:
    outer, random = (study.probe("trim", arm, "outer rings dropped: 1", n) for n in (0, 1))
    return outer.named("outer ring"), random.named("as many at random")


def _trimmed(study: Study, arm: str, rings: int) -> Score:
    loss = study[arm] + study.probe("trim", arm, f"outer rings dropped: {rings}")
    return loss.named(f"{arm} less {rings} of 10 rings")


_TINY = [
    _beats_the_mlp("SwiGLU", "swiglu", "3.325 vs 3.389"),
    _beats_the_mlp("The bilinear layer", "bilinear", "3.301 vs 3.389"),
    _beats_the_mlp("The triangle", "triangle", "3.374 vs 3.389"),
    _beats_the_mlp("The one-sweep triangle", "triangle_one_sweep", "3.344 vs 3.389"),
    _beats_the_mlp("The cube", "cube", "3.350 vs 3.389"),
    _beats_the_mlp("Left open: the tetrahedron", "tetrahedron", "A tie at 500 steps"),
    _beats_the_mlp("The hexagonal convolution", "hexconv", "3.324 vs 3.389"),
    _beats_the_mlp("The wrapped hexagonal convolution", "hexconv_wrap", "3.289 vs 3.389"),
    Claim(
        "SwiGLU beats the triangle and the cube",
        "3.325 vs 3.374 and 3.350",
        "shapes",
        lambda s: [lower(s["swiglu"], s[arm]) for arm in ("triangle", "cube")],
    ),
    Claim(
        "One sweep beats three at equal weights",
        "3.344 vs 3.374",
        "shapes",
        lambda s: [lower(s["triangle_one_sweep"], s["triangle"])],
    ),
    Claim(
        "The cube beats the triangle",
        "3.350 vs 3.374",
        "shapes",
        lambda s: [lower(s["cube"], s["triangle"])],
    ),
    Claim(
        "Wrapping makes no difference to the triangle",
        "3.510 vs 3.538 at 1,000 steps",
        "shapes",
        lambda s: [level(s["triangle_wrap"], s["triangle"])],
    ),
    Claim(
        "Turning the hexagon's centre down changes little, then hurts",
        "3.324 vs 3.330 and 3.392",
        "shapes_hexagons",
        lambda s: [level(s["hexconv"], s["fan_in_half"]), lower(s["hexconv"], s["fan_in_one"])],
    ),
    Claim(
        "Rounding the FFNs to 3 bits costs SwiGLU less than the triangle and the cube",
        "Slightly less",
        "shapes_rounding",
        lambda s: [lower(_rounding(s, "swiglu"), _rounding(s, a)) for a in ("triangle", "cube")],
    ),
    Claim(
        "The cube's weak point under rounding is its input projection",
        "Its own weights are robust",
        "shapes_rounding",
        lambda s: [lower(*(_part_rounded(s, p) for p in ("own weights", "input projections")))],
    ),
    Claim(
        "With its input projection kept at 8 bits, the 3-bit cube beats 3-bit SwiGLU of like size",
        "3.530 vs 3.602",
        "shapes_rounding",
        _mixed_precision,
    ),
    Claim(
        "More bits at the hexagon's centre, or at its edge, do not help",
        "Rises of 0.18 vs 0.34 and 0.49",
        "shapes_rounding",
        _uniform_precision,
    ),
    Claim(
        "The open hexagon's outer ring is cheap to trim",
        "Rises of 0.08 vs 0.23",
        "shapes_hexagons",
        lambda s: [lower(*_outer_and_random(s, "hexconv"))],
    ),
    Claim(
        "The wrapped hexagon has no such order",
        "Equal rises",
        "shapes_hexagons",
        lambda s: [level(*_outer_and_random(s, "wrap"))],
    ),
    Claim(
        "Left open: ring dropout gives a better trimmed model, and as good a whole one",
        "Not tested",
        "shapes_hexagons",
        lambda s: [
            *(lower(_trimmed(s, "ring_dropout", n), _trimmed(s, "hexconv", n)) for n in (1, 2, 3)),
            no_worse(s["ring_dropout"], s["hexconv"]),
        ],
    ),
]


# ---- The page's twelve stand-outs ----


def _tricks_switch_off(study: Study) -> list[Finding]:
    def cost(arm: str) -> Score:
        return study.probe("ablate", arm, "FFN off in block 1, 2").named(f"{arm}'s early FFNs off")

    return [
        finding
        for arm in ("offset", "staircase")
        for finding in (lower(cost(arm), cost("matrix")), lower(study["matrix_late"], study[arm]))
    ]


def _gains_stay_small(study: Study) -> list[Finding]:
    gains = [study.probe("ablate", "gain", f"gain in block {n}") for n in (1, 2)]
    largest = max(abs(gain) for score in gains for gain in score.by_seed.values())
    return [Finding(f"The largest gain is {largest:.3f}", HOLDS if largest <= 0.11 else FAILS)]


def _ignored_and_worse(local: Study, probed: Study) -> list[Finding]:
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


def _one_bit(study: Study) -> list[Finding]:
    costs = [
        (study[f"{arm}_one_bit"] - study[arm]).named(f"{arm}'s rise")
        for arm in ("matrix_late", "transformer")
    ]
    return [no_worse(study["matrix_late_one_bit"], study["transformer"]), lower(*costs)]


def _at_equal_time(study: Study, *arms: str) -> list[Score]:
    """When the quickest arm ends. The others are cut short, before their rate has fully decayed."""
    quickest = min(map(step_cost, arms))
    return [study.loss_after(arm, quickest / step_cost(arm)) for arm in arms]


_STAND_OUTS = [
    Claim(
        "1. Offsets and staircases work by switching a layer off, and removing it does better",
        "3.220 vs 3.258",
        "pyramid_map",
        _tricks_switch_off,
    ),
    Claim(
        "2. The matrix product helps late and hurts early",
        "By 0.10 and 0.26",
        "pyramid_map",
        lambda s: [lower(s["matrix_late"], s[arm]) for arm in ("gelu_late", "matrix")],
    ),
    Claim(
        "3. A gain that starts at zero stays near it",
        "0.03 for this layer, and at most 0.11 for any",
        "pyramid_map",
        _gains_stay_small,
    ),
    Claim(
        "4. With one-bit weights the matrix model matches the full transformer, and loses less",
        "3.361 vs 3.350",
        "pyramid_map",
        _one_bit,
    ),
    Claim(
        "5. The best pyramid is ahead per step",
        "By 0.16 at 1,000 steps",
        "pyramid_map",
        lambda s: [lower(s["gain"], s["transformer"])],
    ),
    Claim(
        "5. It is behind per second (ours: no early FFNs, at 1,000 steps; for 4,000, see below)",
        "By 0.12 after 100 s, or 1,250 of its steps",
        "pyramid_map",
        lambda s: [lower(*_at_equal_time(s, "transformer", "matrix_late"))],
    ),
    Claim(
        "6. A fixed share of the products costs almost nothing, and a random share much",
        "Fixed: 0.035 and 0.036. Random: worst of all",
        "pyramid_map",
        lambda s: [
            no_worse(s["local_late"], s["matrix_late"]),
            no_worse(s["queens_fixed"], s["matrix"]),
            lower(s["queens_fixed"], s["queens_random"]),
        ],
    ),
    Claim(
        "7. Ignoring a layer is worse than never having it",
        "Switching it off costs 0.01 to 0.04, yet the model trails by 0.13 to 0.17",
        "pyramid_local pyramid_probes",
        _ignored_and_worse,
    ),
    Claim(
        "8. Skipping a sweep hurts, and uneven strengths hurt less",
        "By 0.10 to 0.13, and half that",
        "pyramid_sweeps",
        lambda s: [
            lower(s["wrap"], s["wrap_2of3"]),
            lower(s["wrap"], s["wrap_uneven"]),
            lower(s["wrap_uneven"], s["wrap_2of3"]),
        ],
    ),
    Claim(
        "8. Skipping a sweep hurts, in our shorter run",
        "By 0.102",
        "pyramid_map",
        lambda s: [lower(s["triangle_wrap"], s["triangle_2of3"])],
    ),
    Claim(
        "9. Uniform beats centred: the triangle",
        "2.739 vs 2.778",
        "pyramid",
        lambda s: [lower(s["triangle_wrap"], s["triangle_open"])],
    ),
    Claim(
        "9. Uniform beats centred: the hexagon, in the tiny model",
        "3.289 vs 3.324, 3.330 and 3.392",
        "shapes_hexagons",
        lambda s: [lower(s["wrap"], s[arm]) for arm in ("hexconv", "fan_in_half", "fan_in_one")],
    ),
    Claim(
        "9. At 1,000 steps it is the reverse: the open triangle beats the even window",
        "By 0.08",
        "pyramid_map",
        lambda s: [lower(s["triangle_open"], s["triangle_window"])],
    ),
    Claim(
        "10. A fourth direction does not help",
        "Square 2.754, triangle 2.739, transformer 2.726",
        "pyramid_sweeps",
        lambda s: [lower(s["transformer"], s["square"]), no_worse(s["wrap"], s["square"])],
    ),
    Claim(
        "10. The same, in our shorter run",
        "At 4,000 steps only",
        "pyramid_map",
        lambda s: [
            lower(s["transformer"], s["square"]),
            no_worse(s["triangle_wrap"], s["square"]),
        ],
    ),
    Claim(
        "11. The example of a misleading short run: open leads at 1,000 steps, wrapped at 4,000",
        "By 0.034, then 0.039",
        "pyramid_map pyramid",
        lambda short, long: [
            lower(short["triangle_open"], short["triangle_wrap"]),
            lower(long["triangle_wrap"], long["triangle_open"]),
        ],
    ),
    Claim(
        "12. At 4,000 steps the transformer beats the shaped layers",
        "2.726 vs 2.739 and 2.778",
        "pyramid",
        lambda s: [lower(s["transformer"], s[arm]) for arm in ("triangle_wrap", "triangle_open")],
    ),
    Claim(
        "Also: the hexagonal layer trails the transformer",
        "By 0.20",
        "pyramid_probes",
        lambda s: [lower(s["transformer"], s["hex"])],
    ),
    Claim(
        "Also: the open triangle bears disturbances better than the transformer",
        "Rises 10 to 12% smaller, and half as large",
        "pyramid_probes",
        lambda s: _disturbed(s, "triangle_open", "transformer"),
    ),
    Claim(
        "Also: that comes from multiplying (our control has GELU layers in the pyramid)",
        "What the robust models share",
        "pyramid_probes",
        lambda s: _disturbed(s, "triangle_open", "gelu_late"),
    ),
    Claim(
        "Left open: the late matrix product's lead survives 4,000 steps",
        "Not tested",
        "pyramid",
        lambda s: [lower(s["matrix_late"], s["transformer"])],
    ),
    Claim(
        "Left open: it leads per second too",
        "Not tested",
        "pyramid",
        lambda s: [lower(*_at_equal_time(s, "matrix_late", "transformer"))],
    ),
    Claim(
        "Left open: a narrow model keeps that lead",
        "Not tested",
        "pyramid",
        lambda s: [lower(s["matrix_narrow"], s["transformer"])],
    ),
    Claim(
        "Our control: with GELU MLPs, that model loses to its matrix form and to the transformer",
        "Not tested",
        "pyramid pyramid_narrow",
        lambda s, control: [
            lower(s["matrix_narrow"], control["mlp_narrow"]),
            lower(s["transformer"], control["mlp_narrow"]),
        ],
    ),
    Claim(
        "Left open: a fused triangle is competitive per second",
        "Not tested",
        "pyramid",
        lambda s: [no_worse(*_at_equal_time(s, "triangle_wrap", "transformer"))],
    ),
    Claim(
        "Left open: wrapping still helps with only the open triangle's number of products",
        "Not tested",
        "pyramid_triangles",
        lambda s: [lower(s["wrap_small"], s["open"])],
    ),
    Claim(
        "Left open: the triangle too is better with no FFN in blocks 1 and 2",
        "Not tested",
        "pyramid_triangles",
        lambda s: [lower(s["wrap_late"], s["wrap"])],
    ),
]

TABLES = {"paper": _PAPER, "tiny": _TINY, "stand_outs": _STAND_OUTS}
