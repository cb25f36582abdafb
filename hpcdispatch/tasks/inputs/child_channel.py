"""How the workers of a task's process pool tell the slot what they have read."""

import fcntl
import os
import tempfile
from collections.abc import Iterator

import msgspec

from hpcdispatch.tasks.reads import FileStat, Read


class ChildRead(msgspec.Struct, array_like=True):
    """A child's report of a file that it read, that it named with this status, or that it wrote."""

    path: bytes
    read: Read | None = None
    status: FileStat | None = None


_decode = msgspec.msgpack.Decoder(ChildRead).decode


class ChildChannel:
    """Two nameless files: one of reports, and one whose size counts the times they were taken."""

    def __init__(self, paths: list[str] | None = None) -> None:
        """A child that was not forked opens its parent's `paths`."""
        self._reports, self._turns = (
            open(path, "a+b", buffering=0) if path else tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115
            for path in paths or ("", "")
        )
        fcntl.fcntl(self._reports, fcntl.F_SETFL, os.O_APPEND)  # A temporary file lacks it.
        files = self._reports, self._turns
        self.paths = paths or [f"/proc/{os.getpid()}/fd/{file.fileno()}" for file in files]
        self._turn = 0

    def send(self, report: ChildRead) -> None:
        data = msgspec.msgpack.encode(report)
        self._reports.write(len(data).to_bytes(4, "big") + data)

    def is_new_turn(self) -> bool:
        """Whether the slot has moved on, so that a worker must report its reads again."""
        before, self._turn = self._turn, os.fstat(self._turns.fileno()).st_size
        return self._turn != before

    def take(self) -> Iterator[ChildRead]:
        size = os.fstat(self._reports.fileno()).st_size
        if data := os.pread(self._reports.fileno(), size, 0):
            self._reports.truncate(0)
            self._turns.write(b".")
        start = 0
        while (end := start + 4 + int.from_bytes(data[start : start + 4], "big")) <= len(data):
            yield _decode(data[start + 4 : end])
            start = end
