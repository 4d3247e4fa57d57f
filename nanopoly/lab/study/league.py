"""What `study.py --enter` needs to place a new layer among the league's stored runs."""

from math import inf
from pathlib import Path
from statistics import mean
from typing import Any

from filelock import FileLock

from nanopoly import TOP
from nanopoly.build import build_model
from nanopoly.configurator import Config, convert, load_config
from nanopoly.data.dataset import short_hash
from nanopoly.files import load_json
from nanopoly.lab.study.jobs import require_no_crash
from nanopoly.lab.study.plan import Plan, RunJobs, device_at_hand, with_setting
from nanopoly.lab.study.report import Run, best_arms, best_value, loss_row
from nanopoly.lab.tables import format_table

BASELINE = "swiglu"
WIDENED = ("learning_rate",)  # the league's rules allow only three initial scales
_FREE_KEYS = "out_dir", "dataset", "data_dir", "device", "dtype", "compile"  # the rest are rules


def stored() -> dict[str, Any]:
    return load_json(TOP / "results/league/study.json")


def entrant(path: str, layer: Any, flags: dict[str, Any]) -> tuple[str, dict[str, Config]]:
    """The name of a new layer's study, and its arm. What the league's rules forbid is refused."""
    spec = convert("enter", layer, Any)
    if not isinstance(spec, dict):
        spec = dict(kind=spec)
    if Path(path).stem != "league" or not (spec.get("kind") and isinstance(spec["kind"], str)):
        raise ValueError("enter a layer as in: study.py config/league.py --enter=mine.py:MyLayer")
    forbidden = flags.keys() - {*_FREE_KEYS, "jobs", "solo", "commands"}
    if forbidden:
        raise ValueError(f"an entrant keeps the league's rules, so leave out --{min(forbidden)}")
    overrides = {key: flags[key] for key in _FREE_KEYS if key in flags}
    config = load_config(path, None, overrides | dict(ffn=dict(rescale=1) | spec))

    model = build_model(config, vocab_size=2, device=device_at_hand(config))
    weights = sum(p.numel() for p in model.blocks[0].ffn.parameters())
    budget = 8 * model.config.n_embd**2
    excess = weights / budget - 1
    if abs(excess) > 0.05:
        cause = f"the layer has {weights:,} weights, {excess:+.1%} from the budget of {budget:,}"
        raise ValueError(f"{cause} (8 × n_embd²); resize it to within 5%")
    name = spec["kind"].rpartition(":")[2]
    return f"league-{name}-{short_hash(str(spec))[:4]}", {f"new_{name}": config}


def baseline_runs(plan: Plan, run: RunJobs) -> list[Run]:
    """Take SwiGLU out of the plan, and train it at the settings that the league chose for it.

    The stored runs had other random numbers, so they cannot be paired with an entrant's. These go
    in a folder beside the entrant's, where later entrants find them.
    """
    config = plan.configs.pop(BASELINE)
    for key, trials in stored()["tuning"].items():
        config = with_setting(config, key, best_value(trials[BASELINE]))
    folder = plan.out_dir.parent / f"league-{BASELINE}"
    folder.mkdir(exist_ok=True)
    jobs = [plan.job(BASELINE, config, seed) for seed in plan.rules.seeds]
    for job in jobs:
        job.config.out_dir = str(folder / job.folder.name)
    with FileLock(folder / ".lock"):  # an entrant that runs at the same time waits for these
        run(jobs, sum(map(len, plan.rules.tune.values())) + len(plan.rules.seeds))
    require_no_crash(jobs)
    return [job.record() for job in jobs]


def standings(study: dict[str, Any]) -> str:
    """The league's table, best first. Each row is paired with the SwiGLU of its own study."""
    league = best_arms(stored())
    baseline, new = best_arms(study)
    baseline.name += "_here"
    pairs = [(arm, league[0]) for arm in league] + [(new, baseline), (baseline, baseline)]
    remark = f"The new row is paired with {baseline.name}. The other rows are the stored ones."
    # An arm that diverged has no differences, and comes last.
    pairs.sort(key=lambda pair: mean(pair[0].differences(pair[1], "nats") or [inf]))
    rows = [loss_row(arm, rival, "nats") for arm, rival in pairs]
    rows = [{key: row[key] for key in row if key not in ("best", "final")} for row in rows]
    return f"\n## The league\n\n{format_table(rows)}\n\n{remark}\n"
