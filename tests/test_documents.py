"""How a plain file is divided into documents, and what is dropped from it."""

import json
import random
from itertools import pairwise, product
from pathlib import Path

import pytest
from commands import load_dataset, refusal
from corpora import documents_of, prepared, prose, read, rows, split, write

from nanopoly import prepare
from nanopoly.configurator import Config
from nanopoly.data import plain_text

STORIES = [f"  Story {n}:\n\nthe café {'ends ' * (n % 7)}\n" for n in range(40)]


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("flags", [(), ("--tokenizer=bpe", "--vocab_size=270")])
def test_documents_are_shuffled_whole_and_each_ends_in_a_token(flags, monkeypatch, capsys):
    monkeypatch.setattr(plain_text, "CHUNK", 50)
    write({"in.jsonl": rows(STORIES)})
    train, val = prepared("--input=in.jsonl", *flags).values()
    assert sorted(train + val) == sorted(STORIES)
    assert [STORIES.index(story) for story in train[:4]] == [22, 25, 4, 10]  # the fixed seed
    data = load_dataset("out")
    assert data.splits["val"][-1] == data.tokenizer.end_of_text
    n_bytes = len("".join(val).encode())
    assert f" {n_bytes} bytes of text and the ends of {len(val)} doc" in capsys.readouterr().out
    assert json.loads(Path("out/meta.json").read_text())["format"] == 2


def test_the_same_file_read_another_way_is_another_dataset():
    write({"a.txt": "one, two\nthree, four\n" * 9, "a.csv": "text,b\nxxxxxxxxxxxx,yyyyyyyyyyyy\n"})
    ways = [{}, dict(line_documents=True), dict(separator=","), dict(separator=" ")]
    configs = [Config("a.txt", **keys) for keys in ways]
    configs += [Config("a.csv"), Config("a.csv", text_field="b")]
    assert len({prepare.dataset_for(config).fingerprint for config in configs}) == 6
    with pytest.raises(ValueError, match="--text_field is for rows"):
        prepare.dataset_for(Config("a.txt", text_field="b"))


@pytest.mark.parametrize(
    "limit, kept",
    [(8, ["abcd", "éé"]), (15, ["abcd", "wxyz", "é", "éé"]), (12, ["abcd", "wxyz", "éé"])],
)
def test_max_bytes_cuts_the_document_that_it_ends_in(limit, kept):
    write({"a.jsonl": rows(["éé", "abcd", "wxyz", "é" * 9999, "more"])})
    assert read("a.jsonl", max_bytes=limit) == kept


# ---- What divides documents ----


@pytest.fixture(params=[1 << 20, 7], ids=["one chunk", "many chunks"])
def any_chunks(request, monkeypatch):
    monkeypatch.setattr(plain_text, "CHUNK", request.param)


@pytest.fixture
def any_pieces(any_chunks, monkeypatch):
    monkeypatch.setattr(plain_text, "_MARGIN", 20)
    monkeypatch.setattr(plain_text, "_LONGEST_LICENCE", 0)  # or a short file would come whole


@pytest.mark.parametrize("marker", ["<|endoftext|>", "<|endoftext|> \r\n"])
@pytest.mark.parametrize("ending", ["", "<|endoftext|>\n\n"])
def test_the_marker_divides_wherever_it_stands(any_pieces, marker, ending):
    for texts in (STORIES, [story.strip() for story in STORIES]):
        content = marker.join(texts) + ending
        write({"a.txt": content, "a.jsonl": rows([content])})
        assert read("a.txt") == read("a.jsonl") == sorted(texts)


POEMS = [f"Roses {n}\n  are red" for n in range(30)]
GENES = [f">gene {n}\nACGT\nTTGA" for n in range(30)]
GAMES = [f'[Event "{n}"]\n[Site "?"]\n\n1. e4 e5 1-0' for n in range(30)]


@pytest.mark.parametrize(
    "records, between, separator",
    [
        (POEMS, "\n\n", r"\n\n"),
        (POEMS, "\r\n\r\n\r\n", "\n\n"),
        (POEMS, "\n \t\n", r"\n\n"),
        (POEMS, "\n%\n", r"\n%\n"),
        (POEMS, "\n* * *\n", "* * *"),
        (POEMS, "</s>", "</s>"),
        (POEMS, "\t\\", r"\t\\"),
        (GENES, "\n", ">"),
        (GENES, "\n", r"\n>"),
        (GAMES, "\n\n", "[Event "),
        (GAMES, "\n\n", r"\n\n[Event"),
    ],
)
def test_a_separator_gives_whole_records(any_pieces, records, between, separator):
    write({"a.txt": between.join(records) + "\n"})
    found = read("a.txt", separator=separator)
    assert [text.rstrip("\n") for text in found] == sorted(records)


def test_a_separator_must_occur_and_cannot_go_with_lines():
    write({"a.txt": "\n\n".join(POEMS)})
    found = prepared("--input=a.txt", r"--separator=\n\n")
    assert sorted(found["train"] + found["val"]) == sorted(POEMS)
    flags = "--input=a.txt", "--out_dir=out", "--separator=/n/n"
    assert "'/n/n'" in refusal(prepare, *flags)
    assert "give one" in refusal(prepare, *flags, "--line_documents")


# ---- Encodings ----


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-32-be"])
def test_a_byte_order_mark_is_dropped_in_any_encoding(encoding):
    write({"a.txt": "\ufeff café\ufeff".encode(encoding)})
    assert read("a.txt", encoding=encoding) == [" café\ufeff"]


@pytest.mark.parametrize(
    "name, encoding, line", [("a.txt", "gbk", "床前明月光"), ("a.csv", "cp1251", "Мороз и солнце")]
)
def test_another_encoding_is_offered_and_its_result_is_shown(name, encoding, line, capsys):
    write({name: ("text\n" + f"{line}\n" * 9).encode(encoding)})
    assert encoding in refusal(prepare, "--input", name, "--out_dir=out")
    assert line[:2] in documents_of(load_dataset(name, encoding=encoding))["train"][0]
    assert repr(line) in capsys.readouterr().out


# ---- Project Gutenberg ----

HEADER = "The Project Gutenberg eBook of Owls\n\nTitle: Owls\n\n"
LICENCE = "THE FULL LICENSE\n" * 99
SMALL_PRINT = f"***START**THE SMALL PRINT!**FOR PUBLIC DOMAIN ETEXTS**START***\n{LICENCE}"
SMALL_PRINT += "*END*THE SMALL PRINT! FOR PUBLIC DOMAIN ETEXTS*Ver.04.29.93*END*\n"


def downloaded(book, word="THE"):
    start = f"*** START OF {word} PROJECT GUTENBERG EBOOK OWLS ***\n"
    return f"{HEADER}{start}{book}{start.replace('START', 'END')}\n{LICENCE}"


def test_what_lies_outside_gutenberg_books_is_dropped_and_counted(any_chunks, capsys):
    books = [f"\n{prose(n, 500)}\n\n*** THE END OF IT ***\n" for n in range(2)]
    both = downloaded(books[0]) + downloaded(books[1], "THIS")
    write({"a.txt": "\ufeff" + both.replace("\n", "\r\n")})
    train, val = prepared("--input=a.txt").values()
    assert train[0] + val[0] == "".join(books)
    assert f"dropped: {len(both) - len(''.join(books)):,} of" in capsys.readouterr().out


@pytest.mark.parametrize(
    "layout",
    [
        HEADER + SMALL_PRINT + "{}",
        HEADER
        + SMALL_PRINT.replace("*END*THE", "*END THE")
        + "{}End of Project Gutenberg's Owls\n",
        "{}End of The Project Gutenberg Etext of Owls\n\n" + SMALL_PRINT,
        downloaded("{}").partition("OWLS ***\n")[2],
    ],
    ids=["small print", "with an end", "small print last", "no header"],
)
def test_older_and_trimmed_books_lose_their_licence(any_chunks, layout):
    write({"in/a.txt": layout.format("The owl.\n")})
    assert read("in") == ["The owl.\n"]


@pytest.mark.parametrize("layout", ["{book}{mine}", "{mine}{book}", "{book}{mine}{book}"])
def test_much_text_outside_a_book_is_the_users_own(any_chunks, layout):
    book, mine = prose(0, 500) + "\n", prose(1, 51_000) + "\n"
    write({"a.txt": layout.format(book=downloaded(book), mine=mine)})
    (text,) = read("a.txt")
    assert mine in text and text.count(book) == layout.count("{book}")
    # A header or licence goes only if it does not touch the user's text.
    assert text.count("Title: Owls") == layout.count("{mine}{book}")
    assert text.count("THE FULL LICENSE") == 99 * layout.count("{book}{mine}")


# ---- Sorted lists ----

NAMES = ["".join(letters).title() for letters in product("abcdefgh", repeat=3)]


@pytest.mark.parametrize(
    "source, names", [("in", NAMES), ("in/a.txt", NAMES[::-1]), ("in", NAMES[::2] + NAMES[1::2])]
)
def test_a_sorted_list_is_refused_with_a_remedy_that_hides_its_order(source, names):
    write({"in/a.txt": "\n\n".join(names), "b.txt": "Zoe"})
    assert "--line_documents" in refusal(prepare, "--input", source, "--out_dir=out")
    train, val = split(source, line_documents=True).values()
    assert sorted(train + val) == NAMES
    assert sum(a[0] == b[0] for a, b in pairwise(train)) < len(train) / 5  # by chance, an eighth
    assert split(source, val="b.txt")["train"] == ["\n\n".join(names)]


@pytest.mark.parametrize("start", ["[10:{:03}] ", "10:{:03} ", "May 1 10:{:03} "])
def test_a_chat_log_is_no_sorted_list(start):
    rng = random.Random(0)
    chat = "".join(f"{start.format(n)}{rng.choice(NAMES)}: hi\n" for n in range(500))
    write({"a.txt": chat})
    assert read("a.txt") == [chat]


def test_a_sorted_list_among_other_text_is_read():
    files = {"in/a": prose(0, 2000), "in/b": "a\nb\nc\n" * 99, "in/words": "\n".join(NAMES)}
    write(files)
    assert read("in") == sorted(files.values())
