"""Make the tables and figures again from the stored studies:  python -m scripts.write_results

In results/README.md and docs/results.md, it fills what is between <!-- NAME --> and <!-- /NAME -->.
"""

import argparse
from pathlib import Path

from matplotlib.figure import Figure

from nanopoly.errors import run_command
from nanopoly.files import load_json
from nanopoly.lab import answer
from nanopoly.lab.study.plots import plot_study
from scripts import two_texts
from scripts.claims import Claim, in_words, load_claims
from scripts.evidence import HOLDS, NOT_RUN, RESULTS, STORIES, VERDICTS, NotRun, Study
from scripts.standings import League

CLAIMS_PAGE = RESULTS / "README.md"
RESULTS_PAGE = RESULTS.parent / "docs/results.md"


def _cell(claim: Claim, folders: list[str], commands: dict[str, str]) -> str:
    """The verdict and its figures. Also notes in `commands` each command that they rest on."""
    try:
        studies = [Study(RESULTS / folder) for folder in folders]
        findings = claim.measure(*studies)
    except NotRun:
        return NOT_RUN
    for folder, study in zip(folders, studies):
        commands |= dict.fromkeys(study.commands, folder)
    parts = []
    for finding in findings:
        figure = f"**{finding.text}**" if finding.verdict == HOLDS else finding.text
        parts.append(f"{in_words(finding.subject)}: {figure}")
    measured = "<br>".join(parts) if len(parts) > 1 else findings[0].text
    weakest = min((finding.verdict for finding in findings), key=VERDICTS.index)
    first, *others = dict.fromkeys(folders)
    links = [f"[{weakest}]({first})", *(f"[also]({folder})" for folder in others)]
    return f"{', '.join(links)}<br>{measured}"


def _table(name: str, claims: list[Claim], commands: dict[str, str]) -> str:
    """These cells are Markdown already, which format_table would turn into plain text."""
    has_two_texts = name == "stand_outs"
    headings = ["Claim", "Reported"]
    headings += ["Measured on code", "Measured on stories"] if has_two_texts else ["Measured"]
    rows = [headings, ["---"] * len(headings)]
    for claim in claims:
        row = [claim.text, claim.reported, _cell(claim, list(claim.studies), commands)]
        if has_two_texts:
            folders = [f"{STORIES.name}/{study}" for study in claim.on_stories or claim.studies]
            row.append(_cell(claim, folders, commands))
        rows.append(row)
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _filled(path: Path, tables: dict[str, str]) -> str:
    text = path.read_text(encoding="utf-8")
    for name, table in tables.items():
        start, end = f"<!-- {name} -->", f"<!-- /{name} -->"
        before, _, rest = text.partition(start)
        if end not in rest:
            raise ValueError(f"{path} has no place for a table; put {start} and {end} back")
        text = f"{before}{start}\n\n{table}\n\n{rest[rest.index(end) :]}"
    return text


def pages() -> dict[Path, str]:
    """The text of both pages, with their tables as the stored results give them now."""
    commands: dict[str, str] = {}
    claims = {name: _table(name, claims, commands) for name, claims in load_claims().items()}
    claims["commands"] = "<br>\n".join(f"[`{line}`]({study})" for line, study in commands.items())
    league = League(RESULTS)
    standings = dict(league=league.headline(), finals=league.finals())
    return {
        CLAIMS_PAGE: _filled(CLAIMS_PAGE, claims),
        RESULTS_PAGE: _filled(RESULTS_PAGE, standings),
    }


def main(argv: list[str]) -> None:
    argparse.ArgumentParser(description=__doc__).parse_args(argv)
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
    images = RESULTS.parent / "docs/img"
    League(RESULTS).figure().savefig(images / "league.png", dpi=130)
    figure = Figure(figsize=(11, 6.2), layout="constrained")
    answer.draw(figure)
    figure.savefig(images / "triplu_vs_swiglu.png", dpi=130)
    two_texts.figure().savefig(images / "pyramid_two_texts.png", dpi=130)
    for path in RESULTS.glob("*/study.json"):
        if not path.parent.name.startswith(("league", "pyramid_map")):  # those are drawn above
            plot_study(load_json(path), path.with_suffix(".png"))


if __name__ == "__main__":
    run_command(main)
