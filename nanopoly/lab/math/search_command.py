"""`python math_shapes.py ring --search NAME`: run one search, print it, and save its record."""

import argparse
import json
import time
from collections.abc import Sequence
from pathlib import Path

from nanopoly import math_shapes as shapes
from nanopoly.lab import math_search as searches
from nanopoly.lab.math import pictures
from nanopoly.lab.math.fit import EXACT, Fit
from nanopoly.lab.math.printing import format_value, print_fact, print_table

Record = dict[str, object]


def run_search(args: argparse.Namespace) -> None:
    k = 3 if args.k is None else args.k
    searches.check_search(k)
    rank = _default_rank(args.search, k) if args.rank is None else args.rank
    seconds = args.seconds or 20

    began = time.monotonic()
    if args.search == "sat":
        findings = _run_sat(k, rank, seconds, args.seed)
        restarts_timed_out = False
    else:
        findings, restarts_timed_out = _run_least_squares(args, k, rank, seconds)
    elapsed = time.monotonic() - began
    if restarts_timed_out or elapsed > seconds:
        print(f"The search ran out of time. Its limit was {seconds:g} s, which --seconds raises.")

    record: Record = dict(search=args.search, k=k, rank=rank, seed=args.seed)
    record.update(findings)
    record["seconds"] = round(elapsed, 1)
    if args.save:
        _save(record, args.save)
    if args.plot:
        pictures.search(record, args.plot)


def _default_rank(search: str, k: int) -> int:
    if search == "drop-one":
        best_known = len(shapes.ring_decomposition(k)[0])
        return best_known - 1
    return 2**k - 1


def _run_least_squares(
    args: argparse.Namespace, k: int, rank: int, seconds: float
) -> tuple[Record, bool]:
    """Run the restarts, and then the border probe unless a restart was exact.

    Returns the findings, and whether the restarts ran out of time.
    """
    orbits = args.orbits
    if args.search == "symmetric" and orbits is None:
        orbits = rank // k
    tries = args.tries or 100
    steps = args.steps or 300

    # The restarts may take half of the time. The probe gets the other half, and what they leave.
    half_time = seconds / 2
    began = time.monotonic()
    if args.search == "drop-one":
        fits = searches.drop_one_restarts(k, tries=tries, seconds=half_time, seed=args.seed)
    else:
        fits = searches.random_restarts(
            k, rank, orbits=orbits, tries=tries, seconds=half_time, seed=args.seed
        )
    restart_time = time.monotonic() - began
    search = f"the {args.search} search for k = {k} and {rank} terms"
    title = f"The best fits of {search} (restarts: {len(fits)})"
    _print_fits(title, fits[:5])

    best = fits[0]
    if best.error < EXACT:
        path = [best]
        print_fact("numerical", f"Found {rank} terms that are exact, apart from rounding errors.")
    else:
        probe_time = max(seconds - restart_time, half_time)
        path = searches.border_probe(best, orbits=orbits, steps=steps, seconds=probe_time)
        _print_fits("Border probe: each row cuts the penalty on the norm tenfold", path)
        print_fact(
            "numerical",
            "No exact fit was found. That proves nothing, whether the error fell or not.",
        )

    findings: Record = dict(
        orbits=orbits,
        steps=steps,
        restart_errors=[float(f"{fit.error:.4g}") for fit in fits],
        path=[dict(error=fit.error, norm=fit.norm, largest_term=fit.largest_term) for fit in path],
        factors=path[-1].factors.tolist(),
    )
    return findings, restart_time > half_time


def _print_fits(title: str, fits: Sequence[Fit]) -> None:
    rows = [[fit.error, fit.norm, fit.largest_term] for fit in fits]
    print_table("numerical", title, ["squared error", "coefficient norm", "largest term"], rows)


def _run_sat(k: int, rank: int, seconds: float, seed: int) -> Record:
    answer, factors = searches.sat_search(k, rank, seconds=seconds, seed=seed)
    wanted = f"at most {rank} terms for k = {k}, modulo 2"
    if factors is not None:
        is_verified = format_value(shapes.is_ring_decomposition(factors, mod2=True))
        print_fact(
            "proved", f"Found {wanted}. Multiplied out, they equal the trace: {is_verified}."
        )
        return dict(answer=answer, factors=[factor.tolist() for factor in factors])
    if answer == "refuted":
        print_fact("proved", f"The solver reports that there is no decomposition with {wanted}.")
    else:
        print_fact("no result", f"The solver timed out while looking for {wanted}.")
    return dict(answer=answer, factors=None)


def _save(record: Record, path: Path) -> None:
    """Write JSON with one line for each key. Indenting it would give every number its own line."""
    lines = [f" {json.dumps(key)}: {json.dumps(value)}" for key, value in record.items()]
    body = ",\n".join(lines)
    path.write_text("{\n" + body + "\n}\n", encoding="utf-8")
