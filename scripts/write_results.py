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
from scripts.claims import Claim, in_words, load_claims
from scripts.evidence import HOLDS, NOT_RUN, RESULTS, VERDICTS, NotRun, Study
from scripts.standings import League

CLAIMS_PAGE = RESULTS / "README.md"
RESULTS_PAGE = RESULTS.parent / "docs/results.md"


def _row(claim: Claim, results: Path, commands: dict[str, str]) -> list[str]:
    """Also notes in `commands` each command that the row rests on, with its study."""
    try:
        studies = [Study(results / name) for name in claim.studies]
        findings = claim.measure(*studies)
    except NotRun:
        return [claim.text, claim.reported, "", NOT_RUN]
    commands |= {command: study.folder.name for study in studies for command in study.commands}
    parts = []
    for finding in findings:
        figure = f"**{finding.text}**" if finding.verdict == HOLDS else finding.text
        parts.append(f"{in_words(finding.subject)}: {figure}")
    measured = "<br>".join(parts) if len(parts) > 1 else findings[0].text
    weakest = min((finding.verdict for finding in findings), key=VERDICTS.index)
    others = "".join(f", [also]({name})" for name in claim.studies[1:])
    return [claim.text, claim.reported, measured, f"[{weakest}]({claim.studies[0]}){others}"]


def _claims(claims: list[Claim], commands: dict[str, str]) -> str:
    """These cells are Markdown already, which format_table would turn into plain text."""
    rows = [["Claim", "Reported", "Measured", "Verdict"], ["---"] * 4]
    rows += [_row(claim, RESULTS, commands) for claim in claims]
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
    claims = {name: _claims(claims, commands) for name, claims in load_claims().items()}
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
    figure = Figure(figsize=(11, 4.4), layout="constrained")
    answer.draw(figure)
    figure.savefig(images / "triplu_vs_swiglu.png", dpi=130)
    for path in RESULTS.glob("*/study.json"):
        if not path.parent.name.startswith("league"):  # the league is drawn above
            plot_study(load_json(path), path.with_suffix(".png"))


if __name__ == "__main__":
    run_command(main)
