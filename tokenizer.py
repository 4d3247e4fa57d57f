"""Text <-> token ids, by characters or by byte-level BPE. Either way a token is some bytes."""

import io
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np
import regex
import sentencepiece
import tiktoken

# Merges stay inside these pieces. Every character matches, since tiktoken drops what does not, and
# every repeat is bounded, since a million spaces overflow its matcher. Checkpoints rely on it.
_PIECES = r" ?\p{L}{1,64}| ?\p{N}{1,3}| ?[^\s\p{L}\p{N}]{1,64}|\s{1,64}(?!\S)|\s"
_STAND_IN = 0x4E00  # SentencePiece reads letters, not bytes, so byte b is written as letter 4E00+b
_MOST_PIECES = 500_000  # these two bound the memory of training, by dropping the rarest pieces
_MOST_PIECE_BYTES = 4_000_000


@dataclass
class Tokenizer:
    kind: str  # "char" or "bpe"
    tokens: list[bytes]  # a token's id is its place in this list

    def encode(self, text: str) -> np.ndarray:
        if self.kind == "bpe":
            return np.array(self._bpe.encode_ordinary(text), dtype=np.int64)
        ids = self._id_of_code_point[np.frombuffer(text.encode("utf-32-le"), dtype="<u4")]
        if (ids < 0).any():
            raise ValueError(f"characters outside the vocabulary: {self.unknown(text)}")
        return ids

    def decode(self, ids: Iterable[int]) -> str:
        return b"".join(self.tokens[i] for i in ids).decode(errors="replace")

    def unknown(self, text: str) -> list[str]:
        """The characters of `text` that have no token. BPE has one for every byte."""
        if self.kind == "bpe":
            return []
        return sorted(char for char in set(text) if self._id_of_code_point[ord(char)] < 0)

    def measure(self, ids: np.ndarray) -> tuple[int, int]:
        """The characters and bytes that `ids` cover. A character counts at its first byte."""
        uses = np.bincount(ids, minlength=len(self.tokens))
        characters = [sum(byte >> 6 != 0b10 for byte in token) for token in self.tokens]
        return int(uses @ characters), int(uses @ [len(token) for token in self.tokens])

    def to_dict(self) -> dict[str, Any]:
        # Latin-1 writes each byte as one character, which makes any bytes fit in JSON.
        return {"kind": self.kind, "tokens": [token.decode("latin-1") for token in self.tokens]}

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Tokenizer":
        return cls(stored["kind"], [token.encode("latin-1") for token in stored["tokens"]])

    @cached_property
    def _id_of_code_point(self) -> np.ndarray:
        table = np.full(0x110000, -1, dtype=np.int64)
        table[[ord(token.decode()) for token in self.tokens]] = range(len(self.tokens))
        return table

    @cached_property
    def _bpe(self) -> tiktoken.Encoding:
        ranks = {token: rank for rank, token in enumerate(self.tokens)}
        return tiktoken.Encoding("bpe", pat_str=_PIECES, mergeable_ranks=ranks, special_tokens={})


def train_char(chunks: Iterable[str]) -> Tokenizer:
    characters: set[str] = set()
    for chunk in chunks:
        characters.update(chunk)
    return Tokenizer("char", [char.encode() for char in sorted(characters)])


def train_bpe(chunks: Iterable[str], vocab_size: int) -> Tokenizer:
    """The 256 bytes, then the merges that SentencePiece learns from the counts of the pieces."""
    counts: Counter[str] = Counter()
    for chunk in chunks:
        counts.update(regex.findall(_PIECES, chunk))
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
        raise ValueError(
            f"the training text has enough for {len(tokens)} tokens, not {vocab_size}; "
            "give more text or a smaller --vocab_size"
        )
    return Tokenizer("bpe", tokens[:vocab_size])
