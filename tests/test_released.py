"""What was released keeps working. Never make tests/released again: add to it."""

import importlib
import json
import shutil
from functools import reduce

import pins
import pytest
from commands import ROOT, metrics_in

from nanopoly.checkpoint import load_checkpoint
from nanopoly.configurator import Config
from train import train

STORED = ROOT / "tests/released"
LAYERS = [json.loads(line) for line in (STORED / "layers.jsonl").read_text().splitlines()]


def stored(name):
    return json.loads((STORED / f"{name}.json").read_text())


def assert_still_takes(old, new, name):
    """The same arguments and defaults, in the same order. New ones come last, and are optional."""
    assert new[: len(old)] == old, name
    assert all("=" in argument or "*" in argument for argument in new[len(old) :]), name


@pytest.mark.parametrize("row", LAYERS, ids=lambda row: f"{row['model']} {row['ffn']}")
def test_a_layer_starts_and_computes_as_it_did(row):
    model = pins.small_model(row["model"], row["ffn"])
    assert pins.shapes_of(model) == row["shapes"]
    assert pins.logits(model) == pytest.approx(row["logits"], abs=1e-5)


def test_a_muon_run_resumes_to_where_it_would_have_gone(tmp_path):
    shutil.copy(STORED / "muon.pt", tmp_path / "ckpt.pt")
    here = dict(dataset=str(ROOT / "tests/format1/data"), out_dir=str(tmp_path))
    settings = load_checkpoint(tmp_path)["config"] | here
    train(Config(**settings | dict(init_from="resume", max_iters=20)))
    unbroken = json.loads((STORED / "muon_unbroken.jsonl").read_text())
    assert metrics_in(tmp_path)[-1]["val_loss"] == pytest.approx(unbroken["val_loss"], abs=1e-4)


def test_offered_names_take_what_they_took():
    for name, old in stored("names").items():
        module, *path = name.split(".")
        value = reduce(getattr, path, importlib.import_module(module))
        if old is not None:
            assert_still_takes(old, pins.arguments(value), name)


def test_commands_take_the_flags_that_they_took():
    now = pins.flags()
    for command, old in stored("flags").items():
        assert set(old) <= set(now[command]), command


def test_keys_options_and_arms_stay():
    now = pins.keys()
    for name, old in stored("keys").items():
        if " " in name:  # a kind of layer
            assert_still_takes(old, now[name], name)
        assert set(old) <= set(now[name]), name
