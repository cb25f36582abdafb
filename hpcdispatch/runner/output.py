"""What tasks print, on its way to the job's log. The log is capped, and keeps both its ends."""

import os
import selectors
from collections.abc import Callable
from contextlib import suppress

_HEAD_BYTES = 8 * 2**20
_TAIL_BYTES, _SLOT_TAIL_BYTES = 64 * 2**10, 16 * 2**10
_CHUNK, _LITTLE = 2**20, 2**12
GATHER_SECONDS = 0.003


class SlotOutput:
    """The pipe to which one slot prints, and the end of what has come through it."""

    def __init__(self, to_log: Callable[[bytes], None]) -> None:
        self.source, self.sink = os.pipe()
        os.set_blocking(self.source, False)
        self.is_closed, self._to_log = False, to_log
        #: Since the last `clear`: how many bytes have come, and the last of them.
        self.seen, self.tail = 0, b""

    def read(self) -> int:
        if self.is_closed:
            return 0
        try:
            data = os.read(self.source, _CHUNK)
        except BlockingIOError:
            return 0
        self.is_closed = not data
        self.seen, self.tail = self.seen + len(data), (self.tail + data)[-_SLOT_TAIL_BYTES:]
        self._to_log(data)
        return len(data)

    def clear(self) -> None:
        self.read()
        self.seen, self.tail = 0, b""


class TaskOutput:
    """The output of all slots."""

    def __init__(self) -> None:
        self._pipes = selectors.DefaultSelector()
        #: Readable while any pipe is.
        self.source: int = self._pipes.fileno()
        self._seen = 0
        self._tail = b""

    def open(self) -> SlotOutput:
        pipe = SlotOutput(self._log)
        self._pipes.register(pipe.source, selectors.EVENT_READ, pipe)
        return pipe

    def pump(self) -> bool:
        """Returns whether only a little had come. Then more is best left to gather for a moment."""
        most = 0
        for ready, _ in self._pipes.select(0):
            most = max(most, ready.data.read())
            if ready.data.is_closed:
                self._pipes.unregister(ready.fd)
                os.close(ready.fd)
        return 0 < most < _LITTLE

    def _log(self, data: bytes) -> None:
        room = max(0, _HEAD_BYTES - self._seen)
        if room:
            log(data[:room])
        if len(data) > room:
            if not self._tail:
                log(b"\n[hpcdispatch: log capped at 8 MiB; its end follows when the job ends]\n")
            self._tail = (self._tail + data[room:])[-_TAIL_BYTES:]
        self._seen += len(data)

    def finish(self) -> None:
        self.pump()
        if self._tail:
            dropped = self._seen - _HEAD_BYTES - len(self._tail)
            log(b"[hpcdispatch: %d bytes were left out]\n%b\n" % (dropped, self._tail))


def log(data: bytes) -> None:
    with suppress(OSError):  # A full disk shows when the journal is written.
        os.write(1, data)
