"""Reading the user's files and folders: as one long text, or as documents."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, takewhile, zip_longest
from pathlib import Path

from nanopoly.configurator import ROW_FILES, TABLES
from nanopoly.data.choosing_files import splits_by_name, text_files, walk
from nanopoly.data.plain_text import Splits, byte_prefix, check_encoding, read_text
from nanopoly.data.rows import JsonRows, read_table
from nanopoly.data.splitting import Documents, in_fair_order, refuse_sorted_lists
from nanopoly.data.tokenizer import END_OF_TEXT

_Paths = dict[str, list[Path]]  # for each split
_Limits = dict[str, int | None]  # the most bytes of each split

_SCORED_FIRST = ("heldout", "val", "train")  # what one of these takes, the later ones cannot have
_MARKER = re.compile(r"(?m)^ *<\|endoftext\|> *$\n?")
_GUTENBERG_LINE = re.compile(r"(?im)^( *\*\*\* ?(?:START|END) OF .*PROJECT GUTENBERG.*\n?)")
_LONGEST_LICENCE = 50_000  # characters; a longer text outside a book must include the user's own


@dataclass
class Reader:
    encoding: str = "utf-8-sig"
    text_field: str | list[str] = "text"
    line_documents: bool = False
    markers: bool = True  # whether a line of <|endoftext|> ends a document

    def __post_init__(self) -> None:
        self._fields = [self.text_field] if isinstance(self.text_field, str) else self.text_field
        self._json = JsonRows(self.encoding, self._fields)
        self._counts = defaultdict[str, Counter[str]](Counter)
        self._named = defaultdict[str, list[str]](list)  # the files whose names chose their split

    def splits(self, paths: _Paths, limits: _Limits | None = None) -> Splits:
        """The text of each split that `paths` gives, or that the names in its folders do."""
        limits = limits or {}
        files = self._files_of_splits(paths)
        if "val" not in paths and not self.line_documents:
            refuse_sorted_lists(files["train"], self.encoding)

        if any(self._has_documents(paths[name], limits.get(name)) for name in paths):
            splits = Splits()
            scored_keys = set[int]()
            for name in files:
                documents = self._read_documents(name, files[name], limits.get(name), scored_keys)
                if name == "train":
                    splits[name] = documents
                else:
                    splits[name] = in_fair_order(documents)
                    scored_keys.update(documents.keys)
            self._json.require_every_field()
            return splits

        splits = Splits()
        for name in files:
            has_several = len(files[name]) > 1
            if has_several and name != "train":
                splits[name] = in_fair_order(self._read_parts(files[name], limits.get(name)))
            elif has_several and "val" not in files:  # validation will be drawn from these files
                splits[name] = self._read_parts(files[name], limits.get(name))
            else:
                splits[name] = self._read_joined(files[name], limits.get(name))
        return splits

    def text(self, paths: list[Path]) -> Iterable[str]:
        """All the text in some files and folders, whatever they are named."""
        files = [file for path in paths for file in self._files_in(path, taken=set())]
        if self._has_documents(paths, None):
            return self._read_documents("input", files, None, set())
        return self._read_joined(files, None)

    def summary(self) -> list[str]:
        """What has been read and what was left out, in a few lines."""
        lines = []
        for heading, counts in sorted(self._counts.items(), reverse=True):
            kinds = [f"{count:,} {kind}" for kind, count in counts.most_common()]
            lines.append(f"{heading}: {', '.join(kinds)}")
        for split, names in self._named.items():
            others = f" and {len(names) - 1:,} more" if len(names) > 1 else ""
            lines.append(f"{split}, going by the name: {names[0]}{others}")
        return lines

    # ---- Which files go where ----

    def _files_of_splits(self, paths: _Paths) -> _Paths:
        files: _Paths = {name: [] for name in _SCORED_FIRST}
        taken = set[Path]()
        for name in _SCORED_FIRST:
            for path in paths.get(name, []):
                found = self._files_in(path, taken)
                if name == "train" and path.is_dir():
                    found = self._follow_names(path, found, files, given=paths)
                files[name] += found
            if name in paths and not files[name]:
                cause = f"{name} has only clutter, or files named for scoring"
                raise ValueError(f"{cause}; give others, or give a folder's file by itself")
            if name != "train":
                taken.update(file.resolve() for file in files[name])
        return {name: files[name] for name in files if files[name]}

    def _files_in(self, path: Path, taken: set[Path]) -> list[Path]:
        """A file that the user names is always read, but some of a folder's files are skipped."""
        check_encoding(self.encoding)
        found = [file for file in walk(path) if not taken or file.resolve() not in taken]
        kept = found
        if path.is_dir():
            # This trial has a reader of its own, so that skipped files leave no trace in ours.
            trial = Reader(self.encoding, self.text_field)
            kept = text_files(found, self.encoding, trial._read_rows)
        is_kept = set(kept)
        for file in found:
            heading = "files read" if file in is_kept else "files skipped"
            self._counts[heading][file.suffix.lower() or "with no extension"] += 1
        return kept

    def _follow_names(
        self, folder: Path, found: list[Path], files: _Paths, given: _Paths
    ) -> list[Path]:
        """Add to `files` those that are named for a scored split. Return those left to train."""
        named = splits_by_name(folder, found)
        for file, split in named.items():
            if split != "train" and split in given:
                split = f"left out in favour of --{split}"
            elif split != "train":
                files[split].append(file)
            self._named[split].append(file.relative_to(folder).as_posix())
        return [file for file in found if named.get(file, "train") == "train"]

    # ---- The text of those files ----

    def _has_documents(self, paths: list[Path], max_bytes: int | None) -> bool:
        for path in paths:
            if self.line_documents or path.is_dir() or path.suffix.lower() in ROW_FILES:
                return True
            if self.markers and path.is_file():  # a pipe can be read only once
                for chunk in byte_prefix(read_text([path], self.encoding), max_bytes):
                    if "<|endoftext|>" in chunk and _MARKER.search(chunk):  # `in` is far faster
                        return True
        return False

    def _read_joined(self, files: list[Path], max_bytes: int | None) -> Iterator[str]:
        chunks = chain.from_iterable(map(self._read_plain, files))
        return byte_prefix(chunks, max_bytes)

    def _read_parts(self, files: list[Path], max_bytes: int | None) -> Documents:
        """The same text as _read_joined gives, but it is known where each file ends."""
        parts = Documents(joined=True, max_bytes=max_bytes)
        for file in files:
            if parts.bytes_left > 0:
                parts.add(self._read_plain(file))
        return parts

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
            self._json.require_every_field()
            summary = "; ".join(self.summary())
            raise ValueError(f"no {name} text is left ({summary}); give other files")
        return documents

    def _documents_in(self, file: Path) -> Iterator[Iterable[str]]:
        """Each document, in chunks. They must be used up before the next document is taken."""
        if file.suffix.lower() in ROW_FILES:
            for row in self._read_rows(file):
                yield [row]
            return
        pieces = self._pieces(file)
        for first in pieces:
            yield takewhile(lambda piece: piece != END_OF_TEXT, chain([first], pieces))

    def _pieces(self, file: Path) -> Iterator[str]:
        """A plain file's text, in which each end of a document is a piece by itself."""
        is_empty = True
        for chunk in self._read_plain(file):
            if self.markers:
                chunk = _MARKER.sub(END_OF_TEXT, chunk)
            if self.line_documents:
                chunk = chunk.replace("\n", END_OF_TEXT)
            is_empty = is_empty and not chunk
            yield from filter(None, re.split(f"({END_OF_TEXT})", chunk))
        if is_empty:  # so that the file is counted as an empty document
            yield END_OF_TEXT

    def _read_rows(self, file: Path) -> Iterator[str]:
        if file.suffix.lower() in TABLES:
            return read_table(file, self.encoding, self._fields)
        return self._json.read(file)

    def _read_plain(self, file: Path) -> Iterator[str]:
        """A file's text, without the header and the licence of a Project Gutenberg book."""
        held = ""  # text that may yet prove to be a header or a licence
        is_kept = False  # whether the text since the last START or END line is neither
        is_after_end = False
        for chunk in read_text([file], self.encoding):
            parts = _GUTENBERG_LINE.split(chunk) if "***" in chunk else [chunk]
            for text, line in zip_longest(parts[::2], parts[1::2], fillvalue=""):
                is_start = line.lstrip(" *").upper().startswith("START")
                is_end = bool(line) and not is_start
                held += text
                if is_end or len(held) > _LONGEST_LICENCE:
                    is_kept = True
                if is_kept:
                    yield held
                    held = ""
                if line:
                    self._count_licence(held + line)
                    held = ""
                    is_kept = is_start
                    is_after_end = is_end
        if not is_after_end:
            yield held
        elif held:
            self._count_licence(held)

    def _count_licence(self, text: str) -> None:
        kind = "of Project Gutenberg's header and licence"
        self._counts["characters dropped"][kind] += len(text)


def require_rows(paths: Iterable[Path]) -> None:
    """For when --text_field is given, since on any other file it would do nothing."""
    files = (file for path in paths for file in walk(path))
    if not any(file.suffix.lower() in ROW_FILES for file in files):
        raise ValueError("--text_field is for rows, whose file must end in .jsonl, .json or .csv")
