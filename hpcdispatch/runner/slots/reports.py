"""What a slot's task has reported, in memory that the slot shares with its runner."""

import mmap
import os
import reprlib
import struct
import tempfile
from contextlib import suppress
from typing import Any

import msgspec

from hpcdispatch.journal.live import framed, unframed
from hpcdispatch.journal.records import Key

#: The bytes that the earlier tasks of the slot's batch have printed. The report follows.
_EARLIER_OUTPUT = struct.Struct("<Q")
#: Beyond these, the oldest names are dropped, and a value becomes a short text.
_MAX_NAMES, _MAX_VALUE_BYTES = 100, 200
_SIZE, _USUAL_SIZE = 2**16, 2**10
_encode = msgspec.msgpack.encode


class ReportWriter:
    """The slot's end."""

    def __init__(self, fd: int) -> None:
        self._memory = mmap.mmap(fd, _SIZE)

    def begin_task(self, earlier_output: int) -> None:
        _EARLIER_OUTPUT.pack_into(self._memory, 0, earlier_output)

    def report(self, key: Key, earlier: dict[str, Any], new: dict[str, object]) -> dict[str, Any]:
        """Returns all the task's values as plain data. No value makes it fail."""
        values = earlier | {_short(name): _plain(value) for name, value in new.items()}
        if len(values) > _MAX_NAMES:
            by_age = sorted(values, key=new.__contains__)
            values = {name: values[name] for name in by_age[-_MAX_NAMES:]}
        data = framed(_encode((key, values)))
        self._memory[_EARLIER_OUTPUT.size : _EARLIER_OUTPUT.size + len(data)] = data
        return values


class ReportReader:
    """The runner's end."""

    def __init__(self) -> None:
        with tempfile.TemporaryFile() as file:
            self.fd = os.dup(file.fileno())
        # Written and not just lengthened, or a full disk would be a SIGBUS for the slot.
        os.write(self.fd, bytes(_SIZE))
        self._latest: tuple[Key, dict[str, Any]] = b"", {}

    def earlier_output(self) -> int:
        return int(_EARLIER_OUTPUT.unpack(os.pread(self.fd, _EARLIER_OUTPUT.size, 0))[0])

    def progress(self, key: Key) -> dict[str, Any] | None:
        start = os.pread(self.fd, _USUAL_SIZE, _EARLIER_OUTPUT.size)
        if not any(start[:4]):  # No task of this slot has reported.
            return None
        if data := unframed(start) or unframed(os.pread(self.fd, _SIZE, _EARLIER_OUTPUT.size)):
            self._latest = msgspec.msgpack.decode(data, type=tuple[Key, dict[str, Any]])
        return self._latest[1] if self._latest[0] == key else None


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
