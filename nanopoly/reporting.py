"""Where a run's numbers go besides the terminal: a plot, and Weights & Biases."""

from pathlib import Path
from typing import Any

from nanopoly.configurator import Config
from nanopoly.files import write_atomically

_OVERFITTED = 1.05  # a validation loss this many times the best one is well above it


def overfitting_advice(best: dict[str, Any], last: dict[str, Any]) -> str | None:
    """What to tell the user if validation got worse while training got better."""
    if last["val_loss"] < _OVERFITTED * best["val_loss"] or last["train_loss"] is None:
        return None
    if last["train_loss"] >= (best["train_loss"] or best["val_loss"]):
        return None  # both got worse, which is another trouble
    return (
        f"The model overfitted: its validation loss rose from {best['val_loss']:.4f} to "
        f"{last['val_loss']:.4f}, while its training loss fell.\n"
        f"best.pt holds the best step, {best['step']}. "
        "Try more text, a lower --max_iters, --dropout=0.2 or a smaller --n_embd."
    )


def plot_losses(history: list[dict[str, Any]], path: Path) -> None:
    from matplotlib.figure import Figure  # here, since importing matplotlib takes a second

    figure = Figure(figsize=(6, 3.8), layout="constrained")
    axes = figure.subplots()
    steps = [line["step"] for line in history]
    labels = dict(train_loss="training, since the last point", val_loss="validation")
    for key, label in labels.items():
        axes.plot(steps, [line[key] for line in history], marker="o", markersize=4, label=label)
    axes.set(xlabel="step", ylabel="loss (nats per token)")
    axes.legend(frameon=False)
    with write_atomically(path) as file:
        figure.savefig(file, dpi=150, format="png")


def wandb_run(config: Config) -> Any:
    try:
        import wandb
    except ImportError as error:
        raise ValueError("wandb_log needs the wandb package: pip install wandb") from error
    name = config.wandb_run_name or Path(config.out_dir).name
    try:
        return wandb.init(
            project=config.wandb_project, dir=config.out_dir, name=name, config=vars(config)
        )
    except wandb.Error as error:
        raise ValueError(f"wandb: {error}\nWANDB_MODE=offline needs no account") from error
