"""What `study.py --enter` needs to place a new layer among the league's stored runs."""

from math import inf
from pathlib import Path
from statistics import mean
from typing import Any

from nanopoly import TOP
from nanopoly.build import build_model
from nanopoly.configurator import Config, load_config
from nanopoly.data.dataset import short_hash
from nanopoly.errors import warn
from nanopoly.files import load_json
from nanopoly.lab.study.jobs import require_no_crash
from nanopoly.lab.study.plan import Plan, RunJobs, device_at_hand, with_setting
from nanopoly.lab.study.report import Run, best_arms, best_value, loss_row
from nanopoly.lab.tables import format_table
from nanopoly.values import convert

BASELINE = "swiglu"
MOST_DRIFT = 0.002  # nats; compiling, or another CPU, moves a run's loss by about half of this
_FREE_KEYS = "out_dir", "dataset", "data_dir", "device", "dtype", "compile"  # the rest are rules


def stored() -> dict[str, Any]:
    return load_json(TOP / "results/league/study.json")


def entry(path: str, layer: Any, flags: dict[str, Any]) -> tuple[str, dict[str, Config]]:
    """The name of an entry's study, and its arm. What the league's rules forbid is refused."""
    spec = convert("enter", layer, Any)
    if not isinstance(spec, dict):
        spec = dict(kind=spec)
    if Path(path).stem != "league" or not (spec.get("kind") and isinstance(spec["kind"], str)):
        raise ValueError("enter a layer as in: study.py config/league.py --enter=mine.py:MyLayer")
    forbidden = flags.keys() - {*_FREE_KEYS, "jobs", "solo", "commands"}
    if forbidden:
        raise ValueError(f"an entry keeps the league's rules, so leave out --{min(forbidden)}")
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


def stored_baseline(plan: Plan, run: RunJobs) -> list[Run]:
    """The league's own runs of SwiGLU, if they had today's rules and the first one repeats here."""
    league = stored()
    runs = [one for one in league["runs"] if one["arm"] == BASELINE]
    config = plan.configs[BASELINE]
    their_tune = {}
    for key, trials in league["tuning"].items():
        config = with_setting(config, key, best_value(trials[BASELINE]))
        their_tune[key] = [value for value, _ in trials[BASELINE]]
        if key == "learning_rate":  # any further rates came from widening the list
            del their_tune[key][len(plan.rules.tune.get(key, [])) :]

    check = plan.job(BASELINE, config, runs[0]["seed"], "-check")
    run([check], sum(map(len, plan.rules.tune.values())) + len(plan.rules.seeds))
    require_no_crash([check])
    distance = drift(check.record(), runs[0])
    same_rules = their_tune == plan.rules.tune and [r["seed"] for r in runs] == plan.rules.seeds
    if distance <= MOST_DRIFT and same_rules:
        return [one | dict(drift=distance) for one in runs]
    cause = "the code, data, device or rules differ from the league's"
    warn(f"{cause}, so {BASELINE} is trained afresh")
    return []


def drift(ours: Run, theirs: Run) -> float:
    """How far a run that was trained again is from the stored one, in nats."""
    facts = "status", "data", "scored_text", "parameters", "max_iters", "tokens_per_step"
    if any(ours[fact] != theirs[fact] for fact in facts):
        return inf
    keys = "train_loss", "val_loss", "heldout_loss"
    return max(abs(ours["best"][key] - theirs["best"][key]) for key in keys)


def standings(study: dict[str, Any]) -> str:
    """The league's table, best first. Each row is paired with the SwiGLU of its own study."""
    league = best_arms(stored())
    baseline, new = best_arms(study)
    pairs = [(arm, league[0]) for arm in league] + [(new, baseline)]
    distance = baseline.runs[0].get("drift")
    if distance is not None:
        remark = f"SwiGLU's runs are the stored ones. One repeated here to {distance:.4f}."
    else:
        baseline.name += "_here"
        pairs.append((baseline, baseline))
        remark = f"The new row is paired with {baseline.name}. The other rows are from elsewhere."
    # An arm that diverged has no differences, and comes last.
    pairs.sort(key=lambda pair: mean(pair[0].differences(pair[1], "nats") or [inf]))
    rows = [loss_row(arm, rival, "nats") for arm, rival in pairs]
    rows = [{key: row[key] for key in row if key not in ("best", "final")} for row in rows]
    return f"\n## The league\n\n{format_table(rows)}\n\n{remark}\n"
