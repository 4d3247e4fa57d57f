"""From a study's runs to its answer: each arm against the first, seed by seed.

A study, as study.json holds it, is a dict of `name`, `unit`, `target_loss` and `runs`. A run is its
result.json with `arm`, `seed`, `learning_rate`, its costs and its timing added.
"""

import math
from dataclasses import dataclass, replace
from statistics import mean
from typing import Any

from nanopoly import paired
from nanopoly.lab.tables import escape, format_table, plus_minus

Run = dict[str, Any]
UNITS = {"nats": "nats per token", "bpc": "bits per character", "bpb": "bits per byte"}


def loss_key(unit: str, split: str = "val") -> str:
    return f"{split}_{'loss' if unit == 'nats' else unit}"


@dataclass
class Arm:
    """One arm at one learning rate: a run for each seed."""

    name: str
    runs: list[Run]
    split: str = "val"  # the text that judges it
    comparisons: int = 1  # how many intervals must hold at once

    @property
    def learning_rate(self) -> float:
        return self.runs[0]["learning_rate"]

    def best_losses(self, unit: str) -> dict[int, float]:
        """By seed, of the runs that finished."""
        finished = (run for run in self.runs if run["status"] == "finished")
        return {run["seed"]: run["best"][loss_key(unit, self.split)] for run in finished}

    def differences(self, baseline: "Arm", unit: str) -> list[float]:
        """Seed by seed. Empty if a run broke: survivors alone would flatter an unstable arm."""
        ours, theirs = self.best_losses(unit), baseline.best_losses(unit)
        whole = len(ours) == len(theirs) == len(self.runs)
        return [ours[seed] - theirs[seed] for seed in ours] if whole else []


def _arms_by_rate(study: dict[str, Any]) -> dict[str, list[Arm]]:
    grouped: dict[str, dict[float, Arm]] = {}
    rules = study.get("split", "val"), study.get("comparisons", 1)
    for run in study["runs"]:
        rates = grouped.setdefault(run["arm"], {})
        rates.setdefault(run["learning_rate"], Arm(run["arm"], [], *rules)).runs.append(run)
    return {name: list(rates.values()) for name, rates in grouped.items()}


def best_arms(study: dict[str, Any]) -> list[Arm]:
    """Each arm at its own best rate: the most seeds finished, and then the lowest mean loss."""

    def rank(arm: Arm) -> tuple[int, float]:
        losses = replace(arm, split="val").best_losses(study["unit"]).values()
        return -len(losses), mean(losses) if losses else math.inf

    return [min(arms, key=rank) for arms in _arms_by_rate(study).values()]


def verdict(arm: Arm, baseline: Arm, unit: str) -> str:
    for one, whose in [(arm, ""), (baseline, "the baseline ")]:
        if broken := [run["status"] for run in one.runs if run["status"] != "finished"]:
            return f"{whose}{broken[0]} in {len(broken)} of {len(one.runs)} seeds"
    if arm is baseline:
        return "baseline"
    if arm.runs[0]["identity"] == baseline.runs[0]["identity"]:
        return "same settings as the baseline"
    gap, margin = paired.mean_and_margin(arm.differences(baseline, unit), arm.comparisons)
    if margin is None:
        return "one seed: noise unknown"
    # The order of a sum can make a tiny, steady gap; so can a baseline from another machine.
    margin = max(margin, 5e-5 + baseline.runs[0].get("drift", 0))
    return "within noise" if abs(gap) <= margin else "better" if gap < 0 else "worse"


def format_study(study: dict[str, Any]) -> str:
    arms, unit = best_arms(study), study["unit"]
    losses = [loss for arm in arms for loss in replace(arm, split="val").best_losses(unit).values()]
    target = study["target_loss"] or max(losses, default=0)  # by default one that every run reaches
    seeds = ", ".join(str(run["seed"]) for run in arms[0].runs)
    whose = "best losses" if arms[0].split == "val" else "heldout losses"
    widened = f", corrected for {arms[0].comparisons} comparisons" * (arms[0].comparisons > 1)
    parts = [
        f"# {escape(study['name'])}",
        f"Validation loss in {UNITS[unit]}, seeds {seeds}. The difference is of the {whose}, "
        f"from {escape(arms[0].name)} at the same seed, with a 95% interval{widened}; "
        "below 0 is better.",
        format_table([loss_row(arm, arms[0], unit) for arm in arms]),
        *_unsettled(arms, unit),
        f"Costs, as means over the seeds. The target loss is {target:.4f}.",
        format_table([_cost_row(arm, unit, target) for arm in arms]),
    ]
    if any(not run["solo"] for arm in arms for run in arm.runs):
        remedy = "For times, run with --solo and a new --out_dir."
        parts.append(f"shared: the runs were side by side, so their times do not count. {remedy}")
    if own := [escape(arm.name) for arm in arms if arm.runs[0].get("own_start")]:
        parts.append(f"Judged with a start of their own, and not the host's: {', '.join(own)}.")
    if len({run.get("compiled") for run in study["runs"] if run["step"]}) > 1:
        parts.append("Only some runs were compiled. For times that compare, set --compile.")
    if len({run.get("dtype") for run in study["runs"] if run["step"]}) > 1:
        parts.append("Only some runs trained in bfloat16. For one precision, set --dtype.")
    for key, tried in study.get("tuning", {}).items():
        parts.append(f"Tuning {escape(key)}: best loss on seed {study['tuning_seed']} alone.")
        parts.append(format_table(_tuning_rows(tried)))
    if len(study["runs"]) > sum(len(arm.runs) for arm in arms):  # there was a sweep
        rows = [_rate_row(_arms_by_rate(study)[arm.name], arm, unit) for arm in arms]
        parts += ["Mean best loss by rate. Above, each arm is at its own best.", format_table(rows)]
    return "\n\n".join(parts) + "\n"


def _unsettled(arms: list[Arm], unit: str) -> list[str]:
    needs = []
    for arm in arms:
        if verdict(arm, arms[0], unit) == "within noise":
            n = paired.seeds_needed(arm.differences(arms[0], unit), arm.comparisons)
            needs.append(f"{escape(arm.name)} {f'about {n}' if n <= 1000 else 'over 1,000'}")
    return [f"Seeds that would settle a gap of that size: {'; '.join(needs)}."] if needs else []


def _tuning_rows(tried: dict[str, list[list]]) -> list[dict[str, str]]:
    """From {arm: its (value, loss) pairs}. A run that diverged has no loss."""
    values = list(dict.fromkeys(str(value) for pairs in tried.values() for value, _ in pairs))
    if is_numeric := all(type(v) in (int, float) for pairs in tried.values() for v, _ in pairs):
        values.sort(key=float)
    rows = []
    for arm, pairs in tried.items():
        cells = {str(v): "diverged" if loss is None else f"{loss:.4f}" for v, loss in pairs}
        best, own = str(best_value(pairs)), [value for value in values if value in cells]
        at_an_end = is_numeric and best in (own[0], own[-1])
        row = {"arm": arm} | {value: cells.get(value, "-") for value in values}
        rows.append(row | {"chosen": best + ", an end of the range" * at_an_end})
    return rows


def best_value(pairs: list[list]) -> Any:
    return min(pairs, key=lambda pair: math.inf if pair[1] is None else pair[1])[0]


def loss_row(arm: Arm, baseline: Arm, unit: str) -> dict[str, str]:
    key, heldout_key = loss_key(unit), loss_key(unit, "heldout")
    best = [f"{run['best'][key]:.4f}" if run["best"] else "-" for run in arm.runs]
    heldout = [run["best"].get(heldout_key) for run in arm.runs]
    gaps = [] if arm is baseline else arm.differences(baseline, unit)
    ours, theirs = arm.best_losses(unit), baseline.best_losses(unit)
    wins = sum(ours[seed] < theirs.get(seed, math.inf) for seed in ours)
    return {
        "arm": arm.name,
        "best": " ".join(best),
        "final": " ".join(_ending(run, key) for run in arm.runs),
        "heldout": "-" if None in heldout else f"{mean(heldout):.4f}",
        "difference": plus_minus(*paired.mean_and_margin(gaps, arm.comparisons)) if gaps else "-",
        "wins": "-" if arm is baseline else f"{wins} of {len(arm.runs)}",
        "verdict": verdict(arm, baseline, unit),
    }


def _ending(run: Run, key: str) -> str:
    if run["status"] == "finished":
        return f"{run['history'][-1][key]:.4f}"
    return f"diverged@{run['step']}" if run["status"] == "diverged" else run["status"]


def _cost_row(arm: Arm, unit: str, target: float) -> dict[str, str]:
    def timed(values: list[tuple[Run, float]], digits: int) -> str:
        alone = [value for run, value in values if run["solo"]]
        return f"{mean(alone):.{digits}f}" if alone else "shared" if values else "-"

    first, ran = arm.runs[0], [run for run in arm.runs if run["step"]]
    hits = []  # each run that reached the target, and the first line of its history that did
    for run in arm.runs:
        hits += [(run, line) for line in run["history"] if line[loss_key(unit)] <= target][:1]
    # A killed study leaves no time: None, or 0.0 in older files.
    process = [(run, run["process_seconds"]) for run in ran]
    lost = any(run["solo"] and not seconds for run, seconds in process)
    missed = f"reached in {len(hits)} of {len(arm.runs)}" if len(hits) < len(arm.runs) else ""
    tokens = [line["step"] * run["tokens_per_step"] for run, line in hits]
    return {
        "arm": arm.name,
        "parameters": f"{first['parameters']:,}",
        "multiplications/token": f"{first['multiplications']:,}",
        "ms/step": timed([(run, 1000 * run["seconds"] / run["step"]) for run in ran], 1),
        "process s": "unknown" if lost else timed(process, 1),
        "tokens to target": missed or f"{mean(tokens):,.0f}",
        "s to target": "-" if missed else timed([(run, line["seconds"]) for run, line in hits], 1),
    }


def _rate_row(rates: list[Arm], best: Arm, unit: str) -> dict[str, str]:
    row = {"arm": best.name}
    for arm in rates:
        losses = list(arm.best_losses(unit).values())
        whole = len(losses) == len(arm.runs)
        row[f"{arm.learning_rate:g}"] = f"{mean(losses):.4f}" if whole else verdict(arm, arm, unit)
    tried = [arm.learning_rate for arm in rates]
    warning = ", an end of the range" if best.learning_rate in (min(tried), max(tried)) else ""
    return row | {"best rate": f"{best.learning_rate:g}{warning}"}
