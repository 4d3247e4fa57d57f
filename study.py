"""Train every arm of a config at every seed, and compare each arm with the first.

    python study.py config/quickstart.py
    python study.py config/shapes.py --arms=mlp,cube --seeds=1,2 --max_iters=500 --solo
    python study.py config/league.py --enter=mine.py:MyLayer

Run it again at any time: finished runs are kept and broken ones resume, as long as their settings,
data and code are the same. It leaves study.md, study.png and study.json in --out_dir.

Study keys (all but the last four can also be set in the config):
    --arms=A,B              which arms, baseline first (default: all)
    --seeds=1,2,3
    --tune="{'learning_rate': [1e-3, 2e-3, 4e-3], 'ffn.rescale': [0.5, 1, 2]}"
                            pick each arm's best of these, key by key, on a seed of its own
    --tuning_seed=0         that seed
    --learning_rates=A,B    train every arm at each rate and seed, and compare each at its best
    --unit=nats|bpc|bpb     per token, or bits per character or per byte
    --split=val|heldout     the text on which the arms are compared
    --corrected             widen the intervals, so that 95% holds for all the arms at once
    --target_loss=LOSS      count the tokens and seconds that it takes to get there
    --jobs=N                runs side by side (default: one for each core, or each GPU)
    --solo                  one run at a time, so that the times count
    --commands              train nothing, and print a shell command for each run still to do
    --enter=FILE.py:LAYER   train only this layer, and place it among the league's stored runs
"""

import sys
import zlib
from collections.abc import Callable
from contextlib import redirect_stdout, suppress
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any
from urllib.parse import quote

from torch import nn

from nanopoly import configurator, files, guests, prepare
from nanopoly.build import build_model
from nanopoly.causality import check_before_training
from nanopoly.configurator import STUDY_KEYS, Config, convert, load_config
from nanopoly.dataset import Dataset
from nanopoly.errors import run_command, warn
from nanopoly.lab import league
from nanopoly.lab.jobs import Job, name_edits, print_commands, run_all
from nanopoly.lab.plots import plot_study
from nanopoly.lab.report import Run, best_value, format_study, loss_key
from nanopoly.roles import MATRICES, is_linear, parameters
from nanopoly.scoring import capped
from nanopoly.start import Start, code_of, starting_point

_MOST_WIDENINGS = 4  # of a list of learning rates whose best is at an end


def multiplications_per_token(model: nn.Module) -> int:
    """Of one forward pass: each matrix's weights, and what other modules say that they add."""
    linears = [module.weight for module in model.modules() if isinstance(module, nn.Linear)]
    bare = (p for name, p in parameters(model, *MATRICES).items() if not is_linear(model, name))
    others = sum(getattr(module, "multiplications", 0) for module in model.modules())
    return others + sum(p.numel() for p in [*linears, *bare])


class _Planner:
    """Makes a study's jobs. Each arm is built here, so a mistake shows before any training."""

    def __init__(self, path: str, arms: list[str | None], flags: dict, **more: Config) -> None:
        self.out_dir = Path(load_config(path, None, flags).out_dir)
        names = {Path(path).stem if arm is None else arm: arm for arm in arms}
        self.configs = {name: load_config(path, arm, flags) for name, arm in names.items()} | more
        self.described: dict[str, tuple[Start, Dataset, dict[str, Any]]] = {}
        self.trials: dict[tuple[str, str], Job] = {}
        self.code: dict[str, str] = {}
        for key, config in product(("init_from", "tokenizer_from"), self.configs.values()):
            source = Path(name := getattr(config, key)).resolve()
            folder = source.parent if source.is_file() else source
            if name and source.exists() and self.out_dir.resolve() in folder.parents:
                raise ValueError(f"the study could replace its own {key}; give another --out_dir")
        self.facts = [self.job(arm, c, 0, "").facts for arm, c in self.configs.items()]
        if len({arm["scored_text"] for arm in self.facts}) > 1:
            remedy = "give them one validation text, and --eval_tokens=0 if their tokenizers differ"
            raise ValueError(f"the arms would be scored on different text; {remedy}")
        firsts: dict[str, str] = {}
        for arm, facts in zip(self.configs, self.facts):
            if (twin := firsts.setdefault(facts["identity"], arm)) != arm:
                print(f"note: arms {twin} and {arm} have the same settings", file=sys.stderr)

    def job(self, arm: str, config: Config, seed: int, label: str) -> Job:
        if (model := repr(replace(config, learning_rate=1))) not in self.described:
            try:
                self.described[model] = _describe(config)
            except Exception as error:
                error.add_note(f"(in the arm {arm!r})")
                raise
        start, data, facts = self.described[model]
        own: dict[str, Any] = dict(seed=seed, learning_rate=config.learning_rate)
        code = code_of(start.config)
        for file, digest in code.items():
            if self.code.setdefault(file, digest) != digest:
                raise ValueError(f"{file} changed while the study ran; run the study again")
        identity = replace(start, config=replace(start.config, **own)).identity(data, code)
        folder = self.out_dir / _folder_name(arm, f"{label}-seed{seed}")
        run = replace(config, out_dir=str(folder), **own)
        return Job(run, dict(arm=arm, **own, identity=identity) | facts, code)

    def complete(
        self, run: Callable, tune: dict, tuning_seed: int, unit: str, rates: list, seeds: list
    ) -> tuple[dict[str, dict], list[Job]]:
        """Tune, and then `run` the jobs that judge. Returns the trials, and those jobs."""
        tuning = {key: self.tune(key, tune[key], tuning_seed, unit, run) for key in tune}
        jobs = [
            self.job(arm, replace(config, learning_rate=rate), seed, f"-lr{rate}" * bool(rates))
            for arm, config in self.configs.items()
            for rate, seed in product(rates or [config.learning_rate], seeds)
        ]
        run(jobs)
        return tuning, jobs

    def trial(self, arm: str, key: str, value: Any, seed: int) -> Job:
        """The best run of the last key may be one of this key's too, and is then not repeated."""
        job = self.job(arm, _with(self.configs[arm], key, value), seed, _label(key, value))
        return self.trials.setdefault((arm, job.facts["identity"]), job)

    def tune(self, key: str, values: list, seed: int, unit: str, run: Callable) -> dict[str, list]:
        """Give each arm its best of `values`. Returns each arm's (value, loss) pairs."""
        tried: dict[str, list] = {arm: [] for arm in self.configs}
        wanted = [(arm, value) for arm in self.configs for value in values]
        for _ in range(1 + _MOST_WIDENINGS):
            jobs = [self.trial(arm, key, value, seed) for arm, value in wanted]
            run(jobs)
            _require_no_crash(jobs)
            for (arm, value), record in zip(wanted, map(Job.record, jobs)):
                finished = record["status"] == "finished"
                tried[arm].append([value, record["best"][loss_key(unit)] if finished else None])
            wanted = [(arm, rate) for arm in tried for rate in _next_rate(key, tried[arm])]
            if not wanted:
                break
        for arm, pairs in tried.items():
            self.configs[arm] = _with(self.configs[arm], key, best_value(pairs))
        return tried


def _next_rate(key: str, pairs: list[list]) -> list[float]:
    """If the best rate is at an end of those tried, the next one out, at the same spacing."""
    if key != "learning_rate" or len(pairs) < 2:
        return []
    rates, best = sorted(rate for rate, _ in pairs), best_value(sorted(pairs))
    inner = {rates[0]: rates[1], rates[-1]: rates[-2]}
    return [float(f"{best * best / inner[best]:.6g}")] if best in inner else []


def _with(config: Config, key: str, value: Any) -> Config:
    """With one key changed. ffn.NAME is an option of every feed-forward layer."""
    settings = vars(config) | config.model_args
    del settings["model_args"]
    if key.startswith("ffn."):
        key, value = "ffn", guests.with_option(config, key.removeprefix("ffn."), value)
    return load_config(overrides=settings | {key: value})


def _label(key: str, value: Any) -> str:
    text = quote(f"{key}={value}", safe="=")
    return "-" + (text if len(text) <= 60 else f"{text[:50]}-{zlib.crc32(text.encode()):08x}")


def _folder_name(arm: str, ending: str) -> str:
    """File systems allow 255 bytes, and a Japanese character takes 9 once it is quoted."""
    if len(name := quote(arm, safe="") + ending) <= 255:
        return name
    return f"{quote(arm[:8], safe='')}-{zlib.crc32(arm.encode()):08x}{ending}"


def _describe(config: Config) -> tuple[Start, Dataset, dict[str, Any]]:
    start = starting_point(config)
    config, data = start.config, prepare.dataset_for(start.config, start.tokenizer)
    data.require_block(config.block_size)
    model = build_model(config, len(data.tokenizer.tokens), start.saved)
    check_before_training(model, config.max_iters)
    scored = data.tokenizer.decode(capped(data.splits["val"], config.eval_tokens))
    projections = parameters(model, "proj_in", "proj_out")
    rows = config.batch_size * config.gradient_accumulation_steps
    facts = dict(
        data=data.fingerprint,
        scored_text=zlib.crc32(scored.encode()),
        parameters=sum(p.numel() for p in model.parameters()),
        multiplications=multiplications_per_token(model),
        tokens_per_step=rows * config.block_size,
        max_iters=config.max_iters,
        own_start=any(model.roles[name].start == "its own" for name in projections),
    )
    return replace(start, saved=None), data, facts


def _require_no_crash(jobs: list[Job]) -> None:
    if failed := [job for job in jobs if not job.result()]:
        log = failed[0].folder / "log.txt"
        print(*log.read_text("utf-8", "replace").splitlines()[-80:], sep="\n", file=sys.stderr)
        cause = f"{len(failed)} runs crashed, or their data or code changed under them"
        arm = failed[0].facts["arm"]
        raise ValueError(f"{cause}. Above is the end of {log}, of the arm {arm!r}")


def _numbers(key: str, value: Any, kind: type) -> list:
    """A list from a config, or from a flag such as 1,2,3 or [1, 2, 3]. Repeats count once."""
    items = value.strip("[]()").split(",") if isinstance(value, str) else value
    if not isinstance(items, list):
        raise ValueError(f"--{key} needs a value, such as --{key}=1,2")
    return list(dict.fromkeys(convert(key, item, kind) for item in items))


def _chosen_arms(choice: Any, arms: dict[str, Any]) -> list[str | None]:
    if choice is None:
        return list(arms) or [None]
    if choice in arms:  # whatever its name holds
        return [choice]
    names = (name.strip(" '\"") for name in str(choice).strip("[]").split(","))
    return list(dict.fromkeys(names))


def main(argv: list[str]) -> None:
    path, flags = configurator.parse_flags(argv, __doc__)
    if path is None:
        raise ValueError("give a config file: python study.py config/quickstart.py")
    file = configurator.read_config_file(path)
    for one, several in [("arm", "arms"), ("seed", "seeds")]:
        if one in flags:
            flags[several] = flags.pop(one)
    if "learning_rate" in flags:  # later wins: one rate on the command line ends the file's sweep
        file.pop("learning_rates", None)
    given = {key.replace("learning_rates", "learning_rate") for key in flags}
    file["tune"] = {key: values for key, values in file.get("tune", {}).items() if key not in given}
    if "unit" in flags and flags["unit"] != file.get("unit", "nats"):
        file.pop("target_loss", None)  # it is in the file's unit
    name, entry = Path(path).stem, dict[str, Config]()
    if "enter" in flags:
        name, entry = league.entry(path, flags.pop("enter"), flags)
        flags = dict(out_dir=f"out/{name}", arms=league.BASELINE) | flags
    arms = _chosen_arms(flags.pop("arms", None), file.get("arms", {}))
    asked = {key: flags.pop(key, file.get(key)) for key in STUDY_KEYS}
    first = convert("seed", file.get("seed", 1), int)
    seeds = _numbers("seeds", asked["seeds"] or [first, first + 1, first + 2], int)
    rates = _numbers("learning_rates", asked["learning_rates"] or [], float)
    target = convert("target_loss", asked["target_loss"], float | None)
    unit = convert("unit", asked["unit"] or "nats", STUDY_KEYS["unit"])
    split = convert("split", asked["split"] or "val", STUDY_KEYS["split"])
    corrected = convert("corrected", asked["corrected"] or False, bool)
    solo = convert("solo", flags.pop("solo", False), bool)
    most_at_once = convert("jobs", flags.pop("jobs", None), int | None)
    if most_at_once is not None and most_at_once < 1:
        raise ValueError("jobs must be above 0")
    only_print = convert("commands", flags.pop("commands", False), bool)
    tune = convert("tune", asked["tune"], dict)
    tuning_seed = convert("tuning_seed", asked["tuning_seed"] or 0, int)
    _check_tuning(tune, tuning_seed, seeds, rates)
    if flags.get("init_from") == "resume":  # a study always does
        del flags["init_from"]

    def run(jobs: list[Job]) -> None:
        name_edits(jobs)
        if not only_print:
            run_all(jobs, 1 if solo else most_at_once)
        elif to_do := [job for job in jobs if not job.result()]:
            with redirect_stdout(output):
                print_commands(to_do)
            print(f"{len(to_do)} commands; once they have run, ask again", file=sys.stderr)
            sys.exit(0)

    output = sys.stdout
    with redirect_stdout(sys.stderr if only_print else output):
        plan = _Planner(path, arms, flags, **entry)
        if any(split not in data.splits for _, data, _ in plan.described.values()):
            raise ValueError("this dataset has no heldout text; see prepare.py --heldout")
        for key, values in tune.items():  # a mistake in a later key must show now
            for (arm, config), value in product(plan.configs.items(), values):
                plan.job(arm, _with(config, key, value), tuning_seed, "")
        if len({facts["data"] for facts in plan.facts}) > 1 and unit == "nats":
            print("the arms' tokens differ, so losses are in bits per byte", file=sys.stderr)
            unit, target = "bpb", None
        with files.locked(plan.out_dir, "study"):
            _claim(plan.out_dir, name)
            if runs := _stored_baseline(plan, run, tune, seeds) if entry else []:
                del plan.configs[league.BASELINE]
            rules = tune, tuning_seed, unit, rates, seeds
            tuning, jobs = plan.complete(run, *rules)
            if only_print:
                print("every run is done; for the table, leave out --commands")
                return
            if not entry and (kept := _finished_arms(plan, path, flags, rules)):
                # One chosen arm names no baseline, so the config's order stays.
                everyone = [arm for arm in file["arms"] if arm in arms + kept]
                plan = _Planner(path, everyone if len(arms) == 1 else arms + kept, flags)
                tuning, jobs = plan.complete(_require_done, *rules)
            comparisons = league.stored()["comparisons"] if entry else len(plan.configs) - 1
            study: dict[str, Any] = dict(name=name, command=argv, unit=unit, target_loss=target)
            study |= dict(split=split, comparisons=max(comparisons, 1) if corrected else 1)
            study |= dict(tuning=tuning, tuning_seed=tuning_seed) if tuning else {}
            study |= dict(runs=runs + [job.record() for job in jobs])
            _report(study, plan.out_dir, league.standings(study) if entry else "")
    _require_no_crash(jobs)


def _stored_baseline(plan: _Planner, run: Callable, tune: dict, seeds: list[int]) -> list[Run]:
    """The league's own runs of SwiGLU, if they had today's rules and the first one repeats here."""
    stored, arm = league.stored(), league.BASELINE
    runs, config, tried = [r for r in stored["runs"] if r["arm"] == arm], plan.configs[arm], {}
    for key, trials in stored["tuning"].items():
        config = _with(config, key, best_value(trials[arm]))
        asked = len(tune.get(key, [])) if key == "learning_rate" else None  # the rest widened it
        tried[key] = [value for value, _ in trials[arm][:asked]]
    run([check := plan.job(arm, config, runs[0]["seed"], "-check")])
    _require_no_crash([check])
    drift, same_rules = league.drift(check.record(), runs[0]), tried == tune
    if drift <= league.MOST_DRIFT and same_rules and [r["seed"] for r in runs] == seeds:
        return [r | dict(drift=drift) for r in runs]
    warn(f"the code, data, device or rules differ from the league's, so {arm} is trained afresh")
    return []


def _finished_arms(plan: _Planner, path: str, flags: dict[str, Any], rules: Any) -> list[Any]:
    """Those of the last table that were not asked for, but are done, by today's settings."""
    kept, earlier = [], dict.fromkeys(_runs_in_table(plan.out_dir).values())
    for arm in (arm for arm in earlier if arm not in plan.configs):
        with suppress(Exception):  # whatever is wrong with it, the chosen arms get their table
            other = _Planner(path, [arm], flags)
            if all(other.facts[0][key] == plan.facts[0][key] for key in ("data", "scored_text")):
                other.complete(_require_done, *rules)
                kept.append(arm)
    return kept


def _runs_in_table(out_dir: Path) -> dict[str, str]:
    path = out_dir / "study.json"
    runs = files.load_json(path, "runs")["runs"] if path.exists() else []
    return {f"{r['arm']} {r['identity']}": r["arm"] for r in runs if r["status"] != "failed"}


def _require_done(jobs: list[Job]) -> None:
    if not all(job.result() for job in jobs):
        raise ValueError("not every run is done")


def _claim(out_dir: Path, name: str) -> None:
    """From the start, since study.json may be days away, on a cluster."""
    for path in (out_dir / "study.json", out_dir / ".owner.json"):
        if path.exists() and (other := files.load_json(path, "name")["name"]) != name:
            raise ValueError(f"{out_dir} holds the study {other!r}; give another --out_dir")
    files.save_json(out_dir / ".owner.json", dict(name=name))


def _check_tuning(tune: dict[str, Any], seed: int, seeds: list[int], rates: list[float]) -> None:
    for key, values in tune.items():
        if not isinstance(values, list) or not values or key in ("seed", "out_dir"):
            raise ValueError(f"tune needs a run's key and a list of values, not {key}={values}")
        if len({repr(value) for value in values}) < len(values):
            raise ValueError(f"tune lists a value of {key} twice")
    if tune and seed in seeds:
        raise ValueError(f"seed {seed} does the tuning, so it cannot also judge; see --tuning_seed")
    if rates and "learning_rate" in tune:
        raise ValueError("give learning_rates, or a learning_rate in tune, but not both")


def _report(study: dict[str, Any], out_dir: Path, ending: str) -> None:
    if _runs_in_table(out_dir).keys() - {f"{r['arm']} {r['identity']}" for r in study["runs"]}:
        files.set_aside(out_dir, ["study.json", "study.md", "study.png"])
    files.save_json(out_dir / "study.json", study)
    (out_dir / "study.md").write_text(text := format_study(study) + ending, encoding="utf-8")
    plot_study(study, out_dir / "study.png")
    print(text)
    print(f"saved study.md, study.png and study.json in {out_dir}")


if __name__ == "__main__":
    run_command(main)
