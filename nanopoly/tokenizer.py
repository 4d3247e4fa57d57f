"""Text <-> token ids, by characters or by byte-level BPE. Either way a token is some bytes."""

import codecs
import hashlib
import io
import json
import multiprocessing.pool
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from itertools import accumulate, islice
from pathlib import Path
from typing import Any

import numpy as np
import regex
import sentencepiece
import tiktoken

# Marks the end of a document in a string. No text holds it: it is how Python's "surrogateescape"
# writes the byte FF, which UTF-8 never uses. Its token stands for no bytes.
END_OF_TEXT = "\udcff"

# Merges stay inside these pieces. Every character matches, since tiktoken drops what does not, and
# every repeat is bounded, since a million spaces overflow its matcher.
_NOT_WORDS = r"| ?\p{N}{1,3}| ?[^\s\p{L}\p{N}]{1,64}|\s{1,64}(?!\S)|\s"
_PIECES = r" ?\p{L}[\p{L}\p{M}\u200c\u200d]{0,63}" + _NOT_WORDS  # with its marks and joiners
_FORMAT_1_PIECES = r" ?\p{L}{1,64}" + _NOT_WORDS
# GPT-2's pieces have no bound. Taking spaces 256 at a time finds the same ones without overflow.
_GPT2_PIECES = (
    r"'(?:[sdmt]|ll|ve|re)| ?\p{L}++| ?\p{N}++| ?[^\s\p{L}\p{N}]++"
    r"|(?:\s{256}(?=\s\s))*\s+(?!\S)|\s"
)
_GPT2_SHA256 = "7db3ecccc3244b0f6caf9087f7d9c8224cbb8bdc6d01888e547329c0e064260f"  # of its tokens
_GPT2_MARKER = "<|endoftext|>"  # its last token
_GPT2_TIMEOUT = 120  # seconds, to download 1.5 MB
_LONGEST_PIECE = 4_000_000  # characters; text with no space for longer than this is cut anyway

_STAND_IN = 0x4E00  # SentencePiece reads letters, not bytes, so byte b is written as letter 4E00+b
_MOST_PIECES = 500_000  # these two bound the memory of training, by dropping the rarest pieces
_MOST_PIECE_BYTES = 4_000_000


@dataclass
class Tokenizer:
    kind: str  # "char", "bpe" or "gpt2"
    tokens: list[bytes]  # a token's id is its place in this list
    pattern: str | None = None  # cuts text into pieces for BPE; format 1 stored none
    end_of_text: int | None = None  # the id that ends each document, if there are documents

    def encode(self, text: str) -> np.ndarray:
        if self.kind != "char":
            return np.array(self._encode_bpe(text), dtype=np.int64)
        code_points = np.frombuffer(text.encode("utf-32-le", "surrogatepass"), dtype="<u4")
        ids = self._id_of_code_point[code_points]
        if (ids < 0).any():
            raise ValueError(f"characters outside the vocabulary: {self.unknown(text)}")
        return ids

    def decode(self, ids: Iterable[int]) -> str:
        return b"".join(self.tokens[i] for i in ids).decode(errors="replace")

    def unknown(self, text: str) -> list[str]:
        """The characters of `text` that have no token. BPE has one for every byte."""
        if self.kind != "char":
            return [END_OF_TEXT] if self.end_of_text is None and END_OF_TEXT in text else []
        return sorted(char for char in set(text) if self._id_of_code_point[ord(char)] < 0)

    def measure(self, ids: np.ndarray) -> tuple[int, int]:
        """The characters and bytes that `ids` cover. A character counts at its first byte."""
        characters, n_bytes = np.bincount(ids, minlength=len(self.tokens)) @ self._sizes
        return int(characters), int(n_bytes)

    def extended(self, chunks: Iterable[str]) -> "Tokenizer":
        """With a new token for whatever in the text has none. The old tokens keep their ids."""
        missing = {char for chunk in chunks for char in self.unknown(chunk)}
        tokens = self.tokens + [char.encode() for char in sorted(missing - {END_OF_TEXT})]
        if END_OF_TEXT not in missing:
            return replace(self, tokens=tokens)
        tokens = tokens[:-1] if self.kind == "gpt2" else tokens  # its marker's id is meant for this
        return replace(self, tokens=[*tokens, b""], end_of_text=len(tokens))

    def encode_chunks(self, chunks: Iterable[str]) -> Iterator[np.ndarray]:
        """The ids of a long text, on all cores. Format 1 ends a piece at each chunk."""
        texts, cores = _whole_pieces(chunks) if self.pattern else iter(chunks), os.cpu_count() or 1
        with ThreadPoolExecutor(cores) as pool:
            while batch := list(islice(texts, cores)):
                yield from pool.map(self.encode, batch)

    def decode_chunks(self, chunks: Iterable[np.ndarray]) -> Iterator[str]:
        """The text of a long run of ids, with END_OF_TEXT after each document."""
        spelling = [token or b"\xff" for token in self.tokens]
        decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        for ids in chunks:
            documents = b"".join([spelling[i] for i in ids.tolist()]).split(b"\xff")
            yield END_OF_TEXT.join(map(decoder.decode, documents))

    def to_dict(self) -> dict[str, Any]:
        # Latin-1 writes each byte as one character, which makes any bytes fit in JSON.
        tokens = [token.decode("latin-1") for token in self.tokens]
        stored = asdict(self) | {"tokens": tokens}
        return {key: value for key, value in stored.items() if value is not None}

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Tokenizer":
        tokens = [token.encode("latin-1") for token in stored["tokens"]]
        return cls(stored["kind"], tokens, stored.get("pattern"), stored.get("end_of_text"))

    def _encode_bpe(self, text: str) -> list[int]:
        marker, special = END_OF_TEXT, self.end_of_text
        if special is None and END_OF_TEXT in text:
            raise ValueError("this tokenizer has no end-of-text token")
        if special is None and self.kind == "gpt2":
            marker, special = _GPT2_MARKER, len(self.tokens) - 1
        ids: list[Any] = []
        for part in text.split(marker):
            ids += self._bpe.encode_ordinary(part)
            ids.append(special)
        ids.pop()
        return ids

    @cached_property
    def _sizes(self) -> np.ndarray:
        return np.array([(sum(b >> 6 != 0b10 for b in token), len(token)) for token in self.tokens])

    @cached_property
    def _id_of_code_point(self) -> np.ndarray:
        table = np.full(0x110000, -1, dtype=np.int64)
        for id_, token in enumerate(self.tokens):
            table[ord(token.decode() or END_OF_TEXT)] = id_
        return table

    @cached_property
    def _bpe(self) -> tiktoken.Encoding:
        ranks = {token: rank for rank, token in enumerate(self.tokens)}
        pattern = self.pattern or _FORMAT_1_PIECES
        return tiktoken.Encoding("bpe", pat_str=pattern, mergeable_ranks=ranks, special_tokens={})


def _whole_pieces(chunks: Iterable[str]) -> Iterator[str]:
    """The same text, cut only where a piece must end: before a space, or after a document."""
    rest = ""
    for chunk in chunks:
        last = regex.search(rf"(?r)\S(?=\s)|{END_OF_TEXT}", chunk)  # (?r) searches from the end
        cut = last.end() if last else 0
        if last or len(rest) > _LONGEST_PIECE:
            yield rest + chunk[:cut]
            rest = ""
        rest += chunk[cut:]
    yield rest


def train_bpe(chunks: Iterable[str], vocab_size: int) -> Tokenizer:
    """The 256 bytes, then the merges that SentencePiece learns from the counts of the pieces."""
    counts, find_pieces = Counter[str](), regex.compile(_PIECES).findall
    for chunk in _whole_pieces(chunks):
        for document in chunk.split(END_OF_TEXT):
            counts.update(find_pieces(document))
        if len(counts) > 2 * _MOST_PIECES:
            counts = Counter(dict(counts.most_common(_MOST_PIECES)))
    pieces = [(piece.encode(), count) for piece, count in counts.most_common()]
    totals = accumulate(len(piece) for piece, _ in pieces)
    rows = (
        "".join(chr(_STAND_IN + byte) for byte in piece) + f"\t{count}"
        for (piece, count), total in zip(pieces, totals)
        if total <= _MOST_PIECE_BYTES
    )
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=rows,
        model_writer=model,
        input_format="tsv",
        model_type="bpe",
        vocab_size=vocab_size + 3,  # it adds three special tokens, which we leave out
        hard_vocab_limit=False,
        character_coverage=1.0,
        normalization_rule_name="identity",
        add_dummy_prefix=False,
        max_sentencepiece_length=64,
        minloglevel=2,
    )
    learned = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    words = [learned.id_to_piece(i) for i in range(3, learned.get_piece_size())]
    merges = [bytes(ord(letter) - _STAND_IN for letter in word) for word in words if len(word) > 1]
    tokens = [bytes([byte]) for byte in range(256)] + merges
    if len(tokens) < vocab_size:
        cause = f"the training text has enough for {len(tokens)} tokens, not {vocab_size}"
        raise ValueError(f"{cause}; give more text or a smaller --vocab_size")
    return Tokenizer("bpe", tokens[:vocab_size], _PIECES)


def load_gpt2(folder: str | Path | None = None) -> Tokenizer:
    """GPT-2's tokens: from its vocab.json if `folder` holds one, or else from tiktoken."""
    if folder is None or not (path := Path(folder) / "vocab.json").exists():
        try:
            with multiprocessing.pool.ThreadPool(1) as pool:  # tiktoken itself would wait for ever
                encoding = pool.apply_async(tiktoken.get_encoding, ["gpt2"]).get(_GPT2_TIMEOUT)
        except (OSError, multiprocessing.TimeoutError) as error:
            raise OSError(
                f"cannot download GPT-2's vocabulary ({type(error).__name__}); put vocab.json from "
                "Hugging Face's openai-community/gpt2 in a folder, and give --tokenizer_from FOLDER"
            ) from error
        tokens = [encoding.decode_single_token_bytes(i) for i in range(encoding.n_vocab)]
        return Tokenizer("gpt2", tokens, _GPT2_PIECES)
    # The file writes each byte as a character, and those that do not print as 256, 257 and so on.
    unprintable = [byte for byte in range(256) if byte == 32 or not chr(byte).isprintable()]
    as_bytes = dict(enumerate(unprintable, start=256))
    try:
        ids = json.loads(path.read_bytes())
        tokens = [word.translate(as_bytes).encode("latin-1") for word in sorted(ids, key=ids.get)]
    except (ValueError, TypeError, AttributeError):
        tokens = []
    if hashlib.sha256(b"\n".join(tokens)).hexdigest() != _GPT2_SHA256:
        raise ValueError(f"{path} is damaged, or is not GPT-2's; take openai-community/gpt2's")
    return Tokenizer("gpt2", tokens, _GPT2_PIECES)
