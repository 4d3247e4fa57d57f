import math

import numpy as np
import pytest
import torch
from commands import refusal, run
from torch import nn

from nanopoly import evaluate
from nanopoly.checkpoint import load_checkpoint, load_model
from nanopoly.errors import warn
from nanopoly.scoring import token_losses


@pytest.fixture
def scored(trained, tmp_path, capsys):
    def scored(text, *flags, name="in.txt"):
        (tmp_path / name).write_bytes(text.encode())
        capsys.readouterr(), warn.cache_clear()
        run(evaluate, f"--out_dir={trained}", "--input", tmp_path / name, *flags)
        out, err = capsys.readouterr()
        lines = [line.rsplit(maxsplit=1) for line in out.splitlines()]
        return {name: float(value) for name, value in lines}, err

    return scored


@pytest.mark.slow
def test_the_scores_are_those_worked_by_hand(scored, trained):
    model, tokenizer = load_model(load_checkpoint(trained))
    ids = torch.from_numpy(tokenizer.encode("the café sees"))
    nats = -model(ids[None, :-1])[0].log_softmax(1)[range(12), ids[1:]].sum().item()
    scores, err = scored("the café sees")
    assert not err and scores.pop("perplexity") == pytest.approx(math.exp(nats / 12), abs=0.01)
    bits = nats / math.log(2)
    assert scores == pytest.approx(
        {
            "tokens scored": 12,
            "nats per token": nats / 12,
            "bits per character": bits / 12,
            "bits per byte": bits / 13,
        },
        abs=1e-4,
    )


def test_unknown_characters_are_named_and_left_out(scored):
    scores, err = scored("\ufeffthe 猫cat猫\r\nQ")
    assert scores == scored("the cat\n")[0] and "3 characters" in err and "['猫', 'Q']" in err


def test_documents_become_lines_for_a_model_without_them(scored, tmp_path):
    assert scored('{"s": "the cat"}\n' * 2, "--text_field=s", name="a.jsonl") == scored(
        "the cat\n" * 2
    )
    assert scored("owl ", "--input", tmp_path / "in.txt") == scored("owl owl ")


def test_too_little_text_is_refused(trained, tmp_path):
    (tmp_path / "in.txt").write_text("t")
    assert "needs 2" in refusal(evaluate, f"--out_dir={trained}", "--input", tmp_path / "in.txt")


@pytest.mark.parametrize(
    "vocab_size, batch_tokens, most", [(50, None, 2048), (50_000, None, 80), (50, 24, 24)]
)
def test_a_batch_is_bounded_and_its_size_changes_no_loss(vocab_size, batch_tokens, most):
    model, sizes = nn.Sequential(nn.Embedding(vocab_size, 2), nn.Linear(2, vocab_size)), []
    model.register_forward_hook(lambda _, inputs, logits: sizes.append(inputs[0].numel()))
    tokens = np.arange(most * 2 + 5) % 50
    losses = token_losses(model, tokens, 8, batch_tokens)
    assert max(sizes) == most
    assert losses == pytest.approx(token_losses(model, tokens, 8, 1), abs=1e-5)
