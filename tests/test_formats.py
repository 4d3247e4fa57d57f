"""Stored files must open in every release. Add to tests/format*, and never make them again."""

import shutil
from dataclasses import dataclass, field, replace

import pytest
from commands import ROOT, load_dataset, metrics_in
from nanopoly.train import train

from nanopoly.checkpoint import config_of, load_checkpoint, load_model
from nanopoly.configurator import Config
from nanopoly.files import load_json
from nanopoly.lab.study.report import format_study
from nanopoly.model_files import model_file
from nanopoly.scoring import score

STORED, SECOND = ROOT / "tests/format1", ROOT / "tests/format2"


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


@pytest.mark.parametrize("name", ["one_bit/ckpt.pt", "one_bit/packed.pt", "three_values/packed.pt"])
def test_a_checkpoint_of_format_2_scores_as_it_did(name):
    data, saved = load_dataset(SECOND / "data"), load_checkpoint(SECOND / name)
    model, tokenizer = load_model(saved)
    assert saved["format"] == 2 and tokenizer == data.tokenizer
    loss = load_json((SECOND / name).with_name("result.json"))["best"]["val_loss"]
    assert score(model, data.splits["val"], 8, tokenizer)["loss"] == pytest.approx(loss, abs=1e-3)


def test_a_run_of_format_2_resumes_to_where_it_would_have_gone(tmp_path):
    shutil.copy(SECOND / "one_bit/ckpt.pt", tmp_path)
    here = dict(dataset=str(SECOND / "data"), out_dir=str(tmp_path), init_from="resume")
    train(Config(**load_checkpoint(tmp_path)["config"] | here | dict(max_iters=12)))
    unbroken = metrics_in(SECOND / "one_bit")[-1]  # of the same run, with max_iters=12
    for key in ("train_loss", "val_loss"):
        assert metrics_in(tmp_path)[-1][key] == pytest.approx(unbroken[key], abs=1e-3)


def test_a_setting_that_is_newer_than_a_run_cannot_change_its_model(tmp_path):
    shutil.copy(STORED / "triplu/ckpt.pt", tmp_path)
    here = dict(dataset=str(STORED / "data"), out_dir=str(tmp_path), init_from="resume")
    config = Config(**load_checkpoint(tmp_path)["config"] | here | dict(max_iters=40))
    assert "look_back" not in config.model_args
    config.model_args["look_back"] = 2
    with pytest.raises(ValueError, match="cannot resume: look_back was 0 and is now 2. Repeat"):
        train(config)


def test_a_run_resumes_after_a_model_file_gains_settings(tmp_path, monkeypatch):
    @dataclass
    class Edited(model_file("triplu").GPTConfig):
        size: int = 3
        windows: tuple = (1, 2)
        extras: list = field(default_factory=list)

    monkeypatch.setattr(model_file("triplu"), "GPTConfig", Edited)
    shutil.copy(STORED / "triplu/ckpt.pt", tmp_path)
    here = dict(dataset=str(STORED / "data"), out_dir=str(tmp_path), init_from="resume")
    config = Config(**load_checkpoint(tmp_path)["config"] | here | dict(max_iters=40))
    assert train(config)["step"] == 40


def test_a_guest_of_format_3_scores_as_it_did_and_resumes(tmp_path):
    folder, layers = ROOT / "tests/format3", str(ROOT / "tests/guest_layers.py")
    data, saved = load_dataset(STORED / "data"), load_checkpoint(folder / "ckpt.pt")
    model, tokenizer = load_model(saved, ffn_file=[layers])
    loss = load_json(folder / "result.json")["best"]["val_loss"]
    assert score(model, data.splits["val"], 8, tokenizer)["loss"] == pytest.approx(loss, abs=1e-3)

    shutil.copy(folder / "ckpt.pt", tmp_path)
    config = config_of(saved, layers)
    here = dict(dataset=str(data.folder), out_dir=str(tmp_path), ffn_file=layers)
    train(replace(config, **here, init_from="resume", max_iters=12))
    unbroken = metrics_in(folder)[-1]  # of the same run, with max_iters=12
    assert metrics_in(tmp_path)[-1]["val_loss"] == pytest.approx(unbroken["val_loss"], abs=1e-3)


def test_a_stored_dataset_encodes_as_it_did():
    data = load_dataset(STORED / "data")
    ids = data.splits["train"]
    assert data.tokenizer.encode(data.tokenizer.decode(ids)).tolist() == ids.tolist()
    assert (data.pmi().bins(ids) >= 0).all()


@pytest.mark.parametrize(
    "path", [STORED / "study/study.json", *sorted(ROOT.glob("results/**/study.json"))]
)
def test_a_stored_study_gives_its_stored_table(path):
    stored, _, _ = path.with_suffix(".md").read_text(encoding="utf-8").partition("\n## The league")
    assert format_study(load_json(path)) == stored


@pytest.mark.parametrize("path", sorted(ROOT.glob("tests/format[345]/rescaled/*.pt")), ids=str)
def test_a_multiplier_opens_wherever_it_was_stored_and_resumes(path, tmp_path):
    """Each file also holds `expected`: its own loss, and that of an unbroken run at step 12."""
    layers, data = str(ROOT / "tests/guest_layers.py"), load_dataset(STORED / "data")
    saved = load_checkpoint(path)
    now, later = saved["expected"]
    model, tokenizer = load_model(saved, ffn_file=[layers])
    assert score(model, data.splits["val"], 8, tokenizer)["loss"] == pytest.approx(now, abs=1e-4)

    shutil.copy(path, tmp_path / "ckpt.pt")
    config = config_of(saved, layers)
    here = dict(dataset=str(data.folder), out_dir=str(tmp_path), ffn_file=layers)
    train(replace(config, **here, init_from="resume", max_iters=12))
    model, _ = load_model(load_checkpoint(tmp_path / "ckpt.pt"), ffn_file=[layers])
    assert score(model, data.splits["val"], 8, tokenizer)["loss"] == pytest.approx(later, abs=1e-3)


def test_what_an_old_layer_drew_and_did_not_store_is_drawn_again(tmp_path):
    layers, data = str(ROOT / "tests/guest_layers.py"), load_dataset(STORED / "data")
    shutil.copy(ROOT / "tests/format4/permuted.pt", tmp_path / "ckpt.pt")
    saved = load_checkpoint(tmp_path)
    here = dict(dataset=str(data.folder), out_dir=str(tmp_path), ffn_file=layers)
    train(replace(config_of(saved, layers), **here, init_from="resume", max_iters=12))
    for checkpoint, loss in zip([saved, load_checkpoint(tmp_path / "ckpt.pt")], saved["expected"]):
        model, tokenizer = load_model(checkpoint, ffn_file=[layers])
        assert [block.ffn.order.tolist() for block in model.blocks] == saved["orders"]
        assert score(model, data.splits["val"], 8, tokenizer)["loss"] == pytest.approx(
            loss, abs=1e-4
        )
