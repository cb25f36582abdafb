"""What tasks print, on its way to the job's log. The log is capped, and keeps both its ends."""

import os
from contextlib import suppress

_HEAD_BYTES = 8 * 2**20
_TAIL_BYTES = 64 * 2**10
_CHUNK, _LITTLE = 2**20, 2**12
GATHER_SECONDS = 0.003


class TaskOutput:
    def __init__(self) -> None:
        self.source, self.sink = os.pipe()
        os.set_blocking(self.source, False)
        self._seen = 0
        self._tail = b""

    def pump(self) -> bool:
        """Returns whether only a little had come. Then more is best left to gather for a moment."""
        try:
            data = os.read(self.source, _CHUNK)
        except BlockingIOError:
            return False
        room = max(0, _HEAD_BYTES - self._seen)
        if room:
            log(data[:room])
        if len(data) > room:
            if not self._tail:
                log(b"\n[hpcdispatch: log capped at 8 MiB; its end follows when the job ends]\n")
            self._tail = (self._tail + data[room:])[-_TAIL_BYTES:]
        self._seen += len(data)
        return len(data) < _LITTLE

    def finish(self) -> None:
        self.pump()
        if self._tail:
            dropped = self._seen - _HEAD_BYTES - len(self._tail)
            log(b"[hpcdispatch: %d bytes were left out]\n%b\n" % (dropped, self._tail))


def log(data: bytes) -> None:
    with suppress(OSError):  # A full disk shows when the journal is written.
        os.write(1, data)
