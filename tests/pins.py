"""What a release offers and computes. `python tests/pins.py FOLDER` stores it from the code on
PYTHONPATH; tests/released holds that of commit 3ba814c, and is never made again."""

import argparse
import importlib
import inspect
import json
import re
import sys
from contextlib import redirect_stdout, suppress
from dataclasses import fields
from io import StringIO
from pathlib import Path
from unittest import mock

import torch

from nanopoly.checkpoint import build_model
from nanopoly.configurator import STUDY_KEYS, Config, load_config, model_file, read_config_file
from train import train

MODULES = """bench checkpoint configurator evaluate launcher math_experiments math_hex math_search
math_shapes model_pyramid model_shapes model_triplu optimizers paired pmi prepare probe quantize
recipes sample study tokenizer train""".split()  # noqa: SIM905
MODELS = ["triplu", "shapes", "pyramid"]
OPTIONS = {
    "triplu": [dict(kind="triplu", learn_alpha=True, norm=True, rezero=True)],
    "shapes": [
        dict(kind="triangle", layout="wrap", sweeps=1),
        dict(kind="triangle", profile="lowered_mean1"),
        dict(kind="hexconv", wrap=True, fan_in_power=0.5),
    ],
    "pyramid": [
        dict(kind="triangle", layout="window", strengths=[[1.5, 1, 0], [0, 1, 2]], order="random"),
        dict(kind="square", product="pairs"),
        dict(kind="hex", shared=True, normalize=True),
        dict(kind="matrix", offsets=[[0, 0], [2, 1]]),
        dict(kind="local", side=7, offsets=[[0, 0], [2, 1]], move="arms"),
        dict(kind="staircase", anchor="cell"),
        dict(kind="queens", side=9, sides=2),
    ],
}


def small_model(model, ffn):
    sizes = dict(n_layer=1, n_head=2, n_embd=8)
    if model == "pyramid":
        sizes = dict(n_layer=2, n_head=1, attn_width=2, levels=[[1, 2], [0, 4]])
        ffn = [ffn, None]
    return build_model(Config(model=model, block_size=4, model_args=sizes | dict(ffn=ffn)), 5)


@torch.no_grad()
def logits(model):
    """With every parameter moved by a fixed pattern, so that no part is zero or too quiet."""
    for p in model.double().parameters():
        p += 0.3 * torch.arange(p.numel()).square().double().sin().view_as(p)
    rows = []
    for step in (None, 1):
        model.set_step(step)
        rows += model.eval()(torch.tensor([[1, 4, 0, 2]]))[0, 2:].flatten().tolist()
    return [round(value, 6) for value in rows]


def shapes_of(model):
    """In the order of the optimizer's state."""
    assert model.state_dict().keys() == dict(model.named_parameters()).keys()
    return " ".join(f"{name}{list(p.shape)}" for name, p in model.named_parameters())


def arguments(function):
    def text(p):
        default = "" if p.default is p.empty else "=" + re.sub(" at 0x\\w+", "", repr(p.default))
        return {p.VAR_POSITIONAL: "*", p.VAR_KEYWORD: "**"}.get(p.kind, "") + p.name + default

    return [text(p) for p in inspect.signature(function).parameters.values()]


def offered_names():
    """{dotted name: its arguments}, for what the modules define without an underscore."""
    names = {}
    for name in MODULES:
        source = inspect.getsource(importlib.import_module(name))
        for own in re.findall(r"(?m)^(?:def |class |(?=\w+(?::.*)? = ))([A-Za-z]\w*)", source):
            value = vars(sys.modules[name])[own]
            is_ours = getattr(value, "__module__", None) == name and callable(value)
            names[f"{name}.{own}"] = arguments(value) if is_ours else None
            for method, member in vars(value).items() if is_ours and type(value) is type else []:
                if method[0] != "_" and isinstance(member, type(arguments) | classmethod):
                    names[f"{name}.{own}.{method}"] = arguments(getattr(value, method))
    return names


def flags():
    """{command: its flags, and the choices of each}"""
    found = {}

    def note(parser, *args):
        found[command] = sorted(
            {word for a in parser._actions for word in [*a.option_strings, *(a.choices or [])]}
        )
        raise SystemExit

    for command in ("prepare", "sample", "probe", "bench"):
        spies = dict(parse_known_args=note, parse_intermixed_args=note)
        with mock.patch.multiple(argparse.ArgumentParser, **spies), suppress(SystemExit):
            importlib.import_module(command).main([])
    for command in ("study", *(f"math_shapes {c}" for c in ("closure", "pick", "ring", "hex"))):
        script, *words = command.split()
        main = importlib.import_module(script).main
        argv = mock.patch.object(sys, "argv", [script, *words, "--help"])
        with redirect_stdout(StringIO()) as text, suppress(SystemExit), argv:
            main() if words else main(["--help"])
        found[command] = sorted(set(re.findall(r"--\w+", text.getvalue())))
    return found


def keys():
    """{where: the keys, kinds, options or arms that it takes}"""
    found = {"run": [key.name for key in fields(Config)], "study": list(STUDY_KEYS)}
    for model in MODELS:
        for kind, layer in model_file(model).FFNS.items():
            found[f"{model} {kind}"] = arguments(layer)
    for path in sorted(Path(inspect.getfile(Config)).parent.glob("config/*.py")):
        found[path.name] = list(read_config_file(path).get("arms", {}))
    return found


def _store(folder):
    layers = []
    for model in MODELS:
        for ffn in [*model_file(model).FFNS, *OPTIONS[model]]:
            built = small_model(model, ffn)
            layers.append(dict(model=model, ffn=ffn, shapes=shapes_of(built), logits=logits(built)))
    (folder / "layers.jsonl").write_text("".join(json.dumps(row) + "\n" for row in layers))
    for name, table in dict(names=offered_names(), flags=flags(), keys=keys()).items():
        rows = ",\n".join(f" {json.dumps(key)}: {json.dumps(table[key])}" for key in table)
        (folder / f"{name}.json").write_text("{\n" + rows + "\n}\n")

    sizes = dict(n_layer=1, n_embd=8, block_size=8, batch_size=4, schedule="constant", plot=False)
    run = sizes | dict(dataset="tests/format1/data", device="cpu", learning_rate=0.02)
    for name, steps in [("muon", 10), ("muon_unbroken", 20)]:
        train(load_config("quickstart.py", None, run | dict(max_iters=steps, out_dir=name)))
    saved = torch.load("muon/ckpt.pt")
    saved["data"]["folder"] = run["dataset"]  # in place of this machine's own path to it
    torch.save(saved, folder / "muon.pt")
    Path("muon_unbroken/metrics.jsonl").rename(folder / "muon_unbroken.jsonl")


if __name__ == "__main__":
    _store(Path(sys.argv[1]))
