"""Files of format 1 must open in every release. Never make tests/format1 again: add to it."""

import shutil

import pytest
from commands import ROOT, metrics_in

from checkpoint import load_checkpoint, load_json, load_model
from configurator import Config
from evaluate import score
from lab.report import format_study
from prepare import load_dataset
from train import train

STORED = ROOT / "tests/format1"


@pytest.mark.parametrize("name", ["triplu", "shapes", "pyramid"])
def test_a_stored_run_scores_as_it_did_and_resumes(name, tmp_path):
    data, saved = load_dataset(STORED / "data"), load_checkpoint(STORED / name)
    model, tokenizer = load_model(saved)
    loss = load_json(STORED / name / "result.json")["best"]["val_loss"]
    assert score(model, data.splits["val"], 8, tokenizer)["loss"] == pytest.approx(loss, abs=1e-4)

    shutil.copy(STORED / name / "ckpt.pt", tmp_path)
    here = dict(dataset=str(data.folder), out_dir=str(tmp_path), device="cpu")
    train(Config(**saved["config"] | here | dict(init_from="resume", max_iters=40)))
    before, after = metrics_in(tmp_path)
    assert after["val_loss"] < before["val_loss"] == loss


def test_a_stored_dataset_encodes_as_it_did():
    data = load_dataset(STORED / "data")
    ids = data.splits["train"]
    assert data.tokenizer.encode(data.tokenizer.decode(ids)).tolist() == ids.tolist()
    assert (data.pmi().bins(ids) >= 0).all()


@pytest.mark.parametrize("path", sorted(ROOT.glob("results/*/study.json")))
def test_a_stored_study_gives_its_stored_table(path):
    assert format_study(load_json(path)) == path.with_suffix(".md").read_text(encoding="utf-8")
