"""Train every arm of a config at every seed, and compare each arm with the first.

    python study.py config/quickstart.py
    python study.py config/shapes.py --arms=mlp,cube --seeds=1,2 --max_iters=500 --solo
    python study.py config/league.py --enter=mine.py:MyLayer

An arm is one variant in the comparison. You can run the command again at any time: finished runs
are kept and interrupted ones resume, as long as their settings, data and code are the same. The
answer goes to study.md, .csv, .png, .svg and .json in --out_dir.

Study keys (all but the last four can also be set in the config):
    --arms=A,B              which arms to run, with the baseline first (default: all)
    --seeds=1,2,3
    --across="{'48': {'n_embd': 48}, '96': {'n_embd': 96}}"
                            tune and compare the arms at each of these entries, such as sizes
    --tune="{'learning_rate': [1e-3, 2e-3, 4e-3], 'ffn.rescale': [0.5, 1, 2]}"
                            pick each arm's best of these values, one key after another
    --tuning_seed=0         the seed that tunes, which may not also judge
    --unit=nats|bpc|bpb     nats per token, or bits per character or per byte
    --split=val|heldout     the text on which the arms are compared
    --corrected             widen the intervals, so that 95% holds for all of them at once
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
from nanopoly.lab.study import folder, league
from nanopoly.lab.study.jobs import Job, Runner, print_commands, require_no_crash, still_to_do
from nanopoly.lab.study.plan import (
    Plan,
    Rules,
    RunJobs,
    complete,
    folder_name,
    name_twins,
    share_unit,
)


def main(argv: list[str]) -> None:
    path, flags = parse_flags(argv, __doc__)
    if path is None:
        raise ValueError("give a config file: python study.py config/quickstart.py")
    file = read_config_file(path)
    for one, several in [("arm", "arms"), ("seed", "seeds")]:
        if one in flags:
            flags[several] = flags.pop(one)
    name = Path(path).stem
    entrant: dict[str, Config] = {}
    if "enter" in flags:
        name, entrant = league.entrant(path, flags.pop("enter"), flags)
        flags = dict(out_dir=f"out/{name}", arms=league.BASELINE, across={}) | flags

    # Each of these takes its own flags out of `flags`. The rest override every arm's settings.
    arms = _take_arms(flags, file)
    rules = _take_rules(flags, file)
    if Path(path).stem == "league":
        rules.widened = league.WIDENED
    _refuse_overruled_settings(arms, file, rules)
    only_print = convert("commands", flags.pop("commands", False), bool)
    runner = _take_runner(flags)
    if flags.get("init_from") == "resume":  # a study always does
        del flags["init_from"]

    # With --commands, nothing but the commands may go to standard output.
    run: RunJobs = partial(_print_and_exit, sys.stdout) if only_print else runner.run
    with redirect_stdout(sys.stderr if only_print else sys.stdout):
        plans = _plans(path, arms, flags, rules, entrant)
        out_dir = _out_dir(path, flags)
        with files.locked(out_dir, "study"):
            folder.claim(out_dir, name)
            baseline_runs = league.baseline_runs(plans[""], run) if entrant else []
            complete(plans.values(), run)
            if only_print:
                print("every run is done; for the table, leave out --commands")
                return

            finished = [] if entrant else _other_finished_arms(plans, path, flags, rules)
            if finished:
                everyone = arms + finished
                if len(arms) == 1:  # one chosen arm names no baseline, so the config's order stays
                    everyone = [arm for arm in file["arms"] if arm in everyone]
                plans = _plans(path, everyone, flags, rules)
                complete(plans.values(), _require_done)

            comparisons = sum(len(plan.configs) - 1 for plan in plans.values())
            if entrant:
                comparisons = league.stored()["comparisons"]
            study: dict[str, Any] = dict(name=name, command=argv)
            if rules.across:
                study["across"] = _save_entries(plans, name, argv, comparisons)
            else:
                study |= _findings(plans[""], comparisons)
                study["runs"] = baseline_runs + study["runs"]
            ending = league.standings(study) if entrant else ""
            print(folder.save(study, out_dir, ending))
            print(f"saved {', '.join(folder.REPORTS)} in {out_dir}")
    require_no_crash([job for plan in plans.values() for job in plan.jobs])


def _out_dir(path: str, flags: dict[str, Any]) -> Path:
    return Path(load_config(path, None, flags).out_dir)


def _plans(
    path: str, arms: list, flags: dict, rules: Rules, entrant: dict[str, Config] | None = None
) -> dict[str, Plan]:
    """A plan for each entry of `across`. An ordinary study has one, under the empty name."""
    plans = {}
    for entry, settings in (rules.across or {"": {}}).items():
        out_dir = _out_dir(path, flags)
        if entry:
            out_dir /= folder_name(f"at-{entry}")
        try:
            configs = _configs(path, arms, settings | flags) | (entrant or {})
            plans[entry] = Plan(configs, out_dir, rules, prepare.dataset_for)
        except Exception as error:
            if entry:
                error.add_note(f"(at the entry {entry!r})")
            raise
    share_unit(plans)
    name_twins(plans)
    return plans


def _configs(path: str, arms: list, overrides: dict[str, Any]) -> dict[str, Config]:
    """A config with no arms is one arm, None, which takes the config's name."""
    configs = {}
    for arm in arms:
        name = Path(path).stem if arm is None else arm
        configs[name] = load_config(path, arm, overrides)
    return configs


def _save_entries(
    plans: dict[str, Plan], name: str, argv: list[str], comparisons: int
) -> dict[str, dict[str, Any]]:
    """Give each entry an ordinary study in its own folder, and return those studies."""
    studies = {}
    for entry, plan in plans.items():
        studies[entry] = dict(
            name=f"{name} at {entry}", command=argv, **_findings(plan, comparisons)
        )
        folder.save(studies[entry], plan.out_dir)
    return studies


def _findings(plan: Plan, comparisons: int) -> dict[str, Any]:
    """A completed plan, as study.json holds it."""
    return dict(
        unit=plan.rules.unit,
        target_loss=plan.rules.target_loss,
        split=plan.rules.split,
        comparisons=max(comparisons, 1) if plan.rules.corrected else 1,
        tuning=plan.tuning,
        tuning_seed=plan.rules.tuning_seed,
        runs=[job.record() for job in plan.jobs],
    )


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
        across=_across(asked["across"]),
        seeds=seeds,
        tune=tune,
        tuning_seed=tuning_seed,
        unit=convert("unit", asked["unit"] or "nats", STUDY_KEYS["unit"]),
        split=convert("split", asked["split"] or "val", STUDY_KEYS["split"]),
        corrected=convert("corrected", asked["corrected"] or False, bool),
        target_loss=convert("target_loss", asked["target_loss"], float | None),
    )


def _across(value: Any) -> dict[str, dict[str, Any]]:
    across = convert("across", value, Any) or {}
    is_dicts = isinstance(across, dict) and all(isinstance(one, dict) for one in across.values())
    if not is_dicts or "" in across:
        raise ValueError("across must map each name to its settings, as in {'48': {'n_embd': 48}}")
    return across


def _refuse_overruled_settings(arms: list, file: dict[str, Any], rules: Rules) -> None:
    """Only one of an arm, an entry and tune can decide a key."""
    for entry, settings in rules.across.items():
        for key in settings:
            cause = f"the entry {entry!r} sets {key}"
            if key in ("seed", "out_dir"):
                raise ValueError(f"{cause}, which the study sets for each run; take it out")
            if key in rules.tune:
                remedy = f"take {key} out of across, or out of tune"
                raise ValueError(f"{cause}, which tune would overrule; {remedy}")
    overruled_by = {key: "across" for settings in rules.across.values() for key in settings}
    overruled_by |= dict.fromkeys(rules.tune, "tune")
    for arm in arms:
        for key in overruled_by.keys() & file.get("arms", {}).get(arm, {}).keys():
            cause = f"the arm {arm!r} sets {key}, which {overruled_by[key]} would overrule"
            raise ValueError(f"{cause}; take {key} out of the arms, or out of {overruled_by[key]}")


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


# ---- Arms that finished earlier ----


def _other_finished_arms(plans: dict[str, Plan], path: str, flags: dict, rules: Rules) -> list[Any]:
    """The arms of the last table that were not asked for now, but are done by today's settings."""
    asked = next(iter(plans.values())).configs
    finished = []
    for arm in dict.fromkeys(arm for arm, _ in folder.runs_in_table(_out_dir(path, flags))):
        if arm in asked:
            continue
        with suppress(Exception):  # whatever is wrong with it, the chosen arms get their table
            others = _plans(path, [arm], flags, rules)
            if _texts(others) == _texts(plans):
                complete(others.values(), _require_done)
                finished.append(arm)
    return finished


def _texts(plans: dict[str, Plan]) -> list[tuple[str, int]]:
    """What the first arm is trained and scored on, at each entry."""
    firsts = [next(iter(plan.facts.values())) for plan in plans.values()]
    return [(facts["data"], facts["scored_text"]) for facts in firsts]


def _require_done(jobs: list[Job], later: int) -> None:
    for job in jobs:
        job.take_back()
        if not job.result():
            raise ValueError("not every run is done")


if __name__ == "__main__":
    run_command(main)
