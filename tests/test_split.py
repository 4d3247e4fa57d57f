"""Validation must be a fair sample of the user's text, and must never have trained."""

import random
import re
import shutil
from collections import Counter
from itertools import pairwise, product
from pathlib import Path
from statistics import fmean

import pytest
from commands import TINY, load_dataset, refusal, run
from corpora import documents_of, prepared, prose, rows, split, write

from nanopoly import prepare, train
from nanopoly.checkpoint import load_checkpoint
from nanopoly.configurator import Config
from nanopoly.data.overlap import overlap
from nanopoly.data.tokenizer import END_OF_TEXT
from nanopoly.errors import warn
from nanopoly.start import starting_point

PINNED = ["name 0", "name 11", "name 34", "name 44"]  # those below 50 that validate


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def split_rows(texts):
    write({"a.jsonl": rows(texts)})
    return split("a.jsonl")


# ---- A document's split depends on its own text ----


def test_the_hash_that_splits_is_fixed():
    """If it changed, what earlier runs trained on would validate."""
    names = [f"name {n}" for n in range(50)]
    assert sorted(split_rows(names)["val"]) == PINNED


@pytest.mark.parametrize("seed", range(5))
def test_adding_removing_or_reordering_documents_never_moves_one(seed):
    rng = random.Random(seed)
    texts = [prose(f"{seed} {n}", rng.choice([20, 300, 1500])) for n in range(200)]
    texts += [prose(n, 11_000) for n in range(2)]
    whole = split_rows(texts)
    assert 8 <= len(whole["val"]) <= 35
    for size in (120, 160, 201):
        some = rng.sample(texts, size)
        part = split_rows(some + rng.choices(some, k=30))
        assert set(part["val"]) <= set(whole["val"]) and set(part["train"]) <= set(whole["train"])


@pytest.mark.parametrize("sizes", [[30], [3000], [30, 300, 3000, 10_001]])
def test_a_small_collection_validates_and_nothing_that_trained_does_as_it_grows(sizes):
    rng = random.Random(0)
    # Each document has characters of its own, so that any part of it can be recognised.
    letters = map(chr, range(0x10000, 0x100000))
    texts = ["".join(next(letters) for _ in range(rng.choice(sizes))) for _ in range(10)]
    trained = set()
    for n in range(1, len(texts) + 1):
        found = {name: set("".join(part)) for name, part in split_rows(texts[:n]).items()}
        assert found["val"] and found["train"] and not found["val"] & (trained | found["train"])
        assert found["val"] | found["train"] == set("".join(texts[:n]))
        trained |= found["train"]


def test_a_tenth_of_many_documents_validate_whole_with_their_copies():
    forms = ["{}", " {}", "{}\u3000 "]
    lines = [form.format(f"name  {n}") for form in forms for n in range(1000)]
    found = split_rows(lines)
    assert sorted(found["train"] + found["val"]) == sorted(lines)
    assert len(found["val"]) == pytest.approx(300, abs=60)
    assert not set(map(str.strip, found["train"])) & set(map(str.strip, found["val"]))
    assert sum(a.strip() == b.strip() for a, b in pairwise(found["val"])) < 9


def test_a_long_document_gives_its_last_tenth_as_do_its_copies(monkeypatch):
    monkeypatch.setattr("nanopoly.data.plain_text.CHUNK", 777)
    long, short = prose(0, 10_010), prose(1, 10_000)
    found = split_rows([long, short, long])
    assert sorted(found["train"]) == sorted([long[:9009], long[:9009], short])
    assert found["val"] == [long[9009:]] * 2


def test_one_tiny_document_is_not_all_that_validates():
    chapters = [prose(n, 5000) for n in (1, 2)]
    found = split_rows([*chapters, PINNED[0]])
    assert set(found["val"]) == {PINNED[0], *(text[4500:] for text in chapters)}


def test_a_lone_document_trains_whatever_its_hash():
    assert split_rows(PINNED[:1]) == {"train": [PINNED[0][:-1]], "val": [PINNED[0][-1:]]}


def test_plain_files_are_joined_and_each_is_split_by_itself():
    a, b = prose(0, 20_000), prose(1, 18_000)
    write({"a.txt": a, "b.txt": b, "notes.txt": "\n \n"})
    assert prepared("--input", "b.txt", "notes.txt", "a.txt") == {
        "train": [b[:16_200] + "\n \n" + a[:18_000]],
        "val": [b[16_200:] + a[18_000:]],
    }
    cut_short = prepared("--input", "a.txt", "b.txt", f"--max_bytes={len(a.encode())}")
    assert cut_short == {"train": [a[:18_000]], "val": [a[18_000:]]}


def test_what_is_given_for_scoring_never_trains(capsys):
    write({"d/a.jsonl": rows(["aaa", "bbb ", "ccc", "hh"]), "h.txt": "hh", "copy.txt": "hh"})
    write({"d/val/b.jsonl": rows(["bbb", "hh", "ccc", "past the limit"])})
    flags = "--val=d/val", "--heldout=h.txt", "--max_eval_bytes=5", "--out_dir=out"
    found = prepared("--input=d", *flags)
    assert found["train"] == ["aaa"] and found["heldout"] == ["hh"]
    assert sorted(found["val"]) == ["bbb", "cc"]
    assert "dropped: 4 already in" in capsys.readouterr().out
    assert "named for scoring" in refusal(prepare, "--input=d/val", *flags)
    assert "no train text is left" in refusal(prepare, "--input=copy.txt", *flags)


# ---- A run scores only the beginning of a split ----


def numbered_lines(name, size):
    return "".join(f"{name:3} {n:045}\n" for n in range(size // 50))


def shares_of_files(lines):
    counts = Counter(line[:3] for line in lines)
    return {name: count / len(lines) for name, count in counts.items()}


@pytest.mark.parametrize(
    "size, paths, name",
    [
        (2_000_000, dict(train="in"), "val"),
        (200_000, dict(train="a.txt", val="in/0 in/1"), "val"),
        (200_000, dict(train="a.txt", heldout="in"), "heldout"),
    ],
)
def test_each_file_has_its_share_of_what_a_run_scores(size, paths, name):
    files = {"in/0": numbered_lines(0, 2 * size), "in/1": numbered_lines(1, size)}
    write(files | {"a.txt": "x" * 99})
    found = split(**paths)
    lines = "".join(found[name]).splitlines()
    scored = lines[: Config.eval_tokens // 50]
    assert len(scored) < len(lines) * 0.6
    assert shares_of_files(scored) == pytest.approx(shares_of_files(lines), abs=0.04)

    # No line is lost or cut, and nearly every one still follows the line that it followed.
    kept = "".join(found["train"]).replace("x", "").splitlines() + lines
    assert sorted(kept) == sorted("".join(files.values()).splitlines())
    assert fmean(int(b[3:]) == int(a[3:]) + 1 for a, b in pairwise(lines)) > 0.99


def test_the_beginnings_of_documents_are_not_favoured():
    write({f"in/{n}": numbered_lines(n, 20_000) for n in range(100)} | {"a.txt": "xx"})
    first_half = "".join(split("a.txt", val="in")["val"]).splitlines()[:20_000]
    assert fmean(int(line[3:]) < 200 for line in first_half) == pytest.approx(0.5, abs=0.15)


def test_one_text_keeps_its_order_however_large():
    text = numbered_lines(0, 3_000_000)
    write({"a.txt": text})
    assert split("a.txt") == {"train": [text[:2_700_000]], "val": [text[2_700_000:]]}


# ---- Overlap ----


@pytest.mark.parametrize("n_copies", [0, 30, 100])
@pytest.mark.parametrize(
    "form", ["name {}" + END_OF_TEXT, "this line has forty characters, {:07}\n"]
)
def test_overlap_counts_whole_documents_and_whole_lines(form, n_copies):
    units = [form.format(n) for n in range(1000, 2000)]
    trained = [" " + unit for unit in units[100 - n_copies :]]
    random.Random(0).shuffle(trained)
    assert overlap(units[:100], trained) == pytest.approx(n_copies / 100, abs=0.01)


def test_overlap_does_not_count_a_speakers_name():
    speeches = [f"ROMEO:\n{prose(n, 40)}\n" for n in range(200)]
    assert overlap(speeches[:100], speeches[100:]) == 0


# ---- Fine-tuning and resuming ----


def test_fine_tuning_measures_what_the_earlier_run_trained_on(capsys):
    texts = [prose(n, 300) for n in range(80)]
    write({"a.jsonl": rows(texts[:60])})
    run(train, *TINY, "--max_iters=1", "--dataset=a.jsonl", "--out_dir=first")
    trained = "".join(split("a.jsonl")["train"])
    earlier = load_checkpoint("first")["data"]

    def shares_said(texts):
        write({"a.jsonl": rows(texts)})
        capsys.readouterr(), warn.cache_clear()
        prepare.dataset_for(Config("a.jsonl", init_from="first"), None, earlier)
        out, err = capsys.readouterr()
        return [float(n) for n in re.findall(r"([\d.]+)% of .* earlier run", out)], bool(err)

    assert shares_said(texts[::-1]) == ([0], False)
    # This document is new, but its last tenth is not.
    assert shares_said([prose(99, 20_000) + trained]) == ([pytest.approx(100, abs=25)], True)
    shutil.rmtree(earlier["folder"])
    assert shares_said(texts) == ([], False)


@pytest.mark.parametrize(
    "dataset, old_name, tokens",
    [("in/a.jsonl", "text-e47ec57eedc0efe8", "bpe"), ("in", "text-7faedb73be8bb1c5-v2", "char")],
)
def test_a_run_on_unchanged_files_keeps_a_dataset_that_older_rules_split(dataset, old_name, tokens):
    """The names are those that commits ddc5f09 and 7edaffd gave to these files."""
    words = ["".join(letters) for letters in product("abcdefgh", repeat=3)]
    write({"in/a.jsonl": rows(words * 2), "in/a.bak": "clutter"})
    leaky = [word + END_OF_TEXT for word in words]
    prepare.prepare({"train": leaky, "val": leaky[:50]}, Path("data", old_name))
    flags = *TINY, f"--tokenizer={tokens}", "--out_dir=run"
    run(train, *flags, f"--dataset=data/{old_name}", "--max_iters=1")
    had = load_checkpoint("run")["data"]["fingerprint"]

    fresh = documents_of(load_dataset(dataset))
    assert not set(fresh["train"]) & set(fresh["val"])
    flags = *flags, f"--dataset={dataset}", "--max_iters=2"
    start = starting_point(Config(dataset, data_dir="elsewhere", init_from="run"), "train.py")
    assert prepare.dataset_for(start.config, start.tokenizer, start.earlier_data).fingerprint == had
    Path("data").rename("moved")
    flags = *flags, "--init_from=resume", "--data_dir=moved"
    run(train, *flags)
    saved = load_checkpoint("run/ckpt.pt")
    assert saved["step"] == 2 and saved["data"]["fingerprint"] == had
    write({"in/a.jsonl": rows(words)})
    assert "dataset has changed" in refusal(train, *flags, "--max_iters=3")
