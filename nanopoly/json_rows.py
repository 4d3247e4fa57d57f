"""The text in each row of a JSON or JSON Lines file.

A field is a path of keys with dots between them. It passes through lists, so that in
{"messages": [{"content": "Hi"}, {"content": "Hello"}]} the field messages.content finds both texts.
"""

import json
import re
from collections import Counter
from collections.abc import Iterator
from functools import partial
from itertools import chain, groupby, islice
from operator import itemgetter
from pathlib import Path
from typing import Any, TextIO

from nanopoly.texts import NoText, open_text

_MOST_AT_ONCE = 100_000_000  # characters of one JSON value, which cannot be read in parts
_HALF_A_CHARACTER = re.compile("[\ud800-\udfff]")
_parse = json.JSONDecoder(strict=False).decode  # it lets a string hold a raw tab or line end


class JsonRows:
    """Reads the same fields from several files, and remembers those that no row has had."""

    def __init__(self, encoding: str, fields: list[str]) -> None:
        self.encoding = encoding
        self.fields = fields
        self.unseen_fields = fields
        self.advice = ""  # which fields would work, judged by the first object that was read

    def read(self, path: Path) -> Iterator[str]:
        """For each row, the texts in its fields, joined by newlines."""
        with open_text(path, self.encoding) as file:
            try:
                yield from self._read(file, path)
            except RecursionError:
                raise ValueError(f"{path} is nested too deeply; flatten its rows") from None

    def require_every_field(self) -> None:
        """A row may lack a field, but a field that every row lacks is a mistake."""
        if self.advice and self.unseen_fields:
            raise ValueError(f"no row has text in {self.unseen_fields[0]!r}; {self.advice}")

    def _read(self, file: TextIO, path: Path) -> Iterator[str]:
        values = _top_values(file, path, self.fields)
        first_two = list(islice(values, 2))
        if len(first_two) != 1:  # JSON Lines
            for line, row in chain(first_two, values):
                yield self._text(row, f"line {line} of {path}")
            return
        line, value = first_two[0]
        if isinstance(value, list):
            for number, row in enumerate(value, start=1):
                yield self._text(row, f"row {number} of {path}")
        elif isinstance(value, dict) and path.suffix.lower() == ".json":
            self._check_fields(value, str(path))
            rows, fields = _unwrap(value, self.fields)
            for number, row in enumerate(rows, start=1):
                yield _join(_reach(row, fields), f"row {number} of {path}")
        else:
            yield self._text(value, f"line {line} of {path}")

    def _text(self, row: Any, where: str) -> str:
        """A row is an object with some of the fields, or a bare string, or a list of those."""
        values = []
        for item in row if isinstance(row, list) else [row]:
            if isinstance(item, dict):
                self._check_fields(item, where)
                values += _reach(item, self.fields)
            elif isinstance(item, str | None):
                values.append(item)
            else:
                raise NoText(f'{where} holds no text; write each row as {{"text": ...}}')
        return _join(values, where)

    def _check_fields(self, row: dict[str, Any], where: str) -> None:
        if not row:
            return
        if not any(_first_step(row, field)[0] in row for field in self.fields):
            raise NoText(f"{where} has no {self.fields[0]!r}; {_advice(row)}")
        if self.unseen_fields:
            self.advice = self.advice or _advice(row)
            self.unseen_fields = [field for field in self.unseen_fields if not _reach(row, [field])]


def _top_values(file: TextIO, path: Path, fields: list[str]) -> Iterator[tuple[int, Any]]:
    """The value on each line, or else the one value of the whole file, with its line's number."""
    is_first = True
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
        try:
            value = _parse(text)
        except json.JSONDecodeError as error:
            bad_line = number + text.rstrip().count("\n", 0, error.pos)
            cause = f"line {bad_line} of {path} is not valid JSON"
            message = f"{cause}; give a whole object on each line, or one array of objects"
            keys = [field.partition(".")[0] for field in fields]
            if number == 1 and not any(f'"{key}"' in text for key in keys):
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
                found += _reach(value[key], [rest for _, rest in shared])
    elif "" in fields:
        found.append(value)
    return found


def _first_step(value: dict[str, Any], field: str) -> tuple[str, str]:
    """The key that a field takes in this object, and the rest of the field."""
    if not field:  # chat exports mix plain strings with objects such as {"text": ..., "bold": ...}
        return "text", ""
    if field in value:  # a key may itself hold dots
        return field, ""
    key, _, rest = field.partition(".")
    return key, rest


def _unwrap(whole: dict[str, Any], fields: list[str]) -> tuple[list[Any], list[str]]:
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


def _join(values: list[Any], where: str) -> str:
    for value in values:
        if not isinstance(value, str | None):
            raise NoText(f"{where} has {type(value).__name__}, not text, in its --text_field")
    text = "\n".join(value for value in values if value)
    half = _HALF_A_CHARACTER.search(text)
    if half:
        raise ValueError(f"{where} holds half a character, {half[0]!a}; remove it")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _advice(row: dict[str, Any]) -> str:
    """The fields that would find text in this row, with those that find the most text first."""
    sizes = Counter[str]()
    for field, text in _strings(row, ()):
        sizes[field] += len(text)
    offers = []
    for field, _ in sizes.most_common(9):
        values = _reach(row, [field])
        if values and all(isinstance(value, str | None) for value in values):
            offers.append(field)
    if not offers:
        return 'write each row as {"text": ...}'
    return f"choose a --text_field from {offers}"


def _strings(value: Any, keys: tuple[str, ...]) -> Iterator[tuple[str, str]]:
    """Each string below `value`, with its field. Of a long list, the first items are enough."""
    if isinstance(value, str):
        yield ".".join(keys), value
    elif isinstance(value, list):
        for item in value[:100]:
            yield from _strings(item, keys)
    elif isinstance(value, dict):
        for key, inner in value.items():
            yield from _strings(inner, (*keys, key))
