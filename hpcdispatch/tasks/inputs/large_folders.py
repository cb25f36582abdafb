"""Folders that a task names, and that hold too many files to compare one by one."""

import stat
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from hpcdispatch.tasks.reads import tree_digest

#: What a look has shown is reused for so many times as long as it took.
_REUSED_FOR = 100


class _Look(NamedTuple):
    digest: bytes | None
    #: It tells cheaply whether a task has added a file.
    modified_at: int


class LargeFolders:
    """Tells inputs from outputs, by whether a folder changes while a task runs."""

    def __init__(self) -> None:
        #: Those that the running task has named, as they were then.
        self._named: dict[str, _Look] = {}
        #: For each folder, until when it need not be looked at, and its look if it is an input.
        self._known: dict[str, tuple[float, _Look | None]] = {}
        self._unverified: set[str] = set()

    def name(self, folder: str) -> None:
        until, look = self._known.get(folder, (0, None))
        if time.monotonic() > until and folder not in self._named:
            look = _look_at(folder)
            self._unverified.add(folder)
        if look:
            self._named.setdefault(folder, look)

    def take_inputs(self) -> Iterator[tuple[str, bytes | None]]:
        """At the task's end: those that it has left as they were, each with its digest."""
        named, self._named = self._named, {}
        for folder, before in named.items():
            if folder in self._unverified:
                self._unverified.remove(folder)
                began, after = time.monotonic(), _look_at(folder)
                until = began + _REUSED_FOR * (time.monotonic() - began)
                self._known[folder] = until, before if before == after else None
            elif _modified_at(folder) != before.modified_at:
                self._known[folder] = 0, None
            if self._known[folder][1]:
                yield folder, before.digest


def _modified_at(folder: str) -> int | None:
    with suppress(OSError):
        return Path(folder).stat().st_mtime_ns
    return None


def _look_at(folder: str) -> _Look | None:
    """None for a folder in which everyone may write, such as /tmp."""
    with suppress(OSError):
        if not (status := Path(folder).stat()).st_mode & stat.S_ISVTX:
            return _Look(tree_digest(folder), status.st_mtime_ns)
    return None
