"""The runner's end of exchanges: a Unix socket to which its engine worker relays requests."""

import socket
from collections.abc import Iterator
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

import msgspec

from hpcdispatch.engines.messages import WAKE, Reply, Request

_decode = msgspec.msgpack.Decoder(Request).decode


class ExchangeServer:
    def __init__(self, path: Path) -> None:
        #: The request that awaits its reply, and when that is due even with no news.
        self.held: Request | None = None
        self.due = 0.0
        self.answered_at = 0.0
        self._caller: Connection | None = None
        self._callers: list[Connection] = []
        self._latest = (0, 0)
        self._is_woken = False
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(str(path))
        self._listener.listen()
        self._listener.setblocking(False)

    def readables(self) -> list[socket.socket | Connection]:
        return [self._listener, *self._callers]

    def receive(self, now: float) -> Iterator[Request]:
        """The new requests. One that comes again is held like any other, but not acted on twice."""
        with suppress(BlockingIOError):
            while True:
                accepted, _ = self._listener.accept()
                accepted.setblocking(True)
                self._callers.append(Connection(accepted.detach()))
        for caller in [caller for caller in self._callers if caller.poll()]:
            self._callers.remove(caller)
            with suppress(EOFError, OSError):
                if (message := caller.recv_bytes()) == WAKE:
                    # It may overtake the request that it is meant for.
                    self.due, self._is_woken = now, self.held is None
                    caller.send_bytes(WAKE)
                elif (request := _decode(message)).number >= self._latest:
                    self.held, self._caller = request, caller
                    self.due = now if self._is_woken else now + request.max_wait
                    is_new, self._latest = request.number > self._latest, request.number
                    self._is_woken = False
                    if is_new:
                        yield request

    def answer(self, reply: Reply, now: float) -> None:
        assert self._caller
        with self._caller, suppress(OSError):
            self._caller.send_bytes(msgspec.msgpack.encode(reply))
        self.held, self._caller, self.answered_at = None, None, now
