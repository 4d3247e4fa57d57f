"""How much of a scored text also trains. A model scores too well on text that it has seen."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from nanopoly.data import plain_text

_N_PLACES = 1000
_PASSAGE = 64  # bytes; shorter passages recur by chance
_SHORT = 4 * _PASSAGE  # a document with fewer bytes than this is also looked for as a whole
_END_OF_TEXT = b"\xff"  # as the files hold it


def overlap(scored: Path, train: Path) -> float:
    """The share of `scored` that is in `train` word for word, judged at evenly spaced places."""
    text = scored.read_bytes()
    places = np.linspace(0, len(text) - 1, _N_PLACES, dtype=int).tolist()
    in_passage = _in_copied_passage(text, places, train)
    in_document = _in_copied_document(text, places, train)
    return float(np.logical_or(in_passage, in_document).mean())


def _in_copied_passage(text: bytes, places: list[int], train: Path) -> list[bool]:
    """`train` is cut into passages. If a place was copied, one of them begins just after it."""
    candidates = []
    for place in places:
        first = max(min(place, len(text) - 2 * _PASSAGE), 0)
        candidates.append({text[n : n + _PASSAGE] for n in range(first, first + _PASSAGE)})
    found = set.union(*candidates).intersection(_blocks(train, _PASSAGE))
    return [not found.isdisjoint(passages) for passages in candidates]


def _in_copied_document(text: bytes, places: list[int], train: Path) -> list[bool]:
    """Whether each place is in a short document with the same words as one that trains."""
    documents = [_short_document_at(text, place) for place in places]
    wanted = set(documents) - {None}
    found = wanted.intersection(_short_documents(train)) if wanted else set()
    return [document in found for document in documents]


def _short_document_at(text: bytes, place: int) -> str | None:
    end = text.find(_END_OF_TEXT, place, place + _SHORT)
    if end < 0:
        return None
    before = text[max(end - _SHORT, 0) : end]
    document = before.rpartition(_END_OF_TEXT)[2]
    return _words(document) if len(document) < _SHORT else None


def _short_documents(path: Path) -> Iterator[str]:
    unfinished = b""
    for block in _blocks(path, plain_text.CHUNK):
        # To know that a document is too long, its first bytes are enough.
        *documents, unfinished = (unfinished[:_SHORT] + block).split(_END_OF_TEXT)
        for document in documents:
            if len(document) < _SHORT:
                yield _words(document)


def _words(document: bytes) -> str:
    return " ".join(document.decode(errors="replace").split())


def _blocks(path: Path, size: int) -> Iterator[bytes]:
    with open(path, "rb") as file:
        yield from iter(partial(file.read, size), b"")
