"""GPT-2's tokens, against Hugging Face's. Its vocabulary is downloaded once, and then cached."""

import pickle
import threading
from unittest import mock

import numpy as np
import pytest
import tiktoken
from commands import load_dataset, refusal, run
from corpora import documents_of
from hypothesis import given
from hypothesis import strategies as st
from nanopoly.prepare import dataset_for

from nanopoly import prepare
from nanopoly.configurator import Config
from nanopoly.data.tokenizer import Tokenizer
from nanopoly.data.vocabularies import load_gpt2, train_bpe

pytestmark = pytest.mark.slow
BITS = [*"a Z9.<\n\t\xa0\x1cé日🙂", "  ", "\n\n", "'s", "'LL", " the", "पानी", "<|endoftext|>"]
TEXTS = st.lists(st.sampled_from(BITS), max_size=60).map("".join)


@pytest.fixture(scope="module")
def folder():
    from huggingface_hub import snapshot_download

    files = ["vocab.json", "merges.txt", "tokenizer*.json", "config.json"]
    return snapshot_download("openai-community/gpt2", allow_patterns=files)


@pytest.fixture(scope="module")
def theirs(folder):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder)


@pytest.fixture(scope="module")
def ours(folder):
    return Tokenizer.from_dict(load_gpt2(folder).to_dict())


@pytest.fixture(autouse=True, scope="module")
def offline_tiktoken():
    with mock.patch.object(tiktoken, "get_encoding", side_effect=ConnectionError):
        yield


@given(TEXTS, st.integers(1, 9))
def test_the_ids_are_hugging_faces_wherever_the_chunks_end(ours, theirs, text, size):
    chunks = [text[start : start + size] for start in range(0, len(text), size)]
    ids = np.concatenate(list(ours.encode_chunks(chunks))).tolist()
    assert ids == ours.encode(text).tolist() == theirs.encode(text)
    assert ours.decode(ids) == text


@pytest.mark.parametrize("space", [" ", "\n", "\xa0\xa0\xa0 \n\n"])
def test_long_runs_of_spaces(ours, theirs, space):
    for length in (255, 256, 257, 258, 259, 513, 514, 1_100_000 if space == " " else 9999):
        text = "a" + (space * length)[:length] + "b" + (space * 300)[:300]
        assert ours.encode(text).tolist() == theirs.encode(text)


def test_chunks_are_encoded_side_by_side(ours, monkeypatch):
    together = threading.Barrier(3, timeout=60)
    monkeypatch.setattr("os.cpu_count", lambda: 3)
    monkeypatch.setattr(Tokenizer, "encode", lambda self, text: (together.wait(), text)[1])
    assert list(ours.encode_chunks(["a b", " c d"])) == ["a", " b c", " d"]


def test_prepare_through_tiktoken_or_from_the_folder(folder, ours, theirs, text_file, tmp_path):
    (tmp_path / "val.txt").write_text("other text")
    flags = ("--input", text_file, "--val", tmp_path / "val.txt", "--tokenizer=gpt2", "--out_dir")
    assert "--tokenizer_from FOLDER" in refusal(prepare, *flags, tmp_path / "a")
    ranks = {token: rank for rank, token in enumerate(ours.tokens[:-1])}
    special = {"<|endoftext|>": 50256}
    encoding = tiktoken.Encoding("x", pat_str=".", mergeable_ranks=ranks, special_tokens=special)
    with mock.patch.object(tiktoken, "get_encoding", {"gpt2": encoding}.get):
        run(prepare, *flags, tmp_path / "a")
    run(prepare, *flags, tmp_path / "b", "--tokenizer_from", folder)
    a, b = load_dataset(tmp_path / "a"), load_dataset(tmp_path / "b")
    assert a.fingerprint == b.fingerprint and a.tokenizer.end_of_text is None
    assert a.splits["train"].tolist() == theirs.encode(text_file.read_text(encoding="utf-8"))


def test_a_stalled_download_of_the_vocabulary_ends(monkeypatch):
    monkeypatch.setattr("nanopoly.data.vocabularies._TIMEOUT", 0.05)
    monkeypatch.setattr(tiktoken, "get_encoding", lambda name: threading.Event().wait(2))
    with pytest.raises(OSError, match="Timeout.*--tokenizer_from"):
        load_gpt2()


@pytest.mark.parametrize("content", ['{"a": 0}', '{"a": ', "[1]"])
def test_another_vocabulary_is_refused(tmp_path, content):
    (tmp_path / "vocab.json").write_text(content)
    with pytest.raises(ValueError, match="not GPT-2's"):
        load_gpt2(tmp_path)


def test_documents_end_in_gpt2s_own_token(folder, theirs, tmp_path):
    (tmp_path / "a.txt").write_text("Hello there<|endoftext|>Hello again\n")
    keys = dict(data_dir=str(tmp_path), tokenizer_from=str(folder))
    data = dataset_for(Config(str(tmp_path / "a.txt"), **keys))
    texts = [text + "<|endoftext|>" for text in documents_of(data)["train"]]
    assert len(texts) == 2 and data.splits["train"].tolist() == theirs.encode("".join(texts))
    assert len(data.tokenizer.tokens) == 50257 and data.tokenizer.end_of_text == 50256
    assert data.tokenizer.measure(data.splits["train"]) == (19, 19)


@pytest.mark.parametrize("ending", [[], [50256]])
def test_a_nanogpt_folder_is_used_where_it_lies(folder, ours, tmp_path, ending):
    nanogpt = tmp_path / "theirs"
    ids = [71, 72] + [18435, *ending] * 99  # "h" and "i", which BPE would merge; then " Hello"
    nanogpt.mkdir()
    for name in ("train.bin", "val.bin"):
        np.array(ids, "<u2").tofile(nanogpt / name)
    config = Config(str(nanogpt), data_dir=str(tmp_path / "data"), tokenizer_from=str(folder))
    data = dataset_for(config)
    assert data.folder == nanogpt and data.splits["train"].tolist() == ids
    assert [data.tokenizer.end_of_text] == (ending or [None])
    assert data.pmi().counts.sum() == len(ids) - 1 and len(list(nanogpt.iterdir())) == 2
    as_characters = dataset_for(config, Tokenizer("char", [b"z"]))
    assert as_characters.tokenizer.decode(as_characters.splits["val"]) == "hi" + " Hello" * 99
    config.tokenizer_from = ""
    assert dataset_for(config, ours).fingerprint == data.fingerprint

    np.array(ids[::-1], "<u2").tofile(nanogpt / "val.bin")
    assert dataset_for(config, ours).fingerprint != data.fingerprint
    np.array([1, 50257], "<u2").tofile(nanogpt / "val.bin")
    with pytest.raises(ValueError, match="val.bin does not hold GPT-2's ids"):
        dataset_for(config, ours)
    (nanogpt / "meta.pkl").write_bytes(pickle.dumps({"vocab_size": 65}))
    with pytest.raises(ValueError, match="meta.pkl.*give the text"):
        dataset_for(config, ours)


@pytest.mark.parametrize("kind", ["bytes", "bpe", 1500, 32_000])
def test_the_ids_of_another_tokenizer_are_not_taken_for_gpt2s(folder, text_file, tmp_path, kind):
    text = text_file.read_text(encoding="utf-8")
    if kind == "bytes":
        ids = list(text.encode())
    elif kind == "bpe":
        ids = train_bpe([text], 280).encode(text)
    else:
        ids = np.random.default_rng(0).integers(kind, size=5000)
    for name in ("train.bin", "val.bin"):
        np.array(ids, "<u2").tofile(tmp_path / name)
    with pytest.raises(ValueError, match="train.bin holds the ids of another tokenizer.*the text"):
        dataset_for(Config(str(tmp_path), tokenizer_from=str(folder)))
