"""Text to token ids and back, by characters or by byte-level BPE. Either way a token is bytes."""

import codecs
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
import regex
import tiktoken

# Marks the end of a document in a string. No text holds it: it is how Python's "surrogateescape"
# writes the byte FF, which UTF-8 never uses. Its token stands for no bytes.
END_OF_TEXT = "\udcff"

# BPE first cuts text into pieces, such as words, and merges bytes only inside a piece. Every
# character must match, since tiktoken drops what does not. Every repeat is bounded, since a million
# spaces would overflow its matcher.
_NOT_WORDS = r"| ?\p{N}{1,3}| ?[^\s\p{L}\p{N}]{1,64}|\s{1,64}(?!\S)|\s"
PIECES = r" ?\p{L}[\p{L}\p{M}\u200c\u200d]{0,63}" + _NOT_WORDS  # a word keeps its marks and joiners
_FORMAT_1_PIECES = r" ?\p{L}{1,64}" + _NOT_WORDS
_LONGEST_PIECE = 4_000_000  # characters; text with no space for longer than this is cut anyway

MARKER = "<|endoftext|>"  # how files write the end of a document, and the last of GPT-2's tokens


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
        """The characters of `text` that have no token."""
        if self.kind == "char":
            return sorted(char for char in set(text) if self._id_of_code_point[ord(char)] < 0)
        # BPE has a token for every byte, so only the end of a document can lack one.
        if self.end_of_text is None and END_OF_TEXT in text:
            return [END_OF_TEXT]
        return []

    def measure(self, ids: np.ndarray) -> tuple[int, int]:
        """The characters and bytes that `ids` cover. A character counts at its first byte."""
        uses = np.bincount(ids, minlength=len(self.tokens))
        n_characters, n_bytes = uses @ self._sizes
        return int(n_characters), int(n_bytes)

    def extended(self, chunks: Iterable[str]) -> "Tokenizer":
        """With a new token for whatever in the text has none. The old tokens keep their ids."""
        missing = {char for chunk in chunks for char in self.unknown(chunk)}
        tokens = self.tokens + [char.encode() for char in sorted(missing - {END_OF_TEXT})]
        if END_OF_TEXT not in missing:
            return replace(self, tokens=tokens)
        if self.kind == "gpt2":  # its last id is meant for ending documents, so we take that one
            tokens = tokens[:-1]
        return replace(self, tokens=[*tokens, b""], end_of_text=len(tokens))

    def encode_chunks(self, chunks: Iterable[str]) -> Iterator[np.ndarray]:
        """The ids of a long text, encoded on all cores."""
        # Characters can be cut anywhere. Format 1's BPE, which has no pattern, ends a piece there.
        texts = whole_pieces(chunks) if self.pattern else iter(chunks)
        n_cores = os.cpu_count() or 1
        with ThreadPoolExecutor(n_cores) as pool:
            while True:
                batch = list(islice(texts, n_cores))  # the pool would read all the text at once
                if not batch:
                    return
                yield from pool.map(self.encode, batch)

    def decode_chunks(self, chunks: Iterable[np.ndarray]) -> Iterator[str]:
        """The text of a long run of ids, with END_OF_TEXT after each document."""
        spellings = [token or b"\xff" for token in self.tokens]
        decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        for ids in chunks:
            data = b"".join([spellings[i] for i in ids.tolist()])
            documents = [decoder.decode(part) for part in data.split(b"\xff")]
            yield END_OF_TEXT.join(documents)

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
        if self.end_of_text is not None:
            return self._encode_around(text, END_OF_TEXT, self.end_of_text)
        if END_OF_TEXT in text:
            raise ValueError("this tokenizer has no end-of-text token")
        if self.kind == "gpt2":
            return self._encode_around(text, MARKER, len(self.tokens) - 1)
        return self._bpe.encode_ordinary(text)

    def _encode_around(self, text: str, marker: str, marker_id: int) -> list[int]:
        first, *others = text.split(marker)
        ids = self._bpe.encode_ordinary(first)
        for part in others:
            ids.append(marker_id)
            ids += self._bpe.encode_ordinary(part)
        return ids

    @cached_property
    def _sizes(self) -> np.ndarray:
        """(vocabulary, 2): how many characters begin in each token, and how many bytes it has."""
        sizes = []
        for token in self.tokens:
            # In UTF-8, a byte whose top bits are 10 continues a character. Any other begins one.
            n_characters = sum(byte >> 6 != 0b10 for byte in token)
            sizes.append((n_characters, len(token)))
        return np.array(sizes)

    @cached_property
    def _id_of_code_point(self) -> np.ndarray:
        """For every character of Unicode, its id, or -1 if it has no token."""
        table = np.full(0x110000, -1, dtype=np.int64)
        for token_id, token in enumerate(self.tokens):
            character = token.decode() or END_OF_TEXT
            table[ord(character)] = token_id
        return table

    @cached_property
    def _bpe(self) -> tiktoken.Encoding:
        ranks = {token: rank for rank, token in enumerate(self.tokens)}
        pattern = self.pattern or _FORMAT_1_PIECES
        return tiktoken.Encoding("bpe", pat_str=pattern, mergeable_ranks=ranks, special_tokens={})


def whole_pieces(chunks: Iterable[str]) -> Iterator[str]:
    """The same text, cut only where a piece must end: before a space, or after a document."""
    rest = ""
    for chunk in chunks:
        last_end = regex.search(rf"(?r)\S(?=\s)|{END_OF_TEXT}", chunk)  # (?r) searches backwards
        cut = last_end.end() if last_end else 0
        if last_end or len(rest) > _LONGEST_PIECE:
            yield rest + chunk[:cut]
            rest = ""
        rest += chunk[cut:]
    yield rest
