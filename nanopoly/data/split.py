"""Choosing the validation split, and the order in which a split that is scored is written.

The rule: about a tenth of the text validates, and it does not also train. A long document gives its
last tenth. The other documents stay whole, and are drawn at random until they make up a tenth of
their text. Copies of a document all go the same way.

A document is long if it is the only one, or if it has over a twentieth of the text and over 1,000
characters. Kept whole, such a document would swamp the validation split, or be missing from it.
"""

import random
import re
from array import array
from collections.abc import Iterable, Iterator
from itertools import pairwise
from pathlib import Path

import numpy as np

from nanopoly.configurator import ROW_FILES, Config
from nanopoly.data.documents import Documents
from nanopoly.data.folders import total_size
from nanopoly.data.texts import Splits, open_text
from nanopoly.data.tokenizer import END_OF_TEXT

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
