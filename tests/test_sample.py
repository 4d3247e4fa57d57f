import io
import random
import sys
from collections import Counter

import pytest
import torch
from commands import refusal, run
from nanopoly.sample import generate_text

from nanopoly import prepare, sample, train
from nanopoly.checkpoint import load_checkpoint, load_model
from nanopoly.data import prompts
from nanopoly.data.tokenizer import END_OF_TEXT, Tokenizer


@pytest.fixture
def sampled(trained, capsys):
    def sampled(*flags):
        capsys.readouterr()
        run(sample, f"--out_dir={trained}", "--max_new_tokens=30", *flags)
        return capsys.readouterr()

    return sampled


def test_the_prompt_comes_first_and_the_model_continues_it(sampled):
    assert sampled("--start=the rob", "--temperature=0").out.startswith("the robot")


@pytest.mark.parametrize("prompt", ["", "1+1=", "123", "the cat sees the dog.\n" * 3, "the 猫"])
def test_any_prompt_works(sampled, prompt):
    out, err = sampled(f"--start={prompt}")
    assert out.startswith(prompt) and len(out) == len(prompt) + 31
    unknown = set(prompt) & set("123+=猫")
    assert all(char in err for char in unknown) and bool(err) == bool(unknown)


def test_temperature_top_k_and_seed(sampled, trained):
    greedy = sampled("--temperature=0")
    assert greedy == sampled("--temperature=1e-40") == sampled("--temperature=5e-324")
    assert greedy == sampled("--top_k=1", "--temperature=9") != sampled("--temperature=9")
    assert sampled("--top_k=9999") == sampled() != sampled("--seed=2")
    first, second = sampled("--num_samples=2", "--temperature=2").out.split("-" * 40 + "\n")
    assert first != second and len(first) == len(second)
    assert "not negative" in refusal(sample, f"--out_dir={trained}", "--temperature=-1")


def test_a_sample_is_utf_8_whatever_the_locale(trained, monkeypatch):
    terminal = io.TextIOWrapper(io.BytesIO(), encoding="ascii")
    monkeypatch.setattr(sys, "stdout", terminal)
    run(sample, f"--out_dir={trained}", "--start=the café", "--max_new_tokens=1")
    assert terminal.buffer.getvalue().startswith("the café".encode())


def test_a_character_split_over_tokens_is_printed_whole(tiny, tmp_path, capsys):
    (tmp_path / "in.txt").write_text("日本語🙂" * 200, encoding="utf-8")
    bytes_only = ("--tokenizer=bpe", "--vocab_size=256", "--out_dir", tmp_path / "data")
    run(prepare, "--input", tmp_path / "in.txt", *bytes_only)
    flags = (f"--dataset={tmp_path / 'data'}", "--max_iters=80", "--eval_interval=80")
    run(train, *tiny, *flags, f"--out_dir={tmp_path}")
    capsys.readouterr()
    run(sample, f"--out_dir={tmp_path}", "--start=日", "--temperature=0", "--max_new_tokens=14")
    assert capsys.readouterr().out == "日本語🙂日\n"  # the 14th byte starts a character, and waits


@pytest.mark.parametrize("top_p, kept", [(0, [2]), (0.45, [2]), (0.55, [0, 2]), (0.85, [0, 1, 2])])
def test_top_p_keeps_the_fewest_tokens_that_reach_it(top_p, kept):
    torch.manual_seed(0)
    logits = torch.tensor([0.3, 0.15, 0.5, 0.05]).log()
    assert sorted({sample._pick(logits, 1, 0, top_p) for _ in range(300)}) == kept


def test_top_p_is_a_flag(sampled, trained):
    assert sampled("--top_p=0.01", "--temperature=9") == sampled("--temperature=0")
    assert "from 0 to 1" in refusal(sample, f"--out_dir={trained}", "--top_p=90")


def test_a_sample_ends_just_before_the_first_stop_text(sampled):
    whole = sampled("--start=the ").out[4:]
    assert sampled("--start=the ", "--stop=the ").out == f"the {whole.partition('the ')[0]}\n"
    first = min(whole.index("the"), whole.index(".\n"))
    for stops in (["--stop=the", "--stop=.\n"], ["--stop=.\n", "--stop=the"]):
        assert sampled("--start=the ", *stops).out == f"the {whole[:first]}\n"
    assert sampled("--start=the ", "--stop=catcatcat").out[4:] == whole


def test_a_line_end_can_be_typed_in_a_shell(sampled):
    line = sampled("--start=owl.\nthe ", "--stop=\n").out
    assert sampled(r"--start=owl.\nthe ", r"--stop=\n").out == line and line.count("\n") == 2
    assert sampled(r"--start=a\\n\q").out.startswith(r"a\n\q")


def test_a_model_in_training_samples_without_dropout_and_stays_in_training(trained):
    saved = load_checkpoint(trained)
    saved["config"]["model_args"]["dropout"] = 0.9
    model, tokenizer = load_model(saved)
    expected, said = "".join(generate_text(model, tokenizer, "the ", 30, 0)), ""
    for piece in generate_text(model.train(), tokenizer, "the ", 30, 0):
        assert torch.is_grad_enabled() and all(part.training for part in model.modules())
        said += piece
    assert said == expected


def test_the_prompt_can_be_a_file(sampled, trained, tmp_path):
    (tmp_path / "p.txt").write_bytes("\ufeffthe café.\r\nthe ".encode())
    assert sampled(f"--start=FILE:{tmp_path / 'p.txt'}") == sampled("--start=the café.\nthe ")
    assert "nowhere" in refusal(sample, f"--out_dir={trained}", "--start=FILE:nowhere")


@pytest.fixture(scope="module", params=["char", "bpe"])
def of_documents(request, tiny, tmp_path_factory):
    """A model of two stories, of which the first is three times as common."""
    folder = tmp_path_factory.mktemp("documents")
    stories = ["once a time"] * 300 + ["once a pony"] * 100
    text = [story + END_OF_TEXT for story in random.Random(0).sample(stories, len(stories))]
    prepare.prepare({"train": text}, folder / "data", request.param, 268)
    steps = ("--max_iters=150", "--eval_interval=150", "--schedule=cosine")
    run(train, *tiny, *steps, f"--dataset={folder / 'data'}", f"--out_dir={folder}")
    return load_model(load_checkpoint(folder))


@pytest.mark.slow
@pytest.mark.parametrize(
    "prompt, story",
    [(start, "once a time") for start in ("", "on", "once a", "once a ", "once a tim")]
    + [(start, "once a pony") for start in ("once a p", "once a pon", "once a pony")],
)
def test_a_prompt_cut_anywhere_goes_on_to_the_end_of_its_document(of_documents, prompt, story):
    assert prompt + "".join(generate_text(*of_documents, prompt, 99, temperature=0)) == story


def test_a_prompt_that_ends_in_a_space_keeps_the_odds(of_documents):
    torch.manual_seed(0)
    said = Counter("".join(generate_text(*of_documents, "once a ", 9, 1.0)) for _ in range(80))
    assert 45 <= said["time"] <= 70 and 10 <= said["pony"] <= 30


def test_a_long_prompt_costs_no_more_than_its_end(of_documents, monkeypatch):
    def said(prompt):
        torch.manual_seed(0)
        return "".join(generate_text(*of_documents, prompt + "once a ", 9, 1.0))

    with monkeypatch.context() as patch:
        patch.setattr(prompts, "usable_part", lambda text, *_: text)
        uncropped = said("once a time " * 200)
    sizes, encode = [], Tokenizer.encode
    monkeypatch.setattr(Tokenizer, "encode", lambda t, s: sizes.append(len(s)) or encode(t, s))
    assert said("once a time " * 100_000) == uncropped and sum(sizes) < 50_000


def test_max_new_tokens_counts_a_token_that_runs_past_the_prompt(of_documents):
    none, one = ("".join(generate_text(*of_documents, "once ", n, 0)) for n in (0, 1))
    assert (none, one) == ("", "a")


def test_each_way_to_write_a_prompt_is_weighed_by_all_its_tokens():
    tokenizer = Tokenizer("bpe", [*(bytes([byte]) for byte in range(256)), b"ab", b"bc"])
    bigrams = torch.nn.Embedding(258, 258)
    chance = bigrams.weight.softmax(1).tolist()
    spellings = prompts.spellings("ab", tokenizer)
    log_chances = prompts.log_probabilities(spellings, lambda ids: bigrams.weight[ids[-1]])
    endings = [(one.ids, one.beyond) for one in spellings]
    assert endings == [([10, 256], b""), ([10, 97, 98], b""), ([10, 97, 257], b"c")]
    assert log_chances.exp().tolist() == pytest.approx(
        [chance[10][256], chance[10][97] * chance[97][98], chance[10][97] * chance[97][257]],
        rel=1e-4,
    )
