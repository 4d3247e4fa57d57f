"""Asking a SAT solver whether a ring has a decomposition modulo 2, that is, over GF(2).

Modulo 2 every coefficient is one bit, multiplying is AND, and adding is XOR. A solver's variables
are the numbers 1, 2, 3, ..., and −a means "not a". A clause is a list of those, of which at least
one must be true.
"""

import random
import time
from collections.abc import Iterator
from functools import cache, reduce
from itertools import count, pairwise

import numpy as np

from nanopoly import math_shapes as shapes

Clause = list[int]


def solve(k: int, rank: int, deadline: float, seed: int) -> tuple[str, list[np.ndarray] | None]:
    """Return ("found", the factors), ("refuted", None) or ("timed out", None)."""
    try:
        import pysolvers
        from pysat.solvers import Solver
    except ImportError:
        raise ValueError("the SAT search needs python-sat; pip install python-sat") from None

    coefficients = np.arange(1, k * rank * 4 + 1).reshape(k, rank, 4)  # a variable for each
    unused_variables = count(coefficients.size + 1)
    clauses = _ring_clauses(coefficients, unused_variables)
    clauses += _order_clauses(coefficients, unused_variables)
    # The solver is deterministic, so the seed acts through the order of the clauses.
    random.Random(seed).shuffle(clauses)

    with Solver(name="cadical195", bootstrap_with=clauses) as solver:
        # This solver cannot be interrupted, so it gets a little work at a time until the deadline.
        while time.monotonic() < deadline:
            solver.conf_budget(2_000)
            try:
                is_satisfiable = solver.solve_limited()  # None means that it needs more time
            except pysolvers.error:  # this is how python-sat reports Ctrl-C
                raise KeyboardInterrupt from None
            if is_satisfiable is None:
                continue
            if not is_satisfiable:
                return "refuted", None
            is_true = np.isin(coefficients, solver.get_model())
            return "found", list(is_true.astype(np.int64))
    return "timed out", None


def _ring_clauses(coefficients: np.ndarray, unused_variables: Iterator[int]) -> list[Clause]:
    """Require that the terms add up to the ring's tensor at each of its entries."""
    k = len(coefficients)
    clauses: list[Clause] = []

    @cache  # entries that begin with the same indices can share their partial products
    def multiply(a: int, b: int) -> int:
        """Return a new variable that must equal a AND b."""
        out = next(unused_variables)
        clauses.extend([[-out, a], [-out, b], [out, -a, -b]])
        return out

    def add(a: int, b: int) -> int:
        """Return a new variable that must equal a XOR b."""
        out = next(unused_variables)
        clauses.extend([[-out, a, b], [-out, -a, -b], [out, -a, b], [out, a, -b]])
        return out

    for entry, wanted in np.ndenumerate(shapes.ring_tensor(k)):
        factors = coefficients[range(k), :, entry].T  # (rank, k)
        terms = [reduce(multiply, term_factors) for term_factors in factors.tolist()]
        total = reduce(add, terms)
        clauses.append([total if wanted else -total])
    return clauses


def _order_clauses(coefficients: np.ndarray, unused_variables: Iterator[int]) -> list[Clause]:
    """Require that the terms are sorted, or a refutation would have to try every order of them."""
    terms = np.hstack(list(coefficients))  # (rank, 4k)
    clauses = []
    for earlier, later in pairwise(terms.tolist()):
        tied = next(unused_variables)  # true as long as the two terms have had the same bits
        clauses.append([tied])
        for a, b in zip(earlier, later):
            still_tied = next(unused_variables)
            clauses.append([-tied, a, -b])  # in a tie, the later term may not have the larger bit
            clauses.append([-tied, -a, -b, still_tied])  # two ones continue the tie
            clauses.append([-tied, a, b, still_tied])  # two zeros continue the tie
            tied = still_tied
    return clauses
