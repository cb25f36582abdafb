"""Append-only journal files."""

import functools
import itertools
import os
import struct
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, Generic, TypeVar
from zlib import crc32

import msgspec

from hpcdispatch.errors import UsageError
from hpcdispatch.file_io import read_part, sync_directory
from hpcdispatch.journal.pages import Frame
from hpcdispatch.journal.records import Accepted, Blob, Record, Stored
from hpcdispatch.retries import retried

R = TypeVar("R")

_MARKER = b"\xc1hd\n"  # MessagePack never begins a value with 0xc1.
_HEADER = struct.Struct("<4sII")  # marker, length, checksum
_READ_SIZE = 2**20
_OFFLOAD_FROM = 500
_decoder = functools.cache(msgspec.msgpack.Decoder)


def _checksum_seed(path: Path) -> int:
    # A task's result may hold the bytes of some other journal. They must not pass as records.
    return crc32(f"{path.parent.name}/{path.name}".encode())


def framer(path: Path) -> Callable[[Record], bytes]:
    """Gives a record's bytes in that journal."""
    seed, encode = _checksum_seed(path), msgspec.msgpack.Encoder().encode

    def frame(record: Record) -> bytes:
        body = encode(record)
        return _HEADER.pack(_MARKER, len(body), crc32(body, seed)) + body

    return frame


class JournalWriter:
    """Appends records. Several processes may share a file if they are on one host."""

    def __init__(self, path: Path, *, is_shared: bool = False) -> None:
        self.path, self._frame = path, framer(path)
        self._fd = retried(self._open)(os.O_APPEND)
        self._entry_synced = self._has_failed = False
        #: What a sole writer has appended since its last sync, and where that begins.
        self._unsynced: list[bytes] | None = None if is_shared else []
        self._synced = retried(os.fstat)(self._fd).st_size

    def _open(self, flags: int) -> int:
        return os.open(self.path, os.O_WRONLY | os.O_CREAT | flags, 0o600)

    def append(self, *records: Record) -> list[bytes]:
        """Returns the bytes that it wrote for each."""
        framed = [self._frame(records[0])] if len(records) == 1 else [*map(self._frame, records)]
        data, written = b"".join(framed), 0
        # Only a full disk cuts a write short, and then the next write says so.
        while written < len(data):
            written += self._write(data[written:])
        return framed

    @retried
    def _write(self, data: bytes) -> int:
        if self._has_failed:
            self._recover()
        self._has_failed = True
        count = os.write(self._fd, data)
        self._has_failed = False
        if self._unsynced is not None:
            self._unsynced.append(data[:count])
        return count

    @retried
    def sync(self) -> None:
        if self._has_failed:
            self._recover()
        self._has_failed = True
        os.fsync(self._fd)
        self._has_failed = False
        if self._unsynced:
            self._synced += sum(map(len, self._unsynced))
            self._unsynced.clear()
        if not self._entry_synced:
            sync_directory(self.path.parent)
            sync_directory(self.path.parent.parent)
            self._entry_synced = True

    def _recover(self) -> None:
        """Open the file again. An error may have dropped earlier writes, or kept the failed one."""
        if self._unsynced is not None:
            with os.fdopen(self._open(0), "wb") as file:
                file.seek(self._synced)
                file.writelines(self._unsynced)
                file.truncate()
        stale, self._fd = self._fd, self._open(os.O_APPEND)
        with suppress(OSError):
            os.close(stale)

    def close(self) -> None:
        os.close(self._fd)


class JournalReader(Generic[R]):
    """Follows a journal, giving each valid record once.

    Unreadable bytes never hold up the records after them. On a shared file system they may be
    a write that has not shown yet, so they are remembered, and looked at again on each `read`.
    """

    def __init__(self, path: Path, record_type: Any) -> None:
        self.path = path
        #: Ranges of unreadable bytes that have valid records after them.
        self.gaps: list[tuple[int, int]] = []
        #: Where the last valid record ends.
        self.offset = 0
        #: What has been seen beyond `offset`: so far, no whole record.
        self.tail = b""
        #: Whether the last `read` found no file.
        self.is_missing = False
        self._seed = _checksum_seed(path)
        self._decode = _decoder(record_type).decode
        self._wrap: Callable[[Any, int, bytes], R] | None = None

    @property
    def position(self) -> int:
        """Where the bytes for the next `feed` begin."""
        return self.offset + len(self.tail)

    def read(self, limit: int | None = None) -> Iterable[R]:
        """The new records in the file, or in its first `limit` bytes."""
        return itertools.chain.from_iterable(self.read_in_parts(limit))

    def read_in_parts(self, limit: int | None = None) -> Iterator[list[R]]:
        """The same, some at a time. After each part, `offset` and `gaps` tell what is left."""
        for start, end in self.gaps[:]:
            data, _ = read_part(self.path, start, end - start)
            self.gaps.remove((start, end))
            records, scanned = self._scan(data, start)
            if start + scanned < end:
                self.gaps.append((start + scanned, end))
            yield records
        self.tail, end = b"", sys.maxsize if limit is None else limit
        while (wanted := min(_READ_SIZE + len(self.tail), end - self.position)) > 0:
            data, length = read_part(self.path, self.position, wanted)
            self.is_missing, end = length is None, min(end, length or 0)
            if not data:
                return
            yield self.feed(data)

    def feed(self, data: bytes) -> list[R]:
        """The new records in the file's next bytes, however those came here."""
        data = self.tail + data
        records, scanned = self._scan(data, self.offset)
        self.offset += scanned
        self.tail = data[scanned:]
        return records

    def _scan(self, data: bytes, base: int) -> tuple[list[R], int]:
        records: list[R] = []
        unpack, decode, seed, size = _HEADER.unpack_from, self._decode, self._seed, _HEADER.size
        valid_until, start, wrap = 0, 0, self._wrap
        last_start = len(data) - size
        while 0 <= start <= last_start:
            marker, length, checksum = unpack(data, start)
            body_start = start + size
            is_whole = marker == _MARKER and 0 < length <= last_start - start
            if is_whole and crc32(body := data[body_start : body_start + length], seed) == checksum:
                if start > valid_until:
                    self.gaps.append((base + valid_until, base + start))
                try:
                    record = decode(body)
                except msgspec.ValidationError as error:
                    raise UsageError(
                        f"{self.path} holds a record that only a newer hpcdispatch reads "
                        f"({error}). Upgrade hpcdispatch to open the run."
                    ) from None
                valid_until = body_start + length
                records.append(
                    wrap(record, base + start, data[start:valid_until]) if wrap else record
                )
                start = valid_until
            else:
                start = data.find(_MARKER, start + 1)
        return records, valid_until


class FrameReader(JournalReader[Frame]):
    """Follows a client's or a manager's journal, and tells where each record lies."""

    def __init__(
        self, path: Path, record_type: Any, offset: int = 0, *, offloads: bool = True
    ) -> None:
        super().__init__(path, record_type)
        self._offloads = offloads
        self.name, self.offset, self._wrap = "/".join(path.parts[-3:]), offset, self._frame

    def skip(self, records: Iterable[Record], written: Iterable[bytes]) -> Iterator[Frame]:
        """Pass over records that this process has just appended."""
        for record, data in zip(records, written, strict=True):
            self.offset += len(data)
            yield self._frame(record, self.offset - len(data), data)

    def _frame(self, record: Record, offset: int, data: bytes) -> Frame:
        frame = Frame(record, self.name, offset, data)
        if type(record) is Accepted and len(data) > _OFFLOAD_FROM and self._offloads:
            _offload(record, frame)
        return frame


def _offload(record: Accepted, frame: Frame) -> None:
    """Have its larger results point into the journal, so that they can be passed on unread."""
    start = 0

    def locate(value: Stored) -> Stored:
        nonlocal start
        if type(value) is not bytes or len(value) <= _OFFLOAD_FROM:
            return value
        offset = frame.data.index(value, start)
        start = offset + len(value)
        return Blob(frame.journal, (frame.offset + offset, len(value), crc32(value)))

    for outcome in record.outcomes:
        if type(value := outcome.value) is bytes and len(value) > _OFFLOAD_FROM:
            outcome.value = locate(value)
        if outcome.reads:
            outcome.reads = list(map(locate, outcome.reads))
