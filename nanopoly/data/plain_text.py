"""A plain file's text, in chunks, so that no file has to fit in memory."""

import io
import re
import shlex
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain, zip_longest
from pathlib import Path
from typing import TextIO

from nanopoly.data.tokenizer import END_OF_TEXT, MARKER

Splits = dict[str, Iterable[str]]  # "train", and maybe "val" and "heldout": the text, in chunks

CHUNK = 1 << 20  # characters
_LONGEST_LINE = 1 << 20  # a longer line is spread over several chunks

_ENCODINGS = (
    "cp1252 (Western European), cp1251 (Cyrillic), gbk or big5 (Chinese), shift_jis (Japanese), "
    "euc_kr (Korean), utf-16 or utf-16-le"
)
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
            remedy = f"name its encoding with --encoding, such as {_ENCODINGS}"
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


# ---- Dividing it into documents ----

_ESCAPES = {r"\n": "\n", r"\t": "\t", "\\\\": "\\"}  # a shell passes these on as they are typed
_MARGIN = 1000  # characters at the end of a chunk, where a divider may be unfinished


def divider_for(separator: str, markers: bool) -> re.Pattern:
    """What lies between documents. If its group matches, that begins the next document."""
    separator = separator.replace(r"\r\n", r"\n")  # as every line end is read
    separator = re.sub(r"\\[nt\\]", lambda escape: _ESCAPES[escape[0]], separator)
    line_ends, opening = re.split("(?!\n)", separator, maxsplit=1)
    choices = []
    if markers:
        choices.append(re.escape(MARKER) + r"(?: *$\n?)?")
    if opening.strip() and not opening.endswith("\n"):  # as FASTA's > opens the line of a name
        choices.append(rf"{line_ends}^({re.escape(opening)})(?= *\S)")
    if separator:  # a line of spaces looks blank too
        parts = map(re.escape, separator.split("\n\n"))
        choices.append(r"\n[ \t]*\n".join(parts) + r"\n*")
    return re.compile("|".join(choices) or "(?!)", re.MULTILINE)


def divided(chunks: Iterable[str], divider: re.Pattern) -> Iterator[str]:
    """The text in pieces, of which END_OF_TEXT is one wherever the divider stood."""
    rest = "\n"  # its first character is done with, but shows whether the second begins a line
    for chunk in chain(filter(None, chunks), [""]):
        text = rest + chunk
        start = 1
        stop = max(len(text) - _MARGIN, start) if chunk else len(text)
        for match in divider.finditer(text, start):
            if match.end() > stop:
                stop = min(stop, match.start())
                break
            yield from filter(None, [text[start : match.start()], END_OF_TEXT, *match.groups()])
            start = match.end()
        if start < stop:
            yield text[start:stop]
        rest = text[stop - 1 :]


# ---- Project Gutenberg ----

_GUTENBERG_LINE = re.compile(  # the last two are the forms in its older books
    r"(?im)^( *(?:\*\*\* ?(?:START|END) OF .*PROJECT GUTENBERG"
    r"|\*END[* ]THE SMALL PRINT|End of (?:the |this )?Project Gutenberg).*\n?)"
)
_LONGEST_LICENCE = 50_000  # characters; a longer text outside a book must include the user's own


def without_licence(chunks: Iterable[str], drop: Callable[[str], None]) -> Iterator[str]:
    """The text, but for the header and the licence of a book, which are handed to `drop`."""
    held = ""  # text that may yet prove to be a header or a licence
    is_kept = False  # whether the text since the last of Gutenberg's lines is neither
    is_after_end = False
    for chunk in chunks:
        may_match = "***" in chunk or "*END" in chunk or "End of" in chunk  # `in` is far faster
        parts = _GUTENBERG_LINE.split(chunk) if may_match else [chunk]
        for text, line in zip_longest(parts[::2], parts[1::2], fillvalue=""):
            is_end = line.lstrip(" *").upper().startswith("END OF")
            held += text
            if is_end or len(held) > _LONGEST_LICENCE:
                is_kept = True
            if is_kept:
                yield held
                held = ""
            if line:
                drop(held + line)
                held = ""
                is_kept = not is_end
                is_after_end = is_end
    if not is_after_end:
        yield held
    elif held:
        drop(held)
