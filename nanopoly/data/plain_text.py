"""Turning a file's bytes into text, in chunks, so that no file has to fit in memory."""

import io
import re
import shlex
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TextIO

Splits = dict[str, Iterable[str]]  # "train", and maybe "val" and "heldout": the text, in chunks

CHUNK = 1 << 20  # characters
_LONGEST_LINE = 1 << 20  # a longer line is spread over several chunks

_PARQUET = b"PAR1\x15"
_PARQUET_TO_JSON_LINES = (
    'python -c "import sys, pandas; '
    "pandas.read_parquet(sys.argv[1]).to_json(sys.argv[2], orient='records', lines=True)\""
)
_OTHER_FORMATS = {  # by their first bytes
    rb"\x1f\x8b|BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf": "compressed; unpack it",
    rb"PK\x03\x04": "a zip, as a .docx is; unpack it, or export it as text",
    rb"%PDF-|\{\\rtf|\xd0\xcf\x11\xe0": "a PDF or a word processor's file; export it as text",
    rb"\x89PNG|\xff\xd8\xff|GIF8[79]a|(?s:RIFF....WEBP)": "an image; leave it out",
}


class NoText(ValueError):
    """The file is of a kind in which we find no text. In a folder, such a file may be skipped."""


def read_text(paths: Iterable[str | Path], encoding: str = "utf-8-sig") -> Iterator[str]:
    """The files' text, in chunks that end where a line does. Every line end becomes a newline."""
    for path in paths:
        with open_text(Path(path), encoding) as file:
            for chunk in iter(partial(file.read, CHUNK), ""):
                yield chunk + file.readline(_LONGEST_LINE)


def byte_prefix(chunks: Iterable[str], n_bytes: int | None) -> Iterator[str]:
    """The first `n_bytes` of the text as UTF-8, backing up to a whole character. None: all."""
    if n_bytes is None:
        yield from chunks
        return
    for chunk in chunks:
        data = chunk.encode()
        if len(data) >= n_bytes:
            yield data[:n_bytes].decode(errors="ignore")
            return
        n_bytes -= len(data)
        yield chunk


@contextmanager
def open_text(path: Path, encoding: str) -> Iterator[TextIO]:
    """Like open(), but a file that is not text in this encoding is refused with a remedy."""
    check_encoding(encoding)
    with open(path, "rb") as file:
        first_bytes = file.peek()
        refuse_other_formats(path, first_bytes)
        try:
            beginning = first_bytes.decode(encoding, "ignore")
            if beginning.count("\0") > max(len(beginning) / 20, 4):
                raise UnicodeError("it is full of NULs")
            text = io.TextIOWrapper(file, encoding)
            if beginning.startswith("\ufeff"):  # a byte-order mark, which some encodings keep
                text.read(1)
            yield text
        except UnicodeError as error:
            reason = getattr(error, "reason", error)
            remedy = "name its encoding with --encoding, such as cp1252, utf-16 or utf-16-le"
            if path.suffix == ".bin":
                remedy = "if it holds token ids, give its folder as the --dataset"
            name = "UTF-8" if encoding == "utf-8-sig" else encoding
            raise ValueError(f"{path} is not {name} text ({reason}); {remedy}") from error


def check_encoding(encoding: str) -> None:
    try:
        "".encode(encoding)
    except LookupError as error:
        raise ValueError(f"--encoding={encoding} is not a text encoding") from error


def refuse_other_formats(path: Path, first_bytes: bytes) -> None:
    if first_bytes.startswith(_PARQUET):
        files = shlex.join([path.as_posix(), f"{path.as_posix()}.jsonl"])
        raise NoText(
            f"{path} is Parquet; install pandas and pyarrow, and export it as JSON Lines:\n"
            f"{_PARQUET_TO_JSON_LINES} {files}"
        )
    for signature, description in _OTHER_FORMATS.items():
        if re.match(signature, first_bytes):
            raise NoText(f"{path} is not plain text: it is {description}")
