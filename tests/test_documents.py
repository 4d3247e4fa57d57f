import csv
import io
import json
import shutil
from collections import Counter
from itertools import pairwise, product
from pathlib import Path

import pytest
from commands import TINY, load_dataset, refusal, run
from nanopoly.prepare import dataset_for

from nanopoly import prepare, train
from nanopoly.checkpoint import load_checkpoint
from nanopoly.configurator import Config
from nanopoly.data import plain_text
from nanopoly.data.tokenizer import END_OF_TEXT

STORIES = [f"  Story {n}:\n\nthe café <|endoftext|> {'ends ' * (n % 7)}\n" for n in range(40)]


def rows(texts, field="text", **options):
    return "".join(json.dumps({"id": 1, field: text}, **options) + "\n" for text in texts)


def table(texts, **options):
    file = io.StringIO()
    csv.writer(file, **options).writerows([("id", "text", "x"), *((1, t, 'a,";') for t in texts)])
    return file.getvalue()


def documents(data):
    found = {}
    for name, ids in data.splits.items():
        *found[name], rest = "".join(data.tokenizer.decode_chunks([ids])).split(END_OF_TEXT)
        assert rest == "" and ids[-1] == data.tokenizer.end_of_text
    return found


@pytest.fixture
def opened(tmp_path):
    def opened(name, content, **keys):
        (tmp_path / name).write_bytes(content.encode())
        return dataset_for(Config(str(tmp_path / name), data_dir=str(tmp_path / "data"), **keys))

    return opened


@pytest.mark.parametrize("flags", [(), ("--tokenizer=bpe", "--vocab_size=270")])
def test_documents_are_shuffled_whole_and_each_ends_in_a_token(tmp_path, flags, monkeypatch):
    monkeypatch.setattr(plain_text, "CHUNK", 5)
    (tmp_path / "in.jsonl").write_text(rows(STORIES))
    run(prepare, "--input", tmp_path / "in.jsonl", "--out_dir", tmp_path / "d", *flags)
    data = load_dataset(tmp_path / "d")
    train, val = documents(data).values()
    assert sorted(train + val) == sorted(STORIES) and 3 <= len(val) <= 6
    assert [STORIES.index(story) for story in train[:4]] == [22, 20, 25, 4]  # the fixed seed
    assert data.tokenizer.measure(data.splits["val"])[1] == len("".join(val).encode())
    assert json.loads((tmp_path / "d/meta.json").read_text())["format"] == 2


def test_the_summary_accounts_for_every_token(opened, capsys):
    opened("a.jsonl", rows(f"no{n}" for n in range(10, 40)))
    out = capsys.readouterr().out
    assert " 135 tokens for 108 bytes of text and the ends of 27 documents\n" in out


def test_ways_of_saving_rows_give_one_dataset(opened):
    clean = opened("clean.jsonl", rows(STORIES)).fingerprint
    for name, content in {
        "bom.jsonl": "\ufeff" + rows(STORIES).replace("\n", "\r\n"),
        "raw.JSONL": rows(STORIES, ensure_ascii=False).rstrip(),
        "gaps.ndjson": "\n" + rows(STORIES).replace("\n", "\n \t\n"),
        "scrapy.jl": rows(STORIES),
        "array.json": json.dumps([{"text": story} for story in STORIES]),
        "pretty.json": "\ufeff\n" + json.dumps([{"text": story} for story in STORIES], indent=2),
        "excel.csv": "\ufeff" + table(STORIES, delimiter=";"),
        "quoted.CSV": table(STORIES, quoting=csv.QUOTE_ALL),
        "titled.csv": "Stories,,\n\n" + table(STORIES).replace("text", " Text", 1) + ",,\n\n",
        "tabs.tsv": table(STORIES, delimiter="\t"),
        "empty rows.json": rows(["", None]) + "{}\n" + rows(STORIES),
        "inner.jsonl": rows(story.replace("\n", "\r\n") for story in STORIES),
    }.items():
        assert opened(name, content).fingerprint == clean, name
    assert opened("a.jsonl", rows(STORIES, "story"), text_field="story").fingerprint == clean


def test_the_same_file_read_another_way_is_another_dataset(opened):
    content = '{"a": "xx", "b": "yy"}\n{"a": "vv", "b": "ww"}\n'
    assert documents(opened("a.jsonl", content, text_field="a"))["val"] == ["xx"]
    assert documents(opened("a.jsonl", content, text_field="b"))["val"] == ["yy"]
    assert opened("a.txt", content).tokenizer.end_of_text is None
    assert documents(opened("a.txt", content, line_documents=True))["val"] == [content[:22]]
    with pytest.raises(ValueError, match="--text_field is for rows"):
        opened("a.txt", content, text_field="a")


@pytest.mark.parametrize(
    "row, cause",
    [
        ('{"text": 5}', "int, not text"),
        ('{"text": ["a", true]}', "bool, not text"),
        ('{"text": "cut o', "not valid JSON"),
        ("12", "int, not text"),
        ('{"text": "a\\udcff"}', "half a character"),
    ],
)
def test_a_bad_row_is_named(tmp_path, row, cause):
    (tmp_path / "in.jsonl").write_text(rows(["a", "b"]) + row)
    message = refusal(prepare, "--input", tmp_path / "in.jsonl", "--out_dir", tmp_path / "d")
    assert f"line 3 of {tmp_path / 'in.jsonl'}" in message and cause in message


def test_a_folder_is_its_files(opened, tmp_path):
    folder = tmp_path / "stories"
    for name in ("z/deeper", ".git"):
        (folder / name).mkdir(parents=True)
    with pytest.raises(ValueError, match="only clutter"):
        load_dataset(folder, tmp_path / "data")
    for name in (".DS_Store", ".git/HEAD", "Thumbs.db"):
        (folder / name).write_bytes(b"\xff")
    (folder / "00.txt").write_text(STORIES[0], encoding="utf-8-sig", newline="\r\n")
    alone = load_dataset(folder, tmp_path / "data")  # is cut as one long text is
    assert "".join(map(alone.tokenizer.decode, alone.splits.values())) == STORIES[0]
    for n in range(1, 30):
        (folder / f"{n:02}.md").write_text(STORIES[n], encoding="utf-8")
    (folder / "empty.txt").touch()
    (folder / "z/deeper/rest.jsonl").write_text(rows(STORIES[30:]))
    clean = opened("clean.jsonl", rows(STORIES))
    assert load_dataset(folder, tmp_path / "data").fingerprint == clean.fingerprint


@pytest.mark.parametrize("own_val", [False, True])
def test_a_sorted_list_does_not_teach_its_order(tmp_path, own_val):
    names = ["".join(letters) for letters in product("abcdefgh", repeat=3)]
    (tmp_path / "names.txt").write_text("\n\n".join(names))
    flags = ("--input", tmp_path / "names.txt", "--line_documents", "--out_dir", tmp_path / "d")
    (tmp_path / "val.txt").write_text("zoe")
    run(prepare, *flags, *(["--val", tmp_path / "val.txt"] if own_val else []))
    train, val = documents(load_dataset(tmp_path / "d")).values()
    assert sorted(train if own_val else train + val) == names
    assert sum(a[0] == b[0] for a, b in pairwise(train)) < len(train) / 5  # by chance, an eighth


@pytest.mark.parametrize("texts", [["a" * 4, "bb"], ["bb", "a" * 4]])
def test_each_split_gets_one_of_two_unequal_documents(opened, texts):
    assert sorted(documents(opened("a.jsonl", rows(texts))).values()) == [["a" * 4], ["bb"]]


@pytest.mark.parametrize(
    "limit, kept",
    [(8, ["abcd", "éé"]), (15, ["abcd", "wxyz", "é", "éé"]), (12, ["abcd", "wxyz", "éé"])],
)
def test_max_bytes_cuts_the_document_that_it_ends_in(tmp_path, limit, kept):
    (tmp_path / "a.jsonl").write_text(rows(["éé", "abcd", "wxyz", "é" * 9999, "more"]))
    run(
        prepare,
        "--input",
        tmp_path / "a.jsonl",
        f"--max_bytes={limit}",
        "--out_dir",
        tmp_path / "d",
    )
    train, val = documents(load_dataset(tmp_path / "d")).values()
    assert sorted(train + val) == kept


def test_clutter_is_skipped_and_everything_is_counted(opened, tmp_path, capsys):
    (folder := tmp_path / "book").mkdir()
    (elsewhere := tmp_path / "elsewhere").mkdir()
    (folder / "a.txt").write_text(STORIES[0], encoding="utf-8")
    (folder / "b.json").write_text(json.dumps({"text": STORIES[1]}, indent=1))
    (elsewhere / "c.jl").write_text(rows([None] * 2000 + STORIES[2:]))
    for name in ("a.txt~", "a.bak", "b.BAK", "a.txt.orig", "#a#", "a.svg", "a.gif"):
        (folder / name).write_text("clutter")
    for name, target in dict(linked=elsewhere, loop=tmp_path, dangling="nowhere").items():
        (folder / name).symlink_to(target)
    run(prepare, "--input", folder, "--out_dir", folder / "data")
    assert capsys.readouterr().out.splitlines()[-3:] == [
        "  files skipped: 2 with no extension, 2 .bak, 1 .gif, 1 .svg, 1 .orig, 1 .txt~",
        "  files read: 1 .txt, 1 .json, 1 .jl",
        "  documents dropped: 2,000 empty",
    ]
    run(prepare, "--input", folder, "--out_dir", folder / "data")  # which is now there
    assert load_dataset(folder / "data").fingerprint == opened("a.jsonl", rows(STORIES)).fingerprint
    with pytest.raises(ValueError, match="another --data_dir"):
        dataset_for(Config(dataset=str(folder), data_dir=str(folder / "data")))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-32-be"])
def test_a_byte_order_mark_is_dropped_in_any_encoding(tmp_path, encoding):
    (tmp_path / "a.txt").write_bytes("\ufeff café\ufeff".encode(encoding))
    assert "".join(plain_text.read_text([tmp_path / "a.txt"], encoding)) == " café\ufeff"


@pytest.mark.parametrize("order", [1, -1])
def test_a_large_document_trains(opened, order):
    assert documents(opened("a.jsonl", rows(["bb", "a" * 99][::order])))["train"] == ["a" * 99]


@pytest.mark.parametrize(
    "name, content",
    [
        ("a.csv", "q,n,a\nWhy?,1,So.\n,2,Yes.\n"),
        ("a.json", '[{"a": "So.", "q": "Why?"}, {"q": null, "a": "Yes."}]'),
    ],
)
def test_several_fields_are_joined_by_a_line_end(opened, tmp_path, name, content):
    data = opened(name, content, text_field=["q", "a"])
    assert documents(data) == {"train": ["Why?\nSo."], "val": ["Yes."]}
    flags = "--text_field=q", "--text_field=a", "--out_dir", tmp_path / "d"
    run(prepare, "--input", tmp_path / name, *flags)
    assert load_dataset(tmp_path / "d").fingerprint == data.fingerprint


@pytest.mark.parametrize(
    "name, content, cause",
    [
        ("a.csv", "kind;body\ntext;Hello\ntext;Bye\n", r"has \['kind', 'body'\]"),
        ("a.csv", "name\nAnn\nBob\n", r"has \['name'\]"),
        ("a.csv", "text,text\na,b\n", "one column"),
        ("a.csv", "", "one column"),
        ("a.csv", "id,text\n1,a\n2,one, two\n", "line 3 .* more cells"),
        ("a.csv", 'id,text\n1,"never closed\n2,b\n', "line .* quote"),
        ("a.json", '[\n{"text": "a"},\n{"text": "b"}', "line 3 .* not valid JSON"),
        ("a.json", '[{"id": 1}, {"body": "b"}]', r"no 'text' in any row.* \['body'\]"),
        ("a.json", json.dumps([{"text": "a"}] * 9), "over 99 characters; use JSON Lines"),
        ("a.jsonl", rows(["a"] * 9), "all the documents are equal"),
        ("a.jsonl", rows([None] * 9), "no train text is left .* 9 empty"),
    ],
)
def test_a_bad_file_of_rows_is_refused(opened, name, content, cause, monkeypatch):
    monkeypatch.setattr("nanopoly.data.rows._MOST_AT_ONCE", 99)
    with pytest.raises(ValueError, match=cause):
        opened(name, content)


def test_a_cell_may_be_long_and_a_lone_column_may_hold_commas(opened):
    long = "a, b" * 50_000
    found = documents(opened("a.csv", f"text\n{long}\n"))
    assert found == {"train": [long[:180_000]], "val": [long[180_000:]]}


@pytest.mark.parametrize("ending", ["", "<|endoftext|>", "<|endoftext|>\n\n"])
def test_a_line_of_the_marker_ends_a_document(opened, ending, monkeypatch):
    monkeypatch.setattr(plain_text, "CHUNK", 5)
    content = ("<|endoftext|>\n".join(STORIES) + ending).replace("\n", "\r\n")
    assert opened("a.txt", content).fingerprint == opened("a.jsonl", rows(STORIES)).fingerprint
    assert opened("b.txt", "".join(STORIES)).tokenizer.end_of_text is None  # not inside a line


@pytest.mark.parametrize("form", ["lines", "rows", "files"])
def test_equal_documents_share_a_split_but_are_not_side_by_side(tmp_path, form):
    twice, path = [f"name {n}" for n in range(100, 300)] * 2, tmp_path / "in"
    path.mkdir()
    contents = dict(
        lines={"a.txt": "\n".join(twice)},
        rows={"a.jsonl": rows(twice)},
        files=dict(enumerate(twice)),
    )
    for name, content in contents[form].items():
        (path / str(name)).write_text(content)
    config = Config(str(path), data_dir=str(tmp_path / "data"), line_documents=form == "lines")
    train, val = documents(dataset_for(config)).values()
    assert Counter(train + val) == Counter(twice) and len(val) == 40 and not set(train) & set(val)
    assert sum(a == b for split in (train, val) for a, b in pairwise(split)) < 6


def test_what_is_named_for_scoring_never_trains(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("d/val").mkdir(parents=True)
    Path("d/a.jsonl").write_text(rows(["aaa", "bbb", "ccc", "hh"]))
    Path("d/val/b.jsonl").write_text(rows(["bbb", "hh", "ccc", "past the limit"]))
    Path("h.txt").write_text("hh")
    flags = "--val=d/val", "--heldout=h.txt", "--max_eval_bytes=5", "--out_dir=out"
    run(prepare, "--input=d", *flags)
    found = documents(load_dataset("out"))
    assert found == {"train": ["aaa"], "val": ["bbb", "cc"], "heldout": ["hh"]}
    assert "dropped: 4 already in the validation or heldout split" in capsys.readouterr().out
    assert "named for scoring" in refusal(prepare, "--input=d/val", *flags)
    shutil.copy("h.txt", "copy.txt")
    assert "no train text is left" in refusal(prepare, "--input=copy.txt", *flags)


@pytest.mark.parametrize("tokens", ["char", "bpe"])
@pytest.mark.parametrize(
    "dataset, old_name", [("in/a.jsonl", "text-e47ec57eedc0efe8"), ("in", "text-7faedb73be8bb1c5")]
)
def test_only_its_own_run_gets_a_dataset_that_was_split_by_older_rules(
    tmp_path, monkeypatch, dataset, old_name, tokens
):
    """The names are those that commit ddc5f09 gave to these files."""
    monkeypatch.chdir(tmp_path)
    words = ["".join(letters) for letters in product("abcdefgh", repeat=3)]
    Path("in").mkdir()
    Path("in/a.jsonl").write_bytes(rows(words * 2).encode())
    Path("in/a.bak").write_text("clutter")
    leaky = [word + END_OF_TEXT for word in words]
    prepare.prepare({"train": leaky, "val": leaky[:50]}, Path("data", old_name))
    flags = *TINY, f"--tokenizer={tokens}", "--out_dir=run"
    run(train, *flags, f"--dataset=data/{old_name}")
    had = load_checkpoint("run/ckpt.pt")["data"]["fingerprint"]

    fresh = documents(load_dataset(dataset))
    assert not set(fresh["train"]) & set(fresh["val"])
    resume = f"--dataset={dataset}", "--init_from=resume"
    run(train, *flags, *resume, "--max_iters=9", "--data_dir=elsewhere")
    Path("data").rename("moved")
    run(train, *flags, *resume, "--max_iters=12", "--data_dir=moved")
    saved = load_checkpoint("run/ckpt.pt")
    assert saved["step"] == 12 and saved["data"]["fingerprint"] == had
    run(train, *flags, f"--dataset={dataset}", "--out_dir=new", "--data_dir=moved")
    assert load_checkpoint("new")["data"]["fingerprint"] != had

    flags = *flags, *resume, "--max_iters=15", "--data_dir=moved"
    Path("other.jsonl").write_text(rows(words[::-1]))
    assert "dataset has changed" in refusal(train, *flags, "--dataset=other.jsonl")
    Path("in/a.jsonl").write_text(rows(words))
    assert "dataset has changed" in refusal(train, *flags)


def test_a_dataset_that_lost_its_pmi_table_can_be_prepared_again(tmp_path):
    prepare.prepare({"train": STORIES}, tmp_path)
    (tmp_path / "pmi.npz").unlink()
    prepare.prepare({"train": STORIES}, tmp_path)
    assert (tmp_path / "pmi.npz").exists()
