import gzip
import hashlib
import http.server
import io
import json
import math
import os
import platform
import random
import select
import shutil
import threading
import zipfile
from collections import Counter
from dataclasses import replace
from itertools import accumulate
from pathlib import Path

import numpy as np
import pytest
from commands import ROOT, load_dataset, python, refusal, run
from filelock import FileLock
from hypothesis import given
from hypothesis import strategies as st
from nanopoly.prepare import dataset_for

from nanopoly import prepare
from nanopoly.checkpoint import load_checkpoint, load_model
from nanopoly.configurator import Config
from nanopoly.data import recipes
from nanopoly.data.plain_text import byte_prefix
from nanopoly.data.pmi import count_pmi
from nanopoly.data.recipes import RECIPES, Download
from nanopoly.data.tokenizer import Tokenizer
from nanopoly.data.vocabularies import train_bpe
from nanopoly.errors import warn


def prepared(folder, content, *flags):
    folder.mkdir(exist_ok=True)
    (folder / "in.txt").write_bytes(content if isinstance(content, bytes) else content.encode())
    run(prepare, "--input", folder / "in.txt", "--out_dir", folder / "data", *flags)
    return load_dataset(folder / "data")


def texts(data):
    return {name: data.tokenizer.decode(ids) for name, ids in data.splits.items()}


@pytest.fixture(scope="module")
def text(text_file):
    return text_file.read_text(encoding="utf-8") + "\n\n  spaces stay  \n"


BPE = ("--tokenizer", "bpe", "--vocab_size", 260)
SCRIPTS = "🙂 日本語 \0 ▁word and a few more \ufeff\u2028 " * 40


def test_ways_of_saving_a_file_give_one_dataset(text, tmp_path):
    clean = prepared(tmp_path / "clean", text)
    assert texts(clean) == {
        "train": text[: len(text) * 9 // 10],
        "val": text[len(text) * 9 // 10 :],
    }
    for name, content, more in [
        ("bom", "\ufeff" + text, ()),
        ("crlf", text.replace("\n", "\r\n"), ()),
        ("my 文書, mixed", text.replace("\n", "\r\n", 50).replace("l.\n", "l.\r", 5), ()),
        ("windows", text.encode("cp1252"), ("--encoding", "cp1252")),
        ("notepad", text.encode("utf-16"), ("--encoding", "utf-16")),
    ]:
        assert prepared(tmp_path / name, content, *more).fingerprint == clean.fingerprint


def test_an_ascii_locale(text, tmp_path):
    clean = prepared(tmp_path / "文書 é", text)
    locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    out_dir = tmp_path / "文書 é" / "again"
    python("prepare.py", "--input", tmp_path / "文書 é/in.txt", "--out_dir", out_dir, env=locale)
    assert load_dataset(out_dir).fingerprint == clean.fingerprint


@pytest.mark.parametrize(
    "content, flags, causes",
    [
        ("café au lait ".encode("cp1252") * 9, (), ["in.txt is not UTF-8 text", "--encoding"]),
        (b"some text " * 9, ("--encoding", "klingon"), ["klingon"]),
        (b"", (), ["has 0 characters", "needs 2"]),
        (b"ab ab ab ab ab ab ab ab ab ab", ("--tokenizer", "bpe"), ["for 259 tokens, not 512"]),
        (b"some text " * 9, ("--tokenizer", "bpe", "--vocab_size", 10**9), ["262144"]),
        (b"some text " * 9, ("--vocab_size", 300), ["only to --tokenizer bpe"]),
        (b"some text " * 9, ("--val", "missing.txt"), ["missing.txt"]),
        (gzip.compress(b"text", mtime=0), (), ["in.txt is not plain text", "unpack"]),
        (gzip.compress(b"text", mtime=0), ("--encoding", "latin-1"), ["unpack"]),
        (b"%PDF-1.4 all in ASCII " * 9, (), ["not plain text", "export"]),
        (b"GIF89a\x01\0\x01\0\x80\xff", (), ["an image"]),
        ("no mark ".encode("utf-16-le") * 9, (), ["in.txt", "NULs", "utf-16-le"]),
        ("без метки ".encode("utf-16-be") * 9, (), ["NULs"]),
        (b"some text " * 9, ("--text_field=text",), ["--text_field is for rows"]),
        (b"PK\x03\x04\x14\0word/document.xml", (), [".docx", "export"]),
        (b"some text " * 9, ("--tokenizer_from", "nowhere"), ["nowhere holds no checkpoint"]),
    ],
)
def test_bad_text_is_refused_and_leaves_nothing(tmp_path, content, flags, causes):
    (tmp_path / "in.txt").write_bytes(content)
    message = refusal(prepare, "--input", tmp_path / "in.txt", "--out_dir", tmp_path / "d", *flags)
    assert all(cause in message for cause in causes), message
    assert [path.name for path in tmp_path.iterdir()] == ["in.txt"]


def test_a_failure_keeps_the_old_dataset_and_other_files_are_never_touched(text, tmp_path):
    before = prepared(tmp_path, text).fingerprint
    (tmp_path / "in.txt").write_bytes(b"\xff")
    refusal(prepare, "--input", tmp_path / "in.txt", "--out_dir", tmp_path / "data")
    assert load_dataset(tmp_path / "data").fingerprint == before
    (tmp_path / "meta.json").write_text("mine")
    (tmp_path / "in.txt").write_text("good text " * 9)
    assert "not ours" in refusal(prepare, "--input", tmp_path / "in.txt", "--out_dir", tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    "content, flags",
    [
        (SCRIPTS, ()),
        (SCRIPTS, BPE),
        ("a b c de " + " " * 10**6 + "z", BPE),
        ("word " * 99, BPE),
    ],
    ids=["scripts", "scripts in BPE", "spaces", "one line"],
)
def test_tokens_give_the_text_back(tmp_path, content, flags):
    data = prepared(tmp_path, content, *flags)
    assert "".join(texts(data).values()) == content
    stored = json.loads((data.folder / "meta.json").read_text())["splits"]
    for name, part in texts(data).items():
        assert data.tokenizer.measure(data.splits[name]) == (len(part), len(part.encode()))
        assert stored[name]["bytes"] == len(part.encode())


@pytest.fixture(scope="module")
def bpe(text):
    return Tokenizer.from_dict(train_bpe([text], 280).to_dict())


@pytest.mark.slow
@given(st.text())
def test_bpe_is_lossless(bpe, string):
    assert bpe.decode(bpe.encode(string)) == string


def test_bpe_merges_the_commonest_pair_first():
    assert train_bpe(["xy!" * 9 + "ab!" * 20 + "é!" * 5], 259).tokens[256:] == [
        b"ab",
        b"xy",
        "é".encode(),
    ]


@given(st.lists(st.text()), st.integers(0, 40))
def test_a_byte_prefix_is_the_longest_that_fits(chunks, n_bytes):
    whole = "".join(chunks)
    fits = [whole[:n] for n in range(len(whole) + 1) if len(whole[:n].encode()) <= n_bytes]
    assert "".join(byte_prefix(chunks, n_bytes)) == fits[-1]


def test_max_bytes_backs_up_to_a_character(tmp_path):
    assert (
        "".join(texts(prepared(tmp_path, "日本語" * 20, "--max_bytes", 92)).values())
        == "日本語" * 10
    )


@pytest.mark.parametrize("flags", [(), BPE])
def test_validation_text_teaches_nothing(text, tmp_path, flags):
    sets = []
    for name, val in [("plain", "the cat sees"), ("strange", "QЖ" * 5000)]:
        (tmp_path / f"{name}.txt").write_text(val, encoding="utf-8")
        sets.append(prepared(tmp_path / name, text, "--val", tmp_path / f"{name}.txt", *flags))
        assert texts(sets[-1]) == {"train": text, "val": val}
    plain, strange = sets
    assert np.array_equal(plain.pmi().pmi, strange.pmi().pmi)
    assert (plain.pmi().bins(plain.splits["val"]) >= 0).all()
    assert (strange.pmi().bins(strange.splits["val"]) == -1).all()
    assert not flags or plain.tokenizer.tokens == strange.tokenizer.tokens


@given(st.lists(st.sampled_from([0, 1, 128, 511, 65535]), min_size=3), st.integers(1, 2))
def test_pmi_matches_counting_by_hand(ids, cut):
    tokens = np.array(ids, dtype=np.uint16)
    table = count_pmi([tokens[:cut], tokens[cut:]])
    pairs, n = Counter(zip(ids, ids[1:])), len(ids) - 1
    expected = [
        math.log2(pairs[a, b] * n / (ids[:-1].count(a) * ids[1:].count(b)))
        for a, b in sorted(pairs)
    ]
    assert table.pmi == pytest.approx(expected)
    assert table.counts.tolist() == [pairs[pair] for pair in sorted(pairs)]


def test_more_than_65535_ids_take_a_wider_type(tmp_path):
    content = "".join(map(chr, range(0x10000, 0x10000 + 70_000)))
    data = prepared(tmp_path, content)
    assert data.splits["val"][-1] == 69_999
    assert "".join(texts(data).values()) == content


@pytest.mark.parametrize("flags", [(), ("--tokenizer", "bpe", "--vocab_size", 280)])
def test_many_chunks_equal_one(text, tmp_path, monkeypatch, flags):
    whole = prepared(tmp_path / "whole", text, *flags)
    monkeypatch.setattr("nanopoly.data.plain_text.CHUNK", 89)
    chunked = prepared(tmp_path / "chunked", text.replace("\n", "\r\n"), *flags)
    assert chunked.fingerprint == whole.fingerprint
    assert np.array_equal(chunked.pmi().pmi, whole.pmi().pmi)


def test_an_edited_text_file_is_prepared_again(tmp_path):
    for content in ("abc" * 20, "cba" * 20):
        (tmp_path / "my.txt").write_text(content)
        assert "".join(texts(load_dataset(tmp_path / "my.txt", tmp_path)).values()) == content


@pytest.mark.parametrize(
    "name, damage",
    [
        *[("meta.json", damage) for damage in ("half", "null", '{"format": 1}', "gone")],
        *[(name, damage) for name in ("pmi.npz", "train.bin") for damage in ("half", "", "gone")],
    ],
)
def test_a_damaged_file_is_named_with_a_remedy_that_works(text_file, tmp_path, name, damage):
    folder = load_dataset(text_file, tmp_path).folder
    whole = (folder / name).read_bytes()
    (folder / name).write_bytes(whole[: len(whole) // 2] if damage == "half" else damage.encode())
    if damage == "gone":
        (folder / name).unlink()
    with pytest.raises(ValueError) as error:
        load_dataset(folder).pmi()
    assert str(error.value).startswith(str(folder / name))
    assert str(error.value).endswith(f"delete {folder}")
    shutil.rmtree(folder)
    assert (load_dataset(text_file, tmp_path).folder / "train.bin").exists()


def test_a_dataset_that_lost_its_pmi_table_can_be_prepared_again(text, tmp_path):
    (prepared(tmp_path, text).folder / "pmi.npz").unlink()
    assert (prepared(tmp_path, text).folder / "pmi.npz").exists()


def test_a_repeated_flag_adds_its_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "abcde":
        Path(name).write_text(name * 2)
    run(prepare, *"--input a --input b c --val d --val e --out_dir out".split())  # noqa: SIM905
    assert texts(load_dataset("out")) == {"train": "aabbcc", "val": "ddee"}
    assert "not 2" in refusal(prepare, "shakespeare", "--source", "a", "--source", "b")


@pytest.mark.parametrize("words", [" किताब पानी", " مَكْتَب می\u200cروم", " cafe\u0301s น้ำดื่ม"])
def test_a_word_with_combining_marks_can_be_one_token(words):
    with pytest.raises(ValueError, match="enough for") as error:
        train_bpe([words * 50], 999)
    every_merge = int(str(error.value).split("enough for ")[1].split()[0])
    assert len(train_bpe([words * 50], every_merge).encode(words)) == 2


def test_token_ids_are_not_text_but_a_few_nuls_are(text, tmp_path):
    data = prepared(tmp_path, "a\0b" + text)
    assert texts(data)["train"][:3] == "a\0b"
    with pytest.raises(ValueError, match="NULs.*give its folder"):
        load_dataset(data.folder / "train.bin", tmp_path)


@pytest.mark.parametrize("share", [0, 0.04, 0.5])
def test_the_share_of_validation_that_also_trains_is_measured(tmp_path, share, capsys):
    fresh, copied = random.Random(0).randbytes(50_000).hex(), int(share * 10_000)
    content = fresh[:90_000] + fresh[777 : 777 + copied] + fresh[90_000 + copied :]
    warn.cache_clear()
    folder = prepared(tmp_path, content).folder
    out, err = capsys.readouterr()
    said = float(out.partition("% of the val text is in training")[0].split()[-1])
    assert said == pytest.approx(100 * share, abs=1) and bool(err) == (share > 0.1)
    assert not err or "of the val text is also in training" in err
    warn.cache_clear()
    load_dataset(folder)  # as each later run does
    assert capsys.readouterr().err == err


def test_a_plain_file_named_for_scoring_never_trains(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "abc":
        Path(name).write_text(name * 2)
    run(prepare, "--input", *"abc", "--val", tmp_path / "b", "c", "--heldout=c", "--out_dir=d")
    assert texts(load_dataset("d")) == {"train": "aa", "val": "bb", "heldout": "cc"}
    for flag in ("--val=./a", "--heldout=a"):
        assert "named for scoring" in refusal(prepare, "--input=a", flag, "--out_dir=e")


def test_all_the_work_is_done_inside_out_dir(text, tmp_path):
    """Its parent may be read-only, or on another disk."""
    (tmp_path / "data").mkdir()
    os.utime(tmp_path, ns=(0, 0))
    prepare.prepare({"train": [text]}, tmp_path / "data")
    assert tmp_path.stat().st_mtime_ns == 0
    assert len(list((tmp_path / "data").iterdir())) == 4


@pytest.mark.slow
def test_the_next_run_clears_what_a_killed_one_left(text, tmp_path):
    dying = "(os._exit(0) for _ in [1])"
    splits = f"dict(train=['my corpus'], val={dying})"
    python("-c", f"import os, prepare; prepare.prepare({splits}, {str(tmp_path / 'data')!r})")
    stage = tmp_path / "data/.preparing"
    assert (stage / "train").read_text() == "my corpus"
    (stage / "heldout.bin").write_text("stale")
    with FileLock(stage / "lock"), pytest.raises(ValueError, match="another prepare.py"):
        prepare.prepare({"train": [text]}, tmp_path / "data")
    assert (stage / "train").exists()
    left = {path.name for path in prepared(tmp_path, text).folder.iterdir()}
    assert left == {"meta.json", "pmi.npz", "train.bin", "val.bin"}


# ---- Stored forms ----


def test_plain_characters_keep_the_released_fingerprint(tmp_path):
    (tmp_path / "my.txt").write_bytes("the owl sees the café.\n".encode() * 9)
    data = load_dataset(tmp_path / "my.txt", tmp_path)
    assert data.fingerprint == "5d07a89f5c7b415c"
    assert json.loads((data.folder / "meta.json").read_text())["format"] == 1


def test_format_1_keeps_its_fingerprint_and_its_pieces():
    assert load_dataset(ROOT / "tests/format1/data").fingerprint == "b4be3b01c4c35d2c"
    stored = dict(kind="bpe", tokens=[*map(chr, range(256)), "e\xcc"])  # e, and half of an accent
    assert Tokenizer.from_dict(stored).encode("e\u0301").tolist() == [0x65, 0xCC, 0x81]
    assert Tokenizer.from_dict(stored).to_dict() == stored
    stored["pattern"] = train_bpe(["ab"], 256).pattern
    assert Tokenizer.from_dict(stored).encode("e\u0301").tolist() == [256, 0x81]


def test_format_2_opens_and_encodes_as_it_did():
    """Never make tests/format2/data again: add to it."""
    data = load_dataset(ROOT / "tests/format2/data")
    assert data.fingerprint == "311cbbc2ad953112" and data.tokenizer.end_of_text == 300
    ids = data.splits["train"]
    text = "".join(data.tokenizer.decode_chunks([ids]))
    assert data.tokenizer.encode(text).tolist() == ids.tolist() and ids[-1] == 300
    assert len(data.tokenizer.encode(" पानी")) == 1 and (data.pmi().bins(ids) >= 0).all()


# ---- A run's tokenizer, on other text ----


def test_prepare_reuses_a_runs_tokenizer_and_appends_to_it(trained, text, tmp_path):
    old = load_model(load_checkpoint(trained))[1].tokens
    data = prepared(tmp_path, "the Zoo! " * 9, "--tokenizer_from", trained)
    assert data.tokenizer.tokens == [*old, b"!", b"Z"]
    assert "".join(texts(data).values()) == "the Zoo! " * 9
    flags = ("--input", tmp_path / "in.txt", "--out_dir", tmp_path / "d", "--tokenizer", "bpe")
    assert "is char" in refusal(prepare, *flags, "--tokenizer_from", trained)


@pytest.mark.slow
@pytest.mark.parametrize(
    "dataset, source",
    [
        ("recipe", "bpe"),
        ("text", "char"),
        ("lines", "bpe"),
        ("format1", "bpe"),
        ("format2", "char"),
    ],
)
def test_any_dataset_comes_in_any_tokens(dataset, source, bpe, text_file, tmp_path, monkeypatch):
    monkeypatch.setitem(RECIPES, "recipe", recipes.Recipe(lambda: {"train": ["1+1=2\n" * 9]}))
    (tmp_path / "my.txt").write_text("Zoë\nthe cat\n" * 9, encoding="utf-8")
    places = dict(format1=ROOT / "tests/format1/data", format2=ROOT / "tests/format2/data")
    name = "recipe" if dataset == "recipe" else places.get(dataset, tmp_path / "my.txt")
    config = Config(str(name), data_dir=str(tmp_path), line_documents=dataset == "lines")
    old = bpe if source == "bpe" else Tokenizer("char", [b"t", b"e", b"#"])
    own, data = dataset_for(config), dataset_for(config, old)
    assert data.tokenizer.kind == source and data.tokenizer.tokens[: len(old.tokens)] == old.tokens
    assert texts(data) == texts(own)
    for name, ids in data.splits.items():
        documents = (own.splits[name] == own.tokenizer.end_of_text).sum()
        assert (ids == data.tokenizer.end_of_text).sum() == documents
        assert bool(documents) == (dataset in ("lines", "format2"))
    # As when the fine-tuned run resumes, with the tokenizer that it saved:
    assert dataset_for(config, data.tokenizer).fingerprint == data.fingerprint
    assert dataset_for(config, own.tokenizer).folder == own.folder


def test_the_tokenizer_key_changes_a_datasets_tokens(tmp_path):
    config = Config(str(ROOT / "tests/format1/data"), data_dir=str(tmp_path))
    data = dataset_for(replace(config, tokenizer="char"))
    assert data.tokenizer.kind == "char" and texts(data) == texts(dataset_for(config))


# ---- Recipes ----


@pytest.mark.slow
def test_the_built_in_text_repeats_no_paragraph(tmp_path):
    paragraphs = "".join(texts(load_dataset("python_docs", tmp_path)).values()).split("\n\n")
    assert len(paragraphs) == len(set(paragraphs)) > 1000
    meta = json.loads((tmp_path / "python_docs/meta.json").read_text())
    assert meta["python"] == platform.python_version()


def test_python_source_scores_whole_files_that_do_not_train():
    splits = {name: "".join(chunks) for name, chunks in RECIPES["python_source"].split().items()}
    assert len(splits.pop("train").encode()) == pytest.approx(2**21, abs=3)
    library = Path(os.__file__).parent
    names = sorted(file.name for file in library.glob("*.py") if "_sysconfigdata" not in file.name)
    files = [(library / name).read_text(encoding="utf-8") for name in names]
    ends = list(accumulate(len(text.encode()) for text in files))
    later = [text for text, end in zip(files[1:], ends) if end >= 2**21]
    assert splits["val"] in accumulate(later) and "".join(splits.values()) in accumulate(later)
    assert all(150_000 < len(text) < 350_000 for text in splits.values())


@pytest.mark.slow
def test_arithmetic_is_right_and_its_splits_share_no_problem(tmp_path):
    problems = []
    for split in RECIPES["arithmetic_lite"].split().values():
        problems.append(set())
        for line in set("".join(split).split()):
            question, answer = line.split("=")
            a, b = sorted(map(int, question.replace("*", "+").split("+")))
            assert int(answer) == (a + b if "+" in question else a * b)
            problems[-1].add((a, b, "+" in question))
    assert sum(map(len, problems)) == len(set.union(*problems)) == 10_100


@pytest.mark.slow
def test_stories_are_cut_at_story_boundaries(tmp_path):
    stories = "".join(f"Story {n} " + "é" * 400 + "\n<|endoftext|>\n" for n in range(2000))
    (tmp_path / "local.txt").write_text(stories, encoding="utf-8")
    run(prepare, "tinystories", "--source", tmp_path / "local.txt", "--out_dir", tmp_path / "d")
    splits = texts(load_dataset(tmp_path / "d"))
    assert [(len(part.encode()) + 1) // 2 for part in splits.values()] == [
        500_000,
        100_000,
        100_000,
    ]
    assert "<|endoftext|>" in splits["val"]  # recipes keep it as text
    assert all(part.startswith("Story") and part in stories for part in splits.values())
    assert stories.index(splits["val"]) >= len(splits["train"])
    assert stories.index(splits["heldout"]) >= stories.index(splits["val"]) + len(splits["val"])
    (tmp_path / "local.txt").write_text("Too short.")
    flags = ("--source", tmp_path / "local.txt", "--out_dir", tmp_path / "d")
    assert "10 bytes for train, not 1,000,000" in refusal(prepare, "tinystories", *flags)


@pytest.fixture
def serve(monkeypatch):
    """Point a recipe at a loopback server that behaves as told."""
    servers = []
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    def serve(recipe, body, behaviour="ranges", prefix=None):
        class Handler(http.server.BaseHTTPRequestHandler):
            def do_GET(self):
                reply = body[::-1] if behaviour == "wrong" else body
                ranged = self.headers["Range"] and behaviour != "ignores ranges"
                self.send_response(404 if behaviour == "missing" else 206 if ranged else 200)
                if ranged:
                    reply = reply[: int(self.headers["Range"].split("-")[1]) + 1]
                    self.send_header("Content-Range", f"bytes 0-{len(reply) - 1}/{len(body)}")
                self.send_header("Content-Length", str(len(reply)))
                self.end_headers()
                self.wfile.write(reply[:100] if behaviour in ("cut off", "stalls") else reply)
                if behaviour == "stalls":
                    select.select([self.connection], [], [], 5)  # until the client gives up

            def log_message(self, *args):
                pass

        server = http.server.HTTPServer(("127.0.0.1", 0), Handler)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        servers.append(server)
        if behaviour == "offline":
            server.shutdown()
            server.server_close()
        digest = None if prefix else hashlib.sha256(body).hexdigest()
        size = len(body) + (behaviour == "another file")
        download = Download(f"http://127.0.0.1:{server.server_port}/file", size, digest, prefix)
        monkeypatch.setitem(RECIPES, recipe, replace(RECIPES[recipe], downloads=(download,)))

    yield serve
    for server in servers:
        server.shutdown()
        server.server_close()


def test_a_download_is_checked_and_kept(text, tmp_path, serve):
    serve("shakespeare", text.encode())
    assert "".join(texts(load_dataset("shakespeare", tmp_path)).values()) == text
    serve("shakespeare", text.encode(), "offline")
    run(prepare, "shakespeare", "--out_dir", tmp_path / "again")
    assert "".join(texts(load_dataset(tmp_path / "again")).values()) == text


@pytest.mark.parametrize("behaviour", ["ranges", "ignores ranges"])
def test_a_prefix_download_stops_at_a_character(tmp_path, serve, behaviour):
    serve("tinystories_2mb", "日本語".encode() * 500, behaviour, prefix=901)
    assert "".join(texts(load_dataset("tinystories_2mb", tmp_path)).values()) == "日本語" * 100


@pytest.mark.parametrize(
    "behaviour, prefix",
    [
        *[(behaviour, None) for behaviour in ("cut off", "offline", "missing", "wrong")],
        *[(behaviour, 500) for behaviour in ("cut off", "another file")],
    ],
)
def test_a_failed_download_leaves_nothing(text, tmp_path, serve, behaviour, prefix):
    serve("shakespeare", text.encode(), behaviour, prefix)
    message = refusal(prepare, "shakespeare", "--out_dir", tmp_path / "data")
    assert "prepare.py shakespeare --source FILE" in message
    assert [path.name for path in tmp_path.rglob("*")] == ["downloads"]


@pytest.mark.parametrize("prefix", [None, 500])
def test_a_stalled_download_ends_in_a_line(text, tmp_path, serve, prefix, monkeypatch):
    monkeypatch.setattr(recipes, "_TIMEOUT", 0.1)
    serve("shakespeare", text.encode(), "stalls", prefix)
    message = refusal(prepare, "shakespeare", "--out_dir", tmp_path / "data")
    assert "timed out" in message and "--source FILE" in message


def test_wikitext_comes_from_its_zip(text, tmp_path, serve):
    parts = {"train": text, "valid": " = Valid = \n \n", "test": " = Test = \n \n"}
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as writer:
        for name, part in parts.items():
            writer.writestr(f"wikitext-2-raw/wiki.{name}.raw", part)
    serve("wikitext2", archive.getvalue())
    run(prepare, "wikitext2", "--out_dir", tmp_path / "d", "--vocab_size", 270)
    assert list(texts(load_dataset(tmp_path / "d")).values()) == list(parts.values())


def test_short_wikitext_is_a_prefix_without_blank_lines(tmp_path):
    line = " é" * 33 + "\n"  # 100 bytes
    with zipfile.ZipFile(tmp_path / "wiki.zip", "w") as writer:
        for name in ("train", "valid", "test"):
            writer.writestr(f"wikitext-2-raw/wiki.{name}.raw", f" \n{line}" * 11_000)
    splits = recipes.recipe_splits("wikitext2_1mb", tmp_path, [tmp_path / "wiki.zip"])
    assert ["".join(chunks) for chunks in splits.values()] == [
        line * count for count in (10_000, 2_000, 2_000)
    ]
