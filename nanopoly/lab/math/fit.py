"""Fitting a decomposition to a ring's tensor by least squares. `math_search` builds on this."""

import time
from itertools import product
from typing import NamedTuple

import numpy as np

from nanopoly import math_shapes as shapes

EXACT = 1e-20  # a squared error below this is only rounding noise


class Fit(NamedTuple):
    """Where a numerical search ended."""

    error: float  # the sum of squared differences from the ring's tensor, which holds 2^k ones
    norm: float  # the square root of the sum of all squared coefficients
    factors: np.ndarray  # (k, rank, 4)

    @property
    def largest_term(self) -> float:
        """The norm of the largest term. In a border decomposition, huge terms nearly cancel."""
        factor_norms = np.linalg.norm(self.factors, axis=2)  # (k, rank)
        term_norms = factor_norms.prod(axis=0)
        return float(term_norms.max())


class Problem:
    """The equations that a decomposition must satisfy, one for each entry of the ring's tensor.

    The unknowns are one flat vector, and the decomposition's coefficients are `unknowns[slots]`.
    Usually each coefficient has an unknown of its own. If `orbits` is given, coefficients share
    unknowns so that rotating the ring leaves the decomposition unchanged. It then has `orbits`
    groups of k terms that are rotations of each other. Each remaining term is fixed under rotation,
    because it gives all k matrices the same weights.
    """

    def __init__(self, k: int, rank: int, orbits: int | None = None) -> None:
        entries = np.array(list(product(range(4), repeat=k)))  # (4^k, k)
        # vectors[i, r] numbers the vector of 4 unknowns with which term r weighs matrix i.
        if orbits is None:
            vectors = np.arange(k * rank).reshape(k, rank)
            copies: np.ndarray = np.ones(len(entries))
        else:
            vectors = _symmetric_vectors(k, rank, orbits)
            # Entries that are rotations of each other now give the same equation. To save time we
            # keep one of them, and weight it by the number of entries that it stands for.
            representatives = [_smallest_rotation(entry) for entry in entries]
            entries, copies = np.unique(representatives, axis=0, return_counts=True)

        self.slots = 4 * vectors[:, :, None] + np.arange(4)  # (k, rank, 4)
        self.uses = np.bincount(self.slots.ravel())  # how many coefficients each unknown fills
        # reads[i, e, r] is the unknown that factor i of term r contributes to equation e.
        self.reads = np.stack([self.slots[i].T[entries[:, i]] for i in range(k)])
        self.weight = np.sqrt(copies)
        self.target = shapes.ring_tensor(k)[tuple(entries.T)]

    def residual(self, unknowns: np.ndarray) -> np.ndarray:
        """By how much each equation is missed."""
        factors = unknowns[self.reads]  # (k, equations, rank)
        terms = factors.prod(axis=0)
        return self.weight * (terms.sum(axis=1) - self.target)

    def jacobian(self, unknowns: np.ndarray) -> np.ndarray:
        """The residual's derivatives, of shape (equations, unknowns)."""
        factors = unknowns[self.reads]  # (k, equations, rank)
        k, equation_count, _ = factors.shape
        unknown_count = len(unknowns)
        # A term's derivative with respect to one factor is the product of its other factors.
        derivatives = np.stack([np.delete(factors, i, axis=0).prod(axis=0) for i in range(k)])
        # An unknown can appear several times in one equation, and bincount adds up its derivatives.
        positions = np.arange(equation_count)[:, None] * unknown_count + self.reads
        flat = np.bincount(positions.ravel(), derivatives.ravel(), equation_count * unknown_count)
        return self.weight[:, None] * flat.reshape(equation_count, unknown_count)

    def squared_error(self, unknowns: np.ndarray) -> float:
        return float(np.sum(self.residual(unknowns) ** 2))

    def fit(self, unknowns: np.ndarray) -> Fit:
        """The decomposition that these unknowns stand for, with its error and its norm."""
        factors = unknowns[self.slots]
        norm = float(np.linalg.norm(factors))
        return Fit(self.squared_error(unknowns), norm, factors)


def _symmetric_vectors(k: int, rank: int, orbits: int) -> np.ndarray:
    """Number the vectors of a rotation-symmetric decomposition, in an array of shape (k, rank)."""
    corner, term = np.indices((k, rank))
    # The k terms of an orbit share k vectors, and each term moves them one corner further round.
    first_in_orbit = term - term % k
    rotated = first_in_orbit + (term + corner) % k
    # A fixed term has one vector, which it uses at every corner.
    is_in_orbit = term < k * orbits
    return np.where(is_in_orbit, rotated, term)


def _smallest_rotation(entry: np.ndarray) -> tuple[int, ...]:
    return min(tuple(np.roll(entry, shift)) for shift in range(len(entry)))


def descend(
    problem: Problem,
    unknowns: np.ndarray,
    *,
    penalty: float,
    steps: int,
    deadline: float,
    least_gain: float = 1e-7,
) -> np.ndarray:
    """Minimise squared error + penalty · norm² by Levenberg–Marquardt (damped Gauss–Newton).

    It stops early once a nearly undamped step lowers that loss by less than the share `least_gain`.
    """
    penalties = penalty * problem.uses  # a shared unknown is penalised once for each use

    def loss_at(point: np.ndarray) -> float:
        return float(problem.squared_error(point) + penalties @ point**2)

    loss = loss_at(unknowns)
    damping = 1.0
    for _ in range(steps):
        if time.monotonic() > deadline:
            break
        jacobian = problem.jacobian(unknowns)
        curvature = jacobian.T @ jacobian
        gradient = jacobian.T @ problem.residual(unknowns) + penalties * unknowns

        # More damping gives a shorter step, so raise it until the step lowers the loss.
        while True:
            damped_curvature = curvature + np.diag(penalties + damping)
            trial = unknowns - np.linalg.solve(damped_curvature, gradient)
            trial_loss = loss_at(trial)
            if trial_loss < loss:
                break
            damping *= 4
            if damping > 1e8:  # not even a tiny step helps, so this is a minimum
                return unknowns

        has_stalled = trial_loss > loss * (1 - least_gain) and damping < 1e-2
        unknowns = trial
        loss = trial_loss
        damping = max(damping / 3, 1e-10)
        if has_stalled or loss < EXACT * 1e-6:
            break
    return unknowns
