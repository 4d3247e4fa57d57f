"""Tables that read well in a terminal and as Markdown, and tables for a spreadsheet."""

import csv
import io
import re
from collections.abc import Sequence
from typing import Any


def format_table(rows: Sequence[dict[str, str]]) -> str:
    """A column for each key, in order of appearance. A row that lacks a key shows a dash."""
    columns = list(dict.fromkeys(key for row in rows for key in row))
    lines = [columns, *([row.get(column, "-") for column in columns] for row in rows)]
    lines = [[escape(cell) for cell in line] for line in lines]
    widths = [max(3, *map(len, column)) for column in zip(*lines)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def escape(text: str) -> str:
    """Keep a user's name for an arm or a folder from being read as Markdown or terminal codes."""
    text = _printable(text)
    return re.sub(r"[\\|*`<\[$~&]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)


def _printable(text: str) -> str:
    return "".join(char if char.isprintable() else " " for char in text)


def format_csv(rows: Sequence[dict[str, Any]]) -> str:
    """Every row has the same keys. None gives an empty cell."""
    output = io.StringIO()
    # Text is always quoted, as some spreadsheets also start a new cell at a semicolon.
    writer = csv.writer(output, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(rows[0])
    writer.writerows(map(_csv_cell, row.values()) for row in rows)
    return output.getvalue()


def _csv_cell(value: Any) -> Any:
    """A spreadsheet would run a name such as =A1 as a formula. An apostrophe keeps it text."""
    if not isinstance(value, str):
        return value
    text = _printable(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def plus_minus(mean: float, margin: float | None, sign: str = "+") -> str:
    return f"{mean:{sign}.4f}" + ("" if margin is None else f" ± {margin:.4f}")
