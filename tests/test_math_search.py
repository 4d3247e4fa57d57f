"""The searches: they find Strassen, they do not find the impossible, and they stop."""

import json
import sys
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest

import math_shapes as shapes
from nanopoly.lab import math_search as searches
from nanopoly.lab.math import fit as math_fit


def squared_error(factors):
    terms = factors[0]
    for factor in factors[1:]:
        terms = (terms[:, :, None] * factor[:, None, :]).reshape(len(factor), -1)
    return ((terms.sum(axis=0) - shapes.ring_tensor(len(factors)).ravel()) ** 2).sum()


@pytest.mark.parametrize("orbits", [None, 2])
def test_strassen_is_rediscovered_from_nothing(orbits):
    best, again = (searches.random_restarts(3, 7, orbits=orbits, seconds=60)[0] for _ in "12")
    assert best.factors.shape == (3, 7, 4) and best.norm < 10
    assert squared_error(best.factors) < 1e-20
    assert np.array_equal(best.factors, again.factors)


@pytest.mark.parametrize("k, rank, orbits", [(3, 5, None), (3, 7, 1), (5, 12, 2)])
def test_error_and_jacobian_against_the_full_tensor(k, rank, orbits):
    problem = math_fit.Problem(k, rank, orbits)
    rng = np.random.default_rng(0)
    unknowns, direction = rng.normal(0, 0.5, (2, len(problem.uses)))
    fit = problem.fit(unknowns)
    assert fit.error == pytest.approx(squared_error(fit.factors))
    ahead, behind = (problem.residual(unknowns + step * direction) for step in (1e-6, -1e-6))
    slope = (ahead - behind) / 2e-6
    np.testing.assert_allclose(problem.jacobian(unknowns) @ direction, slope, atol=1e-6)


def test_strassen_less_one_term_stalls_at_error_one():
    best = searches.drop_one_restarts(3, tries=7, seconds=60)[0]
    assert best.factors.shape == (3, 6, 4)
    assert best.error == pytest.approx(1, abs=1e-3)
    last = searches.border_probe(best, steps=50, seconds=60)[-1]
    assert last.error == pytest.approx(1, abs=1e-3)


@pytest.mark.slow
def test_the_recorded_pentagon_fit_has_its_error_in_exact_arithmetic():
    record = json.loads((Path(__file__).parents[1] / "results/math_pentagon.json").read_text())
    factors, last = np.array(record["factors"]), record["path"][-1]
    assert factors.shape == (5, 30, 4)
    exact = squared_error(np.vectorize(Fraction, otypes=[object])(factors))
    assert float(exact) == pytest.approx(last["error"], rel=1e-3)
    assert np.linalg.norm(factors) == pytest.approx(last["norm"])


@pytest.mark.slow
def test_the_probe_lowers_the_error_of_the_pentagons_30_terms():
    best = searches.random_restarts(5, 30, orbits=5, tries=6, seconds=120)[0]
    path = searches.border_probe(best, orbits=5, steps=40, seconds=120)
    assert path[-1].error < path[0].error / 2 < 0.05 and path[-1].norm > path[0].norm


def test_searches_stop_at_their_deadline():
    assert len(searches.random_restarts(5, 30, tries=10**6, seconds=1e-9)) == 1
    start = searches.random_restarts(3, 6, tries=1)[0]
    assert len(searches.border_probe(start, steps=10**9, seconds=1e-9)) == 2


@pytest.mark.slow
def test_sat_finds_seven_and_refutes_six():
    pytest.importorskip("pysat")
    answer, factors = searches.sat_search(3, 7, seconds=600)
    assert answer == "found" and np.shape(factors) == (3, 7, 4)
    assert shapes.is_ring_decomposition(factors, mod2=True)
    assert searches.sat_search(3, 6, seconds=600) == ("refuted", None)
    assert searches.sat_search(4, 15, seconds=1e-9) == ("timed out", None)


def test_sat_names_the_missing_package(monkeypatch):
    monkeypatch.setitem(sys.modules, "pysat.solvers", None)
    with pytest.raises(ValueError, match="pip install python-sat"):
        searches.sat_search(3, 7)


@pytest.mark.parametrize(
    "options",
    [
        dict(k=7),
        dict(rank=0),
        dict(rank=9),
        dict(orbits=3),
        dict(k=4, orbits=1),
    ],
)
def test_bad_searches_are_refused(options):
    with pytest.raises(ValueError):
        searches.random_restarts(**dict(k=3, rank=7) | options)
