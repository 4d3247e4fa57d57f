"""Choosing the validation split, and the order in which a split that is scored is written.

The rule: about a tenth of the text validates, and it does not also train. A long document gives its
last tenth. The other documents stay whole, and are drawn at random until they make up a tenth of
their text. Copies of a document all go the same way.

A document is long if it is the only one, or if it has over a twentieth of the text and over 1,000
characters. Kept whole, such a document would swamp the validation split, or be missing from it.
"""

import codecs
import hashlib
import random
import re
import sys
import tempfile
from array import array
from collections.abc import Container, Iterable, Iterator
from itertools import pairwise
from pathlib import Path

import numpy as np

from nanopoly.configurator import ROW_FILES, Config
from nanopoly.data import plain_text
from nanopoly.data.choosing_files import total_size
from nanopoly.data.plain_text import Splits, open_text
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
        for offset in range(first, end, plain_text.CHUNK):
            chunk = decoder.decode(self._file.read(min(plain_text.CHUNK, end - offset)))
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


_LARGE_SHARE = 1 / 20
_LONGEST_UNCUT = 1000  # characters; the last tenth of a name or a sentence is no sample of anything

# 10,000 characters and the rest of their line: far more than a small model's context, and far less
# than a run scores.
_PASSAGE = re.compile(r"(?s).{1,10000}[^\n]{0,10000}\n?" + f"{END_OF_TEXT}?")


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
    if len(documents) <= 1:
        return last_tenths

    # Copies form a group, which the first of them stands for.
    _, firsts, group_of = np.unique(documents.keys, return_index=True, return_inverse=True)
    sizes = np.bincount(group_of, lengths + 1)  # (groups,) with one token for each ending
    total = sizes.sum()
    is_large = lengths[firsts] + 1 > total * _LARGE_SHARE
    is_cut = is_large & (lengths[firsts] > _LONGEST_UNCUT)
    if len(firsts) == 1 and not is_cut.any():
        raise ValueError("all the documents are equal, but validation needs another")

    # A thousand copies of "ok" could fill the validation split, which is a tenth of the total.
    is_repeated = np.bincount(group_of) > 1
    would_swamp = is_large | (is_repeated & (sizes > total / 10 * _LARGE_SHARE))

    # The whole groups stand in a random queue, whose front trains. Those that would swamp the
    # validation split go to the front.
    shuffled = documents.shuffled()
    queue = group_of[shuffled[np.isin(shuffled, firsts)]]
    queue = queue[~is_cut[queue]]
    priorities = np.where(would_swamp[queue], sizes[queue], 0)
    queue = queue[np.argsort(-priorities, kind="stable")]

    running_total = np.cumsum(np.insert(sizes[queue], 0, 0))
    n_training = np.abs(running_total - running_total[-1] * 9 // 10).argmin()
    if not is_cut.any():
        n_training = min(n_training, len(queue) - 1)  # something has to validate
    trains = np.isin(group_of, queue[:n_training])
    whole_or_nothing = np.where(trains, lengths, 0)
    return np.where(is_cut[group_of], last_tenths, whole_or_nothing)


def in_fair_order(documents: Documents, cuts: np.ndarray | None = None) -> Iterator[str]:
    """Each document from its cut onwards, so that the beginning is a fair sample of the whole.

    That matters because a run scores only the beginning of a large split.
    """
    if cuts is None:
        cuts = np.zeros(len(documents), int)
    # The shuffle that chose these documents would put their copies first, so this is another.
    order = documents.order(seed=1)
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
    if passages.n_bytes <= Config.eval_tokens:  # all of it is scored, in any kind of token
        yield from passages
        return
    for number in np.argsort(places, kind="stable"):
        yield from passages.text(number)


def refuse_sorted_lists(files: list[Path], encoding: str) -> None:
    """The last tenth of a sorted list is no fair sample, and the rest teaches the alphabet."""
    files = [file for file in files if file.is_file()]  # a pipe can be read only once
    largest = max(files, key=lambda file: file.stat().st_size, default=None)
    if largest is None or not _is_sorted_list(largest, encoding):
        return
    lists = [file for file in files if _is_sorted_list(file, encoding)]
    if total_size(lists) > total_size(files) / 2:
        raise ValueError(
            f"{largest} is a sorted list, so as one text it would teach its order; "
            "add --line_documents, which shuffles the lines"
        )


def _is_sorted_list(file: Path, encoding: str) -> bool:
    """Whether it begins with many short lines, nearly all in alphabetical order or the reverse."""
    if file.suffix.lower() in ROW_FILES:
        return False
    with open_text(file, encoding) as text:
        beginning = text.read(100_000)
    lines = [line.strip().casefold() for line in beginning.splitlines() if line.strip()]
    if len(set(lines)) < 100:
        return False
    mean_length = sum(map(len, lines)) / len(lines)
    share_rising = np.mean([a < b for a, b in pairwise(lines) if a != b])
    return mean_length <= 30 and not 0.1 <= share_rising <= 0.9
