"""Write results/README.md and the figures from the stored studies: python results/write_results.py

The code fills the tables, and the league's in the top README. The prose here is _PAGE, below.
"""

import re
import sys
from pathlib import Path
from statistics import mean

_RESULTS = Path(__file__).parent
sys.path.insert(0, str(_RESULTS.parent))
from claims import TABLES, Claim  # noqa: E402
from draw_results import draw  # noqa: E402
from evidence import NOT_RUN, STEP_COSTS, VERDICTS, Finding, NotRun, Study  # noqa: E402
from standings import League  # noqa: E402

from nanopoly.files import load_json  # noqa: E402
from nanopoly.lab.plots import plot_study  # noqa: E402
from nanopoly.lab.tables import format_table  # noqa: E402

_RACERS = {"nanogpt": "GELU MLP", "sprint": "TriPLU", "dash": "TriPLU", "dash_swiglu": "SwiGLU"}


def _row(claim: Claim, results: Path) -> list[str]:
    names = claim.studies.split()
    try:
        studies = [Study(results / name) for name in names]
        findings: list[Finding] = claim.measure(*studies)
    except NotRun:
        commands = "<br>".join(f"`study.py config/{name}.py`" for name in names)
        return [claim.text, claim.reported, "", NOT_RUN, commands]
    verdicts = [finding.verdict for finding in findings]
    mixed = len(set(verdicts)) > 1
    lines = [finding.text + f" ({finding.verdict})" * mixed for finding in findings]
    commands = "<br>".join(
        f"[`{command}`]({study.folder.name})" for study in studies for command in study.commands
    )
    weakest = min(verdicts, key=VERDICTS.index)
    shown = weakest if weakest == NOT_RUN else f"**{weakest}**"
    return [claim.text, claim.reported, "<br>".join(lines), shown, commands]


def _claims(claims: list[Claim]) -> str:
    """These cells are Markdown already, which format_table would turn into plain text."""
    rows = [["Claim", "Reported", "Measured", "Verdict", "Command"], ["---"] * 5]
    rows += [_row(claim, _RESULTS) for claim in claims]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _race(race: Study) -> str:
    seconds = {arm: [run["process_seconds"] for run in race.runs(arm)] for arm in _RACERS}
    rows = [
        {
            "Arm": arm,
            "FFN": ffn,
            "Nats, by seed": ", ".join(f"{loss:.3f}" for loss in race[arm].by_seed.values()),
            "Steps": f"{race.runs(arm)[0]['step']:,}",
            "Seconds, by seed": ", ".join(f"{time:.1f}" for time in seconds[arm]),
            "Times as quick": f"{mean(seconds['nanogpt']) / mean(seconds[arm]):.1f}",
        }
        for arm, ffn in _RACERS.items()
    ]
    return format_table(rows)


def _readme() -> str:
    race, timed = Study(_RESULTS / "race"), load_json(STEP_COSTS)
    costs = ", ".join(f"`{arm}` {cost:.2f}" for arm, cost in timed["costs"].items())
    return _PAGE.format(
        **{name: _claims(claims) for name, claims in TABLES.items()},
        step_costs=f"{costs}. Each is {timed['measure']}, by `{timed['command']}` on "
        f"{timed['hardware']}.",
        league=League(_RESULTS).details(),
        finals=League(_RESULTS).finals(),
        race=_race(race),
    )


def _front_page() -> str:
    page = (_RESULTS.parent / "README.md").read_text(encoding="utf-8")
    return re.sub(r"(?ms)^\| Layer .*?\|$(?=\n\n)", League(_RESULTS).headline(), page, count=1)


_PAGE = """\
# The sources' claims, retested

"The paper" is He Zhang's *TriPLU: Bypassing the Gate with Direct Trilinear Product FFNs in Tiny
Language Models*, of which we had only a summary. "The page" is Simon Strandgaard's *Can square
matrices be replaced by n-gons?* ([Sources](../README.md#sources)).

Here is each of their claims with our verdict, then [the league](#the-league),
[the race](#the-race-against-nanogpt) and [what was not run](#not-run).
[Results](../docs/results.md) says what we learned, and [Layers](../docs/layers.md) explains each
layer named here.

`python results/write_results.py` writes this file and the figures, so edit that script, or the
comparisons in `claims.py`. To add a study, copy its `study.*` files to `results/CONFIG_NAME/`, and
save its probes there with `--save=results/CONFIG_NAME/PROBE.json`.

## Reading the tables

**Reported** is the source's figure and **Measured** is ours. The texts and some settings differ, so
compare the gaps and not the losses. A measured cell gives two means, then their difference seed by
seed, ± a 95% Student's t interval. Lower is better. A cell asks whether the first is lower, unless
it starts with another question. Names such as `fan_in_half` are arms of the command's config. "Left
open" marks a question that the page asks and does not test.

| Verdict | Lower? | Level? | No worse? |
|---|---|---|---|
| holds | The interval is below 0 | It is within ± the tolerance | It is below the tolerance |
| does not hold | It is above 0 | It is wholly outside | It is above |
| within noise | It spans 0 | It is partly outside | It spans the tolerance |

- The tolerance is 0.05 bits per character, the page's own measure of noise, or for the paper 0.02
  nats, half of its main effect. With one seed there is no interval: a win must exceed 0.05.
- A claim with several parts gets the verdict of its weakest.
- Three seeds give wide intervals. "Within noise" is no evidence of a tie.
- Intervals are not corrected for the number of rows, so distrust a verdict that is barely earned.

Each command follows `python`, and links to its stored results. A `probe.py` command also needs
`--out_dir` with the study's run folders. All ran on 2 CPU cores with torch 2.13 in float32. Apart
from the race, they ran side by side, so their stored times do not count.

| CPU | Runs |
|---|---|
| Intel Xeon (Skylake) | Byte-BPE; the map; seed 1 of `pyramid.py`, except its open triangle |
| Intel Xeon, 2.0 GHz | The finals at width 192 and of 2,800 steps; depth; `pyramid_narrow.py` |
| AMD EPYC (Zen 5), MKL forced to AVX-512 | `triplu_char.py`; the learning rates; the tiny models |
| AMD EPYC (Zen 3) | `shapes_rounding.py`, `pyramid_probes.py`, `pyramid_integer.py`; the league |
| AMD EPYC (Zen 4), MKL forced to AVX-512 | The other finals, and the rest |

Where two studies have the very same run, it was trained once.

## TriPLU

{paper}

Losses are in nats, and in bits per byte with Byte-BPE. A "gap" in the PMI rows is TriPLU's loss
minus SwiGLU's. The summary of the paper has no section 5.2. How these runs differ from the paper's:

- **Characters:** the stated model and text size, for 5,000 steps of 32 × 64 tokens, at a constant
  rate with gradients clipped at 1. The summary gives no steps, block size, schedule or clipping;
  our block is half the config's. Every loss was still falling at the end.
- **Best rates:** each layer got [the same five rates](triplu_rates/study.md) on seed 1, and its
  best one on all three seeds. The rates are about 3× apart, and a finer grid could move the gap. α
  was not tuned for any layer.
- **Depth:** as for characters, but with batches of 8 where the paper has 32. The rate is the
  paper's at every depth. That study's own table sets every arm against `swiglu_1`.
- **Byte-BPE:** 4 layers of width 96 (0.6M parameters), trained on 1.5M tokens from 1.6 MB of
  TinyStories or 1 MB of WikiText-2. The paper has 7M parameters, and 50 MB for its hot rates. Our
  rates are 0.0003 and 0.003.
- **Normalisation:** its form is ours. That arm also fixes α at 1, where the plain one learns it
  from 13.
- **Gated product, power units, product in attention:** their forms are ours too. The summary names
  them and does not define them. The last two have one seed.
- **Arithmetic:** [the task](../docs/data.md) is ours, since the summary does not define it. "Wrong"
  is the share of unseen problems that a model misses.
- TinyStories' validation and heldout text is cut from its training file.

What the verdicts leave out:

- At their best rates, TriPLU is level with SwiGLU scaled by α = 5. On one seed, with AdamW,
  TriPLU suffers least from a rate that is far too low or too high.
- PMI is pointwise mutual information: how much two tokens go together. TriPLU's largest mean gain
  was in the lowest bin, on both texts.
- The "hot" rate is ten times the usual. It is a weak test of the normalised product: the rate did
  the plain one no harm, so there was nothing to repair.
- Without its scale, the gated triple product beats SwiGLU by half as much. It was tested at the
  paper's rate only.
- Of the paper's failed ideas, the worst was the power unit that drops signs. The other two power
  units start as TriPLU, and end level with it.
- On arithmetic, every model gets over three quarters of the sums, and under a quarter of the
  products.

## The page's tiny model

{tiny}

Losses and rises are in bits per character. Settings are the page's, and the text is 2 MiB of
TinyStories, as the page's own is not available. One start differs: the page's attention draws its
input projection with a standard deviation of 0.088 (Xavier), and ours with 0.072. Rounding scales
by the largest weight, as the page does. Its rises are taken on the first 50,000 validation
characters; in the row with an 8-bit projection they are added to the whole split's loss. That
cube's FFNs take 209k bits, and SwiGLU's 197k. Ring dropout's rate, 0.25, is ours.

## The page's twelve stand-outs

These concern [the pyramid](../docs/layers.md#the-pyramid). An arm ending in `_late` has no FFN in
blocks 1 and 2. `pyramid.py` trains for 4,000 steps with three seeds. The "map", `pyramid_map.py`,
trains one arm of every family for 1,000 steps with one seed.

{stand_outs}

Losses are in bits per character. Settings are the page's, on the same TinyStories text, and scored
on its first 50,000 validation characters, or 20,000 for the probes. Stand-out 7 rests on one seed
of one pair of arms, and its gap clears the threshold by only 0.002. Its ablation is of a second run
of that arm, on another CPU, which ends 0.005 lower: near enough to undo that margin. All arms share
the page's learning rate, which was tuned for none of them.

The stored map differs from the page in two ways, and `pyramid_probes.py` in neither: its `hex` has
the layer's default start and bias, and its noise probe does not scale up what dropping leaves.

**Per second** means steps × the cost of a step, without compiling or evaluation. Arms are compared
when the quicker one ends. That is hard on the slower one, which is stopped before its learning rate
has fully decayed. The page gave each its own schedule. The answer rests on the step costs, which
depend on the CPU, and are from another CPU than the losses:

{step_costs}

What the verdicts leave out:

- `matrix_late` ends 4,000 steps with a twentieth of the lead that it has in the map.
- Shrunk to the open triangle's number of products, the wrapped one has 15% fewer parameters. With
  no FFN in blocks 1 and 2, it has a sixth fewer than the full one.
- The lesson of stand-out 11, that a short run misleads, holds here, though its example does not.
- In the map, `gelu_late` leads the transformer by 0.13, where the page has 0.03.
- `gelu_late` has no product, and bears every disturbance about as well as the models that have one.
- The open triangle's long lines matter most: without the longest fifth it loses 0.20, and without
  the shortest 0.03. A missing sweep costs 0.02 to 0.03, whether or not the others are scaled by
  3/2. The hidden state's outer ring is cheaper to drop than as many random cells, though barely at
  the last level. [The probes' tables](pyramid_probes) have the rest.
- Offsets, staircases and a gain do quieten the early blocks, but that earns nothing here, since the
  product did not hurt there.
- Our matrix step costs about what the transformer's does, so its lead is the same per second. On
  the page it took 1.6 times as long.

## The league

```sh
make league STAGES="steps seconds"   # about three hours
```

[The rules](../config/league.py) were fixed before the first run, and
[the standings](../README.md#which-layer-should-i-try) are on the front page. Every run was
compiled, and none of the judged runs diverged. There are full tables for
[equal steps](league/study.md), with eight seeds and every tuning trial, and for
[equal seconds](league_seconds/study.md), with five.

{league}

"Scale" is [the `rescale` option](../docs/add_your_own_ffn.md#what-makes-it-fair). "Minus the
winner" is at equal steps, and is corrected for all 91 pairs, since these same seeds picked the
winner. Step times are uncompiled / compiled, interleaved on an idle CPU with 2 threads.

- Tuning has one seed, and the rules do not widen the three scales. A layer whose scale is 0.5 or 2
  might do better beyond it.
- Equal seconds rest on those step times, which depend on the CPU. In another model,
  [TriPLU's step](../docs/speed.md#triplu) cannot be told from SwiGLU's. Add the stage `times` first
  to take them on your own machine.
- The aim was to resolve 0.01 nats. At equal steps, degree 4 and the GELU MLP miss it. At equal
  seconds most do.

### The finals

```sh
make league STAGES="half twice long wikitext"   # about four hours
```

SwiGLU and the best five others, with one thing changed and their rates tuned again. A cell is the
heldout loss minus SwiGLU's, in nats per token at equal steps, over five seeds, ± a 95% interval
corrected for the five comparisons in its row.

{finals}

Each has its full table and tuning trials: [width 48](league_half/study.md),
[width 192](league_twice/study.md), [2,800 steps](league_long/study.md) and
[WikiText-2](league_wikitext/study.md). The last is one and a half passes over 1 MB, with a
vocabulary of 512. Every layer keeps the scale that it chose in the league, at width 96. Most tuning
trials for 2,800 steps ran on the Zen 4, and all its judged runs on the Xeon.

At width 192 and at 2,800 steps, TriPLU won in all five seeds, but its corrected interval just spans
0. At width 192, doubling the best rate cost the two triple products 0.09 to 0.10 on the tuning
seed, and the other four about 0.01.

## The race against nanoGPT

```sh
python results/run_race.py   # the search: about 15 minutes
python study.py config/shakespeare_char.py --solo --seeds=11,12,13 \\
  --arms=nanogpt,sprint,dash,dash_swiglu   # the race: about 10
```

The `nanogpt` arm is that project's CPU recipe, for which it reports 1.88, run by our `train.py`.
The other arms are smaller, and add rotary positions, QK norm, zeroed output projections and Muon.
All are uncompiled, and are scored once, on the whole last 10% of Tiny Shakespeare. Time is the
whole process, on 2 cores of an AMD EPYC (Zen 4), with torch 2.13 in float32 and MKL left alone.

{race}

[The full table](race/study.md) has the intervals and costs. The two `dash` arms had the same
search: [six sizes, each with its rate and scale tuned](race_sizes/study.md), then the fewest steps
that reach 1.88 on three seeds, for [TriPLU](race_triplu/study.md) and for
[SwiGLU](race_swiglu/study.md). The race has other seeds, but the same validation text.

- The search starts from `sprint`, whose recipe was picked from about twenty trials with TriPLU.
  Those trials are not stored, and may favour it.
- The lengths tried are coarse. At the one before, 252 steps and 328, each layer's worst seed
  missed by 0.009.
- The aim was 15 times as quick, and is missed. A third of `dash`'s time is not training: most of
  that is importing torch, and the compiler that torch's optimizers import.
- Given three quarters of `nanogpt`'s time, a larger model reaches 1.58 with TriPLU and 1.61 with
  SwiGLU. Those are [the `same_time` arms](shakespeare_char/study.md), from an EPYC with AVX2, and
  only TriPLU's was tuned.

## Not run

Each is `python study.py config/FILE`, and the file's docstring has the reported answer and the
cost.

| What | Config |
|---|---|
| Depth at the paper's batch size | `triplu_depth.py`, without `--batch_size` |
| The sweep of α | `triplu_alpha.py` |
| Byte-BPE at the paper's size, which needs a GPU | `triplu_bpe.py`, `triplu_norm.py` |
| The tiny triangle's other variants | `shapes_triangles.py` |
| Queens behind a gain, and a gain for each channel | `pyramid_removal.py` |
| A longer reach for the local product | `pyramid_local.py` |
| Each family of the map in full | the other `pyramid_*.py`, without `--arms` |

Nor were the league's two finals that need a GPU, `make league STAGES="wide paper"`.

Also built and tested, but with no stored result: [training under noise](../docs/few_bits.md), and
`probe.py arithmetic` on numbers larger than any in training.
"""

if __name__ == "__main__":
    (_RESULTS / "README.md").write_text(_readme(), "utf-8")
    (_RESULTS.parent / "README.md").write_text(_front_page(), "utf-8")
    League(_RESULTS).figure().savefig(_RESULTS.parent / "docs/img/league.png", dpi=130)
    for path in _RESULTS.glob("*/study.json"):
        if not path.parent.name.startswith(("league", "race_")):  # drawn above, or only trials
            plot_study(Study(path.parent).stored, path.with_suffix(".png"))
    draw(_RESULTS, _RESULTS.parent / "docs/img")
