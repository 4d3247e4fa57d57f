"""The folder in which a dataset is made, so that a failure never leaves half of one."""

import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO

from filelock import FileLock, Timeout
from tqdm import tqdm

from nanopoly.data import texts

# meta.json is moved last, because it is what marks a dataset as whole.
_FILES = ("pmi.npz", "train.bin", "val.bin", "heldout.bin", "meta.json")


@contextmanager
def staging(out_dir: Path) -> Iterator[Path]:
    """A folder to work in, inside `out_dir`. If all goes well, its files replace the dataset."""
    old_files = [name for name in _FILES if (out_dir / name).exists()]
    if old_files and not _is_ours(out_dir):
        cause = f"{out_dir} holds a {old_files[0]} that is not ours"
        raise ValueError(f"{cause}; choose another --out_dir")
    is_new = not out_dir.exists()
    stage = out_dir / ".preparing"
    stage.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(stage / "lock", blocking=False).acquire()
    except Timeout:
        raise ValueError(f"another prepare.py is writing to {out_dir}") from None
    try:
        with lock:
            for path in set(stage.iterdir()) - {stage / "lock"}:  # what a killed run left
                path.unlink()
            yield stage
            for name in _FILES:
                if (stage / name).exists():
                    (stage / name).replace(out_dir / name)
                else:
                    (out_dir / name).unlink(missing_ok=True)
    finally:
        shutil.rmtree(stage, ignore_errors=True)
        if is_new and not any(out_dir.iterdir()):
            out_dir.rmdir()
    print(f"replaced {out_dir}" if old_files else f"prepared {out_dir}")


def _is_ours(folder: Path) -> bool:
    """Either file will do, so that a dataset that has lost the other can be prepared again."""
    meta = folder / "meta.json"
    has_our_meta = meta.exists() and b'"splits": {' in meta.read_bytes()
    return has_our_meta or (folder / "pmi.npz").exists()


def save_text(chunks: Iterable[str], path: Path) -> int:
    """Keep a split's text on disk, since it is read several times. Returns its characters."""
    with _open(path, "w") as file:
        return sum(map(file.write, chunks))


def load_text(path: Path, task: str) -> Iterator[str]:
    """What save_text wrote, in chunks. A slow task shows its progress."""
    bar = tqdm(desc=f"{task} {path.name}", total=path.stat().st_size, unit_scale=True, delay=2)
    with bar, _open(path, "r") as file:
        for chunk in iter(partial(file.read, texts.CHUNK), ""):
            bar.update(len(chunk.encode(errors="replace")))
            yield chunk


def _open(path: Path, mode: str) -> IO[str]:
    """The text is clean already, so line ends are left alone. END_OF_TEXT becomes the byte FF."""
    return open(path, mode, encoding="utf-8", errors="surrogateescape", newline="")
