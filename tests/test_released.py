"""Layers and Muon compute what they did at commit 3ba814c. tests/released is never remade."""

import json
import shutil
import zlib

import pytest
import torch
from commands import ROOT, metrics_in
from nanopoly.train import train

from nanopoly.build import build_model
from nanopoly.checkpoint import load_checkpoint
from nanopoly.configurator import Config

STORED = ROOT / "tests/released"
LAYERS = [json.loads(line) for line in (STORED / "layers.jsonl").read_text().splitlines()]


def small_model(model, ffn):
    sizes = dict(n_layer=1, n_head=2, n_embd=8)
    if model == "pyramid":
        sizes = dict(n_layer=2, n_head=1, attn_width=2, levels=[[1, 2], [0, 4]])
        ffn = [ffn, None]
    network = build_model(Config(model=model, block_size=4, model_args=sizes | dict(ffn=ffn)), 5)
    # That release seeded each module's initialisation by its name, and began with the innermost.
    for name, module in reversed(list(network.named_modules())):
        if hasattr(module, "reset_parameters"):
            torch.manual_seed(zlib.crc32(f"1 {name}".encode()))
            module.reset_parameters()
    return network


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


@pytest.mark.parametrize("row", LAYERS, ids=lambda row: f"{row['model']} {row['ffn']}")
def test_a_layer_starts_and_computes_as_it_did(row):
    model = small_model(row["model"], row["ffn"])
    assert shapes_of(model) == row["shapes"]
    assert logits(model) == pytest.approx(row["logits"], abs=1e-5)


def test_a_muon_run_resumes_to_where_it_would_have_gone(tmp_path):
    shutil.copy(STORED / "muon.pt", tmp_path / "ckpt.pt")
    here = dict(dataset=str(ROOT / "tests/format1/data"), out_dir=str(tmp_path))
    settings = load_checkpoint(tmp_path)["config"] | here
    train(Config(**settings | dict(init_from="resume", max_iters=20)))
    unbroken = json.loads((STORED / "muon_unbroken.jsonl").read_text())
    assert metrics_in(tmp_path)[-1]["val_loss"] == pytest.approx(unbroken["val_loss"], abs=1e-4)
