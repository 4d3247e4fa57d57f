"""Make the tables and figures again from the stored studies:  python -m scripts.write_results

The two READMEs are written by hand, apart from what is between <!-- NAME --> and <!-- /NAME -->.
"""

import argparse
from pathlib import Path
from statistics import mean

from matplotlib.figure import Figure

from nanopoly.errors import run_command
from nanopoly.files import load_json
from nanopoly.lab.plots import COLOURS, plot_study, tidy
from nanopoly.lab.report import best_arms
from nanopoly.lab.tables import format_table
from scripts.claims import Claim, load_claims
from scripts.evidence import NOT_RUN, RESULTS, STEP_COSTS, VERDICTS, NotRun, Study
from scripts.standings import League

_RACERS = {"nanogpt": "GELU MLP", "sprint": "TriPLU", "dash": "TriPLU", "dash_swiglu": "SwiGLU"}


def _row(claim: Claim, results: Path) -> list[str]:
    try:
        studies = [Study(results / name) for name in claim.studies]
        findings = claim.measure(*studies)
    except NotRun:
        commands = "<br>".join(f"`study.py config/{name}.py`" for name in claim.studies)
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
    rows += [_row(claim, RESULTS) for claim in claims]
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


def _step_costs() -> str:
    timed = load_json(STEP_COSTS)
    costs = ", ".join(f"`{arm}` {cost:.2f}" for arm, cost in timed["costs"].items())
    return f"{costs}. Each is {timed['measure']}, by `{timed['command']}` on {timed['hardware']}."


def _rates(study: Study) -> Figure:
    figure = Figure(figsize=(6, 3.6), layout="constrained")
    axes, stored = figure.subplots(), study.stored["runs"]
    for arm, colour in zip(best_arms(study.stored), COLOURS):
        runs = [run for run in stored if run["arm"] == arm.name]
        rates, losses = zip(*((run["learning_rate"], run["best"]["val_loss"]) for run in runs))
        axes.semilogx(rates, losses, marker="o", color=colour, label=arm.name)
    axes.set_xticks(rates, [f"{rate:g}" for rate in rates])
    axes.minorticks_off()
    axes.legend(frameon=False)
    lowest = min(run["best"]["val_loss"] for run in stored)
    axes.set_ylim(lowest - 0.02, lowest + 0.33)  # the worst rates would hide the gaps that matter
    axes.set_title("The worst losses are off the top", fontsize=10)
    tidy(axes, "learning rate (the paper's is 0.0003)", "best validation loss (nats), seed 1")
    return figure


def _filled(page: Path, tables: dict[str, str]) -> str:
    text = page.read_text(encoding="utf-8")
    for name, table in tables.items():
        start, end = f"<!-- {name} -->", f"<!-- /{name} -->"
        before, _, rest = text.partition(start)
        if end not in rest:
            raise ValueError(f"{page} has no place for a table; put {start} and {end} back")
        text = f"{before}{start}\n\n{table}\n\n{rest[rest.index(end) :]}"
    return text


def pages() -> dict[Path, str]:
    """Each README, with its tables as the results give them now."""
    league = League(RESULTS)
    tables = {name: _claims(claims) for name, claims in load_claims().items()}
    tables |= dict(league=league.details(), finals=league.finals())
    tables |= dict(step_costs=_step_costs(), race=_race(Study(RESULTS / "race")))
    front, results = RESULTS.parent / "README.md", RESULTS / "README.md"
    return {
        front: _filled(front, dict(league=league.headline())),
        results: _filled(results, tables),
    }


def main(argv: list[str]) -> None:
    argparse.ArgumentParser(description=__doc__).parse_args(argv)
    for page, text in pages().items():
        page.write_text(text, encoding="utf-8")
    images = RESULTS.parent / "docs/img"
    League(RESULTS).figure().savefig(images / "league.png", dpi=130)
    for path in RESULTS.glob("*/study.json"):
        if not path.parent.name.startswith(("league", "race_")):  # drawn above, or only trials
            plot_study(load_json(path), path.with_suffix(".png"))
    _rates(Study(RESULTS / "triplu_rates")).savefig(images / "results_triplu_rates.png", dpi=130)


if __name__ == "__main__":
    run_command(main)
