"""Reading the user's files and folders into splits: as one long text, or as documents."""

import re
from argparse import ArgumentParser, BooleanOptionalAction
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, groupby
from pathlib import Path

from nanopoly.configurator import ROW_FILES
from nanopoly.data import plain_text
from nanopoly.data.choosing_files import refuse_sorted_lists, splits_by_name, text_files, walk
from nanopoly.data.plain_text import Splits, byte_prefix, divided, divider_for, read_text
from nanopoly.data.rows import read_rows
from nanopoly.data.splitting import Documents, in_fair_order
from nanopoly.data.tokenizer import END_OF_TEXT, MARKER

_Paths = dict[str, list[Path]]  # for each split
_Limits = dict[str, int | None]  # the most bytes of each split

_SCORED_FIRST = ("heldout", "val", "train")  # what one of these takes, the later ones cannot have


@dataclass
class Reader:
    encoding: str = "utf-8-sig"
    text_field: str | list[str] = "text"
    line_documents: bool = False
    separator: str = ""
    all_text: bool = False
    markers: bool = True  # whether <|endoftext|> ends a document

    def __post_init__(self) -> None:
        plain_text.check_encoding(self.encoding)
        if self.line_documents and self.separator:
            raise ValueError("--line_documents and --separator both divide the text; give one")
        separator = "\n" if self.line_documents else self.separator
        self._divider = divider_for(separator, self.markers)
        self._fields = [self.text_field] if isinstance(self.text_field, str) else self.text_field
        self._seen_fields = set[str]()  # a row may lack a field, but some row must have it
        self._has_divided = False
        self._counts = defaultdict[str, Counter[str]](Counter)  # for the summary
        self._decoded_line = ""

    def splits(self, paths: _Paths, limits: _Limits) -> Splits:
        """The text of each split that `paths` gives, or that the names in its folders do."""
        if self.text_field != Reader.text_field:
            require_rows(chain.from_iterable(paths.values()))
        files = self._files_of_splits(paths)
        if "val" not in paths and not (self.line_documents or self.separator):
            refuse_sorted_lists(files["train"], self.encoding)
        if not any(self._has_documents(paths[name], limits.get(name)) for name in paths):
            return {name: self._one_text(name, files[name], limits.get(name)) for name in files}

        splits = Splits()
        scored_keys = set[int]()
        for name in files:
            documents = self._read_documents(name, files[name], limits.get(name), scored_keys)
            if name == "train":
                splits[name] = documents
            else:
                splits[name] = in_fair_order(documents)
                scored_keys.update(documents.keys)
        self._require_flags_to_match()
        return splits

    def text(self, paths: list[Path]) -> Iterable[str]:
        """All the text in some files and folders, whatever splits they are named for."""
        files = [file for path in paths for file in self._files_in(path, "input", taken=set())]
        if self._has_documents(paths, None):
            return self._read_documents("input", files, None, set())
        return chain.from_iterable(map(self._read_plain, files))

    def summary(self) -> list[str]:
        """What has been read and what was left out, in a few lines."""
        lines = []
        for heading, counts in sorted(self._counts.items(), reverse=True):
            kinds = [f"{count:,} {kind}" for kind, count in counts.most_common()]
            lines.append(f"{heading}: {', '.join(kinds)}")
        if self._decoded_line:
            lines.append(f"read as {self.encoding}: {self._decoded_line!r}")
        return lines

    # ---- Which files go where ----

    def _files_of_splits(self, paths: _Paths) -> _Paths:
        files: _Paths = {name: [] for name in _SCORED_FIRST}
        taken = set[Path]()
        for name in _SCORED_FIRST:
            for path in paths.get(name, []):
                for file, split in self._files_in(path, name, taken).items():
                    if split == name or split not in paths:
                        files[split].append(file)
                    else:
                        self._counts["files left out"][f"in favour of --{split}"] += 1
            if name in paths and not files[name]:
                cause = f"{name} has only clutter, or files named for scoring"
                raise ValueError(f"{cause}; give others, or give a folder's file by itself")
            if name != "train":
                taken.update(file.resolve() for file in files[name])
        return {name: files[name] for name in files if files[name]}

    def _files_in(self, path: Path, split: str, taken: set[Path]) -> dict[Path, str]:
        """The split of each file. One that the user names is read, but a folder's may not be."""
        found = [file for file in walk(path) if not taken or file.resolve() not in taken]
        kept = found
        named = {}
        if path.is_dir():
            kept = text_files(found, self.encoding, self._fields, self.all_text)
            if split == "train" and not self.all_text:
                named = splits_by_name(path, kept, self._flags())
        if named:
            self._counts["files named for a split"].update(named.values())
        chosen = named or dict.fromkeys(kept, split)
        for file in found:
            heading = "files read" if file in chosen else "files skipped"
            self._counts[heading][file.suffix.lower() or "with no extension"] += 1
        return chosen

    def _flags(self) -> list[str]:
        """What prepare.py needs to be told, to read the text as this does."""
        flags = []
        if self.encoding != Reader.encoding:
            flags.append(f"--encoding={self.encoding}")
        if self.text_field != Reader.text_field:
            flags += [f"--text_field={field}" for field in self._fields]
        if self.line_documents:
            flags.append("--line_documents")
        if self.separator:
            flags.append("--separator=" + self.separator.replace("\n", r"\n"))
        return flags

    # ---- The text of those files ----

    def _has_documents(self, paths: list[Path], max_bytes: int | None) -> bool:
        if self.line_documents or self.separator:
            return True
        for path in paths:
            if path.is_dir() or path.suffix.lower() in ROW_FILES:
                return True
            if self.markers and path.is_file():  # a pipe can be read only once
                chunks = byte_prefix(read_text([path], self.encoding), max_bytes)
                if any(MARKER in chunk for chunk in chunks):
                    return True
        return False

    def _one_text(self, name: str, files: list[Path], max_bytes: int | None) -> Iterable[str]:
        """Plain files, joined. Of several, it stays known where each ends, for splitting them."""
        if len(files) == 1:
            return byte_prefix(self._read_plain(files[0]), max_bytes)
        parts = Documents(joined=True, max_bytes=max_bytes)
        for file in files:
            if parts.bytes_left > 0:
                parts.add(self._read_plain(file))
        return parts if name == "train" else in_fair_order(parts)

    def _read_documents(
        self, name: str, files: list[Path], max_bytes: int | None, unwanted_keys: set[int]
    ) -> Documents:
        documents = Documents(max_bytes=max_bytes)
        for chunks in chain.from_iterable(map(self._documents_in, files)):
            why_dropped = documents.add(chunks, unwanted_keys)
            if why_dropped:
                self._counts["documents dropped"][why_dropped] += 1
            if documents.bytes_left <= 0:
                break
        if not documents:
            summary = "; ".join(self.summary())
            raise ValueError(f"no {name} text is left ({summary}); give other files")
        return documents

    def _require_flags_to_match(self) -> None:
        """A separator or a field that is nowhere in the text has been misspelt."""
        if self.separator and not self._has_divided:
            raise ValueError(f"no text file holds the --separator {self.separator!r}; correct it")
        for field in self._fields:
            if self._seen_fields and field not in self._seen_fields:
                raise ValueError(f"no row has {field!r}; correct that --text_field")

    def _documents_in(self, file: Path) -> Iterator[Iterable[str]]:
        """Each document, in chunks. They must be used up before the next document is taken."""
        if file.suffix.lower() not in ROW_FILES:
            yield from self._documents_of(self._read_plain(file), self._divider)
            return
        for row in read_rows(file, self.encoding, self._fields, self._seen_fields):
            self._note_decoded_line(row)
            if self.markers and MARKER in row:
                yield from self._documents_of([row], divider_for("", markers=True))
            else:
                yield [row]

    def _documents_of(self, chunks: Iterable[str], divider: re.Pattern) -> Iterator[Iterable[str]]:
        for is_end, pieces in groupby(divided(chunks, divider), lambda piece: piece == END_OF_TEXT):
            if is_end:
                self._has_divided = True
            else:
                yield pieces

    def _read_plain(self, file: Path) -> Iterator[str]:
        chunks = read_text([file], self.encoding)
        for chunk in plain_text.without_licence(chunks, self._count_licence):
            self._note_decoded_line(chunk)
            yield chunk

    def _count_licence(self, text: str) -> None:
        kind = "of Project Gutenberg's header and licence"
        self._counts["characters dropped"][kind] += len(text)

    def _note_decoded_line(self, text: str) -> None:
        """The wrong encoding often decodes without an error, and only the user can see that."""
        if self.encoding != Reader.encoding and not self._decoded_line and not text.isascii():
            self._decoded_line = re.findall(r".{0,20}[^\0-\x7f].{0,40}", text)[0]


def require_rows(paths: Iterable[Path]) -> None:
    """For when --text_field is given, since on any other file it would do nothing."""
    files = (file for path in paths for file in walk(path))
    if not any(file.suffix.lower() in ROW_FILES for file in files):
        raise ValueError("--text_field is for rows, whose file must end in .jsonl, .json or .csv")


def add_reading_flags(parser: ArgumentParser) -> None:
    """Each is None unless it is given."""
    add = parser.add_argument
    add("--encoding", help="of the files, if it is not UTF-8")
    add("--text_field", action="append", help="a row's column or field, if not text; repeatable")
    add("--line_documents", action=BooleanOptionalAction, help="each line is a document")
    add("--separator", help=r"the text that divides documents, such as \n\n for blank lines")
    add("--all_text", action=BooleanOptionalAction, help="all of a folder is just text")
