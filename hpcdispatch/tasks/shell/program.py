"""Running one program to its end."""

import os
import select
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from hpcdispatch.processes import Child


class Tail:
    """The last bytes of a stream."""

    def __init__(self, limit: int) -> None:
        #: How many bytes have been added.
        self.seen = 0
        self._limit = limit
        self._kept = bytearray()

    def add(self, data: bytes) -> None:
        self.seen += len(data)
        self._kept += data
        del self._kept[: -self._limit]

    def take(self) -> str:
        """The text so far. A byte that is not UTF-8 reads like \\xff."""
        if not self.seen:
            return ""
        escaped = self._kept.decode(errors="backslashreplace").encode()
        text = escaped[-self._limit :].decode(errors="ignore")
        if self.seen > self._limit or len(escaped) > self._limit:
            text = f"[hpcdispatch: only the end of {self.seen:,} bytes is kept]\n{text}"
        self.seen, self._kept = 0, bytearray()
        return text


#: Both tails together fit into a journal record, and so need no file.
TAIL_BYTES = 30_000
_TICK, _FIRST_PAUSE = 0.1, 0.00005


class Program:
    """What it leaves running in the background ends when it is closed."""

    def __init__(self, argv: Sequence[str], **popen: Any) -> None:
        self.stdout, self.stderr = Tail(TAIL_BYTES), Tail(TAIL_BYTES)
        self._pipes: dict[int, Tail] = {}
        self._poll = select.poll()
        sinks = []
        for name, tail in (("stdout", self.stdout), ("stderr", self.stderr)):
            if name not in popen:
                source, popen[name] = os.pipe()
                sinks.append(popen[name])
                self._pipes[source] = tail
                self._poll.register(source, select.POLLIN)
        try:
            self._child = Child(argv, **popen)
        except BaseException:
            sinks += self._pipes
            raise
        finally:
            for sink in sinks:
                os.close(sink)

    def wait(self, echo: Callable[[bytes], object], meanwhile: Callable[[], None]) -> int:
        """Returns its status. `meanwhile` is called at least ten times a second."""
        pause = _FIRST_PAUSE
        while (status := self._child.reap()) is None:
            meanwhile()
            if self._pipes:
                self._read(echo, _TICK)
            else:
                time.sleep(pause)
                pause = min(2 * pause, _TICK / 5)
        self._read(echo, 0)
        return status

    def wait_for_rest(self, echo: Callable[[bytes], object], is_worth: Callable[[], bool]) -> None:
        """Wait for the processes that it has left, while that `is_worth` it."""
        with suppress(ProcessLookupError, PermissionError):
            while is_worth():
                os.killpg(self.pid, 0)
                self._read(echo, _TICK)

    def close(self) -> None:
        self._child.kill()
        for source in self._pipes:
            os.close(source)

    def _read(self, echo: Callable[[bytes], object], timeout: float) -> None:
        for source, _ in self._poll.poll(timeout * 1000):
            if data := os.read(source, 2**20):
                self._pipes[source].add(data)
                echo(data)
            else:
                self._poll.unregister(source)
                del self._pipes[source]
                os.close(source)

    @property
    def peak_memory(self) -> int:
        return self._child.peak_memory

    @property
    def pid(self) -> int:
        return self._child.process.pid
