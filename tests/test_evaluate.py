import json
import math
import shutil

import numpy as np
import pytest
import torch
from commands import refusal, run
from torch import nn

from nanopoly import evaluate, prepare, train
from nanopoly.checkpoint import load_checkpoint, load_model
from nanopoly.errors import warn
from nanopoly.scoring import token_losses


@pytest.fixture
def scored(trained, tmp_path, capsys):
    def scored(text, *flags, name="in.txt", encoding="utf-8"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        capsys.readouterr(), warn.cache_clear()
        run(evaluate, f"--out_dir={trained}", "--input", tmp_path / name, *flags)
        out, err = capsys.readouterr()
        lines = [line.rsplit(maxsplit=1) for line in out.splitlines()]
        return {name: float(value) for name, value in lines}, err.partition("files read")[0]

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


def test_unknown_characters_are_left_out_up_to_one_in_a_hundred(scored, trained, tmp_path):
    scores, err = scored("\ufeffthe 猫cat猫\r\nQ" + "owl " * 73)
    assert scores == scored("the cat\n" + "owl " * 73)[0] and "3 of 303" in err
    assert "['Q', '猫']" in err
    (tmp_path / "in.txt").write_text("the QQQcat\n" + "owl " * 72)
    message = refusal(evaluate, f"--out_dir={trained}", "--input", tmp_path / "in.txt")
    assert "3 of 299" in message and "bpe" in message


@pytest.mark.parametrize("how", ["directly", "encoded again"])
def test_text_is_read_as_the_run_did_unless_told_otherwise(scored, tiny, tmp_path, how):
    def rows(**fields):
        return json.dumps(fields, ensure_ascii=False) + "\n"

    corpus = "".join(rows(body=f"the café sees owl {n}") for n in range(50))
    (tmp_path / "a.jsonl").write_text(corpus, encoding="utf-16")
    flags = [f"--dataset={tmp_path / 'a.jsonl'}", "--text_field=body", "--encoding=utf-16"]
    if how != "directly":
        flags += ["--tokenizer=bpe", "--vocab_size=260"]
        run(prepare, "--input", tmp_path / "a.jsonl", *flags[1:], "--out_dir", tmp_path / "d")
        flags = [f"--dataset={tmp_path / 'd'}", "--tokenizer=char"]
    run(train, *tiny, *flags, out := f"--out_dir={tmp_path / 'run'}")
    shutil.rmtree(tmp_path / "d", ignore_errors=True)  # the checkpoint alone must know
    row, utf_16 = rows(body="the café", text="owl"), dict(name="b.jsonl", encoding="utf-16")
    assert scored(row, out, **utf_16)[0]["tokens scored"] == 9
    assert scored(row, out, "--text_field=text", **utf_16)[0]["tokens scored"] == 4
    assert scored("the owl", out, "--encoding=utf-8")[0]["tokens scored"] == 7


def test_markers_are_text_for_a_model_without_documents(scored, tiny, tmp_path):
    prepare.prepare({"train": ["owl <|endoftext|>\n" * 20]}, tmp_path / "d")  # as a recipe does
    run(train, *tiny, f"--dataset={tmp_path / 'd'}", out := f"--out_dir={tmp_path / 'run'}")
    assert scored("owl\n<|endoftext|>\n", out)[0]["tokens scored"] == 17


def test_text_is_divided_as_the_run_did_unless_told_otherwise(scored, tiny, tmp_path):
    (tmp_path / "a.txt").write_text("".join(f"owl\n{n}\n\n" for n in range(90)))
    out = f"--out_dir={tmp_path / 'run'}"
    run(train, *tiny, f"--dataset={tmp_path / 'a.txt'}", r"--separator=\n\n", out)
    for flags, n_tokens in [([], 10), (["--line_documents"], 9), (["--separator="], 12)]:
        assert scored("owl\n\n\n12\n<|endoftext|>3", out, *flags)[0]["tokens scored"] == n_tokens


def test_a_document_is_scored_from_its_first_token_to_its_end(scored, tiny, tmp_path):
    word = "o"
    (tmp_path / "a.txt").write_text("".join(f"owl {n}\n" for n in range(90)))
    flags = f"--dataset={tmp_path / 'a.txt'}", "--line_documents"
    run(train, *tiny, *flags, f"--out_dir={tmp_path / 'run'}")
    model, tokenizer = load_model(load_checkpoint(tmp_path / "run"))
    ids = torch.tensor([tokenizer.end_of_text, *tokenizer.encode(word), tokenizer.end_of_text])
    nats = nn.functional.cross_entropy(model(ids[None, :-1])[0], ids[1:]).item()
    scores, _ = scored(word, f"--out_dir={tmp_path / 'run'}")
    assert scores["tokens scored"] == len(word) + 1
    assert scores["nats per token"] == pytest.approx(nats, abs=1e-4)


def test_every_file_of_a_folder_is_scored_whatever_its_name(trained, tmp_path, capsys):
    for name, text in {"train.txt": "the cat", "test.txt": "the owl"}.items():
        (tmp_path / name).write_text(text)
    run(evaluate, f"--out_dir={trained}", "--input", tmp_path)
    assert capsys.readouterr().out.split()[:3] == ["tokens", "scored", "15"]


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
