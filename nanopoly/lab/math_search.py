"""Searches for short ways to compute trace(A₁A₂···A_k) of 2 × 2 matrices.

A decomposition is k arrays of shape (rank, 4), as `math_shapes.ring_decomposition` returns. The
numerical searches fit one to the ring tensor by least squares; the SAT search asks for an exact one
over GF(2). All are seeded and stop after `seconds`.

Read a fit's error beside its norm. An error near 0 at a modest norm is a decomposition. An error
that falls only while the norm grows hints at an approximate (border) one, and proves nothing.
"""

import random
import time
from collections.abc import Callable, Iterator
from functools import cache, reduce
from itertools import count, pairwise, product
from typing import NamedTuple

import numpy as np

from nanopoly import math_shapes as shapes

MAX_SEARCH_RING = 5  # the heptagon's Jacobian has 16,384 × 3,528 entries: seconds for every step
EXACT = 1e-20  # a squared error below this is rounding noise

# Penalties on the squared norm, relaxed in turn. Starting above 1e-3 hides the pentagon's best
# fits, which need large coefficients.
_SETTLE = (1e-3, 1e-4)
_PROBE = (1e-5, 1e-6, 1e-7, 1e-8, 1e-9, 1e-10, 1e-11, 1e-12)


class Fit(NamedTuple):
    """Where a numerical search ended."""

    error: float  # the sum of squared differences from the ring tensor, which has 2^k ones
    norm: float  # the root of the sum of all squared coefficients
    factors: np.ndarray  # (k, rank, 4)

    @property
    def largest_term(self) -> float:
        """The norm of the largest product; in a border decomposition huge terms nearly cancel."""
        return float(np.linalg.norm(self.factors, axis=2).prod(axis=0).max())


class _Problem:
    """Least squares for a decomposition whose coefficients are `unknowns[slots]`.

    With `orbits` given, the decomposition is unchanged by turning the ring: it has `orbits` free
    terms, each with its k − 1 rotations, and the remaining terms repeat one vector k times.
    """

    def __init__(self, k: int, rank: int, orbits: int | None = None) -> None:
        entries = np.array(list(product(range(4), repeat=k)))  # (4^k, k)
        if orbits is None:
            vectors = np.arange(k * rank).reshape(k, rank)
            copies = np.ones(len(entries))
        else:
            corner, term = np.indices((k, rank))
            turned = term - term % k + (term + corner) % k
            vectors = np.where(term < k * orbits, turned, term)
            # Entries that are rotations of each other give the same equation: keep one, weighted.
            first = [min(tuple(np.roll(entry, t)) for t in range(k)) for entry in entries]
            entries, copies = np.unique(first, axis=0, return_counts=True)
        self.slots = 4 * vectors[:, :, None] + np.arange(4)  # (k, rank, 4)
        self.uses = np.bincount(self.slots.ravel())  # how many coefficients each unknown fills
        # The unknown that corner i of term r contributes to equation e: (k, equations, rank).
        self.reads = np.stack([self.slots[i].T[entries[:, i]] for i in range(k)])
        self.weight = np.sqrt(copies)
        self.target = shapes.ring_tensor(k)[tuple(entries.T)]

    def residual(self, unknowns: np.ndarray) -> np.ndarray:
        return self.weight * (unknowns[self.reads].prod(axis=0).sum(axis=1) - self.target)

    def jacobian(self, unknowns: np.ndarray) -> np.ndarray:
        values = unknowns[self.reads]
        # A product's derivative by one factor is the product of the others.
        others = np.stack([np.delete(values, i, axis=0).prod(axis=0) for i in range(len(values))])
        rows, columns = len(self.target), len(unknowns)
        cells = np.arange(rows)[:, None] * columns + self.reads
        summed = np.bincount(cells.ravel(), others.ravel(), rows * columns)
        return self.weight[:, None] * summed.reshape(rows, columns)

    def fit(self, unknowns: np.ndarray) -> Fit:
        factors = unknowns[self.slots]
        error = float(np.sum(self.residual(unknowns) ** 2))
        return Fit(error, float(np.linalg.norm(factors)), factors)


def _descend(
    problem: _Problem,
    unknowns: np.ndarray,
    penalty: float,
    steps: int,
    deadline: float,
    least_gain: float = 1e-7,
) -> np.ndarray:
    """Minimise error + penalty · norm² by Levenberg–Marquardt (Gauss–Newton with damping).

    Stops early once a nearly undamped step gains less than the share `least_gain`.
    """
    ridge = penalty * problem.uses

    def loss(x: np.ndarray) -> float:
        return float(np.sum(problem.residual(x) ** 2) + ridge @ x**2)

    current, damping = loss(unknowns), 1.0
    for _ in range(steps):
        if time.monotonic() > deadline:
            break
        jacobian = problem.jacobian(unknowns)
        curvature = jacobian.T @ jacobian
        gradient = jacobian.T @ problem.residual(unknowns) + ridge * unknowns
        while True:
            trial = unknowns - np.linalg.solve(curvature + np.diag(ridge + damping), gradient)
            if (lower := loss(trial)) < current:
                break
            damping *= 4
            if damping > 1e8:  # not even a tiny step helps
                return unknowns
        stalled = lower > current * (1 - least_gain) and damping < 1e-2
        unknowns, current, damping = trial, lower, max(damping / 3, 1e-10)
        if stalled or current < EXACT * 1e-6:
            break
    return unknowns


def _settle(problem: _Problem, unknowns: np.ndarray, deadline: float) -> Fit:
    """Descend under a fading penalty, which steers towards fits with small coefficients."""
    for penalty in _SETTLE:
        unknowns = _descend(problem, unknowns, penalty, 100, deadline)
    # Drop the penalty only to finish an exact fit; elsewhere the norm would run away.
    polished = problem.fit(_descend(problem, unknowns, 0.0, 15, deadline))
    return polished if polished.error < EXACT else problem.fit(unknowns)


def _restarts(problem: _Problem, start: Callable, tries: int, seconds: float) -> list[Fit]:
    """Settle from start(0), start(1), ... until a fit is exact; return the fits, best first."""
    deadline = time.monotonic() + seconds
    fits: list[Fit] = []
    for attempt in range(tries):
        fits.append(_settle(problem, start(attempt), deadline))
        if fits[-1].error < EXACT or time.monotonic() > deadline:
            break
    return sorted(fits, key=lambda fit: fit.error)


def check_search(k: int, rank: int = 1, orbits: int | None = None) -> None:
    if not 3 <= k <= MAX_SEARCH_RING:
        raise ValueError(f"the searches take rings of 3 to {MAX_SEARCH_RING} matrices, not {k}")
    if not 1 <= rank <= 2**k:
        raise ValueError(f"the rank must be from 1 to the naive {2**k}, not {rank}")
    if orbits is not None and k % 2 == 0:
        raise ValueError("the symmetric search is for odd rings; even ones have no shortcut")
    if orbits is not None and not 0 <= orbits <= rank // k:
        raise ValueError(f"{rank} terms hold 0 to {rank // k} orbits of {k}, not {orbits}")


def random_restarts(
    k: int,
    rank: int,
    *,
    orbits: int | None = None,
    tries: int = 100,
    seconds: float = 10,
    seed: int = 0,
) -> list[Fit]:
    """Fit `rank` terms from random starts; return the fits, best first.

    Giving `orbits` makes this the rotation-symmetric search, with k times fewer unknowns.
    Strassen's 7 terms are 2 orbits of 3 and 1 fixed term; the pentagon's lead is 5 of 5 and 5.
    """
    check_search(k, rank, orbits)
    problem, rng = _Problem(k, rank, orbits), np.random.default_rng(seed)
    return _restarts(problem, lambda _: rng.normal(0, 0.4, len(problem.uses)), tries, seconds)


def drop_one_restarts(k: int, *, tries: int = 100, seconds: float = 10, seed: int = 0) -> list[Fit]:
    """Remove one term from the best known decomposition, and let the others try to cover for it."""
    check_search(k)
    known, rng = np.array(shapes.ring_decomposition(k)), np.random.default_rng(seed)
    rank = known.shape[1]
    order = rng.permutation(rank)

    def start(attempt: int) -> np.ndarray:
        kept = np.delete(known, order[attempt % rank], axis=1).ravel()
        return kept + rng.normal(0, 0.05, len(kept))  # the exact point can be a saddle

    return _restarts(_Problem(k, rank - 1), start, tries, seconds)


def border_probe(
    fit: Fit, *, orbits: int | None = None, steps: int = 300, seconds: float = 10
) -> list[Fit]:
    """Let a fit's coefficients grow; return it, then a fit for each tenfold cut of the penalty.

    Near a border decomposition the error keeps falling as a power of the norm. At an ordinary local
    minimum both stand still. Pass the `orbits` that the fit was found with to keep its symmetry.
    """
    k, rank, _ = fit.factors.shape
    check_search(k, rank, orbits)
    problem = _Problem(k, rank, orbits)
    unknowns = np.zeros(len(problem.uses))
    unknowns[problem.slots] = fit.factors
    if not np.array_equal(unknowns[problem.slots], fit.factors):
        raise ValueError(f"this fit does not consist of {orbits} orbits and fixed terms")
    deadline, path = time.monotonic() + seconds, [fit]
    for penalty in _PROBE:
        # The valley towards a border decomposition is so narrow that tiny gains must count.
        unknowns = _descend(problem, unknowns, penalty, steps, deadline, least_gain=1e-12)
        path.append(problem.fit(unknowns))
        if time.monotonic() > deadline:
            break
    return path


def sat_search(
    k: int, rank: int, *, seconds: float = 10, seed: int = 0
) -> tuple[str, list[np.ndarray] | None]:
    """Ask a SAT solver for a decomposition over GF(2) with at most `rank` terms.

    Returns ("found", the factors), ("refuted", None) or ("timed out", None).
    """
    check_search(k, rank)
    deadline = time.monotonic() + seconds
    try:
        import pysolvers
        from pysat.solvers import Solver
    except ImportError:
        raise ValueError("the SAT search needs python-sat; pip install python-sat") from None
    bits = np.arange(1, k * rank * 4 + 1).reshape(k, rank, 4)  # a variable for each coefficient
    fresh = count(bits.size + 1)
    clauses = [*_ring_clauses(bits, fresh), *_order_clauses(bits, fresh)]
    random.Random(seed).shuffle(clauses)  # the solver is deterministic; clause order is its seed
    with Solver(name="cadical195", bootstrap_with=clauses) as solver:
        answer = None
        while answer is None and time.monotonic() < deadline:
            solver.conf_budget(2_000)  # CaDiCaL cannot be interrupted, so it works in short shifts
            try:
                answer = solver.solve_limited()
            except pysolvers.error:  # how python-sat reports Ctrl-C
                raise KeyboardInterrupt from None
        if answer:
            return "found", list(np.isin(bits, solver.get_model()).astype(np.int64))
    return "timed out" if answer is None else "refuted", None


def _ring_clauses(bits: np.ndarray, fresh: Iterator[int]) -> list[list[int]]:
    """For each entry of the tensor: the XOR over terms of the AND over corners equals it."""
    k, rank, _ = bits.shape
    clauses: list[list[int]] = []

    @cache  # entries that begin alike share their partial products
    def both(a: int, b: int) -> int:
        out = next(fresh)
        clauses.extend([[-out, a], [-out, b], [out, -a, -b]])
        return out

    def differ(a: int, b: int) -> int:
        out = next(fresh)
        clauses.extend([[-out, a, b], [-out, -a, -b], [out, -a, b], [out, a, -b]])
        return out

    for entry, wanted in np.ndenumerate(shapes.ring_tensor(k)):
        terms = bits[range(k), :, entry].T.tolist()  # (rank, k)
        parity = reduce(differ, [reduce(both, term) for term in terms])
        clauses.append([parity if wanted else -parity])
    return clauses


def _order_clauses(bits: np.ndarray, fresh: Iterator[int]) -> list[list[int]]:
    """Keep the terms in dictionary order, or a refutation would go through all rank! orders."""
    clauses = []
    for earlier, later in pairwise(np.hstack(list(bits)).tolist()):
        tied = next(fresh)  # true while the two terms agree
        clauses.append([tied])
        for a, b in zip(earlier, later):
            still = next(fresh)
            clauses += [[-tied, a, -b], [-tied, -a, -b, still], [-tied, a, b, still]]
            tied = still
    return clauses
