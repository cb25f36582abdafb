"""Retrying calls to a shared file system, whose errors mostly pass. Nothing else retries them."""

import errno
import functools
import socket
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import ParamSpec, TypeVar

from hpcdispatch.units import format_duration

P = ParamSpec("P")
T = TypeVar("T")

#: What NFS, Lustre and GPFS answer while a server fails over, or after it has evicted a client.
_TRANSIENT = {
    number
    for number, name in errno.errorcode.items()
    if name in ("EIO", "ESTALE", "ETIMEDOUT", "ESHUTDOWN", "ENOTCONN", "EHOSTDOWN", "EREMOTEIO")
}
#: For the run's own files, and for a task's, whose errors the task itself should get to see.
RUN_TIMEOUT, TASK_TIMEOUT = 300.0, 15.0
_FIRST_REPORT, _REPORT_PERIOD = 2.0, 60.0


class PersistentError(OSError):
    """An error on the run's own files that did not pass in time."""


def is_transient(error: BaseException) -> bool:
    return type(error) is not PersistentError and getattr(error, "errno", None) in _TRANSIENT


def retried(operation: Callable[P, T], *, for_task: bool = False) -> Callable[P, T]:
    """The operation, repeated while it meets transient errors. It must bear repeating."""

    @functools.wraps(operation)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return operation(*args, **kwargs)
        except OSError as error:
            if not is_transient(error):
                raise
            first = error
        return _retry(lambda: operation(*args, **kwargs), first, for_task)

    return call


def _retry(operation: Callable[[], T], error: OSError, for_task: bool) -> T:
    timeout = TASK_TIMEOUT if for_task else RUN_TIMEOUT
    began, report_after = time.monotonic(), _FIRST_REPORT
    while (waited := time.monotonic() - began) < timeout:
        if waited >= report_after:
            report_after += _REPORT_PERIOD
            _report(error, timeout - waited)
        time.sleep(min(0.01 + waited / 4, 2))
        try:
            return operation()
        except OSError as latest:
            if not is_transient(latest):
                raise
            error = latest
    if for_task:
        raise error
    lasting = f"{error.strerror} (for {format_duration(timeout)}, on {socket.gethostname()})"
    raise PersistentError(error.errno, lasting, error.filename)


def _report(error: OSError, time_left: float) -> None:
    with suppress(OSError, ValueError):  # The log may be on that very file system.
        print(
            f"hpcdispatch: The file system fails on {socket.gethostname()}: {error}. "
            f"Trying again for up to {format_duration(round(time_left))}.",
            file=sys.stderr,
            flush=True,
        )
