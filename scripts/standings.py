"""The league's tables and figure, from the stages that run_league.py has stored."""

from math import inf
from pathlib import Path
from statistics import mean

from matplotlib.figure import Figure

from nanopoly.files import load_json
from nanopoly.lab.study.plots import COLOURS, tidy
from nanopoly.lab.study.report import Arm, best_arms, verdict
from nanopoly.lab.tables import format_table
from paired import mean_and_margin
from scripts.evidence import RESULTS, counting

_BUDGETS = {"league": "Minus SwiGLU's loss", "league_seconds": "The same, at equal seconds"}
_FINALS = {
    "league_half": "Width 48",
    "league_twice": "Width 192",
    "league_long": "2,800 steps",
    "league_wikitext": "WikiText-2",
    "league_wide": "Width 384",
    "league_paper": "The TriPLU paper's size",
}
_NAMES = {
    "swiglu": "SwiGLU",
    "mlp": "GELU MLP",
    "relu2": "Squared ReLU",
    "triplu": "TriPLU",
    "gated_triple": "Gated triple product",
    "degree4": "Degree 4",
    "hexconv": "Hexagonal convolution",
    "matrix": "Matrix product",
    "local": "Local product",
}
_SHADES = {"better": COLOURS[1], "worse": COLOURS[2]}


def _name(arm: str) -> str:
    return _NAMES.get(arm, arm.replace("_", " with ").capitalize())


def _loss(arm: Arm) -> float:
    """An entrant that diverges in any seed has lost."""
    losses = arm.best_losses("nats").values()
    return mean(losses) if len(losses) == len(arm.runs) else inf


def _gap(arm: Arm, rival: Arm) -> str:
    if arm is rival:
        return "0"
    gaps = arm.differences(rival, "nats")
    if not gaps:
        return verdict(arm, rival, "nats")
    return "{:+.3f} ± {:.3f}".format(*mean_and_margin(gaps, arm.comparisons))


def _stored(results: Path, titles: dict[str, str]) -> dict[str, dict[str, Arm]]:
    """The arms of those stages that have been run, by the stage's title and the arm's name."""
    stages = {}
    for folder, title in titles.items():
        path = results / folder / "study.json"
        if path.exists():
            stages[title] = {arm.name: arm for arm in best_arms(load_json(path))}
    return stages


class League:
    def __init__(self, results: Path) -> None:
        self.budgets = _stored(results, _BUDGETS)
        self.final_stages = _stored(results, _FINALS)
        self.entrants = self.budgets[_BUDGETS["league"]]
        self.ranked = sorted(self.entrants.values(), key=_loss)
        self.step_ms = load_json(results / "league/step_ms.json")["steps"]

    def headline(self) -> str:
        """Every entrant, best first. A column of gaps is the loss minus SwiGLU's."""
        ms = {arm: min(modes.values()) for arm, modes in self.step_ms.items()}
        rows = []
        for arm in self.ranked:
            row = {"Layer": _name(arm.name), "Loss": f"{_loss(arm):.3f}"}
            for title, arms in self.budgets.items():
                if arm.name in arms:
                    row[title] = _gap(arms[arm.name], arms["swiglu"])
            row["Step time"] = f"{ms[arm.name] / ms['swiglu']:.2f}×"
            rows.append(row)
        return format_table(rows)

    def finals(self) -> str:
        """A row for each stored stage of rule 5, and a column for each finalist."""
        rows = [
            {"Final": title, "SwiGLU's loss": f"{_loss(arms['swiglu']):.3f}"}
            | {_name(name): _gap(arms[name], arms["swiglu"]) for name in arms if name != "swiglu"}
            for title, arms in self.final_stages.items()
        ]
        return format_table(rows)

    def figure(self) -> Figure:
        figure = Figure(figsize=(9, 4), layout="constrained")
        grid = figure.subplots(1, len(self.budgets), sharex=True, sharey=True, squeeze=False)
        panels = grid[0]  # its only row
        for axes, (title, arms) in zip(panels, self.budgets.items()):
            for row, arm in enumerate(arms.get(entrant.name) for entrant in self.ranked):
                gaps = arm.differences(arms["swiglu"], "nats") if arm else []
                if arm and gaps:
                    colour = _SHADES.get(verdict(arm, arms["swiglu"], "nats"), "0.45")
                    gap, margin = mean_and_margin(gaps, arm.comparisons)
                    axes.errorbar(gap, row, xerr=margin, marker="o", ms=5, color=colour)
            axes.axvline(0, color="0.3", linewidth=0.8, zorder=1)
            axes.set_title(title, fontsize=11)
            tidy(axes, "", "")
        panels[0].set_yticks(range(len(self.ranked)), [_name(arm.name) for arm in self.ranked])
        panels[0].invert_yaxis()
        gap = counting(RESULTS / "league") - _loss(self.entrants["swiglu"])
        figure.supxlabel(
            "Heldout loss minus SwiGLU's (nats). Blue is better, orange worse, grey within noise.\n"
            f"Off the scale to the left: an n-gram table of counts, at {gap:+.2f}.",
            size=10,
        )
        return figure
