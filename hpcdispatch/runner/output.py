"""What tasks print, on its way to the job's log. The log is capped, and keeps both its ends."""

import os
from contextlib import suppress

_HEAD_BYTES = 8 * 2**20
_TAIL_BYTES = 64 * 2**10
_CHUNK = 2**20


class TaskOutput:
    def __init__(self) -> None:
        self.source, self.sink = os.pipe()
        os.set_blocking(self.source, False)
        self._seen = 0
        self._tail = b""

    def pump(self) -> None:
        try:
            data = os.read(self.source, _CHUNK)
        except BlockingIOError:
            return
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
