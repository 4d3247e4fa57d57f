"""The text in each row of a table or of a JSON file."""

import csv
import json
import re
from collections import Counter
from collections.abc import Iterator
from functools import partial
from itertools import chain, groupby, islice
from operator import itemgetter
from pathlib import Path
from typing import Any, TextIO

from nanopoly.data.plain_text import NoText, open_text

# ---- CSV and TSV ----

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


# ---- JSON and JSON Lines ----

_MOST_AT_ONCE = 100_000_000  # characters of one JSON value, which cannot be read in parts
_HALF_A_CHARACTER = re.compile("[\ud800-\udfff]")
_MOST_EXAMPLES = 100  # the rows, and the items of a list, from which advice is drawn
_NUMBER_OR_UUID = re.compile(r"\d+|[0-9a-fA-F-]{32,}")
_parse = json.JSONDecoder(strict=False).decode  # it lets a string hold a raw tab or line end

_Object = dict[str, Any]
_Rows = Iterator[tuple[str, list[Any]]]  # where each row is, and the values in its fields


class JsonRows:
    """Reads the same fields from several files, and remembers those that no row has had."""

    def __init__(self, encoding: str, fields: list[str]) -> None:
        self.encoding = encoding
        self.fields = fields
        self.unseen_fields = fields
        self._examples: list[_Object] = []  # the first objects, for as long as a field is unseen
        self._file_has_a_field = False  # these two are about the file that is being read
        self._file_examples: list[_Object] = []

    def read(self, path: Path) -> Iterator[str]:
        """For each row, the texts in its fields, joined by newlines."""
        self._file_has_a_field = False
        self._file_examples = []
        with open_text(path, self.encoding) as file:
            try:
                yield from _texts(self._rows(file, path))
            except RecursionError:
                raise ValueError(f"{path} is nested too deeply; flatten its rows") from None
        if self._file_examples and not self._file_has_a_field:
            cause = f"{path} has no {self.fields[0]!r} in any row"
            raise NoText(f"{cause}; {_advice(self._file_examples)}")

    def require_every_field(self) -> None:
        """A row may lack a field, but a field that every row lacks is a mistake."""
        if self._examples and self.unseen_fields:
            cause = f"no row has text in {self.unseen_fields[0]!r}"
            raise ValueError(f"{cause}; {_advice(self._examples)}")

    def _rows(self, file: TextIO, path: Path) -> _Rows:
        values = _top_values(file, path, self.fields)
        first_two = list(islice(values, 2))
        if len(first_two) != 1:  # JSON Lines
            for line, row in chain(first_two, values):
                yield f"line {line} of {path}", self._values(row)
            return
        line, value = first_two[0]
        if isinstance(value, list):
            for number, row in enumerate(value, start=1):
                yield f"row {number} of {path}", self._values(row)
        elif isinstance(value, dict) and path.suffix.lower() == ".json":
            self._note_fields(value)
            rows, fields = _unwrap(value, self.fields)
            for number, row in enumerate(rows, start=1):
                yield f"row {number} of {path}", _reach(row, fields)
        else:
            yield f"line {line} of {path}", self._values(value)

    def _values(self, row: Any) -> list[Any]:
        """A row is an object, or a bare string, or a list of those."""
        values = []
        for item in row if isinstance(row, list) else [row]:
            if isinstance(item, dict):
                self._note_fields(item)
                values += _reach(item, self.fields)
            elif item is not None:
                self._file_has_a_field = True
                values.append(item)
        return values

    def _note_fields(self, row: _Object) -> None:
        """Keep track of the fields that have been met, and of examples in case some never are."""
        if not row:
            return
        if not self._file_has_a_field:
            self._file_has_a_field = any(_first_step(row, field)[0] in row for field in self.fields)
            if len(self._file_examples) < _MOST_EXAMPLES:
                self._file_examples.append(row)
        if self.unseen_fields:
            self.unseen_fields = [field for field in self.unseen_fields if not _reach(row, [field])]
        if self.unseen_fields and len(self._examples) < _MOST_EXAMPLES:
            self._examples.append(row)


def _top_values(file: TextIO, path: Path, fields: list[str]) -> Iterator[tuple[int, Any]]:
    """The value on each line, or else the one value of the whole file, with its line's number."""
    is_first = True
    keys = [f'"{field.partition(".")[0]}"' for field in fields]
    has_key = False
    lines = iter(partial(file.readline, _MOST_AT_ONCE + 1), "")
    for number, text in enumerate(lines, start=1):
        if text.isspace():
            continue
        if is_first and not _is_whole_value(text):
            text += file.read(_MOST_AT_ONCE)
        is_first = False
        if len(text) > _MOST_AT_ONCE:
            cause = f"the value at line {number} of {path} has over {_MOST_AT_ONCE:,} characters"
            raise ValueError(f"{cause}; use JSON Lines, with a whole object on each line")
        has_key = has_key or any(key in text for key in keys)
        try:
            value = _parse(text)
        except json.JSONDecodeError as error:
            bad_line = number + text.rstrip().count("\n", 0, error.pos)
            cause = f"line {bad_line} of {path} is not valid JSON"
            message = f"{cause}; give a whole object on each line, or one array of objects"
            if not has_key and not any(key in line for line in lines for key in keys):
                raise NoText(message) from error  # such as a settings file with comments
            raise ValueError(message) from error
        del text  # it may be large, and is not needed while the rows are read
        yield number, value


def _is_whole_value(line: str) -> bool:
    try:
        json.loads(line, strict=False, object_pairs_hook=len)  # the hook keeps no object in memory
    except json.JSONDecodeError:
        return False
    return True


def _reach(value: Any, fields: list[str]) -> list[Any]:
    """What lies at the end of each field, below `value`. An empty field has reached its end.

    Fields that share a list take each of its items together: role, content, role, content.
    """
    found = []
    if isinstance(value, list):
        for item in value:
            found += _reach(item, fields)
    elif isinstance(value, dict):
        steps = [_first_step(value, field) for field in fields]
        for key, shared in groupby(steps, key=itemgetter(0)):
            if key in value:
                found += _reach(_unformatted(key, value[key]), [rest for _, rest in shared])
    elif "" in fields:
        found.append(value)
    return found


def _unformatted(key: str, value: Any) -> Any:
    """Join a text that Telegram wrote in pieces: ["see ", {"type": "bold", "text": "this"}]."""
    if key not in ("text", "text_entities") or not isinstance(value, list):
        return value
    objects = [piece for piece in value if not isinstance(piece, str)]
    if not objects or not all(map(_is_formatted_piece, objects)):
        return value
    text = "".join(_reach(value, [""]))
    return text if key == "text" else {"text": text}  # since that field is text_entities.text


def _is_formatted_piece(piece: Any) -> bool:
    return isinstance(piece, dict) and "type" in piece and isinstance(piece.get("text"), str)


def _first_step(value: _Object, field: str) -> tuple[str, str]:
    """The key that a field takes in this object, and the rest of the field."""
    if not field:  # a field that ends at an object means that object's text
        return "text", ""
    if field in value:  # a key may itself hold dots
        return field, ""
    key, _, rest = field.partition(".")
    return key, rest


def _unwrap(whole: _Object, fields: list[str]) -> tuple[list[Any], list[str]]:
    """The rows of a file that is one object, and the fields that lead on from each row.

    If all the fields lead into one list, as data.text does in {"data": [...]}, that holds the rows.
    """
    value: Any = whole
    rests = fields
    while isinstance(value, dict):
        steps = [_first_step(value, rest) for rest in rests]
        keys = {key for key, _ in steps}
        if len(keys) > 1:
            break
        value = value.get(keys.pop())
        rests = [rest for _, rest in steps]
    if isinstance(value, list):
        return value, rests
    return [whole], fields


def _texts(rows: _Rows) -> Iterator[str]:
    """Each row's values, as one text."""
    for where, values in rows:
        for value in values:
            if not isinstance(value, str | None):
                cause = f"{where} has {type(value).__name__}, not text"
                message = f"{cause}; a row needs a string in its --text_field"
                later_values = chain.from_iterable(later for _, later in rows)
                if any(isinstance(later, str) for later in later_values):
                    raise ValueError(message)  # since a folder must not skip this file
                raise NoText(message)
        text = "\n".join(value for value in values if value)
        half = _HALF_A_CHARACTER.search(text)
        if half:
            raise ValueError(f"{where} holds half a character, {half[0]!a}; remove it")
        yield text.replace("\r\n", "\n").replace("\r", "\n")


def _advice(rows: list[_Object]) -> str:
    """The fields that would find text in these rows, with those that find the most text first."""
    sizes = Counter[str]()
    counts = Counter[str]()
    for field, text in _strings(rows, ()):
        sizes[field] += len(text)
        counts[field] += 1
    total = sizes.total()

    # Some files give each item a key of its own, which then leads to that one item alone.
    of_one_item = Counter[str]()
    for field, size in list(sizes.items()):
        is_one_of_many = counts[field] == 1 and size < total / 10
        if is_one_of_many or any(map(_NUMBER_OR_UUID.fullmatch, field.split("."))):
            of_one_item[field] = sizes.pop(field)
    remedy = 'write each row as {"text": ...}'
    if of_one_item.total() > total / 2:
        example = of_one_item.most_common(1)[0][0]
        cause = f"each text has a key of its own, as in {example!r}"
        return f"no --text_field will work, since {cause}; {remedy}"

    offers = []
    for field, _ in sizes.most_common(9):
        values = _reach(rows, [field])
        if values and all(isinstance(value, str | None) for value in values):
            offers.append(field)
    return f"choose a --text_field from {offers}" if offers else remedy


def _strings(value: Any, keys: tuple[str, ...]) -> Iterator[tuple[str, str]]:
    """Each string below `value`, with its field. Of a long list, the first items are enough."""
    if isinstance(value, str):
        yield ".".join(keys), value
    elif isinstance(value, list):
        for item in value[:_MOST_EXAMPLES]:
            yield from _strings(item, keys)
    elif isinstance(value, dict):
        for key, inner in value.items():
            yield from _strings(_unformatted(key, inner), (*keys, key))
