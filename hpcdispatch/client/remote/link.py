"""Calls to a host over one ssh connection, which is made again whenever it is lost."""

from __future__ import annotations

import atexit
import math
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
    SilentError,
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
#: In a row: tries that fail otherwise than for the network, and connections that bring no reply.
_MAX_FAILED_STARTS, _MAX_WITHOUT_REPLY = 5, 20
_SLOW_CALL, _PAUSE_AFTER_REFUSAL = 60, 30


class _Call(NamedTuple):
    request: bytes
    reply: Future[Any]


class Link:
    """Calls are made in order. One whose reply was lost is made again, so each must bear that."""

    def __init__(self, host: str, python: str | None) -> None:
        self.host, self.python = host, python
        #: Why it has given up, if it has.
        self.failure: DispatchError | None = None
        self.is_lost = False
        self._changed = threading.Condition()
        #: Those with no reply yet, and how many of them this connection has taken.
        self._calls: deque[_Call] = deque()
        self._sent = 0
        self._is_writing = False
        #: Whether it may go through another ssh's connection, by ControlMaster.
        self._may_share = True
        self._connections_without_reply = 0
        self._waiting_since, self._pid = time.monotonic(), os.getpid()
        self._ssh = Ssh(host, python, prompts=None if can_prompt() else 0)
        self._ssh.start()
        atexit.register(self.close)
        for work in (self._run, self._write):  # Some Pythons start no thread during their exit.
            threading.Thread(target=work, name="hpcdispatch-ssh", daemon=True).start()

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

    def close(self) -> None:
        if os.getpid() == self._pid:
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
            if isinstance(error, DeniedError):
                _note_refusal(self.host, error)
            self._fail(
                DispatchError(
                    f"The connection to {self.host} is lost, and is not tried again. The run goes "
                    f"on with the tasks that have reached it: run the same line again. {error}"
                )
            )

    def _exchange(self) -> str:
        """Take replies until the connection is lost. Returns why."""
        with self._changed:
            self.is_lost = False
            self._changed.notify_all()
        try:
            while True:
                self._take(*self._ssh.receive())
        except LostError as why:
            return str(why)
        finally:
            self.is_lost = True
            self._ssh.end()
            with self._changed:
                self._changed.wait_for(lambda: not self._is_writing)
                self._sent = 0
            self._ssh.close()

    def _write(self) -> None:
        while True:
            with self._changed:
                self._is_writing = False
                self._changed.notify_all()
                self._changed.wait_for(
                    lambda: self.failure or (self._sent < len(self._calls) and not self.is_lost)
                )
                if self.failure:
                    return
                call, self._sent, self._is_writing = self._calls[self._sent], self._sent + 1, True
            with suppress(OSError):  # The reader notices too.
                self._ssh.send(Kind.CALL, call.request)

    def _take(self, kind: int, data: bytearray) -> None:
        if kind == Kind.NOTICE:
            if text := data.decode().removeprefix("hpcdispatch: ").strip():
                say(text)
        elif kind == Kind.HEARTBEAT:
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
                self._waiting_since, self._connections_without_reply = time.monotonic(), 0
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
        self._connections_without_reply += 1
        if self._connections_without_reply > _MAX_WITHOUT_REPLY:
            raise LostError(f"It was lost {_MAX_WITHOUT_REPLY} times with no reply: {why}.")
        say(f"Lost the connection to {self.host}: {why}. The run goes on. Trying again.")
        began, is_reminder_due = time.monotonic(), Every(_REMINDER_PERIOD)
        is_reminder_due(began)
        pause, failed_starts = min(self._connections_without_reply, 5), 0
        while True:
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)
            self._wait_for_call()
            try:
                self._log_in()
                break
            except StartError as error:
                # A shared connection may have died unnoticed, and then all that use it hang.
                self._may_share = self._may_share and not isinstance(error, SilentError)
                if (failed_starts := failed_starts + 1) == _MAX_FAILED_STARTS:
                    raise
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
            self._changed.wait_for(lambda: self._calls or self.failure)
            if self.failure:
                raise LostError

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
        self._ssh = Ssh(self.host, self.python, prompts=prompts, may_share=self._may_share)
        self._ssh.start()


class _Refusal(NamedTuple):
    error: DeniedError
    at: float
    #: For how many seconds no other login is tried. It doubles with each refusal in a row.
    pause: float


_links: dict[tuple[int, str, str | None], Link] = {}
_refusals: dict[str, _Refusal] = {}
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
            link = _links[os.getpid(), host, python] = _new_link(host, python)
        return link


def _new_link(host: str, python: str | None) -> Link:
    """A script that catches errors in a loop must not lock its account either."""
    if (last := _refusals.get(host)) and (left := last.at + last.pause - time.time()) > 0:
        left_words = format_duration(math.ceil(left))
        raise DeniedError(f"This process tries no other login for {left_words}. {last.error}")
    try:
        link = Link(host, python)
    except DeniedError as error:
        _note_refusal(host, error)
        raise
    _refusals.pop(host, None)
    return link


def _note_refusal(host: str, error: DeniedError) -> None:
    pause = 2 * last.pause if (last := _refusals.get(host)) else _PAUSE_AFTER_REFUSAL
    _refusals[host] = _Refusal(error, time.time(), pause)
