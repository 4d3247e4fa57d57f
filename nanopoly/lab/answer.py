"""Does TriPLU beat SwiGLU? Every stored setting in which both were tuned alike, in one picture."""

import math
from dataclasses import dataclass
from typing import Any

from matplotlib.figure import Figure

from nanopoly import TOP, paired
from nanopoly.files import load_json
from nanopoly.lab.study.plots import COLOURS, tidy
from nanopoly.lab.study.report import Arm, best_arms, entries


@dataclass
class Setting:
    study: str  # its folder in results/
    text: str
    tokens: str
    width: int
    optimizer: str
    entry: str = ""  # of a study across sizes

    def stored(self) -> dict[str, Any]:
        study = load_json(TOP / "results" / self.study / "study.json")
        return entries(study)[self.entry]

    def arms(self) -> tuple[Arm, Arm]:
        """TriPLU's runs, and SwiGLU's."""
        by_name = {arm.name: arm for arm in best_arms(self.stored())}
        return by_name["triplu"], by_name["swiglu"]

    def differences(self) -> list[float]:
        """TriPLU's loss minus SwiGLU's for each seed, in nats per character whatever the tokens."""
        triplu, swiglu = self.arms()
        return [bits * math.log(2) for bits in triplu.differences(swiglu, "bpc")]

    def labels(self) -> dict[str, str]:
        triplu, _ = self.arms()
        return {
            "Text": self.text,
            "Tokens": self.tokens,
            "Width": str(self.width),
            "Steps": f"{triplu.runs[0]['step']:,}",
            "Optimizer": self.optimizer,
            "Seeds": str(len(triplu.runs)),
            "Scale\ntuned": "yes" if "ffn.rescale" in self.stored()["tuning"] else "no",
            "Judged\non": "heldout" if triplu.split == "heldout" else "validation",
        }


SETTINGS = [
    Setting("code_ladder", "Python code", "characters", 48, "Muon", entry="48"),
    Setting("code_ladder", "Python code", "characters", 96, "Muon", entry="96"),
    Setting("code_ladder", "Python code", "characters", 192, "Muon", entry="192"),
    Setting("code_ladder", "Python code", "characters", 384, "Muon", entry="384"),
    Setting("league_half", "TinyStories", "characters", 48, "Muon"),
    Setting("league", "TinyStories", "characters", 96, "Muon"),
    Setting("league_twice", "TinyStories", "characters", 192, "Muon"),
    Setting("league_long", "TinyStories", "characters", 96, "Muon"),
    Setting("shakespeare_duel", "Shakespeare", "characters", 96, "Muon"),
    Setting("code_duel", "Python code", "characters", 96, "Muon"),
    Setting("triplu_char_tuned", "TinyStories", "characters", 96, "AdamW"),
    Setting("league_wikitext", "WikiText-2", "word pieces", 96, "Muon"),
    Setting("triplu_bpe_tuned", "TinyStories", "word pieces", 96, "AdamW"),
]
# Where the labels start, as shares of their panel.
_COLUMN_EDGES = 0.0, 0.165, 0.33, 0.425, 0.515, 0.66, 0.755, 0.855


def draw(figure: Figure) -> None:
    """A row for each setting: its labels, and then its mean difference with a 95% interval."""
    table, gaps = figure.subplots(1, 2, sharey=True, width_ratios=[2, 1])
    table.axis("off")
    for x, heading in zip(_COLUMN_EDGES, SETTINGS[0].labels()):
        table.text(x, -0.9, heading, weight="bold", va="center")
    for row, setting in enumerate(SETTINGS):
        for x, label in zip(_COLUMN_EDGES, setting.labels().values()):
            table.text(x, row, label, va="center")
        mean, margin = paired.mean_and_margin(setting.differences())
        assert margin is not None
        colour = "0.45"  # the interval includes zero
        if abs(mean) > margin:
            colour = COLOURS[1] if mean < 0 else COLOURS[2]
        gaps.errorbar(mean, row, xerr=margin, marker="o", markersize=5, capsize=3, color=colour)
        beside = gaps.get_yaxis_transform()
        gaps.text(1.02, row, f"{mean:+z.3f} ± {margin:.3f}", va="center", transform=beside)

    gaps.axvline(0, color="0.2", linewidth=1, zorder=1)
    gaps.text(0, -0.9, "← TriPLU is better  ", ha="right", va="center", color=COLOURS[1])
    gaps.set_ylim(len(SETTINGS) - 0.4, -1.4)
    tidy(gaps, "TriPLU's loss minus SwiGLU's,\nin nats per character, with its 95% interval", "")
    gaps.set_yticks([])
    gaps.spines["left"].set_visible(False)
