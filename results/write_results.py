"""Rebuild the tables and figures of results.md from results/:  python results/write_results.py

Only what stands between `<!-- table: NAME -->` and `<!-- end -->` is replaced.
"""

import re
import sys
from pathlib import Path

_ROOT = Path(__file__).parent.parent
sys.path.insert(0, str(_ROOT))
from claims import TABLES, Claim  # noqa: E402
from draw_results import draw  # noqa: E402
from evidence import NOT_RUN, VERDICTS, Finding, NotRun, Study  # noqa: E402

from lab.plots import plot_study  # noqa: E402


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
        f"[`{command}`](../results/{study.folder.name})"
        for study in studies
        for command in study.commands
    )
    weakest = min(verdicts, key=VERDICTS.index)
    shown = weakest if weakest == NOT_RUN else f"**{weakest}**"
    return [claim.text, claim.reported, "<br>".join(lines), shown, commands]


def _rewritten(page: str, results: Path) -> str:
    def table(match: re.Match) -> str:
        rows = [["Claim", "Reported", "Measured", "Verdict", "Command"], ["---"] * 5]
        rows += [_row(claim, results) for claim in TABLES[match[2]]]
        return "\n".join([match[1], "", *(f"| {' | '.join(row)} |" for row in rows), "", match[3]])

    return re.sub(r"(<!-- table: (\S+) -->).*?(<!-- end -->)", table, page, flags=re.DOTALL)


if __name__ == "__main__":
    page = _ROOT / "docs/results.md"
    page.write_text(_rewritten(page.read_text("utf-8"), _ROOT / "results"), "utf-8")
    for path in _ROOT.glob("results/*/study.json"):
        plot_study(Study(path.parent).stored, path.with_suffix(".png"))
    draw(_ROOT / "results", _ROOT / "docs/img")
