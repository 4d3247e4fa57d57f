"""The text in each row of a CSV or TSV file."""

import csv
import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

from nanopoly.data.texts import NoText, open_text

_LONGEST_CELL = 100_000_000  # characters
_MOST_TITLE_LINES = 10  # a title and blank lines may stand above the header

# A program that quotes a cell encloses all of it, and doubles the quotes inside.
_INSIDE_QUOTES = r'(?:[^"]++|"")*+'
_CELL = rf'(?:"{_INSIDE_QUOTES}"|[^"\t]*+)'
_WELL_QUOTED_LINE = re.compile(rf"(?:{_CELL}\t)*+{_CELL}\n?")
_ENDS_INSIDE_QUOTES = re.compile(rf'(?:{_CELL}\t)*+"{_INSIDE_QUOTES}')


def read_table(path: Path, encoding: str, fields: list[str]) -> Iterator[str]:
    """For each row, the cells of the columns in `fields`, joined by newlines."""
    csv.field_size_limit(_LONGEST_CELL)
    with open_text(path, encoding) as file:
        top = [file.readline() for _ in range(_MOST_TITLE_LINES)]
        n_titles = next((n for n, line in enumerate(top) if _is_header(line, fields[0])), 0)
        header = top[n_titles]
        names = _column_names(header)
        delimiter = _delimiter(header)
        is_tsv = delimiter == "\t" and (len(names) > 1 or path.suffix.lower() == ".tsv")
        is_quoted = not is_tsv or _tsv_is_quoted(path, encoding, n_titles)
        rows = csv.reader(
            chain(top[n_titles:], file),
            delimiter=delimiter,
            quoting=csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE,
            skipinitialspace=f"{delimiter} " in header,
            strict=True,
        )
        try:
            names = [name.strip().lower() for name in next(rows)]  # a name may hold a line end
            if any(names.count(field.lower()) != 1 for field in fields):
                raise NoText(f"{path} needs one column for each --text_field, but has {names}")
            columns = [names.index(field.lower()) for field in fields]
            for row in rows:
                if "".join(row[len(names) :]).strip():
                    raise csv.Error("it has more cells than the header")
                if row:
                    cells = [row[column] for column in columns if column < len(row)]
                    yield "\n".join(cell for cell in cells if cell)
        except csv.Error as error:
            raise ValueError(
                f"cannot read line {n_titles + rows.line_num} of {path} ({error}); a cell that "
                f"holds {delimiter!r} or a quote must be in quotes, with its own quotes doubled"
            ) from error


def _is_header(line: str, field: str) -> bool:
    """A title has one cell, and a header has several, unless the field is the only column."""
    names = [name for name in _column_names(line) if name]
    return field.lower() in names or len(names) > 1


def _column_names(line: str) -> list[str]:
    cells = next(csv.reader([line], delimiter=_delimiter(line)))
    return [cell.strip().lower() for cell in cells]


def _delimiter(header: str) -> str:
    outside_quotes = re.sub('".*?"', "", header)
    return max("\t,;|", key=outside_quotes.count)


def _tsv_is_quoted(path: Path, encoding: str, n_titles: int) -> bool:
    """Whether quotes enclose cells, as from a spreadsheet, or are a part of the text.

    They are text if each line is a whole row, and some quote stands where no spreadsheet would
    put it within a row.
    """
    with open_text(path, encoding) as file:
        lines = islice(file, n_titles, None)
        header = next(lines, "")
        if '"' in header:
            return True
        n_tabs = header.count("\t")
        all_are_rows = True
        all_are_well_quoted = True
        is_inside_quotes = False  # at the end of the last line, if quotes do enclose cells
        was_row = True
        doubtful_line = None  # it may be a row, or the rest of a cell that began above
        for number, line in enumerate(lines, start=n_titles + 2):
            if not line.strip():
                continue
            is_row = line.rstrip().count("\t") <= n_tabs <= line.count("\t")
            all_are_rows = all_are_rows and is_row
            if is_inside_quotes and was_row and is_row:
                doubtful_line = doubtful_line or number
            was_row = is_row
            if '"' in line:
                if not _WELL_QUOTED_LINE.fullmatch(line):
                    all_are_well_quoted = False
                with_opening = '"' + line if is_inside_quotes else line
                is_inside_quotes = bool(_ENDS_INSIDE_QUOTES.fullmatch(with_opening))
    # With only one column, every line looks like a row, so that settles nothing.
    if doubtful_line and (n_tabs == 0 or not all_are_rows):
        raise ValueError(
            f"line {doubtful_line} of {path} could be a row, or the rest of a quoted cell; "
            "export the table as CSV or JSON Lines"
        )
    return all_are_well_quoted or not all_are_rows
