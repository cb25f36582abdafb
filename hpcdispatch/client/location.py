"""Where a run is: in a folder of this machine, or at `host:path`."""

from __future__ import annotations

import math
import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

from hpcdispatch.errors import UsageError
from hpcdispatch.journal.directory import RemoteName, RunDirectory

if TYPE_CHECKING:
    from hpcdispatch.client.connection import Connection
    from hpcdispatch.tasks.site import Site

P = ParamSpec("P")
T = TypeVar("T")
Name = str | os.PathLike[str]

_REMOTE = re.compile(r"((?:[\w.+@-]+@)?(?:[\w.-]+|\[[\w:.%]+\])):(.*)", re.DOTALL)
#: Beyond a time limit, for a login and for the last calls.
_GRACE = 15
_overdue_at = ContextVar("overdue_at", default=math.inf)


def remote_name(name: object) -> RemoteName | None:
    """The host and path in a name, read as scp does. A `Path`, or what exists here, has none."""
    if isinstance(name, str) and name.startswith("-") and ":" in name.partition("/")[0]:
        raise UsageError(f"{name!r} names no host, since it begins with a dash. Write host:path.")
    found = isinstance(name, str) and _REMOTE.fullmatch(name)
    return RemoteName(*found.groups()) if found and not os.path.isdir(found[0]) else None  # noqa: PTH112


def locate(
    name: Name,
    remote_python: str | None = None,
    profile: str | None = None,
    *,
    submits: bool = False,
) -> Location:
    """For `host:path` it connects, unless this process has already. If it `submits`, the Python
    there becomes that of the jobs, so no other's connection will do."""
    if remote := remote_name(name):
        from hpcdispatch.client.remote.location import RemoteLocation

        return RemoteLocation(remote, remote_python, profile, submits=submits)
    return Location(RunDirectory(name))


class _OverdueError(BaseException):
    """No handler of other errors takes it, as one of OSError would take a TimeoutError."""


@contextmanager
def time_limit(seconds: float | None) -> Iterator[None]:
    """Raise TimeoutError soon after that time, if the block still waits for another machine."""
    token = _overdue_at.set(math.inf if seconds is None else time.monotonic() + seconds + _GRACE)
    try:
        yield
    except _OverdueError:
        from concurrent import futures

        raise futures.TimeoutError from None
    finally:
        _overdue_at.reset(token)


def check_time_limit() -> None:
    if time.monotonic() > _overdue_at.get():
        raise _OverdueError


def check_own_file(flag: str, name: str | None) -> None:
    if name and (remote := remote_name(name)) and "/" in remote.path:
        raise UsageError(
            f"{flag} takes a file of this machine, and {remote} is on another. Copy it with scp."
        )


def local_only(name: object, what: str) -> None:
    if remote := remote_name(name):
        raise UsageError(
            f"{what} does not work over ssh, and {remote} is on another machine. Run "
            f"the script on {remote.host}. For a folder here, write ./{remote}."
        )


class Location:
    """A run on this machine. Its parts are imported late, since `status` has to start quickly."""

    is_remote = False

    def __init__(self, directory: RunDirectory) -> None:
        #: Its files are for `call` to touch.
        self.directory = directory
        host = f"{directory.remote.host}:" if directory.remote else ""
        #: It tells the run from any other.
        self.id = Path(f"{host}{directory.path}")

    def __str__(self) -> str:
        return str(self.directory)

    def call(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Call one of our functions on the run's machine. It must bear repeating."""
        return function(*args, **kwargs)

    def site(self) -> Site:
        from hpcdispatch.tasks.site import Site

        return Site()

    def connect(self, *, with_unaccepted: bool = False) -> Connection:
        """`with_unaccepted` is for a reader, who should also see results that await a manager."""
        from hpcdispatch.client.local_connection import LocalConnection

        return LocalConnection(self.directory, with_unaccepted=with_unaccepted)

    def create(self) -> Connection:
        """Make the run unless it exists, and connect to it."""
        self.directory.create()
        return self.connect()

    def check(self) -> Location:
        self.call(self.directory.check)
        return self

    def check_private(self) -> None:
        self.call(self.directory.check_private)

    def status(self, name: str | None = None) -> dict[str, Any]:
        from hpcdispatch.client.views.status import read_status

        return self.call(read_status, self.directory, name)
