"""Pointwise mutual information of adjacent tokens: how far above chance b follows a.

    PMI(a, b) = log₂( P(a, b) / (P(a, ·) P(·, b)) )

The TriPLU paper breaks the loss down by it, to ask whether products help where tokens go together.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

# The TriPLU paper gives no edges for its bins. Ours put a fifth of the training pairs in each.
_N_BINS = 5


@dataclass
class PMITable:
    pairs: np.ndarray  # (n,) sorted; the pair (a, b) is written a · 2³² + b
    counts: np.ndarray  # (n,)
    pmi: np.ndarray  # (n,) in bits
    edges: np.ndarray  # (bins - 1,) the PMI at which each later bin starts

    def bins(self, tokens: np.ndarray) -> np.ndarray:
        """The bin of each adjacent pair in `tokens`, or -1 for a pair that training never saw."""
        pairs = _adjacent_pairs(tokens)
        place = np.searchsorted(self.pairs, pairs).clip(max=len(self.pairs) - 1)
        bins = np.searchsorted(self.edges, self.pmi[place], side="right")
        return np.where(self.pairs[place] == pairs, bins, -1)


def _adjacent_pairs(tokens: np.ndarray) -> np.ndarray:
    wide = tokens.astype(np.int64)  # a pair would not fit in the 16 bits that ids are stored in
    return wide[:-1] << 32 | wide[1:]


def count_pmi(chunks: Iterable[np.ndarray]) -> PMITable:
    """The table of one run of token ids, which may arrive in several chunks."""
    pairs = np.zeros(0, np.int64)
    counts = np.zeros(0, np.int64)
    tokens = np.zeros(0, np.int64)
    for chunk in chunks:
        tokens = np.concatenate([tokens[-1:], chunk])  # one pair spans the two chunks
        new_pairs, new_counts = np.unique(_adjacent_pairs(tokens), return_counts=True)
        # Merge the two tables: a pair that is in both gets the sum of its counts.
        pairs, place = np.unique(np.concatenate([pairs, new_pairs]), return_inverse=True)
        counts = np.bincount(place, np.concatenate([counts, new_counts])).astype(np.int64)

    first = pairs >> 32
    second = pairs & 0xFFFFFFFF
    p_pair = counts / counts.sum()  # P(a, b)
    p_first = np.bincount(first, p_pair)[first]  # P(a, ·)
    p_second = np.bincount(second, p_pair)[second]  # P(·, b)
    pmi = np.log2(p_pair / (p_first * p_second))

    shares = np.arange(1, _N_BINS) / _N_BINS
    edges = np.quantile(pmi, shares, weights=counts, method="inverted_cdf")
    return PMITable(pairs, counts, pmi, edges)
