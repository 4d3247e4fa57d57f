"""What `study.py --enter` needs to set a new layer among the league's stored runs."""

from math import inf
from statistics import mean
from typing import Any

from nanopoly import TOP, guests
from nanopoly.build import build_model
from nanopoly.configurator import Config, convert
from nanopoly.files import load_json
from nanopoly.lab.report import Run, best_arms, loss_row
from nanopoly.lab.tables import format_table

BASELINE, ENTRY = "swiglu", "entry"  # the names of the two arms
_ROUNDING = 0.002  # nats: how far compiling, or another CPU, can move a run's loss


def stored() -> dict[str, Any]:
    return load_json(TOP / "results/league/study.json")


def entrant(layer: Any) -> tuple[str, dict[str, Any]]:
    """A layer's short name, and its `ffn` setting. Every entrant starts by the α rule."""
    (spec,) = guests.specs_of(convert("enter", layer, str | dict | bool))
    if not (name := str(spec.get("kind") or "").rpartition(":")[2]) or layer is True:
        raise ValueError("--enter needs a layer, as in --enter=mine.py:MyLayer")
    return name, dict(rescale=1) | spec


def check_weights(config: Config) -> None:
    model = build_model(config, vocab_size=2)
    weights = sum(p.numel() for p in model.blocks[0].ffn.parameters())
    if abs(excess := weights / (budget := 8 * model.config.n_embd**2) - 1) > 0.05:
        cause = f"the layer has {weights:,} weights, {excess:+.1%} from the budget of {budget:,}"
        raise ValueError(f"{cause} (8 × n_embd²); resize it to within 5%")


def agree(ours: Run, theirs: Run) -> bool:
    keys = "train_loss", "val_loss", "heldout_loss"
    gaps = [abs(ours["best"].get(key, inf) - theirs["best"][key]) for key in keys]
    return ours["data"] == theirs["data"] and max(gaps) <= _ROUNDING


def standings(study: dict[str, Any], name: str) -> str:
    """The league's table, best first. Each row is paired with the SwiGLU of its own study."""
    unit, rows = study["unit"], []
    league = best_arms(stored() | dict(unit=unit, split=study["split"]))
    baseline, entry = best_arms(study)
    entry.name = f"{name} (new)"
    for arm, rival in [*((arm, league[0]) for arm in league), (entry, baseline)]:
        row = {k: v for k, v in loss_row(arm, rival, unit).items() if k not in ("best", "final")}
        rows.append((mean(arm.differences(rival, unit) or [inf]), row))
    remark = "A stored run was trained again and agreed, so the new row is paired with those runs."
    if not baseline.runs[0].get("stored"):
        remark = (
            "The stored runs did not repeat here, or lack these seeds, so SwiGLU was trained afresh"
            " for the new row. The other rows are from elsewhere: compare with care."
        )
    table = format_table([row for _, row in sorted(rows, key=lambda pair: pair[0])])
    return f"\n## The league\n\n{table}\n\n{remark}\n"
