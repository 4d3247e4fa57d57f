"""GPT-2's tokens, and the folders of them that nanoGPT prepares."""

import hashlib
import json
import multiprocessing.pool
from collections import Counter
from pathlib import Path

import numpy as np
import tiktoken

from nanopoly.data.dataset import Dataset, read_tokens, sha256, short_hash
from nanopoly.data.tokenizer import END_OF_TEXT, Tokenizer

# GPT-2's own pattern, except that it takes spaces 256 at a time. That finds the same pieces, but
# a million spaces do not overflow tiktoken's matcher.
_PIECES = (
    r"'(?:[sdmt]|ll|ve|re)| ?\p{L}++| ?\p{N}++| ?[^\s\p{L}\p{N}]++"
    r"|(?:\s{256}(?=\s\s))*\s+(?!\S)|\s"
)
_SHA256 = "7db3ecccc3244b0f6caf9087f7d9c8224cbb8bdc6d01888e547329c0e064260f"  # of its tokens
_END_OF_TEXT_ID = 50256  # its last
_TIMEOUT = 120  # seconds, to download 1.5 MB


def load_gpt2(folder: str | Path | None = None) -> Tokenizer:
    """GPT-2's tokens: from its vocab.json if `folder` holds one, or else from tiktoken."""
    if folder is not None and (Path(folder) / "vocab.json").exists():
        tokens = _read_vocabulary(Path(folder) / "vocab.json")
    else:
        tokens = _download_vocabulary()
    return Tokenizer("gpt2", tokens, _PIECES)


def _download_vocabulary() -> list[bytes]:
    try:
        with multiprocessing.pool.ThreadPool(1) as pool:  # tiktoken itself would wait for ever
            encoding = pool.apply_async(tiktoken.get_encoding, ["gpt2"]).get(_TIMEOUT)
    except (OSError, multiprocessing.TimeoutError) as error:
        raise OSError(
            f"cannot download GPT-2's vocabulary ({type(error).__name__}); put vocab.json from "
            "Hugging Face's openai-community/gpt2 in a folder, and give --tokenizer_from FOLDER"
        ) from error
    return [encoding.decode_single_token_bytes(i) for i in range(encoding.n_vocab)]


def _read_vocabulary(path: Path) -> list[bytes]:
    # The file writes each byte as a character, and those that do not print as 256, 257 and so on.
    unprintable = [byte for byte in range(256) if byte == 32 or not chr(byte).isprintable()]
    as_bytes = dict(enumerate(unprintable, start=256))
    try:
        ids = json.loads(path.read_bytes())
        words = sorted(ids, key=ids.get)
        tokens = [word.translate(as_bytes).encode("latin-1") for word in words]
    except (ValueError, TypeError, AttributeError):
        tokens = []
    if hashlib.sha256(b"\n".join(tokens)).hexdigest() != _SHA256:
        raise ValueError(f"{path} is damaged, or is not GPT-2's; take openai-community/gpt2's")
    return tokens


def open_nanogpt(folder: Path, wanted: str | Tokenizer, vocabulary: str | Path) -> Dataset:
    """GPT-2's ids in train.bin and val.bin, used where they lie.

    Unless the `wanted` tokenizer is GPT-2's, that is loaded, with `vocabulary` as its folder.
    """
    remedy = "give the text instead, as in --dataset=input.txt"
    if (folder / "meta.pkl").exists():
        cause = f"{folder} has its vocabulary in meta.pkl, and opening a pickle can run code"
        raise ValueError(f"{cause}; {remedy}")
    files = [folder / "train.bin", folder / "val.bin"]
    for file in files:
        if not _fits_the_vocabulary(file):
            raise ValueError(f"{file} does not hold GPT-2's ids in 16 bits; {remedy}")

    if isinstance(wanted, Tokenizer) and wanted.kind == "gpt2":
        tokenizer = wanted
    else:
        tokenizer = load_gpt2(vocabulary)
    first_ids = next(read_tokens(files[0], "<u2"))
    if _share_encoded_otherwise(first_ids[:20_000], tokenizer) > 0.03:
        raise ValueError(f"{files[0]} holds the ids of another tokenizer than GPT-2's; {remedy}")
    splits: dict[str, np.ndarray] = {file.stem: np.memmap(file, "<u2", mode="r") for file in files}
    has_documents = _END_OF_TEXT_ID in splits["train"][: 2**23]
    if has_documents:
        tokenizer = tokenizer.extended([END_OF_TEXT])
    hashes = " ".join(sha256(file) for file in files)
    return Dataset(folder, tokenizer, splits, short_hash(f"{hashes} {tokenizer.end_of_text}"))


def _fits_the_vocabulary(file: Path) -> bool:
    size = file.stat().st_size
    if size == 0 or size % 2 == 1:
        return False
    return all(ids.max() <= _END_OF_TEXT_ID for ids in read_tokens(file, "<u2"))


def _share_encoded_otherwise(ids: np.ndarray, tokenizer: Tokenizer) -> float:
    """Decoded and encoded again, GPT-2's own ids come back. Many of another tokenizer's do not.

    A few may differ even so, where texts that were encoded separately meet.
    """
    lost = 0
    for part in np.split(ids, np.flatnonzero(ids == _END_OF_TEXT_ID)):
        document = part[part != _END_OF_TEXT_ID].tolist()
        again = tokenizer.encode(tokenizer.decode(document)).tolist()
        lost += (Counter(document) - Counter(again)).total()
    return lost / len(ids)
