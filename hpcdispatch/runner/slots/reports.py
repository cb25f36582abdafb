"""What a slot's task has reported, in memory that the slot shares with its runner."""

import itertools
import mmap
import os
import reprlib
import struct
from contextlib import suppress
from typing import Any

import msgspec

from hpcdispatch.file_io import shared_file
from hpcdispatch.journal.live import framed, unframed
from hpcdispatch.journal.records import Key

#: The bytes that the earlier tasks of the slot's batch have printed. The report follows.
_EARLIER_OUTPUT = struct.Struct("<Q")
#: Beyond these, further names are ignored, and a value becomes a short text.
_MAX_NAMES, _MAX_VALUE_BYTES = 100, 200
_SIZE, _USUAL_SIZE = 2**16, 2**10
_encode = msgspec.msgpack.encode


class Report(msgspec.Struct, array_like=True):
    key: Key
    progress: dict[str, Any] | None = None
    #: Those to which its command prints.
    files: list[bytes] = []

    def add(self, values: dict[str, object]) -> None:
        """They are kept as plain data. No value makes this fail."""
        progress = (self.progress or {}) | {_short(name): _plain(v) for name, v in values.items()}
        is_over = len(progress) > _MAX_NAMES
        self.progress = (
            dict(itertools.islice(progress.items(), _MAX_NAMES)) if is_over else progress
        )


class ReportWriter:
    """The slot's end."""

    def __init__(self, fd: int) -> None:
        self._memory = mmap.mmap(fd, _SIZE)

    def begin_task(self, earlier_output: int) -> None:
        _EARLIER_OUTPUT.pack_into(self._memory, 0, earlier_output)

    def write(self, report: Report) -> None:
        data = framed(_encode(report))
        self._memory[_EARLIER_OUTPUT.size : _EARLIER_OUTPUT.size + len(data)] = data


class ReportReader:
    """The runner's end."""

    def __init__(self) -> None:
        self.fd = shared_file(_SIZE)
        self._latest = Report(b"")

    def earlier_output(self) -> int:
        return int(_EARLIER_OUTPUT.unpack(os.pread(self.fd, _EARLIER_OUTPUT.size, 0))[0])

    def read(self, key: Key) -> Report:
        start = os.pread(self.fd, _USUAL_SIZE, _EARLIER_OUTPUT.size)
        if any(start[:4]):  # Else no task of this slot has reported.
            data = unframed(start) or unframed(os.pread(self.fd, _SIZE, _EARLIER_OUTPUT.size))
            self._latest = msgspec.msgpack.decode(data, type=Report) if data else self._latest
        return self._latest if self._latest.key == key else Report(key)


def _plain(value: Any) -> object:
    if type(value) in (float, bool) or (type(value) is int and abs(value) < 2**63):
        return value
    with suppress(Exception):
        if len(data := _encode(value, enc_hook=_numbers_in)) <= _MAX_VALUE_BYTES:
            # Through JSON's types, so that `status --json` can show it.
            return msgspec.to_builtins(msgspec.msgpack.decode(data), str_keys=True)
    return _short(value if isinstance(value, str) else reprlib.repr(value))


def _numbers_in(array: Any) -> object:
    """Those of a NumPy or PyTorch value, if they are few."""
    if array.nbytes > _MAX_VALUE_BYTES:
        raise TypeError
    return array.tolist()


def _short(text: str) -> str:
    return text.encode(errors="backslashreplace")[:200].decode(errors="ignore")
