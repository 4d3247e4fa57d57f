"""A study's folder: whose it is, and the reports in it."""

from pathlib import Path
from typing import Any

from nanopoly import files
from nanopoly.lab.study.plots import plot_study
from nanopoly.lab.study.report import entries, format_study, spreadsheet_rows
from nanopoly.lab.tables import format_csv

REPORTS = ["study.md", "study.csv", "study.png", "study.svg", "study.json"]


def claim(out_dir: Path, name: str) -> None:
    """Mark the folder as this study's at once. On a cluster, study.json may be days away."""
    for path in (out_dir / "study.json", out_dir / ".owner.json"):
        owner = files.load_json(path, "name")["name"] if path.exists() else name
        if owner != name:
            raise ValueError(f"{out_dir} holds the study {owner!r}; give another --out_dir")
    files.save_json(out_dir / ".owner.json", dict(name=name))


def save(study: dict[str, Any], out_dir: Path, ending: str = "") -> str:
    """Write the reports, and return the text of study.md."""
    if not set(_runs(study)).issuperset(runs_in_table(out_dir)):  # keep what this table lacks
        files.set_aside(out_dir, REPORTS)
    markdown = format_study(study) + ending
    files.save_json(out_dir / "study.json", study)
    tables = {"study.md": markdown, "study.csv": format_csv(spreadsheet_rows(study))}
    for name, text in tables.items():
        with files.write_atomically(out_dir / name) as file:
            file.write(text.encode())
    plot_study(study, out_dir / "study.png", out_dir / "study.svg")
    return markdown


def runs_in_table(out_dir: Path) -> list[tuple[str, str]]:
    """The arm and the identity of each run in the folder's study.json."""
    path = out_dir / "study.json"
    if not path.exists():
        return []
    study = files.load_json(path)
    if "across" not in study:
        study = files.load_json(path, "runs")  # which names the file if it is damaged
    return _runs(study)


def _runs(study: dict[str, Any]) -> list[tuple[str, str]]:
    runs = [run for part in entries(study).values() for run in part["runs"]]
    return [(run["arm"], run["identity"]) for run in runs if run["status"] != "failed"]
