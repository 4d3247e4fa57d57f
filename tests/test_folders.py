"""Which of a folder's files are read, and what their names mean."""

import gzip
import json
import random
import shlex
from pathlib import Path

import pytest
from commands import load_dataset, refusal
from corpora import documents_of, prepared, prose, read, rows, split, write

from nanopoly import prepare
from nanopoly.configurator import Config


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def folder_of(names):
    """Each file holds its own name."""
    write({f"in/{name}": rows([name]) if name.endswith(".jsonl") else name for name in names})


# ---- Names ----


@pytest.mark.parametrize(
    "names",
    [
        "train.en valid.en test.en",
        "Training.md dev.md TESTING.md",
        "train validation test",
        "train.cs val.cs heldout.cs",
        "training_data/train.en training_data/valid.en training_data/test.en",
        "train_test_split/train.txt train_test_split/val.txt train_test_split/test.txt",
        "train.jsonl val.jsonl evaluation.jsonl",
        "train-00-of-01.jsonl dev0.jsonl eval.jsonl",
        "raw/wiki.train.raw raw/wiki.valid.raw raw/wiki.test.raw",
        "names.train names.val names.test",
        "train/a.md validation/1.md test/test_1.md",
    ],
)
def test_unmistakable_names_are_followed_and_notes_are_skipped(names):
    folder_of([*names.split(), "README.md", "LICENSE", "dataset_card.md"])
    assert split() == {
        name: [text] for name, text in zip(["train", "val", "heldout"], names.split())
    }


def test_without_a_validation_file_a_tenth_of_training_validates(capsys):
    texts = [f"story {n}" for n in range(1000, 1400)]
    write({"in/train.jsonl": rows(texts[:310]), "in/test.jsonl": rows(texts[300:])})
    found = prepared("--input=in")
    assert sorted(found["heldout"]) == texts[300:] and 20 < len(found["val"]) < 40
    assert sorted(found["train"] + found["val"]) == texts[:300]
    assert "1 heldout, 1 train" in capsys.readouterr().out


@pytest.mark.parametrize(
    "names, trains, scored",
    [
        ("trainset.txt|testset.txt", "trainset.txt", "heldout testset.txt"),
        ("StoriesTrain.txt|StoriesValid.txt", "StoriesTrain.txt", "val StoriesValid.txt"),
        ("data.trn|data.tst", "data.trn", "heldout data.tst"),
        ("corpus.txt|holdout.txt", "corpus.txt", "heldout holdout.txt"),
        ("corpus.txt|wiki.test.raw", "corpus.txt", "heldout wiki.test.raw"),
        ("corpus.txt|test/1.txt", "corpus.txt", "heldout test/1.txt"),
        ("input.txt|train.txt|val.txt", "train.txt", "val val.txt"),
        ("train.txt|test.txt|get.py", "train.txt", "heldout test.txt"),
        ("train/the_test.md|dev/1.md", "train/the_test.md", "val dev/1.md"),
        ("train_data/a|train_data/valid.en", "train_data/a", "val train_data/valid.en"),
        (
            "dog training.txt|the driving test.txt",
            "dog training.txt",
            "heldout the driving test.txt",
        ),
        ("dev.jsonl|general.jsonl|training.jsonl", "training.jsonl", "val dev.jsonl"),
    ],
)
def test_doubtful_names_are_refused_with_two_remedies_that_work(names, trains, scored):
    folder_of(names.split("|"))
    message = refusal(prepare, "--input=in", "--out_dir=out")
    assert "--all_text" in message and not Path("out").exists()
    assert read("in", all_text=True) == sorted(names.split("|"))

    python, script, *flags = shlex.split(message.splitlines()[1])
    assert (python, script) == ("python", "prepare.py")
    Path("in", trains).write_text(rows([trains * 9]) if "jsonl" in trains else trains * 9)
    found = prepared(*flags, "--out_dir=out")
    name, text = scored.split(" ", 1)
    assert found.pop(name) == [text]
    assert "".join(found["train"] + found.get("val", [])) == trains * 9


def test_a_file_that_is_named_for_two_splits_is_asked_about():
    folder_of(["train.txt", "train_dev.txt", "test.txt"])
    assert "--all_text" in refusal(prepare, "--input=in", "--out_dir=out")


def test_the_command_repeats_how_the_text_is_read():
    files = {"in/a.txt": "é1\n\né2", "in/b.jsonl": rows(["é3"], "body"), "in/dev.txt": "é4"}
    write({name: text.encode("cp1252") for name, text in files.items()})
    keys = dict(encoding="cp1252", text_field="body", separator="\n\n")
    with pytest.raises(ValueError) as error:
        prepare.dataset_for(Config("in", **keys))
    found = prepared(*shlex.split(str(error.value).splitlines()[1])[2:], "--out_dir=out")
    assert sorted(found["train"]) == ["é1", "é2", "é3"] and found["val"] == ["é4"]
    as_text = documents_of(prepare.dataset_for(Config("in", all_text=True, **keys)))
    assert sorted("".join(as_text["train"] + as_text["val"])) == sorted("é1é2é3é4")


def test_words_that_only_contain_a_splits_name_mean_nothing():
    names = ["README", "contest.txt", "old testament.txt", "trains.txt", "valley/devil.txt"]
    folder_of(names)
    assert read("in") == names


def test_a_flag_outranks_a_name():
    folder_of(["train.txt", "valid.txt", "test.txt"])
    assert split(val="in/test.txt") == {"train": ["train.txt"], "val": ["test.txt"]}
    assert split("in/test.txt") == {"train": ["test.tx"], "val": ["t"]}


@pytest.mark.parametrize("sign", ["mostly code", "a build file"])
def test_a_source_checkout_is_all_text(sign):
    names = ["README.md", "train.py", "test/a.py", "requirements-dev.txt", "data/test.txt"]
    files = {name: name for name in names}
    if sign == "mostly code":
        files["gpt.c"] = prose(0, 999)
    else:
        files["Cargo.toml"] = "[package]"
        write({"in/paper.pdf": "%PDF-" + "x" * 999})
    write({f"in/{name}": text for name, text in files.items()})
    assert read("in") == sorted(files.values())


def test_a_folder_named_like_a_recipe_is_not_passed_over():
    write({"python_docs/a.txt": "mine " * 9})
    with pytest.raises(ValueError, match=r"--dataset=\./python_docs"):
        load_dataset("python_docs")
    assert documents_of(load_dataset("./python_docs"))["val"] == ["mine "]


# ---- Which files hold text ----


def test_a_folder_is_its_files_and_everything_else_is_counted(capsys):
    clutter = ["a.txt~", "a.bak", "b.BAK", "a.txt.orig", "#a#", "a.svg", ".git/HEAD", "Thumbs.db"]
    folder_of(clutter)
    assert "only clutter" in refusal(prepare, "--input=in", "--out_dir=out")
    write({"in/a.txt": "\ufeffone\r\n", "in/z/b.json": json.dumps({"text": "two"}, indent=1)})
    write({"elsewhere/c.jl": rows([None] * 2000 + ["three"])})
    for name, target in dict(linked="../elsewhere", loop="..", dangling="nowhere").items():
        Path("in", name).symlink_to(target)
    for _ in range(2):  # the second time, our own tokens are in the folder
        prepare.main(["--input=in", "--out_dir=in/data"])
        assert read("in") == ["one\n", "three", "two"]
    out = capsys.readouterr().out
    assert "skipped: 2 with no extension, 2 .bak, 1 .svg, 1 .orig, 1 .txt~\n" in out
    assert "read: 1 .txt, 1 .jl, 1 .json\n" in out and "dropped: 2,000 empty\n" in out
    with pytest.raises(ValueError, match="another --data_dir"):
        load_dataset("in", "in/data")


def test_a_readme_beside_rows_is_skipped_unless_all_is_text():
    folder_of(["README.md", "stories.jsonl"])
    assert read("in") == ["stories.jsonl"]
    assert read("in", all_text=True) == ["README.md", "stories.jsonl"]


@pytest.mark.parametrize(
    "name, content",
    [
        ("a.out", b"\x7fELF\2\1\1" + bytes(9000)),
        ("weights.dat", random.Random(0).randbytes(9000)),
        ("sky.fits", b"a header " * 2000 + b"\0\0\xff"),
        ("tiny.pkl", b"\x80\x04K\x01."),
        ("old.gz", gzip.compress(b"old", mtime=0)),
        ("settings.json", json.dumps({"name": "x"}, indent=1)),
        ("tsconfig.json", b'{\n// a comment\n"strict": true}'),
        ("log.jsonl", b'{"loss": 3}\n{"loss": 2}\n{"loss": 1}\n{"lo'),
        ("sizes.json", b'[{"text": 12}, {"text": 14}]'),
        ("losses.csv", b"step,loss\n1,2.5\n"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_without_text_is_skipped(name, content):
    write({"in/a.txt": "a" * 99, f"in/{name}": content})
    assert read("in") == ["a" * 99]


@pytest.mark.parametrize(
    "name, content, cause",
    [
        ("c.py", "café au lait".encode("cp1252"), "c.py .* --encoding"),
        ("c.md", "from Notepad".encode("utf-16"), "c.md .* --encoding"),
        ("c.txt", "with no mark".encode("utf-16-le"), "c.txt .* --encoding"),
        ("c.json", b'[{"text": "a"}, {"text": "cut o', "c.json is not valid JSON"),
        ("c.json", b'[{"text": 5}, {"text": "a"}]', "row 1 of .* has int, not text"),
        ("c.jsonl", b'{"id": 1}\n{"i\n{"text": "a"}', "line 2 of .* not valid JSON"),
    ],
    ids=["cp1252", "utf-16", "utf-16-le", "cut off", "a number first", "a broken line first"],
)
def test_text_that_cannot_be_read_is_never_skipped(name, content, cause):
    write({"in/a.txt": "a" * 99, f"in/{name}": content})
    with pytest.raises(ValueError, match=cause):
        read("in")


@pytest.mark.parametrize(
    "name, content, remedy",
    [
        ("big.gz", gzip.compress(b"text", mtime=0), "unpack"),
        ("big.parquet", b"PAR1\x15" * 9, "read_parquet"),
        ("big.jsonl", rows(["text"], "body"), "['body']"),
    ],
    ids=["gz", "parquet", "field"],
)
def test_a_folder_whose_bulk_cannot_be_read_is_refused(name, content, remedy):
    write({f"in/{name}": content, "in/a.txt": "one", "in/b.py": "two", "in/README": "x" * 999})
    message = refusal(prepare, "--input=in", "--out_dir=out")
    assert name in message and remedy in message and "--all_text" in message
    assert read("in", all_text=True) == ["one", "two", "x" * 999]
