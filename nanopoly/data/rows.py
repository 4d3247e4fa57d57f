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
from typing import Any

from nanopoly.configurator import TABLES
from nanopoly.data.plain_text import NoText, open_text, read_text


def read_rows(path: Path, encoding: str, fields: list[str], seen: set[str]) -> Iterator[str]:
    """For each row, its `fields`, joined by newlines. Those that JSON has are added to `seen`."""
    if path.suffix.lower() in TABLES:
        return _read_table(path, encoding, fields)
    return _read_json(path, encoding, fields, seen)


# ---- CSV and TSV ----

_LONGEST_CELL = 100_000_000  # characters
_NO_DELIMITER = "\uffff"  # no text holds it, so the cells of a lone column may hold anything
_MOST_TITLE_LINES = 10  # a title and blank lines may stand above the header

# A program that quotes a cell encloses all of it, and doubles the quotes inside.
_INSIDE_QUOTES = r'(?:[^"]++|"")*+'
_CELL = rf'(?:"{_INSIDE_QUOTES}"|[^"\t]*+)'
_WELL_QUOTED_LINE = re.compile(rf"(?:{_CELL}\t)*+{_CELL}\n?")
_OPEN_CELL = re.compile(f'"{_INSIDE_QUOTES}')


def _read_table(path: Path, encoding: str, fields: list[str]) -> Iterator[str]:
    csv.field_size_limit(_LONGEST_CELL)
    with open_text(path, encoding) as file:
        top = [file.readline() for _ in range(_MOST_TITLE_LINES)]
        n_titles = next((n for n, line in enumerate(top) if _is_header(line, fields[0])), 0)
        header = top[n_titles]
        delimiter = _delimiter(header)
        if delimiter not in header and path.suffix.lower() != ".tsv":
            delimiter = _NO_DELIMITER
        is_quoted = delimiter != "\t" or _tsv_is_quoted(path, encoding, n_titles)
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
            reason = str(error).replace(f"'{_NO_DELIMITER}'", "a line end")
            cause = f"cannot read line {n_titles + rows.line_num} of {path} ({reason})"
            remedy = "put a cell that holds the delimiter or a quote in quotes, and double its own"
            raise ValueError(f"{cause}; {remedy}") from error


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
        lines = filter(str.strip, islice(file, n_titles, None))
        header = next(lines, "")
        n_tabs = header.count("\t")
        all_are_well_quoted = True
        for line in lines:
            is_row = line.rstrip().count("\t") <= n_tabs <= line.count("\t")
            if not is_row or '"' in header:
                return True
            if n_tabs == 0 and _OPEN_CELL.fullmatch(line):  # with one column, any line is a row
                cause = f"a line of {path} could be a row, or the start of a quoted cell"
                raise ValueError(f"{cause}; export the table as CSV or JSON Lines")
            if not _WELL_QUOTED_LINE.fullmatch(line):
                all_are_well_quoted = False
    return all_are_well_quoted


# ---- JSON and JSON Lines ----

# A field is a path of keys with dots between them. It passes through lists, so that in
# {"messages": [{"content": "Hi"}, {"content": "Bye"}]} the field messages.content finds both.

_MOST_AT_ONCE = 100_000_000  # characters of one JSON value, which cannot be read in parts
_HALF_A_CHARACTER = re.compile("[\ud800-\udfff]")
_MOST_EXAMPLES = 100  # the rows, and the items of a list, from which advice is drawn
_ID = re.compile(r"\.(\d+|[0-9a-fA-F-]{32,})(\.|$)")  # a key that is a number or a UUID
_parse = json.JSONDecoder(strict=False).decode  # it lets a string hold a raw tab or line end


def _read_json(path: Path, encoding: str, fields: list[str], seen: set[str]) -> Iterator[str]:
    has_text = False
    try:
        for where, row, paths in _rows(path, encoding, fields):
            values = _values(row, paths)
            for value in values:
                if not isinstance(value, str | None):
                    cause = f"{where} of {path} has {type(value).__name__}, not text"
                    raise _refusal(f"{cause}; a row needs a string there", path, encoding, fields)
            text = "\n".join(value for value in values if value)
            half = _HALF_A_CHARACTER.search(text)
            if half:
                raise ValueError(f"{where} of {path} has half a character, {half[0]!a}; remove it")
            for field, rest in zip(fields, paths):
                if field not in seen and _values(row, [rest]):
                    seen.add(field)
            has_text = has_text or bool(text)
            yield text.replace("\r\n", "\n").replace("\r", "\n")
    except RecursionError:
        raise ValueError(f"{path} is nested too deeply; flatten its rows") from None
    if not has_text:
        raise NoText(f"{path} has no text in {fields[0]!r}; {_advice(path, encoding)}")


def _refusal(message: str, path: Path, encoding: str, fields: list[str]) -> ValueError:
    """A folder may skip a file that fails, such as settings, but not if it has a field's key."""
    keys = "|".join(re.escape(field.partition(".")[0]) for field in fields)
    chunks = read_text([path], encoding)
    has_key = any(re.search(rf'"({keys})"\s*:\s*["\[{{]', chunk) for chunk in chunks)
    return ValueError(message) if has_key else NoText(message)


def _rows(path: Path, encoding: str, fields: list[str]) -> Iterator[tuple[str, Any, list[str]]]:
    """Where each row is, the row, and the fields that lead on from it."""
    values = _top_values(path, encoding, fields)
    first_two = list(islice(values, 2))
    whole = first_two[0][1] if len(first_two) == 1 else None
    if isinstance(whole, list) or (isinstance(whole, dict) and path.suffix.lower() == ".json"):
        rows, rests = _unwrap(whole, fields)
        for number, row in enumerate(rows, start=1):
            yield f"row {number}", row, rests
    else:
        for number, row in chain(first_two, values):
            yield f"line {number}", row, fields


def _values(row: Any, fields: list[str]) -> list[Any]:
    """A row is an object, or a bare string, or a list of those."""
    values = []
    for item in row if isinstance(row, list) else [row]:
        values += _reach(item, fields) if isinstance(item, dict) else [item]
    return values


def _top_values(path: Path, encoding: str, fields: list[str]) -> Iterator[tuple[int, Any]]:
    """The value on each line, or else the one value of the whole file, with its line's number."""
    remedy = "use JSON Lines, with a whole object on each line"
    with open_text(path, encoding) as file:
        is_first = True
        for number, text in enumerate(iter(partial(file.readline, _MOST_AT_ONCE + 1), ""), start=1):
            if text.isspace():
                continue
            if is_first and not _is_whole_value(text):
                text += file.read(_MOST_AT_ONCE)
            is_first = False
            if len(text) > _MOST_AT_ONCE:
                cause = f"a value in {path} has over {_MOST_AT_ONCE:,} characters"
                raise ValueError(f"{cause}; {remedy}")
            try:
                value = _parse(text)
            except json.JSONDecodeError as error:
                bad_line = number + text.rstrip().count("\n", 0, error.pos)
                message = f"line {bad_line} of {path} is not valid JSON; {remedy}"
                raise _refusal(message, path, encoding, fields) from error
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


def _first_step(value: dict[str, Any], field: str) -> tuple[str, str]:
    """The key that a field takes in this object, and the rest of the field."""
    if not field:  # a field that ends at an object means that object's text
        return "text", ""
    if field in value:  # a key may itself hold dots
        return field, ""
    key, _, rest = field.partition(".")
    return key, rest


def _unwrap(whole: Any, fields: list[str]) -> tuple[list[Any], list[str]]:
    """The rows of a file that is one value, and the fields that lead on from each row.

    If all the fields lead into one list, as data.text does in {"data": [...]}, that holds the rows.
    """
    value = whole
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


def _advice(path: Path, encoding: str) -> str:
    """The fields that would find text in this file, with those that find the most text first."""
    rows = [row for _, row in islice(_top_values(path, encoding, []), _MOST_EXAMPLES)]
    sizes = Counter[str]()
    for field, text in _strings(rows, ()):
        sizes[field] += len(text)
    # Some files give each text a key of its own, and such a field would find that one text alone.
    least = sizes.total() / 20
    offers = [name for name, size in sizes.most_common() if size > least and not _ID.search(name)]
    if not offers:
        return 'no --text_field will work, so write each row as {"text": ...}'
    return f"choose a --text_field from {offers}"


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
