"""What a run tells its user besides its losses: a table, advice, a plot, Weights & Biases."""

import re
from pathlib import Path
from typing import Any

from nanopoly.configurator import Config
from nanopoly.files import write_atomically
from nanopoly.model_files import has_guest

_OVERFITTED = 1.05  # a validation loss this many times the best one is well above it
# The parameters of the built-in models, by the ends of their names.
_BUILT_IN = re.compile(
    r"(tokens|positions|token_embedding|position_embedding|head|attn\.(qkv|factor|proj|proj_out)"
    r"|ffn|ffn\.proj_in|ffn\.proj_out|merge|(attn_|ffn_)?norm)\.weight"
    r"|((attn_|ffn_)?norm\.|ffn\.)?bias|(attn|ffn)_mix\.shares|ffn\.alpha|gain"
)


def describe_parameters(model: Any, optimizers: list, config: Config) -> list[str]:
    """How training treats the parameters of a guest, and any that no built-in model has."""
    lists_ffns = has_guest(config.ffn)
    short_names = {}
    for name, p in model.named_parameters():
        # One row stands for all the blocks, and for all the experts in a layer.
        short = re.sub(r"^(blocks|bottlenecks)\.\d+\.", "", name)
        short = re.sub(r"\d+(?=\.\w+\.)", "*", short)
        if (lists_ffns and short.startswith("ffn.")) or not _BUILT_IN.fullmatch(short):
            short_names[p] = f"{short:32} {model.roles[name]:9}"
    rows = set()
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            treatment = f"{type(optimizer).__name__:6} decay {group.get('weight_decay', 0):g}"
            rows |= {f"  {short_names[p]} {treatment}" for p in group["params"] if p in short_names}
    return sorted(rows)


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


def wandb_run(config: Config, saved: dict[str, Any] | None) -> Any:
    """A run that resumes from the checkpoint `saved` goes on with its curve."""
    earlier_id = saved.get("wandb_id") if saved and config.init_from == "resume" else None
    try:
        import wandb
    except ImportError as error:
        raise ValueError("wandb_log needs the wandb package: pip install wandb") from error
    name = config.wandb_run_name or Path(config.out_dir).name
    try:
        return wandb.init(
            project=config.wandb_project,
            dir=config.out_dir,
            name=name,
            config=vars(config),
            id=earlier_id,
            resume="allow" if earlier_id else None,
        )
    except wandb.Error as error:
        raise ValueError(f"wandb: {error}\nWANDB_MODE=offline needs no account") from error
