"""How much of a scored text also trains. A model scores too well on text that it has seen.

A place counts if a passage, its line or its document is in the training text too.
"""

import io
from collections.abc import Iterable, Iterator

import numpy as np

_N_PLACES = 1000
_PASSAGE = 64  # bytes; shorter passages recur by chance
_SHORTEST_LINE = 30  # bytes; shorter lines, such as a speaker's name, recur by chance too
_REACH = 4 * _PASSAGE  # of a longer line or document, the passages are found
_END_OF_TEXT = b"\xff"  # once it is encoded


def overlap(scored: Iterable[str], train: Iterable[str]) -> float:
    """The share of `scored` that is in `train` word for word, judged at evenly spaced places."""
    buffer = io.BytesIO()
    buffer.writelines(map(_encoded, scored))
    text = buffer.getvalue()
    places = np.linspace(0, len(text) - 1, _N_PLACES, dtype=int).tolist()
    pieces_at_places = [_pieces_at(text, place) for place in places]
    wanted = set.union(*pieces_at_places)
    found = set[bytes]()
    for chunk in train:  # the few pieces that span two chunks are missed
        found |= wanted.intersection(_pieces_in(_encoded(chunk)))
    return float(np.mean([not found.isdisjoint(pieces) for pieces in pieces_at_places]))


def _pieces_in(text: bytes) -> Iterator[bytes]:
    yield from (text[n : n + _PASSAGE] for n in range(0, len(text), _PASSAGE))
    yield from map(bytes.strip, text.replace(_END_OF_TEXT, b"\n").split(b"\n"))
    yield from map(bytes.strip, text.split(_END_OF_TEXT))


def _pieces_at(text: bytes, place: int) -> set[bytes]:
    # If this place was copied, one of the training text's passages begins just after it.
    first = max(min(place, len(text) - 2 * _PASSAGE), 0)
    starts = range(first, min(first + _PASSAGE, len(text) - _PASSAGE + 1))
    pieces = {text[start : start + _PASSAGE] for start in starts}

    before = text[max(place - _REACH, 0) : place].rpartition(_END_OF_TEXT)[2]
    after, ending, _ = text[place : place + _REACH].partition(_END_OF_TEXT)
    if ending:
        pieces.add((before + after).strip())
    line = (before.rpartition(b"\n")[2] + after.partition(b"\n")[0]).strip()
    if len(line) >= _SHORTEST_LINE:
        pieces.add(line)
    return pieces


def _encoded(text: str) -> bytes:
    return text.encode(errors="surrogateescape")
