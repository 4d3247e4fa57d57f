"""Train every arm of a config at every seed, and compare each arm with the first.

    python study.py config/quickstart.py
    python study.py config/shapes.py --arms=mlp,cube --seeds=1,2 --max_iters=500 --solo
    python study.py config/league.py --enter=mine.py:MyLayer

An arm is one variant in the comparison. You can run the command again at any time: finished runs
are kept and interrupted ones resume, as long as their settings, data and code are the same. The
answer goes to study.md, study.png and study.json in --out_dir.

Study keys (all but the last four can also be set in the config):
    --arms=A,B              which arms to run, with the baseline first (default: all)
    --seeds=1,2,3
    --tune="{'learning_rate': [1e-3, 2e-3, 4e-3], 'ffn.rescale': [0.5, 1, 2]}"
                            pick each arm's best of these values, one key after another
    --tuning_seed=0         the seed that tunes, which may not also judge
    --unit=nats|bpc|bpb     nats per token, or bits per character or per byte
    --split=val|heldout     the text on which the arms are compared
    --corrected             widen the intervals, so that 95% holds for all the arms at once
    --target_loss=LOSS      count the tokens and seconds that it takes to reach this loss
    --jobs=N                how many runs go side by side (default: one for each core, or each GPU)
    --solo                  one run at a time, so that their times can be compared
    --commands              train nothing, and print a shell command for each run still to do
    --enter=FILE.py:LAYER   train this layer and SwiGLU, and place it in the league's table
"""

import itertools
import sys
from contextlib import redirect_stdout, suppress
from functools import partial
from pathlib import Path
from typing import Any, TextIO

from nanopoly import files, prepare
from nanopoly.command_line import parse_flags
from nanopoly.configurator import STUDY_KEYS, Config, convert, load_config, read_config_file
from nanopoly.errors import run_command
from nanopoly.lab.study import league
from nanopoly.lab.study.jobs import Job, Runner, print_commands, require_no_crash, still_to_do
from nanopoly.lab.study.plan import Plan, Rules, RunJobs
from nanopoly.lab.study.plots import plot_study
from nanopoly.lab.study.report import format_study


def main(argv: list[str]) -> None:
    path, flags = parse_flags(argv, __doc__)
    if path is None:
        raise ValueError("give a config file: python study.py config/quickstart.py")
    file = read_config_file(path)
    for one, several in [("arm", "arms"), ("seed", "seeds")]:
        if one in flags:
            flags[several] = flags.pop(one)
    name = Path(path).stem
    entry: dict[str, Config] = {}
    if "enter" in flags:
        name, entry = league.entry(path, flags.pop("enter"), flags)
        flags = dict(out_dir=f"out/{name}", arms=league.BASELINE) | flags

    # Each of these takes its own flags out of `flags`. The rest override every arm's settings.
    arms = _take_arms(flags, file)
    rules = _take_rules(flags, file)
    if entry:
        rules.widened = league.WIDENED
    _refuse_overruled_arms(arms, file, rules)
    only_print = convert("commands", flags.pop("commands", False), bool)
    runner = _take_runner(flags)
    if flags.get("init_from") == "resume":  # a study always does
        del flags["init_from"]

    # With --commands, nothing but the commands may go to standard output.
    run: RunJobs = partial(_print_and_exit, sys.stdout) if only_print else runner.run
    with redirect_stdout(sys.stderr if only_print else sys.stdout):
        plan = _plan(path, arms, flags, rules, entry)
        with files.locked(plan.out_dir, "study"):
            _claim(plan.out_dir, name)
            baseline_runs = league.baseline_runs(plan, run) if entry else []
            tuning, jobs = plan.complete(run)
            if only_print:
                print("every run is done; for the table, leave out --commands")
                return

            finished = [] if entry else _other_finished_arms(plan, path, flags, rules)
            if finished:
                everyone = arms + finished
                if len(arms) == 1:  # one chosen arm names no baseline, so the config's order stays
                    everyone = [arm for arm in file["arms"] if arm in everyone]
                plan = _plan(path, everyone, flags, rules)
                tuning, jobs = plan.complete(_require_done)

            comparisons = league.stored()["comparisons"] if entry else len(plan.configs) - 1
            study: dict[str, Any] = dict(
                name=name,
                command=argv,
                unit=plan.rules.unit,
                target_loss=plan.rules.target_loss,
                split=rules.split,
                comparisons=max(comparisons, 1) if rules.corrected else 1,
                tuning=tuning,
                tuning_seed=rules.tuning_seed,
                runs=baseline_runs + [job.record() for job in jobs],
            )
            _report(study, plan.out_dir, league.standings(study) if entry else "")
    require_no_crash(jobs)


def _plan(
    path: str, arms: list, flags: dict, rules: Rules, entry: dict[str, Config] | None = None
) -> Plan:
    """A config with no arms is one arm, None, which takes the config's name."""
    configs = {}
    for arm in arms:
        name = Path(path).stem if arm is None else arm
        configs[name] = load_config(path, arm, flags)
    out_dir = Path(load_config(path, None, flags).out_dir)
    return Plan(configs | (entry or {}), out_dir, rules, prepare.dataset_for)


def _print_and_exit(output: TextIO, jobs: list[Job], later: int) -> None:
    to_do = still_to_do(jobs)
    if to_do:
        with redirect_stdout(output):
            print_commands(to_do)
        print(f"{len(to_do)} commands; once they have run, ask again", file=sys.stderr)
        sys.exit(0)


# ---- Reading the flags ----


def _take_arms(flags: dict[str, Any], file: dict[str, Any]) -> list[str | None]:
    choice = flags.pop("arms", None)
    arms = file.get("arms", {})
    if choice is None:
        return list(arms) or [None]
    if choice in arms:  # its name may even hold a comma
        return [choice]
    names = (name.strip(" '\"") for name in str(choice).strip("[]").split(","))
    return list(dict.fromkeys(names))


def _take_rules(flags: dict[str, Any], file: dict[str, Any]) -> Rules:
    file = dict(file)
    # A key that is given as a flag is no longer tuned.
    file["tune"] = {key: values for key, values in file.get("tune", {}).items() if key not in flags}
    if "unit" in flags and flags["unit"] != file.get("unit", "nats"):
        file.pop("target_loss", None)  # it is in the file's unit
    asked = {key: flags.pop(key, file.get(key)) for key in STUDY_KEYS}

    first_seed = convert("seed", file.get("seed", 1), int)
    seeds = _seeds(asked["seeds"] or [first_seed, first_seed + 1, first_seed + 2])
    tuning_seed = convert("tuning_seed", asked["tuning_seed"], int | None)
    if tuning_seed is None:
        tuning_seed = next(seed for seed in itertools.count() if seed not in seeds)
    if tuning_seed in seeds:
        raise ValueError(f"seed {tuning_seed} does the tuning, so it cannot also judge")

    tune = convert("tune", asked["tune"], dict)
    for key, values in tune.items():
        if not isinstance(values, list) or not values or key in ("seed", "out_dir"):
            raise ValueError(f"tune needs a run's key and a list of values, not {key}={values}")
        if len({repr(value) for value in values}) < len(values):
            raise ValueError(f"tune lists a value of {key} twice")
    return Rules(
        seeds=seeds,
        tune=tune,
        tuning_seed=tuning_seed,
        unit=convert("unit", asked["unit"] or "nats", STUDY_KEYS["unit"]),
        split=convert("split", asked["split"] or "val", STUDY_KEYS["split"]),
        corrected=convert("corrected", asked["corrected"] or False, bool),
        target_loss=convert("target_loss", asked["target_loss"], float | None),
    )


def _refuse_overruled_arms(arms: list, file: dict[str, Any], rules: Rules) -> None:
    for arm in arms:
        for key in rules.tune.keys() & file.get("arms", {}).get(arm, {}).keys():
            cause = f"the arm {arm!r} sets {key}, which tune would overrule"
            raise ValueError(f"{cause}; take {key} out of the arms, or out of tune")


def _seeds(value: Any) -> list[int]:
    """From a config's list, or from a flag such as 1,2,3 or [1, 2, 3]. A repeat counts once."""
    items = value.strip("[]()").split(",") if isinstance(value, str) else value
    if not isinstance(items, list):
        raise ValueError("--seeds needs a value, such as --seeds=1,2")
    return list(dict.fromkeys(convert("seeds", item, int) for item in items))


def _take_runner(flags: dict[str, Any]) -> Runner:
    solo = convert("solo", flags.pop("solo", False), bool)
    most_at_once = convert("jobs", flags.pop("jobs", None), int | None)
    if most_at_once is not None and most_at_once < 1:
        raise ValueError("jobs must be above 0")
    return Runner(1 if solo else most_at_once)


# ---- The study's folder ----


def _claim(out_dir: Path, name: str) -> None:
    """Mark the folder as this study's at once. On a cluster, study.json may be days away."""
    for path in (out_dir / "study.json", out_dir / ".owner.json"):
        owner = files.load_json(path, "name")["name"] if path.exists() else name
        if owner != name:
            raise ValueError(f"{out_dir} holds the study {owner!r}; give another --out_dir")
    files.save_json(out_dir / ".owner.json", dict(name=name))


def _other_finished_arms(plan: Plan, path: str, flags: dict[str, Any], rules: Rules) -> list[Any]:
    """The arms of the last table that were not asked for now, but are done by today's settings."""
    ours = next(iter(plan.facts.values()))
    finished = []
    for arm in dict.fromkeys(arm for arm, _ in _runs_in_table(plan.out_dir)):
        if arm in plan.configs:
            continue
        with suppress(Exception):  # whatever is wrong with it, the chosen arms get their table
            other = _plan(path, [arm], flags, rules)
            if all(other.facts[arm][key] == ours[key] for key in ("data", "scored_text")):
                other.complete(_require_done)
                finished.append(arm)
    return finished


def _require_done(jobs: list[Job], later: int) -> None:
    for job in jobs:
        job.take_back()
        if not job.result():
            raise ValueError("not every run is done")


def _runs_in_table(out_dir: Path) -> list[tuple[str, str]]:
    """The arm and the identity of each run in the folder's study.json."""
    path = out_dir / "study.json"
    runs = files.load_json(path, "runs")["runs"] if path.exists() else []
    return [(run["arm"], run["identity"]) for run in runs if run["status"] != "failed"]


def _report(study: dict[str, Any], out_dir: Path, ending: str) -> None:
    runs_now = {(run["arm"], run["identity"]) for run in study["runs"]}
    if not runs_now.issuperset(_runs_in_table(out_dir)):  # the old table has runs that this lacks
        files.set_aside(out_dir, ["study.json", "study.md", "study.png"])
    text = format_study(study) + ending
    files.save_json(out_dir / "study.json", study)
    with files.write_atomically(out_dir / "study.md") as file:
        file.write(text.encode())
    plot_study(study, out_dir / "study.png")
    print(text)
    print(f"saved study.md, study.png and study.json in {out_dir}")


if __name__ == "__main__":
    run_command(main)
