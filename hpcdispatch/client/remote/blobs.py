"""A remote run's stored values, each of which crosses the connection once."""

from __future__ import annotations

import bisect
import functools
import itertools
import os
import shutil
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from hpcdispatch.client.remote.channel import Channel
from hpcdispatch.errors import DispatchError
from hpcdispatch.file_io import Buffer, is_absent, sync_directory
from hpcdispatch.journal import pickles
from hpcdispatch.journal.directory import INLINE_LIMIT, BadBlobError, RunDirectory, digest_of
from hpcdispatch.journal.records import Blob, Stored
from hpcdispatch.journal.task_table import TaskTable
from hpcdispatch.retries import retried

T = TypeVar("T")

#: A file goes in parts of this size, so that a lost connection costs little of it.
CHUNK = 2**21
_MAX_AHEAD = CHUNK // INLINE_LIMIT
#: A smaller value is sent without asking whether the run has it, which would take longer.
_ASKED_FROM = 2**18
#: `clean` spares the values of a client that has written within a day.
_TRUSTED_FOR = 3600
#: The share of the free temporary space that the cache may take, before it is emptied.
_CACHE_SHARE = 0.25


def no_room(error: OSError) -> DispatchError:
    return DispatchError(
        f"A temporary file in {tempfile.gettempdir()} cannot be written: {error.strerror}. Free "
        "some space, or set TMPDIR. Nothing in the run is lost."
    )


class _Cache:
    """What this process has seen of a run's files, at the same places in a temporary folder.

    A part that has not come is a hole. It fails its checksum, as does one that has changed.
    """

    def __init__(self) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="hpcdispatch-")
        self.directory = RunDirectory(Path(self._folder.name, "run"))
        #: For each journal, the start and the end of each part that has come, in order.
        self._parts: defaultdict[str, list[tuple[int, int]]] = defaultdict(list)
        self._size, self._limit = 0, _CACHE_SHARE * shutil.disk_usage(self._folder.name).free

    def make_room(self) -> None:
        if self._size > self._limit:
            self._size = 0
            self._parts.clear()
            shutil.rmtree(self.directory.path, ignore_errors=True)

    def put(self, blob: Blob, offset: int, data: Buffer) -> None:
        path = self.directory.file_of(blob)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
                file.seek(offset)
                self._size += file.write(data)
        except OSError as error:
            raise no_room(error) from None
        if blob.span:
            bisect.insort(self._parts[blob.name], (offset, offset + len(data)))

    def holes(self, blob: Blob, start: int, end: int) -> list[tuple[int, int]]:
        """The offset and the length of each part of that range which has not come."""
        found = []
        for begins, ends in [*self._parts[blob.name], (end, end)]:
            if start < min(begins, end):
                found.append((start, min(begins, end) - start))
            start = max(start, ends)
        return found


@functools.cache
def _cache_of(run: Path) -> _Cache:
    return _Cache()


class RemoteBlobs:
    """See `Blobs`."""

    def __init__(self, channel: Channel, directory: RunDirectory, run: Path) -> None:
        self._channel, self._directory, self._run = channel, directory, run
        self.before_storing: Callable[[], object] = lambda: None
        #: It tells which blobs the run is likely to have, and which may be read next.
        self.table = TaskTable({})
        self._task_numbers: dict[str, int] = {}
        self._indexed = 0
        self._files_ahead = 0
        self._stored_at: dict[str, float] = {}
        #: How much of a journal to fetch at the next miss. Values are mostly read in order.
        self._read_ahead = INLINE_LIMIT

    # Storing

    def store(self, *parts: Buffer) -> Stored:
        return b"".join(parts) if sum(map(len, parts)) <= INLINE_LIMIT else self.store_blob(*parts)

    def store_blob(self, *parts: Buffer) -> Blob:
        self.before_storing()
        blob, size, now = Blob(digest_of(*parts)), sum(map(len, parts)), time.time()
        if now - self._stored_at.get(blob.name, 0) > _TRUSTED_FOR:
            may_have = size >= _ASKED_FROM or blob.name in self.table.argument_files
            if not (may_have and self._channel.call(self._directory.keep_blob, blob)):
                self._send(blob, parts, size)
            with suppress(DispatchError):  # For the rows that show it.
                (cache := _cache_of(self._run)).make_room()
                for offset, chunk in _chunks(parts):
                    cache.put(blob, offset, chunk)
            self._stored_at[blob.name] = now
        return blob

    def _send(self, blob: Blob, parts: tuple[Buffer, ...], size: int) -> None:
        channel, directory = self._channel, self._directory
        channel.wait_for_room()
        if size <= CHUNK:
            channel.write(directory.store_blob, b"".join(parts), size=size)
            return
        draft = directory.blobs / f".{os.urandom(6).hex()}.{blob.name}"
        for offset, chunk in _chunks(parts):
            channel.wait_for_room()
            channel.write_at(draft, offset, chunk)
        channel.write(_finish_blob, directory, draft, blob)

    # Fetching

    def fetch(self, value: Stored, latency: float = 0) -> Buffer:
        if isinstance(value, bytes):
            return value
        offset, length = value.span[:2] if value.span else (0, None)
        return self._fetched(value, offset, length, latency, lambda cache: cache.fetch(value))

    def fetch_part(self, blob: Blob, offset: int, length: int, digest: str) -> bytearray:
        return self._fetched(
            blob, offset, length, 0, lambda cache: cache.fetch_part(blob, offset, length, digest)
        )

    def unpickle(self, value: Stored, latency: float = 0) -> Any:
        return pickles.load(self.fetch(value, latency))

    def _fetched(
        self,
        blob: Blob,
        offset: int,
        length: int | None,
        latency: float,
        read: Callable[[RunDirectory], T],
    ) -> T:
        cache, deadline = _cache_of(self._run), time.monotonic() + latency
        with suppress(BadBlobError, FileNotFoundError):
            return read(cache.directory)
        self._channel.finish_writes()
        cache.make_room()
        if blob.span:
            end = offset + max(length or 0, self._read_ahead)
            self._read_ahead = min(2 * self._read_ahead, CHUNK)
            for hole in cache.holes(blob, offset, end):
                self._download(cache, blob, *hole)
        elif length is None:
            self._download_with_next(cache, blob)
        with suppress(BadBlobError, FileNotFoundError):
            return read(cache.directory)
        while True:
            is_found = self._download(cache, blob, offset, length)
            with suppress(BadBlobError, FileNotFoundError):
                return read(cache.directory)
            if time.monotonic() >= deadline:
                problem = "damaged" if is_found else "missing"
                raise BadBlobError(
                    f"The stored value {self._directory.file_of(blob)} is {problem}."
                )
            time.sleep(1)

    def _download_with_next(self, cache: _Cache, blob: Blob) -> None:
        """Get a smaller result together with those of the next tasks: more of them each time."""
        files, numbers = self.table.result_files, self._task_numbers
        if blob.name not in numbers:
            known, self._indexed = self._indexed, len(files)
            numbers.update((n, t) for t, n in [*itertools.islice(files.items(), known, None)])
        count, self._files_ahead = self._files_ahead, min(2 * self._files_ahead + 1, _MAX_AHEAD)
        if not count or (number := numbers.get(blob.name)) is None:
            return
        names = filter(None, map(files.get, range(number + 1, number + 1 + count)))
        later = (Blob(name) for name in dict.fromkeys(names) if name != blob.name)
        wanted = [blob, *(each for each in later if not cache.directory.file_of(each).exists())]
        found = self._channel.call(_read_small, [*map(self._directory.file_of, wanted)])
        for each, data in zip(wanted, found, strict=False):
            cache.put(each, 0, data)

    def _download(self, cache: _Cache, blob: Blob, offset: int, length: int | None) -> bool:
        """Returns whether the run has the file."""
        path, end = self._directory.file_of(blob), None if length is None else offset + length
        if end is None:
            cache.directory.file_of(blob).unlink(missing_ok=True)  # A damaged copy may be longer.
        while wanted := CHUNK if end is None else min(CHUNK, end - offset):
            if (data := self._channel.call(_read, path, offset, wanted)) is None:
                return False
            cache.put(blob, offset, data)
            if len(data) < wanted:
                break
            offset += wanted
        return True


def _chunks(parts: tuple[Buffer, ...]) -> list[tuple[int, memoryview]]:
    """Each with its offset."""
    found, offset = list[tuple[int, memoryview]](), 0
    for part in (memoryview(each) for each in parts):
        found += ((offset + at, part[at : at + CHUNK]) for at in range(0, len(part), CHUNK))
        offset += len(part)
    return found


@retried
def _read(path: Path, offset: int, length: int) -> bytes | None:
    with suppress(FileNotFoundError), path.open("rb") as file:
        file.seek(offset)
        return file.read(length)
    return None


def _read_small(paths: list[Path]) -> list[bytes]:
    """As many of the first files as are whole within one chunk."""
    found, left = [], CHUNK
    for path in paths:
        if not (data := _read(path, 0, left + 1)) or len(data) > left:
            break
        found.append(data)
        left -= len(data)
    return found


@retried
def _finish_blob(directory: RunDirectory, draft: Path, blob: Blob) -> None:
    """If this call is a repeat, the draft is gone or has only its last chunks."""
    if not is_absent(path := directory.file_of(blob)) and directory.keep_blob(blob):
        draft.unlink(missing_ok=True)
    else:
        draft.replace(path)
        sync_directory(path.parent)
