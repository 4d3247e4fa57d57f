"""minimal.py is the quickstart."""

import ast
import re
import sys

import pytest
import torch
from commands import ROOT, metrics_in, run

import minimal
from nanopoly import train
from nanopoly.configurator import load_config


def test_on_the_same_batches_it_reaches_the_loss_of_train_py(
    text_file, tmp_path, monkeypatch, capsys
):
    assert load_config("quickstart.py").max_iters == minimal.STEPS
    text = text_file.read_text(encoding="utf-8")[: 10 * (17 * 64 + 1)]  # whole validation windows
    (tmp_path / "text.txt").write_text(text, encoding="utf-8", newline="")
    batches, loss_on = [], minimal.loss_on
    monkeypatch.setattr(minimal, "STEPS", 15)
    monkeypatch.setattr(minimal, "loss_on", lambda m, x: batches.append(x) or loss_on(m, x))
    minimal.main(tmp_path / "text.txt")
    loss, sample = re.search(r"(?s)validation loss (\S+)\n(.*)\n", capsys.readouterr().out).groups()
    assert len(sample) == 501 and set(sample) <= set(text)

    def get_batch(tokens, step, config):
        assert batches[step].shape == (config.batch_size, config.block_size + 1)
        assert tokens.tolist()[:9] == [sorted(set(text)).index(c) for c in text[:9]]
        return batches[step][:, :-1], batches[step][:, 1:]

    monkeypatch.setattr(train, "get_batch", get_batch)
    monkeypatch.chdir(tmp_path)
    run(train, "quickstart.py", "--dataset=text.txt", "--max_iters=15", "--plot=false")
    assert metrics_in("out/quickstart")[-1]["val_loss"] == pytest.approx(float(loss), abs=1e-4)
    assert not torch.equal(batches[0], batches[1])


def test_it_imports_only_torch_the_model_file_and_the_standard_library():
    nodes = list(ast.walk(ast.parse((ROOT / "minimal.py").read_bytes())))
    names = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    names += [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    outside = {name.split(".")[0] for name in names} - sys.stdlib_module_names
    assert outside == {"torch", "model_triplu"}
