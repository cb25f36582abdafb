"""What running tasks have reported and printed: two files of each node, overwritten in place.

They are no journals, so a task may report for weeks and fill no disk. An attempt's last values are
in its outcome.
"""

import math
import os
import struct
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any
from zlib import crc32

import msgspec

from hpcdispatch.file_io import length_of, list_names, read_part, read_whole, write_in_place
from hpcdispatch.journal.directory import RunDirectory
from hpcdispatch.journal.records import Key, rank_key, split_key

PROGRESS, OUTPUT = "progress", "output"
#: The length of the data, and its CRC. A reader may meet a write that is half done.
_HEADER = struct.Struct("<II")
_FILE_TAIL_BYTES = 2**14
_SHORTEST_PERIOD, _BYTES_A_SECOND = 0.5, 200_000


class Printed(msgspec.Struct, array_like=True):
    """How many bytes a task has printed, and the last of them."""

    length: int
    tail: bytes
    #: Those to which its command prints instead.
    files: list[bytes] = []

    def __bool__(self) -> bool:
        return bool(self.length or self.files)

    def text(self, after: int = 0, limit: float = math.inf) -> str:
        """What came after so many bytes."""
        kept = int(min(self.length - after, len(self.tail), limit))
        text = self.tail[-kept:].decode(errors="backslashreplace") if kept > 0 else ""
        if (missing := self.length - after - kept) > 0:
            return f"[hpcdispatch: {missing:,} bytes are left out here]\n{text}"
        return text


def printed_to(file: bytes) -> Printed:
    """The end of such a file, unless it holds no text."""
    with suppress(OSError):
        if (path := Path(os.fsdecode(file))).is_file():
            start = max(0, (length_of(path) or 0) - _FILE_TAIL_BYTES)
            if b"\0" not in (tail := read_part(path, start, 2 * _FILE_TAIL_BYTES)[0]):
                return Printed(start + len(tail), tail)
    return Printed(0, b"")


def framed(data: bytes) -> bytes:
    return _HEADER.pack(len(data), crc32(data)) + data


def unframed(content: bytes) -> bytes | None:
    """The data, if it is whole."""
    length, checksum = _HEADER.unpack_from(content.ljust(_HEADER.size))
    data = content[_HEADER.size : _HEADER.size + length]
    return data if data and crc32(data) == checksum else None


class LiveWriter:
    """Keeps one file up to date. It writes only what has changed, and a large file less often."""

    def __init__(self, path: Path) -> None:
        self._path, self._written = path, b""
        self.write({}, -math.inf)  # Now, so that other hosts see its name as early as can be.

    def is_due(self, now: float, period: float) -> bool:
        return now - self._at >= max(period, _SHORTEST_PERIOD, len(self._written) / _BYTES_A_SECOND)

    def write(self, values: Mapping[Key, object], now: float, *, is_last: bool = False) -> None:
        self._at, data = now, msgspec.msgpack.encode(values)
        with suppress(OSError):  # Tasks can do without it.
            if is_last and not values:
                self._path.unlink()
            elif data != self._written:
                # Other hosts may cache its length, so that is to change seldom.
                content = framed(data)
                write_in_place(self._path, content.ljust(1 << len(content).bit_length()))
                self._written = data


def read_live_files(folder: Path, kind: str) -> dict[Path, bytes | None]:
    """The data in each of a job's files of one kind, unless that cannot be read just now."""
    found = dict.fromkeys(folder / name for name in list_names(folder) if name.endswith(f".{kind}"))
    for path in found:
        with suppress(OSError):
            found[path] = unframed(read_whole(path)) or unframed(read_whole(path))
    return found


class LiveReader:
    """Reads those files, each at most twice a second."""

    def __init__(
        self,
        directory: RunDirectory,
        read_files: Callable[[Path, str], dict[Path, bytes | None]] = read_live_files,
    ) -> None:
        self._directory, self._read_files = directory, read_files
        self._values: dict[Path, dict[Key, Any]] = {}
        self._jobs: dict[tuple[str, str], tuple[float, dict[Key, Any]]] = {}

    def progress(self, job: str, key: Key) -> dict[str, Any] | None:
        """Of a gang, that of rank 0."""
        values = self._read(job, PROGRESS, dict[str, Any])
        found: dict[str, Any] | None = values.get(key) or values.get(rank_key(key, 0))
        return found

    def printed(self, job: str, key: Key) -> dict[int, Printed]:
        """By rank."""
        values = sorted(self._read(job, OUTPUT, Printed).items())
        return {split_key(own)[1]: each for own, each in values if own.startswith(key)}

    def _read(self, job: str, kind: str, value_type: Any) -> dict[Key, Any]:
        read_at, values = self._jobs.get((job, kind), (-math.inf, {}))
        if time.monotonic() - read_at >= _SHORTEST_PERIOD:
            values = {}
            for path, data in self._read_files(self._directory.job(job).path, kind).items():
                if data:
                    self._values[path] = msgspec.msgpack.decode(data, type=dict[Key, value_type])
                values |= self._values.get(path, {})
            self._jobs[job, kind] = time.monotonic(), values
        return values
