"""Validation must be a fair sample of what the user meant as their text."""

import json
import random
import re
from collections import Counter
from itertools import pairwise
from pathlib import Path
from statistics import fmean

import pytest
from commands import load_dataset, refusal, run

from nanopoly import prepare
from nanopoly.configurator import Config
from nanopoly.data.tokenizer import END_OF_TEXT


def prose(seed, size):
    """Lines of made-up words, of which no passage recurs."""
    rng = random.Random(seed)
    words = ["".join(rng.choices("abcdefghé", k=rng.randint(2, 7))) for _ in range(size // 4)]
    lines = [" ".join(words[n : n + 12]) for n in range(0, len(words), 12)]
    return "\n".join(lines)[:size]


def rows(texts):
    return "".join(json.dumps({"text": text}) + "\n" for text in texts)


@pytest.fixture
def split(tmp_path, monkeypatch):
    """Write the files and prepare `flags`. Gives each split's documents, or its one text."""
    monkeypatch.chdir(tmp_path)

    def split(files, *flags):
        for name, content in files.items():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
        run(prepare, "--out_dir=out", "--input", *(flags or ["in"]))
        data = load_dataset("out")
        return {
            name: "".join(data.tokenizer.decode_chunks([ids]))
            .removesuffix(END_OF_TEXT)
            .split(END_OF_TEXT)
            for name, ids in data.splits.items()
        }

    return split


def share(found):
    sizes = {name: len("".join(documents)) for name, documents in found.items()}
    return sizes["val"] / (sizes["train"] + sizes["val"])


# ---- About a tenth ----


@pytest.mark.parametrize("readme", ["in/README.md", "in/zz.md"])
def test_a_book_beside_a_readme_validates_on_the_book(split, readme, monkeypatch):
    monkeypatch.setattr("nanopoly.data.plain_text.CHUNK", 777)
    book, notes = prose(0, 20_000), "My book.\nI wrote it.\nEnjoy.\n"
    found = split({"in/book.txt": book, readme: notes})
    assert found["val"] == [book[18_000:]]
    assert sorted(found["train"]) == sorted([book[:18_000], notes])


def test_each_of_two_books_gives_its_last_tenth(split):
    a, b = prose(0, 20_000), prose(1, 18_000)
    files = {"in/a.txt": a, "in/b.txt": b}
    found = split(files)
    assert set(found["val"]) == {a[18_000:], b[16_200:]}
    assert set(found["train"]) == {a[:18_000], b[:16_200]}
    joined = split(files | {"notes.txt": "\n \n"}, "in/b.txt", "notes.txt", "in/a.txt")
    assert joined == {
        "train": [b[:16_200] + "\n \n" + a[:18_000]],
        "val": [b[16_200:] + a[18_000:]],
    }
    cut_short = split(files, "in/a.txt", "in/b.txt", f"--max_bytes={len(a.encode())}")
    assert cut_short == {"train": [a[:18_000]], "val": [a[18_000:]]}


def test_many_long_documents_stay_whole(split):
    chapters = [prose(n, 2000) for n in range(30)]
    found = split({"in/a.jsonl": rows(chapters)})
    assert len(found["val"]) == 3 and sorted(found["train"] + found["val"]) == sorted(chapters)


@pytest.mark.parametrize("seed", range(12))
def test_about_a_tenth_validates_whatever_the_sizes(split, seed):
    rng = random.Random(seed)
    sizes = [int(rng.paretovariate(0.9) * 200) % 50_000 + 50 for _ in range(rng.randint(1, 60))]
    texts = [prose(n, size) for n, size in enumerate([20_000, *sizes])]
    found = split({"in/a.jsonl": rows(texts)})
    assert 0.075 <= share(found) <= 0.125
    assert sorted("".join(found["train"] + found["val"])) == sorted("".join(texts))


def test_a_copy_of_a_book_is_cut_where_the_book_is(split):
    book = prose(0, 10_000)
    found = split({"in/book.txt": book, "in/book (1).txt": book})
    assert found == {"train": [book[:9000]] * 2, "val": [book[9000:]] * 2}


@pytest.mark.parametrize("place", range(0, 20, 2))
def test_one_common_message_never_fills_the_validation_split(split, place):
    messages = [f"text {n}" for n in range(10, 40)]
    messages.insert(place, "ok")
    found = split({"in/a.jsonl": rows(messages + ["ok"] * 6)})
    assert "ok" not in found["val"] and len(found["val"]) == 3


@pytest.mark.parametrize("size, n_copies", [(100, 40), (100, 100), (1500, 2), (1500, 100)])
def test_no_group_of_copies_is_over_a_twentieth_of_the_validation_split(split, size, n_copies):
    common = [prose(f"common {n}", size) for n in range(15)]
    others = [prose(n, 100) for n in range(1500)]
    if size * n_copies > 100_000:  # its copies together are as large as a long document
        common = common[:1]
    found = split({"in/a.jsonl": rows(others + common * n_copies)})
    assert set(found["val"]) < set(others) and share(found) == pytest.approx(0.1, abs=0.002)


# ---- A run scores only the beginning of a split ----


@pytest.mark.parametrize("n_lines", [5000, 70_000])
def test_copies_do_not_crowd_to_the_front(split, n_lines):
    rng = random.Random(0)
    lines = [f"a line that occurs only once, number {n:05}" for n in range(n_lines)]
    lines += [f"STOCK REPLY {rng.randrange(n_lines // 10):030}" for _ in range(n_lines // 2)]
    val = split({"a.txt": "\n".join(lines)}, "a.txt", "--line_documents")["val"]
    is_stock = [line.startswith("STOCK") for line in val]
    assert fmean(is_stock[: len(val) // 4]) == pytest.approx(fmean(is_stock), abs=0.08)


def numbered_lines(name, size):
    return "".join(f"{name:3} {n:045}\n" for n in range(size // 50))


def shares_of_files(lines):
    counts = Counter(line[:3] for line in lines)
    return {name: count / len(lines) for name, count in counts.items()}


@pytest.mark.parametrize(
    "sizes, flags, name",
    [
        ([4_000_000, 2_000_000], "in", "val"),
        ([4_000_000, 2_000_000], "in/0 in/1", "val"),
        ([240_000] * 24, "in", "val"),
        ([400_000, 200_000], "a.txt --val in", "val"),
        ([400_000, 200_000], "a.txt --val in/0 in/1", "val"),
        ([400_000, 200_000], "a.txt --heldout in", "heldout"),
        ([400_000, 200_000], "a.txt --heldout in/0 in/1", "heldout"),
    ],
)
def test_each_file_has_its_share_of_what_a_run_scores(split, sizes, flags, name):
    files = {f"in/{n}": numbered_lines(n, size) for n, size in enumerate(sizes)}
    found = split(files | {"a.txt": "x" * 99}, *flags.split())
    lines = "".join(found[name]).splitlines()
    scored = lines[: Config.eval_tokens // 50]
    assert len(scored) < len(lines) * 0.6
    assert shares_of_files(scored) == pytest.approx(shares_of_files(lines), abs=0.04)

    # No line is lost or cut, and nearly every one still follows the line that it followed.
    kept = "".join(found["train"]).replace("x", "").splitlines() + lines
    assert sorted(kept) == sorted("".join(files.values()).splitlines())
    assert fmean(int(b[3:]) == int(a[3:]) + 1 for a, b in pairwise(lines)) > 0.99


def test_the_beginnings_of_documents_are_not_favoured(split):
    files = {f"in/{n}": numbered_lines(n, 20_000) for n in range(100)}
    val = split(files | {"a.txt": "xx"}, "a.txt", "--val=in")["val"]
    first_half = "".join(val).splitlines()[:20_000]
    data = load_dataset("out")
    assert (data.splits["val"] == data.tokenizer.end_of_text).sum() == len(files)
    assert fmean(int(line[3:]) < 200 for line in first_half) == pytest.approx(0.5, abs=0.15)


def test_one_text_keeps_its_order_however_large(split):
    text = numbered_lines(0, 3_000_000)
    assert split({"a.txt": text}, "a.txt") == {
        "train": [text[:2_700_000]],
        "val": [text[2_700_000:]],
    }
    assert split({"in/b.txt": "xx"}, "in", "--val=a.txt")["val"] == [text]


# ---- Nothing that validates also trains ----


def test_documents_that_differ_in_the_space_around_them_share_a_split(split, monkeypatch):
    monkeypatch.setattr("nanopoly.data.plain_text.CHUNK", 3)
    monkeypatch.setattr("nanopoly.data.plain_text._LONGEST_LINE", 1)
    forms = ["{}", " {}", "{}\u3000 ", "\t{}  "]
    lines = [form.format(f"name  {n}") for form in forms for n in range(150)]
    found = split({"a.txt": "\n".join(lines)}, "a.txt", "--line_documents")
    assert sorted(found["train"] + found["val"]) == sorted(lines) and 0.09 < share(found) < 0.11
    assert not set(map(str.strip, found["train"])) & set(map(str.strip, found["val"]))
    given = split({"b.txt": "name  7 \nname 8"}, "a.txt", "--val=b.txt", "--line_documents")
    assert sorted(given["train"]) == sorted(line for line in lines if line.strip() != "name  7")


@pytest.mark.parametrize("n_copies", [0, 30, 100])
def test_the_overlap_of_short_documents_is_measured(tmp_path, capsys, n_copies, monkeypatch):
    monkeypatch.setattr("nanopoly.data.plain_text.CHUNK", 50)
    names = [f"name {n}" for n in range(1000, 2000)]
    train = [f" {name}\n{END_OF_TEXT}" for name in names[100 - n_copies :]]
    val = [name + END_OF_TEXT for name in names[:100]]
    prepare.prepare({"train": train, "val": val}, tmp_path)
    said = re.search(r"([\d.]+)% of the val text", capsys.readouterr().out)[1]
    assert float(said) == pytest.approx(n_copies, abs=0.5)


# ---- Files that are named for a split ----


@pytest.mark.parametrize(
    "names",
    [
        "train.txt valid.txt test.txt",
        "Train.TXT dev.txt TEST.txt",
        "raw/wiki.train.raw raw/wiki.valid.raw raw/wiki.test.raw",
        "names.train names.val names.test",
        "train/the_test.md validation/1.md test/train.md",
        "train-00-of-01.txt validation-00-of-01.txt test-00-of-01.txt",
    ],
)
def test_the_names_of_files_are_followed(split, capsys, names):
    texts = [prose(0, 5000), prose(1, 2000), prose(2, 2000)]
    files = {f"in/{name}": text for name, text in zip(names.split(), texts)}
    found = split(files | {"in/README.md": "Notes"})
    assert sorted(found.pop("train")) == sorted([texts[0], "Notes"])
    assert found == {"val": [texts[1]], "heldout": [texts[2]]}
    out = capsys.readouterr().out
    for role, name in zip(["train", "val", "heldout"], names.split()):
        assert f"  {role}, going by the name: {name}\n" in out


@pytest.mark.parametrize("other", ["train.jsonl", "stories.jsonl"])
def test_a_test_file_neither_trains_nor_validates(split, other):
    texts = [f"story {n}" for n in range(1000, 1400)]
    found = split({f"in/{other}": rows(texts[:310]), "in/test.jsonl": rows(texts[300:])})
    assert sorted(found["heldout"]) == texts[300:]
    assert sorted(found["train"] + found["val"]) == texts[:300] and len(found["val"]) == 30


def test_a_flag_outranks_a_name(split, capsys):
    files = {f"in/{name}.txt": f"the {name}" for name in ("train", "valid", "test")}
    assert split(files, "in", "--val=in/test.txt") == {"train": ["the train"], "val": ["the test"]}
    assert "left out in favour of --val, going by the name: valid.txt" in capsys.readouterr().out
    assert split({"test.txt": "a" * 20}, "test.txt") == {"train": ["a" * 18], "val": ["aa"]}


def test_a_source_trees_names_are_not_splits(split):
    code = {f"in/{name}.py": prose(name, 5000) for name in ("train", "val", "test/test_a", "gpt")}
    small = ["requirements-dev.txt", "dev.txt", "fixtures/train.txt", "fixtures/valid.txt"]
    found = split(code | {f"in/{name}": name for name in small})
    assert "heldout" not in found and set(small) <= set(found["train"])
    assert set(found["val"]) == {text[4500:] for text in code.values()}


# ---- Project Gutenberg ----


def downloaded(book, word="THE"):
    return (
        "The Project Gutenberg eBook of Owls\n\nTitle: Owls\n\n"
        f"*** START OF {word} PROJECT GUTENBERG EBOOK OWLS ***\n{book}"
        f"*** END OF {word} PROJECT GUTENBERG EBOOK OWLS ***\n\n" + "THE FULL LICENSE\n" * 99
    )


@pytest.mark.parametrize("flags", [["in"], ["in/a.txt"], ["in/a.txt", "--line_documents"]])
def test_what_lies_outside_a_gutenberg_book_is_dropped(split, capsys, flags, monkeypatch):
    monkeypatch.setattr("nanopoly.data.plain_text.CHUNK", 500)
    books = [f"\n{prose(n, 5000)}\n\n*** THE END OF IT ***\n" for n in range(2)]
    clean = split({"in/a.txt": "".join(books)}, *flags)
    assert "Gutenberg" not in capsys.readouterr().out
    both = downloaded(books[0]) + downloaded(books[1], "THIS")
    assert split({"in/a.txt": "\ufeff" + both.replace("\n", "\r\n")}, *flags) == clean
    dropped = len(both) - len("".join(books))
    assert f"characters dropped: {dropped:,} of Project Gutenberg's" in capsys.readouterr().out


def test_a_book_whose_header_was_deleted_loses_only_its_licence(split):
    book = prose(0, 999) + "\n"
    found = split({"a.txt": downloaded(book).partition("OWLS ***\n")[2]}, "a.txt")
    assert found == {"train": [book[:900]], "val": [book[900:]]}


@pytest.mark.parametrize("chunk", [500, 1 << 20])
@pytest.mark.parametrize("layout", ["{book}{mine}", "{mine}{book}", "{book}{mine}{book}"])
def test_much_text_outside_a_book_is_the_users_own(split, layout, chunk, monkeypatch):
    monkeypatch.setattr("nanopoly.data.plain_text.CHUNK", chunk)
    book, mine = prose(0, 5000) + "\n", prose(1, 51_000) + "\n"
    found = split({"a.txt": layout.format(book=downloaded(book), mine=mine)}, "a.txt")
    text = found["train"][0] + found["val"][0]
    assert mine in text and text.count(book) == layout.count("{book}")
    # A header or licence goes only if it does not touch the user's text.
    assert text.count("Title: Owls") == layout.count("{mine}{book}")
    assert text.count("THE FULL LICENSE") == 99 * layout.count("{book}{mine}")


# ---- Sorted lists ----

NAMES = sorted(set(prose(0, 4000).title().split()))


@pytest.mark.parametrize("source", ["in", "in/a.txt"])
@pytest.mark.parametrize("names", [NAMES, NAMES[::-1], NAMES[::2] + NAMES[1::2]])
def test_a_sorted_list_is_refused_with_a_remedy_that_works(split, names, source):
    Path("in").mkdir()
    Path("in/a.txt").write_text("\n".join(names), encoding="utf-8")
    Path("in/README").write_text("Names")
    message = refusal(prepare, "--input", source, "--out_dir=out")
    assert "a.txt is a sorted list" in message and "--line_documents" in message
    assert set(split({}, source, "--line_documents")["val"]) < {*names, "Names"}


def test_other_lines_are_not_taken_for_a_sorted_list(split):
    chat = "".join(f"[2024-05-01 10:{n:04}] Ann: are you there?\n" for n in range(500))
    shuffled = "\n".join(random.Random(0).sample(NAMES, len(NAMES)))
    for text in (chat, shuffled, "a\nb\nc\n" * 500):
        assert share(split({"a.txt": text}, "a.txt")) == pytest.approx(0.1, abs=0.001)
    files = {f"in/{n}.txt": prose(n, 3000) for n in range(3)} | {"in/words": "\n".join(NAMES)}
    assert share(split(files)) == pytest.approx(0.1, abs=0.001)
    on_purpose = split({"a.txt": "\n".join(NAMES), "b.txt": "Zoe"}, "a.txt", "--val=b.txt")
    assert on_purpose["train"] == ["\n".join(NAMES)]
