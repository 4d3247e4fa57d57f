"""Searches for short ways to compute trace(A₁A₂···A_k) of 2 × 2 matrices.

A decomposition is k arrays of shape (rank, 4), as `math_shapes.ring_decomposition` returns. The
numerical searches fit one by least squares, and the SAT search asks for one that is exact modulo 2.
Every search is seeded, and stops after `seconds`.

A fit's error means little without its norm. An error near 0 at a modest norm is a decomposition.
An error that falls only while the norm grows hints at a border decomposition, which is exact only
in a limit. Such a hint proves nothing.
"""

import time
from collections.abc import Callable

import numpy as np

from nanopoly import math_shapes as shapes
from nanopoly.lab.math import sat
from nanopoly.lab.math.fit import EXACT, Fit, Problem, descend

# For k = 7 the Jacobian would have 16,384 × 3,528 entries, and every step would take seconds.
MAX_SEARCH_RING = 5

# These penalties on the squared norm are applied one after another. A first penalty above 1e-3
# would hide the pentagon's best fits, because they need large coefficients.
_RESTART_PENALTIES = (1e-3, 1e-4)
_PROBE_PENALTIES = (1e-5, 1e-6, 1e-7, 1e-8, 1e-9, 1e-10, 1e-11, 1e-12)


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
    """Fit `rank` terms from random initial values, and return the fits with the best one first.

    Giving `orbits` makes this the rotation-symmetric search, which has k times fewer unknowns. An
    orbit is k terms that are rotations of each other. Strassen's 7 terms are 2 orbits and 1 fixed
    term. The pentagon's promising fit of 30 terms is 5 orbits and 5 fixed terms.
    """
    check_search(k, rank, orbits)
    problem = Problem(k, rank, orbits)
    rng = np.random.default_rng(seed)

    def initialise(attempt: int) -> np.ndarray:
        return rng.normal(0, 0.4, len(problem.uses))

    return _restarts(problem, initialise, tries, seconds)


def drop_one_restarts(k: int, *, tries: int = 100, seconds: float = 10, seed: int = 0) -> list[Fit]:
    """Remove one term from the best known decomposition, and fit the others to make up for it."""
    check_search(k)
    known = np.array(shapes.ring_decomposition(k))  # (k, rank, 4)
    rank = known.shape[1]
    rng = np.random.default_rng(seed)
    terms_to_drop = rng.permutation(rank)

    def initialise(attempt: int) -> np.ndarray:
        dropped = terms_to_drop[attempt % rank]
        kept = np.delete(known, dropped, axis=1).ravel()
        # The exact values can be a saddle point, which the descent needs some noise to leave.
        return kept + rng.normal(0, 0.05, len(kept))

    return _restarts(Problem(k, rank - 1), initialise, tries, seconds)


def _restarts(
    problem: Problem, initialise: Callable[[int], np.ndarray], tries: int, seconds: float
) -> list[Fit]:
    """Fit again and again until one fit is exact, and return the fits with the best one first."""
    deadline = time.monotonic() + seconds
    fits = []
    for attempt in range(tries):
        fit = _fit_once(problem, initialise(attempt), deadline)
        fits.append(fit)
        if fit.error < EXACT or time.monotonic() > deadline:
            break
    return sorted(fits, key=lambda fit: fit.error)


def _fit_once(problem: Problem, unknowns: np.ndarray, deadline: float) -> Fit:
    """Descend under a falling penalty, which steers towards fits with small coefficients."""
    for penalty in _RESTART_PENALTIES:
        unknowns = descend(problem, unknowns, penalty=penalty, steps=100, deadline=deadline)

    # A fit can become exact only once the penalty is gone. But an inexact fit's norm then grows
    # without limit, so these last steps are kept only if they succeed.
    unpenalised = descend(problem, unknowns, penalty=0.0, steps=15, deadline=deadline)
    if problem.squared_error(unpenalised) < EXACT:
        return problem.fit(unpenalised)
    return problem.fit(unknowns)


def border_probe(
    fit: Fit, *, orbits: int | None = None, steps: int = 300, seconds: float = 10
) -> list[Fit]:
    """Let a fit's coefficients grow, by cutting the penalty on their norm tenfold at each stage.

    Returns the given fit, followed by the fit after each stage. Near a border decomposition the
    error keeps falling as a power of the norm, but at an ordinary local minimum neither changes.
    To keep a fit's symmetry, pass the `orbits` that it was found with.
    """
    k, rank, _ = fit.factors.shape
    check_search(k, rank, orbits)
    problem = Problem(k, rank, orbits)
    unknowns = np.zeros(len(problem.uses))
    unknowns[problem.slots] = fit.factors
    # Reading the factors back fails if two coefficients that must share an unknown differ.
    if not np.array_equal(unknowns[problem.slots], fit.factors):
        raise ValueError(f"this fit does not consist of {orbits} orbits and fixed terms")

    deadline = time.monotonic() + seconds
    path = [fit]
    for penalty in _PROBE_PENALTIES:
        # The valley towards a border decomposition is so narrow that even tiny gains must count.
        unknowns = descend(
            problem, unknowns, penalty=penalty, steps=steps, deadline=deadline, least_gain=1e-12
        )
        path.append(problem.fit(unknowns))
        if time.monotonic() > deadline:
            break
    return path


def sat_search(
    k: int, rank: int, *, seconds: float = 10, seed: int = 0
) -> tuple[str, list[np.ndarray] | None]:
    """Ask a SAT solver for a decomposition modulo 2 with at most `rank` terms.

    Returns ("found", the factors), ("refuted", None) or ("timed out", None).
    """
    check_search(k, rank)
    deadline = time.monotonic() + seconds
    return sat.solve(k, rank, deadline, seed)
