"""How the mathematics commands print a result.

Every result carries a status, which says how far to trust it:

    proved      It was computed here in exact arithmetic.
    numerical   It rests on floating point, or on a random sample.
    cited       It is someone else's theorem, and was not checked here.
    no result   The question is past a limit of time or size.
"""

from collections.abc import Iterable, Sequence
from fractions import Fraction

from nanopoly.lab.tables import format_table


def print_fact(status: str, text: str) -> None:
    print(f"[{status}] {text}\n", flush=True)


def print_table(
    status: str, title: str, header: Sequence[str], rows: Iterable[Sequence[object]]
) -> None:
    columns = _cells(header)
    table = format_table([dict(zip(columns, _cells(row))) for row in rows])
    print_fact(status, f"{title}\n{table}")


def _cells(row: Sequence[object]) -> list[str]:
    # A Markdown table would escape the bars of |P|, so a similar character stands in for them.
    return [format_value(value).replace("|", "∣") for value in row]


def format_value(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, Fraction) and value.denominator > 10**6:  # too many digits to read
        return f"≈{float(value):.6g}"
    if isinstance(value, float):
        return f"{value:.4g}"
    return str(value)
