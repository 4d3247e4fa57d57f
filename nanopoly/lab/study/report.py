"""From a study's runs to its answer: each arm against the first, seed by seed.

A study, as study.json holds it, is a dict of `name`, `unit`, `target_loss` and `runs`. A run is its
result.json, with its `arm`, `seed`, `learning_rate`, costs and timing added. A study across
entries is a dict of `name` and `across`, which holds such a study for each entry.
"""

import math
import re
from dataclasses import dataclass, replace
from statistics import mean
from typing import Any

from nanopoly import old_formats, paired
from nanopoly.lab.tables import escape, format_table, plus_minus

Run = dict[str, Any]
UNITS = {"nats": "nats per token", "bpc": "bits per character", "bpb": "bits per byte"}
_ROUNDING = 5e-5  # adding numbers in another order can make a steady gap of this size


def loss_key(unit: str, split: str = "val") -> str:
    return f"{split}_{'loss' if unit == 'nats' else unit}"


@dataclass
class Arm:
    name: str
    runs: list[Run]  # one for each seed
    split: str = "val"  # the text that judges it
    comparisons: int = 1  # how many intervals must hold at once

    def best_losses(self, unit: str) -> dict[int, float]:
        """By seed, of the runs that finished."""
        finished = (run for run in self.runs if run["status"] == "finished")
        return {run["seed"]: run["best"][loss_key(unit, self.split)] for run in finished}

    def differences(self, baseline: "Arm", unit: str) -> list[float]:
        """Seed by seed. Empty if any run broke, since the rest would flatter an unstable arm."""
        ours = self.best_losses(unit)
        theirs = baseline.best_losses(unit)
        is_whole = len(ours) == len(theirs) == len(self.runs)
        return [ours[seed] - theirs[seed] for seed in ours] if is_whole else []

    def wins(self, baseline: "Arm", unit: str) -> int:
        """In how many seeds its loss was the lower one."""
        theirs = baseline.best_losses(unit)
        ours = self.best_losses(unit)
        return sum(ours[seed] < theirs.get(seed, math.inf) for seed in ours)

    @property
    def unknown_roles(self) -> set[str]:
        """The parameters whose names and types give no role, without their block's number."""
        names = self.runs[0].get("unknown_roles", [])
        return {re.sub(r"^blocks\.\d+\.", "", name) for name in names}

    @property
    def lacks_proj_out(self) -> bool:
        return self.runs[0].get("lacks_proj_out", False)


def entries(study: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """The study at each entry. An ordinary study is its own only entry, with an empty name."""
    return study.get("across", {"": study})


def best_arms(study: dict[str, Any]) -> list[Arm]:
    """Each arm at its tuned settings, with the baseline first."""
    split = study.get("split", "val")
    comparisons = study.get("comparisons", 1)
    by_arm = old_formats.runs_by_arm(study)
    return [Arm(name, runs, split, comparisons) for name, runs in by_arm.items()]


def best_value(pairs: list[list]) -> Any:
    """From tuning's [value, loss] pairs. A run that diverged has no loss."""
    value, _ = min(pairs, key=lambda pair: math.inf if pair[1] is None else pair[1])
    return value


def verdict(arm: Arm, baseline: Arm, unit: str) -> str:
    for one, whose in [(arm, ""), (baseline, "the baseline ")]:
        broken = [run["status"] for run in one.runs if run["status"] != "finished"]
        if broken:
            return f"{whose}{broken[0]} in {len(broken)} of {len(one.runs)} seeds"
    if arm is baseline:
        return "baseline"
    if arm.runs[0]["identity"] == baseline.runs[0]["identity"]:
        return "same settings as the baseline"
    differences = arm.differences(baseline, unit)
    if not any(differences):
        return "identical to the baseline"
    if _only_one_lacks_proj_out(arm, baseline):
        return "no verdict: no proj_out"
    if _only_one_missed_muon(arm, baseline):
        return "no verdict: partly without Muon"
    gap, margin = paired.mean_and_margin(differences, arm.comparisons)
    if margin is None:
        return "one seed: noise unknown"
    if abs(gap) <= max(margin, _ROUNDING):
        return "within noise"
    return "better" if gap < 0 else "worse"


def _only_one_lacks_proj_out(arm: Arm, baseline: Arm) -> bool:
    return arm.lacks_proj_out != baseline.lacks_proj_out


def _only_one_missed_muon(arm: Arm, baseline: Arm) -> bool:
    has_muon = "muon" in (arm.runs[0].get("optimizer"), baseline.runs[0].get("optimizer"))
    return has_muon and arm.unknown_roles != baseline.unknown_roles


# ---- study.md ----


def format_study(study: dict[str, Any]) -> str:
    if "across" in study:
        return _format_across(study)
    arms = best_arms(study)
    baseline = arms[0]
    unit = study["unit"]
    losses = [loss for arm in arms for loss in replace(arm, split="val").best_losses(unit).values()]
    target = study["target_loss"] or max(losses, default=0)  # by default one that every run reaches

    parts = [
        f"# {escape(study['name'])}",
        _introduction(baseline, unit),
        format_table([loss_row(arm, baseline, unit) for arm in arms]),
        *_remarks_on_losses(study, arms),
        f"Costs, as means over the seeds. The target loss is {target:.4f}.",
        format_table([_cost_row(arm, unit, target) for arm in arms]),
        *_remarks_on_costs(study),
    ]
    for key, tried in study.get("tuning", {}).items():
        parts.append(f"Tuning {escape(key)}: best loss on seed {study['tuning_seed']} alone.")
        parts.append(format_table(_tuning_rows(tried)))
    return "\n\n".join(parts) + "\n"


def _format_across(study: dict[str, Any]) -> str:
    rows = []
    for entry, part in study["across"].items():
        arms = best_arms(part)
        for arm in arms:
            row = {"entry": entry, "arm": arm.name, "parameters": f"{arm.runs[0]['parameters']:,}"}
            row |= loss_row(arm, arms[0], part["unit"])
            del row["final"]
            for key, tried in part["tuning"].items():
                if arm.name in tried:
                    row[f"tuned {key}"] = _choice(tried[arm.name])
            rows.append(row)
    first = next(iter(study["across"].values()))
    parts = [
        f"# {escape(study['name'])}",
        _introduction(best_arms(first)[0], first["unit"]),
        format_table(rows),
        "Each arm is compared with the baseline at its own entry. An entry's folder has its whole "
        "report, with the costs, the tuning, and what to do about a missing verdict.",
    ]
    return "\n\n".join(parts) + "\n"


def _introduction(baseline: Arm, unit: str) -> str:
    seeds = ", ".join(str(run["seed"]) for run in baseline.runs)
    judged = "best losses" if baseline.split == "val" else "heldout losses"
    interval = "a 95% interval"
    if baseline.comparisons > 1:
        interval += f", corrected for {baseline.comparisons} comparisons"
    return (
        f"Validation loss in {UNITS[unit]}, seeds {seeds}. The difference is of the {judged}, "
        f"from {escape(baseline.name)} at the same seed, with {interval}; below 0 is better."
    )


def loss_row(arm: Arm, baseline: Arm, unit: str) -> dict[str, str]:
    key = loss_key(unit)
    best = [f"{run['best'][key]:.4f}" if run["best"] else "-" for run in arm.runs]
    heldout = [run["best"].get(loss_key(unit, "heldout")) for run in arm.runs]
    gaps = [] if arm is baseline else arm.differences(baseline, unit)
    return {
        "arm": arm.name,
        "best": " ".join(best),
        "final": " ".join(_ending(run, key) for run in arm.runs),
        "heldout": "-" if None in heldout else f"{mean(heldout):.4f}",
        "difference": plus_minus(*paired.mean_and_margin(gaps, arm.comparisons)) if gaps else "-",
        "wins": "-" if arm is baseline else f"{arm.wins(baseline, unit)} of {len(arm.runs)}",
        "verdict": verdict(arm, baseline, unit),
    }


def _ending(run: Run, key: str) -> str:
    if run["status"] == "finished":
        return f"{run['history'][-1][key]:.4f}"
    return f"diverged@{run['step']}" if run["status"] == "diverged" else run["status"]


def _remarks_on_losses(study: dict[str, Any], arms: list[Arm]) -> list[str]:
    remarks = []
    needs = []
    for arm in arms:
        if verdict(arm, arms[0], study["unit"]) == "within noise":
            n = paired.seeds_needed(arm.differences(arms[0], study["unit"]), arm.comparisons)
            needs.append(escape(arm.name) + (f" about {n}" if n <= 1000 else " over 1,000"))
    if needs:
        remarks.append(f"Seeds that would settle a gap of that size: {'; '.join(needs)}.")

    offered_both = study.get("tuning", {}).get("ffn_init", {})
    for arm in arms:
        name = escape(arm.name)
        if arm.runs[0].get("own_start"):
            remarks.append(f"{name} is judged with its own initialisation.")
        elif arm.name in offered_both:
            remarks.append(f"{name} is judged with the model's initialisation, which beat its own.")
        if arm.lacks_proj_out and any(_only_one_lacks_proj_out(other, arm) for other in arms):
            remarks.append(
                f"In {name}, no nn.Linear of the layer is named proj_out, so out_std and rescale "
                "cannot treat it as they treat the others. For a verdict, give that name to the "
                "one that writes its output."
            )
        if arm.unknown_roles and any(_only_one_missed_muon(other, arm) for other in arms):
            names = escape(", ".join(sorted(arm.unknown_roles)))
            remarks.append(
                f"In {name}, AdamW trained {names}, while Muon trained the matrices. For a "
                "verdict, say what such a parameter is. Make a matrix an nn.Linear, end a gain's "
                "name in gain, and name any other table weight."
            )
    return remarks


def _remarks_on_costs(study: dict[str, Any]) -> list[str]:
    remarks = []
    ran = [run for run in study["runs"] if run["step"]]
    if not all(run["solo"] for run in study["runs"]):
        remedy = "For times, run with --solo and a new --out_dir."
        remarks.append(f"shared: the runs were side by side, so their times do not count. {remedy}")
    if len({run.get("compiled") for run in ran}) > 1:
        remarks.append("Only some runs were compiled. For times that compare, set --compile.")
    if len({run.get("dtype") for run in ran}) > 1:
        remarks.append("Only some runs trained in bfloat16. For one precision, set --dtype.")
    return remarks


def _cost_row(arm: Arm, unit: str, target: float) -> dict[str, str]:
    ran = [run for run in arm.runs if run["step"]]
    step_times = [(run, 1000 * run["seconds"] / run["step"]) for run in ran]
    process_times = [(run, run["process_seconds"]) for run in ran]
    is_time_lost = any(run["solo"] and not run["process_seconds"] for run in ran)  # by a kill -9
    row = {
        "arm": arm.name,
        "parameters": f"{arm.runs[0]['parameters']:,}",
        "multiplications/token": f"{arm.runs[0]['multiplications']:,}",
        "ms/step": _mean_time(step_times),
        "process s": "unknown" if is_time_lost else _mean_time(process_times),
    }

    hits = []  # each run that reached the target, with the first evaluation that did
    for run in arm.runs:
        lines = [line for line in run["history"] if line[loss_key(unit)] <= target]
        if lines:
            hits.append((run, lines[0]))
    if len(hits) < len(arm.runs):
        reached = f"reached in {len(hits)} of {len(arm.runs)}"
        return row | {"tokens to target": reached, "s to target": "-"}
    tokens = mean(line["step"] * run["tokens_per_step"] for run, line in hits)
    seconds = _mean_time([(run, line["seconds"]) for run, line in hits])
    return row | {"tokens to target": f"{tokens:,.0f}", "s to target": seconds}


def _mean_time(times: list[tuple[Run, float]]) -> str:
    """Only the runs that had the machine to themselves count."""
    if not times:
        return "-"
    alone = [time for run, time in times if run["solo"]]
    return f"{mean(alone):.1f}" if alone else "shared"


def _tuning_rows(tried: dict[str, list[list]]) -> list[dict[str, str]]:
    """From each arm's [value, loss] pairs."""
    values = [value for pairs in tried.values() for value, _ in pairs]
    columns = list(dict.fromkeys(map(str, sorted(values) if _are_numbers(values) else values)))
    rows = []
    for arm, pairs in tried.items():
        cells = {str(v): "diverged" if loss is None else f"{loss:.4f}" for v, loss in pairs}
        row = {column: cells.get(column, "-") for column in columns}
        rows.append({"arm": arm} | row | {"chosen": _choice(pairs)})
    return rows


def _choice(pairs: list[list]) -> str:
    values = [value for value, _ in pairs]
    best = best_value(pairs)
    if _are_numbers(values) and best in (min(values), max(values)):
        return f"{best}, an end of the range"
    return str(best)


def _are_numbers(values: list) -> bool:
    return all(type(value) in (int, float) for value in values)


# ---- study.csv ----


def spreadsheet_rows(study: dict[str, Any]) -> list[dict[str, Any]]:
    """A row for each arm at each entry, with one plain number in a cell, or None."""
    rows = []
    for entry, part in entries(study).items():
        arms = best_arms(part)
        for arm in arms:
            row = _spreadsheet_row(arm, arms[0], part["unit"])
            rows.append({"entry": entry} | row if entry else row)
    return rows


def _spreadsheet_row(arm: Arm, baseline: Arm, unit: str) -> dict[str, Any]:
    losses = arm.best_losses(unit).values()
    gaps = [] if arm is baseline else arm.differences(baseline, unit)
    difference, margin = paired.mean_and_margin(gaps, arm.comparisons) if gaps else (None, None)
    return dict(
        arm=arm.name,
        parameters=arm.runs[0]["parameters"],
        multiplications=arm.runs[0]["multiplications"],
        unit=unit,
        split=arm.split,
        seeds=len(arm.runs),
        loss=mean(losses) if len(losses) == len(arm.runs) else None,
        difference=difference,
        margin=margin,
        wins=None if arm is baseline else arm.wins(baseline, unit),
        verdict=verdict(arm, baseline, unit),
    )
