"""Run an experiment on trained checkpoints, without changing them.

    python probe.py round --out_dir=out/quickstart
    python probe.py eigen --out_dir=out/bilinear --token=h --plot=eigen.png
    python probe.py pmi --out_dir out/triplu_char/swiglu-seed1 out/triplu_char/triplu-seed1

Several folders give a column each. The experiments are in nanopoly/lab/probes/.
"""

import argparse
import math
import sys
from dataclasses import replace
from pathlib import Path

import torch
from tqdm import tqdm

from nanopoly import prepare
from nanopoly.checkpoint import config_of, load_checkpoint, load_model
from nanopoly.data.tokenizer import Tokenizer
from nanopoly.errors import is_refusal, run_command
from nanopoly.files import load_json, save_json
from nanopoly.hardware import choose_device
from nanopoly.lab.probes import ablate, eigen, precision, states, text, trim
from nanopoly.lab.probes.subject import Subject
from nanopoly.lab.tables import format_table
from nanopoly.scoring import capped

PROBES = {
    **text.PROBES,
    **precision.PROBES,
    **ablate.PROBES,
    **trim.PROBES,
    **states.PROBES,
    **eigen.PROBES,
}


def _open_run(folder: str, options: argparse.Namespace) -> Subject:
    checkpoint = load_checkpoint(folder)
    stored = checkpoint["data"]
    try:
        settings = replace(
            config_of(checkpoint, options.ffn_file), dataset=options.dataset or stored["folder"]
        )
        tokenizer = Tokenizer.from_dict(checkpoint["tokenizer"])
        data = prepare.dataset_for(settings, tokenizer, earlier=stored)
    except ValueError as error:
        if not is_refusal(error):
            raise
        raise ValueError(f"{error}\nSay where the data of {folder} is with --dataset") from error
    if data.fingerprint != stored["fingerprint"]:
        raise ValueError(f"{data.folder} is not the data of {folder}; name that with --dataset")
    if options.split not in data.splits:
        raise ValueError(f"the dataset of {folder} has no {options.split} split")
    cap = options.eval_tokens
    if cap is None:
        cap = checkpoint["config"]["eval_tokens"]
    model, _ = load_model(checkpoint, options.device, options.ffn_file)
    tokens = capped(data.splits[options.split], cap)
    return Subject(checkpoint, model.requires_grad_(False), data, tokens)


def _whole_numbers(text: str) -> list[int]:
    words = text.split(",")
    if not all(word.strip().isdecimal() for word in words):
        raise argparse.ArgumentTypeError(f"expected whole numbers such as 1,2, not {text!r}")
    return list(dict.fromkeys(map(int, words)))  # in their order, without repeats


def _place_to_save(name: str) -> Path:
    """Checked before the work. A slip of the hand must not replace a run's or a study's results."""
    path = Path(name).expanduser()
    if path.suffix != ".json" or not path.parent.is_dir():
        raise ValueError(f"--save needs a .json file in a folder that exists, not {name!r}")
    if path.exists() and "probe" not in load_json(path):
        raise ValueError(f"{path} is not a probe's table; give --save another name")
    return path


def _check_for_eigen(options: argparse.Namespace) -> None:
    if not options.token:
        raise ValueError("eigen needs a next token to explain, as in --token=h")
    if len(options.blocks or []) > 1:
        raise ValueError("eigen reads one block at a time, as in --blocks=2")
    if options.directions < 1:
        raise ValueError("--directions must be at least 1")
    if options.eval_tokens is None:
        options.eval_tokens = eigen.EVAL_TOKENS
    if options.plot is not None:
        path = Path(options.plot).expanduser()
        if path.suffix != ".png" or not path.parent.is_dir():
            raise ValueError(f"--plot needs a .png file in a folder that exists, not {path}")
        if len(options.out_dir + options.more) > 1:
            raise ValueError("--plot draws one run; give one folder")
        options.plot = path


def _parse(argv: list[str]) -> argparse.Namespace:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter)
    parser.epilog = "\n".join(f"{name:12}{probe.__doc__}" for name, probe in PROBES.items())
    add = parser.add_argument
    add("probe", choices=PROBES, metavar="PROBE", help="one of those below")
    add("more", nargs="*", default=[], metavar="DIR", help="further run folders")
    add("--out_dir", nargs="+", action="extend", required=True, help="run folders or .pt files")
    add("--dataset", help="where the run's data is, if it has moved")
    add("--split", choices=["val", "heldout"], default="val")
    default_tokens = f"as the run did; for eigen, {eigen.EVAL_TOKENS}"
    add(
        "--eval_tokens",
        type=int,
        help=f"score at most this many; 0: all (default: {default_tokens})",
    )
    add("--blocks", type=_whole_numbers, action="extend", help="only these FFNs, from 1 up: 1,2")
    add("--bits", type=_whole_numbers, action="extend", help="for round (default: 8,4,3,2)")
    add("--clip", choices=["best", "max"], default="best", help="for round (default: best)")
    add("--weight_noise", type=float, default=0.2, help="for noise (default: 0.2)")
    add("--value_noise", type=float, default=0.5, help="for noise (default: 0.5)")
    add("--drop", type=float, default=0.2, help="for noise (default: 0.2)")
    add("--rescale", action="store_true", help="for noise: make up for the dropped values")
    add("--token", help="for eigen: the next token, as text")
    add("--directions", type=int, default=3, help="for eigen: show this many (default: 3)")
    add("--plot", metavar="FILE.png", help="for eigen: also draw it, in this file")
    add("--save", metavar="FILE.json", help="also keep the table in this file")
    add("--seed", type=int, default=1)
    add("--ffn_file", action="append", default=[], help="the code of the model's own layer, if any")
    add("--device", default="auto")
    options = parser.parse_intermixed_args(argv)
    options.bits = options.bits or [8, 4, 3, 2]
    if not all(1 <= bits <= 16 for bits in options.bits):
        raise ValueError("--bits must be from 1 to 16")
    amounts = (options.eval_tokens or 0, options.weight_noise, options.value_noise, options.drop)
    if not all(0 <= amount < math.inf for amount in amounts) or options.drop > 1:
        raise ValueError("--eval_tokens and noise levels cannot be negative, nor --drop above 1")
    if options.blocks and options.probe in ("counts", "pmi", "noise", "arithmetic", "integer"):
        raise ValueError(f"--blocks does not apply to {options.probe}")
    if options.probe == "eigen":
        _check_for_eigen(options)
    elif options.token is not None or options.plot is not None:
        raise ValueError(f"--token and --plot do not apply to {options.probe}")
    if options.save is not None:
        options.save = _place_to_save(options.save)
    options.device = choose_device(options.device)
    return options


def _column(folder: str, subject: Subject, options: argparse.Namespace) -> dict[str, str]:
    torch.manual_seed(options.seed % 2**64)  # so that a column does not depend on its neighbours
    rows = PROBES[options.probe](subject, options)
    column = dict(tqdm(rows, folder, unit=" rows", leave=False, disable=None))
    if options.probe in text.PROBES:  # these measure no rise, so they need no baseline
        return column
    return {"loss as trained": f"{subject.baseline:.4f}"} | column


def _table(columns: dict[str, dict[str, str]]) -> str:
    labels = dict.fromkeys(label for column in columns.values() for label in column)
    rows = []
    for label in labels:
        cells = {folder: column.get(label, "-") for folder, column in columns.items()}
        rows.append({"": label} | cells)
    return format_table(rows)


def main(argv: list[str]) -> None:
    options = _parse(argv)
    folders = options.out_dir + options.more
    subjects = {folder: _open_run(folder, options) for folder in folders}
    options.first = subjects[folders[0]]  # pmi compares the others with it
    columns = {}
    refusals = []
    for folder, subject in subjects.items():
        try:
            columns[folder] = _column(folder, subject, options)
        except ValueError as reason:
            if not is_refusal(reason):
                raise
            refusals.append(f"{options.probe} does not apply to {folder}: {reason}")
    if not columns:
        raise ValueError("\n".join(refusals))
    print(PROBES[options.probe].__doc__, _table(columns), sep="\n\n")
    if options.save:
        save_json(options.save, dict(probe=options.probe, command=argv, columns=columns))
    for refusal in refusals:
        print(refusal, file=sys.stderr)


if __name__ == "__main__":
    run_command(main)
