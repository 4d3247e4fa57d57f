"""What a study runs: its arms, their tuning, and the runs that judge them."""

import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import zip_longest
from pathlib import Path
from typing import Any
from urllib.parse import quote

import torch
from torch import nn

from nanopoly import model_files
from nanopoly.build import build_model
from nanopoly.causality import check_before_training
from nanopoly.configurator import Config, load_config
from nanopoly.data.dataset import Dataset
from nanopoly.errors import warn
from nanopoly.hardware import choose_device
from nanopoly.lab.study.jobs import SCRIPT, Job, require_no_crash
from nanopoly.lab.study.report import best_value, loss_key
from nanopoly.roles import parameters
from nanopoly.scoring import capped
from nanopoly.start import Start, starting_point

_MOST_WIDENINGS = 4  # of a list whose best value is at an end

Round = tuple[list[Job], int]  # jobs that can go side by side, and how many more will follow them
RunJobs = Callable[[list[Job], int], None]  # takes a round
Trials = dict[str, list[list]]  # for each arm, its [value, loss] pairs


@dataclass
class Rules:
    across: dict[str, dict[str, Any]]  # each entry's settings; empty in an ordinary study
    seeds: list[int]
    tune: dict[str, list]
    tuning_seed: int
    unit: str
    split: str
    corrected: bool
    target_loss: float | None
    widened: tuple[str, ...] = ("learning_rate", "weight_decay", "ffn.rescale")


@dataclass
class _Description:
    """What is known of a run before it starts. The seed and the learning rate do not change it."""

    start: Start
    data: Dataset
    facts: dict[str, Any]


class Plan:
    """Makes the jobs of a study, or of one entry of `across`.

    Every arm is built here, so that mistakes show before training.
    """

    def __init__(
        self, configs: dict[str, Config], out_dir: Path, rules: Rules, dataset_for: Callable
    ) -> None:
        self.configs = configs  # by arm; tuning changes them
        self.out_dir = out_dir
        self.rules = replace(rules)
        self.dataset_for = dataset_for
        self.descriptions: dict[str, _Description] = {}
        self.trials: dict[tuple[str, str], Job] = {}
        self.code: dict[str, str] = {}  # each file's hash, as it was first seen
        self.code_this_round: dict[tuple[Path, ...], dict[str, str]] = {}
        self.tuning: dict[str, Trials] = {}  # by key
        self.jobs: list[Job] = []  # those that judge, once the tuning is done

        self._protect_sources()
        self.facts = {arm: self.job(arm, config, seed=0).facts for arm, config in configs.items()}
        for key, values in rules.tune.items():
            for arm, config in configs.items():
                for value in values:
                    self.job(arm, with_setting(config, key, value), rules.tuning_seed)
        self._require_one_text()

    def rounds(self) -> Iterator[Round]:
        """Those that tune, and then the one that judges. Run each before asking for the next."""
        self.code_this_round.clear()
        stages = [(key, values, list(self.configs)) for key, values in self.rules.tune.items()]
        # An arm must not lose just because its own initialisation is worse than the model's.
        own = [
            arm
            for arm, config in self.configs.items()
            if self.facts[arm]["own_start"] and "ffn_init" not in config.model_args
        ]
        if own and "ffn_init" not in self.rules.tune:
            stages.insert(0, ("ffn_init", ["own", "model"], own))

        later = len(self.configs) * len(self.rules.seeds)
        later += sum(len(values) * len(arms) for _, values, arms in stages)
        for key, values, arms in stages:
            later -= len(values) * len(arms)
            yield from self._tune(key, values, arms, later)
        self.jobs = [
            self.job(arm, config, seed)
            for arm, config in self.configs.items()
            for seed in self.rules.seeds
        ]
        yield self.jobs, 0

    def job(self, arm: str, config: Config, seed: int, label: str = "") -> Job:
        key = repr(replace(config, learning_rate=1))
        if key not in self.descriptions:
            try:
                self.descriptions[key] = _describe(config, self.dataset_for)
            except Exception as error:
                error.add_note(f"(in the arm {arm!r})")
                raise
        described = self.descriptions[key]
        code = self._code_of(described.start)

        own: dict[str, Any] = dict(seed=seed, learning_rate=config.learning_rate)
        start = replace(described.start, config=replace(described.start.config, **own))
        facts = dict(arm=arm, **own, identity=start.identity(described.data, code))
        folder = self.out_dir / folder_name(arm, f"{label}-seed{seed}")
        return Job(replace(config, out_dir=str(folder), **own), facts | described.facts, code)

    def _code_of(self, start: Start) -> dict[str, str]:
        """Following the imports is slow, so the jobs of a round share the answer."""
        files = tuple(model_files.files_of(start.config.model, start.config.ffn))
        if files not in self.code_this_round:
            self.code_this_round[files] = start.code()
        code = self.code_this_round[files]
        for file, digest in code.items():
            if self.code.setdefault(file, digest) != digest:
                raise ValueError(f"{file} changed while the study ran; run the study again")
        return code

    # ---- Tuning ----

    def _tune(self, key: str, values: list, arms: list[str], later: int) -> Iterator[Round]:
        """Give each of these arms its best value of `key`."""
        tried: Trials = {arm: [] for arm in arms}
        wanted = [(arm, value) for arm in arms for value in values]
        for _ in range(1 + _MOST_WIDENINGS):
            jobs = [self._trial(arm, key, value) for arm, value in wanted]
            # Two values can give one run, as the scales of an arm that has no layer do.
            distinct = {job.folder: job for job in jobs}
            yield list(distinct.values()), later
            self.code_this_round.clear()
            require_no_crash(jobs)
            for (arm, value), job in zip(wanted, jobs):
                record = job.record()
                is_finished = record["status"] == "finished"
                loss = record["best"][loss_key(self.rules.unit)] if is_finished else None
                tried[arm].append([value, loss])
            if key not in self.rules.widened:
                break
            wanted = [(arm, value) for arm in arms for value in next_value(tried[arm])]
            if not wanted:
                break
        for arm, pairs in tried.items():
            self.configs[arm] = with_setting(self.configs[arm], key, best_value(pairs))
        self.tuning[key] = tried

    def _trial(self, arm: str, key: str, value: Any) -> Job:
        """The best run of the last key may be one of this key's too. It is then not repeated."""
        config = with_setting(self.configs[arm], key, value)
        job = self.job(arm, config, self.rules.tuning_seed, _label(key, value))
        return self.trials.setdefault((arm, job.facts["identity"]), job)

    # ---- Checks ----

    def _protect_sources(self) -> None:
        for config in self.configs.values():
            for key in ("init_from", "tokenizer_from"):
                name = getattr(config, key)
                source = Path(name).resolve()
                folder = source.parent if source.is_file() else source
                if name and source.exists() and self.out_dir.resolve() in folder.parents:
                    raise ValueError(
                        f"the study could replace its own {key}; give another --out_dir"
                    )

    def _require_one_text(self) -> None:
        """All arms and all trials must be scored on the same text."""
        described = self.descriptions.values()
        if len({one.facts["scored_text"] for one in described}) > 1:
            remedy = "give them one validation text, and --eval_tokens=0 if their tokenizers differ"
            raise ValueError(f"the runs would be scored on different text; {remedy}")
        if any(self.rules.split not in one.data.splits for one in described):
            raise ValueError("this dataset has no heldout text; see prepare.py --heldout")


def complete(plans: Iterable[Plan], run: RunJobs) -> None:
    """The plans go round by round together, which keeps more cores, or a cluster, busy."""
    all_rounds = [plan.rounds() for plan in plans]
    no_round: Round = [], 0
    for rounds in zip_longest(*all_rounds, fillvalue=no_round):
        jobs = [job for own_jobs, _ in rounds for job in own_jobs]
        run(jobs, sum(later for _, later in rounds))


def share_unit(plans: dict[str, Plan]) -> None:
    """Losses per token compare only where the tokens are the same."""
    tokens = {one.facts["data"] for plan in plans.values() for one in plan.descriptions.values()}
    for plan in plans.values():
        if len(tokens) > 1 and plan.rules.unit == "nats":
            warn("the runs' tokens differ, so losses are in bits per byte")
            plan.rules.unit = "bpb"
            plan.rules.target_loss = None


def name_twins(plans: dict[str, Plan]) -> None:
    """A flag overrides every arm and entry, so it can make two of them alike."""
    first_with: dict[str, str] = {}
    for entry, plan in plans.items():
        for arm, facts in plan.facts.items():
            name = f"{arm} at {entry}" if entry else arm
            twin = first_with.setdefault(facts["identity"], name)
            if twin != name:
                print(f"note: arms {twin} and {name} have the same settings", file=sys.stderr)


def with_setting(config: Config, key: str, value: Any) -> Config:
    """The config with one key changed. The key ffn.NAME is an option of every FFN."""
    settings = vars(config) | config.model_args
    del settings["model_args"]
    if key.startswith("ffn."):
        settings["ffn"] = model_files.with_option(config.ffn, key.removeprefix("ffn."), value)
    else:
        settings[key] = value
    return load_config(overrides=settings)


def next_value(pairs: list[list]) -> list[float]:
    """If the best of these [value, loss] pairs is at an end, the next value out."""
    # False turns rescale off, so it has no place among the scales.
    numbers = [pair for pair in pairs if isinstance(pair[0], int | float) and pair[0] is not False]
    values = sorted({value for value, _ in numbers})
    if len(values) < 2:
        return []
    best = best_value(pairs)
    if all(loss is None for _, loss in pairs):  # a smaller value may not diverge
        best = values[0]
    neighbour_of_end = {values[0]: values[1], values[-1]: values[-2]}
    if not best or best not in neighbour_of_end:  # nothing lies beyond a decay of 0
        return []
    neighbour = neighbour_of_end[best]
    factor = best / neighbour if neighbour else 2
    return [float(f"{best * factor:.6g}")]


def _label(key: str, value: Any) -> str:
    text = quote(f"{key}={value}", safe="=")
    if len(text) > 60:
        text = f"{text[:50]}-{zlib.crc32(text.encode()):08x}"
    return f"-{text}"


def folder_name(name: str, ending: str = "") -> str:
    """File systems allow 255 bytes, and a Japanese character takes 9 once it is quoted."""
    whole = quote(name, safe="") + ending
    if len(whole) <= 255:
        return whole
    return f"{quote(name[:8], safe='')}-{zlib.crc32(name.encode()):08x}{ending}"


def _describe(config: Config, dataset_for: Callable) -> _Description:
    start = starting_point(config, SCRIPT)
    config = start.config
    data = dataset_for(config, start.tokenizer, start.earlier_data)
    data.require_block(config.block_size)
    model = build_model(config, len(data.tokenizer.tokens), start.saved, device_at_hand(config))
    check_before_training(model, config.max_iters)

    scored = data.tokenizer.decode(capped(data.splits["val"], config.eval_tokens))
    # Fine-tuning loads its weights, and a model file of the user's may lack the setting.
    is_own_start = not start.saved and getattr(model.config, "ffn_init", None) == "own"
    rows = config.batch_size * config.gradient_accumulation_steps
    facts = dict(
        data=data.fingerprint,
        scored_text=zlib.crc32(scored.encode()),
        parameters=sum(p.numel() for p in model.parameters()),
        multiplications=multiplications_per_token(model),
        tokens_per_step=rows * config.block_size,
        max_iters=config.max_iters,
        optimizer=config.optimizer,
        own_start=is_own_start and model_files.has_guest(config.ffn),
        unknown_roles=list(parameters(model, "unknown")),
        lacks_proj_out=any(
            block.ffn is not None and not parameters(model, "proj_out", within=f"blocks.{number}.")
            for number, block in enumerate(model.blocks)
        ),
    )
    return _Description(replace(start, saved=None), data, facts)


def device_at_hand(config: Config) -> torch.device:
    """The run's device. A cluster's login node may lack it, and then tries the model on its CPU."""
    try:
        return choose_device(config.device)
    except ValueError:
        return torch.device("cpu")


def multiplications_per_token(model: nn.Module) -> int:
    """Of one forward pass: each matrix's weights, and what other modules say that they add."""
    linears = [module.weight for module in model.modules() if isinstance(module, nn.Linear)]
    others = sum(getattr(module, "multiplications", 0) for module in model.modules())
    return others + sum(p.numel() for p in linears)
