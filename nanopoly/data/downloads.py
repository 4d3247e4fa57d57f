"""Downloading a file, or only its first bytes, and checking what arrived."""

import hashlib
import urllib.request
from dataclasses import dataclass
from pathlib import Path

from tqdm import tqdm

from nanopoly.files import write_atomically

_BLOCK = 1 << 20  # bytes
_TIMEOUT = 30  # seconds in which nothing arrives


@dataclass(frozen=True)
class Download:
    url: str
    size: int  # of the whole file
    sha256: str | None = None
    prefix: int | None = None  # fetch only this many bytes; a pinned URL and `size` vouch for them

    def fetch(self, folder: Path) -> Path:
        """The file in `folder`, downloaded if need be. It appears there only once it is checked."""
        name = self.url.rsplit("/", 1)[1]
        if self.prefix:
            name = f"first-{self.prefix}-{name}"
        path = folder / name
        if not path.exists():
            folder.mkdir(parents=True, exist_ok=True)
            data = self._read(self.prefix or self.size)
            if self.prefix:  # it may end in the middle of a character
                data = data.decode(errors="ignore").encode()
            with write_atomically(path) as file:
                file.write(data)
        return path

    def _read(self, n_bytes: int) -> bytes:
        request = urllib.request.Request(self.url, headers={"Range": f"bytes=0-{n_bytes - 1}"})
        with (
            urllib.request.urlopen(request, timeout=_TIMEOUT) as reply,
            tqdm.wrapattr(reply, "read", n_bytes, desc="download", disable=None) as watched,
        ):
            # The size of the whole file ends either header: "bytes 0-99/1234", or "1234".
            header = reply.headers["Content-Range"] or reply.headers["Content-Length"] or ""
            size = header.rpartition("/")[2]
            if size and size != str(self.size):
                raise OSError(f"it has {size} bytes, not {self.size}")
            # A server may ignore the range and send everything, so we stop reading by ourselves.
            sizes = [min(_BLOCK, n_bytes - done) for done in range(0, n_bytes, _BLOCK)]
            data = b"".join(map(watched.read, sizes))
        if len(data) < n_bytes:
            raise OSError(f"it was cut off after {len(data)} of {n_bytes} bytes")
        if self.sha256 and hashlib.sha256(data).hexdigest() != self.sha256:
            raise OSError("its SHA-256 is wrong")
        return data
