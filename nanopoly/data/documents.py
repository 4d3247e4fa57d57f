"""Documents that wait in a temporary file, so that only a few numbers for each are in memory."""

import codecs
import hashlib
import sys
import tempfile
from array import array
from collections.abc import Container, Iterable, Iterator
from pathlib import Path

import numpy as np

from nanopoly.data import texts
from nanopoly.data.tokenizer import END_OF_TEXT

_Decoder = codecs.getincrementaldecoder("utf-8")


class Documents:
    """Iterating gives their text, in chunks: shuffled, and with END_OF_TEXT after each.

    If they are `joined`, they are the files of one long text. Then they keep their order, and
    nothing comes between them.
    """

    def __init__(
        self, joined: bool = False, max_bytes: int | None = None, folder: Path | None = None
    ) -> None:
        self.joined = joined
        self.lengths = array("q")  # in characters
        self.keys = array("Q")  # copies have one key, whatever white space is around them
        self.bytes_left = max_bytes or sys.maxsize
        self._offsets = array("q", [0])  # document n is the bytes from offset n to offset n + 1
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115 (it goes with this object)

    def __len__(self) -> int:
        return len(self.lengths)

    def __iter__(self) -> Iterator[str]:
        for number in self.order():
            yield from self.text(number)

    @property
    def n_bytes(self) -> int:
        return self._offsets[-1]

    def add(self, chunks: Iterable[str], unwanted_keys: Container[int] = ()) -> str | None:
        """Store as much of one document as there is room for. If it is dropped, return why."""
        digest = _StrippedHash()
        bytes_left = self.bytes_left
        end = self._offsets[-1]
        length = 0
        for chunk in chunks:
            digest.update(chunk)  # all of it, so that a document that is cut short is still known
            data = chunk.encode(errors="surrogateescape")
            room = max(bytes_left, 0)
            bytes_left -= len(data)
            if len(data) > room:
                chunk = data[:room].decode(errors="ignore")  # back up to a whole character
                data = chunk.encode()
            end += self._file.write(data)
            length += len(chunk)

        key = digest.key()
        is_empty = digest.is_blank and not self.joined
        if is_empty or key in unwanted_keys:
            self._file.seek(self._offsets[-1])
            return "empty" if is_empty else "already in the validation or heldout split"
        self.bytes_left = bytes_left
        if length:
            self._offsets.append(end)
            self.lengths.append(length)
            self.keys.append(key)
        return None

    def shuffled(self, seed: int = 0) -> np.ndarray:
        """The documents' numbers in a random order. NumPy promises never to change it."""
        return np.random.RandomState(seed).permutation(len(self))

    def order(self, seed: int = 0) -> np.ndarray:
        """Documents are shuffled because a sorted list would teach the model its order."""
        return np.arange(len(self)) if self.joined else self.shuffled(seed)

    def text(self, number: int, start: int = 0, stop: int = sys.maxsize) -> Iterator[str]:
        """The characters of one document from `start` to `stop`, and then its ending."""
        first, end = self._offsets[number : number + 2]
        self._file.seek(first)
        decoder = _Decoder("surrogateescape")
        done = 0  # characters
        for offset in range(first, end, texts.CHUNK):
            chunk = decoder.decode(self._file.read(min(texts.CHUNK, end - offset)))
            yield chunk[max(start - done, 0) : stop - done]
            done += len(chunk)
            if done >= stop:
                break
        if not self.joined:
            yield END_OF_TEXT


class _StrippedHash:
    """A hash of text.strip(), for a text that comes in chunks."""

    def __init__(self) -> None:
        self.is_blank = True
        self._digest = hashlib.sha256()
        self._trailing_space = ""  # it counts only if more text follows

    def update(self, chunk: str) -> None:
        text = chunk.lstrip() if self.is_blank else self._trailing_space + chunk
        body = text.rstrip()
        self._trailing_space = text[len(body) :]
        if body:
            self.is_blank = False
            self._digest.update(body.encode(errors="surrogateescape"))

    def key(self) -> int:
        return int.from_bytes(self._digest.digest()[:8])
