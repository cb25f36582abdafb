"""Calls to a host over one ssh connection, which is made again whenever it is lost."""

from __future__ import annotations

import atexit
import os
import pickle
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

from hpcdispatch.client.remote.protocol import Kind
from hpcdispatch.client.remote.ssh import (
    DeniedError,
    LostError,
    Ssh,
    StartError,
    UnreachableError,
    can_prompt,
)
from hpcdispatch.client.views.console import say, without_bar
from hpcdispatch.errors import DispatchError, UsageError, UsageTypeError
from hpcdispatch.timers import Every
from hpcdispatch.units import format_duration

T = TypeVar("T")

_LONGEST_PAUSE, _REMINDER_PERIOD, _GIVE_UP_AFTER = 60, 600, 86400
#: Tries in a row that were no plain failure of the network, and that brought no reply.
_MAX_DOUBTFUL = 5
_SLOW_CALL = 60


class _Call(NamedTuple):
    request: bytes
    reply: Future[Any]


class Link:
    """Calls are made in order. One whose reply was lost is made again, so each must bear that."""

    def __init__(self, host: str, python: str | None) -> None:
        self.host, self.python = host, python
        #: Why it has given up, if it has.
        self.failure: DispatchError | None = None
        self.is_lost = self._is_closed = False
        self._changed = threading.Condition()
        #: Those with no reply yet, and how many of them this connection has taken.
        self._calls: deque[_Call] = deque()
        self._sent = 0
        self._late_calls: deque[Callable[[], object]] = deque()
        self._tries = self._doubtful = 0
        self._waiting_since, self._pid = time.monotonic(), os.getpid()
        self._ssh = Ssh(host, python, prompts=None if can_prompt() else 0)
        self.greeting = self._ssh.start()
        atexit.register(self.close)
        threading.Thread(target=self._run, name="hpcdispatch-ssh", daemon=True).start()

    def send(
        self, folder: str, function: Callable[..., T], /, *args: Any, **kwargs: Any
    ) -> Future[T]:
        """Have the function called in that folder. Cancelling spares a new connection for it."""
        if os.getpid() != self._pid:
            raise UsageError(f"A forked process cannot use its parent's connection to {self.host}.")
        try:
            request = pickle.dumps((folder, function, args, kwargs), pickle.HIGHEST_PROTOCOL)
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise UsageTypeError(f"That cannot be sent to {self.host}: {error}.") from None
        with self._changed:
            if self.failure:
                raise self.failure
            if not self._calls:
                self._waiting_since = time.monotonic()
            self._calls.append(call := _Call(request, Future()))
            self._changed.notify_all()
        return call.reply

    def send_later(self, function: Callable[[], object]) -> None:
        """For a finalizer, which may run while this thread holds the lock."""
        self._late_calls.append(function)

    def close(self) -> None:
        if os.getpid() == self._pid:
            self._is_closed = True
            self._fail(DispatchError(f"The connection to {self.host} has been closed."))
            self._ssh.end()

    def _fail(self, failure: DispatchError) -> None:
        with self._changed:
            self.failure = self.failure or failure
            calls, self._calls = self._calls, deque()
            self._changed.notify_all()
        for call in calls:
            with suppress(InvalidStateError):
                call.reply.set_exception(self.failure)

    # One connection

    def _run(self) -> None:
        try:
            while True:
                self._reconnect(self._exchange())
        except Exception as error:
            self._fail(
                DispatchError(
                    f"The connection to {self.host} is lost, and is not tried again. The run goes "
                    f"on with the tasks that have reached it: run the same line again. {error}"
                )
            )

    def _exchange(self) -> str:
        """Send calls and take replies until the connection is lost. Returns why."""
        self._sent, self.is_lost = 0, False
        writer = threading.Thread(target=self._write, name="hpcdispatch-ssh", daemon=True)
        writer.start()
        try:
            while True:
                self._take(*self._ssh.receive())
        except LostError as why:
            return str(why)
        finally:
            with self._changed:
                self.is_lost = True
                self._changed.notify_all()
            self._ssh.end()
            writer.join()
            self._ssh.close()

    def _write(self) -> None:
        with suppress(OSError):  # The reader notices too.
            while True:
                with self._changed:
                    self._changed.wait_for(lambda: self.is_lost or self._sent < len(self._calls))
                    if self.is_lost:
                        return
                    call, self._sent = self._calls[self._sent], self._sent + 1
                self._ssh.send(Kind.CALL, call.request)

    def _take(self, kind: int, data: bytearray) -> None:
        if kind == Kind.NOTICE:
            if text := data.decode().removeprefix("hpcdispatch: ").strip():
                say(text)
        elif kind == Kind.HEARTBEAT:
            while self._late_calls:
                self.send("/", self._late_calls.popleft())
            if self._calls and (waited := time.monotonic() - self._waiting_since) > _SLOW_CALL:
                self._waiting_since = time.monotonic() + _REMINDER_PERIOD
                say(
                    f"Still waiting for {self.host}, after {format_duration(round(waited))}. It is "
                    "connected, so its file system or the network may be slow."
                )
        else:
            value = pickle.loads(data)
            with self._changed:
                reply, self._sent = self._calls.popleft().reply, self._sent - 1
                self._waiting_since, self._tries, self._doubtful = time.monotonic(), 0, 0
            with suppress(InvalidStateError):
                if kind == Kind.VALUE:
                    reply.set_result(value)
                elif isinstance(value, DispatchError):
                    reply.set_exception(type(value)(f"On {self.host}: {value}"))
                else:
                    reply.set_exception(value)

    # The next

    def _reconnect(self, why: str) -> None:
        """Only a failure of the network is tried without end. A refused login never is."""
        self._wait_for_call()
        self._doubt(LostError(f"It was lost {_MAX_DOUBTFUL} times with no reply, as {why}."))
        say(f"Lost the connection to {self.host}: {why}. The run goes on. Trying again.")
        began, is_reminder_due = time.monotonic(), Every(_REMINDER_PERIOD)
        is_reminder_due(began)
        while True:
            time.sleep(min(2 ** min(self._tries, 10), _LONGEST_PAUSE))
            self._tries += 1
            self._wait_for_call()
            try:
                self._log_in()
                break
            except StartError as error:
                self._doubt(error)
            except UnreachableError as error:
                if time.monotonic() - began > _GIVE_UP_AFTER:
                    raise
                if is_reminder_due(time.monotonic()):
                    say(f"Still trying to connect. {error}")
        self._waiting_since = time.monotonic()
        say(f"Connected to {self.host} again.")

    def _wait_for_call(self) -> None:
        """An idle client has no reason to ask for a password."""
        with self._changed:
            self._calls = deque(call for call in self._calls if not call.reply.cancelled())
            self._changed.wait_for(lambda: self._calls or self._is_closed)
            if self._is_closed:
                raise LostError

    def _doubt(self, error: Exception) -> None:
        self._doubtful += 1
        if self._doubtful > _MAX_DOUBTFUL:
            raise error

    def _log_in(self) -> None:
        """First with no prompt, so that nobody is asked while the network is down."""
        try:
            self._start(prompts=0)
        except DeniedError:
            if not can_prompt():
                raise
            try:
                with without_bar():
                    self._start(prompts=1)
            except UnreachableError as error:  # It may have sent a password by then.
                raise StartError(str(error)) from None

    def _start(self, *, prompts: int) -> None:
        self._ssh = Ssh(self.host, self.python, prompts=prompts)
        self._ssh.start()


_links: dict[tuple[int, str, str | None], Link] = {}
_opening = threading.Lock()


def open_link(host: str, python: str | None, *, is_any_python: bool) -> Link:
    """This process's connection to the host. It is made if there is none that suits."""
    with _opening:
        usable = {
            key[2]: link
            for key, link in _links.items()
            if key[:2] == (os.getpid(), host) and not link.failure
        }
        link = usable.get(python) or (is_any_python and next(iter(usable.values()), None))
        if not link:
            link = _links[os.getpid(), host, python] = Link(host, python)
        return link
