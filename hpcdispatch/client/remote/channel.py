"""One client's use of a link: writes that nobody waits for, and waits that Ctrl-C can end."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from hpcdispatch.client.connection import unwritable
from hpcdispatch.client.location import check_time_limit
from hpcdispatch.errors import DispatchError
from hpcdispatch.file_io import Buffer, write_at

if TYPE_CHECKING:
    from hpcdispatch.client.remote.location import RemoteLocation

T = TypeVar("T")
Write = tuple[Callable[..., object], tuple[Any, ...]]

#: A writer waits while so many bytes have yet to be sent.
_MAX_QUEUED = 2**21
#: How long a user who is leaving waits for a connection that seems to work.
_GOODBYE_SECONDS = 5


class Channel:
    """Writes go in order and in batches, one at a time. None is made after one has failed."""

    def __init__(self, location: RemoteLocation) -> None:
        self._link, self._folder, self._run = location.link, location.folder, str(location)
        #: Until when a wait may last.
        self.deadline = math.inf
        self._lock = threading.RLock()
        self._queued: list[Write] = []
        self._queued_bytes = 0
        self._batch: Future[None] | None = None
        #: How many writes were asked for, and how many of them are done.
        self._asked = self._done = 0
        self._has_written = threading.Condition(self._lock)
        self._failure: BaseException | None = None

    def send(self, function: Callable[..., T], /, *args: Any) -> Future[T]:
        return self._link.send(self._folder, function, *args)

    def call(self, function: Callable[..., T], /, *args: Any) -> T:
        reply = self.send(function, *args)
        try:
            self.wait(reply)
            return reply.result()
        finally:
            reply.cancel()

    def wait(self, reply: Future[Any], until: float = math.inf) -> bool:
        """Returns whether it has come."""
        while not wait([reply], 0.2).done and time.monotonic() < until:
            self._check_deadline()
        return reply.done()

    def hurry(self) -> None:
        self.deadline = time.monotonic() + _GOODBYE_SECONDS * (not self._link.is_lost)

    def _check_deadline(self) -> None:
        check_time_limit()
        if time.monotonic() > self.deadline:
            raise DispatchError(
                f"Leaving without an answer from {self._link.host}. The run goes on with the tasks "
                f"that have reached it. See it with `hpcdispatch status {self._run}`, or run the "
                "same line again."
            )

    # Writes

    def write(self, function: Callable[..., object], *args: Any, size: int = 0) -> None:
        """Have a function called that returns only once its work is on disk."""
        with self._lock:
            self.check()
            self._queued.append((function, args))
            self._note_write(size)

    def write_at(self, path: Path, offset: int, data: Buffer, mode: int = 0o600) -> None:
        with self._lock:
            function, last = self._queued[-1] if self._queued else (None, ())
            if function is write_at and (last[0], last[1] + len(last[2])) == (path, offset):
                self.check()
                last[2].extend(data)
                self._note_write(len(data))
            else:
                self.write(write_at, path, offset, bytearray(data), mode, size=len(data))

    def _note_write(self, size: int) -> None:
        self._asked, self._queued_bytes = self._asked + 1, self._queued_bytes + size
        if not self._batch:
            self._send_batch()

    def _send_batch(self) -> None:
        writes, self._queued, self._queued_bytes, asked = self._queued, [], 0, self._asked
        try:
            self._batch = self.send(_make_writes, writes)
        except DispatchError as error:
            self._failure = error
        else:
            self._batch.add_done_callback(lambda batch: self._end_batch(batch, asked))

    def _end_batch(self, batch: Future[None], asked: int) -> None:
        with self._lock:
            self._batch, self._done = None, asked
            error = self._failure or batch.exception()  # A cancel comes only after a failure.
            self._failure = unwritable(self._run, error) if isinstance(error, OSError) else error
            if self._queued and not self._failure:
                self._send_batch()
            self._has_written.notify_all()

    def check(self) -> None:
        if self._failure:
            raise self._failure

    def wait_for_room(self) -> None:
        self._wait(lambda: self._queued_bytes < _MAX_QUEUED)

    def finish_writes(self) -> None:
        """Wait until those so far are done, or one has failed."""
        asked = self._asked
        self._wait(lambda: self._done >= asked)

    def _wait(self, condition: Callable[[], bool]) -> None:
        with self._lock:
            while not (condition() or self._failure):
                try:
                    self._check_deadline()
                except DispatchError as error:
                    self._failure = error
                    if self._batch:
                        self._batch.cancel()
                    raise
                self._has_written.wait(0.2)


def _make_writes(writes: list[Write]) -> None:
    for function, args in writes:
        function(*args)
