import io
import sys

import pytest
from commands import refusal, run

import prepare
import sample
import train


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


def test_printing_to_an_ascii_terminal_never_raises(trained, monkeypatch):
    terminal = io.TextIOWrapper(io.BytesIO(), encoding="ascii")
    monkeypatch.setattr(sys, "stdout", terminal)
    run(sample, f"--out_dir={trained}", "--start=the caf", "--temperature=0")
    assert terminal.buffer.getvalue().startswith(b"the caf?")


def test_a_character_split_over_tokens_is_printed_whole(tiny, tmp_path, capsys):
    (tmp_path / "in.txt").write_text("日本語🙂" * 200, encoding="utf-8")
    bytes_only = ("--tokenizer=bpe", "--vocab_size=256", "--out_dir", tmp_path / "data")
    run(prepare, "--input", tmp_path / "in.txt", *bytes_only)
    flags = (f"--dataset={tmp_path / 'data'}", "--max_iters=80", "--eval_interval=80")
    run(train, *tiny, *flags, f"--out_dir={tmp_path}")
    capsys.readouterr()
    run(sample, f"--out_dir={tmp_path}", "--start=日", "--temperature=0", "--max_new_tokens=14")
    assert capsys.readouterr().out == "日本語🙂日\n"  # the 14th byte starts a character, and waits
