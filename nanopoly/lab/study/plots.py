"""The figure of a study."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.textpath import text_to_path
from matplotlib.ticker import MaxNLocator

from nanopoly import paired
from nanopoly.files import write_atomically
from nanopoly.lab.study.report import UNITS, Arm, Run, best_arms, loss_key, verdict

# Okabe and Ito's colours, which colour-blind readers can tell apart. Past these, the dashes change.
COLOURS = ["#222222", "#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9"]
_DASHES = ["-", "--", ":", "-."]


def plot_study(study: dict[str, Any], path: Path) -> None:
    """Draw the loss against steps, against seconds if they count, and the paired differences."""
    arms, unit = best_arms(study), study["unit"]
    # Runs that were side by side have no times that count.
    timed = any(run["solo"] for arm in arms for run in arm.runs)
    size = (12 if timed else 9, max(3.6, 1 + 0.27 * len(arms)))
    figure = Figure(figsize=size, layout="constrained")
    if timed:
        by_step, by_second, gaps = figure.subplots(1, 3)
        by_second.sharey(by_step)
        by_second.set_title("Runs that had the machine to themselves", fontsize=10)
        tidy(by_second, "seconds of training", "")
    else:
        by_step, gaps = figure.subplots(1, 2)
    for number, arm in enumerate(arms):
        turn, colour = divmod(number, len(COLOURS))
        style = dict(color=COLOURS[colour], linestyle=_DASHES[turn % len(_DASHES)])
        _curve(by_step, arm.runs, "step", unit, style)
        if timed:
            _curve(by_second, [run for run in arm.runs if run["solo"]], "seconds", unit, style)
        _difference(gaps, number, arm, arms[0], unit, style)
    by_step.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    tidy(by_step, "step", f"validation loss ({UNITS[unit]})")
    tidy(gaps, f"{'best' if arms[0].split == 'val' else 'heldout'} loss minus the first arm's", "")
    if len(arms[0].runs) > 1:  # with one seed there is no range, and no interval
        by_step.set_title("Mean and range over seeds", fontsize=10)
        gaps.set_title("Each seed, and the mean's 95% interval", fontsize=10)
    gaps.axvline(0, color="0.5", linewidth=0.8, zorder=1)
    gaps.xaxis.set_major_locator(MaxNLocator(5))
    labels = [_label(number, arm.name) for number, arm in enumerate(arms, start=1)]
    gaps.set_yticks(range(len(arms)), labels, parse_math=False)
    gaps.set_ylim(len(arms) - 0.5, -0.5)
    gaps.tick_params(axis="y", length=0, pad=28)
    with write_atomically(path) as file:
        figure.savefig(file, dpi=130, format="png")


def _label(number: int, name: str) -> str:
    """An arm's name on one line, short enough to leave room for the panels, and never as boxes."""
    name = " ".join(name.split())
    name = name if len(name) <= 28 else f"{name[:14]}…{name[-13:]}"
    with warnings.catch_warnings(record=True, action="always") as missing_glyphs:
        text_to_path.get_text_width_height_descent(name, FontProperties(), ismath=False)
    return f"arm {number} (no font for its name)" if missing_glyphs else name


def _curve(axes: Axes, runs: list[Run], x_key: str, unit: str, style: dict[str, Any]) -> None:
    def points(run: Run) -> list[tuple[float, float]]:
        return [(line[x_key], line[loss_key(unit)]) for line in run["history"]]

    whole = [points(run) for run in runs if run["status"] == "finished"]
    if whole:
        shortest = min(map(len, whole))  # a loop may stop early
        x, y = np.transpose([p[:shortest] for p in whole], (2, 0, 1))  # each (seed, evaluation)
        axes.plot(x.mean(0), y.mean(0), marker="o", markersize=3, linewidth=1.3, **style)
        axes.fill_between(x.mean(0), y.min(0), y.max(0), color=style["color"], alpha=0.15, lw=0)
        axes.vlines(x.mean(0)[-1], y.min(0)[-1], y.max(0)[-1], style["color"], linewidth=1)
    for run in runs:
        if run["status"] != "finished" and run["history"]:  # it ends in a cross
            axes.plot(*zip(*points(run)), marker="x", markevery=[-1], linewidth=0.7, **style)


def _difference(axes: Axes, row: int, arm: Arm, baseline: Arm, unit: str, style: dict) -> None:
    # A stroke of the arm's line beside its name makes this panel the legend of the others.
    beside = dict[str, Any](transform=axes.get_yaxis_transform(), clip_on=False)
    axes.plot([-0.1, -0.02], [row, row], linewidth=2, scalex=False, **style, **beside)
    gaps = arm.differences(baseline, unit)
    if gaps and arm is not baseline:
        mean, margin = paired.mean_and_margin(gaps, arm.comparisons)
        axes.errorbar(mean, row, xerr=margin, marker="D", ms=5, capsize=3, color=style["color"])
        axes.plot(gaps, [row + 0.18] * len(gaps), "|", markersize=6, color=style["color"])
    axes.text(1.02, row, verdict(arm, baseline, unit), va="center", color="0.35", size=9, **beside)


def tidy(axes: Axes, xlabel: str, ylabel: str) -> None:
    axes.set(xlabel=xlabel, ylabel=ylabel, axisbelow=True)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color="0.92")
