"""Reading the user's files: as one long text, or as documents, of which no two splits share any."""

import codecs
import csv
import hashlib
import io
import json
import re
import sys
import tempfile
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, takewhile
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from nanopoly.configurator import ROW_FILES, TABLES
from nanopoly.tokenizer import END_OF_TEXT

Splits = dict[str, Iterable[str]]  # "train", and maybe "val" and "heldout": the text, in chunks

_CHUNK = 1 << 20
_MOST_AT_ONCE = 100_000_000  # characters of what cannot stream: a JSON array, or a table's cell
_MARKER = re.compile(r"(?m)^ *<\|endoftext\|> *$\n?")
_NOT_TEXT = {  # by their first bytes
    rb"\x1f\x8b|BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf": "compressed; unpack it",
    rb"PK\x03\x04": "a zip, as a .docx is; unpack it, or export it as text",
    rb"%PDF-|\{\\rtf|\xd0\xcf\x11\xe0": "a PDF or a word processor's file; export it as text",
    rb"PAR1\x15": "Parquet; export it as JSON Lines",
    rb"\x89PNG|\xff\xd8\xff|GIF8[79]a|(?s:RIFF....WEBP)": "an image; leave it out",
}
_HIDDEN = re.compile(r"\..*|__pycache__|Thumbs\.db|desktop\.ini")
_CLUTTER = re.compile(  # backups, pictures, sound, video, fonts and arrays
    r"(?i).*~|#.*#|~\$.*|.*\.(bak|backup|old|orig|rej|swp|tmp|png|jpe?g|gif|svg|webp|bmp|ico|tiff?"
    r"|heic|avif|eps|psd|mp[34]|m4a|wav|ogg|flac|mov|avi|mkv|webm|[ot]tf|woff2?|bin|np[yz]|pt|pyc)"
)


@contextmanager
def _open_text(path: str | Path, encoding: str) -> Iterator[TextIO]:
    try:
        "".encode(encoding)  # fails for any other name
    except LookupError as error:
        raise ValueError(f"--encoding={encoding} is not a text encoding") from error
    remedy = "name its encoding with --encoding, such as cp1252, utf-16 or utf-16-le"
    if Path(path).suffix == ".bin":
        remedy = "if it holds token ids, give its folder as the --dataset"
    with open(path, "rb") as file:
        start = file.peek()
        for signature, what in _NOT_TEXT.items():
            if re.match(signature, start):
                raise ValueError(f"{path} is not plain text: it is {what}")
        try:
            text = start.decode(encoding, "ignore")
            if text.count("\0") > max(len(text) / 20, 4):
                raise UnicodeError("it is full of NULs")
            reader = io.TextIOWrapper(file, encoding)
            reader.read(text.startswith("\ufeff"))  # a byte-order mark that this encoding keeps
            yield reader
        except UnicodeError as error:
            reason = getattr(error, "reason", error)
            raise ValueError(f"{path} is not {encoding} text ({reason}); {remedy}") from error


def read_text(paths: Iterable[str | Path], encoding: str = "utf-8-sig") -> Iterator[str]:
    """The files' text in chunks of whole lines, unless one is huge. Line ends become newlines."""
    for path in paths:
        with _open_text(path, encoding) as file:
            while chunk := file.read(_CHUNK) + file.readline(1 << 20):
                yield chunk


def byte_prefix(chunks: Iterable[str], n_bytes: int | None) -> Iterator[str]:
    """The first `n_bytes` of the text as UTF-8, backing up to a whole character. None: all."""
    for chunk in chunks:
        if n_bytes is not None:
            data = chunk.encode()
            if len(data) >= n_bytes:
                yield data[:n_bytes].decode(errors="ignore")
                return
            n_bytes -= len(data)
        yield chunk


def walk(path: Path, _above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """The file itself, or those in and below a folder, in one order on every system."""
    if not path.is_dir():
        yield path
    elif not any(folder.is_relative_to(path.resolve()) for folder in _above):  # a link may loop
        for name in sorted(inner.name for inner in path.iterdir()):
            if not _HIDDEN.fullmatch(name):
                yield from walk(path / name, (*_above, path.resolve()))


def check_text_field(paths: Iterable[Path], is_given: bool) -> None:
    files = (file for path in paths for file in walk(path))
    if is_given and not any(file.suffix.lower() in ROW_FILES for file in files):
        raise ValueError("--text_field is for rows, whose file must end in .jsonl, .json or .csv")


def _is_clutter(path: Path) -> bool:
    is_ours = path.name == "meta.json" and path.with_name("train.bin").exists()
    return is_ours or not path.is_file() or bool(_CLUTTER.fullmatch(path.name))


@dataclass
class Reader:
    encoding: str = "utf-8-sig"
    text_field: str | list[str] = "text"
    line_documents: bool = False
    markers: bool = True  # whether a line of <|endoftext|> ends a document

    def __post_init__(self) -> None:
        self.fields = [self.text_field] if isinstance(self.text_field, str) else self.text_field
        self.counts = defaultdict[str, Counter[str]](Counter)  # for the summary

    def splits(self, paths: dict[str, list[Path]], limits: dict[str, int] | None = None) -> Splits:
        """Each split's text, up to its limit in bytes. The last to name a file or document has it.

        Documents come shuffled, or a sorted list would teach its order. Each ends in END_OF_TEXT.
        """
        files, limits = self._files(paths), limits or {}
        if not any(self._has_documents(p, limits.get(name)) for name in paths for p in paths[name]):
            texts = {name: read_text(files[name], self.encoding) for name in paths}
            return {name: byte_prefix(texts[name], limits.get(name)) for name in paths}
        splits, taken = Splits(), set[int]()
        for name in reversed(paths):
            documents, pieces = _Documents(), chain.from_iterable(map(self._pieces, files[name]))
            self.counts["documents dropped"] += documents.add(pieces, limits.get(name), taken)
            if not documents.hashes:
                raise ValueError(f"no {name} text is left ({self.summary()}); give other files")
            splits = {name: documents.text(documents.order())} | splits
            taken.update(documents.hashes if name != "train" else ())
        if "train" in paths and "val" not in paths and len(documents.hashes) > 1:
            splits["train"], splits["val"] = map(documents.text, documents.hold_out())
        return splits

    def summary(self) -> str:
        return "; ".join(
            f"{what}: {', '.join(f'{n:,} {kind}' for kind, n in counts.most_common())}"
            for what, counts in self.counts.items()
            if counts
        )

    def _files(self, paths: dict[str, list[Path]]) -> dict[str, list[Path]]:
        files, taken = dict[str, list[Path]](), set[Path]()
        for name in reversed(paths):
            found = [f for path in paths[name] for f in walk(path) if f.resolve() not in taken]
            taken.update(map(Path.resolve, found))
            clutter = set(filter(_is_clutter, set(found) - set(paths[name])))
            files[name] = [file for file in found if file not in clutter]
            if not files[name]:
                cause = f"{name} has only clutter, or files named for scoring"
                raise ValueError(f"{cause}; give others")
            for file in found:
                what = "files skipped" if file in clutter else "files read"
                self.counts[what][file.suffix.lower() or "other"] += 1
        return files

    def _has_documents(self, path: Path, limit: int | None) -> bool:
        if self.line_documents or path.is_dir() or path.suffix.lower() in ROW_FILES:
            return True
        chunks = byte_prefix(read_text([path], self.encoding), limit)
        marked = (_MARKER.search(chunk) for chunk in chunks if "<|endoftext|>" in chunk)
        return self.markers and path.is_file() and any(marked)  # a pipe can be read only once

    def _pieces(self, path: Path) -> Iterator[str]:
        """A file's text, in which each END_OF_TEXT is a piece by itself."""
        if path.suffix.lower() in ROW_FILES:
            with _open_text(path, self.encoding) as file:
                is_table = path.suffix.lower() in TABLES
                rows = _table(file, path, self.fields) if is_table else _json(file, path)
                for where, row in rows:
                    yield from (_row_text(row, self.fields, f"{where} of {path}"), END_OF_TEXT)
            return
        piece = ""
        for chunk in read_text([path], self.encoding):
            chunk = _MARKER.sub(END_OF_TEXT, chunk) if self.markers else chunk
            chunk = chunk.replace("\n", END_OF_TEXT) if self.line_documents else chunk
            for piece in filter(None, re.split(f"({END_OF_TEXT})", chunk)):
                yield piece
        if piece != END_OF_TEXT:
            yield END_OF_TEXT


def _table(file: TextIO, path: Path, fields: list[str]) -> Iterator[tuple[str, Any]]:
    csv.field_size_limit(_MOST_AT_ONCE)
    top = [file.readline() for _ in range(10)]  # a title may stand above the header
    above = next((n for n, line in enumerate(top) if _is_header(line, fields[0])), 0)
    mark, lines = _delimiter(top[above]), chain(top[above:], file)
    rows = csv.reader(lines, delimiter=mark, skipinitialspace=f"{mark} " in top[above], strict=True)
    try:
        names = [name.strip().lower() for name in next(rows)]
        if any(names.count(field.lower()) != 1 for field in fields):
            raise ValueError(f"{path} needs one column for each --text_field, but has {names}")
        for row in filter(None, rows):
            if "".join(row[len(names) :]).strip():
                raise csv.Error("it has more cells than the header")
            cells = dict(zip(names, row))
            yield "a row", {field: cells.get(field.lower()) for field in fields}
    except csv.Error as error:
        raise ValueError(
            f"cannot read line {above + rows.line_num} of {path} ({error}); a cell that holds "
            f"{mark!r} or a quote must be in quotes, with its own quotes doubled"
        ) from error


def _delimiter(header: str) -> str:
    return max("\t,;|", key=re.sub('".*?"', "", header).count)


def _is_header(line: str, field: str) -> bool:
    cells = [cell.strip().lower() for cell in next(csv.reader([line], delimiter=_delimiter(line)))]
    return field.lower() in cells or sum(map(bool, cells)) > 1


def _json(file: TextIO, path: Path) -> Iterator[tuple[str, Any]]:
    """The rows of JSON Lines or of one array, each with its place."""
    start, n = file.read(_CHUNK), 1
    try:
        if re.match(r"\s*(\[|\{\s*\n)", start):  # an array, or one object over many lines
            if len(text := start + file.read(_MOST_AT_ONCE)) > _MOST_AT_ONCE:
                raise ValueError(f"{path} has over {_MOST_AT_ONCE:,} characters; use JSON Lines")
            rows = json.loads(text, strict=False)
            for n, row in enumerate(rows if isinstance(rows, list) else [rows], start=1):
                yield f"row {n}", row
        else:
            for n, line in enumerate(chain(io.StringIO(start + file.readline()), file), start=1):
                if line.strip():
                    yield f"line {n}", json.loads(line.rstrip(), strict=False)
    except (json.JSONDecodeError, RecursionError) as error:
        cause = f"line {n + getattr(error, 'lineno', 1) - 1} of {path} is not valid JSON"
        remedy = "give a whole object on each line, or one array of objects"
        raise ValueError(f"{cause}; {remedy}") from error


def _row_text(row: Any, fields: list[str], where: str) -> str:
    if not isinstance(row, dict):
        raise ValueError(f'{where} is not a JSON object; write each row as {{"text": ...}}')
    for field in fields:
        if row and field not in row:
            raise ValueError(f"{where} has no {field!r}; choose a --text_field from {[*row][:9]}")
        if not isinstance(value := row.get(field), str | None):
            raise ValueError(f"{where} has {type(value).__name__}, not text, in field {field!r}")
    text = "\n".join(filter(None, map(row.get, fields)))
    if half := re.search("[\ud800-\udfff]", text):
        raise ValueError(f"{where} holds half a character, {half[0]!a}; remove it")
    return text.replace("\r\n", "\n").replace("\r", "\n")


class _Documents:
    """They wait on disk, so that only a few numbers for each are in memory."""

    def __init__(self) -> None:
        self.spool = tempfile.TemporaryFile()  # noqa: SIM115 (it goes when this object does)
        self.ends, self.lengths, self.hashes = array("q", [0]), array("q"), array("Q")

    def add(self, pieces: Iterator[str], limit: int | None, taken: set[int]) -> Counter[str]:
        """Up to `limit` bytes of those that are neither blank nor `taken`. Counts the others."""
        dropped, limit = Counter[str](), limit or sys.maxsize
        while self.ends[-1] < limit and (first := next(pieces, None)) is not None:
            digest, end, length, is_blank = hashlib.sha256(), self.ends[-1], 1, True
            for piece in takewhile(END_OF_TEXT.__ne__, chain([first], pieces)):
                digest.update(data := piece.encode())  # all of it, even if it is cut
                is_blank = is_blank and not piece.strip()
                if end < limit:
                    end, length = end + self.spool.write(data), length + len(piece)
            if (key := int.from_bytes(digest.digest()[:8])) in taken or is_blank:
                dropped["empty" if is_blank else "that another split scores"] += 1
                self.spool.seek(self.ends[-1])
            else:
                self.ends.append(min(end, limit))
                self.lengths.append(length)
                self.hashes.append(key)
        return dropped

    def order(self) -> np.ndarray:
        return np.random.RandomState(0).permutation(len(self.hashes))  # NumPy never changes it

    def hold_out(self) -> tuple[np.ndarray, np.ndarray]:
        """Those that train, and the tenth of the text that validates. Copies go together."""
        _, firsts, groups = np.unique(self.hashes, return_index=True, return_inverse=True)
        if len(firsts) == 1:
            raise ValueError("all the documents are equal, but validation needs another")
        order, sizes = self.order(), np.bincount(groups, self.lengths)  # of each group of copies
        queue = groups[order[np.isin(order, firsts)]]
        huge = np.where(sizes > sizes.sum() / 4, sizes, 0)  # these go first, so that they train
        queue = queue[np.argsort(-huge[queue], kind="stable")]
        n_training = 1 + abs(sizes[queue[:-1]].cumsum() - sizes.sum() * 9 // 10).argmin()
        trains = np.isin(groups[order], queue[:n_training])
        return order[trains], order[~trains]

    def text(self, order: np.ndarray) -> Iterator[str]:
        for n in order:
            start, end = self.spool.seek(self.ends[n]), self.ends[n + 1]
            blocks = (self.spool.read(min(_CHUNK, end - at)) for at in range(start, end, _CHUNK))
            yield from codecs.iterdecode(blocks, "utf-8", "ignore")  # a cut may halve a character
            yield END_OF_TEXT
