import json
from itertools import pairwise, product

import pytest
from commands import load_dataset, refusal, run
from nanopoly.prepare import dataset_for

from nanopoly import prepare, recipes
from nanopoly.configurator import Config
from nanopoly.tokenizer import END_OF_TEXT

STORIES = [f"  Story {n}:\n\nthe café <|endoftext|> {'ends ' * (n % 7)}\n" for n in range(40)]


def rows(texts, field="text", **options):
    return "".join(json.dumps({"id": 1, field: text}, **options) + "\n" for text in texts)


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
    monkeypatch.setattr(prepare, "_CHUNK", 7)
    monkeypatch.setattr(recipes, "_CHUNK", 5)
    (tmp_path / "in.jsonl").write_text(rows(STORIES))
    run(prepare, "--input", tmp_path / "in.jsonl", "--out_dir", tmp_path / "d", *flags)
    data = load_dataset(tmp_path / "d")
    train, val = documents(data).values()
    assert sorted(train + val) == sorted(STORIES) and 3 <= len(val) <= 6
    assert [STORIES.index(story) for story in train[:4]] == [22, 20, 25, 4]  # the fixed seed
    assert data.tokenizer.measure(data.splits["val"])[1] == len("".join(val).encode())
    assert json.loads((tmp_path / "d/meta.json").read_text())["format"] == 2


def test_ways_of_saving_json_lines_give_one_dataset(opened):
    clean = opened("clean.jsonl", rows(STORIES)).fingerprint
    for name, content in {
        "bom.jsonl": "\ufeff" + rows(STORIES).replace("\n", "\r\n"),
        "raw.JSONL": rows(STORIES, ensure_ascii=False).rstrip(),
        "gaps.ndjson": "\n" + rows(STORIES).replace("\n", "\n \t\n"),
        "empty rows.json": rows(["", None]) + "{}\n" + rows(STORIES),
        "inner.jsonl": rows(story.replace("\n", "\r\n") for story in STORIES),
    }.items():
        assert opened(name, content).fingerprint == clean, name
    assert opened("a.jsonl", rows(STORIES, "story"), text_field="story").fingerprint == clean


def test_the_same_file_read_another_way_is_another_dataset(opened):
    content = '{"a": "xx", "b": "yy"}\n' * 3
    assert documents(opened("a.jsonl", content, text_field="a"))["val"] == ["xx"]
    assert documents(opened("a.jsonl", content, text_field="b"))["val"] == ["yy"]
    assert opened("a.txt", content).tokenizer.end_of_text is None
    assert documents(opened("a.txt", content, line_documents=True))["val"] == [content[:22]]


@pytest.mark.parametrize(
    "row, cause",
    [
        ('{"story": "a"}', "--text_field from ['story']"),
        ('{"text": 5}', "int, not text"),
        ('{"text": ["a"]}', "list, not text"),
        ('{"text": "cut o', "not a whole JSON object"),
        ('[{"text": "a"}]', "not a whole JSON object"),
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
    with pytest.raises(ValueError, match="holds no files"):
        load_dataset(folder, tmp_path / "data")
    for name in (".DS_Store", ".git/HEAD", "Thumbs.db"):
        (folder / name).write_bytes(b"\xff")
    (folder / "00.txt").write_text(STORIES[0], encoding="utf-8-sig", newline="\r\n")
    with pytest.raises(ValueError, match="1 document"):
        load_dataset(folder, tmp_path / "data")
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
    run(prepare, *flags, *(["--val", tmp_path / "names.txt"] if own_val else []))
    train, val = documents(load_dataset(tmp_path / "d")).values()
    assert sorted(train if own_val else train + val) == names
    assert sum(a[0] == b[0] for a, b in pairwise(train)) < len(train) / 5  # by chance, an eighth


@pytest.mark.parametrize("texts", [["a" * 4, "bb"], ["bb", "a" * 4]])
def test_each_split_gets_one_of_two_unequal_documents(opened, texts):
    assert sorted(documents(opened("a.jsonl", rows(texts))).values()) == [["a" * 4], ["bb"]]


def test_max_bytes_keeps_whole_documents(tmp_path):
    (tmp_path / "a.jsonl").write_text(rows(["éé", "abcd", "wxyz", "more"]))
    run(prepare, "--input", tmp_path / "a.jsonl", "--max_bytes=15", "--out_dir", tmp_path / "d")
    train, val = documents(load_dataset(tmp_path / "d")).values()
    assert sorted(train + val) == ["abcd", "wxyz", "éé"]


def test_a_folder_is_never_silently_cut_short_or_mixed_with_our_files(tmp_path, capsys):
    (folder := tmp_path / "book").mkdir()
    (folder / "notes.md").write_text("a note")
    (folder / "story.txt").write_text("a long story " * 50)
    (folder / "a.txt").write_text("another")
    (folder / "more").symlink_to(tmp_path)
    with pytest.raises(ValueError, match="another --data_dir"):
        dataset_for(Config(dataset=str(folder), data_dir=str(folder / "data")))
    with pytest.raises(ValueError, match="one document is most of the text"):
        lopsided = ["a note", END_OF_TEXT, "a long story " * 50, END_OF_TEXT]
        prepare.prepare({"train": lopsided}, tmp_path / "lopsided")
    assert len(recipes.input_files(folder)) == 3
    assert "more is a link to a folder" in capsys.readouterr().err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-32-be"])
def test_a_byte_order_mark_is_dropped_in_any_encoding(tmp_path, encoding):
    (tmp_path / "a.txt").write_bytes("\ufeff café\ufeff".encode(encoding))
    assert "".join(recipes.read_text([tmp_path / "a.txt"], encoding)) == " café\ufeff"


def test_a_text_field_needs_json_lines(tmp_path):
    (tmp_path / "rows.txt").write_text(rows(STORIES))
    flags = "--input", tmp_path / "rows.txt", "--text_field=text", f"--out_dir={tmp_path / 'out'}"
    assert "must end in .jsonl" in refusal(prepare, *flags)


def test_a_large_document_may_train_but_not_validate(opened):
    assert documents(opened("a.jsonl", rows(["bb", "a" * 99])))["train"] == ["a" * 99]
    with pytest.raises(ValueError, match="only 3 of 103 characters would train"):
        opened("b.jsonl", rows(["a" * 99, "bb"]))


def test_a_dataset_that_lost_its_pmi_table_can_be_prepared_again(tmp_path):
    prepare.prepare({"train": STORIES}, tmp_path)
    (tmp_path / "pmi.npz").unlink()
    prepare.prepare({"train": STORIES}, tmp_path)
    assert (tmp_path / "pmi.npz").exists()
