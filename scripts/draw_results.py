"""The figures of docs/results.md that a study's own study.png does not give."""

from pathlib import Path
from statistics import mean

from matplotlib.figure import Figure

from nanopoly.lab.plots import _COLOURS, _curve, _tidy
from nanopoly.lab.report import best_arms
from scripts.evidence import PAGE_NOISE, Study, step_cost


def _rates(study: Study) -> Figure:
    figure = Figure(figsize=(6, 3.6), layout="constrained")
    axes, stored = figure.subplots(), study.stored["runs"]
    for arm, colour in zip(best_arms(study.stored), _COLOURS):
        runs = [run for run in stored if run["arm"] == arm.name]
        rates, losses = zip(*((run["learning_rate"], run["best"]["val_loss"]) for run in runs))
        axes.semilogx(rates, losses, marker="o", color=colour, label=arm.name)
    axes.set_xticks(rates, [f"{rate:g}" for rate in rates])
    axes.minorticks_off()
    axes.legend(frameon=False)
    lowest = min(run["best"]["val_loss"] for run in stored)
    axes.set_ylim(lowest - 0.02, lowest + 0.33)  # the worst rates would hide the gaps that matter
    axes.set_title("The worst losses are off the top", fontsize=10)
    _tidy(axes, "learning rate (the paper's is 0.0003)", "best validation loss (nats), seed 1")
    return figure


def _pyramid(study: Study) -> Figure:
    figure = Figure(figsize=(12, 3.8), layout="constrained")
    by_step, by_time, gaps = figure.subplots(1, 3)
    by_time.sharey(by_step)
    for arm, colour in zip(best_arms(study.stored), _COLOURS):
        cost = step_cost(arm.name)
        runs = [
            run | dict(history=[line | dict(time=line["step"] * cost) for line in run["history"]])
            for run in arm.runs
        ]
        _curve(by_step, runs, "step", "bpc", dict(color=colour))
        _curve(by_time, runs, "time", "bpc", dict(color=colour))
        by_time.plot([], [], color=colour, label=f"{arm.name}, {cost:.2f}× a step")
        steps = [line["step"] for line in arm.runs[0]["history"]]
        behind = [
            study.loss_after(arm.name, share) - study.loss_after("transformer", share)
            for share in (step / steps[-1] for step in steps)
        ]
        gaps.plot(steps, [mean(gap.by_seed.values()) for gap in behind], ".-", color=colour)
    by_time.legend(frameon=False)
    _tidy(by_step, "step", "validation loss (bits per character)")
    _tidy(by_time, "time, in steps of the transformer", "")
    _tidy(gaps, "step", "mean loss minus the transformer's")
    return figure


def _map(study: Study) -> Figure:
    loss = {arm.name: mean(study[arm.name].by_seed.values()) for arm in best_arms(study.stored)}
    arms = sorted(loss, key=loss.__getitem__)

    def probed(name: str, label: str) -> list[float]:
        return [mean(study.probe(name, arm, label).by_seed.values()) for arm in arms]

    figure = Figure(figsize=(12, 1.2 + 0.26 * len(arms)), layout="constrained")
    gaps, ablate, noise = figure.subplots(1, 3, sharey=True, width_ratios=[3, 2, 2])
    gaps.axvspan(-PAGE_NOISE, PAGE_NOISE, color="0.88")
    bars = gaps.barh(arms, [loss[arm] - loss["transformer"] for arm in arms], color=_COLOURS[1])
    gaps.bar_label(bars, fmt="%+.3f", padding=3, size=8)
    gaps.margins(x=0.18, y=0.01)
    gaps.invert_yaxis()
    _tidy(gaps, "loss minus the transformer's (left is better; grey is noise)", "")

    for row, arm in enumerate(arms):
        if study.was_probed("ablate", arm):
            rise = mean(study.probe("ablate", arm, "FFN off in block 1, 2").by_seed.values())
            ablate.bar_label(ablate.barh(row, rise, color=_COLOURS[2]), fmt="%.2f", padding=3)
        else:
            ablate.text(0, row, " no FFN there", va="center", color="0.4", size=8)
    ablate.margins(x=0.2)
    _tidy(ablate, "rise with the FFNs of blocks 1 and 2 off", "")

    for label, start, marker, colour in [
        ("noisy weights", "weights times", "o", _COLOURS[0]),
        ("noisy values", "values plus", "s", _COLOURS[3]),
        ("dropped values", "20% of values", "^", _COLOURS[4]),
    ]:
        noise.plot(probed("noise", start), range(len(arms)), marker, color=colour, label=label)
    noise.set_xlim(left=0)
    figure.legend(loc="outside upper right", ncols=3, frameon=False)
    _tidy(noise, "rise under noise", "")
    figure.suptitle(
        "Bits per character, after 1,000 steps with one seed", x=0.01, ha="left", size=10
    )
    return figure


def draw(results: Path, images: Path) -> None:
    for name, figure in [("triplu_rates", _rates), ("pyramid", _pyramid), ("pyramid_map", _map)]:
        figure(Study(results / name)).savefig(images / f"results_{name}.png", dpi=130)
