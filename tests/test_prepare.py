import hashlib
import http.server
import io
import json
import math
import threading
import zipfile
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from commands import python, refusal, run
from hypothesis import given
from hypothesis import strategies as st

import prepare
import recipes
from pmi import count_pmi
from prepare import load_dataset
from recipes import RECIPES, Download, byte_prefix
from tokenizer import Tokenizer, train_bpe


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


@pytest.mark.parametrize("flags", [(), BPE])
def test_ways_of_saving_a_file_give_one_dataset(text, tmp_path, flags):
    clean = prepared(tmp_path / "clean", text, *flags)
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
        assert prepared(tmp_path / name, content, *flags, *more).fingerprint == clean.fingerprint


def test_an_ascii_locale(text, tmp_path):
    clean = prepared(tmp_path / "文書 é", text)
    locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    out_dir = tmp_path / "文書 é" / "again"
    python("prepare.py", "--input", tmp_path / "文書 é/in.txt", "--out_dir", out_dir, env=locale)
    assert load_dataset(out_dir).fingerprint == clean.fingerprint


@pytest.mark.parametrize(
    "content, flags, causes",
    [
        ("café au lait ".encode("cp1252") * 9, (), ["in.txt", "--encoding"]),
        (b"some text " * 9, ("--encoding", "klingon"), ["klingon"]),
        (b"", (), ["has 0 characters", "needs 2"]),
        (b"ab ab ab ab ab ab ab ab ab ab", ("--tokenizer", "bpe"), ["for 259 tokens, not 512"]),
        (b"some text " * 9, ("--tokenizer", "bpe", "--vocab_size", 10**9), ["262144"]),
        (b"some text " * 9, ("--vocab_size", 300), ["only to --tokenizer bpe"]),
        (b"some text " * 9, ("--val", "missing.txt"), ["missing.txt"]),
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
    assert "not ours" in refusal(prepare, "--input", tmp_path / "in.txt", "--out_dir", tmp_path)


@pytest.mark.parametrize("flags", [(), BPE])
@pytest.mark.parametrize(
    "content",
    [
        "🙂 日本語 \0 ▁word <|endoftext|> \ufeff\u2028 " * 40,
        "a b c de " + " " * 10**6 + "z",
        "word " * 99,
    ],
    ids=["scripts", "spaces", "one line"],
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


def test_many_chunks_equal_one(text, tmp_path, monkeypatch):
    whole = prepared(tmp_path / "whole", text)
    monkeypatch.setattr(prepare, "_CHUNK", 97)
    monkeypatch.setattr(recipes, "_CHUNK", 89)
    chunked = prepared(tmp_path / "chunked", text.replace("\n", "\r\n"))
    assert chunked.fingerprint == whole.fingerprint
    assert np.array_equal(chunked.pmi().pmi, whole.pmi().pmi)


def test_an_edited_text_file_is_prepared_again(tmp_path):
    for content in ("abc" * 20, "cba" * 20):
        (tmp_path / "my.txt").write_text(content)
        assert "".join(texts(load_dataset(tmp_path / "my.txt", tmp_path)).values()) == content


def test_damaged_tokens_are_noticed(text, tmp_path):
    folder = prepared(tmp_path, text).folder
    (folder / "val.bin").write_bytes(b"\0" * 100)
    with pytest.raises(ValueError, match="val.bin has changed"):
        load_dataset(folder)


# ---- Recipes ----


def test_the_built_in_text_repeats_no_paragraph(tmp_path):
    paragraphs = "".join(texts(load_dataset("python_docs", tmp_path)).values()).split("\n\n")
    assert len(paragraphs) == len(set(paragraphs)) > 1000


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
                self.wfile.write(reply[:100] if behaviour == "cut off" else reply)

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
