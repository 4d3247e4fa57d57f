"""The figures of a run and of a study."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure


def plot_run(history: list[dict[str, float]], path: Path) -> None:
    figure = Figure(figsize=(6, 3.8), layout="constrained")
    axes = figure.subplots()
    steps = [line["step"] for line in history]
    for key, label in [
        ("train_loss", "training, since the last point"),
        ("val_loss", "validation"),
    ]:
        axes.plot(steps, [line[key] for line in history], marker="o", markersize=4, label=label)
    _tidy(axes, "step", "loss (nats per token)")
    axes.legend(frameon=False)
    figure.savefig(path, dpi=150)


def _tidy(axes: Axes, xlabel: str, ylabel: str) -> None:
    axes.set(xlabel=xlabel, ylabel=ylabel, axisbelow=True)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color="0.92")
