"""Read a stored study and its probes, and say whether the numbers bear a comparison out."""

import math
import re
import shlex
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from nanopoly.files import load_json
from nanopoly.lab.study.report import Run, best_arms, loss_key
from paired import mean_and_margin

# From weakest to strongest. A claim with several parts gets the verdict of its weakest.
VERDICTS = FAILS, NOT_RUN, NOISE, HOLDS = "does not hold", "not run", "within noise", "holds"
ARTICLE_NOISE = 0.05  # bits per character: the n-gon article treats a smaller gap as noise
RESULTS = Path(__file__).parent.parent / "results"
STORIES = RESULTS / "stories"  # the pyramid's studies on TinyStories, in place of program code


class NotRun(Exception):
    """A study, an arm or a probe that a claim needs is not among the results."""


@dataclass(frozen=True)
class Finding:
    text: str
    verdict: str
    subject: str = ""  # tells it from the other findings of its claim

    def about(self, subject: str) -> "Finding":
        return Finding(self.text, self.verdict, subject)


@dataclass(frozen=True)
class Score:
    """One number for each seed. A loss is infinite where the run diverged."""

    name: str
    by_seed: dict[int, float]

    def __add__(self, other: "Score") -> "Score":
        return Score(self.name, {seed: a + b for seed, a, b in self._pairs(other)})

    def __sub__(self, other: "Score") -> "Score":
        return Score(self.name, {seed: a - b for seed, a, b in self._pairs(other)})

    def named(self, name: str) -> "Score":
        return Score(name, self.by_seed)

    def _pairs(self, other: "Score") -> list[tuple[int, float, float]]:
        if self.by_seed.keys() != other.by_seed.keys():
            raise ValueError(f"{self.name} and {other.name} do not have the same seeds")
        return [(seed, value, other.by_seed[seed]) for seed, value in self.by_seed.items()]


class Study:
    """A folder of results/: a study.json, and beside it the tables of `probe.py --save`."""

    def __init__(self, folder: Path) -> None:
        if not (folder / "study.json").exists():
            raise NotRun
        self.folder, self.stored = folder, load_json(folder / "study.json")
        text = ["--dataset=tinystories_2mb"] if folder.parent == STORIES else []
        self.commands = [shlex.join(["study.py", *self.stored["command"], *text])]

    def runs(self, arm: str) -> list[Run]:
        runs = {one.name: one.runs for one in best_arms(self.stored)}.get(arm, [])
        if not runs or any(run["status"] == "failed" for run in runs):  # a crash is no evidence
            raise NotRun
        return runs

    def __getitem__(self, arm: str) -> Score:
        return self.loss(arm)

    def loss(self, arm: str, split: str = "val", final: bool = False) -> Score:
        """At the best checkpoint, or at the final one."""

        def of(run: Run) -> float:
            if run["status"] != "finished":
                return math.inf
            line = run["history"][-1] if final else run["best"]
            return line[loss_key(self.stored["unit"], split)]

        return Score(arm, {run["seed"]: of(run) for run in self.runs(arm)})

    def loss_after(self, arm: str, share: float) -> Score:
        """After this share of the steps, on a straight line between the evaluations around it."""

        def of(run: Run) -> float:
            if run["status"] != "finished":
                return math.inf
            steps = [line["step"] for line in run["history"]]
            losses = [line[loss_key(self.stored["unit"])] for line in run["history"]]
            return float(np.interp(share * steps[-1], steps, losses))

        return Score(arm, {run["seed"]: of(run) for run in self.runs(arm)})

    def probe(self, name: str, arm: str, label: str, number: int = 0) -> Score:
        """From the row that starts with `label`: the first number in each cell, or a later one."""
        path = self.folder / f"{name}.json"
        if not path.exists():
            raise NotRun
        saved, by_seed = load_json(path), {}
        flags = [word for word in saved["command"] if re.match("--(?!out_dir|save)", word)]
        command = shlex.join(["probe.py", saved["probe"], *flags])
        if command not in self.commands:
            self.commands.append(command)
        columns = {Path(folder).name: cells for folder, cells in saved["columns"].items()}
        for run in self.runs(arm):
            cells = columns.get(f"{arm}-seed{run['seed']}")
            if cells is None:
                raise NotRun
            # "block 1, 2" must not find "block 1, 2, 3".
            start = re.compile(re.escape(label) + r"(?!\d|, \d)")
            rows = [label] if label in cells else list(filter(start.match, cells))
            if len(rows) != 1:
                raise ValueError(f"{path} needs one row {label!r} for {arm}, and has {len(rows)}")
            by_seed[run["seed"]] = float(re.findall(r"-?\d+\.\d+", cells[rows[0]])[number])
        return Score(arm, by_seed)


def counting(folder: Path) -> float:
    """The nats of a table of counts, in the models' own windows, from `probe.py counts`."""
    (column,) = load_json(folder / "counts.json")["columns"].values()
    return float(column["counting, in the same windows"].split()[0])


def step_cost(arm: str) -> float:
    """A pyramid arm's compiled step over the transformer's, as bench.py measured it."""
    return load_json(RESULTS / "pyramid/step_costs.json")["costs"][arm]


def lower(a: Score, b: Score) -> Finding:
    """The claim that `a` is below `b`."""
    broken = _diverged(a, b)
    if broken:
        return Finding(broken, FAILS if _diverged(a) else HOLDS)
    text, gap, margin = _compare(a, b)
    margin = ARTICLE_NOISE if margin is None else margin
    verdict = HOLDS if gap + margin < 0 else FAILS if gap - margin >= 0 else NOISE
    return Finding(text, verdict, f"{a.name} vs {b.name}")


def level(a: Score, b: Score, tolerance: float = ARTICLE_NOISE, or_lower: bool = False) -> Finding:
    """The claim that `a` matches `b`. A wide interval around zero does not show that."""
    broken = _diverged(a, b)
    if broken:
        return lower(a, b) if or_lower else Finding(broken, FAILS)
    text, gap, margin = _compare(a, b)
    excess, question = (gap, "no worse") if or_lower else (abs(gap), "tie")
    least, most = excess - (margin or 0), excess + (margin or 0)
    verdict = HOLDS if most <= tolerance else FAILS if least > tolerance else NOISE
    return Finding(f"{question}? {text}", verdict, f"{a.name} vs {b.name}")


no_worse = partial(level, or_lower=True)


def _diverged(*scores: Score) -> str:
    counts = [(s, sum(not math.isfinite(v) for v in s.by_seed.values())) for s in scores]
    return ", ".join(f"{s.name} diverged in {n} of {len(s.by_seed)}" for s, n in counts if n)


def _compare(a: Score, b: Score) -> tuple[str, float, float | None]:
    gap, margin = mean_and_margin(list((a - b).by_seed.values()))
    return f"{gap:+.3f}" + ("" if margin is None else f" ± {margin:.3f}"), gap, margin
