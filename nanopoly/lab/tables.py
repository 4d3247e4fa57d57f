"""Tables that read well in a terminal and as Markdown."""

import re
from collections.abc import Sequence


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
    text = "".join(char if char.isprintable() else " " for char in text)
    return re.sub(r"[\\|*`<\[$~&]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)


def plus_minus(mean: float, margin: float | None, sign: str = "+") -> str:
    return f"{mean:{sign}.4f}" + ("" if margin is None else f" ± {margin:.4f}")
