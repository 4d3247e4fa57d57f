"""Choosing the validation split, for a text that comes without one.

The rule: about a tenth of the text validates, it is drawn from all the files, and it does not also
train. A long document gives its last tenth. The other documents stay whole, and a tenth of their
text is drawn at random. Copies of a document all go the same way.

A document is long if it is the only one, or if it has over a twentieth of the text and over 1,000
characters. Kept whole, such a document would swamp the validation split, or be missing from it.
"""

from collections.abc import Iterable, Iterator
from itertools import pairwise
from pathlib import Path

import numpy as np

from nanopoly.configurator import ROW_FILES
from nanopoly.documents import Documents
from nanopoly.folders import total_size
from nanopoly.texts import Splits, open_text

_LARGE_SHARE = 1 / 20
_LONGEST_UNCUT = 1000  # characters; the last tenth of a name or a sentence is no sample of anything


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

    def validation() -> Iterator[str]:
        for number in documents.order():
            if cuts[number] < documents.lengths[number]:
                yield from documents.text(number, start=int(cuts[number]))

    return {"train": training(), "val": validation()}


def _cuts(documents: Documents) -> np.ndarray:
    """For each document, how many of its characters train. The rest of it validates."""
    lengths = np.asarray(documents.lengths)
    last_tenths = lengths * 9 // 10
    if len(documents) <= 1:
        return last_tenths

    # Copies form a group, which the first of them stands for.
    _, firsts, group_of = np.unique(documents.keys, return_index=True, return_inverse=True)
    sizes = np.bincount(group_of, lengths + 1)  # (groups,) with one token for each ending
    is_large = sizes > sizes.sum() * _LARGE_SHARE
    is_cut = is_large & (lengths[firsts] > _LONGEST_UNCUT)
    if len(firsts) == 1 and not is_cut.any():
        raise ValueError("all the documents are equal, but validation needs another")

    # The whole groups stand in a random queue, whose front trains. Large ones go to the front, or
    # a thousand copies of "ok" could fill the validation split.
    shuffled = documents.shuffled()
    queue = group_of[shuffled[np.isin(shuffled, firsts)]]
    queue = queue[~is_cut[queue]]
    priorities = np.where(is_large[queue], sizes[queue], 0)
    queue = queue[np.argsort(-priorities, kind="stable")]

    running_total = np.cumsum(np.insert(sizes[queue], 0, 0))
    n_training = np.abs(running_total - running_total[-1] * 9 // 10).argmin()
    if not is_cut.any():
        n_training = min(n_training, len(queue) - 1)  # something has to validate
    trains = np.isin(group_of, queue[:n_training])
    whole_or_nothing = np.where(trains, lengths, 0)
    return np.where(is_cut[group_of], last_tenths, whole_or_nothing)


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
