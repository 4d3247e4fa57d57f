"""The figure of a study, and that of a study across entries."""

import textwrap
import warnings
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.lines import Line2D
from matplotlib.textpath import text_to_path
from matplotlib.ticker import MaxNLocator
from matplotlib.transforms import ScaledTranslation

from nanopoly import paired
from nanopoly.files import write_atomically
from nanopoly.lab.study.report import UNITS, Arm, Run, best_arms, loss_key, verdict

# Okabe and Ito's colours, which colour-blind readers can tell apart. Past these, the dashes change.
COLOURS = ["#222222", "#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9"]
_DASHES = ["-", "--", ":", "-."]


def plot_study(study: dict[str, Any], *paths: Path) -> None:
    """Save the study's figure to each path, in the format that its ending names."""
    figure = figure_of(study)
    for path in paths:
        with write_atomically(path) as file:
            figure.savefig(file, dpi=130, format=path.suffix.removeprefix("."))


def figure_of(study: dict[str, Any]) -> Figure:
    if "across" in study:
        return _figure_across(study["across"])
    return _ordinary_figure(study)


def _ordinary_figure(study: dict[str, Any]) -> Figure:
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
        style = _style(number)
        _curve(by_step, arm.runs, "step", unit, style)
        if timed:
            _curve(by_second, [run for run in arm.runs if run["solo"]], "seconds", unit, style)
        _difference(gaps, number, arm, arms[0], unit, style)
    by_step.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    tidy(by_step, "step", f"validation loss ({UNITS[unit]})")
    tidy(gaps, f"{_judged(arms[0])} minus the first arm's", "")
    if len(arms[0].runs) > 1:  # with one seed there is no range, and no interval
        by_step.set_title("Mean and range over seeds", fontsize=10)
        gaps.set_title("Each seed, and the mean's 95% interval", fontsize=10)
    gaps.axvline(0, color="0.5", linewidth=0.8, zorder=1)
    gaps.xaxis.set_major_locator(MaxNLocator(5))
    labels = [_label(arm.name, f"arm {number}") for number, arm in enumerate(arms, start=1)]
    gaps.set_yticks(range(len(arms)), labels, parse_math=False)
    gaps.set_ylim(len(arms) - 0.5, -0.5)
    gaps.tick_params(axis="y", length=0, pad=28)
    return figure


def _style(number: int) -> dict[str, Any]:
    turn, colour = divmod(number, len(COLOURS))
    return dict(color=COLOURS[colour], linestyle=_DASHES[turn % len(_DASHES)])


def _judged(arm: Arm) -> str:
    return "best loss" if arm.split == "val" else "heldout loss"


def _label(name: str, stand_in: str) -> str:
    """A user's name on one line, short enough to leave room for the panels, and never as boxes."""
    name = " ".join(name.split())
    name = name if len(name) <= 28 else f"{name[:14]}…{name[-13:]}"
    with warnings.catch_warnings(record=True, action="always") as missing_glyphs:
        text_to_path.get_text_width_height_descent(name, FontProperties(), ismath=False)
    return f"{stand_in} (no font for its name)" if missing_glyphs else name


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


# ---- Across entries ----


def _figure_across(across: dict[str, dict[str, Any]]) -> Figure:
    """Draw each arm's difference from the baseline, entry by entry."""
    arms_at = [best_arms(part) for part in across.values()]
    arms = arms_at[0]
    unit = next(iter(across.values()))["unit"]
    size = (max(8, 3.5 + 1.2 * len(across)), max(4.2, 1 + 0.27 * len(arms)))
    figure = Figure(figsize=size, layout="constrained")
    axes = figure.subplots()
    baselines = [baseline.runs[0] for baseline, *_ in arms_at]
    places = _place_entries(axes, list(across), baselines)

    lines = [axes.axhline(0, linewidth=1, **_style(0))]
    spacing = min(9, 54 / len(arms))  # in points, so that no interval hides another
    for number in range(1, len(arms)):
        pairs = [(own[number], own[0]) for own in arms_at]
        shift = spacing * (number - len(arms) / 2)
        line = _trend(axes, places, pairs, unit, _style(number), shift)
        if not _are_sizes(baselines):  # nothing lies between two names
            line.set_linestyle("none")
        lines.append(line)

    tidy(axes, axes.get_xlabel(), f"{_judged(arms[0])} minus the baseline's\n({UNITS[unit]})")
    title = "Below 0 is better"
    if len(arms[0].runs) > 1:
        title += ". Bars are 95% intervals, and a filled mark is a clear verdict"
    axes.set_title(title, fontsize=10)
    labels = [_label(arm.name, f"arm {number}") for number, arm in enumerate(arms, start=1)]
    labels[0] += " (baseline)"
    legend = figure.legend(lines, labels, loc="outside right center", frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)
    return figure


def _are_sizes(baselines: list[Run]) -> bool:
    """Another text changes the number of parameters too, but only through its vocabulary."""
    counts = {run["parameters"] for run in baselines}
    datasets = {run["data"] for run in baselines}
    return len(counts) == len(baselines) and len(datasets) == 1


def _place_entries(axes: Axes, names: list[str], baselines: list[Run]) -> list[int]:
    """Lay out the horizontal axis, and return each entry's place on it."""
    labels = [_label(name, f"entry {number}") for number, name in enumerate(names, start=1)]
    labels = [textwrap.fill(label, 14) for label in labels]
    if _are_sizes(baselines):
        places = [run["parameters"] for run in baselines]
        labels = [f"{label}\n{count:,}" for label, count in zip(labels, places)]
        axes.set(xscale="log", xlabel="entry, and the baseline's number of parameters")
        axes.set_xlim(min(places) / 1.4, max(places) * 1.4)
        axes.minorticks_off()
    else:
        places = list(range(len(names)))
        axes.set(xlim=(-0.5, len(names) - 0.5), xlabel="entry")
    axes.set_xticks(places, labels, parse_math=False)
    return places


def _trend(
    axes: Axes,
    places: list[int],
    pairs: list[tuple[Arm, Arm]],
    unit: str,
    style: dict,
    shift: float,
) -> Line2D:
    """Draw one arm, which `pairs` holds at each entry with its baseline. Returns its line."""
    aside = ScaledTranslation(shift / 72, 0, axes.figure.dpi_scale_trans)
    shifted = axes.transData + aside
    colour = style["color"]
    means = {}
    for place, (arm, baseline) in zip(places, pairs):
        gaps = arm.differences(baseline, unit)
        judgement = verdict(arm, baseline, unit)
        if not gaps:  # a run broke down, so the line has a gap, and the verdict says why
            means[place] = np.nan
            upright = dict[str, Any](rotation=90, ha="center", va="center", size=8, color=colour)
            beside = axes.get_xaxis_transform() + aside
            axes.text(place, 0.5, judgement, transform=beside, **upright)
            continue
        mean, margin = paired.mean_and_margin(gaps, arm.comparisons)
        means[place] = mean
        fill = colour if judgement in ("better", "worse") else "white"
        mark = dict[str, Any](marker="D", ms=5, color=colour, mfc=fill, capsize=3, zorder=3)
        axes.errorbar(place, mean, yerr=margin, transform=shifted, **mark)
        # What is drawn with a shift does not move the limits by itself.
        axes.update_datalim([(place, mean - (margin or 0)), (place, mean + (margin or 0))])
    x, y = zip(*sorted(means.items()))
    (line,) = axes.plot(x, y, marker="D", ms=4, linewidth=1.3, transform=shifted, **style)
    return line
