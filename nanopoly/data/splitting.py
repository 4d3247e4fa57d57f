"""Choosing the validation split, and the order in which a split that is scored is written.

A long document gives its last tenth. Any other stays whole, and validates if its hash is divisible
by ten. So its split depends on its own text alone, and other documents cannot move it.
"""

import codecs
import hashlib
import random
import re
import sys
import tempfile
from array import array
from collections.abc import Container, Iterable, Iterator
from pathlib import Path

import numpy as np

from nanopoly.configurator import Config
from nanopoly.data import plain_text
from nanopoly.data.plain_text import Splits
from nanopoly.data.tokenizer import END_OF_TEXT

# 10,000 characters and the rest of their line: far more than a small model's context, and far less
# than a run scores.
_PASSAGE = re.compile(r"(?s).{1,10000}[^\n]{0,10000}\n?" + f"{END_OF_TEXT}?")
_Decoder = codecs.getincrementaldecoder("utf-8")


class Documents:
    """Documents in a temporary file, so that only a few numbers for each are in memory.

    Iterating gives their text, in chunks: shuffled, and with END_OF_TEXT after each.
    `joined` ones are the files of one long text, so they keep their order and have no ending.
    """

    def __init__(
        self, joined: bool = False, max_bytes: int | None = None, folder: Path | None = None
    ) -> None:
        self.joined = joined
        self.lengths = array("q")  # in characters
        self.keys = array("Q")  # copies have one key, whatever their white space
        self.bytes_left = max_bytes or sys.maxsize
        self.offsets = array("q", [0])  # document n is the bytes from offset n to offset n + 1
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115 (it goes with this object)

    def __len__(self) -> int:
        return len(self.lengths)

    def __iter__(self) -> Iterator[str]:
        for number in self.order():
            yield from self.text(number)

    def add(self, chunks: Iterable[str], unwanted_keys: Container[int] = ()) -> str | None:
        """Store as much of one document as there is room for. If it is dropped, return why."""
        digest = hashlib.sha256()
        is_blank = True
        bytes_left = self.bytes_left
        end = self.offsets[-1]
        length = 0
        for chunk in chunks:
            # All of it is hashed, so that a document that is cut short is still known.
            digest.update("".join(chunk.split()).encode(errors="surrogateescape"))
            is_blank = is_blank and not chunk.strip()
            data = chunk.encode(errors="surrogateescape")
            room = max(bytes_left, 0)
            bytes_left -= len(data)
            if len(data) > room:
                chunk = data[:room].decode(errors="ignore")  # back up to a whole character
                data = chunk.encode()
            end += self._file.write(data)
            length += len(chunk)

        key = int.from_bytes(digest.digest()[:8])
        is_empty = is_blank and not self.joined
        if is_empty or key in unwanted_keys:
            self._file.seek(self.offsets[-1])
            return "empty" if is_empty else "already in the validation or heldout split"
        self.bytes_left = bytes_left
        if length:
            self.offsets.append(end)
            self.lengths.append(length)
            self.keys.append(key)
        return None

    def order(self) -> np.ndarray:
        """Documents are shuffled because a sorted list would teach the model its order."""
        if self.joined:
            return np.arange(len(self))
        return np.random.RandomState(0).permutation(len(self))  # NumPy promises never to change it

    def text(self, number: int, start: int = 0, stop: int = sys.maxsize) -> Iterator[str]:
        """The characters of one document from `start` to `stop`, and then its ending."""
        first, end = self.offsets[number : number + 2]
        self._file.seek(first)
        decoder = _Decoder("surrogateescape")
        done = 0  # characters
        for offset in range(first, end, plain_text.CHUNK):
            chunk = decoder.decode(self._file.read(min(plain_text.CHUNK, end - offset)))
            yield chunk[max(start - done, 0) : stop - done]
            done += len(chunk)
            if done >= stop:
                break
        if not self.joined:
            yield END_OF_TEXT


def hold_out_a_tenth(text: Iterable[str], scratch_folder: Path) -> Splits:
    """The "train" and "val" splits of some Documents, or of one long text."""
    if isinstance(text, Documents):
        documents = text
    else:
        documents = Documents(joined=True, folder=scratch_folder)
        documents.add(text)
    cuts = _cuts(documents)

    def training() -> Iterator[str]:
        for number in documents.order():
            if cuts[number] > 0:
                yield from documents.text(number, stop=int(cuts[number]))

    return {"train": training(), "val": in_fair_order(documents, cuts)}


def _cuts(documents: Documents) -> np.ndarray:
    """For each document, how many of its characters train. The rest of it validates."""
    lengths = np.asarray(documents.lengths)
    last_tenths = lengths * 9 // 10
    validates = np.asarray(documents.keys) % 10 == 0
    whole_or_nothing = np.where(validates, 0, lengths)
    # If too little validates, as among few documents, shorter ones count as long. Growing the
    # collection undoes that, which moves text into training but never out of it.
    for longest_whole, least_validation in [(10_000, 1000), (1000, 1)]:  # characters
        cuts = np.where(lengths > longest_whole, last_tenths, whole_or_nothing)
        if cuts.any() and (lengths - cuts).sum() >= least_validation:
            return cuts
    return last_tenths


def in_fair_order(documents: Documents, cuts: np.ndarray | None = None) -> Iterator[str]:
    """Each document from its cut onwards, so that the beginning is a fair sample of the whole.

    That matters because a run scores only the beginning of a large split.
    """
    if cuts is None:
        cuts = np.zeros(len(documents), int)
    order = documents.order()
    is_scored = cuts < documents.lengths
    numbers = order[is_scored[order]]
    pieces = (documents.text(number, start=int(cuts[number])) for number in numbers)
    if len(numbers) == 1:
        return next(pieces)
    return _interleave("".join(piece) for piece in pieces)


def _interleave(pieces: Iterable[str]) -> Iterator[str]:
    """Cut the pieces into passages, and spread each piece's passages evenly over the whole text."""
    rng = random.Random(0)
    passages = Documents(joined=True)
    places = array("d")  # from 0, the beginning of the text, to 1, its end
    for piece in pieces:
        shift = rng.random()  # so that every passage is as likely as any other to come early
        for passage in _PASSAGE.finditer(piece):
            passages.add([passage[0]])
            places.append((passage.start() / len(piece) + shift) % 1)
    if passages.offsets[-1] <= Config.eval_tokens:  # all of it is scored, in any kind of token
        yield from passages
        return
    for number in np.argsort(places, kind="stable"):
        yield from passages.text(number)
